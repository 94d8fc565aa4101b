//! Asks the catalogs on behalf of statements that take no snapshot in PostgreSQL.

use super::Session;
use crate::executor::{Call, Holding, Origin};
use howdah_common::error::SqlResult;
use howdah_common::ids::GroupId;
use howdah_common::quote;

impl Session {
    /// Evaluates an expression with the session's role and search path. NULL reads as empty.
    pub(super) async fn look_up(&mut self, group: GroupId, expression: &str, values: &[String]) -> SqlResult<String> {
        let call = |sql| values.iter().fold(Call::new(Origin::Planning, sql), Call::bind);
        let executor = &mut self.executor;
        let transaction = &mut executor.transaction;
        // The transaction's own connection would take its snapshot. Another sees the same names unless it has made some.
        let is_held = transaction.participant(group).is_some() && transaction.snapshot.is_none();
        let reply = if is_held && transaction.has_only_read() && !executor.has_temporary_objects() {
            let assign = |name| {
                format!("pg_catalog.set_config('{name}', {}, true)", quote::literal(executor.settings.value(name)))
            };
            let session = ["search_path", "role"].map(assign).join(", ");
            let sql = format!("WITH session AS MATERIALIZED (SELECT {session}) SELECT {expression} FROM session");
            executor.call_aside(Holding::Apart, group, call(sql)).await?
        } else {
            executor.call(group, call(format!("SELECT {expression}"))).await?
        };
        Ok(reply.value().to_owned())
    }
}
