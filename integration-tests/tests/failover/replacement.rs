//! A primary is replaced, by its death and on request, while clients work.

use super::{entries, home, log_of, start};
use crate::transfers::{await_loaded_replicas, in_background};
use howdah_client::Admin;
use howdah_common::process::{self, Signal};
use howdah_integration_tests::faults::await_tidiness;
use howdah_integration_tests::load::{Load, Workload};
use howdah_integration_tests::workloads::{Bank, Business, Set};
use howdah_integration_tests::{Answer, Cluster, Connection, eventually};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::task::JoinHandle;

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_primary_is_replaced_with_nothing_lost() {
    let mut cluster = start(2, 1, &["--standbys=1"]).await;
    let bank = Bank(vec![Business::Transfer, Business::Transfer, Business::TotalByItself]);
    let workloads: [Arc<dyn Workload>; 2] = [Arc::new(bank), Arc::new(Set::default())];
    let mut load = Load::new(1);
    for workload in &workloads {
        workload.set_up(&cluster).await;
    }
    workloads.iter().for_each(|workload| load.add(&cluster, workload.clone(), Duration::from_millis(40)));

    switchovers_lose_no_statement(&cluster, &load).await;
    a_dead_primary_is_replaced_and_rejoins(&mut cluster, &load).await;
    a_primary_whose_log_is_gone_rejoins(&mut cluster).await;
    load.stop().await;
    assert_eq!(load.violations(), [""; 0]);
    for workload in &workloads {
        assert_eq!(workload.check(&cluster).await, [""; 0]);
    }
    await_tidiness(&cluster).await;
    standbys_are_listed(&cluster).await;
    reads_may_go_to_standbys(&cluster).await;
}

async fn standbys_are_listed(cluster: &Cluster) {
    let nodes = "SELECT groupid, noderole, count(DISTINCT nodeid) FROM pg_dist_node GROUP BY 1, 2 ORDER BY 1, 2";
    let mut session = cluster.connect().await;
    assert_eq!(session.execute(nodes).await.lines(), ["1|primary|1", "1|secondary|1", "2|primary|1", "2|secondary|1"]);
    assert_eq!(session.value("SELECT count(*) FROM pg_dist_shard_placement WHERE shardid IN (SELECT shardid FROM pg_dist_shard WHERE logicalrelid = 'notes'::regclass)").await, "2");
    let status = cluster.administer(&["status"]).await.unwrap();
    assert!(status.lines().any(|line| line.contains("worker-2") && line.contains("synchronous")), "{status}");
    for worker in cluster.worker_names() {
        assert_eq!(cluster.await_postgres(&worker).await.value("SHOW listen_addresses").await, "");
    }
}

async fn switchovers_lose_no_statement(cluster: &Cluster, load: &Load) {
    let (primary, standby) = home(cluster).await;
    let (mut drawer, mut slow, mut holder) =
        (cluster.connect().await, cluster.connect().await, cluster.connect().await);
    drawer.execute("INSERT INTO diary (body) VALUES ('drawn')").await;
    holder.execute("SELECT pg_advisory_lock(1)").await;
    slow.execute("BEGIN; INSERT INTO diary (body) VALUES ('slow')").await;
    load.demand_progress(2).await;

    let admin = Admin::connect(cluster.url()).await.unwrap();
    let (switched, _) = tokio::join!(admin.switchover(&primary), slow.execute("SELECT pg_sleep(0.6); COMMIT"));
    let switched = switched.unwrap();
    assert_eq!((switched.group, switched.old_primary, switched.new_primary), (1, primary, standby));
    assert_eq!(drawer.value("SELECT currval('diary_id_seq')").await, "1");
    assert_eq!(entries(&mut slow).await, ["drawn", "slow"]);
    // It must not go on in the belief that it has the lock.
    let lost = holder.try_execute("SELECT count(*) FROM diary").await.unwrap_err();
    assert!(format!("{lost:#}").contains("57P02"), "{lost:#}");

    let second = cluster.await_standbys().await.remove(1);
    let said = cluster.administer(&["switchover", &second.standbys[0].name]).await.unwrap();
    assert_eq!(said, format!("{} is the primary of group 2, in place of {}\n", second.standbys[0].name, second.name));
    load.demand_progress(2).await;
    for record in load.records() {
        assert_eq!((record.failed, record.unknown), (0, 0), "{record:?}");
    }
}

async fn a_dead_primary_is_replaced_and_rejoins(cluster: &mut Cluster, load: &Load) {
    let (primary, standby) = home(cluster).await;
    let crashed = cluster.primaries().await.remove(1);
    let mut behind = cluster.await_postgres(&primary).await;
    behind.execute("SELECT pg_create_logical_replication_slot('of_a_move', 'pgoutput')").await;
    let mut session = cluster.connect().await;
    let insert = "INSERT INTO notes VALUES (1, 'a'), (2, 'b'), (3, 'c')";

    // This one learns that it has been replaced before its PostgreSQL has recovered.
    cluster.pause(&crashed);
    process::signal(&cluster.postgres_pids(&crashed), Signal::SIGKILL);
    cluster.kill_machine(&primary).await;
    let killed = Instant::now();
    // New text needs the home group, and so does a login.
    let (_, mut newcomer) = tokio::join!(session.execute(insert), cluster.connect());
    eprintln!("writes were back {:.2?} after the kill", killed.elapsed());
    assert_eq!(entries(&mut newcomer).await, ["drawn", "slow"]);
    assert_eq!(cluster.primaries().await[0], standby);
    load.demand_progress(2).await;

    cluster.resume(&crashed);
    cluster.restart(&primary).await;
    assert_eq!(home(cluster).await, (standby, primary.clone()));
    for worker in [&primary, &crashed] {
        assert!(log_of(cluster, worker).contains("rewound the data"), "{worker}");
    }
    let mut behind = cluster.await_postgres(&primary).await;
    assert_eq!(behind.value("SELECT count(*) FROM pg_replication_slots").await, "0");
}

/// It cannot cut over until the session that it returns has ended its transaction.
async fn begin_a_move_from_home(cluster: &Cluster) -> (Connection, JoinHandle<Answer>) {
    let mut holder = cluster.connect().await;
    holder.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; TABLE diary").await;
    let call = "SELECT citus_move_shard_placement(shardid, s.nodename, s.nodeport, n.nodename, n.nodeport)
                FROM citus_shards s JOIN pg_dist_placement p USING (shardid), pg_dist_node n
                WHERE table_name = 'notes'::regclass AND (p.groupid, n.groupid, n.noderole) = (1, 2, 'primary')";
    let job = in_background(cluster, call.into()).await;
    await_loaded_replicas(cluster, &job, 1).await;
    (holder, job)
}

async fn a_primary_whose_log_is_gone_rejoins(cluster: &mut Cluster) {
    let (primary, standby) = home(cluster).await;
    let (mut holder, job) = begin_a_move_from_home(cluster).await;
    cluster.kill_machine(&primary).await;
    std::fs::remove_dir_all(cluster.directory().join(&primary).join("postgres/pg_wal")).unwrap();
    assert_eq!(entries(&mut cluster.connect().await).await, ["drawn", "slow"]);
    // The new primary has no slot that would have kept this write for the copy.
    let mut session = cluster.connect().await;
    session.execute("UPDATE notes SET body = 'later'").await;
    holder.execute("ROLLBACK").await;
    job.await.unwrap();
    assert_eq!(session.value("SELECT count(*) FROM notes WHERE body = 'later'").await, "3");
    assert_eq!(
        session.value("SELECT count(DISTINCT nodeport) FROM citus_shards WHERE table_name = 'notes'::regclass").await,
        "1"
    );
    cluster.restart(&primary).await;
    assert_eq!(home(cluster).await, (standby, primary));
}

async fn reads_may_go_to_standbys(cluster: &Cluster) {
    let (_, standby) = home(cluster).await;
    let mut session = cluster.connect().await;
    let read = "SELECT current_setting('in_hot_standby'), count(*) FROM diary";
    let await_standby = async |session: &mut Connection, expected: &str| {
        eventually("a standby answers", async || {
            let answer = session.execute(read).await.lines();
            anyhow::ensure!(answer == [expected], "{answer:?}");
            Ok(())
        })
        .await;
    };
    assert_eq!(session.execute(read).await.lines(), ["off|2"]);
    session.execute("SET howdah.max_replica_staleness = '1h'").await;
    await_standby(&mut session, "on|2").await;
    assert_eq!(session.execute(&format!("BEGIN; {read}; COMMIT")).await.lines(), ["off|2"]);

    let mut behind = cluster.await_postgres(&standby).await;
    behind.execute("SELECT pg_wal_replay_pause()").await;
    session.execute("INSERT INTO diary (body) VALUES ('late')").await;
    await_standby(&mut session, "on|2").await;
    session.execute("SET howdah.max_replica_staleness = '1ms'").await;
    assert_eq!(session.execute(read).await.lines(), ["off|3"]);
    behind.execute("SELECT pg_wal_replay_resume()").await;
    await_standby(&mut session, "on|3").await;

    // However stale it may be, a read sees the schema that it was planned for.
    session.execute("SET howdah.max_replica_staleness = '1h'").await;
    behind.execute("SELECT pg_wal_replay_pause()").await;
    session.execute("DROP TABLE diary; CREATE TABLE diary ()").await;
    assert_eq!(session.execute(read).await.lines(), ["off|0"]);
    behind.execute("SELECT pg_wal_replay_resume()").await;
    await_standby(&mut session, "on|0").await;
    process::signal(&cluster.postgres_pids(&standby), Signal::SIGKILL);
    assert_eq!(session.value("SELECT count(*) FROM diary").await, "0");
}
