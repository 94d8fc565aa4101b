//! DDL, distribution and reference tables, compared with one PostgreSQL and checked behind the workers.

mod distribution;
mod partitions;

use howdah_integration_tests::{Cluster, Comparison, Protocol, Twins, driver, url_of_database};
use std::path::Path;

const MIGRATION: &str = include_str!("schema/migration.sql");
const DRIFT: &str = include_str!("schema/drift.sql");

/// The value of `sql` in each worker's PostgreSQL.
async fn behind(cluster: &Cluster, sql: &str) -> Vec<String> {
    let mut values = Vec::new();
    for worker in cluster.worker_names() {
        values.push(cluster.connect_behind(&worker, "postgres").await.unwrap().value(sql).await);
    }
    values
}

async fn assert_everywhere(cluster: &Cluster, sql: &str, expected: &str) {
    for value in behind(cluster, sql).await {
        assert_eq!(value, expected, "{sql}");
    }
}

async fn assert_copies_agree(cluster: &Cluster, table: &str) {
    let sql =
        format!("SELECT count(*) || ' ' || md5(coalesce(string_agg(t::text, '' ORDER BY t::text), '')) FROM {table} t");
    let copies = behind(cluster, &sql).await;
    assert!(copies.iter().all(|copy| *copy == copies[0]), "the copies of {table} differ: {copies:?}");
}

/// Runs a script of `tests/schema` on both. A statement must succeed unless its line ends in `-- fails`, or in
/// `-- refused` if only Howdah fails it. The shards must match their shells after each paragraph.
async fn run_script(twins: &Twins, both: &mut Comparison, name: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/schema").join(name);
    let mut faults = Vec::new();
    for paragraph in std::fs::read_to_string(path).unwrap().split("\n\n") {
        for line in paragraph.replace("\n  ", " ").lines().filter(|line| !line.starts_with("--")) {
            let (statements, expected) = line.rsplit_once("; -- ").unwrap_or((line, "succeeds"));
            for sql in pg_query::split_with_scanner(statements).unwrap() {
                faults.extend(fault_of(both, sql.trim(), expected).await);
            }
        }
        let drift = behind(&twins.cluster, DRIFT).await.into_iter().find(|drift| drift != "none");
        faults.extend(drift.map(|drift| format!("{}\nleaves drift: {drift}", paragraph.lines().next().unwrap())));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n\n"));
}

async fn fault_of(both: &mut Comparison, sql: &str, expected: &str) -> Option<String> {
    let (answer, is_expected) = if expected == "refused" {
        let answer = both.howdah.ask(sql, both.protocol).await.unwrap();
        let is_refusal = answer.is_refusal();
        (answer, is_refusal)
    } else {
        match both.compare(sql).await {
            Ok(answer) => {
                let is_expected = answer.error.is_some() == (expected == "fails");
                (answer, is_expected)
            }
            Err(difference) => return Some(difference.to_string()),
        }
    };
    (!is_expected).then(|| format!("{sql}\nis marked \"{expected}\", but gave {:?} {:?}", answer.tags, answer.error))
}

#[tokio::test]
async fn tables_and_views_are_made_from_distributed_queries() {
    let twins = Twins::start().await;
    run_script(&twins, &mut twins.connect().await, "queries.sql").await;
    let client = driver(twins.cluster.url()).await;
    for sql in
        ["CREATE TABLE bound AS SELECT k FROM items WHERE k < $1", "SELECT k INTO TEMP b FROM items WHERE k < $1"]
    {
        assert_eq!(client.execute(sql, &[&4]).await.unwrap(), 3);
    }
}

#[tokio::test]
async fn every_form_of_ddl_has_its_usual_effect() {
    let twins = Twins::start().await;
    let mut both = twins.connect().await;
    run_script(&twins, &mut both, "alterations.sql").await;
    if both.oracle.value("SELECT current_setting('server_version_num')::int >= 180000").await == "t" {
        run_script(&twins, &mut both, "alterations_18.sql").await;
    }
}

#[tokio::test]
async fn shards_follow_their_shell_through_a_migration() {
    let twins = Twins::start().await;
    let mut both = twins.connect().await;
    both.execute(
        "CREATE ROLE app; CREATE ROLE reader;
         GRANT CREATE ON DATABASE postgres TO app; GRANT CREATE ON SCHEMA public TO app; SET ROLE app",
    )
    .await;
    for paragraph in MIGRATION.split("\n\n") {
        both.execute(paragraph).await;
        both.execute("SELECT * FROM orders; SELECT * FROM shops; SELECT * FROM kinds").await;
        assert_everywhere(&twins.cluster, DRIFT, "none").await;
        assert_copies_agree(&twins.cluster, "kinds").await;
    }
    both.assert_same("TRUNCATE kinds; TRUNCATE kinds CASCADE; SELECT * FROM orders").await;
    both.execute("RESET ROLE; DROP TABLE kinds, shops, orders; DROP OWNED BY app, reader; DROP ROLE app, reader").await;
    let leftovers = "SELECT count(*) FROM pg_class WHERE relnamespace::regnamespace::text ~ '^howdah_shard_'";
    assert_everywhere(&twins.cluster, leftovers, "0").await;
    assert_eq!(both.howdah.value("SELECT count(*) FROM citus_tables").await, "0");
}

#[tokio::test]
async fn the_drift_check_notices_a_planted_difference() {
    let cluster = Cluster::start().await;
    cluster.connect().await.execute("CREATE TABLE t (k int); SELECT create_distributed_table('t', 'k')").await;
    let mut worker = cluster.connect_behind("worker-2", "postgres").await.unwrap();
    assert_eq!(worker.value(DRIFT).await, "none");
    worker.execute("UPDATE pg_class SET relrowsecurity = true WHERE oid = 't'::regclass").await;
    assert_ne!(worker.value(DRIFT).await, "none");
}

#[tokio::test]
async fn tables_tied_by_keys_are_distributed_in_any_order() {
    let twins = Twins::start().await;
    let mut both = twins.connect().await;
    for order in [["parents", "children"], ["children", "parents"]] {
        both.execute(
            "CREATE TABLE parents (k int PRIMARY KEY);
             CREATE TABLE children (k int REFERENCES parents ON DELETE CASCADE, n int);
             INSERT INTO parents SELECT generate_series(1, 9);
             INSERT INTO children SELECT nullif(n, 9), n FROM generate_series(1, 9) n",
        )
        .await;
        both.execute(&format!("SELECT create_distributed_table('{}', 'k', shard_count => 4)", order[0])).await;
        both.assert_refused("INSERT INTO children VALUES (1, 0)").await;
        both.assert_refused("DELETE FROM parents WHERE k = 1").await;
        both.execute("INSERT INTO parents VALUES (10); INSERT INTO children VALUES (NULL, 0)").await;
        both.execute(&format!("SELECT create_distributed_table('{}', 'k', shard_count => 4)", order[1])).await;
        both.assert_same(
            "INSERT INTO children VALUES (10, 0); INSERT INTO children VALUES (11, 0);
             DELETE FROM parents WHERE k < 4; SELECT * FROM children; SELECT * FROM children WHERE k IS NULL;
             DROP TABLE parents; DROP TABLE parents, children",
        )
        .await;
    }
}

#[tokio::test]
async fn reference_copies_get_exactly_the_rows_of_home() {
    let twins = Twins::start().await;
    let mut both = twins.connect().await;
    both.execute(
        "CREATE TABLE units (id int PRIMARY KEY, factor float8, since timestamptz, edits int DEFAULT 0);
         CREATE TABLE aliases (unit int REFERENCES units ON UPDATE CASCADE ON DELETE CASCADE, doc json);
         CREATE TABLE readings (k int, unit int REFERENCES units ON UPDATE CASCADE);
         SELECT create_reference_table('units'); SELECT create_reference_table('aliases');
         SELECT create_distributed_table('readings', 'k', shard_count => 4);
         CREATE FUNCTION count_edit() RETURNS trigger LANGUAGE plpgsql AS
             'BEGIN UPDATE units SET edits = edits + 1 WHERE id < 3; RETURN NULL; END';
         CREATE TRIGGER count_edit AFTER UPDATE OF factor ON units FOR EACH ROW EXECUTE FUNCTION count_edit();
         SET extra_float_digits = -3; SET DateStyle = 'SQL, DMY';
         INSERT INTO units SELECT n, 1.0 / n, '2024-01-02' FROM generate_series(1, 12000) n;
         INSERT INTO aliases SELECT 1 + n % 3, '{\"a\": 1}' FROM generate_series(1, 9) n;
         INSERT INTO readings SELECT n, n FROM generate_series(1, 20) n;
         UPDATE units SET id = id - 1; UPDATE units SET factor = factor / 7 WHERE id < 5;
         DELETE FROM units WHERE id > 100; DELETE FROM aliases WHERE unit = 1;
         RESET ALL",
    )
    .await;
    both.assert_same("DELETE FROM units WHERE id = 7; SELECT * FROM readings JOIN units ON id = unit").await;
    both.howdah.execute("ALTER TABLE units ADD luck float8 DEFAULT random(), ADD n serial").await;
    both.howdah.execute("ALTER TABLE aliases ADD at timestamptz DEFAULT now()").await;
    assert_copies_agree(&twins.cluster, "units").await;
    assert_copies_agree(&twins.cluster, "aliases").await;
}

#[tokio::test]
async fn what_cannot_be_done_right_is_refused_and_leaves_nothing() {
    let twins = Twins::start().await;
    let mut both = twins.connect().await;
    both.execute(
        "CREATE TABLE t (k int PRIMARY KEY, n int); CREATE TABLE r (n int PRIMARY KEY); CREATE TABLE u (k int PRIMARY KEY);
         INSERT INTO t SELECT n, n FROM generate_series(1, 20) n; INSERT INTO u VALUES (1);
         SELECT create_distributed_table('t', 'k', shard_count => 4); SELECT create_reference_table('r');
         CREATE TYPE size AS ENUM ('s'); CREATE TABLE odd (size size, k int, n int, EXCLUDE (n WITH =));
         CREATE TABLE parted (k int) PARTITION BY RANGE (k);
         CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
         CREATE FUNCTION run(sql text) RETURNS void LANGUAGE plpgsql AS
             'BEGIN EXECUTE sql; EXCEPTION WHEN OTHERS THEN NULL; END'",
    )
    .await;
    for sql in [
        "ALTER TABLE t ADD UNIQUE (n) DEFERRABLE",
        "ALTER TABLE t DROP COLUMN k",
        "ALTER TABLE t ALTER k TYPE text",
        "ALTER TABLE t ALTER k TYPE bigint USING k + 1",
        "ALTER TABLE t ADD FOREIGN KEY (n) REFERENCES t",
        "ALTER TABLE t ADD FOREIGN KEY (n) REFERENCES u",
        "ALTER TABLE u ADD FOREIGN KEY (k) REFERENCES t",
        "ALTER TABLE r ADD FOREIGN KEY (n) REFERENCES t",
        "CREATE TRIGGER once AFTER UPDATE ON t REFERENCING NEW TABLE AS changed EXECUTE FUNCTION nothing()",
        "CREATE TABLE heir () INHERITS (t)",
        "CREATE RULE never AS ON DELETE TO t DO INSTEAD NOTHING",
        "DROP TRIGGER howdah_guard ON t",
        "SELECT create_distributed_table('odd', 'size')",
        "SELECT create_distributed_table('odd', 'k')",
        "SELECT create_distributed_table('parted', 'k', 'append')",
        "SELECT run('SELECT FROM t')",
        "SELECT run('DELETE FROM t')",
        "SELECT run('TRUNCATE t')",
        "SELECT run('INSERT INTO r VALUES (1)')",
        "SELECT run('CREATE TABLE unseen ()')",
        "SELECT run('SELECT create_reference_table(''u'')')",
        "DO 'BEGIN PERFORM FROM t; END'",
    ] {
        both.assert_refused(sql).await;
    }
    both.execute("SELECT * FROM t; SELECT * FROM r; INSERT INTO odd VALUES ('s', 1, 1); SELECT * FROM odd").await;
    both.execute("SELECT run('CREATE TEMP TABLE unseen AS SELECT 1'); SELECT * FROM unseen").await;
    assert_everywhere(&twins.cluster, DRIFT, "none").await;
    assert_eq!(both.howdah.value("SELECT count(*) FROM citus_tables").await, "2");
}

#[tokio::test]
async fn a_trigger_on_a_shard_never_draws_a_duplicate_from_a_sequence() {
    let cluster = Cluster::start().await;
    let mut session = cluster.connect().await;
    session.execute(
        "CREATE SEQUENCE s CYCLE; CREATE TABLE t (k int, n bigint); SELECT create_distributed_table('t', 'k');
         CREATE FUNCTION number() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.n := nextval('s'); RETURN NEW; END $$;
         CREATE TRIGGER number BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION number();
         ALTER SEQUENCE s RESTART",
    )
    .await;
    session.execute("INSERT INTO t (k) SELECT generate_series(1, 50)").await;
    let drawn = session.execute("SELECT count(DISTINCT n), max(n) < (SELECT nextval('s')) FROM t").await;
    assert_eq!(drawn.lines(), ["50|t"]);
}

#[tokio::test]
async fn arguments_settings_and_views_are_those_of_citus() {
    let cluster = Cluster::start().await;
    let mut session = cluster.connect().await;
    session.execute(
        "CREATE EXTENSION citus; CREATE EXTENSION IF NOT EXISTS citus; CREATE ROLE stranger;
         CREATE TABLE a (k int2); CREATE TABLE b (k int8); CREATE TABLE c (k int); CREATE TABLE d (k date); CREATE TABLE r ();
         SET citus.shard_count = 6",
    )
    .await;
    session
        .execute("SELECT pg_catalog.create_distributed_table(name, 'k') FROM unnest('{a,b}'::regclass[]) name")
        .await;
    session
        .execute("SELECT * FROM create_distributed_table('c', distribution_column := 'k', colocate_with := 'none')")
        .await;
    for (sql, code) in [
        ("SELECT create_distributed_table('a', 'k')", "42P16"),
        ("SELECT create_distributed_table('d', 'missing')", "42703"),
        ("SELECT create_distributed_table('d', 'k', colocate_with => 'a')", "22023"),
        ("SELECT create_distributed_table('d', 'k', shard_count => 0)", "22023"),
        ("SET ROLE stranger; SELECT create_reference_table('r')", "42501"),
        ("SET citus.shard_replication_factor = 2; SELECT create_distributed_table('d', 'k')", "0A000"),
    ] {
        assert_eq!(session.error(sql).await.code, code, "{sql}");
    }
    session
        .execute("BEGIN; SELECT create_distributed_table('d', 'k'); ROLLBACK; SELECT create_reference_table('r')")
        .await;

    let tables =
        "SELECT string_agg(concat_ws(' ', table_name, citus_table_type, distribution_column, shard_count), ', ')
                  FROM citus_tables";
    assert_eq!(
        session.value(tables).await,
        "a distributed k 6, b distributed k 6, c distributed k 6, r reference <none> 1"
    );
    assert_eq!(session.value("SELECT count(DISTINCT colocation_id) FROM citus_tables").await, "3");
    let shards = "SELECT count(DISTINCT shardid) || ' ' || count(DISTINCT (nodename, nodeport)) FROM citus_shards";
    assert_eq!(session.value(shards).await, "19 2");
    assert_eq!(session.value("SELECT count(*) FROM pg_extension WHERE extname = 'citus'").await, "1");
}

#[tokio::test]
async fn a_database_is_copied_with_its_shards() {
    let twins = Twins::start().await;
    let open = async |name| {
        let (ours, theirs) = (url_of_database(twins.cluster.url(), name), url_of_database(twins.oracle.url(), name));
        Comparison::open(&ours, &theirs, Protocol::Simple).await
    };
    let mut both = twins.connect().await;
    both.execute("CREATE DATABASE first").await;
    let mut first = open("first").await;
    first.execute("CREATE TABLE t (k int); INSERT INTO t SELECT generate_series(1, 50)").await;
    first.howdah.execute("SELECT create_distributed_table('t', 'k', shard_count => 4)").await;
    drop(first);
    both.assert_same("BEGIN; CREATE DATABASE other; ROLLBACK").await;
    both.execute("CREATE DATABASE second TEMPLATE first; DROP DATABASE first; ALTER DATABASE second RENAME TO third")
        .await;
    open("third")
        .await
        .execute("ALTER TABLE t ADD n int DEFAULT 1; SELECT * FROM t; SELECT * FROM t WHERE k = 7")
        .await;
    both.execute("DROP DATABASE third; DROP DATABASE IF EXISTS third").await;
    assert_everywhere(&twins.cluster, "SELECT count(*) FROM pg_database", "3").await;
}

#[tokio::test]
async fn roles_reach_every_group_and_their_passwords_no_log() {
    let cluster = Cluster::start().await;
    let mut session = cluster.connect().await;
    let create = "CREATE ROLE clerk LOGIN PASSWORD 'correct horse'";
    session.execute(create).await;
    assert_eq!(session.error(create).await.code, "42710");
    let block = "DO $$ BEGIN CREATE ROLE chief PASSWORD 'correct horse'; GRANT clerk TO chief; END $$";
    session.execute(block).await;
    assert_eq!(session.error(block).await.code, "42710");
    assert_everywhere(&cluster, "SELECT pg_has_role('chief', 'clerk', 'MEMBER')", "t").await;

    let logs = logs_under(cluster.directory());
    assert!(logs.contains("ready to accept connections"), "PostgreSQL's logs were not found");
    assert!(!logs.contains("correct horse"));
}

/// The text of the log files in a cluster's directory and in those of its processes.
fn logs_under(directory: &Path) -> String {
    let entries =
        |directory: &Path| std::fs::read_dir(directory).into_iter().flatten().map(|entry| entry.unwrap().path());
    let files = entries(directory).flat_map(|path| entries(&path).chain([path.clone()]).collect::<Vec<_>>());
    let logs = files.filter(|path| path.extension().is_some_and(|extension| extension == "log"));
    logs.map(|path| std::fs::read_to_string(path).unwrap()).collect()
}
