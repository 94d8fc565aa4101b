//! Aggregates one side of a join before it is joined.
//!
//! The side is grouped by every column of it that the rest of the level uses, so each group meets the rows that each of
//! its members would have met. The level's aggregates then combine the groups' results.

use super::block::{Block, Writer};
use crate::analysis::{ItemId, Query, Var, calls};
use crate::facts::Column;
use crate::hash::oid;
use crate::rewrite::keep_label;
use crate::syntax::tree::{self, child, nodes, strings};
use pg_query::NodeEnum;
use pg_query::protobuf::{AExprKind, FuncCall, a_const::Val};
use std::collections::BTreeSet;

/// They give the same result however often a row is repeated, and are their own combining functions.
const IDEMPOTENT: [&str; 7] = ["min", "max", "bool_and", "bool_or", "every", "bit_and", "bit_or"];

pub struct Partial<'q, 'a> {
    query: &'q Query<'a>,
    /// The aggregates that the side evaluates, with their names.
    calls: Vec<(&'a FuncCall, &'a str)>,
    /// An outer join may put a row of NULLs in place of a group.
    is_padded: bool,
}

impl<'q, 'a> Partial<'q, 'a> {
    /// None if some aggregate needs the rows of the join one by one.
    pub fn of(block: &Block<'_, '_, 'q, 'a>, members: &BTreeSet<ItemId>) -> Option<Self> {
        let (query, own) = (block.query, &block.query.levels[block.level]);
        let is_repeated = members.iter().all(|&item| block.subject.search.is_partial(query.items[item].alias));
        if !own.is_grouped() || own.has_grouping_sets || own.has_hidden_aggregate || is_repeated {
            return None;
        }
        let is_padded = members.iter().any(|&item| query.items[item].nullable_from.is_some());
        let mut partial = Partial { query, calls: Vec::new(), is_padded };
        for &call in &own.aggregates {
            let name = calls::builtin(call, query.context.facts).filter(|_| call.agg_order.is_empty())?;
            let is_own = |node: &NodeEnum| {
                let mut items = query.references_in(node).into_iter().map(|reference| reference.meaning.item());
                items.all(|item| item.is_some_and(|item| members.contains(&item)))
                    && !tree::contains(node, |it| matches!(it, NodeEnum::SubLink(_) | NodeEnum::CollateClause(_)))
                    // Any other expression may be something for a row of NULLs.
                    && (!is_padded || call.agg_filter.is_none() && query.var(node).is_some())
            };
            let is_idempotent = IDEMPOTENT.contains(&name);
            let is_splittable = !call.agg_distinct && (is_idempotent || ["count", "sum", "avg"].contains(&name));
            if is_splittable && operands_of(call).all(is_own) {
                partial.calls.push((call, name));
            } else if !is_idempotent && !call.agg_distinct {
                return None;
            }
        }
        Some(partial)
    }

    /// The expressions that only the side evaluates.
    pub fn operands(&self) -> Vec<&'a NodeEnum> {
        self.calls.iter().flat_map(|&(call, _)| operands_of(call)).collect()
    }

    /// For a select list that starts with these columns. Without any, an empty side would still give a row.
    pub fn group_by(&self, columns: Vec<Var>) -> Option<String> {
        let positions: Vec<_> = (1..=columns.len()).map(|position| position.to_string()).collect();
        let can_group =
            !columns.is_empty() && columns.iter().all(|&var| self.query.origin(var).is_some_and(Column::is_exact));
        can_group.then(|| format!(" GROUP BY {}", positions.join(", ")))
    }

    /// Makes the level combine partial results, and returns the side's select list for them.
    pub fn split(&self, alias: &str, inside: &Writer, outside: &mut Writer) -> Option<Vec<String>> {
        let statement = self.query.statement;
        let mut parts: Vec<String> = Vec::new();
        let mut part = |text: String| {
            parts.extend((!parts.contains(&text)).then(|| text.clone()));
            format!("{alias}.howdah_p{}", parts.iter().take_while(|&known| *known != text).count() + 1)
        };
        for &(call, name) in &self.calls {
            let (span, argument) = (statement.filtered_call(call), nodes(&call.args).next());
            let text = inside.edits.render(span.clone()).to_string();
            let as_bigint = |sum: String| format!("CAST({sum} AS bigint)");
            let combined = match name {
                "count" if call.agg_star && self.is_padded => {
                    as_bigint(format!("coalesce(pg_catalog.sum(coalesce({}, 1)), 0)", part(text)))
                }
                "count" => as_bigint(format!("coalesce(pg_catalog.sum({}), 0)", part(text))),
                "sum" if self.is_small_integer(argument?)? => as_bigint(format!("pg_catalog.sum({})", part(text))),
                "avg" => {
                    let filter = inside.edits.render(statement.call(call).end..span.end);
                    // The product widens `real` as `avg` does, and changes nothing else.
                    let value = inside.expression(argument?)?;
                    let sum = part(format!("pg_catalog.sum(({value}) OPERATOR(pg_catalog.*) 1) {filter}"));
                    let count = part(format!("pg_catalog.count({value}) {filter}"));
                    format!("(pg_catalog.sum({sum}) OPERATOR(pg_catalog./) pg_catalog.sum({count}))")
                }
                _ => format!("pg_catalog.{name}({})", part(text)),
            };
            outside.edits.replace(span, combined);
            keep_label(self.query, call.location, &mut outside.edits);
        }
        Some(parts.iter().zip(1..).map(|(text, number)| format!("{} AS howdah_p{number}", text.trim_end())).collect())
    }

    /// Whether a number is a `smallint` or an `integer`, the sum of whose sums would have another type than its sum.
    fn is_small_integer(&self, node: &NodeEnum) -> Option<bool> {
        let context = self.query.context;
        let all = |operands: &mut dyn Iterator<Item = &NodeEnum>| {
            let known: Option<Vec<_>> = operands.map(|operand| self.is_small_integer(operand)).collect();
            Some(!known?.contains(&false))
        };
        let type_id = match (node, tree::constant(node)) {
            (_, Some(Val::Ival(_))) => oid::INT4,
            (_, Some(Val::Fval(number))) if number.fval.parse::<i32>().is_err() => oid::NUMERIC,
            (NodeEnum::ParamRef(parameter), _) => context.parameter_type(parameter)?,
            (NodeEnum::TypeCast(cast), _) => {
                let name = cast.type_name.as_ref().filter(|name| name.array_bounds.is_empty())?;
                context.facts.types.get(&calls::type_name(name))?.id
            }
            (NodeEnum::AExpr(it), _) if it.kind() == AExprKind::AexprOp => {
                let name = crate::facts::Name::from_parts(&strings(&it.name));
                let is_arithmetic =
                    ["+", "-", "*", "/", "%"].contains(&&*name.name) && calls::is_standard(&name, context.facts);
                return all(&mut [&it.lexpr, &it.rexpr].into_iter().filter_map(child)).filter(|_| is_arithmetic);
            }
            (NodeEnum::CoalesceExpr(it), _) => return all(&mut nodes(&it.args)),
            (NodeEnum::CaseExpr(it), _) => return all(&mut nodes(&it.args).chain(child(&it.defresult))),
            (NodeEnum::CaseWhen(it), _) => return self.is_small_integer(child(&it.result)?),
            _ => self.query.origin(self.query.var(node)?)?.base_type,
        };
        let is_small = [oid::INT2, oid::INT4].contains(&type_id);
        (is_small || [oid::INT8, oid::NUMERIC, oid::FLOAT4, oid::FLOAT8].contains(&type_id)).then_some(is_small)
    }
}

fn operands_of(call: &FuncCall) -> impl Iterator<Item = &NodeEnum> {
    nodes(&call.args).chain(child(&call.agg_filter))
}
