//! A client's connection, as a stream of PostgreSQL's messages.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use howdah_common::error::{Diagnostic, SqlError, SqlResult, SqlState, field};
use howdah_common::frame::{self, backend, frontend};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// PostgreSQL's own limit.
const MAX_MESSAGE: usize = 1 << 30;
const READ_SIZE: usize = 4 << 10;
/// A buffer grows by at most this much ahead of the data, whatever length a message claims.
const MAX_READ_SIZE: usize = 256 << 10;
const WRITE_SIZE: usize = 32 << 10;
/// A buffer that has grown past this is not kept while the session is idle.
const KEPT_BUFFER: usize = 32 << 10;

pub trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Stream for T {}

pub struct Client {
    stream: Box<dyn Stream>,
    received: BytesMut,
    pub unsent: BytesMut,
    sent: usize,
    /// TLS may hold back some of what was written.
    is_flushed: bool,
    /// The session cannot go on.
    pub is_broken: bool,
    /// Rows are dropped, as `MOVE` does.
    pub is_muted: bool,
    /// The output from this position on may yet be retracted, so it waits although the buffer is full.
    pub held_from: Option<usize>,
}

pub struct Message {
    pub tag: u8,
    pub body: Bytes,
}

pub fn protocol_violation(message: impl Into<String>) -> SqlError {
    SqlError::raised(SqlState::PROTOCOL_VIOLATION, message)
}

pub fn truncated<E>(_: E) -> SqlError {
    protocol_violation("insufficient data left in message")
}

/// Takes a string that ends in NUL.
pub fn take_text(body: &mut Bytes) -> SqlResult<String> {
    let length = memchr::memchr(0, body).ok_or_else(|| protocol_violation("invalid string in message"))?;
    let text = std::str::from_utf8(&body[..length]).map(str::to_owned).map_err(|error| {
        let rest = &body[error.valid_up_to()..length];
        let claimed = match rest[0].leading_ones() {
            size @ 2..=4 => size as usize,
            _ => 1,
        };
        let bytes: Vec<_> = rest.iter().take(claimed).map(|byte| format!("0x{byte:02x}")).collect();
        let message = format!("invalid byte sequence for encoding \"UTF8\": {}", bytes.join(" "));
        SqlError::raised(SqlState::CHARACTER_NOT_IN_REPERTOIRE, message)
    })?;
    body.advance(length + 1);
    Ok(text)
}

impl Client {
    pub fn new(stream: Box<dyn Stream>) -> Self {
        Client {
            stream,
            received: BytesMut::new(),
            unsent: BytesMut::new(),
            sent: 0,
            is_flushed: true,
            is_broken: false,
            is_muted: false,
            held_from: None,
        }
    }

    /// It is safe to abandon.
    pub async fn read(&mut self, flushes: bool) -> SqlResult<Message> {
        let tag = self.peek(flushes).await?;
        let size = frame::declared_size(&self.received).unwrap_or_default();
        let mut body = self.received.split_to(size).freeze();
        body.advance(frame::HEADER);
        Ok(Message { tag, body })
    }

    /// Waits for the next message and returns its tag. With `flushes`, what is unsent goes before any waiting.
    pub async fn peek(&mut self, flushes: bool) -> SqlResult<u8> {
        while !self.is_broken {
            let missing = match frame::declared_size(&self.received) {
                Some(size) if !(frame::HEADER..=MAX_MESSAGE).contains(&size) => {
                    self.is_broken = true;
                    return Err(protocol_violation("invalid message length"));
                }
                Some(size) if size <= self.received.len() => return Ok(self.received[0]),
                size => size.unwrap_or(0).saturating_sub(self.received.len()),
            };
            if flushes {
                self.flush().await?;
            }
            if self.received.capacity() - self.received.len() < missing.max(READ_SIZE / 8) {
                self.received.reserve((16 * missing).clamp(READ_SIZE, MAX_READ_SIZE));
            }
            self.is_broken = !matches!(self.stream.read_buf(&mut self.received).await, Ok(1..));
        }
        Err(self.lose())
    }

    /// It is safe to abandon.
    pub async fn flush(&mut self) -> SqlResult<()> {
        while !self.unsent.is_empty() {
            self.is_flushed = false;
            let Ok(written @ 1..) = self.stream.write_buf(&mut self.unsent).await else { return Err(self.lose()) };
            self.sent += written;
        }
        if !self.is_flushed && self.stream.flush().await.is_err() {
            return Err(self.lose());
        }
        self.is_flushed = true;
        Ok(())
    }

    pub async fn flush_if_full(&mut self) -> SqlResult<()> {
        if self.unsent.len() < WRITE_SIZE || self.held_from.is_some() { Ok(()) } else { self.flush().await }
    }

    /// Passes on whole messages, and waits while the client is behind.
    pub async fn forward(&mut self, messages: &[u8]) -> SqlResult<()> {
        if !self.is_muted {
            self.unsent.put_slice(messages);
        }
        self.flush_if_full().await
    }

    /// Where the next message will stand in the output.
    pub fn position(&self) -> usize {
        self.sent + self.unsent.len()
    }

    /// Takes back the output from a position on, unless some of it has been sent.
    pub fn retract(&mut self, position: usize) -> Vec<u8> {
        let Some(kept) = position.checked_sub(self.sent).filter(|&kept| kept < self.unsent.len()) else {
            return Vec::new();
        };
        let retracted = self.unsent[kept..].to_vec();
        self.unsent.truncate(kept);
        retracted
    }

    pub fn shrink(&mut self) {
        for buffer in [&mut self.received, &mut self.unsent] {
            if buffer.is_empty() && buffer.try_reclaim(KEPT_BUFFER) {
                *buffer = BytesMut::new();
            }
        }
    }

    pub fn send_empty(&mut self, tag: u8) {
        frame::write(&mut self.unsent, tag, |_| {});
    }

    pub fn send_completion(&mut self, tag: &str) {
        frame::write(&mut self.unsent, backend::COMMAND_COMPLETE, |body| frame::put_cstr(body, tag));
    }

    pub fn send_error(&mut self, error: Diagnostic) {
        error.without(&[field::BEFORE_EXECUTION]).encode(backend::ERROR, &mut self.unsent);
    }

    pub fn warn(&mut self, state: SqlState, message: &str) {
        Diagnostic::new("WARNING", state.0, message).encode(backend::NOTICE, &mut self.unsent);
    }

    pub async fn start_copy_in(&mut self, is_binary: bool, columns: usize) -> SqlResult<()> {
        frame::write(&mut self.unsent, backend::COPY_IN, |body| {
            body.put_u8(is_binary.into());
            body.put_u16(columns as u16);
            (0..columns).for_each(|_| body.put_u16(is_binary.into()));
        });
        self.flush().await
    }

    /// Returns `None` at the end of the data.
    pub async fn read_copy_data(&mut self) -> SqlResult<Option<Bytes>> {
        loop {
            let Message { tag, mut body } = self.read(true).await?;
            match tag {
                frontend::COPY_DATA => return Ok(Some(body)),
                frontend::COPY_DONE => return Ok(None),
                frontend::COPY_FAIL => {
                    let message = format!("COPY from stdin failed: {}", take_text(&mut body)?);
                    return Err(SqlError::raised(SqlState::QUERY_CANCELED, message));
                }
                frontend::FLUSH | frontend::SYNC => {}
                _ => {
                    self.is_broken = true;
                    return Err(protocol_violation(format!(
                        "unexpected message type 0x{tag:02X} during COPY from stdin"
                    )));
                }
            }
        }
    }

    fn lose(&mut self) -> SqlError {
        self.is_broken = true;
        SqlError::raised(SqlState::CONNECTION_FAILURE, "connection to client lost")
    }
}
