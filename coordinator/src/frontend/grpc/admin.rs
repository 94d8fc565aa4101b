//! The `Admin` service. What it does with tables it does in SQL, as the caller.

use super::gate::caller;
use super::sql_session::SqlSession;
use crate::Coordinator;
use howdah_common::roster::Standing;
use howdah_proto::admin::admin_server::Admin;
use howdah_proto::admin::{
    self as proto, CheckReport, CheckRequest, ClusterStatus, CreateReferenceTableRequest, DescribeDistributionRequest,
    DistributeTableRequest, DistributionCall, DistributionCalls, ListShardsRequest, ListTablesRequest, Shard, Shards,
    StatusRequest, Table, Tables, Worker,
};
use howdah_proto::query::{Row, Statement, Value, value};
use std::str::FromStr;
use std::sync::Arc;
use tonic::{Request, Response, Status};

const TABLES: &str = "
    SELECT table_name, CASE WHEN citus_table_type <> 'reference' THEN distribution_column END,
           colocation_id, shard_count, table_owner
    FROM pg_catalog.citus_tables WHERE $1::regclass IS NULL OR table_name = $1::regclass
    ORDER BY table_name::text";
const SHARDS: &str = "
    SELECT table_name, shardid, nodename || ':' || nodeport::text, shard_size
    FROM pg_catalog.citus_shards WHERE $1::regclass IS NULL OR table_name = $1::regclass
    ORDER BY table_name::text, 2, 3";
const DISTRIBUTE: &str = "
    SELECT pg_catalog.create_distributed_table($1::regclass, $2::text, colocate_with => $3::text, shard_count => $4::int)";
const MAKE_REFERENCE: &str = "SELECT pg_catalog.create_reference_table($1::regclass)";
const DISTRIBUTION: &str = "SELECT section, statement FROM pg_catalog.howdah_distribution ORDER BY position";

pub struct Service(pub Arc<Coordinator>);

#[tonic::async_trait]
impl Admin for Service {
    async fn status(&self, _: Request<StatusRequest>) -> Result<Response<ClusterStatus>, Status> {
        let (members, workers, mut replications) =
            tokio::join!(self.0.catalog.member_statuses(), self.0.worker_statuses(), self.0.replication_statuses());
        // A coordinator that is cut off still names the last leader that it knew, so each speaks only for itself.
        let own = || members.iter().filter_map(|(_, _, status)| status.as_ref());
        let latest_term = own().map(|status| status.term).max();
        let leader = own().find(|status| Some(status.term) == latest_term && status.leader == Some(status.id));
        let coordinators = members.iter().map(|(id, address, status)| proto::Coordinator {
            id: id.0,
            address: address.clone(),
            is_leader: leader.is_some_and(|leader| leader.id == *id),
            is_reachable: status.is_some(),
            applied_index: status.as_ref().map(|status| status.applied),
        });
        let catalog = self.0.catalog.current();
        let shard_counts = catalog.shard_counts();
        let workers = workers.into_iter().map(|worker| Worker {
            group: worker.group.0,
            name: worker.name,
            address: worker.address,
            is_reachable: worker.postgres_version.is_some(),
            postgres_version: worker.postgres_version,
            replication: replications.remove(&worker.group),
            standing: catalog.standing_name(worker.group).unwrap_or_default().into(),
            obstacle: catalog.standing(worker.group).and_then(Standing::obstacle).map(Into::into),
            shard_count: shard_counts.get(&worker.group).copied().unwrap_or(0),
        });
        Ok(Response::new(ClusterStatus {
            coordinators: coordinators.collect(),
            workers: workers.collect(),
            schema_version: catalog.schema_version.0,
        }))
    }

    async fn list_tables(&self, request: Request<ListTablesRequest>) -> Result<Response<Tables>, Status> {
        let mut session = SqlSession::open(&self.0, caller(&request)?).await?;
        let rows = query(&mut session, TABLES, &[None]).await?;
        Ok(Response::new(Tables { tables: rows.iter().map(table).collect() }))
    }

    async fn list_shards(&self, request: Request<ListShardsRequest>) -> Result<Response<Shards>, Status> {
        let mut session = SqlSession::open(&self.0, caller(&request)?).await?;
        let rows = query(&mut session, SHARDS, &[request.get_ref().table.as_deref()]).await?;
        Ok(Response::new(Shards { shards: rows.iter().map(shard).collect() }))
    }

    async fn distribute_table(&self, request: Request<DistributeTableRequest>) -> Result<Response<Table>, Status> {
        let session = SqlSession::open(&self.0, caller(&request)?).await?;
        let DistributeTableRequest { table, column, colocate_with, shard_count, concurrently } = request.into_inner();
        let shard_count = shard_count.map(|count| count.to_string());
        let colocate_with = colocate_with.as_deref().unwrap_or("default");
        let sql = if concurrently { &DISTRIBUTE.replace("_table(", "_table_concurrently(") } else { DISTRIBUTE };
        change_table(session, sql, &[Some(&table), Some(&column), Some(colocate_with), shard_count.as_deref()]).await
    }

    async fn create_reference_table(
        &self,
        request: Request<CreateReferenceTableRequest>,
    ) -> Result<Response<Table>, Status> {
        let session = SqlSession::open(&self.0, caller(&request)?).await?;
        change_table(session, MAKE_REFERENCE, &[Some(&request.get_ref().table)]).await
    }

    async fn check(&self, request: Request<CheckRequest>) -> Result<Response<CheckReport>, Status> {
        let mut session = SqlSession::open(&self.0, caller(&request)?).await?;
        super::check::run(&self.0, &mut session, request.get_ref().table.as_deref()).await.map(Response::new)
    }

    async fn describe_distribution(
        &self,
        request: Request<DescribeDistributionRequest>,
    ) -> Result<Response<DistributionCalls>, Status> {
        let mut session = SqlSession::open(&self.0, caller(&request)?).await?;
        let call = |row: &Row| DistributionCall {
            section: column(row, 0).unwrap_or_default(),
            sql: column(row, 1).unwrap_or_default(),
        };
        let calls = query(&mut session, DISTRIBUTION, &[]).await?.iter().map(call).collect();
        Ok(Response::new(DistributionCalls { calls }))
    }
}

/// Runs `sql`, whose first parameter names a table, and reports how that table is then distributed.
async fn change_table(
    mut session: SqlSession,
    sql: &str,
    parameters: &[Option<&str>],
) -> Result<Response<Table>, Status> {
    query(&mut session, sql, parameters).await?;
    let rows = query(&mut session, TABLES, &parameters[..1]).await?;
    rows.first().map(table).map(Response::new).ok_or_else(|| Status::not_found("the table has since been dropped"))
}

pub(super) async fn query(
    session: &mut SqlSession,
    sql: &str,
    parameters: &[Option<&str>],
) -> Result<Vec<Row>, Status> {
    let parameters = parameters.iter().map(|text| Value { format: text.map(|text| value::Format::Text(text.into())) });
    let statement = Statement { sql: sql.into(), parameters: parameters.collect(), ..Statement::default() };
    let outcome = session.run(&statement).await;
    // An error comes before the end of its answer.
    while session.is_busy() && session.next().await.is_ok() {}
    Ok(outcome?.rows)
}

fn table(row: &Row) -> Table {
    Table {
        name: column(row, 0).unwrap_or_default(),
        distribution_column: column(row, 1),
        colocation_id: column(row, 2).unwrap_or_default(),
        shard_count: column(row, 3).unwrap_or_default(),
        owner: column(row, 4).unwrap_or_default(),
    }
}

fn shard(row: &Row) -> Shard {
    Shard {
        table: column(row, 0).unwrap_or_default(),
        id: column(row, 1).unwrap_or_default(),
        worker: column(row, 2).unwrap_or_default(),
        size_bytes: column(row, 3),
    }
}

pub(super) fn column<T: FromStr>(row: &Row, position: usize) -> Option<T> {
    match row.values.get(position)?.format.as_ref()? {
        value::Format::Text(text) => text.parse().ok(),
        value::Format::Binary(_) => None,
    }
}
