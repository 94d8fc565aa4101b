//! One connection to PostgreSQL, logged in as a client's role. It moves bytes and decodes no row.

use super::script::{PreparedStatements, Script};
use super::settings::AppliedSettings;
use bytes::{Buf, Bytes, BytesMut};
use howdah_common::error::Diagnostic;
use howdah_common::frame::{self, backend};
use postgres_protocol::message::frontend;
use std::io;
use std::path::Path;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

const READ_SIZE: usize = 16 << 10;
/// A buffer that a large row has grown past this is not kept.
const KEPT_BUFFER: usize = 256 << 10;
const IDLE: u8 = b'I';
const IN_TRANSACTION: u8 = b'T';

pub struct Connection {
    socket: UnixStream,
    /// `database NUL role`.
    pub login: Bytes,
    pub process_id: i32,
    cancel_key: i32,
    pub received: BytesMut,
    pub unsent: BytesMut,
    /// From the last `ReadyForQuery`.
    pub status: u8,
    pub statements: PreparedStatements,
    pub settings: AppliedSettings,
    /// What its session drew from sequences on connections that were taken from it.
    pub earlier_draws: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectionError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Postgres(Diagnostic),
}

/// Splits a login into its database and role.
pub fn split_login(login: &[u8]) -> (&str, &str) {
    std::str::from_utf8(login).unwrap_or_default().split_once('\0').unwrap_or_default()
}

impl Connection {
    pub async fn open(socket_path: &Path, login: &[u8]) -> Result<Self, ConnectionError> {
        Connection::open_with(socket_path, login, &[]).await
    }

    /// With more parameters in its start-up packet.
    pub async fn open_with(socket_path: &Path, login: &[u8], more: &[(&str, &str)]) -> Result<Self, ConnectionError> {
        let mut connection = Connection {
            socket: UnixStream::connect(socket_path).await?,
            login: Bytes::copy_from_slice(login),
            process_id: 0,
            cancel_key: 0,
            received: BytesMut::new(),
            unsent: BytesMut::new(),
            status: IDLE,
            statements: PreparedStatements::default(),
            settings: AppliedSettings::default(),
            earlier_draws: None,
        };
        let (database, role) = split_login(login);
        let fixed = [("client_encoding", "UTF8"), ("synchronous_commit", "on")];
        let parameters = [("user", role), ("database", database)].into_iter().chain(fixed).chain(more.iter().copied());
        frontend::startup_message(parameters, &mut connection.unsent)?;
        loop {
            connection.exchange(true).await?;
            for message in frame::frames(&connection.received) {
                let mut body = message.body();
                match message.tag() {
                    backend::ERROR => return Err(ConnectionError::Postgres(Diagnostic::parse(body))),
                    backend::AUTHENTICATION if body != [0; 4] => {
                        return Err(io::Error::other("PostgreSQL asks for a password on its private socket").into());
                    }
                    backend::BACKEND_KEY if body.len() == 8 => {
                        (connection.process_id, connection.cancel_key) = (body.get_i32(), body.get_i32());
                    }
                    _ => {}
                }
            }
            if frame::frames(&connection.received).any(|message| message.tag() == backend::READY) {
                connection.received.clear();
                // It stops `idle_session_timeout`, as after every script.
                Script::default().flush(&mut connection);
                connection.socket.write_all_buf(&mut connection.unsent).await?;
                return Ok(connection);
            }
        }
    }

    pub fn is_idle(&self) -> bool {
        self.status == IDLE
    }

    /// In a transaction that has not failed.
    pub fn can_commit(&self) -> bool {
        self.status == IN_TRANSACTION
    }

    /// Whether PostgreSQL has left a waiting connection alone, rather than ended it.
    pub fn is_sound(&mut self) -> bool {
        // After another backend's crash the last words are only a warning, and the end comes behind it.
        loop {
            self.received.reserve(READ_SIZE);
            match self.socket.try_read_buf(&mut self.received) {
                Ok(0) => return false,
                Ok(_) => {}
                Err(error) => {
                    let has_failed = frame::frames(&self.received).any(|message| message.tag() == backend::ERROR);
                    return error.kind() == io::ErrorKind::WouldBlock && !has_failed;
                }
            }
        }
    }

    pub fn shrink(&mut self) {
        for buffer in [&mut self.received, &mut self.unsent] {
            if buffer.is_empty() && buffer.try_reclaim(KEPT_BUFFER) {
                *buffer = BytesMut::new();
            }
        }
    }

    /// Writes or reads some bytes. Doing both at once keeps a large input and its notices from blocking each other.
    /// It is safe to abandon.
    pub async fn exchange(&mut self, may_read: bool) -> io::Result<()> {
        self.received.reserve(READ_SIZE);
        let (mut reader, mut writer) = self.socket.split();
        let moved = tokio::select! {
            biased;
            written = writer.write_buf(&mut self.unsent), if !self.unsent.is_empty() => written?,
            read = reader.read_buf(&mut self.received), if may_read => read?,
            else => std::future::pending().await,
        };
        if moved == 0 { Err(io::Error::other("PostgreSQL closed the connection")) } else { Ok(()) }
    }

    /// Runs the worker's own statements to their end. Returns their output.
    pub async fn run(&mut self, mut script: Script) -> Result<Bytes, ConnectionError> {
        script.sync(self);
        while !script.is_finished() {
            self.exchange(true).await?;
            script.absorb(self)?;
        }
        let output = script.take_output();
        let error = frame::frames(&output).find(|message| message.tag() == backend::ERROR);
        let error = error.map(|error| ConnectionError::Postgres(Diagnostic::parse(error.body())));
        error.map_or(Ok(output), Err)
    }

    pub async fn run_sql(&mut self, sql: &str) -> Result<Bytes, ConnectionError> {
        let mut script = Script::default();
        script.push_sql(self, sql, &[]);
        self.run(script).await
    }

    /// Returns once PostgreSQL has signalled the backend, so the cancel cannot strike a later statement.
    pub async fn cancel(&self, socket_path: &Path) -> io::Result<()> {
        let mut request = BytesMut::new();
        frontend::cancel_request(self.process_id, self.cancel_key, &mut request);
        let mut socket = UnixStream::connect(socket_path).await?;
        socket.write_all(&request).await?;
        socket.read_to_end(&mut Vec::new()).await.map(drop)
    }
}
