//! `run_command_on_workers`: one statement in each group's PostgreSQL, outside the session's transaction.

use super::calls::marked;
use crate::executor::{Executor, Flight, Formats, Holding, Member, Origin, Reply, statement};
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::GroupId;
use howdah_planner::ParseError;
use howdah_proto::tasks::{Residue, Task};
use pg_query::NodeEnum;
use serde::Serialize;
use std::collections::BTreeMap;

#[derive(Serialize)]
pub struct Outcome {
    success: bool,
    result: String,
}

pub async fn run(executor: &mut Executor, command: &str) -> SqlResult<BTreeMap<GroupId, Outcome>> {
    let sql = permitted(command);
    let mut outcomes = BTreeMap::new();
    for group in executor.groups() {
        let result = match &sql {
            Ok(sql) => match run_in(executor, group, sql).await {
                Ok(reply) => only_value(reply),
                Err(error) if error.is(SqlState::QUERY_CANCELED) => return Err(error),
                Err(error) => Err(format!("ERROR:  {}", error.into_diagnostic().message())),
            },
            Err(reason) => Err(format!("ERROR:  {reason}")),
        };
        outcomes.insert(group, Outcome { success: result.is_ok(), result: result.unwrap_or_else(|message| message) });
    }
    Ok(outcomes)
}

/// Only what cannot make the groups differ in their schemas or their rows.
fn permitted(command: &str) -> Result<String, String> {
    use NodeEnum::*;
    match howdah_planner::parse(command).as_deref() {
        Err(ParseError::Syntax(message)) => Err(message.clone()),
        Ok([only]) if matches!(only.node, VacuumStmt(_)) => Ok(marked(&only.text)),
        Ok([only]) if matches!(only.node, VariableShowStmt(_) | AlterSystemStmt(_) | CheckPointStmt(_)) => {
            Ok(only.text.clone())
        }
        Ok([only]) if matches!(only.node, SelectStmt(_)) && only.is_query() => Ok(only.text.clone()),
        _ => Err("the command was not run: as a statement of its own it reaches every worker that needs it".into()),
    }
}

async fn run_in(executor: &mut Executor, group: GroupId, sql: &str) -> Result<Reply, SqlError> {
    executor.begin_regardless();
    let member = Member::new(executor.open_lease(group, Holding::Apart)?, group, Origin::Fragment);
    let task = Task {
        statements: vec![statement(sql, &[], &Formats::default(), 0)],
        settings: Some(executor.settings.encoded()),
        residue: Residue::Any.into(),
        release: true,
        ..Task::default()
    };
    executor.send_task(&member, Box::new(task));
    let replies = executor.collect(Flight::of(vec![member])).await;
    executor.quiesce().await;
    Ok(replies?.pop().unwrap_or_default())
}

fn only_value(reply: Reply) -> Result<String, String> {
    match &reply.rows[..] {
        [] if reply.tag.starts_with("SELECT") => Ok(String::new()),
        [] => Ok(reply.tag),
        [row] if row.len() == 1 => Ok(reply.value().to_owned()),
        _ => Err("the query must return at most one row, of one column".into()),
    }
}
