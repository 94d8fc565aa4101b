//! Errors that reach a client, each with its SQLSTATE.

use crate::frame;
use crate::ids::{GroupId, TransactionId};
use bytes::{BufMut, BytesMut};

pub type SqlResult<T> = Result<T, SqlError>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum SqlError {
    /// Howdah cannot give one PostgreSQL's answer to this statement.
    #[error("{what}")]
    Unsupported { what: String, hint: String },
    /// What PostgreSQL would raise in the same place, raised by a daemon.
    #[error("{1}")]
    Raised(SqlState, String),
    #[error("worker group {group} is unavailable: {cause}")]
    WorkerUnavailable { group: GroupId, cause: String },
    #[error("the catalog is unavailable: {0}")]
    CatalogUnavailable(String),
    /// Never class 40: clients retry those, and this one may have committed.
    #[error("could not confirm the outcome of transaction {0}")]
    CommitUnknown(TransactionId),
    /// Raised by a worker's PostgreSQL and passed on with all its fields.
    #[error(transparent)]
    Postgres(Box<Diagnostic>),
}

impl SqlError {
    pub fn unsupported(what: impl Into<String>, hint: impl Into<String>) -> Self {
        SqlError::Unsupported { what: what.into(), hint: hint.into() }
    }

    pub fn raised(state: SqlState, message: impl Into<String>) -> Self {
        SqlError::Raised(state, message.into())
    }

    /// The session must not go on as if it still had its advisory locks and temporary tables.
    pub fn session_lost() -> Self {
        Self::raised(SqlState::CRASH_SHUTDOWN, "terminating connection because its state in the home group was lost")
    }

    pub fn code(&self) -> &str {
        match self {
            SqlError::Unsupported { .. } => SqlState::FEATURE_NOT_SUPPORTED.0,
            SqlError::Raised(state, _) => state.0,
            SqlError::WorkerUnavailable { .. } | SqlError::CatalogUnavailable(_) => SqlState::SYSTEM_ERROR.0,
            SqlError::CommitUnknown(_) => SqlState::TRANSACTION_RESOLUTION_UNKNOWN.0,
            SqlError::Postgres(diagnostic) => diagnostic.code(),
        }
    }

    pub fn is(&self, state: SqlState) -> bool {
        self.code() == state.0
    }

    pub fn came_before_execution(&self) -> bool {
        matches!(self, SqlError::Postgres(error) if error.get(field::BEFORE_EXECUTION).is_some())
    }

    pub fn into_diagnostic(self) -> Diagnostic {
        let plain = Diagnostic::new("ERROR", self.code(), &self.to_string());
        match self {
            SqlError::Postgres(diagnostic) => *diagnostic,
            SqlError::Unsupported { hint, .. } => plain.with(field::HINT, hint),
            SqlError::CommitUnknown(_) => {
                plain.with(field::HINT, "It committed everywhere or nowhere. Check its effects before you retry.")
            }
            SqlError::Raised(..) | SqlError::WorkerUnavailable { .. } | SqlError::CatalogUnavailable(_) => plain,
        }
    }
}

impl From<Diagnostic> for SqlError {
    fn from(diagnostic: Diagnostic) -> Self {
        SqlError::Postgres(Box::new(diagnostic))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SqlState(pub &'static str);

impl SqlState {
    pub const CONNECTION_FAILURE: Self = Self("08006");
    pub const TRANSACTION_RESOLUTION_UNKNOWN: Self = Self("08007");
    pub const PROTOCOL_VIOLATION: Self = Self("08P01");
    pub const FEATURE_NOT_SUPPORTED: Self = Self("0A000");
    pub const CHARACTER_NOT_IN_REPERTOIRE: Self = Self("22021");
    pub const INVALID_PARAMETER_VALUE: Self = Self("22023");
    pub const INVALID_BINARY_REPRESENTATION: Self = Self("22P03");
    pub const BAD_COPY_FILE_FORMAT: Self = Self("22P04");
    pub const ACTIVE_SQL_TRANSACTION: Self = Self("25001");
    pub const NO_ACTIVE_SQL_TRANSACTION: Self = Self("25P01");
    pub const IN_FAILED_SQL_TRANSACTION: Self = Self("25P02");
    pub const INVALID_SQL_STATEMENT_NAME: Self = Self("26000");
    pub const INVALID_AUTHORIZATION: Self = Self("28000");
    pub const INVALID_PASSWORD: Self = Self("28P01");
    pub const INVALID_CURSOR_NAME: Self = Self("34000");
    pub const INVALID_SAVEPOINT: Self = Self("3B001");
    pub const SERIALIZATION_FAILURE: Self = Self("40001");
    pub const DEADLOCK_DETECTED: Self = Self("40P01");
    pub const INSUFFICIENT_PRIVILEGE: Self = Self("42501");
    pub const SYNTAX_ERROR: Self = Self("42601");
    pub const UNDEFINED_OBJECT: Self = Self("42704");
    pub const UNDEFINED_TABLE: Self = Self("42P01");
    pub const UNDEFINED_PARAMETER: Self = Self("42P02");
    pub const DUPLICATE_CURSOR: Self = Self("42P03");
    pub const DUPLICATE_PREPARED_STATEMENT: Self = Self("42P05");
    pub const TOO_MANY_CONNECTIONS: Self = Self("53300");
    pub const PROGRAM_LIMIT_EXCEEDED: Self = Self("54000");
    pub const STATEMENT_TOO_COMPLEX: Self = Self("54001");
    pub const OBJECT_NOT_IN_PREREQUISITE_STATE: Self = Self("55000");
    pub const OBJECT_IN_USE: Self = Self("55006");
    pub const LOCK_NOT_AVAILABLE: Self = Self("55P03");
    pub const QUERY_CANCELED: Self = Self("57014");
    pub const CRASH_SHUTDOWN: Self = Self("57P02");
    pub const SYSTEM_ERROR: Self = Self("58000");
    /// What a shell's guard raises, because `WHEN OTHERS` cannot catch it. Clients see `0A000`.
    pub const GUARD: Self = Self("P0004");
    /// A worker's answer to a cut whose stamp it cannot accept. No client sees it.
    pub const OFFER_DECLINED: Self = Self("HD003");
    pub const INTERNAL_ERROR: Self = Self("XX000");
}

/// The field codes of an error or a notice.
pub mod field {
    pub const SEVERITY: u8 = b'S';
    pub const SEVERITY_UNTRANSLATED: u8 = b'V';
    pub const CODE: u8 = b'C';
    pub const MESSAGE: u8 = b'M';
    pub const DETAIL: u8 = b'D';
    pub const HINT: u8 = b'H';
    pub const POSITION: u8 = b'P';
    pub const INTERNAL_POSITION: u8 = b'p';
    pub const INTERNAL_QUERY: u8 = b'q';
    pub const CONTEXT: u8 = b'W';
    pub const SCHEMA: u8 = b's';
    pub const TABLE: u8 = b't';
    pub const COLUMN: u8 = b'c';
    pub const DATA_TYPE: u8 = b'd';
    pub const CONSTRAINT: u8 = b'n';
    pub const FILE: u8 = b'F';
    pub const LINE: u8 = b'L';
    pub const ROUTINE: u8 = b'R';
    /// Howdah's own: a worker adds it to an error that came before its statement began to run.
    pub const BEFORE_EXECUTION: u8 = b'b';
}

/// The fields of an `ErrorResponse` or a `NoticeResponse`.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{}", self.message())]
pub struct Diagnostic {
    fields: Vec<(u8, String)>,
}

impl Diagnostic {
    pub fn new(severity: &str, code: &str, message: &str) -> Self {
        Diagnostic { fields: Vec::new() }.with_severity(severity).with(field::CODE, code).with(field::MESSAGE, message)
    }

    pub fn parse(body: &[u8]) -> Self {
        let fields = body.split(|&byte| byte == 0).filter_map(<[u8]>::split_first);
        Diagnostic { fields: fields.map(|(&code, text)| (code, String::from_utf8_lossy(text).into_owned())).collect() }
    }

    pub fn get(&self, code: u8) -> Option<&str> {
        self.fields.iter().find(|(known, _)| *known == code).map(|(_, text)| text.as_str())
    }

    pub fn code(&self) -> &str {
        self.get(field::CODE).unwrap_or_default()
    }

    pub fn message(&self) -> &str {
        self.get(field::MESSAGE).unwrap_or_default()
    }

    pub fn with(self, code: u8, text: impl Into<String>) -> Self {
        let mut changed = self.without(&[code]);
        changed.fields.push((code, text.into()));
        changed
    }

    pub fn with_severity(self, severity: &str) -> Self {
        self.with(field::SEVERITY, severity).with(field::SEVERITY_UNTRANSLATED, severity)
    }

    pub fn without(mut self, codes: &[u8]) -> Self {
        self.fields.retain(|(code, _)| !codes.contains(code));
        self
    }

    /// Appends a whole frame: `tag` says whether it is an error or a notice.
    pub fn encode(&self, tag: u8, out: &mut BytesMut) {
        frame::write(out, tag, |body| {
            for (code, text) in &self.fields {
                body.put_u8(*code);
                frame::put_cstr(body, text);
            }
            body.put_u8(0);
        });
    }
}
