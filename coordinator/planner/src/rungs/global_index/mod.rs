//! What global indexes mean for a statement: whether it changes one, conflicts on one, or can be routed by one.

mod look_up;
mod matching;
mod upsert;

use super::Planner;
use crate::PlanError;
use crate::analysis::Query;
use crate::indexed::Indexed;
use crate::plan::Step;
use crate::rewrite::{self, Supplies};
use pg_query::NodeEnum;

/// The statement's step, and the way through global indexes if there is one.
pub fn plan(query: &Query, supplies: &Supplies, is_derived: bool) -> Result<(Step, Option<Indexed>), PlanError> {
    upsert::check_partitions(query)?;
    if query.sharded().all(|sharded| sharded.table.relation.global_indexes().is_empty()) {
        return Ok((super::plan(query, supplies, is_derived)?, None));
    }
    let edits = &rewrite::common(query, supplies)?;
    let planner = Planner::new(query, supplies, edits, is_derived);
    if let Some(upsert) = upsert::plan(&planner)? {
        return Ok((upsert::outside_own_statement(), Some(Indexed::Upsert(upsert))));
    }
    let step = super::plan(query, supplies, is_derived)?;
    Ok((step, look_up::plan(&planner).map(Indexed::LookUp)))
}

/// Whether it may change an entry, in its targets or through their foreign keys.
pub fn changes_indexes(query: &Query) -> bool {
    query.writes().any(|(level, write)| {
        let Some(relation) = query.table(write.target).map(|table| table.relation) else { return false };
        let Some(indexing) = &relation.indexing else { return false };
        let is_watched = |name: &str| {
            relation.column(name).is_some_and(|column| indexing.watched.contains(&relation.columns[column].number))
        };
        let updates = write.assignments.iter().any(|(name, _)| indexing.watches_all || is_watched(name));
        match query.levels[level].node {
            Some(NodeEnum::UpdateStmt(_)) => updates,
            Some(NodeEnum::InsertStmt(_)) => updates || indexing.covers_new_rows(),
            _ => true,
        }
    })
}
