//! A worker's part in distributed commits, and in the cuts that must see each one whole or not at all.

mod deciders;
mod gate;
mod recovery;
mod sequencer;

pub use deciders::{Candidate, Deciders};
pub use gate::{Gate, Registered};
pub(crate) use recovery::{
    await_exit, finish_prepared, learn_outcome, list_prepared, persist, recover_and_sweep, resolve,
};

/// How long a vote waits for its verdict before the workers settle the transaction among themselves.
pub const OVERDUE_VERDICT: std::time::Duration = std::time::Duration::from_secs(10);
