//! What part each worker group takes in the cluster, and where the coordinators are.

use crate::catalog::{Catalog, Change, Database, Distribution};
use crate::ids::{ColocationId, CoordinatorId, GroupId, SchemaVersion};
use crate::layout::Layout;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Roster {
    /// Set before the first DDL reaches a group. A group that registers later has to join.
    pub is_closed: bool,
    /// A registered group that is absent is active.
    pub standings: BTreeMap<GroupId, Standing>,
    /// Groups that have joined, and that some transaction's snapshot may not cover. New tables keep away from them. Moves
    /// need not, because a cut-over waits for such transactions.
    pub newcomers: BTreeSet<GroupId>,
    /// Where each coordinator last said that other daemons reach it.
    pub coordinators: BTreeMap<CoordinatorId, String>,
    /// Their ids are not used again. Raft needs their addresses until it has let them go.
    pub former_coordinators: BTreeMap<CoordinatorId, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Standing {
    /// It is being given the schema, and takes no part in statements, cuts or commits.
    Joining(Join),
    Active,
    /// As active, but it gets no new shards and the rebalancer empties it.
    Draining,
    /// It takes no part any more. Transactions that it has decided may still ask it for their outcome.
    Leaving,
    /// It is no longer in [`Catalog::groups`], and its id is not used again.
    Removed,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Join {
    /// Numbers the copies of the schema. Only the latest can make the group active.
    pub attempt: u64,
    /// How many of them have failed, and why the last one did.
    pub failures: u64,
    pub obstacle: Option<String>,
}

/// Part of a schema change, made while no DDL and no write to a reference table is under way.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum RosterChange {
    /// A joining group has the schema as it is at this [`Catalog::plan_version`], and becomes active.
    Admit {
        group: GroupId,
        attempt: u64,
        version: SchemaVersion,
    },
    /// No snapshot is older than the group any more, so it ceases to be a newcomer.
    Settle {
        group: GroupId,
    },
    Drain {
        group: GroupId,
        is_draining: bool,
    },
    /// An empty group starts leaving.
    Release {
        group: GroupId,
    },
}

impl Standing {
    pub fn name(&self) -> &'static str {
        match self {
            Standing::Joining(_) => "joining",
            Standing::Active => "active",
            Standing::Draining => "draining",
            Standing::Leaving => "leaving",
            Standing::Removed => "removed",
        }
    }

    pub fn obstacle(&self) -> Option<&str> {
        if let Standing::Joining(join) = self { join.obstacle.as_deref() } else { None }
    }

    /// Whether the group takes part in statements, cuts and commits.
    pub fn is_serving(&self) -> bool {
        matches!(self, Standing::Active | Standing::Draining)
    }
}

impl Catalog {
    /// `None` for a group that has never registered.
    pub fn standing(&self, group: GroupId) -> Option<&Standing> {
        self.roster.standings.get(&group).or_else(|| self.groups.contains_key(&group).then_some(&Standing::Active))
    }

    /// Active groups are never among them.
    pub fn groups_that(&self, is_wanted: fn(&Standing) -> bool) -> Vec<GroupId> {
        self.roster.standings.iter().filter(|(_, standing)| is_wanted(standing)).map(|(id, _)| *id).collect()
    }

    pub fn is_serving(&self, group: GroupId) -> bool {
        self.standing(group).is_some_and(Standing::is_serving)
    }

    /// The groups that take part in statements, cuts and commits, in order. The others in [`Catalog::groups`] do not.
    pub fn serving_groups(&self) -> impl Iterator<Item = GroupId> + Clone {
        self.groups.keys().copied().filter(|&group| self.is_serving(group))
    }

    /// The groups that may be given shards, in order.
    pub fn accepting_groups(&self) -> impl Iterator<Item = GroupId> + Clone {
        self.groups.keys().copied().filter(|&group| self.standing(group) == Some(&Standing::Active))
    }

    /// Those of them that get the shards which a transaction makes, in order.
    pub fn placing_groups(&self) -> impl Iterator<Item = GroupId> + Clone {
        let is_settled = |group: GroupId| !self.roster.newcomers.contains(&group);
        let has_choice = self.accepting_groups().any(is_settled);
        self.accepting_groups().filter(move |&group| !has_choice || is_settled(group))
    }

    /// As `howdah status` shows it.
    pub fn standing_name(&self, group: GroupId) -> Option<&'static str> {
        let name = |standing: &Standing| match standing {
            Standing::Active if self.roster.newcomers.contains(&group) => "settling",
            _ => standing.name(),
        };
        self.standing(group).map(name)
    }

    /// Whether the pending change makes the group active. It may have committed.
    pub fn is_being_admitted(&self, id: GroupId) -> bool {
        self.pending_roster_changes().any(|change| matches!(change, RosterChange::Admit { group, .. } if group == id))
    }

    /// Whether a job may bring shards to the group.
    pub fn can_receive(&self, group: GroupId) -> bool {
        self.is_serving(group) && self.pending_roster_changes().all(|change| change != RosterChange::Release { group })
    }

    fn pending_roster_changes(&self) -> impl Iterator<Item = RosterChange> {
        self.pending.iter().flat_map(|pending| &pending.changes).filter_map(|change| match change {
            Change::Roster(change) => Some(*change),
            _ => None,
        })
    }

    /// Finds a group by its worker's name or address, or by its number.
    pub fn group_named(&self, name: &str) -> Option<GroupId> {
        let named = self.groups.iter().find(|(_, group)| group.name == name || group.address == name);
        named.map(|(id, _)| *id).or_else(|| name.parse().ok().map(GroupId).filter(|id| self.groups.contains_key(id)))
    }

    pub fn name_of(&self, group: GroupId) -> String {
        self.groups.get(&group).map_or_else(|| format!("group {group}"), |group| group.name.clone())
    }

    /// How many shards of tables each group holds, in all databases.
    pub fn shard_counts(&self) -> BTreeMap<GroupId, u64> {
        let mut counts = BTreeMap::new();
        for group in self.databases.values().flat_map(|database| database.shard_groups()) {
            *counts.entry(group).or_default() += 1;
        }
        counts
    }

    pub(crate) fn change_roster(&mut self, change: RosterChange) {
        let Roster { standings, newcomers, .. } = &mut self.roster;
        match change {
            RosterChange::Admit { group, .. } => {
                standings.remove(&group);
                newcomers.insert(group);
            }
            RosterChange::Settle { group } => drop(newcomers.remove(&group)),
            RosterChange::Drain { group, is_draining: false } => drop(standings.remove(&group)),
            RosterChange::Drain { group, is_draining: true } => drop(standings.insert(group, Standing::Draining)),
            RosterChange::Release { group } => {
                standings.insert(group, Standing::Leaving);
                newcomers.remove(&group);
            }
        }
        self.spread_unused_colocations();
    }

    /// A co-location outlives its tables, and the next table that joins it must get shards where they belong now.
    fn spread_unused_colocations(&mut self) {
        let placing: Vec<_> = self.placing_groups().collect();
        for (id, database) in &mut self.databases {
            let database = Arc::make_mut(database);
            let filling = self.jobs.pending().filter(|it| it.order.database == *id).map(|it| it.order.colocation);
            let used: BTreeSet<_> = database.used_colocations().chain(filling).collect();
            for (id, colocation) in database.colocations.iter_mut().filter(|(id, _)| !used.contains(id)) {
                let first = if colocation.layout == Layout::Single { id.0 as usize } else { 0 };
                let groups = placing.iter().cycle().skip(first % placing.len().max(1));
                Arc::make_mut(colocation).shards.iter_mut().zip(groups).for_each(|(shard, &to)| shard.group = to);
            }
        }
    }
}

impl Database {
    /// That of each shard of each table.
    pub fn shard_groups(&self) -> impl Iterator<Item = GroupId> {
        let colocations = self.used_colocations().filter_map(|id| self.colocations.get(&id));
        colocations.flat_map(|colocation| &colocation.shards).map(|shard| shard.group)
    }

    /// That of each distributed table, so one may come several times.
    pub fn used_colocations(&self) -> impl Iterator<Item = ColocationId> {
        self.tables.values().filter_map(|distribution| match distribution {
            Distribution::Sharded { colocation, .. } => Some(*colocation),
            Distribution::Reference => None,
        })
    }
}
