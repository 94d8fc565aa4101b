//! Makes "no decision row" mean "aborted, for good".
//!
//! A transaction is open here before any group prepares it. So one that is not listed has ended, and its row is there
//! or never will be. One that is listed is either doomed before it starts to commit, or waited for.

use howdah_proto::tasks::Transaction;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::collections::HashSet;
use tokio::sync::Notify;

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Open,
    Doomed,
    Committing,
}

#[derive(Default)]
pub struct Deciders {
    open: Mutex<FxHashMap<Transaction, Fate>>,
    ended: Notify,
    /// The databases whose decision rows have all been swept.
    swept: Mutex<HashSet<String>>,
}

/// An open transaction that may yet decide a distributed commit. Drop it only once its backend has ended it.
pub struct Candidate<'a> {
    deciders: &'a Deciders,
    transaction: Transaction,
}

impl Deciders {
    pub fn admit(&self, transaction: Transaction) -> Candidate<'_> {
        self.open.lock().insert(transaction, Fate::Open);
        Candidate { deciders: self, transaction }
    }

    /// Returns once the transaction's decision row is there, or never can be.
    pub async fn fence(&self, transaction: Transaction) {
        loop {
            let ended = self.ended.notified();
            match self.open.lock().get_mut(&transaction) {
                Some(Fate::Committing) => {}
                Some(fate) => return *fate = Fate::Doomed,
                None => return,
            }
            ended.await;
        }
    }

    pub fn note_unswept(&self, database: &str) {
        self.swept.lock().remove(database);
    }

    /// Returns whether there may be rows to sweep, and takes them as swept.
    pub fn start_sweep(&self, database: &str) -> bool {
        self.swept.lock().insert(database.into())
    }
}

impl Candidate<'_> {
    /// Returns whether it may commit.
    pub fn claim(&self) -> bool {
        let mut open = self.deciders.open.lock();
        let fate = open.get_mut(&self.transaction).filter(|fate| **fate == Fate::Open);
        fate.map(|fate| *fate = Fate::Committing).is_some()
    }
}

impl Drop for Candidate<'_> {
    fn drop(&mut self) {
        if self.deciders.open.lock().remove(&self.transaction) == Some(Fate::Committing) {
            self.deciders.ended.notify_waiters();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures::FutureExt;

    const TRANSACTION: Transaction = Transaction { started: 7, coordinator: 1 };

    #[test]
    fn a_fenced_transaction_cannot_commit() {
        let deciders = Deciders::default();
        let candidate = deciders.admit(TRANSACTION);
        assert!(deciders.fence(TRANSACTION).now_or_never().is_some());
        assert!(!candidate.claim());
    }

    #[test]
    fn a_fence_waits_for_a_commit_that_has_started() {
        let deciders = Deciders::default();
        let candidate = deciders.admit(TRANSACTION);
        assert!(candidate.claim());
        let mut fence = Box::pin(deciders.fence(TRANSACTION));
        assert!(fence.as_mut().now_or_never().is_none());
        drop(candidate);
        assert!(fence.now_or_never().is_some());
    }
}
