//! The last rung: the rows and columns that a statement needs go to one group, which runs it.

use super::inputs::Inputs;
use super::{Planner, retained};
use crate::PlanError;
use crate::analysis::{ItemId, Meaning, Placement, Query, Sharded, TOP, Table};
use crate::facts::RelationKind;
use crate::plan::{Step, Target};

pub fn plan(planner: &Planner) -> Result<Step, PlanError> {
    let query = planner.query;
    let is_read = query.writes().next().is_none() && !query.effects.locks_rows;
    let mut needs_home = !is_read || query.traits().wants_home() || query.effects.opaque;
    let mut inputs = Inputs::new(planner);
    // Rows are locked where they are, so such a subquery is planned on its own.
    for level in TOP + 1..query.levels.len() {
        let locks_shards =
            |it: Sharded| it.table.is_locked && query.inside(level).contains(&query.items[it.key.item].level);
        let is_locking = query.levels[level].has_locking_clause() && query.sharded().any(locks_shards);
        // PostgreSQL would stop locking when an outer limit is reached.
        let is_cut_short = query.levels[..level].iter().any(|outer| outer.end > level && outer.is_limited())
            && !query.levels[level].is_limited();
        if is_locking && !is_cut_short && !inputs.moved[level] && query.is_closed(level) {
            inputs.add_subquery(level)?;
        }
    }
    for (item, table) in query.tables() {
        if inputs.has_moved(item) {
            continue;
        }
        // Inputs share one snapshot, so a read takes its other tables as inputs too.
        if query.as_sharded(item).is_some()
            || is_read && is_worth_moving(query, item, table)
            || retained::wants_input(planner, item, table)
        {
            inputs.add_table(item, table)?;
        } else {
            needs_home = true;
        }
    }
    inputs.adapt_to_retention()?;
    Ok(inputs.into_step(if needs_home { Target::Home } else { Target::AnyGroup }))
}

/// Whether an undistributed or reference table is an ordinary one, used in ordinary ways.
pub fn is_worth_moving(query: &Query, item: ItemId, table: Table) -> bool {
    let relation = table.relation;
    let is_users = table.placement == Placement::Reference || !crate::hiding::is_catalog(relation);
    let is_stored = matches!(relation.kind, RelationKind::Table | RelationKind::Partitioned) && !relation.temporary;
    let is_special =
        |meaning| matches!(meaning, Meaning::System(owner, _) | Meaning::RowFunction(owner) if owner == item);
    is_users && is_stored && !query.references.values().any(|reference| is_special(reference.meaning))
}
