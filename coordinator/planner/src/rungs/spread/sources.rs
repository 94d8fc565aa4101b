//! Turns a table or a subquery that must move into a query of its own, which gives only what the statement needs.

use super::Subject;
use super::keys::Keys;
use super::prices::Size;
use super::search::{Found, Goal};
use crate::analysis::{ItemId, LevelId, Meaning, Query, Table, Var};
use crate::facts::Column;
use crate::identifier;
use crate::locality::Restriction;
use crate::plan::{Sql, Step, Target};
use crate::rewrite::relations;
use crate::rungs::inputs::{numbered, where_clause};
use crate::rungs::insert::with_projection;
use crate::syntax::splice::{Edits, sql};
use crate::syntax::tree::{self, nodes};
use pg_query::NodeEnum;
use pg_query::protobuf::SubLinkType;
use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

/// Duplicates are dropped before rows move if no more than this share of them remains.
const WORTH_DEDUPLICATING: f64 = 0.5;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Unit {
    Table(ItemId),
    /// A subquery that means the same when it stands alone.
    Level(LevelId),
}

impl Unit {
    /// The item of `FROM` that it is.
    pub fn item(self, query: &Query) -> Option<ItemId> {
        match self {
            Unit::Table(item) => Some(item),
            Unit::Level(level) => query.reader(level),
        }
    }
}

pub struct Source {
    pub step: Step,
    /// The positions of the unit's columns that it gives. With none it gives one of no meaning.
    pub positions: Vec<usize>,
    /// What the statement calls each of those, if a condition can name it.
    pub columns: Vec<Option<Var>>,
    pub size: Size,
    pub cost: f64,
    /// It leaves out rows that pass the unit's own conditions.
    pub is_reduced: bool,
}

pub struct Sources<'p, 's, 'q, 'a> {
    subject: &'p Subject<'s, 'q, 'a>,
    keys: Keys<'p, 's, 'q, 'a>,
    known: RefCell<HashMap<Unit, Option<Rc<Source>>>>,
}

impl<'p, 's, 'q, 'a> Sources<'p, 's, 'q, 'a> {
    pub fn new(subject: &'p Subject<'s, 'q, 'a>) -> Self {
        Sources { subject, keys: Keys::new(subject), known: RefCell::default() }
    }

    pub fn of(&self, unit: Unit) -> Found<Rc<Source>> {
        if let Some(known) = self.known.borrow().get(&unit) {
            return Ok(known.clone());
        }
        let source = match unit {
            Unit::Table(item) => self.table(item)?,
            Unit::Level(level) => self.level(level)?,
        };
        let source = source.map(Rc::new);
        self.known.borrow_mut().insert(unit, source.clone());
        Ok(source)
    }

    fn table(&self, item: ItemId) -> Found<Source> {
        let Subject { query, planner, estimates, search, .. } = self.subject;
        let Some(table) = query.table(item).filter(|_| relations::system_columns(query, item).is_empty()) else {
            return Ok(None);
        };
        let positions = used_columns(query, item);
        let vars: Vec<_> = positions.iter().map(|&column| Var { item, column }).collect();
        let reduction = self.keys.reduction(item, Unit::Table(item));
        let is_distinct = ignores_duplicates(query, query.items[item].level)
            && self.has_many_duplicates(&vars, estimates.filtered(item));
        let is_reduced = is_distinct || !reduction.is_empty();
        let mut conditions = own_conditions(query, item, table);
        conditions.extend(reduction);
        let list = format!("{}{}", if is_distinct { "DISTINCT " } else { "" }, column_list(table, &positions));
        let text = format!("SELECT {list} FROM {}{}", name_in_from(table), where_clause(conditions));
        let Some(planned) = search.plan(text, Goal::Scan)? else { return Ok(None) };

        let mut step = planned.step.clone();
        // Constants may reach its key through the statement's other tables.
        if let (Step::Run(fragment), Some(sharded)) = (&mut step, query.as_sharded(item))
            && matches!(fragment.target, Target::Shards { keys: None, .. })
            && fragment.inputs.is_empty()
            && planner.flow.pin(sharded.key).is_some()
        {
            fragment.target = planner.flow.target(sharded);
        }
        let columns: Vec<_> = vars.into_iter().map(Some).collect();
        let size = Size { rows: planned.rows, width: self.width(&columns) };
        Ok(Some(Source { step, positions, columns, size, cost: planned.cost, is_reduced }))
    }

    fn level(&self, level: LevelId) -> Found<Source> {
        let Subject { query, planner, estimates, search, .. } = self.subject;
        let own = &query.levels[level];
        let Some(body) = self.reduced_text(level) else { return Ok(None) };
        let all: Vec<_> = (0..own.outputs.len()).collect();
        let reader = query.reader(level);
        let (text, goal, mut positions) = match own.link.map(|link| link.sub_link_type()) {
            Some(SubLinkType::ExistsSublink) => {
                (format!("SELECT true FROM ({body}) AS found LIMIT 1"), Goal::Whole, Vec::new())
            }
            _ if own.open || all.is_empty() || !keeps_types(query, level) => return Ok(None),
            _ if self.repeats_outputs(level) => {
                let list = numbered(all.len()).join(", ");
                (format!("SELECT DISTINCT {list} FROM ({body}) AS found ({list})"), Goal::Partial, all)
            }
            _ if reader.is_some_and(|item| search.is_partial(query.items[item].alias)) => (body, Goal::Partial, all),
            _ => (body, Goal::Whole, all),
        };
        let Some(planned) = search.plan(text, goal)? else { return Ok(None) };

        let (mut step, mut rows) = (planned.step.clone(), planned.rows);
        if let Some(item) = reader {
            let names = numbered(positions.len());
            let conditions = Restriction::render_all(query, item, planner.edits, &|column| names[column].clone());
            positions = used_columns(query, item);
            if positions.len() < names.len() || !conditions.is_empty() {
                let list = listed(positions.iter().map(|&column| names[column].clone()));
                let rest = sql![") AS source (", names.join(", "), ")", where_clause(conditions)];
                step = with_projection(step, &|rows| sql!["SELECT ", &*list, " FROM (", rows, rest.clone()]);
                rows = (rows * estimates.kept(item)).max(1.0);
            }
        }
        let var = |&column: &usize| reader.map(|item| Var { item, column }).or(own.link.and(own.outputs[column].var));
        let columns: Vec<_> = positions.iter().map(var).collect();
        let size = Size { rows, width: self.width(&columns) };
        Ok(Some(Source { step, positions, columns, size, cost: planned.cost, is_reduced: true }))
    }

    /// A subquery's text, in which each table is cut down by the keys of the tables outside it.
    fn reduced_text(&self, level: LevelId) -> Option<String> {
        let query = self.subject.query;
        // Nothing evaluates a CTE that nothing reads.
        if query.ctes.iter().any(|cte| cte.body == Some(level) && cte.uses.is_empty()) {
            return None;
        }
        let mut edits = Edits::new(query.statement);
        let inside =
            query.sharded().map(|it| (it.key.item, it.table)).filter(|&(item, _)| query.is_inside(item, level));
        for (item, table) in inside.filter(|&(item, _)| has_plain_references(query, item)) {
            let reduction = self.keys.reduction(item, Unit::Level(level));
            if reduction.is_empty() {
                continue;
            }
            let renamed = relations::renamed_columns(query, item, table);
            let list = listed(used_columns(query, item).into_iter().map(|column| renamed[column].clone()));
            let rows = format!("(SELECT {list} FROM {}{})", name_in_from(table), where_clause(reduction));
            let mut reduced = edits.clone();
            relations::substitute(query, item, table, rows.into(), &mut reduced);
            if relations::restate_dependent_columns(query, item, table, &mut reduced).is_ok() {
                edits = reduced;
            }
        }
        Some(edits.render(query.span_of_level(level)?).to_string())
    }

    fn repeats_outputs(&self, level: LevelId) -> bool {
        let (query, estimates) = (self.subject.query, &self.subject.estimates);
        let vars: Option<Vec<_>> = query.levels[level].outputs.iter().map(|output| output.var).collect();
        ignores_duplicates(query, level)
            && vars.is_some_and(|it| self.has_many_duplicates(&it, estimates.joined(level)))
    }

    fn has_many_duplicates(&self, vars: &[Var], rows: f64) -> bool {
        let Subject { query, estimates, search, .. } = self.subject;
        let remaining = estimates.combinations(vars.to_vec()) * search.prices.groups;
        vars.iter().all(|&var| query.origin(var).is_some_and(Column::is_exact))
            && remaining + search.prices.step() < rows * WORTH_DEDUPLICATING
    }

    fn width(&self, columns: &[Option<Var>]) -> f64 {
        columns.iter().map(|&var| self.subject.estimates.width(var)).sum()
    }
}

/// A table as a query for it names it.
pub fn name_in_from(table: Table) -> String {
    format!("{}{}", if table.node.inh { "" } else { "ONLY " }, table.relation.qualified_name())
}

/// A table's restrictions, for a query that reads it under its own columns' names.
pub fn own_conditions(query: &Query, item: ItemId, table: Table) -> Vec<String> {
    let name = |column: usize| identifier(&table.relation.columns[column].name);
    Restriction::render_all(query, item, &Edits::new(query.statement), &name).iter().map(Sql::to_string).collect()
}

fn column_list(table: Table, positions: &[usize]) -> String {
    listed(positions.iter().map(|&column| identifier(&table.relation.columns[column].name)))
}

/// A select list has at least one item.
pub fn listed(items: impl Iterator<Item = String>) -> String {
    items.reduce(|list, item| list + ", " + &item).unwrap_or_else(|| "true".to_owned())
}

/// The columns of an item that the statement uses. `EXISTS (SELECT * …)` does not use them all.
pub fn used_columns(query: &Query, item: ItemId) -> Vec<usize> {
    let own = &query.items[item];
    let level = &query.levels[own.level];
    let is_using = |node: &NodeEnum| matches!(node, NodeEnum::JoinExpr(it) if it.is_natural || !it.using_clause.is_empty() || it.alias.is_some());
    let ignores_list = own.starred
        && level.link.is_some_and(|link| link.sub_link_type() == SubLinkType::ExistsSublink)
        && ignores_duplicates(query, own.level)
        && level.select.is_some_and(|it| !nodes(&it.from_clause).any(|node| tree::contains(node, is_using)))
        && query.references.values().all(|it| match it.meaning {
            Meaning::Column(_) => true,
            Meaning::Unknown => it.node.fields.len() == 1 && tree::strings(&it.node.fields).is_empty(),
            other => other.item() != Some(item),
        });
    let is_named = |column| query.references.values().any(|it| it.meaning == Meaning::Column(Var { item, column }));
    (0..own.columns.len()).filter(|&column| own.needed[column] && (!ignores_list || is_named(column))).collect()
}

/// Whether a subquery's use is the same however often each row of its `FROM` occurs.
fn ignores_duplicates(query: &Query, level: LevelId) -> bool {
    use SubLinkType::{AllSublink, AnySublink, ExistsSublink};
    let own = &query.levels[level];
    let is_plain = !own.is_grouped() && !own.is_limited() && !own.is_distinct() && own.windows.is_empty();
    let is_set = own.link.is_some_and(|link| [AllSublink, AnySublink, ExistsSublink].contains(&link.sub_link_type()));
    is_set && is_plain && own.sort.is_empty()
}

/// Whether a subquery could stand in a table's place with no change to the references to it.
pub fn has_plain_references(query: &Query, item: ItemId) -> bool {
    query.references.values().filter(|reference| reference.meaning.item() == Some(item)).all(|reference| {
        let is_column = matches!(reference.meaning, Meaning::Column(_) | Meaning::Widened(_) | Meaning::EachColumn(_));
        is_column && reference.node.fields.len() <= 2
    })
}

/// The other arms of a set operation decide the type of a bare literal.
fn keeps_types(query: &Query, level: LevelId) -> bool {
    let own = &query.levels[level];
    let is_untyped = |node: &NodeEnum| tree::is_null(node) || tree::string_constant(node).is_some();
    let has_collation = |node| tree::contains(node, |it| matches!(it, NodeEnum::CollateClause(_)));
    own.node.is_some() || !own.outputs.iter().filter_map(|it| it.node).any(|it| is_untyped(it) || has_collation(it))
}
