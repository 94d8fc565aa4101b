//! Exact percentiles of a whole table, without bringing its values together.
//!
//! The percentile lies between the least and the greatest of the shards' own. A first pass finds those. In a second the
//! shards return the values between them, each with its count, and the nearest value on either side for all the others.

use super::split::Split;
use crate::analysis::{TOP, calls};
use crate::plan::{Part, Sql, Step};
use crate::rungs::{inputs, pushdown};
use crate::syntax::splice::sql;
use crate::syntax::tokens::Span;
use crate::syntax::tree::{self, child, nodes};
use pg_query::NodeEnum;
use pg_query::protobuf::{FuncCall, SortByDir, a_const::Val};

/// Widens the first pass by more than the rounding of a fraction times a count.
const MARGIN: f64 = 1e-9;

impl Split<'_, '_, '_> {
    /// The call's tokens, and the subquery that takes their place.
    pub fn percentile(&mut self, call: &FuncCall) -> Option<(Span, Sql)> {
        let query = self.planner.query;
        let (top, name) = (&query.levels[TOP], calls::builtin(call, query.context.facts)?);
        let is_repeatable = !query.traits().volatile && self.may_read_twice;
        if !is_repeatable || !top.grouped.is_empty() || top.has_grouping_sets || call.agg_filter.is_some() {
            return None;
        }
        let fraction: f64 = match tree::constant(nodes(&call.args).next()?)? {
            Val::Ival(number) => number.ival.into(),
            Val::Fval(number) => number.fval.parse().ok()?,
            _ => return None,
        };
        let NodeEnum::SortBy(sort) = nodes(&call.agg_order).next()? else { return None };
        let is_ascending = matches!(sort.sortby_dir(), SortByDir::SortbyDefault | SortByDir::SortbyAsc);
        let value = self.render(child(&sort.node).filter(|_| is_ascending && (0.0..=1.0).contains(&fraction))?)?;
        let (value, is_continuous) = match name {
            "percentile_cont" => (sql!["howdah.continuous(", value, ")"], true),
            "percentile_disc" => (value, false),
            _ => return None,
        };
        let weighted = self.weighted_values(value, fraction, is_continuous);
        self.percentiles.push(inputs::whole(weighted, vec!["value".into(), "weight".into()]));
        let own = query.statement.call(call);
        // `WITHIN GROUP (…)` follows.
        let span = own.start..query.statement.tokens.after(own.end + 2);
        Some((span, pick(Part::Input(self.percentiles.len()), fraction, is_continuous)))
    }

    fn weighted_values(&self, value: Sql, fraction: f64, is_continuous: bool) -> Step {
        let values = sql!["(", self.select_on_shards(value), ") AS source (value)"];
        let [low, high] = [-MARGIN, MARGIN].map(|margin| {
            format!("pg_catalog.percentile_disc({}) WITHIN GROUP (ORDER BY value)", (fraction + margin).clamp(0.0, 1.0))
        });
        let own = sql!["SELECT ", low, ", ", high, " FROM ", values.clone()];
        let own = inputs::whole(pushdown::on_shards(self.planner, self.driver, own), vec!["low".into(), "high".into()]);
        let end =
            |name, order| sql!["(SELECT ", name, " FROM ", Part::Input(0), " AS own ORDER BY 1", order, " LIMIT 1)"];
        let ends =
            sql!["(SELECT ", end("low", ""), ", ", end("high", " DESC NULLS LAST"), " OFFSET 0) AS ends (low, high)"];
        let clamped = "least(greatest(value, low), high)";
        // Interpolation may need one value beyond an end.
        let (stand_in, sides) = match is_continuous {
            true => ("howdah.nearest(pg_catalog.min(value), pg_catalog.max(value), pg_catalog.min(low))", SIDES),
            false => (clamped, ""),
        };
        let rest = format!(" WHERE pg_catalog.num_nonnulls(value) OPERATOR(pg_catalog.=) 1 GROUP BY {clamped}{sides}");
        let sql = sql!["SELECT ", stand_in, ", pg_catalog.count(*) FROM ", values, ", ", ends, rest];
        let mut step = pushdown::on_shards(self.planner, self.driver, sql);
        if let Step::Run(fragment) = &mut step {
            fragment.inputs.push(own);
        }
        step
    }
}

const SIDES: &str = ", value OPERATOR(pg_catalog.<) low, value OPERATOR(pg_catalog.>) high";

/// Finds the values that have the wanted ranks.
fn pick(weighted: Part, fraction: f64, is_continuous: bool) -> Sql {
    let ranked = sql![
        "(SELECT value, howdah.holds_rank(weight, howdah.sum(weight) OVER (ORDER BY value ROWS UNBOUNDED PRECEDING), ",
        format!("howdah.sum(weight) OVER (), {fraction}, {is_continuous}), howdah.sum(weight) OVER () FROM "),
        weighted,
        " AS weighted) AS ranked (value, is_held, total) WHERE is_held"
    ];
    if !is_continuous {
        return sql!["(SELECT value FROM ", ranked, ")"];
    }
    // PostgreSQL interpolates between the one or two values, as it would among them all.
    let between = format!("pg_catalog.percentile_cont(howdah.between_ranks(total, {fraction}))");
    sql!["(SELECT ", between, " WITHIN GROUP (ORDER BY value) FROM ", ranked, " GROUP BY total)"]
}
