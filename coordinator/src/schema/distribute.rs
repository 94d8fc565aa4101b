//! Carries out the requests that `create_distributed_table` and its like leave at home.

use super::calls::{SEARCH_PATH, ask_home, call_all, complete_rows, keyed, unexpected};
use super::rows::{self, Source};
use super::{change, code, global_index, transfers};
use crate::executor::{Call, Executor};
use howdah_common::catalog::{Change, Distribution, Shard};
use howdah_common::error::{SqlError, SqlResult};
use howdah_common::ids::{ColocationId, GroupId, NamespaceId, TableId};
use howdah_common::jobs::Goal;
use howdah_common::layout::Layout;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::BTreeMap;

const CONCURRENTLY: &str = "create_distributed_table_concurrently";

/// Tables that the home group has checked, and where their rows are to be. Reference tables have no layout.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    /// Parents come before their partitions.
    members: Vec<Member>,
    key_family: Option<String>,
    layout: Option<Layout>,
    /// That of the table named by `colocate_with`, or else the one chosen here.
    colocation: Option<ColocationId>,
    #[serde(default)]
    shard_count: u32,
    is_alone: Option<bool>,
    /// They become undistributed.
    #[serde(default)]
    goes_home: bool,
    /// The schema that changes with them.
    schema: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Member {
    table: TableId,
    name: String,
    namespace: NamespaceId,
    /// In the home group's own table.
    has_rows: bool,
    column: Option<String>,
    key: i16,
    former: Option<Former>,
    /// The co-location in which another table had its name, with another key.
    confusable: Option<ColocationId>,
    /// The states of its triggers in the home group.
    triggers: Option<Value>,
}

/// What holds the rows of a table that is distributed already.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Former {
    Shards,
    Copies,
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
        if details.get("transfer").is_some() {
            transfers::note_request(executor, &request).await?;
            continue;
        }
        let database = executor.catalog().database(executor.database());
        let counts: BTreeMap<_, _> = database.colocations.iter().map(|(id, it)| (id, it.shards.len())).collect();
        let examine = Call::internal("SELECT howdah.examine_request($1, $2)").bind(request).bind(json!(counts));
        let Some(plan) = ask_home(executor, examine).await? else { continue };
        if details["action"] == CONCURRENTLY {
            order_distribution(executor, &plan).await?;
        } else {
            let work = place(executor, serde_json::from_str(&plan).map_err(unexpected)?).await?;
            change::reconcile(executor, &work).await?;
        }
    }
    Ok(())
}

async fn order_distribution(executor: &mut Executor, text: &str) -> SqlResult<()> {
    let plan: Plan = serde_json::from_str(text).map_err(unexpected)?;
    let chosen = choose_colocation(executor, &plan, false).await?.zip(plan.members.first());
    let (colocation, root) = chosen.ok_or_else(|| unexpected("the request names no distribution column"))?;
    let mut kept: Value = serde_json::from_str(text).map_err(unexpected)?;
    kept["colocation"] = json!(colocation);
    transfers::note_order(
        executor,
        CONCURRENTLY,
        colocation,
        Goal::Distribute { table: root.table, plan: kept.to_string() },
    )
}

/// Follows the adoption of the replicas that hold the rows of a plan's tables, in its transaction.
pub async fn complete_distribution(executor: &mut Executor, text: &str) -> SqlResult<()> {
    let plan: Plan = serde_json::from_str(text).map_err(unexpected)?;
    let (database, colocation) = (executor.database(), plan.colocation.unwrap_or_default());
    call_all(executor, &executor.groups(), keyed(executor, "SELECT howdah.register($1, $2)").bind(text)).await?;
    for &Member { table, key, ref name, .. } in &plan.members {
        executor.call(GroupId::HOME, keyed(executor, "SELECT howdah.empty($1, $2)").bind(name)).await?;
        let distribution = Distribution::Sharded { colocation, key };
        executor.change_schema(vec![Change::Distribute { database, table, distribution }]);
    }
    change::reconcile(executor, &Vec::from_iter(plan.members.iter().map(Member::work))).await
}

impl Member {
    /// For [`change::reconcile`].
    fn work(&self) -> Value {
        json!({ "name": self.name, "namespace": self.namespace, "is_new": true })
    }
}

/// Makes the shards or copies and moves the rows. Returns the work that is left for [`change::reconcile`].
pub async fn place(executor: &mut Executor, mut plan: Plan) -> SqlResult<Vec<Value>> {
    let (database, groups) = (executor.database(), executor.groups());
    let retires = plan.goes_home || plan.members.iter().any(|member| member.former.is_some());
    let mut has_rows = plan.members.iter().any(|member| member.has_rows);
    if retires {
        let retire = keyed(executor, "SELECT howdah.retire($1, $2)").bind(json!(plan));
        has_rows = call_all(executor, &groups, retire).await?.iter().any(|reply| reply.value() == "t");
    }
    plan.colocation = choose_colocation(executor, &plan, has_rows).await?;
    let shards = plan.colocation.map(|id| shards_of(executor, id)).transpose()?.unwrap_or_default();
    if !plan.goes_home {
        let sql = format!("SELECT howdah.distribute($1, $2, $3, {SEARCH_PATH})");
        let prepare = |&group| {
            let own: Vec<_> = shards.iter().filter(|shard| shard.group == group).collect();
            (group, keyed(executor, &sql).bind(json!(plan)).bind(json!(own)))
        };
        let calls = groups.iter().map(prepare).collect();
        executor.call_each(calls).await?;
    }

    let is_appended = matches!(plan.layout, Some(Layout::Append { .. }));
    let mut changes = Vec::new();
    for Member { table, name, has_rows, key, former, .. } in &plan.members {
        match (former, plan.colocation) {
            (Some(Former::Shards), None) => rows::move_home(executor, name).await?,
            (Some(Former::Shards), _) => rows::move_to_shards(executor, name, Source::Retired, &shards, false).await?,
            (None, None) => rows::refill_copies(executor, name).await?,
            (None, _) if *has_rows => rows::move_to_shards(executor, name, Source::Home, &shards, is_appended).await?,
            (None | Some(Former::Copies), _) => {}
        }
        let sharded = plan.colocation.map(|colocation| Distribution::Sharded { colocation, key: *key });
        let (table, distribution) = (*table, sharded.unwrap_or(Distribution::Reference));
        changes.extend(retires.then_some(Change::Forget { database, table }));
        changes.extend((!plan.goes_home).then_some(Change::Distribute { database, table, distribution }));
    }
    if retires {
        call_all(executor, &groups, keyed(executor, "SELECT howdah.drop_retired($1, $2)").bind(json!(plan))).await?;
    }
    executor.change_schema(changes);
    Ok(plan.members.iter().map(Member::work).collect())
}

/// A statement that waits for a table's old shard goes on with whatever has that name afterwards. So rows must not end up
/// in shards of the same names under another key, where it would look for them in the wrong one.
async fn choose_colocation(executor: &mut Executor, plan: &Plan, has_rows: bool) -> SqlResult<Option<ColocationId>> {
    let (Some(family), Some(layout)) = (&plan.key_family, &plan.layout) else { return Ok(None) };
    let (coordinator, database) = (executor.coordinator(), executor.database());
    let committed = coordinator.view().database(database);
    let is_confusable = |chosen| {
        let is_rekeyed = |member: &Member| {
            matches!(committed.tables.get(&member.table),
                Some(&Distribution::Sharded { colocation, key }) if colocation == chosen && key != member.key)
        };
        plan.members.iter().any(|member| has_rows && is_rekeyed(member) || member.confusable == Some(chosen))
    };
    let find =
        |is_default| coordinator.catalog.colocation(database, family, layout.clone(), plan.shard_count, is_default);
    match plan.colocation {
        Some(named) if is_confusable(named) => Err(SqlError::unsupported(
            "a table with rows cannot get another distribution column and stay in its co-location",
            "Change the column with colocate_with => 'none', and co-locate the table in a later transaction.",
        )),
        Some(named) => Ok(Some(named)),
        None => match find(plan.is_alone != Some(true)).await? {
            usual if is_confusable(usual) => find(false).await.map(Some),
            usual => Ok(Some(usual)),
        },
    }
}

fn shards_of(executor: &Executor, id: ColocationId) -> SqlResult<Vec<Shard>> {
    let database = executor.catalog().database(executor.database());
    let colocation = database.colocations.get(&id).ok_or_else(|| unexpected(format!("no co-location {id}")))?;
    Ok(colocation.shards.clone())
}
