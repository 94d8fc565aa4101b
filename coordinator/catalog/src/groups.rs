//! The commands that say which workers make up each group.

use howdah_common::catalog::{Catalog, Secret};
use howdah_common::group::Group;
use howdah_common::ids::GroupId;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// A starting worker.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Arrival {
    pub group: GroupId,
    pub name: String,
    pub address: String,
    pub platform: BTreeMap<String, String>,
    /// Becomes the cluster key if there is none yet.
    pub key: Secret,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum GroupRejected {
    #[error("worker group {id} belongs to the worker named {known:?}, not {offered:?}")]
    GroupTaken { id: GroupId, known: String, offered: String },
    #[error("the worker named {name:?} already serves group {id}")]
    NameTaken { id: GroupId, name: String },
    #[error("this worker's PostgreSQL has the {property} {offered:?}, but that of {other:?} has {known:?}")]
    OtherPlatform { property: String, offered: String, other: String, known: String },
}

/// Returns the worker's era.
pub fn register(catalog: &mut Catalog, arrival: Arrival) -> Result<u64, GroupRejected> {
    let Arrival { group: id, name, address, platform, key } = arrival;
    let groups = &catalog.groups;
    match groups.get(&id) {
        Some(known) if known.name == name || known.name.is_empty() => {}
        Some(known) => return Err(GroupRejected::GroupTaken { id, known: known.name.clone(), offered: name }),
        None => {
            if let Some((&id, _)) = groups.iter().find(|(_, other)| other.name == name) {
                return Err(GroupRejected::NameTaken { id, name });
            }
        }
    }
    if let Some((_, other)) = groups.iter().find(|(other, _)| **other != id)
        && let Some((property, known)) = other.platform.iter().find(|(name, it)| platform.get(*name) != Some(it))
    {
        let (property, offered) = (property.clone(), platform.get(property).cloned().unwrap_or_default());
        return Err(GroupRejected::OtherPlatform {
            property,
            offered,
            other: other.name.clone(),
            known: known.clone(),
        });
    }
    if catalog.cluster_key.0.is_empty() {
        catalog.cluster_key = key;
    }
    catalog.groups.insert(id, Group { name, address, platform });
    catalog.era += 1;
    Ok(catalog.era)
}
