//! What a session carries from statement to statement and from group to group, compared with one PostgreSQL.

mod pooling;

use howdah_integration_tests::{Comparison, Connection, Protocol, Twins, driver, eventually, url_as};

const SCHEMA: &str = "
    CREATE TYPE mood AS ENUM ('low', 'high');
    CREATE TYPE pair AS (m mood, ms mood[]);
    CREATE TABLE t (k int PRIMARY KEY, n int DEFAULT 0 CHECK (n < 100), id bigserial, at timestamptz DEFAULT now(), p pair);
    SELECT create_distributed_table('t', 'k', shard_count => 4);
    CREATE TABLE plain (id serial, at timestamptz DEFAULT now());
    INSERT INTO t (k) SELECT generate_series(1, 20)";

async fn start() -> (Twins, Comparison) {
    let twins = Twins::start().await;
    let mut both = twins.connect().await;
    both.execute(SCHEMA).await;
    (twins, both)
}

#[tokio::test]
async fn savepoints_and_modes_reach_groups_that_join_later() {
    let (_twins, mut both) = start().await;
    for protocol in [Protocol::Simple, Protocol::Extended] {
        both.protocol = protocol;
        both.assert_same(
            "BEGIN; SAVEPOINT a; UPDATE t SET n = 1 WHERE k = 1; SAVEPOINT b; UPDATE t SET n = n + 2; SAVEPOINT a;
             UPDATE t SET n = n + CASE k WHEN 7 THEN 100 ELSE 4 END; SELECT 1; RELEASE a; ROLLBACK TO a;
             SELECT sum(n) FROM t; RELEASE a; ROLLBACK TO b; SELECT sum(n) FROM t; ROLLBACK TO missing; ROLLBACK TO b;
             RELEASE b; UPDATE t SET n = n + 8; COMMIT; SELECT sum(n) FROM t;
             BEGIN READ ONLY; SELECT n FROM t WHERE k = 1; COMMIT AND CHAIN; UPDATE t SET n = 0; ROLLBACK;
             BEGIN; SELECT count(*) FROM t; SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; COMMIT;
             BEGIN; UPDATE t SET n = 0; UPDATE t SET n = 100 WHERE k = 2; COMMIT; SELECT sum(n) FROM t",
        )
        .await;
    }
}

#[tokio::test]
async fn repeatable_read_holds_one_snapshot_of_every_group() {
    let (twins, mut reader) = start().await;
    let mut writer = twins.connect().await;
    for opening in [
        "BEGIN ISOLATION LEVEL REPEATABLE READ",
        "BEGIN; SET LOCAL work_mem = '8MB'; SET TRANSACTION ISOLATION LEVEL REPEATABLE READ",
        "SET default_transaction_isolation = 'repeatable read'; BEGIN",
    ] {
        reader.execute(opening).await;
        writer.execute("UPDATE t SET n = n + 1").await;
        reader.execute("SELECT n FROM t WHERE k = 1").await;
        writer.execute("UPDATE t SET n = n + 1; CREATE TABLE later (k int); DROP TABLE later").await;
        reader
            .assert_same("SELECT sum(n) FROM t; SELECT k, n FROM t; UPDATE t SET n = 0; COMMIT; SELECT sum(n) FROM t")
            .await;
    }
    reader.execute("BEGIN ISOLATION LEVEL SERIALIZABLE; UPDATE t SET n = 9 WHERE k = 3; COMMIT").await;
    reader.execute("BEGIN ISOLATION LEVEL SERIALIZABLE").await;
    reader.assert_refused("SELECT sum(n) FROM t").await;
}

#[tokio::test]
async fn settings_reach_every_shard_and_no_other_session() {
    let (twins, mut both) = start().await;
    let read =
        "SELECT DISTINCT to_timestamp(k * 0)::text, nullif(current_setting('app.tenant', true), '') || (k * 0) FROM t";
    both.assert_same(&format!(
        "SET TIME ZONE 'Asia/Tokyo'; {read}; SELECT set_config('app.tenant', 'a', false); {read};
         BEGIN; SET LOCAL app.tenant = 'b'; {read}; SAVEPOINT s; SET TIME ZONE 'Europe/Oslo'; {read}; ROLLBACK TO s; {read};
         SET TIME ZONE 'America/Lima'; COMMIT; {read}; BEGIN; SET app.tenant = 'c'; {read}; ROLLBACK; {read};
         CREATE SCHEMA other; CREATE TABLE other.t (k int); SET search_path = other; SELECT count(*) FROM t;
         RESET search_path; SELECT count(*) FROM t; CREATE TEMP TABLE t (k int); SELECT count(*) FROM t"
    ))
    .await;
    twins.connect().await.assert_same(&format!("{read}; SELECT count(*) FROM t")).await;
    both.assert_same(&format!("DISCARD ALL; {read}; SELECT count(*) FROM t")).await;
}

#[tokio::test]
async fn a_transaction_has_one_time_and_a_session_its_own_sequence_values() {
    let (_twins, mut both) = start().await;
    for first in ["INSERT INTO plain DEFAULT VALUES", "INSERT INTO t (k) VALUES (21)", "INSERT INTO t (k) VALUES (23)"]
    {
        both.assert_same(&format!(
            "BEGIN; {first}; INSERT INTO t (k) SELECT generate_series(30, 39); UPDATE t SET at = now() WHERE k < 5;
             SELECT count(*) FROM t WHERE at = now(); SELECT count(*) FROM plain WHERE at = now(); ROLLBACK"
        ))
        .await;
    }
    for key in 100..400 {
        both.execute(&format!("INSERT INTO t (k) VALUES ({key}) RETURNING id")).await;
    }
    both.assert_same(
        "SELECT currval('t_id_seq'), lastval(); INSERT INTO t (k) VALUES (44), (41), (43), (42), (45) RETURNING k, id;
         SELECT lastval(); SELECT nextval('t_id_seq'); INSERT INTO t (k) VALUES (46) RETURNING id",
    )
    .await;
    let returned = both.howdah.execute("INSERT INTO t (k) VALUES (54), (51), (53), (52), (55) RETURNING k").await;
    assert_eq!(returned.lines(), ["54", "51", "53", "52", "55"]);
}

#[tokio::test]
async fn binary_values_of_users_types_carry_the_numbers_that_the_client_knows() {
    use crate::one_server::Raw;

    let twins = Twins::start().await;
    let client = driver(twins.cluster.url()).await;
    // Only the home group spends numbers on this.
    client.batch_execute("CREATE TEMP TABLE shift (k int)").await.unwrap();
    client.batch_execute(SCHEMA).await.unwrap();
    let at_home: Raw = client.query_one("SELECT ROW('low', '{high,NULL}')::pair", &[]).await.unwrap().get(0);
    assert_eq!(client.execute("UPDATE t SET p = $1", &[&at_home]).await.unwrap(), 20);
    for query in ["SELECT p FROM t", "SELECT p FROM t ORDER BY k", "SELECT ROW((p).m, (p).ms) FROM t"] {
        let rows = client.query(query, &[]).await.unwrap();
        assert_eq!(rows.iter().filter(|row| row.get::<_, Raw>(0) == at_home).count(), 20, "{query}");
    }
}

#[tokio::test]
async fn large_inputs_work_for_any_role_and_leave_no_table_behind() {
    let (twins, mut both) = start().await;
    both.execute(
        "CREATE TABLE big (k int, v text COLLATE \"C\", ms mood[]); SELECT create_distributed_table('big', 'k', shard_count => 4);
         INSERT INTO big SELECT k, md5(k::text), '{low}' FROM generate_series(1, 60000) k;
         CREATE ROLE app LOGIN PASSWORD 'secret'; GRANT SELECT ON big TO app",
    )
    .await;
    let urls = [twins.cluster.url(), twins.oracle.url()].map(|url| url_as(url, "app", "secret"));
    let mut app = Comparison::open(&urls[0], &urls[1], Protocol::Extended).await;
    let query = "SELECT count(*), max(a.v), max(b.ms) FROM big a JOIN big b ON left(a.v, 6) = right(b.v, 6)";
    app.execute(&format!("{query}; BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SELECT 1; {query}; COMMIT")).await;
    app.assert_same("SELECT count(*) FROM big JOIN t ON t.n = big.k").await;
    for worker in twins.cluster.worker_names() {
        let mut behind = twins.cluster.connect_behind(&worker, "postgres").await.unwrap();
        eventually("the scratch tables are gone", async || {
            anyhow::ensure!(behind.value("SELECT count(*) FROM pg_class WHERE relname LIKE 'scratch%'").await == "0");
            Ok(())
        })
        .await;
    }
}

#[tokio::test]
async fn a_result_larger_than_any_buffer_waits_for_its_client() {
    let (twins, _) = start().await;
    let mut slow = twins.cluster.connect().await;
    let mut query = bytes::BytesMut::new();
    postgres_protocol::message::frontend::query(
        "SELECT repeat('x', 1000) FROM t, generate_series(1, 5000)",
        &mut query,
    )
    .unwrap();
    slow.send(&query).await.unwrap();
    let mut other = Connection::open(twins.cluster.url()).await.unwrap();
    let mut behind = twins.cluster.connect_behind("worker-2", "postgres").await.unwrap();
    eventually("PostgreSQL waits to send", async || {
        anyhow::ensure!(
            behind.value("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'ClientWrite'").await == "1"
        );
        Ok(())
    })
    .await;
    assert_eq!(other.value("SELECT count(*) FROM t").await, "20");
    let mut rows = 0;
    while let tag @ (b'T' | b'D') = slow.receive_frame().await.unwrap()[0] {
        rows += usize::from(tag == b'D');
    }
    assert_eq!(rows, 100_000);
}

#[tokio::test]
async fn a_session_that_has_lost_its_advisory_lock_ends() {
    let cluster = howdah_integration_tests::Cluster::start().await;
    let (mut holder, mut bystander) = (cluster.connect().await, cluster.connect().await);
    holder.execute("SELECT pg_advisory_lock(1)").await;
    let mut behind = cluster.await_postgres("worker-1").await;
    behind.execute("SELECT pg_terminate_backend(pid, 60000) FROM pg_locks WHERE locktype = 'advisory'").await;
    let ending = holder.try_execute("SELECT 1").await.unwrap_err();
    assert!(format!("{ending:#}").contains("its state in the home group was lost"), "{ending:#}");
    assert_eq!(bystander.value("SELECT pg_try_advisory_lock(1)").await, "t");
}

#[tokio::test]
async fn a_connection_that_has_only_drawn_values_is_reused_without_them() {
    let twins = Twins::start().await;
    twins.connect().await.execute(SCHEMA).await;
    let mut backends = std::collections::HashSet::new();
    for key in 100..130 {
        let mut both = twins.connect().await;
        both.execute(&format!("INSERT INTO t (k) VALUES ({key}) RETURNING id")).await;
        let mut behind = twins.cluster.await_postgres("worker-1").await;
        let drawers =
            "SELECT pid FROM pg_stat_activity WHERE query ~ 'next[v]al\\(' AND backend_type = 'client backend'";
        backends.extend(behind.execute(drawers).await.lines());
    }
    assert!((1..10).contains(&backends.len()), "30 sessions drew on {} connections", backends.len());
    for _ in 0..10 {
        twins.connect().await.assert_same("SELECT lastval(); SELECT currval('t_id_seq')").await;
    }
}
