//! Builds a worker's directory from the archive, at a restore point.

use super::server::ALTERED_SETTINGS;
use crate::postgres::admin::Admin;
use crate::postgres::supervisor::{Account, PostgresConfig, Setting, Supervisor, data_directory};
use anyhow::Context;
use futures::{StreamExt, TryStreamExt, stream};
use howdah_backup::wal::History;
use howdah_backup::{Archive, Inventory, Mark, TRANSFERS};
use howdah_common::catalog::Secret;
use howdah_common::ids::GroupId;
use howdah_common::{files, quote};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Cursor, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

const RECOVERY_POLL: Duration = Duration::from_millis(20);

/// What makes the restored data that of a cluster of its own.
pub struct Identity {
    cluster_key: Secret,
    /// The same in every group.
    superuser_verifier: Option<String>,
}

impl Identity {
    /// Without a password, `postgres` keeps the one that it had.
    pub fn new(cluster_key: Secret, superuser_password: Option<&str>) -> Identity {
        let verifier = |password: &str| postgres_protocol::password::scram_sha_256(password.as_bytes());
        Identity { cluster_key, superuser_verifier: superuser_password.map(verifier) }
    }
}

/// Fills a new directory with the base and the WAL, verifying each object. It may fail with [`howdah_backup::Damage`].
pub async fn fetch(archive: &Archive, inventory: &Inventory, mark: &Mark, directory: &Path) -> anyhow::Result<()> {
    let data = data_directory(directory);
    fs::create_dir_all(directory).with_context(|| format!("cannot create {}", directory.display()))?;
    let account = Account::for_data(&data)?;
    DirBuilder::new().mode(0o700).create(&data).with_context(|| format!("cannot create {}", data.display()))?;
    unpack(archive, inventory.parts(mark.base)?, &data).await?;

    let wal = data.join("pg_wal");
    let pieces = stream::iter(inventory.wal(mark.base, mark.run, mark.end)?);
    let mut pieces =
        pieces.map(|piece| async move { anyhow::Ok((piece.read(archive).await?, piece)) }).buffered(TRANSFERS);
    while let Some((bytes, piece)) = pieces.try_next().await? {
        let (name, offset) = mark.history.locate(piece.range.start);
        let write = || {
            let file = File::options().write(true).create(true).truncate(false).mode(0o600).open(wal.join(&name))?;
            file.set_len(mark.history.segment_bytes).and_then(|()| file.write_all_at(&bytes, offset))
        };
        write().with_context(|| format!("cannot write {name} in {}", wal.display()))?;
    }
    if mark.history.timeline > 1 {
        files::write_private(&wal.join(History::file_name(mark.history.timeline)), &mark.history.forks)?;
    }
    files::write_private(&data.join(ALTERED_SETTINGS), &mark.settings)?;
    files::remove_if_present(&data.join("standby.signal"))?;
    files::write_private(&data.join("recovery.signal"), "")?;
    hand_over(&data, &account)
}

async fn unpack(archive: &Archive, parts: Vec<String>, data: &Path) -> anyhow::Result<()> {
    let ((sender, receiver), target) = (mpsc::channel(1), data.to_owned());
    let unpacked =
        spawn_blocking(move || tar::Archive::new(Parts { receiver, current: Cursor::default() }).unpack(target));
    let download = async move {
        let mut parts = stream::iter(parts).map(|path| async move { archive.read(&path).await }).buffered(TRANSFERS);
        while let Some(part) = parts.try_next().await? {
            if sender.send(part).await.is_err() {
                break;
            }
        }
        anyhow::Ok(())
    };
    let (downloaded, unpacked) = tokio::join!(download, unpacked);
    downloaded?;
    unpacked?.with_context(|| format!("cannot unpack the base backup in {}", data.display()))
}

struct Parts {
    receiver: mpsc::Receiver<Vec<u8>>,
    current: Cursor<Vec<u8>>,
}

impl Read for Parts {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.position() == self.current.get_ref().len() as u64 {
            self.current = Cursor::new(self.receiver.blocking_recv().unwrap_or_default());
        }
        self.current.read(buffer)
    }
}

fn hand_over(path: &Path, account: &Account) -> anyhow::Result<()> {
    if path.symlink_metadata()?.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| hand_over(&entry?.path(), account))?;
    }
    account.take_ownership(path)
}

/// Replays what [`fetch`] left up to the marker. Afterwards a worker starts on the directory as on any other.
pub async fn recover(
    directory: &Path,
    group: GroupId,
    (marker, mark): (&str, &Mark),
    config: &PostgresConfig,
    identity: &Identity,
) -> anyhow::Result<()> {
    let settings = vec![
        // The WAL is in `pg_wal` already, where PostgreSQL looks when this fails.
        Setting::new("restore_command", "exit 1"),
        Setting::new("recovery_target_name", marker),
        Setting::new("recovery_target_timeline", mark.history.timeline.to_string()),
        Setting::new("recovery_target_action", "promote"),
        Setting::new("max_prepared_transactions", mark.max_prepared_transactions.to_string()),
        // A hot standby would insist on all of the source's other limits too.
        Setting::new("hot_standby", "off"),
        Setting::new("synchronous_standby_names", ""),
        Setting::new("archive_mode", "off"),
    ];
    let supervisor = Supervisor::open(directory, config).await?;
    supervisor.run(settings).await?;
    let outcome = conclude(Admin::new(supervisor.socket_directory(), supervisor.port(), group), identity).await;
    supervisor.stop().await;
    outcome
}

async fn conclude(admin: Admin, identity: &Identity) -> anyhow::Result<()> {
    let client = admin.connect_anywhere().await?;
    while client.query_one("SELECT pg_is_in_recovery()", &[]).await?.try_get(0)? {
        tokio::time::sleep(RECOVERY_POLL).await;
    }
    for row in client.query("SELECT database::text, gid FROM pg_prepared_xacts", &[]).await? {
        let roll_back = format!("ROLLBACK PREPARED {}", quote::literal(row.try_get(1)?));
        in_database(&admin, row.try_get(0)?, &roll_back).await?;
    }
    let rekey = format!(
        "SET session_replication_role = replica; DO $$ BEGIN IF to_regclass('howdah.installation') IS NOT NULL THEN \
         UPDATE howdah.installation SET cluster_key = {}; END IF; END $$",
        quote::literal(&identity.cluster_key.0)
    );
    // A database whose DROP was cut short has that limit, and admits nobody.
    let databases = "SELECT datname::text FROM pg_database WHERE datname <> 'template0' AND datconnlimit <> -2";
    for row in client.query(databases, &[]).await? {
        in_database(&admin, row.try_get(0)?, &rekey).await?;
    }
    if let Some(verifier) = &identity.superuser_verifier {
        client.batch_execute(&format!("ALTER ROLE postgres PASSWORD {}", quote::literal(verifier))).await?;
    }
    Ok(())
}

/// Also where connections are not allowed.
async fn in_database(admin: &Admin, database: &str, sql: &str) -> anyhow::Result<()> {
    let allow = "UPDATE pg_database SET datallowconn = $2 WHERE datname = $1 AND datallowconn <> $2";
    let was_closed = admin.connect_anywhere().await?.execute(allow, &[&database, &true]).await? > 0;
    let run = async { admin.connect(database).await?.once().batch_execute(sql).await };
    run.await.with_context(|| format!("in the database {database:?}"))?;
    if was_closed {
        admin.connect_anywhere().await?.execute(allow, &[&database, &false]).await?;
    }
    Ok(())
}
