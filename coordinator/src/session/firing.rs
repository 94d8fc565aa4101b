//! Fires the statement triggers of distributed tables, once, in the home group.

use crate::executor::{Call, Executor, Origin, Work};
use crate::schema;
use howdah_common::error::SqlResult;
use howdah_common::ids::GroupId;
use howdah_proto::tasks::Residue;

/// `statements` come from the planner's `Firings`, and run in the transaction of the write.
pub async fn fire(executor: &mut Executor, statements: &[String]) -> SqlResult<()> {
    for statement in statements {
        let key = executor.planned_catalog().cluster_key.0.clone();
        let fire =
            Call::new(Origin::Internal, "SELECT howdah.fire($1, $2)").bind(key).bind(statement).staying_prepared();
        executor.collect_work(vec![Work { residue: Residue::Any, ..fire.into_work(GroupId::HOME) }]).await?;
        schema::after_reference_write(executor).await?;
    }
    Ok(())
}
