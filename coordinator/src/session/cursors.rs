//! SQL cursors. Each is a real cursor on one group, over rows that are gathered there if they span several.

use super::Session;
use super::columns::Columns;
use super::current_of::{ROW_ID_COLUMNS, Source};
use super::dispatch::{Manner, Portal};
use super::portals::Birth;
use super::prepare::Body;
use crate::executor::{Call, Formats, Origin, Routed, Shapes, Usage, statement};
use crate::transaction::Isolation;
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::GroupId;
use howdah_common::quote;
use howdah_planner::Statement;
use howdah_planner::plan::{Access, Command, Delivery, Fragment, Input, Part, Sql, Step, Target};
use pg_query::protobuf::DeclareCursorStmt;
use std::collections::BTreeSet;
use std::sync::Arc;

/// The bits of a `DECLARE`'s options.
const BINARY: i32 = 0x1;
const SCROLL: i32 = 0x2;
const NO_SCROLL: i32 = 0x4;
const HOLD: i32 = 0x20;

pub struct Cursor {
    pub group: GroupId,
    pub source: Source,
    pub columns: Arc<Columns>,
    pub is_binary: bool,
    pub is_held: bool,
    /// Its `DECLARE`.
    pub text: String,
    pub birth: Birth,
}

/// A step that reads all the rows of another on one group.
pub fn gathered(source: &Step, columns: usize) -> Step {
    gathered_at(Target::AnyGroup, source, columns)
}

fn gathered_at(target: Target, source: &Step, columns: usize) -> Step {
    let columns = (0..columns).map(|number| format!("c{number}")).collect();
    Step::Run(Fragment {
        target,
        sql: Sql(vec![Part::Text("SELECT * FROM ".into()), Part::Input(0), Part::Text(" howdah_rows".into())]),
        access: Access::Read,
        inputs: vec![Input { source: source.clone(), columns, delivery: Delivery::Whole, probed: None }],
        recheck: None,
        merge: None,
    })
}

impl Session {
    pub(super) async fn declare(
        &mut self,
        declare: &DeclareCursorStmt,
        statement: &Statement,
        portal: &Portal,
    ) -> SqlResult<&'static str> {
        let (name, has) = (&declare.portalname, |option| declare.options & option != 0);
        if !has(HOLD) {
            self.require_block("DECLARE CURSOR")?;
        }
        if self.cursors.contains_key(name) || self.portals.contains_key(name) {
            return Err(SqlError::raised(SqlState::DUPLICATE_CURSOR, format!("cursor \"{name}\" already exists")));
        }
        let prepared = self.prepare_inner(statement, &portal.prepared.parameter_types).await?;
        let (Body::Query(query), Some(columns)) = (&prepared.body, &prepared.columns) else {
            return Err(SqlError::unsupported("a cursor must be declared for a query", "Run the statement by itself."));
        };
        let inner = Portal::new(prepared.clone(), portal.parameters.clone(), Formats::default());
        let identified = self.plan_with_row_ids(query, statement, &prepared.parameter_types).await?;
        let (whole, shapes);
        let (mut run, mut routed) = self.begin_query(query, &inner, true).await?;
        let mut source = Source::of(&routed);
        // A transaction that holds a cursor cannot be prepared, and the home group's never is.
        let needs_home =
            has(HOLD) && self.executor.transaction.is_open() && self.executor.isolation() != Isolation::Serializable;
        let is_placed = matches!(&routed, Routed::Fragment(placed)
            if matches!(&placed.places[..], [only] if !needs_home || only.group == GroupId::HOME));
        if let (Some((query, table)), Source::Other) = (&identified, source) {
            (run, _) = self.begin_query(query, &inner, true).await?;
            (whole, source) = (gathered(&query.plan.step, columns.types.len() + ROW_ID_COLUMNS), Source::Rows(*table));
            routed = self.executor.route(&whole, Command::Select, &mut run).await?;
        } else if !is_placed {
            let target = if needs_home { Target::Home } else { Target::AnyGroup };
            (whole, shapes) = (gathered_at(target, &query.plan.step, columns.types.len()), Shapes::default());
            (run.shapes, source) = (&shapes, Source::Other);
            routed = self.executor.route(&whole, Command::Select, &mut run).await?;
        }
        let scroll = match source {
            // Its current row is read again.
            Source::Rows(_) => "SCROLL",
            _ if has(SCROLL) => "SCROLL",
            _ if has(NO_SCROLL) => "NO SCROLL",
            _ => "",
        };
        let hold = if has(HOLD) { "WITH HOLD" } else { "" };
        let prefix = format!("DECLARE {} {scroll} CURSOR {hold} FOR ", quote::identifier(name));
        let mut rows = self.executor.start_step(routed, &mut run, &inner.formats, Usage::After(&prefix)).await?;
        self.executor.drain(&mut rows.flight).await?;
        // Its functions run later, when nothing follows what they do to the schema.
        if query.plan.effects.administers {
            self.end_query(query, &inner).await?;
        }
        let group = rows.flight.members[0].group;
        let (columns, text, birth) = (columns.clone(), portal.prepared.text.clone(), self.birth());
        let cursor = Cursor { group, source, columns, is_binary: has(BINARY), is_held: has(HOLD), text, birth };
        self.cursors.insert(name.clone(), cursor);
        if !self.executor.transaction.is_open() {
            self.keep_held_cursors();
        }
        Ok("DECLARE CURSOR")
    }

    /// `FETCH` and `MOVE`. A cursor that the session does not know may be a function's, in the home group.
    pub(super) async fn fetch(&mut self, name: &str, portal: &Portal, manner: Manner) -> SqlResult<String> {
        let Some(&Cursor { group, source, is_binary, .. }) = self.cursors.get(name) else {
            return self.relay_home(Origin::Client, portal, manner).await;
        };
        let formats = if manner.describes { Formats(vec![is_binary]) } else { portal.formats.clone() };
        let portal = Portal::new(portal.prepared.clone(), Vec::new(), formats);
        let (mut formats, has_row_ids) = (portal.formats.clone(), matches!(source, Source::Rows(_)));
        if has_row_ids && formats.0.len() > 1 {
            formats.0.extend([false; ROW_ID_COLUMNS]);
        }
        let mut rows = self.read_on(group, statement(&portal.prepared.text, &[], &formats, 0), &portal).await?;
        rows.has_hidden_columns = has_row_ids;
        self.pass_rows(&mut rows, &portal, manner).await?;
        Ok(rows.flight.members[0].tag())
    }

    /// No name means all.
    pub(super) async fn close_cursor(&mut self, name: &str) -> SqlResult<String> {
        if name.is_empty() {
            for bound in std::mem::take(&mut self.portals).into_values() {
                self.drop_portal(Some(bound)).await?;
            }
        } else if let Some(bound) = self.portals.remove(name) {
            return self.drop_portal(Some(bound)).await.map(|()| "CLOSE CURSOR".into());
        }
        let groups: BTreeSet<_> = match name {
            "" => self.cursors.drain().map(|(_, cursor)| cursor.group).chain([GroupId::HOME]).collect(),
            name => [self.cursors.remove(name).map_or(GroupId::HOME, |cursor| cursor.group)].into(),
        };
        self.executor.begin_regardless();
        let sql = format!("CLOSE {}", if name.is_empty() { "ALL".into() } else { quote::identifier(name) });
        let calls = groups.into_iter().map(|group| (group, Call::new(Origin::ClientControl, &sql)));
        Ok(self.executor.call_each(calls.collect()).await?.remove(0).tag)
    }
}
