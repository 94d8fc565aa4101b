//! A statement's tokens, which give the ends that the tree's locations lack.

use pg_query::protobuf::Token;
use std::ops::Range;

/// A range of token indexes.
pub type Span = Range<usize>;

#[derive(Clone, Debug)]
struct Entry {
    kind: Token,
    bytes: Range<usize>,
    /// The matching bracket of a bracket. Any other token has its own index.
    partner: usize,
    /// The opening bracket that most closely surrounds it.
    parent: Option<usize>,
}

/// Comments are left out, and a keyword that follows a dot counts as an identifier.
#[derive(Clone, Debug, Default)]
pub struct Tokens(Vec<Entry>);

/// `pg_query` makes a slice of a null pointer when it finds no token.
pub fn scan(text: &str) -> pg_query::Result<Vec<pg_query::protobuf::ScanToken>> {
    if text.bytes().all(|byte| matches!(byte, b' ' | b'\t'..=b'\r')) {
        Ok(Vec::new())
    } else {
        pg_query::scan_tokens(text)
    }
}

impl Tokens {
    pub fn scan(text: &str) -> Result<Self, pg_query::Error> {
        let scanned = scan(text)?;
        let mut entries: Vec<Entry> = Vec::with_capacity(scanned.len());
        let mut parent = None;
        for token in scanned {
            let index = entries.len();
            let is_label = token.keyword_kind != 0 && entries.last().is_some_and(|last| last.kind == Token::Ascii46);
            let kind = if is_label { Token::Ident } else { token.token() };
            let mut entry = Entry { kind, bytes: token.start as usize..token.end as usize, partner: index, parent };
            match (kind, parent) {
                (Token::SqlComment | Token::CComment, _) => continue,
                (Token::Ascii40 | Token::Ascii91, _) => parent = Some(index),
                (Token::Ascii41 | Token::Ascii93, Some(open)) => {
                    entries[open].partner = index;
                    parent = entries[open].parent;
                    (entry.partner, entry.parent) = (open, parent);
                }
                _ => {}
            }
            entries.push(entry);
        }
        Ok(Tokens(entries))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Past either end it is `Nul`.
    pub fn kind(&self, index: usize) -> Token {
        self.0.get(index).map_or(Token::Nul, |entry| entry.kind)
    }

    pub fn kind_before(&self, index: usize) -> Token {
        self.kind(index.wrapping_sub(1))
    }

    /// The token that starts at one of the tree's locations.
    pub fn at(&self, location: i32) -> usize {
        self.0.partition_point(|entry| (entry.bytes.start as i64) < i64::from(location))
    }

    pub fn bytes(&self, span: Span) -> Range<usize> {
        match self.0.get(span) {
            Some([first, .., last]) => first.bytes.start..last.bytes.end,
            Some([only]) => only.bytes.clone(),
            _ => 0..0,
        }
    }

    pub fn parent(&self, index: usize) -> Option<usize> {
        self.0.get(index)?.parent
    }

    /// The index after a token, or after the whole group that it opens.
    pub fn after(&self, index: usize) -> usize {
        self.0.get(index).map_or(index, |entry| entry.partner.max(index)) + 1
    }

    /// The tokens between an opening bracket and its partner.
    pub fn inside(&self, open: usize) -> Span {
        open + 1..(self.after(open) - 1).max(open + 1)
    }

    /// The indexes in a span that no bracket within it surrounds. A group shows as its opening bracket.
    pub fn outermost(&self, span: Span) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(span.start), |&index| Some(self.after(index)))
            .take_while(move |&index| index < span.end)
    }

    pub fn find(&self, span: Span, kind: Token) -> Option<usize> {
        self.outermost(span).find(|&index| self.kind(index) == kind)
    }

    /// The comma-separated items inside a pair of brackets.
    pub fn items(&self, open: usize) -> Vec<Span> {
        let inside = self.inside(open);
        let commas = self.outermost(inside.clone()).filter(|&index| self.kind(index) == Token::Ascii44);
        let mut start = inside.start;
        let items = commas.chain([inside.end]).map(|end| std::mem::replace(&mut start, end + 1)..end);
        items.filter(|item| !item.is_empty()).collect()
    }

    /// The index after the one identifier at `index`.
    pub fn after_identifier(&self, index: usize) -> usize {
        index + if self.kind(index + 1) == Token::Uescape { 3 } else { 1 }
    }

    /// The dotted name of `parts` parts that starts at `location`.
    pub fn name(&self, location: i32, parts: usize) -> Span {
        let start = self.at(location);
        start..(1..parts).fold(self.after_identifier(start), |end, _| self.after_identifier(end + 1))
    }
}
