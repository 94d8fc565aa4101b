//! The coordinator's side of the SQL functions in `rebalancing.sql`.

use super::calls::{ask_home_json, unexpected};
use crate::controller::rebalance::{self, Wish};
use crate::executor::{Call, Executor, Origin};
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::{ColocationId, GroupId, JobId};
use howdah_common::jobs::Pace;
use howdah_proto::scaling::{State, Transfer};
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;

const ACTIVE_SQL_TRANSACTION: SqlState = SqlState("25001");

#[derive(Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
enum Order {
    Add { group: GroupId },
    Remove { group: GroupId },
    Mark { group: GroupId, is_draining: bool },
    Drain { group: GroupId, asked: Asked },
    Rebalance { asked: Asked },
    Wait,
    Stop,
}

/// What `howdah.rebalance_wish` returns.
#[derive(Deserialize)]
struct Asked {
    wish: Wish,
    colocation: Option<ColocationId>,
    parallelism: Option<i64>,
    bytes_per_second: Option<i64>,
    #[serde(default)]
    starts: bool,
}

impl Asked {
    fn wish(&self, executor: &Executor) -> Wish {
        Wish { only: self.colocation.map(|colocation| (executor.database(), colocation)), ..self.wish.clone() }
    }

    /// A number that is out of range becomes 0, which the catalog refuses.
    fn pace(&self) -> Pace {
        Pace {
            parallelism: self.parallelism.map_or(Pace::default().parallelism, |it| it.try_into().unwrap_or(0)),
            bytes_per_second: self.bytes_per_second.map(|it| it.try_into().unwrap_or(0)),
        }
    }
}

/// No rollback would undo what they do, and a move would wait for the transaction.
pub fn check_alone(executor: &Executor) -> SqlResult<()> {
    if executor.in_block() || !executor.transaction.has_only_read() {
        let message = "workers and the rebalancer cannot be managed inside a transaction block";
        return Err(SqlError::raised(ACTIVE_SQL_TRANSACTION, message));
    }
    Ok(())
}

/// Follows a statement that may have left orders. If it has, its transaction commits here.
pub async fn carry_out_orders(executor: &mut Executor) -> SqlResult<()> {
    let orders: Vec<Order> =
        ask_home_json(executor, Call::new(Origin::Planning, "SELECT howdah.take_orders()")).await?;
    if !orders.is_empty() {
        executor.commit().await?;
        executor.release_claims();
        executor.forbid_repetition();
        executor.transaction.open_implicitly();
    }
    for order in orders {
        carry_out(executor, order).await?;
    }
    Ok(())
}

async fn carry_out(executor: &mut Executor, order: Order) -> SqlResult<()> {
    let coordinator = &executor.coordinator().clone();
    match order {
        Order::Add { group } => executor.unless_interrupted(coordinator.await_join(group)).await,
        Order::Remove { group } => executor.unless_interrupted(coordinator.remove_group(group)).await,
        Order::Mark { group, is_draining } => {
            executor.unless_interrupted(coordinator.set_draining(group, is_draining)).await
        }
        Order::Drain { group, asked } => {
            let start = || coordinator.start_drain(group, asked.wish.strategy, asked.pace());
            while let Some(job) = executor.unless_interrupted(start()).await? {
                see_through(executor, job).await?;
            }
            Ok(())
        }
        Order::Rebalance { asked } => {
            let wish = asked.wish(executor);
            let plan = executor.unless_interrupted(coordinator.plan_rebalance(&wish)).await?;
            match coordinator.start_rebalance(&plan.moves, asked.pace()).await? {
                Some(job) => see_through(executor, job).await,
                None => Ok(()),
            }
        }
        Order::Wait => match rebalance::running_job(&*coordinator.catalog.refresh().await?) {
            Some(job) => executor.unless_interrupted(coordinator.await_job(job)).await.map(drop),
            None => Ok(()),
        },
        Order::Stop => match rebalance::running_job(&*coordinator.catalog.refresh().await?) {
            Some(job) => coordinator.stop_job(job).await,
            None => Err(SqlError::raised(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, "the rebalancer is not running")),
        },
    }
}

/// Cancelling the statement stops its job.
pub async fn see_through(executor: &mut Executor, job: JobId) -> SqlResult<()> {
    let coordinator = executor.coordinator().clone();
    let outcome = executor.unless_interrupted(coordinator.await_job(job)).await;
    if outcome.as_ref().is_err_and(|error| error.is(SqlState::QUERY_CANCELED)) {
        coordinator.stop_job(job).await?;
        // Its last cut-over may have been committing, and then the cancel has come too late.
        coordinator.settled_catalog().await?;
        return coordinator.await_job(job).await.or(outcome).map(drop);
    }
    outcome.map(drop)
}

/// The moves of a plan, or the job that was started for them.
pub async fn answer(executor: &mut Executor, asked: &str) -> SqlResult<Value> {
    let (asked, coordinator): (Asked, _) =
        (serde_json::from_str(asked).map_err(unexpected)?, executor.coordinator().clone());
    let wish = asked.wish(executor);
    let plan = executor.unless_interrupted(coordinator.plan_rebalance(&wish)).await?;
    if !asked.starts {
        return Ok(json!(plan.moves));
    }
    executor.begin_regardless();
    executor.forbid_repetition();
    Ok(json!(coordinator.start_rebalance(&plan.moves, asked.pace()).await?))
}

/// The rebalancer's latest job, in a list, with the names that Citus gives to states.
pub async fn status(executor: &Executor) -> SqlResult<Value> {
    let catalog = executor.coordinator().catalog.refresh().await?;
    let Some((id, job)) = rebalance::latest_job(&catalog) else { return Ok(json!([])) };
    let report = executor.coordinator().report_job(&catalog, id, job).await;
    let name = |state, done, failed| match state {
        State::Waiting => "runnable",
        State::Running => "running",
        State::Done => done,
        State::Stopped => "cancelled",
        State::Failed => failed,
    };
    let mut counts = BTreeMap::<_, usize>::new();
    report
        .transfers
        .iter()
        .for_each(|transfer| *counts.entry(name(transfer.state(), "done", "error")).or_default() += 1);
    let task = |it: &Transfer| {
        json!({
            "state": name(it.state(), "done", "error"),
            "shard": it.shard,
            "target": it.targets.first(),
            "phase": it.stage,
            "size": { "source": it.total_bytes, "target": it.copied_bytes },
            "message": it.problem,
        })
    };
    let tasks = report.transfers.iter().filter(|it| matches!(it.state(), State::Running | State::Failed)).map(task);
    Ok(json!([{
        "id": id,
        "state": name(report.state(), "finished", "failed"),
        "purpose": report.purpose,
        "moves": report.transfers.len(),
        "started": report.started,
        "details": { "task_state_counts": counts, "tasks": Vec::from_iter(tasks) },
    }]))
}
