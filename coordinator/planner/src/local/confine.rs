//! Confines one query of a function to a shard.
//!
//! Each distributed table that it reads must have its key bounded by the function's variables or by constants. It then
//! reads the shard behind a test that those values belong there. The test has no column in it, so PostgreSQL evaluates
//! it once, before the first row. A row that is written to the wrong shard fails the shard's own constraint.

use super::calls::name_check;
use super::{Rewriter, SHARD_RANGE, template};
use crate::analysis::{Meaning, Query, Sharded, TOP, analyse};
use crate::expand::defaults;
use crate::expand::insert::Insert;
use crate::hash::oid;
use crate::locality::Flow;
use crate::locality::pins::Pinner;
use crate::plan::{Part, Sql};
use crate::rewrite::{self, relations};
use crate::syntax::clauses::WriteClauses;
use crate::syntax::splice::{Edits, sql};
use crate::syntax::tree::{self, child};
use crate::{Context, PlanError, identifier, reparse};
use howdah_common::ids::ColocationId;
use howdah_common::quote;
use pg_query::NodeEnum;
use pg_query::protobuf::{AExprKind, ColumnRef, OverridingKind};
use std::collections::{BTreeSet, HashSet};

/// What the queries of one function have in common.
pub struct Scope {
    /// Unless it was declared, that of the first query that is confined.
    pub colocation: Option<ColocationId>,
    variables: Vec<String>,
    may_change_indexes: bool,
    pub changes_indexes: bool,
    pub name_checks: BTreeSet<String>,
}

impl Scope {
    pub fn new(colocation: Option<ColocationId>, variables: Vec<String>, may_change_indexes: bool) -> Self {
        Scope { colocation, variables, may_change_indexes, changes_indexes: false, name_checks: BTreeSet::new() }
    }
}

/// A query with a parameter for each use of a variable.
struct Parameterised {
    text: String,
    variables: Vec<String>,
    types: Vec<u32>,
}

impl Rewriter<'_> {
    /// None if it names no distributed table, or may need more than one shard.
    pub(super) fn confine(&self, text: &str, scope: &mut Scope) -> Result<Option<String>, PlanError> {
        let original = reparse(text)?;
        if !original.is_query() {
            return Ok(None);
        }
        let written = &analyse(&original, self.context)?;
        if sets_identity(written) {
            return Ok(None);
        }
        // A shard's own defaults draw from no sequence.
        let mut spelled = Edits::new(&original);
        defaults::spell_out(written, &mut spelled)?;
        let original = reparse(&spelled.render_all().to_string())?;
        let Some(plain) = parameterise(&analyse(&original, self.context)?, &scope.variables) else { return Ok(None) };
        let statement = reparse(&plain.text)?;
        let query = &analyse(&statement, Context { parameter_types: &plain.types, ..self.context })?;
        let Some(colocation) = scope.colocation.or(query.sharded().next().map(|first| first.colocation)) else {
            return Ok(None);
        };
        let changes_indexes = query.sharded().any(|it| it.table.is_target && it.table.relation.indexing.is_some());
        if !self.is_fixed(colocation)
            || query.sharded().any(|sharded| sharded.colocation != colocation)
            || changes_indexes && !scope.may_change_indexes
        {
            return Ok(None);
        }

        let mut edits = rewrite::with_parameters(&statement);
        let flow = Flow::of(Pinner { query, edits: &edits });
        relations::detach_sharded(query, &mut edits)?;
        let mut confiner = Confiner { query, flow, edits, variables: &plain.variables };
        for sharded in query.sharded() {
            if confiner.confine(sharded)?.is_none() {
                return Ok(None);
            }
        }
        let unqualified = query.sharded().filter(|sharded| sharded.table.node.schemaname.is_empty());
        let relations = unqualified.map(|sharded| sharded.table.relation);
        scope.name_checks.extend(relations.map(|it| name_check(&it.schema, &identifier(&it.name), "regclass")));
        scope.colocation = Some(colocation);
        scope.changes_indexes |= changes_indexes;
        Ok(Some(template(&confiner.edits.render_all(), &plain.variables)))
    }
}

/// A shard has no identity columns, so it would not reject a value for one that is `GENERATED ALWAYS`.
fn sets_identity(query: &Query) -> bool {
    query.writes().any(|(level, write)| {
        let Some(target) = query.as_sharded(write.target) else { return false };
        let insert =
            Insert::of(query, level).filter(|it| it.node.r#override() != OverridingKind::OverridingSystemValue);
        let is_given = |value: &NodeEnum| !matches!(value, NodeEnum::SetToDefault(_));
        target.table.relation.columns.iter().filter(|column| column.identity).any(|column| {
            let is_inserted =
                insert.as_ref().is_some_and(|insert| match (insert.position(column), insert.rows(query)) {
                    (Some(position), Some(rows)) => rows.iter().any(|row| is_given(row.items[position].0)),
                    (position, _) => position.is_some(),
                });
            is_inserted
                || write.assignments.iter().any(|(name, value)| *name == column.name && value.is_none_or(is_given))
        })
    })
}

/// Each variable is taken to have the key's type, or to be an array of it. One that has another is cast.
fn parameterise(query: &Query, known: &[String]) -> Option<Parameterised> {
    let (statement, key_type) = (query.statement, query.sharded().next()?.key_column().base_type);
    let mut plain = Parameterised { text: String::new(), variables: Vec::new(), types: Vec::new() };
    let (mut edits, mut arrays) = (Edits::new(statement), HashSet::new());
    tree::walk(&statement.node, &mut |node| {
        let (location, parts) = match node {
            NodeEnum::AExpr(test) if test.kind() == AExprKind::AexprOpAny => {
                arrays.extend(child(&test.rexpr).and_then(tree::location));
                return true;
            }
            NodeEnum::ParamRef(parameter) => (parameter.location, 1),
            NodeEnum::ColumnRef(name) if is_variable(query, name, known) => (name.location, name.fields.len()),
            _ => return true,
        };
        let span = statement.tokens.name(location, parts);
        plain.variables.push(statement.slice(span.clone()).to_owned());
        plain.types.push(if arrays.contains(&location) { oid::array_of(key_type).unwrap_or(0) } else { key_type });
        edits.replace(span, Part::Parameter(plain.variables.len() - 1));
        true
    });
    Some(Parameterised { text: edits.render_all().to_string(), ..plain })
}

fn is_variable(query: &Query, name: &ColumnRef, known: &[String]) -> bool {
    let parts = tree::strings(&name.fields);
    let Some(&first) = parts.first().filter(|_| parts.len() == name.fields.len()) else { return false };
    let is_unbound = query.references.get(&name.location).is_some_and(|it| it.meaning == Meaning::Unknown);
    let may_be_column = query.items.iter().any(|item| {
        item.alias == first || item.columns.contains(&first) || item.open && !known.iter().any(|it| it == first)
    });
    is_unbound && !may_be_column
}

struct Confiner<'q, 'a> {
    query: &'q Query<'a>,
    flow: Flow,
    edits: Edits<'a>,
    variables: &'q [String],
}

impl Confiner<'_, '_> {
    /// None if it may need another shard.
    fn confine(&mut self, sharded: Sharded) -> Result<Option<()>, PlanError> {
        let (query, table) = (self.query, sharded.table);
        let node = query.levels[query.items[sharded.key.item].level].node.filter(|_| table.is_target);
        if query.spread_of(sharded.colocation).0 > 1.0 {
            let test = self.flow.pin(sharded.key).map(|pin| {
                let name = quote::literal(&table.relation.name);
                sql!["howdah.check_shard(", pin.lies_within(sharded, SHARD_RANGE), ", ", name, ")"]
            });
            match (node, test) {
                // A shard knows only its own part of a global index.
                (Some(NodeEnum::InsertStmt(it)), _)
                    if it.on_conflict_clause.is_some() && table.relation.indexing.is_some() =>
                {
                    return Ok(None);
                }
                (Some(NodeEnum::InsertStmt(_)), _) => {}
                (Some(NodeEnum::UpdateStmt(_) | NodeEnum::DeleteStmt(_)), Some(test)) => {
                    WriteClauses::of(query, table).add_condition(&template(&test, self.variables), &mut self.edits);
                }
                (None, Some(test)) => return self.read_behind(sharded, test),
                _ => return Ok(None),
            }
        }
        self.edits.replace(query.statement.relation_name(table.node), relations::shard_name(table));
        Ok(Some(()))
    }

    fn read_behind(&mut self, sharded: Sharded, test: Sql) -> Result<Option<()>, PlanError> {
        let (query, item, table) = (self.query, sharded.key.item, sharded.table);
        let (own, system) = (&query.items[item], relations::system_columns(query, item));
        if own.starred && !system.is_empty() {
            return Ok(None);
        }
        // The caller may have privileges on some columns only.
        let columns = relations::renamed_columns(query, item, table).into_iter().zip(&own.needed);
        let columns = columns.filter_map(|(column, &is_needed)| is_needed.then_some(column));
        // Unqualified, a column could be taken for a variable of the same name.
        let qualified = |column| format!("{}.{column}", identifier(&table.relation.name));
        let list = Sql::join(columns.chain(system.into_iter().map(str::to_owned)).map(qualified), ", ");
        let from = relations::scan(query, table, relations::shard_name(table), &self.edits);
        let rows = sql!["SELECT ", list, " FROM ", from];
        let subquery = if table.is_locked || own.level == TOP && own.nullable_from.is_none() {
            sql!["(", rows, " WHERE ", test, ")"]
        } else {
            // Below an outer or anti join, PostgreSQL 16 and later would make the test a condition of that join, and
            // evaluate it only for rows that match. An arm of a union keeps it, and this one gives no rows.
            sql!["(", rows.clone(), " WHERE NOT ", test, " UNION ALL ", rows, ")"]
        };
        relations::substitute(query, item, table, subquery, &mut self.edits);
        relations::restate_dependent_columns(query, item, table, &mut self.edits).map(Some)
    }
}
