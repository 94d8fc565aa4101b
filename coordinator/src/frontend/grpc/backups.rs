//! The `Backups` service.

use super::refusal;
use crate::Coordinator;
use crate::controller::backup::requests;
use howdah_backup::{api, format_time};
use howdah_catalog::BackupCommand;
use howdah_proto::backups::backups_server::Backups;
use howdah_proto::backups::{
    BackupStatus, CreateRestorePointRequest, ListRequest, Policy, RestorePoint, RestorePoints, StartRequest, Started,
    StatusRequest, StopRequest, Verification, VerifyRequest,
};
use std::sync::Arc;
use tonic::{Request, Response, Status};

pub struct Service(pub Arc<Coordinator>);

#[tonic::async_trait]
impl Backups for Service {
    async fn configure(&self, request: Request<Policy>) -> Result<Response<BackupStatus>, Status> {
        requests::configure(&self.0, request.into_inner()).await.map_err(refusal)?;
        Ok(Response::new(requests::status(&self.0).await))
    }

    async fn stop(&self, _: Request<StopRequest>) -> Result<Response<BackupStatus>, Status> {
        self.0.catalog.change_backups(BackupCommand::Stop).await.map_err(refusal)?;
        Ok(Response::new(requests::status(&self.0).await))
    }

    async fn start(&self, _: Request<StartRequest>) -> Result<Response<Started>, Status> {
        Ok(Response::new(Started { backup: format_time(requests::start(&self.0).await.map_err(refusal)?) }))
    }

    async fn status(&self, _: Request<StatusRequest>) -> Result<Response<BackupStatus>, Status> {
        Ok(Response::new(requests::status(&self.0).await))
    }

    async fn create_restore_point(
        &self,
        request: Request<CreateRestorePointRequest>,
    ) -> Result<Response<RestorePoint>, Status> {
        let (point, _) = requests::create_restore_point(&self.0, &request.get_ref().name).await.map_err(refusal)?;
        Ok(Response::new(api::point(&point)))
    }

    async fn list(&self, _: Request<ListRequest>) -> Result<Response<RestorePoints>, Status> {
        answer(api::list(&requests::archive(&self.0).await.map_err(refusal)?).await)
    }

    async fn verify(&self, request: Request<VerifyRequest>) -> Result<Response<Verification>, Status> {
        answer(api::verify(&requests::archive(&self.0).await.map_err(refusal)?, request.into_inner().point).await)
    }
}

fn answer<T>(outcome: anyhow::Result<T>) -> Result<Response<T>, Status> {
    outcome.map(Response::new).map_err(|error| refusal(requests::failed(error)))
}
