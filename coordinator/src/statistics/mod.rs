//! Brings what each PostgreSQL knows of its shards into the catalog.
//!
//! Autovacuum analyses the shards, so no row is read here. Raft's leader looks for tables that have changed, and
//! `ANALYZE` reports on its own.

mod combine;
mod seals;

pub use seals::seal_analysed;

use crate::Coordinator;
use crate::executor::{Call, Executor};
use combine::Part;
use futures::future::try_join_all;
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::{DatabaseId, GroupId, TableId};
use howdah_common::quote;
use howdah_common::statistics::TableStatistics;
use howdah_proto::tasks::{Empty, MeasureRequest};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

const SURVEY_INTERVAL: Duration = Duration::from_secs(5);
/// Keeps each reply and each entry of the Raft log small.
const TABLES_AT_ONCE: usize = 16;

/// What tells whether a group's part of a table is worth measuring again.
#[derive(Clone, Copy, Deserialize, PartialEq)]
struct Fingerprint {
    /// The logarithm of its rows, in steps of about a tenth.
    size: i64,
    analyses: i64,
}

/// What was last seen of a database. Each list has one item for each group.
#[derive(Default)]
struct Seen {
    writes: Vec<Option<u64>>,
    tables: BTreeMap<String, Vec<Option<Fingerprint>>>,
}

pub async fn keep_fresh(coordinator: Arc<Coordinator>) {
    let mut seen = HashMap::new();
    loop {
        tokio::time::sleep(SURVEY_INTERVAL).await;
        let catalog = coordinator.view();
        let has_tables = catalog.databases.values().any(|database| !database.tables.is_empty());
        if !has_tables || coordinator.catalog.status().leader != Some(coordinator.id) {
            seen.clear();
            continue;
        }
        let replies = coordinator.ask_workers(|mut worker| async move { worker.list_databases(Empty {}).await }).await;
        // The home group comes first.
        let Some(lists) = replies.into_iter().map(|(_, list)| list).collect::<Option<Vec<_>>>() else { continue };
        seen.retain(|id, _| catalog.databases.contains_key(id));
        for database in lists.iter().take(1).flat_map(|home| &home.databases) {
            let id = DatabaseId(database.id);
            let counterparts = lists.iter().map(|list| list.databases.iter().find(|it| it.name == database.name));
            let writes: Vec<_> = counterparts.map(|found| Some(found?.writes)).collect();
            if catalog.database(id).tables.is_empty() {
                continue;
            }
            let seen: &mut Seen = seen.entry(id).or_default();
            if seen.writes != writes {
                match refresh(&coordinator, id, &database.name, seen).await {
                    Ok(()) => seen.writes = writes,
                    Err(error) => tracing::debug!(database.name, "cannot yet refresh statistics: {error}"),
                }
            }
        }
    }
}

async fn refresh(coordinator: &Coordinator, id: DatabaseId, database: &str, seen: &mut Seen) -> SqlResult<()> {
    seals::refresh(coordinator, id, database).await?;
    let surveys: Vec<BTreeMap<String, Fingerprint>> = ask_groups(coordinator, database, &[]).await?;
    let names: BTreeSet<_> = surveys.iter().flat_map(BTreeMap::keys).collect();
    seen.tables.retain(|name, _| names.contains(name));
    let now = |name: &String| surveys.iter().map(|survey| survey.get(name).copied()).collect::<Vec<_>>();
    let changed: Vec<_> =
        names.into_iter().filter(|&name| seen.tables.get(name) != Some(&now(name))).cloned().collect();
    for names in changed.chunks(TABLES_AT_ONCE) {
        let measured = combined(&ask_groups(coordinator, database, names).await?);
        record(coordinator, id, measured, TableStatistics::differs_much_from).await?;
        seen.tables.extend(names.iter().map(|name| (name.clone(), now(name))));
    }
    Ok(())
}

async fn ask_groups<T: DeserializeOwned>(
    coordinator: &Coordinator,
    database: &str,
    tables: &[String],
) -> SqlResult<Vec<T>> {
    let ask = |group: GroupId| async move {
        let request = MeasureRequest { database: database.into(), tables: tables.into() };
        let reply = coordinator.ask_worker(group, |worker| async move {
            worker.max_decoding_message_size(usize::MAX).measure(request).await
        });
        parse(&reply.await?.json)
    };
    try_join_all(coordinator.view().serving_groups().map(ask)).await
}

/// Follows an `ANALYZE` of these tables, or of all, in its transaction if it has one.
pub async fn after_analysis(executor: &mut Executor, tables: Option<Vec<String>>) -> SqlResult<()> {
    let tables = match tables {
        Some(tables) => tables,
        None => {
            let all = Call::internal("SELECT * FROM howdah.placed_tables()");
            executor.call(GroupId::HOME, all).await?.rows.into_iter().flatten().flatten().collect()
        }
    };
    let (coordinator, database) = (executor.coordinator().clone(), executor.database());
    for names in tables.chunks(TABLES_AT_ONCE) {
        let call = Call::internal("SELECT howdah.measure($1, $2, false)")
            .bind(executor.catalog().cluster_key.0.clone())
            .bind(quote::array(names.iter().map(|name| Some(name.as_str()))));
        let replies = executor.call_each(executor.groups().into_iter().map(|it| (it, call.clone())).collect()).await?;
        let groups: Vec<_> = replies.iter().map(|reply| parse(reply.value())).collect::<SqlResult<_>>()?;
        // The shards are analysed, and the leader will find that out.
        if let Err(error) = record(&coordinator, database, combined(&groups), TableStatistics::ne).await {
            tracing::warn!("cannot yet record statistics: {error}");
            return Ok(());
        }
    }
    executor.transaction.analysed.extend(tables);
    if !executor.in_transaction() {
        seal_analysed(executor).await;
    }
    Ok(())
}

/// Takes each group's parts, with the home group's first.
fn combined(groups: &[Vec<Part>]) -> Vec<(TableId, TableStatistics)> {
    let Some((home, others)) = groups.split_first() else { return Vec::new() };
    let whole = |own: &Part| {
        let others: Vec<_> = others.iter().flatten().filter(|part| part.name == own.name).collect();
        (own.id, combine::table(own, &others))
    };
    home.iter().map(whole).collect()
}

async fn record(
    coordinator: &Coordinator,
    database: DatabaseId,
    mut tables: Vec<(TableId, TableStatistics)>,
    is_news: fn(&TableStatistics, &TableStatistics) -> bool,
) -> SqlResult<()> {
    let known = coordinator.view().database(database);
    tables.retain(|(table, now)| {
        known.tables.contains_key(table) && known.statistics.get(table).is_none_or(|then| is_news(now, then))
    });
    if tables.is_empty() { Ok(()) } else { coordinator.catalog.record_statistics(database, tables).await }
}

/// What the views `howdah_statistics` and `pg_stats` show.
pub fn as_json(executor: &Executor) -> serde_json::Value {
    let database = executor.catalog().database(executor.database());
    let rows = database.statistics.iter().flat_map(|(table, statistics)| {
        let rows = statistics.rows;
        let columns = statistics.columns.iter().map(move |(number, column)| {
            let (width, nulls, values) = (column.width, column.null_fraction, column.distinct);
            let (common, shares): (Vec<_>, Vec<_>) = column.common.iter().cloned().unzip();
            serde_json::json!({
                "relation": table, "number": number, "rows": rows, "width": width, "nulls": nulls, "values": values,
                "common": common, "shares": shares, "quantiles": column.quantiles,
            })
        });
        columns.chain([serde_json::json!({ "relation": table, "rows": rows })])
    });
    rows.collect()
}

fn parse<T: DeserializeOwned>(json: &str) -> SqlResult<T> {
    let unreadable = |error| SqlError::raised(SqlState::INTERNAL_ERROR, format!("unreadable statistics: {error}"));
    serde_json::from_str(json).map_err(unreadable)
}
