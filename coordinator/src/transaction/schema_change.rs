//! A transaction that changes the schema commits in every group, so each of them learns the new version.

use super::Wrote;
use crate::executor::Executor;
use howdah_common::catalog::{Change, only_rearrange};
use howdah_common::error::{SqlError, SqlResult};
use howdah_common::failpoint;
use howdah_common::ids::GroupId;

impl Executor {
    /// Makes the transaction a schema change. It alone sees `changes` until it commits.
    pub fn change_schema(&mut self, changes: Vec<Change>) {
        self.transaction.changes.get_or_insert_default().extend(changes);
        self.transaction.has_own_names = true;
        self.forget_names();
    }

    /// For a change that has already been made, outside any transaction.
    pub async fn publish_schema_change(&mut self, changes: Vec<Change>) -> SqlResult<()> {
        self.transaction.open_implicitly();
        self.change_schema(changes);
        self.commit().await
    }

    pub(super) async fn commit_schema_change(&mut self) -> SqlResult<()> {
        let absent: Vec<_> = self.groups().into_iter().filter(|&group| !self.transaction.is_briefed(group)).collect();
        self.brief_now(absent).await?;
        for participant in &mut self.transaction.participants {
            (participant.wrote, participant.shards) = (Wrote::Yes, u64::MAX);
        }
        let changes = self.transaction.changes.clone().unwrap_or_default();
        if !only_rearrange(&changes) {
            self.run_deferred_constraints().await?;
            crate::schema::confirm_copies(self).await?;
        }

        let (coordinator, mut decision) = (self.coordinator.clone(), self.decision(GroupId::HOME));
        let version = loop {
            match coordinator.catalog.propose(&decision.name, changes.clone()).await? {
                Ok(version) => break version,
                Err(earlier) => coordinator.await_settlement(&earlier).await?,
            }
        };
        failpoint::reach("coordinator-after-propose");
        decision.version = Some(version);
        let writers = self.take_writers();
        let outcome = self.commit_together(writers, &decision).await;
        failpoint::reach("coordinator-before-settle");
        // Whatever is left unsettled here, any coordinator settles later from the decision row.
        if !matches!(outcome, Err(SqlError::CommitUnknown(_)))
            && let Err(error) = coordinator.settle(version, outcome.is_ok()).await
        {
            tracing::warn!(%version, "cannot yet record the outcome of a schema change: {error}");
        }
        outcome
    }
}
