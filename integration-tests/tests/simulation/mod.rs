//! Drives the real state machines of commits and cuts through crashes, restarts, and late or lost messages.
//!
//! `HOWDAH_SEED` and `HOWDAH_RUNS` choose other and more runs.

mod coordinator;
mod failover;
mod worker;
mod world;

use coordinator::Coordinator;
use futures::future::join_all;
use howdah_coordinator::protocol::commit::Outcome;
use howdah_integration_tests::number_from_environment;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;
use worker::{Disk, Event, Request, Transactions, Worker};
use world::{Life, Socket, Weather, World};

const GROUPS: usize = 4;
const COORDINATORS: usize = 2;
const CLIENTS: usize = 6;
const OPERATIONS: usize = 8;
/// In virtual time, as are all durations here.
const DEADLINE: Duration = Duration::from_secs(3600);
/// How long the workers have to clean up once the faults have stopped.
const CLEAN_UP: Duration = Duration::from_secs(120);

/// What the daemons do around the state machines. A test breaks one at a time.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Rule {
    CommitsWaitForCuts,
    CutsWaitForCommits,
    ReadsWaitForCommits,
    DroppedCutsFail,
    DisturbedOffersAreDeclined,
    ResolvedCommitsTakeTheBound,
    DoomedDecidersRollBack,
    LostBackendsAreAwaited,
    SweepsHearEveryGroup,
}

#[derive(Debug, Default, PartialEq)]
struct Report {
    violations: Vec<String>,
    /// How often each path was taken.
    counts: BTreeMap<&'static str, u64>,
}

struct Cluster {
    world: Rc<World>,
    broken: Option<Rule>,
    disks: [RefCell<Disk>; GROUPS],
    /// Absent while it is down.
    workers: RefCell<[Option<Rc<Worker>>; GROUPS]>,
    coordinators: RefCell<Vec<Rc<Coordinator>>>,
    era: Cell<u64>,
    /// The groups of each transaction, and what its client was told.
    transactions: RefCell<Vec<(Vec<usize>, Outcome)>>,
    /// Those that some client has seen or had acknowledged.
    known: RefCell<Transactions>,
    report: RefCell<Report>,
}

impl Cluster {
    fn obeys(&self, rule: Rule) -> bool {
        self.broken != Some(rule)
    }

    fn count(&self, path: &'static str) {
        *self.report.borrow_mut().counts.entry(path).or_default() += 1;
    }

    fn complain(&self, violation: String) {
        self.report.borrow_mut().violations.push(violation);
    }

    fn open_lease(&self, group: usize) -> Socket<Request, Event> {
        let (lease, port) = self.world.connect();
        if let Some(worker) = &self.workers.borrow()[group] {
            drop(worker.life.spawn(&self.world, worker.clone().serve(port)));
        }
        lease
    }

    /// Either the call or its answer may be lost.
    async fn call<F: Future + 'static>(&self, group: usize, call: impl FnOnce(Rc<Worker>) -> F) -> Option<F::Output> {
        self.world.delay().await;
        let worker = self.workers.borrow()[group].clone().filter(|_| !self.world.breaks())?;
        let answer = worker.life.spawn(&self.world, call(worker.clone())).await.ok()?;
        self.world.delay().await;
        (!self.world.breaks()).then_some(answer)
    }

    fn start_workers(self: &Rc<Self>) {
        for (group, worker) in self.workers.borrow_mut().iter_mut().enumerate() {
            worker.get_or_insert_with(|| Worker::start(self, group, self.era.replace(self.era.get() + 1)));
        }
    }

    async fn crash_daemons(self: Rc<Self>, longest_calm: Duration) {
        loop {
            self.world.sleep(self.world.among(Duration::ZERO..longest_calm)).await;
            if self.world.chance(0.4) {
                let coordinator = &mut self.coordinators.borrow_mut()[self.world.among(0..COORDINATORS)];
                std::mem::replace(coordinator, Coordinator::start(&self)).life.kill();
            } else if let Some(worker) = self.workers.borrow_mut()[self.world.among(0..GROUPS)].take() {
                worker.life.kill();
            }
            self.world.delay().await;
            if self.world.chance(0.8) {
                self.start_workers();
            }
        }
    }

    async fn be_client(&self) {
        for _ in 0..OPERATIONS {
            self.world.delay().await;
            let coordinator = self.coordinators.borrow()[self.world.among(0..COORDINATORS)].clone();
            let writes = self.world.chance(0.5);
            let mut groups = Vec::from_iter(0..GROUPS);
            (0..GROUPS).for_each(|index| groups.swap(index, self.world.among(index..GROUPS)));
            groups.truncate(self.world.among(if writes { 2..=3 } else { 1..=GROUPS }));
            if writes { self.write(coordinator, groups).await } else { self.read(coordinator, groups).await }
        }
    }

    async fn write(&self, coordinator: Rc<Coordinator>, groups: Vec<usize>) {
        let transaction = self.transactions.borrow().len();
        self.transactions.borrow_mut().push((groups.clone(), Outcome::Unknown));
        let outcome = coordinator.life.spawn(&self.world, coordinator.clone().write(transaction as u64, groups)).await;
        self.transactions.borrow_mut()[transaction].1 = outcome.unwrap_or(Outcome::Unknown);
        self.known.borrow_mut().extend((outcome == Ok(Outcome::Committed)).then_some(transaction as u64));
        self.count(if outcome == Ok(Outcome::Committed) { "commits" } else { "misses" });
    }

    async fn read(&self, coordinator: Rc<Coordinator>, groups: Vec<usize>) {
        let mut due = self.known.borrow().clone();
        let read = coordinator.life.spawn(&self.world, coordinator.clone().read(groups.clone()));
        let Ok(Some(snapshots)) = read.await else { return self.count("misses") };
        self.count("reads");
        due.extend(snapshots.iter().flatten());
        for (&group, snapshot) in groups.iter().zip(&snapshots) {
            self.demand(&due, group, snapshot, "a read misses");
        }
        self.known.borrow_mut().extend(due);
    }

    /// A group's snapshot must hold each of these transactions that wrote there.
    fn demand(&self, due: &Transactions, group: usize, snapshot: &Transactions, otherwise: &str) {
        for &missed in due.difference(snapshot) {
            if self.transactions.borrow()[missed as usize].0.contains(&group) {
                self.complain(format!("{otherwise} transaction {missed} in group {group}"));
            }
        }
    }

    fn is_at_rest(&self) -> bool {
        let is_tidy = |disk: &RefCell<Disk>| disk.borrow().prepared.is_empty() && disk.borrow().decisions.is_empty();
        self.disks.iter().all(is_tidy) && self.workers.borrow().iter().flatten().all(|it| it.gate.is_clear(u64::MAX))
    }

    async fn audit(&self) {
        let rest = async {
            while !self.is_at_rest() {
                self.world.sleep(Duration::from_secs(1)).await;
            }
        };
        if self.world.timeout(CLEAN_UP, rest).await.is_none() {
            self.complain(format!("the workers never come to rest: {:?}", self.disks));
        }
        let mut due = self.known.take();
        self.disks.iter().for_each(|disk| due.extend(&disk.borrow().committed));
        for (group, disk) in self.disks.iter().enumerate() {
            self.demand(&due, group, &disk.borrow().committed, "the end finds no");
        }
        for transaction in due {
            if self.transactions.borrow()[transaction as usize].1 == Outcome::RolledBack {
                self.complain(format!("transaction {transaction} has committed, and its client was told otherwise"));
            }
        }
    }
}

/// With `longest_calm`, daemons crash at least so often.
fn simulate(seed: u64, weather: Weather, longest_calm: Option<Duration>, broken: Option<Rule>) -> Report {
    let report = World::run(seed, DEADLINE, async move |world| {
        let cluster = Rc::new(Cluster {
            world: world.clone(),
            broken,
            disks: Default::default(),
            workers: Default::default(),
            coordinators: Default::default(),
            era: Cell::new(1),
            transactions: Default::default(),
            known: Default::default(),
            report: Default::default(),
        });
        cluster.coordinators.replace((0..COORDINATORS).map(|_| Coordinator::start(&cluster)).collect());
        cluster.start_workers();
        world.weather.set(weather);
        let saboteur = Life::default();
        let _crashes = longest_calm.map(|calm| saboteur.spawn(&world, cluster.clone().crash_daemons(calm)));
        join_all((0..CLIENTS).map(|_| cluster.be_client())).await;

        saboteur.kill();
        world.weather.take();
        cluster.start_workers();
        cluster.audit().await;
        // They and the cluster refer to each other.
        drop((cluster.workers.take(), cluster.coordinators.take()));
        cluster.report.take()
    });
    report.unwrap_or_else(|| Report { violations: vec!["an operation never ends".into()], ..Report::default() })
}

/// Seeds differ in how much of each trouble they have, because some faults show only while others are rare.
fn simulate_trouble(seed: u64, broken: Option<Rule>) -> Report {
    let lateness = [0.0, 0.02, 0.15][(seed % 3) as usize];
    let loss = [0.0, 0.005, 0.04][(seed / 3 % 3) as usize];
    let longest_calm = [None, Some(40), Some(2000), Some(20_000)][(seed / 9 % 4) as usize].map(Duration::from_millis);
    simulate(seed, Weather { lateness, loss, ..Weather::default() }, longest_calm, broken)
}

#[test]
fn no_read_sees_half_a_commit_none_is_lost_and_everything_ends() {
    let (first, mut counts) = (number_from_environment("HOWDAH_SEED", 0), BTreeMap::<_, u64>::new());
    for seed in first..first + number_from_environment("HOWDAH_RUNS", 360) {
        let report = simulate_trouble(seed, None);
        assert_eq!(report.violations, [""; 0], "with seed {seed}");
        report.counts.into_iter().for_each(|(path, count)| *counts.entry(path).or_default() += count);
    }
    eprintln!("{counts:#?}");
    let cuts = ["reads", "accepted offers", "declined offers", "withdrawals", "refused cuts", "dropped cuts"];
    let commits = ["commits", "doubts committed", "doubts rolled back", "doomed deciders", "recoveries"];
    for path in cuts.into_iter().chain(commits).chain(["backends lost in COMMIT"]) {
        assert!(counts.contains_key(path), "there were no {path}");
    }
}

/// Every answer comes later than a cut's first patience.
#[test]
fn a_slow_network_starves_nobody() {
    for seed in 0..10 {
        let weather = Weather { least_delay: Duration::from_millis(80), ..Weather::default() };
        let Report { violations, counts } = simulate(seed, weather, None, None);
        assert!(violations.is_empty() && !counts.contains_key("misses"), "seed {seed}: {violations:?} {counts:?}");
    }
}

#[test]
fn a_seed_fixes_the_run() {
    assert_eq!(simulate_trouble(26, None), simulate_trouble(26, None));
}

#[test]
fn each_broken_rule_is_caught() {
    use Rule::*;
    for (rule, violation) in [
        (CommitsWaitForCuts, "a read misses"),
        (CutsWaitForCommits, "a read misses"),
        (ReadsWaitForCommits, "a read misses"),
        (DroppedCutsFail, "a read misses"),
        (DisturbedOffersAreDeclined, "a read misses"),
        (ResolvedCommitsTakeTheBound, "a read misses"),
        (DoomedDecidersRollBack, "the end finds no"),
        (LostBackendsAreAwaited, "the end finds no"),
        (SweepsHearEveryGroup, "the end finds no"),
    ] {
        let catches =
            |&seed: &u64| simulate_trouble(seed, Some(rule)).violations.iter().any(|it| it.starts_with(violation));
        let seed = (0..2000).find(catches).unwrap_or_else(|| panic!("nothing shows that {rule:?} is broken"));
        eprintln!("seed {seed} shows that {rule:?} is broken");
    }
}
