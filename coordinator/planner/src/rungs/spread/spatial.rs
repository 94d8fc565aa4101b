//! Prices the joins that compare geometries, and chooses between the shards' indexes and a grid.
//!
//! Shards are not divided by place, so each row must be looked for in the index of every shard. For many rows it is
//! cheaper to read the shards once, through a [`Grid`].

use super::Subject;
use super::grid::Grid;
use super::placement::{Move, can_pool};
use super::prices::{BOX_IN_GRID, READ, ROW_IN_GRID, SPATIAL_PROBE};
use super::sources::has_plain_references;
use crate::analysis::{Condition, ItemId, LevelId, Placement, Query, Sharded, Test, Var};
use crate::facts::Ordering;
use crate::locality::Overlap;
use crate::rungs::probes::joined_columns;
use pg_query::NodeEnum;

/// A condition on the geometries of two items, which no equality joins.
#[derive(Clone, Copy)]
pub struct SpatialJoin<'q, 'a> {
    pub condition: &'q Condition<'a>,
    node: &'a NodeEnum,
    overlap: Overlap<'a>,
    pub columns: [Var; 2],
}

pub fn joins<'q, 'a>(query: &'q Query<'a>) -> impl Iterator<Item = SpatialJoin<'q, 'a>> {
    query.conditions.iter().filter_map(|condition| {
        let Test::Expression(node) = condition.test else { return None };
        let overlap = Overlap::of(query, node)?;
        let is_own = |&var: &Var| query.items[var.item].level == condition.level && geometry(query, var).is_some();
        let [a, b] = overlap.operands.map(|operand| query.var(operand).filter(is_own));
        let (a, b) = (a?, b?);
        let is_equated = joined_columns(query, a.item).any(|(_, other)| other.item == b.item);
        (a.item != b.item && !is_equated).then_some(SpatialJoin { condition, node, overlap, columns: [a, b] })
    })
}

fn geometry<'a>(query: &Query<'a>, var: Var) -> Option<&'a Ordering> {
    query.origin(var)?.ordering.as_ref().filter(|ordering| ordering.postgis.is_some())
}

/// Where a placement has the statement's rows.
pub struct Whereabouts<'p, 's, 'q, 'a> {
    pub subject: &'p Subject<'s, 'q, 'a>,
    pub moves: &'p [Move],
    pub kept: &'p [Sharded<'a>],
    /// For each level.
    pub has_moved: &'p [bool],
}

impl<'q, 'a> Whereabouts<'_, '_, 'q, 'a> {
    /// The least price of the fragment's spatial joins, and the grid that it takes.
    pub fn cheapest(&self) -> (f64, Option<Grid<'a>>) {
        let own: Vec<_> = joins(self.subject.query).filter(|join| !self.has_moved[join.condition.level]).collect();
        let mut best = (own.iter().map(|join| self.by_probing(join, None)).sum(), None);
        for (index, join) in own.iter().enumerate() {
            let Some(grid) = self.grid(join) else { continue };
            let others = own.iter().enumerate().filter(|&(other, _)| other != index);
            let rest: f64 = others.map(|(_, other)| self.by_probing(other, Some(grid.scanned.item))).sum();
            let price = self.in_grid(&grid) + rest;
            if price < best.0 {
                best = (price, Some(grid));
            }
        }
        best
    }

    fn moved(&self, item: ItemId) -> Option<&Move> {
        Move::of(self.moves, self.subject.query, item)
    }

    fn rows(&self, item: ItemId) -> f64 {
        self.moved(item).map_or_else(|| self.subject.estimates.filtered(item), |it| it.source.size.rows)
    }

    /// As PostgreSQL does it: through either side's index, or else pair by pair. A grid hides the index of `scanned`.
    fn by_probing(&self, join: &SpatialJoin, scanned: Option<ItemId>) -> f64 {
        let Subject { query, estimates, search, .. } = self.subject;
        let through_index = |from: Var, into: Var| {
            let item = query.root(into).item;
            let stays = !self.has_moved[query.items[item].level] && self.moved(item).is_none();
            geometry(query, into).filter(|it| it.has_spatial_index && stays && Some(item) != scanned)?;
            let indexes = query.as_sharded(item).map_or(1.0, |table| query.spread_of(table.colocation).0);
            Some(self.rows(from.item) * (indexes * SPATIAL_PROBE).min(estimates.stored(item) * READ))
        };
        let [a, b] = join.columns;
        let by_pairs = self.rows(a.item) * self.rows(b.item) * READ;
        let work = [through_index(a, b), through_index(b, a)].into_iter().flatten().fold(by_pairs, f64::min);
        let work = work * self.share_needed(join.condition.level);
        // A group's shards run in parallel, and its grid does not.
        let shards = self.kept.first().filter(|_| scanned.is_none()).map(|it| query.spread_of(it.colocation).0);
        work / shards.map_or(1.0, |shards| (shards / search.prices.groups).clamp(1.0, search.prices.processes))
    }

    /// Probing stops at a `LIMIT`, while a grid finds every pair first.
    fn share_needed(&self, level: LevelId) -> f64 {
        let (own, estimates) = (&self.subject.query.levels[level], &self.subject.estimates);
        let needs_all = own.is_grouped() || own.is_distinct() || !own.sort.is_empty() || !own.windows.is_empty();
        if needs_all { 1.0 } else { estimates.result(level) / estimates.joined(level) }
    }

    fn in_grid(&self, grid: &Grid) -> f64 {
        let (estimates, prices) = (&self.subject.estimates, &self.subject.search.prices);
        let scan = estimates.stored(grid.scanned.item) * READ + self.rows(grid.scanned.item) * ROW_IN_GRID;
        prices.step() + scan + self.rows(grid.boxed.item) * prices.groups * BOX_IN_GRID
    }

    /// None unless one side is the only table that stays, and every group has all of the other.
    fn grid(&self, join: &SpatialJoin<'q, 'a>) -> Option<Grid<'a>> {
        let (query, &[table], [a, b]) = (self.subject.query, self.kept, join.columns) else { return None };
        let (scanned, boxed) = [(a, b), (b, a)].into_iter().find(|(own, _)| own.item == table.key.item)?;
        let is_whole = match self.moved(boxed.item) {
            Some(moved) => moved.divided_by.is_none(),
            None => query.table(boxed.item).is_some_and(|it| it.placement == Placement::Reference),
        };
        // The scanned rows are repeated or dropped before the condition sees them.
        let is_filtered =
            join.condition.filters.contains(&scanned.item) && query.items[scanned.item].nullable_from.is_none();
        let takes_columns = |var: Var| {
            let item = &query.items[var.item];
            !item.starred && !item.alias_hidden && has_plain_references(query, var.item)
        };
        let has_distance = join.overlap.distance().is_none_or(|node| match query.var(node) {
            Some(var) => var.item == boxed.item,
            None => self.subject.planner.pinner().independent(node).is_some(),
        });
        let fits = is_whole && is_filtered && has_distance && can_pool(query, table);
        let grid = Grid { scanned, boxed, test: join.node, overlap: join.overlap };
        (fits && takes_columns(scanned) && takes_columns(boxed)).then_some(grid)
    }
}
