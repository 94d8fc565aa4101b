//! Writes and locks that span shards, from several sessions at once.

use futures::future::join_all;
use howdah_integration_tests::{Cluster, Connection, eventually};
use std::collections::BTreeSet;

const JOBS: usize = 300;

async fn cluster_with(script: &str) -> Cluster {
    let cluster = Cluster::start().await;
    cluster.connect().await.execute(script).await;
    cluster
}

async fn queue() -> Cluster {
    cluster_with(&format!(
        "CREATE TABLE jobs (id int PRIMARY KEY, priority int, worker int, runs int DEFAULT 0);
         SELECT create_distributed_table('jobs', 'id');
         INSERT INTO jobs SELECT n, n FROM generate_series(1, {JOBS}) n"
    ))
    .await
}

async fn devices() -> Cluster {
    cluster_with(
        "CREATE TABLE devices (tenant int, name text, hits int DEFAULT 0);
         SELECT create_distributed_table('devices', 'tenant');
         INSERT INTO devices SELECT n, 'device ' || n FROM generate_series(1, 20) n",
    )
    .await
}

async fn lines(connection: &mut Connection, sql: &str) -> Vec<String> {
    connection.execute(sql).await.lines()
}

/// Returns once some statement waits for a lock on a worker.
async fn until_blocked(cluster: &Cluster) {
    eventually("a statement waits", async || {
        for worker in cluster.worker_names() {
            let mut behind = cluster.connect_behind(&worker, "postgres").await?;
            if behind.value("SELECT count(*) FROM pg_locks WHERE NOT granted").await != "0" {
                return Ok(());
            }
        }
        anyhow::bail!("none does")
    })
    .await;
}

#[tokio::test]
async fn a_limit_locks_only_the_rows_that_it_returns() {
    let cluster = queue().await;
    let (mut first, mut second, mut third) =
        (cluster.connect().await, cluster.connect().await, cluster.connect().await);
    let take = |count| format!("SELECT id FROM jobs ORDER BY priority LIMIT {count} FOR UPDATE SKIP LOCKED");
    let ids = |range: std::ops::RangeInclusive<usize>| range.map(|id| id.to_string()).collect::<Vec<_>>();
    first.execute("BEGIN").await;
    second.execute("BEGIN").await;
    assert_eq!(lines(&mut first, &take(100)).await, ids(1..=100));
    assert_eq!(lines(&mut second, &take(2)).await, ids(101..=102));
    assert_eq!(lines(&mut first, &take(101)).await, [ids(1..=100), ids(103..=103)].concat());
    assert_eq!(lines(&mut third, &take(JOBS)).await, ids(104..=JOBS));
    let free = third.value("SELECT count(*) FROM (SELECT FROM jobs FOR UPDATE SKIP LOCKED) free").await;
    assert_eq!(free, (JOBS - 103).to_string());
    assert_eq!(third.error("SELECT FROM jobs ORDER BY priority LIMIT 1 FOR UPDATE NOWAIT").await.code, "55P03");
}

#[tokio::test]
async fn each_job_is_taken_once() {
    let cluster = queue().await;
    let work = async |worker: usize| {
        let mut connection = cluster.connect().await;
        let take = format!(
            "UPDATE jobs SET worker = {worker}, runs = runs + 1
             WHERE id IN (SELECT id FROM jobs WHERE worker IS NULL ORDER BY priority LIMIT {worker} FOR UPDATE SKIP LOCKED)
             RETURNING id"
        );
        let mut taken = Vec::new();
        while let batch @ [_, ..] = &lines(&mut connection, &take).await[..] {
            assert!(batch.len() <= worker, "{batch:?}");
            taken.extend_from_slice(batch);
        }
        taken
    };
    let taken = join_all((1..=6).map(work)).await.concat();
    assert_eq!((taken.len(), taken.iter().collect::<BTreeSet<_>>().len()), (JOBS, JOBS));
    assert_eq!(cluster.connect().await.value("SELECT min(runs), max(runs) FROM jobs").await, "1|1");
}

#[tokio::test]
async fn a_waiting_lock_follows_the_row_or_takes_the_next() {
    let cluster = queue().await;
    let (mut holder, mut waiter) = (cluster.connect().await, cluster.connect().await);
    let take = "SELECT id, runs FROM jobs WHERE worker IS NULL ORDER BY priority LIMIT 2 FOR UPDATE";
    for (change, expected) in [("runs = 7", ["1|7", "2|0"]), ("worker = 1", ["2|0", "3|0"])] {
        holder.execute(&format!("BEGIN; UPDATE jobs SET {change} WHERE id = 1")).await;
        let commit = async {
            until_blocked(&cluster).await;
            holder.execute("COMMIT").await
        };
        assert_eq!(tokio::join!(lines(&mut waiter, take), commit).0, expected);
    }
}

#[tokio::test]
async fn rows_that_are_locked_in_order_never_deadlock() {
    let cluster = queue().await;
    let work = async |client: usize| {
        let mut connection = cluster.connect().await;
        for round in 0..25 {
            let ids = format!("{}, {}", 1 + (client + round) % 3, 4 + (client * round) % 3);
            let lock = format!("BEGIN; SELECT id FROM jobs WHERE id IN ({ids}) ORDER BY id FOR UPDATE");
            assert_eq!(lines(&mut connection, &lock).await.len(), 2);
            connection.execute(&format!("UPDATE jobs SET runs = runs + 1 WHERE id IN ({ids}); COMMIT")).await;
        }
    };
    join_all((0..4).map(work)).await;
    assert_eq!(cluster.connect().await.value("SELECT sum(runs) FROM jobs").await, "200");
}

#[tokio::test]
async fn a_writer_that_meets_a_moved_row_fails() {
    let cluster = devices().await;
    let (mut mover, mut writer) = (cluster.connect().await, cluster.connect().await);
    let statements = [
        "UPDATE devices SET hits = hits + 1 WHERE name = 'device 1'",
        "UPDATE devices SET hits = hits + 1 RETURNING name",
        "DELETE FROM devices WHERE name = 'device 1'",
        "SELECT * FROM devices WHERE name = 'device 1' FOR UPDATE",
        "UPDATE devices SET tenant = -tenant WHERE name = 'device 1'",
        "MERGE INTO devices USING (VALUES ('device 1')) v (n) ON name = n WHEN MATCHED THEN DELETE",
    ];
    for (round, sql) in statements.into_iter().enumerate() {
        // Tenants 1 and 2 are in different shards.
        mover.execute(&format!("BEGIN; UPDATE devices SET tenant = {} WHERE name = 'device 1'", 2 - round % 2)).await;
        let commit = async {
            until_blocked(&cluster).await;
            mover.execute("COMMIT").await
        };
        assert_eq!(tokio::join!(writer.error(sql), commit).0.code, "40001", "{sql}");
    }
    assert_eq!(writer.value("SELECT count(*), sum(hits) FROM devices").await, "20|0");
}

#[tokio::test]
async fn a_move_troubles_no_writer_that_misses_the_row_or_sees_it_rolled_back() {
    let cluster = devices().await;
    let (mut mover, mut holder, mut writer) =
        (cluster.connect().await, cluster.connect().await, cluster.connect().await);
    let move_row = "UPDATE devices SET tenant = 2 WHERE name = 'device 1'";
    mover.execute(&format!("BEGIN; {move_row}")).await;
    let roll_back = async {
        until_blocked(&cluster).await;
        mover.execute("ROLLBACK").await
    };
    let hit = |number| format!("UPDATE devices SET hits = hits + 1 WHERE name = 'device {number}' RETURNING tenant");
    assert_eq!(tokio::join!(async { writer.value(&hit(1)).await }, roll_back).0, "1");

    holder
        .execute("BEGIN; INSERT INTO devices VALUES (1, 'other'); SELECT FROM devices WHERE tenant = 5 FOR UPDATE")
        .await;
    let overtake = async {
        until_blocked(&cluster).await;
        mover.execute(move_row).await;
        holder.execute("COMMIT").await
    };
    assert_eq!(tokio::join!(async { writer.value(&hit(5)).await }, overtake).0, "5");
}

#[tokio::test]
async fn no_update_is_lost_while_rows_move() {
    let cluster = devices().await;
    let run = async |sql: &str| {
        let mut connection = cluster.connect().await;
        let mut done = 0;
        while done < 40 {
            match connection.try_execute(sql).await {
                Ok(answer) => {
                    assert_eq!(answer.tags, ["UPDATE 1"], "{sql}");
                    done += 1;
                }
                Err(error) => assert!(format!("{error:#}").contains("40001"), "{sql}\n{error:#}"),
            }
        }
    };
    let hit = "UPDATE devices SET hits = hits + 1 WHERE name = 'device 1'";
    let shift = "UPDATE devices SET tenant = tenant + 1 WHERE name = 'device 1'";
    join_all([hit, hit, shift, shift].map(run)).await;
    let mut connection = cluster.connect().await;
    assert_eq!(connection.value("SELECT tenant, hits FROM devices WHERE name = 'device 1'").await, "81|80");
    for worker in cluster.worker_names() {
        let mut behind = cluster.connect_behind(&worker, "postgres").await.unwrap();
        let kept: usize = behind.value("SELECT count(*) FROM howdah.departures").await.parse().unwrap();
        assert!(kept < 20, "{worker} still has {kept} records of departures");
    }
}

#[tokio::test]
async fn a_move_that_would_differ_from_an_update_is_refused() {
    let cluster = devices().await;
    let mut connection = cluster.connect().await;
    let obstacles = [
        "CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
         CREATE TRIGGER keep BEFORE UPDATE ON devices FOR EACH ROW EXECUTE FUNCTION keep()",
        "CREATE ROLE editor; GRANT SELECT, UPDATE ON devices TO editor; SET LOCAL ROLE editor",
        "CREATE UNIQUE INDEX ON devices (tenant);
         CREATE TABLE readings (tenant int REFERENCES devices (tenant) ON UPDATE CASCADE ON DELETE CASCADE);
         SELECT create_distributed_table('readings', 'tenant'); INSERT INTO readings VALUES (1)",
    ];
    for obstacle in obstacles {
        connection.execute(&format!("BEGIN; {obstacle}")).await;
        let stay = "UPDATE devices SET tenant = 1, hits = 3 WHERE name = 'device 1' RETURNING hits";
        assert_eq!(connection.value(stay).await, "3", "{obstacle}");
        let failure = connection.error("UPDATE devices SET tenant = 22 WHERE name = 'device 1'").await;
        assert!(failure.code == "0A000" && failure.hint.is_some(), "{obstacle}\n{failure}");
        connection.execute("ROLLBACK").await;
    }
}

#[tokio::test]
async fn returning_keeps_the_order_of_the_inserted_rows() {
    let cluster = cluster_with(
        "CREATE TABLE items (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), position int);
         SELECT create_distributed_table('items', 'id')",
    )
    .await;
    let positions: Vec<_> = (1..=50).map(|position| position.to_string()).collect();
    let values = positions.iter().map(|it| format!("(md5('{it}')::uuid, {it})")).collect::<Vec<_>>().join(", ");
    let inserts = [
        format!("INSERT INTO items VALUES {values} RETURNING position"),
        format!("INSERT INTO items (position) VALUES ({}) RETURNING position", positions.join("), (")),
        format!(
            "INSERT INTO items (position) SELECT * FROM unnest('{{{}}}'::int[]) RETURNING position",
            positions.join(",")
        ),
    ];
    let mut connection = cluster.connect().await;
    for insert in inserts {
        for sql in [format!("WITH added AS ({insert}) SELECT * FROM added"), insert] {
            assert_eq!(lines(&mut connection, &format!("BEGIN; {sql}; ROLLBACK")).await, positions, "{sql}");
        }
    }
}
