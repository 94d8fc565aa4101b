//! The long work that Raft's leader drives. Each part compares what the catalog wants with what the workers report.

pub mod backup;
pub mod failover;
pub mod nodes;
mod own_session;
pub mod rebalance;
mod reports;
mod transfers;

pub use transfers::drive_transfers;
