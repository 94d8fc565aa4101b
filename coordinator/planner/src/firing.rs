//! The statement triggers of distributed tables. The worker's `statement_triggers.sql` says how they are fired.

use crate::analysis::{Placement, Query, Write, merge_clauses};
use crate::facts::Relation;
use crate::{PlanError, identifier, refuse};
use pg_query::NodeEnum;
use pg_query::protobuf::{CmdType, OnConflictAction};
use serde::Deserialize;
use std::collections::BTreeSet;

#[derive(Debug, Deserialize)]
pub struct StatementTrigger {
    event: Event,
    is_before: bool,
    /// Its function seems to write some table.
    may_write: bool,
}

/// In the order in which PostgreSQL fires the triggers before a statement. Those after it fire in reverse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum Event {
    Insert,
    Update,
    Delete,
}

/// Statements on shells that find no rows, which the home group runs before and after a write.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Firings {
    pub before: Vec<String>,
    pub after: Vec<String>,
}

impl Firings {
    pub fn is_empty(&self) -> bool {
        self.before.is_empty() && self.after.is_empty()
    }

    pub(crate) fn of_load(table: &Relation) -> Firings {
        let mut firings = Firings::default();
        firings.add(table, Event::Insert, &BTreeSet::new());
        firings
    }

    pub(crate) fn of(query: &Query) -> Result<Firings, PlanError> {
        // PostgreSQL fires a table's triggers once for each event, however many parts of a statement write it.
        let mut events: Vec<(&Relation, Event, BTreeSet<&str>)> = Vec::new();
        for (level, write) in query.writes() {
            let Some(table) = query.table(write.target).map(|table| table.relation) else { continue };
            for event in query.levels[level].node.into_iter().flat_map(events_of) {
                match events.iter_mut().find(|(known, own, _)| known.id == table.id && *own == event) {
                    Some((_, _, columns)) => columns.extend(assigned(write)),
                    None => events.push((table, event, assigned(write).collect())),
                }
            }
        }
        let mut firings = Firings::default();
        for (table, event, columns) in &events {
            let writes_first = |it: &StatementTrigger| it.event == *event && it.is_before && it.may_write;
            let is_whole = |placement| !matches!(placement, Placement::Sharded { .. });
            if table.statement_triggers.iter().any(writes_first) && query.tables().any(|(_, it)| is_whole(it.placement))
            {
                let what = "a statement would see what its BEFORE trigger writes in a table that is not distributed";
                return refuse(what, "Make it an AFTER trigger, or name only distributed tables in the statement.");
            }
            firings.add(table, *event, columns);
        }
        Ok(firings)
    }

    /// `columns` are those that an `UPDATE` assigns, for the triggers that watch only some.
    fn add(&mut self, table: &Relation, event: Event, columns: &BTreeSet<&str>) {
        let Some(trigger) = table.statement_triggers.iter().find(|trigger| trigger.event == event) else { return };
        let name = table.qualified_name();
        let assignments = Vec::from_iter(columns.iter().map(|column| format!("{} = DEFAULT", identifier(column))));
        let sql = match event {
            Event::Insert => format!("INSERT INTO {name} SELECT WHERE false"),
            Event::Update => format!("UPDATE {name} SET {} WHERE false", assignments.join(", ")),
            Event::Delete => format!("DELETE FROM {name} WHERE false"),
        };
        if trigger.is_before { self.before.push(sql) } else { self.after.insert(0, sql) }
    }
}

fn assigned<'a>(write: &Write<'a>) -> impl Iterator<Item = &'a str> {
    write.assignments.iter().map(|&(name, _)| name)
}

fn events_of(node: &NodeEnum) -> BTreeSet<Event> {
    match node {
        NodeEnum::InsertStmt(insert) => {
            let action = insert.on_conflict_clause.as_ref().map(|clause| clause.action());
            let updates = action == Some(OnConflictAction::OnconflictUpdate);
            [Event::Insert].into_iter().chain(updates.then_some(Event::Update)).collect()
        }
        NodeEnum::UpdateStmt(_) => [Event::Update].into(),
        NodeEnum::DeleteStmt(_) => [Event::Delete].into(),
        NodeEnum::MergeStmt(merge) => merge_clauses(merge)
            .filter_map(|clause| match clause.command_type() {
                CmdType::CmdInsert => Some(Event::Insert),
                CmdType::CmdUpdate => Some(Event::Update),
                CmdType::CmdDelete => Some(Event::Delete),
                _ => None,
            })
            .collect(),
        _ => BTreeSet::new(),
    }
}
