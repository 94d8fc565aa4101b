//! What a coordinator's sessions share.

use crate::Config;
use crate::executor::{Offers, Scopes};
use crate::link::Links;
use crate::pauses::Pauses;
use crate::registry::{self, Registry};
use crate::session::PlanCache;
use futures::future::join_all;
use hashlink::LruCache;
use howdah_catalog::CatalogNode;
use howdah_common::error::{SqlError, SqlResult};
use howdah_common::ids::{CoordinatorId, DatabaseId, GroupId, TransactionId};
use howdah_common::tls::NodeIdentity;
use howdah_proto::sessions::sessions_client::SessionsClient;
use howdah_proto::sessions::{CancelRequest, ListRequest, Session};
use howdah_proto::tasks::worker_client::WorkerClient;
use howdah_proto::tasks::{Empty, Name, RoleReply};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};
use tonic::transport::Channel;
use tonic::{Response, Status};

/// For a call that another daemon answers without waiting for anything.
const PROMPT_ANSWER: Duration = Duration::from_secs(2);

const LOGIN_PATIENCE: Duration = Duration::from_secs(20);
const LOGIN_PAUSE: Duration = Duration::from_millis(50);

const KEPT_BROKEN_SEALS: usize = 65_536;

pub struct Coordinator {
    pub id: CoordinatorId,
    pub identity: NodeIdentity,
    pub catalog: CatalogNode,
    pub settled_here: Mutex<Option<crate::schema_view::Settled>>,
    pub registry: Arc<Registry>,
    pub links: Links,
    pub plans: PlanCache,
    pub scopes: Scopes,
    pub offers: Offers,
    pub pauses: Pauses,
    /// The versions of seals that were found broken, which the catalog may still have.
    pub broken_seals: Mutex<LruCache<i64, ()>>,
    last_started: AtomicU64,
}

pub struct WorkerStatus {
    pub group: GroupId,
    pub name: String,
    pub address: String,
    /// Absent if it does not answer.
    pub postgres_version: Option<String>,
}

/// Microseconds since 1970.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64
}

impl Coordinator {
    pub fn new(config: &Config, identity: NodeIdentity, catalog: CatalogNode) -> anyhow::Result<Self> {
        let id = CoordinatorId(config.id);
        let registry = Arc::new(Registry::new(id));
        Ok(Coordinator {
            id,
            links: Links::new(identity.clone(), registry.clone(), catalog.watch()),
            identity,
            catalog,
            settled_here: Mutex::default(),
            broken_seals: Mutex::new(LruCache::new(KEPT_BROKEN_SEALS)),
            registry,
            plans: PlanCache::default(),
            scopes: Scopes::default(),
            offers: Offers::default(),
            pauses: Pauses::default(),
            last_started: AtomicU64::new(0),
        })
    }

    pub fn new_transaction(&self, now: u64) -> TransactionId {
        self.last_started.fetch_max(now, Ordering::Relaxed);
        TransactionId { started: self.last_started.fetch_add(1, Ordering::Relaxed), coordinator: self.id }
    }

    /// Makes one call to a group's worker.
    pub async fn ask_worker<T, F>(&self, group: GroupId, call: impl FnOnce(WorkerClient<Channel>) -> F) -> SqlResult<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let unavailable = |status: Status| SqlError::WorkerUnavailable { group, cause: status.message().into() };
        let ask = async { call(self.links.client(group, &self.catalog.current())?).await.map_err(unavailable) };
        self.links.with_primary(group, ask).await.map(Response::into_inner)
    }

    /// Makes a call to the worker of every group that serves. One that does not answer promptly has no reply.
    pub async fn ask_workers<T, F>(&self, call: impl Fn(WorkerClient<Channel>) -> F) -> Vec<(GroupId, Option<T>)>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let groups = self.catalog.current().serving_groups().collect();
        self.ask_each(groups, call).await
    }

    pub async fn ask_each<T, F>(
        &self,
        groups: Vec<GroupId>,
        call: impl Fn(WorkerClient<Channel>) -> F,
    ) -> Vec<(GroupId, Option<T>)>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let call = &call;
        let ask = |group| async move {
            (group, tokio::time::timeout(PROMPT_ANSWER, self.ask_worker(group, call)).await.ok().and_then(Result::ok))
        };
        join_all(groups.into_iter().map(ask)).await
    }

    pub async fn role(&self, name: &str) -> SqlResult<Option<RoleReply>> {
        let get = |mut worker: WorkerClient<Channel>| async move { worker.get_role(Name { name: name.into() }).await };
        let began = Instant::now();
        let role = loop {
            match self.ask_worker(GroupId::HOME, get).await {
                // The primary may have failed just now, and the next call then waits for its successor.
                Err(_) if self.links.has_standbys(GroupId::HOME) && began.elapsed() < LOGIN_PATIENCE => {
                    tokio::time::sleep(LOGIN_PAUSE).await;
                }
                outcome => break outcome?,
            }
        };
        Ok(role.exists.then_some(role))
    }

    pub async fn worker_statuses(&self) -> Vec<WorkerStatus> {
        let groups = self.catalog.current().groups.clone();
        let inspect = |mut worker: WorkerClient<Channel>| async move { worker.inspect(Empty {}).await };
        let replies = self.ask_each(groups.keys().copied().collect(), inspect).await;
        let statuses = groups.into_values().zip(replies).map(|(known, (group, health))| WorkerStatus {
            group,
            name: known.name,
            address: known.address,
            postgres_version: health.map(|health| health.postgres_version),
        });
        statuses.collect()
    }

    fn peers(&self) -> BTreeMap<CoordinatorId, SessionsClient<Channel>> {
        let client = |channel| SessionsClient::new(channel).max_decoding_message_size(usize::MAX);
        self.catalog.peers(PROMPT_ANSWER).into_iter().map(|(id, channel)| (id, client(channel))).collect()
    }

    pub async fn database_names(&self) -> SqlResult<BTreeMap<DatabaseId, String>> {
        let list = self.ask_worker(GroupId::HOME, |mut home| async move { home.list_databases(Empty {}).await });
        Ok(list.await?.databases.into_iter().map(|database| (DatabaseId(database.id), database.name)).collect())
    }

    pub async fn cancel(&self, process_id: i32, secret: i32) {
        let session = process_id.cast_unsigned();
        match self.peers().get(&registry::coordinator_of(session)) {
            Some(peer) => drop(peer.clone().cancel(CancelRequest { session, secret }).await),
            None => self.registry.cancel(session, secret),
        }
    }

    pub async fn signal(&self, request: howdah_proto::sessions::SignalRequest) {
        match self.peers().get(&registry::coordinator_of(request.session)) {
            Some(peer) => drop(peer.clone().signal(request).await),
            None => self.registry.signal(request).await,
        }
    }

    /// Those of every coordinator that answers.
    pub async fn all_sessions(&self) -> Vec<Session> {
        let ask = |mut peer: SessionsClient<Channel>| async move { peer.list(ListRequest {}).await };
        let replies = join_all(self.peers().values().cloned().map(ask)).await.into_iter().flatten();
        replies.flat_map(|reply| reply.into_inner().sessions).chain(self.registry.describe()).collect()
    }

    pub fn sessions_in(&self, database: DatabaseId) -> usize {
        self.registry.sessions().iter().filter(|session| session.activity.lock().database == database).count()
    }
}
