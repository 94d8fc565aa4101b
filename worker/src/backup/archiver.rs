//! Keeps the archive as the orders say. All that it knows it finds again in the archive, so a crash anywhere resumes here.

use super::server::Server;
use super::{base, shipping};
use anyhow::ensure;
use howdah_backup::messages::{Orders, Report};
use howdah_backup::wal::{History, Lsn};
use howdah_backup::{Archive, BaseId, Run, RunId};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Notify, OnceCell, watch};
use tokio::time::{Instant, sleep};

const SHIPPING: &str = "archive WAL";
const PAUSE: Duration = Duration::from_secs(1);
/// Each attempt at a base costs a checkpoint.
const LONGEST_BASE_PAUSE: Duration = Duration::from_secs(60);
/// A store that answers nothing causes no error for minutes.
const STALLED: Duration = Duration::from_secs(30);
/// PostgreSQL keeps about this much WAL anyway.
const HARMLESS_BACKLOG: u64 = 1 << 30;

pub struct Archiver {
    pub server: Server,
    pub state: watch::Sender<State>,
    /// Someone waits for WAL to be archived.
    pub urged: Notify,
    archive: OnceCell<Archive>,
}

pub struct State {
    pub orders: Orders,
    pub run: Option<OpenRun>,
    /// The newest base that the run leads on from.
    pub base: Option<BaseId>,
    pub copied_bytes: Option<u64>,
    /// The WAL up to here is to be archived at once.
    pub demand: Lsn,
    /// When nothing that was due was last left to archive.
    pub caught_up: Instant,
    /// The slot has let go of WAL that was not archived.
    pub has_let_go: bool,
    backlog_bytes: u64,
    /// By what failed.
    problems: BTreeMap<&'static str, String>,
}

#[derive(Clone)]
pub struct OpenRun {
    pub id: RunId,
    pub header: Run,
    pub history: History,
    pub end: Lsn,
}

impl Archiver {
    pub fn new(server: Server, orders: Orders) -> Archiver {
        let state = State {
            orders,
            run: None,
            base: None,
            copied_bytes: None,
            demand: Lsn(0),
            caught_up: Instant::now(),
            has_let_go: false,
            backlog_bytes: 0,
            problems: BTreeMap::new(),
        };
        Archiver { server, state: watch::Sender::new(state), urged: Notify::new(), archive: OnceCell::new() }
    }

    /// Returns false for orders that need another archiver.
    pub fn adopt(&self, orders: &Orders) -> bool {
        let known = self.state.borrow().orders.clone();
        let is_same_archive = (&known.store, known.owner) == (&orders.store, orders.owner);
        if is_same_archive && known != *orders {
            self.state.send_modify(|state| state.orders = orders.clone());
        }
        is_same_archive
    }

    pub async fn run(self: Arc<Self>) {
        tokio::join!(
            self.repeat("keep WAL for the archive", PAUSE, || self.guard_disk()),
            self.repeat(SHIPPING, PAUSE, || shipping::ship_when_due(&self)),
            self.repeat("take a base backup", LONGEST_BASE_PAUSE, || base::take_when_due(&self)),
        );
    }

    async fn repeat<F>(&self, goal: &'static str, longest_pause: Duration, attempt: impl Fn() -> F)
    where
        F: Future<Output = anyhow::Result<()>>,
    {
        let mut pause = PAUSE;
        loop {
            let Err(error) = attempt().await else {
                self.state.send_if_modified(|state| state.problems.remove(goal).is_some());
                pause = PAUSE;
                continue;
            };
            let problem = format!("cannot {goal}: {error:#}");
            self.state.send_modify(|state| {
                if state.problems.insert(goal, problem.clone()).is_none() {
                    tracing::warn!("{problem}");
                }
            });
            sleep(pause).await;
            pause = longest_pause.min(pause * 2);
        }
    }

    /// The archive, just after it was seen to be this cluster's.
    pub async fn archive(&self) -> anyhow::Result<&Archive> {
        if let Some(archive) = self.archive.get() {
            return archive.confirm().await.map(|()| archive);
        }
        let Orders { store, owner, .. } = self.state.borrow().orders.clone();
        self.archive.get_or_try_init(|| Archive::open_own(&store, owner)).await
    }

    /// Returns once this run has the WAL up to `end`, which must have been flushed or soon will be.
    pub async fn await_archived(&self, run: RunId, end: Lsn) -> anyhow::Result<()> {
        self.state.send_modify(|state| state.demand = state.demand.max(end));
        self.urged.notify_one();
        let is_open = |state: &State| state.run.as_ref().is_some_and(|open| open.id == run);
        let mut state = self.state.subscribe();
        let state =
            state.wait_for(|state| !is_open(state) || state.run.as_ref().is_some_and(|it| it.end >= end)).await?;
        ensure!(is_open(&state), "the archived WAL broke off meanwhile");
        Ok(())
    }

    /// Lets PostgreSQL remove the WAL that is archived, and the rest too if it would fill the disk.
    async fn guard_disk(&self) -> anyhow::Result<()> {
        let (kept, flushed) = (self.server.hold_slot().await?, self.server.position().await?.flushed);
        let (archived, limit) = {
            let state = self.state.borrow();
            // The next run compares the last archived bytes with its own.
            (state.run.as_ref().map(|run| Lsn(run.end.0.saturating_sub(1))), state.orders.backlog_limit)
        };
        let needed = archived.unwrap_or_default().max(kept);
        let backlog = flushed.0.saturating_sub(needed.0 + 1);
        let lets_go = backlog > limit.min(self.server.free_bytes()?.max(HARMLESS_BACKLOG));
        if lets_go {
            tracing::error!(backlog, "letting go of WAL that is not archived, so that it does not fill the disk");
            self.server.advance_slot(flushed).await?;
        } else if needed > kept {
            self.server.advance_slot(needed).await?;
        }
        self.state
            .send_modify(|state| (state.backlog_bytes, state.has_let_go) = (backlog, state.has_let_go || lets_go));
        sleep(PAUSE).await;
        Ok(())
    }

    pub fn report(&self) -> Report {
        let state = self.state.borrow();
        let mut problems: Vec<_> = state.problems.values().cloned().collect();
        if state.caught_up.elapsed() > STALLED {
            let (seconds, megabytes) = (state.caught_up.elapsed().as_secs(), state.backlog_bytes >> 20);
            problems.push(format!(
                "the archive has been behind for {seconds} s, and {megabytes} MB of WAL wait on the disk"
            ));
        }
        if state.has_let_go {
            problems.push("WAL was given up to save the disk, so restore points may need a new base backup".into());
        }
        Report {
            base: state.base.map(|base| base.backup),
            copied_bytes: state.copied_bytes,
            archived: state.run.as_ref().map(|run| run.end),
            backlog_bytes: state.backlog_bytes,
            problems,
            shipping_failure: state.problems.get(SHIPPING).cloned(),
        }
    }
}
