//! Exact percentiles of a whole table, without bringing its values together.
//!
//! A percentile lies between the least and the greatest of the shards' own. A first pass finds that *bracket*. In a
//! second the shards return the values in it, each with its count, and the nearest values outside for all the others.

use super::split::{Split, select_on_shards};
use crate::analysis::{Query, TOP, calls};
use crate::hash::{family, oid};
use crate::locality::positions::cast;
use crate::plan::{Part, Sql, Step};
use crate::rungs::{inputs, pushdown};
use crate::syntax::splice::sql;
use crate::syntax::tokens::Span;
use crate::syntax::tree::{self, child, nodes};
use pg_query::NodeEnum;
use pg_query::protobuf::{AExprKind, FuncCall, SortByDir, a_const::Val};

/// Widens a bracket by more than the rounding of a fraction times a count.
const MARGIN: f64 = 1e-9;

struct Percentile {
    /// A `float8`, or an array of them.
    fractions: Sql,
    is_array: bool,
    is_continuous: bool,
    is_descending: bool,
}

impl Split<'_, '_, '_> {
    /// The call's tokens, and the subquery that takes their place.
    pub fn percentile(&mut self, call: &FuncCall) -> Option<(Span, Sql)> {
        let query = self.planner.query;
        let (top, tokens) = (&query.levels[TOP], &query.statement.tokens);
        if query.traits().volatile || !self.may_read_twice || !top.grouped.is_empty() || top.has_grouping_sets {
            return None;
        }
        let is_continuous = match calls::builtin(call, query.context.facts)? {
            "percentile_cont" => true,
            "percentile_disc" => false,
            _ => return None,
        };
        let (argument, NodeEnum::SortBy(sort)) = (nodes(&call.args).next()?, nodes(&call.agg_order).next()?) else {
            return None;
        };
        let is_array = is_array(query, argument).filter(|_| sort.sortby_dir() != SortByDir::SortbyUsing)?;
        let fractions = self.planner.pinner().independent(argument)?;
        let fractions = cast(fractions, if is_array { "pg_catalog.float8[]" } else { "pg_catalog.float8" });
        let is_descending = sort.sortby_dir() == SortByDir::SortbyDesc;
        let percentile = Percentile { fractions, is_array, is_continuous, is_descending };

        let value = self.render(child(&sort.node)?)?;
        let value = if is_continuous { sql!["howdah.continuous(", value, ")"] } else { value };
        let filter = child(&call.agg_filter).map_or(Some("true".into()), |node| self.render(node))?;
        let weighted = self.weighted_values(&percentile, value, filter);
        self.percentiles.push(inputs::whole(weighted, vec!["value".into(), "weight".into()]));
        let own = query.statement.call(call);
        // `WITHIN GROUP (…)` follows, and then any `FILTER (…)`.
        let end = tokens.after(own.end + 2);
        let end = if call.agg_filter.is_some() { tokens.after(end + 1) } else { end };
        Some((own.start..end, percentile.pick(Part::Input(self.percentiles.len()))))
    }

    fn weighted_values(&self, percentile: &Percentile, value: Sql, filter: Sql) -> Step {
        let rows = select_on_shards(self.planner, self.clauses, sql![value, ", ", cast(filter, "boolean")]);
        let values = sql!["(SELECT value FROM (", rows, ") AS source (value, counts) WHERE counts) AS source"];
        let own = pushdown::on_shards(self.planner, self.driver, percentile.own_brackets(values.clone()));
        let mut step = pushdown::on_shards(self.planner, self.driver, percentile.weighted(values));
        if let Step::Run(fragment) = &mut step {
            fragment.inputs.push(inputs::whole(own, ["low", "high", "place"].map(String::from).into()));
        }
        step
    }
}

/// None if the type of a percentile's argument is not plain to see.
fn is_array(query: &Query, node: &NodeEnum) -> Option<bool> {
    const NUMBER_ARRAYS: [u32; 3] = [1021, 1022, 1231];
    let of_type = |id| {
        let is_number = [oid::INT8, oid::FLOAT4, oid::FLOAT8, oid::NUMERIC].contains(&family(id));
        (is_number || NUMBER_ARRAYS.contains(&id)).then_some(!is_number)
    };
    match (node, tree::constant(node)) {
        (_, Some(Val::Ival(_) | Val::Fval(_))) => Some(false),
        (NodeEnum::AArrayExpr(_), _) => Some(true),
        (NodeEnum::ParamRef(parameter), _) => of_type(query.context.parameter_type(parameter)?),
        (NodeEnum::TypeCast(cast), _) => match cast.type_name.as_ref()? {
            name if name.array_bounds.is_empty() => of_type(query.context.facts.types.get(&calls::type_name(name))?.id),
            _ => Some(true),
        },
        (NodeEnum::AExpr(it), _) if it.kind() == AExprKind::AexprOp => {
            let mut operands = [&it.lexpr, &it.rexpr].into_iter().filter_map(child);
            operands.all(|operand| is_array(query, operand) == Some(false)).then_some(false)
        }
        _ => None,
    }
}

impl Percentile {
    fn order(&self) -> &'static str {
        if self.is_descending { "ORDER BY value DESC" } else { "ORDER BY value" }
    }

    /// A shard's `low` and `high` for each fraction, and that fraction's `place`. A bad fraction fails here.
    fn own_brackets(&self, values: Sql) -> Sql {
        let upwards = if self.is_descending { -MARGIN } else { MARGIN };
        let ends = [-upwards, upwards].map(|margin| {
            let rest = format!(", {margin})) WITHIN GROUP ({})", self.order());
            sql!["pg_catalog.percentile_disc(howdah.nudged(", self.fractions.clone(), rest]
        });
        let ends = Sql::join(ends, ", ");
        if !self.is_array {
            return sql!["SELECT ", ends, ", 1 FROM ", values];
        }
        let each = "ROWS FROM (pg_catalog.unnest(lows), pg_catalog.unnest(highs)) WITH ORDINALITY AS ends";
        sql!["SELECT ends.* FROM (SELECT ", ends, " FROM ", values, ") AS own (lows, highs), ", each]
    }

    /// Values that stand for a shard's own, and how many each stands for. The ranks in the brackets stay as they are.
    fn weighted(&self, values: Sql) -> Sql {
        let ends = [("low", ""), ("high", " DESC")].map(|(end, order)| {
            sql![
                if self.is_array { "ARRAY" } else { "" },
                format!("(SELECT {end} FROM (SELECT DISTINCT ON (place) {end} FROM "),
                Part::Input(0),
                format!(" AS own WHERE {} ORDER BY place, {end}{order}) AS own ORDER BY 1)", is_known(end))
            ]
        });
        let ends = sql!["(SELECT ", Sql::join(ends, ", "), " OFFSET 0) AS ends (low, high)"];
        let rows = sql![" FROM ", values, ", ", ends, " WHERE ", is_known("value"), " GROUP BY "];
        // Of several brackets, so many start at or below the value, and so many end there.
        let [started, ended] = ["low", "high"].map(|end| format!("pg_catalog.width_bucket(value, {end})"));
        let is_inside = format!("{started} OPERATOR(pg_catalog.>) {ended}");
        let clamped = match self.is_array {
            true => format!("CASE WHEN {is_inside} THEN value ELSE coalesce(high[{ended}], low[1]) END"),
            false => "least(greatest(value, low), high)".to_owned(),
        };
        if !self.is_continuous {
            return sql!["SELECT ", clamped, ", pg_catalog.count(*)", rows, "1"];
        }
        // Interpolation may need the value next to a bracket, so each gap gives its first and its last.
        let gaps = match self.is_array {
            true => {
                format!("{started}, CASE WHEN {is_inside} OR value OPERATOR(pg_catalog.=) high[{ended}] THEN value END")
            }
            false => format!("{clamped}, value OPERATOR(pg_catalog.<) low, value OPERATOR(pg_catalog.>) high"),
        };
        sql![
            "SELECT piece.* FROM (SELECT pg_catalog.min(value), pg_catalog.max(value), pg_catalog.count(*)",
            rows,
            gaps,
            ") AS gap, LATERAL (VALUES (gap.min, 1), (gap.max, gap.count OPERATOR(pg_catalog.-) 1)) ",
            "AS piece (value, weight) WHERE weight OPERATOR(pg_catalog.>) 0"
        ]
    }

    /// Finds the values that have the wanted ranks.
    fn pick(&self, weighted: Part) -> Sql {
        let ranks = |fractions: Sql| sql!["howdah.ranks(", fractions, format!(", total, {})", self.is_continuous)];
        let all = if self.is_array { self.fractions.clone() } else { sql!["ARRAY[", self.fractions.clone(), "]"] };
        let with = sql![
            "(WITH whole (total) AS (SELECT howdah.sum(weight) FROM ",
            weighted.clone(),
            " AS weighted), held AS MATERIALIZED (SELECT * FROM (SELECT value, weight, howdah.sum(weight) OVER (",
            self.order(),
            " ROWS UNBOUNDED PRECEDING) AS last FROM ",
            weighted,
            " AS weighted) AS ranked WHERE howdah.holds_any(weight, last, (SELECT ",
            ranks(all),
            " FROM whole))) "
        ];
        let one = |fraction: Sql| {
            let ranks = sql!["pg_catalog.unnest(", ranks(sql!["ARRAY[", fraction.clone(), "]"]), ") AS rank"];
            let rows = sql![" FROM held, ", ranks, " WHERE howdah.holds_any(weight, last, ARRAY[rank]))"];
            if !self.is_continuous {
                return sql!["(SELECT value", rows];
            }
            // PostgreSQL interpolates between the two values, as it would among them all.
            let between = sql!["pg_catalog.percentile_cont(howdah.between_ranks(total, ", fraction, "))"];
            sql!["(SELECT ", between, " WITHIN GROUP (", self.order(), ")", rows]
        };
        if !self.is_array {
            return sql![with, "SELECT ", one(self.fractions.clone()), " FROM whole)"];
        }
        let each = sql!["pg_catalog.unnest(", self.fractions.clone(), ") WITH ORDINALITY AS wanted (fraction, place)"];
        let results = sql!["ARRAY(SELECT ", one("fraction".into()), " FROM ", each, " ORDER BY place)"];
        sql![
            with,
            "SELECT howdah.shaped(",
            results,
            ", ",
            self.fractions.clone(),
            ") FROM whole WHERE total IS NOT NULL)"
        ]
    }
}

/// `IS NOT NULL` would look at the fields of a row.
fn is_known(value: &str) -> String {
    format!("pg_catalog.num_nonnulls({value}) OPERATOR(pg_catalog.=) 1")
}
