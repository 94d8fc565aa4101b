//! Spells out what a statement leaves implicit. Each pass yields new text, which is parsed and analysed afresh.

pub mod defaults;
pub mod insert;
mod partitions;
mod sequences;
pub mod view_copies;
mod view_targets;
mod views;

use crate::analysis::Query;
use crate::rewrite::Supplies;
use crate::syntax::splice::Edits;
use crate::{PlanError, Statement};

/// Makes the changes of the first pass that has any. None once no pass has.
pub fn step(
    query: &Query,
    supplies: &Supplies,
    parameter_types: &mut Vec<u32>,
) -> Result<Option<Statement>, PlanError> {
    let mut edits = Edits::new(query.statement);
    view_targets::rewrite(query, &mut edits)?;
    if edits.is_empty() {
        views::inline(query, &mut edits)?;
    }
    if edits.is_empty() {
        partitions::spell_out(query, &mut edits)?;
    }
    if edits.is_empty() {
        defaults::spell_out(query, &mut edits)?;
    }
    if edits.is_empty() {
        sequences::supply(query, supplies, parameter_types, &mut edits)?;
    }
    (!edits.is_empty()).then(|| crate::reparse(&edits.render_all().to_string())).transpose()
}
