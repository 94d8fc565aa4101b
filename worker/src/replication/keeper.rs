//! A primary's care for its standbys: it renews their leases, has PostgreSQL await them, and watches how they keep up.

use super::member::{assignment, parse_group};
use super::monitor::{Progress, awaited_names};
use super::{Door, handover};
use crate::Worker;
use crate::postgres::supervisor::Supervisor;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use howdah_common::group::{Group, StandbyState};
use howdah_proto::replication::{Follower, Report};
use parking_lot::Mutex;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout};

const ROUND: Duration = Duration::from_millis(200);
/// While sessions wait.
const HURRIED_ROUND: Duration = Duration::from_millis(25);
/// What is older than this no longer counts as the present state.
const RECENT: Duration = Duration::from_millis(750);
const SLOT_ROUND: Duration = Duration::from_secs(2);
/// The share of a lease that its holder uses, in case its clock is the slower.
const LEASE_SHARE: f64 = 0.95;

pub struct Keeper {
    pub(super) worker: Arc<Worker>,
    sight: Mutex<Sight>,
}

struct Sight {
    /// When PostgreSQL last answered, and how far its log had got.
    answered: Instant,
    flushed: u64,
    /// By their numbers.
    standbys: HashMap<u64, Watched>,
    confirmed_revision: u64,
}

struct Watched {
    /// Silence from before this does not count: the primary itself was not there to hear.
    since: Instant,
    lease: Option<Lease>,
    progressed: Option<Instant>,
    flushed: u64,
    is_current: bool,
}

#[derive(Clone, Copy)]
struct Lease {
    asked: Instant,
    until: Instant,
    /// The newest that the standby knew.
    revision: u64,
}

impl Keeper {
    pub(crate) fn new(worker: Arc<Worker>) -> Arc<Keeper> {
        let sight = Sight { answered: Instant::now(), flushed: 0, standbys: HashMap::new(), confirmed_revision: 0 };
        Arc::new(Keeper { worker, sight: Mutex::new(sight) })
    }

    /// Returns when the worker has ceased to serve as the primary of its term.
    pub async fn run(&self, supervisor: &Supervisor) -> anyhow::Result<()> {
        let (worker, member) = (&self.worker, &self.worker.member);
        let chores = async {
            tokio::join!(self.renew(), self.observe(), self.confirm(), self.clear_doubts(), self.drop_slots())
        };
        tokio::select! {
            _ = member.await_group(|group| group.term != worker.mandate.term) => {}
            outcome = handover::when_asked(worker, supervisor) => return outcome,
            _ = chores => {}
        }
        worker.mandate.set_lease(Some(Instant::now()), true);
        handover::return_leases(worker, false).await;
        Ok(())
    }

    pub(super) fn complete(&self, report: &mut Report) {
        let (sight, group) = (self.sight.lock(), self.worker.member.group());
        report.is_healthy &= sight.answered.elapsed() < RECENT;
        report.position = sight.flushed;
        report.is_confirmed = sight.confirmed_revision == report.revision;
        for (name, standby) in &group.standbys {
            let Some(watched) = sight.standbys.get(&standby.number) else { continue };
            let granted = watched.lease.map(|lease| lease.asked);
            let silent =
                granted.min(watched.progressed).map_or(watched.since, |heard| heard.max(watched.since)).elapsed();
            let is_current = watched.is_current && granted.is_some_and(|granted| granted.elapsed() < RECENT);
            report
                .followers
                .insert(name.clone(), Follower { silent_milliseconds: silent.as_millis() as u64, is_current });
        }
    }

    pub(super) fn is_followed_by(&self, number: u64) -> bool {
        let progressed = self.sight.lock().standbys.get(&number).and_then(|watched| watched.progressed);
        progressed.is_some_and(|progressed| progressed.elapsed() < RECENT * 2)
    }

    /// The group, unless it has left this primary's term.
    async fn group(&self) -> Arc<Group> {
        self.worker.member.await_group(|group| group.term == self.worker.mandate.term).await
    }

    /// Waits for the next round. With no standbys there is none until the group changes.
    async fn pause(&self, group: &Group) {
        let changed = self.worker.member.await_group(|now| now.revision != group.revision);
        if !group.has_standbys() {
            return drop(changed.await);
        }
        timeout(if self.worker.mandate.is_serving() { ROUND } else { HURRIED_ROUND }, changed).await.ok();
    }

    async fn renew(&self) {
        let (mut calls, mut asked) = (FuturesUnordered::new(), HashSet::new());
        loop {
            let group = self.group().await;
            self.apply_leases(&group);
            for (name, standby) in group.standbys.iter().filter(|(_, standby)| asked.insert(standby.number)) {
                calls.push(self.ask_for_lease(group.clone(), name.clone(), standby.number));
            }
            let mut pause = std::pin::pin!(self.pause(&group));
            loop {
                tokio::select! {
                    () = &mut pause => break,
                    Some(number) = calls.next() => drop(asked.remove(&number)),
                }
            }
        }
    }

    async fn ask_for_lease(&self, group: Arc<Group>, name: String, number: u64) -> u64 {
        let (asked, duration) = (Instant::now(), group.policy.failure_timeout);
        let call = async {
            let mut standby = self.worker.cluster.replication_at(&group.standbys[&name].address)?;
            let grant = standby.renew(assignment(&name, &group)).await?.into_inner();
            anyhow::Ok((grant.is_granted, parse_group(&grant.group)?))
        };
        if let Ok(Ok((is_granted, known))) = timeout(duration, call).await {
            let lease = Lease { asked, until: asked + duration.mul_f64(LEASE_SHARE), revision: known.revision };
            self.worker.member.adopt(known);
            if is_granted {
                self.sight.lock().watched(number).lease = Some(lease);
                self.apply_leases(&*self.group().await);
            }
        }
        number
    }

    fn apply_leases(&self, group: &Group) {
        let mut sight = self.sight.lock();
        sight.standbys.retain(|number, _| group.standbys.values().any(|standby| standby.number == *number));
        let ends = group.awaited().map(|standby| {
            let watched = sight.watched(standby.number);
            watched.lease.map_or(watched.since, |lease| lease.until)
        });
        self.worker.mandate.set_lease(ends.min(), group.has_standbys());
    }

    async fn observe(&self) {
        let (monitor, mut allows_rewinds) = (&self.worker.monitor, false);
        loop {
            let group = self.group().await;
            let round = async {
                monitor.configure_primary(&group).await?;
                if group.has_standbys() && !allows_rewinds {
                    monitor.allow_rewinds().await?;
                    allows_rewinds = true;
                }
                monitor.progress().await
            };
            match round.await {
                Ok(progress) => {
                    self.sight.lock().note(&group, &progress);
                    self.pause(&group).await;
                }
                Err(error) => {
                    tracing::debug!("cannot observe the standbys: {error}");
                    self.worker.mandate.raise_doubt();
                    sleep(ROUND).await;
                }
            }
        }
    }

    /// Says when the joining standbys may count as synchronous.
    async fn confirm(&self) {
        let member = &self.worker.member;
        loop {
            let group = self.group().await;
            let attempts = async {
                if group.standbys.values().any(|standby| standby.state == StandbyState::Joining) {
                    while let Err(error) = self.await_joining(&group).await {
                        tracing::debug!("cannot yet confirm the standbys: {error:#}");
                        sleep(ROUND).await;
                    }
                    self.sight.lock().confirmed_revision = group.revision;
                }
                std::future::pending::<()>().await
            };
            tokio::select! {
                _ = member.await_group(|now| now.revision != group.revision) => {}
                () = attempts => {}
            }
        }
    }

    async fn await_joining(&self, group: &Group) -> anyhow::Result<()> {
        let monitor = &self.worker.monitor;
        while monitor.names_in_force().await? != awaited_names(group) {
            sleep(HURRIED_ROUND).await;
        }
        if !group.awaited().any(|standby| standby.is_synchronous()) {
            // Backends begin to wait only once the checkpointer has read the settings, as it does before a checkpoint.
            monitor.checkpoint().await?;
        }
        loop {
            let progress = monitor.progress().await?;
            let is_bound = group.awaited().all(|standby| {
                let lease = self.sight.lock().watched(standby.number).lease;
                lease.is_some_and(|lease| lease.revision >= group.revision)
                    && progress.standbys.get(&standby.label()).is_some_and(|sender| sender.is_awaited)
            });
            if is_bound {
                return self.worker.await_replication().await;
            }
            sleep(HURRIED_ROUND).await;
        }
    }

    async fn clear_doubts(&self) {
        let mandate = &self.worker.mandate;
        loop {
            mandate.wait_until(|mandate| !mandate.is_certain() && mandate.door() != Door::Returning).await;
            let counted = mandate.doubts();
            match self.worker.await_replication().await {
                Ok(()) => mandate.clear_doubts(counted),
                Err(_) => sleep(HURRIED_ROUND).await,
            }
        }
    }

    async fn drop_slots(&self) {
        loop {
            let group = self.group().await;
            if let Ok(false) = self.worker.monitor.drop_needless_slots(&group).await {
                self.worker.member.await_group(Group::has_standbys).await;
            }
            sleep(SLOT_ROUND).await;
        }
    }
}

impl Sight {
    fn watched(&mut self, number: u64) -> &mut Watched {
        let unseen = || Watched { since: Instant::now(), lease: None, progressed: None, flushed: 0, is_current: false };
        self.standbys.entry(number).or_insert_with(unseen)
    }

    fn note(&mut self, group: &Group, progress: &Progress) {
        let now = Instant::now();
        let was_away = now - std::mem::replace(&mut self.answered, now) >= RECENT;
        let earlier = std::mem::replace(&mut self.flushed, progress.flushed);
        for standby in group.standbys.values() {
            let flushed = progress.standbys.get(&standby.label()).map(|sender| sender.flushed);
            let watched = self.watched(standby.number);
            watched.is_current = earlier > 0 && flushed >= Some(earlier);
            if watched.is_current || flushed > Some(watched.flushed) {
                (watched.progressed, watched.flushed) = (Some(now), flushed.unwrap_or_default());
            }
            if was_away {
                watched.since = now;
            }
        }
    }
}
