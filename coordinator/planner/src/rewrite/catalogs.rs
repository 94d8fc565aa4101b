//! Puts what clients should see in place of the system catalogs, and of the functions that answer for one group only.

use super::relations::{restate_dependent_columns, scan, substitute, system_columns};
use crate::analysis::{ItemId, Query, Table};
use crate::hiding::Disguise;
use crate::syntax::splice::{Edits, sql};
use crate::syntax::tree::strings;
use crate::{PlanError, identifier, provisions, refuse};

pub fn disguise(query: &Query, item: ItemId, table: Table, how: &Disguise, edits: &mut Edits) -> Result<(), PlanError> {
    let (own, relation) = (&query.items[item], table.relation);
    let mut columns = Vec::new();
    for (position, column) in relation.columns.iter().enumerate() {
        let shown = how.columns.get(&column.name).filter(|_| own.needed[position]).cloned();
        let shown = shown.unwrap_or_else(|| identifier(&column.name));
        let alias = identifier(own.columns[position]);
        columns.push(if shown == alias { shown } else { format!("{shown} AS {alias}") });
    }
    let system = system_columns(query, item);
    if !system.is_empty() && own.starred {
        return refuse("a system column of a catalog cannot be selected together with *", "List the columns.");
    }
    columns.extend(system.iter().map(|&name| name.to_owned()));
    let (source, filter) = (how.source.as_str(), how.filter.as_str());
    let from = scan(query, table, source.into(), edits);
    substitute(query, item, table, sql!["(SELECT ", columns.join(", "), " FROM ", from, " WHERE ", filter, ")"], edits);
    restate_dependent_columns(query, item, table, edits)
}

/// The calls keep their names, and so their columns do.
pub fn redirect_calls(query: &Query, edits: &mut Edits) {
    if query.effects.provisions.is_empty() {
        return;
    }
    for call in provisions::calls_in(query) {
        let Some(provision) = provisions::of_builtin(call, query) else { continue };
        let span = query.statement.tokens.name(call.location, call.funcname.len());
        let (name, comma) =
            (strings(&call.funcname).pop().unwrap_or_default(), if call.args.is_empty() { "" } else { ", " });
        edits.replace(span.start..span.end + 1, format!("howdah.{name}({}{comma}", provision.provided()));
    }
}
