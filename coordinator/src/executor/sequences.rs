//! Draws from the home group's sequences for rows that are stored elsewhere.
//!
//! PostgreSQL logs a sequence some values ahead, and flushes that record only with a later commit. A commit in another
//! group flushes nothing at home, so a crash there could give out a stored value again unless its draw is *secured*.

use super::{Call, Executor, Flight, Holding, Member, Origin, Reply, fixed};
use bytes::Bytes;
use howdah_common::error::SqlResult;
use howdah_common::ids::GroupId;
use howdah_common::quote;
use howdah_proto::tasks::{Statement, Task};
use std::ops::RangeInclusive;

/// PostgreSQL plans [`DRAW`] anew for each short array.
const DRAW_ONE: &str = "SELECT pg_catalog.nextval($1::pg_catalog.regclass)";
const DRAW: &str = "SELECT pg_catalog.nextval(id) FROM pg_catalog.unnest($1::pg_catalog.regclass[]) id";
const SECURE: &str = "SELECT * FROM howdah.secure_draws($1, $2)";

/// The values that a reply of [`SECURE`] covers.
fn secured(reply: &Reply) -> Option<RangeInclusive<i64>> {
    let [Some(behind), Some(ahead)] = &reply.rows.first()?[..] else { return None };
    let (behind, ahead): (i64, i64) = (behind.parse().ok()?, ahead.parse().ok()?);
    Some(behind.min(ahead)..=behind.max(ahead))
}

impl Executor {
    pub(super) async fn draw(&mut self, sequences: &[u32]) -> SqlResult<Vec<Bytes>> {
        let call = match sequences {
            [] => return Ok(Vec::new()),
            [only] => Call::new(Origin::Aside, DRAW_ONE).bind(only),
            _ => {
                let ids: Vec<_> = sequences.iter().map(u32::to_string).collect();
                Call::new(Origin::Aside, DRAW).bind(quote::array(ids.iter().map(|id| Some(id.as_str()))))
            }
        };
        let reply = self.call(GroupId::HOME, call.staying_prepared()).await?;
        let values: Vec<_> = reply.rows.into_iter().flatten().flatten().collect();
        let scope = self.scope();
        let is_secured = |(sequence, value): &(&u32, &String)| {
            let known = scope.secured_draws.lock().get(sequence).cloned();
            known.zip(value.parse::<i64>().ok()).is_some_and(|(known, value)| known.contains(&value))
        };
        // One call secures them all.
        if let Some((&sequence, _)) = sequences.iter().zip(&values).find(|drawn| !is_secured(drawn))
            && let Some(covered) = Box::pin(self.secure(sequence)).await?
        {
            scope.secured_draws.lock().insert(sequence, covered);
        }
        Ok(values.into_iter().map(Bytes::from).collect())
    }

    /// Follows a statement that may have drawn values in the home group by itself.
    pub async fn secure_draws(&mut self) -> SqlResult<()> {
        if !self.planned_catalog().database(self.database).tables.is_empty() {
            self.secure(0).await?;
        }
        Ok(())
    }

    async fn secure(&mut self, sequence: u32) -> SqlResult<Option<RangeInclusive<i64>>> {
        if self.has_written_at_home() {
            return Ok(None);
        }
        let call = Call::internal(SECURE).bind(&self.planned.cluster_key.0).bind(sequence).staying_prepared();
        let quiet = |sql| Statement { quiet: true, ..fixed(sql) };
        let mut statements = call.into_work(GroupId::HOME).statements;
        statements.insert(0, quiet("BEGIN ISOLATION LEVEL READ COMMITTED"));
        statements.push(quiet("COMMIT"));
        let member = Member::new(self.open_lease(GroupId::HOME, Holding::Apart)?, GroupId::HOME, Origin::Planning);
        self.send_task(&member, Box::new(Task { statements, release: true, ..Task::default() }));
        Ok(self.collect(Flight::of(vec![member])).await?.first().and_then(secured))
    }
}
