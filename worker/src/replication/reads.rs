//! Lets a standby run a read only if it has the schema that the read was planned for, and is as fresh as it asks.

use super::member::assignment;
use crate::Worker;
use anyhow::Context;
use howdah_proto::tasks::Task;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout};

/// The primary would have answered long before this.
const PATIENCE: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Freshness {
    known: parking_lot::Mutex<Known>,
    /// One question to the primary serves all the reads that came before it.
    asking: tokio::sync::Mutex<()>,
}

#[derive(Clone, Copy, Default)]
struct Known {
    /// Every commit that had been acknowledged by then has been replayed.
    as_of: Option<Instant>,
    /// So has every schema change up to this one.
    schema_version: u64,
}

impl Worker {
    pub(super) async fn await_freshness(&self, task: &Task) -> anyhow::Result<()> {
        let allowed = Duration::from_millis(task.staleness_milliseconds.context("that worker is a standby")?);
        let (arrived, planned) = (Instant::now(), task.schema_version.context("the read names no schema version")?);
        let known = *self.freshness.known.lock();
        if known.schema_version < planned || known.as_of.is_none_or(|as_of| arrived - as_of > allowed) {
            timeout(PATIENCE, self.catch_up(arrived, planned))
                .await
                .ok()
                .context("its standby is too far behind")??;
        }
        self.raise_schema_version(self.member.streamed_version.load(SeqCst));
        Ok(())
    }

    /// The change that led to `planned` was acknowledged before the read `arrived`.
    async fn catch_up(&self, arrived: Instant, planned: u64) -> anyhow::Result<()> {
        let _turn = self.freshness.asking.lock().await;
        let mut known = *self.freshness.known.lock();
        if known.as_of < Some(arrived) {
            let (asked, group) = (Instant::now(), self.member.group());
            let mut primary = self.cluster.replication_at(&group.address)?;
            let location = primary.locate(assignment(&group.name, &group)).await?.into_inner();
            while self.monitor.replayed().await? < location.position {
                sleep(POLL).await;
            }
            self.raise_schema_version(location.schema_version);
            known.as_of = Some(asked);
        }
        if known.schema_version < planned {
            // A database may have been dropped, and another made under its name.
            self.admin.prepared_databases().iter().for_each(|database| self.pool.disconnect(database));
            known.schema_version = planned;
        }
        *self.freshness.known.lock() = known;
        Ok(())
    }
}
