//! Backups go on through crashes, a commit in doubt and a store that is out of reach.

use super::{DAMAGED, assert_balanced, assert_fails, backup, files, folder, restored, store_beside, without_fsync};
use anyhow::ensure;
use howdah_client::Backups;
use howdah_client::backups::{BackupStatus, PointKind, Policy};
use howdah_integration_tests::load::Workload;
use howdah_integration_tests::workloads::Bank;
use howdah_integration_tests::{Cluster, ClusterOptions, Connection, Protocol, eventually, number_from_environment};
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

const YEAR: u64 = 365 * 24 * 3600;

/// Ten accounts are sure to span the groups.
pub const TRANSFER: &str = "UPDATE accounts SET balance = balance + CASE id WHEN 1 THEN 9 ELSE -1 END WHERE id <= 10";
pub const FIRST_BALANCE: &str = "SELECT balance FROM accounts WHERE id = 1";

pub async fn await_status(backups: &Backups, what: &str, holds: impl Fn(&BackupStatus) -> bool) -> BackupStatus {
    eventually(what, async || {
        let status = backups.status().await?;
        ensure!(holds(&status), "{status:#?}");
        Ok(status)
    })
    .await
}

#[tokio::test]
async fn backups_outlast_crashes_and_an_outage_of_the_store() {
    let pg_settings = vec!["fsync=off".into(), "wal_keep_size=0".into()];
    let mut cluster = Cluster::start_with(ClusterOptions { pg_settings, ..Default::default() }).await;
    let store = store_beside(&cluster);
    Bank::default().set_up(&cluster).await;

    cluster.arm("worker-2", "worker-before-manifest").await;
    cluster.arm("coordinator-1", "coordinator-before-backup-point").await;
    let policy = Policy { point_interval_seconds: Some(0), backlog_limit_bytes: Some(64 << 20), ..folder(&store) };
    Backups::connect(cluster.url()).await.unwrap().configure(policy).await.unwrap();
    for name in ["worker-2", "coordinator-1"] {
        cluster.await_pause(name).await;
        assert_fails(super::command(&["backup", "verify", "--from", super::text(&store)]), 1, "incomplete").await;
        cluster.kill(name).await;
        cluster.restart(name).await;
    }
    let backups = Backups::connect(cluster.url()).await.unwrap();
    let first = await_status(&backups, "the backup is complete", |status| status.newest_backup.is_some()).await;
    let bases = |group| fs::read_dir(store.join(format!("groups/{group}/bases"))).unwrap().count();
    assert_eq!((bases(1), bases(2)), (1, 1));

    // The WAL goes on across a restart and an outage, with no new base.
    cluster.kill_postgres("worker-1").await;
    cluster.kill("worker-1").await;
    cluster.restart("worker-1").await;
    let mut session = eventually("the cluster is back", async || {
        backups.create_restore_point("restarted").await?;
        Connection::open(cluster.url()).await
    })
    .await;
    let away = store.with_file_name("away");
    fs::rename(&store, &away).unwrap();
    let mut behind = cluster.await_postgres("worker-2").await;
    let fill_segments = async |behind: &mut Connection, count| {
        for _ in 0..count {
            behind.execute("SELECT pg_create_restore_point('filler'), pg_switch_wal()").await;
        }
    };
    fill_segments(&mut behind, 2).await;
    let is_stuck = |status: &BackupStatus| status.groups[1].backlog_bytes > 16 << 20 && !status.problems.is_empty();
    await_status(&backups, "the outage shows", is_stuck).await;
    assert_fails(backup(&cluster, &["status"]), DAMAGED, "group 2: cannot archive WAL").await;
    assert_eq!(session.error("SELECT citus_create_restore_point('lost')").await.code, "58000");
    assert!(!store.exists());

    // Past the limit the group saves its disk, and later takes a new base by itself.
    fill_segments(&mut behind, 4).await;
    await_status(&backups, "WAL is given up", |status| status.problems.concat().contains("given up")).await;
    behind.execute("CHECKPOINT").await;
    session.execute(TRANSFER).await;
    fs::rename(&away, &store).unwrap();
    await_status(&backups, "all is well again", |status| {
        bases(2) == 2 && status.problems.is_empty() && status.groups.iter().all(|group| group.base.is_some())
    })
    .await;
    backups.create_restore_point("mended").await.unwrap();
    assert_eq!((bases(1), backups.verify(None).await.unwrap().damage), (1, vec![]));

    // A new backup makes up for the loss of an object, even of one that describes the WAL which it goes on with.
    let is_header = |path: &PathBuf| path.ends_with("header");
    files(&store.join("groups/1")).into_iter().filter(is_header).for_each(|path| fs::remove_file(path).unwrap());
    backups.configure(Policy { retention_seconds: Some(YEAR), ..Policy::default() }).await.unwrap();
    await_status(&backups, "the loss shows", |status| status.problems.concat().contains("header is missing")).await;
    let second = await_status(&backups, "it is made up for", |status| status.problems.is_empty()).await;
    assert!(second.newest_backup > first.newest_backup);
    assert_eq!(backups.verify(second.newest_point.as_deref()).await.unwrap().damage, []);

    // The schedule brings another backup, and retention then leaves nothing of the earlier ones.
    let early = files(&store.join("groups"));
    backups.configure(Policy { backup_interval_seconds: Some(1), ..Policy::default() }).await.unwrap();
    await_status(&backups, "another backup has begun", |status| status.running_backup > second.newest_backup).await;
    let policy = Policy { backup_interval_seconds: Some(0), retention_seconds: Some(0), ..Policy::default() };
    backups.configure(policy).await.unwrap();
    eventually("the earlier backups are gone", async || {
        let left: Vec<_> = early.iter().filter(|path| path.exists() && !path.ends_with("header")).collect();
        ensure!(left.is_empty() && backups.status().await?.running_backup.is_none(), "{left:?}");
        ensure!(backups.restore_points().await?.len() == 1, "there are several points");
        Ok(())
    })
    .await;
    assert_eq!(backups.restore_points().await.unwrap()[0].kind(), PointKind::Backup);

    backups.stop().await.unwrap();
    eventually("no WAL is kept", async || {
        ensure!(behind.value("SELECT count(*) FROM pg_replication_slots").await == "0", "a slot is left");
        Ok(())
    })
    .await;
    // With the default retention in place of its own, turning backups on again could delete some.
    let resumed = backups.configure(folder(&store)).await.unwrap().policy.unwrap();
    assert_eq!((resumed.retention_seconds, resumed.backlog_limit_bytes), (Some(0), Some(64 << 20)));
    cluster.stop().await;
    let copy = restored(&store, &[], without_fsync()).await;
    assert_balanced(&copy).await;
    assert_eq!(copy.connect().await.value(FIRST_BALANCE).await, "1000009");
}

/// Stops a coordinator at each step of a commit, and asks another for a restore point meanwhile.
#[tokio::test]
async fn a_point_holds_no_half_of_a_commit_or_schema_change() {
    let options = ClusterOptions { coordinators: 3, ..without_fsync() };
    let mut cluster = Cluster::start_with(options).await;
    let (store, urls) = (store_beside(&cluster), cluster.coordinator_urls());
    Bank::default().set_up(&cluster).await;
    let backups = Backups::connect(&urls[0]).await.unwrap();
    backups.configure(folder(&store)).await.unwrap();
    await_status(&backups, "the backup is complete", |status| status.newest_backup.is_some()).await;

    let stall = async |cluster: &mut Cluster, step, sql: &'static str| {
        cluster.arm("coordinator-3", step).await;
        let mut session = eventually("it admits clients", async || Connection::open(&urls[2]).await).await;
        tokio::spawn(async move { session.ask(sql, Protocol::Simple).await.map(drop) });
        cluster.await_pause("coordinator-3").await;
    };

    // The decider has committed and the other group has not, so the point must wait.
    stall(&mut cluster, "coordinator-after-decision", TRANSFER).await;
    let mut point = Box::pin(backups.create_restore_point("transferred"));
    assert!(tokio::time::timeout(Duration::from_millis(500), &mut point).await.is_err());
    cluster.resume("coordinator-3");
    point.await.unwrap();

    // Every group has the table, and Raft does not know that yet.
    let create = "CREATE TABLE notes AS SELECT generate_series(1, 9) k; SELECT create_distributed_table('notes', 'k', shard_count => 2)";
    stall(&mut cluster, "coordinator-before-settle", create).await;
    cluster.kill("coordinator-3").await;
    backups.create_restore_point("unsettled").await.unwrap();
    let copy = restored(&store, &["--point", "unsettled"], without_fsync()).await;
    assert_balanced(&copy).await;
    assert_eq!(copy.connect().await.value(FIRST_BALANCE).await, "1000009");
    assert_eq!(copy.connect().await.value("SELECT sum(k) FROM notes").await, "45");
    drop(copy);

    if number_from_environment("HOWDAH_RESTORES", 0) > 0 {
        assert_balanced(&restored(&store, &["--point", "transferred"], without_fsync()).await).await;
        // A point that does not wait for its turn is caught.
        for worker in cluster.worker_names() {
            cluster.kill(&worker).await;
            cluster.restart_with(&worker, &[("FAILPOINTS", "planted-torn-point=return")]).await;
        }
        stall(&mut cluster, "coordinator-after-decision", TRANSFER).await;
        backups.create_restore_point("torn").await.unwrap();
        cluster.resume("coordinator-3");
        let torn = restored(&store, &["--point", "torn"], without_fsync()).await;
        assert!(Bank::default().check(&torn).await.concat().starts_with("wrong total"));
    }
}
