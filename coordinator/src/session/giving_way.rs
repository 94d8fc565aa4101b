//! Runs DDL again that has lost a deadlock.
//!
//! It takes locks that one PostgreSQL would not: in each group, and on the tables of the stored code that it outdates.

use super::Session;
use crate::executor::Call;
use crate::schema;
use howdah_common::error::{SqlResult, SqlState};
use howdah_common::ids::GroupId;
use howdah_planner::Statement;
use pg_query::NodeEnum;

const OFFER: &str = "SELECT howdah.offer_to_give_way($1, $2)";

impl Session {
    /// A statement whose transaction held nothing before it can be rolled back with the client none the wiser.
    pub(super) async fn run_giving_way(&mut self, statement: &Statement) -> SqlResult<String> {
        let executor = &mut self.executor;
        let (block, start) = (executor.transaction.block, executor.client.position());
        let holds_nothing = executor.transaction.first_group().is_none() && executor.milestones() == 0;
        if !holds_nothing || matches!(statement.node, NodeEnum::TruncateStmt(_)) || !executor.in_transaction() {
            return schema::run(executor, statement).await;
        }
        let mut has_given_way = false;
        loop {
            let offer = Call::internal(OFFER).bind(&executor.catalog().cluster_key.0).bind(has_given_way);
            let outcome = match executor.call(GroupId::HOME, offer).await {
                Ok(_) => schema::run(executor, statement).await,
                Err(error) => Err(error),
            };
            match outcome {
                Err(error) if error.is(SqlState::DEADLOCK_DETECTED) => has_given_way = true,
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
