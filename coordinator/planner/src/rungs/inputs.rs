//! Reads tables and subqueries elsewhere, and feeds their rows to a fragment.

use super::{Planner, probes, retained, run};
use crate::analysis::{ItemId, LevelId, Placement, Query, Table};
use crate::locality::Restriction;
use crate::plan::{Access, Delivery, Input, Part, Sql, Step, Target};
use crate::rewrite::relations;
use crate::syntax::splice::{Edits, sql};
use crate::syntax::tree::{self, child, nodes};
use crate::{PlanError, identifier, refuse};
use pg_query::NodeEnum;
use pg_query::protobuf::Token;

pub fn whole(source: Step, columns: Vec<String>) -> Input {
    Input { source, columns, delivery: Delivery::Whole, probed: None }
}

/// `c1`, `c2` and so on.
pub fn numbered(width: usize) -> Vec<String> {
    (1..=width).map(|number| format!("c{number}")).collect()
}

/// A select list that gives numbered columns these names.
pub fn renamed<'n>(names: impl Iterator<Item = &'n str>) -> String {
    names.zip(1..).map(|(name, number)| format!("c{number} AS {}", identifier(name))).collect::<Vec<_>>().join(", ")
}

/// What an input stands in for.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Table(ItemId),
    Subquery(LevelId),
}

/// A fragment's text and inputs, as they are being collected.
pub struct Inputs<'p, 'q, 'a> {
    planner: &'p Planner<'q, 'a>,
    pub edits: Edits<'a>,
    pub list: Vec<Input>,
    pub origins: Vec<Origin>,
    /// For each level, whether it is inside an input.
    pub moved: Vec<bool>,
}

impl<'p, 'q, 'a> Inputs<'p, 'q, 'a> {
    pub fn new(planner: &'p Planner<'q, 'a>) -> Self {
        Inputs {
            planner,
            edits: planner.on_shards.clone(),
            list: Vec::new(),
            origins: Vec::new(),
            moved: vec![false; planner.query.levels.len()],
        }
    }

    pub fn into_step(self, target: Target) -> Step {
        run(target, self.edits.render_all(), super::access(self.planner.query), self.list)
    }

    /// Whether an item is inside a subquery that has become an input.
    pub fn has_moved(&self, item: ItemId) -> bool {
        self.moved[self.planner.query.items[item].level]
    }

    /// Comes last, for a statement that may write or lock rows.
    pub fn adapt_to_retention(&mut self) -> Result<(), PlanError> {
        let (query, origins, moved) = (self.planner.query, &self.origins, &self.moved);
        let is_moved = |item: ItemId| moved[query.items[item].level] || origins.contains(&Origin::Table(item));
        retained::adapt(self.planner, &mut self.edits, &is_moved, true)
    }

    /// Replaces a table by the columns and rows of it that the statement needs.
    pub fn add_table(&mut self, item: ItemId, table: Table<'a>) -> Result<(), PlanError> {
        let rows = Part::Input(self.list.len()).into();
        self.list.push(scan(self.planner, item, table)?);
        self.origins.push(Origin::Table(item));
        self.planner.moves_tables.set(true);
        replace_table(self.planner.query, item, table, rows, &mut self.edits)
    }

    /// Replaces a closed subquery by its result. False if its text or its columns are not known.
    pub fn add_subquery(&mut self, level: LevelId) -> Result<bool, PlanError> {
        let query = self.planner.query;
        let own = &query.levels[level];
        let node = own.node.filter(|_| own.select.is_some() && !own.open);
        let Some(span) = node.and_then(|node| query.statement.subquery(node)) else { return Ok(false) };
        let text = match own.outputs.len() {
            // An input has at least one column.
            0 if query.statement.tokens.kind(span.start) == Token::Select
                && own.select.is_some_and(|it| it.larg.is_none()) =>
            {
                format!("SELECT true {}", query.statement.slice(span.start + 1..span.end))
            }
            0 => return Ok(false),
            _ => query.statement.slice(span.clone()).to_owned(),
        };
        let (source, columns) = (self.planner.subplan(&text)?, numbered(own.outputs.len().max(1)));
        let list = renamed(own.outputs.iter().map(|output| output.name));
        // A label inside the subquery would follow its replacement.
        self.edits.forget(span.clone());
        self.edits.replace(span, sql!["SELECT ", list, " FROM ", Part::Input(self.list.len()), " AS result"]);
        self.moved[query.inside(level)].fill(true);
        if query.tables().any(|(item, _)| self.has_moved(item)) {
            self.planner.moves_tables.set(true);
        }
        self.list.push(whole(source, columns));
        self.origins.push(Origin::Subquery(level));
        Ok(true)
    }
}

/// Puts a subquery in a table's place, in edits that have the common ones.
pub fn replace_table(query: &Query, item: ItemId, table: Table, rows: Sql, edits: &mut Edits) -> Result<(), PlanError> {
    relations::substitute(query, item, table, rows, edits);
    if query.as_sharded(item).is_none() {
        relations::detach_references_to(query, item, edits)?;
    }
    relations::restate_dependent_columns(query, item, table, edits)
}

/// Reads the columns and rows of a table that the statement needs, under the statement's names for them.
pub fn scan(planner: &Planner, item: ItemId, table: Table) -> Result<Input, PlanError> {
    let Planner { query, edits, flow, .. } = planner;
    check_movable(query, item, table)?;
    let own = &query.items[item];
    let needed = || (0..own.columns.len()).filter(|&column| own.needed[column]);
    let mut columns: Vec<_> = needed().map(|column| own.columns[column].to_owned()).collect();
    let mut list: Vec<_> = needed().map(|column| identifier(&table.relation.columns[column].name)).collect();
    if columns.is_empty() {
        columns.push(format!("howdah_row_{item}"));
        list.push("true".to_owned());
    }
    let (target, name) = match query.as_sharded(item) {
        Some(sharded) => (flow.target(sharded), relations::shard_name(table)),
        None if table.placement == Placement::Reference => (Target::AnyGroup, table.relation.qualified_name().into()),
        None => (Target::Home, table.relation.qualified_name().into()),
    };
    let from = relations::scan(query, table, name, edits);
    let sql = sql!["SELECT ", list.join(", "), " FROM ", from, filter(planner, item, table)];
    let probed = probes::probed_column(query, item).and_then(|var| needed().position(|it| it == var.column));
    Ok(Input { probed, ..whole(run(target, sql, Access::Read, Vec::new()), columns) })
}

/// A `WHERE` of the conditions that can be applied to a table's rows as they are read. They stay in the statement too.
pub fn filter(planner: &Planner, item: ItemId, table: Table) -> Sql {
    let name = |column: usize| identifier(&table.relation.columns[column].name);
    where_clause(Restriction::render_all(planner.query, item, planner.edits, &name))
}

/// Empty without conditions.
pub fn where_clause(conditions: Vec<impl Into<Sql>>) -> Sql {
    sql![if conditions.is_empty() { "" } else { " WHERE " }, Sql::join(conditions, " AND ")]
}

fn check_movable(query: &Query, item: ItemId, table: Table) -> Result<(), PlanError> {
    let name = &table.relation.name;
    if table.is_locked {
        return refuse(
            format!("rows of \"{name}\" cannot be locked by a query that moves them between workers"),
            "Lock one table with FOR UPDATE OF, or join the locked tables on the shard key.",
        );
    }
    if let Some(column) = relations::system_columns(query, item).first() {
        let what = format!("system column {column} of \"{name}\" is not available in a query that moves its rows");
        return refuse(what, "Filter on one shard key value.");
    }
    let mut arguments =
        table.sample.into_iter().flat_map(|sample| nodes(&sample.args).chain(child(&sample.repeatable)));
    if arguments.any(|it| tree::contains(it, |node| matches!(node, NodeEnum::ColumnRef(_) | NodeEnum::SubLink(_)))) {
        return refuse(
            "the arguments of TABLESAMPLE on a distributed table must be constants",
            "Pass them as parameters.",
        );
    }
    Ok(())
}
