//! A step's rows, as the client is to get them.

use super::merge::Merging;
use super::types::{TypeMap, may_embed};
use super::{Execution, Executor, Flight, Formats, Piece};
use bytes::{BufMut, Bytes, BytesMut};
use howdah_common::error::{SqlError, SqlResult};
use howdah_common::frame;
use howdah_common::ids::GroupId;
use std::sync::Arc;

pub struct Rows {
    pub flight: Flight,
    /// How many columns the client expects, if that is known.
    width: usize,
    /// The type of each binary column, if any may hold the numbers of types.
    embedding: Vec<u32>,
    types: Vec<(GroupId, Arc<TypeMap>)>,
    /// The place in an `INSERT` of each row, as the members return them. Clients rely on the order of `RETURNING`.
    pub(super) order: Vec<usize>,
    /// Each row has more columns than the client is to get.
    pub has_hidden_columns: bool,
    /// The rows that earlier stages wrote, where the command tag counts those.
    pub(super) counted: Option<u64>,
    pub(super) merging: Option<Box<Merging>>,
}

impl Rows {
    pub fn of(flight: Flight, run: &Execution, formats: &Formats) -> Self {
        let (width, embedding) = (run.column_types.len(), embedding(run, formats));
        let types = if embedding.is_empty() { Vec::new() } else { run.types.clone() };
        Rows {
            flight,
            width,
            embedding,
            types,
            order: Vec::new(),
            has_hidden_columns: false,
            counted: None,
            merging: None,
        }
    }

    /// For rows that begin with so many columns of built-in types that are not the client's.
    pub(super) fn expect_leading(&mut self, count: usize) {
        self.width += if self.width > 0 { count } else { 0 };
        if !self.embedding.is_empty() {
            self.embedding.splice(0..0, std::iter::repeat_n(0, count));
        }
    }

    /// For the command tag, once all rows have been read.
    pub fn count(&self) -> u64 {
        self.counted.unwrap_or_else(|| self.flight.count())
    }
}

/// Empty if no column needs its values rewritten.
pub fn embedding(run: &Execution, formats: &Formats) -> Vec<u32> {
    let types =
        || run.column_types.iter().enumerate().map(|(column, &id)| if formats.is_binary(column) { id } else { 0 });
    if types().any(may_embed) { types().collect() } else { Vec::new() }
}

fn first_columns(rows: &[u8], width: usize) -> Bytes {
    let mut narrow = BytesMut::with_capacity(rows.len());
    for row in frame::frames(rows) {
        frame::write(&mut narrow, frame::backend::DATA_ROW, |body| {
            body.put_u16(width as u16);
            frame::row_values(row.body()).take(width).for_each(|value| frame::put_value(body, value));
        });
    }
    narrow.freeze()
}

impl Executor {
    /// Returns whole `DataRow` messages and their number.
    pub async fn next_rows(&mut self, rows: &mut Rows) -> SqlResult<Option<(Bytes, u64)>> {
        if !rows.order.is_empty() {
            return Box::pin(self.rows_in_order(rows)).await;
        }
        if rows.merging.is_some() {
            return Box::pin(self.merged_rows(rows)).await;
        }
        Ok(self.next_of_member(rows, |_| true).await?.map(|(_, data, count)| (data, count)))
    }

    pub(super) async fn next_of_member(
        &mut self,
        rows: &mut Rows,
        is_wanted: impl Fn(usize) -> bool + Copy,
    ) -> SqlResult<Option<(usize, Bytes, u64)>> {
        while let Some(piece) = self.pull_among(&mut rows.flight, is_wanted).await? {
            let Piece::Rows { member, rows: mut data, count } = piece else { continue };
            if rows.has_hidden_columns {
                data = first_columns(&data, rows.width);
            }
            // A task that waited for a lock runs after the schema change that held it.
            if rows.width > 0 && data.get(frame::HEADER..frame::HEADER + 2) != Some(&(rows.width as u16).to_be_bytes())
            {
                return Err(SqlError::unsupported(
                    "cached plan must not change result type",
                    "Run the statement again.",
                ));
            }
            if let Some((_, types)) = rows.types.iter().find(|(group, _)| *group == rows.flight.members[member].group) {
                let mut copy = BytesMut::from(data);
                types.rows(&mut copy, &rows.embedding);
                data = copy.freeze();
            }
            return Ok(Some((member, data, count)));
        }
        Ok(None)
    }

    async fn rows_in_order(&mut self, rows: &mut Rows) -> SqlResult<Option<(Bytes, u64)>> {
        let mut returned = Vec::new();
        while let Some(piece) = self.next_of_member(rows, |_| true).await? {
            returned.push(piece);
        }
        returned.sort_by_key(|(member, ..)| *member);
        let mut each: Vec<_> = returned.iter().flat_map(|(_, data, _)| frame::frames(data)).enumerate().collect();
        let order = std::mem::take(&mut rows.order);
        // With `ON CONFLICT` some rows may be missing, and then nothing says which.
        if each.len() == order.len() {
            each.sort_by_key(|&(position, _)| order[position]);
        }
        let mut data = BytesMut::new();
        each.iter().for_each(|(_, row)| data.put_slice(row.0));
        Ok((!each.is_empty()).then(|| (data.freeze(), each.len() as u64)))
    }
}
