//! The ladder of plans. Each rung is cheaper than the next, and declines a statement that it cannot do right.

mod aggregates;
mod beside;
pub mod cursors;
mod dividing;
mod gather;
pub mod global_index;
mod home;
mod inputs;
mod insert;
mod locking;
mod merge;
mod merge_rows;
mod modify;
mod one_shard;
mod own_key;
mod probes;
mod pushdown;
mod retained;
mod rewrite_rows;
mod row_ids;
mod sorted;
mod spread;
mod stages;
mod with;

use crate::analysis::{Placement, Query, Sharded, TOP, Write, analyse};
use crate::locality::Flow;
use crate::locality::pins::Pinner;
use crate::plan::{Access, Fragment, Input, Sql, Step, Target};
use crate::rewrite::{self, Supplies};
use crate::syntax::splice::Edits;
use crate::{PlanError, refuse};
use howdah_common::error::SqlError;
use pg_query::NodeEnum;
use std::cell::Cell;

/// A statement that names a distributed table, and what is known of it.
struct Planner<'q, 'a> {
    query: &'q Query<'a>,
    supplies: &'q Supplies,
    /// The changes that it needs wherever it runs.
    edits: &'q Edits<'a>,
    /// Those, with every distributed table pointing at its shard.
    on_shards: Edits<'a>,
    flow: Flow,
    /// The planner wrote it, and has paired each `ctid` with its shard.
    is_derived: bool,
    /// It runs inside a [`Step::Retained`].
    is_retained: bool,
    /// Its plan reads some table as an input.
    moves_tables: Cell<bool>,
}

/// `is_derived` says that the statement's use of `ctid` is the planner's own.
fn plan(query: &Query, supplies: &Supplies, is_derived: bool) -> Result<Step, PlanError> {
    let mut step = climb(query, supplies, is_derived, false)?;
    if supplies.has_stages() {
        stages::connect(&mut step, &mut Vec::new());
    }
    Ok(step)
}

fn climb(query: &Query, supplies: &Supplies, is_derived: bool, is_retained: bool) -> Result<Step, PlanError> {
    let edits = &rewrite::common(query, supplies)?;
    let planner = Planner { is_retained, ..Planner::new(query, supplies, edits, is_derived) };
    if query.sharded().next().is_none() {
        return Ok(home::plan(query, &planner.in_one_place()?));
    }
    if let Some(step) = insert::by_rows(&planner)? {
        return Ok(step);
    }
    match one_shard::keys(&planner) {
        Some((colocation, keys)) => {
            let otherwise = Box::new(deferring_refusal(planner.on_many_shards())?);
            Ok(Step::IfOneShard {
                colocation,
                keys,
                sql: planner.in_one_place()?.render_all(),
                inputs: Vec::new(),
                otherwise,
            })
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
    Step::Run(Fragment { target, sql, access, inputs, recheck: None, merge: None })
}

fn access(query: &Query) -> Access {
    let top = &query.levels[TOP];
    match &top.write {
        _ if query.writes().any(|(level, _)| level != TOP) => Access::TopLevelWrite,
        Some(write)
            if let Some(NodeEnum::MergeStmt(node)) = top.node
                && !merge::may_stand_in_with(node, write) =>
        {
            Access::TopLevelWrite
        }
        Some(write) => Access::Write { returning: !write.returning.is_empty() },
        None => Access::Read,
    }
}

impl<'q, 'a> Planner<'q, 'a> {
    fn new(query: &'q Query<'a>, supplies: &'q Supplies, edits: &'q Edits<'a>, is_derived: bool) -> Self {
        let on_shards = rewrite::relations::on_shards(query, edits);
        let flow = Flow::of(Pinner { query, edits });
        Planner {
            query,
            supplies,
            edits,
            on_shards,
            flow,
            is_derived,
            is_retained: false,
            moves_tables: Cell::default(),
        }
    }

    fn retained(&self) -> Self {
        Planner { is_retained: true, ..Planner::new(self.query, self.supplies, self.edits, self.is_derived) }
    }

    /// The changes for running it whole, with no inputs.
    fn in_one_place(&self) -> Result<Edits<'a>, PlanError> {
        let mut edits = self.on_shards.clone();
        retained::adapt(self, &mut edits, &|_| false, true)?;
        Ok(edits)
    }

    fn on_many_shards(&self) -> Result<Step, PlanError> {
        retained::where_needed(self, self.in_steps()?)
    }

    fn in_steps(&self) -> Result<Step, PlanError> {
        let query = self.query;
        if !self.is_derived
            && let Some(text) = row_ids::paired(query)?
        {
            return self.subplan(&text);
        }
        if let Some(text) = retained::with_where(self) {
            return self.subplan(&text);
        }
        let has_inner_writes = query.writes().any(|(level, _)| level != TOP);
        if !(query.sharded().any(|sharded| sharded.table.is_target) || has_inner_writes && self.is_retained) {
            if let Some(step) = locking::plan(self)? {
                return Ok(step);
            }
            return pushdown::plan(self).map_or_else(|| spread::plan(self), |step| spread::with_grid(self, step));
        }
        match query.levels[TOP].node {
            _ if has_inner_writes => with::plan(self),
            Some(NodeEnum::InsertStmt(_)) => insert::from_source(self),
            Some(NodeEnum::MergeStmt(statement)) => merge::plan(self, statement),
            _ => modify::plan(self),
        }
    }

    /// The statement's own write and its target, which must be distributed.
    fn target(&self) -> Result<(&'q Write<'a>, Sharded<'a>), PlanError> {
        let write = self.query.levels[TOP].write.as_ref();
        match write.and_then(|write| Some((write, self.query.as_sharded(write.target)?))) {
            Some(found) => Ok(found),
            None => refuse("this statement cannot write a distributed table", "Use INSERT, UPDATE, DELETE or MERGE."),
        }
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
            Placement::Sharded { .. } => true,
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
        climb(&analyse(&statement, self.query.context)?, self.supplies, true, self.is_retained)
    }
}
