//! Backups, restore points and restores, through the real commands.

mod bucket;
mod damage;
mod faults;
mod topology;

use crate::check::assert_sound;
use howdah_client::Backups;
use howdah_client::backups::{PointKind, Policy, Store};
use howdah_integration_tests::faults::slow_commits;
use howdah_integration_tests::load::{Load, Workload};
use howdah_integration_tests::workloads::{Bank, Business};
use howdah_integration_tests::{
    Cluster, ClusterOptions, Connection, eventually, howdah, number_from_environment, url_as,
};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

const DAMAGED: i32 = 3;

/// No test cuts the power, and copying or dropping a database waits for a checkpoint.
pub fn without_fsync() -> ClusterOptions {
    ClusterOptions { pg_settings: vec!["fsync=off".into()], ..Default::default() }
}

/// Returns the exit status, and all that it printed.
async fn finish(mut command: Command) -> (i32, String) {
    let output = tokio::task::spawn_blocking(move || command.output()).await.unwrap().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

async fn succeed(command: Command) -> String {
    let (status, said) = finish(command).await;
    assert_eq!(status, 0, "{said}");
    said
}

async fn assert_fails(command: Command, expected: i32, part: &str) {
    let (status, said) = finish(command).await;
    assert!(status == expected && said.contains(part), "status {status}: {said}");
}

/// With no key, endpoint or proxy but those that a test gives it.
fn command(arguments: &[&str]) -> Command {
    let mut command = howdah();
    for (name, _) in
        std::env::vars().filter(|(name, _)| name.starts_with("AWS_") || name.to_lowercase().ends_with("_proxy"))
    {
        command.env_remove(name);
    }
    command.args(arguments);
    command
}

fn backup(cluster: &Cluster, arguments: &[&str]) -> Command {
    command(&[&["backup"], arguments, &["--dir", text(cluster.directory())]].concat())
}

fn restore(store: &str, directory: &Path, arguments: &[&str]) -> Command {
    command(&[&["restore", "--from", store, "--dir", text(directory), "--pg-setting=fsync=off"], arguments].concat())
}

/// Restores a cluster with these options, and starts it.
async fn restored(store: &Path, choice: &[&str], options: ClusterOptions) -> Cluster {
    let (scratch, coordinators) = (tempfile::tempdir().unwrap(), format!("--coordinators={}", options.coordinators));
    succeed(restore(text(store), &scratch.path().join("cluster"), &[choice, &[&coordinators]].concat())).await;
    Cluster::start_in(scratch, options).await
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

fn store_beside(cluster: &Cluster) -> PathBuf {
    cluster.directory().with_file_name("store")
}

fn folder(path: &Path) -> Policy {
    Policy { store: Some(Store { location: text(path).into(), ..Store::default() }), ..Policy::default() }
}

/// In order, at any depth.
fn files(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = std::fs::read_dir(path) else { return Vec::from_iter(path.is_file().then(|| path.to_owned())) };
    let mut all: Vec<_> = entries.flatten().flat_map(|entry| files(&entry.path())).collect();
    all.sort();
    all
}

async fn assert_balanced(cluster: &Cluster) {
    assert_eq!(Bank::default().check(cluster).await, [""; 0]);
    for worker in cluster.worker_names() {
        let leftovers = "SELECT gid FROM pg_prepared_xacts UNION ALL SELECT slot_name FROM pg_replication_slots";
        assert_eq!(cluster.await_postgres(&worker).await.execute(leftovers).await.lines(), [""; 0]);
    }
}

const ORDERS: &str = "CREATE TABLE orders (id bigserial PRIMARY KEY, note text); SELECT create_distributed_table('orders', 'id', shard_count => 4);
    INSERT INTO orders (note) SELECT 'early' FROM generate_series(1, 100)";
const MORE_ORDERS: &str = "INSERT INTO orders (note) SELECT 'late' FROM generate_series(1, 50)";
const BALANCES: &str = "SELECT string_agg(balance::text, ' ' ORDER BY id) FROM accounts";

#[tokio::test]
async fn a_backup_under_transfers_restores_and_so_does_the_point_before_a_drop() {
    let source = Cluster::start_with(ClusterOptions {
        workers: 2,
        coordinators: 1,
        ..slow_commits(Duration::from_millis(5), "")
    })
    .await;
    let (store, mut session) = (store_beside(&source), source.connect().await);
    Bank::default().set_up(&source).await;
    let opening = session.value(BALANCES).await;
    let off = session.error("SELECT citus_create_restore_point('early')").await;
    assert!(off.code == "55000" && off.hint.is_some(), "{off:?}");
    assert_fails(backup(&source, &[]), 1, "--to").await;

    let mut load = Load::new(1);
    (0..4).for_each(|_| load.add(&source, Arc::new(Bank(vec![Business::Transfer])), Duration::ZERO));
    load.demand_progress(5).await;
    let said = succeed(backup(&source, &["--to", text(&store), "--point-every=1s"])).await;
    let complete = said.lines().next().unwrap().rsplit(' ').next().unwrap();

    session.execute(ORDERS).await;
    session.execute("ALTER SYSTEM SET temp_buffers = '9MB'").await;
    let place = session.value("SELECT citus_create_restore_point(name => 'before the drop')").await;
    assert_eq!(session.value(&format!("SELECT '{place}' < pg_current_wal_lsn()")).await, "t");
    session.execute(MORE_ORDERS).await;
    let backups = Backups::connect(source.url()).await.unwrap();
    let written = session.value(r#"SELECT to_char(now() AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"')"#).await;
    for _ in 0..2 {
        // The first may have begun before those orders.
        let known = backups.status().await.unwrap().newest_point.max(Some(written.clone()));
        eventually("there is another automatic point", async || {
            anyhow::ensure!(backups.status().await?.newest_point > known, "none yet");
            Ok(())
        })
        .await;
    }
    let dropped_at = session.value("SELECT now()").await;
    session.execute("DROP TABLE orders").await;
    succeed(backup(&source, &["point", "after the drop"])).await;
    load.stop().await;
    for record in load.records() {
        assert!(record.violations.is_empty() && record.failed + record.unknown == 0, "{record:#?}");
    }
    refuses_bad_requests(&source, &mut session).await;
    assert!(succeed(backup(&source, &["status"])).await.contains("every 1s"));
    assert!(succeed(backup(&source, &["list"])).await.contains("before the drop"));
    let points = backups.restore_points().await.unwrap();
    assert_eq!((points[0].kind(), points[0].time.as_str()), (PointKind::Backup, complete));
    assert_eq!(backups.verify(None).await.unwrap().damage, []);
    succeed(backup(&source, &["stop"])).await;
    drop(session);

    let first = restored(&store, &["--point", complete], without_fsync()).await;
    assert_balanced(&first).await;
    assert_ne!(first.connect().await.value(BALANCES).await, opening);
    assert_eq!(first.connect().await.error("TABLE orders").await.code, "42P01");
    assert!(succeed(backup(&first, &["status"])).await.contains("Backups are off"));
    assert_fails(backup(&first, &["--to", text(&store)]), 1, "holds the backups of another cluster").await;
    drop(first);

    let second =
        restored(&store, &["--before", &dropped_at], ClusterOptions { coordinators: 3, ..without_fsync() }).await;
    assert_balanced(&second).await;
    let mut session = Connection::open(&second.coordinator_urls()[2]).await.unwrap();
    assert_eq!(session.value("SELECT count(*) FROM orders").await, "150");
    assert_eq!(session.value("SHOW temp_buffers").await, "9MB");
    // Neither sequences nor shard ids start again.
    session.execute(&format!("{MORE_ORDERS}; CREATE TABLE later (k text); SELECT create_distributed_table('later', 'k', shard_count => 2)")).await;
    assert_eq!(
        session
            .value("SELECT count(*) = count(DISTINCT shardid) FROM citus_shards WHERE table_name <> 'orders'::regclass")
            .await,
        "t"
    );
    assert_sound(second.url()).await;
    drop(second);

    for point in points.iter().rev().take(number_from_environment("HOWDAH_RESTORES", 0) as usize) {
        assert_balanced(&restored(&store, &["--point", &point.time], without_fsync()).await).await;
    }
    damage::is_named(&store, complete).await;
}

async fn refuses_bad_requests(cluster: &Cluster, session: &mut Connection) {
    let too_long = "x".repeat(64);
    for name in ["", "two\nlines", &too_long] {
        assert_eq!(session.error(&format!("SELECT citus_create_restore_point('{name}')")).await.code, "22023");
    }
    session.execute("CREATE ROLE clerk LOGIN PASSWORD 'p'; EXPLAIN SELECT citus_create_restore_point('planned')").await;
    let clerks = url_as(cluster.url(), "clerk", "p");
    let mut clerk = Connection::open(&clerks).await.unwrap();
    assert_eq!(clerk.error("SELECT citus_create_restore_point('forbidden')").await.code, "42501");
    assert_eq!(Backups::connect(&clerks).await.unwrap().status().await.unwrap_err().sqlstate(), Some("42501"));
    let points = Backups::connect(cluster.url()).await.unwrap().restore_points().await.unwrap();
    assert_eq!(
        Vec::from_iter(points.into_iter().filter_map(|point| point.name)),
        ["before the drop", "after the drop"]
    );

    let elsewhere = cluster.directory().join("logs");
    assert_fails(backup(cluster, &["configure", "--to", text(&elsewhere)]), 1, "is not empty").await;
    assert_fails(backup(cluster, &["configure", "--backlog-limit=1MB"]), 1, "at least").await;
    assert_fails(restore(text(&store_beside(cluster)), cluster.directory(), &[]), 1, "overwrites nothing").await;
}
