//! Shards make finished rows, and one group applies `DISTINCT`, `ORDER BY` and `LIMIT` to them all.

use super::{Planner, inputs, pushdown, run, sorted};
use crate::analysis::{TOP, Term};
use crate::locality::Driver;
use crate::plan::{Access, Part, Sql, Step, Target};
use crate::syntax::clauses::Clauses;
use crate::syntax::splice::{Edits, sql};
use crate::syntax::tree::{self, child, nodes};
use pg_query::protobuf::{LimitOption, SelectStmt, SortByDir, SortByNulls, a_const::Val};
use pg_query::{Node, NodeEnum};

pub fn plan(planner: &Planner, driver: &Driver) -> Option<Step> {
    over(planner, &planner.on_shards, &|sql| pushdown::on_shards(planner, driver, sql))
}

/// With `edits` the statement gives some of its finished rows, and `divided` runs a query for each such part.
pub fn over(planner: &Planner, edits: &Edits, divided: &dyn Fn(Sql) -> Step) -> Option<Step> {
    let query = planner.query;
    let (top, clauses) = (&query.levels[TOP], Clauses::of(query.statement)?);
    let select = top.select.filter(|_| !top.open && !top.outputs.is_empty())?;
    // Shards would act on rows that the limit then drops.
    if top.is_limited() && query.effects.opaque && top.traits.volatile {
        return None;
    }
    // PostgreSQL expands sets after it has sorted, so each one's rows stay together and in order.
    if top.traits.returns_set && !top.sort.is_empty() {
        return None;
    }

    let mut columns = Columns { planner, hidden: Vec::new() };
    let distinct_on = top.distinct_on.iter().map(|term| columns.position(term).map(column_name));
    let distinct_on: Vec<_> = distinct_on.collect::<Option<_>>()?;
    let keys: Vec<_> = top.sort.iter().map(|term| columns.position(term)).collect::<Option<_>>()?;
    let order = keys.iter().zip(nodes(&select.sort_clause));
    let order: Vec<_> = order.map(|(&key, sort)| Some(column_name(key) + &direction(sort)?)).collect::<Option<_>>()?;
    let limit = Limit::of(planner, select)?;

    let width = top.outputs.len();
    let names: Vec<_> = (0..width + columns.hidden.len()).map(column_name).collect();
    let mut shard = edits.render_clauses(0..clauses.from);
    for (node, name) in columns.hidden.iter().zip(&names[width..]) {
        shard.push(sql![", ", edits.render(query.statement.expression(node)?), " AS howdah_", &**name]);
    }
    let shard_limit = limit.on_shard().filter(|_| distinct_on.is_empty());
    let end = if shard_limit.is_some() || !distinct_on.is_empty() { clauses.tail } else { clauses.order };
    shard.push(sql![" ", edits.render_clauses(clauses.from..end), shard_limit.unwrap_or_default()]);

    let distinct = match &distinct_on[..] {
        [] if top.is_distinct() => "DISTINCT ".to_owned(),
        [] => String::new(),
        terms => format!("DISTINCT ON ({}) ", terms.join(", ")),
    };
    let order = if order.is_empty() { String::new() } else { format!(" ORDER BY {}", order.join(", ")) };
    let merge = sql![
        "SELECT ",
        distinct,
        names[..width].join(", "),
        " FROM ",
        Part::Input(0),
        " AS merged",
        order,
        limit.sql()
    ];
    let input = inputs::whole(divided(shard), names);
    let gather = run(Target::AnyGroup, merge, Access::Read, vec![input]);
    Some(if top.is_distinct() { gather } else { sorted::streaming(gather, select, &limit, width, &keys) })
}

pub fn column_name(position: usize) -> String {
    format!("c{}", position + 1)
}

/// What the shards return: the select list, then whatever else the merge needs.
struct Columns<'p, 'q, 'a> {
    planner: &'p Planner<'q, 'a>,
    hidden: Vec<&'a NodeEnum>,
}

impl<'a> Columns<'_, '_, 'a> {
    fn position(&mut self, term: &Term<'a>) -> Option<usize> {
        let query = self.planner.query;
        if term.output.is_some() {
            return term.output;
        }
        let (node, outputs) = (term.node?, &query.levels[TOP].outputs);
        let outline = tree::outline(node);
        let mut known = outputs.iter().map(|output| output.node).chain(self.hidden.iter().copied().map(Some));
        let same_text = known.position(|known| known.is_some_and(|known| tree::outline(known) == outline));
        // A merged column of strings may not sort as the column whose value it has.
        let is_exact = |node| matches!(query.meaning(node), Some(crate::analysis::Meaning::Column(_)));
        let same_column =
            || outputs.iter().position(|it| is_exact(node) && it.var == term.var && it.node.is_some_and(is_exact));
        if let Some(position) = same_text.or_else(same_column) {
            return Some(position);
        }
        // With `DISTINCT` it is an output, written in another way.
        if query.levels[TOP].is_distinct() && query.levels[TOP].distinct_on.is_empty() {
            return None;
        }
        self.hidden.push(node);
        Some(outputs.len() + self.hidden.len() - 1)
    }
}

pub fn direction(sort: &NodeEnum) -> Option<String> {
    let NodeEnum::SortBy(sort) = sort else { return None };
    let direction = match sort.sortby_dir() {
        SortByDir::SortbyUsing => return None,
        SortByDir::SortbyDesc => " DESC",
        _ => "",
    };
    let nulls = match sort.sortby_nulls() {
        SortByNulls::SortbyNullsFirst => " NULLS FIRST",
        SortByNulls::SortbyNullsLast => " NULLS LAST",
        _ => "",
    };
    Some(format!("{direction}{nulls}"))
}

pub struct Limit {
    count: Option<Sql>,
    offset: Option<Sql>,
    pub with_ties: bool,
}

impl Limit {
    /// None unless every group would evaluate it alike.
    pub fn of(planner: &Planner, select: &SelectStmt) -> Option<Limit> {
        let render = |field: &Option<Box<Node>>| match child(field) {
            None => Some(None),
            Some(node) if tree::is_null(node) => Some(Some("NULL".into())),
            Some(node) if let Some(Val::Ival(number)) = tree::constant(node) => {
                Some(Some(number.ival.to_string().into()))
            }
            Some(node) if tree::contains(node, |inner| matches!(inner, NodeEnum::SubLink(_))) => None,
            Some(node) if !planner.query.traits_of(node).is_repeatable() => None,
            Some(node) => Some(Some(planner.edits.render(planner.query.statement.expression(node)?))),
        };
        let with_ties = select.limit_option() == LimitOption::WithTies;
        Some(Limit { count: render(&select.limit_count)?, offset: render(&select.limit_offset)?, with_ties })
    }

    pub fn sql(&self) -> Sql {
        let offset = self.offset.clone().map(|offset| sql![" OFFSET ", offset]);
        sql![self.count.clone().map(|count| self.first(count)).unwrap_or_default(), offset.unwrap_or_default()]
    }

    /// A shard cannot tell which of its rows the offset skips, so it returns those too.
    pub fn on_shard(&self) -> Option<Sql> {
        let count = self.count.clone()?;
        Some(self.first(if self.offset.is_some() { self.rows_needed() } else { count }))
    }

    /// The count and the offset together.
    pub fn rows_needed(&self) -> Sql {
        let count = self.count.clone().unwrap_or_else(|| "NULL".into());
        let offset = self.offset.clone().unwrap_or_else(|| "0".into());
        let number = |sql: &Sql| sql.to_string().parse::<u32>().map(u64::from);
        match (number(&count), number(&offset)) {
            (Ok(count), Ok(offset)) => (count + offset).to_string().into(),
            // NULL is no limit, the sum must not overflow, and a negative offset is for the merge to report.
            _ => {
                let sum = sql!["CAST(", count, " AS bigint) + 0.0 + greatest(CAST(", offset, " AS bigint), 0)"];
                sql!["CAST(least(", sum, format!(", {}) AS bigint)", i64::MAX / 2)]
            }
        }
    }

    fn first(&self, count: Sql) -> Sql {
        if self.with_ties { sql![" FETCH FIRST (", count, ") ROWS WITH TIES"] } else { sql![" LIMIT ", count] }
    }
}
