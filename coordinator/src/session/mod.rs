//! One client's conversation in PostgreSQL's protocol, from its login to its end.

mod adopted;
mod blocks;
mod cache;
mod columns;
mod constraints;
mod control;
mod copy;
mod copy_out;
mod current_of;
mod cursors;
mod dispatch;
mod errors;
mod explain;
mod extended;
mod fast_path;
mod firing;
mod giving_way;
mod indexed;
mod listening;
mod listing;
mod look_ups;
mod materialise;
mod named;
mod portals;
mod prepare;
mod query;
mod read_back;
mod settings;
mod shared_names;
mod simple;
mod stale_reads;
mod table_locks;

pub use crate::wire::Stream;
pub use cache::PlanCache;

use crate::Coordinator;
use crate::executor::{Executor, REPORTED, Settings, terminated};
use crate::registry::State;
use crate::transaction::Block;
use crate::wire::{Client, Message, protocol_violation};
use bytes::BufMut;
use dispatch::Portal;
use futures::future::Abortable;
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::frame::{self, backend, frontend};
use howdah_planner::plan::Parameter;
use rustc_hash::FxHashMap;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

/// How long a client that reads nothing is given to take the error that ends its session.
const LAST_WORDS: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Login {
    pub role: String,
    pub database: String,
    pub settings: Vec<(String, String)>,
    pub address: Option<SocketAddr>,
}

struct Session {
    executor: Executor,
    /// What the start-up packet set, to which `RESET` returns.
    defaults: Settings,
    /// What the client has been told.
    reported: Arc<Settings>,
    /// Both those of the protocol and those of `PREPARE`.
    statements: FxHashMap<String, named::Named>,
    portals: FxHashMap<String, Portal>,
    cursors: HashMap<String, cursors::Cursor>,
    /// After an error in the extended protocol, messages are skipped up to the next Sync.
    is_skipping: bool,
    just_bound: Option<portals::JustBound>,
    /// How long the client may now stay idle.
    patience: Option<Duration>,
    /// The literals of the statement that is being planned, which have become its parameters.
    examples: Vec<Parameter>,
    listening: listening::Listening,
    read_back: read_back::ReadBack,
    /// What `SET CONSTRAINTS` has left for the transaction's next query.
    postponed_modes: constraints::PostponedModes,
}

/// Runs a session for a client that has just been authenticated.
pub async fn serve(coordinator: Arc<Coordinator>, stream: Box<dyn Stream>, login: Login) {
    let mut defaults = Settings::default();
    login.settings.iter().for_each(|(name, value)| defaults.assign(name, Some(value)));
    let executor = Executor::new(coordinator, Client::new(stream), login.role, login.database, defaults.clone());
    let mut session = Session {
        executor,
        defaults,
        reported: Arc::default(),
        statements: FxHashMap::default(),
        portals: FxHashMap::default(),
        cursors: HashMap::new(),
        is_skipping: false,
        just_bound: None,
        patience: None,
        examples: Vec::new(),
        listening: Default::default(),
        read_back: Default::default(),
        postponed_modes: Default::default(),
    };
    let handle = &session.executor.leases.handle;
    handle.activity.lock().address = login.address;
    let termination = handle.allow_termination();
    if let Err(error) = Abortable::new(session.run(), termination).await.unwrap_or_else(|_| Err(terminated())) {
        let mut client = session.into_client();
        client.send_error(error.into_diagnostic().with_severity("FATAL"));
        tokio::time::timeout(LAST_WORDS, client.flush()).await.ok();
    }
}

impl Session {
    /// Gives up all that the session holds in the groups.
    fn into_client(self) -> Client {
        self.executor.client
    }

    /// An error ends the session.
    async fn run(&mut self) -> SqlResult<()> {
        Box::pin(self.log_in()).await?;
        self.report_settings();
        let handle = self.executor.leases.handle.clone();
        frame::write(&mut self.executor.client.unsent, backend::BACKEND_KEY, |body| {
            body.put_u32(handle.number);
            body.put_i32(handle.secret);
        });
        self.send_ready().await?;
        loop {
            let Message { tag, body } = match self.patience.take() {
                Some(patience) => Box::pin(self.next_message_within(patience)).await?,
                None => self.next_message().await?,
            };
            if let Some(bound) = self.just_bound.take_if(|_| !matches!(tag, frontend::DESCRIBE | frontend::EXECUTE))
                && let Err(error) = Box::pin(self.open_portal(bound)).await
            {
                Box::pin(self.report_error(error)).await?;
                self.is_skipping = true;
            }
            let outcome = match tag {
                frontend::TERMINATE => return Ok(()),
                frontend::SYNC => {
                    self.is_skipping = false;
                    self.end_implicit_transaction().await
                }
                _ if self.is_skipping => Ok(()),
                frontend::QUERY => self.query(body).await,
                frontend::PARSE => Box::pin(self.parse(body)).await,
                frontend::BIND => self.bind(body).await,
                frontend::DESCRIBE => self.describe(body),
                frontend::EXECUTE => self.execute(body).await,
                frontend::CLOSE => self.close(body).await,
                frontend::FLUSH => self.executor.client.flush().await,
                frontend::FUNCTION_CALL => Box::pin(self.call_function(body)).await,
                // What is left of a COPY that has failed.
                frontend::COPY_DATA | frontend::COPY_DONE | frontend::COPY_FAIL => Ok(()),
                _ => return Err(protocol_violation(format!("invalid frontend message type {tag}"))),
            };
            let is_owed_ready =
                !self.is_skipping && matches!(tag, frontend::SYNC | frontend::QUERY | frontend::FUNCTION_CALL);
            if let Err(error) = outcome {
                Box::pin(self.report_error(error)).await?;
                self.is_skipping = !is_owed_ready;
            }
            if is_owed_ready {
                self.send_ready().await?;
            } else {
                self.executor.client.flush_if_full().await?;
            }
        }
    }

    /// Meanwhile it passes on notifications, and drops cancels, which have nothing to stop.
    async fn next_message(&mut self) -> SqlResult<Message> {
        loop {
            let Executor { client, leases, .. } = &mut self.executor;
            tokio::select! {
                biased;
                _ = leases.receive() => {}
                // A Bind's answer may yet have to be taken back.
                message = client.read(self.just_bound.is_none()) => {
                    if self.listening.is_waiting() {
                        Box::pin(self.stop_listening()).await;
                    }
                    return message;
                }
            }
            if self.listening.is_waiting() {
                client.unsent.put(leases.unsolicited.split());
                Box::pin(self.check_listeners()).await?;
            }
        }
    }

    /// The groups do not count idle time, because the session may be busy in another.
    async fn next_message_within(&mut self, patience: Duration) -> SqlResult<Message> {
        let (state, what) = match self.executor.transaction.is_open() {
            true => (SqlState("25P03"), "idle-in-transaction"),
            false => (SqlState("57P05"), "idle-session"),
        };
        let expired = |_| Err(SqlError::raised(state, format!("terminating connection due to {what} timeout")));
        tokio::time::timeout(patience, self.next_message()).await.unwrap_or_else(expired)
    }

    async fn send_ready(&mut self) -> SqlResult<()> {
        self.report_settings();
        self.executor.release_claims();
        if self.listening.is_wanted() && !self.executor.transaction.is_open() {
            Box::pin(self.start_listening()).await?;
        }
        let Executor { client, leases, transaction, settings, .. } = &mut self.executor;
        self.patience =
            if transaction.is_open() { settings.idle_in_transaction_timeout } else { settings.idle_timeout };
        let (status, state) = match (transaction.is_open(), transaction.has_failed) {
            (false, _) => (b'I', State::Idle),
            (true, false) => (b'T', State::InTransaction),
            (true, true) => (b'E', State::Failed),
        };
        leases.handle.activity.lock().become_idle(state);
        if !leases.unsolicited.is_empty() && !transaction.is_open() {
            client.unsent.put(leases.unsolicited.split());
        }
        frame::write(&mut client.unsent, backend::READY, |body| body.put_u8(status));
        client.flush().await?;
        client.shrink();
        Ok(())
    }

    /// Shows others what the session is running.
    fn announce(&self, text: &str) {
        self.executor.leases.handle.activity.lock().set_query(text);
    }

    fn report_settings(&mut self) {
        if Arc::ptr_eq(&self.reported, &self.executor.settings) {
            return;
        }
        let known = std::mem::replace(&mut self.reported, self.executor.settings.clone());
        self.executor.leases.handle.activity.lock().application = self.reported.value("application_name").into();
        for name in REPORTED.into_iter().filter(|name| known.effective.get(name) != self.reported.effective.get(name)) {
            frame::write(&mut self.executor.client.unsent, backend::PARAMETER_STATUS, |body| {
                frame::put_cstr(body, name);
                frame::put_cstr(body, self.reported.value(name));
            });
        }
    }

    async fn end_implicit_transaction(&mut self) -> SqlResult<()> {
        match self.executor.transaction.block {
            Block::Implicit => return Box::pin(self.commit()).await,
            Block::None => self.drop_transaction_state(),
            Block::Explicit => {}
        }
        Ok(())
    }
}
