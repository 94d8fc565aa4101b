//! An input as one group has it.

use super::shapes::{Layout, Shape};
use bytes::{BufMut, BytesMut};
use howdah_common::catalog::Shard;
use howdah_common::frame;
use howdah_planner::plan::Parameter;
use std::fmt::Write;
use std::sync::Arc;

/// A cached plan takes an array for ten rows, which must not be too far off.
const ROWS_OF_CACHED_PLAN: usize = 200;

#[derive(Clone)]
pub struct Delivered {
    layout: Arc<Layout>,
    store: Store,
    has_many_rows: bool,
}

#[derive(Clone)]
enum Store {
    /// One for each column.
    Arrays(Vec<Parameter>),
    Table(String),
}

impl Delivered {
    pub fn empty(layout: Arc<Layout>) -> Self {
        Delivered::in_arrays(layout, &[], 0)
    }

    /// `rows` are as in a binary `COPY`.
    pub fn in_arrays(layout: Arc<Layout>, rows: &[u8], count: usize) -> Self {
        Delivered { store: Store::Arrays(arrays(&layout, rows)), layout, has_many_rows: count > ROWS_OF_CACHED_PLAN }
    }

    pub fn in_table(layout: Arc<Layout>, name: String) -> Self {
        Delivered { layout, store: Store::Table(name), has_many_rows: true }
    }

    /// The same rows under other names.
    pub fn renamed(&self, layout: Arc<Layout>) -> Self {
        Delivered { layout, ..self.clone() }
    }

    pub fn needs_own_plan(&self) -> bool {
        self.has_many_rows
    }

    pub fn arrays(&self) -> &[Parameter] {
        if let Store::Arrays(arrays) = &self.store { arrays } else { &[] }
    }

    /// Writes the subquery that reads it. `arrays` name the parameters that hold its arrays.
    pub fn write(&self, out: &mut String, arrays: &[String], shard: Option<&Shard>) {
        write!(out, "(SELECT {} FROM ", self.layout.restored).ok();
        match &self.store {
            Store::Table(name) => {
                // As a subquery the test runs once however often the table is probed, but rules out a parallel plan.
                let once = if self.layout.indexed.is_some() { "SELECT " } else { "" };
                write!(out, "(SELECT * FROM howdah.{name} WHERE ({once}howdah.is_intact('howdah.{name}'))) AS input")
                    .ok()
            }
            Store::Arrays(_) => {
                let calls: Vec<_> = arrays.iter().map(|array| format!("pg_catalog.unnest({array})")).collect();
                write!(out, "ROWS FROM ({}) AS input ({})", calls.join(", "), self.layout.names()).ok()
            }
        };
        if let Some(Shard { min_hash, max_hash, .. }) = shard.filter(|_| self.layout.is_hashed) {
            write!(out, " WHERE c{} BETWEEN {min_hash} AND {max_hash}", self.layout.columns.len()).ok();
        }
        // Otherwise a value that came as text would be parsed again for each row that it is joined to.
        let is_parsed = self.layout.indexed.is_none() && !self.layout.columns.iter().all(Shape::is_binary);
        out.push_str(if is_parsed { " OFFSET 0)" } else { ")" });
    }
}

/// Turns rows into one binary array for each column.
fn arrays(layout: &Layout, mut rows: &[u8]) -> Vec<Parameter> {
    const HEADER: usize = 20;
    let mut columns: Vec<_> = layout.columns.iter().map(|_| BytesMut::zeroed(HEADER)).collect();
    let mut count = 0;
    while rows.split_off(..2).is_some() {
        columns.iter_mut().for_each(|column| frame::put_value(column, frame::take_value(&mut rows).flatten()));
        count += 1;
    }
    let arrays = columns.into_iter().zip(&layout.columns).map(|(mut array, shape)| {
        let mut header = &mut array[..HEADER];
        // One dimension, perhaps NULLs, the type, the length and the first subscript.
        [1, 1, shape.carrier().element, count, 1].into_iter().for_each(|word| header.put_u32(word));
        Parameter { type_id: shape.carrier().array, binary: true, value: Some(array.freeze()) }
    });
    arrays.collect()
}
