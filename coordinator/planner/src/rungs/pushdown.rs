//! The third rung: every shard runs the query, and one group merges their rows if that is needed.

use super::{Planner, aggregates, merge_rows, run};
use crate::analysis::{LevelId, Meaning, Query, Source, TOP, calls};
use crate::locality::{Driver, groups_by, is_unstable, keeps_apart};
use crate::plan::{Access, Sql, Step};
use crate::syntax::tree;
use pg_query::NodeEnum;

pub fn plan(planner: &Planner) -> Option<Step> {
    let query = planner.query;
    if query.writes().next().is_some() || query.effects.locks_rows {
        return None;
    }
    divided(planner, &drivers(planner, TOP), false)
}

/// Runs a read on the shards of one of these drivers, each of which has all that its shards need.
pub fn divided(planner: &Planner, drivers: &[Driver], is_spread: bool) -> Option<Step> {
    let query = planner.query;
    let top = &query.levels[TOP];
    let mut whole_groups = drivers.iter().filter(|driver| groups_by(query, TOP, driver.key));
    let is_unordered = top.sort.is_empty() && !top.is_limited();
    if let Some(driver) = whole_groups.clone().find(|driver| is_unordered && keeps_apart(query, TOP, driver.key)) {
        return Some(on_shards(planner, driver, planner.on_shards.render_all()));
    }
    match whole_groups.next() {
        Some(driver) if !may_yield_records(query) => merge_rows::plan(planner, driver),
        Some(_) => None,
        None => {
            let driver = drivers.first()?;
            aggregates::plan(planner, driver, is_spread).or_else(|| aggregates::regroup::plan(planner, driver))
        }
    }
}

/// The tables by which a level can be divided so that each shard needs only its own rows and reference tables.
pub fn drivers<'a>(planner: &Planner<'_, 'a>, root: LevelId) -> Vec<Driver<'a>> {
    // Enough for any real query, and it keeps planning linear.
    const CANDIDATES: usize = 32;
    let query = planner.query;
    let read = || query.sharded().filter(|sharded| root == TOP || !sharded.table.is_target);
    let candidates = read().filter(|_| planner.runs_in_any_group()).take(CANDIDATES);
    let is_enough = |driver: &Driver| {
        read().all(|other| driver.covers(other))
            && !(root..query.levels.len()).chain(1..root).any(|level| is_unstable(query, driver, level))
    };
    candidates.filter_map(|table| Driver::of(query, &planner.flow, table, root)).filter(is_enough).collect()
}

/// Runs a read on each of the driver's shards.
pub fn on_shards(planner: &Planner, driver: &Driver, sql: Sql) -> Step {
    run(planner.flow.target(driver.table), sql, Access::Read, Vec::new())
}

/// Whether a column may have a pseudo-type, whose values cannot pass from one fragment to another.
pub fn may_yield_records(query: &Query) -> bool {
    let is_record = |node: &NodeEnum| match (node, query.meaning(node)) {
        (NodeEnum::RowExpr(_), _) => true,
        (NodeEnum::FuncCall(call), _) => calls::overloads(call, query.context.facts).any(|it| it.returns_pseudo_type),
        (_, Some(Meaning::WholeRow(item))) => !matches!(query.items[item].source, Source::Table(_)),
        (_, meaning) => meaning == Some(Meaning::Unknown),
    };
    query.levels.iter().any(|level| {
        let terms = level.sort.iter().chain(&level.distinct_on).chain(&level.group).map(|term| term.node);
        let rows = level.select.into_iter().flat_map(tree::rows).flat_map(tree::nodes);
        let mut values = level.outputs.iter().map(|output| output.node).chain(terms).flatten().chain(rows);
        values.any(|value| tree::contains(value, is_record))
    })
}
