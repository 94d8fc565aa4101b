//! Clients that run workloads while a test does its worst, and a record of how each of their operations ended.

use crate::diagnosis::Diagnosis;
use crate::{Answer, Cluster, Connection, Failure, Protocol, eventually};
use anyhow::ensure;
use futures::future::{BoxFuture, LocalBoxFuture};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, error::Elapsed, sleep, timeout};

/// After these errors a commit may have happened, with one PostgreSQL too. Any other promises a rollback.
const LOST_CONNECTION: [&str; 2] = ["08", "57P"];
/// The other errors that a conflict or a fault may cause.
const EXCUSABLE: [&str; 4] = ["40001", DEADLOCK, "58000", DISK_FULL];
const DISK_FULL: &str = "53100";
const DEADLOCK: &str = "40P01";
const URGING: Duration = Duration::from_millis(50);
const PAUSE_AFTER_MISS: Duration = Duration::from_millis(100);
/// How far apart clients may start within one beat.
const JITTER: Duration = Duration::from_millis(15);
/// A wait that is so long has little hope, and is diagnosed before it is given up.
const SUSPECT: Duration = Duration::from_secs(45);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Miss {
    /// It has had no effect, and never will.
    Failed,
    Unknown,
}

pub type Outcome = Result<(), Miss>;

pub trait Workload: Send + Sync {
    fn name(&self) -> String;

    fn set_up<'a>(&'a self, cluster: &'a Cluster) -> LocalBoxFuture<'a, ()>;

    /// One operation. It reports to the session whatever it can already tell is wrong.
    fn step<'a>(&'a self, session: &'a mut Session) -> BoxFuture<'a, Outcome>;

    /// What is wrong once the cluster is at rest.
    fn check<'a>(&'a self, cluster: &'a Cluster) -> LocalBoxFuture<'a, Vec<String>>;
}

/// What one client has met.
#[derive(Clone, Debug, Default)]
pub struct Record {
    pub workload: String,
    pub done: u64,
    pub failed: u64,
    pub unknown: u64,
    /// The longest operation, whatever its outcome.
    pub longest: Duration,
    /// When the operation began that is under way.
    pub busy_since: Option<Instant>,
    /// By SQLSTATE.
    pub errors: BTreeMap<String, u64>,
    pub violations: Vec<String>,
}

/// A client of one coordinator, which connects again whenever it must.
pub struct Session {
    pub random: StdRng,
    url: String,
    connection: Option<Connection>,
    record: Arc<Mutex<Record>>,
    diagnosis: Arc<Diagnosis>,
}

impl Session {
    /// Runs a statement that commits nothing. After an error the session is in no transaction.
    pub async fn run(&mut self, sql: &str) -> Result<Answer, Miss> {
        self.commit(sql).await.map_err(|_| Miss::Failed)
    }

    /// Runs `COMMIT`, or a write that commits by itself.
    pub async fn commit(&mut self, sql: &str) -> Result<Answer, Miss> {
        self.commit_excusing(sql, |_| false).await
    }

    /// For a statement that may also fail in ways of its own.
    pub async fn commit_excusing(&mut self, sql: &str, is_excused: fn(&Failure) -> bool) -> Result<Answer, Miss> {
        let mut connection = self.connection.take().ok_or(Miss::Failed)?;
        let protocol = if self.random.random() { Protocol::Simple } else { Protocol::Extended };
        let asked = diagnosed(connection.ask(sql, protocol), Some(&self.diagnosis), sql).await;
        let mut answer = asked.map_err(|error| self.note_loss(sql, error, Miss::Unknown))?;
        let failure = answer.error.take();
        if failure.is_none() || answer.transaction_status == 'I' || connection.try_execute("ROLLBACK").await.is_ok() {
            self.connection = Some(connection);
        }
        let is_lone_read = answer.transaction_status == 'I' && sql.starts_with("SELECT");
        if is_lone_read && failure.as_ref().is_some_and(|failure| failure.code == DEADLOCK) {
            self.report(format!("a read by itself was a deadlock's victim: {sql}"));
        }
        failure.map_or(Ok(answer), |it| Err(if is_excused(&it) { Miss::Failed } else { self.note_failure(sql, &it) }))
    }

    pub fn report(&self, violation: String) {
        self.record().violations.push(violation);
    }

    async fn connect(&mut self) -> Outcome {
        if self.connection.is_none() {
            let opened = diagnosed(Connection::open(&self.url), Some(&self.diagnosis), "a login").await;
            self.connection = Some(opened.map_err(|error| self.note_loss("a login", error, Miss::Failed))?);
        }
        Ok(())
    }

    fn note_failure(&self, sql: &str, failure: &Failure) -> Miss {
        *self.record().errors.entry(failure.code.clone()).or_default() += 1;
        if LOST_CONNECTION.iter().any(|class| failure.code.starts_with(class)) {
            return Miss::Unknown;
        }
        if !EXCUSABLE.contains(&&*failure.code) {
            self.report(format!("no fault excuses this answer to {sql}: {failure}"));
        }
        Miss::Failed
    }

    fn note_loss(&self, what: &str, error: anyhow::Error, miss: Miss) -> Miss {
        if let Some(failure) = error.downcast_ref() {
            self.note_failure(what, failure);
        } else if error.is::<Elapsed>() {
            self.report(format!("no answer ever came to {what}"));
        }
        miss
    }

    fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap()
    }

    async fn work(
        mut self,
        workload: Arc<dyn Workload>,
        beat: Beat,
        urge: Arc<Notify>,
        stopping: Arc<AtomicBool>,
    ) -> Session {
        let mut took = Duration::ZERO;
        loop {
            if !beat.period.is_zero() {
                tokio::select! {
                    () = beat.next(took) => {}
                    () = urge.notified() => {}
                }
                sleep(self.random.random_range(Duration::ZERO..JITTER)).await;
            }
            if stopping.load(Relaxed) {
                return self;
            }
            let connected = self.connect().await;
            let began = Instant::now();
            self.record().busy_since = Some(began);
            let outcome = if connected.is_ok() { workload.step(&mut self).await } else { connected };
            took = began.elapsed();
            self.record().count(outcome, took);
            if outcome.is_err() {
                sleep(PAUSE_AFTER_MISS).await;
            }
        }
    }
}

async fn diagnosed<T>(wait: impl Future<Output = T>, diagnosis: Option<&Diagnosis>, what: &str) -> T {
    let mut wait = std::pin::pin!(wait);
    if let Ok(outcome) = timeout(SUSPECT, &mut wait).await {
        return outcome;
    }
    if let Some(diagnosis) = diagnosis {
        diagnosis.print(&format!("still waiting for {what}")).await;
    }
    wait.await
}

impl Record {
    fn count(&mut self, outcome: Outcome, took: Duration) {
        self.busy_since = None;
        self.longest = self.longest.max(took);
        match outcome {
            Ok(()) => self.done += 1,
            Err(Miss::Failed) => self.failed += 1,
            Err(Miss::Unknown) => self.unknown += 1,
        }
    }
}

/// Clients start on a common beat, so that they collide often and still leave the cores idle most of the time.
#[derive(Clone, Copy)]
struct Beat {
    origin: Instant,
    period: Duration,
    rest: u32,
}

impl Beat {
    async fn next(self, last_took: Duration) {
        sleep(last_took.min(self.period) * self.rest).await;
        let beats = self.origin.elapsed().div_duration_f64(self.period) as u32;
        tokio::time::sleep_until(self.origin + self.period * (beats + 1)).await;
    }
}

pub struct Load {
    origin: Instant,
    rest: u32,
    random: StdRng,
    records: Vec<Arc<Mutex<Record>>>,
    clients: JoinSet<Session>,
    /// They stay connected, so that closing them hides nothing that they have left behind.
    stopped: Vec<Session>,
    stopping: Arc<AtomicBool>,
    /// By workload.
    urges: BTreeMap<String, Arc<Notify>>,
    diagnosis: Option<Arc<Diagnosis>>,
}

impl Load {
    pub fn new(seed: u64) -> Load {
        Load {
            origin: Instant::now(),
            rest: 0,
            random: StdRng::seed_from_u64(seed),
            records: Vec::new(),
            clients: JoinSet::new(),
            stopped: Vec::new(),
            stopping: Arc::default(),
            urges: BTreeMap::new(),
            diagnosis: None,
        }
    }

    /// Each client then rests so many times as long as it has worked, up to that many beats. Otherwise a slow machine
    /// would be asked for as much as a quick one, and have no time left for anything else.
    pub fn resting(self, rest: u32) -> Load {
        Load { rest, ..self }
    }

    /// Adds a client of each coordinator, which starts an operation every `period`, or at once if that is zero.
    pub fn add(&mut self, cluster: &Cluster, workload: Arc<dyn Workload>, period: Duration) {
        let diagnosis = self.diagnosis.get_or_insert_with(|| Arc::new(Diagnosis::of(cluster.directory())));
        let urge = self.urges.entry(workload.name()).or_default();
        for url in cluster.coordinator_urls() {
            let record = Arc::new(Mutex::new(Record { workload: workload.name(), ..Record::default() }));
            self.records.push(record.clone());
            let random = StdRng::from_rng(&mut self.random);
            let session = Session { random, url, connection: None, record, diagnosis: diagnosis.clone() };
            let beat = Beat { origin: self.origin, period, rest: self.rest };
            self.clients.spawn(session.work(workload.clone(), beat, urge.clone(), self.stopping.clone()));
        }
    }

    /// Has the clients that await their beat start at once.
    pub fn urge(&self) {
        self.urges.values().for_each(|urge| urge.notify_waiters());
    }

    /// Has one client of a workload start at once, unless one is at work.
    pub fn urge_one(&self, workload: &str) {
        if !self.records().iter().any(|record| record.workload == workload && record.busy_since.is_some()) {
            self.urges[workload].notify_one();
        }
    }

    /// As [`Load::demand_progress`], but sooner: a workload is urged for as long as one of its clients lags.
    pub async fn hasten_progress(&self, successes: u64) {
        let (before, mut progress) = (self.records(), std::pin::pin!(self.demand_progress(successes)));
        while timeout(URGING, &mut progress).await.is_err() {
            let lagging = before.iter().zip(self.records()).filter(|(before, now)| now.done < before.done + successes);
            lagging.for_each(|(_, now)| self.urges[&now.workload].notify_waiters());
        }
    }

    pub fn records(&self) -> Vec<Record> {
        self.records.iter().map(|record| record.lock().unwrap().clone()).collect()
    }

    pub fn violations(&self) -> Vec<String> {
        self.records().into_iter().flat_map(|record| record.violations).collect()
    }

    /// Returns once every client has succeeded so many more times, or one has met a violation.
    pub async fn demand_progress(&self, successes: u64) {
        let before = self.records();
        let progress = eventually("every client makes progress", async || {
            let has_violation = !self.violations().is_empty();
            for (before, now) in before.iter().zip(self.records()) {
                ensure!(has_violation || now.done >= before.done + successes, "one had {before:?} and has {now:?}");
            }
            Ok(())
        });
        diagnosed(progress, self.diagnosis.as_deref(), "every client to make progress").await;
    }

    /// Lets the operations under way end.
    pub async fn stop(&mut self) {
        self.stopping.store(true, Relaxed);
        self.urge();
        self.stopped.extend(std::mem::take(&mut self.clients).join_all().await);
    }
}
