//! Rows, and the stream that they arrive on.

use crate::session::Call;
use crate::type_cache::{self, TypeCache};
use crate::{Error, Result};
use futures::Stream;
use howdah_proto::query::reply::Kind as ReplyKind;
use howdah_proto::query::{self as proto, value};
use postgres_types::{FromSql, Type, WrongType};
use std::fmt::Debug;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

#[derive(Clone, Debug, PartialEq)]
pub struct Column {
    pub name: String,
    pub data_type: Type,
}

/// A column's name, or its position from 0.
pub trait ColumnIndex: Debug {
    fn position(&self, columns: &[Column]) -> Option<usize>;
}

impl ColumnIndex for usize {
    fn position(&self, columns: &[Column]) -> Option<usize> {
        (*self < columns.len()).then_some(*self)
    }
}

impl ColumnIndex for &str {
    fn position(&self, columns: &[Column]) -> Option<usize> {
        columns.iter().position(|column| column.name == *self)
    }
}

#[derive(Clone, Debug)]
pub struct Row {
    columns: Arc<[Column]>,
    values: Vec<proto::Value>,
}

impl Row {
    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    /// Reads a column. Ask for an `Option` where it may be NULL.
    pub fn get<'a, T: FromSql<'a>>(&'a self, index: impl ColumnIndex) -> Result<T> {
        let missing = || Error::NoSuchColumn(format!("{index:?}"));
        let position = index.position(&self.columns).ok_or_else(missing)?;
        let Column { name, data_type } = &self.columns[position];
        let decoded = match &self.values.get(position).ok_or_else(missing)?.format {
            _ if !T::accepts(data_type) => Err(WrongType::new::<T>(data_type.clone()).into()),
            Some(value::Format::Binary(bytes)) => T::from_sql(data_type, bytes),
            Some(value::Format::Text(_)) => Err("the value arrived as text".into()),
            None => T::from_sql_null(data_type),
        };
        decoded.map_err(|cause| Error::Column { name: name.clone(), cause })
    }
}

/// The rows of one statement, which the cluster produces only as fast as they are read.
///
/// The statement has succeeded only when the stream ends without an error.
pub struct RowStream<'a> {
    /// `None` once the stream has ended.
    call: Option<Call<'a>>,
    types: &'a TypeCache,
    columns: Arc<[Column]>,
    batch: std::vec::IntoIter<proto::Row>,
    tag: Option<String>,
}

impl<'a> RowStream<'a> {
    pub(crate) fn new(call: Call<'a>, types: &'a TypeCache) -> Self {
        RowStream { call: Some(call), types, columns: Arc::default(), batch: Default::default(), tag: None }
    }

    /// The command tag, such as `UPDATE 3`, once the stream has ended.
    pub fn tag(&self) -> Option<&str> {
        self.tag.as_deref()
    }

    fn column(&self, column: proto::Column) -> Column {
        let data_type = self.types.get(column.r#type).unwrap_or_else(|| type_cache::unnamed(column.r#type));
        Column { name: column.name, data_type }
    }
}

impl Stream for RowStream<'_> {
    type Item = Result<Row>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        loop {
            if let Some(row) = self.batch.next() {
                return Poll::Ready(Some(Ok(Row { columns: self.columns.clone(), values: row.values })));
            }
            let Some(call) = &mut self.call else { return Poll::Ready(None) };
            match ready!(call.poll_next(context)) {
                Ok(Some(ReplyKind::Rows(batch))) => self.batch = batch.rows.into_iter(),
                Ok(Some(ReplyKind::Columns(described))) => {
                    self.columns = described.columns.into_iter().map(|column| self.column(column)).collect();
                }
                Ok(Some(ReplyKind::Completed(tag))) => self.tag = Some(tag),
                Ok(Some(_)) => {}
                Ok(None) => self.call = None,
                Err(error) => {
                    (self.call, self.tag) = (None, None);
                    return Poll::Ready(Some(Err(error)));
                }
            }
        }
    }
}
