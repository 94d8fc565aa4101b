//! Reads of one group from a standby, for a session that has said how stale they may be.

use super::Session;
use super::dispatch::{Manner, Portal};
use crate::executor::{Execution, Placed, Routed, Usage};
use howdah_common::error::SqlResult;
use howdah_planner::plan::Access;

impl Session {
    /// Returns the number of rows, or `None` if the primary has to answer. Standbys of different groups share no
    /// snapshot, so a read of several could see half a transaction there.
    pub(super) async fn read_standby(
        &mut self,
        routed: &Routed<'_>,
        run: &mut Execution<'_>,
        portal: &Portal,
        manner: Manner,
    ) -> SqlResult<Option<u64>> {
        let Routed::Fragment(placed @ Placed { access: Access::Read, inputs: [], .. }) = routed else {
            return Ok(None);
        };
        let [place] = &placed.places[..] else { return Ok(None) };
        let staleness = self.executor.settings.replica_staleness()?;
        if !self.may_be_served_stale(run, manner) || !self.executor.begin_detour(place.group, staleness) {
            return Ok(None);
        }
        let placed = Placed { places: placed.places.clone(), skipped: placed.skipped.clone(), ..*placed };
        let outcome = match self.executor.start_step(Routed::Fragment(placed), run, &portal.formats, Usage::Relay).await
        {
            Ok(mut rows) => self.pass_rows(&mut rows, portal, manner).await,
            Err(error) => Err(error),
        };
        if self.executor.end_detour(outcome.as_ref().err()) {
            self.executor.quiesce().await;
            return Ok(None);
        }
        outcome.map(Some)
    }
}
