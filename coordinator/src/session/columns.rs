//! The columns of a result, as the home group describes them.

use crate::executor::Formats;
use crate::wire::{take_text, truncated};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use howdah_common::error::SqlResult;
use howdah_common::frame::{self, backend};

/// A table's id and a column's number, and then a type's id, size and modifier.
const DETAILS: usize = 16;
const ORIGIN: usize = 6;

#[derive(Clone, Default)]
pub struct Columns {
    pub names: Vec<String>,
    pub types: Vec<u32>,
    details: Vec<[u8; DETAILS]>,
}

impl Columns {
    /// From the body of a `RowDescription`.
    pub fn parse(mut body: Bytes) -> SqlResult<Self> {
        let mut columns = Columns::default();
        for _ in 0..body.try_get_u16().map_err(truncated)? {
            columns.names.push(take_text(&mut body)?);
            let mut details = [0; DETAILS];
            body.try_copy_to_slice(&mut details).map_err(truncated)?;
            body.try_get_u16().map_err(truncated)?;
            columns.types.push((&details[ORIGIN..]).get_u32());
            columns.details.push(details);
        }
        Ok(columns)
    }

    /// Whether a client that expects one can read the other.
    pub fn is_like(&self, other: &Columns) -> bool {
        let mut pairs = self.details.iter().zip(&other.details);
        self.names == other.names && pairs.all(|(own, other)| own[ORIGIN..] == other[ORIGIN..])
    }

    pub fn encode(&self, formats: &Formats, out: &mut BytesMut) {
        frame::write(out, backend::ROW_DESCRIPTION, |body| {
            body.put_u16(self.names.len() as u16);
            for (column, (name, details)) in self.names.iter().zip(&self.details).enumerate() {
                frame::put_cstr(body, name);
                body.put_slice(details);
                body.put_u16(formats.is_binary(column).into());
            }
        });
    }
}
