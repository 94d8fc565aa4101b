//! One redb file holds the log, the vote, the commit position and the latest snapshot, all as JSON.

mod log;
mod machine;

pub use machine::Machine;

use crate::FORMAT;
use anyhow::{Context, ensure};
use parking_lot::RwLock;
use redb::{
    Database, ReadTransaction, ReadableDatabase, ReadableTable, ReadableTableMetadata, TableDefinition,
    WriteTransaction,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::collections::BTreeSet;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

const FILE: &str = "catalog.redb";
const CACHE_BYTES: usize = 16 << 20;
const LOG: TableDefinition<u64, &[u8]> = TableDefinition::new("log");
const VALUES: TableDefinition<&str, &[u8]> = TableDefinition::new("values");

/// The keys of [`VALUES`].
mod key {
    pub const FORMAT: &str = "format";
    pub const OWNER: &str = "owner";
    pub const VOTE: &str = "vote";
    pub const COMMITTED: &str = "committed";
    pub const PURGED: &str = "purged";
    pub const SNAPSHOT: &str = "snapshot";
}

#[derive(Clone)]
pub struct Store {
    /// `None` once closed.
    database: Arc<RwLock<Option<Database>>>,
}

impl Store {
    /// Opens or makes the file, and refuses one that another coordinator wrote. Returns the founders that it was made with.
    pub async fn open(directory: &Path, id: u64, founders: &BTreeSet<u64>) -> anyhow::Result<(Self, BTreeSet<u64>)> {
        let (path, owned) = (directory.join(FILE), directory.to_owned());
        let database = blocking(move || create(&owned)).await;
        let database = database.with_context(|| format!("cannot open {}", path.display()))?;
        let store = Store { database: Arc::new(RwLock::new(Some(database))) };

        let owner = (id, founders.clone());
        store
            .write(move |transaction| {
                transaction.open_table(LOG)?;
                if transaction.open_table(VALUES)?.is_empty()? {
                    let count = owner.1.len();
                    ensure!(
                        matches!(count, 0 | 1 | 3 | 5),
                        "a cluster starts with 1, 3 or 5 coordinators, not {count}"
                    );
                    put(transaction, key::FORMAT, &FORMAT)?;
                    put(transaction, key::OWNER, &owner)?;
                }
                Ok(())
            })
            .await?;

        let path = path.display();
        let format: u32 = store.get(key::FORMAT).await?.with_context(|| format!("{path} states no format"))?;
        ensure!(format == FORMAT, "{path} has format {format}, and this version of Howdah reads only format {FORMAT}");
        let (known_id, founders): (u64, BTreeSet<u64>) =
            store.get(key::OWNER).await?.with_context(|| format!("{path} names no coordinator"))?;
        ensure!(known_id == id, "{path} belongs to coordinator {known_id}, not {id}");
        Ok((store, founders))
    }

    /// Releases the file, whatever clones remain.
    pub async fn close(&self) -> io::Result<()> {
        let database = self.database.clone();
        blocking(move || {
            database.write().take();
            Ok(())
        })
        .await
    }

    async fn get<T: DeserializeOwned + Send + 'static>(&self, key: &'static str) -> io::Result<Option<T>> {
        self.read(move |transaction| get(transaction, key)).await
    }

    async fn put<T: Serialize + Send + 'static>(&self, key: &'static str, value: T) -> io::Result<()> {
        self.write(move |transaction| put(transaction, key, &value)).await
    }

    async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&ReadTransaction) -> anyhow::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        self.with_database(|database| work(&database.begin_read()?)).await
    }

    /// Returns once the changes are on disk.
    async fn write(
        &self,
        work: impl FnOnce(&WriteTransaction) -> anyhow::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        self.with_database(|database| {
            let transaction = database.begin_write()?;
            work(&transaction)?;
            Ok(transaction.commit()?)
        })
        .await
    }

    async fn with_database<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Database) -> anyhow::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let database = self.database.clone();
        blocking(move || work(database.read().as_ref().context("the catalog is closed")?)).await
    }
}

/// The file holds the cluster key, so only its owner may read it.
fn create(directory: &Path) -> anyhow::Result<Database> {
    std::fs::create_dir_all(directory)?;
    let mut options = std::fs::File::options();
    options.write(true).create(true).truncate(false).mode(0o600).open(directory.join(FILE))?;
    let database = Database::builder().set_cache_size(CACHE_BYTES).create(directory.join(FILE))?;
    std::fs::File::open(directory)?.sync_all()?;
    Ok(database)
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> anyhow::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?.map_err(io::Error::other)
}

fn get<T: DeserializeOwned>(transaction: &ReadTransaction, key: &str) -> anyhow::Result<Option<T>> {
    let table = transaction.open_table(VALUES)?;
    Ok(table.get(key)?.map(|json| serde_json::from_slice(json.value())).transpose()?)
}

fn put(transaction: &WriteTransaction, key: &str, value: &impl Serialize) -> anyhow::Result<()> {
    transaction.open_table(VALUES)?.insert(key, serde_json::to_vec(value)?.as_slice())?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Types;
    use openraft::StorageError;
    use openraft::testing::log::{StoreBuilder, Suite};
    use tempfile::TempDir;

    struct Fresh;

    impl StoreBuilder<Types, Store, Machine, TempDir> for Fresh {
        async fn build(&self) -> Result<(TempDir, Store, Machine), StorageError<Types>> {
            let directory = TempDir::new().unwrap();
            let (store, _) = Store::open(directory.path(), 1, &[1].into()).await.unwrap();
            Ok((directory, store.clone(), Machine::load(store).await.unwrap()))
        }
    }

    #[tokio::test]
    async fn passes_openrafts_suite() {
        Suite::test_all(Fresh).await.unwrap();
    }

    #[tokio::test]
    async fn refuses_another_owner_or_format() {
        let directory = TempDir::new().unwrap();
        let open =
            async |id, members: &[u64]| Store::open(directory.path(), id, &members.iter().copied().collect()).await;
        let refusal = async |id, members: &[u64]| open(id, members).await.err().unwrap().to_string();
        open(1, &[1, 2, 3]).await.unwrap();
        assert!(refusal(2, &[1, 2, 3]).await.contains("belongs to coordinator 1, not 2"));
        assert_eq!(open(1, &[1, 4]).await.unwrap().1, [1, 2, 3].into());
        open(1, &[1, 2, 3]).await.unwrap().0.put(key::FORMAT, 99).await.unwrap();
        assert!(refusal(1, &[1, 2, 3]).await.contains("has format 99"));
    }
}
