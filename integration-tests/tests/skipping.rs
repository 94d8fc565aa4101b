//! Shards that a read leaves out because of their bounds.

use crate::layouts::{shard_count, shards_read};
use anyhow::ensure;
use howdah_integration_tests::{Cluster, ClusterOptions, Comparison, Connection, Twins, eventually};
use std::sync::atomic::{AtomicBool, Ordering};

/// 48 rows a day, and about a week in a shard.
async fn a_year(twins: &Twins) -> Comparison {
    let mut both = twins.connect().await;
    both.execute(
        "SET howdah.max_shard_size = '64kB'; CREATE EXTENSION postgis; CREATE TYPE season AS ENUM ('spring', 'fall');
         CREATE TABLE events (at timestamptz, n int, price numeric, label text COLLATE \"en-x-icu\", season season,
                              is_late bool, token uuid, note text, spot geometry, days daterange);
         SELECT create_distributed_table('events', 'at', 'append');
         INSERT INTO events
         SELECT current_date - 364 + n * interval '30 minutes', n, n / 4.0, chr(97 + n / 700 - n % 2 * 32),
                CASE WHEN n < 300 THEN season 'spring' ELSE 'fall' END, n > 17400, lpad(n::text, 32, '0')::uuid,
                CASE WHEN n <> 9000 THEN '' END, ST_Point(n, n % 10), daterange('2000-01-01'::date + n, NULL)
         FROM generate_series(0, 365 * 48 - 1) n",
    )
    .await;
    both
}

#[tokio::test]
async fn a_read_of_one_day_leaves_out_the_rest_of_the_year() {
    let twins = Twins::start().await;
    let mut both = a_year(&twins).await;
    let all = shard_count(&mut both.howdah, "events").await;
    assert!(all > 30, "{all} shards");
    both.execute("ANALYZE events").await;
    for (most, condition) in [
        (2, "at >= current_date - 100 AND at < current_date - 99"),
        (2, "at > date_trunc('day', now()) - interval '1 day'"),
        (2, "n BETWEEN 5000 AND 5010"),
        (3, "n IN (1, 7000) OR price = 4000.25"),
        (2, "n = ANY ('{3,17000}')"),
        (4, "label = 'B'"),
        (2, "season < 'fall'"),
        (2, "is_late"),
        (1, "token = '00000000000000000000000000001234'"),
        (1, "note IS NULL"),
        (1, "days < '[2000-01-05,)'"),
        (2, "ST_DWithin(spot, ST_Point(800, 3), 5)"),
        (2, "spot && ST_MakeEnvelope(10, 0, 20, 9)"),
        (0, "n < 0"),
    ] {
        let sql = format!("SELECT count(*), min(n), max(n) FROM events WHERE {condition}");
        both.execute(&sql).await;
        let read = shards_read(&mut both.howdah, &sql).await;
        assert!(read <= most, "{read} shards for {condition}");
    }
    let plan = both.howdah.execute("EXPLAIN SELECT * FROM events WHERE n = 5").await.lines().join("\n");
    assert!(plan.contains(&format!("Skipped: {} by the bounds of n", all - 1)), "{plan}");

    // Each of these puts a row outside its shard's bounds.
    let found = "SELECT n, price FROM events WHERE n < 0 ORDER BY 1, 2";
    for change in [
        "UPDATE events SET n = -1 WHERE n = 3000",
        "INSERT INTO events (n) VALUES (-2)",
        "ALTER TABLE events ALTER n TYPE int USING CASE n WHEN 6000 THEN -3 ELSE n END",
        "ALTER TABLE events RENAME n TO m; ALTER TABLE events ADD n int DEFAULT -4; DELETE FROM events WHERE m > 9",
    ] {
        for begin in ["BEGIN", "BEGIN ISOLATION LEVEL REPEATABLE READ"] {
            both.execute(&format!("{begin}; {found}; {change}; {found}; ROLLBACK; {found}")).await;
        }
        both.execute(&format!("{change}; {found}; ANALYZE events; {found}")).await;
    }
}

#[tokio::test]
async fn a_quiet_shard_is_sealed_by_itself() {
    let cluster = Cluster::start().await;
    let mut session = cluster.connect().await;
    session.execute("CREATE TABLE t (k int, v int); SELECT create_distributed_table('t', 'k', shard_count => 4)").await;
    session.execute("INSERT INTO t SELECT n, n FROM generate_series(1, 100) n").await;
    eventually("the shards are sealed", async || {
        ensure!(shards_read(&mut session, "SELECT * FROM t WHERE v > 99").await == 1);
        Ok(())
    })
    .await;
}

/// Each transaction moves a pair of rows, in two shards, far outside their bounds, while others seal and read.
#[tokio::test]
async fn no_write_is_missed_while_shards_are_sealed() {
    const ROUNDS: u32 = 60;
    let cluster = Cluster::start_with(ClusterOptions { coordinators: 3, ..Default::default() }).await;
    let open = async |coordinator: usize| Connection::open(&cluster.coordinator_urls()[coordinator]).await.unwrap();
    let (mut writer, mut sealer, mut reader, mut follower) =
        (open(0).await, open(1).await, open(2).await, open(2).await);
    writer.execute("CREATE TABLE t (k int, v int); SELECT create_distributed_table('t', 'k', shard_count => 8)").await;
    writer.execute("INSERT INTO t SELECT n, 0 FROM generate_series(1, 200) n; ANALYZE t").await;
    assert_eq!(shards_read(&mut writer, "SELECT * FROM t WHERE v > 0").await, 0);
    let is_done = AtomicBool::new(false);
    let write = async {
        for round in 1..=ROUNDS {
            writer
                .execute(&format!(
                    "UPDATE t SET v = CASE WHEN k % {ROUNDS} = {round} % {ROUNDS} THEN {round} ELSE 0 END
                                     WHERE k <= 2 * {ROUNDS} AND (v > 0 OR k % {ROUNDS} = {round} % {ROUNDS})"
                ))
                .await;
            assert_eq!(follower.value(&format!("SELECT count(*) FROM t WHERE v = {round}")).await, "2");
            tokio::time::sleep(std::time::Duration::from_millis(u64::from(round % 4) * 60)).await;
        }
        is_done.store(true, Ordering::SeqCst);
    };
    let seal = async {
        while !is_done.load(Ordering::SeqCst) {
            sealer.execute("ANALYZE t").await;
        }
    };
    let read = async {
        let (mut has_begun, mut skips) = (false, 0);
        while !is_done.load(Ordering::SeqCst) {
            let count = reader.value("SELECT count(*) FROM t WHERE v > 0").await;
            has_begun |= count != "0";
            assert_eq!(count, if has_begun { "2" } else { "0" });
            skips += u32::from(shards_read(&mut reader, "SELECT count(*) FROM t WHERE v > 0").await < 8);
        }
        skips
    };
    let ((), (), skips) = tokio::join!(write, seal, read);
    assert!(skips > 10, "only {skips} reads left out a shard");
}
