//! Spells out the `tableoid` of a partitioned distributed table. A shard's own would mean nothing to the client, but
//! the row's columns say which partition holds it.

use crate::analysis::{ItemId, Meaning, Query};
use crate::facts::{Relation, RelationKind, Request};
use crate::rewrite::keep_label;
use crate::syntax::splice::Edits;
use crate::syntax::tree;
use crate::{PlanError, identifier, refuse};
use pg_query::NodeEnum;

pub fn spell_out(query: &Query, edits: &mut Edits) -> Result<(), PlanError> {
    let mut request = Request::default();
    for reference in query.references.values() {
        let Meaning::System(item, "tableoid") = reference.meaning else { continue };
        let Some(relation) = query.as_sharded(item).map(|sharded| sharded.table.relation) else { continue };
        if relation.kind != RelationKind::Partitioned {
            continue;
        }
        let Some(choice) = query.context.facts.partitions.get(&relation.id) else {
            request.partitions.insert(relation.id);
            continue;
        };
        let node = reference.node;
        let span = query.statement.tokens.name(node.location, node.fields.len());
        edits.replace(span, for_item(query, item, relation, choice)?);
        keep_label(query, node.location, edits);
    }
    request.check()
}

/// `choice` in terms of an item's columns.
fn for_item(query: &Query, item: ItemId, relation: &Relation, choice: &str) -> Result<String, PlanError> {
    let own = &query.items[item];
    let column = |position: usize| format!("{}.{}", identifier(own.alias), identifier(own.columns[position]));
    let statement = crate::reparse(&format!("SELECT {choice}"))?;
    let mut edits = Edits::new(&statement);
    tree::walk(&statement.node, &mut |node| {
        if let NodeEnum::ColumnRef(named) = node
            && let Some(position) = tree::strings(&named.fields).first().and_then(|name| relation.column(name))
        {
            edits.replace(statement.tokens.name(named.location, 1), column(position));
        }
        true
    });
    let value = edits.render_clauses(1..statement.span().end).to_string();
    if own.nullable_from.is_none() {
        return Ok(value);
    }
    match relation.columns.iter().position(|column| column.not_null) {
        Some(witness) => Ok(format!("CASE WHEN {} IS DISTINCT FROM NULL THEN {value} END", column(witness))),
        None => refuse(
            format!("tableoid of partitioned table \"{}\" cannot be read through an outer join", relation.name),
            "Select it in a subquery, and join that.",
        ),
    }
}
