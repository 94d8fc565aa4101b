//! A connection in PostgreSQL's logical replication mode, which takes both SQL and replication commands.

use super::{OPTIONS, Setback};
use crate::Worker;
use crate::postgres::admin;
use crate::postgres::connection::{Connection, ConnectionError};
use bytes::{BufMut, Bytes};
use howdah_common::error::Diagnostic;
use howdah_common::frame::{self, backend, frontend};
use tokio_postgres::types::PgLsn;

const READ_SIZE: usize = 256 << 10;

pub struct Walsender(Connection);

impl Walsender {
    pub async fn open(worker: &Worker, database: &str) -> Result<Self, Setback> {
        let (login, options) = (format!("{database}\0postgres"), format!("{} {OPTIONS}", admin::OPTIONS));
        let parameters = [("replication", "database"), ("options", &options)];
        Ok(Walsender(Connection::open_with(worker.pool.socket_path(), login.as_bytes(), &parameters).await?))
    }

    pub fn send(&mut self, command: &str) {
        frame::write(&mut self.0.unsent, frontend::QUERY, |body| frame::put_cstr(body, command));
    }

    /// Returns the values of its rows.
    pub async fn run(&mut self, command: &str) -> Result<Vec<String>, Setback> {
        self.send(command);
        let mut values = Vec::new();
        while let Some(row) = self.next().await? {
            values.extend(frame::row_values(&row).map(|it| String::from_utf8_lossy(it.unwrap_or_default()).into()));
        }
        Ok(values)
    }

    /// Makes a slot, and begins a transaction that sees just the commits before the position that it returns.
    pub async fn begin_at_new_slot(&mut self, slot: &str, is_temporary: bool) -> Result<u64, Setback> {
        self.run("BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY").await?;
        let lifetime = if is_temporary { "TEMPORARY" } else { "" };
        let made =
            self.run(&format!("CREATE_REPLICATION_SLOT {slot} {lifetime} LOGICAL pgoutput (SNAPSHOT 'use')")).await?;
        let position = made.get(1).and_then(|position| position.parse::<PgLsn>().ok());
        position.map(u64::from).ok_or_else(|| Setback::unreadable("a slot's position"))
    }

    /// Lets PostgreSQL drop the log before this.
    pub fn confirm(&mut self, position: u64) {
        frame::write(&mut self.0.unsent, frontend::COPY_DATA, |body| {
            body.put_u8(b'r');
            // Written, flushed and applied; then a time, and no request for an answer.
            [position, position, position, 0].into_iter().for_each(|number| body.put_u64(number));
            body.put_u8(0);
        });
    }

    /// The body of the command's next row or piece of `COPY` data. It is safe to abandon.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Setback> {
        loop {
            while let Some(size) = frame::declared_size(&self.0.received).filter(|&size| size <= self.0.received.len())
            {
                let mut header = self.0.received.split_to(size);
                let body = header.split_off(frame::HEADER).freeze();
                match header[0] {
                    backend::DATA_ROW | backend::COPY_DATA => return Ok(Some(body)),
                    backend::READY => return Ok(None),
                    backend::ERROR => return Err(ConnectionError::Postgres(Diagnostic::parse(&body)).into()),
                    _ => {}
                }
            }
            if self.0.received.capacity() - self.0.received.len() < READ_SIZE / 4 {
                self.0.received.reserve(READ_SIZE);
            }
            self.0.exchange(true).await.map_err(ConnectionError::Io)?;
        }
    }
}
