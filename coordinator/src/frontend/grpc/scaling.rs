//! The `Scaling` service.

use super::admin::{column, query};
use super::gate::caller;
use super::refusal;
use super::sql_session::SqlSession;
use crate::Coordinator;
use crate::controller::rebalance::{Move, Strategy, Wish};
use futures::future::join_all;
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::{ColocationId, CoordinatorId, GroupId, JobId, ShardId};
use howdah_common::jobs::Pace;
use howdah_common::quote;
use howdah_proto::scaling::scaling_server::Scaling;
use howdah_proto::scaling::{
    self as proto, Done, Drain, Draining, JobFilter, Jobs, NewCoordinator, Placement, Plan, Rebalance, Share, Split,
    Started, Tenant, WorkerName,
};
use std::sync::Arc;
use std::time::Duration;
use tonic::{Request, Response, Status};

/// A worker that has just been started makes its PostgreSQL's data before it registers.
const REGISTRATION_TIME: Duration = Duration::from_secs(30);

const ENDS: &str = "
    SELECT source.nodename, source.nodeport, target.nodename, target.nodeport
    FROM pg_catalog.pg_dist_placement JOIN pg_catalog.pg_dist_node source USING (groupid), pg_catalog.pg_dist_node target
    WHERE shardid = $1::bigint AND target.nodeid = $2::int AND target.noderole = 'primary' AND source.noderole = 'primary'";
const SPLIT: &str = "SELECT pg_catalog.citus_split_shard_by_split_points($1::bigint, $2::text[], $3::int[])";
const ISOLATE: &str = "SELECT pg_catalog.isolate_tenant_to_new_shard($1::regclass, $2::text, 'CASCADE')";

pub struct Service(pub Arc<Coordinator>);

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Scaling for Service {
    async fn add_worker(&self, request: Request<WorkerName>) -> Answer<Done> {
        let worker = &request.get_ref().worker;
        let registered = self.0.catalog_when(|catalog| catalog.group_named(worker).is_some());
        tokio::time::timeout(REGISTRATION_TIME, registered).await.ok();
        done(self.0.await_join(self.group(worker).await?).await)
    }

    async fn set_draining(&self, request: Request<Draining>) -> Answer<Done> {
        let Draining { worker, is_draining } = request.into_inner();
        done(self.0.set_draining(self.group(&worker).await?, is_draining).await)
    }

    async fn drain_worker(&self, request: Request<Drain>) -> Answer<Started> {
        let Drain { worker, pace: asked } = request.into_inner();
        started(self.0.start_drain(self.group(&worker).await?, Strategy::default(), pace(asked)).await)
    }

    async fn remove_worker(&self, request: Request<WorkerName>) -> Answer<Done> {
        done(self.0.remove_group(self.group(&request.get_ref().worker).await?).await)
    }

    async fn add_coordinator(&self, request: Request<NewCoordinator>) -> Answer<Done> {
        let NewCoordinator { id, address, replaces } = request.into_inner();
        done(self.0.catalog.change_members(Some((CoordinatorId(id), address)), replaces.map(CoordinatorId)).await)
    }

    async fn remove_coordinator(&self, request: Request<proto::CoordinatorId>) -> Answer<Done> {
        done(self.0.catalog.change_members(None, Some(CoordinatorId(request.get_ref().id))).await)
    }

    async fn plan_rebalance(&self, request: Request<proto::Wish>) -> Answer<Plan> {
        let asked = request.into_inner();
        let wish = Wish {
            strategy: match asked.strategy() {
                proto::Strategy::SizeAndLoad => Strategy::SizeAndLoad,
                proto::Strategy::Size => Strategy::DiskSize,
                proto::Strategy::ShardCount => Strategy::ShardCount,
            },
            tolerance: asked.threshold,
            only_drains: asked.drain_only,
            max_moves: asked.max_moves.map(|count| count as usize),
            ..Wish::default()
        };
        let (plan, catalog) = (self.0.plan_rebalance(&wish).await.map_err(refusal)?, self.0.catalog.current());
        let moves = plan.moves.iter().map(|moved| proto::Move {
            database: plan.database_names.get(&moved.database).cloned().unwrap_or_default(),
            colocation_id: moved.colocation.0,
            shard: moved.shard.0,
            source: catalog.name_of(moved.from),
            target: catalog.name_of(moved.to),
            bytes: moved.bytes,
        });
        let share = |(&group, &[bytes_before, bytes_after]): (_, &[u64; 2])| Share {
            worker: catalog.name_of(group),
            bytes_before,
            bytes_after,
        };
        Ok(Response::new(Plan { moves: moves.collect(), shares: plan.sizes.iter().map(share).collect() }))
    }

    async fn start_rebalance(&self, request: Request<Rebalance>) -> Answer<Started> {
        let (Rebalance { moves, pace: asked }, catalog) =
            (request.into_inner(), self.0.catalog.refresh().await.map_err(refusal)?);
        let names = self.0.database_names().await.map_err(refusal)?;
        let resolve = |asked: &proto::Move| {
            let database = *names.iter().find(|(_, name)| **name == asked.database)?.0;
            let (colocation, shard) = (ColocationId(asked.colocation_id), ShardId(asked.shard));
            let (from, to) = (catalog.group_named(&asked.source)?, catalog.group_named(&asked.target)?);
            let shards = &catalog.databases.get(&database)?.colocations.get(&colocation)?.shards;
            let is_current = shards.iter().any(|it| (it.id, it.group) == (shard, from))
                && catalog.accepting_groups().any(|it| it == to);
            is_current.then_some(Move { database, colocation, shard, from, to, bytes: asked.bytes })
        };
        let outdated = || invalid("the cluster has changed since the plan was made".into());
        let moves = moves.iter().map(resolve).collect::<Option<Vec<_>>>().ok_or_else(outdated)?;
        started(self.0.start_rebalance(&moves, pace(asked)).await)
    }

    async fn list_jobs(&self, request: Request<JobFilter>) -> Answer<Jobs> {
        let (wanted, mut catalog) = (request.get_ref().id.map(JobId), self.0.catalog.current());
        if let Some(id) = wanted.filter(|id| !catalog.jobs.all.contains_key(id)) {
            catalog = self.0.catalog.refresh().await.map_err(refusal)?;
            catalog.jobs.all.get(&id).ok_or_else(|| invalid(format!("job {id} does not exist")))?;
        }
        let jobs = catalog.jobs.all.iter().filter(|(id, _)| wanted.is_none_or(|wanted| wanted == **id));
        Ok(Response::new(Jobs { jobs: join_all(jobs.map(|(id, job)| self.0.report_job(&catalog, *id, job))).await }))
    }

    async fn await_job(&self, request: Request<proto::JobId>) -> Answer<Done> {
        self.0.catalog.refresh().await.map_err(refusal)?;
        done(self.0.await_job(JobId(request.get_ref().id)).await)
    }

    async fn stop_job(&self, request: Request<proto::JobId>) -> Answer<Done> {
        done(self.0.stop_job(JobId(request.get_ref().id)).await)
    }

    async fn move_shard(&self, request: Request<Placement>) -> Answer<Done> {
        self.place("citus_move_shard_placement", request).await
    }

    async fn copy_shard(&self, request: Request<Placement>) -> Answer<Done> {
        self.place("citus_copy_shard_placement", request).await
    }

    async fn split_shard(&self, request: Request<Split>) -> Answer<Done> {
        let mut session = SqlSession::open(&self.0, caller(&request)?).await?;
        let (Split { shard, split_points, workers }, mut groups) = (request.into_inner(), Vec::new());
        for worker in workers {
            groups.push(self.group(&worker).await?.to_string());
        }
        let array = |items: Vec<String>| quote::array(items.iter().map(|item| Some(item.as_str())));
        let points = array(split_points.iter().map(i32::to_string).collect());
        query(&mut session, SPLIT, &[Some(&shard.to_string()), Some(&points), Some(&array(groups))]).await?;
        Ok(Response::new(Done {}))
    }

    async fn isolate_tenant(&self, request: Request<Tenant>) -> Answer<proto::ShardId> {
        let mut session = SqlSession::open(&self.0, caller(&request)?).await?;
        let rows =
            query(&mut session, ISOLATE, &[Some(&request.get_ref().table), Some(&request.get_ref().key)]).await?;
        Ok(Response::new(proto::ShardId { id: rows.first().and_then(|row| column(row, 0)).unwrap_or_default() }))
    }
}

impl Service {
    async fn group(&self, worker: &str) -> Result<GroupId, Status> {
        let found = self.0.catalog.refresh().await.map_err(refusal)?.group_named(worker);
        found.ok_or_else(|| invalid(format!("no worker \"{worker}\" has registered with the coordinators")))
    }

    async fn place(&self, function: &str, request: Request<Placement>) -> Answer<Done> {
        let mut session = SqlSession::open(&self.0, caller(&request)?).await?;
        let (shard, target) = (request.get_ref().shard.to_string(), self.group(&request.get_ref().target).await?);
        let ends = query(&mut session, ENDS, &[Some(&shard), Some(&target.to_string())]).await?;
        let ends = ends.first().ok_or_else(|| invalid(format!("shard {shard} does not exist")))?;
        let ends: Vec<Option<String>> = (0..4).map(|position| column(ends, position)).collect();
        let parameters: Vec<_> = [Some(shard.as_str())].into_iter().chain(ends.iter().map(Option::as_deref)).collect();
        let call = format!("SELECT pg_catalog.{function}($1::bigint, $2::text, $3::int, $4::text, $5::int)");
        query(&mut session, &call, &parameters).await?;
        Ok(Response::new(Done {}))
    }
}

fn pace(asked: Option<proto::Pace>) -> Pace {
    let proto::Pace { parallelism, bytes_per_second } = asked.unwrap_or_default();
    Pace { parallelism: parallelism.unwrap_or(Pace::default().parallelism), bytes_per_second }
}

fn invalid(message: String) -> Status {
    refusal(SqlError::raised(SqlState::INVALID_PARAMETER_VALUE, message))
}

fn done<T>(outcome: SqlResult<T>) -> Answer<Done> {
    outcome.map(|_| Response::new(Done {})).map_err(refusal)
}

fn started(outcome: SqlResult<Option<JobId>>) -> Answer<Started> {
    outcome.map(|job| Response::new(Started { job: job.map(|job| job.0) })).map_err(refusal)
}
