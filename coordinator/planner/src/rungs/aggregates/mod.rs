//! Shards aggregate their own rows, and later steps combine the partial groups and do the rest.
//!
//! A few partial groups go to one group. Many are first combined within each group, and then divided by hash.

mod functions;
pub mod parts;
mod percentiles;
pub mod regroup;
mod split;

use super::insert::with_hash;
use super::spread::Strategy;
use super::{Planner, inputs, merge_rows, pushdown, run};
use crate::analysis::{TOP, Var};
use crate::estimate::{Estimates, values_among};
use crate::locality::Driver;
use crate::locality::positions::column_hash;
use crate::plan::{Access, Delivery, Input, Part, Sql, Step, Target};
use crate::syntax::clauses::Clauses;
use crate::syntax::splice::sql;
use crate::syntax::tree::nodes;
use regroup::Key;
use split::{Role, Split};

/// More rows than this are worth a step of their own to keep them out of one group.
const MANY_ROWS: f64 = 100_000.0;
/// Fewer than this cost less to move than to group twice.
const FEW_ROWS: f64 = 2000.0;

/// What is worth doing for as many rows as are expected.
#[derive(Clone, Copy, Default)]
struct Scale {
    combines_in_groups: bool,
    divides: bool,
    has_many_rows: bool,
}

/// `is_spread` says that the shards may be read twice, because all steps have one snapshot.
pub fn plan(planner: &Planner, driver: &Driver, is_spread: bool) -> Option<Step> {
    let query = planner.query;
    let (top, clauses) = (&query.levels[TOP], Clauses::of(query.statement)?);
    if !top.is_grouped() || top.has_hidden_aggregate || top.open || pushdown::may_yield_records(query) {
        return None;
    }
    let scale = Scale::of(planner, driver);
    let is_hashable = |var: &Var| query.hashed_column(*var).is_some();
    let by_group = scale.divides.then(|| Key::of(query)).flatten();
    // A coarser grouping set would count a value once for each finer one.
    let by_value = counted_column(planner).filter(|var| scale.divides && is_hashable(var) && !top.has_grouping_sets);
    // The groups are the better choice if they are many, because they can then be finished where they meet.
    let has_few_groups = || Estimates::new(query).groups(TOP) < FEW_ROWS;
    let by_value = by_value.filter(|&var| Some(var) != driver.key && (by_group.is_none() || has_few_groups()));

    let mut split = Split::new(planner, driver, &clauses);
    let by_value = by_value.filter(|_| split.register_bits().is_none());
    (split.counts_in_buckets, split.may_read_twice) = (by_value.is_some(), is_spread && scale.has_many_rows);
    split.rewrite_statement()?;
    if split.columns.is_empty() && split.percentiles.is_empty() {
        return None;
    }
    let mut partial = split.on_shards();
    if scale.combines_in_groups && split.columns.iter().any(|column| column.role.is_grouped()) {
        let each = sql![Part::EachShard(partial), " AS part (", inputs::numbered(split.columns.len()).join(", "), ")"];
        partial = split.combined(each, false);
    }
    let mut rows = inputs::whole(pushdown::on_shards(planner, driver, partial), inputs::numbered(split.columns.len()));
    let part = || sql![Part::Input(0), " AS part"];

    if let Some(var) = by_value {
        let position = split.columns.iter().position(|column| column.role == Role::Values);
        if let Some(position) = position.filter(|_| !split.counted.is_empty()) {
            let names = inputs::numbered(rows.columns.len()).into_iter().chain(split.counted_names()).collect();
            let input = divided(rows, &column_hash(&merge_rows::column_name(position), query.hashed_column(var)?));
            rows = inputs::whole(run(Target::Buckets, split.combined(part(), true), Access::Read, vec![input]), names);
        }
    } else if let Some(key) = by_group {
        let hash = key.hash(merge_rows::column_name(split.group_position(key.node)?).into());
        if let Some(step) = key.finish(planner, &split.finished(part()), &divided(rows.clone(), &hash)) {
            return Some(step);
        }
    }
    let (from, rows) = if split.columns.is_empty() { ("(SELECT) AS part".into(), None) } else { (part(), Some(rows)) };
    let mut sql = split.finished(from).render_all();
    // The percentiles' inputs are numbered as if the partial groups came first.
    sql.for_each_part(&mut |part| {
        if let Part::Input(index) = part {
            *index -= usize::from(rows.is_none());
        }
    });
    Some(run(Target::AnyGroup, sql, Access::Read, rows.into_iter().chain(split.percentiles).collect()))
}

/// The one column whose distinct values the statement aggregates.
fn counted_column(planner: &Planner) -> Option<Var> {
    let query = planner.query;
    let distinct = query.levels[TOP].aggregates.iter().filter(|call| call.agg_distinct);
    let mut columns = distinct.map(|call| query.var(nodes(&call.args).next().filter(|_| call.agg_filter.is_none())?));
    let first = columns.next()?;
    first.filter(|_| columns.all(|other| other == first))
}

fn divided(rows: Input, hash: &Sql) -> Input {
    Input { source: with_hash(rows.source, rows.columns.len(), hash), delivery: Delivery::Partitioned, ..rows }
}

impl Scale {
    fn of(planner: &Planner, driver: &Driver) -> Scale {
        let (query, top) = (planner.query, &planner.query.levels[TOP]);
        match Strategy::chosen(query.context) {
            Ok(Strategy::Repartition) => return Scale { combines_in_groups: true, divides: true, has_many_rows: true },
            Ok(Strategy::Gather) => return Scale::default(),
            _ => {}
        }
        let distinct = top.aggregates.iter().filter(|call| call.agg_distinct).flat_map(|call| nodes(&call.args));
        let terms: Vec<_> = top.grouped.iter().filter_map(|(_, term)| term.node).chain(distinct).collect();
        // A plan that needs no statistics is not made again when they change.
        if terms.is_empty() && !top.aggregates.iter().any(|call| call.agg_within_group) {
            return Scale::default();
        }
        let estimates = Estimates::new(query);
        let (rows, values) = (estimates.joined(TOP), estimates.combinations_in(&terms));
        let (shards, groups) = query.spread_of(driver.table.colocation);
        let (of_shards, of_groups) = (values_among(rows, values * shards), values_among(rows, values * groups));
        let combines_in_groups = of_shards > FEW_ROWS && of_shards > 2.0 * of_groups;
        let divides = groups > 1.0 && if combines_in_groups { of_groups } else { of_shards } > MANY_ROWS;
        Scale { combines_in_groups, divides, has_many_rows: rows > MANY_ROWS }
    }
}
