//! Carries out the requests that `create_distributed_table` and its like leave at home.

use super::calls::{SEARCH_PATH, ask_home_json, complete_rows, keyed, set_mode, unexpected};
use super::{change, global_index, rows};
use crate::executor::{Call, Executor};
use howdah_common::catalog::{Change, Distribution, Shard};
use howdah_common::error::SqlResult;
use howdah_common::ids::{ColocationId, GroupId, NamespaceId, TableId};
use howdah_common::layout::Layout;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// A request that the home group has checked. The members about the key are absent for a reference table.
#[derive(Serialize, Deserialize)]
struct Request {
    table: TableId,
    name: String,
    namespace: NamespaceId,
    has_rows: bool,
    column: Option<String>,
    key: Option<i16>,
    key_family: Option<String>,
    layout: Option<Layout>,
    /// That of the table named by `colocate_with`, or else the one chosen here.
    colocation: Option<ColocationId>,
    #[serde(default)]
    shard_count: u32,
    #[serde(default)]
    is_alone: bool,
}

/// Precedes a statement that calls one of the functions, in its transaction.
pub async fn before_administration(executor: &mut Executor) -> SqlResult<()> {
    executor.call(GroupId::HOME, set_mode(executor, Some("administer"))).await.map(drop)
}

/// Follows such a statement, in its transaction.
pub async fn after_administration(executor: &mut Executor) -> SqlResult<()> {
    let requests = executor.call(GroupId::HOME, keyed(executor, "SELECT howdah.take_requests($1)")).await?;
    for [request] in complete_rows(requests) {
        if serde_json::from_str::<Value>(&request).map_err(unexpected)?.get("index").is_some() {
            global_index::create(executor, &request).await?;
            continue;
        }
        let request =
            ask_home_json(executor, Call::internal("SELECT howdah.examine_request($1)").bind(request)).await?;
        distribute(executor, request).await?;
    }
    Ok(())
}

async fn distribute(executor: &mut Executor, mut request: Request) -> SqlResult<()> {
    let database = executor.database();
    if let (Some(family), Some(layout), None) = (&request.key_family, request.layout.clone(), request.colocation) {
        let catalog = &executor.coordinator().catalog;
        let (count, is_default) = (request.shard_count, !request.is_alone);
        request.colocation = Some(catalog.colocation(database, family, layout, count, is_default).await?);
    }
    let (distribution, shards) = match request.colocation.zip(request.key) {
        Some((colocation, key)) => (Distribution::Sharded { colocation, key }, shards_of(executor, colocation)?),
        None => (Distribution::Reference, Vec::new()),
    };

    let sql = format!("SELECT howdah.distribute($1, $2, $3, {SEARCH_PATH})");
    let prepare = |group| {
        let own: Vec<_> = shards.iter().filter(|shard| shard.group == group).collect();
        (group, keyed(executor, &sql).bind(json!(request).to_string()).bind(json!(own).to_string()))
    };
    let calls = executor.groups().into_iter().map(prepare).collect();
    executor.call_each(calls).await?;

    match distribution {
        Distribution::Reference => rows::refill_copies(executor, &request.name).await?,
        Distribution::Sharded { .. } if request.has_rows => {
            let is_appended = matches!(request.layout, Some(Layout::Append { .. }));
            rows::move_to_shards(executor, &request.name, &shards, is_appended).await?
        }
        Distribution::Sharded { .. } => {}
    }
    executor.change_schema(vec![Change::Distribute { database, table: request.table, distribution }]);
    change::reconcile(executor, &[json!({ "name": request.name, "namespace": request.namespace, "is_new": true })])
        .await
}

fn shards_of(executor: &Executor, id: ColocationId) -> SqlResult<Vec<Shard>> {
    let database = executor.catalog().database(executor.database());
    let colocation = database.colocations.get(&id).ok_or_else(|| unexpected(format!("no co-location {id}")))?;
    Ok(colocation.shards.clone())
}
