//! The sessions of this coordinator, as other tasks reach them.

use crate::coordinator::now;
use futures::future::{AbortHandle, AbortRegistration};
use howdah_common::ids::{CoordinatorId, DatabaseId, TransactionId};
use howdah_proto::sessions::sessions_server::{Sessions, SessionsServer};
use howdah_proto::sessions::{CancelRequest, Cancelled, ListRequest, Session, SessionList, SignalRequest};
use howdah_proto::tasks::Event;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tonic::{Request, Response, Status};

/// A session's number is its process id to the client. The bits above these name its coordinator.
const SERIAL_BITS: u32 = 24;
/// How much of a statement others can see, as in PostgreSQL.
const SHOWN_QUERY: usize = 1023;

pub enum Inbound {
    Event(Event),
    /// One of the streams to the workers has ended.
    LinkLost,
    Interrupt(Interrupt),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Interrupt {
    Cancel,
    Timeout,
    Deadlock(TransactionId),
}

pub struct Handle {
    pub number: u32,
    pub secret: i32,
    pub activity: Mutex<Activity>,
    /// The classes of shard that its transaction may use, which a cut-over waits for.
    pub claims: AtomicU64,
    /// Bounded by each lease's credit.
    inbox: UnboundedSender<Inbound>,
    terminator: Mutex<Option<AbortHandle>>,
}

/// Times are in microseconds since 1970.
#[derive(Default)]
pub struct Activity {
    pub database: DatabaseId,
    pub role: String,
    pub application: String,
    pub transaction: TransactionId,
    pub state: State,
    pub statement_start: Option<u64>,
    pub address: Option<SocketAddr>,
    idle_since: Option<u64>,
    connected: u64,
    query: String,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum State {
    #[default]
    Idle,
    Active,
    InTransaction,
    Failed,
}

impl Activity {
    pub fn is_busy_since(&self, time: u64) -> bool {
        self.state == State::Active && self.statement_start < Some(time)
    }

    pub fn become_idle(&mut self, state: State) {
        (self.state, self.idle_since) = (state, Some(now()));
    }

    pub fn set_query(&mut self, text: &str) {
        text[..text.floor_char_boundary(SHOWN_QUERY)].clone_into(&mut self.query);
    }

    fn describe(&self, number: u32) -> Session {
        let state = match self.state {
            State::Idle => "idle",
            State::Active => "active",
            State::InTransaction => "idle in transaction",
            State::Failed => "idle in transaction (aborted)",
        };
        Session {
            number,
            database: self.database.0,
            role: self.role.clone(),
            application: self.application.clone(),
            connected: self.connected,
            transaction_start: (self.state != State::Idle).then_some(self.transaction.started),
            query_start: self.statement_start,
            state: state.into(),
            state_change: if self.state == State::Active { self.statement_start } else { self.idle_since },
            address: self.address.map(|address| address.ip().to_canonical().to_string()),
            port: self.address.map(|address| address.port().into()),
            query: self.query.clone(),
        }
    }
}

pub struct Registry {
    coordinator: CoordinatorId,
    table: Mutex<Table>,
}

struct Table {
    sessions: FxHashMap<u32, Arc<Handle>>,
    serial: u32,
}

pub fn coordinator_of(session: u32) -> CoordinatorId {
    CoordinatorId((session >> SERIAL_BITS).into())
}

impl Handle {
    /// A session that is terminated stops wherever it waits, as if its coordinator had died.
    pub fn allow_termination(&self) -> AbortRegistration {
        let (terminator, registration) = AbortHandle::new_pair();
        *self.terminator.lock() = Some(terminator);
        registration
    }

    pub fn send(&self, inbound: Inbound) {
        self.inbox.send(inbound).ok();
    }
}

impl Registry {
    pub fn new(coordinator: CoordinatorId) -> Self {
        Registry { coordinator, table: Mutex::new(Table { sessions: FxHashMap::default(), serial: rand::random() }) }
    }

    pub fn add(&self) -> (Arc<Handle>, UnboundedReceiver<Inbound>) {
        let mut table = self.table.lock();
        let number = loop {
            table.serial = table.serial.wrapping_add(1) % (1 << SERIAL_BITS);
            let number = (self.coordinator.0 as u32) << SERIAL_BITS | table.serial;
            if !table.sessions.contains_key(&number) {
                break number;
            }
        };
        let (inbox, receiver) = unbounded_channel();
        let activity = Mutex::new(Activity { connected: now(), ..Activity::default() });
        let handle = Arc::new(Handle {
            number,
            secret: rand::random(),
            activity,
            claims: AtomicU64::new(0),
            inbox,
            terminator: Mutex::default(),
        });
        table.sessions.insert(number, handle.clone());
        (handle, receiver)
    }

    pub fn remove(&self, session: u32) {
        self.table.lock().sessions.remove(&session);
    }

    pub fn sessions(&self) -> Vec<Arc<Handle>> {
        self.table.lock().sessions.values().cloned().collect()
    }

    pub fn describe(&self) -> Vec<Session> {
        self.sessions().iter().map(|session| session.activity.lock().describe(session.number)).collect()
    }

    pub fn deliver(&self, session: u32, inbound: Inbound) {
        if let Some(handle) = self.table.lock().sessions.get(&session) {
            handle.send(inbound);
        }
    }

    /// Returns once a terminated session has ended.
    pub async fn signal(&self, SignalRequest { session, role, terminates }: SignalRequest) {
        let found = self.table.lock().sessions.get(&session).cloned();
        let Some(handle) = found.filter(|handle| handle.activity.lock().role == role) else { return };
        let terminator = handle.terminator.lock().clone();
        match terminator.filter(|_| terminates) {
            Some(terminator) => {
                terminator.abort();
                handle.inbox.closed().await;
            }
            None => handle.send(Inbound::Interrupt(Interrupt::Cancel)),
        }
    }

    pub fn cancel(&self, session: u32, secret: i32) {
        if let Some(handle) = self.table.lock().sessions.get(&session).filter(|handle| handle.secret == secret) {
            handle.send(Inbound::Interrupt(Interrupt::Cancel));
        }
    }
}

pub fn service(registry: Arc<Registry>) -> SessionsServer<Registry> {
    SessionsServer::from_arc(registry)
}

#[tonic::async_trait]
impl Sessions for Registry {
    async fn cancel(&self, request: Request<CancelRequest>) -> Result<Response<Cancelled>, Status> {
        Registry::cancel(self, request.get_ref().session, request.get_ref().secret);
        Ok(Response::new(Cancelled {}))
    }

    async fn signal(&self, request: Request<SignalRequest>) -> Result<Response<Cancelled>, Status> {
        Registry::signal(self, request.into_inner()).await;
        Ok(Response::new(Cancelled {}))
    }

    async fn list(&self, _: Request<ListRequest>) -> Result<Response<SessionList>, Status> {
        Ok(Response::new(SessionList { sessions: self.describe() }))
    }
}
