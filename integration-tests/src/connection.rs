//! A small PostgreSQL client that keeps what drivers hide: command tags, column types and the transaction status.

use crate::{Answer, Column, Failure, PATIENCE};
use anyhow::{Context, bail};
use bytes::BytesMut;
use howdah_common::frame;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::backend::{DataRowBody, ErrorFields, Message};
use postgres_protocol::message::frontend;
use postgres_protocol::{IsNull, Oid};
use std::collections::HashMap;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio_postgres::Config;
use tokio_postgres::config::Host;
use tokio_postgres::fallible_iterator::FallibleIterator;
use tokio_postgres::types::Type;

const DEFAULT_PORT: u16 = 5432;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Simple,
    /// Parse, Bind, Describe, Execute and Sync, with results as text.
    Extended,
}

trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Stream for T {}

pub struct Connection {
    stream: Box<dyn Stream>,
    received: BytesMut,
    user_types: HashMap<Oid, String>,
    cancel_key: (i32, i32),
    /// How long the server may be silent.
    pub patience: Duration,
}

impl Connection {
    /// Logs in without TLS. A refusal is an error that holds a [`Failure`].
    pub async fn open(url: &str) -> anyhow::Result<Connection> {
        Connection::open_with(&url.parse()?).await
    }

    pub async fn open_with(config: &Config) -> anyhow::Result<Connection> {
        let port = config.get_ports().first().copied().unwrap_or(DEFAULT_PORT);
        let stream: Box<dyn Stream> = match config.get_hosts().first().context("no host")? {
            Host::Tcp(host) => Box::new(TcpStream::connect((host.as_str(), port)).await?),
            Host::Unix(directory) => Box::new(UnixStream::connect(directory.join(format!(".s.PGSQL.{port}"))).await?),
        };
        let mut connection = Connection {
            stream,
            received: BytesMut::new(),
            user_types: HashMap::new(),
            cancel_key: (0, 0),
            patience: PATIENCE,
        };
        connection.log_in(config).await?;
        Ok(connection)
    }

    async fn log_in(&mut self, config: &Config) -> anyhow::Result<()> {
        let given = [("user", config.get_user()), ("database", config.get_dbname()), ("options", config.get_options())];
        let mut reply = BytesMut::new();
        frontend::startup_message(given.into_iter().filter_map(|(name, value)| Some((name, value?))), &mut reply)?;
        let mut scram = ScramSha256::new(config.get_password().unwrap_or_default(), ChannelBinding::unsupported());
        loop {
            self.send(&reply.split()).await?;
            match self.receive().await? {
                Message::AuthenticationSasl(_) => {
                    frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), &mut reply)?
                }
                Message::AuthenticationSaslContinue(body) => {
                    scram.update(body.data())?;
                    frontend::sasl_response(scram.message(), &mut reply)?;
                }
                Message::AuthenticationSaslFinal(body) => scram.finish(body.data())?,
                Message::ErrorResponse(body) => bail!(failure(body.fields())?),
                Message::BackendKeyData(body) => self.cancel_key = (body.process_id(), body.secret_key()),
                Message::ReadyForQuery(_) => return Ok(()),
                _ => {}
            }
        }
    }

    /// Sends messages made with `postgres_protocol::message::frontend`, or any other bytes.
    pub async fn send(&mut self, bytes: &[u8]) -> anyhow::Result<()> {
        Ok(self.stream.write_all(bytes).await?)
    }

    /// The process id and the secret that a cancel request must name.
    pub fn cancel_key(&self) -> (i32, i32) {
        self.cancel_key
    }

    pub async fn receive(&mut self) -> anyhow::Result<Message> {
        Message::parse(&mut self.receive_frame().await?)?.context("the message is cut short")
    }

    /// The next message as it was sent.
    pub async fn receive_frame(&mut self) -> anyhow::Result<BytesMut> {
        loop {
            if let Some(size) = frame::declared_size(&self.received).filter(|&size| size <= self.received.len()) {
                return Ok(self.received.split_to(size));
            }
            self.received.reserve(16 << 10);
            let read = tokio::time::timeout(self.patience, self.stream.read_buf(&mut self.received)).await;
            anyhow::ensure!(read.context("the server says nothing")?? > 0, "the server closed the connection");
        }
    }

    /// Runs `sql`. The server's error is part of the answer; only a broken connection is an `Err`.
    pub async fn ask(&mut self, sql: &str, protocol: Protocol) -> anyhow::Result<Answer> {
        let (mut answer, types) = self.exchange(sql, protocol).await?;
        if answer.error.is_none() {
            for (column, oid) in answer.columns.iter_mut().zip(types) {
                column.type_name = self.type_name(oid).await?;
            }
        }
        Ok(answer)
    }

    /// Runs one or more statements. The server's error is an `Err` that holds a [`Failure`].
    pub async fn try_execute(&mut self, sql: &str) -> anyhow::Result<Answer> {
        let mut answer = self.ask(sql, Protocol::Simple).await?;
        answer.error.take().map_or(Ok(answer), |failure| Err(failure.into()))
    }

    /// Runs one or more statements that must succeed.
    pub async fn execute(&mut self, sql: &str) -> Answer {
        self.try_execute(sql).await.unwrap_or_else(|error| panic!("{sql}\n{error:#}"))
    }

    /// The one row that `sql` must return, with `|` between its values.
    pub async fn value(&mut self, sql: &str) -> String {
        let [line] = self.execute(sql).await.lines().try_into().unwrap_or_else(|rows| panic!("{sql}\ngave {rows:?}"));
        line
    }

    /// The error that `sql` must raise.
    pub async fn error(&mut self, sql: &str) -> Failure {
        let answer = self.ask(sql, Protocol::Simple).await.unwrap_or_else(|error| panic!("{sql}\n{error:#}"));
        answer.error.unwrap_or_else(|| panic!("{sql}\nshould have failed, but gave {:?}", answer.tags))
    }

    /// Runs a `COPY FROM STDIN` and, if the server asks for data, sends each of `chunks` as a message.
    /// A server that asks has `CopyInResponse` among the answer's tags.
    pub async fn copy_in<'a>(&mut self, sql: &str, chunks: impl Iterator<Item = &'a [u8]>) -> anyhow::Result<Answer> {
        let mut data = BytesMut::new();
        for chunk in chunks {
            frontend::CopyData::new(chunk)?.write(&mut data);
        }
        frontend::copy_done(&mut data);
        self.send(&request(sql, Protocol::Simple)?).await?;
        Ok(self.read_answer(Some(&data)).await?.0)
    }

    async fn exchange(&mut self, sql: &str, protocol: Protocol) -> anyhow::Result<(Answer, Vec<Oid>)> {
        self.send(&request(sql, protocol)?).await?;
        self.read_answer(None).await
    }

    async fn read_answer(&mut self, copy_data: Option<&[u8]>) -> anyhow::Result<(Answer, Vec<Oid>)> {
        let (mut answer, mut types) = (Answer::default(), Vec::new());
        loop {
            let received = self.receive().await;
            match received.with_context(|| answer.error.as_ref().map_or("no answer".into(), Failure::to_string))? {
                Message::RowDescription(body) => {
                    let fields: Vec<_> = body.fields().collect()?;
                    types = fields.iter().map(|field| field.type_oid()).collect();
                    let columns = fields.iter().map(|field| Column {
                        name: field.name().to_owned(),
                        type_name: String::new(),
                        type_modifier: field.type_modifier(),
                    });
                    answer.columns = columns.collect();
                }
                Message::DataRow(body) => answer.rows.push(row(&body)?),
                Message::CopyData(body) => answer.rows.push(vec![Some(text(body.data()))]),
                Message::CommandComplete(body) => answer.tags.push(body.tag()?.to_owned()),
                Message::ErrorResponse(body) => answer.error = Some(failure(body.fields())?),
                Message::NoticeResponse(body) => answer.notices.push(failure(body.fields())?.message),
                Message::CopyInResponse(_) => {
                    answer.tags.push("CopyInResponse".into());
                    self.send(copy_data.context("use `copy_in` for COPY FROM STDIN")?).await?;
                }
                Message::ReadyForQuery(body) => {
                    answer.transaction_status = body.status().into();
                    return Ok((answer, types));
                }
                _ => {}
            }
        }
    }

    /// Asks on this connection, because the type may not be committed yet.
    async fn type_name(&mut self, oid: Oid) -> anyhow::Result<String> {
        if let Some(built_in) = Type::from_oid(oid) {
            return Ok(built_in.name().to_owned());
        }
        if !self.user_types.contains_key(&oid) {
            let sql = format!("SELECT typname FROM pg_catalog.pg_type WHERE oid = {oid}");
            let name = self.exchange(&sql, Protocol::Simple).await?.0.lines().pop();
            self.user_types.insert(oid, name.unwrap_or_else(|| format!("unknown type {oid}")));
        }
        Ok(self.user_types[&oid].clone())
    }
}

fn request(sql: &str, protocol: Protocol) -> anyhow::Result<BytesMut> {
    let mut bytes = BytesMut::new();
    match protocol {
        Protocol::Simple => frontend::query(sql, &mut bytes)?,
        Protocol::Extended => {
            frontend::parse("", sql, [], &mut bytes)?;
            frontend::bind("", "", [], [(); 0], |(), _| Ok(IsNull::Yes), [], &mut bytes).ok().context("cannot bind")?;
            frontend::describe(b'P', "", &mut bytes)?;
            frontend::execute("", 0, &mut bytes)?;
            frontend::sync(&mut bytes);
        }
    }
    Ok(bytes)
}

fn row(body: &DataRowBody) -> std::io::Result<crate::Row> {
    body.ranges().map(|range| Ok(range.map(|range| text(&body.buffer()[range])))).collect()
}

fn failure(mut fields: ErrorFields<'_>) -> std::io::Result<Failure> {
    let mut failure = Failure::default();
    while let Some(field) = fields.next()? {
        let value = text(field.value_bytes());
        match field.type_() {
            b'C' => failure.code = value,
            b'M' => failure.message = value,
            b'D' => failure.detail = Some(value),
            b'H' => failure.hint = Some(value),
            b'W' => failure.context = Some(value),
            b'n' => failure.constraint = Some(value),
            _ => {}
        }
    }
    Ok(failure)
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
