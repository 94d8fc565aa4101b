//! Reads messages of PostgreSQL's protocol as gRPC replies. `None` means that a message is cut short.

use super::requests::BINARY;
use bytes::{Buf, Bytes};
use howdah_common::error::{Diagnostic, field};
use howdah_common::frame;
use howdah_proto::query::{self as proto, Column, Columns, Notification, ParameterTypes, Row, Value, value};

const BYTEA: u32 = 17;

/// Also says whether the rows that follow are binary.
pub fn columns(mut body: Bytes) -> Option<(Columns, bool)> {
    let mut columns = Vec::new();
    let mut is_binary = false;
    for _ in 0..body.try_get_u16().ok()? {
        let name = take_text(&mut body)?;
        let (_table, _number) = (body.try_get_u32().ok()?, body.try_get_u16().ok()?);
        let (data_type, _size) = (body.try_get_u32().ok()?, body.try_get_i16().ok()?);
        columns.push(Column { name, r#type: data_type, type_modifier: body.try_get_i32().ok()? });
        is_binary = body.try_get_u16().ok()? == BINARY;
    }
    Some((Columns { columns }, is_binary))
}

/// Text that a changed `client_encoding` has made something other than UTF-8 is passed on as bytes.
pub fn row(body: &Bytes, is_binary: bool) -> Row {
    let format = |bytes| match (!is_binary).then(|| str::from_utf8(bytes)) {
        Some(Ok(text)) => value::Format::Text(text.into()),
        _ => value::Format::Binary(body.slice_ref(bytes)),
    };
    Row { values: frame::row_values(body).map(|bytes| Value { format: bytes.map(format) }).collect() }
}

/// The output of `COPY … TO STDOUT` is given as rows of one `bytea`.
pub fn copy_columns() -> Columns {
    Columns { columns: vec![Column { name: "data".into(), r#type: BYTEA, type_modifier: -1 }] }
}

pub fn copy_row(data: Bytes) -> Row {
    Row { values: vec![Value { format: Some(value::Format::Binary(data)) }] }
}

pub fn parameter_types(mut body: Bytes) -> Option<ParameterTypes> {
    let count = body.try_get_u16().ok()?;
    Some(ParameterTypes { types: (0..count).map(|_| body.try_get_u32().ok()).collect::<Option<_>>()? })
}

pub fn notification(mut body: Bytes) -> Option<Notification> {
    let _sender = body.try_get_i32().ok()?;
    Some(Notification { channel: take_text(&mut body)?, payload: take_text(&mut body)? })
}

pub fn diagnostic(fields: &Diagnostic) -> proto::Diagnostic {
    let text = |code| fields.get(code).map(str::to_owned);
    let number = |code| fields.get(code).and_then(|text| text.parse().ok());
    proto::Diagnostic {
        severity: text(field::SEVERITY_UNTRANSLATED).unwrap_or_default(),
        sqlstate: fields.code().into(),
        message: fields.message().into(),
        detail: text(field::DETAIL),
        hint: text(field::HINT),
        position: number(field::POSITION),
        internal_position: number(field::INTERNAL_POSITION),
        internal_query: text(field::INTERNAL_QUERY),
        context: text(field::CONTEXT),
        schema: text(field::SCHEMA),
        table: text(field::TABLE),
        column: text(field::COLUMN),
        data_type: text(field::DATA_TYPE),
        constraint: text(field::CONSTRAINT),
        file: text(field::FILE),
        line: number(field::LINE),
        routine: text(field::ROUTINE),
    }
}

pub fn take_text(body: &mut Bytes) -> Option<String> {
    let end = memchr::memchr(0, body)?;
    Some(String::from_utf8_lossy(&body.split_to(end + 1)[..end]).into_owned())
}
