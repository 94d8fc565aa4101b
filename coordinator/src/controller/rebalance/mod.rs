//! The rebalancer. It measures the shards, plans their moves, and starts a job that carries those out.

mod plan;
mod weights;

use crate::Coordinator;
use howdah_common::catalog::Catalog;
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::{ColocationId, DatabaseId, GroupId, JobId, ShardId};
use howdah_common::jobs::{Goal, Job, Order, Pace};
use plan::{Aim, Unit};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

const REBALANCE: &str = "rebalance";
const DRAIN: &str = "drain";
const DEFAULT_TOLERANCE: f64 = 0.1;
/// So that empty shards are spread too.
const LEAST_SIZE: u64 = 8192;

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Strategy {
    #[default]
    SizeAndLoad,
    DiskSize,
    ShardCount,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Wish {
    pub strategy: Strategy,
    pub tolerance: Option<f64>,
    pub only_drains: bool,
    pub max_moves: Option<usize>,
    /// Evens out this co-location by itself.
    pub only: Option<(DatabaseId, ColocationId)>,
    /// Moves only this group's shards.
    pub source: Option<GroupId>,
    pub excluded: BTreeSet<ShardId>,
}

pub struct Plan {
    pub moves: Vec<Move>,
    /// The bytes in each group's shards, before and after.
    pub sizes: BTreeMap<GroupId, [u64; 2]>,
    pub database_names: BTreeMap<DatabaseId, String>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Move {
    pub database: DatabaseId,
    pub colocation: ColocationId,
    pub shard: ShardId,
    pub from: GroupId,
    pub to: GroupId,
    pub bytes: u64,
}

/// The latest of the rebalancer's jobs, and preferably one that is running.
pub fn latest_job(catalog: &Catalog) -> Option<(JobId, &Job)> {
    let own = catalog.jobs.all.iter().filter(|(_, job)| [REBALANCE, DRAIN].contains(&job.purpose.as_str()));
    own.max_by_key(|(id, job)| (!job.is_finished(), **id)).map(|(id, job)| (*id, job))
}

pub fn running_job(catalog: &Catalog) -> Option<JobId> {
    latest_job(catalog).filter(|(_, job)| !job.is_finished()).map(|(id, _)| id)
}

impl Coordinator {
    pub async fn plan_rebalance(self: &Arc<Self>, wish: &Wish) -> SqlResult<Plan> {
        let tolerance = wish.tolerance.unwrap_or(DEFAULT_TOLERANCE);
        if !(0.0..1.0).contains(&tolerance) {
            let message = format!("the threshold must be at least 0 and below 1, not {tolerance}");
            return Err(SqlError::raised(SqlState::INVALID_PARAMETER_VALUE, message));
        }
        let catalog = self.catalog.refresh().await?;
        let with_load = wish.strategy == Strategy::SizeAndLoad && !wish.only_drains;
        let (database_names, weights) = weights::measure(self, &catalog, with_load).await?;
        let (mut stays, mut units) = (Vec::new(), Vec::new());
        for (family, (database, colocation)) in colocations(&catalog, wish).into_iter().enumerate() {
            let is_here = |order: &&Order| (order.database, order.colocation) == (database, colocation);
            let busy: Vec<_> = catalog.jobs.pending().map(|transfer| &transfer.order).filter(is_here).collect();
            for shard in catalog.database(database).colocations.get(&colocation).iter().flat_map(|it| &it.shards) {
                let weight = weights.get(&(database, shard.id, shard.group)).copied().unwrap_or_default();
                let order = busy.iter().find(|order| order.goal.source().is_none_or(|source| source == shard.id));
                let group = if let Some(Order { goal: Goal::Move { to, .. }, .. }) = order { *to } else { shard.group };
                let is_wanted = wish.source.is_none_or(|source| source == group) && !wish.excluded.contains(&shard.id);
                let size = if wish.strategy == Strategy::ShardCount { 1 } else { weight.bytes.max(LEAST_SIZE) };
                let is_movable = is_wanted && order.is_none() && database_names.contains_key(&database);
                units.push(Unit { group, family, size, load: weight.rows, is_movable });
                stays.push(Move { database, colocation, shard: shard.id, from: group, to: group, bytes: weight.bytes });
            }
        }
        let (accepting, aim) =
            (Vec::from_iter(catalog.accepting_groups()), Aim { tolerance, only_drains: wish.only_drains });
        let chosen = tokio::task::spawn_blocking(move || plan::plan(&units, &accepting, aim)).await;
        let chosen = chosen.map_err(|error| SqlError::raised(SqlState::INTERNAL_ERROR, error.to_string()))?;
        let moves = chosen.into_iter().map(|(unit, to)| Move { to, ..stays[unit] });
        let moves: Vec<_> = moves.take(wish.max_moves.unwrap_or(usize::MAX)).collect();
        Ok(Plan { sizes: sizes(&catalog, &stays, &moves), moves, database_names })
    }

    /// There is no job if nothing has to move.
    pub async fn start_rebalance(&self, moves: &[Move], pace: Pace) -> SqlResult<Option<JobId>> {
        if let Some(job) = running_job(&self.catalog.current()) {
            let message = format!("the rebalancer is already running, as job {job}");
            return Err(SqlError::raised(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message));
        }
        self.start_moves(REBALANCE, moves, pace).await
    }

    /// Makes a group draining, and starts to move its shards away. There is no job once it has none.
    ///
    /// Other jobs may be using some of its shards, or bringing it more. So a caller that wants it empty calls again when
    /// the job has ended.
    pub async fn start_drain(
        self: &Arc<Self>,
        group: GroupId,
        strategy: Strategy,
        pace: Pace,
    ) -> SqlResult<Option<JobId>> {
        self.set_draining(group, true).await?;
        let wish = Wish { strategy, only_drains: true, source: Some(group), ..Wish::default() };
        loop {
            self.check_databases_in(group).await?;
            let before = self.catalog.current();
            if let Some(job) = self.start_moves(DRAIN, &self.plan_rebalance(&wish).await?.moves, pace).await? {
                return Ok(Some(job));
            }
            let is_bringing = |now: &Catalog| {
                let moving = now.jobs.pending().filter(|it| !matches!(it.order.goal, Goal::Replicate { .. }));
                moving.flat_map(|it| &it.pieces).any(|piece| piece.shard.group == group)
            };
            let now = self.catalog.current();
            if !now.shard_counts().contains_key(&group) && !is_bringing(&now) {
                return Ok(None);
            } else if now.accepting_groups().any(|accepting| accepting == group) {
                let message = format!("worker group {group} is no longer draining");
                return Err(SqlError::raised(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message));
            }
            self.catalog_when(|now| now.jobs != before.jobs || now.schema_version != before.schema_version).await;
        }
    }

    async fn start_moves(&self, purpose: &str, moves: &[Move], pace: Pace) -> SqlResult<Option<JobId>> {
        let order = |&Move { database, colocation, shard, to, .. }| Order {
            database,
            colocation,
            goal: Goal::Move { shard, to },
        };
        match moves {
            [] => Ok(None),
            _ => self.start_job(purpose, moves.iter().map(order).collect(), pace).await.map(Some),
        }
    }
}

fn colocations(catalog: &Catalog, wish: &Wish) -> BTreeSet<(DatabaseId, ColocationId)> {
    let all = catalog.databases.iter().flat_map(|(id, database)| database.used_colocations().map(|used| (*id, used)));
    all.filter(|&found| wish.only.is_none_or(|only| only == found)).collect()
}

fn sizes(catalog: &Catalog, stays: &[Move], moves: &[Move]) -> BTreeMap<GroupId, [u64; 2]> {
    let mut sizes: BTreeMap<_, _> = catalog.serving_groups().map(|group| (group, [0; 2])).collect();
    for shard in stays {
        sizes.entry(shard.from).or_default().iter_mut().for_each(|size| *size += shard.bytes);
    }
    for moved in moves {
        sizes.entry(moved.from).or_default()[1] -= moved.bytes;
        sizes.entry(moved.to).or_default()[1] += moved.bytes;
    }
    sizes
}
