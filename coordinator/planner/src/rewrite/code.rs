//! Settles what the coordinator must do for the functions, triggers and policies that a statement runs.

use super::Supplies;
use crate::analysis::Query;
use crate::facts::{Request, RoleChanges};
use crate::indexed::Indexed;
use crate::plan::{Effects, Supplied};
use crate::{PlanError, local, refuse};

/// Follows the planning of the statement's steps.
pub fn settle(query: &Query, supplies: &Supplies, effects: &mut Effects) -> Result<(), PlanError> {
    let code = &mut effects.code;
    effects.changes_indexes |= code.changes_indexes;
    // The executor settles the time wherever a statement has a parameter for it.
    if code.reads_clock {
        supplies.parameter(Supplied::TransactionTime);
    }
    if supplies.list.borrow().contains(&Supplied::TransactionTime) {
        let known = query.context.facts.has_clock_code;
        Request { has_clock_code: known.is_none(), ..Request::default() }.check()?;
        code.needs_home_clock = code.reads_clock || known == Some(true);
    }
    let runs_on_shards = query.sharded().any(|sharded| sharded.table.is_target || sharded.table.is_locked)
        || !local::calls::delegated(query).is_empty();
    code.draws &= runs_on_shards;
    code.notifies &= runs_on_shards;
    if query.sharded().any(|it| it.table.is_target && it.table.relation.write_code.takes_advisory_locks) {
        let what = "a trigger or function that runs on a shard cannot take an advisory lock";
        return refuse(what, "Take the lock in a statement of its own, or lock a row.");
    }
    let Some(changes) = code.changes_roles.take() else { return Ok(()) };
    match changes {
        RoleChanges::Committed => {
            return refuse("a procedure that commits cannot change roles", "Change them in a statement of its own.");
        }
        RoleChanges::Likely if runs_on_shards => {
            let what = "a function or trigger that runs on a shard cannot change roles or privileges";
            return refuse(what, "Call the function in a statement that writes no distributed table.");
        }
        // It then runs as a `DO` block does, so that its grants on tables are repeated too.
        RoleChanges::Likely => effects.administers = true,
        RoleChanges::Possible if effects.administers => {}
        RoleChanges::Possible if runs_on_shards => (code.checks_roles, code.reads_session) = (true, true),
        RoleChanges::Possible => code.changes_roles = Some(changes),
    }
    Ok(())
}

/// An upsert on a global index tries a row in the shard of the row that it conflicts with, which may not be its own.
pub fn check_visitors(query: &Query, indexed: Option<&Indexed>) -> Result<(), PlanError> {
    let is_watched = query.tables().any(|(_, table)| table.is_target && table.relation.has_local_policies);
    if is_watched && matches!(indexed, Some(Indexed::Upsert(_))) {
        let what = "ON CONFLICT cannot use a global index under a policy that reads other distributed tables";
        return refuse(what, "Name a conflict target that includes the shard key.");
    }
    Ok(())
}
