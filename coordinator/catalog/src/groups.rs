//! The commands that say which workers make up each group.

use howdah_common::catalog::{Catalog, Secret};
use howdah_common::group::{Group, GroupChange, MOST_STANDBYS, Policy, Standby, StandbyState, Transition};
use howdah_common::ids::GroupId;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;

/// A starting worker.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Arrival {
    pub group: GroupId,
    pub name: String,
    pub address: String,
    pub zone: Option<String>,
    /// A standby whose PostgreSQL does not run yet knows only some of it.
    pub platform: BTreeMap<String, String>,
    /// Absent if it has no data yet.
    pub system_id: Option<u64>,
    /// If the group does not know it. Otherwise the catalog says what it is.
    pub joins_as_standby: bool,
    /// Each that is given replaces that part of the group's policy.
    pub synchronous_standbys: Option<u32>,
    pub stops_writes: Option<bool>,
    pub failure_timeout: Option<Duration>,
    /// Becomes the cluster key if there is none yet.
    pub key: Secret,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum GroupRejected {
    #[error(
        "worker group {id} belongs to the worker named {known:?}, not {offered:?}, which can join it with --standby"
    )]
    GroupTaken { id: GroupId, known: String, offered: String },
    #[error("the worker named {name:?} already serves group {id}")]
    NameTaken { id: GroupId, name: String },
    #[error("this worker's PostgreSQL has the {property} {offered:?}, but that of {other:?} has {known:?}")]
    OtherPlatform { property: String, offered: String, other: String, known: String },
    /// It may yet come.
    #[error("worker group {0} has no primary for a standby to copy")]
    NoPrimary(GroupId),
    #[error("worker group {0} has {MOST_STANDBYS} standbys already")]
    TooManyStandbys(GroupId),
    #[error(
        "this cluster was restored, and this worker's data is not that of group {0}; fill an empty directory with `howdah restore --group {0}`"
    )]
    NotRestored(GroupId),
    #[error("the group has changed meanwhile")]
    Overtaken,
}

/// Returns the worker's era.
pub fn register(catalog: &mut Catalog, arrival: Arrival) -> Result<u64, GroupRejected> {
    check(catalog, &arrival)?;
    if catalog.cluster_key.0.is_empty() {
        catalog.cluster_key = arrival.key.clone();
    }
    catalog.era += 1;
    admit(catalog.groups.entry(arrival.group).or_default(), arrival, catalog.era);
    Ok(catalog.era)
}

pub fn change(catalog: &mut Catalog, id: GroupId, revision: u64, change: GroupChange) -> Result<(), GroupRejected> {
    let group = catalog.groups.get_mut(&id).filter(|group| group.revision == revision);
    group.ok_or(GroupRejected::Overtaken)?.apply(change, catalog.era + 1);
    catalog.era += 1;
    Ok(())
}

fn check(catalog: &Catalog, arrival: &Arrival) -> Result<(), GroupRejected> {
    let Arrival { group: id, name, platform, .. } = arrival;
    let has_member = |group: &Group| group.members().any(|(member, _)| member == name);
    if let Some((&id, _)) = catalog.groups.iter().find(|(other, group)| *other != id && has_member(group)) {
        return Err(GroupRejected::NameTaken { id, name: name.clone() });
    }
    // A restored group has no workers at first.
    let known = catalog.groups.get(id).filter(|known| !known.name.is_empty());
    match known {
        None if arrival.joins_as_standby => return Err(GroupRejected::NoPrimary(*id)),
        None if catalog.groups.get(id).is_some_and(|vacant| vacant.system_id != arrival.system_id) => {
            return Err(GroupRejected::NotRestored(*id));
        }
        Some(known) if !has_member(known) && !arrival.joins_as_standby => {
            return Err(GroupRejected::GroupTaken { id: *id, known: known.name.clone(), offered: name.clone() });
        }
        Some(known) if !has_member(known) && known.standbys.len() >= MOST_STANDBYS as usize => {
            return Err(GroupRejected::TooManyStandbys(*id));
        }
        _ => {}
    }
    let is_other = |(other, group): &(&GroupId, &Group)| *other != id || (known.is_some() && group.name != *name);
    if let Some((_, other)) = catalog.groups.iter().find(is_other) {
        for (property, offered) in platform {
            if let Some(known) = other.platform.get(property).filter(|known| *known != offered) {
                let (property, offered, known) = (property.clone(), offered.clone(), known.clone());
                return Err(GroupRejected::OtherPlatform { property, offered, other: other.name.clone(), known });
            }
        }
    }
    Ok(())
}

/// `number` is for a new standby.
fn admit(group: &mut Group, arrival: Arrival, number: u64) {
    let Arrival { name, address, zone, platform, system_id, .. } = arrival;
    let Policy { synchronous_standbys, stops_writes, failure_timeout } = group.policy;
    group.policy = Policy {
        synchronous_standbys: arrival.synchronous_standbys.unwrap_or(synchronous_standbys),
        stops_writes: arrival.stops_writes.unwrap_or(stops_writes),
        failure_timeout: arrival.failure_timeout.unwrap_or(failure_timeout),
    };
    let has_data = system_id == group.system_id;
    if group.name != name && !group.name.is_empty() {
        let state = StandbyState::Asynchronous;
        let known = group.standbys.get(&name).filter(|_| has_data);
        let (number, state) = known.map_or((number, state), |known| (known.number, known.state));
        group.standbys.insert(name, Standby { number, address, zone, state });
    } else {
        (group.name, group.address, group.zone) = (name, address, zone);
        if has_data || !group.has_standbys() {
            group.system_id = system_id;
            group.platform.extend(platform);
            // Whatever it said of a handover, it serves again.
            group.transition.take_if(|transition| matches!(transition, Transition::Switching { .. }));
        } else if !group.is_deposed() {
            // It has lost its disk, and must not replace the standbys' data with none.
            group.apply(GroupChange::Depose { successor: None }, number);
        }
    }
    if group.has_standbys() || group.revision > 0 {
        group.revision += 1;
    }
}
