//! Turns a subquery that aggregates the rows which equal the outer row's columns into a join with all those groups.
//!
//! `(SELECT sum(x) FROM b WHERE b.k = a.k)` becomes `g.sum`, with `a LEFT JOIN (SELECT k, sum(x) FROM b GROUP BY k) g`.

use super::block::{Block, Joins, conditions_in};
use crate::analysis::{LevelId, Query, Reference, Test, calls};
use crate::locality::equalities;
use crate::rewrite::keep_label;
use crate::rungs::inputs::where_clause;
use crate::syntax::clauses::Clauses;
use crate::syntax::tree::{self, child, nodes};
use pg_query::NodeEnum;
use pg_query::protobuf::SubLinkType;

pub fn candidates(block: &Block) -> Vec<String> {
    let query = block.query;
    let is_candidate = |&level: &LevelId| {
        query.parent(level) == Some(block.level) && query.is_correlated(level) && is_one_aggregate_row(query, level)
    };
    query.inside(block.level).filter(is_candidate).filter_map(|level| decorrelate(block, level)).collect()
}

fn is_one_aggregate_row(query: &Query, level: LevelId) -> bool {
    let own = &query.levels[level];
    let is_bare = own.select.is_some_and(|select| {
        select.group_clause.is_empty() && select.having_clause.is_none() && select.with_clause.is_none()
    });
    let is_plain = !own.is_limited() && !own.is_distinct() && own.windows.is_empty() && own.sort.is_empty();
    own.link.is_some_and(|link| link.sub_link_type() == SubLinkType::ExprSublink)
        && is_bare
        && is_plain
        && !own.aggregates.is_empty()
        && !own.has_hidden_aggregate
        && !own.traits.returns_set
}

fn decorrelate(block: &Block, level: LevelId) -> Option<String> {
    let (query, statement) = (block.query, block.query.statement);
    let (own, span) = (&query.levels[level], query.span_of_level(level)?);
    let (clauses, value) = (Clauses::within(statement, span.clone())?, own.outputs.first()?.node?);
    let is_outer = |reference: &&Reference| reference.meaning.item().is_some_and(|it| !query.is_inside(it, level));
    let outer_in = |node| query.references_in(node).into_iter().filter(is_outer);
    // The new item is joined last, and its columns are not grouped.
    let is_in_join = (block.clauses.from..block.clauses.filter).contains(&span.start);
    let is_after_groups = query.levels[block.level].is_grouped() && outer_in(own.node?).any(|it| it.after_grouping);
    let mut operands = own
        .aggregates
        .iter()
        .flat_map(|call| nodes(&call.args).chain(nodes(&call.agg_order)).chain(child(&call.agg_filter)));
    let is_special = |node: &NodeEnum| matches!(node, NodeEnum::SubLink(_) | NodeEnum::CollateClause(_));
    if is_in_join
        || is_after_groups
        || tree::contains(value, is_special)
        || operands.any(|it| outer_in(it).next().is_some())
    {
        return None;
    }

    let (mut pairs, mut rest) = (Vec::new(), Vec::new());
    for index in conditions_in(query, child(&own.select?.where_clause))? {
        let Test::Expression(node) = query.conditions[index].test else { return None };
        match (outer_in(node).count(), &equalities(query, &query.conditions[index])[..]) {
            (0, _) => rest.push(index),
            (1, &[(a, b)]) if is_between_columns(node) => {
                let written = query.references_in(node).into_iter().find(|reference| !is_outer(reference))?;
                let (inner, outer) = if query.is_inside(a.item, level) { (a, b) } else { (b, a) };
                query
                    .hashed_column(inner)
                    .filter(|it| Some(it.collation) == query.origin(outer).map(|it| it.collation))?;
                pairs.push((statement.slice(query.span_of(written)), outer));
            }
            _ => return None,
        }
    }
    if pairs.is_empty() || outer_in(own.node?).count() != pairs.len() + outer_in(value).count() {
        return None;
    }

    let (alias, name) = (block.subject.search.alias(query, "grouped"), |var| block.name(var));
    let mut writer = block.writer(&name)?;
    let (mut list, mut on) = (Vec::new(), Vec::new());
    for (&(inner, outer), number) in pairs.iter().zip(1..) {
        list.push(format!("{inner} AS howdah_k{number}"));
        on.push(format!("{alias}.howdah_k{number} = {}", writer.column(outer)));
    }
    for (call, number) in own.aggregates.iter().zip(1..) {
        let function = calls::builtin(call, query.context.facts).filter(|_| !call.agg_within_group)?;
        let (span, column) = (statement.filtered_call(call), format!("{alias}.howdah_a{number}"));
        list.push(format!("{} AS howdah_a{number}", statement.slice(span.clone())));
        // Every other built-in aggregate of no rows is NULL.
        let is_count = ["count", "regr_count"].contains(&function);
        writer.edits.replace(span, if is_count { format!("coalesce({column}, 0)") } else { column });
    }
    let positions: Vec<_> = (1..=pairs.len()).map(|position| position.to_string()).collect();
    let (from, filter) = (statement.slice(clauses.from..clauses.filter), where_clause(writer.conditions(&rest)?));
    let groups = format!("SELECT {} {from}{filter} GROUP BY {}", list.join(", "), positions.join(", "));
    let value = writer.expression(value)?;
    writer.edits.forget(span.clone());
    writer.edits.replace(span, value);
    keep_label(query, own.link?.location, &mut writer.edits);

    let Joins::Inner(operands, conditions) = &block.joins else { return None };
    let left = writer.operand(&Joins::Inner(operands.clone(), Vec::new()))?;
    let joined = Joins::Text(format!("{left} LEFT JOIN ({groups}) AS {alias} ON {}", on.join(" AND ")));
    writer.statement(&Joins::Inner(vec![joined], conditions.clone()))
}

fn is_between_columns(node: &NodeEnum) -> bool {
    matches!(node, NodeEnum::AExpr(test) if matches!(child(&test.lexpr), Some(NodeEnum::ColumnRef(_))))
}
