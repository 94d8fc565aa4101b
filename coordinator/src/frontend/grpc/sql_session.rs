//! A gRPC call's SQL session. It is the session that PostgreSQL's clients get, spoken to through memory.

use super::{failure, refusal, replies, requests};
use crate::Coordinator;
use crate::session::{self, Login};
use bytes::{Buf, Bytes, BytesMut};
use howdah_common::error::{Diagnostic, SqlError, SqlResult, SqlState};
use howdah_common::frame::{self, backend, frontend};
use howdah_proto::query::reply::Kind as Reply;
use howdah_proto::query::{Outcome, Row, Rows, Statement, TransactionState};
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf};
use tokio::task::JoinHandle;
use tonic::Status;

/// How far a session runs ahead of its reader, and so about the size of a batch of rows.
const PIPE_SIZE: usize = 64 << 10;
/// Bounds what [`SqlSession::run`] holds in memory.
const OUTCOME_LIMIT: usize = 64 << 20;
/// A cancel does nothing to a statement that has not started yet, so it is repeated until the statement ends.
pub const CANCEL_INTERVAL: Duration = Duration::from_millis(100);

/// Dropping it cancels its statement and ends the session.
pub struct SqlSession {
    canceller: Canceller,
    task: Option<JoinHandle<()>>,
    reader: ReadHalf<DuplexStream>,
    writer: WriteHalf<DuplexStream>,
    incoming: BytesMut,
    outgoing: BytesMut,
    /// The request that is being answered.
    request: Option<Request>,
}

#[derive(Default)]
struct Request {
    ends_with_sync: bool,
    has_binary_rows: bool,
    /// Is reported in place of the session's own error.
    refusal: Option<SqlError>,
}

#[derive(Clone)]
pub struct Canceller {
    coordinator: Arc<Coordinator>,
    process_id: i32,
    secret: i32,
}

impl Canceller {
    pub async fn cancel(&self) {
        self.coordinator.cancel(self.process_id, self.secret).await;
    }
}

impl SqlSession {
    pub async fn open(coordinator: &Arc<Coordinator>, login: Login) -> Result<Self, Status> {
        let (near, far) = tokio::io::duplex(PIPE_SIZE);
        let (reader, writer) = tokio::io::split(near);
        let mut session = SqlSession {
            canceller: Canceller { coordinator: coordinator.clone(), process_id: 0, secret: 0 },
            task: Some(tokio::spawn(session::serve(coordinator.clone(), Box::new(far), login))),
            reader,
            writer,
            incoming: BytesMut::new(),
            outgoing: BytesMut::new(),
            request: None,
        };
        while !matches!(session.next().await?, Reply::Ready(_)) {}
        Ok(session)
    }

    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    pub fn is_busy(&self) -> bool {
        self.request.is_some()
    }

    /// Starts a request that [`requests`] has written or refused. The session must not be busy.
    pub fn start(&mut self, messages: SqlResult<BytesMut>) {
        // Something that cannot be parsed stands in for a refused request, so that it fails its transaction too.
        let refusal = messages.as_ref().err().cloned();
        self.outgoing = messages.or_else(|_| requests::script("refused")).unwrap_or_default();
        let ends_with_sync = self.outgoing.first() != Some(&frontend::QUERY);
        self.request = Some(Request { ends_with_sync, has_binary_rows: false, refusal });
    }

    /// Runs a statement and collects its answer.
    pub async fn run(&mut self, statement: &Statement) -> Result<Outcome, Status> {
        self.start(requests::execute(statement));
        let mut outcome = Outcome::default();
        let mut size = 0;
        loop {
            let reply = self.next().await?;
            size += reply.encoded_len();
            if size > OUTCOME_LIMIT {
                let message = format!("the result is larger than {} MiB; stream it in a session", OUTCOME_LIMIT >> 20);
                return Err(refusal(SqlError::raised(SqlState::PROGRAM_LIMIT_EXCEEDED, message)));
            }
            match reply {
                Reply::Columns(described) => outcome.columns = described.columns,
                Reply::Rows(batch) => outcome.rows.extend(batch.rows),
                Reply::Completed(tag) => outcome.tag = tag,
                Reply::Notice(notice) => outcome.notices.push(notice),
                Reply::Error(error) => return Err(failure(error)),
                Reply::Ready(_) => return Ok(outcome),
                Reply::ParameterTypes(_) | Reply::Notification(_) => {}
            }
        }
    }

    /// The next reply, or why the session has ended. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<Reply, Status> {
        loop {
            if let Some(reply) = self.take_reply()? {
                return Ok(reply);
            }
            self.incoming.reserve(PIPE_SIZE / 4);
            // Both at once, since the session may have much to say before it has read all of a request.
            tokio::select! {
                biased;
                read = self.reader.read_buf(&mut self.incoming) => if read? == 0 {
                    return Err(refusal(SqlError::raised(SqlState::CONNECTION_FAILURE, "the session has ended")));
                },
                written = self.writer.write_buf(&mut self.outgoing), if !self.outgoing.is_empty() => {
                    written?;
                }
            }
        }
    }

    /// Decodes what has arrived, with neighbouring rows as one reply.
    fn take_reply(&mut self) -> Result<Option<Reply>, Status> {
        let mut rows = Vec::new();
        loop {
            let Some((tag, size)) = frame::frames(&self.incoming).next().map(|frame| (frame.tag(), frame.0.len()))
            else {
                break;
            };
            let is_row = matches!(tag, backend::DATA_ROW | backend::COPY_DATA);
            if !is_row && !rows.is_empty() {
                break;
            }
            let body = self.incoming.split_to(size).freeze().slice(frame::HEADER..);
            if is_row {
                rows.push(self.row(tag, body));
            } else if let Some(reply) = self.translate(tag, body)? {
                return Ok(Some(reply));
            }
        }
        Ok((!rows.is_empty()).then_some(Reply::Rows(Rows { rows })))
    }

    fn row(&self, tag: u8, body: Bytes) -> Row {
        match tag {
            backend::COPY_DATA => replies::copy_row(body),
            _ => replies::row(&body, self.request.as_ref().is_some_and(|request| request.has_binary_rows)),
        }
    }

    fn translate(&mut self, tag: u8, mut body: Bytes) -> Result<Option<Reply>, Status> {
        let malformed = || Status::internal(format!("the session sent a malformed {:?} message", tag as char));
        Ok(Some(match (tag, &mut self.request) {
            (backend::ROW_DESCRIPTION, Some(request)) => {
                let (columns, is_binary) = replies::columns(body).ok_or_else(malformed)?;
                request.has_binary_rows = is_binary;
                Reply::Columns(columns)
            }
            (backend::COPY_OUT, _) => Reply::Columns(replies::copy_columns()),
            (backend::COPY_IN, Some(request)) => {
                let hint = "Use INSERT, or run COPY over PostgreSQL's protocol on the same port.";
                request.refusal = Some(SqlError::unsupported("COPY FROM STDIN is not supported over gRPC", hint));
                frame::write(&mut self.outgoing, frontend::COPY_FAIL, |body| frame::put_cstr(body, "not supported"));
                // The COPY has swallowed the first.
                if request.ends_with_sync {
                    requests::sync(&mut self.outgoing);
                }
                return Ok(None);
            }
            (backend::PARAMETER_DESCRIPTION, _) => {
                Reply::ParameterTypes(replies::parameter_types(body).ok_or_else(malformed)?)
            }
            (backend::COMMAND_COMPLETE, _) => Reply::Completed(replies::take_text(&mut body).ok_or_else(malformed)?),
            (backend::EMPTY_QUERY, _) => Reply::Completed(String::new()),
            (backend::NOTIFICATION, _) => Reply::Notification(replies::notification(body).ok_or_else(malformed)?),
            (backend::NOTICE, _) => Reply::Notice(replies::diagnostic(&Diagnostic::parse(&body))),
            (backend::ERROR, request) => {
                let error = replies::diagnostic(&Diagnostic::parse(&body));
                let Some(request) = request.as_mut().filter(|_| error.severity == "ERROR") else {
                    return Err(failure(error));
                };
                let refusal = request.refusal.take();
                Reply::Error(refusal.map_or(error, |refusal| replies::diagnostic(&refusal.into_diagnostic())))
            }
            (backend::BACKEND_KEY, _) => {
                self.canceller.process_id = body.try_get_i32().map_err(|_| malformed())?;
                self.canceller.secret = body.try_get_i32().map_err(|_| malformed())?;
                return Ok(None);
            }
            (backend::READY, request) => {
                *request = None;
                Reply::Ready(match &body[..] {
                    b"I" => TransactionState::Idle,
                    b"T" => TransactionState::Open,
                    _ => TransactionState::Failed,
                } as i32)
            }
            _ => return Ok(None),
        }))
    }
}

impl Drop for SqlSession {
    fn drop(&mut self) {
        // An idle session sees the pipe close. A busy one is not looking.
        let Some(mut task) = self.task.take().filter(|_| self.is_busy()) else { return };
        let canceller = self.canceller();
        tokio::spawn(async move {
            canceller.cancel().await;
            while tokio::time::timeout(CANCEL_INTERVAL, &mut task).await.is_err() {
                canceller.cancel().await;
            }
        });
    }
}
