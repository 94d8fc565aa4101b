//! A worker's part in distributed commits, and in the cuts that must see each one whole or not at all.

mod deciders;
mod gate;
mod recovery;
mod sequencer;

pub use deciders::{Candidate, Deciders};
pub use gate::{Gate, Registered};
pub(crate) use recovery::{await_exit, finish_prepared, learn_outcome, list_prepared, recover_and_sweep, resolve};
