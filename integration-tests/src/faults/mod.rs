//! Runs every workload on three coordinators and three workers, through one fault after another.

mod disk;
mod inflict;
mod network;
mod plan;
mod residue;
mod traps;
mod visitor;

pub use network::Network;
pub use plan::{Blow, Equipment, Fault, Harm, MOVE_STEPS, STEPS};
pub use residue::await_tidiness;

use crate::load::{Load, Record, Workload};
use crate::workloads::{Bank, Gather, ListAppend, Migrations, Moves, Set};
use crate::{Cluster, ClusterOptions, diagnosis};
use comfy_table::{Table, presets};
use inflict::Saboteur;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use tempfile::TempDir;
use tokio::time::sleep;
use traps::Traps;
use visitor::Visitor;

const BEAT: Duration = Duration::from_millis(300);
/// For the workloads that cost far more.
const SLOW_BEAT: Duration = Duration::from_millis(4500);
const REST: u32 = 3;
/// How long after a beat a blow may land, to find operations under way.
const BUSY: Duration = Duration::from_millis(80);
/// An operation that has lasted so long gets a calm cluster, so that no series of faults uses up its client's patience.
const STRAGGLING: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(50);

pub struct Trial {
    saboteur: Saboteur,
    workloads: Vec<Arc<dyn Workload>>,
    /// Each of these clients must succeed again after each fault.
    frequent: Load,
    occasional: Load,
    visitor: Option<Visitor>,
    faults: usize,
    slowest_recovery: Duration,
}

/// A cluster whose commits each take some milliseconds more, so that faults and readers meet them half done.
pub fn slow_commits(delay: Duration, failpoints: &str) -> ClusterOptions {
    ClusterOptions {
        workers: plan::DAEMONS_OF_A_ROLE,
        coordinators: plan::DAEMONS_OF_A_ROLE,
        flags: Vec::new(),
        pg_settings: vec![format!("commit_delay={}", delay.as_micros()), "commit_siblings=0".into()],
        environment: vec![("FAILPOINTS".into(), failpoints.into())],
    }
}

impl Trial {
    /// Runs `test` on a new trial.
    pub fn conduct(seed: u64, equipment: Equipment, test: impl AsyncFnOnce(Trial) + Send) {
        // Each keeps two cores busy. Side by side they would miss their deadlines for want of CPU alone.
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let run = |scratch| {
            let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
            runtime
                .expect("cannot start a runtime")
                .block_on(async { test(Trial::start(seed, equipment, scratch).await).await });
        };
        if !equipment.has_small_disks {
            return run(tempfile::tempdir().expect("cannot make a temporary directory"));
        }
        let suffixes =
            || [String::new()].into_iter().chain((1..=equipment.standbys).map(|it| format!("-standby-{it}")));
        let workers =
            (1..=plan::DAEMONS_OF_A_ROLE).flat_map(|group| suffixes().map(move |it| format!("worker-{group}{it}")));
        disk::with_small_disks(&workers.map(|name| Path::new("cluster").join(name)).collect::<Vec<_>>(), run);
    }

    async fn start(seed: u64, equipment: Equipment, scratch: TempDir) -> Trial {
        let traps = Traps::new(scratch.path());
        let mut options = slow_commits(Duration::from_millis(3), &traps.failpoints());
        options.flags = vec![format!("--standbys={}", equipment.standbys), "--failure-timeout=1000".into()];
        options.pg_settings.extend(disk::SETTINGS.iter().filter(|_| equipment.has_small_disks).map(|&it| it.into()));
        let cluster = Cluster::start_in(scratch, options).await;
        let mut saboteur = Saboteur::new(cluster, traps, StdRng::seed_from_u64(seed)).await;
        let [mut frequent, mut occasional] = saboteur.random.random::<[u64; 2]>().map(|it| Load::new(it).resting(REST));
        let mut cheap: Vec<Arc<dyn Workload>> = vec![Arc::new(Bank::default()), Arc::new(Set::default())];
        let mut costly: Vec<Arc<dyn Workload>> = vec![Arc::new(Gather), Arc::new(Migrations::default())];
        // What list-append may see depends on which keys share a group.
        match equipment.has_moves {
            true => costly.push(Arc::new(Moves)),
            false => cheap.push(Arc::new(ListAppend::default())),
        }
        let workloads = [&cheap[..], &costly].concat();
        for workload in &workloads {
            workload.set_up(&saboteur.cluster).await;
        }
        cheap.into_iter().for_each(|workload| frequent.add(&saboteur.cluster, workload, BEAT));
        costly.into_iter().for_each(|workload| occasional.add(&saboteur.cluster, workload, SLOW_BEAT));
        frequent.demand_progress(1).await;
        let visitor = equipment.has_visitors.then(|| Visitor::new(plan::DAEMONS_OF_A_ROLE + 1));
        Trial { saboteur, workloads, frequent, occasional, visitor, faults: 0, slowest_recovery: Duration::ZERO }
    }

    pub fn cluster(&mut self) -> &mut Cluster {
        &mut self.saboteur.cluster
    }

    /// Inflicts a fault, removes it and demands progress. Does nothing once a client has met a violation.
    pub async fn survive(&mut self, fault: &Fault) {
        if !self.violations().is_empty() {
            return;
        }
        self.faults += 1;
        if let Some(visitor) = &mut self.visitor {
            visitor.advance(&mut self.saboteur.cluster).await;
        }
        let (Trial { saboteur, frequent, occasional, .. }, began) = (&mut *self, Instant::now());
        let mut fault = saboteur.aim(fault).await;
        match &fault.trap {
            Some(trap) => {
                let urge = || match trap.lure() {
                    Some(lure) => occasional.urge_one(lure),
                    None => frequent.urge(),
                };
                let caught = saboteur.spring(trap, urge).await;
                fault.turn_on(&caught);
            }
            None => {
                frequent.urge();
                sleep(saboteur.random.random_range(Duration::ZERO..BUSY)).await;
            }
        }
        eprintln!("{} fault {}, aimed in {:.1?}: {fault}", diagnosis::now(), self.faults, began.elapsed());
        let saboteur = &mut self.saboteur;
        for blow in &fault.blows {
            saboteur.strike(blow).await;
        }
        fault.trap.iter().for_each(|trap| saboteur.release(trap));
        sleep(fault.duration).await;
        let healing = Instant::now();
        saboteur.heal().await;
        self.frequent.hasten_progress(2).await;
        self.slowest_recovery = self.slowest_recovery.max(healing.elapsed());
        eprintln!("    recovered in {:.1?}", healing.elapsed());
        let recovered = tokio::time::Instant::now();
        while self.occasional.records().iter().any(|it| it.busy_since.is_some_and(|it| recovered - it > STRAGGLING)) {
            sleep(POLL).await;
        }
    }

    /// Lets the clients go on with no fault.
    pub async fn demand_progress(&self, successes: u64) {
        self.frequent.demand_progress(successes).await;
    }

    /// Brings the cluster to rest, prints what the clients met, and returns every violation.
    pub async fn finish(&mut self) -> Vec<String> {
        if let Some(visitor) = &mut self.visitor {
            visitor.see_off(&mut self.saboteur.cluster).await;
        }
        self.occasional.hasten_progress(1).await;
        self.frequent.stop().await;
        self.occasional.stop().await;
        eprintln!("{}", summary([self.frequent.records(), self.occasional.records()].concat()));
        eprintln!("{} faults; the slowest recovery took {:.1?}", self.faults, self.slowest_recovery);
        if self.saboteur.cluster.has_standbys() {
            self.saboteur.cluster.await_standbys().await;
        }
        eprintln!("{}", landmarks(&self.saboteur.cluster));
        self.saboteur.assert_none_has_exited();
        await_tidiness(&self.saboteur.cluster).await;
        let mut violations = self.violations();
        for workload in &self.workloads {
            violations.extend(workload.check(&self.saboteur.cluster).await);
        }
        violations
    }

    fn violations(&self) -> Vec<String> {
        [self.frequent.violations(), self.occasional.violations()].concat()
    }
}

/// How often the daemons have logged each of the things that the faults are meant to bring about.
fn landmarks(cluster: &Cluster) -> String {
    let logs = cluster.processes().iter().map(|daemon| std::fs::read_to_string(cluster.log(&daemon.name)));
    let logs: String = logs.flatten().collect();
    let phrases = [
        ("promotions", "change=Promote"),
        ("reinstatements", "change=Reinstate"),
        ("rewinds", "rewound the data"),
        ("base backups", "copied the primary's data"),
        ("cut-overs", "cut over transfer="),
    ];
    phrases.map(|(name, phrase)| format!("{} {name}", logs.matches(phrase).count())).join(", ")
}

/// One line for each workload.
pub fn summary(records: Vec<Record>) -> Table {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(["workload", "done", "failed", "unknown", "longest", "errors"]);
    for alike in records.chunk_by(|one, next| one.workload == next.workload) {
        let total = |count: fn(&Record) -> u64| alike.iter().map(count).sum::<u64>().to_string();
        let mut errors = BTreeMap::<_, u64>::new();
        alike.iter().flat_map(|it| &it.errors).for_each(|(code, count)| *errors.entry(code).or_default() += count);
        table.add_row([
            alike[0].workload.clone(),
            total(|it| it.done),
            total(|it| it.failed),
            total(|it| it.unknown),
            format!("{:.2?}", alike.iter().map(|it| it.longest).max().unwrap_or_default()),
            errors.iter().map(|(code, count)| format!("{code} ×{count}")).collect::<Vec<_>>().join(", "),
        ]);
    }
    table
}
