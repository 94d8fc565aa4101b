//! Takes a view as a distributed table, whose shards are its copies, where spelling it out would change its meaning.
//!
//! PostgreSQL itself then applies the owner's rights, the check option, the barrier and the triggers.

use super::view_targets;
use crate::analysis::{ItemId, Placement, Query, Source, Table};
use howdah_common::catalog::Distribution;
use pg_query::NodeEnum;

/// Follows the binding of a statement, which says how each view is used.
pub fn place(query: &mut Query) {
    let tables: Vec<_> = query.tables().filter(|(_, table)| table.relation.view.is_some()).collect();
    for (item, table) in tables {
        if let Some(placement) = placement(query, item, table) {
            query.items[item].source = Source::Table(Table { placement, ..table });
            query.effects.code.changes_indexes |= table.is_target && table.relation.indexing.is_some();
        } else if table.is_target {
            // A view of reference tables is written at home, as they are.
            let is_copied = |id: &&_| query.context.database.tables.get(id) == Some(&Distribution::Reference);
            let below = table.relation.view.iter().flat_map(|view| &view.reads).filter(is_copied);
            let below: Vec<_> = below.copied().collect();
            query.effects.reference_targets.extend(below);
        }
    }
}

fn placement(query: &Query, item: ItemId, table: Table) -> Option<Placement> {
    let (relation, view) = (table.relation, table.relation.view.as_ref()?);
    let copy = view.copy.as_ref()?;
    let is_wanted = match query.levels[query.items[item].level].node.filter(|_| table.is_target) {
        None => query.context.facts.is_for_stored_code || !view.is_expandable(table.is_locked),
        Some(node) => {
            let has_what_it_needs = match node {
                NodeEnum::InsertStmt(insert) => {
                    copy.key.is_some() && (insert.on_conflict_clause.is_none() || relation.indexing.is_none())
                }
                NodeEnum::MergeStmt(_) => copy.key.is_some() && relation.indexing.is_none(),
                _ => true,
            };
            let is_plain = !query.context.facts.is_for_stored_code && view_targets::is_plain(table, view, node);
            copy.is_writable && has_what_it_needs && !is_plain
        }
    };
    is_wanted
        .then(|| Placement::Sharded { colocation: copy.colocation, key: copy.key.unwrap_or(relation.columns.len()) })
}
