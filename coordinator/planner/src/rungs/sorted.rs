//! Lets the coordinator interleave the groups' sorted rows, so that no one group has to hold them all.

use super::merge_rows::{Limit, column_name, direction};
use crate::plan::{Merge, RowCount, SortKey, Step};
use crate::syntax::splice::sql;
use crate::syntax::tree::{self, child, nodes};
use pg_query::protobuf::{SelectStmt, SortByDir, SortByNulls, a_const::Val};
use pg_query::{Node, NodeEnum};

/// `gather` must return the first `width` columns of its input, ordered and limited as `select` says.
/// `sorted` has the input's column for each term of the `ORDER BY`.
pub fn streaming(mut gather: Step, select: &SelectStmt, limit: &Limit, width: usize, sorted: &[usize]) -> Step {
    if let Step::Run(fragment) = &mut gather {
        fragment.merge = merge(select, limit, &fragment.inputs[0].columns, width, sorted).map(Box::new);
    }
    gather
}

fn merge(select: &SelectStmt, limit: &Limit, names: &[String], width: usize, sorted: &[usize]) -> Option<Merge> {
    if limit.with_ties {
        return None;
    }
    let terms = || sorted.iter().copied().zip(nodes(&select.sort_clause));
    let column = |position| format!("merged.{}", column_name(position));
    let order: Vec<_> = terms().map(|(at, sort)| Some(column(at) + &direction(sort)?)).collect::<Option<_>>()?;
    let order = if order.is_empty() { String::new() } else { format!(" ORDER BY {}", order.join(", ")) };
    let columns: Vec<_> = sorted.iter().copied().chain(0..width).map(column).collect();
    Some(Merge {
        head: sql!["SELECT ", columns.join(", "), " FROM ("],
        tail: sql![") AS merged (", names.join(", "), ")", order, limit.on_shard().unwrap_or_default()],
        keys: terms().map(|(column, sort)| sort_key(column, sort)).collect::<Option<_>>()?,
        width,
        count: row_count(&select.limit_count)?,
        offset: row_count(&select.limit_offset)?,
    })
}

pub fn sort_key(column: usize, sort: &NodeEnum) -> Option<SortKey> {
    let NodeEnum::SortBy(sort) = sort else { return None };
    let is_descending = sort.sortby_dir() == SortByDir::SortbyDesc;
    let has_nulls_first = match sort.sortby_nulls() {
        SortByNulls::SortbyNullsFirst => true,
        SortByNulls::SortbyNullsLast => false,
        _ => is_descending,
    };
    Some(SortKey { column, is_descending, has_nulls_first })
}

/// The outer `None` means that only PostgreSQL can evaluate it.
fn row_count(field: &Option<Box<Node>>) -> Option<Option<RowCount>> {
    let Some(node) = child(field).filter(|node| !tree::is_null(node)) else { return Some(None) };
    match (node, tree::constant(node)) {
        (_, Some(Val::Ival(number))) => Some(Some(RowCount::Constant(number.ival.try_into().ok()?))),
        (NodeEnum::ParamRef(it), _) => Some(Some(RowCount::Parameter(usize::try_from(it.number - 1).ok()?))),
        _ => None,
    }
}
