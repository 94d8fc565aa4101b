//! Runs DDL again that has lost a deadlock.
//!
//! It takes locks that one PostgreSQL would not: in each group, and on the tables of the stored code that it outdates.

use super::Session;
use crate::schema;
use howdah_common::error::{SqlResult, SqlState};
use howdah_planner::Statement;
use pg_query::NodeEnum;

impl Session {
    /// A statement whose transaction held nothing before it can be rolled back with the client none the wiser.
    pub(super) async fn run_giving_way(&mut self, statement: &Statement) -> SqlResult<String> {
        let executor = &mut self.executor;
        let (block, start) = (executor.transaction.block, executor.client.position());
        let holds_nothing = executor.transaction.first_group().is_none() && executor.milestones() == 0;
        if !holds_nothing || matches!(statement.node, NodeEnum::TruncateStmt(_)) || !executor.in_transaction() {
            return schema::run(executor, statement).await;
        }
        loop {
            match schema::run(executor, statement).await {
                Err(error) if error.is(SqlState::DEADLOCK_DETECTED) => {}
                outcome => return outcome,
            }
            executor.start_over(start).await?;
            executor.transaction.block = block;
        }
    }
}
