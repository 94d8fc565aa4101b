//! What archiving needs of this worker's PostgreSQL: its WAL, and a replication slot that keeps it until it is archived.

use crate::postgres::supervisor::data_directory;
use crate::{Config, Worker};
use anyhow::{Context, ensure};
use howdah_backup::wal::{History, Lsn};
use howdah_common::files;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use tokio::task::spawn_blocking;
use tokio_postgres::Row;
use tokio_postgres::types::{ToSql, Type};

const SLOT: &str = "howdah_archive";
pub const ALTERED_SETTINGS: &str = "postgresql.auto.conf";

#[derive(Clone)]
pub struct Server {
    pub worker: Arc<Worker>,
    pub pg_bin: Option<PathBuf>,
    wal_directory: PathBuf,
}

pub struct Position {
    pub flushed: Lsn,
    pub timeline: u32,
}

/// A WAL file's name starts with its timeline.
pub fn timeline_of(file: &str) -> anyhow::Result<u32> {
    file.get(..8).and_then(|hex| u32::from_str_radix(hex, 16).ok()).with_context(|| format!("{file:?} is no WAL file"))
}

impl Server {
    pub fn new(worker: Arc<Worker>, config: &Config) -> Server {
        let wal_directory = data_directory(&config.dir).join("pg_wal");
        Server { worker, pg_bin: config.postgres.pg_bin.clone(), wal_directory }
    }

    pub async fn query(&self, sql: &str, parameters: &[&str]) -> anyhow::Result<Vec<Row>> {
        let parameters: Vec<_> = parameters.iter().map(|text| (text as &(dyn ToSql + Sync), Type::TEXT)).collect();
        Ok(self.worker.admin.connect_anywhere().await?.query_typed(sql, &parameters).await?)
    }

    pub async fn value(&self, sql: &str, parameters: &[&str]) -> anyhow::Result<String> {
        Ok(self.query(sql, parameters).await?.first().context("a query returned no row")?.try_get(0)?)
    }

    pub async fn setting(&self, name: &str) -> anyhow::Result<String> {
        self.value("SELECT setting FROM pg_settings WHERE name = $1", &[name]).await
    }

    pub fn altered_settings(&self) -> anyhow::Result<String> {
        Ok(files::read_if_present(&self.wal_directory.with_file_name(ALTERED_SETTINGS))?.unwrap_or_default())
    }

    pub async fn version(&self) -> anyhow::Result<u32> {
        Ok(self.setting("server_version_num").await?.parse::<u32>()? / 10_000)
    }

    /// Fails on a standby.
    pub async fn position(&self) -> anyhow::Result<Position> {
        let both = self
            .value("SELECT concat_ws(' ', lsn, pg_walfile_name(lsn)) FROM pg_current_wal_flush_lsn() lsn", &[])
            .await?;
        let (lsn, file) = both.split_once(' ').unwrap_or_default();
        Ok(Position { flushed: lsn.parse()?, timeline: timeline_of(file)? })
    }

    pub async fn history(&self, timeline: u32) -> anyhow::Result<History> {
        let forks = files::read_if_present(&self.wal_directory.join(History::file_name(timeline)))?;
        ensure!(forks.is_some() || timeline == 1, "timeline {timeline} has no history file");
        let segment_bytes = self.setting("wal_segment_size").await?.parse()?;
        Ok(History { timeline, forks: forks.unwrap_or_default(), segment_bytes })
    }

    /// Flushed bytes of one segment, or `None` if PostgreSQL has removed it.
    pub async fn read(&self, history: &History, range: Range<Lsn>) -> anyhow::Result<Option<Vec<u8>>> {
        let (name, offset) = history.locate(range.start);
        let path = self.wal_directory.join(&name);
        let read = move || {
            let mut bytes = vec![0; (range.end.0 - range.start.0) as usize];
            let outcome = File::open(&path).and_then(|file| file.read_exact_at(&mut bytes, offset));
            // A segment is renamed before it is written again, so one that still has its name was read whole.
            if path.try_exists()? { outcome.map(|()| Some(bytes)) } else { Ok(None) }
        };
        spawn_blocking(read).await?.with_context(|| format!("cannot read the WAL file {name}"))
    }

    /// Makes the slot if need be, and returns from where it keeps the WAL. A standby gets none.
    pub async fn hold_slot(&self) -> anyhow::Result<Lsn> {
        let useless = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots \
            WHERE slot_name = $1::name AND (restart_lsn IS NULL OR pg_is_in_recovery())";
        let find = "SELECT restart_lsn::text FROM pg_replication_slots \
            WHERE slot_name = $1::name AND restart_lsn IS NOT NULL AND NOT pg_is_in_recovery()";
        if let Some(row) = self.query(find, &[SLOT]).await?.first() {
            return row.try_get::<_, &str>(0)?.parse();
        }
        self.query(useless, &[SLOT]).await?;
        self.position().await?;
        self.value("SELECT lsn::text FROM pg_create_physical_replication_slot($1::name, true)", &[SLOT]).await?.parse()
    }

    pub async fn advance_slot(&self, to: Lsn) -> anyhow::Result<()> {
        self.query("SELECT FROM pg_replication_slot_advance($1::name, $2::pg_lsn)", &[SLOT, &to.to_string()])
            .await
            .map(drop)
    }

    pub async fn drop_slot(&self) -> anyhow::Result<()> {
        let sql = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = $1::name";
        self.query(sql, &[SLOT]).await.map(drop)
    }

    pub fn free_bytes(&self) -> anyhow::Result<u64> {
        let disk = nix::sys::statvfs::statvfs(&self.wal_directory).context("cannot measure the free disk space")?;
        Ok(disk.blocks_available() * disk.fragment_size())
    }
}
