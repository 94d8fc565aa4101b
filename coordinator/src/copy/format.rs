//! How a COPY file is laid out.

use bytes::{BufMut, BytesMut};
use howdah_common::error::{SqlError, SqlResult};
use howdah_common::frame;

/// The signature, no flags and no extension.
pub const BINARY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";

#[derive(Clone, Debug, PartialEq)]
pub enum Format {
    Delimited(Dialect),
    Binary,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Dialect {
    pub delimiter: u8,
    /// In the file's encoding.
    pub null: Vec<u8>,
    /// Present for CSV, absent for text.
    pub quoting: Option<Quoting>,
    pub characters: Characters,
    /// Before PostgreSQL 18, `\.` also ends a CSV file, and may end a text file in the middle of a line.
    pub lax_end_marker: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quoting {
    pub quote: u8,
    pub escape: u8,
}

/// Whether the second byte of a character can look like a delimiter, a quote or a backslash.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Characters {
    /// It cannot: UTF-8 and every other encoding that a database may have.
    Transparent,
    /// A byte above 127 starts a pair.
    Paired,
    /// As `Paired`, except for the one-byte katakana.
    ShiftJis,
}

impl Characters {
    /// `encoding` is the name that `pg_encoding_to_char` gives.
    pub fn of(encoding: &str) -> Self {
        match encoding {
            "SJIS" | "SHIFT_JIS_2004" => Characters::ShiftJis,
            "BIG5" | "GBK" | "GB18030" | "UHC" => Characters::Paired,
            _ => Characters::Transparent,
        }
    }

    /// A copy of `bytes` in which only ASCII characters look like ASCII, if `bytes` itself may not be so.
    pub fn mask(self, bytes: &[u8]) -> Option<Vec<u8>> {
        if self == Characters::Transparent {
            return None;
        }
        let mut is_second = false;
        let mask = |&byte: &u8| {
            if std::mem::take(&mut is_second) {
                return byte | 0x80;
            }
            is_second = !(byte.is_ascii() || self == Characters::ShiftJis && (0xa1..=0xdf).contains(&byte));
            byte
        };
        Some(bytes.iter().map(mask).collect())
    }
}

impl Format {
    /// See [`Characters::mask`].
    pub fn mask(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        match self {
            Format::Delimited(dialect) => dialect.characters.mask(bytes),
            Format::Binary => None,
        }
    }

    /// Writes a field that more fields will follow. `value` is in the file's encoding.
    pub fn put_leading_field(&self, out: &mut BytesMut, value: Option<&[u8]>) -> SqlResult<()> {
        let Format::Delimited(dialect) = self else {
            frame::put_value(out, value);
            return Ok(());
        };
        match value {
            None => out.put_slice(&dialect.null),
            Some(value) => dialect.put_value(out, value)?,
        }
        out.put_u8(dialect.delimiter);
        Ok(())
    }
}

impl Dialect {
    fn put_value(&self, out: &mut BytesMut, value: &[u8]) -> SqlResult<()> {
        let mask = self.characters.mask(value);
        let bytes = value.iter().zip(mask.as_deref().unwrap_or(value));
        if let Some(Quoting { quote, escape }) = self.quoting {
            out.put_u8(quote);
            for (&byte, &seen) in bytes {
                if seen == quote || seen == escape {
                    out.put_u8(escape);
                }
                out.put_u8(byte);
            }
            out.put_u8(quote);
            return Ok(());
        }
        let (start, is_like_null) = (out.len(), value == self.null);
        for (&byte, &seen) in bytes {
            if [b'\\', b'\n', b'\r', self.delimiter].contains(&seen) || (is_like_null && seen.is_ascii()) {
                out.put_slice(&[b'\\', b'0' + (byte >> 6), b'0' + (byte >> 3 & 7), b'0' + (byte & 7)]);
            } else {
                out.put_u8(byte);
            }
        }
        if out[start..] == self.null {
            return Err(SqlError::unsupported(
                "COPY in text format cannot fill in a default that equals its NULL string",
                "Use another NULL string or FORMAT csv, or put the column in the file.",
            ));
        }
        Ok(())
    }
}
