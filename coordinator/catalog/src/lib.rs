//! The catalog, replicated among the coordinators with Raft.
//!
//! `state` is the pure state machine, `storage` keeps its log and snapshots on disk, `network` and `service` carry
//! messages between coordinators, and [`CatalogNode`] is what the rest of a coordinator sees.

mod backups;
mod groups;
pub mod jobs;
mod members;
mod network;
mod node;
mod registration;
mod restore;
mod roster;
mod service;
mod state;
mod storage;
#[cfg(test)]
mod tests;

pub use backups::BackupCommand;
pub use node::{CatalogConfig, CatalogNode, RaftStatus};
pub use restore::Export;
pub use roster::RosterCommand;
pub use state::MAX_SHARD_COUNT;

/// The version of everything that is stored or sent. Raise it when a serialised type changes.
const FORMAT: u32 = 1;

openraft::declare_raft_types!(
    /// A member is only an id: its address comes from the flags and from the roster.
    Types: D = state::Request, R = Option<state::Outcome>, Node = openraft::EmptyNode
);

type Raft = openraft::Raft<Types, storage::Machine>;
