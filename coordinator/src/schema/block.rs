//! `DO` blocks, and calls of code that may change the schema. Such code runs at home, and then its DDL, its role changes
//! and its writes to reference tables are repeated.

use super::calls::{call_others, keyed, run_at_home};
use super::change::{self, Command};
use super::{distribute, reading, reference, roles};
use crate::executor::{Call, Executor};
use howdah_common::error::{SqlError, SqlResult};
use howdah_common::ids::GroupId;
use howdah_planner::Statement;
use serde_json::json;

const INVALID_TRANSACTION_TERMINATION: &str = "2D000";

pub async fn run(executor: &mut Executor, block: &Statement) -> SqlResult<String> {
    // This one command leaves no trace to repeat it from.
    if block
        .text
        .to_ascii_lowercase()
        .split_whitespace()
        .collect::<Vec<_>>()
        .windows(2)
        .any(|words| words[0].ends_with("reassign") && words[1] == "owned")
    {
        return Err(cannot_repeat("REASSIGN OWNED"));
    }
    if howdah_planner::block_reads_clock(block) {
        executor.take_clock_from_home()?;
    }
    let is_secret = reading::may_hold_password(block);
    begin(executor, is_secret).await?;
    let is_atomic = executor.in_block();
    let tag = run_at_home(executor, &block.text).await.map_err(|error| {
        if error.code() == INVALID_TRANSACTION_TERMINATION && !is_atomic {
            return SqlError::unsupported(
                "a DO block cannot commit or roll back",
                "Run one block for each transaction.",
            );
        }
        error
    })?;
    end(executor, is_secret).await.map(|()| tag)
}

/// Precedes a statement that calls such code, in its transaction.
pub async fn before_administration(executor: &mut Executor) -> SqlResult<()> {
    begin(executor, false).await
}

/// Follows such a statement, in its transaction.
pub async fn after_administration(executor: &mut Executor) -> SqlResult<()> {
    end(executor, true).await
}

async fn begin(executor: &mut Executor, is_secret: bool) -> SqlResult<()> {
    roles::survey_roles(executor).await?;
    executor.call(GroupId::HOME, change::begin(executor, "block", is_secret)).await.map(drop)
}

async fn end(executor: &mut Executor, is_secret: bool) -> SqlResult<()> {
    let report = change::end(executor, json!({ "is_block": true })).await?;
    let (additions, removals) = roles::changes(executor).await?.map(<(Call, Call)>::from).unzip();
    if report.has_temporary {
        executor.note_temporary_objects();
    }

    if additions.is_some() || !report.commands.is_empty() {
        let mut calls = vec![change::begin(executor, "block", is_secret)];
        calls.extend(additions);
        for command in &report.commands {
            calls.extend(replay(executor, command)?);
        }
        calls.extend(removals);
        for call in calls {
            call_others(executor, call).await.map_err(change::explain_replay_failure)?;
        }
        change::finish(executor, report).await?;
    }
    reference::after_reference_write(executor).await?;
    distribute::carry_out_requests(executor).await
}

fn replay(executor: &Executor, command: &Command) -> SqlResult<Option<Call>> {
    let sql = match &command.replacement {
        Some(replacement) => Some(replacement.clone()),
        None => {
            let statements = command.text.as_deref().and_then(|text| howdah_planner::parse(text).ok());
            let Some([statement]) = statements.as_deref() else { return Err(cannot_repeat(&command.tag)) };
            super::check_supported(statement)?;
            reading::outside_home(statement)?
        }
    };
    let call = |sql| keyed(executor, "SELECT howdah.replay($1, $2, $3, $4)").bind(sql);
    Ok(sql.map(|sql| call(sql).bind(command.path.clone()).bind(command.role.clone())))
}

fn cannot_repeat(tag: &str) -> SqlError {
    SqlError::unsupported(
        format!("{tag} inside this DO block cannot be repeated in the other worker groups"),
        "Run it as a statement of its own, or give each EXECUTE a single command.",
    )
}
