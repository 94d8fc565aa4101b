//! Puts a shard or a subquery where the statement names a relation, and keeps references to it meaning the same.

use super::keep_label;
use crate::analysis::{ItemId, Meaning, Query, Reference, Source, Table, Var};
use crate::locality::positions::SHARD_FUNCTION;
use crate::plan::{Part, Sql};
use crate::syntax::splice::{Edits, sql};
use crate::syntax::tokens::Span;
use crate::{PlanError, identifier, local, refuse};
use pg_query::protobuf::Token;

/// The name of a table's shard.
pub fn shard_name(table: Table) -> Sql {
    sql![Part::ShardSchema(table.relation.namespace), ".", identifier(&table.relation.name)]
}

/// Points every distributed table at its shard, and the declared functions at their copies there.
pub fn on_shards<'a>(query: &Query<'a>, edits: &Edits<'a>) -> Edits<'a> {
    let mut edits = edits.clone();
    name_shards(query, &mut edits);
    let mut colocations = query.sharded().map(|sharded| sharded.colocation);
    if let Some(only) = colocations.next().filter(|&first| colocations.all(|other| other == first)) {
        local::calls::name_copies(query, only, &mut edits);
    }
    edits
}

pub fn name_shards(query: &Query, edits: &mut Edits) {
    for sharded in query.sharded() {
        edits.replace(query.statement.relation_name(sharded.table.node), shard_name(sharded.table));
    }
}

/// A relation's tokens in `FROM`, with `ONLY` and its alias, and those of its `TABLESAMPLE`.
pub fn extent(query: &Query, table: Table) -> (Span, Span) {
    let tokens = &query.statement.tokens;
    let Span { mut start, mut end } = query.statement.relation_name(table.node);
    if !table.node.inh && tokens.kind_before(start) == Token::Ascii40 {
        (start, end) = (start - 1, end + 1);
    }
    start -= usize::from(!table.node.inh);
    end += usize::from(tokens.kind(end) == Token::Ascii42);
    if let Some(alias) = &table.node.alias {
        end = tokens.after_identifier(end + usize::from(tokens.kind(end) == Token::As));
        end = if alias.colnames.is_empty() { end } else { tokens.after(end) };
    }
    let Some(sample) = table.sample else { return (start..end, end..end) };
    let arguments = tokens.after(tokens.name(sample.location, sample.method.len()).end);
    (start..end, end..if sample.repeatable.is_some() { tokens.after(arguments + 1) } else { arguments })
}

/// `[ONLY] name [TABLESAMPLE …]`, for reading a relation elsewhere as the statement reads it.
pub fn scan(query: &Query, table: Table, name: Sql, edits: &Edits) -> Sql {
    let sample = edits.render(extent(query, table).1);
    sql![if table.node.inh { "" } else { "ONLY " }, name, if sample.0.is_empty() { "" } else { " " }, sample]
}

/// Replaces a relation by a subquery whose columns have the names that the statement uses.
pub fn substitute(query: &Query, item: ItemId, table: Table, subquery: Sql, edits: &mut Edits) {
    let (own, sample) = extent(query, table);
    let aliased = sql![subquery, " AS ", identifier(query.items[item].alias)];
    if query.statement.tokens.kind_before(own.start) == Token::Table {
        edits.replace(own.start - 1..sample.end, sql!["SELECT * FROM ", aliased]);
    } else {
        edits.replace(own.start..sample.end, aliased);
    }
}

/// A select list of a relation's columns under the item's names for them.
pub fn renamed_columns(query: &Query, item: ItemId, table: Table) -> Vec<String> {
    let columns = table.relation.columns.iter().zip(&query.items[item].columns);
    let renamed = |(own, &alias): (&crate::facts::Column, &&str)| match identifier(&own.name) {
        name if own.name == alias => name,
        name => format!("{name} AS {}", identifier(alias)),
    };
    columns.map(renamed).collect()
}

/// The system columns of an item that the statement uses, apart from `tableoid`.
pub fn system_columns<'a>(query: &Query<'a>, item: ItemId) -> Vec<&'a str> {
    let used = query.references.values().filter_map(|reference| match reference.meaning {
        Meaning::System(owner, name) if owner == item && name != "tableoid" => Some(name),
        _ => None,
    });
    used.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

/// A subquery has no primary key, so the columns that depended on a grouped one must be grouped themselves.
pub fn restate_dependent_columns(
    query: &Query,
    item: ItemId,
    table: Table,
    edits: &mut Edits,
) -> Result<(), PlanError> {
    let own = &query.items[item];
    let name = |column: usize| format!("{}.{}", identifier(own.alias), identifier(own.columns[column]));
    restate_dependent_columns_as(query, item, table, &name, edits)
}

/// The same where `sql_of` gives the SQL for each column.
pub fn restate_dependent_columns_as(
    query: &Query,
    item: ItemId,
    table: Table,
    sql_of: &dyn Fn(usize) -> String,
    edits: &mut Edits,
) -> Result<(), PlanError> {
    let (own, relation) = (&query.items[item], table.relation);
    let level = &query.levels[own.level];
    let is_grouped = |column| level.group.iter().any(|term| term.var == Some(Var { item, column }));
    let mut key = relation.primary_key.iter().map(|&number| relation.column_numbered(number));
    if relation.primary_key.is_empty() || !key.all(|column| column.is_some_and(is_grouped)) {
        return Ok(());
    }
    let mut dependent = vec![own.starred; own.columns.len()];
    for reference in query.references.values().filter(|reference| reference.after_grouping) {
        match reference.meaning {
            Meaning::Column(var) | Meaning::Widened(var) if var.item == item => dependent[var.column] = true,
            _ => {}
        }
    }
    let first = level.select.and_then(|select| select.group_clause.first()?.node.as_ref());
    let tokens = &query.statement.tokens;
    let inside = first.and_then(crate::syntax::tree::extent).map_or(0, |(location, _)| tokens.at(location));
    let by = (0..inside).rfind(|&index| tokens.kind(index) == Token::By && tokens.kind_before(index) == Token::GroupP);
    for column in (0..dependent.len()).filter(|&column| dependent[column] && !is_grouped(column)) {
        let name = own.columns[column];
        let Some(by) = by.filter(|_| relation.columns[column].groupable && !own.alias_hidden) else {
            let what = format!("column \"{name}\" cannot be taken from a grouped primary key in this query");
            return refuse(what, "Group in a subquery, and join the table to its result.");
        };
        let start = by + 1 + usize::from(matches!(tokens.kind(by + 1), Token::All | Token::Distinct));
        edits.prepend(&(start..start + 1), sql_of(column) + ", ");
    }
    Ok(())
}

/// Rewrites the references that depend on a relation being itself: its schema, its row type and its `tableoid`.
pub fn detach_references(query: &Query, displaced: &[bool], edits: &mut Edits) -> Result<(), PlanError> {
    for reference in query.references.values() {
        let Some(item) = reference.meaning.item() else { continue };
        let table = match query.items[item].source {
            Source::Table(table) if displaced[item] => table,
            Source::Excluded(table) if matches!(table.placement, crate::analysis::Placement::Sharded { .. }) => table,
            _ => continue,
        };
        drop_schema(query, reference, edits)?;
        let alias = identifier(query.items[item].alias);
        let value = match reference.meaning {
            Meaning::WholeRow(_) => format!("CAST(ROW({alias}.*) AS {})", table.relation.qualified_name()),
            Meaning::System(..) if finds_shard(query, reference) => continue,
            Meaning::System(_, "tableoid") => format!("CAST('{}' AS pg_catalog.oid)", table.relation.id),
            Meaning::RowFunction(_) => {
                return refuse("a function of a table's row cannot be written as a column here", "Write f(t) for t.f.");
            }
            _ => continue,
        };
        let value = match presence_witness(query, item) {
            _ if query.items[item].nullable_from.is_none() => value,
            Some(column) => {
                let column = identifier(query.items[item].columns[column]);
                format!("CASE WHEN {alias}.{column} IS DISTINCT FROM NULL THEN {value} END")
            }
            None => format!("CASE WHEN pg_catalog.num_nulls({alias}.*) OPERATOR(pg_catalog.=) 0 THEN {value} END"),
        };
        let node = reference.node;
        edits.replace(query.statement.tokens.name(node.location, node.fields.len()), value);
        keep_label(query, node.location, edits);
    }
    Ok(())
}

/// Whether it is the planner's own `tableoid`, which must stay the shard's.
fn finds_shard(query: &Query, reference: &Reference) -> bool {
    let start = query.statement.tokens.at(reference.node.location);
    start.checked_sub(4).is_some_and(|call| query.statement.slice(call..start - 1) == SHARD_FUNCTION)
}

pub fn detach_sharded(query: &Query, edits: &mut Edits) -> Result<(), PlanError> {
    let displaced: Vec<_> = (0..query.items.len()).map(|item| query.as_sharded(item).is_some()).collect();
    detach_references(query, &displaced, edits)
}

pub fn detach_references_to(query: &Query, item: ItemId, edits: &mut Edits) -> Result<(), PlanError> {
    let displaced: Vec<_> = (0..query.items.len()).map(|other| other == item).collect();
    detach_references(query, &displaced, edits)
}

/// A column that the statement uses anyway, and that is NULL only where an outer join found no row.
fn presence_witness(query: &Query, item: ItemId) -> Option<usize> {
    let columns = &query.table(item)?.relation.columns;
    let uses_whole_row = query.references.values().any(|reference| reference.meaning == Meaning::WholeRow(item));
    columns.iter().position(|column| column.not_null).filter(|_| uses_whole_row)
}

/// Turns `schema.table.column` into `table.column`.
pub fn drop_schema(query: &Query, reference: &Reference, edits: &mut Edits) -> Result<(), PlanError> {
    let (node, Some(item)) = (reference.node, reference.meaning.item()) else { return Ok(()) };
    if node.fields.len() < 3 {
        return Ok(());
    }
    let (alias, relation) = (query.items[item].alias, query.table(item).map(|table| table.relation.id));
    let is_rival = |other: ItemId| {
        let is_same = query.table(other).is_some_and(|it| it.node.alias.is_none() && Some(it.relation.id) == relation);
        query.items[other].alias == alias && !is_same
    };
    if (0..query.items.len()).any(is_rival) {
        return refuse(format!("\"{alias}\" names two relations that only a schema tells apart"), "Give them aliases.");
    }
    edits.replace(query.statement.tokens.name(node.location, node.fields.len() - 1), identifier(alias));
    Ok(())
}
