//! Waits for locks across groups: deadlocks, timeouts, cancels, and the views that show who waits for whom.

use howdah_integration_tests::{Cluster, ClusterOptions, Connection, Protocol, driver, eventually, url_as};
use std::time::{Duration, Instant};

/// A table with one row in each of two groups, and their keys.
async fn start(coordinators: u32) -> (Cluster, [String; 2]) {
    let cluster = Cluster::start_with(ClusterOptions { coordinators, ..Default::default() }).await;
    let mut session = cluster.connect().await;
    session.execute("CREATE TABLE t (k int PRIMARY KEY, n int NOT NULL DEFAULT 0)").await;
    session.execute("SELECT create_distributed_table('t', 'k', shard_count => 2)").await;
    let key = |side| format!("SELECT min(k) FROM generate_series(1, 99) k WHERE hashint4(k) {side} 0");
    let keys = [session.value(&key("<")).await, session.value(&key(">")).await];
    session.execute(&format!("INSERT INTO t VALUES ({}), ({})", keys[0], keys[1])).await;
    (cluster, keys)
}

fn bump(key: &str) -> String {
    format!("UPDATE t SET n = n + 1 WHERE k = {key}")
}

async fn holding(url: &str, sql: &str) -> Connection {
    let mut session = Connection::open(url).await.unwrap();
    session.execute(&format!("BEGIN; {sql}")).await;
    session
}

async fn await_waiters(cluster: &Cluster, count: &str) {
    let mut observer = cluster.connect().await;
    eventually("the statement waits", async || {
        let waiting = observer.value("SELECT count(DISTINCT waiting_gpid) FROM citus_lock_waits").await;
        anyhow::ensure!(waiting == count, "{waiting} wait");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn a_deadlock_across_coordinators_ends_with_the_youngest() {
    let (cluster, [low, high]) = start(3).await;
    let urls = cluster.coordinator_urls();
    let advisory = "SELECT pg_advisory_lock(7)".to_owned();
    for (first, second) in [(bump(&low), bump(&high)), (advisory, bump(&high))] {
        let (mut older, mut younger) = (holding(&urls[0], &first).await, holding(&urls[1], &second).await);
        let began = Instant::now();
        let (_, failure) = tokio::join!(older.execute(&second), younger.error(&first));
        assert_eq!(failure.code, "40P01");
        // The detector needs under a second. The rest allows for a busy machine.
        assert!(began.elapsed() < Duration::from_secs(10));
        assert_eq!(older.execute("COMMIT").await.tags, ["COMMIT"]);
        assert_eq!(younger.execute("COMMIT").await.tags, ["ROLLBACK"]);
    }
    assert_eq!(cluster.connect().await.value("SELECT sum(n) FROM t").await, "3");
    a_session_is_not_stuck_behind_itself(&cluster).await;
}

/// The read's steps run on connections of their own, which queue behind the DDL that waits for the session.
async fn a_session_is_not_stuck_behind_itself(cluster: &Cluster) {
    let (mut reader, mut changer) = (cluster.connect().await, cluster.connect().await);
    changer
        .execute(
            "CREATE TABLE lone (k int, n int); SELECT create_distributed_table('lone', 'k', shard_count => 1);
             INSERT INTO t VALUES (-1, 0); INSERT INTO lone VALUES (1, -1)",
        )
        .await;
    let join = "SELECT count(*) FROM t JOIN lone ON t.k = lone.n";
    reader.execute(&format!("{join}; BEGIN; TABLE lone")).await;
    let read = async {
        await_waiters(cluster, "1").await;
        assert_eq!(reader.value(join).await, "1");
        reader.execute("COMMIT").await;
    };
    tokio::join!(changer.execute("ALTER TABLE lone ADD spare int"), read);
}

#[tokio::test]
async fn an_update_without_the_key_waits_only_for_its_own_rows() {
    let (cluster, [low, high]) = start(1).await;
    let _holder = holding(cluster.url(), &format!("UPDATE t SET n = 5 WHERE k + 0 = {low}")).await;
    let mut other = cluster.connect().await;
    other.execute("SET lock_timeout = '5s'").await;
    assert_eq!(other.execute(&format!("UPDATE t SET n = 6 WHERE k + 0 = {high}")).await.tags, ["UPDATE 1"]);
}

#[tokio::test]
async fn timeouts_and_cancels_stop_a_statement_in_every_group() {
    let (cluster, [_, high]) = start(1).await;
    let mut holder = holding(cluster.url(), &bump(&high)).await;
    for (setting, code, cause) in
        [("lock_timeout", "55P03", "lock timeout"), ("statement_timeout", "57014", "statement timeout")]
    {
        let mut session = cluster.connect().await;
        session.execute(&format!("SET {setting} = '1s'")).await;
        let failure = session.error("UPDATE t SET n = 100").await;
        assert_eq!((&*failure.code, &*failure.message), (code, &*format!("canceling statement due to {cause}")));
    }

    let client = driver(cluster.url()).await;
    let cancel = async {
        await_waiters(&cluster, "1").await;
        client.cancel_token().cancel_query(tokio_postgres::NoTls).await.unwrap();
    };
    let (outcome, ()) = tokio::join!(client.execute("UPDATE t SET n = 100", &[]), cancel);
    assert_eq!(outcome.unwrap_err().code().unwrap().code(), "57014");
    holder.execute("COMMIT").await;
    assert_eq!(holder.value("SELECT sum(n) FROM t").await, "1");
}

#[tokio::test]
async fn a_statement_timeout_covers_all_of_a_statements_stages() {
    let (cluster, _) = start(1).await;
    let mut session = cluster.connect().await;
    session.execute("SET statement_timeout = '1500ms'").await;
    let stages = "INSERT INTO t SELECT k + 100, length(pg_sleep(1)::text) FROM t RETURNING pg_sleep(1)";
    assert_eq!(session.error(stages).await.code, "57014");
}

#[tokio::test]
async fn a_wait_shows_with_its_blocker_to_those_who_may_see_it() {
    let (cluster, [_, high]) = start(3).await;
    let urls = cluster.coordinator_urls();
    cluster.connect().await.execute("CREATE ROLE app LOGIN PASSWORD 'secret'").await;
    let mut holder = holding(&urls[1], "SELECT").await;
    // The views must not need the locks that they report.
    holder.execute("LOCK t").await;
    let mut waiter = Connection::open(&urls[2]).await.unwrap();
    let pids = format!("{} {}", waiter.cancel_key().0, holder.cancel_key().0);
    let update = bump(&high);

    let observe = async {
        await_waiters(&cluster, "1").await;
        let mut observer = cluster.connect().await;
        let waits = "SELECT concat_ws(' ', waiting_gpid, blocking_gpid, blocked_statement, current_statement_in_blocking_process) \
            FROM citus_lock_waits";
        assert_eq!(observer.value(waits).await, format!("{pids} {update} LOCK t"));
        let states = "SELECT string_agg(concat_ws(' ', nodeid, state, wait_event_type), ', ' ORDER BY nodeid) \
            FROM citus_stat_activity WHERE nodeid > 1";
        assert_eq!(observer.value(states).await, "2 idle in transaction, 3 active Lock");
        let mut app = Connection::open(&url_as(cluster.url(), "app", "secret")).await.unwrap();
        assert_eq!(app.value(waits).await, format!("{pids} <insufficient privilege> <insufficient privilege>"));

        eventually("the wait is logged", async || {
            let log = std::fs::read_to_string(cluster.directory().join("logs/coordinator-3.log"))?;
            anyhow::ensure!(log.lines().any(|line| line.contains(&update) && line.contains("LOCK t")), "{log}");
            Ok(())
        })
        .await;
        holder.execute("COMMIT").await;
    };
    let (answer, ()) = tokio::join!(waiter.ask(&update, Protocol::Extended), observe);
    assert_eq!(answer.unwrap().tags, ["UPDATE 1"]);
}
