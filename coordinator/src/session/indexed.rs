//! Runs a query whose result is held back: through a global index, or with a stock of sequence values for its code.

use super::Session;
use super::dispatch::{Completion, Manner, Portal};
use super::prepare::Query;
use super::query::{Suspended, command_tag};
use howdah_common::error::SqlResult;
use howdah_planner::indexed::Indexed;

impl Session {
    /// Returns `None` if the index was of no use. Nothing has then happened that the client could notice.
    pub(super) async fn run_indexed(
        &mut self,
        query: &Query,
        portal: &Portal,
        manner: Manner,
    ) -> SqlResult<Option<Completion>> {
        let mut run = self.begin_run(query, portal, true).await?;
        let (plan, executor, formats) = (&query.plan, &mut self.executor, &portal.formats);
        let held = if plan.effects.code.draws && !matches!(plan.indexed.as_deref(), Some(Indexed::Upsert(_))) {
            Box::pin(executor.run_stocked(plan, &query.sequences, &mut run, formats, manner.is_last)).await?
        } else {
            executor.run_indexed(plan, &mut run, formats, manner.is_last).await?
        };
        let Some(held) = held else { return Ok(None) };
        self.end_query(query, portal).await?;
        if let Some(columns) = &portal.prepared.columns {
            if manner.limit > 0 {
                return Box::pin(self.resume(Suspended::held(query.plan.command, held.rows), portal, manner.limit))
                    .await
                    .map(Some);
            } else if manner.describes {
                columns.encode(&portal.formats, &mut self.executor.client().unsent);
            }
        }
        self.executor.client().forward(&held.rows).await?;
        Ok(Some(Completion::Tag(command_tag(query.plan.command, held.count))))
    }
}
