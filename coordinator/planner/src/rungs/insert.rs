//! `INSERT` into a distributed table: row by row, shard to shard, or from a source whose rows are sent by hash.

use super::inputs::{Inputs, numbered, whole};
use super::modify::refuse_key_change;
use super::one_shard::{assigned_keys, keeps_hash};
use super::stages::Stages;
use super::{Planner, access, beside, deferring_refusal, pushdown, run};
use crate::analysis::{Sharded, TOP};
use crate::expand::defaults;
use crate::expand::insert::{Insert, Row};
use crate::locality::pins::Pin;
use crate::locality::positions::stored_hash;
use crate::locality::{Driver, groups_by, keeps_apart};
use crate::plan::{Access, Delivery, Fragment, Input, KeyValue, Keys, Part, Retained, Sql, Step, Supplied, Target};
use crate::syntax::splice::{Edits, sql};
use crate::{PlanError, identifier, refuse};
use pg_query::NodeEnum;
use std::ops::Range;

fn parts<'a>(planner: &Planner<'_, 'a>) -> Option<(Insert<'a>, Sharded<'a>)> {
    let query = planner.query;
    Some((Insert::of(query, TOP)?, query.as_sharded(query.levels[TOP].write.as_ref()?.target)?))
}

fn keeps_key(planner: &Planner, target: Sharded) -> bool {
    let write = planner.query.levels[TOP].write.as_ref();
    write.and_then(|write| assigned_keys(planner.query, write, target)).is_some_and(|changes| changes.is_empty())
}

/// `ON CONFLICT` and `RETURNING`.
pub fn tail(planner: &Planner, insert: &Insert, edits: &Edits) -> Sql {
    let tail = edits.render_clauses(insert.source.end..planner.query.statement.span().end);
    sql![if tail.0.is_empty() { "" } else { " " }, tail]
}

/// Sends each row of `VALUES` to its shard as text. None unless every key is known beforehand.
pub fn by_rows(planner: &Planner) -> Result<Option<Step>, PlanError> {
    let (query, edits) = (planner.query, &planner.on_shards);
    let Some((insert, target)) = parts(planner) else { return Ok(None) };
    let is_alone =
        query.sharded().count() == 1 && query.ctes.is_empty() && query.kept.is_empty() && planner.runs_in_any_group();
    let key = target.key_column();
    let (Some(rows), Some(position)) = (insert.rows(query), insert.position(key)) else { return Ok(None) };
    // Each shard's statement would read other tables in a snapshot of its own.
    let reads_in_steps = query.tables().count() > 1 && (rows.len() > 1 || planner.is_retained);
    if !is_alone
        || reads_in_steps
        || !keeps_key(planner, target)
        || rows.len() > 1 && has_volatile_tail(planner, &insert)
    {
        return Ok(None);
    }
    let keys = if let Some(table) = target.appended() {
        let open = KeyValue::Position(planner.supplies.parameter(Supplied::OpenShard { table, rows: rows.len() }));
        Keys { values: vec![open; rows.len()], ..Pin::default().keys(key) }
    } else {
        let pins = rows.iter().map(|row| planner.pinner().stored(row.items[position].0, key));
        let Some(pin) = pins.collect::<Option<Pin>>() else { return Ok(None) };
        pin.keys_of(target)
    };
    let otherwise = match keys.hashes {
        Some(_) => deferring_refusal(from_source(planner))?,
        // Every hash is known, so nothing else is worth planning for what may be many thousands of rows.
        None => Step::Refuse { what: "cannot hash a shard key".into(), hint: "Give it as a constant.".into() },
    };
    Ok(Some(Step::InsertRows {
        colocation: target.colocation,
        keys,
        head: sql![edits.render_clauses(0..insert.source.start), " VALUES "],
        rows: rows.iter().map(|row| edits.render(row.span.clone())).collect(),
        tail: tail(planner, &insert, edits),
        otherwise: Box::new(otherwise),
    }))
}

/// The levels of `ON CONFLICT` and `RETURNING`, which follow the source's.
pub fn tail_levels(planner: &Planner, insert: &Insert) -> Range<usize> {
    let levels = &planner.query.levels;
    insert.level.map_or(levels.len(), |source| levels[source].end)..levels.len()
}

pub fn has_volatile_tail(planner: &Planner, insert: &Insert) -> bool {
    let query = planner.query;
    tail_levels(planner, insert).any(|level| query.levels[level].traits.volatile && !query.is_correlated(level))
}

pub fn from_source(planner: &Planner) -> Result<Step, PlanError> {
    let query = planner.query;
    let Some((insert, target)) = parts(planner) else {
        return refuse("this statement cannot write a distributed table", "Use a plain INSERT.");
    };
    if !keeps_key(planner, target) {
        return refuse_key_change(target);
    }
    let mut inputs = tail_inputs(planner, &insert, target)?;
    insert.known_columns()?;
    let Some(position) = insert.position(target.key_column()) else {
        return refuse("an INSERT must give the shard key as a whole", "Assign the column, not a part of it.");
    };
    if let Some(shards) = shard_to_shard(planner, &insert, target, position) {
        return Ok(inputs.into_step(shards));
    }
    let (text, kept) = source_text(planner, &insert)?;
    let columns = numbered(kept.len());
    let hash = match target.appended() {
        Some(_) => "0".into(),
        None => stored_hash(format!("c{}", kept.partition_point(|&earlier| earlier < position) + 1), target),
    };
    let list = columns.join(", ");
    let source = with_hash(planner.subplan(&text)?, columns.len(), &hash);
    let source = Input { delivery: Delivery::ByHash, ..whole(source, columns) };
    let mut stages = Stages::new(planner);
    let source = match target.appended() {
        Some(table) => stages.appended(source, table).sql(),
        None => {
            inputs.list.push(source);
            sql![Part::Input(inputs.list.len() - 1), " AS source"]
        }
    };

    let edits = &inputs.edits;
    let listed = query.statement.tokens.items(insert.column_list.start);
    let name = |&position: &usize| match insert.known_columns().ok().and_then(|columns| columns[position]) {
        Some(column) => identifier(&column.name).into(),
        None => edits.render(listed[position].clone()),
    };
    let names = Sql::join(kept.iter().map(name), ", ");
    let rows = sql!["SELECT ", &*list, " FROM ", source];
    let sql = sql![edits.render(insert.head.clone()), " (", names, ") ", rows, tail(planner, &insert, edits)];
    Ok(stages.then(run(Target::all_shards(target.colocation), sql, access(query), inputs.list)))
}

/// The tail runs beside the inserted rows, without the statement's `WITH`.
fn tail_inputs<'p, 'q, 'a>(
    planner: &'p Planner<'q, 'a>,
    insert: &Insert,
    target: Sharded<'a>,
) -> Result<Inputs<'p, 'q, 'a>, PlanError> {
    let (query, levels) = (planner.query, tail_levels(planner, insert));
    if query.levels[TOP].traits.needs_home {
        return beside::refuse_level(planner, TOP);
    }
    let reads_with = levels.clone().any(|level| query.levels[level].cte_reach == TOP);
    match Driver::of(query, &planner.flow, target, TOP).filter(|_| !reads_with) {
        Some(driver) => beside::inputs_of(planner, &driver, levels),
        None => refuse(
            "subqueries in ON CONFLICT and RETURNING of an INSERT into many shards cannot read its WITH",
            "Repeat the CTE's query inside the subquery.",
        ),
    }
}

/// Each shard inserts from its own rows, if they keep their key.
fn shard_to_shard(planner: &Planner, insert: &Insert, target: Sharded, position: usize) -> Option<Target> {
    let (query, level) = (planner.query, insert.level?);
    let source = &query.levels[level];
    let key = source.outputs.get(position)?.var.filter(|&var| keeps_hash(query, var, target.key_column()));
    let is_divisible = !source.is_limited() && groups_by(query, level, key) && keeps_apart(query, level, key);
    let drivers = pushdown::drivers(planner, level);
    let driver =
        drivers.iter().find(|it| key.is_some() && it.key == key && it.table.colocation == target.colocation)?;
    is_divisible.then(|| planner.flow.target(driver.table))
}

/// A query that gives the rows to insert, and the position among the inserted columns of each of its own.
pub fn source_text(planner: &Planner, insert: &Insert) -> Result<(String, Vec<usize>), PlanError> {
    let (query, statement) = (planner.query, planner.query.statement);
    let columns = insert.known_columns()?;
    let with = statement.slice(0..insert.head.start);
    let Some(rows) = insert.rows(query) else {
        let mut edits = Edits::new(statement);
        insert.type_literals(query, &mut edits);
        let source = edits.render(insert.source.clone());
        let has_own_with =
            insert.level.and_then(|level| query.levels[level].select).is_some_and(|it| it.with_clause.is_some());
        let text = if has_own_with && !with.is_empty() {
            format!("{with} SELECT * FROM ({source}) AS given")
        } else {
            format!("{with} {source}")
        };
        return Ok((text, (0..columns.len()).collect()));
    };
    // A generated column can only have been given `DEFAULT`.
    let kept: Vec<_> =
        (0..columns.len()).filter(|&position| columns[position].is_none_or(|it| !it.generated)).collect();
    // The cast is the one that assignment would make. Length limits and domains are checked when the row is stored.
    let item = |row: &Row, position: usize| match (&row.items[position], columns[position]) {
        ((NodeEnum::SetToDefault(_), _), Some(column)) => {
            format!("CAST({} AS {})", defaults::text(column), column.plain_type)
        }
        ((_, span), Some(column)) => format!("CAST({} AS {})", statement.slice(span.clone()), column.plain_type),
        ((_, span), None) => statement.slice(span.clone()).to_owned(),
    };
    let lists: Vec<_> =
        rows.iter().map(|row| kept.iter().map(|&at| item(row, at)).collect::<Vec<_>>().join(", ")).collect();
    // Only a single row may call a set-returning function.
    let text = match &lists[..] {
        [only] => format!("{with} SELECT {only}"),
        _ => format!("{with} VALUES ({})", lists.join("), (")),
    };
    Ok((text, kept))
}

/// Appends a hash to a read's rows. It calls their columns `c1`, `c2` and so on.
pub fn with_hash(step: Step, width: usize, hash: &Sql) -> Step {
    let list = numbered(width).join(", ");
    with_projection(step, &|rows| {
        sql!["SELECT ", &*list, ", ", hash.clone(), " FROM (", rows, ") AS source (", &*list, ")"]
    })
}

/// Passes a read's rows through a query that works row by row.
pub fn with_projection(step: Step, project: &dyn Fn(Sql) -> Sql) -> Step {
    match step {
        Step::Run(fragment @ Fragment { access: Access::Read, .. }) => {
            Step::Run(Fragment { sql: project(fragment.sql), ..fragment })
        }
        Step::IfOneShard { colocation, keys, sql, inputs, otherwise } => {
            let otherwise = Box::new(with_projection(*otherwise, project));
            Step::IfOneShard { colocation, keys, sql: project(sql), inputs, otherwise }
        }
        Step::Staged { stages, last } => Step::Staged { stages, last: Box::new(with_projection(*last, project)) },
        Step::Spread { step, otherwise } => {
            let [step, otherwise] = [step, otherwise].map(|step| Box::new(with_projection(*step, project)));
            Step::Spread { step, otherwise }
        }
        Step::Retained(retained) => {
            let Retained { step, locks, otherwise } = *retained;
            let [step, otherwise] = [step, otherwise].map(|step| with_projection(step, project));
            Step::Retained(Box::new(Retained { step, locks, otherwise }))
        }
        other => other,
    }
}
