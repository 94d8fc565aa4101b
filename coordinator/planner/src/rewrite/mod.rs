//! The changes that a statement's text needs before it runs anywhere.

mod catalogs;
pub mod clock;
pub mod code;
pub mod relations;
mod stand_ins;

use crate::analysis::{Placement, Query};
use crate::plan::{Part, Supplied};
use crate::syntax::splice::Edits;
use crate::syntax::tree::child;
use crate::{PlanError, Statement};
use pg_query::protobuf::Token;
use std::cell::{Cell, RefCell};

/// The values that the executor appends to a statement's own parameters, and the numbers of its stages.
pub struct Supplies {
    own: usize,
    list: RefCell<Vec<Supplied>>,
    stages: Cell<usize>,
}

impl Supplies {
    pub fn new(own: usize) -> Self {
        Supplies { own, list: RefCell::default(), stages: Cell::default() }
    }

    /// The index of the parameter that holds a value. Each variable and each use of a sequence gets its own.
    pub fn parameter(&self, value: Supplied) -> usize {
        let mut list = self.list.borrow_mut();
        let is_shared = !matches!(value, Supplied::NextValue { .. } | Supplied::Variable);
        let known = is_shared.then(|| list.iter().rposition(|known| *known == value)).flatten();
        self.own
            + known.unwrap_or_else(|| {
                list.push(value);
                list.len() - 1
            })
    }

    /// The index of a parameter that follows all those so far.
    pub fn end(&self) -> usize {
        self.own + self.list.borrow().len()
    }

    pub fn next_stage(&self) -> usize {
        self.stages.set(self.stages.get() + 1);
        self.stages.get()
    }

    pub fn has_stages(&self) -> bool {
        self.stages.get() > 0
    }

    pub fn into_list(self) -> Vec<Supplied> {
        self.list.into_inner()
    }
}

/// Marks parameters, supplies the clock, hides shards from the catalogs, and detaches references to distributed tables
/// from the shells.
pub fn common<'a>(query: &Query<'a>, supplies: &Supplies) -> Result<Edits<'a>, PlanError> {
    let statement = query.statement;
    let mut edits = with_parameters(statement);
    for &(call, stage) in &query.kept {
        edits.replace(statement.call(call), Part::kept(stage));
    }
    clock::supply(query, supplies, &mut edits);
    stand_ins::redirect(query, &mut edits);
    catalogs::redirect_calls(query, &mut edits);
    let mut displaced = vec![false; query.items.len()];
    for (item, table) in query.tables() {
        displaced[item] = matches!(table.placement, Placement::Sharded { .. });
        if let Some(how) = table.relation.disguise.as_ref().filter(|_| !table.is_target && !table.is_locked) {
            catalogs::disguise(query, item, table, how, &mut edits)?;
            displaced[item] = true;
        }
    }
    relations::detach_references(query, &displaced, &mut edits)?;
    Ok(edits)
}

pub fn with_parameters(statement: &Statement) -> Edits<'_> {
    let mut edits = Edits::new(statement);
    for index in statement.span().filter(|&index| statement.tokens.kind(index) == Token::Param) {
        if let Ok(number @ 1..) = statement.slice(index..index + 1)[1..].parse::<usize>() {
            edits.replace(index..index + 1, Part::Parameter(number - 1));
        }
    }
    edits
}

/// Whether any catalog in the statement is filtered, or a call would answer for one backend.
pub fn hides_rows(query: &Query) -> bool {
    query.tables().any(|(_, table)| table.relation.disguise.is_some()) || stand_ins::are_needed(query)
}

/// Keeps the name of the select-list item that is named after the node at `location`, which is being replaced.
pub fn keep_label(query: &Query, location: i32, edits: &mut Edits) {
    let Some(unlabelled) = query.unlabelled.get(&location) else { return };
    let statement = query.statement;
    let Some(inner) = child(&unlabelled.target.val).and_then(|value| statement.expression(value)) else { return };
    let start = statement.tokens.at(unlabelled.target.location);
    let parentheses = inner.start.saturating_sub(start);
    edits.label(&(start..inner.end + parentheses), unlabelled.name);
}
