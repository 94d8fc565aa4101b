//! Short ways to run statements and helper functions in the groups.

use crate::executor::{Call, Executor, Reply};
use howdah_common::catalog::ShardSchema;
use howdah_common::error::{SqlError, SqlResult, SqlState, field};
use howdah_common::ids::GroupId;
use serde::de::DeserializeOwned;

const DEPENDENT_OBJECTS_STILL_EXIST: &str = "2BP01";

/// An argument that hands the client's `search_path` to a function which pins its own.
pub const SEARCH_PATH: &str = "pg_catalog.current_setting('search_path')";

/// Calls a helper function whose first parameter is the cluster's key.
pub fn keyed(executor: &Executor, sql: &str) -> Call {
    Call::internal(sql).bind(executor.catalog().cluster_key.0.clone())
}

/// Tells the guards and event triggers of a group what the next statements are. `howdah.set_mode` lists the modes.
pub fn set_mode(executor: &Executor, mode: Option<&str>) -> Call {
    let call = keyed(executor, "SELECT howdah.set_mode($1, $2)");
    match mode {
        Some(mode) => call.bind(mode),
        None => call.bind_null(),
    }
}

/// Lets a statement that can have no mode, for lack of a transaction, plan the shells that it names.
pub fn marked(sql: &str) -> String {
    format!("{sql}\n/* howdah maintenance */")
}

/// Every group but home.
pub fn other_groups(executor: &Executor) -> Vec<GroupId> {
    executor.groups().into_iter().filter(|&group| group != GroupId::HOME).collect()
}

pub async fn call_all(executor: &mut Executor, groups: &[GroupId], call: Call) -> SqlResult<Vec<Reply>> {
    executor.call_each(groups.iter().map(|&group| (group, call.clone())).collect()).await
}

pub async fn call_others(executor: &mut Executor, call: Call) -> SqlResult<Vec<Reply>> {
    call_all(executor, &other_groups(executor), call).await
}

/// Runs the client's statement and returns its tag.
pub async fn run_at_home(executor: &mut Executor, sql: &str) -> SqlResult<String> {
    Ok(executor.call(GroupId::HOME, Call::client(sql)).await.map_err(without_shards)?.tag)
}

/// A refused `DROP` lists the dependent objects, one a line. The shell's line stands for those of its shards.
fn without_shards(error: SqlError) -> SqlError {
    let SqlError::Postgres(diagnostic) = &error else { return error };
    let Some(detail) = diagnostic.get(field::DETAIL).filter(|_| error.code() == DEPENDENT_OBJECTS_STILL_EXIST) else {
        return error;
    };
    let is_own = |line: &&str| line.contains(ShardSchema::PREFIX) || line.contains("howdah.apply_");
    let lines: Vec<_> = detail.lines().filter(|line| !is_own(line)).collect();
    if lines.is_empty() {
        return SqlError::unsupported(
            "an object cannot be dropped in the block that ends a distributed table's use of it",
            "Drop it in a later statement.",
        );
    }
    diagnostic.clone().with(field::DETAIL, lines.join("\n")).into()
}

pub async fn run_everywhere(executor: &mut Executor, sql: &str) -> SqlResult<String> {
    let tag = run_at_home(executor, sql).await?;
    call_others(executor, Call::internal(sql)).await?;
    Ok(tag)
}

/// Runs each group's statements in order, with the groups side by side.
pub async fn run_scripts(executor: &mut Executor, scripts: &[(GroupId, Vec<String>)]) -> SqlResult<()> {
    let rounds = scripts.iter().map(|(_, script)| script.len()).max().unwrap_or(0);
    for round in 0..rounds {
        let next =
            |(group, script): &(GroupId, Vec<String>)| Some((*group, Call::internal(marked(script.get(round)?))));
        executor.call_each(scripts.iter().filter_map(next).collect()).await?;
    }
    Ok(())
}

/// The rows of a reply that has `N` columns, without those that hold a NULL.
pub fn complete_rows<const N: usize>(reply: Reply) -> impl Iterator<Item = [String; N]> {
    reply.rows.into_iter().filter_map(|row| row.into_iter().collect::<Option<Vec<_>>>()?.try_into().ok())
}

/// Asks the home group for one value. None stands for NULL or no row.
pub async fn ask_home(executor: &mut Executor, call: Call) -> SqlResult<Option<String>> {
    Ok(complete_rows(executor.call(GroupId::HOME, call).await?).next().map(|[value]| value))
}

pub async fn ask_home_json<T: DeserializeOwned>(executor: &mut Executor, call: Call) -> SqlResult<T> {
    serde_json::from_str(&ask_home(executor, call).await?.unwrap_or_default()).map_err(unexpected)
}

/// For what a helper function or the parser cannot have said unless Howdah is at fault.
pub fn unexpected(cause: impl std::fmt::Display) -> SqlError {
    SqlError::raised(SqlState::INTERNAL_ERROR, format!("unexpected result while handling the schema: {cause}"))
}
