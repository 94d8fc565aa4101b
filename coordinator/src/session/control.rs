//! The statements that begin, shape and end a transaction.

use super::Session;
use crate::transaction::{Block, Isolation};
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_planner::Statement;
use pg_query::NodeEnum;
use pg_query::protobuf::a_const::Val;
use pg_query::protobuf::{Node, TransactionStmt, TransactionStmtKind as Kind};

pub fn ends_failure(statement: &Statement) -> bool {
    let NodeEnum::TransactionStmt(control) = &statement.node else { return false };
    matches!(control.kind(), Kind::TransStmtCommit | Kind::TransStmtRollback | Kind::TransStmtRollbackTo)
}

/// A constant or a word, as text.
pub fn constant(node: &Node) -> Option<String> {
    match node.node.as_ref()? {
        NodeEnum::AConst(constant) => match constant.val.as_ref()? {
            Val::Sval(text) => Some(text.sval.clone()),
            Val::Ival(number) => Some(number.ival.to_string()),
            Val::Boolval(truth) => Some(truth.boolval.to_string()),
            Val::Fval(_) | Val::Bsval(_) => None,
        },
        NodeEnum::String(text) => Some(text.sval.clone()),
        NodeEnum::Integer(number) => Some(number.ival.to_string()),
        NodeEnum::Boolean(truth) => Some(truth.boolval.to_string()),
        _ => None,
    }
}

/// Each option's name and, if it is a constant, its value.
pub fn options(nodes: &[Node]) -> impl Iterator<Item = (&str, Option<String>)> {
    nodes.iter().filter_map(|node| match &node.node {
        Some(NodeEnum::DefElem(option)) => Some((option.defname.as_str(), option.arg.as_deref().and_then(constant))),
        _ => None,
    })
}

/// Reads a boolean that PostgreSQL accepts. An option with no value is on.
pub fn is_on(value: Option<&str>) -> bool {
    value.is_none_or(|value| value.eq_ignore_ascii_case("on") || value.starts_with(['t', 'T', 'y', 'Y', '1']))
}

impl Session {
    pub(super) async fn control(&mut self, control: &TransactionStmt) -> SqlResult<&'static str> {
        let name = &control.savepoint_name;
        match control.kind() {
            Kind::TransStmtBegin => self.begin(control).await.map(|()| "BEGIN"),
            Kind::TransStmtStart => self.begin(control).await.map(|()| "START TRANSACTION"),
            Kind::TransStmtCommit | Kind::TransStmtRollback => self.end(control).await,
            Kind::TransStmtSavepoint => {
                self.require_explicit_block("SAVEPOINT")?;
                self.executor.savepoint(name);
                Ok("SAVEPOINT")
            }
            Kind::TransStmtRelease => {
                self.require_explicit_block("RELEASE SAVEPOINT")?;
                self.executor.release_savepoint(name).await?;
                self.postponed_modes.note_release(self.executor.savepoints());
                self.inherit_portals();
                Ok("RELEASE")
            }
            Kind::TransStmtRollbackTo => {
                self.require_explicit_block("ROLLBACK TO SAVEPOINT")?;
                self.executor.roll_back_to(name).await?;
                self.postponed_modes.note_rollback(self.executor.savepoints());
                self.drop_undone_portals();
                Ok("ROLLBACK")
            }
            Kind::TransStmtPrepare
            | Kind::TransStmtCommitPrepared
            | Kind::TransStmtRollbackPrepared
            | Kind::Undefined => {
                let hint = "Use COMMIT, which is atomic across all workers.";
                Err(SqlError::unsupported("clients cannot prepare transactions", hint))
            }
        }
    }

    async fn begin(&mut self, control: &TransactionStmt) -> SqlResult<()> {
        if std::mem::replace(&mut self.executor.transaction.block, Block::Explicit) == Block::Explicit {
            self.executor.client.warn(SqlState::ACTIVE_SQL_TRANSACTION, "there is already a transaction in progress");
        }
        self.set_modes(&control.options).await
    }

    async fn end(&mut self, control: &TransactionStmt) -> SqlResult<&'static str> {
        let is_commit = control.kind() == Kind::TransStmtCommit;
        if control.chain {
            self.require_explicit_block(if is_commit { "COMMIT AND CHAIN" } else { "ROLLBACK AND CHAIN" })?;
        } else if self.executor.transaction.block != Block::Explicit {
            self.executor.client.warn(SqlState::NO_ACTIVE_SQL_TRANSACTION, "there is no transaction in progress");
        }
        let commits = is_commit && !self.executor.transaction.has_failed;
        if commits {
            self.commit().await?;
        } else {
            self.executor.roll_back().await;
            self.drop_transaction_state();
        }
        if control.chain {
            self.executor.chain_transaction();
        }
        Ok(if commits { "COMMIT" } else { "ROLLBACK" })
    }

    pub(super) async fn commit(&mut self) -> SqlResult<()> {
        if self.executor.transaction.setting_changes.local {
            // A group that it cannot reach makes the commit fail too.
            Box::pin(self.hold_changed_connections()).await.ok();
        }
        let outcome = self.executor.commit().await.inspect(|()| self.keep_held_cursors());
        self.drop_transaction_state();
        if outcome.is_ok() && self.executor.transaction.setting_changes.local {
            Box::pin(self.drop_local_settings()).await;
        }
        match self.executor.transaction.transfers.take().filter(|_| outcome.is_ok()) {
            Some(transfers) => Box::pin(crate::schema::run_transfers(&mut self.executor, *transfers)).await,
            None => outcome,
        }
    }

    /// After any error.
    pub(super) async fn fail(&mut self) {
        self.executor.fail_transaction().await;
        if !self.executor.transaction.is_open() {
            self.drop_transaction_state();
        }
    }

    pub(super) async fn set_modes(&mut self, modes: &[Node]) -> SqlResult<()> {
        for (name, value) in options(modes) {
            self.set_mode(name, value.as_deref().unwrap_or_default()).await?;
        }
        Ok(())
    }

    /// `name` is that of the mode's setting, such as `transaction_read_only`.
    pub(super) async fn set_mode(&mut self, name: &str, value: &str) -> SqlResult<()> {
        let level = value.to_lowercase();
        let (mode, isolation) = match (name, is_on(Some(value))) {
            ("transaction_read_only", true) => ("READ ONLY".into(), None),
            ("transaction_read_only", false) => ("READ WRITE".into(), None),
            ("transaction_deferrable", true) => ("DEFERRABLE".into(), None),
            ("transaction_deferrable", false) => ("NOT DEFERRABLE".into(), None),
            _ if ["read uncommitted", "read committed", "repeatable read", "serializable"]
                .contains(&level.as_str()) =>
            {
                (format!("ISOLATION LEVEL {level}"), Some(Isolation::named(&level)))
            }
            _ => {
                let message = format!("invalid value for parameter \"{name}\": \"{value}\"");
                return Err(SqlError::raised(SqlState::INVALID_PARAMETER_VALUE, message));
            }
        };
        self.executor.set_transaction_mode(mode, isolation).await
    }

    pub(super) fn warn_outside_block(&mut self, what: &str) {
        if let Err(error) = self.require_block(what) {
            self.executor.client.warn(SqlState::NO_ACTIVE_SQL_TRANSACTION, &error.to_string());
        }
    }

    pub(super) fn require_block(&self, what: &str) -> SqlResult<()> {
        if self.executor.transaction.is_open() { Ok(()) } else { self.require_explicit_block(what) }
    }

    pub(super) fn require_explicit_block(&self, what: &str) -> SqlResult<()> {
        if self.executor.transaction.block == Block::Explicit {
            return Ok(());
        }
        Err(SqlError::raised(
            SqlState::NO_ACTIVE_SQL_TRANSACTION,
            format!("{what} can only be used in transaction blocks"),
        ))
    }
}
