//! Orders one worker's distributed commits and cuts by stamps. It uses no clock, randomness or I/O.
//!
//! Each commit and each cut gets a proposal from every worker that it touches, and the highest is its stamp. A cut
//! sees exactly the commits whose stamps are at or below its own:
//! - A commit waits while a cut here has a lower number, so that cut's snapshot misses it.
//! - A cut waits while a commit here has a number at or below its own, so its snapshot includes it.
//! - Whatever registers later gets a number above every stamp that was heard here.
//!
//! Numbers only rise from proposal to stamp, and each waits only for lower ones, so nothing waits in a circle.

use howdah_proto::tasks::Stamp;

/// Names a registration. Later ones are higher.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Commit { shards: u64 },
    Cut,
}

#[derive(Debug)]
struct Entry {
    ticket: Ticket,
    kind: Kind,
    /// The proposal, and then the stamp.
    number: Stamp,
    stamped: bool,
}

#[derive(Debug)]
pub struct Sequencer {
    counter: Stamp,
    tickets: u64,
    entries: Vec<Entry>,
    /// No commit here has a higher stamp.
    highest_commit: Stamp,
    latest_commit: Option<Ticket>,
}

impl Sequencer {
    /// `era` must exceed that of every stamp in the cluster.
    pub fn new(era: u64) -> Self {
        let counter = Stamp { era, number: 0 };
        Sequencer { counter, tickets: 0, entries: Vec::new(), highest_commit: counter, latest_commit: None }
    }

    pub fn counter(&self) -> Stamp {
        self.counter
    }

    /// Above the ticket of everything that has registered so far.
    pub fn horizon(&self) -> Ticket {
        Ticket(self.tickets)
    }

    pub fn register(&mut self, kind: Kind) -> (Ticket, Stamp) {
        let ticket = self.horizon();
        self.tickets += 1;
        self.counter.number += 1;
        if kind != Kind::Cut {
            self.latest_commit = Some(ticket);
        }
        self.entries.push(Entry { ticket, kind, number: self.counter, stamped: false });
        (ticket, self.counter)
    }

    pub fn stamp(&mut self, ticket: Ticket, stamp: Stamp) {
        self.counter = self.counter.max(stamp);
        if let Some(entry) = self.entries.iter_mut().find(|entry| entry.ticket == ticket) {
            (entry.number, entry.stamped) = (stamp, true);
            if entry.kind != Kind::Cut {
                self.highest_commit = self.highest_commit.max(stamp);
            }
        }
    }

    /// Takes a cut at a stamp that the coordinator has chosen, if a snapshot now would see just the commits up to it.
    /// Nothing is registered, so nothing waits for the cut. Instead its snapshot counts only if it is still
    /// [`Sequencer::is_undisturbed`] afterwards.
    pub fn accept(&mut self, offer: Stamp) -> Option<Ticket> {
        self.counter = self.counter.max(offer);
        let is_quiet = self.commits_before(self.horizon()).next().is_none();
        (is_quiet && self.highest_commit <= offer).then(|| self.horizon())
    }

    pub fn is_undisturbed(&self, since: Ticket) -> bool {
        self.latest_commit < Some(since)
    }

    /// For a commit whose stamp was lost, and is known only to be at most `bound`. The cuts here cannot be ordered
    /// against it, so they are dropped.
    pub fn stamp_at_most(&mut self, ticket: Ticket, bound: Stamp) {
        if self.entry(ticket).is_some_and(|entry| !entry.stamped) {
            self.entries.retain(|entry| entry.kind != Kind::Cut);
            self.stamp(ticket, bound);
        }
    }

    /// Returns false for a cut that was dropped: a snapshot that it took must not be used.
    pub fn remove(&mut self, ticket: Ticket) -> bool {
        let index = self.entries.iter().position(|entry| entry.ticket == ticket);
        index.map(|index| self.entries.swap_remove(index)).is_some()
    }

    /// Drops the cuts that a commit waits for.
    pub fn drop_cuts_below(&mut self, commit: Ticket) {
        if let Some(stamp) = self.entry(commit).map(|entry| entry.number) {
            self.entries.retain(|entry| entry.kind != Kind::Cut || entry.number >= stamp);
        }
    }

    /// Whether a stamped commit may commit, or a stamped cut may take its snapshot.
    pub fn may_proceed(&self, ticket: Ticket) -> bool {
        let Some(own) = self.entry(ticket) else { return true };
        !self.entries.iter().any(|other| match (own.kind, other.kind) {
            (Kind::Commit { .. }, Kind::Cut) => other.number < own.number,
            (Kind::Cut, Kind::Commit { .. }) => other.number <= own.number,
            (Kind::Cut, Kind::Cut) | (Kind::Commit { .. }, Kind::Commit { .. }) => false,
        })
    }

    /// Whether the commits from before `horizon` that wrote these shards are over. One of them may already show on
    /// another worker, so a statement on this worker alone waits for that.
    pub fn are_finished(&self, horizon: Ticket, shards: u64) -> bool {
        !self.commits_before(horizon).any(|(_, written)| written & shards != 0)
    }

    /// Whether the commits from before `horizon` have their stamps. A cut waits for that before it registers, so that
    /// it is ordered after any of them that already shows elsewhere.
    pub fn are_stamped(&self, horizon: Ticket) -> bool {
        self.commits_before(horizon).all(|(entry, _)| entry.stamped)
    }

    fn commits_before(&self, horizon: Ticket) -> impl Iterator<Item = (&Entry, u64)> {
        self.entries.iter().filter_map(move |entry| match entry.kind {
            Kind::Commit { shards } if entry.ticket < horizon => Some((entry, shards)),
            Kind::Commit { .. } | Kind::Cut => None,
        })
    }

    fn entry(&self, ticket: Ticket) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.ticket == ticket)
    }
}
