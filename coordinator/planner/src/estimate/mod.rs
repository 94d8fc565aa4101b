//! Estimates how many rows each part of a statement gives. A wrong estimate costs time, and never changes an answer.

mod constants;
mod selectivity;

use crate::analysis::{ItemId, LevelId, Query, Test, Var};
use crate::locality::Restriction;
use crate::syntax::tree::{self, child};
use howdah_common::statistics::ColumnStatistics;
use pg_query::NodeEnum;
use pg_query::protobuf::a_const::Val;
use std::cell::RefCell;
use std::collections::HashMap;

/// What is assumed of a table that has not been measured. One is distributed because it is large.
const DISTRIBUTED_ROWS: f64 = 100_000.0;
const OTHER_ROWS: f64 = 1000.0;
const ROWS_PER_VALUE: f64 = 10.0;
const BUCKETS: f64 = 100.0;
const WIDTH: f64 = 12.0;
/// Keeps products finite.
const MOST_ROWS: f64 = 1e18;

pub struct Estimates<'q, 'a> {
    query: &'q Query<'a>,
    /// Without it, nested subqueries would take exponential time.
    known: RefCell<HashMap<Figure, f64>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Figure {
    Kept(ItemId),
    Joined(LevelId),
    Result(LevelId),
    Distinct(Var),
}

/// How many of `values` turn up among `rows` that are drawn from them at random.
pub fn values_among(rows: f64, values: f64) -> f64 {
    -values * (-rows / values.max(1.0)).exp_m1()
}

impl<'q, 'a> Estimates<'q, 'a> {
    pub fn new(query: &'q Query<'a>) -> Self {
        Estimates { query, known: RefCell::default() }
    }

    fn once(&self, figure: Figure, estimate: impl FnOnce() -> f64) -> f64 {
        let known = self.known.borrow().get(&figure).copied();
        let value = known.unwrap_or_else(estimate);
        self.known.borrow_mut().insert(figure, value);
        value
    }

    /// All the rows of an item.
    pub fn stored(&self, item: ItemId) -> f64 {
        let query = self.query;
        let measured = query.table(item).and_then(|table| query.context.statistics(table.relation.id));
        match (measured, query.body(item)) {
            (Some(statistics), _) => statistics.rows.max(1.0),
            (None, Some(level)) => self.result(level),
            (None, None) if query.as_sharded(item).is_some() => DISTRIBUTED_ROWS,
            (None, None) => OTHER_ROWS,
        }
    }

    /// The share of an item's rows that pass its restrictions.
    pub fn kept(&self, item: ItemId) -> f64 {
        self.once(Figure::Kept(item), || self.of_restriction(&Restriction::All(Restriction::of(self.query, item))))
    }

    pub fn filtered(&self, item: ItemId) -> f64 {
        (self.stored(item) * self.kept(item)).max(1.0)
    }

    /// The rows of a level's `FROM` and `WHERE`. For a correlated one, those of one evaluation.
    pub fn joined(&self, level: LevelId) -> f64 {
        self.once(Figure::Joined(level), || self.join(level).clamp(1.0, MOST_ROWS))
    }

    fn join(&self, level: LevelId) -> f64 {
        let query = self.query;
        let Some(select) = query.levels[level].select else { return OTHER_ROWS };
        if select.larg.is_some() {
            let is_arm = |&inner: &LevelId| query.levels[inner].node.is_none() && query.parent(inner) == Some(level);
            return query.inside(level).filter(is_arm).map(|arm| self.result(arm)).sum();
        }
        // Each condition counts with the last item that it uses.
        let own = (0..query.conditions.len()).filter(|&index| query.conditions[index].level == level);
        let conditions: Vec<_> = own.map(|index| (index, query.items_tested(index).pop())).collect();
        query.items_of(level).fold(select.values_lists.len().max(1) as f64, |rows, item| {
            let share = |is_after_padding: bool| {
                let own = conditions.iter().filter(|&&(index, last)| {
                    last == Some(item) && query.sees_padding(index, item) == is_after_padding
                });
                self.of_tests(&own.map(|&(index, _)| query.conditions[index].test).collect::<Vec<Test>>(), level)
            };
            let least = if query.items[item].nullable_from.is_some() { 1.0 } else { 0.0 };
            (rows * (self.stored(item) * share(false)).max(least) * share(true)).min(MOST_ROWS)
        })
    }

    /// The rows that remain after `GROUP BY` and `DISTINCT`.
    pub fn groups(&self, level: LevelId) -> f64 {
        let own = &self.query.levels[level];
        let terms: Vec<_> = match &own.distinct_on[..] {
            _ if own.has_grouping_sets => return (self.joined(level) / ROWS_PER_VALUE).max(1.0),
            _ if own.is_grouped() => own.group.iter().map(|term| (term.var, term.node)).collect(),
            [] if own.is_distinct() => own.outputs.iter().map(|output| (output.var, output.node)).collect(),
            [] => return self.joined(level),
            terms => terms.iter().map(|term| (term.var, term.node)).collect(),
        };
        self.combinations_of(terms).min(self.joined(level))
    }

    /// The rows that a level gives.
    pub fn result(&self, level: LevelId) -> f64 {
        let having = self.query.levels[level].select.and_then(|select| child(&select.having_clause));
        self.once(Figure::Result(level), || {
            let rows = self.groups(level) * having.map_or(1.0, |node| self.of_node(node, level));
            rows.min(self.limit(level).unwrap_or(rows)).max(1.0)
        })
    }

    pub fn limit(&self, level: LevelId) -> Option<f64> {
        let count = child(&self.query.levels[level].select?.limit_count).filter(|count| !tree::is_null(count))?;
        Some(if let Some(Val::Ival(count)) = tree::constant(count) { count.ival.into() } else { OTHER_ROWS })
    }

    /// How many combinations of values some columns have.
    pub fn combinations(&self, vars: Vec<Var>) -> f64 {
        let mut vars: Vec<_> = vars.into_iter().map(|var| self.query.root(var)).collect();
        vars.sort_unstable();
        vars.dedup();
        let of_one_item = |vars: &[Var]| {
            let all: f64 = vars.iter().map(|&var| self.distinct(var)).product();
            all.min(self.filtered(vars[0].item))
        };
        vars.chunk_by(|a, b| a.item == b.item).map(of_one_item).product::<f64>().clamp(1.0, MOST_ROWS)
    }

    pub fn combinations_in(&self, expressions: &[&NodeEnum]) -> f64 {
        self.combinations_of(expressions.iter().map(|&node| (None, Some(node))).collect())
    }

    /// Each term is a column or else an expression, which has as many values as its columns unless it names a bucket.
    fn combinations_of(&self, terms: Vec<(Option<Var>, Option<&NodeEnum>)>) -> f64 {
        let is_bucket = |node: &NodeEnum| matches!(node, NodeEnum::FuncCall(call) if tree::strings(&call.funcname).last() == Some(&"width_bucket"));
        let of_term = |(var, node): (Option<Var>, _)| var.map_or_else(|| self.vars_in(node), |var| vec![var]);
        let (buckets, others): (Vec<_>, Vec<_>) =
            terms.into_iter().partition(|(_, node)| node.is_some_and(|node| tree::contains(node, is_bucket)));
        let combinations = self.combinations(others.into_iter().flat_map(of_term).collect());
        (combinations * BUCKETS.powi(buckets.len() as i32)).min(MOST_ROWS)
    }

    /// How many values a column has before any condition.
    pub fn distinct(&self, var: Var) -> f64 {
        self.once(Figure::Distinct(var), || self.count_values(self.query.root(var)))
    }

    fn count_values(&self, var: Var) -> f64 {
        let (query, rows) = (self.query, self.stored(var.item));
        let values = match (self.statistics(var), query.table(var.item), query.body(var.item)) {
            (Some(statistics), ..) => statistics.distinct,
            (_, Some(table), _) if table.relation.primary_key == [table.relation.columns[var.column].number] => rows,
            (.., Some(level)) => match query.levels[level].outputs.get(var.column).and_then(|output| output.node) {
                Some(node) => self.combinations_in(&[node]),
                None => rows,
            },
            _ => rows / ROWS_PER_VALUE,
        };
        values.min(rows).max(1.0)
    }

    /// The bytes of a column's value. None stands for a computed one.
    pub fn width(&self, var: Option<Var>) -> f64 {
        var.and_then(|var| self.statistics(var)).map_or(WIDTH, |statistics| statistics.width)
    }

    fn statistics(&self, var: Var) -> Option<&'a ColumnStatistics> {
        let var = self.query.root(var);
        let relation = self.query.table(var.item)?.relation;
        self.query.context.statistics(relation.id)?.columns.get(&relation.columns.get(var.column)?.number)
    }

    fn vars_in(&self, node: Option<&NodeEnum>) -> Vec<Var> {
        let mut vars = Vec::new();
        node.into_iter().for_each(|node| {
            tree::walk(node, &mut |inner| {
                vars.extend(self.query.var(inner));
                !matches!(inner, NodeEnum::SubLink(_))
            })
        });
        vars
    }
}
