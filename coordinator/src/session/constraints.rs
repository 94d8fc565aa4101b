//! `SET CONSTRAINTS`, which holds in every group that the transaction uses, now or later.

use super::Session;
use super::prepare::{Body, Prepared};
use crate::executor::{Origin, Work};
use crate::transaction::Isolation;
use howdah_common::error::SqlResult;
use howdah_common::ids::GroupId;
use howdah_common::quote;
use howdah_planner::Statement;
use pg_query::NodeEnum;
use pg_query::protobuf::{ConstraintsSetStmt, TransactionStmtKind};
use serde_json::json;

const FIND: &str = "howdah.find_constraints($1, pg_catalog.current_schemas(true), $2)";

impl Session {
    pub(super) async fn set_constraints(
        &mut self,
        set: &ConstraintsSetStmt,
        statement: &Statement,
    ) -> SqlResult<&'static str> {
        self.warn_outside_block("SET CONSTRAINTS");
        let is_named = !set.constraints.is_empty();
        let sql = if is_named { self.call_for(set).await? } else { statement.text.clone() };
        // Naming constraints takes a query, and so a snapshot. With nothing written there is nothing to check yet.
        if (is_named || !self.postponed_modes.is_empty()) && self.executor.transaction.is_open() {
            self.postponed_modes.push(sql);
            if !self.executor.transaction.has_only_read() {
                self.add_postponed_modes().await?;
            }
        } else {
            self.executor.add_mode(sql).await?;
        }
        Ok("SET CONSTRAINTS")
    }

    /// Precedes a statement, unless that takes no snapshot and cannot write.
    pub(super) async fn apply_postponed_modes(&mut self, next: &Prepared) -> SqlResult<()> {
        use NodeEnum::*;
        match &next.body {
            Body::Utility(statement) => match &statement.node {
                VariableSetStmt(_) | VariableShowStmt(_) | LockStmt(_) | ConstraintsSetStmt(_) => Ok(()),
                TransactionStmt(control) if control.savepoint_name.is_empty() => Ok(()),
                TransactionStmt(control) if control.kind() == TransactionStmtKind::TransStmtRollbackTo => {
                    self.postponed_modes.clear();
                    Ok(())
                }
                _ => self.add_postponed_modes().await,
            },
            _ => self.add_postponed_modes().await,
        }
    }

    async fn add_postponed_modes(&mut self) -> SqlResult<()> {
        // The snapshot must be the one that all groups share.
        if self.executor.isolation() == Isolation::RepeatableRead {
            self.executor.fix_snapshot(&[Work::new(GroupId::HOME, Origin::Internal, Vec::new())]).await?;
        }
        let was_under_way = self.executor.is_under_way();
        for sql in std::mem::take(&mut self.postponed_modes) {
            self.executor.add_mode(sql).await?;
        }
        if !was_under_way {
            self.executor.allow_replanning();
        }
        Ok(())
    }

    /// The names are looked up now, because the search path may have changed when a group joins.
    async fn call_for(&mut self, set: &ConstraintsSetStmt) -> SqlResult<String> {
        let names = set.constraints.iter().filter_map(|name| match &name.node {
            Some(NodeEnum::RangeVar(name)) => Some(json!({ "schema": name.schemaname, "name": name.relname })),
            _ => None,
        });
        let values = [json!(names.collect::<Vec<_>>()).to_string(), set.deferred.to_string()];
        let found = self.look_up(GroupId::HOME, FIND, &values).await?;
        Ok(format!("CALL howdah.set_constraints({}, {})", quote::literal(&found), set.deferred))
    }
}
