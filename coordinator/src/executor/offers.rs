//! The stamp that a coordinator offers with a cut, which saves a round trip while no distributed commit is under way.

use howdah_proto::tasks::Stamp;
use parking_lot::Mutex;
use std::time::{Duration, Instant};

/// How long after a sign of distributed commits an offer would probably be declined.
const CONTENTION: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Offers(Mutex<Known>);

#[derive(Default)]
struct Known {
    highest: Option<Stamp>,
    contended: Option<Instant>,
}

impl Offers {
    pub fn stamp(&self) -> Option<Stamp> {
        let mut known = self.0.lock();
        known.contended.take_if(|at| at.elapsed() > CONTENTION);
        known.highest.filter(|_| known.contended.is_none())
    }

    pub fn note_stamp(&self, stamp: Stamp) {
        let mut known = self.0.lock();
        known.highest = known.highest.max(Some(stamp));
    }

    pub fn note_contention(&self, stamp: Stamp) {
        self.note_stamp(stamp);
        self.0.lock().contended = Some(Instant::now());
    }
}
