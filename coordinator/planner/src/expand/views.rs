//! Replaces views of distributed tables and of the catalogs by their definitions.

use crate::analysis::{Placement, Query, Table};
use crate::facts::View;
use crate::rewrite::relations;
use crate::syntax::splice::Edits;
use crate::{PlanError, refuse};
use howdah_common::catalog::Distribution;
use howdah_common::error::{SqlError, SqlState};

/// The view that a table is, if it reads a distributed table and its copies are not used.
pub fn of_shards<'a>(query: &Query, table: Table<'a>) -> Option<&'a View> {
    let is_sharded = |id| matches!(query.context.database.tables.get(id), Some(Distribution::Sharded { .. }));
    table.relation.view.as_ref().filter(|view| table.placement == Placement::Home && view.reads.iter().any(is_sharded))
}

/// The view that a table is, if what it reads of the catalogs can be filtered.
fn of_catalogs(table: Table<'_>) -> Option<&View> {
    let is_plain = |view: &&View| view.is_expandable(false) && !view.is_recursive && !table.is_locked;
    table
        .relation
        .view
        .as_ref()
        .filter(|view| view.reads_catalogs && table.placement == Placement::Home)
        .filter(is_plain)
}

pub fn inline(query: &Query, edits: &mut Edits) -> Result<(), PlanError> {
    let mut inlined = vec![false; query.items.len()];
    for (item, table) in query.tables() {
        let Some(view) = of_shards(query, table).or_else(|| of_catalogs(table)).filter(|_| !table.is_target) else {
            continue;
        };
        let name = &table.relation.name;
        if !view.may_select_a_column {
            let denied = format!("permission denied for view {name}");
            return Err(SqlError::raised(SqlState::INSUFFICIENT_PRIVILEGE, denied).into());
        }
        if !view.is_expandable(table.is_locked) {
            return refuse(
                format!("view \"{name}\" combines rows of several shards, so it cannot use its owner's rights"),
                "Give the role the same privileges on the view and its tables, or set security_invoker on the view.",
            );
        }
        if view.is_recursive {
            let endless = format!("infinite recursion detected in rules for relation \"{name}\"");
            return Err(SqlError::raised(SqlState("42P17"), endless).into());
        }
        let definition = view.definition.trim().trim_end_matches(';');
        let renames = table.node.alias.as_ref().is_some_and(|alias| !alias.colnames.is_empty());
        // OFFSET keeps the caller's conditions from running before the view's own.
        let fence = if view.barrier { " OFFSET 0" } else { "" };
        let subquery = if renames || view.barrier {
            let columns = relations::renamed_columns(query, item, table).join(", ");
            format!("(SELECT {columns} FROM ({definition}) AS definition{fence})")
        } else {
            format!("({definition})")
        };
        relations::substitute(query, item, table, subquery.into(), edits);
        inlined[item] = true;
    }
    relations::detach_references(query, &inlined, edits)
}
