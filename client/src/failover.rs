//! The admin calls that change a group's primary and standbys.

use crate::{Admin, Result};
use howdah_proto::failover::failover_client::FailoverClient;
use howdah_proto::failover::{RemoveStandbyRequest, Switched, SwitchoverRequest};

impl Admin {
    /// Makes a standby its group's primary, with no statement lost, and returns once it serves. A primary's name
    /// stands for the best of its standbys.
    pub async fn switchover(&self, worker: &str) -> Result<Switched> {
        self.promote(SwitchoverRequest { worker: worker.into(), accepts_data_loss: false }).await
    }

    /// As [`Admin::switchover`]. But if the primary is down, the standby is promoted even if it may lack commits.
    pub async fn switchover_accepting_data_loss(&self, worker: &str) -> Result<Switched> {
        self.promote(SwitchoverRequest { worker: worker.into(), accepts_data_loss: true }).await
    }

    /// Takes a standby out of its group. Its worker then exits.
    pub async fn remove_standby(&self, name: &str) -> Result<()> {
        FailoverClient::new(self.transport()).remove_standby(RemoveStandbyRequest { name: name.into() }).await?;
        Ok(())
    }

    async fn promote(&self, request: SwitchoverRequest) -> Result<Switched> {
        Ok(FailoverClient::new(self.transport()).switchover(request).await?.into_inner())
    }
}
