//! What the catalog knows about backups. The backups themselves are listed only in their store.

use crate::catalog::Secret;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Backups {
    /// Marks the archives that this cluster may write to. 0 until it first asks for one.
    pub owner: u64,
    /// Rises with each change that the workers must hear of, so that they can ignore a deposed leader.
    pub revision: u64,
    /// Absent while backups are off.
    pub policy: Option<Policy>,
    /// The one from before they were turned off, without its keys. With a default retention in place of its own, turning
    /// them on again could delete what it has kept.
    pub former_policy: Option<Policy>,
    /// Backups are off, but some worker may still be keeping WAL for them.
    pub is_stopping: bool,
    /// The newest backup that was begun. A backup is named by that time.
    pub begun: Moment,
    /// The newest backup that is complete.
    pub finished: Option<Moment>,
    pub newest_point: Option<Moment>,
    /// Why the leader's last attempt at a restore point, or at retention, failed.
    pub problem: Option<String>,
}

impl Backups {
    pub fn running(&self) -> Option<Moment> {
        (self.policy.is_some() && self.finished != Some(self.begun)).then_some(self.begun)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub store: StoreAccess,
    /// Zero means only on request, here and in `point_interval`.
    pub backup_interval: Duration,
    pub point_interval: Duration,
    /// For how long every restore point is kept.
    pub retention: Duration,
    /// How many bytes of WAL a group keeps for a store that does not take them.
    pub backlog_limit: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoreAccess {
    pub location: Location,
    pub credentials: Credentials,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Location {
    /// The same shared folder on every machine.
    Folder(PathBuf),
    Bucket {
        name: String,
        prefix: String,
        endpoint: Option<String>,
        region: Option<String>,
    },
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Location::Folder(path) => path.display().fmt(f),
            Location::Bucket { name, prefix, .. } => write!(f, "s3://{name}/{prefix}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Credentials {
    None,
    Keys {
        id: Secret,
        secret: Secret,
        session_token: Option<Secret>,
    },
    /// Each machine finds its own: in its environment, or from its cloud's metadata service.
    Machine,
}

/// Microseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Moment(pub u64);

impl Moment {
    pub fn now() -> Moment {
        SystemTime::now().into()
    }

    pub fn age(self) -> Duration {
        Duration::from_micros(Moment::now().0.saturating_sub(self.0))
    }
}

impl From<SystemTime> for Moment {
    fn from(time: SystemTime) -> Moment {
        Moment(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as u64)
    }
}

impl From<Moment> for SystemTime {
    fn from(moment: Moment) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_micros(moment.0)
    }
}
