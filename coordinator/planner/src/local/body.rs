//! Finds the queries in the body of an SQL or PL/pgSQL function, and puts their confined versions in their place.

use super::calls::word;
use super::confine::Scope;
use super::{LocalCode, Rewriter};
use crate::PlanError;
use crate::syntax::tokens::{Span, Tokens};
use howdah_common::ids::ColocationId;
use pg_query::protobuf::Token;
use serde::Deserialize;

const SEMICOLON: Token = Token::Ascii59;

#[derive(Deserialize)]
pub struct Function {
    name: String,
    language: String,
    arguments: Vec<String>,
    body: String,
    /// That of the table named by `colocate_with`.
    colocation: Option<ColocationId>,
}

struct Body<'a> {
    text: &'a str,
    tokens: Tokens,
    is_plpgsql: bool,
}

/// A query in a body.
struct Piece {
    span: Span,
    /// It starts with `PERFORM`, which stands for `SELECT`.
    is_performed: bool,
    /// PL/pgSQL's `INTO` clause, which may stand anywhere in it.
    into: Option<Span>,
}

impl Rewriter<'_> {
    pub(super) fn function(&self, function: &Function) -> Result<Option<LocalCode>, PlanError> {
        let Some(body) = Body::of(function) else { return Ok(None) };
        let mut variables = body.declared_names();
        variables.extend(function.arguments.iter().cloned().chain([&function.name, "new", "old"].map(str::to_owned)));
        // A duplicate in a global index is found once the call has returned, in the same transaction.
        let may_change_indexes = !body.handles_errors() && !body.has_word("commit") && !body.has_word("rollback");
        let mut scope = Scope::new(function.colocation, variables, may_change_indexes);

        let (mut text, mut copied) = (String::new(), 0);
        for piece in body.pieces() {
            let Some(confined) = self.attempt(self.confine(&body.query(&piece), &mut scope))? else { continue };
            let bytes = body.tokens.bytes(piece.span.clone());
            text += &body.text[copied..bytes.start];
            text += &body.restore(&piece, &confined);
            copied = bytes.end;
        }
        text += &body.text[copied..];

        let calls = self.redirect_calls_if(&text, scope.colocation, |it| may_change_indexes || !it.changes_indexes)?;
        let Some(colocation) = calls.colocation.filter(|_| copied > 0 || calls.has_calls) else { return Ok(None) };
        scope.name_checks.extend(calls.name_checks);
        let text = body.checked(&calls.text, &Vec::from_iter(scope.name_checks).join(" AND "));
        let changes_indexes = scope.changes_indexes || calls.changes_indexes;
        Ok(Some(LocalCode { changes_indexes, ..LocalCode::new(colocation, text) }))
    }
}

impl<'a> Body<'a> {
    fn of(function: &'a Function) -> Option<Self> {
        let is_plpgsql = function.language == "plpgsql";
        let body = Body { text: &function.body, tokens: Tokens::scan(&function.body).ok()?, is_plpgsql };
        // With that option a name that looks like a shard key could be a variable.
        ((is_plpgsql || function.language == "sql") && !body.has_word("use_variable")).then_some(body)
    }

    fn word(&self, index: usize) -> String {
        word(self.text, &self.tokens, index)
    }

    fn slice(&self, span: Span) -> &'a str {
        &self.text[self.tokens.bytes(span)]
    }

    fn has_word(&self, wanted: &str) -> bool {
        (0..self.tokens.len()).any(|index| self.word(index) == wanted)
    }

    fn handles_errors(&self) -> bool {
        (1..self.tokens.len())
            .any(|index| self.tokens.kind(index) == Token::When && self.word(index - 1) == "exception")
    }

    fn declared_names(&self) -> Vec<String> {
        let (mut names, mut is_declaring) = (Vec::new(), false);
        for index in 0..self.tokens.len() {
            match self.tokens.kind(index) {
                Token::Declare => is_declaring = true,
                Token::BeginP => is_declaring = false,
                _ if is_declaring && matches!(self.tokens.kind_before(index), Token::Declare | SEMICOLON) => {
                    names.push(self.word(index));
                }
                _ => {}
            }
        }
        names
    }

    /// The outermost queries. Those in an expression stand in parentheses.
    fn pieces(&self) -> Vec<Piece> {
        let (mut pieces, mut index) = (Vec::new(), 0);
        while index < self.tokens.len() {
            let piece = self.piece_at(index);
            index = piece.as_ref().map_or(index + 1, |piece| piece.span.end);
            pieces.extend(piece);
        }
        pieces
    }

    fn piece_at(&self, start: usize) -> Option<Piece> {
        use Token::{Ascii40, DeleteP, InP, Insert, Into, Merge, Select, Time, Update, With};
        let tokens = &self.tokens;
        let parent = tokens.parent(start);
        let is_statement = self.is_plpgsql && parent.is_none();
        let is_performed = is_statement && tokens.kind(start) == Token::Ident && self.word(start) == "perform";
        let begins_query = matches!(tokens.kind(start), Select | Insert | Update | DeleteP | Merge | With)
            && tokens.kind(start + 1) != Time
            && (parent.is_none() || tokens.kind_before(start) == Ascii40);
        if !begins_query && !is_performed {
            return None;
        }
        let limit = parent.map_or(tokens.len(), |open| tokens.inside(open).end);
        let is_looped = is_statement && tokens.kind_before(start) == InP;
        let ends = |&index: &usize| tokens.kind(index) == SEMICOLON || is_looped && self.word(index) == "loop";
        let span = start..tokens.outermost(start + 1..limit).find(ends).unwrap_or(limit.max(start + 1));

        let is_into =
            |&index: &usize| tokens.kind(index) == Into && !matches!(tokens.kind_before(index), Insert | Merge);
        let into = tokens.outermost(span.clone()).find(is_into).filter(|_| is_statement).map(|into| {
            let mut end = into + 2 + usize::from(tokens.kind(into + 1) == Token::StrictP);
            while matches!(tokens.kind(end), Token::Ascii44 | Token::Ascii46) {
                end += 2;
            }
            into..end.min(span.end)
        });
        Some(Piece { span, is_performed, into })
    }

    /// A piece as plain SQL.
    fn query(&self, piece: &Piece) -> String {
        let Span { start, end } = piece.span;
        let into = piece.into.clone().unwrap_or(end..end);
        let keyword = if piece.is_performed { "SELECT" } else { self.slice(start..start + 1) };
        format!("{keyword} {} {}", self.slice(start + 1..into.start), self.slice(into.end..end))
    }

    fn restore(&self, piece: &Piece, query: &str) -> String {
        match (query.strip_prefix("SELECT").filter(|_| piece.is_performed), &piece.into) {
            (Some(rest), _) => format!("PERFORM{rest}"),
            (None, Some(into)) => format!("{query} {}", self.slice(into.clone())),
            (None, None) => query.to_owned(),
        }
    }

    /// Makes the rewritten body start by testing a condition on the search path. Lines keep their numbers.
    fn checked(&self, text: &str, condition: &str) -> String {
        if condition.is_empty() {
            return text.to_owned();
        }
        if !self.is_plpgsql {
            return format!("SELECT howdah.refuse_other_path() WHERE NOT ({condition}); {text}");
        }
        // Options such as `#variable_conflict use_column` must stay first. They precede every change.
        let mut first = 0;
        while self.word(first) == "#" {
            first += 3;
        }
        let (options, block) = text.split_at(self.tokens.bytes(first..first + 1).start);
        let ending = if self.tokens.kind_before(self.tokens.len()) == SEMICOLON { "" } else { ";" };
        let check = format!("IF NOT ({condition}) THEN PERFORM howdah.refuse_other_path(); END IF;");
        format!("{options}BEGIN {check} {block}\n{ending} END")
    }
}
