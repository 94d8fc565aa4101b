//! The code generated from the `.proto` files in `howdah/`.

/// From coordinators to a worker, about backups.
pub mod archiving {
    tonic::include_proto!("howdah.archiving");
}

/// Backups, for clients.
pub mod backups {
    tonic::include_proto!("howdah.backups");
}

pub mod backlog;

/// From workers to coordinators.
pub mod cluster {
    tonic::include_proto!("howdah.cluster");
}

/// To and between workers, while a group joins or leaves.
pub mod joining {
    tonic::include_proto!("howdah.joining");
}

/// Between coordinators.
pub mod raft {
    tonic::include_proto!("howdah.raft");
}

/// Between coordinators, about their sessions.
pub mod sessions {
    tonic::include_proto!("howdah.sessions");
}

/// From coordinators, and other workers, to a worker.
pub mod tasks {
    tonic::include_proto!("howdah.tasks");

    /// The bit of a shard mask that stands for everything that is not a shard: reference tables, undistributed tables
    /// and the schema.
    pub const UNSHARDED: u64 = 1 << 63;

    /// How many bytes a lease may have in flight in each direction, so that a slow client stalls nobody else.
    pub const WINDOW: u32 = 512 << 10;

    /// The key in the metadata of a stream of tasks that is meant for a standby. Its value is the group.
    pub const FOR_STANDBY: &str = "howdah-standby-of";

    /// Rows go to a scratch table in batches of about this size.
    pub const BATCH_BYTES: usize = 64 << 10;

    /// The position of the range that a row belongs to by its last value. The ranges are in order.
    pub fn range_of(ranges: &[HashRange], row: &[u8]) -> Option<usize> {
        let hash = i32::from_be_bytes(*row.last_chunk()?);
        let position = ranges.partition_point(|range| range.max < hash);
        ranges.get(position).is_some_and(|range| range.min <= hash).then_some(position)
    }

    /// Shards share bits, which can only make a task wait for a commit that it need not have.
    pub fn shard_bit(shard: u32) -> u64 {
        1 << (shard % 63)
    }
}

/// Between workers that copy shards, and from the coordinator that drives them.
pub mod sync {
    tonic::include_proto!("howdah.sync");
}

/// Between coordinators, around a cut-over.
pub mod pauses {
    tonic::include_proto!("howdah.pauses");
}

/// Within a worker group, and from the coordinator that watches it.
pub mod replication {
    tonic::include_proto!("howdah.replication");
}

/// Switchovers, for clients.
pub mod failover {
    tonic::include_proto!("howdah.failover");
}

/// SQL, for clients.
pub mod query {
    tonic::include_proto!("howdah.query");

    /// The keys of a public call's metadata.
    pub mod metadata {
        pub const ROLE: &str = "howdah-role";
        pub const PASSWORD: &str = "howdah-password";
        pub const DATABASE: &str = "howdah-database";
        pub const OPTIONS: &str = "howdah-options";
        pub const DIAGNOSTIC: &str = "howdah-diagnostic-bin";
    }

    /// The largest request or reply, which is also PostgreSQL's limit.
    pub const MESSAGE_LIMIT: usize = 1 << 30;
}

/// Growing, shrinking and rebalancing, for clients.
pub mod scaling {
    tonic::include_proto!("howdah.scaling");
}

/// Administration, for clients.
pub mod admin {
    tonic::include_proto!("howdah.admin");
}
