//! The code generated from the `.proto` files in `howdah/`.

/// From workers to coordinators.
pub mod cluster {
    tonic::include_proto!("howdah.cluster");
}

/// Between coordinators.
pub mod raft {
    tonic::include_proto!("howdah.raft");
}
