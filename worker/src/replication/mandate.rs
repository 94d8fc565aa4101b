//! Whether a worker may serve. Each task asks, so in a group without standbys the answer costs a few loads.

use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::SeqCst};
use tokio::sync::Notify;
use tokio::sync::futures::Notified;
use tokio::time::Instant;

const FOR_EVER: u64 = u64::MAX;

pub struct Mandate {
    pub term: u64,
    pub is_standby: bool,
    origin: Instant,
    /// In microseconds since `origin`.
    leased_until: AtomicU64,
    has_standbys: AtomicBool,
    /// Above 0 while PostgreSQL may show a commit that a synchronous standby lacks.
    doubts: AtomicU64,
    door: AtomicU8,
    changed: Notify,
}

/// What becomes of a new lease of a session.
#[derive(Clone, Copy, PartialEq)]
pub enum Door {
    Open,
    /// It waits, so that the others come to an end.
    Holding,
    /// It goes back to its coordinator, for the next primary.
    Returning,
}

impl Mandate {
    pub fn new(term: u64, is_standby: bool, has_standbys: bool) -> Mandate {
        let awaits = has_standbys && !is_standby;
        Mandate {
            term,
            is_standby,
            origin: Instant::now(),
            leased_until: AtomicU64::new(if awaits { 0 } else { FOR_EVER }),
            has_standbys: AtomicBool::new(awaits),
            // A restart shows every commit that was waiting for a standby.
            doubts: AtomicU64::new(awaits.into()),
            door: AtomicU8::new(Door::Open as u8),
            changed: Notify::new(),
        }
    }

    /// No other primary has been appointed, so what is read from now on is not stale.
    pub fn is_serving(&self) -> bool {
        let until = self.leased_until.load(SeqCst);
        (until == FOR_EVER || (self.origin.elapsed().as_micros() as u64) < until) && self.is_certain()
    }

    pub fn is_certain(&self) -> bool {
        self.doubts() == 0
    }

    pub fn has_standbys(&self) -> bool {
        self.has_standbys.load(SeqCst)
    }

    pub fn door(&self) -> Door {
        [Door::Open, Door::Holding, Door::Returning][usize::from(self.door.load(SeqCst))]
    }

    /// For when a commit's wait for the standbys may have been cut short. No output leaves until they have caught up.
    pub fn raise_doubt(&self) {
        if self.has_standbys() {
            self.doubts.fetch_add(1, SeqCst);
            self.changed.notify_waiters();
        }
    }

    pub fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    pub async fn wait_until(&self, holds: impl Fn(&Mandate) -> bool) {
        loop {
            let changed = self.changed();
            if holds(self) {
                return;
            }
            changed.await;
        }
    }

    pub(super) fn doubts(&self) -> u64 {
        self.doubts.load(SeqCst)
    }

    /// Does nothing if more have been raised since they were counted.
    pub(super) fn clear_doubts(&self, counted: u64) {
        if self.doubts.compare_exchange(counted, 0, SeqCst, SeqCst).is_ok() {
            self.changed.notify_waiters();
        }
    }

    /// With `None`, no standby can be promoted.
    pub(super) fn set_lease(&self, until: Option<Instant>, has_standbys: bool) {
        let until = until.map_or(FOR_EVER, |until| until.duration_since(self.origin).as_micros() as u64);
        self.leased_until.store(until, SeqCst);
        self.has_standbys.store(has_standbys, SeqCst);
        self.changed.notify_waiters();
    }

    pub(super) fn set_door(&self, door: Door) {
        self.door.store(door as u8, SeqCst);
        self.changed.notify_waiters();
    }
}
