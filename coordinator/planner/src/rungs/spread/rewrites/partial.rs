//! Aggregates one side of a join before it is joined.
//!
//! The side is grouped by every column of it that the rest of the level uses, so each group meets the rows that each of
//! its members would have met. The level's aggregates then combine the groups' results.

use super::block::{Block, Columns, Writer};
use crate::analysis::{ItemId, Query, Var, calls};
use crate::facts::Column;
use crate::rewrite::keep_label;
use crate::rungs::aggregates::parts::Divisible;
use crate::syntax::tree::{self, child, nodes};
use pg_query::NodeEnum;
use pg_query::protobuf::FuncCall;
use std::collections::BTreeSet;

pub struct Partial<'q, 'a> {
    query: &'q Query<'a>,
    /// The aggregates that the side evaluates.
    calls: Vec<Divisible<'a>>,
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
            let is_own = |node: &NodeEnum| {
                let mut items = query.references_in(node).into_iter().map(|reference| reference.meaning.item());
                items.all(|item| item.is_some_and(|item| members.contains(&item)))
                    && !tree::contains(node, |it| matches!(it, NodeEnum::SubLink(_) | NodeEnum::CollateClause(_)))
                    // Any other expression may be something for a row of NULLs.
                    && (!is_padded || call.agg_filter.is_none() && query.var(node).is_some())
            };
            let ignores_repeats = call.agg_distinct && call.agg_order.is_empty();
            match Divisible::of(query, call) {
                Some(divisible) if !call.agg_distinct && operands_of(call).all(is_own) => partial.calls.push(divisible),
                Some(divisible) if divisible.is_idempotent() => {}
                _ if ignores_repeats && calls::builtin(call, query.context.facts).is_some() => {}
                _ => return None,
            }
        }
        Some(partial)
    }

    /// The expressions that only the side evaluates.
    pub fn operands(&self) -> Vec<&'a NodeEnum> {
        self.calls.iter().flat_map(|it| operands_of(it.call)).collect()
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
        let mut columns = Columns::new(alias.to_owned());
        for divisible in &self.calls {
            let call = divisible.call;
            let combined = divisible.combined(self.query, &inside.edits, &mut |state, merge| {
                let part = columns.add(state.to_string());
                // A row of NULLs counts as one.
                let part = if call.agg_star && self.is_padded { format!("coalesce({part}, 1)") } else { part };
                format!("{}({part})", merge.function())
            })?;
            outside.edits.replace(self.query.statement.filtered_call(call), combined);
            keep_label(self.query, call.location, &mut outside.edits);
        }
        Some(columns.labelled())
    }
}

fn operands_of(call: &FuncCall) -> impl Iterator<Item = &NodeEnum> {
    nodes(&call.args).chain(child(&call.agg_filter))
}
