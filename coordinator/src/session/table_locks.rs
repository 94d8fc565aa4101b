//! `LOCK TABLE`, which reaches the shards of the tables that it names or that its views read.
//!
//! It takes no snapshot, so that a transaction can have its locks first.

use super::Session;
use super::dispatch::{Manner, Portal};
use crate::executor::{Call, Origin};
use crate::schema;
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::GroupId;
use pg_query::protobuf::LockStmt;

const TABLES: &str =
    "howdah.lockable_tables(ARRAY(SELECT pg_catalog.to_regclass(pg_catalog.unnest($1::pg_catalog.text[]))))";
const STORES: &str = "howdah.counterpart_list($1)";
/// By the numbers that the parser gives them, from 1.
const MODES: [&str; 8] = [
    "ACCESS SHARE",
    "ROW SHARE",
    "ROW EXCLUSIVE",
    "SHARE UPDATE EXCLUSIVE",
    "SHARE",
    "SHARE ROW EXCLUSIVE",
    "EXCLUSIVE",
    "ACCESS EXCLUSIVE",
];

impl Session {
    pub(super) async fn lock_tables(&mut self, lock: &LockStmt, portal: &Portal) -> SqlResult<String> {
        self.require_explicit_block("LOCK TABLE")?;
        let tag = self.relay_home(Origin::ClientControl, portal, Manner::default()).await?;
        let tables = self.look_up(GroupId::HOME, TABLES, &[schema::listed_names(&lock.relations)]).await?;
        if tables.is_empty() {
            return Ok(tag);
        }
        let mode = MODES.get((lock.mode as usize).wrapping_sub(1)).unwrap_or(&MODES[7]);
        let waiting = if lock.nowait { "NOWAIT" } else { "" };
        let mut calls = Vec::new();
        for group in self.executor.groups() {
            let stores = self.look_up(group, STORES, std::slice::from_ref(&tables)).await?;
            if !stores.is_empty() {
                calls.push((
                    group,
                    Call::new(Origin::InternalControl, format!("LOCK {stores} IN {mode} MODE {waiting}")),
                ));
            }
        }
        match self.executor.call_each(calls).await {
            Err(error) if error.is(SqlState::INSUFFICIENT_PRIVILEGE) => Err(SqlError::unsupported(
                "a view can lock distributed tables only for a role that may lock them itself",
                "Grant that role the privilege on the view's tables.",
            )),
            outcome => outcome.map(|_| tag),
        }
    }
}
