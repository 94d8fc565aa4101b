//! Replica sync: a copy of a shard and its co-located tables, from a snapshot and then from logical changes.
//!
//! The source's worker decodes its log (`source`, `walsender`, `decode`). The target's (`target`) loads the snapshot
//! (`load`), and then applies the changes in sync windows (`window`, `fold`). What they have done is in PostgreSQL, so
//! either can die at any point. `replicas.sql` has the terms.

mod config;
mod decode;
mod fold;
mod load;
mod setback;
mod source;
mod target;
mod tidy;
mod walsender;
mod window;

pub use config::SyncConfig;

use crate::Worker;
use crate::postgres::admin::Admin;
use howdah_common::tls::NodeIdentity;
use howdah_proto::sync::sync_server::{self, SyncServer};
use howdah_proto::sync::{
    Feed, Following, Keeping, LocateRequest, Position, Progress, Publication, Replica, ReplicaId, Rows,
    SnapshotRequest, Stage, Tidied, Wanted,
};
use parking_lot::Mutex;
use setback::Setback;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;
use target::Target;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Status, Streaming};

/// Rows and changes travel in messages of about this size.
const BATCH_BYTES: usize = 1 << 20;
const QUEUED_BATCHES: usize = 4;
/// PostgreSQL waits this long for others to leave a database that is to be dropped, renamed or copied.
const VACATING_TIME: Duration = Duration::from_secs(5);
const GIVE_WAY_INTERVAL: Duration = Duration::from_millis(300);

/// Under these settings every value's text reads back as the same value, and no user's trigger fires.
const OPTIONS: &str = "-c application_name=howdah\\ sync -c DateStyle=ISO -c IntervalStyle=postgres \
    -c extra_float_digits=3 -c TimeZone=UTC -c bytea_output=hex -c lc_monetary=C -c array_nulls=on -c xmloption=content \
    -c quote_all_identifiers=off -c row_security=off -c session_replication_role=replica -c wal_sender_timeout=0 \
    -c idle_in_transaction_session_timeout=0 -c maintenance_work_mem=256MB -c client_min_messages=error";

/// The replicas that this worker receives.
pub struct Syncs {
    means: Arc<Means>,
    running: Mutex<HashMap<u32, Running>>,
    /// The databases that must be left alone, and until when.
    vacated: Mutex<HashMap<String, Instant>>,
}

/// All that a target needs.
struct Means {
    admin: Arc<Admin>,
    identity: NodeIdentity,
    config: SyncConfig,
}

struct Running {
    target: Arc<Target>,
    _task: AbortOnDropHandle<()>,
}

impl Syncs {
    pub fn new(admin: Arc<Admin>, identity: NodeIdentity, config: SyncConfig) -> Self {
        let means = Arc::new(Means { admin, identity, config });
        Syncs { means, running: Mutex::default(), vacated: Mutex::default() }
    }

    /// Starts a replica, or goes on with it. One that is broken says so once, and is then built again.
    pub fn keep(&self, Keeping { replica, hold_up }: Keeping) -> Progress {
        let Some(replica) = replica.filter(|replica| !self.is_vacated(&replica.database)) else {
            return Progress::default();
        };
        let mut running = self.running.lock();
        let known = running.get(&replica.id).map(|running| &running.target);
        let progress = known.map(|target| target.held_up_by(hold_up)).unwrap_or_default();
        let is_broken = progress.stage() == Stage::Broken;
        if !is_broken && known.is_some_and(|target| target.replica == replica) {
            return progress;
        }
        let target = Arc::new(Target::new(replica));
        let task = tokio::spawn(target::run(self.means.clone(), target.clone(), is_broken));
        running.insert(target.replica.id, Running { target, _task: AbortOnDropHandle::new(task) });
        if is_broken { progress } else { Progress::default() }
    }

    /// Closes the connections to a database for a while.
    pub fn vacate(&self, database: &str) {
        self.vacated.lock().insert(database.into(), Instant::now() + VACATING_TIME);
        self.running.lock().retain(|_, running| running.target.replica.database != database);
    }

    fn is_vacated(&self, database: &str) -> bool {
        let mut vacated = self.vacated.lock();
        vacated.retain(|_, until| *until > Instant::now());
        vacated.contains_key(database)
    }

    /// Whether a replica has every commit that is older than this.
    pub fn is_fresh(&self, replica: u32, staleness: Duration) -> bool {
        self.target(replica).and_then(|target| target.lag()).is_some_and(|lag| lag <= staleness)
    }

    fn target(&self, replica: u32) -> Option<Arc<Target>> {
        self.running.lock().get(&replica).map(|running| running.target.clone())
    }
}

/// Runs long work that holds table locks. It is ended if DDL waits for them, since every client would queue behind that.
/// None queues behind `VACUUM`.
async fn giving_way<T>(admin: &Admin, work: impl Future<Output = T>) -> T {
    let end_blockers = "SELECT pg_terminate_backend(blocker) FROM pg_locks l, unnest(pg_blocking_pids(l.pid)) blocker \
        WHERE locktype = 'relation' AND mode <> 'ShareUpdateExclusiveLock' AND waitstart < now() - interval '300 ms' \
          AND blocker IN (SELECT pid FROM pg_stat_activity WHERE application_name = 'howdah sync' AND usename = user)";
    tokio::pin!(work);
    loop {
        let watch = async {
            sleep(GIVE_WAY_INTERVAL).await;
            admin.connect_anywhere().await?.batch_execute(end_blockers).await
        };
        tokio::select! {
            outcome = &mut work => return outcome,
            _ = watch => {}
        }
    }
}

pub(crate) struct Service(Arc<Worker>);

pub(crate) fn service(worker: Arc<Worker>) -> SyncServer<Service> {
    SyncServer::new(Service(worker)).max_decoding_message_size(usize::MAX)
}

type Outlet<T> = mpsc::Sender<Result<T, Status>>;

/// Answers with what `produce` sends, and stops it when the caller hangs up.
fn stream<T, F>(produce: impl FnOnce(Outlet<T>) -> F) -> Response<ReceiverStream<Result<T, Status>>>
where
    T: Send + 'static,
    F: Future<Output = Result<(), Setback>> + Send + 'static,
{
    let (outlet, replies) = mpsc::channel(QUEUED_BATCHES);
    let production = produce(outlet.clone());
    tokio::spawn(async move {
        tokio::select! {
            outcome = production => if let Err(setback) = outcome {
                outlet.send(Err(setback.into())).await.ok();
            },
            () = outlet.closed() => {}
        }
    });
    Response::new(ReceiverStream::new(replies))
}

#[tonic::async_trait]
impl sync_server::Sync for Service {
    type SnapshotStream = ReceiverStream<Result<Rows, Status>>;
    type FollowStream = ReceiverStream<Result<Feed, Status>>;

    async fn keep(&self, request: Request<Keeping>) -> Result<Response<Progress>, Status> {
        Ok(Response::new(self.0.syncs.keep(request.into_inner())))
    }

    async fn inspect(&self, request: Request<ReplicaId>) -> Result<Response<Progress>, Status> {
        Ok(Response::new(self.0.syncs.target(request.get_ref().id).map(|it| it.progress()).unwrap_or_default()))
    }

    async fn catch_up(&self, request: Request<ReplicaId>) -> Result<Response<Position>, Status> {
        let target = self.0.syncs.target(request.get_ref().id).ok_or_else(|| Status::not_found("it is not here"))?;
        Ok(Response::new(Position { position: target.catch_up(&self.0.syncs.means).await? }))
    }

    async fn tidy(&self, request: Request<Wanted>) -> Result<Response<Tidied>, Status> {
        let wanted = request.into_inner();
        self.0.syncs.running.lock().retain(|id, _| *id > wanted.horizon || wanted.replicas.contains(id));
        Ok(Response::new(Tidied { is_clean: tidy::run(&self.0, &wanted).await? }))
    }

    async fn publish(&self, request: Request<Replica>) -> Result<Response<Publication>, Status> {
        Ok(Response::new(source::publish(&self.0, request.get_ref()).await?))
    }

    async fn snapshot(&self, request: Request<SnapshotRequest>) -> Result<Response<Self::SnapshotStream>, Status> {
        let (worker, request) = (self.0.clone(), request.into_inner());
        Ok(stream(|outlet| async move { giving_way(&worker.admin, source::snapshot(&worker, request, outlet)).await }))
    }

    async fn follow(&self, request: Request<Streaming<Following>>) -> Result<Response<Self::FollowStream>, Status> {
        let worker = self.0.clone();
        Ok(stream(|outlet| async move { source::follow(&worker, request.into_inner(), outlet).await }))
    }

    async fn locate(&self, request: Request<LocateRequest>) -> Result<Response<Position>, Status> {
        Ok(Response::new(Position { position: source::locate(&self.0, request.into_inner()).await? }))
    }
}
