//! The commands that start and end jobs. A transfer that cuts over ends with its schema change instead.

use crate::CatalogNode;
use crate::state::{self, Applied, MAX_SHARD_COUNT, Outcome, Rejected, State};
use howdah_common::catalog::{Catalog, Change, Shard};
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::{GroupId, JobId, ShardId};
use howdah_common::jobs::{Goal, Job, Order, Pace, Piece, Transfer, TransferState};
use howdah_common::layout::Layout;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

const KEPT_FINISHED_JOBS: usize = 32;
/// Each transfer takes connections in two groups, and a replication slot.
const MAX_PARALLELISM: u32 = 16;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    Start {
        purpose: String,
        orders: Vec<Order>,
        pace: Pace,
        now: u64,
    },
    /// Ends those of its transfers that have not cut over.
    Stop(JobId),
    /// Ends a transfer if it is still pending. A replica that is done is kept from then on.
    End {
        transfer: ShardId,
        state: TransferState,
    },
    DropReplica {
        shard: ShardId,
        group: GroupId,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum JobRejected {
    #[error("job {0} does not exist")]
    NoJob(JobId),
    #[error("the shard does not exist any more")]
    NoShard,
    #[error("worker group {0} does not exist, or is joining or leaving")]
    NoGroup(GroupId),
    #[error("worker group {0} already holds the shard")]
    AlreadyThere(GroupId),
    #[error("worker group {0} holds no replica of the shard")]
    NoReplica(GroupId),
    #[error("its job has been stopped")]
    Stopped,
    #[error("another job is already moving these rows")]
    Busy,
    #[error("only a shard of a hash-distributed table can be split")]
    NotHashed,
    #[error("the split points must be distinct, and lie within the shard but below its highest hash")]
    SplitPoints,
    #[error("the parallelism must be between 1 and {MAX_PARALLELISM}, and a bandwidth limit must be above 0")]
    Pace,
}

impl JobRejected {
    pub fn state(&self) -> SqlState {
        match self {
            JobRejected::Busy | JobRejected::Stopped => SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
            JobRejected::NoJob(_)
            | JobRejected::NoShard
            | JobRejected::NoGroup(_)
            | JobRejected::AlreadyThere(_)
            | JobRejected::NoReplica(_)
            | JobRejected::NotHashed
            | JobRejected::SplitPoints
            | JobRejected::Pace => SqlState::INVALID_PARAMETER_VALUE,
        }
    }
}

/// A cut-over may have been waiting for its pause when its job was stopped.
pub fn check(catalog: &Catalog, change: &Change) -> Result<(), JobRejected> {
    match change {
        Change::CutOver(transfer) if !catalog.jobs.is_pending(transfer.id()) => Err(JobRejected::Stopped),
        _ => Ok(()),
    }
}

impl CatalogNode {
    pub async fn change_jobs(&self, command: Command) -> SqlResult<Option<JobId>> {
        match self.write(state::Command::Jobs(command)).await?? {
            Applied::Job(id) => Ok(id),
            other => Err(SqlError::raised(SqlState::INTERNAL_ERROR, format!("a job command led to {other:?}"))),
        }
    }
}

impl State {
    pub(crate) fn change_jobs(&mut self, command: Command) -> Outcome {
        let mut jobs = Arc::unwrap_or_clone(self.catalog.jobs.clone());
        let mut started = None;
        match command {
            Command::Start { purpose, orders, pace, now } => {
                if !(1..=MAX_PARALLELISM).contains(&pace.parallelism) || pace.bytes_per_second == Some(0) {
                    return Err(JobRejected::Pace.into());
                }
                let transfers = self.plan_transfers(orders)?;
                let copies = transfers.iter().flat_map(|transfer| &transfer.pieces).map(|piece| piece.copy);
                jobs.last_copy = copies.fold(jobs.last_copy, Ord::max);
                let id = JobId(jobs.all.last_key_value().map_or(0, |(id, _)| id.0) + 1);
                let finished: Vec<_> = jobs.all.iter().filter(|(_, job)| job.is_finished()).map(|it| *it.0).collect();
                finished.iter().rev().skip(KEPT_FINISHED_JOBS).for_each(|old| drop(jobs.all.remove(old)));
                jobs.all.insert(id, Job { purpose, transfers, pace, started: now });
                started = Some(id);
            }
            Command::Stop(id) => {
                let transfers = jobs.all.get_mut(&id).ok_or(JobRejected::NoJob(id))?.transfers.iter_mut();
                transfers.filter(|it| it.is_pending()).for_each(|it| it.state = TransferState::Stopped);
            }
            Command::End { transfer, state } => {
                if let Some(transfer) = jobs.transfer_mut(transfer).filter(|it| it.is_pending()) {
                    transfer.state = state;
                    let is_kept = matches!(transfer.order.goal, Goal::Replicate { .. });
                    let kept = (is_kept && transfer.state == TransferState::Done).then(|| transfer.clone());
                    jobs.replicas.extend(kept);
                }
            }
            Command::DropReplica { shard, group } => {
                let goal = Goal::Replicate { shard, on: group };
                let position = jobs.replicas.iter().position(|replica| replica.order.goal == goal);
                jobs.replicas.remove(position.ok_or(JobRejected::NoReplica(group))?);
            }
        }
        self.catalog_mut().jobs = Arc::new(jobs);
        Ok(Applied::Job(started))
    }

    fn plan_transfers(&mut self, orders: Vec<Order>) -> Result<Vec<Transfer>, Rejected> {
        let mut outcomes = Vec::new();
        for (index, order) in orders.iter().enumerate() {
            let earlier = self.catalog.jobs.pending().map(|transfer| &transfer.order).chain(&orders[..index]);
            if earlier.into_iter().any(|other| contend(order, other)) {
                return Err(JobRejected::Busy.into());
            }
            outcomes.push(resulting_shards(&self.catalog, order)?);
        }
        let mut next = self.reserve_shards(outcomes.iter().map(Vec::len).sum::<usize>() as u32)?;
        let mut piece = |shard: Shard| {
            let copy = next;
            next.0 += 1;
            Piece { copy, shard: Shard { id: if shard.id.0 == 0 { copy } else { shard.id }, ..shard } }
        };
        let transfer = |(order, shards): (Order, Vec<Shard>)| Transfer {
            order,
            pieces: shards.into_iter().map(&mut piece).collect(),
            state: TransferState::Pending,
        };
        Ok(orders.into_iter().zip(outcomes).map(transfer).collect())
    }
}

/// A table that is being distributed needs every shard of its co-location to stay where it is.
fn contend(one: &Order, other: &Order) -> bool {
    (one.database, one.colocation) == (other.database, other.colocation)
        && match (&one.goal, &other.goal) {
            (Goal::Distribute { table, .. }, Goal::Distribute { table: other, .. }) => table == other,
            (one, other) => one.source().zip(other.source()).is_none_or(|(one, other)| one == other),
        }
}

fn resulting_shards(catalog: &Catalog, order: &Order) -> Result<Vec<Shard>, Rejected> {
    let database = catalog.database(order.database);
    let colocation = database.colocations.get(&order.colocation).ok_or(JobRejected::NoShard)?;
    let Some(source) = order.goal.source() else { return Ok(colocation.shards.clone()) };
    let source = *colocation.shards.iter().find(|shard| shard.id == source).ok_or(JobRejected::NoShard)?;
    let shards = match order.goal {
        Goal::Move { to: group, .. } | Goal::Replicate { on: group, .. } => {
            if group == source.group || catalog.jobs.replicas.iter().any(|it| it.order.goal == order.goal) {
                return Err(JobRejected::AlreadyThere(group).into());
            }
            vec![Shard { group, ..source }]
        }
        Goal::Split { .. } if colocation.layout != Layout::Hash => return Err(JobRejected::NotHashed.into()),
        Goal::Split { ref into, .. } => {
            let count = (colocation.shards.len() + into.len() - 1) as u32;
            if count > MAX_SHARD_COUNT {
                return Err(Rejected::ShardCount(count));
            }
            let follows = |next: i64, it: &Shard| {
                (next == i64::from(it.min_hash) && it.min_hash <= it.max_hash).then_some(i64::from(it.max_hash) + 1)
            };
            if into.len() < 2
                || into.iter().try_fold(source.min_hash.into(), follows) != Some(i64::from(source.max_hash) + 1)
            {
                return Err(JobRejected::SplitPoints.into());
            }
            into.clone()
        }
        Goal::Distribute { .. } => Vec::new(),
    };
    match shards.iter().find(|shard| !catalog.can_receive(shard.group)) {
        Some(shard) => Err(JobRejected::NoGroup(shard.group).into()),
        None => Ok(shards),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::Request;
    use howdah_common::catalog::Colocation;
    use howdah_common::ids::{ColocationId, DatabaseId};

    const DATABASE: DatabaseId = DatabaseId(5);

    /// One co-location of two shards in group 1, and no other group.
    fn state() -> State {
        let mut state = State::default();
        state.reserve_shards(2).unwrap();
        let shard = |id, min_hash, max_hash| Shard { id: ShardId(id), min_hash, max_hash, group: GroupId(1) };
        let shards = vec![shard(1, i32::MIN, -1), shard(2, 0, i32::MAX)];
        let colocation = Colocation { key_family: "f".into(), layout: Layout::Hash, is_default: true, shards };
        state.catalog_mut().database_mut(DATABASE).colocations.insert(ColocationId(1), Arc::new(colocation));
        state.catalog_mut().groups.insert(GroupId(1), Default::default());
        state
    }

    fn split(state: &mut State, ranges: &[(i32, i32)]) -> Outcome {
        let piece = |&(min_hash, max_hash)| Shard { id: ShardId(0), min_hash, max_hash, group: GroupId(1) };
        let goal = Goal::Split { shard: ShardId(2), into: ranges.iter().map(piece).collect() };
        let orders = vec![Order { database: DATABASE, colocation: ColocationId(1), goal }];
        let start = Command::Start { purpose: "split".into(), orders, pace: Pace::default(), now: 0 };
        state.apply(Request { id: rand::random(), command: state::Command::Jobs(start) })
    }

    #[test]
    fn a_split_must_cover_its_shard_and_takes_effect_only_at_its_cut_over() {
        let mut state = state();
        let before = state.clone();
        for ranges in [&[(0, i32::MAX)][..], &[(0, 5), (7, i32::MAX)], &[(0, 5), (6, 9)], &[(0, -1), (0, i32::MAX)]] {
            assert_eq!(split(&mut state, ranges), Err(JobRejected::SplitPoints.into()));
            assert_eq!(state, before);
        }
        let halves = [(0, 5), (6, i32::MAX)];
        assert_eq!(split(&mut state, &halves), Ok(Applied::Job(Some(JobId(1)))));
        assert_eq!(split(&mut state, &halves), Err(JobRejected::Busy.into()));
        let ids = |state: &State| {
            Vec::from_iter(
                state.catalog.database(DATABASE).colocations[&ColocationId(1)].shards.iter().map(|it| it.id.0),
            )
        };
        assert_eq!(ids(&state), [1, 2]);
        let transfer = state.catalog.jobs.pending().next().unwrap().clone();
        state.catalog_mut().apply(&Change::CutOver(transfer));
        assert_eq!(ids(&state), [1, 3, 4]);
        assert!(state.catalog.jobs.all[&JobId(1)].is_finished());
    }

    #[test]
    fn a_stopped_transfer_cannot_cut_over() {
        let mut state = state();
        split(&mut state, &[(0, 5), (6, i32::MAX)]).unwrap();
        let changes = vec![Change::CutOver(state.catalog.jobs.pending().next().unwrap().clone())];
        state.apply(Request { id: rand::random(), command: state::Command::Jobs(Command::Stop(JobId(1))) }).unwrap();
        let command = state::Command::Propose { prepared_name: "late".into(), changes };
        assert_eq!(state.apply(Request { id: rand::random(), command }), Err(JobRejected::Stopped.into()));
    }
}
