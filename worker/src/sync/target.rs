//! The target's end: it builds one replica and keeps it up to date.

use super::load::{self, Loading};
use super::window::Writer;
use super::{Means, Setback, giving_way};
use futures::FutureExt;
use howdah_common::failpoint;
use howdah_proto::sync::sync_client::SyncClient;
use howdah_proto::sync::{Feed, Following, LocateRequest, Progress, Replica, Stage};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_postgres::types::Type;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;
use tonic::transport::Channel;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// How often a replica learns how stale it is.
const HEARTBEAT: Duration = Duration::from_millis(100);
/// A replica that catches up this quickly is close enough for a cut-over.
const CLOSE: Duration = Duration::from_millis(250);
/// Clients wait meanwhile.
const LAST_STRETCH: Duration = Duration::from_secs(1);
/// Bounds the memory of one step of a window.
const MOST_CHANGES: usize = 10_000;

type Source = SyncClient<Channel>;

pub struct Target {
    pub replica: Replica,
    state: Mutex<State>,
    applied: watch::Sender<Applied>,
}

#[derive(Default)]
struct State {
    progress: Progress,
    /// It has every commit that had been acknowledged by then.
    fresh_at: Option<Instant>,
    has_been_compared: bool,
    hold_up: String,
    /// Present while it follows its source.
    following: Option<Source>,
    has_unlogged: bool,
    /// The source may have no feed yet.
    is_publishing: bool,
}

#[derive(Clone, Copy, Default)]
struct Applied {
    /// It has all that lies before this.
    position: u64,
    /// What its last window recorded. Nothing for it lies between the two.
    recorded: u64,
}

/// Returns once the replica is broken.
pub async fn run(means: Arc<Means>, target: Arc<Target>, mut must_build: bool) {
    let mut pause = FIRST_PAUSE;
    loop {
        let Err(setback) = target.advance(&means, &mut must_build).await;
        if target.state.lock().following.take().is_some() {
            pause = FIRST_PAUSE;
        }
        let setback = match setback {
            fault @ Setback::Fault(_) => target.find_gap(&means).await.unwrap_or(fault),
            setback => setback,
        };
        if !matches!(setback, Setback::LockTimeout) {
            tracing::info!(replica = target.replica.id, "replica sync is held up: {setback}");
        }
        let (is_at_fault, problem) = (matches!(setback, Setback::Fault(_)), setback.to_string());
        if is_at_fault || matches!(setback, Setback::Gap(_)) {
            let progress = Progress { stage: Stage::Broken.into(), problem, is_at_fault, ..Progress::default() };
            return *target.state.lock() = State { progress, ..State::default() };
        }
        target.note(|progress| (progress.stage, progress.problem) = (Stage::Preparing.into(), problem));
        sleep(pause.mul_f64(rand::random_range(0.5..1.0))).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

impl Target {
    pub fn new(replica: Replica) -> Self {
        let progress = Progress { stage: Stage::Preparing.into(), ..Progress::default() };
        Target { replica, state: Mutex::new(State { progress, ..State::default() }), applied: Default::default() }
    }

    pub fn lag(&self) -> Option<Duration> {
        self.state.lock().fresh_at.map(|time| time.elapsed())
    }

    pub fn progress(&self) -> Progress {
        let lag_ms = self.lag().map(|lag| lag.as_millis() as u64);
        let State { progress, hold_up, .. } = &*self.state.lock();
        let problem = if progress.problem.is_empty() { hold_up } else { &progress.problem };
        Progress { lag_ms, problem: problem.clone(), ..*progress }
    }

    pub fn held_up_by(&self, cause: String) -> Progress {
        self.state.lock().hold_up = cause;
        self.progress()
    }

    fn note(&self, change: impl FnOnce(&mut Progress)) {
        change(&mut self.state.lock().progress);
    }

    fn forget_freshness(&self) {
        let mut state = self.state.lock();
        (state.fresh_at, state.has_been_compared) = (None, false);
    }

    fn enter(&self, stage: Stage) {
        self.note(|progress| progress.stage = stage.into());
    }

    async fn connect(&self, means: &Means) -> Result<Source, Setback> {
        Ok(SyncClient::new(
            means.identity.endpoint(&self.replica.source)?.connect().await.map_err(anyhow::Error::from)?,
        )
        .max_decoding_message_size(usize::MAX))
    }

    async fn advance(&self, means: &Means, must_build: &mut bool) -> Result<Infallible, Setback> {
        let (mut source, mut writer) = (self.connect(means).await?, Writer::connect(means, &self.replica).await?);
        if *must_build || writer.position <= 0 {
            giving_way(&means.admin, self.build(&mut writer, &mut source)).await?;
            *must_build = false;
        }
        let position = writer.position.cast_unsigned();
        self.applied.send_replace(Applied { position, recorded: position });
        let (requests, outgoing) = unbounded_channel();
        requests.send(Following { replica: Some(self.replica.clone()), position, compares: false })?;
        let feeds = source.follow(UnboundedReceiverStream::new(outgoing)).await?.into_inner();
        {
            let mut state = self.state.lock();
            (state.following, state.progress.stage) = (Some(source.clone()), Stage::CatchingUp.into());
            state.has_unlogged = writer.stores.iter().any(|store| store.is_unlogged);
            if state.has_unlogged && !self.replica.cuts_over {
                return Err(Setback::Fault("the log says nothing of the changes to one of its tables".into()));
            }
        }
        tokio::select! {
            setback = self.apply_all(means, writer, feeds, &requests) => setback,
            setback = self.keep_time(source, &requests) => setback,
        }
    }

    async fn build(&self, writer: &mut Writer<'_>, source: &mut Source) -> Result<(), Setback> {
        self.forget_freshness();
        self.state.lock().is_publishing = true;
        let publication = source.publish(self.replica.clone()).await?.into_inner();
        self.state.lock().is_publishing = false;
        self.note(|progress| progress.snapshot = Some(rand::random()));
        let build = "SELECT howdah.build_replica($1::jsonb, $2::jsonb)";
        writer.call(build, &[(&self.replica.description, Type::TEXT), (&publication.tables, Type::TEXT)]).await?;
        failpoint::reach("worker-sync-after-build");
        writer.look().await?;
        self.note(|it| (it.stage, it.copied_bytes, it.total_bytes) = (Stage::Copying.into(), 0, publication.bytes));
        let report = |loading| match loading {
            Loading::Copied(bytes) => self.note(|it| (it.stage, it.copied_bytes) = (Stage::Copying.into(), bytes)),
            Loading::Indexing => self.enter(Stage::Indexing),
        };
        load::run(writer, source, &self.replica, false, report).await?;
        failpoint::reach("worker-sync-after-load");
        Ok(())
    }

    async fn apply_all(
        &self,
        means: &Means,
        mut writer: Writer<'_>,
        mut feeds: Streaming<Feed>,
        requests: &UnboundedSender<Following>,
    ) -> Result<Infallible, Setback> {
        let mut is_open = false;
        loop {
            let feed = gather(&mut feeds).await?;
            feed.tables.iter().try_for_each(|table| writer.learn(table))?;
            if is_open {
                writer.apply(&feed.changes).await?;
            } else if !feed.changes.is_empty() {
                writer.open(&feed.changes).await?;
                is_open = true;
            }
            let Some(position) = feed.position else { continue };
            if std::mem::take(&mut is_open) {
                writer.close(position).await?;
            }
            self.applied.send_replace(Applied { position, recorded: writer.position.cast_unsigned() });
            requests.send(Following { position, ..Following::default() })?;
            if feed.is_checkpoint {
                giving_way(&means.admin, self.compare(&writer, &mut feeds)).await?;
            }
        }
    }

    async fn compare(&self, writer: &Writer<'_>, feeds: &mut Streaming<Feed>) -> Result<(), Setback> {
        failpoint::reach("worker-sync-before-comparing");
        let own: String = writer.value("SELECT howdah.replica_checksums($1)", &[(&writer.replica, Type::INT4)]).await?;
        let theirs = next(feeds).await?.checksums.unwrap_or_default();
        let [own, theirs] = [own, theirs].map(|text| serde_json::from_str::<BTreeMap<String, String>>(&text).ok());
        let (own, theirs) = own.zip(theirs).ok_or_else(|| Setback::unreadable("a checksum"))?;
        if let Some(table) = own.keys().chain(theirs.keys()).find(|table| own.get(*table) != theirs.get(*table)) {
            return Err(Setback::Fault(format!("the copy of table {table} does not have the checksum of its source")));
        }
        self.state.lock().has_been_compared = true;
        Ok(())
    }

    /// Measures how stale the replica is, and takes it through the stages that depend on that.
    async fn keep_time(
        &self,
        mut source: Source,
        requests: &UnboundedSender<Following>,
    ) -> Result<Infallible, Setback> {
        loop {
            let (asked, was_compared) = (Instant::now(), self.state.lock().has_been_compared);
            let applied = self.reach(&mut source, self.replica.cuts_over).await?;
            self.state.lock().fresh_at = Some(asked);
            if self.replica.cuts_over && !was_compared {
                if asked.elapsed() < CLOSE && self.progress().stage() != Stage::Comparing {
                    self.enter(Stage::Comparing);
                    requests.send(Following { position: applied.position, compares: true, replica: None })?;
                }
                sleep(FIRST_PAUSE / 5).await;
                continue;
            }
            let stage = if asked.elapsed() < CLOSE { Stage::Current } else { Stage::CatchingUp };
            self.note(|progress| (progress.stage, progress.problem) = (stage.into(), String::new()));
            sleep(HEARTBEAT).await;
        }
    }

    /// DDL fails a load or a window in many ways. If it was the cause, the source has lost its feed.
    async fn find_gap(&self, means: &Means) -> Option<Setback> {
        if self.state.lock().is_publishing {
            return None;
        }
        let located = self.locate(&mut self.connect(means).await.ok()?, false).await;
        located.err().filter(|setback| matches!(setback, Setback::Gap(_)))
    }

    async fn locate(&self, source: &mut Source, is_final: bool) -> Result<u64, Setback> {
        Ok(source.locate(LocateRequest { replica: Some(self.replica.clone()), is_final }).await?.get_ref().position)
    }

    /// Waits until the replica has all that its source has now.
    async fn reach(&self, source: &mut Source, is_final: bool) -> Result<Applied, Setback> {
        let position = self.locate(source, is_final).await?;
        let mut applied = self.applied.subscribe();
        Ok(*applied.wait_for(|applied| applied.position >= position).await.map_err(anyhow::Error::from)?)
    }

    /// Returns the position that is then recorded.
    pub async fn catch_up(&self, means: &Means) -> Result<u64, Setback> {
        let (source, has_unlogged) = {
            let state = self.state.lock();
            (state.following.clone().filter(|_| state.has_been_compared), state.has_unlogged)
        };
        let mut source = source.ok_or_else(|| Setback::Passing("it is not ready".into()))?;
        let reached = tokio::time::timeout(LAST_STRETCH, self.reach(&mut source, true)).await;
        let recorded = reached.map_err(|_| Setback::Passing("it has fallen behind".into()))??.recorded;
        if has_unlogged {
            load::run(&mut Writer::connect(means, &self.replica).await?, &mut source, &self.replica, true, drop)
                .await?;
        }
        Ok(recorded)
    }
}

async fn next(feeds: &mut Streaming<Feed>) -> Result<Feed, Setback> {
    feeds.message().await?.ok_or_else(|| Setback::Passing("its source has hung up".into()))
}

/// All that has arrived, so that a replica which is behind takes larger steps.
async fn gather(feeds: &mut Streaming<Feed>) -> Result<Feed, Setback> {
    let mut all = next(feeds).await?;
    let mut bytes = prost::Message::encoded_len(&all);
    while !all.is_checkpoint
        && all.changes.len() < MOST_CHANGES
        && bytes < super::BATCH_BYTES
        && let Some(feed) = next(feeds).now_or_never().transpose()?
    {
        bytes += prost::Message::encoded_len(&feed);
        all.tables.extend(feed.tables);
        all.changes.extend(feed.changes);
        (all.position, all.is_checkpoint) = (feed.position, feed.is_checkpoint);
    }
    Ok(all)
}
