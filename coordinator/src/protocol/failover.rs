//! What Raft's leader does about a group's primary and standbys. It uses no clock, randomness or I/O.
//!
//! Each change is decided on reports about the group's present revision, and holds only for that revision. So a leader
//! that is late, or has been replaced, changes nothing. Timeouts decide only *when* to act, never whether it is safe.

use howdah_common::group::{Group, GroupChange, Standby, StandbyState, Transition};
use howdah_proto::replication::{Handover, Report};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// How many times longer a primary is given that its standbys have yet to meet, as when the whole cluster starts.
const STARTING_ALLOWANCE: u32 = 5;
/// Likewise for a joining standby, which may be a former primary that is restarting.
const JOINING_ALLOWANCE: u32 = 2;

/// What the leader knows of one worker.
#[derive(Clone, Debug, Default)]
pub struct Sight {
    /// Absent if it has not answered lately.
    pub report: Option<Report>,
    /// For how long it has not been seen in order.
    pub unwell_for: Duration,
}

/// By the workers' names.
pub type Observed = BTreeMap<String, Sight>;

impl Sight {
    /// A primary that hands over has shut its PostgreSQL down on purpose.
    pub fn is_well(&self) -> bool {
        let has_stopped = |report: &Report| matches!(report.handover(), Handover::UnderWay | Handover::Done);
        self.report.as_ref().is_some_and(|report| report.is_healthy || has_stopped(report))
    }
}

pub fn next_change(group: &Group, observed: &Observed) -> Option<GroupChange> {
    let view = View { group, observed };
    match &group.transition {
        Some(Transition::Deposed { successor }) => view.succession(successor.as_ref()),
        _ if view.has_lost_primary() => Some(GroupChange::Depose { successor: None }),
        Some(Transition::Switching { successor }) => view.switch(successor).or_else(|| view.states(Some(successor))),
        None => view.states(None),
    }
}

struct View<'a> {
    group: &'a Group,
    observed: &'a Observed,
}

impl<'a> View<'a> {
    fn report(&self, name: &str) -> Option<&'a Report> {
        self.observed.get(name)?.report.as_ref().filter(|report| report.revision == self.group.revision)
    }

    fn healthy(&self, name: &str) -> Option<&'a Report> {
        self.report(name).filter(|report| report.is_healthy)
    }

    fn has_failed(&self, name: &str, allowance: u32) -> bool {
        self.observed.get(name).is_some_and(|sight| sight.unwell_for >= self.group.policy.failure_timeout * allowance)
    }

    fn synchronous(&self) -> impl Iterator<Item = &'a String> + use<'a> {
        self.group.standbys.iter().filter(|(_, standby)| standby.is_synchronous()).map(|(name, _)| name)
    }

    /// Only if a standby could take its place.
    fn has_lost_primary(&self) -> bool {
        let allowances = self.synchronous().filter_map(|name| self.healthy(name));
        let allowance = allowances.map(|report| if report.has_met_primary { 1 } else { STARTING_ALLOWANCE }).min();
        allowance.is_some_and(|allowance| self.has_failed(&self.group.name, allowance))
    }

    fn succession(&self, forced: Option<&String>) -> Option<GroupChange> {
        let fenced = |name: &str| self.healthy(name).filter(|report| report.is_fenced);
        if let Some(name) = forced.filter(|name| self.group.standbys.contains_key(*name) && !self.has_failed(name, 1)) {
            return fenced(name).map(|_| GroupChange::Promote { name: name.clone(), joining: BTreeSet::new() });
        }
        if self.synchronous().any(|name| fenced(name).is_none() && !self.has_failed(name, 1)) {
            return None;
        }
        // Any of them has every acknowledged commit. The others can follow the furthest without being rewound.
        let mut joining: BTreeSet<_> = self.synchronous().filter(|name| fenced(name).is_some()).cloned().collect();
        match joining.iter().rev().max_by_key(|name| fenced(name).map(|report| report.position)).cloned() {
            Some(name) => {
                joining.remove(&name);
                Some(GroupChange::Promote { name, joining })
            }
            None => self.healthy(&self.group.name).map(|_| GroupChange::Reinstate),
        }
    }

    fn switch(&self, successor: &String) -> Option<GroupChange> {
        let (primary, standby) = (self.report(&self.group.name)?, self.group.standbys.get(successor));
        let is_lost = standby.is_none_or(|standby| self.has_failed(successor, 1) || self.is_silent(successor, standby));
        match primary.handover() {
            Handover::Done if standby.is_some_and(Standby::is_synchronous) && self.healthy(successor).is_some() => {
                let others = self.synchronous().filter(|name| *name != successor && self.healthy(name).is_some());
                let joining = others.chain([&self.group.name]).cloned().collect();
                Some(GroupChange::Promote { name: successor.clone(), joining })
            }
            Handover::Done if !standby.is_some_and(Standby::is_synchronous) => Some(GroupChange::CancelSwitch),
            Handover::Failed => Some(GroupChange::CancelSwitch),
            Handover::None | Handover::UnderWay | Handover::Done => is_lost.then_some(GroupChange::CancelSwitch),
        }
    }

    /// The primary's word counts, for it is the primary that would wait for the standby.
    fn is_silent(&self, name: &str, standby: &Standby) -> bool {
        let allowance = if standby.state == StandbyState::Joining { JOINING_ALLOWANCE } else { 1 };
        let follower = self.healthy(&self.group.name).and_then(|primary| primary.followers.get(name));
        follower.is_some_and(|follower| {
            Duration::from_millis(follower.silent_milliseconds) >= self.group.policy.failure_timeout * allowance
        })
    }

    fn states(&self, successor: Option<&String>) -> Option<GroupChange> {
        let primary = self.healthy(&self.group.name)?;
        let is_fit = |(name, standby): &(&String, &Standby)| match standby.is_awaited() {
            true => !self.is_silent(name, standby),
            false => primary.followers.get(*name).is_some_and(|it| it.is_current) && self.healthy(name).is_some(),
        };
        let fit: BTreeMap<_, _> = self.group.standbys.iter().filter(is_fit).collect();
        let mut wanted = self.across_zones(fit.clone());
        wanted.extend(successor.filter(|name| fit.contains_key(name)));
        let is_complete = wanted.iter().all(|name| fit[name].is_synchronous());
        let changes = self.group.standbys.iter().filter_map(|(name, standby)| {
            let state = match standby.state {
                _ if !fit.contains_key(name) => StandbyState::Asynchronous,
                // One that is being replaced stays until its replacement can be promoted.
                _ if !wanted.contains(name) && is_complete => StandbyState::Asynchronous,
                StandbyState::Asynchronous if wanted.contains(name) => StandbyState::Joining,
                StandbyState::Joining if primary.is_confirmed => StandbyState::Synchronous,
                state => state,
            };
            (state != standby.state).then(|| (name.clone(), state))
        });
        Some(changes.collect::<BTreeMap<_, _>>()).filter(|changes| !changes.is_empty()).map(GroupChange::SetStates)
    }

    /// Each is from a zone that has no copy yet, if there is such a one. Among equals the present choice stands.
    fn across_zones(&self, mut fit: BTreeMap<&'a String, &'a Standby>) -> BTreeSet<&'a String> {
        let mut covered: BTreeSet<_> = self.group.zone.iter().collect();
        let next = std::iter::from_fn(|| {
            let adds_zone = |standby: &Standby| standby.zone.as_ref().is_none_or(|zone| !covered.contains(zone));
            let (&name, &standby) = fit.iter().rev().max_by_key(|(_, standby)| (adds_zone(standby), standby.state))?;
            fit.remove(name);
            covered.extend(&standby.zone);
            Some(name)
        });
        next.take(self.group.policy.synchronous_standbys as usize).collect()
    }
}
