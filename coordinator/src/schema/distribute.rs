//! Carries out the requests that `create_distributed_table` and its like leave at home.

use super::calls::{SEARCH_PATH, ask_home_json, complete_rows, keyed, unexpected};
use super::{change, code, global_index, rows};
use crate::executor::{Call, Executor};
use howdah_common::catalog::{Change, Distribution, Shard};
use howdah_common::error::SqlResult;
use howdah_common::ids::{ColocationId, GroupId, NamespaceId, TableId};
use howdah_common::layout::Layout;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Tables that the home group has checked, and how to distribute them. A reference table has nothing but its member.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    /// Parents come before their partitions.
    members: Vec<Member>,
    column: Option<String>,
    key_family: Option<String>,
    layout: Option<Layout>,
    /// That of the table named by `colocate_with`, or else the one chosen here.
    colocation: Option<ColocationId>,
    #[serde(default)]
    shard_count: u32,
    #[serde(default)]
    is_alone: bool,
}

#[derive(Serialize, Deserialize)]
struct Member {
    table: TableId,
    name: String,
    namespace: NamespaceId,
    has_rows: bool,
    key: Option<i16>,
}

/// Follows the code that may have left requests, in its transaction.
pub async fn carry_out_requests(executor: &mut Executor) -> SqlResult<()> {
    let requests = executor.call(GroupId::HOME, Call::internal("SELECT howdah.take_requests()")).await?;
    for [request] in complete_rows(requests) {
        let details: Value = serde_json::from_str(&request).map_err(unexpected)?;
        if details.get("function").is_some() {
            executor.change_schema(Vec::new());
            code::copy_to_shards(executor).await?;
            continue;
        }
        if details.get("index").is_some() {
            global_index::create(executor, &request).await?;
            continue;
        }
        let plan = ask_home_json(executor, Call::internal("SELECT howdah.examine_request($1)").bind(request)).await?;
        let work = place(executor, plan).await?;
        change::reconcile(executor, &work).await?;
    }
    Ok(())
}

/// Makes the shards or copies and moves the rows. Returns the work that is left for [`change::reconcile`].
pub async fn place(executor: &mut Executor, mut plan: Plan) -> SqlResult<Vec<Value>> {
    let database = executor.database();
    if let (Some(family), Some(layout), None) = (&plan.key_family, plan.layout.clone(), plan.colocation) {
        let catalog = &executor.coordinator().catalog;
        plan.colocation = Some(catalog.colocation(database, family, layout, plan.shard_count, !plan.is_alone).await?);
    }
    let shards = plan.colocation.map(|id| shards_of(executor, id)).transpose()?.unwrap_or_default();

    let sql = format!("SELECT howdah.distribute($1, $2, $3, {SEARCH_PATH})");
    let prepare = |group| {
        let own: Vec<_> = shards.iter().filter(|shard| shard.group == group).collect();
        (group, keyed(executor, &sql).bind(json!(plan).to_string()).bind(json!(own).to_string()))
    };
    let calls = executor.groups().into_iter().map(prepare).collect();
    executor.call_each(calls).await?;

    let is_appended = matches!(plan.layout, Some(Layout::Append { .. }));
    let mut work = Vec::new();
    for member in &plan.members {
        let distribution = match plan.colocation.zip(member.key) {
            Some((colocation, key)) => Distribution::Sharded { colocation, key },
            None => Distribution::Reference,
        };
        if distribution == Distribution::Reference {
            rows::refill_copies(executor, &member.name).await?;
        } else if member.has_rows {
            rows::move_to_shards(executor, &member.name, &shards, is_appended).await?;
        }
        executor.change_schema(vec![Change::Distribute { database, table: member.table, distribution }]);
        work.push(json!({ "name": member.name, "namespace": member.namespace, "is_new": true }));
    }
    Ok(work)
}

fn shards_of(executor: &Executor, id: ColocationId) -> SqlResult<Vec<Shard>> {
    let database = executor.catalog().database(executor.database());
    let colocation = database.colocations.get(&id).ok_or_else(|| unexpected(format!("no co-location {id}")))?;
    Ok(colocation.shards.clone())
}
