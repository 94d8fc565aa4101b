//! The code generated from the `.proto` files in `howdah/`.

/// From workers to coordinators.
pub mod cluster {
    tonic::include_proto!("howdah.cluster");
}

/// Between coordinators.
pub mod raft {
    tonic::include_proto!("howdah.raft");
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
