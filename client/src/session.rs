//! Pairs requests with their replies on the session's stream, however early a caller stops waiting.

use crate::transport::Transport;
use crate::{Error, Result};
use futures::StreamExt;
use howdah_proto::query::query_client::QueryClient;
use howdah_proto::query::reply::Kind as ReplyKind;
use howdah_proto::query::session_request::Kind as RequestKind;
use howdah_proto::query::{Diagnostic, MESSAGE_LIMIT, Notification, Reply, SessionRequest, TransactionState};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;

pub(crate) struct Session {
    requests: mpsc::UnboundedSender<SessionRequest>,
    replies: Streaming<Reply>,
    /// The number of the last request sent.
    sent: u64,
    /// The number of the last request whose replies have all been read.
    answered: u64,
    cancellable: Option<u64>,
    state: TransactionState,
    notifications: VecDeque<Notification>,
    pub on_notice: Box<dyn FnMut(Diagnostic) + Send>,
}

impl Session {
    pub async fn open(transport: Transport) -> Result<Self> {
        let (requests, outgoing) = mpsc::unbounded_channel();
        let mut service = QueryClient::new(transport).max_decoding_message_size(MESSAGE_LIMIT);
        Ok(Session {
            requests,
            replies: service.session(UnboundedReceiverStream::new(outgoing)).await?.into_inner(),
            sent: 0,
            answered: 0,
            cancellable: None,
            state: TransactionState::Idle,
            notifications: VecDeque::new(),
            on_notice: Box::new(drop),
        })
    }

    /// Starts a request, which is cancelled if it is dropped outside a transaction.
    pub async fn call(&mut self, request: RequestKind) -> Result<Call<'_>> {
        self.settle().await?;
        self.send(request);
        self.cancellable = Some(self.sent);
        Ok(Call { session: self, error: None })
    }

    /// Starts a statement that begins or ends a transaction. Those are never cancelled.
    pub fn control(&mut self, sql: &str) -> Call<'_> {
        self.send(RequestKind::Script(sql.into()));
        Call { session: self, error: None }
    }

    /// Cancels the last [`Session::call`] unless it has ended.
    pub fn cancel(&mut self) {
        if let Some(number) = self.cancellable.take().filter(|&number| number > self.answered) {
            self.write(RequestKind::Cancel(number));
        }
    }

    /// Waits out the requests that their callers have dropped, and returns the state that they leave.
    pub async fn settle(&mut self) -> Result<TransactionState> {
        while self.answered < self.sent {
            poll_fn(|context| self.poll_reply(context)).await?;
        }
        Ok(self.state)
    }

    pub async fn notification(&mut self) -> Result<Notification> {
        loop {
            if let Some(notification) = self.notifications.pop_front() {
                return Ok(notification);
            }
            poll_fn(|context| self.poll_reply(context)).await?;
        }
    }

    fn send(&mut self, request: RequestKind) {
        self.sent += 1;
        self.write(request);
    }

    fn write(&mut self, request: RequestKind) {
        // If the stream has closed, the next read says why.
        let _ = self.requests.send(SessionRequest { kind: Some(request) });
    }

    /// Reads one reply, and returns it if it is part of the answer to the last request.
    fn poll_reply(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<ReplyKind>>> {
        let ended = || Error::Disconnected("the session has ended".into());
        let reply = ready!(self.replies.poll_next_unpin(context)).ok_or_else(ended)??;
        match reply.kind {
            Some(ReplyKind::Notice(notice)) => (self.on_notice)(notice),
            Some(ReplyKind::Notification(notification)) => self.notifications.push_back(notification),
            Some(ReplyKind::Ready(state)) => {
                self.answered += 1;
                self.state = TransactionState::try_from(state).unwrap_or(TransactionState::Failed);
            }
            kind if self.answered + 1 == self.sent => return Poll::Ready(Ok(kind)),
            _ => {}
        }
        Poll::Ready(Ok(None))
    }
}

/// A request that is being answered.
pub(crate) struct Call<'a> {
    session: &'a mut Session,
    /// Held back until the answer ends, so that the session's state is known when the caller sees it.
    error: Option<Diagnostic>,
}

impl Call<'_> {
    pub async fn next(&mut self) -> Result<Option<ReplyKind>> {
        poll_fn(|context| self.poll_next(context)).await
    }

    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<ReplyKind>>> {
        while self.session.answered < self.session.sent {
            match ready!(self.session.poll_reply(context))? {
                Some(ReplyKind::Error(error)) => self.error = Some(error),
                Some(reply) => return Poll::Ready(Ok(Some(reply))),
                None => {}
            }
        }
        Poll::Ready(self.error.take().map_or(Ok(None), |error| Err(error.into())))
    }

    /// Reads the answer to its end, and returns the last command tag.
    pub async fn finish(mut self) -> Result<String> {
        let mut last_tag = String::new();
        while let Some(reply) = self.next().await? {
            if let ReplyKind::Completed(tag) = reply {
                last_tag = tag;
            }
        }
        Ok(last_tag)
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        // Inside a transaction, a cancel would abort it or not according to who wins a race.
        if self.session.state == TransactionState::Idle {
            self.session.cancel();
        }
    }
}
