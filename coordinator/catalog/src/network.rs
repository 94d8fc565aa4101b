//! Messages between coordinators, and the sending side of them.

use crate::state::{Request, State};
use crate::{FORMAT, Types};
use howdah_common::catalog::Catalog;
use howdah_common::ids::CoordinatorId;
use howdah_common::tls::NodeIdentity;
use howdah_proto::raft::Envelope;
use howdah_proto::raft::raft_client::RaftClient;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, VoteRequest, VoteResponse};
use openraft::type_config::alias::{LogIdOf, SnapshotMetaOf, SnapshotOf, VoteOf};
use openraft::{EmptyNode, RaftNetworkFactory, RaftNetworkV2};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tonic::transport::Channel;
use tonic::{Code, Status};

/// A snapshot is one message. This holds a catalog of several million shards.
pub const MAX_MESSAGE_BYTES: usize = 1 << 30;
pub const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(60);
/// Far above the heartbeat interval that openraft suggests, which a busy disk or core would miss.
const CALL_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// Answered with [`Appended`].
    Append(AppendEntriesRequest<Types>),
    Vote(VoteRequest<Types>),
    PreVote(VoteRequest<Types>),
    Snapshot {
        vote: VoteOf<Types>,
        position: SnapshotMetaOf<Types>,
        state: State,
    },
    /// For the leader: commit this request, or with none confirm the leadership. Answered with [`Served`](crate::node::Served).
    Serve(Option<Request>),
    /// Answered with [`RaftStatus`](crate::RaftStatus).
    Status,
}

/// [`AppendResult`] in a form that can be serialised.
#[derive(Serialize, Deserialize)]
pub enum Appended {
    Until(Option<LogIdOf<Types>>),
    Conflict(LogIdOf<Types>),
    HigherVote(VoteOf<Types>),
}

impl From<AppendResult<Types>> for Appended {
    fn from(result: AppendResult<Types>) -> Self {
        match result {
            Ok(last) => Appended::Until(last),
            Err(AppendError::Conflict { log_id, .. }) => Appended::Conflict(log_id),
            Err(AppendError::HigherVote(vote)) => Appended::HigherVote(vote),
        }
    }
}

/// The way to every coordinator, this one too.
#[derive(Clone)]
pub struct Network(Arc<Addresses>);

struct Addresses {
    identity: NodeIdentity,
    /// The coordinators that made the cluster. One that joined later knows none.
    founders: Vec<u64>,
    flags: BTreeMap<CoordinatorId, String>,
    catalog: watch::Receiver<Arc<Catalog>>,
    /// Either source may be out of date. These coordinators did not answer at the address in the flags.
    moved: Mutex<BTreeSet<CoordinatorId>>,
    channels: Mutex<HashMap<(String, Duration), Channel>>,
}

impl Network {
    pub fn new(
        flags: BTreeMap<CoordinatorId, String>,
        founders: Vec<u64>,
        identity: NodeIdentity,
        catalog: watch::Receiver<Arc<Catalog>>,
    ) -> anyhow::Result<Self> {
        flags.values().try_for_each(|address| identity.endpoint(address).map(drop))?;
        let (moved, channels) = Default::default();
        Ok(Network(Arc::new(Addresses { identity, founders, flags, catalog, moved, channels })))
    }

    pub fn founders(&self) -> &[u64] {
        &self.0.founders
    }

    pub fn flagged_address(&self, id: CoordinatorId) -> Option<String> {
        self.0.flags.get(&id).cloned()
    }

    pub fn address(&self, id: CoordinatorId) -> Option<String> {
        let (flagged, announced) =
            (self.flagged_address(id), self.0.catalog.borrow().roster.coordinators.get(&id).cloned());
        let seen_last = self.0.catalog.borrow().roster.former_coordinators.get(&id).cloned();
        if self.0.moved.lock().contains(&id) {
            announced.or(seen_last).or(flagged)
        } else {
            flagged.or(announced).or(seen_last)
        }
    }

    pub fn channel(&self, address: &str, patience: Duration) -> anyhow::Result<Channel> {
        Ok(match self.0.channels.lock().entry((address.into(), patience)) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(place) => {
                place.insert(self.0.identity.endpoint(address)?.timeout(patience).connect_lazy()).clone()
            }
        })
    }

    pub async fn call<T: DeserializeOwned>(&self, recipient: u64, message: Message) -> Result<T, Status> {
        let id = CoordinatorId(recipient);
        let address = self.address(id).ok_or_else(|| Status::not_found("no such coordinator"))?;
        let answer = self.call_at(&address, recipient, message).await;
        if answer.as_ref().is_err_and(|status| status.code() != Code::Aborted) {
            match Some(address) == self.flagged_address(id) {
                true => self.0.moved.lock().insert(id),
                false => self.0.moved.lock().remove(&id),
            };
        }
        answer
    }

    pub async fn call_at<T: DeserializeOwned>(
        &self,
        address: &str,
        recipient: u64,
        message: Message,
    ) -> Result<T, Status> {
        let channel =
            self.channel(address, SNAPSHOT_TIMEOUT).map_err(|error| Status::invalid_argument(error.to_string()))?;
        let mut client = RaftClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let limit = if matches!(message, Message::Snapshot { .. }) { SNAPSHOT_TIMEOUT } else { CALL_TIMEOUT };
        let envelope =
            Envelope { format: FORMAT, recipient, founders: self.founders().into(), message: encode(&message)?.into() };
        let answer = tokio::time::timeout(limit, client.exchange(envelope)).await;
        decode(&answer.map_err(|_| Status::deadline_exceeded("no answer in time"))??.into_inner().body)
    }
}

pub fn encode(value: &impl Serialize) -> Result<Vec<u8>, Status> {
    serde_json::to_vec(value).map_err(|error| Status::internal(error.to_string()))
}

pub fn decode<T: DeserializeOwned>(json: &[u8]) -> Result<T, Status> {
    serde_json::from_slice(json).map_err(|error| Status::invalid_argument(format!("unreadable message: {error}")))
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Peer;

    async fn new_client(&mut self, id: u64, _: &EmptyNode) -> Peer {
        Peer { network: self.clone(), id }
    }
}

pub struct Peer {
    network: Network,
    id: u64,
}

impl Peer {
    async fn call<T: DeserializeOwned>(&self, message: Message) -> Result<T, Unreachable<Types>> {
        self.network.call(self.id, message).await.map_err(|status| Unreachable::from_string(status.message()))
    }
}

impl RaftNetworkV2<Types> for Peer {
    type SnapshotData = State;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        Ok(match self.call(Message::Append(request)).await? {
            Appended::Until(last) => Ok(last),
            Appended::Conflict(log_id) => Err(AppendError::Conflict { log_id, hint: None }),
            Appended::HigherVote(vote) => Err(AppendError::HigherVote(vote)),
        })
    }

    async fn vote(&mut self, ask: VoteRequest<Types>, _: RPCOption) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call(Message::Vote(ask)).await?)
    }

    async fn pre_vote(
        &mut self,
        ask: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call(Message::PreVote(ask)).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, State>,
        cancelled: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            answer = self.call(Message::Snapshot { vote, position: snapshot.meta, state: snapshot.snapshot }) => Ok(answer?),
            closed = cancelled => Err(closed.into()),
        }
    }
}
