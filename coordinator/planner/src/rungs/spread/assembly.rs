//! Writes the steps of a placement.
//!
//! The inputs take the places of what moves, and the statement is then pushed down and merged like any other.

use super::anchor::Anchor;
use super::placement::{Move, Placement};
use super::search::Goal;
use super::sources::{Unit, listed, used_columns};
use super::{Subject, grid};
use crate::analysis::{ItemId, Query, Var};
use crate::identifier;
use crate::locality::positions::column_hash;
use crate::plan::{Access, Delivery, Input, Part, Sql, Step, Target};
use crate::rewrite::relations;
use crate::rungs::inputs::{filter, numbered, replace_table};
use crate::rungs::insert::with_hash;
use crate::rungs::{Planner, pushdown, run};
use crate::syntax::splice::{Edits, sql};

/// Until they are attached to their fragments, the inputs are numbered from here.
const FIRST_MOVED: usize = usize::MAX / 4;

/// None if the statement cannot be finished from the anchor's parts.
pub fn assemble(subject: &Subject, placement: &Placement) -> Option<Step> {
    let (planner, query) = (subject.planner, subject.query);
    let (mut edits, mut on_shards) = (planner.edits.clone(), planner.on_shards.clone());
    for (index, moved) in placement.moves.iter().enumerate() {
        let rows = || Sql::from(Part::Input(FIRST_MOVED + index));
        replace(query, moved, rows(), None, &mut edits)?;
        match placement.grid.filter(|grid| moved.unit.item(query) == Some(grid.boxed.item)) {
            Some(grid) => {
                grid.prepare(planner.pinner(), rows(), &|var| name_in_input(query, moved, var), &mut on_shards)?;
                replace(query, moved, grid::BOXED.into(), Some(grid::NUMBER), &mut on_shards)?;
            }
            None => replace(query, moved, rows(), None, &mut on_shards)?,
        }
    }
    if let Some(pooled) = placement.pooled {
        let (item, table) = (pooled.key.item, pooled.table);
        let shard = read(planner, item, relations::shard_name(table))?;
        let rows = match placement.grid {
            // With no `WHERE`, PostgreSQL can join through each shard's indexes.
            None => Part::EachShard(shard).into(),
            Some(grid) => {
                let shards = Part::EachShard(sql![shard, filter(planner, item, table)]);
                grid.pairs(query, shards.into(), &used_columns(query, item))?
            }
        };
        replace_table(query, item, table, rows, &mut on_shards).ok()?;
    }
    if let Some(grid) = placement.grid.filter(|grid| Move::of(&placement.moves, query, grid.boxed.item).is_none()) {
        let (item, table) = (grid.boxed.item, query.table(grid.boxed.item)?);
        let rows = read(planner, item, table.relation.qualified_name().into())?;
        let name = |var: Var| Some(identifier(query.items[item].columns[var.column]));
        grid.prepare(planner.pinner(), sql!["(", rows, filter(planner, item, table), ")"], &name, &mut on_shards)?;
        replace_table(query, item, table, grid::BOXED.into(), &mut on_shards).ok()?;
    }

    let mut step = match placement.anchor {
        None => run(Target::AnyGroup, on_shards.render_all(), Access::Read, Vec::new()),
        Some(Anchor { driver, .. }) => {
            let (flow, moves_tables) = (planner.flow.clone(), planner.moves_tables.clone());
            let planner = Planner { edits: &edits, on_shards, flow, moves_tables, ..*planner };
            match subject.goal {
                Goal::Whole => pushdown::divided(&planner, std::slice::from_ref(driver), true)?,
                Goal::Partial | Goal::Scan => pushdown::on_shards(&planner, driver, planner.on_shards.render_all()),
            }
        }
    };
    attach(query, placement, &mut step)?;
    Some(step)
}

/// Selects the columns of a table that the statement uses, under its names for them, from the relation of this name.
fn read(planner: &Planner, item: ItemId, name: Sql) -> Option<Sql> {
    let (query, table) = (planner.query, planner.query.table(item)?);
    let renamed = relations::renamed_columns(query, item, table);
    let list = listed(used_columns(query, item).into_iter().map(|column| renamed[column].clone()));
    Some(sql!["SELECT ", list, " FROM ", relations::scan(query, table, name, planner.edits)])
}

fn name_in_input(query: &Query, moved: &Move, var: Var) -> Option<String> {
    let position = moved.source.positions.iter().position(|&column| column == var.column)?;
    Some(identifier(&input_columns(query, moved)[position]))
}

/// A subquery passes on the `extra` column of `rows` too, as a table does.
fn replace(query: &Query, moved: &Move, rows: Sql, extra: Option<&str>, edits: &mut Edits) -> Option<()> {
    let level = match moved.unit {
        Unit::Table(item) => return replace_table(query, item, query.table(item)?, rows, edits).ok(),
        Unit::Level(level) => level,
    };
    let own = &query.levels[level];
    let output = |(column, output): (usize, &crate::analysis::Output)| {
        let position = moved.source.positions.iter().position(|&given| given == column);
        format!("{} AS {}", position.map_or("NULL".to_owned(), |it| format!("c{}", it + 1)), identifier(output.name))
    };
    let outputs = if own.link.is_some() && moved.source.positions.is_empty() { &[][..] } else { &own.outputs };
    let span = query.span_of_level(level)?;
    // A label inside the subquery would follow its replacement.
    edits.forget(span.clone());
    let list = listed(outputs.iter().enumerate().map(output).chain(extra.map(str::to_owned)));
    edits.replace(span, sql!["SELECT ", list, " FROM ", rows, " AS result"]);
    Some(())
}

fn input_columns(query: &Query, moved: &Move) -> Vec<String> {
    let positions = &moved.source.positions;
    match moved.unit {
        Unit::Table(item) if positions.is_empty() => vec![format!("howdah_row_{item}")],
        Unit::Table(item) => positions.iter().map(|&column| query.items[item].columns[column].to_owned()).collect(),
        Unit::Level(_) => numbered(positions.len().max(1)),
    }
}

fn input(query: &Query, moved: &Move) -> Option<Input> {
    let columns = input_columns(query, moved);
    let (source, probed) = (moved.source.step.clone(), moved.probed);
    let Some((position, var)) = moved.divided_by else {
        return Some(Input { source, columns, delivery: Delivery::Whole, probed });
    };
    let hash = column_hash(&format!("c{}", position + 1), query.hashed_column(var)?);
    Some(Input { source: with_hash(source, columns.len(), &hash), columns, delivery: Delivery::Partitioned, probed })
}

/// Gives each fragment the inputs that it names, and sends those for the driver's shards where the anchor says.
fn attach(query: &Query, placement: &Placement, step: &mut Step) -> Option<()> {
    let Step::Run(fragment) = step else { return None };
    fragment.inputs.iter_mut().try_for_each(|input| attach(query, placement, &mut input.source))?;
    let is_divided = matches!(fragment.target, Target::Shards { .. });
    if is_divided && let Some(anchor) = placement.anchor {
        if !anchor.on_shards {
            fragment.target = Target::Buckets;
        } else if placement.moves.iter().any(|moved| moved.divided_by.is_some()) || anchor.columns.len() > 1 {
            fragment.target = Target::all_shards(anchor.driver.table.colocation);
        }
        fragment.sql = once_per_group(std::mem::take(&mut fragment.sql), !anchor.on_shards);
    }

    let (first, mut used) = (fragment.inputs.len(), Vec::new());
    fragment.sql.for_each_part(&mut |part| {
        if let Part::Input(index) = part
            && let Some(moved) = index.checked_sub(FIRST_MOVED)
        {
            used.extend((!used.contains(&moved)).then_some(moved));
            *index = first + used.iter().take_while(|&&other| other != moved).count();
        }
    });
    for moved in used.into_iter().map(|index| &placement.moves[index]) {
        fragment.inputs.push(input(query, moved).filter(|_| is_divided || moved.divided_by.is_none())?);
    }
    Some(())
}

/// The merge may ask for a part from each shard where a whole group makes just one.
fn once_per_group(sql: Sql, is_in_buckets: bool) -> Sql {
    let part = |part| match part {
        Part::EachShard(inner) if is_in_buckets || inner.runs_per_group() => sql!["(", inner, ")"],
        part => part.into(),
    };
    Sql::join(sql.0.into_iter().map(part), "")
}
