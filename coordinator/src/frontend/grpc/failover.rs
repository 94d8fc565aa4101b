//! The `Failover` service.

use super::refusal;
use crate::Coordinator;
use howdah_proto::failover::failover_server::Failover;
use howdah_proto::failover::{RemoveStandbyRequest, Removed, Switched, SwitchoverRequest};
use std::sync::Arc;
use tonic::{Request, Response, Status};

pub struct Service(pub Arc<Coordinator>);

#[tonic::async_trait]
impl Failover for Service {
    async fn switchover(&self, request: Request<SwitchoverRequest>) -> Result<Response<Switched>, Status> {
        let SwitchoverRequest { worker, accepts_data_loss } = request.into_inner();
        self.0.switch_over(&worker, accepts_data_loss).await.map(Response::new).map_err(refusal)
    }

    async fn remove_standby(&self, request: Request<RemoveStandbyRequest>) -> Result<Response<Removed>, Status> {
        let group = self.0.remove_standby(&request.get_ref().name).await.map_err(refusal)?;
        Ok(Response::new(Removed { group: group.0 }))
    }
}
