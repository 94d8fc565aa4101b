//! Follows each task to its end, whether or not its output is wanted.

use super::Executor;
use super::flight::take_message;
use crate::link::{LeaseId, loss};
use crate::registry::Interrupt;
use bytes::BufMut;
use howdah_common::error::SqlResult;
use howdah_common::frame::backend;
use howdah_common::ids::SchemaVersion;
use howdah_proto::tasks::Event;
use howdah_proto::tasks::event::End;
use tokio::time::timeout_at;

/// A task whose end has not been read.
pub struct Unfinished {
    pub lease: LeaseId,
    /// How many of its briefing statements have yet to complete.
    pub briefing: usize,
    /// The lease outlives its connection.
    pub keeps_lease: bool,
}

impl Executor {
    /// Takes a lease's next event, and keeps the books if it ends a task.
    pub(super) fn take_event(&mut self, lease: LeaseId) -> Option<Event> {
        let Some(position) = self.unfinished.iter().position(|task| task.lease == lease) else {
            return Some(loss(lease));
        };
        let mut event = self.leases.take_event(lease)?;
        while self.unfinished[position].briefing > 0 && !event.output.is_empty() && event.output[0] != backend::ERROR {
            let message = take_message(&mut event.output);
            if message[0] == backend::COMMAND_COMPLETE {
                self.unfinished[position].briefing -= 1;
                self.transaction.note_briefed(lease);
            } else if message[0] == backend::NOTIFICATION {
                self.leases.unsolicited.put_slice(&message);
            }
        }
        let (is_open, version) = match &event.end {
            None => return Some(event),
            Some(End::Done(done)) => (done.is_open, done.schema_version),
            Some(End::Stale(version)) => (self.transaction.is_begun_on(lease), *version),
            Some(End::Unavailable(_) | End::Broken(_)) => (false, 0),
        };
        self.newest_version = self.newest_version.max(SchemaVersion(version));
        if !self.unfinished.swap_remove(position).keeps_lease && !is_open {
            self.leases.forget(lease);
            self.transaction.note_ended(lease);
        }
        Some(event)
    }

    /// A cancel goes on to the workers, because only they know whether a statement has ended before it. It is safe to
    /// abandon.
    pub async fn await_event(&mut self, is_interruptible: bool) {
        let interrupt = match self.attempt.deadline.filter(|_| is_interruptible && self.attempt.interrupt.is_none()) {
            Some(deadline) => {
                Box::pin(timeout_at(deadline, self.leases.receive())).await.unwrap_or(Some(Interrupt::Timeout))
            }
            None => self.leases.receive().await,
        };
        match interrupt.filter(|_| is_interruptible) {
            Some(Interrupt::Deadlock(victim)) if victim != self.transaction.id => {}
            Some(interrupt) => {
                self.attempt.interrupt = Some(interrupt);
                self.leases.cancel_busy();
            }
            None => {}
        }
    }

    /// Waits for the coordinator's own work, which a cancel or a timeout drops.
    pub async fn unless_interrupted<T>(&mut self, work: impl Future<Output = SqlResult<T>>) -> SqlResult<T> {
        let mut work = Box::pin(work);
        loop {
            if let Some(interrupt) = self.attempt.interrupt {
                return Err(super::faults::interruption(interrupt));
            }
            tokio::select! {
                outcome = &mut work => return outcome,
                () = self.await_event(true) => {}
            }
        }
    }

    /// Drops the rest of a task's output.
    pub async fn await_end(&mut self, lease: LeaseId) {
        while self.unfinished.iter().any(|task| task.lease == lease) {
            if self.take_event(lease).is_none() {
                self.await_event(false).await;
            }
        }
    }

    /// Stops every task that is still running, and waits for it.
    pub async fn quiesce(&mut self) {
        self.started.clear();
        self.leases.cancel_busy();
        while let Some(task) = self.unfinished.last() {
            self.await_end(task.lease).await;
        }
    }
}
