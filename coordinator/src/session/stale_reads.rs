//! Reads from a shard's replica or a group's standby, for a session that has said how stale they may be.
//!
//! Copies in different groups share no snapshot, so a read of several could see half a transaction there.

use super::Session;
use super::dispatch::{Manner, Portal, may_be_stale};
use crate::executor::{Execution, Place, Placed, Routed, Usage};
use howdah_common::error::{SqlError, SqlResult};
use howdah_common::jobs::{Goal, Piece};
use howdah_planner::plan::Access;

impl Session {
    /// Returns the number of rows, or `None` if the primary has to answer.
    pub(super) async fn read_stale(
        &mut self,
        routed: &Routed<'_>,
        run: &mut Execution<'_>,
        portal: &Portal,
        manner: Manner,
    ) -> SqlResult<Option<u64>> {
        let (executor, effects) = (&self.executor, run.effects);
        let staleness = executor.settings.replica_staleness()?;
        let Routed::Fragment(placed @ Placed { access: Access::Read, inputs: [], .. }) = routed else {
            return Ok(None);
        };
        let [place] = &placed.places[..] else { return Ok(None) };
        let has_effects = effects.opaque || effects.locks_rows || effects.uses_sequences || effects.settings.is_some();
        if has_effects || executor.in_transaction() || manner.limit > 0 || executor.isolation().fixes_snapshot() {
            return Ok(None);
        }

        if let Some(piece) = self.replica_for(place) {
            self.executor.allow_staleness(Some((piece.shard.group, piece.copy, staleness)));
            let outcome = self.relay_read(Placed::on_replica(placed.sql, &piece), run, portal, manner).await;
            self.executor.allow_staleness(None);
            // It is behind, down or being rebuilt, or it lacks the copies of the query's views and functions.
            let is_unfit =
                |error: &SqlError| matches!(error, SqlError::WorkerUnavailable { .. }) || may_be_stale(error);
            if !(outcome.as_ref().is_err_and(is_unfit) && self.executor.is_repeatable()) {
                return outcome.map(Some);
            }
            self.executor.quiesce().await;
        }
        if self.executor.begin_detour(place.group, staleness) {
            let same = Placed { places: placed.places.clone(), skipped: placed.skipped.clone(), ..*placed };
            let outcome = self.relay_read(same, run, portal, manner).await;
            if !self.executor.end_detour(outcome.as_ref().err()) {
                return outcome.map(Some);
            }
            self.executor.quiesce().await;
        }
        Ok(None)
    }

    /// Sessions are spread over the replicas of a shard.
    fn replica_for(&self, place: &Place) -> Option<Piece> {
        let ([shard], None) = (&place.shards[..], place.growth) else { return None };
        let (executor, catalog) = (&self.executor, self.executor.planned_catalog());
        let replicas = catalog.jobs.replicas.iter().filter(|replica| {
            replica.order.database == executor.database()
                && matches!(replica.order.goal, Goal::Replicate { shard: of, .. } if of == shard.id)
        });
        let pieces: Vec<_> = replicas.flat_map(|replica| &replica.pieces).collect();
        pieces.get(executor.leases.handle.number as usize % pieces.len().max(1)).map(|piece| **piece)
    }

    async fn relay_read(
        &mut self,
        placed: Placed<'_>,
        run: &mut Execution<'_>,
        portal: &Portal,
        manner: Manner,
    ) -> SqlResult<u64> {
        let mut rows = self.executor.start_step(Routed::Fragment(placed), run, &portal.formats, Usage::Relay).await?;
        self.pass_rows(&mut rows, portal, manner).await
    }
}
