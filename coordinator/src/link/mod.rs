//! The streams to the workers. Every session's tasks for a group share one, so many of them travel in one write.

mod leases;
mod standbys;
mod stream;

pub use leases::{LeaseId, Leases, loss};

use crate::registry::Registry;
use howdah_common::catalog::Catalog;
use howdah_common::error::{SqlError, SqlResult};
use howdah_common::ids::GroupId;
use howdah_common::tls::NodeIdentity;
use howdah_proto::tasks::Request;
use howdah_proto::tasks::event::End;
use howdah_proto::tasks::request::Kind;
use howdah_proto::tasks::worker_client::WorkerClient;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use stream::{Carrier, Phase};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::watch;
use tonic::transport::{Channel, Endpoint};

/// Bounds a single call, and the handshake with a worker that accepts connections and answers nothing.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Links {
    identity: NodeIdentity,
    registry: Arc<Registry>,
    catalog: watch::Receiver<Arc<Catalog>>,
    streams: Mutex<FxHashMap<GroupId, Arc<Link>>>,
    /// By their numbers.
    standbys: Mutex<FxHashMap<u64, standbys::StandbyLink>>,
    /// For single calls, by address.
    channels: Mutex<FxHashMap<String, Channel>>,
}

pub struct Link {
    group: GroupId,
    requests: UnboundedSender<Request>,
    /// How its leases ended, once the stream has.
    end: OnceLock<End>,
    phase: watch::Sender<Phase>,
}

impl Links {
    pub fn new(identity: NodeIdentity, registry: Arc<Registry>, catalog: watch::Receiver<Arc<Catalog>>) -> Self {
        Links {
            identity,
            registry,
            catalog,
            streams: Mutex::default(),
            standbys: Mutex::default(),
            channels: Mutex::default(),
        }
    }

    /// The stream to the group's primary. Requests wait in it while it connects.
    pub fn stream(&self, group: GroupId) -> Arc<Link> {
        let mut streams = self.streams.lock();
        match streams.get(&group).filter(|link| !link.has_ended()) {
            Some(link) => link.clone(),
            None => streams.entry(group).insert_entry(self.open(group, None)).get().clone(),
        }
    }

    fn open(&self, group: GroupId, standby_address: Option<String>) -> Arc<Link> {
        let (requests, outgoing) = unbounded_channel();
        let link =
            Arc::new(Link { group, requests, end: OnceLock::new(), phase: watch::Sender::new(Phase::Connecting) });
        let (identity, catalog, registry) = (self.identity.clone(), self.catalog.clone(), self.registry.clone());
        tokio::spawn(Carrier { link: link.clone(), standby_address, identity, catalog, registry }.run(outgoing));
        link
    }

    pub fn is_down(&self, group: GroupId) -> bool {
        self.streams
            .lock()
            .get(&group)
            .is_some_and(|link| matches!(*link.phase.borrow(), Phase::Waiting | Phase::Ended))
    }

    pub fn has_standbys(&self, group: GroupId) -> bool {
        self.catalog.borrow().groups.get(&group).is_some_and(|group| group.has_standbys())
    }

    /// Sits out a change of the group's primary before the call, and gives the call up if there is another.
    pub async fn with_primary<T>(&self, group: GroupId, call: impl Future<Output = SqlResult<T>>) -> SqlResult<T> {
        if !self.has_standbys(group) {
            return call.await;
        }
        let mut phase = self.stream(group).phase.subscribe();
        phase.wait_for(|phase| matches!(phase, Phase::Connected | Phase::Ended)).await.ok();
        tokio::select! {
            outcome = call => outcome,
            _ = phase.wait_for(|phase| *phase == Phase::Ended) => {
                Err(SqlError::WorkerUnavailable { group, cause: "the connection to its worker was lost".into() })
            }
        }
    }

    pub fn client(&self, group: GroupId, catalog: &Catalog) -> SqlResult<WorkerClient<Channel>> {
        self.channel(group, catalog).map(WorkerClient::new)
    }

    /// For single calls to any service of the group's worker.
    pub fn channel(&self, group: GroupId, catalog: &Catalog) -> SqlResult<Channel> {
        self.channel_at(group, address(group, catalog)?)
    }

    /// Likewise, to any member of the group.
    pub fn channel_at(&self, group: GroupId, address: &str) -> SqlResult<Channel> {
        let mut channels = self.channels.lock();
        if !channels.contains_key(address) {
            channels.insert(address.into(), self.endpoint(group, address)?.timeout(CALL_TIMEOUT).connect_lazy());
        }
        Ok(channels[address].clone())
    }

    fn endpoint(&self, group: GroupId, address: &str) -> SqlResult<Endpoint> {
        self.identity
            .endpoint(address)
            .map_err(|error| SqlError::WorkerUnavailable { group, cause: format!("{error:#}") })
    }
}

fn address(group: GroupId, catalog: &Catalog) -> SqlResult<&str> {
    let unknown = || SqlError::WorkerUnavailable { group, cause: "its worker has not joined the cluster".into() };
    Ok(&catalog.groups.get(&group).ok_or_else(unknown)?.address)
}

impl Link {
    fn send(&self, lease: u64, kind: Kind) {
        self.requests.send(Request { lease, kind: Some(kind) }).ok();
    }

    fn has_ended(&self) -> bool {
        self.end.get().is_some()
    }
}
