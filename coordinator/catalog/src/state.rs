//! The state machine. It uses no clock, randomness or I/O, so every coordinator reaches the same catalog.

use crate::backups::{self, BackupCommand};
use crate::groups::{self, Arrival, GroupRejected};
use crate::jobs::{self, JobRejected};
use crate::restore;
use crate::roster::{self, RosterCommand, RosterRejected};
use howdah_common::catalog::{Catalog, Change, Colocation, PendingChange, Shard};
use howdah_common::error::{SqlError, SqlState};
use howdah_common::group::GroupChange;
use howdah_common::ids::{ColocationId, DatabaseId, GroupId, JobId, SchemaVersion, ShardId, TableId};
use howdah_common::layout::Layout;
use howdah_common::roster::{Join, Standing};
use howdah_common::seal::Seal;
use howdah_common::statistics::TableStatistics;
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::sync::Arc;

/// The most shards that one co-location may have.
pub const MAX_SHARD_COUNT: u32 = 10_000;
/// A request is retried for a few seconds, in which far fewer than this many others commit.
const REMEMBERED_REQUESTS: usize = 4096;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    /// Random, and the same on each retry.
    pub id: u64,
    pub command: Command,
}

impl std::fmt::Display for Request {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "request {:x}", self.id)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    Backups(BackupCommand),
    /// Starts a new cluster from the state of a restore point.
    Restore(Box<State>),
    /// Records a starting worker.
    Register(Arrival),
    /// Changes a group, if it is still at this revision.
    Regroup(GroupId, u64, GroupChange),
    Roster(RosterCommand),
    /// Finds the default co-location of this family, layout and size if `is_default`, or else makes one.
    Colocate {
        database: DatabaseId,
        key_family: String,
        layout: Layout,
        shard_count: u32,
        is_default: bool,
    },
    /// Gives out a shard id, for an append table to grow by.
    ReserveShard,
    /// Replaces the statistics of those of these tables that are still distributed.
    RecordStatistics {
        database: DatabaseId,
        tables: Vec<(TableId, TableStatistics)>,
    },
    /// Replaces or removes the seals of these shards.
    RecordSeals {
        database: DatabaseId,
        seals: Vec<(TableId, ShardId, Option<Seal>)>,
    },
    Jobs(jobs::Command),
    /// Records a schema change as pending, unless another one is.
    Propose {
        prepared_name: String,
        changes: Vec<Change>,
    },
    /// Ends the pending change if it leads to `version`.
    Settle {
        version: SchemaVersion,
        committed: bool,
    },
}

pub type Outcome = Result<Applied, Rejected>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Applied {
    Recorded,
    Registered {
        era: u64,
    },
    Colocated(ColocationId),
    RecordedStatistics,
    Reserved(ShardId),
    /// With the id of one that has started.
    Job(Option<JobId>),
    Proposed(SchemaVersion),
    Settled,
    Regrouped,
    ChangedRoster,
}

/// A rejection changes nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Rejected {
    #[error(transparent)]
    Roster(#[from] RosterRejected),
    #[error(transparent)]
    Group(#[from] GroupRejected),
    #[error(transparent)]
    Job(#[from] JobRejected),
    #[error("the shard count must be between 1 and {MAX_SHARD_COUNT}, not {0}")]
    ShardCount(u32),
    #[error("no worker has joined the cluster yet")]
    NoGroups,
    #[error("the cluster has used up its shard ids")]
    ShardIdsExhausted,
    #[error("another schema change is being committed")]
    Pending(PendingChange),
}

impl From<Rejected> for SqlError {
    fn from(rejected: Rejected) -> Self {
        let state = match rejected {
            Rejected::ShardCount(_) => SqlState::INVALID_PARAMETER_VALUE,
            Rejected::Job(ref rejected) => rejected.state(),
            Rejected::ShardIdsExhausted => SqlState::PROGRAM_LIMIT_EXCEEDED,
            Rejected::Roster(_) | Rejected::Group(_) | Rejected::NoGroups | Rejected::Pending(_) => {
                SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE
            }
        };
        SqlError::raised(state, rejected.to_string())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub catalog: Arc<Catalog>,
    last_colocation: ColocationId,
    last_shard: ShardId,
    /// The latest requests that took effect, oldest first, so that a retry takes none.
    pub(crate) recent: VecDeque<(u64, Applied)>,
}

impl State {
    pub fn apply(&mut self, request: Request) -> Outcome {
        if let Some((_, applied)) = self.recent.iter().find(|(id, _)| *id == request.id) {
            return Ok(applied.clone());
        }
        let applied = match request.command {
            Command::Backups(command) => backups::apply(&mut self.catalog_mut().backups, command),
            Command::Restore(seed) => restore::apply(self, *seed),
            Command::Register(arrival) => self.register(arrival)?,
            Command::Regroup(group, revision, change) => {
                groups::change(self.catalog_mut(), group, revision, change).map(|()| Applied::Regrouped)?
            }
            Command::Roster(command) => roster::apply(self.catalog_mut(), command).map(|()| Applied::ChangedRoster)?,
            Command::Colocate { database, key_family, layout, shard_count, is_default } => {
                Applied::Colocated(self.colocate(database, key_family, layout, shard_count, is_default)?)
            }
            Command::RecordStatistics { database, tables } => self.record_statistics(database, tables),
            Command::RecordSeals { database, seals } => self.record_seals(database, seals),
            Command::Jobs(command) => self.change_jobs(command)?,
            Command::ReserveShard => Applied::Reserved(self.reserve_shards(1)?),
            Command::Propose { prepared_name, changes } => Applied::Proposed(self.propose(prepared_name, changes)?),
            Command::Settle { version, committed } => {
                self.catalog_mut().settle(version, committed);
                Applied::Settled
            }
        };
        if self.recent.len() == REMEMBERED_REQUESTS {
            self.recent.pop_front();
        }
        self.recent.push_back((request.id, applied.clone()));
        Ok(applied)
    }

    fn register(&mut self, arrival: Arrival) -> Outcome {
        let group = arrival.group;
        let is_late = match self.catalog.standing(group) {
            Some(Standing::Removed) => return Err(RosterRejected::Removed(group).into()),
            known => known.is_none() && self.has_schema(),
        };
        if self.has_schema() {
            roster::check_data(&self.catalog, &arrival)?;
        }
        let era = groups::register(self.catalog_mut(), arrival)?;
        if is_late {
            self.catalog_mut().roster.standings.insert(group, Standing::Joining(Join::default()));
        }
        Ok(Applied::Registered { era })
    }

    fn has_schema(&self) -> bool {
        let Catalog { roster, schema_version, pending, .. } = &*self.catalog;
        roster.is_closed || schema_version.0 > 0 || pending.is_some() || self.last_colocation.0 > 0
    }

    fn colocate(
        &mut self,
        database: DatabaseId,
        key_family: String,
        layout: Layout,
        shard_count: u32,
        is_default: bool,
    ) -> Result<ColocationId, Rejected> {
        if !(1..=MAX_SHARD_COUNT).contains(&shard_count) {
            return Err(Rejected::ShardCount(shard_count));
        }
        let known = self.catalog.database(database);
        let default = known.colocations.iter().find(|(_, known)| {
            let is_alike = known.key_family == key_family && known.layout == layout;
            known.is_default && is_alike && known.shards.len() == shard_count as usize
        });
        if is_default && let Some((&id, _)) = default {
            return Ok(id);
        }
        if self.catalog.groups.is_empty() {
            return Err(Rejected::NoGroups);
        }
        let first = self.reserve_shards(shard_count)?;
        self.last_colocation.0 += 1;

        let lower_bound = |index: u32| i64::from(i32::MIN) + (i64::from(index) << 32) / i64::from(shard_count);
        // Co-locations of a single shard go to the groups in turn.
        let singles = known.colocations.values().filter(|known| known.layout == Layout::Single);
        let groups =
            self.catalog.placing_groups().cycle().skip(if layout == Layout::Single { singles.count() } else { 0 });
        let shards = (0..shard_count).zip(groups).map(|(index, group)| {
            let id = ShardId(first.0 + index);
            let (min_hash, max_hash) = match layout {
                Layout::Hash | Layout::Single => (lower_bound(index) as i32, (lower_bound(index + 1) - 1) as i32),
                Layout::Range(_) => (index as i32, index as i32),
                Layout::Append { .. } => return Shard::appended(id, group),
            };
            Shard { id, min_hash, max_hash, group }
        });
        let shards = shards.collect();
        let (id, colocation) = (self.last_colocation, Colocation { key_family, layout, is_default, shards });
        self.catalog_mut().database_mut(database).colocations.insert(id, Arc::new(colocation));
        Ok(id)
    }

    fn record_statistics(&mut self, database: DatabaseId, tables: Vec<(TableId, TableStatistics)>) -> Applied {
        for (table, statistics) in tables {
            if self.catalog.database(database).tables.contains_key(&table) {
                self.catalog_mut().database_mut(database).statistics.insert(table, Arc::new(statistics));
            }
        }
        Applied::RecordedStatistics
    }

    fn record_seals(&mut self, database: DatabaseId, seals: Vec<(TableId, ShardId, Option<Seal>)>) -> Applied {
        for (table, shard, seal) in seals {
            if self.catalog.database(database).tables.contains_key(&table) {
                let known = Arc::make_mut(self.catalog_mut().database_mut(database).seals.entry(table).or_default());
                match seal {
                    Some(seal) => known.insert(shard, seal),
                    None => known.remove(&shard),
                };
            }
        }
        Applied::RecordedStatistics
    }

    /// Returns the first id. An id must fit a position.
    pub(crate) fn reserve_shards(&mut self, count: u32) -> Result<ShardId, Rejected> {
        let earlier = self.last_shard.0;
        let last = earlier.checked_add(count).filter(|&last| i32::try_from(last).is_ok());
        self.last_shard.0 = last.ok_or(Rejected::ShardIdsExhausted)?;
        Ok(ShardId(earlier + 1))
    }

    fn propose(&mut self, prepared_name: String, changes: Vec<Change>) -> Result<SchemaVersion, Rejected> {
        match &self.catalog.pending {
            Some(pending) if pending.prepared_name == prepared_name => Ok(pending.version),
            Some(pending) => Err(Rejected::Pending(pending.clone())),
            None => {
                changes.iter().try_for_each(|change| roster::check(&self.catalog, change))?;
                changes.iter().try_for_each(|change| crate::jobs::check(&self.catalog, change))?;
                let version = SchemaVersion(self.catalog.schema_version.0 + 1);
                self.catalog_mut().pending = Some(PendingChange { version, prepared_name, changes });
                Ok(version)
            }
        }
    }

    pub(crate) fn catalog_mut(&mut self) -> &mut Catalog {
        Arc::make_mut(&mut self.catalog)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use howdah_common::catalog::{Distribution, Secret};

    const DATABASE: DatabaseId = DatabaseId(5);

    fn run(state: &mut State, command: Command) -> Outcome {
        state.apply(Request { id: rand::random(), command })
    }

    fn register(id: u32, name: &str, address: &str) -> Command {
        let key = Secret(format!("key of {name}"));
        let arrival =
            Arrival { group: GroupId(id), name: name.into(), address: address.into(), key, ..Arrival::default() };
        Command::Register(arrival)
    }

    fn colocate(key_family: &str, shard_count: u32, is_default: bool) -> Command {
        Command::Colocate {
            database: DATABASE,
            key_family: key_family.into(),
            layout: Layout::Hash,
            shard_count,
            is_default,
        }
    }

    fn propose(name: &str, table: u32) -> Command {
        let change =
            Change::Distribute { database: DATABASE, table: TableId(table), distribution: Distribution::Reference };
        Command::Propose { prepared_name: name.into(), changes: vec![change] }
    }

    fn settle(version: u64, committed: bool) -> Command {
        Command::Settle { version: SchemaVersion(version), committed }
    }

    fn two_groups() -> State {
        let mut state = State::default();
        run(&mut state, register(1, "one", "a:1")).unwrap();
        run(&mut state, register(2, "two", "a:2")).unwrap();
        state
    }

    #[test]
    fn a_restarted_worker_gets_a_new_era_and_the_first_key() {
        let mut state = two_groups();
        run(&mut state, propose("first", 1)).unwrap();
        assert_eq!(run(&mut state, register(2, "two", "b:2")), Ok(Applied::Registered { era: 3 }));
        assert_eq!(state.catalog.groups[&GroupId(2)].address, "b:2");
        assert_eq!(state.catalog.cluster_key.0, "key of one");
    }

    #[test]
    fn strange_workers_are_refused() {
        let mut state = two_groups();
        assert!(matches!(
            run(&mut state, register(2, "other", "a:3")),
            Err(Rejected::Group(GroupRejected::GroupTaken { .. }))
        ));
        assert!(matches!(
            run(&mut state, register(3, "two", "a:3")),
            Err(Rejected::Group(GroupRejected::NameTaken { .. }))
        ));
    }

    #[test]
    fn a_group_that_comes_after_the_schema_has_to_join() {
        let close = Command::Roster(RosterCommand::Close);
        for schema in [vec![close], vec![colocate("f", 4, true)], vec![propose("p", 1), settle(1, true)]] {
            let mut state = two_groups();
            schema.into_iter().for_each(|command| assert!(run(&mut state, command).is_ok()));
            run(&mut state, register(3, "three", "a:3")).unwrap();
            run(&mut state, colocate("g", 6, true)).unwrap();
            assert_eq!(Vec::from_iter(state.catalog.serving_groups()), [GroupId(1), GroupId(2)]);
            let database = state.catalog.database(DATABASE);
            assert!(database.colocations.values().flat_map(|it| &it.shards).all(|shard| shard.group != GroupId(3)));
        }
    }

    #[test]
    fn shards_cover_every_hash_evenly_under_fresh_ids() {
        let mut state = two_groups();
        let mut last_id = 0;
        for count in [1, 2, 7, 32, MAX_SHARD_COUNT] {
            let Ok(Applied::Colocated(id)) = run(&mut state, colocate("f", count, true)) else { panic!("refused") };
            let mut next_hash = i64::from(i32::MIN);
            for (index, shard) in state.catalog.database(DATABASE).colocations[&id].shards.iter().enumerate() {
                assert_eq!((i64::from(shard.min_hash), shard.id.0), (next_hash, last_id + 1));
                assert_eq!(shard.group.0 as usize, 1 + index % 2);
                (next_hash, last_id) = (i64::from(shard.max_hash) + 1, shard.id.0);
                assert!((next_hash - i64::from(shard.min_hash)).abs_diff((1 << 32) / i64::from(count)) <= 1);
            }
            assert_eq!(next_hash, 1 << 31);
        }
    }

    #[test]
    fn only_the_matching_default_colocation_is_shared() {
        let mut state = two_groups();
        let asked = [("f", 4, false, 1), ("f", 4, true, 2), ("f", 4, true, 2), ("g", 4, true, 3), ("f", 8, true, 4)];
        for (family, count, is_default, id) in asked.into_iter().chain([("f", 4, false, 5)]) {
            assert_eq!(run(&mut state, colocate(family, count, is_default)), Ok(Applied::Colocated(ColocationId(id))));
        }
        for count in [0, MAX_SHARD_COUNT + 1] {
            assert_eq!(run(&mut state, colocate("f", count, true)), Err(Rejected::ShardCount(count)));
        }
        assert_eq!(run(&mut State::default(), colocate("f", 4, true)), Err(Rejected::NoGroups));
    }

    #[test]
    fn one_change_is_pending_at_a_time_and_only_a_commit_applies_it() {
        let mut state = two_groups();
        for _ in 0..2 {
            assert_eq!(run(&mut state, propose("first", 1)), Ok(Applied::Proposed(SchemaVersion(1))));
        }
        let Err(Rejected::Pending(other)) = run(&mut state, propose("second", 2)) else { panic!("accepted") };
        assert_eq!(other.prepared_name, "first");
        run(&mut state, settle(1, false)).unwrap();
        assert_eq!(run(&mut state, propose("second", 2)), Ok(Applied::Proposed(SchemaVersion(2))));
        run(&mut state, settle(1, true)).unwrap();
        assert!(state.catalog.pending.is_some());
        run(&mut state, settle(2, true)).unwrap();
        assert_eq!(state.catalog.database(DATABASE).tables.keys().collect::<Vec<_>>(), [&TableId(2)]);
    }

    #[test]
    fn a_late_retry_takes_no_effect() {
        for command in [register(1, "one", "a:1"), colocate("f", 4, false), propose("first", 1)] {
            let (mut state, request) = (two_groups(), Request { id: 7, command });
            let outcome = state.apply(request.clone());
            run(&mut state, settle(1, true)).unwrap();
            let before = state.clone();
            assert_eq!(state.apply(request), outcome);
            assert_eq!(state, before);
        }
    }
}
