//! Reads one field of a row, and no more of the row than it must.

use super::format::{Dialect, Format, Quoting};
use howdah_common::frame;
use memchr::{memchr, memchr2};
use std::borrow::Cow;

#[derive(Clone, Debug, PartialEq)]
pub enum Field<'a> {
    /// A field that the row lacks is NULL too: PostgreSQL rejects the row wherever it goes.
    Null,
    Value(Cow<'a, [u8]>),
    /// Some of its bytes are above 127 and spelt as numbers, which makes them the database's encoding and not the file's.
    Spelt(Vec<u8>),
}

/// Which field to read, and how.
#[derive(Clone, Copy, Debug, Default)]
pub struct Column {
    pub position: usize,
    pub force_null: bool,
    pub force_not_null: bool,
}

impl Column {
    /// `row` is without its line ending, and `seen` is its [mask](super::format::Characters::mask) or itself.
    pub fn read<'a>(self, format: &Format, row: &'a [u8], seen: &[u8]) -> Field<'a> {
        let Format::Delimited(dialect) = format else {
            return frame::row_values(row)
                .nth(self.position)
                .flatten()
                .map_or(Field::Null, |value| Field::Value(value.into()));
        };
        let Some(start) = start_of(dialect, seen, self.position) else { return Field::Null };
        let field = start..start + field_length(dialect, &seen[start..]);
        let (raw, seen) = (&row[field.clone()], &seen[field]);
        match dialect.quoting {
            None if memchr(b'\\', seen).is_some() => unescape(raw, seen, &dialect.null),
            Some(quoting) if memchr(quoting.quote, seen).is_some() => match unquote(raw, seen, quoting) {
                value if self.force_null && value == dialect.null => Field::Null,
                value => Field::Value(value.into()),
            },
            _ if raw == dialect.null && !self.force_not_null => Field::Null,
            _ => Field::Value(raw.into()),
        }
    }
}

/// Where a field of a row starts, if the row has it.
pub fn start_of(dialect: &Dialect, seen: &[u8], position: usize) -> Option<usize> {
    (0..position).try_fold(0, |start, _| {
        Some(start + field_length(dialect, &seen[start..]) + 1).filter(|&next| next <= seen.len())
    })
}

fn field_length(dialect: &Dialect, seen: &[u8]) -> usize {
    let special = dialect.quoting.map_or(b'\\', |quoting| quoting.quote);
    let mut at = 0;
    while let Some(found) = seen.get(at..).and_then(|rest| memchr2(dialect.delimiter, special, rest)) {
        at += found;
        if seen[at] == dialect.delimiter {
            return at;
        }
        at = dialect.quoting.map_or(at + 2, |quoting| quoted_end(seen, at + 1, quoting, |_| {}));
    }
    seen.len()
}

/// Reads on from just after an opening quote, giving `keep` the place of each byte of the value. Returns the place
/// after the closing quote.
fn quoted_end(seen: &[u8], mut at: usize, Quoting { quote, escape }: Quoting, mut keep: impl FnMut(usize)) -> usize {
    while let Some(&byte) = seen.get(at) {
        if byte == escape && seen.get(at + 1).is_some_and(|&next| next == quote || next == escape) {
            at += 1;
        } else if byte == quote {
            return at + 1;
        }
        keep(at);
        at += 1;
    }
    at
}

fn unquote(raw: &[u8], seen: &[u8], quoting: Quoting) -> Vec<u8> {
    let (mut value, mut at) = (Vec::with_capacity(raw.len()), 0);
    while let Some(found) = memchr(quoting.quote, &seen[at..]) {
        value.extend_from_slice(&raw[at..at + found]);
        at = quoted_end(seen, at + found + 1, quoting, |kept| value.push(raw[kept]));
    }
    value.extend_from_slice(&raw[at..]);
    value
}

fn unescape(raw: &[u8], seen: &[u8], null: &[u8]) -> Field<'static> {
    let (mut value, mut at, mut is_spelt) = (Vec::new(), 0, false);
    let mut end = raw.len();
    while let Some(found) = memchr(b'\\', &seen[at..]) {
        value.extend_from_slice(&raw[at..at + found]);
        at += found + 1;
        let (byte, length) = match &raw[at..] {
            // A backslash that ends the file is no part of the field.
            [] => {
                end -= 1;
                break;
            }
            digits @ [b'0'..=b'7', ..] => number(digits, 8, 3),
            [b'x', digits @ ..] if digits.first().is_some_and(u8::is_ascii_hexdigit) => {
                let (byte, length) = number(digits, 16, 2);
                (byte, length + 1)
            }
            [b'b', ..] => (8, 1),
            [b't', ..] => (9, 1),
            [b'n', ..] => (10, 1),
            [b'v', ..] => (11, 1),
            [b'f', ..] => (12, 1),
            [b'r', ..] => (13, 1),
            [other, ..] => (*other, 1),
        };
        is_spelt |= length > 1 && !byte.is_ascii();
        value.push(byte);
        at += length;
    }
    value.extend_from_slice(&raw[at..]);
    match (raw[..end] == *null, is_spelt) {
        (true, _) => Field::Null,
        (false, true) => Field::Spelt(value),
        (false, false) => Field::Value(value.into()),
    }
}

/// The low byte of the number that starts `digits`, and how many digits it has.
fn number(digits: &[u8], radix: u32, most: usize) -> (u8, usize) {
    let digits = digits.iter().take(most).map_while(|&digit| char::from(digit).to_digit(radix));
    let (value, length) = digits.fold((0, 0), |(value, length), digit| (value * radix + digit, length + 1));
    (value as u8, length)
}
