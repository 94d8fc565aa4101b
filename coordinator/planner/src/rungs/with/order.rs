//! Orders the stages of a data-modifying `WITH`, and finds where running them in turn differs from running them at once.

use super::parts::{Part, Parts};
use crate::analysis::{ItemId, LevelId, Placement, Query, Table};
use crate::facts::RelationKind;
use crate::{PlanError, refuse};
use pg_query::NodeEnum;

/// What one part does to its target.
struct Change<'a> {
    table: Table<'a>,
    inserts: bool,
    deletes: bool,
    /// The numbers of the columns that it assigns.
    updated: Vec<i16>,
    /// It is a plain `UPDATE` or `DELETE`.
    has_condition: bool,
}

impl<'a> Change<'a> {
    fn of(query: &Query<'a>, level: LevelId) -> Option<Self> {
        let (node, write) = (query.levels[level].node?, query.levels[level].write.as_ref()?);
        let table = query.table(write.target)?;
        let columns = write.assignments.iter().filter_map(|(name, _)| table.relation.column(name));
        Some(Change {
            table,
            inserts: matches!(node, NodeEnum::InsertStmt(_) | NodeEnum::MergeStmt(_)),
            deletes: matches!(node, NodeEnum::DeleteStmt(_) | NodeEnum::MergeStmt(_)),
            updated: columns.map(|column| table.relation.columns[column].number).collect(),
            has_condition: matches!(node, NodeEnum::UpdateStmt(_) | NodeEnum::DeleteStmt(_)),
        })
    }

    fn makes_rows(&self) -> bool {
        self.inserts || !self.updated.is_empty()
    }

    fn finds_rows(&self) -> bool {
        self.deletes || !self.updated.is_empty()
    }

    fn is_sharded(&self) -> bool {
        matches!(self.table.placement, Placement::Sharded { .. })
    }

    /// Whether foreign keys that point to its rows are checked or act.
    fn affects_dependents(&self) -> bool {
        let referenced = &self.table.relation.referenced_columns;
        self.deletes && !referenced.is_empty() || self.updated.iter().any(|column| referenced.contains(column))
    }

    /// Whether its target may have rows in common with a table. A partition has the columns of its parent.
    fn overlaps(&self, other: Table) -> bool {
        let (own, other) = (self.table.relation, other.relation);
        let is_partitioned = [own.kind, other.kind].contains(&RelationKind::Partitioned) && self.is_sharded();
        let is_alike =
            own.columns.len() == other.columns.len() && own.columns.iter().all(|it| other.column(&it.name).is_some());
        own.id == other.id || is_partitioned && is_alike
    }

    /// Whether it may change what another table shows. Views, triggers and partitions tie undistributed tables together.
    fn may_change(&self, other: Table) -> bool {
        let (own, id) = (self.table.relation, other.relation.id);
        let is_whole =
            !matches!(other.placement, Placement::Sharded { .. }) && !crate::hiding::is_catalog(other.relation);
        self.overlaps(other)
            || self.affects_dependents() && own.dependents.contains(&id)
            || !self.is_sharded() && is_whole
    }

    /// PostgreSQL checks foreign keys, and lets them act, when the whole statement ends. A stage does so at its own end.
    fn conflict_with(&self, later: &Change) -> Option<&'static str> {
        let (own, other) = (self.table.relation, later.table.relation);
        let gives_parents = later.inserts || later.updated.iter().any(|it| other.referenced_columns.contains(it));
        let mut keys = own.foreign_keys.iter().filter(|key| key.parent == other.id);
        let needs_parents = keys.any(|key| self.inserts || key.columns.iter().any(|it| self.updated.contains(it)));
        let is_dependent = own.dependents.contains(&other.id);
        // The copies of a reference table follow at the end of the statement.
        let is_late = self.table.placement == Placement::Reference && later.is_sharded() && self.makes_rows();
        if needs_parents && gives_parents
            || self.affects_dependents() && (is_dependent || own.id == other.id && gives_parents)
            || is_late && is_dependent && later.makes_rows()
        {
            return Some("a foreign key would be checked before all parts have run");
        }
        // The rows of a partitioned shard have no identity that a statement can spell.
        let is_table = own.kind == RelationKind::Table || own.kind == RelationKind::Partitioned && !self.is_sharded();
        let is_blind = !later.has_condition || !is_table || own.id != other.id;
        (self.overlaps(later.table) && self.makes_rows() && later.finds_rows() && is_blind)
            .then_some("one part would find the rows that another has written")
    }
}

/// Whether a later write could find rows that an earlier one has made.
pub fn revisits(query: &Query, earlier: LevelId, later: LevelId) -> bool {
    Change::of(query, earlier).zip(Change::of(query, later)).is_some_and(|(earlier, later)| {
        earlier.table.relation.id == later.table.relation.id && earlier.makes_rows() && later.has_condition
    })
}

pub fn choose(query: &Query, parts: &Parts) -> Result<Vec<Part>, PlanError> {
    let change = |part| Change::of(query, parts.level(part));
    let all = parts.stages();
    let is_free_read =
        |&part: &Part| part != Part::Main && change(part).is_none() && !all.iter().any(|&it| parts.reads(part, it));
    let (mut written, rest): (Vec<_>, Vec<_>) = all.iter().copied().partition(is_free_read);
    written.extend(rest);

    // PostgreSQL runs the writes that nothing reads after a main write, last first. That shows only on one table.
    let (mut faithful, unread): (Vec<_>, Vec<_>) = written.iter().partition(|&&part| parts.is_read(part));
    let target = |part| change(part).map(|change| change.table.relation.id);
    let shares_table =
        unread.iter().any(|&part| all.iter().any(|&other| other != part && target(other) == target(part)));
    faithful.extend(unread.iter().rev());
    if change(Part::Main).is_none() {
        faithful.sort_by_key(|&part| part == Part::Main);
    }

    let conflict = |order: &[Part]| {
        let changes: Vec<_> = order.iter().filter_map(|&part| change(part)).collect();
        changes
            .iter()
            .enumerate()
            .find_map(|(at, earlier)| changes[at + 1..].iter().find_map(|it| earlier.conflict_with(it)))
    };
    match (conflict(&written), conflict(&faithful)) {
        (None, _) if !shares_table => Ok(written),
        (_, None) => Ok(faithful),
        (_, Some(cause)) => refuse(
            format!("the parts of this WITH cannot run in turn on many shards: {cause}"),
            "Insert parents before their children and delete them after, or run the parts in one transaction.",
        ),
    }
}

/// The tables that a stage reads after an earlier one may have changed them.
pub fn stale_reads(query: &Query, parts: &Parts, order: &[Part]) -> Result<Vec<ItemId>, PlanError> {
    let changes_before = |level| {
        let stage = parts.stage_of(level);
        let earlier = order.iter().take_while(move |&&part| stage.is_some_and(|stage| part != stage));
        earlier.filter_map(|&part| Change::of(query, parts.level(part)))
    };
    let runs_code = |level: &LevelId| query.levels[*level].traits.prefers_home && !query.levels[*level].traits.volatile;
    if (0..query.levels.len()).filter(runs_code).any(|level| changes_before(level).any(|it| !it.is_sharded())) {
        return refuse(
            "a stable function would see what an earlier part of this WITH has written",
            "Call it in the first part, or run the parts in one transaction.",
        );
    }
    let read = query.tables().filter(|(_, table)| !table.is_target);
    let stale = read.filter(|&(item, table)| changes_before(query.items[item].level).any(|it| it.may_change(table)));
    Ok(stale.map(|(item, _)| item).collect())
}
