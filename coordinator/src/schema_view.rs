//! Keeps a coordinator's view of the schema as new as its workers'.
//!
//! The home group's decision row settles a schema change, and Raft only records the outcome. So a coordinator that
//! meets a pending change can learn the outcome and go on, even with no quorum.

use crate::Coordinator;
use howdah_common::catalog::{Catalog, PendingChange};
use howdah_common::error::SqlResult;
use howdah_common::ids::{GroupId, SchemaVersion};
use howdah_proto::tasks::{PreparedName, Resolution};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;

/// How long a follower is given to hear what the leader has committed, before it asks.
const REPLICATION_LAG: Duration = Duration::from_millis(200);
/// How long a pending change is left to its own coordinator. Asking for its outcome aborts it.
const COMMIT_TIME: Duration = Duration::from_secs(5);

/// A schema change whose outcome is known here, but not yet to Raft.
pub struct Settled {
    version: SchemaVersion,
    committed: bool,
    /// Raft's catalog when it was last looked at, and the same with the outcome.
    views: Option<[Arc<Catalog>; 2]>,
}

impl Coordinator {
    pub fn view(&self) -> Arc<Catalog> {
        let replicated = self.catalog.current();
        let mut settled = self.settled_here.lock();
        let Some(Settled { version, committed, views }) =
            settled.as_mut().filter(|it| it.version > replicated.schema_version)
        else {
            return replicated;
        };
        // Raft may have taken other commands meanwhile, such as one that makes a co-location.
        views.take_if(|[known, _]| !Arc::ptr_eq(known, &replicated));
        let with_outcome = || {
            let mut catalog = Catalog::clone(&replicated);
            catalog.settle(*version, *committed);
            [replicated.clone(), Arc::new(catalog)]
        };
        views.get_or_insert_with(with_outcome)[1].clone()
    }

    /// Returns once the view has a version that some worker has reached.
    pub async fn reach(&self, version: SchemaVersion) -> SqlResult<()> {
        if self.view().schema_version >= version {
            return Ok(());
        }
        let pending = |catalog: &Catalog| catalog.pending.clone().filter(|pending| pending.version == version);
        let is_known = |catalog: &Arc<Catalog>| catalog.schema_version >= version || pending(catalog).is_some();
        if timeout(REPLICATION_LAG, self.catalog.watch().wait_for(is_known)).await.is_err() {
            self.catalog.refresh().await?;
        }
        if let Some(pending) = pending(&self.catalog.current()) {
            self.settle_here(version, self.outcome_of(&pending).await?);
        }
        Ok(())
    }

    /// Asks a transaction's decider. One that has not committed then never can.
    pub async fn resolve(&self, decider: GroupId, prepared_name: &str) -> SqlResult<Resolution> {
        let name = PreparedName { name: prepared_name.into() };
        self.ask_worker(decider, |mut worker| async move { worker.resolve(name).await }).await
    }

    /// The answer counts only if the change is still pending here afterwards.
    async fn outcome_of(&self, pending: &PendingChange) -> SqlResult<bool> {
        let resolution = self.resolve(GroupId::HOME, &pending.prepared_name).await?;
        // After a later change the decision row may have been forgotten. But then Raft has the outcome.
        if !resolution.committed && resolution.schema_version > pending.version.0 {
            self.catalog.refresh().await?;
        }
        Ok(resolution.committed)
    }

    pub async fn settle(&self, version: SchemaVersion, committed: bool) -> SqlResult<()> {
        self.settle_here(version, committed);
        self.catalog.settle(version, committed).await
    }

    fn settle_here(&self, version: SchemaVersion, committed: bool) {
        let mut settled = self.settled_here.lock();
        settled.take_if(|known| known.version < version);
        settled.get_or_insert(Settled { version, committed, views: None });
    }

    /// A catalog with every schema change that has committed at home.
    pub async fn settled_catalog(&self) -> SqlResult<Arc<Catalog>> {
        if let Some(pending) = &self.catalog.refresh().await?.pending {
            self.await_settlement(pending).await?;
        }
        Ok(self.catalog.current())
    }

    /// Waits for a pending change to end, and ends it if its own coordinator does not.
    pub async fn await_settlement(&self, pending: &PendingChange) -> SqlResult<()> {
        let is_settled = |catalog: &Arc<Catalog>| catalog.schema_version >= pending.version;
        if timeout(COMMIT_TIME, self.catalog.watch().wait_for(is_settled)).await.is_ok() {
            return Ok(());
        }
        self.settle(pending.version, self.outcome_of(pending).await?).await
    }
}

pub async fn settle_abandoned_changes(coordinator: Arc<Coordinator>) {
    let mut catalog = coordinator.catalog.watch();
    while let Ok(Some(pending)) = catalog.wait_for(|now| now.pending.is_some()).await.map(|now| now.pending.clone()) {
        if let Err(error) = coordinator.await_settlement(&pending).await {
            tracing::warn!(version = %pending.version, "cannot yet settle a schema change: {error}");
        }
    }
}
