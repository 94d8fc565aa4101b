//! Reads of one shard from a replica, for a session that has said how stale they may be.

use super::Session;
use super::dispatch::{Manner, Portal, may_be_stale};
use crate::executor::{Execution, Placed, Routed, Usage};
use howdah_common::error::{SqlError, SqlResult};
use howdah_common::jobs::Goal;
use howdah_planner::plan::Access;

impl Session {
    pub(super) fn may_be_served_stale(&self, run: &Execution<'_>, manner: Manner) -> bool {
        let executor = &self.executor;
        let effects = run.effects;
        let has_effects = effects.opaque || effects.locks_rows || effects.uses_sequences || effects.settings.is_some();
        !(has_effects || executor.in_transaction() || manner.limit > 0 || executor.isolation().fixes_snapshot())
    }

    /// Returns the number of rows, or `None` if the shard itself has to answer.
    pub(super) async fn read_replica(
        &mut self,
        routed: &Routed<'_>,
        run: &mut Execution<'_>,
        portal: &Portal,
        manner: Manner,
    ) -> SqlResult<Option<u64>> {
        let staleness = self.executor.settings.replica_staleness()?;
        let Routed::Fragment(Placed { sql, access: Access::Read, inputs: [], places, .. }) = routed else {
            return Ok(None);
        };
        let [place] = &places[..] else { return Ok(None) };
        let ([shard], None) = (&place.shards[..], place.growth) else { return Ok(None) };
        if !self.may_be_served_stale(run, manner) {
            return Ok(None);
        }

        let executor = &mut self.executor;
        let catalog = executor.planned_catalog();
        let replicas = catalog.jobs.replicas.iter().filter(|replica| {
            replica.order.database == executor.database()
                && matches!(replica.order.goal, Goal::Replicate { shard: of, .. } if of == shard.id)
        });
        let pieces: Vec<_> = replicas.flat_map(|replica| &replica.pieces).collect();
        let Some(piece) = pieces.get(executor.leases.handle.number as usize % pieces.len().max(1)) else {
            return Ok(None);
        };
        let on_replica = Routed::Fragment(Placed::on_replica(sql, piece));
        executor.allow_staleness(Some((piece.shard.group, piece.copy, staleness)));
        let started = executor.start_step(on_replica, run, &portal.formats, Usage::Relay).await;
        executor.allow_staleness(None);
        let outcome = match started {
            Ok(mut rows) => self.pass_rows(&mut rows, portal, manner).await,
            Err(error) => Err(error),
        };
        // It is behind, down or being rebuilt, or it lacks the copies of the views and functions that the query uses.
        let is_unfit = |error: &SqlError| matches!(error, SqlError::WorkerUnavailable { .. }) || may_be_stale(error);
        match outcome {
            Err(error) if is_unfit(&error) && self.executor.is_repeatable() => {
                self.executor.quiesce().await;
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }
}
