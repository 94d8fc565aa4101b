//! The streams to the workers. Every session's tasks for a group share one, so many of them travel in one write.

mod leases;

pub use leases::{LeaseId, Leases};

use crate::registry::{Inbound, Registry};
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
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::{Channel, Endpoint};

/// Bounds a single call, and the handshake with a worker that accepts connections and answers nothing.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Links {
    identity: NodeIdentity,
    registry: Arc<Registry>,
    streams: Mutex<FxHashMap<GroupId, Arc<Link>>>,
    /// For single calls, by address.
    channels: Mutex<FxHashMap<String, Channel>>,
}

pub struct Link {
    group: GroupId,
    requests: UnboundedSender<Request>,
    /// How its leases ended, once the stream has.
    end: OnceLock<End>,
}

impl Links {
    pub fn new(identity: NodeIdentity, registry: Arc<Registry>) -> Self {
        Links { identity, registry, streams: Mutex::default(), channels: Mutex::default() }
    }

    /// The group's stream. Requests wait in it while it connects.
    pub fn stream(&self, group: GroupId, catalog: &Catalog) -> SqlResult<Arc<Link>> {
        let mut streams = self.streams.lock();
        if let Some(link) = streams.get(&group).filter(|link| !link.has_ended()) {
            return Ok(link.clone());
        }
        let endpoint = self.endpoint(group, address(group, catalog)?)?;
        let (requests, outgoing) = unbounded_channel();
        let link = Arc::new(Link { group, requests, end: OnceLock::new() });
        tokio::spawn(link.clone().run(endpoint, outgoing, self.registry.clone()));
        streams.insert(group, link.clone());
        Ok(link)
    }

    pub fn is_down(&self, group: GroupId) -> bool {
        self.streams.lock().get(&group).is_some_and(|link| link.has_ended())
    }

    pub fn client(&self, group: GroupId, catalog: &Catalog) -> SqlResult<WorkerClient<Channel>> {
        self.channel(group, catalog).map(WorkerClient::new)
    }

    /// For single calls to any service of the group's worker.
    pub fn channel(&self, group: GroupId, catalog: &Catalog) -> SqlResult<Channel> {
        let (address, mut channels) = (address(group, catalog)?, self.channels.lock());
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

    async fn run(self: Arc<Self>, endpoint: Endpoint, outgoing: UnboundedReceiver<Request>, registry: Arc<Registry>) {
        let connected = async { anyhow::Ok(tokio::time::timeout(CALL_TIMEOUT, endpoint.connect()).await??) };
        let end = match connected.await {
            Ok(channel) => {
                let cause = relay(channel, outgoing, &registry).await.err().map(|status| status.message().to_owned());
                tracing::warn!(group = %self.group, cause, "lost the stream to a worker");
                End::Broken("the connection to its worker was lost".into())
            }
            Err(error) => End::Unavailable(format!("cannot connect to its worker: {}", error.root_cause())),
        };
        self.end.set(end).ok();
        registry.sessions().iter().for_each(|session| session.send(Inbound::LinkLost));
    }
}

async fn relay(channel: Channel, outgoing: UnboundedReceiver<Request>, registry: &Registry) -> tonic::Result<()> {
    // PostgreSQL's own limit on a row is the one that holds.
    let mut worker = WorkerClient::new(channel).max_decoding_message_size(usize::MAX);
    let mut events = worker.tasks(UnboundedReceiverStream::new(outgoing)).await?.into_inner();
    while let Some(event) = events.message().await? {
        registry.deliver(LeaseId(event.lease).session(), Inbound::Event(event));
    }
    Ok(())
}
