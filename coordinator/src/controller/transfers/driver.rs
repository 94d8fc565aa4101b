//! Sees one transfer through, or keeps one replica going.

use super::cut_over::{self, Attempts};
use super::ends::Ends;
use super::pausing::Pause;
use super::precedence::Precedence;
use crate::Coordinator;
use anyhow::Context;
use futures::future::try_join_all;
use howdah_catalog::jobs::Command;
use howdah_common::catalog::{Catalog, Distribution};
use howdah_common::ids::GroupId;
use howdah_common::jobs::{Goal, Transfer, TransferState};
use howdah_proto::pauses::Hold;
use howdah_proto::sync::{Keeping, Progress, Replica, Stage};
use howdah_proto::tasks::Empty;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

const POLL: Duration = Duration::from_millis(20);
/// For a replica that nobody waits for, and after an error.
const SLOW_POLL: Duration = Duration::from_millis(300);
/// A database can be renamed.
const NAME_LIFETIME: Duration = Duration::from_secs(2);
/// A race with DDL can look like a fault, but not again and again.
const MOST_FAULTS: u32 = 4;

#[derive(Debug, PartialEq)]
enum Step {
    Wait,
    CutOver,
    End(TransferState),
}

/// `faults` counts those of earlier rounds too.
fn next_step(transfer: &Transfer, targets: &[Progress], faults: u32) -> Step {
    match targets.iter().find(|target| target.is_at_fault) {
        _ if !transfer.is_pending() => Step::Wait,
        Some(target) if faults >= MOST_FAULTS => Step::End(TransferState::Failed(target.problem.clone())),
        _ if targets.iter().any(|target| target.stage() != Stage::Current) => Step::Wait,
        _ if matches!(transfer.order.goal, Goal::Replicate { .. }) => Step::End(TransferState::Done),
        _ => Step::CutOver,
    }
}

struct Driver {
    coordinator: Arc<Coordinator>,
    transfer: Transfer,
    bandwidth: Option<u64>,
    database: Option<(String, Instant)>,
    faults: u32,
    attempts: Attempts,
    /// Why it has not cut over, for those who watch it.
    hold_up: String,
    precedence: Precedence,
    ddl_pause: Option<Pause>,
}

pub async fn run(coordinator: Arc<Coordinator>, transfer: Transfer, bandwidth: Option<u64>, turn: Arc<Mutex<()>>) {
    let (database, faults, hold_up, precedence, ddl_pause) = Default::default();
    let attempts = Attempts::new(turn);
    let mut driver =
        Driver { coordinator, transfer, bandwidth, database, faults, attempts, hold_up, precedence, ddl_pause };
    loop {
        driver.order_ddl().await;
        match driver.advance().await {
            Ok(()) if driver.transfer.is_pending() => sleep(POLL).await,
            Ok(()) => sleep(SLOW_POLL).await,
            Err(error) => {
                driver.precedence.observe(None, Instant::now());
                tracing::debug!(transfer = %driver.transfer.id(), "a transfer is held up: {error:#}");
                sleep(SLOW_POLL).await;
            }
        }
    }
}

impl Driver {
    async fn advance(&mut self) -> anyhow::Result<()> {
        let catalog = self.coordinator.view();
        // After its cut-over it would take its new place for its source.
        if self.transfer.is_pending() && !catalog.jobs.is_pending(self.transfer.id()) {
            return Ok(());
        }
        let Some(mut ends) = self.ends(&catalog) else {
            return self.end(TransferState::Failed("its shard or its database no longer exists".into())).await;
        };
        let database = self.database_name().await?;
        let bytes_per_second = self.bandwidth.map(|all| (all / ends.targets.len() as u64).max(1));
        for target in &mut ends.targets {
            target.replica = Replica { database: database.clone(), bytes_per_second, ..target.replica.clone() };
        }
        let keep = ends.targets.iter().map(|target| async {
            let keeping = Keeping { replica: Some(target.replica.clone()), hold_up: self.hold_up.clone() };
            anyhow::Ok(self.coordinator.sync_client(target.group)?.keep(keeping).await?.into_inner())
        });
        let targets = try_join_all(keep).await?;
        self.precedence.observe(Some(&targets), Instant::now());
        if targets.iter().any(|target| target.is_at_fault) {
            self.faults += 1;
            sleep(SLOW_POLL * self.faults.min(100)).await;
        }
        match next_step(&self.transfer, &targets, self.faults) {
            Step::Wait => Ok(()),
            Step::End(state) => self.end(state).await,
            Step::CutOver => match self.attempts.make(&self.coordinator, &self.transfer, ends).await {
                Err(cut_over::Failure::Passing(cause)) => {
                    self.hold_up = cause;
                    Ok(())
                }
                Err(cut_over::Failure::Lasting(cause)) => self.end(TransferState::Failed(cause)).await,
                Ok(()) => Ok(()),
            },
        }
    }

    async fn order_ddl(&mut self) {
        if !self.transfer.is_pending() || !self.precedence.holds_ddl(Instant::now()) {
            self.ddl_pause = None;
        } else if self.ddl_pause.is_none() {
            tracing::info!(transfer = %self.transfer.id(), "DDL waits for a transfer that it has often set back");
            let mut pause = Pause::open(&self.coordinator, self.transfer.order.database, 0).await;
            self.ddl_pause = pause.hold(Hold::Ddl, Duration::ZERO).await.is_ok().then_some(pause);
        }
    }

    fn ends(&self, catalog: &Catalog) -> Option<Ends> {
        let order = &self.transfer.order;
        let is_copied = |table: &Distribution| matches!(table, Distribution::Sharded { colocation, .. } if *colocation == order.colocation);
        let has_use = self.transfer.is_pending() || catalog.database(order.database).tables.values().any(is_copied);
        Ends::of(&self.transfer, catalog).filter(|_| has_use)
    }

    async fn end(&self, state: TransferState) -> anyhow::Result<()> {
        // Its own cut-over makes a split's shard vanish, and may not be settled yet.
        let catalog = self.coordinator.catalog.refresh().await?;
        anyhow::ensure!(catalog.pending.is_none(), "a schema change is being committed");
        let command = match self.transfer.order.goal {
            Goal::Replicate { shard, on } if !self.transfer.is_pending() => Command::DropReplica { shard, group: on },
            _ => Command::End { transfer: self.transfer.id(), state },
        };
        Ok(self.coordinator.catalog.change_jobs(command).await.map(drop)?)
    }

    async fn database_name(&mut self) -> anyhow::Result<String> {
        if let Some((name, _)) = self.database.as_ref().filter(|(_, asked)| asked.elapsed() < NAME_LIFETIME) {
            return Ok(name.clone());
        }
        let ask =
            self.coordinator.ask_worker(GroupId::HOME, |mut home| async move { home.list_databases(Empty {}).await });
        let own = ask.await?.databases.into_iter().find(|database| database.id == self.transfer.order.database.0);
        Ok(self.database.insert((own.context("its database takes no connections")?.name, Instant::now())).0.clone())
    }
}
