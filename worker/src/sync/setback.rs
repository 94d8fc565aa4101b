//! What can stop a replica, sorted by what is to be done about it.

use crate::postgres::connection::ConnectionError;
use howdah_common::error::field;
use tokio_postgres::error::Severity;
use tonic::{Code, Status};

#[derive(Debug, thiserror::Error)]
pub enum Setback {
    #[error("a lock that it needs is held")]
    LockTimeout,
    /// It can go on later from where it is.
    #[error("{0}")]
    Passing(String),
    /// It has missed changes, through no fault of its own, and must be built again.
    #[error("{0}")]
    Gap(String),
    /// It must be built again, and may well fail again.
    #[error("{0}")]
    Fault(String),
}

impl Setback {
    pub fn of_postgres(code: &str, message: &str) -> Self {
        match (code, code.get(..2).unwrap_or_default()) {
            ("55P03", _) => Setback::LockTimeout,
            // The helper functions raise `no_data_found` when DDL has dropped a replica or its feed.
            ("P0002", _) => Setback::Gap(message.into()),
            // A slot that is in use, a standby, a lost connection, a conflict, a lack of resources or a shutdown.
            ("55006" | "25006" | "3D000", _) | (_, "08" | "40" | "53" | "57") => Setback::Passing(message.into()),
            // PostgreSQL 15 says so if DDL commits just as it makes a slot.
            ("XX000", _) if message.starts_with("cannot build an initial slot snapshot") => {
                Setback::Passing(message.into())
            }
            _ => Setback::Fault(message.into()),
        }
    }

    pub fn unreadable(what: &str) -> Self {
        Setback::Fault(format!("{what} is unreadable"))
    }
}

impl From<tokio_postgres::Error> for Setback {
    fn from(error: tokio_postgres::Error) -> Self {
        match error.as_db_error() {
            // Whatever its code, it is about the server. A full disk can refuse a connection with an internal error.
            Some(error) if error.parsed_severity() != Some(Severity::Error) => Setback::Passing(error.message().into()),
            Some(error) => Setback::of_postgres(error.code().code(), error.message()),
            None => Setback::Passing(error.to_string()),
        }
    }
}

impl From<ConnectionError> for Setback {
    fn from(error: ConnectionError) -> Self {
        match error {
            ConnectionError::Postgres(error) if error.get(field::SEVERITY_UNTRANSLATED) != Some("ERROR") => {
                Setback::Passing(error.message().into())
            }
            ConnectionError::Postgres(error) => Setback::of_postgres(error.code(), error.message()),
            ConnectionError::Io(error) => Setback::Passing(error.to_string()),
        }
    }
}

impl From<anyhow::Error> for Setback {
    fn from(error: anyhow::Error) -> Self {
        Setback::Passing(format!("{error:#}"))
    }
}

impl<T> From<tokio::sync::mpsc::error::SendError<T>> for Setback {
    fn from(_: tokio::sync::mpsc::error::SendError<T>) -> Self {
        Setback::Passing("the other worker has hung up".into())
    }
}

impl From<Status> for Setback {
    fn from(status: Status) -> Self {
        let message = status.message().into();
        match status.code() {
            Code::NotFound => Setback::Gap(message),
            Code::FailedPrecondition => Setback::Fault(message),
            Code::Unimplemented => Setback::Passing("its source is not its group's primary".into()),
            _ => Setback::Passing(message),
        }
    }
}

impl From<Setback> for Status {
    fn from(setback: Setback) -> Self {
        let code = match setback {
            Setback::LockTimeout | Setback::Passing(_) => Code::Unavailable,
            Setback::Gap(_) => Code::NotFound,
            Setback::Fault(_) => Code::FailedPrecondition,
        };
        Status::new(code, setback.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use howdah_common::error::Diagnostic;

    #[test]
    fn an_error_that_ends_the_connection_is_no_fault_of_the_copy() {
        let of = |severity| Setback::from(ConnectionError::Postgres(Diagnostic::new(severity, "XX000", "no room")));
        assert!(matches!((of("FATAL"), of("ERROR")), (Setback::Passing(_), Setback::Fault(_))));
    }
}
