//! Deletes what has expired, and begins a backup if the newest point has lost something, as all later ones would have.

use super::RETRY_PAUSE;
use crate::Coordinator;
use anyhow::bail;
use howdah_backup::{Archive, Damage, retention, verify};
use howdah_catalog::BackupCommand;
use howdah_common::backups::{Moment, Policy};
use howdah_common::catalog::Catalog;
use howdah_common::roster::Standing;
use parking_lot::Mutex;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Besides after each backup, and each change of the settings.
const INTERVAL: Duration = Duration::from_hours(1);

pub struct Tender<'a> {
    coordinator: &'a Coordinator,
    last: Mutex<Option<Round>>,
}

#[derive(Clone)]
struct Round {
    ended: Instant,
    /// The newest complete backup at that time.
    backup: Moment,
    policy: Policy,
    loss: Option<Damage>,
}

impl<'a> Tender<'a> {
    pub fn new(coordinator: &'a Coordinator) -> Self {
        Tender { coordinator, last: Mutex::default() }
    }

    /// Fails for as long as the newest point cannot be restored.
    pub async fn tend(&self, catalog: Arc<Catalog>) -> anyhow::Result<()> {
        let (Some(policy), Some(backup)) = (&catalog.backups.policy, catalog.backups.finished) else { return Ok(()) };
        let interval = INTERVAL.min(policy.retention).max(RETRY_PAUSE);
        let is_fresh = |it: &Round| (it.backup, &it.policy) == (backup, policy) && it.ended.elapsed() < interval;
        let fresh = self.last.lock().clone().filter(is_fresh);
        let loss = match fresh {
            Some(round) => round.loss,
            None => {
                let loss = self.go_round(&catalog, policy).await?;
                *self.last.lock() =
                    Some(Round { ended: Instant::now(), backup, policy: policy.clone(), loss: loss.clone() });
                loss
            }
        };
        match loss {
            Some(damage) => bail!("{damage}, so no new point can be restored until the running backup is complete"),
            None => Ok(()),
        }
    }

    async fn go_round(&self, catalog: &Catalog, policy: &Policy) -> anyhow::Result<Option<Damage>> {
        let archive = Archive::open_own(&policy.store, catalog.backups.owner).await?;
        let removed = catalog.groups_that(|standing| *standing == Standing::Removed);
        let objects = retention::prune(&archive, policy.retention, &removed).await?;
        if objects > 0 {
            tracing::info!(objects, "deleted old backups");
        }
        let loss = verify::find_loss(&archive).await?;
        if loss.is_some() {
            self.coordinator.catalog.change_backups(BackupCommand::Begin { now: Moment::now() }).await?;
        }
        Ok(loss)
    }
}
