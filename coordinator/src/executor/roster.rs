//! Keeps a session's groups right while workers are added and removed.
//!
//! Whatever must reach every group first takes a shared lock at home, and only then looks which groups there are. They
//! change under the exclusive lock. So such work either commits before the change or sees it. `joining.sql` has the lock.

use super::work::fixed;
use super::{Call, Executor, Flight, Holding, Member, Origin, Work, faults};
use crate::link::LeaseId;
use howdah_catalog::RosterCommand;
use howdah_common::error::SqlResult;
use howdah_common::ids::GroupId;
use howdah_common::roster::Standing;
use howdah_proto::tasks::Task;
use std::sync::Arc;

/// A block leaves no snapshot behind, which a concurrent index build would wait for.
const HOLD_APART: [&str; 3] = [
    "BEGIN ISOLATION LEVEL READ COMMITTED",
    "SET LOCAL idle_in_transaction_session_timeout = 0",
    "DO 'BEGIN PERFORM howdah.hold_groups(true); END'",
];

impl Executor {
    /// Runs a call at home that begins with `howdah.hold_groups`. [`Executor::groups`] then holds until the commit.
    pub async fn hold_groups(&mut self, call: Call) -> SqlResult<()> {
        self.call(GroupId::HOME, call).await?;
        self.adopt_groups().await
    }

    /// The same for DDL that has no transaction, until the lease is closed. It keeps no connection to `template`.
    pub async fn hold_groups_apart(&mut self, template: Option<&str>) -> SqlResult<LeaseId> {
        let login = self.login.clone();
        if let Some(own) = template.filter(|&name| name == self.database_name()) {
            let other = if own == "postgres" { "template1" } else { "postgres" };
            self.login = format!("{other}\0{}", self.role).into();
        }
        let database = std::mem::take(&mut self.database);
        let lease = self.open_lease(GroupId::HOME, Holding::Apart);
        (self.login, self.database) = (login, database);
        let (lease, task) = (lease?, Task { statements: HOLD_APART.map(fixed).into(), ..Task::default() });
        let member = Member::new(lease, GroupId::HOME, Origin::InternalControl);
        self.send_task(&member, Box::new(task));
        let held = async {
            self.see_through(&mut Flight::of(vec![member])).await?;
            self.adopt_groups().await
        };
        held.await.map(|()| lease).inspect_err(|_| self.leases.close(lease))
    }

    async fn adopt_groups(&mut self) -> SqlResult<()> {
        self.catch_up().await?;
        if !self.coordinator.view().roster.is_closed {
            self.coordinator.catalog.change_roster(RosterCommand::Close).await?;
        }
        self.follow_groups();
        Ok(())
    }

    /// The statement's plan stays good, because a group that comes or goes has no shard.
    pub fn follow_groups(&mut self) {
        let now = self.coordinator.view();
        if !now.serving_groups().eq(self.planned.serving_groups()) {
            let planned = Arc::make_mut(&mut self.planned);
            planned.groups.extend(now.groups.clone());
            planned.roster = now.roster.clone();
        }
    }

    /// The statement goes on, and its transaction commits, without a group that it is about to release.
    pub fn leave_out(&mut self, group: GroupId) {
        Arc::make_mut(&mut self.planned).roster.standings.insert(group, Standing::Leaving);
    }

    /// The groups that can read for the transaction. One that has joined since its snapshot cannot.
    pub fn reading_groups(&self) -> Vec<GroupId> {
        let snapshot = self.transaction.snapshot.as_ref();
        self.planned.serving_groups().filter(|&group| snapshot.is_none_or(|then| then.is_serving(group))).collect()
    }

    /// Such a group only repeats what the transaction does at home. Its shards would see later commits.
    pub fn check_snapshot_covers(&self, works: &[Work]) -> SqlResult<()> {
        let Some(snapshot) = &self.transaction.snapshot else { return Ok(()) };
        let is_uncovered = |work: &Work| work.origin == Origin::Fragment && !snapshot.is_serving(work.group);
        if works.iter().any(is_uncovered) { Err(faults::overtaken()) } else { Ok(()) }
    }
}
