//! How a worker group joins a running cluster, and how it leaves. Raft's leader drives both.

mod copy;
mod source;
mod tools;
mod wiping;

use crate::postgres::supervisor::Supervisor;
use crate::service::unavailable;
use crate::{Worker, commit};
use howdah_common::prepared_name::PreparedName;
use howdah_proto::joining::joining_server::{Joining, JoiningServer};
use howdah_proto::joining::{self as proto, DatabaseName, Departure, Done, KnownRows, Need, Nothing, Records, Server};
use source::Chunks;
use std::sync::Arc;
use tokio::sync::Mutex;
use tonic::{Request, Response, Status};
use tools::Tools;

const IS_IN_USE: &str = "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE backend_type = 'client backend' \
    AND xact_start IS NOT NULL AND pid <> pg_backend_pid()) OR EXISTS (SELECT FROM pg_prepared_xacts)";

pub struct Service {
    worker: Arc<Worker>,
    tools: Tools,
    /// Held while a copy is being changed.
    latest: Mutex<Latest>,
}

#[derive(Default)]
struct Latest {
    attempt: u64,
    /// The reference tables of each database, while the copy is whole and may be brought up to date.
    copied: Option<copy::References>,
}

pub fn service(worker: Arc<Worker>, supervisor: &Supervisor) -> JoiningServer<Service> {
    let service = Service { worker, tools: Tools::of(supervisor), latest: Mutex::default() };
    JoiningServer::new(service).max_decoding_message_size(usize::MAX)
}

#[tonic::async_trait]
impl Joining for Service {
    type DumpRolesStream = Chunks;
    type DumpSchemaStream = Chunks;
    type ReadChangedRowsStream = Chunks;

    async fn copy_schema(&self, request: Request<proto::Copy>) -> Result<Response<Done>, Status> {
        let (order, mut latest) = (request.into_inner(), self.latest.lock().await);
        // A leader that has been deposed must not wipe a group which its successor has made active.
        if order.attempt <= latest.attempt || order.schema_version < self.worker.schema_version() {
            return Err(Status::failed_precondition("the order to copy the schema is out of date"));
        }
        *latest = Latest { attempt: order.attempt, copied: None };
        latest.copied = Some(copy::schema(&self.worker, &self.tools, &order).await.map_err(unavailable)?);
        Ok(Response::new(Done {}))
    }

    async fn catch_up(&self, request: Request<proto::Copy>) -> Result<Response<Done>, Status> {
        let (order, mut latest) = (request.into_inner(), self.latest.lock().await);
        let is_latest = latest.attempt == order.attempt;
        let references = latest.copied.take_if(|_| is_latest);
        let references = references.ok_or_else(|| Status::failed_precondition("the copy of the schema was lost"))?;
        copy::catch_up(&self.worker, &references, &order).await.map_err(unavailable)?;
        latest.copied = (!order.is_last).then_some(references);
        Ok(Response::new(Done {}))
    }

    async fn needs(&self, request: Request<Departure>) -> Result<Response<Need>, Status> {
        let group = request.get_ref().group;
        let is_needed = if group == self.worker.group.0 {
            let client = self.worker.admin.connect_anywhere().await.map_err(unavailable)?;
            client.query_one(IS_IN_USE, &[]).await.map_err(unavailable)?.get(0)
        } else {
            let names = commit::list_prepared(&self.worker).await.map_err(unavailable)?;
            names.iter().filter_map(|name| name.parse::<PreparedName>().ok()).any(|name| name.decider.0 == group)
        };
        Ok(Response::new(Need { is_needed }))
    }

    async fn describe_server(&self, _: Request<Nothing>) -> Result<Response<Server>, Status> {
        source::describe_server(&self.worker).await.map(Response::new).map_err(unavailable)
    }

    async fn dump_roles(&self, _: Request<Nothing>) -> Result<Response<Chunks>, Status> {
        Ok(Response::new(source::in_chunks(self.tools.dump_roles().await.map_err(unavailable)?)))
    }

    async fn dump_schema(&self, request: Request<DatabaseName>) -> Result<Response<Chunks>, Status> {
        let archive = self.tools.dump_schema(&request.get_ref().name).await.map_err(unavailable)?;
        Ok(Response::new(source::in_chunks(archive)))
    }

    async fn describe_database(&self, request: Request<DatabaseName>) -> Result<Response<Records>, Status> {
        source::describe_database(&self.worker, &request.get_ref().name).await.map(Response::new).map_err(unavailable)
    }

    async fn read_changed_rows(&self, request: Request<KnownRows>) -> Result<Response<Chunks>, Status> {
        Ok(Response::new(source::changed_rows(self.worker.clone(), request.into_inner())))
    }
}
