//! `WHERE CURRENT OF`, and the cursors that it names.

use super::{Planner, access, beside, row_ids};
use crate::analysis::{Query, TOP};
use crate::locality::Driver;
use crate::locality::positions::row_hash;
use crate::plan::{CurrentOf, Fragment, Part, Step, Supplied};
use crate::syntax::clauses::{Clauses, WriteClauses};
use crate::syntax::splice::sql;
use crate::{PlanError, identifier};
use howdah_common::ids::TableId;
use howdah_common::quote;

pub(super) fn write(planner: &Planner, driver: &Driver, cursor: &str) -> Result<Step, PlanError> {
    let (query, target) = (planner.query, driver.table);
    let (relation, clauses) = (target.table.relation, WriteClauses::of(query, target.table));
    let mut inputs = beside::inputs(planner, driver)?;
    let sql = inputs.edits.render_all();

    // The transaction itself may have updated the row since, so this follows it to its newest version.
    let row = planner.supplies.parameter(Supplied::Variable);
    let name = quote::literal(&format!(".{}", identifier(&relation.name)));
    let shard = sql!["pg_catalog.concat('", Part::ShardSchema(relation.namespace), "', ", name, ")"];
    let newest = sql!["pg_catalog.currtid2(", shard, ", CAST(", Part::Parameter(row), " AS pg_catalog.tid))"];
    let condition = sql![identifier(query.items[driver.item].alias), ".ctid = (SELECT ", newest, ")"];
    inputs.edits.replace(clauses.filter + 1..clauses.returning, condition);

    let by_row = inputs.edits.render_all();
    let write = Fragment {
        target: planner.flow.target(target),
        sql,
        access: access(query),
        inputs: inputs.list,
        recheck: None,
        merge: None,
    };
    let (cursor, table, colocation) = (cursor.to_owned(), relation.id, target.colocation);
    Ok(Step::CurrentOf(Box::new(CurrentOf { cursor, table, colocation, write, by_row, row })))
}

/// A query that also selects where each of its locked rows is, and their table. The lock keeps a `ctid` valid.
pub fn with_row_ids(query: &Query) -> Option<(String, TableId)> {
    let (top, statement) = (&query.levels[TOP], query.statement);
    let mut locked = query.sharded().filter(|it| it.table.is_locked && query.items[it.key.item].level == TOP);
    let only = locked.next().filter(|it| {
        locked.next().is_none() && it.table.relation.may_select && !query.items[it.key.item].alias_hidden
    })?;
    let has_place = !row_ids::is_partitioned(only.table);
    let from = Clauses::of(statement).filter(|_| has_place && (top.open || !top.outputs.is_empty()))?.from;
    let (list, rest) = (statement.slice(0..from), statement.slice(from..statement.span().end));
    let (hash, alias) = (row_hash(query, only), identifier(query.items[only.key.item].alias));
    Some((format!("{list}, {hash} AS howdah_hash, {alias}.ctid AS howdah_row {rest}"), only.table.relation.id))
}
