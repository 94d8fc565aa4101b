//! The waits that come before a primary's word can be relied on.

use super::{Door, PATIENCE};
use crate::Worker;
use anyhow::{Context, ensure};
use howdah_proto::tasks::Task;
use std::time::Duration;
use tokio::time::{sleep, timeout};

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(25);

impl Worker {
    pub(crate) async fn await_leave_to_run(&self, task: &Task) -> anyhow::Result<()> {
        if self.mandate.is_standby { self.await_freshness(task).await } else { self.confirm_primacy().await }
    }

    /// Returns once this worker is known to have been its group's primary at some time since the call.
    pub(crate) async fn confirm_primacy(&self) -> anyhow::Result<()> {
        let mandate = &self.mandate;
        let settled = mandate.wait_until(|mandate| mandate.is_serving() || mandate.door() == Door::Returning);
        timeout(PATIENCE, settled).await.ok().context("its primary has lost touch with a synchronous standby")?;
        ensure!(!mandate.is_standby && mandate.door() != Door::Returning, "that worker is not its primary");
        Ok(())
    }

    /// Returns once no failover can undo a commit that shows here now.
    pub(crate) async fn await_replication(&self) -> anyhow::Result<()> {
        if !self.mandate.has_standbys() {
            return Ok(());
        }
        let mut progress = self.monitor.progress().await?;
        let (position, mut pause) = (progress.flushed, FIRST_PAUSE);
        loop {
            let group = self.member.group();
            ensure!(group.term == self.mandate.term, "that worker is no longer its primary");
            let flushed = |label: String| progress.standbys.get(&label).map(|sender| sender.flushed);
            if group.awaited().all(|standby| flushed(standby.label()) >= Some(position)) {
                return Ok(());
            }
            sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
            progress = self.monitor.progress().await?;
        }
    }
}
