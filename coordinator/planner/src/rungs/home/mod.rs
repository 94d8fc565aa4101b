//! The first rung: a statement that names no distributed table runs whole in one group.

mod delegate;

use super::{access, run};
use crate::analysis::{Placement, Query};
use crate::plan::{Access, Step, Target};
use crate::syntax::splice::Edits;

pub fn plan(query: &Query, edits: &Edits) -> Step {
    if let Some(delegated) = delegate::plan(query, edits) {
        return delegated;
    }
    let mut tables = query.tables().peekable();
    let reads_only_copies = tables.peek().is_some() && tables.all(|(_, table)| table.placement == Placement::Reference);
    let effects = &query.effects;
    let is_portable = !query.traits().wants_home() && !effects.opaque && !effects.locks_rows;
    let access = access(query);
    let target =
        if reads_only_copies && is_portable && access == Access::Read { Target::AnyGroup } else { Target::Home };
    run(target, edits.render_all(), access, Vec::new())
}
