//! Lets tasks wait on the [`Sequencer`].

use super::sequencer::{Kind, Sequencer, Ticket};
use howdah_proto::tasks::{Resolution, Stamp};
use parking_lot::Mutex;
use std::time::Duration;
use tokio::sync::Notify;

/// How long a commit waits for cuts before it drops them.
const OVERDUE_CUT: Duration = Duration::from_secs(3);

pub struct Gate {
    sequencer: Mutex<Sequencer>,
    changed: Notify,
}

/// A commit or a cut. It unregisters when it is dropped.
pub struct Registered<'a> {
    gate: &'a Gate,
    ticket: Ticket,
    pub proposal: Stamp,
}

impl Gate {
    pub fn new(era: u64) -> Self {
        Gate { sequencer: Mutex::new(Sequencer::new(era)), changed: Notify::new() }
    }

    pub fn counter(&self) -> Stamp {
        self.sequencer.lock().counter()
    }

    pub fn is_clear(&self, shards: u64) -> bool {
        let sequencer = self.sequencer.lock();
        sequencer.are_finished(sequencer.horizon(), shards)
    }

    /// Waits for the commits that are now under way on these shards.
    pub async fn pass(&self, shards: u64) {
        let horizon = self.sequencer.lock().horizon();
        self.wait_until(|sequencer| sequencer.are_finished(horizon, shards)).await;
    }

    pub fn accept(&self, offer: Stamp) -> Option<Ticket> {
        self.sequencer.lock().accept(offer)
    }

    pub fn is_undisturbed(&self, since: Ticket) -> bool {
        self.sequencer.lock().is_undisturbed(since)
    }

    pub fn register_commit(&self, shards: u64) -> Registered<'_> {
        self.register(Kind::Commit { shards })
    }

    /// For a transaction that was prepared before this start. Its stamp may be of a later era than this worker's.
    pub fn note_recovered(&self, resolution: &Resolution) {
        self.register_commit(u64::MAX).resolve(resolution);
    }

    pub async fn register_cut(&self) -> Registered<'_> {
        let horizon = self.sequencer.lock().horizon();
        self.wait_until(|sequencer| sequencer.are_stamped(horizon)).await;
        self.register(Kind::Cut)
    }

    fn register(&self, kind: Kind) -> Registered<'_> {
        let (ticket, proposal) = self.sequencer.lock().register(kind);
        Registered { gate: self, ticket, proposal }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Sequencer) -> T) -> T {
        let outcome = change(&mut self.sequencer.lock());
        self.changed.notify_waiters();
        outcome
    }

    async fn wait_until(&self, holds: impl Fn(&Sequencer) -> bool) {
        loop {
            let changed = self.changed.notified();
            if holds(&self.sequencer.lock()) {
                return;
            }
            changed.await;
        }
    }
}

impl Registered<'_> {
    pub fn stamp(&self, stamp: Stamp) {
        self.gate.change(|sequencer| sequencer.stamp(self.ticket, stamp));
    }

    /// Takes the decider's word for a commit whose verdict, and perhaps whose stamp, never came.
    pub fn resolve(&self, resolution: &Resolution) {
        if let Some(bound) = resolution.stamp.filter(|_| resolution.committed) {
            self.gate.change(|sequencer| sequencer.stamp_at_most(self.ticket, bound));
        }
    }

    pub async fn await_turn(&self) {
        self.gate.wait_until(|sequencer| sequencer.may_proceed(self.ticket)).await;
    }

    /// A commit's wait, which a coordinator that stalls in the middle of a cut cannot prolong.
    pub async fn await_commit_turn<F: Future>(&self, sleep: impl FnOnce(Duration) -> F) {
        tokio::select! {
            biased;
            () = self.await_turn() => {}
            _ = sleep(OVERDUE_CUT) => {
                tracing::warn!("dropping cuts that hold up a commit");
                self.gate.change(|sequencer| sequencer.drop_cuts_below(self.ticket));
            }
        }
    }

    /// Ends a cut. Returns false if it had been dropped.
    pub fn finish(self) -> bool {
        self.gate.change(|sequencer| sequencer.remove(self.ticket))
    }
}

impl Drop for Registered<'_> {
    fn drop(&mut self) {
        self.gate.change(|sequencer| sequencer.remove(self.ticket));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cuts_come_after_a_recovered_commit_of_a_later_era() {
        let (gate, bound) = (Gate::new(4), Stamp { era: 5, number: 7 });
        gate.note_recovered(&Resolution { committed: true, stamp: Some(bound), schema_version: 0 });
        assert!(gate.accept(Stamp { era: 5, number: 6 }).is_none());
        assert!(gate.register(Kind::Cut).proposal > bound);
    }
}
