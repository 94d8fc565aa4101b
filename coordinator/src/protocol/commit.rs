//! Commits a transaction that wrote in several groups. They are known by their position, and the first is the decider.
//!
//! Each has been asked to vote: the decider by adding its decision row, the others by preparing. The transaction has
//! committed once the decider has. A group that is left without a verdict asks the decider, so the coordinator may die
//! at any point.

use howdah_proto::tasks::Stamp;

pub const DECIDER: usize = 0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    Stamp(Stamp),
    Commit,
    RollBack,
    /// Leaves the group to ask the decider.
    Abandon,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Committed,
    RolledBack,
    /// Only the decider can say.
    Unknown,
}

#[derive(Debug)]
pub struct Commit {
    proposals: Vec<Option<Stamp>>,
    awaited: usize,
    outcome: Option<Outcome>,
}

impl Commit {
    pub fn new(groups: usize) -> Self {
        Commit { proposals: vec![None; groups], awaited: groups, outcome: None }
    }

    pub fn outcome(&self) -> Option<Outcome> {
        self.outcome
    }

    /// Present once every group has voted for the commit.
    pub fn stamp(&self) -> Option<Stamp> {
        self.proposals.iter().try_fold(Stamp::default(), |highest, &proposal| Some(highest.max(proposal?)))
    }

    /// A group that could not vote, or was lost, has no proposal.
    pub fn voted(&mut self, group: usize, proposal: Option<Stamp>) -> Vec<(usize, Order)> {
        self.proposals[group] = proposal;
        self.awaited -= 1;
        if self.awaited > 0 {
            return Vec::new();
        }
        let groups = 0..self.proposals.len();
        let Some(stamp) = self.stamp() else {
            self.outcome = Some(Outcome::RolledBack);
            let order = |group: usize| if self.proposals[group].is_some() { Order::RollBack } else { Order::Abandon };
            return groups.map(|group| (group, order(group))).collect();
        };
        groups.map(|group| (group, Order::Stamp(stamp))).chain([(DECIDER, Order::Commit)]).collect()
    }

    /// What came of the decider's order to commit.
    pub fn decided(&mut self, outcome: Outcome) -> Vec<(usize, Order)> {
        self.outcome = Some(outcome);
        let order = match outcome {
            Outcome::Committed => Order::Commit,
            Outcome::RolledBack => Order::RollBack,
            Outcome::Unknown => Order::Abandon,
        };
        (DECIDER + 1..self.proposals.len()).map(|group| (group, order)).collect()
    }
}
