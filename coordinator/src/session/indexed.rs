//! Runs a query through a global index.

use super::Session;
use super::dispatch::{Completion, Manner, Portal};
use super::prepare::Query;
use super::query::{Suspended, command_tag};
use howdah_common::error::SqlResult;

impl Session {
    /// Returns `None` if the index was of no use. Nothing has then happened that the client could notice.
    pub(super) async fn run_indexed(
        &mut self,
        query: &Query,
        portal: &Portal,
        manner: Manner,
    ) -> SqlResult<Option<Completion>> {
        let mut run = self.begin_run(query, portal, true).await?;
        let Some(held) = self.executor.run_indexed(&query.plan, &mut run, &portal.formats, manner.is_last).await?
        else {
            return Ok(None);
        };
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
