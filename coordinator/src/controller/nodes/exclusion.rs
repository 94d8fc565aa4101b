//! The transaction that changes the set of groups, while DDL and writes to reference tables wait.

use crate::Coordinator;
use crate::executor::{Call, Executor};
use howdah_common::catalog::Change;
use howdah_common::error::SqlResult;
use howdah_common::ids::GroupId;
use howdah_common::roster::RosterChange;
use std::sync::Arc;
use std::time::Duration;

/// Clients queue behind each try, so the first is short. The last stays below `deadlock_timeout`.
const FIRST_PATIENCE: Duration = Duration::from_millis(50);
const LONGEST_PATIENCE: Duration = Duration::from_millis(800);

#[derive(Clone, Copy, PartialEq)]
pub enum Excluded {
    Ddl,
    DdlAndReferenceWrites,
}

/// Dropping it lets everything go on.
pub struct Exclusion {
    executor: Executor,
    patience: Duration,
    holds_ddl: bool,
}

impl Exclusion {
    /// It excludes nothing yet.
    pub async fn new(coordinator: &Arc<Coordinator>) -> SqlResult<Exclusion> {
        let executor = super::home_session(coordinator).await?;
        Ok(Exclusion { executor, patience: FIRST_PATIENCE, holds_ddl: false })
    }

    /// Excludes everything, unless it is already clear that the change will be refused.
    pub async fn for_change(coordinator: &Arc<Coordinator>, change: RosterChange) -> SqlResult<Exclusion> {
        coordinator.catalog.check_roster_change(change)?;
        let mut exclusion = Exclusion::new(coordinator).await?;
        while !exclusion.try_to_exclude(Excluded::DdlAndReferenceWrites).await? {}
        Ok(exclusion)
    }

    /// After a failure it has given the clients that queued behind it their turn.
    pub async fn try_to_exclude(&mut self, excluded: Excluded) -> SqlResult<bool> {
        let exclude = Call::internal("SELECT howdah.exclude($1, $2)").bind(excluded != Excluded::Ddl);
        self.begin();
        if self.executor.call(GroupId::HOME, exclude.bind(self.patience.as_millis())).await?.value() == "t" {
            (self.patience, self.holds_ddl) = (FIRST_PATIENCE, true);
            return Ok(true);
        }
        // A transaction that has written a reference table may be waiting to run DDL.
        if !self.holds_ddl || self.patience == LONGEST_PATIENCE {
            self.executor.roll_back().await;
            self.holds_ddl = false;
        }
        tokio::time::sleep(self.patience * 3).await;
        self.patience = LONGEST_PATIENCE.min(self.patience * 2);
        Ok(false)
    }

    /// Makes the commit depend on the PostgreSQL that serves the group at this moment.
    pub async fn include(&mut self, group: GroupId) -> SqlResult<()> {
        self.begin();
        self.executor.call(group, Call::internal("SELECT")).await.map(drop)
    }

    pub async fn commit(mut self, change: RosterChange) -> SqlResult<()> {
        self.executor.coordinator().settled_catalog().await?;
        self.begin();
        if let RosterChange::Release { group } = change {
            self.executor.leave_out(group);
        }
        self.executor.publish_schema_change(vec![Change::Roster(change)]).await
    }

    fn begin(&mut self) {
        self.executor.begin_statement();
        self.executor.begin_regardless();
        self.executor.transaction.open_implicitly();
    }
}
