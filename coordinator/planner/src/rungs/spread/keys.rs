//! Cuts a table down to the rows whose keys another table has, before they move.
//!
//! A column is bounded by the values that pass its table's conditions, and so is every column that this bound reaches.

use super::Subject;
use super::prices::READ;
use super::sources::{Unit, name_in_from, own_conditions};
use crate::analysis::{ItemId, Placement, Var};
use crate::estimate::values_among;
use crate::identifier;
use crate::rungs::inputs::where_clause;
use std::cell::OnceCell;
use std::collections::BTreeMap;

/// Marks the tables that are read for their keys, which are not cut down again.
const ALIAS: &str = "howdah_keys";
/// How many joins away a condition may be, and how many tables are weighed for one column.
const MOST_JOINS: usize = 3;
const MOST_RIVALS: usize = 6;
/// A test that keeps more than this share of the rows is not worth making.
const MOST_KEPT: f64 = 0.6;

pub struct Keys<'p, 's, 'q, 'a> {
    subject: &'p Subject<'s, 'q, 'a>,
    /// For each column of a table, the other tables' columns whose values bound it.
    bounds: OnceCell<BTreeMap<Var, Vec<Var>>>,
}

/// `column IN (SELECT source …)`
struct Membership {
    column: Var,
    source: Var,
    /// Those that cut the source's table down in turn.
    inner: Vec<Membership>,
    /// The share of the rows that pass.
    kept: f64,
    /// The price of bringing the keys to them.
    cost: f64,
}

impl<'p, 's, 'q, 'a> Keys<'p, 's, 'q, 'a> {
    pub fn new(subject: &'p Subject<'s, 'q, 'a>) -> Self {
        Keys { subject, bounds: OnceCell::new() }
    }

    /// The conditions that are worth adding to a read of a table, which moves in `unit`.
    pub fn reduction(&self, item: ItemId, unit: Unit) -> Vec<String> {
        let Subject { query, estimates, .. } = self.subject;
        if query.as_sharded(item).is_none() || query.items[item].alias == ALIAS {
            return Vec::new();
        }
        let is_inside = |other| matches!(unit, Unit::Level(level) if query.is_inside(other, level));
        let mut excluded: Vec<_> = (0..query.items.len()).filter(|&other| other == item || is_inside(other)).collect();
        let mut rows = estimates.filtered(item);
        let mut chosen = Vec::new();
        for (&column, sources) in self.bounds_of(item) {
            if sources.iter().any(|source| is_inside(source.item) && query.items[source.item].alias == ALIAS) {
                continue;
            }
            let saving = |it: &Membership| rows * (1.0 - it.kept - READ) - it.cost;
            let best = self
                .rivals(column, &mut excluded, MOST_JOINS)
                .into_iter()
                .max_by(|a, b| saving(a).total_cmp(&saving(b)));
            if let Some(best) = best.filter(|best| saving(best) > self.subject.search.prices.step()) {
                rows *= best.kept;
                chosen.push(best);
            }
        }
        chosen.iter().filter_map(|membership| self.text(membership)).collect()
    }

    /// The tests of a column that drop enough rows.
    fn rivals(&self, column: Var, excluded: &mut Vec<ItemId>, joins: usize) -> Vec<Membership> {
        let sources = self.bounds().get(&column).into_iter().flatten().filter(|it| !excluded.contains(&it.item));
        let sources: Vec<_> = sources.copied().take(MOST_RIVALS).collect();
        let all = sources.into_iter().map(|source| self.membership(column, source, excluded, joins));
        all.filter(|membership| membership.kept <= MOST_KEPT).collect()
    }

    fn membership(&self, column: Var, source: Var, excluded: &mut Vec<ItemId>, joins: usize) -> Membership {
        let Subject { estimates, search, .. } = self.subject;
        excluded.push(source.item);
        let others = self.bounds_of(source.item).filter(|&(&other, _)| other != source && joins > 1);
        let best_of = |(&other, _)| {
            let beside =
                self.rivals(other, excluded, joins - 1).into_iter().filter(|it| self.is_beside(it.column, it.source));
            beside.min_by(|a, b| a.kept.total_cmp(&b.kept))
        };
        let inner: Vec<_> = others.filter_map(best_of).collect();
        excluded.pop();

        let (stored, values) = (estimates.stored(source.item), estimates.distinct(source));
        let share = estimates.kept(source.item) * inner.iter().map(|it| it.kept).product::<f64>();
        let keys = if values < stored { values_among(stored * share, values) } else { values * share };
        let mut cost = stored * READ + inner.iter().map(|it| it.cost).sum::<f64>();
        if !self.is_beside(column, source) {
            cost += search.prices.step() + (stored * share).min(keys * search.prices.groups) * search.prices.groups;
        }
        Membership { column, source, inner, kept: keys / values.max(estimates.distinct(column)), cost }
    }

    /// Whether each shard has the keys that it needs.
    fn is_beside(&self, column: Var, source: Var) -> bool {
        let query = self.subject.query;
        let layout = |var: Var| query.as_sharded(var.item).filter(|it| it.key == var).map(|it| it.colocation);
        query.table(source.item).is_some_and(|table| table.placement == Placement::Reference)
            || layout(column).is_some() && layout(column) == layout(source)
    }

    fn text(&self, membership: &Membership) -> Option<String> {
        let query = self.subject.query;
        let name = |var| Some(identifier(&query.origin(var)?.name));
        let (item, table) = (membership.source.item, query.table(membership.source.item)?);
        let mut conditions = own_conditions(query, item, table);
        conditions.extend(membership.inner.iter().filter_map(|inner| self.text(inner)));
        let (column, source) = (name(membership.column)?, name(membership.source)?);
        Some(format!(
            "{column} IN (SELECT {source} FROM {} AS {ALIAS}{})",
            name_in_from(table),
            where_clause(conditions)
        ))
    }

    fn bounds_of(&self, item: ItemId) -> impl Iterator<Item = (&Var, &Vec<Var>)> {
        self.bounds().range(Var { item, column: 0 }..Var { item: item + 1, column: 0 })
    }

    fn bounds(&self) -> &BTreeMap<Var, Vec<Var>> {
        let Subject { query, planner, estimates, .. } = self.subject;
        self.bounds.get_or_init(|| {
            let column = |var: Var| query.hashed_column(var).filter(|_| query.table(var.item).is_some());
            let mut sources: Vec<_> = planner.flow.edges().map(|(from, _)| from).collect();
            sources.retain(|&var| column(var).is_some());
            sources.sort_by(|a, b| estimates.kept(a.item).total_cmp(&estimates.kept(b.item)).then(a.cmp(b)));
            sources.dedup();
            let mut bounds: BTreeMap<Var, Vec<Var>> = BTreeMap::new();
            for source in sources {
                let collation = |var| column(var).map(|it| it.collation);
                let is_comparable = |&var: &Var| var.item != source.item && collation(var) == collation(source);
                for reached in planner.flow.reach(source).into_iter().filter(is_comparable) {
                    bounds.entry(reached).or_default().push(source);
                }
            }
            bounds
        })
    }
}
