//! `UPDATE` and `DELETE` on many shards.

use super::one_shard::{Stored, assigned_keys, keeps_hash};
use super::{Planner, access, beside, cursors, dividing, own_key, rewrite_rows};
use crate::analysis::{Sharded, TOP, Var, Write};
use crate::locality::{Driver, equalities};
use crate::plan::Step;
use crate::syntax::tree::child;
use crate::{PlanError, refuse};
use pg_query::NodeEnum;

pub fn plan(planner: &Planner) -> Result<Step, PlanError> {
    let (write, target) = planner.target()?;
    let top = &planner.query.levels[TOP];
    let Some(driver) = Driver::of(planner.query, &planner.flow, target, TOP) else {
        return refuse("this statement cannot write a distributed table", "Write it in a simpler form.");
    };
    let keeps_key = keeps_key(planner, write, target);
    let (update, condition) = match top.node {
        Some(NodeEnum::UpdateStmt(update)) => (Some(update), child(&update.where_clause)),
        Some(NodeEnum::DeleteStmt(delete)) => (None, child(&delete.where_clause)),
        _ => (None, None),
    };
    match (update, condition) {
        (_, Some(NodeEnum::CurrentOfExpr(_))) if !keeps_key => refuse_key_change(target),
        (_, Some(NodeEnum::CurrentOfExpr(current))) => cursors::write(planner, &driver, &current.cursor_name),
        (Some(update), _) if !keeps_key || top.traits.needs_home => {
            rewrite_rows::plan(planner, update, &driver, keeps_key)
        }
        _ => own_key::without_join(planner, target, in_place(planner, &driver)?),
    }
}

/// Each of the driver's shards runs the whole statement.
pub fn in_place(planner: &Planner, driver: &Driver) -> Result<Step, PlanError> {
    let mut inputs = beside::inputs(planner, driver)?;
    if driver.table.table.is_target {
        dividing::divide_one(planner, driver.table, &mut inputs);
    }
    let sql = inputs.edits.render_all();
    Ok(beside::fragment(planner, driver, inputs, sql, access(planner.query)))
}

/// Whether every row that the statement updates is certain to keep its key.
pub fn keeps_key(planner: &Planner, write: &Write, target: Sharded) -> bool {
    let query = planner.query;
    let conditions = || query.conditions.iter().filter(|it| it.level == TOP && it.filters.contains(&write.target));
    let is_equated = |var: Var| {
        let mut pairs = conditions().flat_map(|condition| equalities(query, condition));
        pairs.any(|pair| pair == (var, target.key) || pair == (target.key, var))
    };
    let stays = |value: &Stored| match *value {
        Stored::Column(var) => is_equated(var) && keeps_hash(query, var, target.key_column()),
        Stored::Expression(_) => false,
    };
    assigned_keys(query, write, target).is_some_and(|values| values.iter().all(stays))
}

pub fn refuse_key_change<T>(target: Sharded) -> Result<T, PlanError> {
    let (key, table) = (&target.key_column().name, &target.table.relation.name);
    let what = format!("this statement cannot change the shard key \"{key}\" of table \"{table}\"");
    refuse(what, "Change the key with a plain UPDATE that has a condition on the row's columns.")
}
