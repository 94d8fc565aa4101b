//! Makes indexes global: the unique ones that lack the shard key, and those that `create_global_index` asks for.

use super::calls::{SEARCH_PATH, ask_home, call_all, complete_rows, keyed};
use super::change;
use super::relations::{Relation, text_array};
use crate::executor::{Call, Executor};
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::GroupId;
use pg_query::NodeEnum;

/// Follows `howdah.reconcile` on the same work. The shards' own new indexes keep writers out meanwhile.
pub async fn build_missing(executor: &mut Executor, work: &str) -> SqlResult<()> {
    let missing = keyed(executor, "SELECT * FROM howdah.missing_global_indexes($1, $2)").bind(work);
    for [id, name] in complete_rows(executor.call(GroupId::HOME, missing).await?) {
        let build = keyed(executor, &format!("SELECT howdah.build_global_index($1, $2, $3, {SEARCH_PATH})"));
        fill(executor, build.bind(id).bind(name)).await?;
    }
    Ok(())
}

/// Follows a `REINDEX` of the relations' shards, whose locks keep writers out.
pub async fn rebuild(executor: &mut Executor, relations: &[Relation]) -> SqlResult<()> {
    for id in named(executor, relations).await? {
        fill(executor, keyed(executor, "SELECT howdah.rebuild_global_index($1, $2)").bind(id)).await?;
    }
    Ok(())
}

/// `note` has a group note the entries of all its rows.
async fn fill(executor: &mut Executor, note: Call) -> SqlResult<()> {
    executor.watch_indexes();
    call_all(executor, &executor.groups(), note).await?;
    executor.fill_new_index().await
}

/// The ids of the relations that are global indexes, and of the global indexes of those that are tables.
pub async fn named(executor: &mut Executor, relations: &[Relation]) -> SqlResult<Vec<String>> {
    let names: Vec<_> = relations.iter().map(|relation| &relation.name).collect();
    let ask = Call::internal("SELECT howdah.named_global_indexes($1)").bind(text_array(&names));
    Ok(complete_rows(executor.call(GroupId::HOME, ask).await?).map(|[id]| id).collect())
}

/// Carries out a call of `create_global_index`.
pub async fn create(executor: &mut Executor, request: &str) -> SqlResult<()> {
    let sql = ask_home(executor, keyed(executor, "SELECT howdah.want_index($1, $2)").bind(request)).await?;
    match howdah_planner::parse(&sql.unwrap_or_default()).as_deref() {
        Ok([statement]) if matches!(statement.node, NodeEnum::IndexStmt(_)) => {
            change::run(executor, statement).await.map(|_| ())
        }
        _ => Err(SqlError::raised(SqlState::SYNTAX_ERROR, "columns must be a list of keys, as CREATE INDEX takes")),
    }
}
