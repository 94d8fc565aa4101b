//! Identifiers. Each is its own type so that one cannot be passed for another.

use serde::{Deserialize, Serialize};
use std::fmt;

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident($inner:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

ids! {
    /// A coordinator, numbered from 1.
    CoordinatorId(u64);
    /// A worker group, numbered from 1.
    GroupId(u32);
    /// A database's object id in the home group, so it survives a rename.
    DatabaseId(u32);
    /// A table's object id in the home group, so it survives a rename.
    TableId(u32);
    /// A user schema's object id in the home group.
    NamespaceId(u32);
    /// A set of tables whose equal keys live in the same shard.
    ColocationId(u32);
    /// One hash range of a co-location. All its tables share the id.
    ShardId(u32);
    /// A job of transfers, numbered from 1.
    JobId(u64);
    /// Rises with each schema change. Plans are cached under it, and workers refuse tasks planned for an older one.
    SchemaVersion(u64);
}

impl GroupId {
    /// Holds undistributed tables, sequences and the system catalogs that clients see.
    pub const HOME: GroupId = GroupId(1);
}

/// Names a transaction across the cluster. A later start orders higher.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TransactionId {
    /// Microseconds since 1970, made unique within the coordinator.
    pub started: u64,
    pub coordinator: CoordinatorId,
}

impl fmt::Display for TransactionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.coordinator, self.started)
    }
}
