//! The aggregates whose result for some rows is made of plain aggregates of any parts of those rows.

use crate::analysis::{Query, calls};
use crate::plan::Sql;
use crate::syntax::splice::{Edits, sql};
use crate::syntax::tree::{child, nodes, strings};
use pg_query::protobuf::FuncCall;

/// They give the same result however often a row is repeated.
const IDEMPOTENT: [&str; 8] = ["min", "max", "bool_and", "bool_or", "every", "bit_and", "bit_or", "range_agg"];
const OTHERS: [&str; 5] = ["count", "regr_count", "sum", "avg", "bit_xor"];

/// How the results of parts become one.
#[derive(Clone, Copy)]
pub enum Merge<'a> {
    Sum,
    /// By the built-in aggregate that made them.
    Again(&'a str),
}

impl Merge<'_> {
    /// The aggregate that does it.
    pub fn function(self) -> String {
        match self {
            Merge::Sum => calls::SUM_FUNCTION.to_owned(),
            Merge::Again(name) => format!("pg_catalog.{name}"),
        }
    }

    /// The same for just two results, either of which may be NULL.
    pub fn pair(self, a: &str, b: &str) -> String {
        let operator = match self {
            Merge::Again("min" | "bool_and" | "every") => return format!("least({a}, {b})"),
            Merge::Again("max" | "bool_or") => return format!("greatest({a}, {b})"),
            Merge::Again("bit_and") => "&",
            Merge::Again("bit_or") => "|",
            Merge::Again("bit_xor") => "#",
            Merge::Again(_) | Merge::Sum => "+",
        };
        format!("coalesce({a} OPERATOR(pg_catalog.{operator}) {b}, {a}, {b})")
    }
}

/// A call of one of them.
#[derive(Clone, Copy)]
pub struct Divisible<'a> {
    pub call: &'a FuncCall,
    name: &'a str,
}

impl<'a> Divisible<'a> {
    /// With `DISTINCT` it is right only if it is idempotent, or no two parts have the same value.
    pub fn of(query: &Query, call: &'a FuncCall) -> Option<Self> {
        let is_merged_sum = strings(&call.funcname).join(".") == calls::SUM_FUNCTION;
        let name = if is_merged_sum { "sum" } else { calls::builtin(call, query.context.facts)? };
        let is_known = IDEMPOTENT.contains(&name) || OTHERS.contains(&name) && !(name == "avg" && call.agg_distinct);
        (is_known && call.agg_order.is_empty()).then_some(Divisible { call, name })
    }

    pub fn is_idempotent(self) -> bool {
        IDEMPOTENT.contains(&self.name)
    }

    /// The expression that has the call's result and type. `merged` has each part evaluate an aggregate, and returns
    /// the expression that makes one of their results.
    pub fn combined(
        self,
        query: &Query,
        edits: &Edits,
        merged: &mut dyn FnMut(Sql, Merge) -> String,
    ) -> Option<String> {
        let whole = edits.render(query.statement.filtered_call(self.call));
        Some(match self.name {
            "count" | "regr_count" => count(&merged(whole, Merge::Sum)),
            "sum" => merged(whole, Merge::Sum),
            "avg" => {
                let operands = Operands::of(query, self.call, edits)?;
                let value = operands.arguments[0].clone();
                let sum = merged(operands.call("pg_catalog.sum", widened(value.clone())), Merge::Sum);
                quotient(&sum, &merged(operands.call("pg_catalog.count", value), Merge::Sum))
            }
            name => merged(whole, Merge::Again(name)),
        })
    }
}

/// A call, as a part can repeat it with other functions.
pub struct Operands {
    pub arguments: Vec<Sql>,
    condition: Option<Sql>,
}

impl Operands {
    /// None unless they give the same each time that they are evaluated.
    pub fn of(query: &Query, call: &FuncCall, edits: &Edits) -> Option<Operands> {
        let render = |node| {
            let span = query.statement.expression(node).filter(|_| !query.traits_of(node).volatile)?;
            Some(edits.render(span))
        };
        let arguments: Vec<_> = nodes(&call.args).map(render).collect::<Option<_>>()?;
        let condition = match child(&call.agg_filter) {
            Some(node) => Some(render(node)?),
            None => None,
        };
        (!arguments.is_empty()).then_some(Operands { arguments, condition })
    }

    pub fn call(&self, function: &str, arguments: impl Into<Sql>) -> Sql {
        let filter = self.condition.clone().map(|condition| sql![" FILTER (WHERE ", condition, ")"]);
        sql![function, "(", arguments, ")", filter.unwrap_or_default()]
    }

    /// The first argument, or NULL where the filter drops it.
    pub fn value(&self) -> Sql {
        match (self.arguments[0].clone(), self.condition.clone()) {
            (value, Some(condition)) => sql!["CASE WHEN ", condition, " THEN ", value, " END"],
            (value, None) => value,
        }
    }
}

/// From the sum of the parts' counts, which is NULL if there are no parts.
pub fn count(sum: &str) -> String {
    format!("coalesce({sum}, 0)")
}

/// What `avg` adds up for a value.
pub fn widened(value: impl Into<Sql>) -> Sql {
    sql![calls::SUMMAND_FUNCTION, "(", value, ")"]
}

pub fn quotient(sum: &str, count: &str) -> String {
    format!("({sum} OPERATOR(pg_catalog./) CAST({count} AS pg_catalog.numeric))")
}
