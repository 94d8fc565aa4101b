//! Rows that go straight from one worker's task into another's scratch table.
//!
//! Every queue on the way is bounded, so a slow receiver slows the sender's PostgreSQL and no daemon holds the rows.

mod intake;
mod outlets;

pub use intake::{Intake, Intakes};
pub use outlets::Outlets;

/// How many batches wait in each queue.
const QUEUED_BATCHES: usize = 4;
