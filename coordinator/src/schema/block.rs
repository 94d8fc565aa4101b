//! `DO` blocks, and calls of code that may change the schema. Such code runs at home, and then its DDL, its role changes
//! and its writes to reference tables are repeated.

use super::calls::{ask_home_json, call_others, keyed, run_at_home};
use super::change::{self, Command};
use super::{distribute, reading, reference, rewrites, roles};
use crate::executor::{Call, Executor};
use howdah_common::error::{SqlError, SqlResult};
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
    executor.hold_groups(change::begin(executor, "block", is_secret)).await
}

async fn end(executor: &mut Executor, is_secret: bool) -> SqlResult<()> {
    let commands: Vec<Command> = ask_home_json(executor, keyed(executor, "SELECT howdah.pending_commands($1)")).await?;
    let commands = with_statements(&commands);
    let report = change::end(executor, json!({ "is_block": true, "rewrites": rewrites::of(&commands)? })).await?;
    let (additions, removals) = roles::changes(executor).await?.map(<(Call, Call)>::from).unzip();
    if report.has_temporary {
        executor.note_temporary_objects();
    }

    if additions.is_some() || !report.commands.is_empty() {
        let mut calls = vec![change::begin(executor, "block", is_secret)];
        calls.extend(additions);
        for (command, statement) in &commands {
            calls.extend(replay(executor, command, statement.as_ref())?);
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

/// Finds each command's statement. One `EXECUTE` may have run several, and then each of them has the whole text.
fn with_statements(commands: &[Command]) -> Vec<(&Command, Option<Statement>)> {
    let verb = |text: &str| text.split_whitespace().next().map(str::to_ascii_uppercase);
    let mut paired = Vec::new();
    for run in commands.chunk_by(|one, next| one.text == next.text) {
        let statements = run[0].text.as_deref().and_then(|text| howdah_planner::parse(text).ok()).unwrap_or_default();
        let pairs = || run.iter().zip(statements.iter().cycle());
        let is_aligned = statements.len() == 1
            || run.len().is_multiple_of(statements.len())
                && pairs().all(|(command, statement)| verb(&command.tag) == verb(&statement.text));
        match is_aligned {
            true => paired.extend(pairs().map(|(command, statement)| (command, Some(statement.clone())))),
            false => paired.extend(run.iter().map(|command| (command, None))),
        }
    }
    paired
}

fn replay(executor: &Executor, command: &Command, statement: Option<&Statement>) -> SqlResult<Option<Call>> {
    let sql = match &command.replacement {
        Some(replacement) => Some(replacement.clone()),
        None => {
            let statement = statement.ok_or_else(|| cannot_repeat(&command.tag))?;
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
