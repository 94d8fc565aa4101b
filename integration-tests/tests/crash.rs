//! Crashes that the fault harness does not make, or would hardly ever time so well.

use anyhow::ensure;
use howdah_common::process::{self, Pid, Signal};
use howdah_integration_tests::faults::await_tidiness;
use howdah_integration_tests::load::{Load, Workload};
use howdah_integration_tests::workloads::{Gather, Set};
use howdah_integration_tests::{Cluster, ClusterOptions, Connection, eventually};
use std::sync::Arc;
use std::time::Duration;

const INSERT: &str = "INSERT INTO numbers SELECT generate_series(1, 20)";

async fn start_with_numbers() -> Cluster {
    let cluster = Cluster::start().await;
    let sql = "CREATE TABLE numbers (k int); SELECT create_distributed_table('numbers', 'k', shard_count => 2)";
    cluster.connect().await.execute(sql).await;
    cluster
}

async fn assert_all_are_there(cluster: &Cluster) {
    await_tidiness(cluster).await;
    assert_eq!(cluster.connect().await.value("SELECT count(*) FROM numbers").await, "20");
}

#[tokio::test]
async fn killing_every_process_loses_nothing() {
    let mut cluster = Cluster::start_with(ClusterOptions { workers: 3, ..Default::default() }).await;
    let set = Arc::new(Set::default());
    set.set_up(&cluster).await;
    for round in 0..3 {
        let mut load = Load::new(round);
        (0..4).for_each(|_| load.add(&cluster, set.clone(), Duration::ZERO));
        load.demand_progress(10).await;
        cluster.kill_everything().await;
        load.stop().await;
        cluster.up().await;
        assert_eq!([load.violations(), set.check(&cluster).await].concat(), [""; 0], "after round {round}");
    }
    await_tidiness(&cluster).await;
}

/// An open transaction has logged the sequence ahead, so nothing else would flush that record.
#[tokio::test]
async fn a_stored_sequence_value_is_not_drawn_again_after_a_crash_at_home() {
    let pg_settings = vec!["wal_writer_delay=10s".to_owned(), "autovacuum=off".to_owned()];
    let cluster = Cluster::start_with(ClusterOptions { pg_settings, ..Default::default() }).await;
    let mut session = cluster.connect().await;
    session
        .execute("CREATE TABLE t (k int, id serial); SELECT create_distributed_table('t', 'k', shard_count => 2)")
        .await;
    let key = session.value("SELECT min(k) FROM generate_series(1, 99) k WHERE hashint4(k) > 0").await;
    for insert in [
        format!("INSERT INTO t (k) VALUES ({key})"),
        format!("INSERT INTO t (k) SELECT {key} FROM generate_series(1, 2)"),
        "COPY t (k) FROM STDIN".to_owned(),
    ] {
        let mut behind = cluster.await_postgres("worker-1").await;
        behind.execute("BEGIN; SELECT nextval('t_id_seq') FROM generate_series(1, 40)").await;
        let mut session = cluster.connect().await;
        if insert.starts_with("COPY") {
            session.copy_in(&insert, [key.as_bytes()].into_iter()).await.unwrap();
        } else {
            session.execute(&insert).await;
        }
        cluster.kill_postgres("worker-1").await;
        let is_ahead = "SELECT nextval('t_id_seq') > (SELECT max(id) FROM t)";
        let ask = async || Connection::open(cluster.url()).await?.try_execute(is_ahead).await;
        assert_eq!(eventually("the home group is back", ask).await.lines(), ["t"], "{insert}");
    }
}

/// The decider's backend is killed with its commit in the log but not yet visible, and its postmaster is slow to notice.
#[tokio::test]
async fn a_logged_commit_is_not_taken_for_an_abort() {
    let cluster = start_with_numbers().await;
    let (mut session, mut home) = (cluster.connect().await, cluster.await_postgres("worker-1").await);
    session.execute(&format!("BEGIN; {INSERT}")).await;
    // The worker now has an idle connection of its own, on which it could look for the decision.
    cluster.connect().await;
    // A commit waits for its standby between the two.
    home.execute("ALTER SYSTEM SET synchronous_standby_names = absent").await;
    home.execute("SELECT pg_reload_conf(), pg_sleep(1)").await;
    home.execute("ALTER SYSTEM RESET synchronous_standby_names").await;
    let commit = tokio::spawn(async move { session.error("COMMIT").await });

    let waiting = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query = 'COMMIT'";
    let backend = eventually("the commit is logged", async || {
        Ok(Pid::from_raw(home.execute(waiting).await.lines().concat().parse()?))
    })
    .await;
    let postmaster = Pid::from_raw(process::field(backend, "status", "PPid").unwrap().parse().unwrap());
    process::signal(&[postmaster], Signal::SIGSTOP);
    process::signal(&[backend], Signal::SIGKILL);
    assert_eq!(commit.await.unwrap().code, "08007");
    // It reads its settings again, and so forgets the standby.
    process::signal(&[postmaster], Signal::SIGHUP);
    process::signal(&[postmaster], Signal::SIGCONT);
    eventually("PostgreSQL has crashed", async || {
        ensure!(home.try_execute("SELECT").await.is_err());
        Ok(())
    })
    .await;
    assert_all_are_there(&cluster).await;
}

/// A restarted worker is given the decider's old address, and so at first asks itself for the outcome.
#[tokio::test]
async fn only_the_decider_answers_a_doubt() {
    let mut cluster = start_with_numbers().await;
    cluster.arm("worker-2", "worker-after-stamp").await;
    let mut session = cluster.connect().await;
    session.execute(INSERT).await;
    cluster.await_pause("worker-2").await;

    let addresses = ["worker-1", "worker-2"].map(|name| cluster.process(name).option("--listen").to_owned());
    for (name, [own, other]) in [("worker-1", [0, 1]), ("worker-2", [1, 0])] {
        cluster.kill(name).await;
        let listen = cluster.command_mut(name).iter_mut().find(|argument| **argument == addresses[own]);
        listen.unwrap().clone_from(&addresses[other]);
    }
    cluster.restart("worker-2").await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    cluster.restart("worker-1").await;
    assert_all_are_there(&cluster).await;
}

#[tokio::test]
async fn a_scratch_table_that_a_crash_has_emptied_gives_no_answer() {
    let mut cluster = Cluster::start().await;
    Gather.set_up(&cluster).await;
    cluster.arm("coordinator-1", "coordinator-after-scratch").await;
    let mut session = cluster.connect().await;
    let gather = tokio::spawn(async move { session.error(Gather::QUERY).await });
    cluster.await_pause("coordinator-1").await;
    for worker in cluster.worker_names() {
        cluster.kill_postgres(&worker).await;
    }
    for worker in cluster.worker_names() {
        cluster.await_postgres(&worker).await;
    }
    cluster.resume("coordinator-1");
    assert_eq!(gather.await.unwrap().code, "58000");
    await_tidiness(&cluster).await;
}
