//! Reads the messages of a logical replication stream in version 1 of `pgoutput`'s protocol.

use bytes::Buf;
use howdah_proto::sync::{Change, Row, Value};

#[derive(Debug, PartialEq)]
pub enum Message {
    /// With the position of its commit record.
    Begin(u64),
    /// With the position after that.
    Commit(u64),
    /// The log has been read this far.
    Progress(u64),
    Table {
        id: u32,
        columns: Vec<String>,
    },
    Change(Change),
    Truncate,
    Other,
}

/// `None` if it is malformed.
pub fn message(mut data: &[u8]) -> Option<Message> {
    let data = &mut data;
    if data.try_get_u8().ok()? == b'k' {
        return data.try_get_u64().ok().map(Message::Progress);
    }
    // Two positions and a time.
    data.split_off(..24)?;
    Some(match data.try_get_u8().ok()? {
        b'B' => Message::Begin(data.try_get_u64().ok()?),
        b'C' => Message::Commit(data.get(9..)?.try_get_u64().ok()?),
        b'R' => table(data)?,
        kind @ (b'I' | b'U' | b'D') => Message::Change(change(kind, data)?),
        b'T' => Message::Truncate,
        _ => Message::Other,
    })
}

fn table(data: &mut &[u8]) -> Option<Message> {
    let id = data.try_get_u32().ok()?;
    let (_schema, _name, _identity) = (name(data)?, name(data)?, data.try_get_u8().ok()?);
    let count = data.try_get_u16().ok()?;
    let column = |_| {
        let (_flags, name, _type) = (data.try_get_u8().ok()?, name(data)?, data.try_get_u64().ok()?);
        Some(name)
    };
    Some(Message::Table { id, columns: (0..count).map(column).collect::<Option<_>>()? })
}

fn change(kind: u8, data: &mut &[u8]) -> Option<Change> {
    let mut change = Change { table: data.try_get_u32().ok()?, old: None, new: None };
    while let Ok(part) = data.try_get_u8() {
        *(if part == b'N' { &mut change.new } else { &mut change.old }) = Some(row(data)?);
    }
    // The log leaves out the old key of an update that kept it.
    if kind == b'U' && change.old.is_none() {
        change.old = Some(Row::default());
    }
    Some(change)
}

fn row(data: &mut &[u8]) -> Option<Row> {
    let count = data.try_get_u16().ok()?;
    let value = |_| match data.try_get_u8().ok()? {
        b't' => {
            let length = data.try_get_u32().ok()? as usize;
            Some(Value { text: Some(str::from_utf8(data.split_off(..length)?).ok()?.into()), is_unchanged: false })
        }
        kind => Some(Value { text: None, is_unchanged: kind == b'u' }),
    };
    Some(Row { values: (0..count).map(value).collect::<Option<_>>()? })
}

fn name(data: &mut &[u8]) -> Option<String> {
    let length = data.iter().position(|&byte| byte == 0)?;
    Some(str::from_utf8(&data.split_off(..=length)?[..length]).ok()?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_update_keeps_its_unchanged_value_and_no_prefix_of_it_panics() {
        let mut data = [b"w".as_slice(), &[0; 24]].concat();
        data.extend(b"U\0\0\0\x07N\0\x03t\0\0\0\x0242nu");
        let value = |text: Option<&str>, is_unchanged| Value { text: text.map(Into::into), is_unchanged };
        let values = vec![value(Some("42"), false), value(None, false), value(None, true)];
        let update = Change { table: 7, old: Some(Row::default()), new: Some(Row { values }) };
        assert_eq!(message(&data), Some(Message::Change(update.clone())));
        for length in 0..data.len() {
            assert_ne!(message(&data[..length]), Some(Message::Change(update.clone())));
        }
    }
}
