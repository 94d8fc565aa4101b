//! The `Query` service.

use super::gate::caller;
use super::requests;
use super::sql_session::{CANCEL_INTERVAL, SqlSession};
use crate::Coordinator;
use bytes::BytesMut;
use futures::future::OptionFuture;
use howdah_common::error::SqlResult;
use howdah_proto::query::query_server::Query;
use howdah_proto::query::session_request::Kind as RequestKind;
use howdah_proto::query::{Outcome, Reply, SessionRequest, Statement};
use std::collections::VecDeque;
use std::sync::Arc;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

/// Enough for the whole answer to a short statement to leave in one write.
const REPLY_QUEUE: usize = 8;
/// How many requests are read ahead of the running one, in search of a cancel.
const LOOK_AHEAD: usize = 8;

type Replies = mpsc::Sender<Result<Reply, Status>>;

pub struct Service(pub Arc<Coordinator>);

#[tonic::async_trait]
impl Query for Service {
    type SessionStream = ReceiverStream<Result<Reply, Status>>;

    async fn session(
        &self,
        request: Request<Streaming<SessionRequest>>,
    ) -> Result<Response<Self::SessionStream>, Status> {
        let session = SqlSession::open(&self.0, caller(&request)?).await?;
        let (replies, outgoing) = mpsc::channel(REPLY_QUEUE);
        tokio::spawn(async move {
            if let Err(status) = relay(session, request.into_inner(), &replies).await {
                // A client that has gone needs no reason.
                let _ = replies.send(Err(status)).await;
            }
        });
        Ok(Response::new(ReceiverStream::new(outgoing)))
    }

    async fn run(&self, request: Request<Statement>) -> Result<Response<Outcome>, Status> {
        let mut session = SqlSession::open(&self.0, caller(&request)?).await?;
        Ok(Response::new(session.run(request.get_ref()).await?))
    }
}

/// The requests that have been read and not yet answered.
#[derive(Default)]
struct Queue {
    waiting: VecDeque<Waiting>,
    /// The number of the request that runs, or ran last.
    started: u64,
    /// When to cancel the running request.
    next_cancel: Option<Instant>,
    is_closed: bool,
}

struct Waiting {
    messages: SqlResult<BytesMut>,
    is_cancelled: bool,
}

impl Queue {
    fn push(&mut self, request: SessionRequest) -> Result<(), Status> {
        let messages = match request.kind {
            Some(RequestKind::Execute(statement)) => requests::execute(&statement),
            Some(RequestKind::Describe(describe)) => requests::describe(&describe.sql),
            Some(RequestKind::Script(sql)) => requests::script(&sql),
            Some(RequestKind::Cancel(number)) => {
                self.cancel(number);
                return Ok(());
            }
            None => return Err(Status::invalid_argument("the request is of no known kind")),
        };
        self.waiting.push_back(Waiting { messages, is_cancelled: false });
        Ok(())
    }

    fn cancel(&mut self, number: u64) {
        if number == self.started {
            self.next_cancel = Some(Instant::now());
        } else if let Some((_, waiting)) = (self.started + 1..).zip(&mut self.waiting).find(|(own, _)| *own == number) {
            waiting.is_cancelled = true;
        }
    }

    /// Moves on from a request that has been answered.
    fn pop(&mut self) -> Option<SqlResult<BytesMut>> {
        self.next_cancel = None;
        let next = self.waiting.pop_front()?;
        self.started += 1;
        self.next_cancel = next.is_cancelled.then(Instant::now);
        Some(next.messages)
    }
}

/// Passes requests to the session one at a time, so that a cancel can only hit the one that it names.
async fn relay(
    mut session: SqlSession,
    mut incoming: Streaming<SessionRequest>,
    replies: &Replies,
) -> Result<(), Status> {
    let canceller = session.canceller();
    let mut queue = Queue::default();
    loop {
        if !session.is_busy() {
            match queue.pop() {
                Some(messages) => session.start(messages),
                None if queue.is_closed => return Ok(()),
                None => {}
            }
        }
        // Room comes first: the session is read no faster than the client reads.
        let forward = async {
            let room = replies.reserve().await.map_err(|_| Status::cancelled("the client has gone"))?;
            room.send(Ok(Reply { kind: Some(session.next().await?) }));
            Ok::<_, Status>(())
        };
        let next_cancel = queue.next_cancel;
        tokio::select! {
            forwarded = forward => forwarded?,
            request = incoming.message(), if !queue.is_closed && queue.waiting.len() < LOOK_AHEAD => match request? {
                Some(request) => queue.push(request)?,
                None => queue.is_closed = true,
            },
            Some(()) = OptionFuture::from(next_cancel.map(sleep_until)) => {
                canceller.cancel().await;
                queue.next_cancel = Some(Instant::now() + CANCEL_INTERVAL);
            }
            () = replies.closed() => return Ok(()),
        }
    }
}
