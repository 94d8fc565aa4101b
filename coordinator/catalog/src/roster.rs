//! The commands by which worker groups and coordinators come and go.

use crate::CatalogNode;
use crate::groups::Arrival;
use crate::state::{Command, Rejected};
use howdah_common::catalog::{Catalog, Change};
use howdah_common::error::SqlResult;
use howdah_common::ids::{CoordinatorId, GroupId};
use howdah_common::roster::{Join, RosterChange, Standing};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum RosterCommand {
    /// From now on a new group has to join.
    Close,
    /// Starts the copy of the schema with this number, which must be the next.
    BeginCopy {
        group: GroupId,
        attempt: u64,
    },
    FailCopy {
        group: GroupId,
        obstacle: String,
    },
    /// Removes a group that is joining or leaving.
    Forget {
        group: GroupId,
    },
    Announce {
        coordinator: CoordinatorId,
        address: String,
    },
    ForgetCoordinator {
        coordinator: CoordinatorId,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum RosterRejected {
    #[error("there is no worker group {0}")]
    Unknown(GroupId),
    #[error("worker group {0} is {1}")]
    Unfit(GroupId, String),
    #[error("worker group {0} was removed; start the worker with a new group number and an empty directory")]
    Removed(GroupId),
    #[error("the copy of the schema in worker group {0} is out of date")]
    Outdated(GroupId),
    #[error(
        "this worker's directory lacks the data of group {0}, and no standby has it; give the worker its former directory. \
         If that is lost, remove the group if it holds no shard, and otherwise restore the cluster from a backup"
    )]
    OtherData(GroupId),
    #[error("the home group cannot be removed")]
    Home,
    #[error("worker group {0} still holds shards; drain it first")]
    NotEmpty(GroupId),
    #[error(
        "worker group {0} holds a replica of a shard, or a job is bringing it one; see howdah_replicas and `howdah jobs`"
    )]
    Involved(GroupId),
    #[error("worker group {0} is the last one that accepts shards")]
    Last(GroupId),
    #[error("coordinator {0} was removed, and its id cannot be used again")]
    FormerCoordinator(CoordinatorId),
    #[error("coordinator {0} is the last one")]
    LastCoordinator(CoordinatorId),
}

impl CatalogNode {
    pub async fn change_roster(&self, command: RosterCommand) -> SqlResult<()> {
        self.write(Command::Roster(command)).await??;
        Ok(())
    }

    /// Says early what proposing the change would.
    pub fn check_roster_change(&self, change: RosterChange) -> SqlResult<()> {
        Ok(check(&self.current(), &Change::Roster(change)).map_err(Rejected::from)?)
    }
}

pub fn apply(catalog: &mut Catalog, command: RosterCommand) -> Result<(), RosterRejected> {
    match command {
        RosterCommand::Close => catalog.roster.is_closed = true,
        RosterCommand::BeginCopy { group, attempt } => match join_of(catalog, group)? {
            join if join.attempt + 1 == attempt => join.attempt = attempt,
            _ => return Err(RosterRejected::Outdated(group)),
        },
        RosterCommand::FailCopy { group, obstacle } => {
            let join = join_of(catalog, group)?;
            (join.failures, join.obstacle) = (join.failures + 1, Some(obstacle));
        }
        RosterCommand::Forget { group } => {
            if !matches!(catalog.standing(group), Some(Standing::Leaving | Standing::Removed)) {
                join_of(catalog, group)?;
            }
            catalog.groups.remove(&group);
            catalog.roster.standings.insert(group, Standing::Removed);
        }
        RosterCommand::Announce { coordinator, address } => {
            if catalog.roster.former_coordinators.contains_key(&coordinator) {
                return Err(RosterRejected::FormerCoordinator(coordinator));
            }
            catalog.roster.coordinators.insert(coordinator, address);
        }
        RosterCommand::ForgetCoordinator { coordinator } => {
            if catalog.roster.coordinators.keys().all(|id| *id == coordinator) {
                return Err(RosterRejected::LastCoordinator(coordinator));
            }
            let address = catalog.roster.coordinators.remove(&coordinator).unwrap_or_default();
            catalog.roster.former_coordinators.entry(coordinator).or_insert(address);
        }
    }
    Ok(())
}

/// A group whose admission is being committed may be active already, so its copy must be left alone.
fn join_of(catalog: &mut Catalog, group: GroupId) -> Result<&mut Join, RosterRejected> {
    if catalog.is_being_admitted(group) {
        return Err(RosterRejected::Unfit(group, "becoming active".into()));
    }
    let rejection = unfit(catalog, group);
    match catalog.roster.standings.get_mut(&group) {
        Some(Standing::Joining(join)) => Ok(join),
        _ => Err(rejection),
    }
}

fn unfit(catalog: &Catalog, group: GroupId) -> RosterRejected {
    catalog.standing(group).map_or(RosterRejected::Unknown(group), |it| RosterRejected::Unfit(group, it.name().into()))
}

/// Whether a change can be proposed. Nothing that this looks at changes while it is pending.
pub fn check(catalog: &Catalog, change: &Change) -> Result<(), RosterRejected> {
    let &Change::Roster(change) = change else { return Ok(()) };
    let is_last = |group| catalog.accepting_groups().all(|accepting| accepting == group);
    match change {
        RosterChange::Admit { group, attempt, version } => match catalog.standing(group) {
            Some(Standing::Joining(join)) if (join.attempt, catalog.plan_version) == (attempt, version) => Ok(()),
            _ => Err(RosterRejected::Outdated(group)),
        },
        RosterChange::Release { group: GroupId::HOME } => Err(RosterRejected::Home),
        RosterChange::Drain { group, .. } | RosterChange::Release { group } if !catalog.is_serving(group) => {
            Err(unfit(catalog, group))
        }
        RosterChange::Release { group } if catalog.shard_counts().contains_key(&group) => {
            Err(RosterRejected::NotEmpty(group))
        }
        RosterChange::Release { group } if catalog.jobs.involve(group) => Err(RosterRejected::Involved(group)),
        RosterChange::Drain { group, is_draining: true } | RosterChange::Release { group } if is_last(group) => {
            Err(RosterRejected::Last(group))
        }
        RosterChange::Settle { .. } | RosterChange::Drain { .. } | RosterChange::Release { .. } => Ok(()),
    }
}

/// A primary that has lost its disk, or has not mounted it, would serve an empty database as the group's. One that has
/// standbys is deposed instead, and a joining one is given everything again.
pub fn check_data(catalog: &Catalog, arrival: &Arrival) -> Result<(), RosterRejected> {
    let is_joining = matches!(catalog.standing(arrival.group), Some(Standing::Joining(_)));
    let alone = catalog.groups.get(&arrival.group).filter(|group| group.name == arrival.name && !group.has_standbys());
    match alone.is_some_and(|group| group.system_id != arrival.system_id) && !is_joining {
        true => Err(RosterRejected::OtherData(arrival.group)),
        false => Ok(()),
    }
}
