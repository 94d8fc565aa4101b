//! PostgreSQL's message framing. Rows stay in this encoding from a shard to the client.

use bytes::{BufMut, BytesMut};

/// A tag byte and a length.
pub const HEADER: usize = 5;

/// The tags of messages that a server sends.
pub mod backend {
    pub const PARSE_COMPLETE: u8 = b'1';
    pub const BIND_COMPLETE: u8 = b'2';
    pub const CLOSE_COMPLETE: u8 = b'3';
    pub const NOTIFICATION: u8 = b'A';
    pub const COMMAND_COMPLETE: u8 = b'C';
    pub const DATA_ROW: u8 = b'D';
    pub const ERROR: u8 = b'E';
    pub const COPY_IN: u8 = b'G';
    pub const COPY_OUT: u8 = b'H';
    pub const EMPTY_QUERY: u8 = b'I';
    pub const BACKEND_KEY: u8 = b'K';
    pub const NOTICE: u8 = b'N';
    pub const AUTHENTICATION: u8 = b'R';
    pub const PARAMETER_STATUS: u8 = b'S';
    pub const ROW_DESCRIPTION: u8 = b'T';
    pub const READY: u8 = b'Z';
    pub const COPY_DONE: u8 = b'c';
    pub const COPY_DATA: u8 = b'd';
    pub const NO_DATA: u8 = b'n';
    pub const PORTAL_SUSPENDED: u8 = b's';
    pub const PARAMETER_DESCRIPTION: u8 = b't';
}

/// The tags of messages that a client sends.
pub mod frontend {
    pub const BIND: u8 = b'B';
    pub const CLOSE: u8 = b'C';
    pub const DESCRIBE: u8 = b'D';
    pub const EXECUTE: u8 = b'E';
    pub const FUNCTION_CALL: u8 = b'F';
    pub const FLUSH: u8 = b'H';
    pub const PARSE: u8 = b'P';
    pub const QUERY: u8 = b'Q';
    pub const SYNC: u8 = b'S';
    pub const TERMINATE: u8 = b'X';
    pub const COPY_DONE: u8 = b'c';
    pub const COPY_DATA: u8 = b'd';
    pub const COPY_FAIL: u8 = b'f';
}

/// One whole message, header included.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a>(pub &'a [u8]);

impl<'a> Frame<'a> {
    pub fn tag(self) -> u8 {
        self.0[0]
    }

    pub fn body(self) -> &'a [u8] {
        &self.0[HEADER..]
    }
}

/// The size that the message at the start of `bytes` declares, header included, once its header has arrived.
pub fn declared_size(bytes: &[u8]) -> Option<usize> {
    let length = bytes.get(1..HEADER)?.try_into().ok()?;
    Some(u32::from_be_bytes(length) as usize + 1)
}

/// The whole messages at the start of `bytes`.
pub fn frames(mut bytes: &[u8]) -> impl Iterator<Item = Frame<'_>> {
    std::iter::from_fn(move || {
        let size = declared_size(bytes).filter(|&size| size >= HEADER)?;
        bytes.split_off(..size).map(Frame)
    })
}

/// Appends a message whose body `fill` writes.
pub fn write(out: &mut BytesMut, tag: u8, fill: impl FnOnce(&mut BytesMut)) {
    out.put_u8(tag);
    let start = out.len();
    out.put_u32(0);
    fill(out);
    let length = (out.len() - start) as u32;
    out[start..start + 4].copy_from_slice(&length.to_be_bytes());
}

pub fn put_cstr(out: &mut BytesMut, text: &str) {
    out.put_slice(text.as_bytes());
    out.put_u8(0);
}

/// Appends a value as rows, parameters and arrays hold it: a length, or -1 for NULL, and the bytes.
pub fn put_value(out: &mut BytesMut, value: Option<&[u8]>) {
    out.put_i32(value.map_or(-1, |bytes| bytes.len() as i32));
    out.put_slice(value.unwrap_or_default());
}

/// Takes a value that [`put_value`] wrote off the front of `bytes`. The outer `None` means that it is cut short.
pub fn take_value<'a>(bytes: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    let length = i32::from_be_bytes(bytes.split_off(..4)?.try_into().ok()?);
    match usize::try_from(length) {
        Ok(length) => bytes.split_off(..length).map(Some),
        Err(_) => Some(None),
    }
}

/// The values of a `DataRow`'s body.
pub fn row_values(body: &[u8]) -> impl Iterator<Item = Option<&[u8]>> {
    let mut rest = body.get(2..).unwrap_or_default();
    std::iter::from_fn(move || take_value(&mut rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_reads_back_and_a_cut_frame_is_left_alone() {
        let mut out = BytesMut::new();
        write(&mut out, backend::DATA_ROW, |body| {
            body.put_u16(2);
            put_value(body, Some(b"one"));
            put_value(body, None);
        });
        out.put_slice(b"D\0\0\0\x09ab");
        let whole: Vec<_> = frames(&out).collect();
        assert_eq!(whole.len(), 1);
        assert_eq!(row_values(whole[0].body()).collect::<Vec<_>>(), [Some(&b"one"[..]), None]);
    }
}
