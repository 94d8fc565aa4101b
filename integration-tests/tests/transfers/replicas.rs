//! Replicas for readers, and the sync windows that keep them.

use super::arguments;
use anyhow::ensure;
use clap::{Args, FromArgMatches};
use howdah_common::ids::GroupId;
use howdah_common::tls::NodeIdentity;
use howdah_integration_tests::faults::await_tidiness;
use howdah_integration_tests::{Cluster, ClusterOptions, Connection, eventually};
use howdah_proto::sync::{Keeping, Replica, Stage};
use howdah_worker::postgres::admin::Admin;
use howdah_worker::sync::{SyncConfig, Syncs};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio::task::JoinHandle;

const STALENESS: Duration = Duration::from_millis(1500);
/// The key lies in the first worker. It tells which worker has answered.
const READ: &str = "SELECT n, current_setting('unix_socket_directories') FROM counters WHERE k = 1";

/// A writer that counts up, and a reader that may use the replica. Any error ends the test.
struct Traffic {
    /// When each value was acknowledged.
    written: Arc<Mutex<Vec<Instant>>>,
    /// The last value read, and whether the replica gave it.
    last_read: Arc<Mutex<(usize, bool)>>,
    stopping: Arc<AtomicBool>,
    clients: [JoinHandle<()>; 2],
}

impl Traffic {
    async fn start(cluster: &Cluster) -> Traffic {
        let (mut writer, mut reader) = (cluster.connect().await, cluster.connect().await);
        let primary = reader.execute(READ).await.rows.remove(0).remove(1);
        reader
            .execute(&format!("SET lock_timeout = 1; SET howdah.max_replica_staleness = {}", STALENESS.as_millis()))
            .await;
        let written = Arc::new(Mutex::new(vec![Instant::now()]));
        let (last_read, stopping): (Arc<Mutex<_>>, Arc<AtomicBool>) = Default::default();
        let (times, stop) = (written.clone(), stopping.clone());
        let write = tokio::spawn(async move {
            while !stop.load(Relaxed) {
                writer.execute("UPDATE counters SET n = n + 1 WHERE k = 1").await;
                times.lock().unwrap().push(Instant::now());
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        });
        let (times, last, stop) = (written.clone(), last_read.clone(), stopping.clone());
        let read = tokio::spawn(async move {
            while !stop.load(Relaxed) {
                let (asked, rows) = (Instant::now(), reader.execute(READ).await.rows);
                let [row] = &rows[..] else { panic!("a read gave {rows:?}") };
                let value: usize = row[0].as_ref().unwrap().parse().unwrap();
                let missed = times.lock().unwrap().get(value + 1).map(|&next| asked.saturating_duration_since(next));
                assert!(missed.is_none_or(|missed| missed <= STALENESS), "a read missed a write of {missed:?} before");
                *last.lock().unwrap() = (value, row[1] != primary);
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        });
        Traffic { written, last_read, stopping, clients: [write, read] }
    }

    /// Waits for a read of a value that is not yet written.
    async fn await_read(&self, from_replica: bool) {
        let next = self.written.lock().unwrap().len();
        eventually("the read comes from where it should", async || {
            assert!(!self.clients.iter().any(JoinHandle::is_finished), "a client has failed");
            let (value, was_replica) = *self.last_read.lock().unwrap();
            ensure!(value > next && was_replica == from_replica, "it was {value} and {was_replica}");
            Ok(())
        })
        .await;
    }

    async fn stop(self) {
        self.stopping.store(true, Relaxed);
        for client in self.clients {
            client.await.unwrap();
        }
    }
}

async fn await_problem(session: &mut Connection, part: &str) {
    eventually("the replica shows its problem", async || {
        let problem = session.try_execute("SELECT problem FROM howdah_replicas").await?.lines().concat();
        ensure!(problem.contains(part), "it shows {problem:?}");
        Ok(())
    })
    .await;
}

/// Runs a second worker's sync in this process, against the second worker's own PostgreSQL, until both have had turns.
async fn contend(cluster: &Cluster, behind: &mut Connection) {
    let socket_directory = cluster.directory().join("worker-2/socket").canonicalize().unwrap();
    let admin = Arc::new(Admin::new(&socket_directory, 5432, GroupId(2)));
    let identity = NodeIdentity::load(cluster.process("worker-2").option("--tls-dir").as_ref()).unwrap();
    let defaults = SyncConfig::augment_args(clap::Command::new("rival")).get_matches_from(["rival"]);
    let syncs = Syncs::new(admin, identity, SyncConfig::from_arg_matches(&defaults).unwrap());
    let replica = Replica {
        id: behind.value("SELECT id FROM howdah.replicas").await.parse().unwrap(),
        description: behind.value("SELECT wanted FROM howdah.replicas").await,
        database: "postgres".into(),
        source: cluster.process("worker-1").option("--listen").into(),
        ..Replica::default()
    };
    let keeping = Keeping { replica: Some(replica), ..Keeping::default() };
    for is_fresh in [true, false].repeat(3) {
        eventually("the two take turns", async || {
            let progress = syncs.keep(keeping.clone());
            ensure!((progress.stage() == Stage::Current) == is_fresh, "{progress:?}");
            Ok(())
        })
        .await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_read_is_never_staler_than_it_allows() {
    let quick = [("LOCK_TIMEOUT_MS", "100"), ("BACKOFF_MS", "10"), ("JITTER_MS", "10")];
    let environment = quick.map(|(name, value)| (format!("HOWDAH_SYNC_{name}"), value.into())).into();
    let mut cluster = Cluster::start_with(ClusterOptions { environment, ..Default::default() }).await;
    let mut session = cluster.connect().await;
    session
        .execute(
            "CREATE TABLE counters (k int, n int); SELECT create_distributed_table('counters', 'k', shard_count => 1);
             INSERT INTO counters VALUES (1, 0)",
        )
        .await;
    let arguments = arguments(&mut session, "counters", 1).await;
    let traffic = Traffic::start(&cluster).await;
    session.execute(&format!("SELECT citus_copy_shard_placement({arguments})")).await;
    traffic.await_read(true).await;
    let primary = session.execute(READ).await.rows.remove(0).remove(1).unwrap();
    assert_eq!(primary, cluster.await_postgres("worker-1").await.value("SHOW unix_socket_directories").await);

    // Another process holds the window's lock.
    let mut rival = cluster.await_postgres("worker-2").await;
    rival.execute("SET application_name = rival; BEGIN").await;
    rival.execute("SELECT pg_advisory_xact_lock(1215264612, id::int) FROM howdah.replicas").await;
    await_problem(&mut session, "of role postgres, in rival").await;
    traffic.await_read(false).await;
    rival.execute("ROLLBACK").await;
    traffic.await_read(true).await;

    // A window that was applied twice, or not at all, would leave another row than the shard has.
    contend(&cluster, &mut rival).await;
    traffic.await_read(true).await;

    // The worker dies inside a window, with its changes applied and not committed.
    cluster.arm("worker-2", "worker-sync-inside-window").await;
    cluster.await_pause("worker-2").await;
    cluster.kill("worker-2").await;
    traffic.await_read(false).await;
    cluster.restart("worker-2").await;
    traffic.await_read(true).await;
    traffic.stop().await;

    // It is built again after DDL, and shows each row once.
    session.execute("ALTER TABLE counters ADD extra int DEFAULT 7; SET howdah.max_replica_staleness = '1min'").await;
    let on_replica = format!(
        "SELECT count(*), sum(extra) FROM counters WHERE k = 1 AND current_setting('unix_socket_directories') <> '{primary}'"
    );
    eventually("the replica is back", async || {
        ensure!(session.try_execute(&on_replica).await?.lines() == ["1|7"]);
        Ok(())
    })
    .await;
    session.execute("SELECT drop_shard_replica(shardid, nodename, nodeport) FROM howdah_replicas").await;
    await_tidiness(&cluster).await;
    assert_eq!(session.error("SET howdah.max_replica_staleness = soon; TABLE counters").await.code, "22023");
}
