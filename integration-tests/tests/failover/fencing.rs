//! A primary that has been replaced, or whose standby lacks a commit, misleads nobody.

use super::{entries, home, log_of, start};
use howdah_common::process::{self, Signal};
use howdah_integration_tests::faults::{Network, await_tidiness};
use howdah_integration_tests::{Cluster, Connection, Protocol, eventually};
use std::time::Duration;
use tokio::time::timeout;

/// A wrong answer would have come well within this.
const A_WHILE: Duration = Duration::from_millis(700);
const WAITING: &str = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'";

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn nothing_is_believed_that_a_failover_could_undo() {
    let mut cluster = start(2, 3, &["--standbys=1"]).await;
    let network = Network::interpose(&mut cluster).await;
    a_replaced_primary_serves_nothing(&cluster, &network).await;
    a_reinstated_primary_has_no_old_backend(&cluster, &network).await;
    an_unreplicated_commit_counts_for_nothing(&mut cluster).await;
    a_former_primarys_address_still_names_its_group(&cluster).await;
    await_tidiness(&cluster).await;
}

async fn a_former_primarys_address_still_names_its_group(cluster: &Cluster) {
    let placements = "pg_dist_placement p JOIN pg_dist_shard USING (shardid) WHERE logicalrelid = 'notes'::regclass";
    let call = format!(
        "SELECT citus_move_shard_placement(shardid, a.nodename, a.nodeport, b.nodename, b.nodeport)
         FROM pg_dist_node a, pg_dist_node b, {placements}
           AND (p.groupid, a.groupid, b.groupid, a.noderole, b.noderole) = (1, 1, 2, 'secondary', 'secondary')"
    );
    let mut session = cluster.connect().await;
    session.execute(&call).await;
    assert_eq!(session.execute(&format!("SELECT groupid FROM {placements}")).await.lines(), ["2", "2"]);
}

/// The primary and a coordinator that still believes in it are cut off from the rest. It is paused too, so that when it
/// wakes it has had no time to notice anything.
async fn a_replaced_primary_serves_nothing(cluster: &Cluster, network: &Network) {
    let (primary, standby) = home(cluster).await;
    let misled = async || Connection::open(&cluster.coordinator_urls()[2]).await.unwrap();
    let (mut reader, mut writer, mut open) = (misled().await, misled().await, misled().await);
    let mut informed = cluster.connect().await;
    assert_eq!(entries(&mut reader).await, [""; 0]);
    open.execute("BEGIN; INSERT INTO diary (body) VALUES ('open')").await;

    let is_cut_off = |daemon: &howdah_integration_tests::Process| [&*primary, "coordinator-3"].contains(&&*daemon.name);
    let (minority, majority) = cluster.processes().iter().cloned().partition(is_cut_off);
    network.partition([minority, majority], true);
    let machine = [cluster.postgres_pids(&primary), vec![cluster.process(&primary).pid()]].concat();
    process::signal(&machine, Signal::SIGSTOP);
    informed.execute("INSERT INTO diary (body) VALUES ('new')").await;
    assert_eq!(cluster.primaries().await[0], standby);

    let mut answers = Box::pin(futures::future::join3(
        reader.ask("SELECT body FROM diary ORDER BY id", Protocol::Simple),
        writer.ask("INSERT INTO diary (body) VALUES ('misled')", Protocol::Simple),
        open.ask("COMMIT", Protocol::Simple),
    ));
    assert!(timeout(A_WHILE / 4, &mut answers).await.is_err());
    process::signal(&machine, Signal::SIGCONT);
    assert!(timeout(A_WHILE, &mut answers).await.is_err());
    network.heal();
    let (read, written, committed) = answers.await;

    // What was handed back has run on the new primary.
    assert!(read.unwrap().lines().contains(&"new".into()));
    assert!(committed.unwrap().error.is_some_and(|error| ["58000", "08007"].contains(&&*error.code)));
    match written.unwrap().error {
        None => assert_eq!(entries(&mut informed).await, ["new", "misled"]),
        Some(error) => assert_eq!((&*error.code, entries(&mut informed).await), ("08007", vec!["new".into()])),
    }
    informed.execute("DELETE FROM diary").await;
}

/// One might still be committing a decision, after its participants have been told that there is none. The primary is
/// deposed, and its standby fails while it waits out its lease.
async fn a_reinstated_primary_has_no_old_backend(cluster: &Cluster, network: &Network) {
    let (primary, standby) = home(cluster).await;
    let mut old_backend = cluster.await_postgres(&primary).await;
    // As it exits it waits for the standby.
    old_backend.execute("SELECT howdah.switch_mode('reconcile'); CREATE TEMP TABLE scrap ()").await;
    let coordinators: Vec<_> = cluster.processes().iter().filter(|it| it.sql_url.is_some()).cloned().collect();
    let depositions = || -> usize {
        coordinators.iter().map(|it| log_of(cluster, &it.name).matches("group=1 change=Depose").count()).sum()
    };
    let before = depositions();
    network.partition([vec![cluster.process(&primary).clone()], coordinators.clone()], true);
    eventually("the primary is deposed", async || {
        anyhow::ensure!(depositions() > before);
        Ok(())
    })
    .await;
    cluster.pause(&standby);
    tokio::time::sleep(A_WHILE).await;
    network.heal();
    cluster.await_groups("the group has a primary", |it| it[0].transition.is_none()).await;
    cluster.resume(&standby);
    assert_eq!(entries(&mut cluster.connect().await).await, [""; 0]);
    // On a very slow machine the standby has been promoted in time, and the primary shuts down.
    if cluster.primaries().await[0] == primary {
        assert!(old_backend.try_execute("SELECT").await.is_err());
    }
}

/// With no quorum, a standby that has stopped cannot be dropped, so commits wait for it.
async fn an_unreplicated_commit_counts_for_nothing(cluster: &mut Cluster) {
    let groups = cluster.await_standbys().await;
    let (primary, standby) = (&groups[0].name, &groups[0].standbys[0].name);
    let (mut timed, mut reader, mut spread) =
        (cluster.connect().await, cluster.connect().await, cluster.connect().await);
    cluster.kill("coordinator-2").await;
    cluster.kill("coordinator-3").await;
    // Longer than a lease.
    tokio::time::sleep(Duration::from_millis(2100)).await;
    timed.execute("INSERT INTO diary (body) VALUES ('safe')").await;
    assert_eq!(entries(&mut reader).await, ["safe"]);
    timed.execute("SET statement_timeout = 1000; SET client_min_messages = error").await;
    spread.execute("SET client_min_messages = error").await;
    spread
        .execute("BEGIN; INSERT INTO diary (body) VALUES ('spread'); INSERT INTO notes SELECT generate_series(1, 9)")
        .await;

    process::signal(&cluster.postgres_pids(standby), Signal::SIGSTOP);
    // A function cannot turn the wait off.
    let cancelled = "INSERT INTO diary (body) VALUES (set_config('synchronous_commit', 'off', true))";
    assert_eq!(timed.error(cancelled).await.code, "08007");
    assert_eq!(entries(&mut reader).await, ["safe"]);

    let mut behind = cluster.await_postgres(primary).await;
    let cut_waits_short = async {
        eventually("both commits wait for the standby", async || {
            anyhow::ensure!(
                behind.value(&format!("SELECT count(*) >= 2 {WAITING} AND application_name <> 'howdah'")).await == "t"
            );
            Ok(())
        })
        .await;
        behind.execute(&format!("SELECT pg_cancel_backend(pid) {WAITING}")).await;
    };
    assert_eq!(tokio::join!(spread.error("COMMIT"), cut_waits_short).0.code, "08007");
    assert_eq!(entries(&mut behind).await, ["safe", "spread", "off"]);
    let mut participant = cluster.await_postgres(&groups[1].name).await;
    assert_eq!(participant.value("SELECT count(*) FROM pg_prepared_xacts").await, "1");
    let mut read = Box::pin(entries(&mut reader));
    // Nor is a value from a sequence safe to store elsewhere, though the log has been flushed here.
    let secure = behind.execute("SELECT howdah.secure_draws(cluster_key, 0) FROM howdah.installation");
    assert!(timeout(A_WHILE, futures::future::select(&mut read, Box::pin(secure))).await.is_err());

    // What the standby's socket held is lost with it.
    cluster.kill_machine(primary).await;
    cluster.kill_postgres(standby).await;
    // The leader tries for 5 s to record that the standby has stopped, which would forbid its promotion.
    tokio::time::sleep(Duration::from_millis(5500)).await;
    cluster.restart("coordinator-2").await;
    assert_eq!(read.await, ["safe"]);
    assert_eq!(cluster.connect().await.value("SELECT count(*) FROM notes").await, "0");
    cluster.restart_the_dead().await;
    assert_eq!(home(cluster).await, (standby.clone(), primary.clone()));
    assert_eq!(entries(&mut cluster.await_postgres(primary).await).await, ["safe"]);
}
