//! `ATTACH PARTITION` and `DETACH PARTITION`.

use super::calls::{ask_home, marked, run_everywhere};
use super::relations::{self, Kind};
use super::unqueued;
use crate::executor::{Call, Executor};
use howdah_common::error::SqlResult;
use howdah_planner::Statement;
use pg_query::NodeEnum;
use pg_query::protobuf::{AlterTableType, ObjectType, RangeVar};

#[derive(Clone, Copy)]
pub struct Moved<'a> {
    pub parent: &'a RangeVar,
    pub partition: &'a RangeVar,
    pub is_attached: bool,
}

/// The table that a statement attaches or detaches. Such a statement does nothing else.
pub fn moved(statement: &NodeEnum) -> Option<Moved<'_>> {
    let NodeEnum::AlterTableStmt(alter) = statement else { return None };
    let NodeEnum::AlterTableCmd(command) = alter.cmds.first()?.node.as_ref()? else { return None };
    let NodeEnum::PartitionCmd(change) = command.def.as_ref()?.node.as_ref()? else { return None };
    let is_attached = command.subtype() == AlterTableType::AtAttachPartition;
    let moved = Moved { parent: alter.relation.as_ref()?, partition: change.name.as_ref()?, is_attached };
    (alter.objtype() == ObjectType::ObjectTable).then_some(moved)
}

/// A distributed table's shards must all lose the partition at one moment, so there it is an ordinary `DETACH`.
pub async fn detach_concurrently(executor: &mut Executor, statement: &Statement) -> SqlResult<String> {
    let names = relations::names(moved(&statement.node).into_iter().flat_map(|it| [it.parent, it.partition]));
    if let [parent, partition] = &relations::describe(executor, &names).await?[..]
        && parent.kind == Kind::Distributed
    {
        executor.transaction.open_implicitly();
        let ask = Call::internal("SELECT howdah.parting_constraint($1, $2)").bind(&parent.name).bind(&partition.name);
        let constraint = ask_home(executor, ask).await?;
        let detach = format!("ALTER TABLE {} DETACH PARTITION {}", parent.name, partition.name);
        return unqueued::run(executor, &Vec::from_iter([detach].into_iter().chain(constraint))).await;
    }
    let tag = run_everywhere(executor, &marked(&statement.text)).await?;
    executor.publish_schema_change(Vec::new()).await?;
    Ok(tag)
}
