//! Runs a statement that writes or locks rows beside them. Whatever a shard does not have, it gets whole as an input.

use super::inputs::{self, Inputs};
use super::{Planner, retained};
use crate::analysis::{LevelId, Placement, Sharded, TOP};
use crate::locality::{Driver, is_unstable};
use crate::plan::{Access, Fragment, Sql, Step};
use crate::syntax::splice::sql;
use crate::syntax::tree::nodes;
use crate::{PlanError, refuse};
use pg_query::NodeEnum;
use pg_query::protobuf::LockWaitPolicy;
use std::ops::Range;

/// Turns the subqueries and tables that the driver's shards cannot evaluate into inputs.
pub fn inputs<'p, 'q, 'a>(planner: &'p Planner<'q, 'a>, driver: &Driver) -> Result<Inputs<'p, 'q, 'a>, PlanError> {
    if planner.query.levels[TOP].traits.needs_home {
        return refuse_level(planner, TOP);
    }
    inputs_of(planner, driver, planner.query.inside(TOP))
}

/// The same for some levels only. The caller sees to the top level's own expressions.
pub fn inputs_of<'p, 'q, 'a>(
    planner: &'p Planner<'q, 'a>,
    driver: &Driver,
    levels: Range<LevelId>,
) -> Result<Inputs<'p, 'q, 'a>, PlanError> {
    let query = planner.query;
    let is_foreign = |item| match query.table(item) {
        _ if !levels.contains(&query.items[item].level) => false,
        Some(table) if retained::wants_input(planner, item, table) => true,
        Some(table) if table.placement == Placement::Reference => table.is_locked,
        Some(_) => query.as_sharded(item).is_none_or(|other| !driver.covers(other)),
        None => false,
    };
    let is_misplaced =
        |level: LevelId| level != TOP && query.levels[level].traits.needs_home || is_unstable(query, driver, level);
    let misplaced: Vec<_> = (0..query.levels.len()).map(is_misplaced).collect();
    let mut troubled = misplaced.clone();
    (0..query.items.len()).filter(|&item| is_foreign(item)).for_each(|item| troubled[query.items[item].level] = true);

    let mut inputs = Inputs::new(planner);
    for level in levels.clone().filter(|&level| level != TOP) {
        let inside = query.inside(level);
        // A lock that an outer level takes would not follow a subquery that moves.
        let is_locked_from_outside =
            query.tables().any(|(item, table)| table.is_locked && query.items[item].level == level)
                && !query.levels[level].has_locking_clause();
        let is_fixed = is_locked_from_outside || driver.path.iter().any(|it| inside.contains(it));
        if !inputs.moved[level] && !is_fixed && query.is_closed(level) && troubled[inside].contains(&true) {
            inputs.add_subquery(level)?;
        }
    }
    if let Some(level) = levels.clone().find(|&level| misplaced[level] && !inputs.moved[level]) {
        return refuse_level(planner, level);
    }
    for (item, table) in query.tables().filter(|&(item, _)| is_foreign(item)) {
        if inputs.has_moved(item) {
            continue;
        }
        if table.relation.disguise.is_some() {
            let what = "a statement that writes or locks a distributed table cannot join a system catalog";
            return refuse(what, "Read it in a subquery.");
        }
        inputs.add_table(item, table)?;
    }
    inputs.adapt_to_retention()?;
    Ok(inputs)
}

pub fn refuse_level<T>(planner: &Planner, level: LevelId) -> Result<T, PlanError> {
    if planner.query.levels[level].traits.needs_home {
        refuse(
            "a statement that writes or locks a distributed table cannot use sequences, system catalogs or session \
             state for each row here",
            "Compute the value first, or in a subquery that does not refer to the row.",
        )
    } else {
        refuse(
            "each shard would evaluate a volatile or limited part of this statement anew",
            "Compute that part first, or in a subquery that stands alone.",
        )
    }
}

/// Runs `sql` on each of the driver's shards.
pub fn fragment(planner: &Planner, driver: &Driver, inputs: Inputs, sql: Sql, access: Access) -> Step {
    let query = planner.query;
    let waits = |it: &Sharded| it.table.is_target || it.table.is_locked && !skips_locked(planner, it);
    let waiting = query.sharded().filter(|it| waits(it) && !inputs.has_moved(it.key.item));
    let checks: Vec<_> = waiting.map(|sharded| meets_moved_row(planner, sharded)).collect();
    let recheck = (!checks.is_empty() && access != Access::TopLevelWrite).then(|| Sql::join(checks, " OR "));
    Step::Run(Fragment {
        target: planner.flow.target(driver.table),
        sql,
        access,
        inputs: inputs.list,
        recheck,
        merge: None,
    })
}

/// Whether the clauses of a locked table's level all say `SKIP LOCKED`.
pub fn skips_locked(planner: &Planner, locked: &Sharded) -> bool {
    let level = &planner.query.levels[planner.query.items[locked.key.item].level];
    let skips = |node: &NodeEnum| matches!(node, NodeEnum::LockingClause(it) if it.wait_policy() == LockWaitPolicy::LockWaitSkip);
    level.has_locking_clause() && level.select.is_some_and(|select| nodes(&select.locking_clause).all(skips))
}

fn meets_moved_row(planner: &Planner, sharded: Sharded) -> Sql {
    if sharded.table.relation.view.is_some() {
        let view = sharded.table.relation.qualified_name();
        return format!("(SELECT howdah.check_departures_below(CAST(NULL AS {view})))").into();
    }
    let since = if planner.is_retained { ", howdah.retained_snapshot()" } else { "" };
    let rows = format!("howdah.moved_rows(CAST(NULL AS {}){since})", sharded.table.relation.qualified_name());
    let filter = inputs::filter(planner, sharded.key.item, sharded.table);
    sql!["(SELECT howdah.fail_on_moved_row() FROM ", rows, filter, " LIMIT 1)"]
}
