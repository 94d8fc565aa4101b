//! Finds the groups and shards that a step needs for its parameters.

use super::render::Renderer;
use super::stages::Staged;
use super::{Execution, Executor, Formats, Origin, Work};
use howdah_common::catalog::{Colocation, Shard};
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::{ColocationId, GroupId};
use howdah_planner::plan::{Access, Command, CurrentOf, Delivery, Input, Keys, Merge, Sql, Stage, Step, Target};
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
}

#[derive(Clone)]
pub struct Place {
    pub group: GroupId,
    /// In order of hash. None for a fragment that reads no shard.
    pub shards: Vec<Shard>,
}

impl Place {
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
            Routed::Fragment(placed) => placed.places.iter().map(|place| place.tasks().count()).sum(),
            Routed::Rows { shards, .. } => shards.len(),
            Routed::Staged(_) | Routed::Kept(_) | Routed::Spread { .. } => 0,
        }
    }

    /// The group that runs all of it, if one does.
    pub fn only_group(&self) -> Option<GroupId> {
        match self {
            Routed::Fragment(Placed { places, inputs: [], .. }) if places.len() == 1 => Some(places[0].group),
            Routed::Fragment(_) | Routed::Staged(_) | Routed::Kept(_) | Routed::Spread { .. } => None,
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
    groups.into_iter().map(|(group, shards)| Place { group, shards }).collect()
}

/// Where the current row of a cursor is.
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
    let places = by_group([shard].into_iter());
    Ok(Routed::Fragment(Placed {
        sql,
        access: current.write.access,
        inputs: &current.write.inputs,
        recheck: None,
        merge: None,
        places,
    }))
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
                Step::Spread { step, otherwise } if self.may_spread(run) => {
                    return Ok(Routed::Spread { step, otherwise });
                }
                Step::Spread { otherwise, .. } => otherwise,
                Step::Run(fragment) => {
                    let places = match fragment.target {
                        Target::Shards { colocation, .. } if fragment.inputs.iter().any(is_partitioned) => {
                            by_group(self.colocation(colocation)?.shards.iter().copied())
                        }
                        ref target => self.places(target, run).await?,
                    };
                    return Ok(Routed::Fragment(Placed {
                        sql: &fragment.sql,
                        access: fragment.access,
                        inputs: &fragment.inputs,
                        recheck: fragment.recheck.as_ref(),
                        merge: fragment.merge.as_deref(),
                        places,
                    }));
                }
                Step::IfOneShard { colocation, keys, sql, inputs, otherwise } => {
                    let colocation = self.colocation(*colocation)?;
                    let Some(hashes) = self.hashes(keys, run).await? else {
                        step = otherwise;
                        continue;
                    };
                    let shard = *colocation.shard_for(hashes.first().copied().unwrap_or(0));
                    if hashes.iter().all(|hash| (shard.min_hash..=shard.max_hash).contains(hash)) {
                        let access = if command == Command::Select { Access::Read } else { Access::TopLevelWrite };
                        let places = vec![Place { group: shard.group, shards: vec![shard] }];
                        return Ok(Routed::Fragment(Placed {
                            sql,
                            access,
                            inputs,
                            recheck: None,
                            merge: None,
                            places,
                        }));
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

    async fn places(&mut self, target: &Target, run: &mut Execution<'_>) -> SqlResult<Vec<Place>> {
        let (colocation, keys) = match target {
            Target::Home => return Ok(vec![Place { group: GroupId::HOME, shards: Vec::new() }]),
            Target::AnyGroup => return Ok(vec![Place { group: self.any_group(), shards: Vec::new() }]),
            Target::Buckets => return Ok(self.every_group()),
            Target::Shards { colocation, keys, .. } => (self.colocation(*colocation)?, keys),
        };
        let hashes = match keys {
            Some(keys) => self.hashes(keys, run).await?,
            None => run.bound.clone(),
        };
        let Some(mut hashes) = hashes else { return Ok(by_group(colocation.shards.iter().copied())) };
        hashes.resize(hashes.len().max(1), 0);
        hashes.sort_unstable();
        let mut shards: Vec<_> = hashes.into_iter().map(|hash| *colocation.shard_for(hash)).collect();
        shards.dedup();
        Ok(by_group(shards.into_iter()))
    }

    pub(super) fn every_group(&self) -> Vec<Place> {
        self.groups().into_iter().map(|group| Place { group, shards: Vec::new() }).collect()
    }

    /// One that the transaction already uses, or else one that spreads the sessions over the live groups.
    pub fn any_group(&self) -> GroupId {
        self.transaction.preferred_group().unwrap_or_else(|| {
            let groups = self.planned.groups.keys().copied();
            let from_own = groups.clone().cycle().skip(self.leases.handle.number as usize % groups.len().max(1));
            from_own.take(groups.len()).find(|&group| !self.coordinator.links.is_down(group)).unwrap_or(GroupId::HOME)
        })
    }

    pub fn colocation(&self, id: ColocationId) -> SqlResult<Arc<Colocation>> {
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
        let group = self.any_group();
        self.fix_clock(run).await?;
        self.load_types(run, group, &Formats::default()).await?;
        let mut renderer = Renderer::new(run, group, &[]);
        renderer.sql(sql, None);
        let work = Work::new(group, Origin::Planning, vec![renderer.finish(&Formats::default())?]);
        let rows = self.collect_work(vec![work]).await?.into_iter().flat_map(|reply| reply.rows);
        Ok(rows.map(|row| row.first()?.as_ref()?.parse().ok()).collect())
    }
}
