//! Finds the clauses of a statement.

use crate::Statement;
use crate::analysis::{Query, Table};
use crate::plan::Sql;
use crate::rewrite::relations;
use crate::syntax::splice::{Edits, sql};
use crate::syntax::tokens::{Span, Tokens};
use pg_query::protobuf::Token;

/// The token at which each clause of one plain `SELECT` starts. One that is absent starts where the next does.
pub struct Clauses {
    pub select: usize,
    pub from: usize,
    /// `WHERE`.
    pub filter: usize,
    pub group: usize,
    pub having: usize,
    /// `ORDER BY`.
    pub order: usize,
    /// `LIMIT`, `OFFSET`, `FETCH` and `FOR`.
    pub tail: usize,
}

impl Clauses {
    /// None if the `SELECT` stands in parentheses or has no `FROM`.
    pub fn of(statement: &Statement) -> Option<Clauses> {
        Clauses::within(statement, statement.span())
    }

    /// Of the query that has these tokens.
    pub fn within(statement: &Statement, span: Span) -> Option<Clauses> {
        use Token::{Fetch, For, From, GroupP, Having, Limit, Offset, Order, Select, Where, Window};
        let tokens = &statement.tokens;
        let find = |after: usize, kinds: &[Token]| keyword(tokens, after..span.end, kinds);
        let select = find(span.start, &[Select])?;
        let from = find(select, &[From])?;
        let tail = find(from, &[Limit, Offset, Fetch, For]).unwrap_or(span.end);
        let order = find(from, &[Order]).unwrap_or(tail);
        let having = find(from, &[Having, Window]).unwrap_or(order);
        let group = find(from, &[GroupP]).unwrap_or(having);
        Some(Clauses { select, from, filter: find(from, &[Where]).unwrap_or(group), group, having, order, tail })
    }

    pub fn add_condition(&self, condition: &str, edits: &mut Edits) {
        add_condition(self.filter..self.group, condition, edits);
    }
}

/// The same for an `UPDATE` or a `DELETE`.
pub struct WriteClauses {
    /// `UPDATE`, `DELETE` or `MERGE`, which follows any `WITH`.
    pub verb: usize,
    /// The table, with `ONLY` and its alias.
    pub target: Span,
    /// `FROM` or `USING`.
    pub from: usize,
    pub filter: usize,
    pub returning: usize,
    pub end: usize,
}

impl WriteClauses {
    pub fn of(query: &Query, target: Table) -> WriteClauses {
        let tokens = &query.statement.tokens;
        let target = relations::extent(query, target).0;
        let end = tokens.parent(target.start).map_or(tokens.len(), |open| tokens.inside(open).end);
        let returning = keyword(tokens, target.end..end, &[Token::Returning]).unwrap_or(end);
        let filter = keyword(tokens, target.end..returning, &[Token::Where]).unwrap_or(returning);
        let from = keyword(tokens, target.end..filter, &[Token::From, Token::Using]).unwrap_or(filter);
        let verb = target.start - if tokens.kind_before(target.start) == Token::Update { 1 } else { 2 };
        WriteClauses { verb, target, from, filter, returning, end }
    }

    pub fn add_condition(&self, condition: &str, edits: &mut Edits) {
        add_condition(self.filter..self.returning, condition, edits);
    }

    /// The target and the items that are joined to it, as a `SELECT` lists them.
    pub fn relations(&self, edits: &Edits) -> Sql {
        let joined = (self.from < self.filter).then(|| edits.render_clauses(self.from + 1..self.filter));
        Sql::join([edits.render(self.target.clone())].into_iter().chain(joined), ", ")
    }
}

/// `clause` has the tokens of a `WHERE` or an `ON`, or is empty where a `WHERE` would stand.
pub fn add_condition(clause: Span, condition: impl Into<Sql>, edits: &mut Edits) {
    if clause.is_empty() {
        return edits.append(&(0..clause.end), sql![" WHERE ", condition, " "]);
    }
    edits.prepend(&(clause.start + 1..clause.end), "(");
    edits.append(&clause, sql![") AND (", condition, ") "]);
}

/// The first of these keywords that starts a clause.
fn keyword(tokens: &Tokens, span: Span, kinds: &[Token]) -> Option<usize> {
    use Token::{As, Collation, Distinct, Within};
    // Keywords also occur as labels, in `IS DISTINCT FROM`, `WITHIN GROUP` and `COLLATION FOR`.
    let is_clause = |index| !matches!(tokens.kind_before(index), As | Distinct | Within | Collation);
    tokens.outermost(span).find(|&index| kinds.contains(&tokens.kind(index)) && is_clause(index))
}
