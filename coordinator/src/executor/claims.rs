//! A session's side of [`crate::pauses`].

use super::route::{Place, Placed, Routed};
use super::{Executor, faults};
use futures::{FutureExt, TryFutureExt};
use howdah_common::error::{Diagnostic, SqlError, SqlResult, SqlState};
use howdah_common::frame::backend;
use howdah_proto::tasks::shard_bit;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;
use tokio::time::timeout;

pub const EVERY_SHARD: u64 = u64::MAX;

impl Routed<'_> {
    /// The classes of shard that it may use. Those of later steps are not known yet.
    pub fn reach(&self) -> u64 {
        match self {
            Routed::Fragment(Placed { places, inputs: [], .. }) => places.iter().map(Place::mask).fold(0, |a, b| a | b),
            Routed::Rows { shards, .. } => shards.iter().fold(0, |mask, (shard, _)| mask | shard_bit(shard.id.0)),
            _ => EVERY_SHARD,
        }
    }
}

impl Executor {
    /// Waits out a cut-over of these shards, and keeps later ones away. If one has happened since the statement was
    /// planned, it fails, and the statement is to be tried again.
    pub async fn claim(&mut self, shards: u64) -> SqlResult<()> {
        // A snapshot that lasts would show no rows in a shard's new place.
        let is_fixed = self.transaction.is_open() && self.isolation().fixes_snapshot();
        let shards = if is_fixed { EVERY_SHARD } else { shards };
        if shards & !self.leases.handle.claims.load(Relaxed) == 0 {
            return Ok(());
        }
        if self.attempt.has_effects {
            self.leases.handle.claims.fetch_or(shards, SeqCst);
            return Ok(());
        }
        if !self.try_to_claim(shards) {
            Box::pin(self.await_claim(shards)).await?;
        }
        self.attempt.was_displaced = self.coordinator.pauses.version() > self.planned.schema_version;
        if self.attempt.was_displaced { Err(faults::overtaken()) } else { Ok(()) }
    }

    fn try_to_claim(&self, shards: u64) -> bool {
        let has_begun = self.transaction.first_group().is_some();
        self.coordinator.pauses.claim(&self.leases.handle, self.database, shards, has_begun)
    }

    async fn await_claim(&mut self, shards: u64) -> SqlResult<()> {
        let coordinator = self.coordinator.clone();
        loop {
            let lifted = coordinator.pauses.lifted.notified();
            if self.try_to_claim(shards) {
                return Ok(());
            }
            self.unless_interrupted(lifted.map(Ok)).await?;
        }
    }

    /// Waits while a transfer goes before DDL. A transaction that holds anything must not, since a cut-over would wait
    /// for it in turn.
    pub async fn yield_to_transfers(&mut self) -> SqlResult<()> {
        let (coordinator, database) = (self.coordinator.clone(), self.database);
        let holds_nothing = self.leases.handle.claims.load(Relaxed) == 0 && self.transaction.first_group().is_none();
        if !holds_nothing || !coordinator.pauses.hold_ddl(database) {
            return Ok(());
        }
        let notice = "waiting for a shard move that schema changes have made start again several times";
        Diagnostic::new("NOTICE", SqlState::OBJECT_IN_USE.0, notice).encode(backend::NOTICE, &mut self.client.unsent);
        self.client.flush().await?;
        let lifted = async {
            while let lifted = coordinator.pauses.lifted.notified()
                && coordinator.pauses.hold_ddl(database)
            {
                lifted.await;
            }
        };
        let timed_out = |_| SqlError::raised(SqlState::LOCK_NOT_AVAILABLE, "canceling statement due to lock timeout");
        let patience = self.settings.lock_timeout().unwrap_or(Duration::MAX);
        self.unless_interrupted(timeout(patience, lifted).map_err(timed_out)).await
    }

    /// A task of a coordinator that has missed a pause finds no table, though the table is there.
    pub async fn unless_shard_moved(&mut self, error: SqlError) -> SqlError {
        if !self.was_overtaken() || !error.is(SqlState::UNDEFINED_TABLE) {
            return error;
        }
        let caught_up = self.catch_up().await;
        let has_moved = caught_up.is_err()
            || self.coordinator.view().cut_overs(self.database) > self.planned.cut_overs(self.database);
        if has_moved { faults::overtaken() } else { error }
    }

    pub fn was_displaced(&self) -> bool {
        self.attempt.was_displaced
    }

    /// Does nothing while a transaction is open.
    pub fn release_claims(&self) {
        if !self.transaction.is_open() {
            self.leases.handle.claims.store(0, SeqCst);
        }
    }
}
