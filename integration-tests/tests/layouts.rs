//! Range and append tables.

use crate::joins::{steps, total};
use howdah_integration_tests::{Comparison, Connection, Twins, url_as};

/// The tasks of the steps that read shards.
pub async fn shards_read(session: &mut Connection, sql: &str) -> u64 {
    let mut steps = steps(session, sql).await;
    steps.retain(|step| step["Node Type"] == "Run on shards");
    total(&steps, "Task Count")
}

pub async fn shard_count(session: &mut Connection, table: &str) -> u64 {
    session
        .value(&format!("SELECT count(*) FROM citus_shards WHERE table_name = '{table}'::regclass"))
        .await
        .parse()
        .unwrap()
}

async fn copy(both: &mut Comparison, sql: &str, data: &str) {
    for side in [&mut both.howdah, &mut both.oracle] {
        assert_eq!(side.copy_in(sql, [data.as_bytes()].into_iter()).await.unwrap().error.map(|it| it.message), None);
    }
}

#[tokio::test]
async fn a_range_table_is_pruned_and_colocated_by_its_bounds() {
    let twins = Twins::start().await;
    let mut both = twins.connect().await;
    both.execute(
        "CREATE TABLE orders (id int PRIMARY KEY, code text UNIQUE); CREATE TABLE lines (id int8, n int);
         SELECT create_distributed_table('orders', 'id', 'range', split_points => ARRAY[300, 100, 200]);
         SELECT create_distributed_table('lines', 'id', 'range', split_points => '{100,200,300}');
         ALTER TABLE lines ADD FOREIGN KEY (id) REFERENCES orders ON DELETE CASCADE;
         INSERT INTO orders SELECT n, 'code ' || n FROM generate_series(-5, 400) n;
         INSERT INTO lines VALUES (NULL, 0), (100, 1), (99, 2), (300, 3);
         CREATE TABLE days (at timestamptz, name text COLLATE \"en-x-icu\");
         INSERT INTO days SELECT '2030-01-01'::date + n, chr(65 + n % 26 + n % 2 * 32) FROM generate_series(0, 99) n;
         CREATE TABLE names (LIKE days); INSERT INTO names TABLE days;
         SELECT create_distributed_table('days', 'at', 'range', shard_count => 10);
         SELECT create_distributed_table('names', 'name', 'range', shard_count => 4)",
    )
    .await;
    copy(&mut both, "COPY lines FROM STDIN", "200\t4\n\\N\t5\n-5\t6\n").await;
    copy(&mut both, "COPY names FROM STDIN", "2031-01-01\tä\n\\N\tZ\n").await;
    for (shards, sql) in [
        (1, "SELECT * FROM orders WHERE id = 200"),
        (1, "SELECT * FROM orders WHERE code = 'code 250'"),
        (1, "SELECT count(*) FROM orders WHERE id >= 100 AND id < 200"),
        (2, "SELECT count(*) FROM orders WHERE id BETWEEN 100 AND 200"),
        (2, "SELECT count(*) FROM orders WHERE id < 99.5 OR id > 1000"),
        (1, "SELECT * FROM lines WHERE id IS NULL"),
        (2, "SELECT * FROM orders JOIN lines USING (id) WHERE orders.id >= 200"),
        (1, "SELECT * FROM days WHERE at >= '2030-01-13' AND at < '2030-01-13'::date + 2"),
        (1, "SELECT * FROM names WHERE name < 'c'"),
        (4, "SELECT count(*) FROM names WHERE name < 'c' COLLATE \"C\""),
    ] {
        both.execute(sql).await;
        assert_eq!(shards_read(&mut both.howdah, sql).await, shards, "{sql}");
    }
    both.assert_same(
        "INSERT INTO orders VALUES (1000, 'code 1'); INSERT INTO lines VALUES (999, 0);
         INSERT INTO orders VALUES (2000, 'code 7') ON CONFLICT (code) DO UPDATE SET code = 'seven' RETURNING *;
         UPDATE lines SET id = id + 100 WHERE id < 150; DELETE FROM orders WHERE id BETWEEN 150 AND 199;
         UPDATE orders o SET code = d.name || o.id FROM days d WHERE o.id = extract(doy FROM d.at)::int AND o.id > 90;
         ALTER TABLE orders ALTER id TYPE bigint; TABLE orders; TABLE lines; TABLE names",
    )
    .await;
    both.assert_refused("ALTER TABLE names ALTER name TYPE text COLLATE \"C\"").await;
    both.howdah.execute("CREATE TABLE other (id int)").await;
    for arguments in ["colocate_with => 'orders'", "split_points => '{1}'", "'append', shard_count => 2"] {
        let sql = format!("SELECT create_distributed_table('other', 'id', {arguments})");
        assert_eq!(both.howdah.error(&sql).await.code, "22023", "{arguments}");
    }
}

#[tokio::test]
async fn an_append_table_fills_one_shard_after_another() {
    let twins = Twins::start().await;
    let mut both = twins.connect().await;
    both.execute(
        "SET howdah.max_shard_size = '64kB';
         CREATE TABLE kinds (kind int PRIMARY KEY); INSERT INTO kinds VALUES (0), (1); SELECT create_reference_table('kinds');
         CREATE TABLE log (id serial PRIMARY KEY, kind int REFERENCES kinds CHECK (kind < 5), line text);
         INSERT INTO log (line) SELECT repeat('a', 200) FROM generate_series(1, 500);
         SELECT create_distributed_table('log', 'id', 'append'); CREATE INDEX ON log (lower(line));
         CREATE ROLE writer LOGIN PASSWORD 'secret'; GRANT INSERT ON log TO writer; GRANT USAGE ON log_id_seq TO writer",
    )
    .await;
    let line = "b".repeat(200);
    let mut counts = vec![shard_count(&mut both.howdah, "log").await];
    both.execute("INSERT INTO log (kind, line) SELECT n % 2, repeat('c', 200) FROM generate_series(1, 1000) n").await;
    counts.push(shard_count(&mut both.howdah, "log").await);
    copy(&mut both, "COPY log (line) FROM STDIN", &format!("{line}\n").repeat(1000)).await;
    counts.push(shard_count(&mut both.howdah, "log").await);
    // It owns nothing, and may only insert.
    let [ours, theirs] = [twins.cluster.url(), twins.oracle.url()].map(|url| url_as(url, "writer", "secret"));
    let mut writer = Comparison::open(&ours, &theirs, both.protocol).await;
    writer.execute("SET howdah.max_shard_size = '64kB'").await;
    for _ in 0..60 {
        writer.execute(&format!("INSERT INTO log (line) VALUES {}", vec![format!("('{line}')"); 10].join(", "))).await;
    }
    counts.push(shard_count(&mut both.howdah, "log").await);
    assert!(counts[0] == 2 && counts.windows(2).all(|pair| (2..=4).contains(&(pair[1] - pair[0]))), "{counts:?}");
    for call in ["open_shard('guess', 1, 1, 1, 0, '[]')", "watch_writes('guess', 'log', false)"] {
        writer.assert_refused(&format!("SELECT howdah.{call}")).await;
        let hidden = format!("DO $$ BEGIN EXECUTE $call$ SELECT howdah.{call} $call$; END $$");
        assert_eq!(writer.howdah.error(&hidden).await.code, "42501");
    }
    let places = "SELECT count(DISTINCT nodeport) FROM citus_shards WHERE table_name = 'log'::regclass";
    assert_eq!(both.howdah.value(places).await, "2");

    both.assert_same(
        "INSERT INTO log VALUES (1); INSERT INTO log (kind) VALUES (3); INSERT INTO log (kind) VALUES (9);
         INSERT INTO log VALUES (2, 1, 'new') ON CONFLICT (id) DO UPDATE SET line = excluded.line RETURNING *;
         UPDATE log SET id = -id WHERE id % 500 = 0; DELETE FROM log WHERE id % 3 = 0; SELECT * FROM log WHERE id = -1000;
         MERGE INTO log USING (VALUES (4), (6)) s (id) ON log.id = s.id
         WHEN MATCHED THEN UPDATE SET line = 'merged' WHEN NOT MATCHED THEN INSERT (id) VALUES (s.id);
         SELECT id FROM log ORDER BY id LIMIT 3 FOR UPDATE; SELECT count(*) FROM log a JOIN log b ON a.id = b.id + 1;
         ALTER TABLE log ADD extra int DEFAULT 7; CREATE INDEX CONCURRENTLY ON log (extra);
         BEGIN; INSERT INTO log (line) SELECT line FROM log; SELECT count(*) FROM log; ROLLBACK; TABLE log",
    )
    .await;
    let before = shard_count(&mut both.howdah, "log").await;
    assert_eq!(before, counts[3]);
    both.execute(
        "TRUNCATE log; INSERT INTO log (line) SELECT repeat('d', 200) FROM generate_series(1, 2000); TABLE log",
    )
    .await;
    assert_eq!(shard_count(&mut both.howdah, "log").await, before, "empty shards are filled again");
}
