//! Carries out `pg_cancel_backend` and `pg_terminate_backend`, which the home group asks for by a notice.

use super::{Executor, faults};
use crate::registry::Interrupt;
use howdah_common::error::{Diagnostic, SqlError, SqlResult, SqlState, field};
use howdah_proto::sessions::SignalRequest;

/// The code of the notice of `howdah.send_signal`.
pub const SIGNAL: &str = "HD010";

pub fn terminated() -> SqlError {
    SqlError::raised(SqlState("57P01"), "terminating connection due to administrator command")
}

fn parse(message: &str) -> Option<SignalRequest> {
    let (action, rest) = message.split_once(' ')?;
    let (session, role) = rest.split_once(' ')?;
    Some(SignalRequest { session: session.parse().ok()?, role: role.into(), terminates: action == "terminate" })
}

impl Executor {
    /// It does not wait for the statement's end, because that may need a lock which the other session holds.
    pub(super) fn send_signal(&mut self, notice: &Diagnostic) -> SqlResult<()> {
        let is_signed = notice.get(field::DETAIL) == Some(&self.digest(&format!("signal {}", notice.message())));
        let Some(request) = parse(notice.message()).filter(|_| is_signed) else { return Ok(()) };
        if request.session != self.leases.handle.number {
            let coordinator = self.coordinator.clone();
            self.attempt.signals.push(tokio::spawn(async move { coordinator.signal(request).await }));
            return Ok(());
        }
        self.client.is_broken |= request.terminates;
        Err(if request.terminates { terminated() } else { faults::interruption(Interrupt::Cancel) })
    }

    /// So the client's next statement finds the sessions gone that this one has terminated.
    pub async fn await_signals(&mut self) {
        futures::future::join_all(std::mem::take(&mut self.attempt.signals)).await;
    }
}
