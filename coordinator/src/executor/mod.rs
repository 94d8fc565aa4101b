//! Runs one session's plans and calls on the worker groups.
//!
//! A step is routed to groups (`route`) and becomes work for each (`steps`, `inputs`, `render`). The work is sent on
//! leases (`carrier`), and what comes back is read as one flight (`flight`).

mod agreement;
mod appending;
mod call;
mod carrier;
mod claims;
mod clock;
mod delivered;
mod delivery;
mod errands;
mod events;
mod faults;
mod flight;
mod global_index;
mod inputs;
mod locking;
mod merge;
mod offers;
mod order;
mod render;
mod retention;
mod roster;
mod route;
mod rows;
mod scope;
mod scratch;
mod sequences;
mod settings;
mod shapes;
mod signals;
mod skipping;
mod spool;
mod spread;
mod stages;
mod standbys;
mod steps;
mod supplied;
mod trace;
mod types;
mod work;

pub use appending::Filling;
pub use call::{Call, Reply};
pub use carrier::Holding;
pub use claims::EVERY_SHARD;
pub use clock::TransactionClock;
pub use errands::KnownSequences;
pub use flight::{Flight, Member, Piece};
pub use offers::Offers;
pub use route::{CurrentRow, Place, Placed, Routed};
pub use rows::Rows;
pub use scope::Scopes;
pub use settings::{FORCED, OBSERVED, REPORTED, Settings};
pub use shapes::Shapes;
pub use signals::terminated;
pub use stages::Staged;
pub use steps::{Execution, Usage};
pub use trace::{Moved, Trace};
pub use work::{Formats, Origin, Work, Writing, fixed, statement};

use crate::Coordinator;
use crate::coordinator::now;
use crate::link::Leases;
use crate::registry::{Interrupt, State};
use crate::transaction::{Block, Transaction};
use crate::wire::Client;
use bytes::Bytes;
use howdah_common::catalog::Catalog;
use howdah_common::error::SqlResult;
use howdah_common::ids::{DatabaseId, GroupId, SchemaVersion, ShardId};
use howdah_proto::tasks::Name;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;

pub struct Executor {
    pub coordinator: Arc<Coordinator>,
    /// Use [`Executor::client`] for a statement's results.
    pub client: Client,
    pub leases: Leases,
    pub role: String,
    pub settings: Arc<Settings>,
    pub transaction: Transaction,
    /// `database NUL role`.
    login: Bytes,
    login_version: SchemaVersion,
    database: DatabaseId,
    /// What the statement is planned against, without the transaction's own changes.
    planned: Arc<Catalog>,
    attempt: Attempt,
    /// The newest schema version that a worker has reported.
    newest_version: SchemaVersion,
    names: scope::Names,
    /// The tasks that have not ended, and those of them that [`Executor::start`] began.
    unfinished: Vec<events::Unfinished>,
    started: Vec<Flight>,
    spread: spread::Spread,
    /// Present while a statement is measured.
    pub trace: Option<Box<Trace>>,
    horizons: BTreeMap<GroupId, global_index::Horizon>,
}

/// One try at a statement.
#[derive(Default)]
struct Attempt {
    /// In microseconds since 1970.
    began: u64,
    /// PostgreSQL times each task, but a statement may be several, and may wait outside them.
    deadline: Option<Instant>,
    /// It has had effects or sent results, so it goes on even if the schema changes.
    is_under_way: bool,
    has_answered: bool,
    has_effects: bool,
    is_query: bool,
    /// Nothing came before it in its transaction, so it can be rolled back and tried again.
    is_first: bool,
    /// A group declined the stamp that it was offered.
    was_declined: bool,
    /// A cut-over has come between its plan and its claim.
    was_displaced: bool,
    /// The replica that its next lease in that group reads, and how stale that may be.
    replica: Option<(GroupId, ShardId, Duration)>,
    detour: Option<Box<standbys::Detour>>,
    interrupt: Option<Interrupt>,
    index_batch: Option<global_index::Batch>,
    /// The groups that retain a snapshot for it.
    retainers: Vec<GroupId>,
    stocks: errands::Undelivered,
    /// The signals to other sessions that it has sent.
    signals: Vec<tokio::task::JoinHandle<()>>,
}

impl Executor {
    pub fn new(
        coordinator: Arc<Coordinator>,
        client: Client,
        role: String,
        database: String,
        settings: Settings,
    ) -> Self {
        let (planned, settings) = (coordinator.view(), Arc::new(settings));
        Executor {
            client,
            leases: Leases::new(coordinator.registry.clone()),
            login: format!("{database}\0{role}").into(),
            login_version: planned.plan_version,
            role,
            transaction: Transaction::new(Default::default(), settings.clone()),
            settings,
            database: DatabaseId(0),
            newest_version: planned.schema_version,
            planned,
            attempt: Attempt::default(),
            names: scope::Names::default(),
            unfinished: Vec::new(),
            started: Vec::new(),
            spread: spread::Spread::default(),
            trace: None,
            horizons: BTreeMap::new(),
            coordinator,
        }
    }

    pub fn complete_login(&mut self, database: DatabaseId) {
        self.database = database;
        let mut activity = self.leases.handle.activity.lock();
        (activity.database, activity.role) = (database, self.role.clone());
        drop(activity);
        self.forget_names();
        self.end_statement();
    }

    pub fn coordinator(&self) -> &Arc<Coordinator> {
        &self.coordinator
    }

    /// Once the client has been sent part of a result, the statement cannot be tried again.
    pub fn client(&mut self) -> &mut Client {
        (self.attempt.is_under_way, self.attempt.has_answered) = (true, true);
        &mut self.client
    }

    pub fn database(&self) -> DatabaseId {
        self.database
    }

    pub fn database_name(&self) -> String {
        String::from_utf8_lossy(self.login.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
    }

    /// Work that must reach them all calls [`Executor::hold_groups`] first.
    pub fn groups(&self) -> Vec<GroupId> {
        self.planned.serving_groups().collect()
    }

    /// The newest catalog, with the transaction's own changes.
    pub fn catalog(&self) -> Arc<Catalog> {
        self.transaction.overlay(self.coordinator.view())
    }

    /// The catalog that the statement is planned and routed by.
    pub fn planned_catalog(&self) -> Arc<Catalog> {
        match &self.transaction.snapshot {
            _ if self.transaction.changes.is_some() => self.catalog(),
            Some(snapshot) => snapshot.clone(),
            None => self.planned.clone(),
        }
    }

    pub fn begin_statement(&mut self) {
        let (began, is_first) = (now(), !self.transaction.is_open());
        if is_first {
            self.transaction.renew(self.coordinator.new_transaction(began), self.settings.clone());
        }
        self.end_spread();
        self.trace = None;
        let deadline = self.settings.statement_timeout.map(|timeout| Instant::now() + timeout);
        self.attempt = Attempt { began, deadline, is_first, ..Attempt::default() };
        self.planned = self.coordinator.view();
        if self.database == DatabaseId(0) {
            self.login_version = self.planned.plan_version;
        }
        let mut activity = self.leases.handle.activity.lock();
        (activity.transaction, activity.state, activity.statement_start) =
            (self.transaction.id, State::Active, Some(began));
    }

    /// Undoes a statement whose transaction held nothing before it, and its output from that position on.
    pub async fn start_over(&mut self, output: usize) -> SqlResult<()> {
        let deadline = self.attempt.deadline;
        self.quiesce().await;
        self.roll_back().await;
        self.client.retract(output);
        self.catch_up().await?;
        self.begin_statement();
        self.begin_regardless();
        self.attempt.deadline = deadline;
        Ok(())
    }

    pub fn end_statement(&mut self) {
        self.end_spread();
        if !self.transaction.is_open() {
            self.drop_scratch_tables();
        }
    }

    /// From here on the statement's tasks run whatever the schema version.
    pub fn begin_regardless(&mut self) {
        self.attempt.is_under_way = true;
    }

    /// Takes what the statement has done so far as preparation, which may be repeated.
    pub fn allow_replanning(&mut self) {
        self.attempt.is_under_way = false;
    }

    /// For a procedure, whose commits no rollback would undo.
    pub fn forbid_repetition(&mut self) {
        self.attempt.is_query = false;
    }

    pub fn is_under_way(&self) -> bool {
        self.attempt.is_under_way
    }

    /// Whether a rollback would leave the client with no trace of the statement.
    pub fn is_repeatable(&self) -> bool {
        self.attempt.is_query && !self.attempt.has_answered
    }

    pub fn has_only_read(&self) -> bool {
        self.is_repeatable() && !self.attempt.has_effects
    }

    /// Whether a schema change or a distributed commit has come between the statement's plan and its tasks.
    pub fn was_overtaken(&self) -> bool {
        self.attempt.was_declined || self.newest_version > self.planned.schema_version
    }

    pub async fn catch_up(&mut self) -> SqlResult<()> {
        self.coordinator.reach(self.newest_version).await
    }

    pub fn in_transaction(&self) -> bool {
        self.transaction.is_open()
    }

    pub fn in_block(&self) -> bool {
        self.transaction.block == Block::Explicit
    }

    /// Closes the connections that were kept for this session, with whatever it has left on them.
    pub fn give_up_connections(&mut self) {
        self.leases.give_up_parked();
    }

    /// Closes the workers' idle connections to a database.
    pub async fn disconnect_database(&mut self, name: &str) -> SqlResult<()> {
        for group in self.groups() {
            let name = Name { name: name.into() };
            self.coordinator.ask_worker(group, |mut worker| async move { worker.disconnect(name).await }).await?;
        }
        Ok(())
    }
}
