//! The gRPC services: `Raft` for other coordinators and `Cluster` for workers.

use crate::network::{Appended, MAX_MESSAGE_BYTES, Message, decode, encode};
use crate::{CatalogNode, FORMAT};
use howdah_common::ids::GroupId;
use howdah_common::roster::Standing;
use howdah_proto::cluster::cluster_server::{Cluster, ClusterServer};
use howdah_proto::cluster::{GroupAddresses, GroupsRequest, RegisterRequest, Registration};
use howdah_proto::raft::raft_server::{Raft, RaftServer};
use howdah_proto::raft::{Answer, Envelope};
use openraft::Snapshot;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

impl CatalogNode {
    /// The services that this coordinator must serve at its own address among the peers.
    pub fn routes(&self) -> Routes {
        Routes::new(RaftServer::new(self.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES))
            .add_service(ClusterServer::new(self.clone()))
    }

    fn check_addressed_here(&self, envelope: &Envelope) -> Result<(), Status> {
        let (id, founders) = (*self.raft.node_id(), self.network.founders());
        let mismatch = if envelope.format != FORMAT {
            format!("speaks format {FORMAT}, not {}", envelope.format)
        } else if envelope.recipient != id {
            format!("listens at the address given for coordinator {}", envelope.recipient)
        } else if envelope.founders != founders && !envelope.founders.is_empty() && !founders.is_empty() {
            format!("was first started with peers {founders:?}, not {:?}", envelope.founders)
        } else {
            return Ok(());
        };
        Err(Status::failed_precondition(format!("coordinator {id} {mismatch}")))
    }
}

#[tonic::async_trait]
impl Raft for CatalogNode {
    async fn exchange(&self, envelope: Request<Envelope>) -> Result<Response<Answer>, Status> {
        self.check_addressed_here(envelope.get_ref())?;
        let raft = &self.raft;
        let body = match decode(&envelope.get_ref().message)? {
            Message::Append(entries) => {
                encode(&Appended::from(raft.append_entries(entries).await.map_err(unavailable)?))
            }
            Message::Vote(ask) => encode(&raft.vote(ask).await.map_err(unavailable)?),
            Message::PreVote(ask) => encode(&raft.pre_vote(ask).await.map_err(unavailable)?),
            Message::Snapshot { vote, position, state } => {
                let snapshot = Snapshot { meta: position, snapshot: state };
                encode(&raft.install_full_snapshot(vote, snapshot).await.map_err(unavailable)?)
            }
            Message::Serve(request) => {
                encode(&self.serve(request).await.map_err(|error| Status::aborted(error.to_string()))?)
            }
            Message::Status => encode(&self.status()),
        };
        Ok(Response::new(Answer { body: body?.into() }))
    }
}

#[tonic::async_trait]
impl Cluster for CatalogNode {
    async fn register(&self, request: Request<RegisterRequest>) -> Result<Response<Registration>, Status> {
        self.register_worker(request.into_inner()).await.map(Response::new)
    }

    async fn groups(&self, request: Request<GroupsRequest>) -> Result<Response<GroupAddresses>, Status> {
        let catalog = self.current();
        // A worker that missed a group would forget decisions too soon.
        let known = catalog.pending.as_ref().map_or(catalog.schema_version, |pending| pending.version);
        if known.0 < request.get_ref().schema_version {
            return Err(unavailable("this coordinator may not know every worker group yet"));
        }
        let addresses = catalog.groups.iter().map(|(id, group)| (id.0, group.address.clone())).collect();
        let is_bystander = |&&group: &&GroupId| !catalog.is_serving(group) && !catalog.is_being_admitted(group);
        let removed = catalog.roster.standings.iter().filter(|(_, standing)| **standing == Standing::Removed);
        Ok(Response::new(GroupAddresses {
            addresses,
            bystanders: catalog.groups.keys().filter(is_bystander).map(|group| group.0).collect(),
            removed: removed.map(|(group, _)| group.0).collect(),
            coordinators: catalog.roster.coordinators.values().cloned().collect(),
        }))
    }
}

fn unavailable(cause: impl ToString) -> Status {
    Status::unavailable(cause.to_string())
}
