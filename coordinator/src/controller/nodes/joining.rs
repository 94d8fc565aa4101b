//! Brings each joining group to the point where it is active, one at a time.
//!
//! The schema is first copied while DDL goes on, and thrown away if there was any. Only then is DDL made to wait for a
//! second copy. Writes to reference tables wait just while the last changes are fetched.

use super::exclusion::{Excluded, Exclusion};
use super::{address, patient_client, said, settling};
use crate::Coordinator;
use howdah_catalog::RosterCommand;
use howdah_common::catalog::Catalog;
use howdah_common::error::SqlResult;
use howdah_common::failpoint;
use howdah_common::ids::{GroupId, SchemaVersion};
use howdah_common::roster::{RosterChange, Standing};
use howdah_proto::joining::Copy;
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

const FIRST_DELAY: Duration = Duration::from_secs(1);
const LONGEST_DELAY: Duration = Duration::from_secs(30);
/// A worker registers a moment before it listens.
const START_UP_TIME: Duration = Duration::from_secs(10);

struct Candidate {
    due: Instant,
    delay: Duration,
    last_seen: Instant,
    was_overtaken: bool,
}

pub async fn run(coordinator: &Arc<Coordinator>) {
    let mut candidates = BTreeMap::new();
    loop {
        let groups = coordinator.groups_to_drive(|now| now.groups_that(|it| matches!(it, Standing::Joining(_)))).await;
        // A table that is being distributed has been altered at home for that time, which a dump would copy.
        if coordinator.catalog.current().jobs.pending().any(|transfer| transfer.order.goal.source().is_none()) {
            continue;
        }
        candidates.retain(|group, _| groups.contains(group));
        for group in groups {
            let now = Instant::now();
            let new = Candidate { due: now, delay: FIRST_DELAY, last_seen: now, was_overtaken: false };
            let candidate = candidates.entry(group).or_insert(new);
            if candidate.due <= now {
                candidate.take_turn(coordinator, group).await;
            }
        }
    }
}

impl Candidate {
    async fn take_turn(&mut self, coordinator: &Arc<Coordinator>, group: GroupId) {
        if !coordinator.is_up(group).await {
            if self.last_seen.elapsed() > START_UP_TIME {
                self.last_seen = Instant::now();
                fail(coordinator, group, "its worker does not answer".into()).await;
            }
            return;
        }
        let mut version = None;
        let outcome = tokio::select! {
            outcome = Box::pin(attempt(coordinator, group, self.was_overtaken, &mut version)) => outcome,
            _ = coordinator.catalog_when(|now| now.standing(group) == Some(&Standing::Removed)) => return,
        };
        self.last_seen = Instant::now();
        // DDL makes a copy fail in many ways.
        let now = coordinator.settled_catalog().await.ok().map(|catalog| catalog.plan_version);
        self.was_overtaken = version.zip(now).is_some_and(|(then, now)| then != now);
        match outcome {
            Ok(true) => {
                tracing::info!(%group, "a worker group has joined");
                // That is a schema change too, which would spoil the next group's copy.
                settling::await_unless_held_up(coordinator, group).await.ok();
            }
            Err(error) if !self.was_overtaken => {
                fail(coordinator, group, error.to_string()).await;
                (self.due, self.delay) = (Instant::now() + self.delay, LONGEST_DELAY.min(self.delay * 2));
            }
            Ok(false) | Err(_) => tracing::info!(%group, "the schema changed while it was being copied"),
        }
    }
}

async fn fail(coordinator: &Coordinator, group: GroupId, obstacle: String) {
    tracing::warn!(%group, "a worker group cannot join yet: {obstacle}");
    coordinator.catalog.change_roster(RosterCommand::FailCopy { group, obstacle }).await.ok();
}

/// Returns whether the group is active. `copied` is set to the version of the schema that it is given.
async fn attempt(
    coordinator: &Arc<Coordinator>,
    group: GroupId,
    holds_ddl: bool,
    copied: &mut Option<SchemaVersion>,
) -> SqlResult<bool> {
    let mut exclusion = Exclusion::new(coordinator).await?;
    while holds_ddl && !exclusion.try_to_exclude(Excluded::Ddl).await? {}
    let catalog = coordinator.settled_catalog().await?;
    let Some(Standing::Joining(join)) = catalog.standing(group) else { return Ok(catalog.is_serving(group)) };
    let (attempt, version) = (join.attempt + 1, *copied.insert(catalog.plan_version));
    let is_current = |now: &Catalog| now.plan_version == version;
    coordinator.catalog.change_roster(RosterCommand::BeginCopy { group, attempt }).await?;

    let (mut worker, home) = (patient_client(coordinator, group)?, address(&catalog, GroupId::HOME)?.into());
    let cluster = hex::encode(Sha256::digest(&catalog.cluster_key.0));
    let order = Copy { home, cluster, attempt, schema_version: catalog.schema_version.0, is_last: false };
    tokio::select! {
        copied = worker.copy_schema(order.clone()) => drop(copied.map_err(said)?),
        _ = coordinator.catalog_when(|now| !is_current(now)) => return Ok(false),
    }
    loop {
        worker.catch_up(order.clone()).await.map_err(said)?;
        failpoint::reach("coordinator-after-copy");
        let is_excluding = exclusion.try_to_exclude(Excluded::DdlAndReferenceWrites).await?;
        if !is_current(&*coordinator.settled_catalog().await?) {
            return Ok(false);
        } else if is_excluding {
            break;
        }
    }
    exclusion.include(group).await?;
    worker.catch_up(Copy { is_last: true, ..order }).await.map_err(said)?;
    exclusion.commit(RosterChange::Admit { group, attempt, version }).await.map(|()| true)
}
