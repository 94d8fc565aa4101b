//! Superuser connections for the worker's own work. They are apart from the pool, so a full pool stops no commit.

use crate::schema;
use howdah_common::ids::GroupId;
use howdah_common::quote;
use howdah_proto::tasks::DatabaseActivity;
use parking_lot::Mutex;
use std::collections::{HashMap, HashSet};
use std::ops::{Deref, DerefMut};
use std::path::Path;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Config, NoTls};

pub const FIRST_DATABASE: &str = "postgres";
/// How many connections may be in use at once, and how many may be kept idle.
pub const CONNECTIONS: usize = 12;
/// Overrides whatever users have set for the role or the database.
pub const OPTIONS: &str = "-c application_name=howdah -c search_path=pg_catalog -c role=none -c statement_timeout=0 -c lock_timeout=0 \
    -c idle_session_timeout=0 -c synchronous_commit=on -c default_transaction_read_only=off \
    -c default_transaction_isolation=read\\ committed";

pub struct Admin {
    config: Config,
    group: GroupId,
    cluster_key: String,
    permits: Semaphore,
    /// The most recently used is last.
    idle: Mutex<Vec<(String, Client)>>,
    /// The databases that are ready for tasks, with their object ids.
    prepared: Mutex<HashMap<String, u32>>,
    /// The databases whose scratch tables from before this start are gone.
    tidied: tokio::sync::Mutex<HashSet<String>>,
}

/// Goes back among the idle ones when it is dropped.
pub struct AdminClient<'a> {
    admin: &'a Admin,
    connection: Option<(String, Client)>,
    _permit: SemaphorePermit<'a>,
}

#[derive(Debug, thiserror::Error)]
pub enum PrepareError {
    #[error("database \"{0}\" does not exist")]
    NoDatabase(String),
    #[error("database \"{0}\" is not currently accepting connections")]
    Closed(String),
    #[error("{0:#}")]
    Failed(anyhow::Error),
}

impl Admin {
    pub fn new(socket_directory: &Path, port: u16, group: GroupId) -> Self {
        let mut config = Config::new();
        config.host_path(socket_directory).port(port).user("postgres").options(OPTIONS);
        Admin {
            config,
            group,
            cluster_key: String::new(),
            permits: Semaphore::new(CONNECTIONS),
            idle: Mutex::default(),
            prepared: Mutex::default(),
            tidied: Default::default(),
        }
    }

    /// It needs the key to prepare a database.
    pub fn with_cluster_key(self, cluster_key: String) -> Self {
        Admin { cluster_key, ..self }
    }

    pub async fn connect(&self, database: &str) -> Result<AdminClient<'_>, tokio_postgres::Error> {
        let permit = self.permits.acquire().await.expect("the semaphore is never closed");
        let reused = {
            let mut idle = self.idle.lock();
            idle.retain(|(_, client)| !client.is_closed());
            idle.iter().rposition(|(name, _)| name == database).map(|index| idle.remove(index))
        };
        let connection = match reused {
            Some(connection) => connection,
            None => (database.to_owned(), self.connect_alone(database, "").await?),
        };
        Ok(AdminClient { admin: self, connection: Some(connection), _permit: permit })
    }

    /// A connection for long work, which takes none of the permits. `options` override the usual ones.
    pub async fn connect_alone(&self, database: &str, options: &str) -> Result<Client, tokio_postgres::Error> {
        let (client, connection) =
            self.config.clone().dbname(database).options(format!("{OPTIONS} {options}")).connect(NoTls).await?;
        tokio::spawn(connection);
        Ok(client)
    }

    /// For what all databases share. Users may drop `postgres`, and PostgreSQL's own tools then do the same.
    pub async fn connect_anywhere(&self) -> Result<AdminClient<'_>, tokio_postgres::Error> {
        // The second is for one that allows no connections, or whose drop was cut short.
        let unusable = [SqlState::INVALID_CATALOG_NAME, SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE];
        match self.connect(FIRST_DATABASE).await {
            Err(error) if error.code().is_some_and(|code| unusable.contains(code)) => {
                Ok(self.connect("template1").await?.once())
            }
            outcome => outcome,
        }
    }

    /// Installs the helper objects before a database's first use. `home_id` is 0 or the id that a session knows it by.
    pub async fn prepare_database(&self, database: &str, home_id: u32) -> Result<(), PrepareError> {
        let known = self.prepared.lock().get(database).copied();
        let id = match known {
            Some(id) => id,
            None => self.install(database).await.map_err(|error| {
                match error.downcast_ref().and_then(tokio_postgres::Error::code) {
                    Some(&SqlState::INVALID_CATALOG_NAME) => PrepareError::NoDatabase(database.into()),
                    Some(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE) => PrepareError::Closed(database.into()),
                    _ => PrepareError::Failed(error),
                }
            })?,
        };
        // The session's database was dropped, and another now has its name.
        if self.group == GroupId::HOME && home_id != 0 && home_id != id {
            return Err(PrepareError::NoDatabase(database.into()));
        }
        Ok(())
    }

    async fn install(&self, database: &str) -> anyhow::Result<u32> {
        let mut tidied = self.tidied.lock().await;
        let mut client = self.connect(database).await?;
        schema::ensure_installed(&mut client, self.group, &self.cluster_key).await?;
        if !tidied.contains(database) {
            let leftovers = "SELECT relname::text FROM pg_class \
                WHERE relnamespace = 'howdah'::regnamespace AND relkind = 'r' AND starts_with(relname, 'scratch_')";
            for row in client.query(leftovers, &[]).await? {
                client.drop_scratch_table(row.get(0)).await.ok();
            }
            tidied.insert(database.into());
        }
        let id = client.query_one("SELECT oid FROM pg_database WHERE datname = current_database()", &[]).await?.get(0);
        self.prepared.lock().insert(database.into(), id);
        Ok(id)
    }

    pub async fn list_databases(&self) -> Result<Vec<DatabaseActivity>, tokio_postgres::Error> {
        let query = "SELECT oid, datname::text, pg_stat_get_db_tuples_inserted(oid) \
            + pg_stat_get_db_tuples_updated(oid) + pg_stat_get_db_tuples_deleted(oid) FROM pg_database \
            WHERE datallowconn AND datconnlimit <> -2";
        let rows = self.connect_anywhere().await?.query_typed(query, &[]).await?.into_iter();
        Ok(rows
            .map(|row| DatabaseActivity { id: row.get(0), name: row.get(1), writes: row.get::<_, i64>(2) as u64 })
            .collect())
    }

    pub fn prepared_databases(&self) -> Vec<String> {
        self.prepared.lock().keys().cloned().collect()
    }

    pub fn disconnect(&self, database: &str) {
        self.prepared.lock().remove(database);
        self.idle.lock().retain(|(name, _)| name != database);
    }
}

impl AdminClient<'_> {
    /// Closes the connection after this use.
    pub fn once(mut self) -> Self {
        if let Some((database, _)) = &mut self.connection {
            database.clear();
        }
        self
    }

    /// Fails quickly while a reader's transaction still has the table locked.
    pub async fn drop_scratch_table(&self, table: &str) -> Result<(), tokio_postgres::Error> {
        let table = quote::identifier(table);
        let quietly = "SET LOCAL lock_timeout = 50; SET LOCAL session_replication_role = replica";
        self.batch_execute(&format!("{quietly}; DROP TABLE IF EXISTS howdah.{table}")).await
    }
}

impl Deref for AdminClient<'_> {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.connection.as_ref().expect("it is taken only on drop").1
    }
}

impl DerefMut for AdminClient<'_> {
    fn deref_mut(&mut self) -> &mut Client {
        &mut self.connection.as_mut().expect("it is taken only on drop").1
    }
}

impl Drop for AdminClient<'_> {
    fn drop(&mut self) {
        let mut idle = self.admin.idle.lock();
        idle.extend(self.connection.take().filter(|(database, _)| !database.is_empty()));
        if idle.len() > CONNECTIONS {
            idle.remove(0);
        }
    }
}
