//! Starts, stops and watches jobs. Any coordinator can.

use crate::Coordinator;
use crate::coordinator::now;
use futures::future::join_all;
use howdah_catalog::jobs::{Command, JobRejected};
use howdah_common::catalog::Catalog;
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::{GroupId, JobId};
use howdah_common::jobs::{Job, Order, Pace, Transfer, TransferState};
use howdah_proto::sync::sync_client::SyncClient;
use howdah_proto::sync::{Progress, ReplicaId};
use std::sync::Arc;
use std::time::Duration;
use tonic::transport::Channel;

const PROMPT_ANSWER: Duration = Duration::from_secs(2);

fn unknown(job: JobId) -> SqlError {
    let rejected = JobRejected::NoJob(job);
    SqlError::raised(rejected.state(), rejected.to_string())
}

impl Coordinator {
    /// The job goes on whatever becomes of the caller. It is in `view().jobs` afterwards.
    pub async fn start_job(&self, purpose: &str, orders: Vec<Order>, pace: Pace) -> SqlResult<JobId> {
        let start = Command::Start { purpose: purpose.into(), orders, pace, now: now() };
        Ok(self.catalog.change_jobs(start).await?.unwrap_or_default())
    }

    /// What has been moved stays where it is.
    pub async fn stop_job(&self, job: JobId) -> SqlResult<()> {
        self.catalog.change_jobs(Command::Stop(job)).await.map(drop)
    }

    /// Fails unless all of it was done. The caller must be in no transaction, or the job may wait for it. It is safe
    /// to abandon.
    pub async fn await_job(&self, id: JobId) -> SqlResult<Job> {
        let has_ended = |catalog: &Arc<Catalog>| catalog.jobs.all.get(&id).is_none_or(Job::is_finished);
        let ended = self.catalog.watch().wait_for(has_ended).await.ok().and_then(|it| it.jobs.all.get(&id).cloned());
        let job = ended.ok_or_else(|| unknown(id))?;
        let was_stopped = job.transfers.iter().any(|transfer| transfer.state == TransferState::Stopped);
        let message = match job.failure() {
            Some(cause) => format!("job {id} has failed: {cause}"),
            None if was_stopped => format!("job {id} was stopped"),
            None => return Ok(job),
        };
        Err(SqlError::raised(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message))
    }

    /// How far a transfer's targets have come, taken together. Its stage is `Absent` until it has begun.
    pub async fn progress_of(&self, transfer: &Transfer) -> Progress {
        let ask = |(group, id)| async move {
            let reply = async { anyhow::Ok(self.sync_client(group)?.inspect(ReplicaId { id }).await?.into_inner()) };
            let reply = tokio::time::timeout(PROMPT_ANSWER, reply).await.ok().and_then(Result::ok);
            reply.unwrap_or_else(|| Progress {
                problem: format!("worker group {group} does not answer"),
                ..Progress::default()
            })
        };
        let replicas = transfer.pieces_by_group().into_iter().map(|(group, pieces)| (group, pieces[0].copy.0));
        let both = |one: Progress, other: Progress| Progress {
            stage: one.stage.min(other.stage),
            copied_bytes: one.copied_bytes + other.copied_bytes,
            problem: one.problem.clone().max(other.problem),
            ..one
        };
        join_all(replicas.map(ask)).await.into_iter().reduce(both).unwrap_or_default()
    }

    pub(super) fn sync_client(&self, group: GroupId) -> SqlResult<SyncClient<Channel>> {
        Ok(SyncClient::new(self.links.channel(group, &self.catalog.current())?))
    }
}
