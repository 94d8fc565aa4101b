//! `WHERE CURRENT OF` on a distributed table.

use super::Session;
use crate::executor::{Place, Placed, Routed};
use howdah_common::catalog::Shard;
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_planner::plan::{Fragment, Step, Target};

const INVALID_CURSOR_NAME: SqlState = SqlState("34000");

pub fn only_shard(routed: &Routed) -> Option<Shard> {
    let Routed::Fragment(Placed { places, .. }) = routed else { return None };
    let [Place { shards, .. }] = &places[..] else { return None };
    if let [shard] = shards[..] { Some(shard) } else { None }
}

impl Session {
    /// Where a write through a cursor runs. `None` for any other step.
    pub(super) fn place_of_cursor(&self, step: &Step) -> SqlResult<Option<Place>> {
        let Step::Run(Fragment { target: Target::Cursor { colocation, name }, .. }) = step else { return Ok(None) };
        let Some(cursor) = self.cursors.get(name) else {
            return Err(SqlError::raised(INVALID_CURSOR_NAME, format!("cursor \"{name}\" does not exist")));
        };
        let colocation = self.executor.colocation(*colocation)?;
        match cursor.shard.filter(|shard| colocation.shards.contains(shard)) {
            Some(shard) => Ok(Some(Place { group: shard.group, shards: vec![shard] })),
            None => Err(SqlError::unsupported(
                format!("cursor \"{name}\" does not read one shard of this table"),
                "Filter the cursor on one shard key value, or write by the primary key.",
            )),
        }
    }
}
