//! Holds back the statements that would use a shard while it cuts over.
//!
//! Before a statement has any effect, its session *claims* the classes of shard that it may use, and keeps them until its
//! transaction ends. A pause admits no new claim on its shards, and *closes* once the old ones are gone. Until then it
//! lets open transactions through, because those that it waits for may be waiting for their locks.
//!
//! Lesser pauses hold back only DDL, or only the claims on several classes. They never close.
//!
//! This only spares clients an error. A coordinator that misses a pause is stopped by the workers' locks and checks.

use crate::Coordinator;
use crate::coordinator::now;
use crate::registry::Handle;
use howdah_common::ids::{DatabaseId, SchemaVersion};
use howdah_proto::pauses::pauses_server::{self, PausesServer};
use howdah_proto::pauses::{Hold, Paused, Pausing};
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
    hold: Hold,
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
            let least = if shards.is_power_of_two() { Hold::All } else { Hold::Wide };
            pause.database == database && pause.hold >= least && is_new_claim && (pause.is_closed || !has_begun)
        };
        let must_wait = all.iter().any(is_in_the_way);
        if must_wait {
            session.claims.store(held, SeqCst);
        }
        !must_wait
    }

    pub fn hold_ddl(&self, database: DatabaseId) -> bool {
        self.all.lock().iter().any(|pause| (pause.database, pause.hold) == (database, Hold::Ddl))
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

async fn take_hold(coordinator: &Coordinator, id: u64, request: &Pausing) -> Result<(), Status> {
    let (pauses, patience) = (&coordinator.pauses, Duration::from_millis(request.patience_ms));
    let (database, hold) = (DatabaseId(request.database), request.hold());
    let pause = Pause { id, database, shards: request.shards, hold, is_closed: false };
    let (began, deadline) = (now(), Instant::now() + patience);
    // What has outlasted the patience once is likely to again, and the pause would be in vain.
    if let Some((started, session)) = oldest_claim(coordinator, &pause)
        && Duration::from_micros(began.saturating_sub(started)) > patience
    {
        return Err(busy(session));
    }
    {
        let mut all = pauses.all.lock();
        all.retain(|earlier| earlier.id != id);
        all.push(pause);
        pauses.is_any.store(true, SeqCst);
    }
    loop {
        let claim = {
            let mut all = pauses.all.lock();
            let claim = oldest_claim(coordinator, &pause);
            all.iter_mut().filter(|it| it.id == id).for_each(|it| it.is_closed = hold == Hold::All && claim.is_none());
            claim
        };
        match claim.filter(|&(started, _)| hold == Hold::All || started <= began) {
            None => return Ok(()),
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
    let holding = Holding(&coordinator.pauses, rand::random());
    while let Some(request) = requests.message().await? {
        if let Some(version) = request.schema_version {
            if coordinator.reach(SchemaVersion(version)).await.is_ok() {
                coordinator.pauses.version.fetch_max(version, SeqCst);
            }
            break;
        }
        take_hold(coordinator, holding.1, &request).await?;
        replies.send(Ok(Paused {})).await.ok();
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
            let outcome = tokio::select! {
                outcome = hold(&coordinator, request.into_inner(), &replies) => outcome,
                // Another coordinator has refused, or the leader has gone.
                () = replies.closed() => return,
            };
            if let Err(status) = outcome {
                replies.send(Err(status)).await.ok();
            }
        });
        Ok(Response::new(ReceiverStream::new(outgoing)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::registry::Registry;
    use howdah_common::ids::CoordinatorId;

    /// Whether a pause of class 1 admits claims on that class, on it and another, and on another alone.
    fn admits(hold: Hold, is_closed: bool, has_begun: bool) -> [bool; 3] {
        let (pauses, registry, database) = (Pauses::default(), Registry::new(CoordinatorId(1)), DatabaseId(5));
        pauses.all.lock().push(Pause { id: 1, database, shards: 0b01, hold, is_closed });
        pauses.is_any.store(true, SeqCst);
        [0b01, 0b11, 0b10].map(|shards| pauses.claim(&registry.add().0, database, shards, has_begun))
    }

    #[test]
    fn each_hold_stops_only_its_own_claims() {
        assert_eq!(admits(Hold::Ddl, false, false), [true, true, true]);
        assert_eq!(admits(Hold::Wide, false, false), [true, false, true]);
        assert_eq!(admits(Hold::All, false, false), [false, false, true]);
    }

    #[test]
    fn an_open_transaction_passes_until_the_pause_has_closed() {
        assert_eq!(admits(Hold::All, false, true), [true, true, true]);
        assert_eq!(admits(Hold::All, true, true), [false, false, true]);
    }
}
