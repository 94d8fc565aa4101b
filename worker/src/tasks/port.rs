//! A lease's two-way traffic with its coordinator, and the relay between that and PostgreSQL.

use super::Stream;
use crate::exchange::{Intake, Outlets};
use crate::postgres::connection::Connection;
use crate::postgres::script::Script;
use bytes::Bytes;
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
    /// The rows that other workers send to the running `COPY`.
    intake: Option<Box<Intake>>,
    pub closed: bool,
    /// The running task is to stop.
    pub cancelled: bool,
}

pub fn cancellation() -> Diagnostic {
    Diagnostic::new("ERROR", SqlState::QUERY_CANCELED.0, "canceling statement due to user request")
}

fn undelivered(cause: &anyhow::Error) -> Diagnostic {
    Diagnostic::new("ERROR", SqlState::SYSTEM_ERROR.0, &format!("could not send rows to another worker: {cause:#}"))
}

async fn next_batch(intake: &mut Option<Box<Intake>>) -> Option<Bytes> {
    Box::pin(intake.as_mut()?.next()).await
}

async fn send_batches(outlets: &mut Option<Box<Outlets>>) -> Option<anyhow::Result<()>> {
    Some(Box::pin(outlets.as_mut()?.send_batches()).await)
}

impl Port {
    pub fn new(lease: u64, stream: Arc<Stream>, inbox: UnboundedReceiver<Kind>) -> Self {
        Port { lease, stream, inbox, credit: WINDOW.into(), owed: 0, intake: None, closed: false, cancelled: false }
    }

    pub fn stream_id(&self) -> u64 {
        self.stream.id
    }

    pub fn worker(&self) -> Arc<crate::Worker> {
        self.stream.worker.clone()
    }

    /// Counts the lease as one that no switchover need wait for, until the result is dropped.
    pub fn rest(&self) -> Arc<()> {
        self.stream.resting.clone()
    }

    /// It stays open until the next task ends.
    pub fn open_intake(&mut self, scratch_table: &str) {
        self.intake = Some(Box::new(Intake::open(self.stream.worker.clone(), scratch_table)));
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
        let (mut output, proposal) = (script.take_output(), script.proposal.take());
        if std::mem::take(&mut script.has_notifications) {
            output = crate::postgres::backends::name_notifiers(&self.stream.worker.pool, &output).into();
        }
        if self.closed || (output.is_empty() && proposal.is_none() && end.is_none()) {
            return;
        }
        self.credit -= output.len() as i64;
        self.stream.events.send(Event { lease: self.lease, output, proposal, end, ..Event::default() }).ok();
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
        let (mut intake, mut outlets) = (self.intake.take(), None::<Box<Outlets>>);
        while !script.is_finished() && !stop(script) {
            if outlets.take_if(|_| self.cancelled).is_some() && !script.failed {
                script.fail(cancellation());
            }
            outlets.iter_mut().for_each(|outlets| outlets.take_rows(script));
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
            let is_backed_up = outlets.as_ref().is_some_and(|outlets| outlets.has_batch());
            let is_hungry = connection.unsent.is_empty();
            tokio::select! {
                biased;
                moved = connection.exchange((self.credit > 0 || self.closed) && !is_backed_up) => {
                    moved?;
                    script.absorb(connection)?;
                }
                request = self.receive() => match request {
                    Some(Kind::CopyData(data)) => {
                        self.owed += data.len() as u32;
                        script.stream_data(connection, &data);
                    }
                    Some(Kind::CopyDone(_)) => {
                        while let Some(rows) = intake.as_mut().and_then(|intake| intake.queued()) {
                            script.stream_data(connection, &rows);
                        }
                        script.end_stream(connection, true);
                    }
                    Some(Kind::Divert(diversion)) if outlets.is_none() => {
                        outlets = Some(Box::new(Outlets::open(&self.stream.worker, diversion)));
                    }
                    _ => {}
                },
                Some(rows) = next_batch(&mut intake), if is_hungry => script.stream_data(connection, &rows),
                Some(sent) = send_batches(&mut outlets), if is_backed_up => if let Err(cause) = sent {
                    script.fail(undelivered(&cause));
                    self.cancelled = true;
                },
                Some(()) = cancel_again => {}
            }
        }
        if let Some(mut outlets) = outlets.filter(|_| !script.failed) {
            outlets.take_rows(script);
            match self.unless_cancelled(Box::pin(outlets.finish())).await {
                Some(Ok(())) => {}
                Some(Err(cause)) => script.fail(undelivered(&cause)),
                None => script.fail(cancellation()),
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
