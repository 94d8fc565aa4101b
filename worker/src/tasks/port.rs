//! A lease's two-way traffic with its coordinator, and the relay between that and PostgreSQL.

use super::Stream;
use crate::postgres::connection::Connection;
use crate::postgres::script::Script;
use howdah_common::error::{Diagnostic, SqlState};
use howdah_proto::tasks::event::End;
use howdah_proto::tasks::request::Kind;
use howdah_proto::tasks::{Event, WINDOW};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::Instant;

/// PostgreSQL ignores a cancel that overtakes its statement, so it is repeated.
const CANCEL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Port {
    lease: u64,
    stream: Arc<Stream>,
    inbox: UnboundedReceiver<Kind>,
    /// How many more bytes of output the coordinator will take.
    credit: i64,
    /// Bytes of `COPY` data that the coordinator has not been given credit for.
    owed: u32,
    pub closed: bool,
    /// The running task is to stop.
    pub cancelled: bool,
}

pub fn cancellation() -> Diagnostic {
    Diagnostic::new("ERROR", SqlState::QUERY_CANCELED.0, "canceling statement due to user request")
}

impl Port {
    pub fn new(lease: u64, stream: Arc<Stream>, inbox: UnboundedReceiver<Kind>) -> Self {
        Port { lease, stream, inbox, credit: WINDOW.into(), owed: 0, closed: false, cancelled: false }
    }

    pub fn stream_id(&self) -> u64 {
        self.stream.id
    }

    /// Takes the next request, and returns it unless it only concerns the port. It is safe to abandon.
    pub async fn receive(&mut self) -> Option<Kind> {
        if self.closed {
            return std::future::pending().await;
        }
        match self.inbox.recv().await {
            Some(Kind::Credit(bytes)) => self.credit += i64::from(bytes),
            Some(Kind::Cancel(_)) => self.cancelled = true,
            Some(Kind::Close(_)) | None => (self.closed, self.cancelled) = (true, true),
            request => return request,
        }
        None
    }

    /// Waits for `future`, unless the task is cancelled first.
    pub async fn unless_cancelled<T>(&mut self, future: impl Future<Output = T>) -> Option<T> {
        tokio::pin!(future);
        while !self.cancelled {
            tokio::select! {
                biased;
                outcome = &mut future => return Some(outcome),
                _ = self.receive() => {}
            }
        }
        None
    }

    pub fn send(&mut self, script: &mut Script, end: Option<End>) {
        let (output, proposal) = (script.take_output(), script.proposal.take());
        if self.closed || (output.is_empty() && proposal.is_none() && end.is_none()) {
            return;
        }
        self.credit -= output.len() as i64;
        self.stream.events.send(Event { lease: self.lease, output, proposal, end, credit: 0 }).ok();
    }

    /// Relays until the script is finished or `stop` holds. What is then unsent stays in the script.
    pub async fn relay(
        &mut self,
        connection: &mut Connection,
        script: &mut Script,
        socket_path: &Path,
        stop: impl Fn(&Script) -> bool,
    ) -> io::Result<()> {
        let mut next_cancel = None;
        while !script.is_finished() && !stop(script) {
            self.send(script, None);
            if self.cancelled && next_cancel.is_none_or(|next| Instant::now() >= next) {
                script.end_stream(connection, false);
                Box::pin(connection.cancel(socket_path)).await?;
                next_cancel = Some(Instant::now() + CANCEL_INTERVAL);
            }
            if self.owed > 0 && connection.unsent.is_empty() {
                let credit = std::mem::take(&mut self.owed);
                self.stream.events.send(Event { lease: self.lease, credit, ..Event::default() }).ok();
            }
            let cancel_again = async {
                Box::pin(tokio::time::sleep_until(next_cancel?)).await;
                Some(())
            };
            tokio::select! {
                biased;
                moved = connection.exchange(self.credit > 0 || self.closed) => {
                    moved?;
                    script.absorb(connection)?;
                }
                request = self.receive() => match request {
                    Some(Kind::CopyData(data)) => {
                        self.owed += data.len() as u32;
                        script.stream_data(connection, &data);
                    }
                    Some(Kind::CopyDone(_)) => script.end_stream(connection, true),
                    _ => {}
                },
                Some(()) = cancel_again => {}
            }
        }
        self.owed = 0;
        Ok(())
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.stream.leases.lock().remove(&self.lease);
        while let Ok(request) = self.inbox.try_recv() {
            self.stream.turn_away(self.lease, &request);
        }
    }
}
