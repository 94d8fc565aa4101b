//! Shards aggregate their own rows, and one group combines the partial groups and does the rest.

use super::{Planner, inputs, pushdown, run};
use crate::analysis::{Meaning, TOP, calls};
use crate::locality::Driver;
use crate::plan::{Access, Part, Sql, Step, Target};
use crate::rewrite::keep_label;
use crate::syntax::clauses::Clauses;
use crate::syntax::splice::{Edits, sql};
use crate::syntax::tokens::Span;
use crate::syntax::tree::{self, child, nodes};
use pg_query::NodeEnum;
use pg_query::protobuf::FuncCall;
use serde_json::Value;

pub fn plan(planner: &Planner, driver: &Driver) -> Option<Step> {
    let query = planner.query;
    let (top, clauses) = (&query.levels[TOP], Clauses::of(query.statement)?);
    let is_splittable = top.is_grouped() && !top.has_grouping_sets && !top.has_hidden_aggregate && !top.open;
    let select = top.select.filter(|_| is_splittable && !pushdown::may_yield_records(query))?;

    let mut split = Split { planner, driver, edits: planner.edits.clone(), groups: Vec::new(), columns: Vec::new() };
    for term in &top.group {
        let node = term.node?;
        let column = split.column(split.render(node)?, true);
        split.groups.push((node, tree::outline(node), column));
    }
    let terms = top.sort.iter().chain(&top.distinct_on).filter(|term| term.output.is_none());
    for node in top.outputs.iter().map(|output| output.node).chain(terms.map(|term| term.node)) {
        split.rewrite(node?)?;
    }
    let single = [&select.having_clause, &select.limit_count, &select.limit_offset].into_iter().filter_map(child);
    single.chain(nodes(&select.window_clause)).try_for_each(|node| split.rewrite(node))?;
    // `ORDER BY` may use an output's name.
    let names_output = |(_, it): &(_, &crate::analysis::labels::Unlabelled)| {
        let position = tree::targets(&select.target_list).position(|target| std::ptr::eq(target, it.target));
        position.is_some() && top.sort.iter().chain(&top.distinct_on).any(|term| term.output == position)
    };
    query.unlabelled.iter().filter(names_output).for_each(|(&at, _)| keep_label(query, at, &mut split.edits));

    let Split { edits, groups, columns, .. } = split;
    if columns.is_empty() {
        return None;
    }
    let group_by =
        |terms: Vec<String>| if terms.is_empty() { String::new() } else { format!(" GROUP BY {}", terms.join(", ")) };
    let positions = columns.iter().zip(1..).filter(|((_, is_grouped), _)| *is_grouped).map(|(_, at)| format!("{at}"));
    let with = planner.on_shards.render_clauses(0..clauses.select + 1);
    let partial = sql![
        with,
        " ",
        Sql::join(columns.iter().map(|(sql, _)| sql.clone()), ", "),
        " ",
        planner.on_shards.render_clauses(clauses.from..clauses.group),
        group_by(positions.collect()),
    ];
    let rest = edits.render_clauses(clauses.having..query.statement.span().end);
    let combine = sql![
        edits.render_clauses(clauses.select..clauses.from),
        " FROM ",
        Part::Input(0),
        " AS part",
        group_by(groups.into_iter().map(|(_, _, column)| column).collect()),
        if rest.0.is_empty() { "" } else { " " },
        rest,
    ];
    let names = (1..=columns.len()).map(|number| format!("c{number}")).collect();
    Some(run(
        Target::AnyGroup,
        combine,
        Access::Read,
        vec![inputs::whole(pushdown::on_shards(planner, driver, partial), names)],
    ))
}

struct Split<'p, 'q, 'a> {
    planner: &'p Planner<'q, 'a>,
    driver: &'p Driver<'a>,
    /// Turn the statement's select list and later clauses into those of the combining query.
    edits: Edits<'a>,
    /// Each `GROUP BY` expression, its outline and its column.
    groups: Vec<(&'a NodeEnum, Value, String)>,
    /// What the shards select, and whether they group by it.
    columns: Vec<(Sql, bool)>,
}

impl<'a> Split<'_, '_, 'a> {
    fn render(&self, node: &NodeEnum) -> Option<Sql> {
        Some(self.planner.on_shards.render(self.planner.query.statement.expression(node)?))
    }

    /// Has the shards select something, and returns the name under which it arrives.
    fn column(&mut self, sql: Sql, is_grouped: bool) -> String {
        let column = (sql, is_grouped);
        let position = self.columns.iter().position(|known| *known == column).unwrap_or_else(|| {
            self.columns.push(column);
            self.columns.len() - 1
        });
        format!("part.c{}", position + 1)
    }

    /// Makes an expression read the partial groups. None if it needs more than they hold.
    fn rewrite(&mut self, node: &'a NodeEnum) -> Option<()> {
        let query = self.planner.query;
        let statement = query.statement;
        let (span, replacement) = match (node, self.group_column(node)) {
            (NodeEnum::ColumnRef(reference), column) => {
                (statement.tokens.name(reference.location, reference.fields.len()), column?)
            }
            (_, Some(column)) => (statement.expression(node)?, column),
            (NodeEnum::SubLink(_) | NodeEnum::GroupingFunc(_), _) => return None,
            (NodeEnum::FuncCall(call), _) if calls::traits(node, query.context.facts).aggregate => {
                self.aggregate(call)?
            }
            _ => {
                let mut outcome = Some(());
                tree::each_child(node, &mut |operand| outcome = outcome.and_then(|()| self.rewrite(operand)));
                return outcome;
            }
        };
        self.edits.replace(span, replacement);
        Some(())
    }

    fn group_column(&self, node: &NodeEnum) -> Option<String> {
        let query = self.planner.query;
        let mut alike =
            self.groups.iter().filter(|(group, ..)| std::mem::discriminant(*group) == std::mem::discriminant(node));
        let found = match query.meaning(node) {
            Some(meaning @ Meaning::Column(_)) => alike.find(|(group, ..)| query.meaning(group) == Some(meaning)),
            _ if matches!(node, NodeEnum::AConst(_)) => None,
            _ => alike.find(|(_, outline, _)| *outline == tree::outline(node)),
        };
        found.map(|(_, _, column)| column.clone())
    }

    /// An aggregate's tokens and the expression that combines its parts.
    fn aggregate(&mut self, call: &'a FuncCall) -> Option<(Span, String)> {
        let (query, on_shards) = (self.planner.query, &self.planner.on_shards);
        let name = calls::builtin(call, query.context.facts).filter(|_| call.agg_order.is_empty())?;
        let own = query.statement.call(call);
        let span =
            own.start..if call.agg_filter.is_some() { query.statement.tokens.after(own.end + 1) } else { own.end };
        let argument = nodes(&call.args).next();
        // Shards can count their own keys, unless another `DISTINCT` divides their groups further.
        let is_of_key = |call: &&FuncCall| {
            self.driver.key.is_some() && nodes(&call.args).next().and_then(|node| query.var(node)) == self.driver.key
        };
        let is_key = query.levels[TOP].aggregates.iter().filter(|other| other.agg_distinct).all(is_of_key);
        let combined = match name {
            "min" | "max" | "bool_and" | "bool_or" | "every" | "bit_and" | "bit_or" => {
                format!("pg_catalog.{name}({})", self.column(on_shards.render(span.clone()), false))
            }
            // Two shards may have the same value, so they return the values themselves.
            "count" | "sum" | "avg" if call.agg_distinct && !is_key => {
                let is_plain = call.agg_filter.is_none() && !query.traits_of(argument?).volatile;
                let values = self.render(argument.filter(|_| is_plain)?)?;
                format!("pg_catalog.{name}(DISTINCT {})", self.column(values, true))
            }
            "count" => format!("coalesce(howdah.sum({}), 0)", self.column(on_shards.render(span.clone()), false)),
            "sum" => format!("howdah.sum({})", self.column(on_shards.render(span.clone()), false)),
            "avg" if !call.agg_distinct && !query.traits_of(argument?).volatile => {
                if child(&call.agg_filter).is_some_and(|filter| query.traits_of(filter).volatile) {
                    return None;
                }
                let (value, filter) = (self.render(argument?)?, on_shards.render(own.end..span.end));
                let filter = sql![if filter.0.is_empty() { "" } else { " " }, filter];
                // The product widens `real` as `avg` does, and changes nothing else.
                let sum = sql!["pg_catalog.sum((", value.clone(), ") OPERATOR(pg_catalog.*) 1)", filter.clone()];
                let (sum, count) =
                    (self.column(sum, false), self.column(sql!["pg_catalog.count(", value, ")", filter], false));
                format!("(pg_catalog.sum({sum}) OPERATOR(pg_catalog./) pg_catalog.sum({count}))")
            }
            _ => return None,
        };
        Some((span, combined))
    }
}
