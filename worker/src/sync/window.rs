//! A sync window: one transaction that takes the replica's advisory lock, writes to it and records its position.
//!
//! PostgreSQL enforces the exclusion, so the daemon needs no mutex, and its death leaks no lock.

use super::fold::Fold;
use super::{Means, OPTIONS, Setback, SyncConfig};
use howdah_common::failpoint;
use howdah_proto::sync::{Change, Replica, Row, Table, Value};
use serde::Deserialize;
use std::collections::{BTreeMap, HashMap};
use tokio_postgres::Client;
use tokio_postgres::types::{FromSqlOwned, ToSql, Type};

/// The first key of the advisory lock. It spells `Howd`. The second is the replica's id.
pub const LOCK_NAMESPACE: i32 = 0x486f_7764;

/// A table that a replica's rows go to, as `howdah.describe_replica` has it.
#[derive(Deserialize)]
pub struct Store {
    /// That of its shell, which all pieces share.
    pub name: String,
    pub piece: u32,
    pub id: u32,
    pub is_unlogged: bool,
    /// It is the group's own table, which also has the entries of other shards.
    pub is_entries: bool,
    columns: Vec<String>,
    key: Vec<String>,
    applying: String,
    pub copying: Option<String>,
}

/// A connection that writes one replica. After an error it must be dropped, which rolls its window back.
pub struct Writer<'a> {
    pub client: Client,
    pub replica: i32,
    pub stores: Vec<Store>,
    /// What the last window recorded. 0 until the snapshot is loaded, and -1 before the tables exist.
    pub position: i64,
    config: &'a SyncConfig,
    /// For each table of the stream: its first store, and where each column of that stands in a change.
    tables: HashMap<u32, (usize, Vec<usize>)>,
}

pub type Parameters<'a> = [(&'a (dyn ToSql + Sync), Type)];

impl<'a> Writer<'a> {
    pub async fn connect(means: &'a Means, replica: &Replica) -> Result<Self, Setback> {
        let client = means.admin.connect_alone(&replica.database, OPTIONS).await?;
        let (config, replica) = (&means.config, replica.id.cast_signed());
        let mut writer = Writer { client, replica, stores: Vec::new(), position: -1, config, tables: HashMap::new() };
        writer.look().await?;
        Ok(writer)
    }

    /// Reads the replica's state.
    pub async fn look(&mut self) -> Result<(), Setback> {
        let query = "SELECT coalesce(position, 0), howdah.describe_replica(id) FROM howdah.replicas WHERE id = $1";
        if let Some(row) = self.client.query_typed_opt(query, &[(&self.replica, Type::INT4)]).await? {
            self.position = row.get(0);
            self.stores = serde_json::from_str(row.get(1)).map_err(|_| Setback::unreadable("the list of tables"))?;
        }
        Ok(())
    }

    /// The statement has no name, so a user's code cannot put another in its place.
    pub async fn value<T: FromSqlOwned>(&self, query: &str, parameters: &Parameters<'_>) -> Result<T, Setback> {
        Ok(self.client.query_typed_one(query, parameters).await?.try_get(0)?)
    }

    pub async fn call(&self, query: &str, parameters: &Parameters<'_>) -> Result<(), Setback> {
        Ok(self.client.query_typed(query, parameters).await.map(drop)?)
    }

    /// Begins a window with these changes. A lock timeout, and only that, is tried again.
    pub async fn open(&self, changes: &[Change]) -> Result<(), Setback> {
        let mut pauses = self.config.pauses();
        loop {
            match self.try_to_open(changes).await {
                Err(Setback::LockTimeout) => self.client.batch_execute("ROLLBACK").await?,
                outcome => return outcome,
            }
            match pauses.next() {
                Some(pause) => tokio::time::sleep(pause).await,
                None => return Err(self.blame().await?),
            }
        }
    }

    async fn try_to_open(&self, changes: &[Change]) -> Result<(), Setback> {
        self.client.batch_execute("BEGIN").await?;
        let timeout = self.config.sync_lock_timeout_ms.to_string();
        let arguments: &Parameters =
            &[(&LOCK_NAMESPACE, Type::INT4), (&self.replica, Type::INT4), (&timeout, Type::TEXT)];
        match self.value::<i64>("SELECT howdah.open_window($1, $2, $3)", arguments).await? {
            -1 => Err(Setback::Gap("its tables have been altered".into())),
            position if position != self.position => Err(Setback::Passing("another process has written it".into())),
            _ => self.apply(changes).await,
        }
    }

    async fn blame(&self) -> Result<Setback, Setback> {
        let query = "SELECT format('its lock is held by process %s of role %I, in %s', pid, usename, \
                                   coalesce(nullif(application_name, ''), 'an application with no name')) \
            FROM pg_locks JOIN pg_stat_activity USING (pid) \
            WHERE granted AND (locktype, classid::int, objid::int, objsubid) = ('advisory', $1, $2, 2) LIMIT 1";
        let holder =
            self.client.query_typed(query, &[(&LOCK_NAMESPACE, Type::INT4), (&self.replica, Type::INT4)]).await?;
        Ok(holder.first().map_or(Setback::LockTimeout, |row| Setback::Passing(row.get(0))))
    }

    pub async fn close(&mut self, position: u64) -> Result<(), Setback> {
        let position = position.cast_signed();
        self.call("SELECT howdah.close_window($1, $2)", &[(&self.replica, Type::INT4), (&position, Type::INT8)])
            .await?;
        failpoint::reach("worker-sync-inside-window");
        self.client.batch_execute("COMMIT").await?;
        self.position = position;
        Ok(())
    }

    pub fn learn(&mut self, table: &Table) -> Result<(), Setback> {
        let places = self.stores.iter().position(|store| store.name == table.name).and_then(|index| {
            let place = |column| table.columns.iter().position(|sent| sent == column);
            Some((index, self.stores[index].columns.iter().map(place).collect::<Option<_>>()?))
        });
        let unlike = || Setback::Fault(format!("table {} is not as its source has it", table.name));
        self.tables.insert(table.id, places.ok_or_else(unlike)?);
        Ok(())
    }

    /// Applies changes in the open window.
    pub async fn apply(&self, changes: &[Change]) -> Result<(), Setback> {
        let mut folds = BTreeMap::new();
        for change in changes {
            let (store, places) = self.tables.get(&change.table).ok_or_else(|| Setback::unreadable("a change"))?;
            let pick =
                |row: &Row| places.iter().filter_map(|&place| row.values.get(place).cloned()).collect::<Vec<_>>();
            let (old, new) = (change.old.as_ref().map(pick), change.new.as_ref().map(pick));
            let is_whole = |row: &Vec<Value>| row.len() == places.len();
            let is_known = |old: &Vec<Value>| is_whole(old) || new.is_some() && !self.stores[*store].key.is_empty();
            if !new.iter().all(is_whole) || !old.iter().all(is_known) {
                return Err(Setback::unreadable("a change"));
            }
            folds.entry(*store).or_insert_with(|| self.stores[*store].fold()).change(old, new);
        }
        for (first, fold) in folds {
            let (removed, added) = fold.into_rows();
            for store in self.stores.iter().filter(|store| store.name == self.stores[first].name) {
                self.write(store, &removed, &added).await?;
            }
        }
        Ok(())
    }

    pub async fn write(&self, store: &Store, removed: &[String], added: &[String]) -> Result<(), Setback> {
        let arguments: &Parameters = &[
            (&store.id, Type::OID),
            (&store.applying, Type::TEXT),
            (&removed, Type::TEXT_ARRAY),
            (&added, Type::TEXT_ARRAY),
        ];
        self.call("SELECT howdah.apply_rows($1, $2, $3, $4)", arguments).await
    }
}

impl Store {
    fn fold(&self) -> Fold {
        Fold::new((0..self.columns.len()).filter(|&index| self.key.contains(&self.columns[index])).collect())
    }
}
