//! `INSERT … ON CONFLICT` whose conflicts may be in other shards than its rows.

use super::matching;
use crate::analysis::{LevelId, Placement, Query, Sharded, TOP, Var, Write};
use crate::expand::defaults;
use crate::expand::insert::Insert;
use crate::facts::{Column, GlobalIndex, Relation};
use crate::indexed::Upsert;
use crate::locality::positions::stored_hash;
use crate::plan::{Part, Sql, Step, Supplied};
use crate::rewrite::Supplies;
use crate::rungs::insert::{has_volatile_tail, source_text, tail, tail_levels, with_projection};
use crate::rungs::{Planner, stages};
use crate::syntax::splice::sql;
use crate::syntax::tree::{child, nodes};
use crate::{PlanError, identifier, refuse};
use pg_query::NodeEnum;
use pg_query::protobuf::InferClause;
use std::collections::BTreeSet;

const NOT_ALONE: &str = "ON CONFLICT on a global index must be a statement of its own";
const RUN_ALONE: &str = "Run the INSERT by itself, with no other write in WITH, and outside EXPLAIN and COPY.";

pub fn outside_own_statement() -> Step {
    Step::Refuse { what: NOT_ALONE.into(), hint: RUN_ALONE.into() }
}

/// None unless a global index may be an arbiter.
pub fn plan(planner: &Planner) -> Result<Option<Upsert>, PlanError> {
    let query = planner.query;
    let mut upserts = query.writes().filter_map(|(level, write)| {
        let (insert, target) = (Insert::of(query, level)?, query.as_sharded(write.target)?);
        let arbiters = arbiters(&insert, target.table.relation);
        (!arbiters.is_empty()).then_some((level, write, insert, target, arbiters))
    });
    let Some((level, write, insert, target, arbiters)) = upserts.next() else { return Ok(None) };
    check_alone(query, level)?;
    check_tail(planner, &insert)?;

    let (text, kept) = source_text(planner, &insert)?;
    let known = insert.known_columns()?;
    let Some(given) = kept.iter().map(|&position| known[position]).collect::<Option<Vec<_>>>() else {
        return refuse("ON CONFLICT on a global index cannot insert a part of a column", "Give the whole value.");
    };
    let proposal = Proposal::new(target, &arbiters, given)?;
    let names: Vec<_> = proposal.columns.iter().map(|column| identifier(&column.name)).collect();
    let mut source = with_projection(planner.subplan(&text)?, &|rows| proposal.describe(rows, planner.supplies));
    stages::connect(&mut source, &mut Vec::new());
    let into = sql![planner.on_shards.render(insert.head.clone()), " (", names.join(", "), ")"];
    let tail = tail(planner, &insert, &planner.on_shards);
    let nulls = vec!["NULL"; names.len()].join(", ");
    Ok(Some(Upsert {
        colocation: target.colocation,
        source,
        head: sql![into.clone(), " VALUES "],
        without_rows: sql![into, " SELECT ", nulls, " WHERE false", tail.clone()],
        tail,
        has_target: conflict_target(&insert).is_some(),
        has_trigger: target.table.relation.indexing.as_ref().is_some_and(|indexing| indexing.rewrites_inserts),
        updates_arbiter: arbiters.iter().any(|index| updates(query, write, target.table.relation, index)),
        arbiters: arbiters.iter().map(|index| (index.id, index.name.clone())).collect(),
    }))
}

/// Which global index could be an arbiter depends on the partition, and only the shard finds that.
pub fn check_partitions(query: &Query) -> Result<(), PlanError> {
    for (level, write) in query.writes() {
        let Some((insert, target)) = Insert::of(query, level).zip(query.as_sharded(write.target)) else { continue };
        let is_key =
            |element: &NodeEnum| matches!(element, NodeEnum::IndexElem(it) if it.name == target.key_column().name);
        if insert.node.on_conflict_clause.is_some()
            && target.table.relation.indexing.as_ref().is_some_and(|indexing| indexing.has_unique_partitions)
            && !conflict_target(&insert).is_some_and(|infer| nodes(&infer.index_elems).any(is_key))
        {
            return refuse(
                "ON CONFLICT on a partitioned table cannot use a unique index without the distribution column",
                "List the columns of an index that has the distribution column, or insert into the partition itself.",
            );
        }
    }
    Ok(())
}

fn check_alone(query: &Query, level: LevelId) -> Result<(), PlanError> {
    if level != TOP || query.writes().count() > 1 || query.effects.administers || query.effects.reads_metadata {
        return refuse(NOT_ALONE, RUN_ALONE);
    }
    Ok(())
}

/// `ON CONFLICT` and `RETURNING` run on whichever shard a row is sent to, without the statement's `WITH`.
fn check_tail(planner: &Planner, insert: &Insert) -> Result<(), PlanError> {
    let (query, levels) = (planner.query, tail_levels(planner, insert));
    let needs_more = levels.clone().chain([TOP]).any(|level| query.levels[level].traits.needs_home)
        || levels.clone().any(|level| query.levels[level].cte_reach == TOP);
    let mut tables = query.tables().filter(|&(item, _)| levels.clone().any(|level| level == query.items[item].level));
    let reads_more = tables.any(|(_, table)| table.placement != Placement::Reference || table.is_locked);
    if needs_more || reads_more || has_volatile_tail(planner, insert) {
        return refuse(
            "ON CONFLICT on a global index and its RETURNING may use only the row and reference tables",
            "Compute the value among the inserted columns, and take it from excluded.",
        );
    }
    Ok(())
}

fn conflict_target<'a>(insert: &Insert<'a>) -> Option<&'a InferClause> {
    insert.node.on_conflict_clause.as_ref()?.infer.as_deref()
}

/// PostgreSQL infers the arbiters on the shard. These include each of them that is global.
fn arbiters<'a>(insert: &Insert, relation: &'a Relation) -> Vec<&'a GlobalIndex> {
    let is_arbiter = |index: &&GlobalIndex| match conflict_target(insert) {
        None => insert.node.on_conflict_clause.is_some(),
        Some(target) if !target.conname.is_empty() => target.conname == index.name,
        Some(target) => (index.predicate.is_none() || target.where_clause.is_some()) && may_name(target, index),
    };
    relation.global_indexes().iter().filter(|index| index.unique).filter(is_arbiter).collect()
}

/// Whether the target has the index's plain columns, and expressions of the same columns as its others.
fn may_name(target: &InferClause, index: &GlobalIndex) -> bool {
    fn outline(node: &NodeEnum) -> (bool, BTreeSet<&str>) {
        match node {
            NodeEnum::CollateClause(collated) => child(&collated.arg).map(outline).unwrap_or_default(),
            _ => (matches!(node, NodeEnum::ColumnRef(_)), matching::column_names(node).into_iter().collect()),
        }
    }
    let given = nodes(&target.index_elems).filter_map(|element| match element {
        NodeEnum::IndexElem(element) => Some(child(&element.expr).map_or((true, [&*element.name].into()), outline)),
        _ => None,
    });
    let Some(keys) = index.keys.iter().map(|key| matching::parse(key)).collect::<Option<Vec<_>>>() else { return true };
    let (given, defined): (BTreeSet<_>, BTreeSet<_>) = (given.collect(), keys.iter().map(outline).collect());
    // A cast that does nothing makes a column look like an expression.
    let has_cast = nodes(&target.index_elems).any(|element| match element {
        NodeEnum::IndexElem(element) => matches!(child(&element.expr), Some(NodeEnum::TypeCast(_))),
        _ => false,
    });
    let columns = |outlines: &BTreeSet<(bool, BTreeSet<&str>)>| -> BTreeSet<String> {
        outlines.iter().flat_map(|(_, names)| names).map(|&name| name.to_owned()).collect()
    };
    given == defined || has_cast && columns(&given) == columns(&defined)
}

fn updates(query: &Query, write: &Write, relation: &Relation, index: &GlobalIndex) -> bool {
    write.assignments.iter().any(|&(name, value)| {
        let Some(column) = relation.column(name) else { return false };
        let is_proposed = value.and_then(|value| query.var(value)) == write.excluded.map(|item| Var { item, column });
        !is_proposed && index.inputs.iter().any(|input| input.number == relation.columns[column].number)
    })
}

/// A proposed row: the columns that the statement gives, and then those whose defaults the arbiters need.
struct Proposal<'p, 'a> {
    target: Sharded<'a>,
    arbiters: &'p [&'a GlobalIndex],
    columns: Vec<&'a Column>,
    given: usize,
}

impl<'p, 'a> Proposal<'p, 'a> {
    fn new(target: Sharded<'a>, arbiters: &'p [&'a GlobalIndex], given: Vec<&'a Column>) -> Result<Self, PlanError> {
        let mut proposal = Proposal { target, arbiters, given: given.len(), columns: given };
        let inputs = || arbiters.iter().flat_map(|index| &index.inputs).map(|input| input.number);
        let is_needed = |column: &&Column| inputs().chain([target.key_column().number]).any(|it| it == column.number);
        for column in target.table.relation.columns.iter().filter(is_needed) {
            if column.generated {
                let hint = "Index the column's expression instead, and name that as the conflict target.";
                return refuse("ON CONFLICT cannot use a global index on a generated column", hint);
            } else if proposal.value(column.number).is_none() {
                proposal.columns.push(column);
            }
        }
        Ok(proposal)
    }

    fn value(&self, number: i16) -> Option<(String, &'a Column)> {
        let position = self.columns.iter().position(|column| column.number == number)?;
        Some((format!("c{position}"), self.columns[position]))
    }

    /// The columns of [`Upsert::source`]. `OFFSET 0` has each value evaluated once.
    fn describe(&self, rows: Sql, supplies: &Supplies) -> Sql {
        let given: Vec<_> = (0..self.given).map(|position| format!("c{position}")).collect();
        let typed = self.columns.iter().enumerate().map(|(position, column)| {
            let value = given.get(position).map_or(defaults::text(column), String::as_str);
            format!("CAST({value} AS {}) AS c{position}", column.plain_type)
        });
        let literals = (0..self.columns.len()).map(|at| format!("pg_catalog.quote_nullable(howdah.exact_text(c{at}))"));
        let hash = match self.target.appended() {
            Some(table) => Part::Parameter(supplies.parameter(Supplied::OpenShard { table, rows: 1 })).into(),
            None => {
                let key = self.value(self.target.key_column().number);
                stored_hash(key.map(|(name, _)| name).unwrap_or_default(), self.target)
            }
        };
        let entries = self.arbiters.iter().map(|index| self.entry(index));
        sql![
            "SELECT pg_catalog.array_to_string(ARRAY[",
            Sql::join(literals, ", "),
            "], ', '), ",
            hash,
            ", ",
            Sql::join(entries, ", "),
            " FROM (SELECT ",
            Sql::join(typed, ", "),
            " FROM (",
            rows,
            format!(") AS source ({}) OFFSET 0) AS proposed", given.join(", "))
        ]
    }

    fn entry(&self, index: &GlobalIndex) -> String {
        let inputs = index.inputs.iter().filter_map(|input| {
            let (value, column) = self.value(input.number)?;
            let collation = input.collation.as_ref().map(|name| format!(" COLLATE {name}")).unwrap_or_default();
            Some(format!("CAST({value} AS {}){collation} AS {}", column.full_type, identifier(&column.name)))
        });
        format!("(WITH howdah_proposed AS (SELECT {}) {})", inputs.collect::<Vec<_>>().join(", "), index.entry)
    }
}
