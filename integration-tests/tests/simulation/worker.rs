//! A worker: the real `Gate` and `Deciders`, called as its tasks call them, over a model of PostgreSQL.

use super::world::{Life, Socket};
use super::{Cluster, Rule};
use howdah_coordinator::protocol::commit::Outcome;
use howdah_proto::tasks::{self, Resolution, Stamp};
use howdah_worker::commit::{Candidate, Deciders, Gate, OVERDUE_VERDICT, Registered};
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;
use tokio::sync::SetOnce;

const RETRY_PAUSE: Duration = Duration::from_millis(300);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
const ALL_SHARDS: u64 = u64::MAX;

pub type Transactions = BTreeSet<u64>;

pub enum Request {
    Begin { transaction: u64, decider: usize },
    Vote,
    Verdict(bool),
    Read,
    Cut { offer: Option<Stamp> },
    Stamp(Stamp),
    Withdraw,
    Propose,
    Cancel,
}

pub enum Event {
    Begun,
    Proposal(Stamp),
    Decided(Outcome),
    Snapshot(Transactions),
    Declined(Stamp),
    /// As for a stale schema version.
    Refused,
    Failed,
}

type Port = Socket<Event, Request>;

/// What a group's PostgreSQL keeps through a crash.
#[derive(Debug, Default)]
pub struct Disk {
    pub committed: Transactions,
    pub decisions: Transactions,
    /// With the decider of each.
    pub prepared: BTreeMap<u64, usize>,
    /// Decisions whose backend has died. They show only once PostgreSQL has restarted.
    logged: Transactions,
}

impl Disk {
    fn replay_log(&mut self) {
        self.committed.extend(&self.logged);
        self.decisions.append(&mut self.logged);
    }
}

/// One run of a worker.
pub struct Worker {
    pub life: Life,
    pub gate: Gate,
    cluster: Rc<Cluster>,
    group: usize,
    deciders: Deciders,
    recovered: SetOnce<()>,
}

fn name(transaction: u64) -> tasks::Transaction {
    tasks::Transaction { started: transaction, coordinator: 1 }
}

impl Worker {
    pub fn start(cluster: &Rc<Cluster>, group: usize, era: u64) -> Rc<Worker> {
        let worker = Rc::new(Worker {
            life: Life::default(),
            gate: Gate::new(era),
            cluster: cluster.clone(),
            group,
            deciders: Deciders::default(),
            recovered: SetOnce::new(),
        });
        worker.disk().borrow_mut().replay_log();
        drop(worker.life.spawn(&cluster.world, worker.clone().recover_and_sweep()));
        worker
    }

    fn disk(&self) -> &RefCell<Disk> {
        &self.cluster.disks[self.group]
    }

    /// A crash may come before the step's effect, or after it.
    async fn in_postgres<T>(&self, step: impl FnOnce(&mut Disk) -> T) -> T {
        self.cluster.world.delay().await;
        let outcome = step(&mut self.disk().borrow_mut());
        self.cluster.world.delay().await;
        outcome
    }

    async fn snapshot(&self) -> Event {
        Event::Snapshot(self.in_postgres(|disk| disk.committed.clone()).await)
    }

    pub async fn serve(self: Rc<Self>, mut port: Port) {
        self.recovered.wait().await;
        match port.receive().await {
            Some(Request::Begin { transaction, decider }) => self.write(port, transaction, decider).await,
            Some(Request::Read) => {
                if self.cluster.obeys(Rule::ReadsWaitForCommits) {
                    self.gate.pass(ALL_SHARDS).await;
                }
                port.send(self.snapshot().await);
            }
            Some(Request::Cut { .. }) if self.cluster.world.breaks() => port.send(Event::Refused),
            Some(Request::Cut { offer: Some(offer) }) => port.send(self.take_offer(offer).await),
            Some(Request::Cut { offer: None }) => {
                let end = self.take_cut(&mut port).await;
                port.send(end.unwrap_or(Event::Failed));
            }
            _ => {}
        }
    }

    async fn take_offer(&self, offer: Stamp) -> Event {
        if let Some(since) = self.gate.accept(offer) {
            let snapshot = self.snapshot().await;
            if self.gate.is_undisturbed(since) || !self.cluster.obeys(Rule::DisturbedOffersAreDeclined) {
                self.cluster.count("accepted offers");
                return snapshot;
            }
        }
        self.cluster.count("declined offers");
        Event::Declined(self.gate.counter())
    }

    async fn take_cut(&self, port: &mut Port) -> Option<Event> {
        // The table locks.
        self.cluster.world.delay().await;
        let (mut cut, mut request) = (None, Request::Propose);
        loop {
            match request {
                Request::Propose => {
                    let registered = unless_cancelled(port, self.gate.register_cut()).await?;
                    port.send(Event::Proposal(registered.proposal));
                    cut = Some(registered);
                }
                Request::Withdraw => {
                    self.cluster.count("withdrawals");
                    cut = None;
                }
                Request::Stamp(stamp) => {
                    let cut = cut?;
                    cut.stamp(stamp);
                    if self.cluster.obeys(Rule::CutsWaitForCommits) {
                        unless_cancelled(port, cut.await_turn()).await?;
                    }
                    let snapshot = self.snapshot().await;
                    if cut.finish() || !self.cluster.obeys(Rule::DroppedCutsFail) {
                        return Some(snapshot);
                    }
                    self.cluster.count("dropped cuts");
                    return None;
                }
                _ => return None,
            }
            request = port.receive().await?;
        }
    }

    async fn write(&self, mut port: Port, transaction: u64, decider: usize) {
        let (world, decides) = (&self.cluster.world, decider == self.group);
        let candidate = self.deciders.admit(name(transaction));
        port.send(Event::Begun);
        if !matches!(port.receive().await, Some(Request::Vote)) || world.breaks() {
            return;
        }
        self.in_postgres(|disk| disk.prepared.extend((!decides).then_some((transaction, decider)))).await;
        let registered = self.gate.register_commit(ALL_SHARDS);
        port.send(Event::Proposal(registered.proposal));
        let verdict = world.timeout(OVERDUE_VERDICT, await_verdict(&mut port, &registered)).await.flatten();
        match verdict {
            Some(true) if decides => self.decide(&port, transaction, &candidate, &registered).await,
            _ if decides => {}
            Some(commit) => self.finish(transaction, commit, &registered).await,
            None => {
                let resolution = self.learn_outcome(transaction, decider).await;
                self.cluster.count(if resolution.committed { "doubts committed" } else { "doubts rolled back" });
                if self.cluster.obeys(Rule::ResolvedCommitsTakeTheBound) {
                    registered.resolve(&resolution);
                }
                self.finish(transaction, resolution.committed, &registered).await;
            }
        }
    }

    async fn decide(&self, port: &Port, transaction: u64, candidate: &Candidate<'_>, registered: &Registered<'_>) {
        if !candidate.claim() && self.cluster.obeys(Rule::DoomedDecidersRollBack) {
            self.cluster.count("doomed deciders");
            return port.send(Event::Decided(Outcome::RolledBack));
        }
        self.await_commit_turn(registered).await;
        self.cluster.world.delay().await;
        self.disk().borrow_mut().logged.insert(transaction);
        if !self.cluster.world.breaks() {
            self.in_postgres(Disk::replay_log).await;
            return port.send(Event::Decided(Outcome::Committed));
        }
        self.cluster.count("backends lost in COMMIT");
        port.send(Event::Decided(Outcome::Unknown));
        let (cluster, group) = (self.cluster.clone(), self.group);
        let restarted = self.life.spawn(&self.cluster.world, async move {
            cluster.world.sleep(RETRY_PAUSE).await;
            cluster.disks[group].borrow_mut().replay_log();
        });
        if self.cluster.obeys(Rule::LostBackendsAreAwaited) {
            restarted.await.ok();
        }
    }

    async fn await_commit_turn(&self, registered: &Registered<'_>) {
        if self.cluster.obeys(Rule::CommitsWaitForCuts) {
            registered.await_commit_turn(|patience| self.cluster.world.sleep(patience)).await;
        }
    }

    async fn finish(&self, transaction: u64, commit: bool, registered: &Registered<'_>) {
        if commit {
            self.await_commit_turn(registered).await;
        }
        self.finish_prepared(transaction, commit).await;
    }

    async fn finish_prepared(&self, transaction: u64, commit: bool) {
        self.in_postgres(|disk| {
            disk.prepared.remove(&transaction);
            disk.committed.extend(commit.then_some(transaction));
        })
        .await;
    }

    pub async fn resolve(self: Rc<Self>, transaction: u64) -> Resolution {
        self.deciders.fence(name(transaction)).await;
        let committed = self.in_postgres(|disk| disk.decisions.contains(&transaction)).await;
        Resolution { committed, stamp: Some(self.gate.counter()), schema_version: 0 }
    }

    async fn learn_outcome(&self, transaction: u64, decider: usize) -> Resolution {
        loop {
            if let Some(resolution) = self.cluster.call(decider, |decider| decider.resolve(transaction)).await {
                return resolution;
            }
            self.cluster.world.sleep(RETRY_PAUSE).await;
        }
    }

    async fn recover_and_sweep(self: Rc<Self>) {
        for (transaction, decider) in self.in_postgres(|disk| disk.prepared.clone()).await {
            let resolution = self.learn_outcome(transaction, decider).await;
            self.cluster.count("recoveries");
            self.gate.note_recovered(&resolution);
            self.finish_prepared(transaction, resolution.committed).await;
        }
        self.recovered.set(()).ok();
        loop {
            self.cluster.world.sleep(SWEEP_INTERVAL).await;
            self.sweep().await;
        }
    }

    async fn sweep(&self) -> Option<()> {
        let mut finished = Some(self.disk().borrow().decisions.clone()).filter(|decisions| !decisions.is_empty())?;
        for group in 0..self.cluster.disks.len() {
            let list = async |peer: Rc<Worker>| peer.in_postgres(|disk| disk.prepared.clone()).await;
            match self.cluster.call(group, list).await {
                Some(prepared) => finished.retain(|transaction| !prepared.contains_key(transaction)),
                None if self.cluster.obeys(Rule::SweepsHearEveryGroup) => return None,
                None => {}
            }
        }
        self.in_postgres(|disk| disk.decisions.retain(|transaction| !finished.contains(transaction))).await;
        Some(())
    }
}

/// Whatever comes while a cut waits is a cancel or the end of the connection.
async fn unless_cancelled<T>(port: &mut Port, future: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        outcome = future => Some(outcome),
        _ = port.receive() => None,
    }
}

async fn await_verdict(port: &mut Port, registered: &Registered<'_>) -> Option<bool> {
    loop {
        match port.receive().await? {
            Request::Stamp(stamp) => registered.stamp(stamp),
            Request::Verdict(commit) => return Some(commit),
            _ => {}
        }
    }
}
