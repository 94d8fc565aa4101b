//! Rows bound for one shard, and the way back from an error about them to the client's file.

use super::field;
use super::format::Format;
use super::split::{Piece, Splitter};
use bytes::Bytes;
use howdah_common::error::{SqlError, field::CONTEXT};
use std::ops::Range;

/// PostgreSQL shows this many bytes of a line.
const SHOWN_BYTES: usize = 100;
/// PostgreSQL reads this many rows before it adds them to indexes.
const BUFFERED_ROWS: u64 = 1000;
const INDEX_VIOLATIONS: [&str; 2] = ["23505", "23P01"];
const FOREIGN_KEY_VIOLATION: &str = "23503";

/// What every batch of a load looks like.
#[derive(Clone, Copy)]
pub struct Layout<'a> {
    pub table: &'a str,
    pub format: &'a Format,
    /// How many columns the client's file has.
    pub columns: usize,
    /// How many defaults precede them. In front, they cannot be mistaken for a field that a short row lacks.
    pub filled: usize,
}

/// A whole COPY file: a header and then rows.
pub struct Batch {
    pub data: Bytes,
    /// Each row's line in the client's file.
    pub lines: Vec<u64>,
}

pub struct Failure {
    pub error: SqlError,
    /// The line that one PostgreSQL would have reached when it raised this error. The least goes to the client.
    pub noticed: u64,
    pub line: u64,
}

impl Failure {
    /// An error that says nothing about the data, such as a cancellation. It ends the load at once.
    pub fn fatal(error: SqlError) -> Self {
        Failure { error, noticed: 0, line: 0 }
    }
}

impl Batch {
    /// Restates an error that this batch met in terms of the client's file.
    pub fn failure(&self, error: SqlError, layout: Layout) -> Failure {
        let SqlError::Postgres(diagnostic) = &error else { return Failure::fatal(error) };
        let context = diagnostic.get(CONTEXT).unwrap_or_default();
        let located = line_number(context, layout.table).and_then(|digits| {
            let (line, row) = self.locate(context[digits.clone()].parse().ok()?, layout)?;
            Some((digits, line, row))
        });
        let Some((digits, line, row)) = located else {
            if error.code() != FOREIGN_KEY_VIOLATION {
                return Failure::fatal(error);
            }
            return Failure { error, noticed: u64::MAX, line: self.lines[0] };
        };
        let (before, after) = (&context[..digits.start], &context[digits.end..]);
        let noticed = match error.code() {
            code if after.is_empty() && INDEX_VIOLATIONS.contains(&code) => line.next_multiple_of(BUFFERED_ROWS),
            _ if is_interruption(&error) => 0,
            _ => line,
        };
        let after = without_defaults(after, row, layout).unwrap_or_else(|| after.to_owned());
        let restated = diagnostic.clone().with(CONTEXT, format!("{before}{line}{after}"));
        Failure { error: restated.into(), noticed, line }
    }

    /// The client's line for a line of this batch, and the row that is on it.
    fn locate(&self, reported: u64, layout: Layout) -> Option<(u64, &[u8])> {
        let mask = layout.format.mask(&self.data);
        let seen = mask.as_deref().unwrap_or(&self.data);
        let mut splitter = Splitter::new(layout.format, layout.filled + layout.columns);
        let mut start = splitter.header(seen, true)?;
        for &line in &self.lines {
            let (length, ending) = match splitter.next(&seen[start..], true) {
                Piece::Row { length, ending } => (length, ending),
                Piece::Malformed { length } => (length, 0),
                Piece::End | Piece::Incomplete => return None,
            };
            if let Some(lines_early) = splitter.line().checked_sub(reported) {
                return Some((line.saturating_sub(lines_early).max(1), &self.data[start..start + length - ending]));
            }
            start += length;
        }
        None
    }
}

/// Whether an error may be about something other than the data: a deadlock, a lock that is not free, a cancellation,
/// or a lack of resources or workers.
pub fn is_interruption(error: &SqlError) -> bool {
    ["40", "53", "55P03", "57", "58"].iter().any(|class| error.code().starts_with(class))
}

/// Finds the number in `COPY table, line 7`, which follows the lines of any function that the row was given to.
fn line_number(context: &str, table: &str) -> Option<Range<usize>> {
    let opening = format!("COPY {table}, ");
    let (at, _) = context.match_indices(&opening).find(|&(at, _)| at == 0 || context[..at].ends_with('\n'))?;
    let rest = context[at + opening.len()..].trim_start_matches(|character: char| !character.is_ascii_digit());
    Some(
        context.len() - rest.len()..context.len() - rest.trim_start_matches(|digit: char| digit.is_ascii_digit()).len(),
    )
}

/// Where the context shows the whole line, shows it as the client sent it.
fn without_defaults(after_number: &str, row: &[u8], layout: Layout) -> Option<String> {
    let shown = after_number.strip_prefix(": \"").filter(|_| layout.filled > 0)?;
    let Format::Delimited(dialect) = layout.format else { return None };
    let start = field::start_of(dialect, layout.format.mask(row).as_deref().unwrap_or(row), layout.filled)?;
    Some(match std::str::from_utf8(&row[start..]) {
        Ok(line) if line.len() > SHOWN_BYTES => format!(": \"{}...\"", &line[..line.floor_char_boundary(SHOWN_BYTES)]),
        Ok(line) => format!(": \"{line}\""),
        // Only PostgreSQL knows this encoding.
        Err(_) => format!(": \"{}", shown.get(start..).unwrap_or("...\"")),
    })
}
