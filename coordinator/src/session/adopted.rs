//! Statements that a function or a `DO` block has prepared. They live on the session's connection at home.

use super::Session;
use super::named::Named;
use crate::executor::{Call, Origin};
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::GroupId;
use howdah_common::quote;
use pg_query::NodeEnum;
use std::collections::BTreeMap;

const LIST: &str = "SELECT name, howdah.as_given(statement) FROM pg_catalog.pg_prepared_statement() WHERE from_sql";

impl Session {
    /// Precedes a use of this name, unless the client itself has prepared it. An empty one stands for all.
    pub(super) async fn adopt_statements(&mut self, name: &str) -> SqlResult<()> {
        let is_own = !name.is_empty() && self.statements.get(name).is_some_and(|named| !named.is_adopted);
        if is_own || !self.executor.leases.has_dirtied(GroupId::HOME) {
            return Ok(());
        }
        let rows = self.executor.call(GroupId::HOME, Call::new(Origin::Planning, LIST).staying_prepared()).await?.rows;
        let found: BTreeMap<_, _> =
            rows.iter().filter_map(|row| row.first()?.clone().zip(row.get(1)?.clone())).collect();
        self.statements.retain(|name, named| !named.is_adopted || found.get(name) == named.source.as_ref());
        for (name, source) in found {
            if self.statements.contains_key(&name) {
                continue;
            }
            // The source has all that one `EXECUTE` ran.
            let mut statements = self.split(&source).await?.into_iter();
            if let Some(own) = statements.rfind(|it| matches!(&it.node, NodeEnum::PrepareStmt(it) if it.name == name)) {
                let prepared = Box::pin(self.prepare_declared(&own)).await?;
                self.add_named(name, Named { is_adopted: true, ..Named::new(prepared, Some(source)) })?;
            }
        }
        Ok(())
    }

    /// Precedes `DEALLOCATE`.
    pub(super) async fn deallocate_at_home(&mut self, name: &str) -> SqlResult<()> {
        self.adopt_statements(name).await?;
        let adopted =
            self.statements.iter().filter(|(own, named)| named.is_adopted && (name.is_empty() || *own == name));
        for sql in Vec::from_iter(adopted.map(|(name, _)| format!("DEALLOCATE {}", quote::identifier(name)))) {
            self.executor.call(GroupId::HOME, Call::new(Origin::InternalControl, sql)).await?;
        }
        Ok(())
    }

    /// No group knows the statements that the client has prepared.
    pub(super) fn explain_unknown_statement(&self, error: SqlError) -> SqlError {
        let SqlError::Postgres(diagnostic) = &error else { return error };
        let name = diagnostic.message().split('"').nth(1).filter(|_| error.is(SqlState::INVALID_SQL_STATEMENT_NAME));
        if name.and_then(|name| self.statements.get(name)).is_none_or(|named| named.is_adopted) {
            return error;
        }
        SqlError::unsupported(
            "a function or DO block cannot use a statement that the client has prepared",
            "Prepare it in the same code, or run EXECUTE as a statement of its own.",
        )
    }
}
