//! What the shards return for each aggregate, and how that gives PostgreSQL's own result, type and scale.

use super::parts::{self, Divisible, Merge, Operands, quotient, widened};
use super::split::{Role, Split};
use crate::analysis::{TOP, calls};
use crate::plan::Sql;
use crate::syntax::splice::sql;
use crate::syntax::tree::{self, nodes};
use pg_query::protobuf::FuncCall;

const ERROR_RATE: &str = "howdah.count_distinct_error_rate";

impl Split<'_, '_, '_> {
    /// The expression that takes an aggregate's place.
    pub fn aggregate(&mut self, call: &FuncCall) -> Option<String> {
        let query = self.planner.query;
        let is_whole = !call.agg_distinct || self.counts_keys();
        if let Some(divisible) = Divisible::of(query, call).filter(|it| is_whole || it.is_idempotent()) {
            let edits = &self.planner.on_shards;
            return divisible.combined(query, edits, &mut |state, merge| self.merged(state, &merge.function()));
        }
        let Some(name) = calls::builtin(call, query.context.facts) else { return self.of_extension(call) };
        match name {
            _ if !call.agg_order.is_empty() => None,
            "count" | "sum" | "avg" if !is_whole => self.of_distinct(name, call),
            _ if call.agg_distinct => None,
            "variance" | "var_samp" | "var_pop" | "stddev" | "stddev_samp" | "stddev_pop" => self.spread(name, call),
            _ if name == "corr" || name.starts_with("covar_") || name.starts_with("regr_") => {
                let operands = self.operands(call)?;
                let state = operands.call("howdah.comoments", Sql::join(operands.arguments.clone(), ", "));
                Some(format!("pg_catalog.float8_{name}({})", self.merged(state, "howdah.all_comoments")))
            }
            _ => None,
        }
    }

    /// Has the shards select a state, and returns the call of the aggregate that makes one of them all.
    fn merged(&mut self, state: Sql, function: &str) -> String {
        format!("{function}({})", self.column(state, Role::State([format!("{function}("), ")".into()])))
    }

    fn operands(&self, call: &FuncCall) -> Option<Operands> {
        Operands::of(self.planner.query, call, &self.planner.on_shards)
    }

    /// Shards can count their own keys, unless something divides their groups further.
    fn counts_keys(&self) -> bool {
        let (query, key) = (self.planner.query, self.driver.key);
        let top = &query.levels[TOP];
        let is_of_key =
            |call: &&FuncCall| key.is_some() && nodes(&call.args).next().and_then(|it| query.var(it)) == key;
        !top.has_grouping_sets && top.aggregates.iter().filter(|call| call.agg_distinct).all(is_of_key)
    }

    fn of_distinct(&mut self, name: &str, call: &FuncCall) -> Option<String> {
        let value = self.operands(call)?.value();
        if let Some(bits) = self.register_bits().filter(|_| name == "count" && self.can_hash(call)) {
            let marks = self.column(sql!["howdah.sketch_mark(ROW(", value, format!("), {bits})")], Role::Values);
            return Some(format!("howdah.sketch_estimate(pg_catalog.array_agg(DISTINCT {marks}), {bits})"));
        }
        let values = self.column(value, Role::Values);
        if !self.counts_in_buckets {
            return Some(format!("pg_catalog.{name}(DISTINCT {values})"));
        }
        let mut counted = |function: &str, values: &str| {
            self.counted.push(format!("pg_catalog.{function}(DISTINCT {values})"));
            format!("{}(part.d{})", Merge::Sum.function(), self.counted.len())
        };
        Some(match name {
            "count" => parts::count(&counted("count", &values)),
            "sum" => counted("sum", &values),
            _ => quotient(&counted("sum", &widened(&*values).to_string()), &counted("count", &values)),
        })
    }

    /// The size of a HyperLogLog sketch, whose standard error is 1.04 over the root of its registers.
    pub fn register_bits(&self) -> Option<u32> {
        let rate: f64 = self.planner.query.context.setting(ERROR_RATE).trim().parse().ok()?;
        let bits = (2.0 * (1.04 / rate).log2()).ceil().max(6.0);
        // A larger one would be no cheaper than the values.
        (rate > 0.0 && bits <= 18.0).then_some(bits as u32)
    }

    fn can_hash(&self, call: &FuncCall) -> bool {
        let query = self.planner.query;
        let column = nodes(&call.args).next().and_then(|node| query.origin(query.var(node)?));
        column.is_none_or(|column| column.has_hash)
    }

    /// Exact numbers have exact sums. For floating-point ones those are NULL, and PostgreSQL's own state counts.
    fn spread(&mut self, name: &str, call: &FuncCall) -> Option<String> {
        let operands = self.operands(call)?;
        let [exact, inexact] =
            ["exact", "inexact"].map(|it| sql!["howdah.", it, "(", operands.arguments[0].clone(), ")"]);
        let square = sql![exact.clone(), " OPERATOR(pg_catalog.*) ", exact.clone()];
        let sums = [("pg_catalog.count", exact.clone()), ("pg_catalog.sum", exact), ("pg_catalog.sum", square)];
        let sums = sums.map(|(function, value)| self.merged(operands.call(function, value), &Merge::Sum.function()));
        let moments = self.merged(operands.call("howdah.moments", inexact), "howdah.all_moments");
        let (is_sample, is_root) = (!name.ends_with("_pop"), name.starts_with("stddev"));
        Some(format!("howdah.spread({}, {moments}, {is_sample}, {is_root})", sums.join(", ")))
    }

    fn of_extension(&mut self, call: &FuncCall) -> Option<String> {
        let query = self.planner.query;
        let whole = self.planner.on_shards.render(query.statement.filtered_call(call));
        let mut overloads = calls::overloads(call, query.context.facts);
        let extension = overloads.next()?.extension.as_deref()?;
        if overloads.any(|other| other.extension.as_deref() != Some(extension)) || !call.agg_order.is_empty() {
            return None;
        }
        // Its other functions are in the same schema.
        let (name, schema) =
            tree::strings(&call.funcname).split_last().map(|(name, rest)| (*name, rest.last().copied()))?;
        let schema = schema.map(|schema| crate::identifier(schema) + ".").unwrap_or_default();
        match (extension, name, call.args.len()) {
            ("hll", "hll_add_agg" | "hll_union_agg", _) => Some(self.merged(whole, &format!("{schema}hll_union_agg"))),
            ("postgis", "st_union" | "st_memunion", 1) => Some(self.merged(whole, &format!("{schema}{name}"))),
            // The text of a box is rounded, and that of a geometry is not.
            ("postgis", "st_extent", 1) => {
                let merge = [format!("{schema}st_envelope({schema}st_extent("), "))".into()];
                let state = self.column(sql![&*schema, "st_envelope(", whole, ")"], Role::State(merge));
                Some(format!("{schema}st_extent({state})"))
            }
            _ => None,
        }
    }
}
