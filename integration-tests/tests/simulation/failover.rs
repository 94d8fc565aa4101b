//! Runs the leader's real decisions, and the catalog's real changes, against a model of a group's workers on a virtual
//! clock. Workers crash, pause and are cut off, reports and Raft's writes come late, and operators ask for switchovers.

use howdah_common::group::{Group, GroupChange, Policy, Standby, StandbyState, Transition};
use howdah_coordinator::protocol::failover::{Observed, next_change};
use howdah_integration_tests::number_from_environment;
use howdah_proto::replication::{Follower, Handover, Report};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

const TICK: Duration = Duration::from_millis(100);
/// The failure timeout, in ticks.
const TIMEOUT: u64 = 10;
const STORMY_TICKS: u64 = 250;
const CALM_TICKS: u64 = 130;
const ZONES: [&str; 3] = ["east", "west", "north"];

/// A rule that the model can be told to break.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Breach {
    FenceIgnoresLease,
    ConfirmsBlindly,
    ChangeIgnoresRevision,
    PrimaryAwaitsNobody,
}

#[derive(Default)]
struct Node {
    group: Group,
    /// The commits on its disk.
    log: Vec<u64>,
    /// It does nothing until this tick.
    absent_until: u64,
    granted_until: u64,
    /// A primary's: the term that it serves, and what it has heard from each standby.
    serving: Option<u64>,
    followers: BTreeMap<String, Heard>,
    /// How much of its log it has acknowledged.
    answered: usize,
    handover: Handover,
}

#[derive(Clone, Copy, Default)]
struct Heard {
    at: u64,
    leased_until: u64,
    revision: u64,
    flushed: usize,
}

struct World {
    random: StdRng,
    breach: Option<Breach>,
    now: u64,
    catalog: Group,
    nodes: BTreeMap<String, Node>,
    /// Until when two cannot reach each other. The leader's name is empty.
    cuts: BTreeMap<(String, String), u64>,
    observed: Observed,
    reports: Vec<(u64, String, Report)>,
    proposals: Vec<(u64, u64, GroupChange)>,
    acknowledged: Vec<u64>,
    /// The kinds of change that have taken effect.
    paths: BTreeSet<&'static str>,
}

impl World {
    fn new(seed: u64, breach: Option<Breach>) -> World {
        let mut random = StdRng::seed_from_u64(seed);
        let count = random.random_range(1..=3);
        let (synchronous_standbys, stops_writes) = (random.random_range(1..=count), random.random_ratio(1, 4));
        let mut zone = || Some(ZONES[random.random_range(0..ZONES.len())].to_owned());
        let policy = Policy { synchronous_standbys, stops_writes, failure_timeout: TICK * TIMEOUT as u32 };
        let mut catalog = Group { name: "w0".into(), zone: zone(), policy, revision: 1, ..Group::default() };
        for number in 1..=u64::from(count) {
            let standby = Standby { number, address: String::new(), zone: zone(), state: StandbyState::Asynchronous };
            catalog.standbys.insert(format!("w{number}"), standby);
        }
        let nodes =
            catalog.members().map(|(name, _)| (name.clone(), Node { group: catalog.clone(), ..Node::default() }));
        World {
            nodes: nodes.collect(),
            random,
            breach,
            now: 1,
            catalog,
            cuts: BTreeMap::new(),
            observed: Observed::new(),
            reports: Vec::new(),
            proposals: Vec::new(),
            acknowledged: Vec::new(),
            paths: BTreeSet::new(),
        }
    }

    fn run(&mut self) -> Result<(), String> {
        while self.now < STORMY_TICKS + CALM_TICKS {
            self.now += 1;
            if self.now < STORMY_TICKS {
                self.disturb();
            }
            self.lead();
            for name in self.names() {
                self.work(&name)?;
            }
        }
        self.check_recovery()
    }

    fn names(&self) -> Vec<String> {
        self.nodes.keys().cloned().collect()
    }

    fn node(&mut self, name: &str) -> &mut Node {
        self.nodes.get_mut(name).expect("no such worker")
    }

    fn is_up(&self, name: &str) -> bool {
        self.nodes[name].absent_until <= self.now
    }

    fn reaches(&self, from: &str, to: &str) -> bool {
        let pair = (from.min(to).to_owned(), from.max(to).to_owned());
        self.is_up(to) && self.cuts.get(&pair).is_none_or(|&until| until <= self.now)
    }

    fn disturb(&mut self) {
        let (names, until) = (self.names(), self.now + self.random.random_range(1..4 * TIMEOUT));
        let any = names[self.random.random_range(0..names.len())].clone();
        let victim = if self.random.random() { self.catalog.name.clone() } else { any.clone() };
        match self.random.random_range(0..70) {
            0 => self.node(&victim).absent_until = until,
            // A crash forgets all but the log. The worker registers when it starts.
            1 => {
                let log = std::mem::take(&mut self.node(&victim).log);
                *self.node(&victim) = Node { log, absent_until: until, ..Node::default() };
            }
            2 | 3 => drop(self.cuts.insert((String::new(), victim), until)),
            4 | 5 => drop(self.cuts.insert((victim.clone().min(any.clone()), victim.max(any)), until)),
            6 => self.cuts.extend(names.into_iter().map(|name| ((String::new(), name), until))),
            7 if self.catalog.transition.is_none() && any != self.catalog.name => {
                self.catalog.apply(GroupChange::BeginSwitch { successor: any }, 0);
            }
            _ => {}
        }
    }

    fn lead(&mut self) {
        let now = self.now;
        for name in self.names() {
            let is_reached = self.reaches("", &name) && self.nodes[&name].group.revision > 0;
            if is_reached {
                self.adopt(&name, None);
                self.reports.push((now + self.random.random_range(0..3), name.clone(), self.report(&name)));
            }
            let sight = self.observed.entry(name).or_default();
            sight.report.take_if(|_| !is_reached);
            sight.unwell_for = if sight.is_well() { Duration::ZERO } else { sight.unwell_for + TICK };
        }
        for (_, name, report) in self.reports.extract_if(.., |(due, ..)| *due <= now) {
            self.observed.entry(name).or_default().report = Some(report);
        }
        if let Some(change) = next_change(&self.catalog, &self.observed) {
            // A former leader's write may come very late.
            let delay = if self.random.random_ratio(1, 4) { self.random.random_range(0..3 * TIMEOUT) } else { 1 };
            self.proposals.push((now + delay, self.catalog.revision, change));
        }
        for (_, revision, change) in self.proposals.extract_if(.., |(due, ..)| *due <= now) {
            if revision == self.catalog.revision || self.breach == Some(Breach::ChangeIgnoresRevision) {
                self.paths.insert(match (&change, self.catalog.is_deposed()) {
                    (GroupChange::Promote { .. }, true) => "failover",
                    (GroupChange::Promote { .. }, false) => "switchover",
                    (GroupChange::Reinstate, _) => "reinstatement",
                    (GroupChange::CancelSwitch, _) => "cancelled switchover",
                    _ => "other",
                });
                self.catalog.apply(change, now);
            }
        }
    }

    /// From another worker, or else from the catalog.
    fn adopt(&mut self, name: &str, from: Option<&str>) {
        let group = from.map_or(&self.catalog, |from| &self.nodes[from].group);
        if group.revision > self.nodes[name].group.revision {
            let (group, node) = (group.clone(), self.node(name));
            if !matches!(group.transition, Some(Transition::Switching { .. })) {
                node.handover = Handover::None;
            }
            node.serving.take_if(|term| *term != group.term);
            node.group = group;
        }
    }

    fn report(&self, name: &str) -> Report {
        let (node, now) = (&self.nodes[name], self.now);
        let follower = |heard: &Heard| Follower {
            silent_milliseconds: (now - heard.at) * TICK.as_millis() as u64,
            is_current: now - heard.at < 2 && heard.flushed + 3 >= node.log.len(),
        };
        let is_bound = |(name, _): (&String, &Standby)| {
            let heard = node.followers.get(name).copied().unwrap_or_default();
            heard.revision >= node.group.revision && heard.flushed >= node.answered
                || self.breach == Some(Breach::ConfirmsBlindly)
        };
        let has_lapsed = now >= node.granted_until || self.breach == Some(Breach::FenceIgnoresLease);
        Report {
            revision: node.group.revision,
            is_healthy: node.handover != Handover::Done,
            position: node.log.len() as u64,
            has_met_primary: true,
            is_fenced: node.group.is_deposed() && has_lapsed,
            followers: node.followers.iter().map(|(name, heard)| (name.clone(), follower(heard))).collect(),
            is_confirmed: node.serving.is_some()
                && node.group.standbys.iter().filter(|it| it.1.is_awaited()).all(is_bound),
            handover: node.handover.into(),
        }
    }

    fn work(&mut self, name: &str) -> Result<(), String> {
        if !self.is_up(name) {
            return Ok(());
        }
        if self.nodes[name].group.revision == 0 {
            self.register(name);
            return Ok(());
        }
        let (now, node) = (self.now, self.node(name));
        let group = node.group.clone();
        if group.name != name || group.is_deposed() || node.handover == Handover::Done {
            return Ok(());
        }
        if node.serving.replace(group.term).is_none() {
            node.followers =
                group.standbys.keys().map(|name| (name.clone(), Heard { at: now, ..Heard::default() })).collect();
            node.answered = node.log.len();
        }
        group.standbys.keys().for_each(|standby| self.replicate(name, standby));
        self.serve(name)
    }

    fn register(&mut self, name: &str) {
        if self.reaches("", name) {
            let is_primary = self.catalog.name == name;
            self.catalog.transition.take_if(|it| is_primary && matches!(it, Transition::Switching { .. }));
            self.catalog.revision += 1;
            self.adopt(name, None);
            self.node(name).granted_until = self.now + TIMEOUT;
        }
    }

    /// One renewal, and some of the log.
    fn replicate(&mut self, primary: &str, name: &str) {
        if !self.reaches(primary, name) || self.nodes[name].group.revision == 0 {
            return;
        }
        self.adopt(name, Some(primary));
        self.adopt(primary, Some(name));
        let (now, term, log) = (self.now, self.nodes[primary].serving, self.nodes[primary].log.clone());
        let (batch, standby) = (self.random.random_range(0..8), self.node(name));
        if term != Some(standby.group.term) {
            return;
        }
        standby.granted_until = now + TIMEOUT;
        let common = standby.log.iter().zip(&log).take_while(|(own, other)| own == other).count();
        if common < standby.log.len() && standby.group.standbys[name].is_awaited() {
            return;
        }
        standby.log = log[..log.len().min(common + batch)].to_vec();
        let heard = Heard {
            at: now,
            leased_until: now + TIMEOUT,
            revision: standby.group.revision,
            flushed: standby.log.len(),
        };
        self.node(primary).followers.insert(name.into(), heard);
    }

    fn serve(&mut self, name: &str) -> Result<(), String> {
        let (commit, awaits) = (self.random.random::<u64>(), self.breach != Some(Breach::PrimaryAwaitsNobody));
        let (node, acknowledged) = (self.nodes.get_mut(name).expect("no such worker"), &mut self.acknowledged);
        if node.serving.is_none() {
            return Ok(());
        }
        let awaited = node.group.standbys.iter().filter(|(_, standby)| standby.is_awaited());
        let heard: Vec<_> = awaited.map(|(name, _)| node.followers[name]).collect();
        let is_stopped = heard.is_empty() && node.group.policy.stops_writes;
        let replicated = heard.iter().filter(|_| awaits).map(|heard| heard.flushed).min().unwrap_or(node.log.len());
        if replicated > node.answered && !is_stopped {
            acknowledged.extend(&node.log[node.answered..replicated]);
            node.answered = replicated;
        }
        if let Some(Transition::Switching { successor }) = &node.group.transition
            && node.group.standbys[successor].is_synchronous()
            && node.handover == Handover::None
        {
            node.handover = if commit % 4 == 0 { Handover::Failed } else { Handover::Done };
            node.serving.take_if(|_| node.handover == Handover::Done);
        } else if heard.iter().all(|heard| self.now < heard.leased_until) {
            let mut shown = node.log.iter();
            if !acknowledged.iter().all(|commit| shown.any(|shown| shown == commit)) {
                return Err(format!("at tick {}, {name} serves without an acknowledged commit", self.now));
            }
            node.log.extend((!is_stopped).then_some(commit));
        }
        Ok(())
    }

    fn check_recovery(&self) -> Result<(), String> {
        let Group { name, zone, standbys, policy, transition, .. } = &self.catalog;
        let synchronous: Vec<_> = standbys.values().filter(|standby| standby.is_synchronous()).collect();
        let wanted = policy.synchronous_standbys as usize;
        let other_zones = |standbys: &mut dyn Iterator<Item = &Standby>| {
            standbys.map(|standby| &standby.zone).filter(|other| *other != zone).collect::<BTreeSet<_>>().len()
        };
        let is_spread =
            other_zones(&mut synchronous.iter().copied()) == other_zones(&mut standbys.values()).min(wanted);
        let primary = &self.nodes[name];
        let commits = primary.log.len() - primary.answered < 10
            && self.acknowledged.last() == primary.log[..primary.answered].last();
        match transition.is_none() && synchronous.len() == wanted && is_spread && commits {
            true => Ok(()),
            false => Err(format!("the group does not recover: {:?}", self.catalog)),
        }
    }
}

#[test]
fn no_failover_loses_a_commit_or_serves_a_stale_read() {
    let (first, mut paths) = (number_from_environment("HOWDAH_SEED", 1), BTreeSet::new());
    for seed in first..first + number_from_environment("HOWDAH_RUNS", 60) {
        let mut world = World::new(seed, None);
        world.run().unwrap_or_else(|violation| panic!("with seed {seed}: {violation}"));
        paths.append(&mut world.paths);
    }
    assert_eq!(Vec::from_iter(paths), ["cancelled switchover", "failover", "other", "reinstatement", "switchover"]);
}

#[test]
fn each_broken_rule_of_failover_is_caught() {
    use Breach::*;
    // Each search begins at a seed that has caught it before.
    for (breach, first) in
        [(FenceIgnoresLease, 409), (ConfirmsBlindly, 11), (ChangeIgnoresRevision, 311), (PrimaryAwaitsNobody, 1)]
    {
        let is_caught =
            |seed| World::new(seed, Some(breach)).run().is_err_and(|it| it.contains("without an acknowledged"));
        assert!((first..first + 3000).any(is_caught), "{breach:?}");
    }
}
