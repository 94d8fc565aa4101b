//! Three coordinators: each serves everything, and plain reads and writes need neither a leader nor a quorum.

use anyhow::Context;
use howdah_client::Admin;
use howdah_integration_tests::{Cluster, ClusterOptions, Connection, eventually};

const NAMES: [&str; 3] = ["coordinator-1", "coordinator-2", "coordinator-3"];

async fn start() -> Cluster {
    let cluster = Cluster::start_with(ClusterOptions { coordinators: 3, ..Default::default() }).await;
    let mut session = cluster.connect().await;
    session.execute("CREATE TABLE counters (k int PRIMARY KEY, n int NOT NULL DEFAULT 0)").await;
    session.execute("SELECT create_distributed_table('counters', 'k')").await;
    session.execute("INSERT INTO counters SELECT generate_series(1, 20)").await;
    cluster
}

fn url<'a>(cluster: &'a Cluster, name: &str) -> &'a str {
    cluster.process(name).sql_url.as_deref().unwrap()
}

async fn connect(cluster: &Cluster, name: &str) -> Connection {
    Connection::open(url(cluster, name)).await.unwrap()
}

/// The leader, then the others.
async fn by_rank(cluster: &Cluster) -> [&'static str; 3] {
    let leader = eventually("there is a leader", async || {
        let status = Admin::connect(cluster.url()).await?.status().await?;
        Ok(status.coordinators.iter().find(|coordinator| coordinator.is_leader).context("none leads")?.id)
    });
    let mut names = NAMES;
    names.rotate_left(leader.await as usize - 1);
    names
}

/// Logs in, and reads and writes both one shard and all of them.
async fn assert_serves(cluster: &Cluster, name: &str, new_key: i32) {
    let mut session = connect(cluster, name).await;
    let before: i32 = session.value("SELECT sum(n) FROM counters").await.parse().unwrap();
    session.execute(&format!("INSERT INTO counters VALUES ({new_key}, 5)")).await;
    session.execute("BEGIN; UPDATE counters SET n = n + 1 WHERE k <= 20; COMMIT").await;
    assert_eq!(session.value(&format!("SELECT n FROM counters WHERE k = {new_key}")).await, "5");
    assert_eq!(session.value("SELECT sum(n) FROM counters").await, (before + 25).to_string());
}

async fn distribute_a_table(cluster: &Cluster, name: &str) {
    let sql = "CREATE TABLE later (k int); SELECT create_distributed_table('later', 'k', shard_count => 3)";
    eventually("DDL works again", async || connect(cluster, name).await.try_execute(sql).await).await;
}

#[tokio::test]
async fn each_sees_the_others_ddl_and_writes_at_once() {
    let cluster = start().await;
    let mut sessions = Vec::new();
    for name in NAMES {
        sessions.push(connect(&cluster, name).await);
    }
    for turn in 0..3 {
        sessions[0].execute("CREATE TABLE t (k int)").await;
        sessions[1].execute("INSERT INTO t SELECT generate_series(1, 10)").await;
        sessions[2].execute(&format!("SELECT create_distributed_table('t', 'k', shard_count => {})", 3 + turn)).await;
        sessions[1].execute("INSERT INTO t SELECT generate_series(1, 10)").await;
        assert_eq!(sessions[0].value("SELECT DISTINCT * FROM t WHERE k = 7").await, "7");
        sessions[1].execute("ALTER TABLE t ADD v text DEFAULT 'new'").await;
        assert_eq!(sessions[0].value("SELECT DISTINCT * FROM t WHERE k = 7").await, "7|new");
        assert_eq!(sessions[2].value("SELECT count(v) FROM t").await, "20");
        sessions[0].execute("DROP TABLE t").await;
        assert_eq!(sessions[2].error("SELECT count(v) FROM t").await.code, "42P01");
        sessions.rotate_left(1);
    }
}

#[tokio::test]
async fn the_leaders_death_stops_nothing() {
    let mut cluster = start().await;
    let [leader, second, third] = by_rank(&cluster).await;
    cluster.kill(leader).await;
    assert_serves(&cluster, second, 101).await;
    assert_serves(&cluster, third, 102).await;
    distribute_a_table(&cluster, second).await;
    connect(&cluster, third).await.execute("INSERT INTO later VALUES (1), (2), (3)").await;

    cluster.restart(leader).await;
    assert_eq!(connect(&cluster, leader).await.value("SELECT sum(k) FROM later").await, "6");
}

#[tokio::test]
async fn without_a_quorum_only_ddl_stops() {
    let mut cluster = start().await;
    let [leader, paused, survivor] = by_rank(&cluster).await;
    assert_serves(&cluster, survivor, 100).await;
    cluster.kill(leader).await;
    cluster.pause(paused);
    assert_serves(&cluster, survivor, 101).await;

    let mut session = connect(&cluster, survivor).await;
    session.error("ALTER TABLE counters RENAME TO lost").await;
    assert_serves(&cluster, survivor, 102).await;

    cluster.resume(paused);
    cluster.restart(leader).await;
    distribute_a_table(&cluster, survivor).await;
    for (key, name) in (103..).zip(NAMES) {
        assert_serves(&cluster, name, key).await;
    }
}
