//! Brings the bounds of sealed shards into the catalog. What it has may be out of date, because each read checks it.

use super::parse;
use crate::Coordinator;
use crate::executor::{Call, Executor, Flight, Holding, Member, Origin, fixed};
use futures::future::try_join_all;
use howdah_common::error::SqlResult;
use howdah_common::ids::{DatabaseId, GroupId, ShardId, TableId};
use howdah_common::quote;
use howdah_common::seal::{Bounds, Seal};
use howdah_proto::tasks::{SealsRequest, Task};
use serde::Deserialize;
use std::collections::{BTreeMap, HashSet};

/// Keeps each entry of the Raft log small.
const SEALS_AT_ONCE: usize = 64;

#[derive(Deserialize)]
struct Listed {
    table: TableId,
    shard: ShardId,
    version: i64,
    /// Absent if the catalog has them.
    columns: Option<BTreeMap<i64, Bounds>>,
}

pub async fn refresh(coordinator: &Coordinator, id: DatabaseId, database: &str) -> SqlResult<()> {
    let catalog = coordinator.view();
    let known = catalog.database(id);
    let all =
        || known.seals.iter().flat_map(|(&table, seals)| seals.iter().map(move |(&id, it)| (table, id, it.version)));
    let request = SealsRequest { database: database.into(), known: all().map(|(.., version)| version).collect() };
    let ask = |group: GroupId| {
        let request = request.clone();
        let list = |worker: howdah_proto::tasks::worker_client::WorkerClient<_>| async move {
            worker.max_decoding_message_size(usize::MAX).list_seals(request).await
        };
        async move { parse::<Vec<Listed>>(&coordinator.ask_worker(group, list).await?.json) }
    };
    let listed: Vec<_> = try_join_all(catalog.serving_groups().map(ask)).await?.into_iter().flatten().collect();
    let held: HashSet<_> = listed.iter().map(|seal| (seal.table, seal.shard)).collect();
    let gone =
        all().filter(|&(table, shard, _)| !held.contains(&(table, shard))).map(|(table, id, _)| (table, id, None));
    let new = listed
        .into_iter()
        .filter_map(|it| Some((it.table, it.shard, Some(Seal { version: it.version, columns: it.columns? }))));
    for changes in gone.chain(new).collect::<Vec<_>>().chunks(SEALS_AT_ONCE) {
        coordinator.catalog.record_seals(id, changes.to_vec()).await?;
    }
    Ok(())
}

/// Follows the transaction of an `ANALYZE`, whose locks would be in the way. A shard that it misses is sealed later.
pub async fn seal_analysed(executor: &mut Executor) {
    let tables = std::mem::take(&mut executor.transaction.analysed);
    if let Err(error) = seal(executor, &tables).await {
        executor.quiesce().await;
        tracing::warn!("cannot yet seal shards: {error}");
    }
}

/// It passes over the shards that are being written.
async fn seal(executor: &mut Executor, tables: &[String]) -> SqlResult<()> {
    let names = quote::array(tables.iter().map(|name| Some(name.as_str())));
    let step =
        Call::internal("SELECT howdah.seal_tables($1, $2, $3)").bind(&executor.catalog().cluster_key.0).bind(names);
    let mut members = Vec::new();
    for group in executor.groups() {
        let steps = [false, true].into_iter().flat_map(|measures| {
            let call = step.clone().bind(measures).after("BEGIN ISOLATION LEVEL READ COMMITTED, READ WRITE");
            call.into_work(group).statements.into_iter().chain([fixed("COMMIT")])
        });
        let member = Member::new(executor.open_lease(group, Holding::Apart)?, group, Origin::Planning);
        executor.send_task(
            &member,
            Box::new(Task { statements: steps.collect(), release: true, shards: u64::MAX, ..Task::default() }),
        );
        members.push(member);
    }
    executor.drain(&mut Flight::of(members)).await?;
    refresh(executor.coordinator(), executor.database(), &executor.database_name()).await
}
