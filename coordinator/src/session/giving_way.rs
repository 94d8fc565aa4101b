//! Runs DDL again that has lost a deadlock.
//!
//! It takes locks that one PostgreSQL would not: in each group, and on the tables of the stored code that it outdates.

use super::Session;
use crate::schema;
use howdah_common::error::{SqlResult, SqlState};
use howdah_planner::Statement;

impl Session {
    /// A statement whose transaction held nothing before it can be rolled back with the client none the wiser.
    pub(super) async fn run_giving_way(&mut self, statement: &Statement) -> SqlResult<String> {
        let executor = &mut self.executor;
        let (block, start) = (executor.transaction.block, executor.client.position());
        let holds_nothing = executor.transaction.first_group().is_none() && executor.milestones() == 0;
        let may_repeat = holds_nothing && executor.in_transaction();
        loop {
            match schema::run(executor, statement).await {
                Err(error) if may_repeat && error.is(SqlState::DEADLOCK_DETECTED) => {}
                outcome => return outcome,
            }
            executor.quiesce().await;
            executor.roll_back().await;
            executor.client.retract(start);
            executor.catch_up().await?;
            executor.begin_statement();
            executor.begin_regardless();
            executor.transaction.block = block;
        }
    }
}
