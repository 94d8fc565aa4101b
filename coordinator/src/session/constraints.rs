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
use pg_query::protobuf::ConstraintsSetStmt;
use serde_json::json;

const FIND: &str = "howdah.find_constraints($1, pg_catalog.current_schemas(true), $2)";

/// The commands that wait for a statement which takes a snapshot anyway.
#[derive(Default)]
pub struct PostponedModes(Vec<Postponed>);

/// Each depth is a number of savepoints.
struct Postponed {
    sql: String,
    given_at: usize,
    applied_at: Option<usize>,
}

impl PostponedModes {
    pub fn are_waiting(&self) -> bool {
        self.0.last().is_some_and(|mode| mode.applied_at.is_none())
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// `depth` savepoints are left.
    pub fn note_release(&mut self, depth: usize) {
        for mode in &mut self.0 {
            (mode.given_at, mode.applied_at) = (mode.given_at.min(depth), mode.applied_at.map(|at| at.min(depth)));
        }
    }

    /// One that was given before the savepoint and applied after it has been undone, and waits again.
    pub fn note_rollback(&mut self, depth: usize) {
        self.0.retain(|mode| mode.given_at < depth);
        self.0.iter_mut().for_each(|mode| mode.applied_at = mode.applied_at.filter(|&at| at < depth));
    }
}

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
        if (is_named || self.postponed_modes.are_waiting()) && self.executor.transaction.is_open() {
            self.postponed_modes.0.push(Postponed { sql, given_at: self.executor.savepoints(), applied_at: None });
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
                VariableSetStmt(_) | VariableShowStmt(_) | LockStmt(_) | ConstraintsSetStmt(_) | TransactionStmt(_) => {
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
        for mode in self.postponed_modes.0.iter_mut().filter(|mode| mode.applied_at.is_none()) {
            mode.applied_at = Some(self.executor.savepoints());
            self.executor.add_mode(mode.sql.clone()).await?;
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
