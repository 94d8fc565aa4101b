//! DDL inside a transaction: run at home, repeated on the other groups' shells, then reconciled onto the shards.

use super::calls::{
    SEARCH_PATH, ask_home, ask_home_json, call_all, call_others, complete_rows, keyed, run_at_home, unexpected,
};
use super::relations::{self, Kind};
use super::{code, distribute, global_index, partitions, reading, rows};
use crate::executor::{Call, Executor};
use howdah_common::catalog::Change;
use howdah_common::error::{SqlError, SqlResult};
use howdah_common::ids::TableId;
use howdah_planner::Statement;
use serde::Deserialize;
use serde_json::{Value, json};

const FOREIGN_KEY_VIOLATION: &str = "23503";
const SEQUENCE_EXHAUSTED: &str = "2200H";
/// The code of the field in which an error names its constraint.
const CONSTRAINT_FIELD: u8 = b'n';

/// What the home group's event triggers saw.
#[derive(Deserialize)]
pub struct Report {
    /// The commands on permanent objects, in order.
    pub commands: Vec<Command>,
    pub has_temporary: bool,
    /// Distributed and reference tables that are gone.
    dropped: Vec<TableId>,
    /// Tables that must now be distributed, such as a new partition of one that is.
    joining: Vec<distribute::Plan>,
    /// For `howdah.reconcile`, one item for each touched relation.
    work: Vec<Value>,
}

#[derive(Deserialize)]
pub struct Command {
    pub tag: String,
    /// Known only inside a `DO` block, and there only if PL/pgSQL ran it.
    pub text: Option<String>,
    /// What the other groups run instead.
    pub replacement: Option<String>,
    /// The object id of the table that it alters.
    pub table: Option<u32>,
    pub path: String,
    pub role: String,
}

/// A statement that has run at home, and nowhere else yet.
pub struct Started {
    tag: String,
    begin: Call,
    hints: Value,
    grants_on_temporary: bool,
}

pub async fn run(executor: &mut Executor, statement: &Statement) -> SqlResult<String> {
    start(executor, statement).await?.complete(executor, statement).await
}

pub async fn start(executor: &mut Executor, statement: &Statement) -> SqlResult<Started> {
    let alterations = reading::alterations(&statement.node)?;
    let moved = partitions::moved(&statement.node);
    let partition = relations::describe(executor, &relations::names(moved.map(|it| it.partition))).await?.pop();
    // A table that is attached takes on the foreign keys of its parent.
    let adopter =
        moved.filter(|it| it.is_attached && partition.as_ref().is_some_and(|it| it.kind != Kind::Distributed));
    let referenced = alterations.referenced.into_iter().chain(adopter.map(|it| it.parent));
    let referenced = relations::describe(executor, &relations::names(referenced)).await?;
    let granted = relations::describe(executor, &relations::names(reading::granted(&statement.node))).await?;
    let grants_on_temporary = relations::are_temporary(&granted)?;

    let begin = begin(executor, "statement", reading::may_hold_password(statement));
    executor.hold_groups(begin.clone()).await?;
    let tag = run_at_home(executor, &statement.text).await.map_err(|error| {
        // PostgreSQL looked for the referenced rows in an empty shell.
        if error.code() == FOREIGN_KEY_VIOLATION && relations::any(&referenced, Kind::Distributed) {
            return SqlError::unsupported(
                "a foreign key to a distributed table cannot be validated for a table that is not distributed",
                "Distribute the referencing table first.",
            );
        }
        error
    })?;
    let hints = json!({
        "granted": granted.iter().map(|relation| &relation.name).collect::<Vec<_>>(),
        "all_grants": reading::changes_unnamed_grants(&statement.node),
        "conversions": alterations.conversions,
        "redefaulted": alterations.redefaulted,
        "partition": partition.map(|partition| partition.name),
    });
    Ok(Started { tag, begin, hints, grants_on_temporary })
}

impl Started {
    /// Returns the statement's tag.
    pub async fn complete(self, executor: &mut Executor, statement: &Statement) -> SqlResult<String> {
        let Started { tag, begin, hints, grants_on_temporary } = self;
        let report = end(executor, hints).await?;
        if report.has_temporary || grants_on_temporary {
            executor.note_temporary_objects();
        } else if !report.commands.is_empty() || reading::is_global(&statement.node) {
            let replacement = report.commands.first().and_then(|command| command.replacement.clone());
            if let Some(sql) = replacement.or(reading::outside_home(statement)?) {
                call_others(executor, begin).await?;
                call_others(executor, Call::internal(sql)).await.map_err(explain_replay_failure)?;
            }
            finish(executor, report).await?;
        }
        Ok(tag)
    }
}

/// Runs one statement that Howdah has written, with the client's rights.
pub async fn run_text(executor: &mut Executor, sql: &str) -> SqlResult<String> {
    match howdah_planner::parse(sql).as_deref() {
        Ok([statement]) => run(executor, statement).await,
        _ => Err(unexpected(format!("{sql} is not one statement"))),
    }
}

pub fn begin(executor: &Executor, mode: &str, is_secret: bool) -> Call {
    keyed(executor, "SELECT howdah.begin_change($1, $2, $3)").bind(mode).bind(is_secret.to_string())
}

pub async fn end(executor: &mut Executor, hints: Value) -> SqlResult<Report> {
    ask_home_json(executor, keyed(executor, "SELECT howdah.end_change($1, $2)").bind(hints.to_string())).await
}

/// Follows the replay: brings shards and copies into line, and makes the transaction a schema change.
pub async fn finish(executor: &mut Executor, mut report: Report) -> SqlResult<()> {
    let database = executor.database();
    executor.change_schema(report.dropped.iter().map(|&table| Change::Forget { database, table }).collect());
    for item in &report.work {
        for sequence in item["sequences"].as_array().into_iter().flatten() {
            hand_out_numbers(executor, item["name"].as_str().unwrap_or_default(), &sequence.to_string()).await?;
        }
    }
    for plan in report.joining {
        report.work.extend(distribute::place(executor, plan).await?);
    }
    reconcile(executor, &report.work).await?;
    for item in report.work.iter().filter(|item| item["refill"] == true) {
        rows::refill_copies(executor, item["name"].as_str().unwrap_or_default()).await?;
    }
    Ok(())
}

/// Gives each group one value of a new column's sequence for each row that it has.
async fn hand_out_numbers(executor: &mut Executor, table: &str, sequence: &str) -> SqlResult<()> {
    let groups = executor.groups();
    let counts = call_all(executor, &groups, keyed(executor, "SELECT howdah.count_rows($1, $2)").bind(table)).await?;
    for (group, [count]) in groups.into_iter().zip(counts.into_iter().flat_map(complete_rows)) {
        let draw = Call::internal("SELECT howdah.draw_numbers($1, $2)").bind(sequence).bind(count);
        let numbers = ask_home(executor, draw).await?.unwrap_or_default();
        executor.call(group, Call::internal("SELECT howdah.keep_numbers($1, $2)").bind(sequence).bind(numbers)).await?;
    }
    Ok(())
}

pub async fn reconcile(executor: &mut Executor, work: &[Value]) -> SqlResult<()> {
    code::adapt_outside_home(executor).await?;
    let work = json!(work).to_string();
    let call = keyed(executor, &format!("SELECT howdah.reconcile($1, $2, {SEARCH_PATH})")).bind(&work);
    match call_all(executor, &executor.groups(), call).await {
        Err(SqlError::Postgres(error)) if error.get(CONSTRAINT_FIELD) == Some("howdah_hash") => {
            Err(SqlError::unsupported(
                "ALTER TABLE cannot change the values of a distribution column",
                "Copy the rows into a new distributed table.",
            ))
        }
        Err(error) => Err(error),
        Ok(_) => {
            global_index::build_missing(executor, &work).await?;
            code::copy_to_shards(executor).await
        }
    }
}

/// The home group accepted the command, so these errors mean that it needs something which only that group has.
pub fn explain_replay_failure(error: SqlError) -> SqlError {
    if error.code().starts_with("42") || [FOREIGN_KEY_VIOLATION, SEQUENCE_EXHAUSTED].contains(&error.code()) {
        return SqlError::unsupported(
            format!("the command cannot be repeated in every worker group: {error}"),
            "Temporary objects, sequence values and the rows of undistributed tables exist only in the home group.",
        );
    }
    error
}

pub async fn create_citus_extension(executor: &mut Executor, if_not_exists: bool) -> SqlResult<String> {
    let call = Call::internal("SELECT howdah.hold_groups(true), howdah.create_citus_extension($1)").bind(if_not_exists);
    executor.hold_groups(call.clone()).await?;
    call_others(executor, call).await?;
    executor.change_schema(Vec::new());
    Ok("CREATE EXTENSION".to_owned())
}
