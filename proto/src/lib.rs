//! The code generated from the `.proto` files in `howdah/`.

/// From workers to coordinators.
pub mod cluster {
    tonic::include_proto!("howdah.cluster");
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

    /// Shards share bits, which can only make a task wait for a commit that it need not have.
    pub fn shard_bit(shard: u32) -> u64 {
        1 << (shard % 63)
    }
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

/// Administration, for clients.
pub mod admin {
    tonic::include_proto!("howdah.admin");
}
