//! Builds SQL from the user's text with some tokens replaced.

use super::statement::Statement;
use super::tokens::Span;
use crate::plan::{Part, Sql};
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// Joins text, parts and other SQL.
macro_rules! sql {
    ($($piece:expr),* $(,)?) => {{
        let mut sql = $crate::plan::Sql::default();
        $(sql.push($piece);)*
        sql
    }};
}
pub(crate) use sql;

impl From<&str> for Sql {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<String> for Sql {
    fn from(text: String) -> Self {
        Part::Text(text).into()
    }
}

impl From<Part> for Sql {
    fn from(part: Part) -> Self {
        Sql(vec![part])
    }
}

impl Sql {
    pub(crate) fn push(&mut self, more: impl Into<Sql>) {
        for part in more.into().0 {
            match (self.0.last_mut(), part) {
                (_, Part::Text(text)) if text.is_empty() => {}
                (Some(Part::Text(last)), Part::Text(text)) => last.push_str(&text),
                (_, part) => self.0.push(part),
            }
        }
    }

    pub(crate) fn join(pieces: impl IntoIterator<Item = impl Into<Sql>>, separator: &str) -> Sql {
        let mut sql = Sql::default();
        for (index, piece) in pieces.into_iter().enumerate() {
            sql.push(if index == 0 { "" } else { separator });
            sql.push(piece);
        }
        sql
    }
}

/// Changes to a statement's text. A replacement hides the changes within its span.
#[derive(Clone)]
pub struct Edits<'a> {
    statement: &'a Statement,
    replacements: BTreeMap<(usize, Reverse<usize>), Sql>,
    /// What goes in front of a token and what goes after one.
    prefixes: BTreeMap<usize, Sql>,
    suffixes: BTreeMap<usize, Sql>,
}

impl<'a> Edits<'a> {
    pub fn new(statement: &'a Statement) -> Self {
        Edits { statement, replacements: BTreeMap::new(), prefixes: BTreeMap::new(), suffixes: BTreeMap::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.replacements.is_empty() && self.prefixes.is_empty() && self.suffixes.is_empty()
    }

    pub fn replace(&mut self, span: Span, sql: impl Into<Sql>) {
        self.replacements.insert((span.start, Reverse(span.end)), sql.into());
    }

    pub fn prepend(&mut self, span: &Span, sql: impl Into<Sql>) {
        self.prefixes.entry(span.start).or_default().push(sql);
    }

    pub fn append(&mut self, span: &Span, sql: impl Into<Sql>) {
        self.suffixes.entry(span.end - 1).or_default().push(sql);
    }

    /// Gives an expression a label. It shows only where more than the expression is rendered.
    pub fn label(&mut self, span: &Span, name: &str) {
        self.suffixes.insert(span.end - 1, format!(" AS {}", crate::identifier(name)).into());
    }

    /// A copy of the replacements that start in a span.
    pub fn within(&self, span: Span) -> Self {
        let inside = self.replacements.range((span.start, Reverse(usize::MAX))..(span.end, Reverse(usize::MAX)));
        Edits { replacements: inside.map(|(span, sql)| (*span, sql.clone())).collect(), ..Edits::new(self.statement) }
    }

    /// Drops what was added at the edges of a span.
    pub fn forget(&mut self, span: Span) {
        self.prefixes.remove(&span.start);
        self.suffixes.remove(&(span.end - 1));
    }

    pub fn render_all(&self) -> Sql {
        self.render_clauses(self.statement.span())
    }

    /// Renders whole clauses, with what was added at their edges.
    pub fn render_clauses(&self, span: Span) -> Sql {
        if span.is_empty() {
            return Sql::default();
        }
        let (prefix, suffix) = (self.prefixes.get(&span.start), self.suffixes.get(&(span.end - 1)));
        sql![prefix.cloned().unwrap_or_default(), self.render(span), suffix.cloned().unwrap_or_default()]
    }

    /// Renders one expression or name, without what was added at its edges.
    pub fn render(&self, span: Span) -> Sql {
        let Statement { text, tokens, .. } = self.statement;
        let mut sql = Sql::default();
        let mut copied = tokens.bytes(span.clone()).start;
        let mut index = span.start;
        while index < span.end {
            let mut within = self.replacements.range((index, Reverse(span.end))..=(index, Reverse(0)));
            let replacement = within.next();
            let end = replacement.map_or(index + 1, |((_, Reverse(end)), _)| *end);
            let prefix = self.prefixes.get(&index).filter(|_| index > span.start);
            let suffix = self.suffixes.get(&(end - 1)).filter(|_| end < span.end);
            if replacement.is_some() || prefix.is_some() || suffix.is_some() {
                let bytes = tokens.bytes(index..end);
                // A replacement must not run into a word that the original only touched.
                let gap = |neighbour: Option<char>| match neighbour {
                    Some(other) if other.is_alphanumeric() || "_$\"'".contains(other) => " ",
                    _ => "",
                };
                sql.push(&text[copied..bytes.start]);
                sql.push(gap(text[..bytes.start].chars().next_back().filter(|_| index > span.start)));
                sql.push(prefix.cloned().unwrap_or_default());
                sql.push(replacement.map_or_else(|| text[bytes.clone()].into(), |(_, new)| new.clone()));
                sql.push(suffix.cloned().unwrap_or_default());
                sql.push(gap(text[bytes.end..].chars().next().filter(|_| end < span.end)));
                copied = bytes.end;
            }
            index = end;
        }
        sql.push(&text[copied..tokens.bytes(span).end]);
        sql
    }
}
