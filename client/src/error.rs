//! What a call can fail with.

use howdah_proto::query::{Diagnostic, metadata};
use prost::Message;

pub type Result<T> = std::result::Result<T, Error>;

pub(crate) type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The cluster refused a statement or a login.
    #[error("{} (SQLSTATE {})", .0.message, .0.sqlstate)]
    Sql(Box<Diagnostic>),
    #[error("invalid connection settings: {0}")]
    Config(String),
    #[error("cannot connect to {address}: {cause}")]
    Connect { address: String, cause: String },
    /// A statement that was under way may or may not have committed.
    #[error("the connection was lost: {0}")]
    Disconnected(String),
    #[error("the statement takes {expected} parameters, but {given} were given")]
    ParameterCount { expected: usize, given: usize },
    #[error("cannot send parameter ${number}: {cause}")]
    Parameter { number: usize, cause: Cause },
    #[error("the row has no column {0}")]
    NoSuchColumn(String),
    #[error("cannot read column {name:?}: {cause}")]
    Column { name: String, cause: Cause },
    #[error("the query returned {0} rows where one was expected")]
    RowCount(usize),
    #[error("the transaction was rolled back, because one of its statements had failed")]
    RolledBack,
    #[error("the backup is not complete: {0}")]
    Backup(String),
}

impl Error {
    /// The cluster's report, with its detail, hint, constraint name and so on.
    pub fn diagnostic(&self) -> Option<&Diagnostic> {
        if let Error::Sql(diagnostic) = self { Some(diagnostic) } else { None }
    }

    pub fn sqlstate(&self) -> Option<&str> {
        self.diagnostic().map(|diagnostic| diagnostic.sqlstate.as_str())
    }
}

impl From<Diagnostic> for Error {
    fn from(diagnostic: Diagnostic) -> Self {
        Error::Sql(Box::new(diagnostic))
    }
}

impl From<tonic::Status> for Error {
    fn from(status: tonic::Status) -> Self {
        let encoded = status.metadata().get_bin(metadata::DIAGNOSTIC).and_then(|value| value.to_bytes().ok());
        match (encoded.and_then(|bytes| Diagnostic::decode(bytes).ok()), std::error::Error::source(&status)) {
            (Some(diagnostic), _) => diagnostic.into(),
            (None, Some(source)) => Error::Disconnected(root_cause(source)),
            (None, None) => Error::Disconnected(status.message().to_owned()),
        }
    }
}

/// The outer layers of a transport error say only "transport error".
pub(crate) fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
