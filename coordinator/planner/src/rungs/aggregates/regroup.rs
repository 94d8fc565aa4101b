//! Divides rows among the groups by an expression that all of a statement's groups and windows have.
//!
//! Each bucket then has whole groups and whole windows, and runs the rest of the statement as it is written.

use super::split::{read_from, select_on_shards};
use super::{MANY_ROWS, Strategy};
use crate::analysis::{Meaning, Query, TOP, Term};
use crate::estimate::Estimates;
use crate::facts::Column;
use crate::locality::positions::column_hash;
use crate::locality::{Driver, keeps_apart, partitions};
use crate::plan::{Access, Delivery, Input, Part, Sql, Step, Target};
use crate::rewrite::keep_label;
use crate::rungs::{Planner, inputs, merge_rows, pushdown, run};
use crate::syntax::clauses::Clauses;
use crate::syntax::splice::{Edits, sql};
use crate::syntax::tree::{self, child, nodes};
use pg_query::NodeEnum;

/// Rows that differ in it are in different groups and windows.
#[derive(Clone, Copy)]
pub struct Key<'a> {
    pub node: &'a NodeEnum,
    /// Present if it is plainly a column that could be a shard key.
    column: Option<&'a Column>,
}

impl<'a> Key<'a> {
    /// Such a column is preferred, because its type is sure to have a hash.
    pub fn of(query: &Query<'a>) -> Option<Self> {
        let top = &query.levels[TOP];
        let grouped = top.is_grouped().then(|| top.group.iter().filter_map(|term| term.node).collect());
        let windows = top.windows.iter().map(|window| partitions(top, window).collect());
        let lists: Vec<Vec<_>> = grouped.into_iter().chain(windows).collect();
        let is_same =
            |a, b| query.var(a).map_or_else(|| tree::outline(a) == tree::outline(b), |_| query.var(a) == query.var(b));
        let shared =
            lists.first()?.iter().filter(|&&node| lists.iter().all(|list| list.iter().any(|it| is_same(node, it))));
        let key = |&node: &&'a NodeEnum| match query.meaning(node) {
            Some(Meaning::Column(var)) if query.origin(var).is_some() => {
                Some(Key { node, column: Some(query.hashed_column(var)?) })
            }
            _ => {
                let is_usable = query.traits_of(node).is_repeatable() && !query.references_in(node).is_empty();
                is_usable.then_some(Key { node, column: None })
            }
        };
        shared.filter_map(key).min_by_key(|key| key.is_computed())
    }

    pub fn is_computed(self) -> bool {
        self.column.is_none()
    }

    pub fn hash(self, value: Sql) -> Sql {
        match self.column {
            Some(column) => column_hash(&value.to_string(), column),
            None => sql!["howdah.any_hash(", value, ")"],
        }
    }

    /// With `edits` the statement reads `rows`, which are divided by this key.
    pub fn finish(self, planner: &Planner, edits: &Edits, rows: &Input) -> Option<Step> {
        let (query, top) = (planner.query, &planner.query.levels[TOP]);
        let in_buckets = |sql| run(Target::Buckets, sql, Access::Read, vec![rows.clone()]);
        if top.sort.is_empty() && !top.is_limited() && keeps_apart(query, TOP, query.var(self.node)) {
            return Some(in_buckets(edits.render_all()));
        }
        merge_rows::over(planner, edits, &in_buckets)
    }
}

pub fn plan(planner: &Planner, driver: &Driver) -> Option<Step> {
    let (query, top) = (planner.query, &planner.query.levels[TOP]);
    // The optimiser has more ways to divide rows by a column.
    let key = Key::of(query).filter(|key| key.is_computed())?;
    let (select, clauses) = (top.select?, Clauses::of(query.statement)?);
    let lists = [
        &select.distinct_clause,
        &select.target_list,
        &select.group_clause,
        &select.window_clause,
        &select.sort_clause,
    ];
    let single = [&select.having_clause, &select.limit_count, &select.limit_offset].into_iter().filter_map(child);
    let later: Vec<_> = lists.into_iter().flat_map(|list| nodes(list)).chain(single).collect();
    let has_subquery = later.iter().any(|node| tree::contains(node, |it| matches!(it, NodeEnum::SubLink(_))));
    let is_plain = !top.open && !has_subquery && !top.group.iter().any(|term| is_in_primary_key(query, term));
    if !is_plain || pushdown::may_yield_records(query) || !is_worth_dividing(query, driver) {
        return None;
    }

    let (mut edits, mut columns) = (planner.edits.clone(), Vec::new());
    let name = |position: usize| format!("howdah_c{}", position + 1);
    for reference in later.into_iter().flat_map(|node| query.references_in(node)) {
        let (Meaning::Column(_) | Meaning::Widened(_)) = reference.meaning else { return None };
        let span = query.span_of(reference);
        let position = columns.iter().position(|(meaning, _)| *meaning == reference.meaning).unwrap_or_else(|| {
            columns.push((reference.meaning, planner.on_shards.render(span.clone())));
            columns.len() - 1
        });
        edits.replace(span, format!("part.{}", name(position)));
        keep_label(query, reference.node.location, &mut edits);
    }
    read_from(&clauses, clauses.group, sql![Part::Input(0), " AS part"], &mut edits);

    let names = (0..columns.len()).map(name).collect();
    let hash = key.hash(planner.on_shards.render(query.statement.expression(key.node)?));
    let list = Sql::join(columns.into_iter().map(|(_, sql)| sql).chain([hash]), ", ");
    let source = pushdown::on_shards(planner, driver, select_on_shards(planner, &clauses, list));
    key.finish(planner, &edits, &Input { delivery: Delivery::Partitioned, ..inputs::whole(source, names) })
}

/// Other columns may depend on it, which those of an input cannot.
fn is_in_primary_key(query: &Query, term: &Term) -> bool {
    let table = term.var.and_then(|var| Some((query.table(var.item)?.relation, var.column)));
    table.is_some_and(|(relation, column)| relation.primary_key.contains(&relation.columns[column].number))
}

fn is_worth_dividing(query: &Query, driver: &Driver) -> bool {
    match Strategy::chosen(query.context) {
        Ok(Strategy::Repartition) => true,
        Ok(Strategy::Gather) => false,
        _ => query.spread_of(driver.table.colocation).1 > 1.0 && Estimates::new(query).joined(TOP) > MANY_ROWS,
    }
}
