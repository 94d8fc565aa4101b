//! The last rung: the rows and columns that a statement needs go to one group, which runs it.

use super::Planner;
use super::inputs::Inputs;
use crate::PlanError;
use crate::analysis::{ItemId, Meaning, Placement, Query, Table};
use crate::facts::RelationKind;
use crate::plan::{Step, Target};

pub fn plan(planner: &Planner) -> Result<Step, PlanError> {
    let query = planner.query;
    let is_read = query.writes().next().is_none() && !query.effects.locks_rows;
    let mut needs_home = !is_read || query.traits().wants_home() || query.effects.opaque;
    let mut inputs = Inputs::new(planner);
    for (item, table) in query.tables() {
        // Inputs share one snapshot, so a read takes its other tables as inputs too.
        if query.as_sharded(item).is_some() || is_read && is_worth_moving(query, item, table) {
            inputs.add_table(item, table)?;
        } else {
            needs_home = true;
        }
    }
    Ok(inputs.into_step(if needs_home { Target::Home } else { Target::AnyGroup }))
}

/// Whether an undistributed or reference table is an ordinary one, used in ordinary ways.
fn is_worth_moving(query: &Query, item: ItemId, table: Table) -> bool {
    let relation = table.relation;
    let is_users = table.placement == Placement::Reference || !crate::hiding::is_catalog(relation);
    let is_stored = matches!(relation.kind, RelationKind::Table | RelationKind::Partitioned) && !relation.temporary;
    let is_special =
        |meaning| matches!(meaning, Meaning::System(owner, _) | Meaning::RowFunction(owner) if owner == item);
    is_users && is_stored && !query.references.values().any(|reference| is_special(reference.meaning))
}
