//! Decides, for one anchor, what moves and how, and prices that.

use super::anchor::{self, Anchor, can_receive};
use super::grid::Grid;
use super::prices::{HASH, PROBE, READ, Size, Strategy};
use super::search::{Found, Goal, Planned};
use super::sources::{Source, Sources, Unit};
use super::spatial::Whereabouts;
use super::{Subject, assembly};
use crate::analysis::{self, ItemId, LevelId, Query, Sharded, TOP, Test, Var, calls};
use crate::estimate::values_among;
use crate::locality::{groups_by, is_unstable, keeps_apart};
use crate::rewrite::relations;
use crate::rungs::probes;
use pg_query::NodeEnum;
use pg_query::protobuf::AExprKind;
use std::rc::Rc;

pub struct Placement<'n, 'a> {
    /// Without one the statement runs in one group.
    pub anchor: Option<&'n Anchor<'a>>,
    pub moves: Vec<Move>,
    /// The one table that stays, if each group reads its shards as one table. It then hashes each input only once.
    pub pooled: Option<Sharded<'a>>,
    /// It joins the pooled table.
    pub grid: Option<Grid<'a>>,
    cost: f64,
    rows: f64,
}

pub struct Move {
    pub unit: Unit,
    pub source: Rc<Source>,
    /// The position among the source's columns by whose hash it is divided, and what that column is.
    pub divided_by: Option<(usize, Var)>,
    /// The position of the column that it needs an index on.
    pub probed: Option<usize>,
}

impl Move {
    /// The one that takes an item's place.
    pub fn of<'m>(moves: &'m [Move], query: &Query, item: ItemId) -> Option<&'m Move> {
        moves.iter().find(|moved| moved.unit.item(query) == Some(item))
    }
}

/// The cheapest plan of a statement as it is written.
pub fn best(subject: &Subject) -> Found<Planned> {
    let (query, anchors, sources) = (subject.query, anchor::all(subject), Sources::new(subject));
    let finish = |placement: &Placement| {
        let is_plain_table = |it: &Move| matches!(it.unit, Unit::Table(_)) && !it.source.is_reduced;
        let only_gathers = placement.anchor.is_none() && placement.moves.iter().all(is_plain_table);
        let (&Placement { cost, rows, .. }, has_grid) = (placement, placement.grid.is_some());
        Some(Planned { step: assembly::assemble(subject, placement)?, cost, rows, only_gathers, has_grid })
    };
    let mut placements = Vec::new();
    // If nothing has to move, no source needs to be planned.
    let keeps_all = |anchor: &&Anchor| query.sharded().all(|table| anchor.keeps(table));
    for anchor in anchors.iter().filter(keeps_all) {
        placements.extend(Placer { subject, sources: &sources, anchor: Some(anchor) }.place(false)?);
    }
    placements.sort_by(|a, b| a.cost.total_cmp(&b.cost));
    if let Some(planned) = placements.iter().filter(|placement| placement.moves.is_empty()).find_map(finish) {
        return Ok(Some(planned));
    }

    let others = anchors.iter().filter(|anchor| !keeps_all(anchor)).map(Some);
    for anchor in others.chain((subject.goal != Goal::Scan).then_some(None)) {
        placements.extend(Placer { subject, sources: &sources, anchor }.place(false)?);
    }
    for anchor in anchors.iter().filter(|_| query.levels.len() > 1) {
        placements.extend(Placer { subject, sources: &sources, anchor: Some(anchor) }.place(true)?);
    }
    placements.sort_by(|a, b| a.cost.total_cmp(&b.cost));
    Ok(placements.iter().find_map(finish))
}

struct Placer<'p, 'n, 's, 'q, 'a> {
    subject: &'p Subject<'s, 'q, 'a>,
    sources: &'p Sources<'p, 's, 'q, 'a>,
    anchor: Option<&'n Anchor<'a>>,
}

impl<'n, 'a> Placer<'_, 'n, '_, '_, 'a> {
    /// A subquery that has both a table that can stay and one that cannot moves as a whole, unless `opens_subqueries`.
    fn place(&self, opens_subqueries: bool) -> Found<Placement<'n, 'a>> {
        let query = self.subject.query;
        let mut moves = Vec::new();
        let mut has_moved = vec![false; query.levels.len()];
        let is_unstable = |level| self.anchor.is_some_and(|anchor| is_unstable(query, &anchor.driver, level));
        for level in TOP + 1..query.levels.len() {
            if has_moved[level] || !self.is_movable(level) {
                continue;
            }
            let tables = || query.tables().map(|(item, _)| item).filter(|&item| query.is_inside(item, level));
            let has_kept = || tables().any(|item| query.as_sharded(item).is_some() && !self.is_misplaced(item));
            let has_misplaced = tables().any(|item| self.is_misplaced(item)) && !(opens_subqueries && has_kept());
            let is_sent = query.reader(level).is_some_and(|item| self.is_sent(item));
            if (has_misplaced || is_sent || query.inside(level).any(is_unstable))
                && let Some(source) = self.sources.of(Unit::Level(level))?
            {
                has_moved[query.inside(level)].fill(true);
                moves.push(self.delivered(Unit::Level(level), source));
            }
        }
        if (0..query.levels.len()).any(|level| !has_moved[level] && is_unstable(level)) {
            return Ok(None);
        }
        for (item, _) in query.tables().filter(|&(item, _)| !has_moved[query.items[item].level]) {
            if self.is_misplaced(item) {
                let Some(source) = self.sources.of(Unit::Table(item))? else { return Ok(None) };
                moves.push(self.delivered(Unit::Table(item), source));
            }
        }
        let kept: Vec<_> =
            query.sharded().filter(|it| !has_moved[query.items[it.key.item].level] && self.keeps(*it)).collect();
        let is_divided = |var: &Var| {
            kept.iter().any(|table| table.key == *var) || moves.iter().any(|it| it.divided_by.unzip().1 == Some(*var))
        };
        let is_whole =
            self.anchor.is_none_or(|it| it.columns.iter().all(is_divided) && it.on_shards != kept.is_empty());
        Ok(is_whole.then(|| self.priced(moves, &kept, &has_moved)))
    }

    fn keeps(&self, table: Sharded) -> bool {
        self.anchor.is_some_and(|anchor| anchor.keeps(table))
    }

    fn is_sent(&self, item: ItemId) -> bool {
        self.anchor.is_some_and(|anchor| anchor.columns.iter().any(|var| var.item == item))
    }

    fn is_misplaced(&self, item: ItemId) -> bool {
        let query = self.subject.query;
        match query.as_sharded(item) {
            Some(table) => !self.keeps(table),
            None => self.is_sent(item) || query.table(item).is_some_and(|it| it.placement == analysis::Placement::Home),
        }
    }

    fn is_movable(&self, level: LevelId) -> bool {
        let query = self.subject.query;
        let holds_anchor = |anchor: &Anchor| anchor.driver.path.iter().any(|it| query.inside(level).contains(it));
        query.is_closed(level) && !self.anchor.is_some_and(holds_anchor)
    }

    fn delivered(&self, unit: Unit, source: Rc<Source>) -> Move {
        let columns = source.columns.iter().enumerate().filter_map(|(position, var)| Some((position, (*var)?)));
        let mut usable = columns.filter(|&(_, var)| self.can_divide(unit, var));
        let query = self.subject.query;
        let probed = unit.item(query).and_then(|item| probes::probed_column(query, item));
        let probed = probed.and_then(|var| source.columns.iter().position(|&column| column == Some(var)));
        Move { unit, divided_by: usable.next(), probed, source }
    }

    fn can_divide(&self, unit: Unit, var: Var) -> bool {
        let (query, flow) = (self.subject.query, &self.subject.planner.flow);
        let Some(anchor) = self.anchor else { return false };
        if let Some(own) = anchor.columns.iter().find(|own| own.item == var.item) {
            return *own == var;
        }
        // What a subquery's own joins say of a column does not hold for the rows that they pad with NULLs.
        let is_outside = |from: Var| !matches!(unit, Unit::Level(level) if query.is_inside(from.item, level));
        self.subject.search.prices.strategy != Strategy::Broadcast
            && query.hashed_column(var).is_some()
            && (!anchor.on_shards || can_receive(query, anchor.driver.table, var))
            && flow.edges().any(|(from, to)| to == var && is_outside(from) && anchor.driver.reaches(from))
    }

    fn priced(&self, moves: Vec<Move>, kept: &[Sharded<'a>], has_moved: &[bool]) -> Placement<'n, 'a> {
        let Subject { query, estimates, search, .. } = self.subject;
        let prices = &search.prices;
        let delivery = |it: &Move| match (self.anchor, it.divided_by) {
            (None, _) => prices.gathered(it.source.size, matches!(it.unit, Unit::Table(_))),
            // No strategy has a better way for the totals of a subquery.
            (_, None) if it.source.size.rows <= 1.0 && matches!(it.unit, Unit::Level(_)) => {
                prices.partitioned(it.source.size)
            }
            (_, None) => prices.broadcast(it.source.size),
            (_, Some(_)) => prices.partitioned(it.source.size),
        };
        let (spatial, grid) = Whereabouts { subject: self.subject, moves: &moves, kept, has_moved }.cheapest();
        let inputs = spatial + moves.iter().map(|it| it.source.cost + delivery(it) + self.rescans(it)).sum::<f64>();
        let Some(anchor) = self.anchor else {
            // One group also makes all the joined rows.
            let cost = inputs + prices.step() + Size { rows: estimates.joined(TOP), width: self.width() }.moved();
            return Placement { anchor: None, moves, pooled: None, grid: None, cost, rows: estimates.result(TOP) };
        };

        // Each shard hashes what is broadcast, and picks its own rows out of its group's part of the rest.
        let repeated = |copies: f64| -> f64 {
            let price = |it: &Move| if it.divided_by.is_some() { READ / prices.groups } else { HASH };
            moves.iter().map(|it| it.source.size.rows * price(it) * copies).sum()
        };
        let shards = if anchor.on_shards { query.spread_of(anchor.driver.table.colocation).0 } else { prices.groups };
        let work = |copies: f64| repeated(copies) + self.finish(anchor, copies).0;
        let pooled = match *kept {
            [only] if grid.is_some() => Some(only),
            [only] if can_pool(query, only) && (!moves.is_empty() || self.subject.goal != Goal::Whole) => {
                // PostgreSQL has no statistics for the union of the shards, so it must be worth it.
                let bar = prices.step() + estimates.stored(only.key.item) * READ / 2.0;
                (work(shards) - work(prices.groups) > bar).then_some(only)
            }
            _ => None,
        };
        let copies = if pooled.is_some() { prices.groups } else { shards };
        let (cost, rows) = (inputs + work(copies), self.finish(anchor, copies).1);
        Placement { anchor: Some(anchor), moves, pooled, grid, cost, rows }
    }

    /// The price of merging the rows of so many copies of the fragment, and the rows that then remain.
    fn finish(&self, anchor: &Anchor, copies: f64) -> (f64, f64) {
        let Subject { query, estimates, search, goal, .. } = self.subject;
        let top = &query.levels[TOP];
        let has_whole_groups = groups_by(query, TOP, anchor.driver.key);
        let is_apart = has_whole_groups && keeps_apart(query, TOP, anchor.driver.key);
        let mut rows = estimates.groups(TOP);
        if !is_apart {
            rows = values_among(estimates.joined(TOP), rows * copies).max(rows);
        }
        if let Some(limit) = estimates.limit(TOP).filter(|_| has_whole_groups) {
            rows = rows.min(limit * copies);
        }
        match goal {
            // A partial result's rows are priced by their reader too, but here they tell the anchors apart.
            Goal::Partial | Goal::Scan => (rows - estimates.groups(TOP), rows),
            Goal::Whole if is_apart && top.sort.is_empty() && !top.is_limited() => (0.0, estimates.result(TOP)),
            Goal::Whole => (search.prices.partitioned(Size { rows, width: self.width() }), estimates.result(TOP)),
        }
    }

    fn width(&self) -> f64 {
        self.subject.query.levels[TOP].outputs.iter().map(|output| self.subject.estimates.width(output.var)).sum()
    }

    /// The price of finding an input's rows for each outer row, where PostgreSQL cannot hash them once.
    fn rescans(&self, moved: &Move) -> f64 {
        let Subject { query, estimates, search, .. } = self.subject;
        let Some(item) = moved.unit.item(query) else { return 0.0 };
        let (own, rows) = (&query.items[item], moved.source.size.rows);
        let levels = probes::per_row_levels(query, own.level);
        let evaluations: f64 = match own.nullable_from {
            _ if !levels.is_empty() => {
                levels.iter().filter_map(|&it| query.parent(it)).map(|it| estimates.joined(it)).product()
            }
            Some(_) if !compares_for_equality(query, item) => {
                let preserved = query.items_of(own.level).filter(|&other| query.items[other].nullable_from.is_none());
                preserved.map(|other| estimates.filtered(other)).fold(1.0, f64::max)
            }
            _ => return 0.0,
        };
        match (moved.probed, moved.divided_by) {
            (Some(_), _) => (rows + evaluations) * PROBE,
            (None, Some(_)) => evaluations * rows / search.prices.groups * READ,
            (None, None) => evaluations * rows * READ,
        }
    }
}

/// Whether some `=` has an item on one side and others on the other, so that PostgreSQL can hash the join.
fn compares_for_equality(query: &Query, item: ItemId) -> bool {
    (0..query.conditions.len()).any(|index| {
        let is_equality = match query.conditions[index].test {
            Test::Expression(NodeEnum::AExpr(test)) => {
                test.kind() == AExprKind::AexprOp && calls::is_equality(test, query.context.facts)
            }
            test => matches!(test, Test::Using(..)),
        };
        is_equality && matches!(query.items_tested(index)[..], ref items @ [_, _, ..] if items.contains(&item))
    })
}

/// An index look-up for each row would have to try every shard of a union.
pub fn can_pool(query: &Query, table: Sharded) -> bool {
    let item = table.key.item;
    let mut levels = std::iter::successors(Some(query.items[item].level), |&level| query.parent(level));
    levels.all(|level| !query.is_correlated(level)) && relations::system_columns(query, item).is_empty()
}
