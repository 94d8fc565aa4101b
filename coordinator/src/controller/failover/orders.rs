//! What an operator can ask of a group. Any coordinator records it, and the leader sees it through.

use crate::Coordinator;
use howdah_common::catalog::Catalog;
use howdah_common::error::{SqlError, SqlResult, SqlState, field};
use howdah_common::group::{Group, GroupChange, Transition};
use howdah_common::ids::GroupId;
use howdah_proto::failover::Switched;
use howdah_proto::tasks::Empty;
use std::sync::Arc;

fn refusal(message: String, hint: &str) -> SqlError {
    let error = SqlError::raised(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message);
    error.into_diagnostic().with(field::HINT, hint).into()
}

fn group_of(catalog: &Catalog, worker: &str) -> SqlResult<(GroupId, Group)> {
    let found = catalog.groups.iter().find(|(_, group)| group.members().any(|(name, _)| name == worker));
    let unknown =
        || SqlError::raised(SqlState::INVALID_PARAMETER_VALUE, format!("there is no worker named {worker:?}"));
    found.map(|(&id, group)| (id, group.clone())).ok_or_else(unknown)
}

fn check_not_switching(id: GroupId, group: &Group) -> SqlResult<()> {
    let Some(Transition::Switching { successor }) = &group.transition else { return Ok(()) };
    Err(refusal(format!("worker group {id} is switching over to {successor:?}"), "Try again afterwards."))
}

impl Coordinator {
    /// Returns once the new primary serves. The switchover goes on whatever becomes of the caller.
    pub async fn switch_over(&self, worker: &str, accepts_data_loss: bool) -> SqlResult<Switched> {
        let (id, before, successor) = loop {
            let (id, group) = group_of(&*self.catalog.refresh().await?, worker)?;
            check_not_switching(id, &group)?;
            let successor = self.choose_successor(id, &group, worker).await?;
            let primary = self.ask_member(id, &group, &group.name, &group.address).await;
            let is_safe = group.standbys[&successor].is_synchronous();
            let change = if is_safe && group.is_deposed() {
                break (id, group, successor);
            } else if is_safe || (!group.is_deposed() && primary.is_some_and(|report| report.is_healthy)) {
                GroupChange::BeginSwitch { successor: successor.clone() }
            } else if accepts_data_loss {
                GroupChange::Depose { successor: Some(successor.clone()) }
            } else {
                return Err(refusal(
                    format!("{:?} is down, and {successor:?} may lack commits that it has acknowledged", group.name),
                    "Start the primary again. If it is lost for good, accept the data loss.",
                ));
            };
            if self.catalog.change_group(id, group.revision, change).await? {
                break (id, group, successor);
            }
        };
        let has_ended = |catalog: &Arc<Catalog>| catalog.groups.get(&id).is_none_or(|group| group.transition.is_none());
        let ended = self.catalog.watch().wait_for(has_ended).await.ok().and_then(|it| it.groups.get(&id).cloned());
        let Some(after) = ended.filter(|after| after.name != before.name) else {
            return Err(refusal(
                format!("the switchover to {successor:?} was called off, and {:?} is still the primary", before.name),
                "Either a transaction stayed open for too long, or one of the two workers failed.",
            ));
        };
        self.ask_worker(id, |mut worker| async move { worker.list_databases(Empty {}).await }).await?;
        Ok(Switched { group: id.0, old_primary: before.name, new_primary: after.name })
    }

    /// A primary stands for the best of its standbys.
    async fn choose_successor(&self, id: GroupId, group: &Group, worker: &str) -> SqlResult<String> {
        let named = group.standbys.iter().filter(|(name, _)| worker == group.name || worker == *name);
        let rank = async |(name, standby): (&String, &howdah_common::group::Standby)| {
            let report = self.ask_member(id, group, name, &standby.address).await;
            report.filter(|report| report.is_healthy).map(|report| (standby.state, report.position, name.clone()))
        };
        let mut ranks = Vec::new();
        for standby in named {
            ranks.push(rank(standby).await);
        }
        ranks.into_iter().flatten().max().map(|(_, _, name)| name).ok_or_else(|| match group.has_standbys() {
            false => refusal(format!("{worker:?} has no standby"), "Start a worker with --standby in its group."),
            true if worker == group.name => refusal(format!("no standby of {worker:?} is up"), "Start one."),
            true => refusal(format!("{worker:?} is down, or has no copy of the data yet"), "Try again once it is up."),
        })
    }

    pub async fn remove_standby(&self, name: &str) -> SqlResult<GroupId> {
        loop {
            let (id, group) = group_of(&*self.catalog.refresh().await?, name)?;
            if group.name == name {
                return Err(refusal(format!("{name:?} is the primary of worker group {id}"), "Switch over first."));
            }
            check_not_switching(id, &group)?;
            if self.catalog.change_group(id, group.revision, GroupChange::Remove { name: name.into() }).await? {
                // If it does not hear this, it learns from its primary.
                if let Some(now) = self.catalog.current().groups.get(&id) {
                    self.ask_member(id, now, name, &group.standbys[name].address).await;
                }
                return Ok(id);
            }
        }
    }
}
