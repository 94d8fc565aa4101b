//! The `Replication` service.

use super::member::{Part, parse_group};
use super::{Keeper, Member, Monitor, Site, tunnel};
use crate::Worker;
use futures::stream::BoxStream;
use howdah_common::group::Group;
use howdah_proto::replication::replication_server::{Replication, ReplicationServer};
use howdah_proto::replication::{Assignment, AttachRequest, Attachment, Chunk, Grant, Location, Report};
use std::sync::Arc;
use std::time::Duration;
use tonic::{Request, Response, Status, Streaming};

const PROBE_PATIENCE: Duration = Duration::from_secs(1);

pub struct Service {
    member: Arc<Member>,
    monitor: Monitor,
    /// Present while the worker serves as the primary.
    keeper: Option<Arc<Keeper>>,
}

pub fn new(site: &Site, keeper: Option<Arc<Keeper>>) -> ReplicationServer<Service> {
    let monitor = Monitor::new(&site.supervisor, site.group_id());
    ReplicationServer::new(Service { member: site.member.clone(), monitor, keeper })
}

fn unavailable(error: impl Into<anyhow::Error>) -> Status {
    Status::unavailable(format!("{:#}", error.into()))
}

impl Service {
    /// Returns the caller's revision of the group.
    fn hear(&self, assignment: Option<Assignment>) -> Result<Group, Status> {
        let Assignment { recipient, group } = assignment.unwrap_or_default();
        if recipient != self.member.name {
            return Err(Status::not_found(format!("{} listens at the address of {recipient}", self.member.name)));
        }
        let group = parse_group(&group).map_err(|error| Status::invalid_argument(format!("{error:#}")))?;
        self.member.adopt(group.clone());
        Ok(group)
    }

    fn keeper_in(&self, term: u64) -> Option<&Arc<Keeper>> {
        self.keeper.as_ref().filter(|keeper| keeper.worker.mandate.term == term && self.member.group().term == term)
    }

    fn primary_for(&self, assignment: Option<Assignment>) -> Result<&Arc<Worker>, Status> {
        let keeper = self.keeper_in(self.hear(assignment)?.term);
        keeper.map(|keeper| &keeper.worker).ok_or_else(|| Status::unavailable("that worker is not the primary"))
    }
}

#[tonic::async_trait]
impl Replication for Service {
    type TunnelStream = BoxStream<'static, Result<Chunk, Status>>;

    async fn assign(&self, request: Request<Assignment>) -> Result<Response<Report>, Status> {
        self.hear(Some(request.into_inner()))?;
        let mut report = self.member.report();
        if let Some(keeper) = &self.keeper {
            keeper.complete(&mut report);
        } else if report.is_healthy {
            let position = tokio::time::timeout(PROBE_PATIENCE, self.monitor.received()).await;
            let position = position.ok().and_then(Result::ok);
            report.is_healthy = position.is_some() && self.member.part_in(&self.member.group()) != Part::Primary;
            report.position = position.unwrap_or_default();
        }
        Ok(Response::new(report))
    }

    async fn renew(&self, request: Request<Assignment>) -> Result<Response<Grant>, Status> {
        let asked = self.hear(Some(request.into_inner()))?;
        // It is read first: the grant must not seem to have been made under a later revision than it was.
        let group = self.member.group().to_json();
        Ok(Response::new(Grant {
            is_granted: self.member.grant_lease(asked.term, asked.policy.failure_timeout),
            group,
        }))
    }

    async fn attach(&self, request: Request<AttachRequest>) -> Result<Response<Attachment>, Status> {
        let AttachRequest { assignment, standby, starts_over } = request.into_inner();
        let (term, group) = (self.hear(assignment)?.term, self.member.group());
        let mut attachment = Attachment { group: group.to_json(), ..Attachment::default() };
        if let Some((keeper, standby)) = self.keeper_in(term).zip(group.standbys.get(&standby)) {
            let monitor = &keeper.worker.monitor;
            monitor.make_slot(&standby.label()).await.map_err(unavailable)?;
            if starts_over {
                monitor.free_slot(&standby.label()).await.map_err(unavailable)?;
                // Until then pg_rewind may find the old timeline in the control file.
                monitor.checkpoint().await.map_err(unavailable)?;
            }
            attachment.database = Some(monitor.value("SELECT current_database()::text").await.map_err(unavailable)?);
            attachment.is_following = keeper.is_followed_by(standby.number);
        }
        Ok(Response::new(attachment))
    }

    async fn tunnel(&self, request: Request<Streaming<Chunk>>) -> Result<Response<Self::TunnelStream>, Status> {
        let mut incoming = request.into_inner();
        let worker = self.primary_for(incoming.message().await?.and_then(|opening| opening.assignment))?;
        Ok(Response::new(tunnel::exit(worker.clone(), incoming).await?))
    }

    async fn locate(&self, request: Request<Assignment>) -> Result<Response<Location>, Status> {
        let worker = self.primary_for(Some(request.into_inner()))?;
        worker.confirm_primacy().await.map_err(unavailable)?;
        // A distributed commit is acknowledged before its participants have finished.
        worker.recovered.wait().await;
        worker.gate.pass(u64::MAX).await;
        let position = worker.monitor.progress().await.map_err(unavailable)?.flushed;
        Ok(Response::new(Location { position, schema_version: worker.schema_version() }))
    }
}
