//! Writes gRPC requests as messages of PostgreSQL's protocol.

use bytes::{BufMut, BytesMut};
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::frame::{self, frontend};
use howdah_proto::query::{Format, Statement, Value, value};

pub const TEXT: u16 = 0;
pub const BINARY: u16 = 1;
/// Only the unnamed statement and portal are used, so a request leaves nothing behind in its session.
const UNNAMED: u8 = 0;

pub fn execute(statement: &Statement) -> SqlResult<BytesMut> {
    let mut out = parse(&statement.sql, &statement.parameter_types)?;
    let count = count(&statement.parameters)?;
    frame::write(&mut out, frontend::BIND, |body| {
        body.put_slice(&[UNNAMED, UNNAMED]);
        body.put_u16(count);
        statement.parameters.iter().for_each(|parameter| body.put_u16(format_and_bytes(parameter).0));
        body.put_u16(count);
        statement.parameters.iter().for_each(|parameter| frame::put_value(body, format_and_bytes(parameter).1));
        body.put_u16(1);
        body.put_u16(if statement.result_format() == Format::Binary { BINARY } else { TEXT });
    });
    frame::write(&mut out, frontend::DESCRIBE, |body| body.put_slice(&[b'P', UNNAMED]));
    frame::write(&mut out, frontend::EXECUTE, |body| {
        body.put_u8(UNNAMED);
        body.put_u32(0);
    });
    sync(&mut out);
    Ok(out)
}

pub fn describe(sql: &str) -> SqlResult<BytesMut> {
    let mut out = parse(sql, &[])?;
    frame::write(&mut out, frontend::DESCRIBE, |body| body.put_slice(&[b'S', UNNAMED]));
    sync(&mut out);
    Ok(out)
}

pub fn script(sql: &str) -> SqlResult<BytesMut> {
    refuse_zero_byte(sql)?;
    let mut out = BytesMut::new();
    frame::write(&mut out, frontend::QUERY, |body| frame::put_cstr(body, sql));
    Ok(out)
}

pub fn sync(out: &mut BytesMut) {
    frame::write(out, frontend::SYNC, |_| {});
}

fn parse(sql: &str, types: &[u32]) -> SqlResult<BytesMut> {
    refuse_zero_byte(sql)?;
    let count = count(types)?;
    let mut out = BytesMut::new();
    frame::write(&mut out, frontend::PARSE, |body| {
        body.put_u8(UNNAMED);
        frame::put_cstr(body, sql);
        body.put_u16(count);
        types.iter().for_each(|&oid| body.put_u32(oid));
    });
    Ok(out)
}

fn format_and_bytes(value: &Value) -> (u16, Option<&[u8]>) {
    match &value.format {
        Some(value::Format::Text(text)) => (TEXT, Some(text.as_bytes())),
        Some(value::Format::Binary(bytes)) => (BINARY, Some(bytes)),
        None => (BINARY, None),
    }
}

fn count<T>(parameters: &[T]) -> SqlResult<u16> {
    u16::try_from(parameters.len())
        .map_err(|_| SqlError::raised(SqlState::PROGRAM_LIMIT_EXCEEDED, "a statement takes at most 65535 parameters"))
}

/// It would end the statement early.
fn refuse_zero_byte(sql: &str) -> SqlResult<()> {
    if sql.contains('\0') {
        let message = "invalid byte sequence for encoding \"UTF8\": 0x00";
        return Err(SqlError::raised(SqlState::CHARACTER_NOT_IN_REPERTOIRE, message));
    }
    Ok(())
}
