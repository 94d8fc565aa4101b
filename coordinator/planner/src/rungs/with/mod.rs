//! A data-modifying `WITH` on many shards. Each write is planned as a statement of its own, and they run in stages.
//!
//! PostgreSQL runs all parts in one snapshot. So a table that a part reads after another has written it is read before
//! any write, and a write leaves alone the rows that an earlier one made. `order` refuses what that cannot mend.

mod order;
mod parts;

use super::stages::{self, Kept, Stages};
use super::{Planner, inputs};
use crate::analysis::{ItemId, LevelId, Query};
use crate::expand::insert::Insert;
use crate::locality::positions::row_hash;
use crate::plan::Step;
use crate::rewrite::relations;
use crate::syntax::clauses::WriteClauses;
use crate::syntax::splice::Edits;
use crate::{PlanError, identifier, refuse};
use parts::{Part, Parts};

pub fn plan(planner: &Planner) -> Result<Step, PlanError> {
    let query = planner.query;
    let Some(mut parts) = Parts::of(query) else {
        return refuse("this data-modifying WITH cannot be divided among shards", "Run its parts in one transaction.");
    };
    let order = order::choose(query, &parts)?;
    let mut stages = Stages::new(planner);
    let mut edits = Edits::new(query.statement);
    for item in order::stale_reads(query, &parts, &order)? {
        read_beforehand(planner, item, &mut stages, &mut edits)?;
    }

    let mut made: Vec<(LevelId, Kept, usize)> = Vec::new();
    let mut result = None;
    for (position, &part) in order.iter().enumerate() {
        let level = parts.level(part);
        let is_write = query.levels[level].write.is_some();
        let revisited = made.iter().filter(|(earlier, ..)| order::revisits(query, *earlier, level));
        skip_rows(query, level, revisited.map(|&(_, rows, width)| (rows, width)).collect(), &mut edits);
        let is_revisited = order[position + 1..].iter().any(|&later| order::revisits(query, level, parts.level(later)));
        let width = if parts.is_read(part) { query.levels[level].outputs.len() } else { 0 };
        let returning = is_write.then(|| returning(query, level, width > 0, is_revisited, &mut edits)).flatten();
        let step = planner.subplan(&parts.statement(part, &edits, None)?)?;
        if part == Part::Main && position + 1 == order.len() {
            return Ok(stages.then(step));
        }
        let like =
            returning.map(|select| planner.subplan(&parts.statement(part, &edits, Some(select))?)).transpose()?;
        let like = like.map(|like| stages::rows(like, width + if is_revisited { 2 } else { 0 }));
        let kept = match part {
            Part::Main => stages.counted_write(step, like),
            _ if is_write => stages.write(step, like),
            _ => stages.read(step, width),
        };
        made.extend(is_revisited.then_some((level, kept, width)));
        match part {
            Part::Main => result = Some((kept, width)),
            Part::Cte(cte) => parts.keep(cte, kept),
        }
    }
    Ok(match result.filter(|&(_, width)| width > 0) {
        Some((kept, width)) => {
            let list = inputs::numbered(width).join(", ");
            stages.then(planner.subplan(&format!("SELECT {list} FROM {}", kept.text()))?)
        }
        None => stages.returning(&[]),
    })
}

fn read_beforehand(planner: &Planner, item: ItemId, stages: &mut Stages, edits: &mut Edits) -> Result<(), PlanError> {
    let query = planner.query;
    let Some(table) = query.table(item) else { return Ok(()) };
    let input = inputs::scan(planner, item, table)?;
    let names = input.columns.clone();
    let rows = stages.input(input).renamed(names.iter().map(String::as_str));
    relations::substitute(query, item, table, format!("({rows})").into(), edits);
    relations::detach_references_to(query, item, edits)?;
    relations::restate_dependent_columns(query, item, table, edits)
}

/// Two values that tell a write's row from all others of its table.
fn row_identity(query: &Query, target: ItemId) -> String {
    let alias = identifier(query.items[target].alias);
    let place = query.as_sharded(target).map_or_else(|| format!("{alias}.tableoid"), |it| row_hash(query, it));
    format!("{place}, {alias}.ctid")
}

/// Makes a write return its own list if that is read, and its rows' identities if asked. Gives a query with those
/// columns, unless there are none.
fn returning(query: &Query, level: LevelId, is_read: bool, identifies: bool, edits: &mut Edits) -> Option<String> {
    let target = query.levels[level].write.as_ref()?.target;
    let table = query.table(target)?;
    let mut clauses = WriteClauses::of(query, table);
    if let Some(insert) = Insert::of(query, level) {
        (clauses.target, clauses.from) = (insert.head.start + 2..insert.head.end, clauses.filter);
    }
    let WriteClauses { returning, end, .. } = clauses;
    let own = is_read.then(|| edits.render_clauses(returning + 1..end).to_string());
    let list: Vec<_> = own.into_iter().chain(identifies.then(|| row_identity(query, target))).collect();
    let list = Some(list.join(", ")).filter(|list| !list.is_empty())?;
    let select = format!("SELECT {list} FROM {}", clauses.relations(edits));
    if returning < end {
        edits.forget(returning..end);
        edits.replace(returning..end, format!("RETURNING {list}"));
    } else {
        edits.append(&(0..end), format!(" RETURNING {list}"));
    }
    Some(select)
}

/// Keeps an `UPDATE` or a `DELETE` off the rows whose identities follow the first so many columns of some stages.
fn skip_rows(query: &Query, level: LevelId, made: Vec<(Kept, usize)>, edits: &mut Edits) {
    let Some(write) = query.levels[level].write.as_ref().filter(|_| !made.is_empty()) else { return };
    let Some(clauses) = query.table(write.target).map(|table| WriteClauses::of(query, table)) else { return };
    let identity = row_identity(query, write.target);
    let test = |(rows, width): (Kept, usize)| {
        let (place, row) = (width + 1, width + 2);
        let made = rows.text_as("howdah_made", &(1..=row).map(|number| format!("howdah_{number}")).collect::<Vec<_>>());
        format!("NOT EXISTS (SELECT FROM {made} WHERE ROW(howdah_{place}, howdah_{row}) = ROW({identity}))")
    };
    clauses.add_condition(&made.into_iter().map(test).collect::<Vec<_>>().join(" AND "), edits);
}
