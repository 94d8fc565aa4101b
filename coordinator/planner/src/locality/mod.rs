//! Works out which shards a statement needs, and whether each shard can do its part alone.
//!
//! Both rest on one idea. A column is *bounded* by a set of values if its item's other rows can be dropped without
//! changing the statement's result. A condition such as `a = 3` bounds `a`, and bounds travel along [`Flow`]'s edges.
//! A table whose key is bounded by constants needs only their shards. If the result is the union of the results for
//! each shard of one table, the *driver*, then the driver's key is bounded by "this shard", and every table whose key
//! that bound reaches can be read from the same shard.

mod driver;
mod filters;
mod flow;
mod overlaps;
pub mod pins;
pub mod positions;
mod restrictions;

pub use driver::{Driver, is_unstable};
pub use flow::{Flow, equalities, hash_alike, is_membership};
pub use overlaps::{Overlap, OverlapKind};
pub use restrictions::Restriction;

use crate::analysis::{Level, LevelId, Query, Term, Var};
use crate::syntax::tree::nodes;
use pg_query::NodeEnum;
use pg_query::protobuf::WindowDef;

/// A window's definition, and then those that it builds on.
pub fn window_chain<'a>(level: &Level<'a>, window: &'a WindowDef) -> impl Iterator<Item = &'a WindowDef> {
    // `OVER w` has a name, and `OVER (w …)` a name that it refers to.
    let named = |name: &str| level.named_windows().find(|named| named.name == name);
    std::iter::successors(Some(named(&window.name).unwrap_or(window)), move |window| named(&window.refname))
}

/// The items of a window's `PARTITION BY`.
pub fn partitions<'a>(level: &Level<'a>, window: &'a WindowDef) -> impl Iterator<Item = &'a NodeEnum> {
    window_chain(level, window).flat_map(|window| nodes(&window.partition_clause))
}

/// Whether each of a level's groups and windows holds only one value of a column.
pub fn groups_by(query: &Query, level: LevelId, var: Option<Var>) -> bool {
    let own = &query.levels[level];
    let partitions_by = |window: &&WindowDef| var.is_some() && partitions(own, window).any(|it| query.var(it) == var);
    (!own.is_grouped() || includes(&own.group, var)) && own.windows.iter().all(partitions_by)
}

/// Whether a level's `DISTINCT`, if it has one, never merges rows that differ in a column.
pub fn keeps_apart(query: &Query, level: LevelId, var: Option<Var>) -> bool {
    let own = &query.levels[level];
    match own.distinct_on[..] {
        _ if !own.is_distinct() => true,
        [] => var.is_some() && own.outputs.iter().any(|output| output.var == var),
        _ => includes(&own.distinct_on, var),
    }
}

/// Whether a level treats the rows for each value of a column independently of all others.
fn separates(query: &Query, level: LevelId, var: Option<Var>) -> bool {
    let own = &query.levels[level];
    own.select.is_some() && !own.is_limited() && groups_by(query, level, var) && keeps_apart(query, level, var)
}

fn includes(terms: &[Term], var: Option<Var>) -> bool {
    var.is_some() && terms.iter().any(|term| term.var == var)
}
