//! A `ctid` names a row only together with its shard, and in a partitioned table with its partition too.

use crate::analysis::{Meaning, Query, Sharded, Table};
use crate::facts::RelationKind;
use crate::locality::positions::row_hash;
use crate::plan::Sql;
use crate::syntax::splice::{Edits, sql};
use crate::syntax::tokens::Span;
use crate::syntax::tree::{self, child};
use crate::{PlanError, refuse};
use pg_query::NodeEnum;
use pg_query::protobuf::{AExprKind, SubLinkType};

/// The statement with each `ctid IN (SELECT ctid …)` on one table comparing the hashes of the keys too. None if it uses
/// no `ctid` of a distributed table. Any other use is refused.
pub fn paired(query: &Query) -> Result<Option<String>, PlanError> {
    let is_sharded = |meaning| matches!(meaning, Meaning::System(item, "ctid") if query.as_sharded(item).is_some());
    let mut unpaired = query.references.values().filter(|reference| is_sharded(reference.meaning)).count();
    if unpaired == 0 {
        return Ok(None);
    }
    let mut edits = Edits::new(query.statement);
    tree::walk(&query.statement.node, &mut |node| {
        unpaired -= pair(query, node, &mut edits).map_or(0, |()| 2);
        true
    });
    if unpaired > 0 {
        return refuse("ctid is not unique across shards", "Use the primary key, or filter on one shard key value.");
    }
    Ok(Some(edits.render_all().to_string()))
}

/// For a plan that finds rows again by their `ctid`, which column privileges do not cover.
pub fn check_readable(table: Table) -> Result<(), PlanError> {
    if table.relation.may_select {
        return Ok(());
    }
    if table.relation.view.is_some() {
        let what = format!("on many shards this statement cannot go through view \"{}\"", table.relation.name);
        return refuse(what, "Name the table itself, or filter on one shard key value.");
    }
    let what =
        format!("on many shards this statement needs the privilege to select all of table \"{}\"", table.relation.name);
    refuse(what, "Grant SELECT on the table, or filter on one shard key value.")
}

pub fn is_partitioned(table: Table) -> bool {
    table.relation.kind == RelationKind::Partitioned
}

/// What tells a row from the others of its shard: its `ctid`, or text that also names its partition.
pub fn within_shard(table: Table, alias: &str) -> String {
    if is_partitioned(table) {
        format!("pg_catalog.concat({alias}.tableoid, {alias}.ctid)")
    } else {
        format!("{alias}.ctid")
    }
}

/// The condition that a row is the one that [`within_shard`] called `id`.
pub fn is_row(table: Table, alias: &str, id: &str) -> String {
    let is_same = format!("{} = {id}", within_shard(table, alias));
    let place = format!("CAST(pg_catalog.ltrim({id}, '0123456789') AS pg_catalog.tid)");
    if is_partitioned(table) { format!("{alias}.ctid = {place} AND {is_same}") } else { is_same }
}

/// The same for the text of an array of them.
pub fn is_among(table: Table, alias: &str, ids: Sql) -> Sql {
    if !is_partitioned(table) {
        return sql![alias, ".ctid = ANY (CAST(", ids, " AS pg_catalog.tid[]))"];
    }
    let (ids, own) = (sql!["CAST(", ids, " AS pg_catalog.text[])"], within_shard(table, alias));
    sql![alias, ".ctid = ANY (howdah.places_of(", ids.clone(), ")) AND ", own, " = ANY (", ids, ")"]
}

/// The table whose `ctid` an expression is, and its tokens.
fn row_id<'a>(query: &Query<'a>, node: &NodeEnum) -> Option<(Sharded<'a>, Span)> {
    let (NodeEnum::ColumnRef(reference), Meaning::System(item, "ctid")) = (node, query.meaning(node)?) else {
        return None;
    };
    let span = query.statement.tokens.name(reference.location, reference.fields.len());
    Some((query.as_sharded(item).filter(|_| !query.items[item].alias_hidden)?, span))
}

fn pair(query: &Query, node: &NodeEnum, edits: &mut Edits) -> Option<()> {
    let tokens = &query.statement.tokens;
    let is_equality = |name| matches!(tree::strings(name)[..], [] | ["="]);
    let (tested, link) = match node {
        NodeEnum::SubLink(link) if link.sub_link_type() == SubLinkType::AnySublink && is_equality(&link.oper_name) => {
            (child(&link.testexpr)?, link)
        }
        NodeEnum::AExpr(test) if is_equality(&test.name) => match (test.kind(), child(&test.rexpr)?) {
            (AExprKind::AexprOp, NodeEnum::SubLink(link)) if link.sub_link_type() == SubLinkType::ExprSublink => {
                (child(&test.lexpr)?, link)
            }
            (AExprKind::AexprOpAny, NodeEnum::SubLink(link)) if link.sub_link_type() == SubLinkType::ArraySublink => {
                (child(&test.lexpr)?, link)
            }
            _ => return None,
        },
        _ => return None,
    };
    let level = &query.levels[query.level_of(child(&link.subselect)?)?];
    let is_labelled = tree::targets(&level.select?.target_list).any(|target| !target.name.is_empty());
    let ((outer, outer_span), (inner, inner_span)) =
        (row_id(query, tested)?, row_id(query, level.outputs.first()?.node?)?);
    let is_whole_item = tokens.kind_before(inner_span.start) == pg_query::protobuf::Token::Select;
    if outer.table.relation.id != inner.table.relation.id || is_labelled || !is_whole_item || level.is_grouped() {
        return None;
    }
    let with_hash =
        |sharded, span: &Span| format!("{}, {}", query.statement.slice(span.clone()), row_hash(query, sharded));
    edits.replace(outer_span.clone(), format!("ROW({})", with_hash(outer, &outer_span)));
    edits.replace(inner_span.clone(), with_hash(inner, &inner_span));
    if link.sub_link_type() == SubLinkType::ArraySublink {
        let array = tokens.at(link.location);
        edits.replace(array..array + 1, "");
    }
    Some(())
}
