//! Writes the steps of a placement.
//!
//! The inputs take the places of what moves, and the statement is then pushed down and merged like any other.

use super::Subject;
use super::anchor::Anchor;
use super::placement::{Move, Placement};
use super::search::Goal;
use super::sources::{Unit, listed, used_columns};
use crate::analysis::Query;
use crate::identifier;
use crate::locality::pins::column_hash;
use crate::plan::{Access, Delivery, Input, Part, Sql, Step, Target};
use crate::rewrite::relations;
use crate::rungs::inputs::{numbered, replace_table};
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
        for edits in [&mut edits, &mut on_shards] {
            replace(query, moved, Part::Input(FIRST_MOVED + index).into(), edits)?;
        }
    }
    if let Some(pooled) = placement.pooled {
        let (item, table) = (pooled.key.item, pooled.table);
        let renamed = relations::renamed_columns(query, item, table);
        let list = listed(used_columns(query, item).into_iter().map(|column| renamed[column].clone()));
        // With no `WHERE`, PostgreSQL can join through each shard's indexes.
        let shard =
            sql!["SELECT ", list, " FROM ", relations::scan(query, table, relations::shard_name(table), &edits)];
        replace_table(query, item, table, Part::EachShard(shard).into(), &mut on_shards).ok()?;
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

fn replace(query: &Query, moved: &Move, rows: Sql, edits: &mut Edits) -> Option<()> {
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
    edits.replace(span, sql!["SELECT ", listed(outputs.iter().enumerate().map(output)), " FROM ", rows, " AS result"]);
    Some(())
}

fn input(query: &Query, moved: &Move) -> Option<Input> {
    let positions = &moved.source.positions;
    let columns = match moved.unit {
        Unit::Table(item) if positions.is_empty() => vec![format!("howdah_row_{item}")],
        Unit::Table(item) => positions.iter().map(|&column| query.items[item].columns[column].to_owned()).collect(),
        Unit::Level(_) => numbered(positions.len().max(1)),
    };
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
