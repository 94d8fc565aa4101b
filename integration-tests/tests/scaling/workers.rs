use super::{assert_fails, assert_sound, node, succeed};
use crate::backups::without_fsync;
use anyhow::ensure;
use howdah_client::Admin;
use howdah_client::scaling::Pace;
use howdah_common::process;
use howdah_integration_tests::load::{Load, Workload};
use howdah_integration_tests::workloads::{Bank, Business, Set};
use howdah_integration_tests::{Cluster, Connection, Twins, client_program, eventually, url_of_database};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

const STANDINGS: &str = "SELECT concat_ws(' ', nodeid, isactive, shouldhaveshards) FROM pg_dist_node ORDER BY 1";
const SHARDS_BY_GROUP: &str = "SELECT groupid || ' ' || count(*) FROM pg_dist_placement JOIN pg_dist_shard USING (shardid) \
    WHERE logicalrelid = 'spread'::regclass GROUP BY groupid ORDER BY 1";
const SPREAD: &str = "CREATE TABLE spread (k int PRIMARY KEY, colour int REFERENCES shop.colours, at shop.stamp); \
    SELECT create_distributed_table('spread', 'k', shard_count => 6); \
    INSERT INTO spread SELECT n, n + 10 FROM generate_series(1, 60) n";

/// The roles and the schemas as a worker's own PostgreSQL has them.
async fn dump_behind(cluster: &Cluster, worker: &str) -> Vec<String> {
    let socket = cluster.directory().join(worker).join("socket").canonicalize().unwrap();
    let url = |database| format!("postgresql:///{database}?user=postgres&host={}", socket.display());
    let schema = ["--schema-only", "--create", "-N", "howdah*", "-N", "reparsed"];
    let mut lines = Vec::new();
    for mut program in [
        client_program("pg_dumpall", ["--roles-only", "--no-role-passwords", "-d"], &url("")),
        client_program("pg_dump", schema, &url("postgres")),
        client_program("pg_dump", schema, &url("other%20%3D%20db")),
    ] {
        let output = program.output().await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let text = String::from_utf8(output.stdout).unwrap();
        lines.extend(text.lines().filter(|line| !line.contains("restrict ")).map(str::to_owned));
    }
    // Howdah's own dependencies disturb the order.
    lines.sort();
    lines
}

async fn await_exit(cluster: &Cluster, name: &str) {
    eventually(&format!("{name} has stopped"), async || {
        ensure!(!process::is_running(cluster.process(name).pid()), "it still runs");
        Ok(())
    })
    .await;
}

async fn deletes_nothing_that_it_had(cluster: &Cluster) {
    let mut behind = cluster.connect_behind("worker-3", "template1").await.unwrap();
    behind.execute("CREATE TABLE precious ()").await;
    cluster.resume("worker-3");
    let admin = Admin::connect(cluster.url()).await.unwrap();
    eventually("the status says why it does not join", async || {
        let obstacle = admin.status().await?.workers.remove(2).obstacle;
        ensure!(obstacle.as_ref().is_some_and(|it| it.contains("the table public.precious")), "{obstacle:?}");
        Ok(())
    })
    .await;
    behind.execute("DROP TABLE precious").await;
}

#[tokio::test]
async fn a_worker_joins_with_everything_in_spite_of_crashes_and_leaves_again() {
    let mut twins = Twins::start_with(without_fsync()).await;
    let mut both = twins.connect().await;
    both.howdah.execute("CREATE EXTENSION citus").await;
    both.execute(include_str!("schema.sql")).await;
    both.howdah.execute("ALTER SYSTEM SET search_path = \"$user\", public, \"a, b\"").await;
    both.howdah.execute("CREATE DATABASE \"other = db\" OWNER \"Shop Owner\" CONNECTION LIMIT 90").await;
    let other = url_of_database(twins.cluster.url(), "other = db");
    let tenants = "CREATE SCHEMA tenant; SELECT citus_schema_distribute('tenant'); CREATE TABLE tenant.t (n int); \
        CREATE TABLE r (n int); SELECT create_reference_table('r'); INSERT INTO r VALUES (1), (1)";
    Connection::open(&other).await.unwrap().execute(tenants).await;

    // The worker dies with half a copy, and then the coordinator with a whole one.
    let cluster = &mut twins.cluster;
    cluster.arm("coordinator-1", "coordinator-after-copy").await;
    cluster.add_worker(3, &[("FAILPOINTS", "worker-before-copy=1*return;worker-after-database-copy=1*return")]).await;
    cluster.await_pause("worker-3").await;
    deletes_nothing_that_it_had(cluster).await;
    cluster.await_pause("worker-3").await;
    let mut session = cluster.connect().await;
    session
        .execute("CREATE TABLE meanwhile (k int); SELECT create_distributed_table('meanwhile', 'k', shard_count => 6)")
        .await;
    assert_eq!(session.execute(STANDINGS).await.lines(), ["1 t t", "2 t t", "3 f t"]);
    assert_eq!(session.value("SELECT count(*) FROM citus_get_active_worker_nodes()").await, "2");
    session.execute("DROP TABLE meanwhile").await;
    // So PostgreSQL leaves a database whose drop was cut short.
    let invalidate = "UPDATE pg_database SET datconnlimit = -2 WHERE datname = 'postgres'";
    assert_eq!(
        cluster.connect_behind("worker-3", "template1").await.unwrap().execute(invalidate).await.tags,
        ["UPDATE 1"]
    );
    cluster.kill("worker-3").await;
    cluster.restart("worker-3").await;
    cluster.await_pause("coordinator-1").await;
    cluster.kill("coordinator-1").await;
    cluster.pause("worker-3");
    cluster.restart("coordinator-1").await;

    // These transactions are open when it is ready: one has an old snapshot, and one keeps it waiting.
    let (mut reader, mut writer, mut both) = (twins.connect().await, twins.connect().await, twins.connect().await);
    reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM orders").await;
    let mut exporter = twins.cluster.connect().await;
    exporter.execute("BEGIN").await;
    let snapshot = exporter.value("SELECT pg_export_snapshot()").await;
    writer.execute("BEGIN; DELETE FROM notes WHERE line = 'note 3'; UPDATE shop.colours SET name = name || '!' WHERE id % 500 = 0").await;
    let cluster = &twins.cluster;
    cluster.resume("worker-3");
    eventually("the rows are copied", async || {
        let copied = cluster.connect_behind("worker-3", "postgres").await?.try_execute("SELECT FROM notes").await?;
        ensure!(copied.rows.len() == 2000, "it has {}", copied.rows.len());
        Ok(())
    })
    .await;
    both.execute("INSERT INTO shop.colours (name, at) VALUES ('late', '2021-01-01')").await;
    assert_eq!(both.howdah.execute(STANDINGS).await.lines()[2], "3 f t");
    writer.execute("COMMIT").await;
    assert_eq!(both.howdah.value(&format!("SELECT citus_add_node({})", node(cluster, "worker-3"))).await, "3");
    let joined = "SELECT count(*), count(c.name) FROM orders a JOIN orders b ON a.id = b.colour, shop.colours c WHERE c.id > 2999";
    reader
        .execute(&format!("SELECT count(*) FROM notes; {joined}; INSERT INTO notes VALUES ('old snapshot', 1)"))
        .await;
    let import = format!("BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT '{snapshot}'");
    writer.howdah.execute(&format!("{import}; {joined}")).await;
    assert_eq!(writer.howdah.value("SELECT count(*) FROM notes").await, "2000");
    writer.howdah.execute("COMMIT").await;
    exporter.execute("COMMIT").await;
    let admin = Admin::connect(cluster.url()).await.unwrap();
    assert_eq!(admin.status().await.unwrap().workers[2].standing, "settling");
    reader.execute(&format!("{SPREAD}; SELECT sum(k) FROM spread; DROP TABLE spread")).await;
    reader.execute("ALTER TABLE local ADD later int; COMMIT").await;
    eventually("it has settled", async || {
        ensure!(admin.status().await?.workers[2].standing == "active", "it has not");
        Ok(())
    })
    .await;

    let (first, joiner) = (dump_behind(cluster, "worker-2").await, dump_behind(cluster, "worker-3").await);
    assert_eq!(first.iter().zip(&joiner).find(|(one, other)| one != other), None);
    assert!(first.len() == joiner.len() && first.len() > 200);
    let mut behind = cluster.await_postgres("worker-3").await;
    assert_eq!(behind.value("SHOW search_path").await, "\"$user\", public, \"a, b\"");
    assert_eq!(behind.value("SHOW temp_buffers").await, "9MB");
    assert_eq!(behind.value("SELECT extversion FROM pg_extension WHERE extname = 'hstore'").await, "1.7");
    assert_eq!(behind.error("SELECT * FROM local").await.code, "P0004");
    both.execute(SPREAD).await;
    assert_eq!(both.howdah.execute(SHARDS_BY_GROUP).await.lines(), ["1 2", "2 2", "3 2"]);
    both.assert_same("DELETE FROM shop.colours WHERE id BETWEEN 60 AND 70; SELECT k, name, tags FROM spread JOIN shop.colours ON id = colour").await;
    both.execute(
        "SELECT count(DISTINCT at) FROM spread; ALTER TABLE orders ADD extra int DEFAULT 3; SELECT orders_of(3)",
    )
    .await;
    both.assert_same("INSERT INTO orders (tenant, email) VALUES (77, '5@shop')").await;
    both.execute("SET ROLE \"Shop Owner\"; DROP EXTENSION hstore CASCADE; SELECT count(*) FROM spread; RESET ROLE")
        .await;
    assert_sound(cluster.url()).await;
    assert_sound(&other).await;

    let (session, third) = (&mut both.howdah, node(cluster, "worker-3"));
    let remove = format!("SELECT citus_remove_node({third})");
    assert_eq!(session.error(&remove).await.message, "worker group 3 still holds shards; drain it first");
    assert_fails(cluster.url(), &["nodes", "remove-worker", "worker-1"], "the home group cannot be removed").await;
    assert_fails(cluster.url(), &["nodes", "remove-worker", "worker-9"], "no worker \"worker-9\"").await;
    assert_eq!(session.error(&format!("BEGIN; {remove}")).await.code, "25001");
    session.execute("ROLLBACK").await;
    assert_eq!(session.error(&format!("SET ROLE readers; {remove}")).await.code, "42501");
    session.execute("RESET ROLE; DROP TABLE spread").await;
    session.execute("SELECT citus_set_node_property(nodename, nodeport, 'shouldhaveshards', false) FROM pg_dist_node WHERE nodeid = 3").await;
    session.execute(SPREAD).await;
    assert_eq!(session.execute(SHARDS_BY_GROUP).await.lines(), ["1 3", "2 3"]);
    assert_eq!(session.execute(STANDINGS).await.lines(), ["1 t t", "2 t t", "3 t f"]);

    // It stays until a snapshot that covers it has ended.
    reader.howdah.execute(&format!("BEGIN ISOLATION LEVEL REPEATABLE READ; {joined}")).await;
    let mut remover = cluster.connect().await;
    let removal = tokio::spawn(async move { drop(remover.execute(&remove).await) });
    eventually("it is leaving", async || {
        ensure!(session.try_execute(STANDINGS).await?.lines()[2] == "3 f f", "it is not");
        Ok(())
    })
    .await;
    session.execute("INSERT INTO notes VALUES ('without it', 2)").await;
    reader.howdah.execute(joined).await;
    assert!(!removal.is_finished());
    reader.howdah.execute("COMMIT").await;
    removal.await.unwrap();
    await_exit(cluster, "worker-3").await;
    assert_eq!(session.execute(STANDINGS).await.lines(), ["1 t t", "2 t t"]);
    assert_sound(cluster.url()).await;

    // A database that is closed stops a drain. One that only the catalog still knows, as after a crash, does not.
    session.execute("ALTER DATABASE \"other = db\" ALLOW_CONNECTIONS false").await;
    assert_fails(cluster.url(), &["nodes", "drain", "worker-1"], "\"other = db\", which allows no connections").await;
    cluster.await_postgres("worker-1").await.execute("DROP DATABASE \"other = db\" WITH (FORCE)").await;
    let shards_at_home = async || admin.status().await.unwrap().workers[0].shard_count;
    let before = shards_at_home().await;
    admin.start_drain("worker-1", Pace { bytes_per_second: Some(1), parallelism: Some(1) }).await.unwrap().unwrap();
    assert!(shards_at_home().await < before);
}

/// Runs each statement in turn, with its `#` replaced by a rising number. Returns how many it ran.
async fn repeat(url: String, statements: &[&str], pause: Duration, stopping: Arc<AtomicBool>) -> usize {
    let mut session = Connection::open(&url).await.unwrap();
    for round in 0.. {
        if stopping.load(Relaxed) {
            return round;
        }
        for statement in statements {
            session.execute(&statement.replace('#', &round.to_string())).await;
        }
        tokio::time::sleep(pause).await;
    }
    unreachable!("the rounds have no end")
}

#[tokio::test]
async fn workers_come_and_go_under_ddl_and_writes_with_no_error() {
    let mut cluster = Cluster::start_with(without_fsync()).await;
    let (bank, set) =
        (Arc::new(Bank(vec![Business::Transfer, Business::TotalInRepeatableRead])), Arc::new(Set::default()));
    let (mut load, stopping) = (Load::new(1), Arc::new(AtomicBool::new(false)));
    for workload in [bank.clone() as Arc<dyn Workload>, set.clone()] {
        workload.set_up(&cluster).await;
        load.add(&cluster, workload, Duration::from_millis(40));
    }
    let mut session = cluster.connect().await;
    session.execute("CREATE TABLE tally (k int PRIMARY KEY, n int); SELECT create_reference_table('tally')").await;
    session.execute("INSERT INTO tally SELECT generate_series(1, 5000), 0; CREATE TABLE wide (k int)").await;
    let writes = &["UPDATE tally SET n = n + 1 WHERE k = 1 + # * 499 % 5000"];
    let ddl =
        &["CREATE ROLE role_#", "ALTER TABLE tally ADD column_# int", "CREATE INDEX CONCURRENTLY index_# ON wide (k)"];
    let writes = tokio::spawn(repeat(cluster.url().into(), writes, Duration::from_millis(20), stopping.clone()));
    let ddl = tokio::spawn(repeat(cluster.url().into(), ddl, Duration::from_millis(300), stopping.clone()));
    let mut listener = cluster.connect().await;
    listener.execute("LISTEN news").await;

    cluster.add_worker(3, &[]).await;
    succeed(cluster.url(), &["nodes", "add-worker", "worker-3"]).await;
    load.demand_progress(5).await;
    stopping.store(true, Relaxed);
    let (writes, rounds) = (writes.await.unwrap(), ddl.await.unwrap());
    let mut behind = cluster.await_postgres("worker-3").await;
    assert_sound(cluster.url()).await;
    assert_eq!(behind.value("SELECT sum(n) FROM tally").await, writes.to_string());
    let made = "SELECT (SELECT count(*) FROM pg_roles WHERE rolname ~ '^role_') || ' ' || count(*) FROM pg_indexes WHERE tablename = 'wide'";
    assert_eq!(behind.value(made).await, format!("{rounds} {rounds}"));
    behind.execute("NOTIFY news").await;
    assert!(matches!(
        listener.receive().await.unwrap(),
        postgres_protocol::message::backend::Message::NotificationResponse(_)
    ));

    succeed(cluster.url(), &["nodes", "remove-worker", "3"]).await;
    await_exit(&cluster, "worker-3").await;
    cluster.forget("worker-3");
    load.demand_progress(5).await;
    load.stop().await;
    for record in load.records() {
        assert!(record.violations.is_empty() && record.failed + record.unknown == 0, "{record:#?}");
    }
    assert_eq!([bank.check(&cluster).await, set.check(&cluster).await].concat(), [""; 0]);

    // `howdah up` leaves out the group that was removed, and one that is down can be removed too.
    cluster.stop().await;
    cluster.set_workers(3);
    cluster.up().await;
    assert_eq!(cluster.connect().await.execute(STANDINGS).await.lines(), ["1 t t", "2 t t", "4 t t"]);
    cluster.kill("worker-4").await;
    let (worker, other_data) = (cluster.process("worker-4"), cluster.directory().join("worker-3"));
    let misplace = |word| if word == worker.option("--dir") { other_data.to_str().unwrap() } else { word };
    let command = Vec::from_iter(worker.command[1..].iter().map(String::as_str).map(misplace));
    assert_fails(cluster.url(), &command, "lacks the data of group 4").await;
    Admin::connect(cluster.url()).await.unwrap().remove_worker("worker-4").await.unwrap();
    cluster.connect().await.execute("DELETE FROM tally; DROP TABLE wide").await;
}
