//! The worker's gRPC service.

use crate::postgres::backends;
use crate::replication::Door;
use crate::{Worker, commit, tasks};
use howdah_proto::tasks::worker_server::{self, WorkerServer};
use howdah_proto::tasks::{
    self as proto, Batch, Databases, Empty, Health, MeasureRequest, Measurements, Name, PreparedName, PreparedNames,
    Resolution, RoleReply, SealsRequest, Wait, Waits,
};
use std::sync::Arc;
use tokio_postgres::Row;
use tokio_postgres::types::{ToSql, Type};
use tonic::{Request, Response, Status, Streaming};

pub struct Service(Arc<Worker>);

pub fn new(worker: Arc<Worker>) -> WorkerServer<Service> {
    // PostgreSQL's own limit on a row or a statement is the one that holds.
    WorkerServer::new(Service(worker)).max_decoding_message_size(usize::MAX)
}

pub fn unavailable(error: impl Into<anyhow::Error>) -> Status {
    Status::unavailable(format!("{:#}", error.into()))
}

impl Service {
    async fn query(&self, sql: &str, parameters: &[(&(dyn ToSql + Sync), Type)]) -> Result<Vec<Row>, Status> {
        self.0.confirm_primacy().await.map_err(unavailable)?;
        self.query_as_is(sql, parameters).await
    }

    /// Whether the caller has meant a standby, and this is one, or else the primary.
    fn is_addressed<T>(&self, request: &Request<T>) -> bool {
        let standby_of = request.metadata().get(proto::FOR_STANDBY).and_then(|group| group.to_str().ok()?.parse().ok());
        standby_of == self.0.mandate.is_standby.then_some(self.0.group.0)
    }

    async fn query_as_is(&self, sql: &str, parameters: &[(&(dyn ToSql + Sync), Type)]) -> Result<Vec<Row>, Status> {
        let client = self.0.admin.connect_anywhere().await.map_err(unavailable)?;
        client.query_typed(sql, parameters).await.map_err(unavailable)
    }

    async fn report(
        &self,
        database: &str,
        sql: &str,
        parameters: &[&(dyn ToSql + Sync)],
    ) -> Result<Response<Measurements>, Status> {
        // An idle connection would stop the database being dropped.
        let client = self.0.admin.connect(database).await.map_err(unavailable)?.once();
        let json = client.query_one(sql, parameters).await.and_then(|row| row.try_get(0)).map_err(unavailable)?;
        Ok(Response::new(Measurements { json }))
    }
}

#[tonic::async_trait]
impl worker_server::Worker for Service {
    type TasksStream = tasks::Outgoing;

    async fn tasks(&self, request: Request<Streaming<proto::Request>>) -> Result<Response<Self::TasksStream>, Status> {
        if !self.is_addressed(&request) || self.0.mandate.door() == Door::Returning {
            return Err(Status::unavailable("that worker has another part in its group"));
        }
        let (events, outgoing) = tokio::sync::mpsc::unbounded_channel();
        tokio::spawn(tasks::serve(self.0.clone(), request.into_inner(), events));
        Ok(Response::new(tasks::Outgoing::new(self.0.clone(), outgoing)))
    }

    async fn deliver(&self, request: Request<Streaming<Batch>>) -> Result<Response<Empty>, Status> {
        let mut batches = request.into_inner();
        while let Some(batch) = batches.message().await? {
            self.0.intakes.feed(batch).await.map_err(unavailable)?;
        }
        Ok(Response::new(Empty {}))
    }

    async fn resolve(&self, request: Request<PreparedName>) -> Result<Response<Resolution>, Status> {
        let name = request.get_ref().name.parse().map_err(|error| Status::invalid_argument(format!("{error}")))?;
        commit::resolve(&self.0, &name).await.map(Response::new).map_err(unavailable)
    }

    async fn list_prepared(&self, _: Request<Empty>) -> Result<Response<PreparedNames>, Status> {
        let names = commit::list_prepared(&self.0).await.map_err(unavailable)?;
        Ok(Response::new(PreparedNames { names, group: self.0.group.0 }))
    }

    async fn list_waits(&self, _: Request<Empty>) -> Result<Response<Waits>, Status> {
        let query = "SELECT coalesce(leader_pid, pid), holder, \
                   holder IN (SELECT pid FROM pg_stat_activity WHERE state LIKE 'idle%') \
            FROM pg_stat_activity, unnest(pg_blocking_pids(pid)) holder WHERE wait_event_type = 'Lock'";
        let owner = |row: &Row, column| self.0.pool.owner_of(row.get(column));
        let wait = |row| {
            let (waiter, holder) = (owner(row, 0)?, owner(row, 1)?);
            let holder_idles = row.get(2);
            Some(Wait { waiter: waiter.session, transaction: waiter.transaction, holder: holder.session, holder_idles })
        };
        Ok(Response::new(Waits { waits: self.query(query, &[]).await?.iter().filter_map(wait).collect() }))
    }

    async fn list_backends(&self, _: Request<Empty>) -> Result<Response<proto::Backends>, Status> {
        let rows = self.query(backends::BUSY, &[]).await?;
        let backends = rows.iter().filter_map(|row| backends::describe(&self.0.pool, row)).collect();
        Ok(Response::new(proto::Backends { backends }))
    }

    async fn disconnect(&self, request: Request<Name>) -> Result<Response<Empty>, Status> {
        self.0.syncs.vacate(&request.get_ref().name);
        self.0.pool.disconnect(&request.get_ref().name);
        self.0.monitor.disconnect(&request.get_ref().name);
        Ok(Response::new(Empty {}))
    }

    async fn list_databases(&self, _: Request<Empty>) -> Result<Response<Databases>, Status> {
        Ok(Response::new(Databases { databases: self.0.admin.list_databases().await.map_err(unavailable)? }))
    }

    async fn measure(&self, request: Request<MeasureRequest>) -> Result<Response<Measurements>, Status> {
        let MeasureRequest { database, tables } = request.into_inner();
        let measure = "SELECT howdah.measure(cluster_key, $1, true) FROM howdah.installation";
        match tables.is_empty() {
            true => self.report(&database, "SELECT howdah.survey()", &[]).await,
            false => self.report(&database, measure, &[&tables]).await,
        }
    }

    async fn list_seals(&self, request: Request<SealsRequest>) -> Result<Response<Measurements>, Status> {
        self.report(&request.get_ref().database, "SELECT howdah.list_seals($1)", &[&request.get_ref().known]).await
    }

    async fn get_role(&self, request: Request<Name>) -> Result<Response<RoleReply>, Status> {
        let query = "SELECT CASE WHEN rolvaliduntil IS NULL OR rolvaliduntil > now() THEN rolpassword END, \
            rolsuper AND rolcanlogin FROM pg_authid WHERE rolname = $1::name";
        if !(self.0.mandate.is_standby && self.is_addressed(&request)) {
            self.0.confirm_primacy().await.map_err(unavailable)?;
        }
        let rows = self.query_as_is(query, &[(&request.get_ref().name, Type::TEXT)]).await?;
        let role = rows.first().map(|row| RoleReply { exists: true, verifier: row.get(0), is_superuser: row.get(1) });
        Ok(Response::new(role.unwrap_or_default()))
    }

    async fn inspect(&self, _: Request<Empty>) -> Result<Response<Health>, Status> {
        if !self.0.recovered.initialized() {
            return Err(Status::unavailable("it is finishing the transactions that were prepared before it started"));
        }
        let rows = self.query("SELECT current_setting('server_version')", &[]).await?;
        Ok(Response::new(Health { postgres_version: rows.iter().map(|row| row.get::<_, &str>(0)).collect() }))
    }
}
