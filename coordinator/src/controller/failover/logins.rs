//! Looks roles up while the home group changes its primary, or has none.

use crate::Coordinator;
use howdah_common::error::SqlResult;
use howdah_common::ids::GroupId;
use howdah_proto::tasks::worker_client::WorkerClient;
use howdah_proto::tasks::{FOR_STANDBY, Name, RoleReply};
use std::time::Duration;
use tokio::time::{sleep, timeout};

const POLL: Duration = Duration::from_millis(100);
const STANDBY_PATIENCE: Duration = Duration::from_secs(2);

impl Coordinator {
    /// For the calls that an operator needs to give the home group a primary. While it has none, a standby answers,
    /// though it may not have heard of the latest change of password.
    pub async fn role_in_emergency(&self, name: &str) -> SqlResult<Option<RoleReply>> {
        let from_standby = async {
            loop {
                sleep(POLL).await;
                if self.links.is_down(GroupId::HOME)
                    && let Some(role) = self.role_on_standby(name).await
                {
                    return role.exists.then_some(role);
                }
            }
        };
        tokio::select! {
            role = self.role(name) => role,
            role = from_standby => Ok(role),
        }
    }

    async fn role_on_standby(&self, name: &str) -> Option<RoleReply> {
        let catalog = self.catalog.current();
        let mut standbys: Vec<_> = catalog.groups.get(&GroupId::HOME)?.standbys.values().collect();
        standbys.sort_by_key(|standby| !standby.is_synchronous());
        for standby in standbys {
            let mut worker = WorkerClient::new(self.links.channel_at(GroupId::HOME, &standby.address).ok()?);
            let mut request = tonic::Request::new(Name { name: name.into() });
            request.metadata_mut().insert(FOR_STANDBY, GroupId::HOME.0.into());
            if let Ok(Ok(role)) = timeout(STANDBY_PATIENCE, worker.get_role(request)).await {
                return Some(role.into_inner());
            }
        }
        None
    }
}
