//! The connections that tasks run on.
//!
//! A connection on which a session may have left something (a temporary table, `currval`, a setting changed inside a
//! function) is parked for that session alone. Nobody else gets it: it is closed, unless all that it
//! holds is known and can be discarded.

mod eviction;
mod legacy;

pub use eviction::explain_missing_draw;

use super::admin::{self, Admin, PrepareError};
use super::connection::{Connection, ConnectionError, split_login};
use bytes::Bytes;
use eviction::Fate;
use hashlink::LinkedHashMap;
use howdah_common::error::{Diagnostic, SqlError, SqlState};
use howdah_proto::tasks::{Opening, Residue, Transaction};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, watch};

/// How long a task waits for a connection.
const PATIENCE: Duration = Duration::from_secs(30);
/// Connections left over for PostgreSQL's own reserve and for backends that are still exiting.
const SPARE: usize = 8;
/// How many of the most recent idle connections are searched for one that already has the right settings.
const SEARCHED: usize = 8;

pub struct Pool {
    socket_path: PathBuf,
    admin: Arc<Admin>,
    slots: Arc<Semaphore>,
    waiting: Mutex<Waiting>,
    returned: Notify,
    /// Whom each backend serves, or served last.
    owners: Arc<Mutex<FxHashMap<i32, Owner>>>,
}

#[derive(Default)]
struct Waiting {
    /// By login. The most recently used is last, and is reused first while it is warm.
    idle: HashMap<Bytes, Vec<Pooled>>,
    /// By session, oldest first.
    parked: LinkedHashMap<u64, Pooled>,
    /// By session, for those whose parked connection was wanted by others.
    fates: FxHashMap<u64, (Tenant, Fate)>,
}

/// A connection and its place in the pool. Dropping it closes it.
pub struct Pooled(Box<Slot>);

struct Slot {
    connection: Connection,
    /// The session that may have left something on it, and the stream which that session uses.
    tenant: Option<Tenant>,
    residue: Residue,
    /// It holds something that cannot be taken from its session.
    pinned: bool,
    schema_version: u64,
    owners: Arc<Mutex<FxHashMap<i32, Owner>>>,
    _permit: OwnedSemaphorePermit,
}

#[derive(Clone, Copy)]
pub struct Tenant {
    pub session: u64,
    pub stream: u64,
}

#[derive(Clone, Copy)]
pub struct Owner {
    pub session: u32,
    pub transaction: Option<Transaction>,
}

pub enum AcquireError {
    /// The client's own fault, such as a role that may not log in.
    Refused(Diagnostic),
    Unavailable(String),
}

enum Found {
    Ready(Pooled),
    Room(OwnedSemaphorePermit),
    /// The session's own or another's is being considered for eviction, until this closes.
    Examined(watch::Receiver<()>),
    /// The session's own has ended.
    Lost,
    Nothing,
}

impl Pool {
    pub async fn start(socket_path: PathBuf, admin: Arc<Admin>) -> anyhow::Result<Arc<Self>> {
        let query = "SELECT current_setting('max_connections')::int";
        let limit: i32 = admin.connect_anywhere().await?.query_one(query, &[]).await?.get(0);
        let reserved = 2 * admin::CONNECTIONS + SPARE;
        let size = (limit as usize).saturating_sub(reserved);
        anyhow::ensure!(size >= 4, "max_connections is {limit}, and a worker needs at least {}", reserved + 4);
        Ok(Arc::new(Pool {
            socket_path,
            admin,
            slots: Arc::new(Semaphore::new(size)),
            waiting: Mutex::default(),
            returned: Notify::new(),
            owners: Arc::default(),
        }))
    }

    pub fn socket_path(&self) -> &Path {
        &self.socket_path
    }

    pub fn owner_of(&self, process_id: i32) -> Option<Owner> {
        self.owners.lock().get(&process_id).copied()
    }

    pub async fn acquire(
        self: &Arc<Self>,
        opening: &Opening,
        settings: &[u8],
        schema_version: u64,
    ) -> Result<Pooled, AcquireError> {
        let pooled = match self.find(opening, settings) {
            Found::Ready(pooled) => pooled,
            found => {
                let waited = tokio::time::timeout(PATIENCE, self.obtain(found, opening, settings, schema_version));
                Box::pin(waited).await.unwrap_or_else(|_| {
                    let message = "all of a worker's connections to PostgreSQL are in use";
                    Err(AcquireError::Refused(Diagnostic::new("ERROR", SqlState::TOO_MANY_CONNECTIONS.0, message)))
                })?
            }
        };
        let owner = Owner { session: opening.session_number, transaction: opening.transaction };
        self.owners.lock().insert(pooled.process_id, owner);
        Ok(pooled)
    }

    fn find(self: &Arc<Self>, opening: &Opening, settings: &[u8]) -> Found {
        let mut waiting = self.waiting.lock();
        if let Some(mut own) = waiting.parked.remove(&opening.session) {
            own.0.pinned = false;
            if own.is_sound() {
                return Found::Ready(own);
            } else if opening.needs_parked {
                return Found::Lost;
            }
        }
        match waiting.fates.get(&opening.session) {
            Some((_, Fate::Examined(examination))) => return Found::Examined(examination.clone()),
            Some((_, Fate::Lost)) if opening.needs_parked => return Found::Lost,
            _ => {}
        }
        if let Some(idle) = waiting.idle.get_mut(&opening.login) {
            loop {
                let alike =
                    idle.iter().enumerate().rev().take(SEARCHED).find(|(_, pooled)| pooled.settings.are(settings));
                let alike = alike.map(|(index, _)| index).filter(|&index| idle[index].settings.can_become(settings));
                let Some(index) =
                    alike.or_else(|| idle.iter().rposition(|pooled| pooled.settings.can_become(settings)))
                else {
                    break;
                };
                let mut pooled = idle.remove(index);
                if pooled.0.schema_version >= opening.login_version && pooled.is_sound() {
                    return Found::Ready(pooled);
                }
            }
        }
        if self.slots.available_permits() == 0 {
            waiting.idle.retain(|_, idle| !idle.is_empty());
            waiting.idle.values_mut().max_by_key(|idle| idle.len()).map(|idle| idle.remove(0));
        }
        if let Ok(permit) = self.slots.clone().try_acquire_owned() {
            return Found::Room(permit);
        }
        self.start_eviction(&mut waiting).map_or(Found::Nothing, Found::Examined)
    }

    async fn obtain(
        self: &Arc<Self>,
        mut found: Found,
        opening: &Opening,
        settings: &[u8],
        schema_version: u64,
    ) -> Result<Pooled, AcquireError> {
        loop {
            match found {
                Found::Ready(pooled) => return Ok(pooled),
                Found::Room(permit) => return self.open(opening, permit, schema_version).await,
                Found::Examined(mut examination) => drop(examination.changed().await),
                Found::Lost => return Err(AcquireError::Refused(SqlError::session_lost().into_diagnostic())),
                Found::Nothing => tokio::select! {
                    () = self.returned.notified() => {}
                    Ok(permit) = self.slots.clone().acquire_owned() => {
                        return self.open(opening, permit, schema_version).await;
                    }
                },
            }
            found = self.find(opening, settings);
        }
    }

    async fn open(
        &self,
        opening: &Opening,
        permit: OwnedSemaphorePermit,
        schema_version: u64,
    ) -> Result<Pooled, AcquireError> {
        let refused =
            |code, error: PrepareError| AcquireError::Refused(Diagnostic::new("ERROR", code, &error.to_string()));
        let (database, _) = split_login(&opening.login);
        self.admin.prepare_database(database, opening.database_id).await.map_err(|error| match error {
            PrepareError::NoDatabase(_) => refused("3D000", error),
            PrepareError::Closed(_) => refused(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE.0, error),
            PrepareError::Failed(_) => AcquireError::Unavailable(error.to_string()),
        })?;
        let connection = Connection::open(&self.socket_path, &opening.login).await.map_err(|error| match error {
            // These are the server's own trouble, such as a shutdown or a full disk.
            ConnectionError::Postgres(error)
                if !["57", "58", "XX"].iter().any(|class| error.code().starts_with(class)) =>
            {
                AcquireError::Refused(error.with_severity("ERROR"))
            }
            error => AcquireError::Unavailable(format!("cannot connect to PostgreSQL: {error}")),
        })?;
        let owners = self.owners.clone();
        Ok(Pooled(Box::new(Slot {
            connection,
            tenant: None,
            residue: Residue::None,
            pinned: false,
            schema_version,
            owners,
            _permit: permit,
        })))
    }

    /// Takes back a connection that is in no transaction.
    pub fn release(&self, mut pooled: Pooled) {
        pooled.shrink();
        let mut waiting = self.waiting.lock();
        match pooled.0.tenant {
            Some(tenant) => drop(waiting.parked.insert(tenant.session, pooled)),
            None => match waiting.idle.get_mut(&pooled.login) {
                Some(idle) => idle.push(pooled),
                None => drop(waiting.idle.insert(pooled.login.clone(), vec![pooled])),
            },
        }
        self.returned.notify_one();
    }

    pub fn end_session(self: &Arc<Self>, session: u64) {
        let mut waiting = self.waiting.lock();
        waiting.fates.remove(&session);
        if let Some(pooled) = waiting.parked.remove(&session) {
            let pool = self.clone();
            tokio::spawn(async move { pool.recycle(pooled).await });
        }
    }

    pub fn end_stream(&self, stream: u64) {
        let mut waiting = self.waiting.lock();
        waiting.parked.retain(|_, pooled| pooled.0.tenant.is_some_and(|tenant| tenant.stream != stream));
        waiting.fates.retain(|_, (tenant, _)| tenant.stream != stream);
    }

    pub fn disconnect(&self, database: &str) {
        self.waiting.lock().idle.retain(|login, _| split_login(login).0 != database);
        self.admin.disconnect(database);
    }
}

impl Pooled {
    /// For a task that reads back the settings which the one before it changed.
    pub fn unpin(&mut self) {
        self.0.pinned = false;
    }

    pub fn is_reserved(&self) -> bool {
        self.0.tenant.is_some()
    }
}

impl Deref for Pooled {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.0.connection
    }
}

impl DerefMut for Pooled {
    fn deref_mut(&mut self) -> &mut Connection {
        &mut self.0.connection
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.owners.lock().remove(&self.connection.process_id);
    }
}
