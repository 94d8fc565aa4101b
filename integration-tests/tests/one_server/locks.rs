//! DDL waits for, and deadlocks with, only what it would on one server.

use super::await_waiters;
use howdah_integration_tests::{Cluster, Connection, eventually};

const SCHEMA: &str = "
    SET citus.shard_count = 2;
    CREATE TABLE films (film int PRIMARY KEY, title text DEFAULT 'none');
    CREATE TABLE customers (customer int PRIMARY KEY, name text DEFAULT 'none');
    CREATE TABLE rentals (customer int REFERENCES customers, film int REFERENCES films, id serial);
    SELECT create_reference_table('films'), create_distributed_table('customers', 'customer'),
           create_distributed_table('rentals', 'customer');
    CREATE VIEW watched AS SELECT customer, name, title FROM rentals JOIN customers USING (customer) JOIN films USING (film);
    CREATE FUNCTION rented(who int) RETURNS bigint LANGUAGE sql AS 'SELECT count(*) FROM rentals WHERE customer = who';
    SELECT create_distributed_function('rented(int)', 'who');
    INSERT INTO customers SELECT generate_series(1, 10)";

pub async fn check(cluster: &Cluster) {
    let (mut one, mut other, mut observer) =
        (cluster.connect().await, cluster.connect().await, cluster.connect().await);
    one.execute(SCHEMA).await;

    one.execute("BEGIN; ALTER TABLE films ADD UNIQUE (title)").await;
    other.execute("CREATE INDEX ON customers (name); CREATE TABLE unrelated (n int)").await;
    one.execute("COMMIT").await;

    ddl_that_outdates_one_view_takes_turns(&mut one, &mut other, &mut observer).await;
    unrelated_ddl_never_waits(&mut one, &mut other).await;
    concurrent_commands_hold_no_writer_up(&mut one, &mut other, &mut observer).await;
    a_lock_reaches_below_views_and_precedes_the_snapshot(&mut one, &mut other, &mut observer).await;
    a_load_and_ddl_take_turns(&mut one, &mut other, &mut observer).await;
    a_waiting_statement_follows_a_new_key(&mut one, &mut other, &mut observer).await;
}

/// Each needs the other's table to copy the view again. A reader of both holds them back until they start together.
async fn ddl_that_outdates_one_view_takes_turns(
    one: &mut Connection,
    other: &mut Connection,
    observer: &mut Connection,
) {
    observer.execute("BEGIN; LOCK films, customers IN ACCESS SHARE MODE").await;
    let start = async {
        await_waiters(observer, 2).await;
        observer.execute("COMMIT").await;
    };
    tokio::join!(
        one.execute("ALTER TABLE films ADD year int"),
        other.execute("ALTER TABLE customers ADD age int"),
        start
    );
    assert_eq!(one.value("SELECT count(*) FROM watched").await, "0");
}

/// Both transactions are open while each changes tables, views and declared functions of its own.
async fn unrelated_ddl_never_waits(one: &mut Connection, other: &mut Connection) {
    let steps = [
        "CREATE TABLE #_rows (k int); SELECT create_distributed_table('#_rows', 'k', colocate_with => 'customers');
         INSERT INTO #_rows VALUES (1)",
        "BEGIN; SET LOCAL lock_timeout = '30s'; CREATE TABLE #_plain (n int)",
        "ALTER TABLE #_rows ADD n int DEFAULT 7",
        "CREATE VIEW #_view AS TABLE #_rows",
        "CREATE FUNCTION #_sum(who int) RETURNS bigint LANGUAGE sql AS 'SELECT sum(n) FROM #_view WHERE k = who';
         SELECT create_distributed_function('#_sum(int)', 'who')",
        "COMMIT",
    ];
    for step in steps {
        one.execute(&step.replace('#', "east")).await;
        other.execute(&step.replace('#', "west")).await;
    }
    assert_eq!(one.value("SELECT east_sum(1)").await, "7");
    assert_eq!(one.value("SELECT west_sum(1)").await, "7");

    // The later commit brings up to date what neither could see of the other.
    one.execute("CREATE TABLE late (k int); INSERT INTO late VALUES (1), (1)").await;
    one.execute(
        "BEGIN; CREATE FUNCTION count_late(who int) RETURNS bigint LANGUAGE plpgsql AS
             'BEGIN RETURN (SELECT count(*) FROM late WHERE k = who); END';
         SELECT create_distributed_function('count_late(int)', 'who')",
    )
    .await;
    other.execute("SELECT create_distributed_table('late', 'k')").await;
    one.execute("COMMIT").await;
    assert_eq!(other.value("SELECT count_late(1)").await, "2");
}

/// Each waits for an old transaction, and a new writer gets past it.
async fn concurrent_commands_hold_no_writer_up(old: &mut Connection, other: &mut Connection, writer: &mut Connection) {
    old.execute(
        "CREATE TABLE parted (k int, n int) PARTITION BY LIST (n); SELECT create_distributed_table('parted', 'k');
         CREATE TABLE part_1 PARTITION OF parted FOR VALUES IN (1); CREATE TABLE part_2 PARTITION OF parted FOR VALUES IN (2)",
    )
    .await;
    for (command, write) in [
        (
            "ALTER TABLE parted DETACH PARTITION part_2 CONCURRENTLY",
            "INSERT INTO parted SELECT generate_series(1, 9), 1",
        ),
        (
            "CREATE UNIQUE INDEX CONCURRENTLY one_n ON east_rows (n)",
            "INSERT INTO east_rows SELECT generate_series(1, 9), NULL",
        ),
    ] {
        old.execute(&format!("BEGIN; {write}")).await;
        other.execute("SET lock_timeout = 1").await;
        assert_eq!(other.error(command).await.code, "55P03");
        other.execute("RESET lock_timeout").await;
        let pass = async {
            await_activity(writer, command).await;
            writer.execute(write).await;
            old.execute("COMMIT").await;
        };
        tokio::join!(other.execute(command), pass);
    }
    assert_eq!(writer.value("SELECT count(*) FROM pg_inherits WHERE inhparent = 'parted'::regclass").await, "1");
    assert_eq!(writer.error("INSERT INTO east_rows SELECT generate_series(2, 9), 7").await.code, "23505");
}

async fn await_activity(observer: &mut Connection, query: &str) {
    let is_held_up = format!(
        "SELECT count(*) FROM pg_stat_activity WHERE query = '{query}' AND wait_event IN ('relation', 'PgSleep')"
    );
    eventually("the command waits", async || {
        anyhow::ensure!(observer.value(&is_held_up).await == "1", "it does not");
        Ok(())
    })
    .await;
}

async fn a_lock_reaches_below_views_and_precedes_the_snapshot(
    one: &mut Connection,
    other: &mut Connection,
    observer: &mut Connection,
) {
    for (age, relation) in [(1, "customers"), (2, "watched")] {
        one.execute(&format!("BEGIN; UPDATE customers SET age = {age}")).await;
        let commit = async {
            await_waiters(observer, 1).await;
            one.execute("COMMIT").await;
        };
        let lock =
            format!("BEGIN ISOLATION LEVEL REPEATABLE READ; LOCK films IN SHARE MODE; LOCK {relation} IN SHARE MODE");
        tokio::join!(other.execute(&lock), commit);
        assert_eq!(other.value("SELECT min(age) FROM customers").await, age.to_string());
        other.execute("COMMIT").await;
    }
}

/// The load has a shard in one group when the DDL comes, and needs one in the other only later.
async fn a_load_and_ddl_take_turns(loader: &mut Connection, other: &mut Connection, observer: &mut Connection) {
    loader
        .execute("CREATE TABLE loaded (k int); SELECT create_distributed_table('loaded', 'k', shard_count => 4)")
        .await;
    let rows: String = (1..100).map(|key| format!("{key}\n")).collect();
    loader.execute("BEGIN").await;
    loader.copy_in("COPY loaded FROM STDIN", [].into_iter()).await.unwrap();
    // A transaction that has run before cannot give way.
    other.execute("BEGIN; SELECT 1").await;
    let load = async {
        await_waiters(observer, 1).await;
        let answer = loader.copy_in("COPY loaded FROM STDIN", [rows.as_bytes()].into_iter()).await.unwrap();
        assert!(answer.error.is_none(), "{:?}", answer.error);
        loader.execute("COMMIT").await;
    };
    tokio::join!(other.execute("CREATE INDEX ON loaded (k); COMMIT"), load);
}

/// In the same co-location, the new table's shards would have the names of the old ones.
async fn a_waiting_statement_follows_a_new_key(
    one: &mut Connection,
    other: &mut Connection,
    observer: &mut Connection,
) {
    let make = |name: &str, key: &str| {
        format!(
            "CREATE TABLE {name} (a int, b int); SELECT create_distributed_table('{name}', '{key}');
             INSERT INTO {name} SELECT a, b FROM generate_series(1, 8) a, generate_series(1, 8) b"
        )
    };
    one.execute(&format!("{}; {}", make("pairs", "a"), make("others", "b"))).await;
    for swap in [
        "DROP TABLE pairs; ALTER TABLE others RENAME TO pairs",
        "ALTER TABLE pairs RENAME a TO c; ALTER TABLE pairs RENAME b TO a",
    ] {
        assert_eq!(one.error(swap).await.code, "0A000", "{swap}");
    }
    let count = "SELECT count(*) FROM pairs WHERE a = 1";
    assert_eq!(other.value(count).await, "8");
    one.execute("BEGIN; DROP TABLE pairs").await;
    let replace = async {
        await_waiters(observer, 1).await;
        one.execute(&format!("{}; COMMIT", make("pairs", "b"))).await;
    };
    assert_eq!(tokio::join!(other.value(count), replace).0, "8");
}
