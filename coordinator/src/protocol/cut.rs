//! Agrees on the stamp at which several groups take their snapshots. Groups are known by their position.
//!
//! A proposal holds up commits in its group. So when some group is slow to propose, perhaps because it waits for a lock
//! of such a commit, the others' proposals are withdrawn, and asked for again once it has caught up.

use howdah_proto::tasks::Stamp;
use std::time::Duration;

/// How long proposals may at first hold up commits. It doubles with each withdrawal, or groups that are all slow would
/// take turns for ever.
const FIRST_PATIENCE: Duration = Duration::from_millis(100);
/// Less than the time after which a worker drops a cut.
const LONGEST_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    Stamp(Stamp),
    Withdraw,
    Propose,
    Cancel,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Standing {
    Asked,
    Proposed(Stamp),
    Withdrawn,
    /// It has its stamp, or takes no further part.
    Settled,
}

#[derive(Debug)]
pub struct Cut {
    groups: Vec<Standing>,
    is_abandoned: bool,
    patience: Duration,
}

impl Cut {
    /// Each group has been sent its task, which asks for a proposal.
    pub fn new(groups: usize) -> Self {
        Cut { groups: vec![Standing::Asked; groups], is_abandoned: false, patience: FIRST_PATIENCE }
    }

    /// Present while it holds up commits. [`Cut::overdue`] must be called if nothing happens for so long.
    pub fn patience(&self) -> Option<Duration> {
        self.groups.iter().any(|standing| matches!(standing, Standing::Proposed(_))).then_some(self.patience)
    }

    pub fn proposed(&mut self, group: usize, proposal: Stamp) -> Vec<(usize, Order)> {
        self.groups[group] = Standing::Proposed(proposal);
        if self.is_abandoned {
            return self.cancel_waiting();
        }
        if self.groups.contains(&Standing::Asked) {
            return Vec::new();
        }
        if self.groups.contains(&Standing::Withdrawn) {
            return self.order(|standing| standing == Standing::Withdrawn, Standing::Asked, Order::Propose);
        }
        let proposals = self.groups.iter().filter_map(|standing| match standing {
            Standing::Proposed(proposal) => Some(*proposal),
            _ => None,
        });
        self.order(|_| true, Standing::Settled, Order::Stamp(proposals.fold(proposal, Stamp::max)))
    }

    pub fn overdue(&mut self) -> Vec<(usize, Order)> {
        self.patience = LONGEST_PATIENCE.min(self.patience * 2);
        self.order(|standing| matches!(standing, Standing::Proposed(_)), Standing::Withdrawn, Order::Withdraw)
    }

    /// A group has refused its task. Each other is cancelled once it has proposed, when that cannot fail its transaction.
    pub fn refused(&mut self, group: usize) -> Vec<(usize, Order)> {
        self.groups[group] = Standing::Settled;
        self.is_abandoned = true;
        self.cancel_waiting()
    }

    fn cancel_waiting(&mut self) -> Vec<(usize, Order)> {
        let waits = |standing| matches!(standing, Standing::Proposed(_) | Standing::Withdrawn);
        self.order(waits, Standing::Settled, Order::Cancel)
    }

    fn order(&mut self, chosen: impl Fn(Standing) -> bool, next: Standing, order: Order) -> Vec<(usize, Order)> {
        let groups = self.groups.iter_mut().enumerate().filter(|(_, standing)| chosen(**standing));
        let orders = groups.map(|(group, standing)| {
            *standing = next;
            (group, order)
        });
        orders.collect()
    }
}
