//! `UPDATE`, `DELETE` and `MERGE` on many shards. Whatever a shard does not have, each gets whole as an input.

use super::Planner;
use super::inputs::Inputs;
use super::one_shard::{Stored, assigned_keys, inserted_keys, keeps_hash};
use crate::analysis::{LevelId, Placement, Sharded, TOP, Var, Write, merge_clauses};
use crate::locality::{Driver, equalities, is_unstable};
use crate::plan::Step;
use crate::{PlanError, refuse};
use pg_query::NodeEnum;
use pg_query::protobuf::MergeMatchKind;

pub fn plan(planner: &Planner) -> Result<Step, PlanError> {
    let query = planner.query;
    let write = query.levels[TOP].write.as_ref();
    let Some((write, target)) = write.and_then(|write| Some((write, query.as_sharded(write.target)?))) else {
        return refuse("this statement cannot write a distributed table", "Use INSERT, UPDATE, DELETE or MERGE.");
    };
    check_key_stays(planner, write, target)?;
    let Some(driver) = driver(planner, write, target) else {
        return refuse(
            "a MERGE that inserts must join a co-located source on the shard key, and insert the source's key",
            "Use INSERT … ON CONFLICT, or an UPDATE followed by an INSERT.",
        );
    };
    let is_foreign = |item| match query.table(item) {
        Some(table) if table.placement == Placement::Reference => table.is_locked,
        Some(_) => query.as_sharded(item).is_none_or(|other| !driver.covers(other)),
        None => false,
    };
    let mut troubled: Vec<_> = (0..query.levels.len())
        .map(|level| query.levels[level].traits.needs_home || is_unstable(query, &driver, level))
        .collect();
    let misplaced = troubled.clone();
    (0..query.items.len()).filter(|&item| is_foreign(item)).for_each(|item| troubled[query.items[item].level] = true);

    let mut inputs = Inputs::new(planner);
    let mut moved = vec![false; query.levels.len()];
    for level in TOP + 1..query.levels.len() {
        let inside = level..query.levels[level].end;
        let can_move = !moved[level] && query.is_closed(level) && !driver.path.iter().any(|it| inside.contains(it));
        if can_move
            && troubled[inside.clone()].contains(&true)
            && !locks_rows(planner, level)
            && inputs.add_subquery(level)?
        {
            moved[inside].fill(true);
        }
    }
    if let Some(level) = (0..moved.len()).find(|&level| misplaced[level] && !moved[level]) {
        return refuse_level(planner, level);
    }
    for (item, table) in query.tables().filter(|&(item, _)| is_foreign(item) && !moved[query.items[item].level]) {
        if crate::hiding::filter(table.relation).is_some() {
            return refuse("a write to a distributed table cannot join a system catalog", "Read it in a subquery.");
        }
        inputs.add_table(item, table)?;
    }
    Ok(inputs.into_step(planner.flow.target(driver.table)))
}

/// Rows that a subquery locks must be the very rows that the write then finds.
fn locks_rows(planner: &Planner, level: LevelId) -> bool {
    let query = planner.query;
    query
        .tables()
        .any(|(item, table)| table.is_locked && query.enclosing(query.items[item].level).any(|it| it == level))
}

pub fn refuse_level<T>(planner: &Planner, level: LevelId) -> Result<T, PlanError> {
    if locks_rows(planner, level) {
        refuse(
            "a write to many shards cannot lock rows in a subquery with LIMIT",
            "Filter both on one shard key value.",
        )
    } else if planner.query.levels[level].traits.needs_home {
        refuse(
            "a write to a distributed table cannot use sequences, system catalogs or session state for each row",
            "Compute the value first, or in a subquery that does not refer to the row.",
        )
    } else {
        refuse(
            "each shard would evaluate a volatile or limited part of this statement anew",
            "Compute that part first, or in a subquery that stands alone.",
        )
    }
}

fn check_key_stays(planner: &Planner, write: &Write, target: Sharded) -> Result<(), PlanError> {
    let query = planner.query;
    let conditions = || query.conditions.iter().filter(|it| it.level == TOP && it.filters.contains(&write.target));
    let is_equated = |var: Var| {
        let mut pairs = conditions().flat_map(|condition| equalities(query, condition));
        pairs.any(|pair| pair == (var, target.key) || pair == (target.key, var))
    };
    let stays = |value: &Stored| matches!(*value, Stored::Column(var) if is_equated(var) && keeps_hash(query, var, target.key_column()));
    if assigned_keys(query, write, target).is_some_and(|values| values.iter().all(stays)) {
        return Ok(());
    }
    refuse_key_change(target)
}

pub fn refuse_key_change<T>(target: Sharded) -> Result<T, PlanError> {
    let what = format!(
        "cannot change the shard key \"{}\" of table \"{}\"",
        target.key_column().name,
        target.table.relation.name
    );
    refuse(what, "Delete the rows and insert them with the new key, in one transaction.")
}

/// The target drives, unless a `MERGE` acts on source rows that match nothing. Those must then each be in one shard.
fn driver<'a>(planner: &Planner<'_, 'a>, write: &Write, target: Sharded<'a>) -> Option<Driver<'a>> {
    let query = planner.query;
    let inserted = inserted_keys(query, TOP, target)?;
    let Some(NodeEnum::MergeStmt(merge)) = query.levels[TOP].node.filter(|_| !inserted.is_empty()) else {
        return Driver::of(query, &planner.flow, target, TOP);
    };
    if merge_clauses(merge).any(|clause| clause.match_kind() == MergeMatchKind::MergeWhenNotMatchedBySource) {
        return None;
    }
    let drivers = query.sharded().filter_map(|table| Driver::of(query, &planner.flow, table, TOP));
    let is_its_key = |driver: &Driver, value: &Stored| matches!(*value, Stored::Column(var) if driver.key == Some(var) && keeps_hash(query, var, target.key_column()));
    let mut sources = drivers.filter(|driver| write.merge_source.contains(&driver.item));
    sources.find(|driver| driver.covers(target) && inserted.iter().all(|value| is_its_key(driver, value)))
}
