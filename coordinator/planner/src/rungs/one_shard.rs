//! The second rung: a statement runs whole on one shard if every key that it reads or stores falls there.

use super::Planner;
use crate::analysis::{LevelId, Query, Sharded, Var, Write, merge_clauses};
use crate::expand::insert::{self, Insert};
use crate::facts::Column;
use crate::hash::family;
use crate::locality::pins::Pin;
use crate::plan::{KeyValue, Keys};
use crate::syntax::tree::nodes;
use howdah_common::ids::ColocationId;
use howdah_common::layout::Layout;
use pg_query::NodeEnum;
use pg_query::protobuf::CmdType;

/// Those keys. None if some are not known before the statement runs.
pub fn keys(planner: &Planner) -> Option<(ColocationId, Keys)> {
    let query = planner.query;
    let first = query.sharded().next().filter(|_| planner.runs_in_any_group())?;
    if *first.layout == Layout::Single && query.sharded().all(|other| other.colocation == first.colocation) {
        return Some((first.colocation, Keys { values: vec![KeyValue::Hashed(0)], ..Pin::default().keys_of(first) }));
    }
    let mut pins = Vec::new();
    for sharded in query.sharded() {
        if sharded.colocation != first.colocation {
            return None;
        }
        let level = query.items[sharded.key.item].level;
        let write = query.levels[level].write.as_ref().filter(|_| sharded.table.is_target);
        if let Some(write) = write {
            for value in stored_keys(query, level, write, sharded)? {
                pins.push(pin_of(planner, value, sharded.key_column())?);
            }
        }
        // An `INSERT` reads only the rows that have the keys it stores.
        if write.is_none_or(|write| write.source.is_none()) {
            pins.push(planner.flow.pin(sharded.key)?.clone());
        }
    }
    Some((first.colocation, pins.into_iter().collect::<Pin>().without_repeats().keys_of(first)))
}

#[derive(Clone, Copy)]
pub enum Stored<'a> {
    Column(Var),
    Expression(&'a NodeEnum),
}

fn stored<'a>(query: &Query, node: &'a NodeEnum) -> Stored<'a> {
    query.var(node).map_or(Stored::Expression(node), Stored::Column)
}

/// What `SET` may change a table's key to. None if that is unknown.
pub fn assigned_keys<'a>(query: &Query<'a>, write: &Write<'a>, target: Sharded) -> Option<Vec<Stored<'a>>> {
    if target.appended().is_some() {
        return Some(Vec::new());
    }
    // The conflicting row of an upsert has the proposed row's key, because every unique index includes the key.
    let is_own =
        |var: Var| var.column == target.key.column && [Some(write.target), write.excluded].contains(&Some(var.item));
    let assigned = write.assignments.iter().filter(|(name, _)| *name == target.key_column().name);
    let mut values: Vec<_> = assigned.map(|(_, value)| Some(stored(query, (*value)?))).collect::<Option<_>>()?;
    values.retain(|value| !matches!(*value, Stored::Column(var) if is_own(var)));
    Some(values)
}

/// The keys of the rows that a write inserts. None if they are unknown.
pub fn inserted_keys<'a>(query: &Query<'a>, level: LevelId, target: Sharded<'a>) -> Option<Vec<Stored<'a>>> {
    // An append table's rows go where there is room.
    let key = target.appended().is_none().then(|| target.key_column());
    if let Some(NodeEnum::MergeStmt(merge)) = query.levels[level].node {
        let inserts = merge_clauses(merge).filter(|clause| clause.command_type() == CmdType::CmdInsert);
        let values = inserts.map(|clause| {
            let key = key?;
            let columns = insert::columns(target.table, &clause.target_list, Some(clause.values.len()))?;
            let position = columns.iter().position(|column| column.is_some_and(|it| it.number == key.number))?;
            let is_aligned = !crate::locality::pins::has_star(&clause.values);
            Some(stored(query, nodes(&clause.values).nth(position).filter(|_| is_aligned)?))
        });
        return values.collect();
    }
    let Some(insert) = Insert::of(query, level) else { return Some(Vec::new()) };
    let position = insert.position(key?)?;
    if let Some(rows) = insert.rows(query) {
        return Some(rows.iter().map(|row| Stored::Expression(row.items[position].0)).collect());
    }
    let source = &query.levels[insert.level?];
    let output = source.outputs.get(position).filter(|_| !source.has_grouping_sets)?;
    Some(vec![output.var.map(Stored::Column).or(output.node.map(Stored::Expression))?])
}

fn stored_keys<'a>(
    query: &Query<'a>,
    level: LevelId,
    write: &Write<'a>,
    target: Sharded<'a>,
) -> Option<Vec<Stored<'a>>> {
    Some([assigned_keys(query, write, target)?, inserted_keys(query, level, target)?].concat())
}

/// Whether a column's values keep their hash when they are stored in a key column.
pub fn keeps_hash(query: &Query, var: Var, key: &Column) -> bool {
    query.origin(var).is_some_and(|origin| {
        family(origin.base_type) == family(key.base_type) && (key.modifier < 0 || origin.full_type == key.full_type)
    })
}

fn pin_of(planner: &Planner, value: Stored, key: &Column) -> Option<Pin> {
    let query = planner.query;
    match value {
        Stored::Expression(node) => planner.pinner().stored(node, key),
        Stored::Column(var) => {
            // An outer join can add a NULL to the values that bound a column.
            let is_never_padded = query.table(var.item).is_some() && query.items[var.item].nullable_from.is_none();
            planner.flow.pin(var).filter(|_| keeps_hash(query, var, key) && (key.not_null || is_never_padded)).cloned()
        }
    }
}
