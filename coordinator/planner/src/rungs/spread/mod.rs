//! The fourth rung: a read whose tables are not co-located runs in steps, each of them beside as many rows as possible.
//!
//! One table or subquery, the `anchor`, divides the statement's rows by the hash of a column. Whatever is co-located
//! with it stays in place. Every other table or subquery is a query of its own (`sources`), which is cut down by the
//! keys of its neighbours (`keys`), planned in the same way, and then repartitioned or broadcast (`placement`). The
//! statement then is one that can be pushed down (`assembly`). `rewrites` offer other texts with the same answer, and
//! `search` takes the one whose best placement costs least at these `prices`. A `spatial` join may take a `grid`.

mod anchor;
mod assembly;
mod grid;
mod keys;
mod placement;
mod prices;
mod rewrites;
mod search;
mod sources;
mod spatial;

pub use prices::Strategy;

use super::{Planner, gather};
use crate::PlanError;
use crate::analysis::{Placement, Query, TOP, Test};
use crate::estimate::Estimates;
use crate::plan::Step;
use prices::Prices;
use search::{Goal, Search};

/// Planning takes more than linear time in the number of tables.
const MOST_ITEMS: usize = 64;

/// Falls back on gathering.
pub fn plan(planner: &Planner) -> Result<Step, PlanError> {
    let query = planner.query;
    let gathered = gather::plan(planner)?;
    let strategy = Strategy::chosen(query.context)?;
    if strategy == Strategy::Gather || !can_spread(query) {
        return Ok(gathered);
    }
    let search = Search::new(planner, Prices::new(strategy, query));
    Ok(match search.improve(planner, Goal::Whole)? {
        Some(planned) if !planned.only_gathers => {
            Step::Spread { step: Box::new(planned.step), otherwise: Box::new(gathered) }
        }
        _ => gathered,
    })
}

/// Improves on a read that is `pushed` down, if it would probe each shard for many geometries of a reference table.
pub fn with_grid(planner: &Planner, pushed: Step) -> Result<Step, PlanError> {
    let query = planner.query;
    if spatial::joins(query).next().is_none() || !can_spread(query) {
        return Ok(pushed);
    }
    let search = Search::new(planner, Prices::new(Strategy::chosen(query.context)?, query));
    Ok(match search.improve(planner, Goal::Whole)?.filter(|planned| planned.has_grid) {
        Some(planned) => Step::Spread { step: Box::new(planned.step), otherwise: Box::new(pushed) },
        None => pushed,
    })
}

/// Whether it is a read of which any part may be evaluated in any group, and more than once.
fn can_spread(query: &Query) -> bool {
    let is_read = query.writes().next().is_none() && !query.effects.locks_rows && query.kept.is_empty();
    let is_readable = query.tables().all(|(item, table)| {
        table.sample.is_none() && (table.placement != Placement::Home || gather::is_worth_moving(query, item, table))
    });
    // The select list and the order of the result are still evaluated once for each row.
    let is_volatile = query.levels[TOP + 1..].iter().any(|level| level.traits.volatile)
        || query.levels[TOP].has_volatile_source
        || query
            .conditions
            .iter()
            .any(|it| matches!(it.test, Test::Expression(node) if query.traits_of(node).volatile));
    is_read && is_readable && !is_volatile && !query.traits().wants_home() && query.items.len() <= MOST_ITEMS
}

/// One of the statements that the search looks at.
struct Subject<'s, 'q, 'a> {
    search: &'s Search<'s>,
    planner: &'s Planner<'q, 'a>,
    query: &'q Query<'a>,
    estimates: Estimates<'q, 'a>,
    goal: Goal,
}
