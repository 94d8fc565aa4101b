//! Backups and restore points. Every call needs a superuser.
//!
//! Times are text in RFC 3339, in UTC and to the microsecond, so they sort as text.

use crate::transport::{self, Transport};
use crate::{Error, Result};
use howdah_proto::backups::backups_client::BackupsClient;
pub use howdah_proto::backups::{
    BackupStatus, Damage, GroupStatus, Keys, PointKind, Policy, RestorePoint, Store, Verification,
};
use howdah_proto::backups::{
    CreateRestorePointRequest, ListRequest, StartRequest, StatusRequest, StopRequest, VerifyRequest,
};
use howdah_proto::query::MESSAGE_LIMIT;
use std::time::{Duration, Instant};

const FIRST_POLL: Duration = Duration::from_millis(200);
const LONGEST_POLL: Duration = Duration::from_secs(2);
/// Longer than a failover or a restart takes.
const PROBLEM_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Backups(BackupsClient<Transport>);

impl Backups {
    /// Connects as [`Admin::connect`](crate::Admin::connect) does.
    pub async fn connect(url: &str) -> Result<Self> {
        let client = |transport| BackupsClient::new(transport).max_decoding_message_size(MESSAGE_LIMIT);
        transport::connect(url, async |transport| Ok(Backups(client(transport)))).await
    }

    /// Turns backups on, or changes what `policy` has. A new store gets a backup at once.
    pub async fn configure(&self, policy: Policy) -> Result<BackupStatus> {
        Ok(self.0.clone().configure(policy).await?.into_inner())
    }

    /// Turns backups off. Nothing is deleted from the store.
    pub async fn stop(&self) -> Result<()> {
        self.0.clone().stop(StopRequest {}).await?;
        Ok(())
    }

    pub async fn status(&self) -> Result<BackupStatus> {
        Ok(self.0.clone().status(StatusRequest {}).await?.into_inner())
    }

    /// Begins a backup unless one is running, and returns its name.
    pub async fn start(&self) -> Result<String> {
        Ok(self.0.clone().start(StartRequest {}).await?.into_inner().backup)
    }

    /// Waits until a backup is complete. After a minute of problems and no progress it fails, but the cluster tries on.
    pub async fn wait(&self, backup: &str, mut watch: impl FnMut(&BackupStatus)) -> Result<()> {
        let (mut pause, mut last_well, mut copied) = (FIRST_POLL, Instant::now(), 0u64);
        loop {
            let status = self.status().await?;
            watch(&status);
            if status.policy.is_none() {
                return Err(Error::Backup("backups have been turned off".into()));
            }
            if status.newest_backup.as_deref() >= Some(backup) {
                return Ok(());
            }
            let now_copied: u64 = status.groups.iter().filter_map(|group| group.copied_bytes).sum();
            if status.problems.is_empty() || now_copied > copied {
                (last_well, copied) = (Instant::now(), now_copied.max(copied));
            } else if last_well.elapsed() > PROBLEM_PATIENCE {
                return Err(Error::Backup(status.problems.join("; ")));
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_POLL.min(pause.mul_f32(1.2));
        }
    }

    /// Returns once the point is in the store with all that it needs.
    pub async fn create_restore_point(&self, name: &str) -> Result<RestorePoint> {
        Ok(self.0.clone().create_restore_point(CreateRestorePointRequest { name: name.into() }).await?.into_inner())
    }

    /// Oldest first. Each complete backup is one of them.
    pub async fn restore_points(&self) -> Result<Vec<RestorePoint>> {
        Ok(self.0.clone().list(ListRequest {}).await?.into_inner().points)
    }

    /// Reads every object that one restore point needs, or that any does.
    pub async fn verify(&self, point: Option<&str>) -> Result<Verification> {
        Ok(self.0.clone().verify(VerifyRequest { point: point.map(Into::into) }).await?.into_inner())
    }
}
