//! Finds the row that `WHERE CURRENT OF` means in a distributed table.

use super::Session;
use super::prepare::Query;
use crate::executor::{Call, CurrentRow, Origin, Place, Placed, Routed, Shapes};
use howdah_common::catalog::Shard;
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::TableId;
use howdah_common::quote;
use howdah_planner::Statement;
use howdah_planner::plan::CurrentOf;

const INVALID_CURSOR_NAME: SqlState = SqlState("34000");
const INVALID_CURSOR_STATE: SqlState = SqlState("24000");

/// The hash of a row's key, and its `ctid`.
pub const ROW_ID_COLUMNS: usize = 2;

/// What a cursor is open on.
#[derive(Clone, Copy)]
pub enum Source {
    Shard(Shard),
    /// Locked rows of this table that were gathered. Each ends with the columns that identify it.
    Rows(TableId),
    Other,
}

impl Source {
    pub fn of(routed: &Routed) -> Source {
        match routed {
            Routed::Fragment(Placed { places, recheck: None, .. })
                if let [Place { shards, .. }] = &places[..]
                    && let [shard] = shards[..] =>
            {
                Source::Shard(shard)
            }
            _ => Source::Other,
        }
    }
}

impl Session {
    /// The query of a `DECLARE`, such that its rows can be written through the cursor wherever they are gathered.
    pub(super) async fn plan_with_row_ids(
        &mut self,
        query: &Query,
        declare: &Statement,
        parameter_types: &[u32],
    ) -> SqlResult<Option<(Query, TableId)>> {
        let Some(inner) = declare.inner().filter(|_| query.plan.effects.locks_rows) else { return Ok(None) };
        let planned =
            self.consult(parameter_types, |context| howdah_planner::plan_with_row_ids(&inner, context)).await?;
        Ok(planned.map(|(plan, table)| {
            (
                Query { plan, shapes: Shapes::default(), consulted: Default::default(), sequences: Default::default() },
                table,
            )
        }))
    }

    pub(super) async fn current_row(&mut self, current: &CurrentOf) -> SqlResult<CurrentRow> {
        let name = &current.cursor;
        let Some(cursor) = self.cursors.get(name) else {
            return Err(SqlError::raised(INVALID_CURSOR_NAME, format!("cursor \"{name}\" does not exist")));
        };
        let colocation = self.executor.colocation(current.colocation)?;
        match cursor.source {
            Source::Shard(shard) if colocation.shards.contains(&shard) => Ok(CurrentRow { shard, row: None }),
            Source::Rows(table) if table == current.table => {
                let again = Call::new(Origin::Planning, format!("FETCH RELATIVE 0 FROM {}", quote::identifier(name)));
                let reply = self.executor.call(cursor.group, again).await?;
                let identity = reply.rows.first().and_then(|row| match row.last_chunk::<ROW_ID_COLUMNS>()? {
                    [Some(hash), Some(row)] => Some((hash.parse().ok()?, row.clone())),
                    _ => None,
                });
                let astray =
                    || SqlError::raised(INVALID_CURSOR_STATE, format!("cursor \"{name}\" is not positioned on a row"));
                let (hash, row) = identity.ok_or_else(astray)?;
                Ok(CurrentRow { shard: *colocation.shard_for(hash), row: Some(row) })
            }
            _ => Err(SqlError::unsupported(
                format!("cursor \"{name}\" neither reads one shard of this table nor locks its rows alone"),
                "Declare the cursor FOR UPDATE OF this table.",
            )),
        }
    }
}
