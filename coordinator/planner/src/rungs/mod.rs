//! The ladder of plans. Each rung is cheaper than the next, and declines a statement that it cannot do right.

mod aggregates;
mod clauses;
mod gather;
mod home;
mod inputs;
mod insert;
mod merge_rows;
mod modify;
mod one_shard;
mod pushdown;

use crate::analysis::{Meaning, Placement, Query, TOP, analyse};
use crate::locality::Flow;
use crate::locality::pins::Pinner;
use crate::plan::{Access, Fragment, Input, Sql, Step, Target};
use crate::rewrite::{self, Supplies};
use crate::syntax::splice::Edits;
use crate::syntax::tree;
use crate::{PlanError, refuse};
use howdah_common::error::SqlError;
use pg_query::NodeEnum;

/// A statement that names a distributed table, and what is known of it.
struct Planner<'q, 'a> {
    query: &'q Query<'a>,
    supplies: &'q Supplies,
    /// The changes that it needs wherever it runs.
    edits: &'q Edits<'a>,
    /// Those, with every distributed table pointing at its shard.
    on_shards: Edits<'a>,
    flow: Flow,
}

pub fn climb(query: &Query, supplies: &Supplies) -> Result<Step, PlanError> {
    let edits = &rewrite::common(query, supplies)?;
    if query.sharded().next().is_none() {
        return Ok(home::plan(query, edits));
    }
    let on_shards = rewrite::relations::on_shards(query, edits);
    let planner = Planner { query, supplies, edits, on_shards, flow: Flow::of(Pinner { query, edits }) };
    planner.check_targets()?;
    if let Some(step) = insert::by_rows(&planner)? {
        return Ok(step);
    }
    match one_shard::keys(&planner) {
        Some((colocation, keys)) => {
            let otherwise = Box::new(deferring_refusal(planner.on_many_shards())?);
            Ok(Step::IfOneShard { colocation, keys, sql: planner.on_shards.render_all(), otherwise })
        }
        None => planner.on_many_shards(),
    }
}

/// Turns a refusal into a step, for a plan that only some parameter values need.
fn deferring_refusal(planned: Result<Step, PlanError>) -> Result<Step, PlanError> {
    match planned {
        Err(PlanError::Sql(SqlError::Unsupported { what, hint })) => Ok(Step::Refuse { what, hint }),
        planned => planned,
    }
}

fn run(target: Target, sql: Sql, access: Access, inputs: Vec<Input>) -> Step {
    Step::Run(Fragment { target, sql, access, inputs })
}

fn access(query: &Query) -> Access {
    let top = &query.levels[TOP];
    match &top.write {
        _ if query.writes().any(|(level, _)| level != TOP) => Access::TopLevelWrite,
        Some(_) if matches!(top.node, Some(NodeEnum::MergeStmt(_))) => Access::TopLevelWrite,
        Some(write) => Access::Write { returning: write.has_returning },
        None => Access::Read,
    }
}

impl<'q, 'a> Planner<'q, 'a> {
    fn on_many_shards(&self) -> Result<Step, PlanError> {
        let query = self.query;
        let is_sharded_ctid =
            |meaning| matches!(meaning, Meaning::System(item, "ctid") if query.as_sharded(item).is_some());
        if query.references.values().any(|reference| is_sharded_ctid(reference.meaning)) {
            return refuse(
                "ctid is not unique across shards",
                "Use the primary key, or filter on one shard key value.",
            );
        }
        if !query.sharded().any(|sharded| sharded.table.is_target) {
            return pushdown::plan(self).map_or_else(|| gather::plan(self), Ok);
        }
        if query.writes().any(|(level, _)| level != TOP) {
            return refuse(
                "a data-modifying WITH that involves a distributed table must stay within one shard",
                "Filter every distributed table on the same shard key value, or run the parts in one transaction.",
            );
        }
        match query.levels[TOP].node {
            Some(NodeEnum::InsertStmt(_)) => insert::from_source(self),
            _ => modify::plan(self),
        }
    }

    fn check_targets(&self) -> Result<(), PlanError> {
        for sharded in self.query.sharded().filter(|sharded| sharded.table.is_target) {
            if sharded.table.relation.has_rules {
                return refuse("a distributed table with rules cannot be written", "Drop the rule.");
            }
            if tree::contains(&self.query.statement.node, |node| matches!(node, NodeEnum::CurrentOfExpr(_))) {
                return refuse(
                    "WHERE CURRENT OF is not supported on a distributed table",
                    "Filter on the primary key.",
                );
            }
        }
        Ok(())
    }

    fn pinner(&self) -> Pinner<'q, 'a> {
        Pinner { query: self.query, edits: self.edits }
    }

    /// Whether every group has all that the statement uses besides shards.
    fn runs_in_any_group(&self) -> bool {
        let query = self.query;
        let is_portable = |placement, is_changed: bool| match placement {
            Placement::Home => false,
            // Reference rows are written and locked at home.
            Placement::Reference => !is_changed,
            Placement::Hash { .. } => true,
        };
        // A read can move to the home group for the sake of a user's function. A write to a shard cannot.
        let must_stay = query.effects.locks_rows || query.writes().next().is_some();
        let traits = query.traits();
        query.tables().all(|(_, table)| is_portable(table.placement, table.is_target || table.is_locked))
            && !traits.needs_home
            && (must_stay || !traits.prefers_home)
    }

    /// Plans a query that is made from part of the statement's own text.
    fn subplan(&self, text: &str) -> Result<Step, PlanError> {
        let statement = crate::reparse(text)?;
        climb(&analyse(&statement, self.query.context)?, self.supplies)
    }
}
