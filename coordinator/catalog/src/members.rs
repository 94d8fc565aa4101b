//! Coordinators come and go.
//!
//! A request only records in the roster who is wanted and who is not. Whoever leads then brings Raft's membership into
//! line, so a change that a crash interrupts is finished by the next leader.

use crate::network::Message;
use crate::node::Served;
use crate::roster::RosterCommand;
use crate::state::{Command, Request};
use crate::{CatalogNode, RaftStatus};
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::CoordinatorId;
use openraft::async_runtime::WatchReceiver;
use openraft::{ChangeMembers, EmptyNode};
use std::collections::BTreeSet;
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// The bits of a session's number that name its coordinator must leave that number positive.
pub const MAX_COORDINATOR_ID: u64 = 127;
const MAX_COORDINATORS: usize = 7;
const TICK: Duration = Duration::from_millis(200);
const INQUIRY_INTERVAL: Duration = Duration::from_secs(2);
/// A change of membership waits for a quorum of both the old and the new voters.
const CHANGE_PATIENCE: Duration = Duration::from_secs(5);

impl CatalogNode {
    /// Adds one coordinator and then removes another. Returns when Raft has done both.
    pub async fn change_members(
        &self,
        added: Option<(CoordinatorId, String)>,
        removed: Option<CoordinatorId>,
    ) -> SqlResult<()> {
        self.check_change(added.as_ref(), removed).await?;
        if let Some((coordinator, address)) = added {
            self.change_roster(RosterCommand::Announce { coordinator, address }).await?;
            while !self.status().voters.contains(&coordinator) {
                if self.current().roster.former_coordinators.contains_key(&coordinator) {
                    return Err(unfit(format!("coordinator {coordinator} was removed before it could vote")));
                }
                sleep(TICK).await;
            }
        }
        if let Some(coordinator) = removed {
            self.change_roster(RosterCommand::ForgetCoordinator { coordinator }).await?;
            while !self.has_left(coordinator).await {
                sleep(TICK).await;
            }
        }
        Ok(())
    }

    async fn check_change(
        &self,
        added: Option<&(CoordinatorId, String)>,
        removed: Option<CoordinatorId>,
    ) -> SqlResult<()> {
        let former = self.refresh().await?.roster.former_coordinators.clone();
        let members = self.member_statuses().await;
        let is_member = |id| members.iter().any(|(member, ..)| *member == id);
        if let Some(id) = removed.filter(|id| !is_member(*id) && !former.contains_key(id)) {
            return Err(invalid(format!("there is no coordinator {id}")));
        }
        let staying = members.iter().filter(|(id, ..)| Some(*id) != removed && !former.contains_key(id));
        let mut answers: Vec<_> = staying.map(|(.., status)| status.is_some()).collect();
        match added {
            Some((id, _)) if Some(*id) == removed || former.contains_key(id) => {
                return Err(invalid(format!("the id {id} cannot be used again; give the new coordinator another")));
            }
            Some((id, address)) if members.iter().any(|(member, known, _)| member == id && known != address) => {
                return Err(invalid(format!("there is already a coordinator {id}, at another address")));
            }
            Some((id, address)) if !is_member(*id) => {
                self.check_newcomer(*id, address).await?;
                answers.push(true);
            }
            _ => {}
        }
        let (count, answering) = (answers.len(), answers.iter().filter(|answers| **answers).count());
        if !(1..=MAX_COORDINATORS).contains(&count) {
            return Err(invalid(format!("a cluster has 1 to {MAX_COORDINATORS} coordinators, not {count}")));
        } else if answering * 2 <= count {
            return Err(unfit(format!(
                "only {answering} of the {count} coordinators would answer, which is no quorum"
            )));
        }
        Ok(())
    }

    async fn check_newcomer(&self, id: CoordinatorId, address: &str) -> SqlResult<()> {
        match self.network.call_at::<RaftStatus>(address, id.0, Message::Status).await {
            Ok(status) if status.members.is_empty() => Ok(()),
            Ok(_) => Err(unfit(format!(
                "coordinator {id} belongs to a cluster; start it with --join and an empty directory"
            ))),
            Err(status) => Err(unfit(format!("cannot reach coordinator {id} at {address}: {}", status.message()))),
        }
    }

    /// The leader sends nothing more to one that has left, so that one has to ask.
    async fn has_left(&self, id: CoordinatorId) -> bool {
        let says_so = |status: &RaftStatus| status.departed.contains(&id);
        says_so(&self.status())
            || id.0 == *self.raft.node_id() && self.member_statuses().await.iter().flat_map(|it| &it.2).any(says_so)
    }

    /// Keeps this coordinator's address in the roster, and Raft's membership in line while it leads. Returns once it has
    /// been removed.
    pub async fn keep_membership(&self) {
        let id = CoordinatorId(*self.raft.node_id());
        let departure = async {
            while !self.has_left(id).await {
                sleep(INQUIRY_INTERVAL).await;
            }
        };
        let upkeep = async {
            loop {
                self.announce(id).await;
                if let Ok(Err(error)) = timeout(CHANGE_PATIENCE, self.follow_roster()).await {
                    tracing::debug!("cannot yet change the coordinators: {error}");
                }
                sleep(TICK).await;
            }
        };
        tokio::select! {
            () = departure => {}
            () = upkeep => {}
        }
    }

    /// While the others have a wrong address for it, it hears of no leader. So it tries each of them.
    async fn announce(&self, id: CoordinatorId) {
        let (catalog, members) = (self.current(), self.status().members);
        let Some((_, address)) = members.iter().find(|(member, _)| *member == id) else { return };
        if catalog.roster.coordinators.get(&id) == Some(address) || catalog.roster.former_coordinators.contains_key(&id)
        {
            return;
        }
        let command = Command::Roster(RosterCommand::Announce { coordinator: id, address: address.clone() });
        let request = Some(Request { id: rand::random(), command });
        for (member, _) in &members {
            if self.network.call::<Served>(member.0, Message::Serve(request.clone())).await.is_ok() {
                return;
            }
        }
    }

    /// Takes one step. A newcomer votes only once it has the log, so it never holds up a quorum.
    async fn follow_roster(&self) -> anyhow::Result<()> {
        let (metrics, catalog) = (self.raft.metrics().borrow_watched().clone(), self.current());
        let Some(replication) = metrics.replication.as_ref().filter(|_| metrics.state.is_leader()) else {
            return Ok(());
        };
        let (membership, roster) = (metrics.membership_config.membership(), &catalog.roster);
        let is_former = |id: &u64| roster.former_coordinators.contains_key(&CoordinatorId(*id));
        let has_log =
            |id: &u64| replication.get(id).is_some_and(|matched| matched >= metrics.membership_config.log_id());
        let (voters, learners) = (BTreeSet::from_iter(membership.voter_ids()), membership.non_write_voter_ids());
        let (unwanted, learners): (BTreeSet<_>, BTreeSet<_>) = learners.partition(is_former);
        let staying = voters.iter().copied().filter(|id| !is_former(id));
        let wanted: BTreeSet<_> = staying.chain(learners.into_iter().filter(has_log)).collect();
        let change = if let [_, next] = &membership.get_joint_config()[..] {
            ChangeMembers::ReplaceAllVoters(next.clone())
        } else if let Some(new) = roster.coordinators.keys().find(|id| membership.get_node(&id.0).is_none()) {
            ChangeMembers::AddNodes([(new.0, EmptyNode {})].into())
        } else if !unwanted.is_empty() {
            ChangeMembers::RemoveNodes(unwanted)
        } else if wanted != voters && !wanted.is_empty() {
            ChangeMembers::ReplaceAllVoters(wanted)
        } else {
            return Ok(());
        };
        tracing::info!(?change, "changing the coordinators");
        self.raft.change_membership(change, false).await?;
        Ok(())
    }
}

fn invalid(message: String) -> SqlError {
    SqlError::raised(SqlState::INVALID_PARAMETER_VALUE, message)
}

fn unfit(message: String) -> SqlError {
    SqlError::raised(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
}
