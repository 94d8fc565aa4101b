//! Holds back the statements that would use a shard while it cuts over.
//!
//! Before a statement has any effect, its session *claims* the classes of shard that it may use, and keeps them until its
//! transaction ends. A pause admits no new claim on its shards, and *closes* once the old ones are gone. Until then it
//! lets open transactions through, because those that it waits for may be waiting for their locks.
//!
//! This only spares clients an error. A coordinator that misses a pause is stopped by the workers' locks and checks.

use crate::Coordinator;
use crate::coordinator::now;
use crate::registry::Handle;
use howdah_common::ids::{DatabaseId, SchemaVersion};
use howdah_proto::pauses::pauses_server::{self, PausesServer};
use howdah_proto::pauses::{Paused, Pausing};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

const POLL: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Pauses {
    /// Spares the hot path the lock.
    is_any: AtomicBool,
    all: Mutex<Vec<Pause>>,
    pub lifted: Notify,
    /// That of the last cut-over.
    version: AtomicU64,
}

#[derive(Clone, Copy, PartialEq)]
struct Pause {
    id: u64,
    database: DatabaseId,
    shards: u64,
    is_closed: bool,
}

impl Pauses {
    /// Returns false, and claims nothing, if the session has to wait.
    pub fn claim(&self, session: &Handle, database: DatabaseId, shards: u64, has_begun: bool) -> bool {
        // A pause is announced before it reads the claims, so either it sees this one or this sees it.
        let held = session.claims.fetch_or(shards, SeqCst);
        if !self.is_any.load(SeqCst) {
            return true;
        }
        let all = self.all.lock();
        let is_in_the_way = |pause: &Pause| {
            let is_new_claim = pause.shards & shards != 0 && pause.shards & held == 0;
            pause.database == database && is_new_claim && (pause.is_closed || !has_begun)
        };
        let must_wait = all.iter().any(is_in_the_way);
        if must_wait {
            session.claims.store(held, SeqCst);
        }
        !must_wait
    }

    /// A statement that was planned for an older one may look for a shard where it no longer is.
    pub fn version(&self) -> SchemaVersion {
        SchemaVersion(self.version.load(SeqCst))
    }
}

/// It is lifted when it is dropped.
struct Holding<'a>(&'a Pauses, u64);

impl Drop for Holding<'_> {
    fn drop(&mut self) {
        let mut all = self.0.all.lock();
        all.retain(|pause| pause.id != self.1);
        self.0.is_any.store(!all.is_empty(), SeqCst);
        self.0.lifted.notify_waiters();
    }
}

/// The start of the oldest transaction that has a claim on the pause's shards, and its session.
fn oldest_claim(coordinator: &Coordinator, pause: &Pause) -> Option<(u64, u32)> {
    let sessions = coordinator.registry.sessions();
    let claim = |session: &Arc<Handle>| {
        let activity = session.activity.lock();
        (activity.database == pause.database).then_some((activity.transaction.started, session.number))
    };
    sessions.iter().filter(|session| session.claims.load(SeqCst) & pause.shards != 0).filter_map(claim).min()
}

fn busy(session: u32) -> Status {
    Status::aborted(format!("it waits for the transaction of session {session} to end"))
}

async fn close<'a>(coordinator: &'a Coordinator, request: &Pausing) -> Result<Holding<'a>, Status> {
    let (pauses, patience) = (&coordinator.pauses, Duration::from_millis(request.patience_ms));
    let pause =
        Pause { id: rand::random(), database: DatabaseId(request.database), shards: request.shards, is_closed: false };
    // What has outlasted the patience once is likely to again, and the pause would be in vain.
    if let Some((started, session)) = oldest_claim(coordinator, &pause)
        && Duration::from_micros(now().saturating_sub(started)) > patience
    {
        return Err(busy(session));
    }
    let (holding, deadline) = (Holding(pauses, pause.id), Instant::now() + patience);
    {
        let mut all = pauses.all.lock();
        all.push(pause);
        pauses.is_any.store(true, SeqCst);
    }
    loop {
        let claim = {
            let mut all = pauses.all.lock();
            let claim = oldest_claim(coordinator, &pause);
            all.iter_mut().filter(|it| it.id == pause.id).for_each(|it| it.is_closed = claim.is_none());
            claim
        };
        match claim {
            None => return Ok(holding),
            Some((_, session)) if Instant::now() > deadline => return Err(busy(session)),
            Some(_) => sleep(POLL).await,
        }
    }
}

async fn hold(
    coordinator: &Coordinator,
    mut requests: Streaming<Pausing>,
    replies: &mpsc::Sender<Result<Paused, Status>>,
) -> Result<(), Status> {
    let Some(request) = requests.message().await? else { return Ok(()) };
    let _holding = close(coordinator, &request).await?;
    replies.send(Ok(Paused {})).await.ok();
    if let Some(Pausing { schema_version, .. }) = requests.message().await?
        && coordinator.reach(SchemaVersion(schema_version)).await.is_ok()
    {
        coordinator.pauses.version.fetch_max(schema_version, SeqCst);
    }
    Ok(())
}

pub struct Service(Arc<Coordinator>);

pub fn service(coordinator: Arc<Coordinator>) -> PausesServer<Service> {
    PausesServer::new(Service(coordinator))
}

#[tonic::async_trait]
impl pauses_server::Pauses for Service {
    type PauseStream = ReceiverStream<Result<Paused, Status>>;

    async fn pause(&self, request: Request<Streaming<Pausing>>) -> Result<Response<Self::PauseStream>, Status> {
        let (coordinator, (replies, outgoing)) = (self.0.clone(), mpsc::channel(1));
        tokio::spawn(async move {
            if let Err(status) = hold(&coordinator, request.into_inner(), &replies).await {
                replies.send(Err(status)).await.ok();
            }
        });
        Ok(Response::new(ReceiverStream::new(outgoing)))
    }
}
