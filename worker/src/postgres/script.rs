//! Turns statements into extended-protocol messages, and picks out of the replies what a coordinator needs.

use super::connection::Connection;
use bytes::{Buf, BufMut, Bytes, BytesMut};
use hashlink::LruCache;
use howdah_common::error::{Diagnostic, field};
use howdah_common::frame::{self, Frame, backend, frontend};
use howdah_proto::tasks::{Action, Stamp, Statement};
use std::collections::VecDeque;
use std::io;

/// How many statements a connection keeps prepared, and the longest that it keeps.
const KEPT_STATEMENTS: usize = 512;
const KEPT_STATEMENT_SIZE: usize = 128 << 10;
/// The code of the notice that `howdah.mark_snapshot()` raises.
const SNAPSHOT_MARK: &str = "HD002";

pub struct PreparedStatements {
    /// By the body of the Parse message.
    known: LruCache<Bytes, Prepared>,
    /// Dropped from `known`, but not yet closed.
    unclosed: Vec<String>,
    named: u64,
}

struct Prepared {
    name: String,
    reuse: u64,
}

impl Default for PreparedStatements {
    fn default() -> Self {
        PreparedStatements { known: LruCache::new_unbounded(), unclosed: Vec::new(), named: 0 }
    }
}

impl PreparedStatements {
    fn remember(&mut self, parse: Bytes, prepared: Prepared) {
        self.unclosed.extend(self.known.insert(parse, prepared).map(|replaced| replaced.name));
        if self.known.len() > KEPT_STATEMENTS {
            self.unclosed.extend(self.known.remove_lru().map(|(_, oldest)| oldest.name));
        }
    }
}

/// The reply that PostgreSQL owes for one message.
enum Expected {
    Parsed(Option<(Bytes, Prepared)>),
    Bound { takes_snapshot: bool },
    Closed,
    Described { quiet: bool },
    Executed { quiet: bool, takes_data: bool },
    Ready,
}

#[derive(Default)]
pub struct Script {
    expected: VecDeque<Expected>,
    output: BytesMut,
    pub failed: bool,
    /// Goes to the coordinator with the next output.
    pub proposal: Option<Stamp>,
    /// The statement that was bound under a cut has its snapshot.
    pub has_snapshot: bool,
    /// A `COPY` waits for data that is still to come from the coordinator.
    pub takes_data: bool,
    pub diverted_bytes: u64,
    /// Its output has some.
    pub has_notifications: bool,
}

impl Script {
    pub fn is_finished(&self) -> bool {
        self.expected.is_empty()
    }

    pub fn take_output(&mut self) -> Bytes {
        std::mem::take(&mut self.output).freeze()
    }

    /// Drops the unsent output from the first row or error on.
    pub fn drop_results(&mut self) {
        let kept = frame::frames(&self.output).take_while(|it| !matches!(it.tag(), backend::DATA_ROW | backend::ERROR));
        self.output.truncate(kept.map(|message| message.0.len()).sum());
    }

    /// Takes the rows out of the unsent output, and hands their bodies to `take`.
    pub fn divert_rows(&mut self, mut take: impl FnMut(&[u8])) {
        for message in frame::frames(&self.take_output()) {
            if message.tag() == backend::DATA_ROW {
                self.diverted_bytes += message.0.len() as u64;
                take(message.body());
            } else {
                self.pass_on(message.0);
            }
        }
    }

    pub fn pass_on(&mut self, output: &[u8]) {
        self.output.put_slice(output);
    }

    /// Fails the script with an error of the worker's own.
    pub fn fail(&mut self, error: Diagnostic) {
        self.failed = true;
        error.encode(backend::ERROR, &mut self.output);
    }

    /// Closes the statements that are no longer kept. It comes first, where no error can make PostgreSQL skip it.
    pub fn close_unkept(&mut self, connection: &mut Connection) {
        for name in std::mem::take(&mut connection.statements.unclosed) {
            self.close(connection, b'S', &name);
            // Nothing follows it in a task that declines its cut, and PostgreSQL would keep the reply back.
            self.flush(connection);
        }
    }

    pub fn push(&mut self, connection: &mut Connection, statement: &Statement) {
        match statement.action() {
            Action::Run | Action::StreamIn => {
                self.bind(connection, statement, None, false);
                self.execute(connection, statement);
            }
            Action::Describe => drop(self.describe(connection, statement, statement.quiet)),
            Action::Open => self.bind(connection, statement, None, false),
            Action::Fetch => self.execute(connection, statement),
            Action::Close => self.close(connection, b'P', &statement.portal),
        }
    }

    /// Adds one of the worker's own statements, with text parameters.
    pub fn push_sql(&mut self, connection: &mut Connection, sql: &str, parameters: &[&str]) {
        let mut bind = BytesMut::new();
        bind.put_u16(0);
        bind.put_u16(parameters.len() as u16);
        parameters.iter().for_each(|value| frame::put_value(&mut bind, Some(value.as_bytes())));
        bind.put_u16(0);
        let parse = [sql.as_bytes(), &[0; 3]].concat().into();
        self.push(connection, &Statement { parse, bind: bind.freeze(), reuse: 1, ..Statement::default() });
    }

    /// Prepares and describes a statement, which takes its table locks. Returns its name.
    pub fn describe(&mut self, connection: &mut Connection, statement: &Statement, quiet: bool) -> String {
        let name = self.parse(connection, statement);
        write_target(&mut connection.unsent, frontend::DESCRIBE, b'S', &name);
        self.expected.push_back(Expected::Described { quiet });
        name
    }

    /// `name` is what [`Script::describe`] returned, if it was called.
    pub fn bind(
        &mut self,
        connection: &mut Connection,
        statement: &Statement,
        name: Option<String>,
        takes_snapshot: bool,
    ) {
        let name = name.unwrap_or_else(|| self.parse(connection, statement));
        frame::write(&mut connection.unsent, frontend::BIND, |body| {
            frame::put_cstr(body, &statement.portal);
            frame::put_cstr(body, &name);
            body.put_slice(&statement.bind);
        });
        self.expected.push_back(Expected::Bound { takes_snapshot });
        if takes_snapshot {
            self.flush(connection);
        }
    }

    pub fn execute(&mut self, connection: &mut Connection, statement: &Statement) {
        if statement.describe_rows {
            write_target(&mut connection.unsent, frontend::DESCRIBE, b'P', &statement.portal);
            self.expected.push_back(Expected::Described { quiet: false });
        }
        frame::write(&mut connection.unsent, frontend::EXECUTE, |body| {
            frame::put_cstr(body, &statement.portal);
            body.put_u32(statement.row_limit);
        });
        self.takes_data = statement.action() == Action::StreamIn;
        let takes_data = self.takes_data || statement.copy_data.is_some();
        self.expected.push_back(Expected::Executed { quiet: statement.quiet, takes_data });
        if let Some(data) = &statement.copy_data {
            write_copy_data(connection, data);
            frame::write(&mut connection.unsent, frontend::COPY_DONE, |_| {});
        }
    }

    pub fn stream_data(&mut self, connection: &mut Connection, data: &[u8]) {
        if self.takes_data {
            write_copy_data(connection, data);
        }
    }

    pub fn end_stream(&mut self, connection: &mut Connection, complete: bool) {
        if std::mem::take(&mut self.takes_data) {
            end_copy(connection, complete);
            self.sync(connection);
        }
    }

    pub fn flush(&mut self, connection: &mut Connection) {
        frame::write(&mut connection.unsent, frontend::FLUSH, |_| {});
    }

    /// Ends the script. PostgreSQL ignores a Sync during `COPY`, so a stream sends its own at its end.
    pub fn sync(&mut self, connection: &mut Connection) {
        if !self.takes_data {
            frame::write(&mut connection.unsent, frontend::SYNC, |_| {});
            // Any message stops PostgreSQL's idle timeouts. Only the coordinator knows whether the session is idle.
            self.flush(connection);
            self.expected.push_back(Expected::Ready);
        }
    }

    fn parse(&mut self, connection: &mut Connection, statement: &Statement) -> String {
        let statements = &mut connection.statements;
        let mut kept = None;
        if statement.reuse != 0 && statement.parse.len() <= KEPT_STATEMENT_SIZE {
            if let Some(known) = statements.known.get(&statement.parse).filter(|known| known.reuse == statement.reuse) {
                return known.name.clone();
            }
            statements.named += 1;
            let prepared = Prepared { name: format!("howdah_{}", statements.named), reuse: statement.reuse };
            kept = Some((Bytes::copy_from_slice(&statement.parse), prepared));
        }
        let name = kept.as_ref().map(|(_, prepared)| prepared.name.clone()).unwrap_or_default();
        frame::write(&mut connection.unsent, frontend::PARSE, |body| {
            frame::put_cstr(body, &name);
            body.put_slice(&statement.parse);
        });
        self.expected.push_back(Expected::Parsed(kept));
        name
    }

    fn close(&mut self, connection: &mut Connection, kind: u8, name: &str) {
        write_target(&mut connection.unsent, frontend::CLOSE, kind, name);
        self.expected.push_back(Expected::Closed);
    }

    /// Works through the whole messages that have arrived.
    pub fn absorb(&mut self, connection: &mut Connection) -> io::Result<()> {
        let mut received = std::mem::take(&mut connection.received);
        let mut used = 0;
        for message in frame::frames(&received) {
            used += message.0.len();
            if self.accept(connection, message)? {
                self.output.reserve(received.len() - used + message.0.len());
                self.output.put_slice(message.0);
            }
        }
        received.advance(used);
        received.reserve(frame::declared_size(&received).unwrap_or(0).saturating_sub(received.len()));
        connection.received = received;
        Ok(())
    }

    /// Returns whether the coordinator gets the message.
    fn accept(&mut self, connection: &mut Connection, message: Frame) -> io::Result<bool> {
        let is_wanted = matches!(
            self.expected.front(),
            Some(Expected::Described { quiet: false } | Expected::Executed { quiet: false, .. })
        );
        match message.tag() {
            backend::DATA_ROW | backend::COPY_DATA | backend::PARAMETER_DESCRIPTION => Ok(is_wanted),
            backend::COPY_OUT | backend::COPY_DONE => Ok(is_wanted),
            backend::PARAMETER_STATUS => Ok(false),
            backend::NOTIFICATION => {
                self.has_notifications = true;
                Ok(true)
            }
            backend::NOTICE => {
                let notice = Diagnostic::parse(message.body());
                // PostgreSQL goes on to report success, though no standby may have the commit.
                if notice.get(field::ROUTINE) == Some("SyncRepWaitForLSN") {
                    return Err(io::Error::other("a commit's wait for a standby was cancelled"));
                }
                let is_mark = notice.code() == SNAPSHOT_MARK;
                self.has_snapshot |= is_mark;
                Ok(!is_mark)
            }
            backend::COPY_IN => match self.expected.front() {
                Some(Expected::Executed { takes_data: true, .. }) => Ok(self.takes_data),
                _ => Err(io::Error::other("PostgreSQL asks for data that nobody will send")),
            },
            backend::ERROR => self.accept_error(connection, message).map(|()| false),
            _ => self.accept_reply(connection, message).map(|()| is_wanted),
        }
    }

    fn accept_error(&mut self, connection: &mut Connection, message: Frame) -> io::Result<()> {
        let mut error = Diagnostic::parse(message.body());
        if error.get(field::SEVERITY_UNTRANSLATED) != Some("ERROR") {
            return Err(io::Error::other(error));
        }
        // A function has deallocated the statement.
        if error.get(field::ROUTINE) == Some("FetchPreparedStatement") {
            connection.statements.known.clear();
        }
        if connection.earlier_draws.as_ref().is_some_and(|draws| !draws.is_empty()) {
            error = super::pool::explain_missing_draw(error);
        }
        if matches!(self.expected.front(), Some(Expected::Parsed(_) | Expected::Bound { .. })) {
            error = error.with(field::BEFORE_EXECUTION, "");
        }
        connection.settings.note_rollback();
        self.fail(error);
        self.takes_data = false;
        self.expected.retain(|expected| matches!(expected, Expected::Ready));
        if self.expected.is_empty() {
            self.sync(connection);
        }
        Ok(())
    }

    fn accept_reply(&mut self, connection: &mut Connection, message: Frame) -> io::Result<()> {
        match (self.expected.pop_front(), message.tag()) {
            (Some(Expected::Parsed(kept)), backend::PARSE_COMPLETE) => {
                if let Some((parse, prepared)) = kept {
                    connection.statements.remember(parse, prepared);
                }
            }
            (Some(Expected::Bound { takes_snapshot }), backend::BIND_COMPLETE) => self.has_snapshot |= takes_snapshot,
            (Some(Expected::Executed { .. }), backend::COMMAND_COMPLETE) => match message.body() {
                b"ROLLBACK\0" => connection.settings.note_rollback(),
                b"DISCARD SEQUENCES\0" => connection.earlier_draws.iter_mut().for_each(String::clear),
                b"DISCARD ALL\0" => {
                    connection.statements.known.clear();
                    connection.settings.note_reset();
                }
                _ => {}
            },
            (Some(Expected::Ready), backend::READY) => {
                connection.status = message.body().first().copied().unwrap_or_default();
                if connection.is_idle() {
                    connection.settings.note_transaction_end();
                }
            }
            (Some(Expected::Closed), backend::CLOSE_COMPLETE)
            | (Some(Expected::Described { .. }), backend::ROW_DESCRIPTION | backend::NO_DATA)
            | (Some(Expected::Executed { .. }), backend::EMPTY_QUERY | backend::PORTAL_SUSPENDED) => {}
            (_, tag) => return Err(io::Error::other(format!("PostgreSQL sent an unexpected {:?}", char::from(tag)))),
        }
        Ok(())
    }
}

fn write_target(out: &mut BytesMut, tag: u8, kind: u8, name: &str) {
    frame::write(out, tag, |body| {
        body.put_u8(kind);
        frame::put_cstr(body, name);
    });
}

fn write_copy_data(connection: &mut Connection, data: &[u8]) {
    frame::write(&mut connection.unsent, frontend::COPY_DATA, |body| body.put_slice(data));
}

fn end_copy(connection: &mut Connection, complete: bool) {
    if complete {
        frame::write(&mut connection.unsent, frontend::COPY_DONE, |_| {});
    } else {
        frame::write(&mut connection.unsent, frontend::COPY_FAIL, |body| frame::put_cstr(body, "cancelled"));
    }
}
