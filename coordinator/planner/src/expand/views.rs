//! Replaces views of distributed tables by their definitions.

use crate::analysis::Query;
use crate::rewrite::relations;
use crate::syntax::splice::Edits;
use crate::{PlanError, refuse};
use howdah_common::catalog::Distribution;
use howdah_common::error::{SqlError, SqlState};

pub fn inline(query: &Query, edits: &mut Edits) -> Result<(), PlanError> {
    let mut inlined = vec![false; query.items.len()];
    for (item, table) in query.tables() {
        let (name, Some(view)) = (&table.relation.name, &table.relation.view) else { continue };
        let mut below = view.reads.iter().filter_map(|id| query.context.database.tables.get(id));
        if table.is_target {
            continue;
        }
        if table.is_locked && below.clone().next().is_some() && !view.allows("UPDATE") {
            let what = format!("view \"{name}\" cannot lock a distributed or reference table with its owner's rights");
            return refuse(what, "Grant UPDATE on the view and its tables, or name the table itself.");
        }
        if below.all(|distribution| *distribution == Distribution::Reference && !table.is_locked) {
            continue;
        }
        if !view.may_select_a_column {
            let denied = format!("permission denied for view {name}");
            return Err(SqlError::raised(SqlState::INSUFFICIENT_PRIVILEGE, denied).into());
        }
        if !view.may_select || !view.same_rights {
            return refuse(
                format!("view \"{name}\" cannot read a distributed table with its owner's rights"),
                "Grant SELECT on the view and its tables, or set security_invoker on the view.",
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
