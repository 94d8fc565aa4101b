//! Puts a transfer's copies in their source's place, by one schema change.
//!
//! Its transaction locks the source's tables, which waits for every writer, open or prepared. Only then do the targets
//! learn the final position, and they answer once they have committed all up to it. The same transaction then sets the
//! source aside and makes the copies shards, so a crash at any step leaves exactly one of the two in use.

use super::ends::{Ends, Target, multirange};
use super::pausing::Pause;
use crate::Coordinator;
use crate::executor::{Call, Executor};
use crate::schema;
use futures::future::try_join_all;
use howdah_common::catalog::Change;
use howdah_common::error::{SqlError, SqlResult};
use howdah_common::ids::GroupId;
use howdah_common::jobs::{Goal, Transfer};
use howdah_common::{failpoint, quote};
use howdah_proto::pauses::Hold;
use howdah_proto::sync::ReplicaId;
use howdah_proto::sync::sync_client::SyncClient;
use howdah_proto::tasks::shard_bit;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

/// How long a pause of all statements waits for the transactions that use the shard. It grows to a tenth of the time
/// spent trying.
const LEAST_PATIENCE: Duration = Duration::from_millis(50);
const MOST_PATIENCE: Duration = Duration::from_secs(10);
/// Long statements mostly use many shards. So once a pause has failed, those alone are held back first, for as long as
/// it has been trying, while the statements of one shard go on.
const MOST_WIDE_PATIENCE: Duration = Duration::from_secs(60);
/// Clients get this many times as long as an attempt took before the next one.
const REST: u32 = 2;
/// Beyond its patience and this, an attempt has waited for an outage or for long statements, which earns no rest.
const CLOSED_TIME: Duration = Duration::from_secs(1);

pub enum Failure {
    Passing(String),
    Lasting(String),
}

impl From<SqlError> for Failure {
    fn from(error: SqlError) -> Self {
        // The rows break a constraint, or the table is one that cannot be distributed.
        match ["0A", "22", "23"].iter().any(|class| error.code().starts_with(class)) {
            true => Failure::Lasting(error.to_string()),
            false => Failure::Passing(format!("it cannot cut over yet: {error}")),
        }
    }
}

impl From<tonic::Status> for Failure {
    fn from(status: tonic::Status) -> Self {
        Failure::Passing(status.message().into())
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Failure::Passing(format!("{error:#}"))
    }
}

pub struct Attempts {
    turn: Arc<Mutex<()>>,
    first: Option<Instant>,
}

impl Attempts {
    pub fn new(turn: Arc<Mutex<()>>) -> Self {
        Attempts { turn, first: None }
    }

    pub async fn make(
        &mut self,
        coordinator: &Arc<Coordinator>,
        transfer: &Transfer,
        ends: Ends,
    ) -> Result<(), Failure> {
        let turn = self.turn.clone().lock_owned().await;
        let trying = self.first.map(|first| first.elapsed());
        self.first.get_or_insert_with(Instant::now);
        let (coordinator, transfer) = (coordinator.clone(), transfer.clone());
        // Its own success ends its driver, and must not end it.
        let attempt = tokio::spawn(async move {
            let began = Instant::now();
            let outcome = attempt(coordinator, &transfer, &ends, trying).await;
            let took = began.elapsed();
            if let Err(Failure::Passing(cause)) = &outcome {
                tracing::debug!(transfer = %transfer.id(), ?took, cause, "did not cut over");
            }
            // Clients that were held back go first.
            sleep(took.min(2 * LEAST_PATIENCE)).await;
            drop(turn);
            (outcome, took)
        });
        let (outcome, took) = attempt.await.map_err(anyhow::Error::from)?;
        sleep((took.min(patience(trying) + CLOSED_TIME) * REST).max(LEAST_PATIENCE)).await;
        outcome
    }
}

fn patience(trying: Option<Duration>) -> Duration {
    (trying.unwrap_or_default() / 10).clamp(LEAST_PATIENCE, MOST_PATIENCE)
}

/// `trying` is the time since the first attempt, unless this is it.
async fn attempt(
    coordinator: Arc<Coordinator>,
    transfer: &Transfer,
    ends: &Ends,
    trying: Option<Duration>,
) -> Result<(), Failure> {
    let catalog = coordinator.view();
    if !catalog.jobs.is_pending(transfer.id()) {
        return Ok(());
    }
    let shards = ends.shard.map_or(u64::MAX, |shard| shard_bit(shard.id.0));
    let mut pause = Pause::open(&coordinator, transfer.order.database, shards).await;
    if let Some(trying) = trying {
        tokio::select! {
            held = pause.hold(Hold::Wide, trying.min(MOST_WIDE_PATIENCE)) => held?,
            _ = coordinator.catalog_when(|now| !now.jobs.is_pending(transfer.id())) => return Ok(()),
        }
    }

    // Whatever can be done before the pause of all statements is.
    let connect = |group| {
        let endpoint = catalog.groups.get(group).map(|group| coordinator.identity.endpoint(&group.address));
        async {
            anyhow::Ok(SyncClient::new(endpoint.ok_or_else(|| anyhow::anyhow!("a target is gone"))??.connect().await?))
        }
    };
    let mut targets = try_join_all(ends.targets.iter().map(|target| connect(&target.group))).await?;
    let mut executor = Executor::own(coordinator.clone(), transfer.order.database, &ends.targets[0].replica.database);
    executor.begin_statement();
    executor.begin_regardless();
    executor.transaction.open_implicitly();
    executor.hold_groups(Call::internal("SELECT howdah.hold_groups($1)").bind(ends.shard.is_none())).await?;
    // A schema change needs every group, and their connections may have yet to be opened.
    let rehearse = Call::internal("SELECT howdah.rehearse_cut_over()");
    executor.call_each(executor.groups().into_iter().map(|group| (group, rehearse.clone())).collect()).await?;

    pause.hold(Hold::All, patience(trying)).await?;
    let paused = Instant::now();
    failpoint::reach("coordinator-cut-over-after-pause");

    let feeds: Vec<_> = ends.targets.iter().map(|target| target.replica.id.to_string()).collect();
    let groups: BTreeSet<_> = match ends.shard {
        Some(_) => ends.targets.iter().map(|target| target.group).chain([ends.source, GroupId::HOME]).collect(),
        None => executor.groups().into_iter().collect(),
    };
    let fence = |&group: &GroupId| {
        let feeds = feeds.iter().filter(|_| group == ends.source).map(|id| Some(id.as_str()));
        (group, Call::internal("SELECT howdah.fence($1)").bind(quote::array(feeds)))
    };
    let has_code = executor.call_each(groups.iter().map(fence).collect()).await?.iter().any(|it| it.value() == "t");
    let fenced = paused.elapsed();
    failpoint::reach("coordinator-cut-over-after-fence");
    let catch_up = targets.iter_mut().zip(&ends.targets).map(|(it, end)| it.catch_up(ReplicaId { id: end.replica.id }));
    let positions = try_join_all(catch_up).await?;
    let caught_up = paused.elapsed();
    failpoint::reach("coordinator-cut-over-after-catch-up");

    swap(&mut executor, transfer, ends, has_code, positions.iter().map(|reached| reached.get_ref().position)).await?;
    executor.change_schema(vec![Change::CutOver(transfer.clone())]);
    let adopted = paused.elapsed();
    failpoint::reach("coordinator-cut-over-before-commit");
    executor.commit().await?;
    tracing::info!(transfer = %transfer.id(), ?fenced, ?caught_up, ?adopted, committed = ?paused.elapsed(), "cut over");
    failpoint::reach("coordinator-cut-over-after-commit");

    pause.lift(coordinator.view().schema_version).await;
    Ok(())
}

/// Sets the source aside and makes shards of the copies, in as few round trips as can be.
async fn swap(
    executor: &mut Executor,
    transfer: &Transfer,
    ends: &Ends,
    has_code: bool,
    positions: impl Iterator<Item = u64>,
) -> SqlResult<()> {
    let adopt = |(target, reached): (&Target, u64)| {
        (target.group, Call::internal("SELECT howdah.adopt($1, $2)").bind(target.replica.id).bind(reached))
    };
    let mut calls: Vec<_> = ends.targets.iter().zip(positions).map(adopt).collect();
    if let Some(shard) = ends.shard {
        let entries = multirange(ends.targets.iter().flat_map(|target| &target.entries));
        let give_up = Call::internal("SELECT howdah.give_up($1, $2, $3, $4)").bind(transfer.id());
        let give_up = give_up.bind(transfer.order.colocation).bind(shard.id).bind(entries);
        match calls.iter().any(|(group, _)| *group == ends.source) {
            true => drop(executor.call(ends.source, give_up).await?),
            false => calls.push((ends.source, give_up)),
        }
    }
    let has_triggers = executor.call_each(calls).await?.iter().any(|reply| reply.value() == "t");
    if let Goal::Distribute { plan, .. } = &transfer.order.goal {
        return schema::complete_distribution(executor, plan).await;
    }
    if has_triggers || has_code {
        schema::install_code(executor, &Vec::from_iter(ends.targets.iter().map(|target| target.group))).await?;
        schema::confirm_copies(executor).await?;
    }
    Ok(())
}
