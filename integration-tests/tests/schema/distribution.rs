//! The functions that change how a table is distributed, single-shard tables and distributed schemas.

use super::{assert_everywhere, behind, run_script};
use howdah_integration_tests::{Cluster, Twins, driver};
use std::sync::atomic::{AtomicBool, Ordering};

/// They change no answer.
const STAND_INS: &str = "
    CREATE FUNCTION pg_catalog.undistribute_table(table_name regclass, cascade_via_foreign_keys boolean DEFAULT false)
    RETURNS void LANGUAGE plpgsql AS 'BEGIN END';
    CREATE FUNCTION pg_catalog.alter_distributed_table(table_name regclass, distribution_column text DEFAULT NULL,
        shard_count int DEFAULT NULL, colocate_with text DEFAULT NULL, cascade_to_colocated boolean DEFAULT NULL)
    RETURNS void LANGUAGE plpgsql AS 'BEGIN END';
    CREATE FUNCTION pg_catalog.citus_schema_undistribute(schemaname regnamespace) RETURNS void LANGUAGE plpgsql AS 'BEGIN END'";

const PLACED: &str =
    "SELECT string_agg(concat_ws(' ', table_name, distribution_column, shard_count), ', ') FROM citus_tables";

#[tokio::test]
async fn tables_and_schemas_change_their_distribution() {
    let twins = Twins::start().await;
    let mut both = twins.connect().await;
    both.oracle.execute(STAND_INS).await;
    run_script(&twins, &mut both, "redistribution.sql").await;
    let session = &mut both.howdah;
    assert_eq!(session.value(PLACED).await, "logs id 3, logs_1 id 3, logs_2 id 3, orders shop 5, shops shop 5");
    for (call, code) in [
        ("alter_distributed_table('shops', shard_count => 5)", "22023"),
        ("alter_distributed_table('shops', shard_count => 6)", "22023"),
        ("alter_distributed_table('shops', shard_count => 0, cascade_to_colocated => true)", "22023"),
        ("alter_distributed_table('shops', 'missing')", "42703"),
        ("undistribute_table('kinds')", "22023"),
        ("undistribute_table(NULL)", "22004"),
        ("citus_schema_undistribute('public')", "42501"),
    ] {
        assert_eq!(session.error(&format!("SELECT {call}")).await.code, code, "{call}");
    }
    session.execute("RESET ROLE; CREATE ROLE stranger; SET ROLE stranger").await;
    assert_eq!(session.error("SELECT undistribute_table('logs')").await.code, "42501");

    let client = driver(twins.cluster.url()).await;
    let oid = "SELECT 'shops'::regclass::oid";
    let before = session.value(oid).await;
    client
        .execute("SELECT * FROM pg_catalog.undistribute_table($1::text::regclass, $2)", &[&"shops", &true])
        .await
        .unwrap();
    client.execute("SELECT undistribute_table('logs')", &[]).await.unwrap();
    assert_eq!(session.value(oid).await, before);
    let leftovers = "SELECT count(*) FROM pg_class WHERE relnamespace::regnamespace::text ~ '^howdah_shard_'";
    assert_everywhere(&twins.cluster, leftovers, "0").await;

    both.execute("RESET ROLE; SET ROLE app").await;
    run_script(&twins, &mut both, "single_shards.sql").await;
    let session = &mut both.howdah;
    assert_eq!(session.value("SELECT string_agg(schema_name::text, ' ') FROM citus_schemas").await, "bolt crane");
    let tables = "SELECT count(*) FROM citus_tables JOIN citus_schemas USING (colocation_id)";
    assert_eq!(session.value(tables).await, "6");
    let holders = behind(&twins.cluster, "SELECT count(*) > 0 FROM howdah.shards").await;
    assert!(holders.iter().all(|holds| holds == "t"), "single shards should be in every group");
}

#[tokio::test]
async fn writers_and_readers_go_on_while_a_table_changes() {
    let cluster = Cluster::start().await;
    let mut admin = cluster.connect().await;
    admin
        .execute(
            "CREATE TABLE events (writer int, n int, day date DEFAULT '2024-03-03') PARTITION BY RANGE (day);
             SELECT create_time_partitions('events', '1 month', '2024-04-01', '2024-03-01');
             SELECT create_distributed_table('events', 'writer', shard_count => 2)",
        )
        .await;
    let is_done = AtomicBool::new(false);
    let write = async |writer: i32| {
        let (mut session, mut count) = (cluster.connect().await, 0);
        while !is_done.load(Ordering::Relaxed) {
            let insert = format!("INSERT INTO events VALUES ({writer}, {count})");
            match session.try_execute(&insert).await.unwrap().error {
                None => count += 1,
                Some(error) => assert_eq!(error.code, "40P01", "{error}"),
            }
            let read = format!("SELECT count(*) FROM events WHERE writer = {writer}");
            assert_eq!(session.value(&read).await, count.to_string());
        }
        count
    };
    let change = async {
        for sql in [
            "SELECT create_time_partitions('events', '1 month', '2024-03-01', '2024-01-01')",
            "SELECT alter_distributed_table('events', shard_count => 3)",
            "ALTER TABLE events DETACH PARTITION events_p2024_02 CONCURRENTLY",
            "SELECT alter_distributed_table('events', 'n')",
            "DO 'BEGIN ALTER TABLE events ADD luck float8 DEFAULT random(); END'",
            "DROP TABLE events_p2024_01",
            "SELECT undistribute_table('events')",
            "SELECT create_distributed_table('events', NULL)",
            "SELECT alter_distributed_table('events', 'writer', 2)",
        ] {
            // As on one server, a schema change may lose a deadlock.
            while let Some(error) = admin.try_execute(sql).await.unwrap().error {
                assert_eq!(error.code, "40P01", "{sql}: {error}");
            }
        }
        is_done.store(true, Ordering::Relaxed);
    };
    let (one, two, ()) = tokio::join!(write(1), write(2), change);
    assert!(one > 0 && two > 0);
    assert_eq!(admin.value("SELECT count(*) FROM events").await, (one + two).to_string());
}
