//! Rewrites windows that have no `PARTITION BY`, which would need every row in one place.
//!
//! An aggregate over all the rows becomes a subquery. For one over an order, some of the first key's values cut the rows
//! into *strips*. Each strip is then a window of its own, and is joined to the aggregates of the strips before it.

use super::block::{Block, Columns, Joins, Writer};
use super::ctes::may_vary;
use crate::analysis::{Level, TOP, Var, calls};
use crate::facts::FunctionKind;
use crate::locality::positions::{cast, column_hash};
use crate::locality::{partitions, window_chain};
use crate::plan::SortKey;
use crate::rewrite::keep_label;
use crate::rungs::aggregates::parts::{self, Divisible, Merge};
use crate::rungs::inputs::where_clause;
use crate::rungs::merge_rows::direction;
use crate::rungs::sorted::sort_key;
use crate::syntax::tree::{self, child, nodes};
use pg_query::NodeEnum;
use pg_query::protobuf::{FuncCall, WindowDef};

/// Enough for the hashes of their numbers to fall evenly.
const STRIPS_PER_GROUP: f64 = 32.0;
/// Bounds the cuts whatever the statistics say.
const MOST_CUTS: i32 = 2000;
/// Bits of PostgreSQL's frame options: `ROWS`, those that say nothing of the ends, and two pairs of ends.
const ROWS: i32 = 0x4;
const NOT_ENDS: i32 = 0x1f;
const UP_TO_CURRENT_ROW: i32 = 0x420;
const UNBOUNDED: i32 = 0x120;

/// A call over a window that has no `PARTITION BY`.
struct Unpartitioned<'a> {
    call: &'a FuncCall,
    order: Vec<&'a NodeEnum>,
    frame: i32,
}

pub fn candidate(block: &Block) -> Option<String> {
    let (query, own) = (block.query, &block.query.levels[block.level]);
    let mut others = (0..query.levels.len()).filter(|&level| !query.inside(level).contains(&block.level));
    if own.is_grouped() || others.any(|level| may_vary(&query.levels[level])) {
        return None;
    }
    let calls = unpartitioned(own);
    let (whole, ordered): (Vec<_>, Vec<_>) = calls.iter().partition(|it| it.order.is_empty());
    let has_subquery = |node| tree::contains(node, |it| matches!(it, NodeEnum::SubLink(_)));
    let mut operands = calls.iter().flat_map(|it| nodes(&it.call.args).chain(child(&it.call.agg_filter)));
    if calls.is_empty() || operands.any(has_subquery) || !ordered.is_empty() && calls.len() < own.windows.len() {
        return None;
    }
    let Joins::Inner(operands, conditions) = &block.joins else { return None };
    let name = |var| block.name(var);
    let (inside, mut outside) = (block.writer(&name)?, block.writer(&name)?);
    let mut rewrite = Rewrite { block, inside: &inside, rows: inside.from(&block.joins)?, outside: &mut outside };
    let (mut operands, mut conditions) = (operands.clone(), inside.conditions(conditions)?);
    if !whole.is_empty() {
        operands.push(Joins::Text(rewrite.totals(&whole)?));
    }
    if !ordered.is_empty() {
        let (before, condition) = rewrite.strips(&ordered)?;
        operands.push(Joins::Text(before));
        conditions.push(condition);
    }
    let from = format!("{}{}", inside.from(&Joins::Inner(operands, Vec::new()))?, where_clause(conditions));
    outside.edits.replace(block.clauses.from..block.clauses.group, from);
    Some(outside.edits.render_all().to_string())
}

fn unpartitioned<'a>(level: &Level<'a>) -> Vec<Unpartitioned<'a>> {
    let is_own = |window: &WindowDef| level.windows.iter().any(|own| std::ptr::eq(*own, window));
    let mut found = Vec::new();
    level.node.filter(|_| !level.windows.is_empty()).into_iter().for_each(|node| {
        tree::walk(node, &mut |node| {
            if let NodeEnum::FuncCall(call) = node
                && let Some(window) = call.over.as_deref().filter(|it| is_own(it) && partitions(level, it).count() == 0)
            {
                let order = window_chain(level, window).flat_map(|it| nodes(&it.order_clause)).collect();
                let frame = window_chain(level, window).next().unwrap_or(window).frame_options;
                found.push(Unpartitioned { call, order, frame });
            }
            true
        })
    });
    found
}

struct Rewrite<'r, 'w, 'p, 's, 'q, 'a> {
    block: &'r Block<'p, 's, 'q, 'a>,
    /// The block as it is, and its `FROM` and `WHERE`.
    inside: &'r Writer<'w, 'a>,
    rows: String,
    outside: &'r mut Writer<'w, 'a>,
}

impl Rewrite<'_, '_, '_, '_, '_, '_> {
    /// Returns the subquery that has the calls' results.
    fn totals(&mut self, calls: &[&Unpartitioned]) -> Option<String> {
        let (query, mut list) = (self.block.query, self.columns("totals"));
        for &&Unpartitioned { call, frame, .. } in calls {
            let is_whole =
                frame & !NOT_ENDS == UNBOUNDED || frame & !NOT_ENDS == UP_TO_CURRENT_ROW && frame & ROWS == 0;
            let is_aggregate = calls::overloads(call, query.context.facts).all(|it| it.kind == FunctionKind::Aggregate);
            // `rank` is also the name of an aggregate, which has an argument.
            (is_whole && is_aggregate && (call.agg_star || !call.args.is_empty())).then_some(())?;
            let total = list.add(self.inside.edits.render(query.statement.filtered_call(call)).to_string());
            self.replace(call, total);
        }
        Some(format!("(SELECT {} {}) AS {}", list.labelled().join(", "), self.rows, list.alias))
    }

    /// Returns the subquery that has each strip with what comes before it, and the condition that joins it.
    fn strips(&mut self, calls: &[&Unpartitioned]) -> Option<(String, String)> {
        let (query, mut list) = (self.block.query, self.columns("before"));
        let first_key = |it: &Unpartitioned| Some((query.var(sorted_by(it.order[0])?)?, sort_key(0, it.order[0])?));
        let key = first_key(calls[0]).filter(|&key| calls.iter().all(|it| first_key(it) == Some(key)))?;
        let (alias, mut merges, mut windows) = (list.alias.clone(), Vec::new(), Vec::new());
        let mut before = |state: String, merge: Merge| {
            let name = list.add(state);
            merges.resize(list.count(), merge.function());
            name
        };
        for &Unpartitioned { call, order, frame } in calls {
            let order: Vec<_> = order.iter().map(|sort| self.term(sort)).collect::<Option<_>>()?;
            let rows = if frame & ROWS == 0 { "" } else { " ROWS UNBOUNDED PRECEDING" };
            let over = format!("OVER (PARTITION BY {alias}.howdah_strip ORDER BY {}{rows})", order.join(", "));
            let combined = match calls::builtin(call, query.context.facts) {
                Some(name @ ("row_number" | "rank")) => place(name, &over, &mut before),
                _ => {
                    let divisible = Divisible::of(query, call).filter(|_| frame & !NOT_ENDS == UP_TO_CURRENT_ROW)?;
                    divisible.combined(query, &self.inside.edits, &mut |state, merge| {
                        merge.pair(&before(state.to_string(), merge), &format!("{state} {over}"))
                    })?
                }
            };
            self.replace(call, combined);
            windows.push((order.len(), over));
        }
        // A number lets the coordinator interleave the groups' rows, whatever the keys are.
        if self.shows_order() {
            let order = place("row_number", &windows.iter().max()?.1, &mut before);
            self.outside.edits.append(&(0..self.block.clauses.order), format!(" ORDER BY {order} "));
        }

        let (strip, direction) = (self.strip(key)?, if key.1.is_descending { " DESC" } else { "" });
        let earlier = format!("ORDER BY howdah_strip{direction} ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING");
        let merged =
            merges.iter().enumerate().map(|(at, merge)| format!(", {merge}({0}) OVER w AS {0}", Columns::name(at)));
        let subquery = format!(
            "(SELECT howdah_strip{} FROM (SELECT {strip} AS howdah_strip, {} {} GROUP BY 1) AS strips \
             WINDOW w AS ({earlier})) AS {alias}",
            merged.collect::<String>(),
            list.labelled().join(", "),
            self.rows
        );
        Some((subquery, format!("{alias}.howdah_strip OPERATOR(pg_catalog.=) {strip}")))
    }

    /// A row's strip. The cuts are chosen by their hashes, so they are the same wherever they are worked out.
    fn strip(&self, (var, order): (Var, SortKey)) -> Option<String> {
        let (subject, column) = (self.block.subject, self.block.query.hashed_column(var)?);
        let value = cast(self.inside.column(var), &column.plain_type);
        let values = subject.estimates.distinct(var).min(subject.estimates.joined(self.block.level));
        let step = (values / (STRIPS_PER_GROUP * subject.search.prices.groups)).ceil() as i32;
        let cuts = format!(
            "SELECT DISTINCT cut FROM (SELECT {value} {}) AS cuts (cut) WHERE cut IS NOT NULL \
             AND ({} OPERATOR(pg_catalog.%) {step}) OPERATOR(pg_catalog.=) 0 ORDER BY 1 LIMIT {MOST_CUTS}",
            self.rows,
            column_hash("cut", column)
        );
        let of_null = if order.has_nulls_first == order.is_descending { MOST_CUTS + 1 } else { -1 };
        Some(format!("coalesce(pg_catalog.width_bucket({value}, ARRAY({cuts})), {of_null})"))
    }

    /// PostgreSQL returns rows in the window's order, and people rely on that.
    fn shows_order(&self) -> bool {
        let Block { query, level, subject, .. } = *self.block;
        let own = &query.levels[level];
        let is_seen = own.is_limited() || level == TOP && subject.search.is_outermost();
        is_seen && own.sort.is_empty() && !own.is_distinct()
    }

    fn columns(&self, stem: &str) -> Columns {
        Columns::new(self.block.subject.search.alias(self.block.query, stem))
    }

    fn term(&self, sort: &NodeEnum) -> Option<String> {
        let node = sorted_by(sort)?;
        let column = self.block.query.var(node).map(|var| self.inside.column(var));
        Some(column.or_else(|| self.inside.expression(node))? + &direction(sort)?)
    }

    fn replace(&mut self, call: &FuncCall, expression: String) {
        let (query, own) = (self.block.query, self.block.query.statement.filtered_call(call));
        // `OVER` follows, with a name or a definition.
        self.outside.edits.replace(own.start..query.statement.tokens.after(own.end + 1), expression);
        keep_label(query, call.location, &mut self.outside.edits);
    }
}

/// A row's `row_number` or `rank` among all the rows.
fn place(function: &str, over: &str, before: &mut dyn FnMut(String, Merge) -> String) -> String {
    let earlier = parts::count(&before("pg_catalog.count(*)".into(), Merge::Sum));
    format!("({earlier} OPERATOR(pg_catalog.+) pg_catalog.{function}() {over})")
}

fn sorted_by(sort: &NodeEnum) -> Option<&NodeEnum> {
    if let NodeEnum::SortBy(sort) = sort { child(&sort.node) } else { None }
}
