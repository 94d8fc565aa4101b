//! Writes out the defaults that a group must not evaluate for itself: the shard key's, and those that draw on a
//! sequence or the clock.

use super::insert::{self, Insert, Row};
use crate::analysis::{LevelId, Placement, Query, Table, calls, merge_clauses};
use crate::facts::{Column, Facts, RelationKind, Request};
use crate::rewrite::clock;
use crate::syntax::splice::Edits;
use crate::syntax::tokens::Span;
use crate::syntax::tree;
use crate::{PlanError, identifier, refuse};
use pg_query::protobuf::{CmdType, MergeStmt, Token};
use pg_query::{Node, NodeEnum};

/// What a column's default draws on.
#[derive(Default)]
pub struct Dependencies {
    pub clock: bool,
    pub home: bool,
}

impl Dependencies {
    /// The answer holds only if nothing is added to `request`.
    pub fn of(column: &Column, facts: &Facts, request: &mut Request) -> Result<Self, PlanError> {
        let mut found = Dependencies::default();
        let Some(default) = &column.default else { return Ok(found) };
        tree::walk(&crate::reparse(&format!("SELECT {default}"))?.node, &mut |node| {
            calls::request_names(node, facts, request);
            found.clock |= clock::reading(node, facts).is_some();
            found.home |= calls::traits(node, facts).needs_home;
            true
        });
        Ok(found)
    }
}

pub fn text(column: &Column) -> &str {
    column.default.as_deref().unwrap_or("NULL")
}

pub fn spell_out(query: &Query, edits: &mut Edits) -> Result<(), PlanError> {
    for (level, write) in query.writes() {
        let node = query.levels[level].node;
        let Some(table) = query.table(write.target).filter(|_| !matches!(node, Some(NodeEnum::DeleteStmt(_)))) else {
            continue;
        };
        let mut speller = Speller { query, table, wanted: wanted_columns(query, table)?, edits };
        for (name, value) in &write.assignments {
            let column = table.relation.column(name).map(|column| &table.relation.columns[column]);
            value.iter().for_each(|value| speller.item(column, value));
        }
        match node {
            _ if speller.wanted.is_empty() => {}
            Some(NodeEnum::MergeStmt(merge)) => speller.merge(merge),
            _ => speller.insert(level)?,
        }
    }
    Ok(())
}

fn wanted_columns<'a>(query: &Query, table: Table<'a>) -> Result<Vec<&'a Column>, PlanError> {
    let relation = table.relation;
    let key = if let Placement::Sharded { key, .. } = table.placement { Some(key) } else { None };
    // Naming more columns must not change what a rule sees or which privileges are needed.
    let is_plain = matches!(relation.kind, RelationKind::Table | RelationKind::Partitioned) && !relation.has_rules;
    if key.is_none() && !(is_plain && relation.may_insert) {
        return Ok(Vec::new());
    }
    let mut request = Request::default();
    let mut wanted = Vec::new();
    for (index, column) in relation.columns.iter().enumerate() {
        let draws_on = Dependencies::of(column, query.context.facts, &mut request)?;
        if draws_on.clock || key.is_some_and(|key| key == index || draws_on.home) {
            wanted.push(column);
        }
    }
    request.check().map(|()| wanted)
}

struct Speller<'q, 'a, 'e> {
    query: &'q Query<'a>,
    table: Table<'a>,
    wanted: Vec<&'a Column>,
    edits: &'q mut Edits<'e>,
}

impl<'a> Speller<'_, 'a, '_> {
    /// Replaces the keyword `DEFAULT`.
    fn item(&mut self, column: Option<&Column>, value: &NodeEnum) {
        let column = column.filter(|column| self.wanted.iter().any(|wanted| wanted.number == column.number));
        if let (Some(column), NodeEnum::SetToDefault(keyword)) = (column, value) {
            let index = self.query.statement.tokens.at(keyword.location);
            self.edits.replace(index..index + 1, text(column));
        }
    }

    /// The wanted columns that a write leaves out.
    fn omitted(&self, listed: &[Node], given: &[Option<&Column>]) -> Vec<&'a Column> {
        let is_given = |column: &Column| {
            given.iter().flatten().any(|given| given.number == column.number)
                || tree::targets(listed).any(|target| target.name == column.name)
        };
        self.wanted.iter().copied().filter(|column| !is_given(column)).collect()
    }

    /// Adds columns to a list, or writes one after the token before `list`.
    fn name_columns(&mut self, list: Span, given: &[Option<&Column>], added: &[&Column]) {
        let names = |columns: &[&Column]| columns.iter().map(|it| identifier(&it.name)).collect::<Vec<_>>().join(", ");
        if added.is_empty() {
        } else if list.is_empty() {
            let all: Vec<_> = given.iter().flatten().chain(added).copied().collect();
            self.edits.append(&(0..list.end), format!(" ({}) ", names(&all)));
        } else {
            self.edits.append(&(0..list.end - 1), format!(", {}", names(added)));
        }
    }

    fn row(&mut self, row: &Row, given: &[Option<&Column>], added: &[&Column]) {
        row.items.iter().zip(given).for_each(|((value, _), column)| self.item(*column, value));
        if !added.is_empty() {
            self.edits.append(&(0..row.span.end - 1), format!(", {}", texts(added)));
        }
    }

    fn insert(&mut self, level: LevelId) -> Result<(), PlanError> {
        let Some(insert) = Insert::of(self.query, level) else { return Ok(()) };
        if matches!(self.table.placement, Placement::Sharded { .. }) {
            insert.known_columns()?;
            if insert.ignores_given_identity() && self.wanted.iter().any(|column| column.identity) {
                let what = "OVERRIDING USER VALUE is not supported on a distributed table";
                return refuse(what, "Leave the identity column out of the INSERT.");
            }
        }
        let Some(given) = &insert.columns else { return Ok(()) };
        let added = self.omitted(&insert.node.cols, given);
        self.name_columns(insert.column_list.clone(), given, &added);
        match insert.rows(self.query) {
            Some(rows) => rows.iter().for_each(|row| self.row(row, given, &added)),
            None if added.is_empty() => {}
            None if insert.level.is_none() => self.edits.replace(insert.source, format!("VALUES ({})", texts(&added))),
            None => {
                insert.type_literals(self.query, self.edits);
                self.edits.prepend(&insert.source, format!("SELECT given.*, {} FROM (", texts(&added)));
                self.edits.append(&insert.source, ") AS given");
            }
        }
        Ok(())
    }

    fn merge(&mut self, merge: &'a MergeStmt) {
        let tokens = &self.query.statement.tokens;
        let name = self.query.statement.relation_name(self.table.node);
        let is_action =
            |&index: &usize| tokens.kind(index) == Token::Insert && tokens.kind_before(index) == Token::Then;
        let keywords = tokens.outermost(name.start..tokens.len()).filter(is_action);
        for (clause, keyword) in merge_clauses(merge).filter(|it| it.command_type() == CmdType::CmdInsert).zip(keywords)
        {
            let list = keyword + 1..if clause.target_list.is_empty() { keyword + 1 } else { tokens.after(keyword + 1) };
            let given = insert::columns(self.table, &clause.target_list, Some(clause.values.len())).unwrap_or_default();
            let added = self.omitted(&clause.target_list, &given);
            self.name_columns(list.clone(), &given, &added);
            let Some(values) = tokens.find(list.end..tokens.len(), Token::Values) else { continue };
            if clause.values.is_empty() {
                self.edits.replace(values - 1..values + 1, format!("VALUES ({})", texts(&added)));
            } else {
                self.row(&Row::at(self.query, values + 1, &clause.values), &given, &added);
            }
        }
    }
}

fn texts(columns: &[&Column]) -> String {
    columns.iter().map(|column| text(column)).collect::<Vec<_>>().join(", ")
}
