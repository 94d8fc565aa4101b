//! Finds where each row of a COPY file ends and which line PostgreSQL calls it.
//!
//! It never words an error. It only says where a file stops making sense, and PostgreSQL is then shown that place.

use super::format::{BINARY_HEADER, Dialect, Format, Quoting};
use memchr::memchr3;

/// Enough to judge a line ending, or an end marker and the character after it.
const LOOKAHEAD: usize = 8;
const SIGNATURE: usize = 11;

/// What stands at the front of the input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Piece {
    /// `length` bytes, of which `ending` end the line. A line with no ending is the last.
    Row { length: usize, ending: usize },
    /// PostgreSQL rejects the file within the next `length` bytes.
    Malformed { length: usize },
    /// The data is over, whatever bytes follow.
    End,
    /// More input is needed.
    Incomplete,
}

pub struct Splitter<'a> {
    format: &'a Format,
    columns: usize,
    /// The first line's ending, which every other line must share.
    newline: Option<&'static [u8]>,
    line: u64,
    is_over: bool,
}

impl<'a> Splitter<'a> {
    pub fn new(format: &'a Format, columns: usize) -> Self {
        Splitter { format, columns, newline: None, line: 0, is_over: false }
    }

    /// The line that PostgreSQL names in an error about the latest piece: the one on which it ends.
    pub fn line(&self) -> u64 {
        self.line
    }

    /// A header after which PostgreSQL reads rows as it would in the middle of this file.
    pub fn batch_header(&self) -> &'static [u8] {
        match self.format {
            Format::Binary => BINARY_HEADER,
            Format::Delimited(_) => self.newline.unwrap_or(b"\n"),
        }
    }

    /// How long the header at the start of a file is, or as much of it as shows what is wrong with it.
    pub fn header(&mut self, input: &[u8], at_end: bool) -> Option<usize> {
        if *self.format == Format::Binary {
            let extension =
                int32_at(input, BINARY_HEADER.len() - 4).filter(|_| input[..SIGNATURE] == BINARY_HEADER[..SIGNATURE]);
            let length = BINARY_HEADER.len() + extension.unwrap_or(0).max(0) as usize;
            return (at_end || length <= input.len()).then_some(length.min(input.len()));
        }
        match self.next(input, at_end) {
            Piece::Row { length, .. } | Piece::Malformed { length } => Some(length),
            Piece::End => Some(0),
            Piece::Incomplete => None,
        }
    }

    /// `input` starts where the previous piece ended, and `at_end` says that nothing follows it.
    pub fn next(&mut self, input: &[u8], at_end: bool) -> Piece {
        if self.is_over {
            return Piece::End;
        }
        if input.len() < LOOKAHEAD && !at_end {
            return Piece::Incomplete;
        }
        let (piece, lines) = match self.format {
            Format::Binary => (self.binary_row(input, at_end), 1),
            Format::Delimited(dialect) => self.delimited_row(dialect, input, at_end),
        };
        match piece {
            Piece::Row { .. } | Piece::Malformed { .. } => self.line += lines,
            Piece::End => self.is_over = true,
            Piece::Incomplete => {}
        }
        piece
    }

    fn delimited_row(&mut self, dialect: &Dialect, input: &[u8], at_end: bool) -> (Piece, u64) {
        let has_marker = dialect.quoting.is_none() || dialect.lax_end_marker;
        if input.is_empty() || (has_marker && self.is_end_marker(input)) {
            return (Piece::End, 0);
        }
        let (stop, quoted_newlines) = match dialect.quoting {
            Some(quoting) => csv_stop(input, quoting, if self.newline == Some(b"\n") { b'\n' } else { b'\r' }),
            None => (text_stop(input), 0),
        };
        let rest = &input[stop..];
        let piece = if rest.len() < LOOKAHEAD && !at_end {
            Piece::Incomplete
        } else if let Some(newline) = self.newline_at(rest) {
            self.newline = Some(newline);
            Piece::Row { length: stop + newline.len(), ending: newline.len() }
        } else if rest.is_empty() || (dialect.lax_end_marker && self.is_end_marker(rest)) {
            self.is_over = true;
            Piece::Row { length: stop, ending: 0 }
        } else {
            Piece::Malformed { length: input.len().min(stop + LOOKAHEAD) }
        };
        (piece, 1 + quoted_newlines)
    }

    fn newline_at(&self, rest: &[u8]) -> Option<&'static [u8]> {
        match self.newline {
            Some(newline) => rest.starts_with(newline).then_some(newline),
            None => [&b"\r\n"[..], b"\r", b"\n"].into_iter().find(|newline| rest.starts_with(newline)),
        }
    }

    fn is_end_marker(&self, rest: &[u8]) -> bool {
        matches!(rest, [b'\\', b'.', after @ ..] if self.newline_at(after).is_some())
    }

    fn binary_row(&self, input: &[u8], at_end: bool) -> Piece {
        let Some((count, after)) = input.split_first_chunk() else { return Piece::End };
        match i16::from_be_bytes(*count) {
            -1 if after.is_empty() => return Piece::End,
            count if usize::try_from(count) == Ok(self.columns) => {}
            _ => return Piece::Malformed { length: input.len().min(LOOKAHEAD) },
        }
        let cut_short = if at_end { Piece::Malformed { length: input.len() } } else { Piece::Incomplete };
        let mut length = 2;
        for _ in 0..self.columns {
            match int32_at(input, length) {
                None => return cut_short,
                Some(..-1) => return Piece::Malformed { length: length + 4 },
                Some(size) => length += 4 + size.max(0) as usize,
            }
        }
        if length > input.len() { cut_short } else { Piece::Row { length, ending: 0 } }
    }
}

fn int32_at(input: &[u8], at: usize) -> Option<i32> {
    input.get(at..)?.first_chunk().copied().map(i32::from_be_bytes)
}

/// The place of the first unescaped CR, LF or `\.`, or else the length.
fn text_stop(input: &[u8]) -> usize {
    let mut at = 0;
    while let Some(found) = input.get(at..).and_then(|rest| memchr3(b'\n', b'\r', b'\\', rest)) {
        at += found;
        if input[at] != b'\\' || input.get(at + 1) == Some(&b'.') {
            return at;
        }
        at += 2;
    }
    input.len()
}

/// The place of the first unquoted CR or LF, or else the length, and how often `counted` is quoted before it.
fn csv_stop(input: &[u8], Quoting { quote, escape }: Quoting, counted: u8) -> (usize, u64) {
    let (mut at, mut count) = (0, 0);
    while let Some(found) = memchr3(b'\n', b'\r', quote, &input[at..]) {
        if input[at + found] != quote {
            return (at + found, count);
        }
        at += found + 1;
        loop {
            let Some(found) = memchr3(quote, escape, counted, &input[at..]) else { return (input.len(), count) };
            at += found + 1;
            match input[at - 1] {
                byte if byte == quote => break,
                byte if byte == counted => count += 1,
                _ => at += usize::from(input.get(at).is_some_and(|&next| next == quote || next == escape)),
            }
        }
    }
    (input.len(), count)
}
