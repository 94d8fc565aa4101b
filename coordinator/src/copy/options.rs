//! The options of a `COPY` statement, and the statements that stand in for it on a shard.

use super::format::{Characters, Dialect, Format, Quoting};
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::quote;
use howdah_planner::{CopyIn, Statement};
use pg_query::NodeEnum;
use pg_query::protobuf::{CopyStmt, DefElem, Token};
use std::ops::Range;

const PASSED_ON: [&str; 5] = ["format", "delimiter", "null", "quote", "escape"];
const REWRITTEN: [&str; 4] = ["freeze", "encoding", "force_null", "force_not_null"];

/// Reads the options without judging them: PostgreSQL does that first, in [`Options::check_sql`].
pub struct Options<'a> {
    text: &'a str,
    plan: &'a CopyIn,
    options: Vec<&'a DefElem>,
    /// Where `text` names the table.
    name: Range<usize>,
    /// Where `text` has the `MATCH` of `HEADER MATCH`.
    matches: Vec<Range<usize>>,
    /// The `WHERE` clause with its keyword, or nothing.
    filter: &'a str,
}

impl<'a> Options<'a> {
    pub fn read(statement: &'a Statement, plan: &'a CopyIn) -> SqlResult<Self> {
        let unreadable = || SqlError::raised(SqlState::INTERNAL_ERROR, "cannot read this statement as COPY FROM");
        let NodeEnum::CopyStmt(copy) = &statement.node else { return Err(unreadable()) };
        let CopyStmt { relation: Some(relation), options, .. } = &**copy else { return Err(unreadable()) };
        let options: Vec<_> = options
            .iter()
            .filter_map(|node| if let Some(NodeEnum::DefElem(option)) = &node.node { Some(&**option) } else { None })
            .collect();

        let text = statement.text.as_str();
        let mut tokens = pg_query::scan_tokens(text).map_err(|_| unreadable())?;
        tokens.retain(|token| !matches!(token.token(), Token::CComment | Token::SqlComment));
        let mut depth = 0;
        // A keyword in brackets is an option's name, and one after a dot is the table's.
        let mut outermost = tokens.windows(2).filter_map(|pair| {
            depth += i32::from(pair[0].token() == Token::Ascii40) - i32::from(pair[0].token() == Token::Ascii41);
            (depth == 0 && pair[0].token() != Token::Ascii46).then(|| (pair[1].token(), pair[1].start as usize))
        });
        let (_, name_end) =
            outermost.find(|(kind, _)| matches!(kind, Token::Ascii40 | Token::From)).ok_or_else(unreadable)?;
        let filter = outermost.find(|(kind, _)| *kind == Token::Where).map_or("", |(_, start)| &text[start..]);
        let matches = options
            .iter()
            .filter(|option| option.defname == "header" && word(option).eq_ignore_ascii_case("match"))
            .filter_map(|option| tokens.iter().find(|token| token.start > option.location))
            .map(|token| token.start as usize..token.end as usize)
            .collect();
        Ok(Options { text, plan, options, name: relation.location as usize..name_end, matches, filter })
    }

    /// The user's statement on `shard`, a qualified name. It reads the file's header.
    pub fn header_sql(&self, shard: &str) -> String {
        self.with_table(self.text, shard)
    }

    /// The same, but content with an empty file, so that it raises only what precedes the data.
    pub fn check_sql(&self, shard: &str) -> String {
        let mut text = self.text.to_owned();
        for place in &self.matches {
            text.replace_range(place.clone(), &format!("{:1$}", " on", place.len()));
        }
        self.with_table(&text, shard)
    }

    fn with_table(&self, text: &str, shard: &str) -> String {
        format!("{} {shard} {}", &text[..self.name.start], &text[self.name.end..])
    }

    /// Where a position in `check_sql`, in characters, is in the user's text.
    pub fn original_position(&self, shard: &str, position: usize) -> usize {
        (position + self.text[self.name.clone()].chars().count()).saturating_sub(shard.chars().count() + 2)
    }

    /// Refuses what later versions of PostgreSQL accept but a file cut into batches would get wrong.
    pub fn refuse_unsupported(&self) -> SqlResult<()> {
        for option in &self.options {
            let (name, value) = (option.defname.as_str(), word(option));
            let is_supported = match name {
                "header" => !value.parse().is_ok_and(|lines: u32| lines > 1),
                "quote" | "escape" => !value.contains(['\n', '\r']),
                "on_error" => value.eq_ignore_ascii_case("stop"),
                "log_verbosity" => true,
                _ => PASSED_ON.contains(&name) || REWRITTEN.contains(&name),
            };
            if !is_supported {
                return Err(SqlError::unsupported(
                    format!("COPY into a distributed table does not support {} {value:?}", name.to_uppercase()),
                    "Load the file into an undistributed table, and then use INSERT ... SELECT.",
                ));
            }
        }
        Ok(())
    }

    pub fn is_binary(&self) -> bool {
        self.value("format").as_deref() == Some("binary")
    }

    fn is_csv(&self) -> bool {
        self.value("format").as_deref() == Some("csv")
    }

    pub fn has_header(&self) -> bool {
        self.is_binary() || self.is_on("header")
    }

    pub fn freezes(&self) -> bool {
        self.is_on("freeze")
    }

    /// A binary file's strings are in the client's encoding, whatever the option says.
    pub fn encoding(&self) -> Option<String> {
        self.value("encoding").filter(|_| !self.is_binary())
    }

    pub fn null(&self) -> String {
        self.value("null").unwrap_or_else(|| if self.is_csv() { "" } else { r"\N" }.into())
    }

    /// The file's columns that `force_null` or `force_not_null` lists.
    pub fn forced(&self, name: &str) -> Vec<String> {
        match self.find(name).and_then(argument) {
            Some(NodeEnum::List(list)) => list.items.iter().map(|item| node_word(item.node.as_ref())).collect(),
            Some(NodeEnum::AStar(_)) => self.plan.columns.clone(),
            _ => Vec::new(),
        }
    }

    /// `null` is [`Options::null`] in the file's `encoding`.
    pub fn format(&self, encoding: &str, null: Vec<u8>, server_version: u32) -> Format {
        if self.is_binary() {
            return Format::Binary;
        }
        let byte = |name, default| self.value(name).and_then(|value| value.bytes().next()).unwrap_or(default);
        let quote = byte("quote", b'"');
        Format::Delimited(Dialect {
            delimiter: byte("delimiter", if self.is_csv() { b',' } else { b'\t' }),
            null,
            quoting: self.is_csv().then(|| Quoting { quote, escape: byte("escape", quote) }),
            characters: Characters::of(encoding),
            lax_end_marker: server_version < 180_000,
        })
    }

    /// What follows the table's name in the statement that loads a batch. `filled` columns precede the file's.
    pub fn batch_clauses(&self, filled: &[&str], encoding: &str) -> String {
        let list = |names: &mut dyn Iterator<Item = &str>| names.map(quote::identifier).collect::<Vec<_>>().join(", ");
        let mut options = vec![format!("ENCODING {}", quote::literal(encoding))];
        options.extend((!self.is_binary()).then(|| "HEADER".into()));
        options.extend(self.freezes().then(|| "FREEZE".into()));
        for name in PASSED_ON {
            options.extend(self.value(name).map(|value| format!("{name} {}", quote::literal(&value))));
        }
        for name in ["force_null", "force_not_null"].into_iter().filter(|name| self.find(name).is_some()) {
            options.push(format!("{name} ({})", list(&mut self.forced(name).iter().map(String::as_str))));
        }
        let columns = list(&mut filled.iter().copied().chain(self.plan.columns.iter().map(String::as_str)));
        format!("({columns}) FROM STDIN ({}) {}", options.join(", "), self.filter)
    }

    fn is_on(&self, name: &str) -> bool {
        self.value(name).is_some_and(|value| !["false", "off", "0"].contains(&value.to_lowercase().as_str()))
    }

    fn value(&self, name: &str) -> Option<String> {
        self.find(name).map(word)
    }

    fn find(&self, name: &str) -> Option<&'a DefElem> {
        self.options.iter().copied().find(|option| option.defname == name)
    }
}

fn argument(option: &DefElem) -> Option<&NodeEnum> {
    option.arg.as_ref()?.node.as_ref()
}

fn word(option: &DefElem) -> String {
    node_word(argument(option))
}

/// An argument as PostgreSQL reads it where it wants a string.
fn node_word(node: Option<&NodeEnum>) -> String {
    match node {
        Some(NodeEnum::String(string)) => string.sval.clone(),
        Some(NodeEnum::Integer(integer)) => integer.ival.to_string(),
        Some(NodeEnum::Float(float)) => float.fval.clone(),
        Some(NodeEnum::Boolean(boolean)) => boolean.boolval.to_string(),
        Some(NodeEnum::AStar(_)) => "*".into(),
        Some(NodeEnum::List(list)) => {
            list.items.iter().map(|item| node_word(item.node.as_ref())).collect::<Vec<_>>().join(".")
        }
        _ => String::new(),
    }
}
