//! Ends a statement that has failed, and tells the client.

use super::Session;
use crate::executor::{Call, Holding, Origin};
use howdah_common::catalog::ShardSchema;
use howdah_common::error::{Diagnostic, SqlError, SqlResult, SqlState, field};
use howdah_common::ids::{GroupId, NamespaceId};

const SCHEMA_NAME: &str = "SELECT nspname FROM pg_catalog.pg_namespace WHERE oid OPERATOR(pg_catalog.=) $1";

/// The user's schema, if the error names a shard's.
fn sharded_schema(error: &Diagnostic) -> Option<NamespaceId> {
    let (_shard, schema) = error.get(field::SCHEMA)?.strip_prefix(ShardSchema::PREFIX)?.split_once('_')?;
    schema.parse().ok().map(NamespaceId)
}

impl Session {
    /// Returns an error that ends the session.
    pub(super) async fn report_error(&mut self, error: SqlError) -> SqlResult<()> {
        if self.executor.client.is_broken || error.is(SqlState::CRASH_SHUTDOWN) {
            return Err(error);
        }
        (self.just_bound, self.executor.client.held_from) = (None, None);
        self.executor.leases.changing_settings.clear();
        let scope = self.executor.scope();
        self.fail().await;
        let mut error = self.explain_unknown_statement(error).into_diagnostic();
        if let Some(schema) = sharded_schema(&error) {
            let known = scope.facts.lock().schema_name(schema).map(str::to_owned);
            // The statement may not have named the table, as when a foreign key cascades.
            error = match if known.is_some() { known } else { self.look_up_schema(schema).await } {
                Some(name) => error.with(field::SCHEMA, name),
                None => error.without(&[field::SCHEMA]),
            };
        }
        self.executor.client.send_error(error);
        Ok(())
    }

    /// The session's own connection may be in a failed transaction.
    async fn look_up_schema(&mut self, schema: NamespaceId) -> Option<String> {
        let call = Call::new(Origin::Planning, SCHEMA_NAME).bind(schema).staying_prepared();
        self.executor.call_aside(Holding::Apart, GroupId::HOME, call).await.ok()?.rows.pop()?.pop()?
    }
}
