//! Adds, drains and removes worker groups. Any coordinator takes the requests, and Raft's leader does the long work.

mod databases;
mod exclusion;
mod joining;
mod leaving;
mod settling;

use crate::Coordinator;
use crate::executor::{Call, Executor};
use crate::registry::Inbound;
use exclusion::Exclusion;
use howdah_catalog::RosterCommand;
use howdah_common::catalog::Catalog;
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::GroupId;
use howdah_common::roster::{RosterChange, Standing};
use howdah_proto::joining::joining_client::JoiningClient;
use howdah_proto::tasks::Empty;
use std::sync::Arc;
use std::time::Duration;
use tonic::Status;
use tonic::transport::Channel;

/// How often a coordinator looks whether it leads, while a group is joining or leaving.
const TICK: Duration = Duration::from_millis(100);
/// A caller stops waiting for a join after this many failed copies. The leader goes on trying.
const TOLERATED_FAILURES: u64 = 3;

pub async fn run(coordinator: Arc<Coordinator>) {
    tokio::join!(
        joining::run(&coordinator),
        settling::run(&coordinator),
        leaving::run(&coordinator),
        wake_listeners(&coordinator)
    );
}

/// An idle session that listens has to do so in a new group too.
async fn wake_listeners(coordinator: &Coordinator) {
    let mut catalog = coordinator.catalog.watch();
    loop {
        let known = catalog.borrow_and_update().clone();
        if catalog.wait_for(|now| !now.serving_groups().eq(known.serving_groups())).await.is_err() {
            return;
        }
        coordinator.registry.sessions().iter().for_each(|session| session.send(Inbound::LinkLost));
    }
}

impl Coordinator {
    /// Returns once the group serves.
    pub async fn await_join(self: &Arc<Self>, group: GroupId) -> SqlResult<()> {
        let failures = |catalog: &Catalog| match catalog.standing(group) {
            Some(Standing::Joining(join)) => Some(join.failures),
            _ => None,
        };
        let limit = failures(&*self.catalog.refresh().await?).unwrap_or(0) + TOLERATED_FAILURES;
        let catalog = self.catalog_when(|now| failures(now).is_none_or(|failures| failures >= limit)).await;
        let cause = match catalog.standing(group) {
            Some(Standing::Active | Standing::Draining) => return settling::await_unless_held_up(self, group).await,
            Some(Standing::Joining(join)) => join.obstacle.clone().unwrap_or_default(),
            Some(Standing::Leaving | Standing::Removed) | None => "it has been removed".into(),
        };
        let message = format!("worker group {group} has not joined: {cause}");
        Err(SqlError::raised(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message))
    }

    pub async fn set_draining(self: &Arc<Self>, group: GroupId, is_draining: bool) -> SqlResult<()> {
        let wanted = if is_draining { Standing::Draining } else { Standing::Active };
        if self.catalog.refresh().await?.standing(group) == Some(&wanted) {
            return Ok(());
        }
        let change = RosterChange::Drain { group, is_draining };
        Exclusion::for_change(self, change).await?.commit(change).await
    }

    /// Returns once the group has been forgotten.
    pub async fn remove_group(self: &Arc<Self>, group: GroupId) -> SqlResult<()> {
        match self.catalog.refresh().await?.standing(group) {
            Some(Standing::Joining(_)) => self.catalog.change_roster(RosterCommand::Forget { group }).await?,
            Some(Standing::Leaving) => {}
            _ => {
                self.check_databases_in(group).await?;
                let is_up = self.is_up(group).await;
                let mut exclusion = Exclusion::for_change(self, RosterChange::Release { group }).await?;
                // It learns the new version, and so refuses a coordinator that would still read its reference tables.
                if is_up {
                    exclusion.include(group).await?;
                }
                exclusion.commit(RosterChange::Release { group }).await?;
            }
        }
        self.catalog_when(|now| now.standing(group) == Some(&Standing::Removed)).await;
        Ok(())
    }

    async fn is_up(&self, group: GroupId) -> bool {
        let replies = self.ask_each(vec![group], |mut worker| async move { worker.inspect(Empty {}).await }).await;
        replies.iter().all(|(_, health)| health.is_some())
    }

    pub async fn catalog_when(&self, is_wanted: impl Fn(&Catalog) -> bool) -> Arc<Catalog> {
        let found = self.catalog.watch().wait_for(|now| is_wanted(now)).await.map(|now| now.clone());
        found.unwrap_or_else(|_| self.catalog.current())
    }

    /// Returns the groups that `choose` finds, once there are any and this coordinator leads.
    async fn groups_to_drive(&self, choose: fn(&Catalog) -> Vec<GroupId>) -> Vec<GroupId> {
        loop {
            tokio::time::sleep(TICK).await;
            let catalog = self.catalog_when(|now| !choose(now).is_empty()).await;
            if self.catalog.status().leader == Some(self.id) {
                return choose(&catalog);
            }
        }
    }
}

/// For what all databases share.
async fn home_session(coordinator: &Arc<Coordinator>) -> SqlResult<Executor> {
    let databases = coordinator.database_names().await?.into_iter();
    // A session in a template would keep databases from being made.
    let (id, name) = databases.min_by_key(|(_, name)| (name != "postgres", name == "template1")).unwrap_or_default();
    Ok(Executor::own(coordinator.clone(), id, &name))
}

/// A session that lasted would keep its database from being dropped.
async fn ask_home(coordinator: &Arc<Coordinator>, call: Call) -> SqlResult<String> {
    let mut executor = home_session(coordinator).await?;
    executor.begin_statement();
    executor.begin_regardless();
    Ok(executor.call(GroupId::HOME, call).await?.value().into())
}

fn address(catalog: &Catalog, group: GroupId) -> SqlResult<&str> {
    let gone = || SqlError::WorkerUnavailable { group, cause: "it has been removed".into() };
    Ok(&catalog.groups.get(&group).ok_or_else(gone)?.address)
}

/// Its calls have no deadline.
fn patient_client(coordinator: &Coordinator, group: GroupId) -> SqlResult<JoiningClient<Channel>> {
    let endpoint = coordinator.identity.endpoint(address(&coordinator.catalog.current(), group)?);
    let endpoint = endpoint.map_err(|error| SqlError::WorkerUnavailable { group, cause: format!("{error:#}") })?;
    Ok(JoiningClient::new(endpoint.connect_lazy()))
}

fn said(status: Status) -> SqlError {
    SqlError::raised(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, status.message())
}
