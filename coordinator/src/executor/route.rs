//! Finds the groups and shards that a step needs for its parameters.

use super::render::Renderer;
use super::skipping::Skipped;
use super::stages::Staged;
use super::{Execution, Executor, Formats, Origin, Work};
use howdah_common::catalog::{Colocation, Shard};
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::{ColocationId, GroupId};
use howdah_common::jobs::Piece;
use howdah_common::layout::Layout;
use howdah_planner::plan::{
    Access, Command, CurrentOf, Delivery, Fragment, Input, Keys, Merge, Retained, Sql, Stage, Step, Target,
};
use howdah_planner::skipping::Filter;
use howdah_proto::tasks::{UNSHARDED, shard_bit};
use std::collections::BTreeMap;
use std::sync::Arc;

pub enum Routed<'a> {
    Fragment(Placed<'a>),
    /// The rows of an `INSERT`, as their positions in `rows`, by group and shard.
    Rows {
        head: &'a Sql,
        rows: &'a [Sql],
        tail: &'a Sql,
        shards: Vec<(Shard, Vec<usize>)>,
    },
    /// Each stage is routed when its turn comes.
    Staged(Staged<'a>),
    Kept(&'a Stage),
    /// Either is routed once it is known whether the groups can share a snapshot.
    Spread {
        step: &'a Step,
        otherwise: &'a Step,
    },
    Retained(&'a Retained, Command),
}

/// A fragment, and where it runs.
pub struct Placed<'a> {
    pub sql: &'a Sql,
    pub access: Access,
    pub inputs: &'a [Input],
    pub recheck: Option<&'a Sql>,
    pub merge: Option<&'a Merge>,
    /// At least one.
    pub places: Vec<Place>,
    /// Those that seals may yet apply.
    pub filters: &'a [Filter],
    pub skipped: Skipped,
}

impl<'a> Placed<'a> {
    pub fn on_shard(sql: &'a Sql, access: Access, inputs: &'a [Input], shard: Shard) -> Self {
        let places = vec![Place::new(shard.group, vec![shard])];
        Placed { sql, access, inputs, recheck: None, merge: None, places, filters: &[], skipped: Skipped::new() }
    }

    pub fn on_replica(sql: &'a Sql, piece: &Piece) -> Self {
        let mut placed = Placed::on_shard(sql, Access::Read, &[], Shard { id: piece.copy, ..piece.shard });
        placed.places[0].is_replica = true;
        placed
    }
}

#[derive(Clone)]
pub struct Place {
    pub group: GroupId,
    /// In order of hash. None for a fragment that reads no shard.
    pub shards: Vec<Shard>,
    /// The versions of the seals by which its other shards were left out.
    pub seals: Vec<i64>,
    /// It only checks those, and reads no shard.
    pub is_idle: bool,
    /// An append table, and how many shards it was known to have.
    pub growth: Option<(ColocationId, usize)>,
    /// Its one shard is a replica.
    pub is_replica: bool,
}

impl Place {
    fn new(group: GroupId, shards: Vec<Shard>) -> Self {
        Place { group, shards, seals: Vec::new(), is_idle: false, growth: None, is_replica: false }
    }

    /// The conditions under which its shards are all that count.
    pub fn guards(&self) -> impl Iterator<Item = String> {
        let growth = self.growth.map(|(table, count)| format!("(SELECT howdah.check_growth({table}, {count}))"));
        let seals = (!self.seals.is_empty()).then(|| {
            let versions: Vec<_> = self.seals.iter().map(i64::to_string).collect();
            format!("(SELECT howdah.check_seals('{{{}}}', {}))", versions.join(","), !self.is_idle)
        });
        let replica = self.is_replica.then(|| format!("(SELECT howdah.check_loaded({}))", self.shards[0].id));
        growth.into_iter().chain(seals).chain(replica)
    }

    pub fn mask(&self) -> u64 {
        self.shards.iter().map(|shard| shard_bit(shard.id.0)).reduce(|mask, bit| mask | bit).unwrap_or(UNSHARDED)
    }

    /// One for each copy of the fragment.
    pub fn tasks(&self) -> impl Iterator<Item = Option<&Shard>> {
        self.shards.iter().map(Some).chain(self.shards.is_empty().then_some(None))
    }
}

impl Routed<'_> {
    pub fn task_count(&self) -> usize {
        match self {
            Routed::Fragment(placed) => {
                placed.places.iter().filter(|it| !it.is_idle).map(|place| place.tasks().count()).sum()
            }
            Routed::Rows { shards, .. } => shards.len(),
            Routed::Staged(_) | Routed::Kept(_) | Routed::Spread { .. } | Routed::Retained(..) => 0,
        }
    }

    /// The group that runs all of it, if one does.
    pub fn only_group(&self) -> Option<GroupId> {
        match self {
            Routed::Fragment(Placed { places, inputs: [], .. }) if places.len() == 1 => Some(places[0].group),
            Routed::Fragment(_)
            | Routed::Staged(_)
            | Routed::Kept(_)
            | Routed::Spread { .. }
            | Routed::Retained(..) => None,
            Routed::Rows { shards, .. } => {
                let group = shards.first()?.0.group;
                shards.iter().all(|(shard, _)| shard.group == group).then_some(group)
            }
        }
    }
}

fn is_partitioned(input: &Input) -> bool {
    input.delivery == Delivery::Partitioned
}

fn by_group(shards: impl Iterator<Item = Shard>) -> Vec<Place> {
    let mut groups: BTreeMap<GroupId, Vec<Shard>> = BTreeMap::new();
    shards.for_each(|shard| groups.entry(shard.group).or_default().push(shard));
    groups.into_iter().map(|(group, shards)| Place::new(group, shards)).collect()
}

/// Where the current row of a cursor is.
#[derive(Clone)]
pub struct CurrentRow {
    pub shard: Shard,
    /// Its `ctid`, unless the cursor is open on that shard.
    pub row: Option<String>,
}

fn route_to_cursor<'a>(current: &'a CurrentOf, run: &mut Execution) -> SqlResult<Routed<'a>> {
    let Some(CurrentRow { shard, row }) = run.current_row.take() else {
        return Err(SqlError::unsupported(
            "WHERE CURRENT OF cannot be combined with this WITH",
            "Run the write by itself.",
        ));
    };
    let sql = if row.is_some() { &current.by_row } else { &current.write.sql };
    run.parameters[current.row].value = row.map(Into::into);
    Ok(Routed::Fragment(Placed::on_shard(sql, current.write.access, &current.write.inputs, shard)))
}

impl Executor {
    pub async fn route<'a>(
        &mut self,
        mut step: &'a Step,
        command: Command,
        run: &mut Execution<'_>,
    ) -> SqlResult<Routed<'a>> {
        loop {
            step = match step {
                Step::Refuse { what, hint } => return Err(SqlError::unsupported(what, hint)),
                Step::Staged { stages, last } => return Ok(Routed::Staged(Staged { stages, last, command })),
                Step::CurrentOf(current) => return route_to_cursor(current, run),
                Step::Kept(stage) => return Ok(Routed::Kept(stage)),
                Step::Spread { step, .. } if self.spread.is_running() => step,
                Step::Spread { step, otherwise } => return Ok(Routed::Spread { step, otherwise }),
                Step::Retained(retained) if self.isolation().fixes_snapshot() => &retained.otherwise,
                Step::Retained(retained) => return Ok(Routed::Retained(retained, command)),
                Step::IfEqual { pairs, step, otherwise } => {
                    if pairs.iter().all(|&(one, other)| run.parameters[one] == run.parameters[other]) {
                        step
                    } else {
                        otherwise
                    }
                }
                Step::Run(fragment) => return self.place(fragment, run).await.map(Routed::Fragment),
                Step::IfOneShard { colocation, keys, sql, inputs, otherwise } => {
                    let colocation = self.colocation(*colocation)?;
                    let Some(hashes) = self.hashes(keys, run).await? else {
                        step = otherwise;
                        continue;
                    };
                    let shard = *colocation.shard_for(hashes.first().copied().unwrap_or(0));
                    if hashes.iter().all(|hash| (shard.min_hash..=shard.max_hash).contains(hash)) {
                        let access = command.access_on_one_shard();
                        return Ok(Routed::Fragment(Placed::on_shard(sql, access, inputs, shard)));
                    }
                    otherwise
                }
                Step::InsertRows { colocation, keys, head, rows, tail, otherwise } => {
                    let colocation = self.colocation(*colocation)?;
                    let Some(hashes) = self.hashes(keys, run).await?.filter(|hashes| hashes.len() == rows.len()) else {
                        step = otherwise;
                        continue;
                    };
                    let mut shards = BTreeMap::new();
                    for (row, shard) in hashes.into_iter().map(|hash| *colocation.shard_for(hash)).enumerate() {
                        shards.entry((shard.group, shard.id)).or_insert((shard, Vec::new())).1.push(row);
                    }
                    return Ok(Routed::Rows { head, rows, tail, shards: shards.into_values().collect() });
                }
            }
        }
    }

    async fn place<'a>(&mut self, fragment: &'a Fragment, run: &mut Execution<'_>) -> SqlResult<Placed<'a>> {
        let Fragment { target, sql, access, inputs, recheck, merge } = fragment;
        let (recheck, merge) = (recheck.as_ref(), merge.as_deref());
        let placed = |places| Placed {
            sql,
            access: *access,
            inputs,
            recheck,
            merge,
            places,
            filters: &[],
            skipped: Skipped::new(),
        };
        let (id, keys, filters) = match target {
            Target::Home => return Ok(placed(vec![Place::new(GroupId::HOME, Vec::new())])),
            Target::AnyGroup => return Ok(placed(vec![Place::new(self.any_group(), Vec::new())])),
            Target::Buckets => return Ok(placed(self.every_group())),
            Target::Shards { colocation, keys, filters } => (*colocation, keys, &filters[..]),
        };
        let colocation = self.colocation(id)?;
        let hashes = match keys {
            _ if inputs.iter().any(is_partitioned) => None,
            Some(keys) => self.hashes(keys, run).await?,
            None => run.bound.clone(),
        };
        if let Some(mut hashes) = hashes {
            hashes.resize(hashes.len().max(1), 0);
            hashes.sort_unstable();
            let mut shards: Vec<_> = hashes.into_iter().map(|hash| *colocation.shard_for(hash)).collect();
            shards.dedup();
            return Ok(placed(by_group(shards.into_iter())));
        }
        // Each row of a divided input needs its shard.
        if inputs.iter().any(|input| input.delivery != Delivery::Whole) {
            return Ok(placed(by_group(colocation.shards.iter().copied())));
        }
        let (mut shards, mut skipped) = (colocation.shards.clone(), Skipped::new());
        if let Layout::Range(points) = &colocation.layout {
            skipped = Box::pin(self.within_split_points(points, &mut shards, filters, run)).await?;
        }
        let growth = matches!(colocation.layout, Layout::Append { .. }).then_some((id, shards.len()));
        let places = by_group(shards.into_iter()).into_iter().map(|place| Place { growth, ..place }).collect();
        Ok(Placed { filters, skipped, ..placed(places) })
    }

    pub(super) fn every_group(&self) -> Vec<Place> {
        self.reading_groups().into_iter().map(|group| Place::new(group, Vec::new())).collect()
    }

    /// One that the transaction already uses, or else one that spreads the sessions over the live groups.
    pub fn any_group(&self) -> GroupId {
        let is_current = |&group: &GroupId| self.transaction.snapshot.is_some() || self.planned.is_serving(group);
        self.transaction.preferred_group().filter(is_current).unwrap_or_else(|| {
            let (groups, count) = (self.planned.serving_groups(), self.planned.serving_groups().count());
            let from_own = groups.cycle().skip(self.leases.handle.number as usize % count.max(1));
            from_own.take(count).find(|&group| !self.coordinator.links.is_down(group)).unwrap_or(GroupId::HOME)
        })
    }

    pub fn colocation(&self, id: ColocationId) -> SqlResult<Arc<Colocation>> {
        // Only a coordinator that has missed a pause gets here.
        if self
            .transaction
            .snapshot
            .as_ref()
            .is_some_and(|then| then.cut_overs(self.database) < self.planned.cut_overs(self.database))
        {
            return Err(super::faults::overtaken());
        }
        let found =
            self.planned_catalog().databases.get(&self.database).and_then(|it| it.colocations.get(&id).cloned());
        found.ok_or_else(|| {
            SqlError::raised(SqlState::INTERNAL_ERROR, format!("co-location {id} is not in the catalog"))
        })
    }

    /// `None` if some key says nothing about its shard.
    pub(super) async fn hashes(&mut self, keys: &Keys, run: &mut Execution<'_>) -> SqlResult<Option<Vec<i32>>> {
        match (keys.hashes_of(&run.parameters), &keys.hashes) {
            (None, Some(sql)) => Box::pin(self.ask_for_hashes(sql, run)).await,
            (hashes, _) => Ok(hashes),
        }
    }

    async fn ask_for_hashes(&mut self, sql: &Sql, run: &mut Execution<'_>) -> SqlResult<Option<Vec<i32>>> {
        let rows = self.ask_any_group(run, |renderer| renderer.sql(sql, None)).await?;
        Ok(rows.iter().map(|row| row.first()?.as_ref()?.parse().ok()).collect())
    }

    /// Evaluates a query that uses the statement's parameters and reads no table.
    pub(super) async fn ask_any_group(
        &mut self,
        run: &mut Execution<'_>,
        write: impl FnOnce(&mut Renderer),
    ) -> SqlResult<Vec<Vec<Option<String>>>> {
        let group = self.any_group();
        self.fix_clock(run).await?;
        self.load_types(run, group, &Formats::default()).await?;
        let mut renderer = Renderer::new(run, group, &[]);
        write(&mut renderer);
        let work = Work::new(group, Origin::Planning, vec![renderer.finish(&Formats::default())?]);
        Ok(self.collect_work(vec![work]).await?.into_iter().flat_map(|reply| reply.rows).collect())
    }
}
