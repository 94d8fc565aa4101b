//! `SET CONSTRAINTS`, which holds in every group that the transaction uses, now or later.

use super::Session;
use crate::executor::{Call, Origin, Work};
use crate::transaction::Isolation;
use howdah_common::error::SqlResult;
use howdah_common::ids::GroupId;
use howdah_common::quote;
use howdah_planner::Statement;
use pg_query::NodeEnum;
use pg_query::protobuf::ConstraintsSetStmt;
use serde_json::json;

impl Session {
    pub(super) async fn set_constraints(
        &mut self,
        set: &ConstraintsSetStmt,
        statement: &Statement,
    ) -> SqlResult<&'static str> {
        self.warn_outside_block("SET CONSTRAINTS");
        let sql = if set.constraints.is_empty() { statement.text.clone() } else { self.call_for(set).await? };
        self.executor.add_mode(sql).await?;
        Ok("SET CONSTRAINTS")
    }

    /// The names are looked up now, because the search path may have changed when a group joins.
    async fn call_for(&mut self, set: &ConstraintsSetStmt) -> SqlResult<String> {
        let names = set.constraints.iter().filter_map(|name| match &name.node {
            Some(NodeEnum::RangeVar(name)) => Some(json!({ "schema": name.schemaname, "name": name.relname })),
            _ => None,
        });
        let find = "SELECT howdah.find_constraints($1, pg_catalog.current_schemas(true), $2)";
        let find = Call::new(Origin::Planning, find).bind(json!(names.collect::<Vec<_>>())).bind(set.deferred);
        let found = self.executor.call(GroupId::HOME, find).await?;
        // The call takes a snapshot, which must be the one that all groups share.
        if self.executor.transaction.is_open() && self.executor.isolation() == Isolation::RepeatableRead {
            self.executor.fix_snapshot(&[Work::new(GroupId::HOME, Origin::Internal, Vec::new())]).await?;
        }
        Ok(format!("CALL howdah.set_constraints({}, {})", quote::literal(found.value()), set.deferred))
    }
}
