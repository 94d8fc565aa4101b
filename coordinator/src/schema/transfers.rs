//! Turns the calls that move, copy and split shards into a job, which runs once their transaction has committed.

use super::calls::{ask_home, unexpected};
use crate::executor::{Call, Executor};
use howdah_catalog::jobs::Command;
use howdah_common::catalog::{Catalog, Shard};
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::{ColocationId, GroupId, ShardId, TableId};
use howdah_common::jobs::{Goal, Order, Pace, Transfer};
use howdah_planner::Statement;
use serde::Deserialize;
use serde_json::{Value, json};

/// What `transfers.sql` leaves. Anyone can forge one, so nothing in it is taken on trust.
#[derive(Deserialize)]
struct Request {
    action: String,
    table: TableId,
    shard: ShardId,
    transfer: Wish,
}

#[derive(Deserialize)]
enum Wish {
    Move {
        from: String,
        to: String,
    },
    Copy {
        from: String,
        to: String,
    },
    DropCopy {
        from: String,
    },
    /// Each point is the highest hash of a piece.
    Split {
        points: Vec<i32>,
        groups: Vec<GroupId>,
    },
    Isolate {
        hash: i32,
    },
}

/// What a transaction has asked for.
#[derive(Default)]
pub struct Transfers {
    purpose: String,
    orders: Vec<Order>,
    dropped_replicas: Vec<(ShardId, GroupId)>,
    /// The id that the statement was told its isolated tenant's shard would get.
    reserved: Option<ShardId>,
}

fn invalid(message: impl Into<String>) -> SqlError {
    SqlError::raised(SqlState::INVALID_PARAMETER_VALUE, message)
}

/// A standby's address counts too: it may have been the primary's when the caller read it.
fn group_at(catalog: &Catalog, address: &str) -> SqlResult<GroupId> {
    let found = catalog.groups.iter().find(|(_, group)| group.members().any(|(_, member)| member == address));
    found.map(|(&id, _)| id).ok_or_else(|| invalid(format!("there is no worker at {address}")))
}

pub async fn note_request(executor: &mut Executor, request: &str) -> SqlResult<()> {
    let Request { action, table, shard, transfer } = serde_json::from_str(request).map_err(unexpected)?;
    let check =
        Call::internal("SELECT howdah.check_transfer($1, $2)").bind(table).bind(matches!(transfer, Wish::Copy { .. }));
    let colocation = ColocationId(ask_home(executor, check).await?.unwrap_or_default().parse().map_err(unexpected)?);
    let (catalog, shards) = (executor.catalog(), executor.colocation(colocation)?);
    let source = *shards.shards.iter().find(|it| it.id == shard).ok_or_else(|| invalid("the shard does not exist"))?;
    let target = |from: &str, to: &str| match group_at(&catalog, from)? == source.group {
        true => group_at(&catalog, to),
        false => Err(invalid(format!("the shard is not on the worker at {from}"))),
    };
    let goal = match transfer {
        Wish::Move { from, to } => Goal::Move { shard, to: target(&from, &to)? },
        Wish::Copy { from, to } => Goal::Replicate { shard, on: target(&from, &to)? },
        Wish::DropCopy { from } => {
            pending(executor, &action)?.dropped_replicas.push((shard, group_at(&catalog, &from)?));
            return Ok(());
        }
        Wish::Split { points, groups } if groups.len() != points.len() + 1 => {
            return Err(invalid("node_ids must name one more node than there are split points"));
        }
        Wish::Split { points, groups } => Goal::Split { shard, into: pieces(source, &points, groups) },
        Wish::Isolate { hash } => {
            let id = pending(executor, &action)?.reserved.take().ok_or_else(|| {
                SqlError::unsupported("one statement cannot isolate several tenants", "Run one for each tenant.")
            })?;
            let before = (hash > source.min_hash).then(|| hash - 1);
            let points: Vec<_> = before.into_iter().chain((hash < source.max_hash).then_some(hash)).collect();
            let mut into = pieces(source, &points, std::iter::repeat(source.group));
            into[usize::from(before.is_some())].id = id;
            Goal::Split { shard, into }
        }
    };
    note_order(executor, &action, colocation, goal)
}

pub fn note_order(executor: &mut Executor, action: &str, colocation: ColocationId, goal: Goal) -> SqlResult<()> {
    let order = Order { database: executor.database(), colocation, goal };
    let transfers = pending(executor, action)?;
    // A query over citus_shards names a shard once for each of its tables.
    if !transfers.orders.contains(&order) {
        transfers.orders.push(order);
    }
    Ok(())
}

fn pending<'a>(executor: &'a mut Executor, action: &str) -> SqlResult<&'a mut Transfers> {
    if executor.in_block() {
        return Err(SqlError::raised(SqlState("25001"), format!("{action} cannot run inside a transaction block")));
    }
    let transfers = executor.transaction.transfers.get_or_insert_default();
    transfers.purpose = action.into();
    Ok(transfers)
}

fn pieces(source: Shard, points: &[i32], groups: impl IntoIterator<Item = GroupId>) -> Vec<Shard> {
    let starts = std::iter::once(source.min_hash).chain(points.iter().map(|point| point.saturating_add(1)));
    let ranges = starts.zip(points.iter().copied().chain([source.max_hash]));
    ranges
        .zip(groups)
        .map(|((min_hash, max_hash), group)| Shard { id: ShardId(0), min_hash, max_hash, group })
        .collect()
}

/// Follows the commit, so that the session holds nothing that the job would wait for. A cancel stops the job.
pub async fn run_transfers(executor: &mut Executor, transfers: Transfers) -> SqlResult<()> {
    let coordinator = executor.coordinator().clone();
    executor.release_claims();
    for (shard, group) in transfers.dropped_replicas {
        coordinator.catalog.change_jobs(Command::DropReplica { shard, group }).await?;
    }
    if transfers.orders.is_empty() {
        return Ok(());
    }
    let job = coordinator.start_job(&transfers.purpose, transfers.orders, Pace::default()).await?;
    super::scaling::see_through(executor, job).await
}

/// Whether it may change a distributed table, or begin a transaction that adds one.
pub fn may_restart_copies(statement: &Statement) -> bool {
    use pg_query::NodeEnum::*;
    match &statement.node {
        CreateStmt(create) => create.relation.as_ref().is_some_and(|table| table.relpersistence != "t"),
        AlterTableStmt(_) | AlterObjectSchemaStmt(_) | RenameStmt(_) | DropStmt(_) | TruncateStmt(_) => true,
        IndexStmt(_) | GrantStmt(_) | CreateTrigStmt(_) | CreatePolicyStmt(_) | AlterPolicyStmt(_) => true,
        _ => false,
    }
}

/// What the view `howdah_replicas` shows.
pub async fn describe_replicas(executor: &Executor) -> Value {
    let (catalog, coordinator) = (executor.catalog(), executor.coordinator());
    let all = catalog.jobs.replicas.iter().chain(catalog.jobs.pending());
    let own =
        all.filter(|it| it.order.database == executor.database() && matches!(it.order.goal, Goal::Replicate { .. }));
    let describe = async |replica: &Transfer| {
        let (progress, shard) = (coordinator.progress_of(replica).await, replica.pieces[0].shard);
        let stage = progress.stage().as_str_name().trim_start_matches("STAGE_").replace('_', " ").to_lowercase();
        json!({
            "colocation": replica.order.colocation, "shard": shard.id, "group": shard.group, "stage": stage,
            "lag_ms": progress.lag_ms, "problem": progress.problem,
        })
    };
    let mut described = Vec::new();
    for replica in own.collect::<Vec<_>>() {
        described.push(describe(replica));
    }
    futures::future::join_all(described).await.into()
}

pub async fn reserve_shard(executor: &mut Executor) -> SqlResult<ShardId> {
    let id = executor.coordinator().catalog.reserve_shard().await?;
    executor.transaction.transfers.get_or_insert_default().reserved = Some(id);
    Ok(id)
}
