//! The admin calls that grow, shrink and rebalance a cluster.
//!
//! A worker is named by its name, its address or its group's number. What a call has started goes on if it is dropped.

use crate::{Admin, Result};
use howdah_proto::scaling::scaling_client::ScalingClient;
use howdah_proto::scaling::{
    self as proto, Drain, Draining, JobFilter, JobId, NewCoordinator, Placement, Rebalance, WorkerName,
};
pub use howdah_proto::scaling::{Job, Move, Pace, Plan, Share, State, Strategy, Transfer, Wish};

impl Admin {
    /// A worker joins by itself once it is started. This returns when it serves.
    pub async fn add_worker(&self, worker: &str) -> Result<()> {
        self.scaling().add_worker(WorkerName { worker: worker.into() }).await?;
        Ok(())
    }

    /// A draining worker gets no new shards, and the rebalancer empties it.
    pub async fn set_draining(&self, worker: &str, is_draining: bool) -> Result<()> {
        self.scaling().set_draining(Draining { worker: worker.into(), is_draining }).await?;
        Ok(())
    }

    /// Makes a worker draining, and starts a job that moves shards away. The worker is empty when this starts none.
    pub async fn start_drain(&self, worker: &str, pace: Pace) -> Result<Option<u64>> {
        Ok(self.scaling().drain_worker(Drain { worker: worker.into(), pace: Some(pace) }).await?.into_inner().job)
    }

    /// Returns when the worker is empty.
    pub async fn drain_worker(&self, worker: &str, pace: Pace) -> Result<()> {
        while let Some(job) = self.start_drain(worker, pace).await? {
            self.await_job(job).await?;
        }
        Ok(())
    }

    /// It must hold no shard.
    pub async fn remove_worker(&self, worker: &str) -> Result<()> {
        self.scaling().remove_worker(WorkerName { worker: worker.into() }).await?;
        Ok(())
    }

    /// It must be running at `address`, with `--join`. The one that it `replaces` is then removed.
    pub async fn add_coordinator(&self, id: u64, address: &str, replaces: Option<u64>) -> Result<()> {
        self.scaling().add_coordinator(NewCoordinator { id, address: address.into(), replaces }).await?;
        Ok(())
    }

    pub async fn remove_coordinator(&self, id: u64) -> Result<()> {
        self.scaling().remove_coordinator(proto::CoordinatorId { id }).await?;
        Ok(())
    }

    /// Covers all databases, and changes nothing.
    pub async fn plan_rebalance(&self, wish: Wish) -> Result<Plan> {
        Ok(self.scaling().plan_rebalance(wish).await?.into_inner())
    }

    /// Starts a job for the moves of a plan, unless there are none.
    pub async fn start_rebalance(&self, moves: Vec<Move>, pace: Pace) -> Result<Option<u64>> {
        Ok(self.scaling().start_rebalance(Rebalance { moves, pace: Some(pace) }).await?.into_inner().job)
    }

    /// One job, or those that are running and the latest that have ended.
    pub async fn jobs(&self, id: Option<u64>) -> Result<Vec<Job>> {
        Ok(self.scaling().list_jobs(JobFilter { id }).await?.into_inner().jobs)
    }

    /// Fails unless all of the job was done.
    pub async fn await_job(&self, id: u64) -> Result<()> {
        self.scaling().await_job(JobId { id }).await?;
        Ok(())
    }

    /// What has been moved stays where it is.
    pub async fn stop_job(&self, id: u64) -> Result<()> {
        self.scaling().stop_job(JobId { id }).await?;
        Ok(())
    }

    /// Moves a shard, as [`Admin::shards`] numbers it, with those of its co-located tables.
    pub async fn move_shard(&self, shard: u64, target: &str) -> Result<()> {
        self.scaling().move_shard(Placement { shard, target: target.into() }).await?;
        Ok(())
    }

    /// Keeps a replica of a shard on another worker.
    pub async fn copy_shard(&self, shard: u64, target: &str) -> Result<()> {
        self.scaling().copy_shard(Placement { shard, target: target.into() }).await?;
        Ok(())
    }

    /// Each point is the highest hash of a new shard, and there is one worker more than there are points.
    pub async fn split_shard(&self, shard: u64, split_points: Vec<i32>, workers: Vec<String>) -> Result<()> {
        self.scaling().split_shard(proto::Split { shard, split_points, workers }).await?;
        Ok(())
    }

    /// Gives one value of a table's distribution column a shard of its own, in the co-located tables too. Returns its id.
    pub async fn isolate_tenant(&self, table: &str, key: &str) -> Result<u64> {
        Ok(self.scaling().isolate_tenant(proto::Tenant { table: table.into(), key: key.into() }).await?.into_inner().id)
    }

    fn scaling(&self) -> ScalingClient<crate::transport::Transport> {
        ScalingClient::new(self.transport()).max_decoding_message_size(howdah_proto::query::MESSAGE_LIMIT)
    }
}
