//! Gives a statement one snapshot although it reads tables in several steps.
//!
//! Each group retains the snapshot of the first step, and plain reads run in it. A write or a locking read cannot, so it
//! is adapted: its other tables are read there, and it keeps to the rows that met its conditions there.

use super::insert::tail_levels;
use super::merge::{acts_on_unmatched_target, outside_cases};
use super::{Planner, access, deferring_refusal, inputs, probes, row_ids};
use crate::analysis::{ItemId, LevelId, Placement, Query, TOP, Table, calls};
use crate::expand::insert::Insert;
use crate::facts::RelationKind;
use crate::plan::{Access, Part, Retained, Sql, Step};
use crate::provisions::calls_in;
use crate::rewrite::relations;
use crate::syntax::clauses::{Clauses, WriteClauses, add_condition};
use crate::syntax::splice::{Edits, sql};
use crate::syntax::tokens::Span;
use crate::syntax::tree::child;
use crate::{PlanError, hiding, identifier, refuse};
use pg_query::NodeEnum;
use pg_query::protobuf::Token;
use std::collections::{BTreeMap, BTreeSet};

/// `step` is the statement's plan for a snapshot that lasts.
pub fn where_needed(planner: &Planner, step: Step) -> Result<Step, PlanError> {
    if planner.is_retained || !is_needed(planner) {
        return Ok(step);
    }
    let tables: BTreeSet<_> = shared_tables(planner.query).map(|(_, it)| it.relation.qualified_name()).collect();
    let locks = tables.iter().map(|table| format!("SELECT FROM {table}"));
    Ok(Step::Retained(Box::new(Retained {
        step: deferring_refusal(planner.retained().in_steps())?,
        locks: Sql::join(locks, " UNION ALL ").to_string(),
        otherwise: step,
    })))
}

/// The tables that the statement reads, and that another transaction may change.
fn shared_tables<'q, 'a>(query: &'q Query<'a>) -> impl Iterator<Item = (ItemId, Table<'a>)> + 'q {
    query.tables().filter(|&(item, table)| {
        let relation = table.relation;
        let is_filled = matches!(query.levels[query.items[item].level].node, Some(NodeEnum::InsertStmt(_)));
        let is_private = relation.temporary && relation.kind != RelationKind::View && !table.is_locked;
        !(is_filled || is_private || hiding::is_catalog(relation) || relation.kind == RelationKind::Sequence)
    })
}

fn is_needed(planner: &Planner) -> bool {
    let query = planner.query;
    let (top, traits) = (&query.levels[TOP], query.traits());
    let target = top.write.as_ref().and_then(|write| query.table(write.target));
    let is_target_sharded = target.is_some_and(|it| matches!(it.placement, Placement::Sharded { .. }));
    // PostgreSQL too gives the newest version of a row that is locked, as when a job is taken from a queue.
    let is_target = |id| query.tables().any(|(_, other)| other.is_target && other.relation.id == id);
    let locks_target = |table: Table| table.is_locked && is_target(table.relation.id);
    let tables: Vec<_> = shared_tables(query).filter(|&(_, table)| !locks_target(table)).collect();
    let has_several = tables.len() > 1;
    let is_whole = |item| query.as_sharded(item).is_none();
    match top.node {
        _ if writes_current_row(query) => planner.moves_tables.get() && (reads_several(query) || reads_unseen(query)),
        _ if query.writes().any(|(level, _)| level != TOP) => has_several,
        Some(NodeEnum::MergeStmt(_)) if is_target_sharded && access(query) == Access::TopLevelWrite => true,
        Some(NodeEnum::InsertStmt(_)) => {
            // The source of a distributed table's rows is planned as a read of its own.
            let tail = Insert::of(query, TOP).filter(|_| is_target_sharded).map(|it| tail_levels(planner, &it));
            let is_beside =
                |item: ItemId| tail.as_ref().map_or(is_whole(item), |it| it.contains(&query.items[item].level));
            has_several && tables.iter().any(|&(item, _)| is_beside(item))
        }
        _ if target.is_some() || query.effects.locks_rows => has_several && planner.moves_tables.get(),
        // The group that gathers a read runs its stable functions, and reads what cannot be moved.
        _ => {
            let stays = |&(item, table): &(ItemId, Table)| {
                is_whole(item) && !super::gather::is_worth_moving(query, item, table)
            };
            planner.moves_tables.get() && (tables.iter().any(stays) || traits.prefers_home && !traits.volatile)
        }
    }
}

fn writes_current_row(query: &Query) -> bool {
    Matching::of(query, TOP).is_some_and(|it| matches!(it.node, Some(NodeEnum::CurrentOfExpr(_))))
}

/// A cursor has found its row already, so one table besides the target may be read at any moment.
fn reads_several(query: &Query) -> bool {
    shared_tables(query).filter(|(_, table)| !table.is_target).count() > 1
}

/// Whether a function or a policy would read tables in the snapshot of the write itself.
fn reads_unseen(query: &Query) -> bool {
    let mut functions = calls_in(query).into_iter().flat_map(|call| calls::overloads(call, query.context.facts));
    functions.any(|function| function.reads_as_caller)
        || query.tables().any(|(_, it)| (it.is_target || it.is_locked) && it.relation.policies_read_tables)
}

/// The statement with a `WHERE` for its guards, if it locks rows and has none.
pub fn with_where(planner: &Planner) -> Option<String> {
    let query = planner.query;
    let matching =
        Matching::of(query, TOP).filter(|_| planner.is_retained && query.levels[TOP].has_locking_clause())?;
    let mut edits = Edits::new(query.statement);
    add_condition(matching.clause.clone(), "true", &mut edits);
    matching.clause.is_empty().then(|| edits.render_all().to_string())
}

/// Whether a table is better sent as an input, which can have an index, than read from the retained snapshot in place.
pub fn wants_input(planner: &Planner, item: ItemId, table: Table) -> bool {
    planner.is_retained
        && !table.is_target
        && !table.is_locked
        && probes::probed_column(planner.query, item).is_some()
        && super::gather::is_worth_moving(planner.query, item, table)
}

/// Changes a statement that writes or locks rows, once its inputs have been chosen. `is_moved` says which items are no
/// longer in its text, and `has_with` whether its `WITH` is.
pub fn adapt(
    planner: &Planner,
    edits: &mut Edits,
    is_moved: &dyn Fn(ItemId) -> bool,
    has_with: bool,
) -> Result<(), PlanError> {
    let query = planner.query;
    let is_plain_read = query.writes().next().is_none() && !query.tables().any(|(_, table)| table.is_locked);
    if !planner.is_retained || is_plain_read {
        return Ok(());
    }
    if writes_current_row(query) && reads_several(query) {
        return refuse_without_lasting_snapshot("read several tables for WHERE CURRENT OF");
    }
    if reads_unseen(query) {
        return refuse_without_lasting_snapshot("write or lock rows while a stable function or a policy reads tables");
    }
    let (changed, read): (Vec<_>, Vec<_>) =
        shared_tables(query).filter(|&(item, _)| !is_moved(item)).partition(|(_, it)| it.is_target || it.is_locked);
    let mut guards: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (item, table) in changed {
        guards.entry(query.items[item].level).or_default().push(guard(planner, item, table, edits, has_with)?);
    }
    for (item, table) in read {
        read_as_retained(planner, item, table, edits)?;
    }
    for (level, guards) in guards {
        if let Some(matching) = Matching::of(query, level) {
            add_condition(matching.clause, Sql::join(guards, " AND "), edits);
        }
    }
    Ok(())
}

fn refuse_without_lasting_snapshot<T>(what: &str) -> Result<T, PlanError> {
    refuse(
        format!("in READ COMMITTED, a statement that takes several steps cannot {what}"),
        "Run it in a REPEATABLE READ transaction.",
    )
}

/// The table's rows that pass its own conditions.
fn scan(planner: &Planner, item: ItemId, table: Table, list: &str) -> Sql {
    let query = planner.query;
    let name =
        query.as_sharded(item).map_or_else(|| table.relation.qualified_name().into(), |_| relations::shard_name(table));
    let from = relations::scan(query, table, name, planner.edits);
    sql!["SELECT ", list, " FROM ", from, inputs::filter(planner, item, table)]
}

fn read_as_retained(planner: &Planner, item: ItemId, table: Table, edits: &mut Edits) -> Result<(), PlanError> {
    let query = planner.query;
    row_ids::check_readable(table)?;
    if !relations::system_columns(query, item).is_empty() {
        return refuse_without_lasting_snapshot("use system columns of a table that it only reads");
    }
    let (columns, row_type) =
        (relations::renamed_columns(query, item, table).join(", "), table.relation.qualified_name());
    let rows = sql![
        format!("(SELECT {columns} FROM howdah.retained_rows(CAST(NULL AS {row_type}), "),
        Part::Quoted(scan(planner, item, table, "*")),
        "))"
    ];
    inputs::replace_table(query, item, table, rows, edits)
}

/// A condition that holds for the rows of a table that met the statement's conditions in the retained snapshot, and for
/// their later versions. Only a row that may be newer than that snapshot has them looked for.
fn guard(planner: &Planner, item: ItemId, table: Table, edits: &Edits, has_with: bool) -> Result<Sql, PlanError> {
    let (query, own) = (planner.query, &planner.query.items[item]);
    row_ids::check_readable(table)?;
    let is_stored = matches!(table.relation.kind, RelationKind::Table | RelationKind::Partitioned);
    let Some(matching) = Matching::of(query, own.level).filter(|_| !own.alias_hidden && is_stored) else {
        return refuse_without_lasting_snapshot(
            "write or lock an undistributed view, or act on rows that its source does not match",
        );
    };
    let row = identifier(own.alias);
    // Volatile conditions would choose other rows the second time.
    let stands_alone = own.level == TOP || query.is_closed(own.level);
    let found = if !stands_alone || matching.is_volatile(query, own.level) {
        scan(planner, item, table, "tableoid, ctid, xmin, xmax")
    } else {
        let with = if has_with { edits.render_clauses(matching.with.clone()) } else { Sql::default() };
        let from = Sql::join(matching.from.iter().map(|span| edits.render_clauses(span.clone())), ", ");
        let condition = Some(edits.render_clauses(after_keyword(&matching.clause))).filter(|it| !it.0.is_empty());
        let list = format!(" SELECT {row}.tableoid, {row}.ctid, {row}.xmin, {row}.xmax FROM ");
        sql![with, list, from, inputs::where_clause(condition.into_iter().collect())]
    };
    Ok(sql![
        format!("(pg_catalog.age({row}.xmin) > (SELECT howdah.retained_age()) OR ({row}.tableoid, {row}.ctid) IN "),
        "(SELECT * FROM howdah.found_rows(",
        Part::Quoted(found),
        format!(")) OR {row}.xmax <> 0 AND howdah.races_with_found({row}.tableoid, {row}.ctid))"),
    ])
}

/// The tokens by which a statement finds the rows that it writes or locks.
struct Matching<'a> {
    with: Span,
    from: Vec<Span>,
    /// `WHERE` or `ON` and its condition. Empty, where `WHERE` would stand, if there is none.
    clause: Span,
    node: Option<&'a NodeEnum>,
}

fn after_keyword(clause: &Span) -> Span {
    (clause.start + 1).min(clause.end)..clause.end
}

impl<'a> Matching<'a> {
    fn of(query: &Query<'a>, level: LevelId) -> Option<Self> {
        let (own, statement, tokens) = (&query.levels[level], query.statement, &query.statement.tokens);
        let Some(write) = &own.write else {
            let span = query.span_of_level(level)?;
            let Clauses { select, from, filter, group, .. } = Clauses::within(statement, span.clone())?;
            let (from, node) = (Vec::from_iter(Some(from + 1..filter)), child(&own.select?.where_clause));
            return Some(Matching { with: span.start..select, from, clause: filter..group, node });
        };
        let clauses = WriteClauses::of(query, query.table(write.target)?);
        let (target, joined) = (clauses.target, after_keyword(&(clauses.from..clauses.filter)));
        let filter = clauses.filter..clauses.returning;
        let (joined, clause, node) = match own.node? {
            NodeEnum::UpdateStmt(update) => (joined, filter, child(&update.where_clause)),
            NodeEnum::DeleteStmt(delete) => (joined, filter, child(&delete.where_clause)),
            NodeEnum::MergeStmt(merge) if !acts_on_unmatched_target(merge) => {
                let when = *outside_cases(tokens, target.end).iter().find(|&&it| tokens.kind(it) == Token::When)?;
                let on = tokens.outermost(target.end..when).filter(|&it| tokens.kind(it) == Token::On).last()?;
                (target.end + 1..on, on..when, child(&merge.join_condition))
            }
            _ => return None,
        };
        let from = [target, joined].into_iter().filter(|it| !it.is_empty()).collect();
        Some(Matching { with: 0..clauses.verb, from, clause, node })
    }

    fn is_volatile(&self, query: &Query, level: LevelId) -> bool {
        query.inside(level).skip(1).any(|inner| query.levels[inner].traits.volatile)
            || query.levels[level].has_volatile_source
            || self.node.is_some_and(|node| query.traits_of(node).volatile)
    }
}
