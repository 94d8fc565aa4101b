//! Global indexes, compared with one PostgreSQL and raced by several sessions.

use futures::future::join_all;
use howdah_integration_tests::{Cluster, ClusterOptions, Comparison, Connection, Protocol, Twins, driver, eventually};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use std::collections::BTreeMap;

const STATEMENTS: &str = include_str!("global_index/statements.sql");
const ENTRIES: &str = include_str!("global_index/entries.sql");
const LINES: &str = "CREATE FUNCTION pg_temp.lines(query text) RETURNS SETOF text[] LANGUAGE plpgsql AS
                     'BEGIN RETURN QUERY EXECUTE query; END'";
const USERS: &str = "
    CREATE TABLE users (tenant int, id int, email text UNIQUE, team int, score int DEFAULT 0);
    SELECT create_distributed_table('users', 'tenant', shard_count => 16);
    SELECT create_global_index('users', 'team')";

async fn behind(cluster: &Cluster) -> Vec<Connection> {
    let names = cluster.worker_names();
    join_all(names.iter().map(async |worker| cluster.connect_behind(worker, "postgres").await.unwrap())).await
}

/// Checks that the entries are exactly those that the rows need, and returns how many rows they stand for.
async fn assert_entries_match_rows(cluster: &Cluster) -> i64 {
    let (mut balance, mut needed) = (BTreeMap::<String, i64>::new(), 0);
    for mut worker in behind(cluster).await {
        // Only the daemons may run DDL there.
        let sql = format!(
            "BEGIN; SELECT howdah.switch_mode('reconcile'); {LINES}; SELECT howdah.switch_mode(NULL); SET LOCAL jit = off"
        );
        worker.execute(&sql).await;
        for row in worker.execute(ENTRIES).await.rows {
            let count: i64 = row[1].as_ref().unwrap().parse().unwrap();
            *balance.entry(row[0].clone().unwrap()).or_default() += count;
            needed += count.max(0);
        }
        assert_eq!(worker.value("SELECT count(*) FROM howdah.index_changes").await, "0");
    }
    balance.retain(|_, count| *count != 0);
    assert!(balance.is_empty(), "missing (+) and surplus (-) entries: {balance:?}");
    needed
}

/// As [`Comparison::assert_same`], and the words of a duplicate's error must be the same too.
async fn assert_same_words(both: &mut Comparison, sql: &str) {
    let ours = both.howdah.ask(sql, both.protocol).await.unwrap();
    let theirs = both.oracle.ask(sql, both.protocol).await.unwrap();
    assert_eq!(ours.difference_from(&theirs, sql.contains("ORDER BY")), None, "{sql}");
    if let Some((ours, theirs)) = ours.error.zip(theirs.error) {
        assert!(["23505", "21000"].contains(&&*theirs.code), "{sql}\n{theirs}");
        assert_eq!((ours.message, ours.detail), (theirs.message, theirs.detail), "{sql}");
    }
}

async fn task_count(session: &mut Connection, sql: &str) -> usize {
    let lines = session.execute(&format!("EXPLAIN {sql}")).await.lines();
    lines.iter().find_map(|line| line.trim().strip_prefix("Task Count: ")?.parse().ok()).unwrap()
}

async fn until_blocked(cluster: &Cluster) {
    eventually("a statement waits", async || {
        for mut worker in behind(cluster).await {
            if worker.value("SELECT count(*) FROM pg_locks WHERE NOT granted").await != "0" {
                return Ok(());
            }
        }
        anyhow::bail!("none does")
    })
    .await;
}

#[tokio::test]
async fn statements_get_the_answers_of_one_postgresql() {
    let twins = Twins::start_with(ClusterOptions { workers: 3, ..Default::default() }).await;
    let mut both = twins.connect().await;
    for paragraph in STATEMENTS.split("\n\n") {
        for sql in pg_query::split_with_parser(paragraph).unwrap() {
            assert_same_words(&mut both, sql).await;
        }
        both.execute("SELECT * FROM people").await;
        assert!(assert_entries_match_rows(&twins.cluster).await > 0);
    }
    assert_eq!(task_count(&mut both.howdah, "SELECT FROM people WHERE city = 'Rome'").await, 1);
    both.execute("DROP TABLE people, books, odd").await;
    for mut worker in behind(&twins.cluster).await {
        let leftovers = "SELECT count(*) FROM pg_depend WHERE refobjid = 'howdah_shard_index'::regnamespace";
        assert_eq!(worker.value(leftovers).await, "0");
        assert_eq!(worker.value("SELECT count(*) FROM howdah.lookup_indexes").await, "0");
    }
}

#[tokio::test]
async fn random_statements_get_them_too() {
    let twins = Twins::start().await;
    let mut both = twins.connect().await;
    both.execute(USERS).await;
    let mut random = StdRng::seed_from_u64(7);
    for id in 0..400 {
        let [tenant, team, a, b] = [40, 12, 25, 25].map(|limit| random.random_range(0..limit));
        let insert = format!("INSERT INTO users VALUES ({tenant}, {id}, 'e{a}', {team})");
        let sql = match random.random_range(0..13) {
            0 | 1 => insert,
            2 => format!("{insert}, ({team}, -{id}, 'e{b}', {team}) ON CONFLICT DO NOTHING RETURNING id"),
            3 => format!("{insert} ON CONFLICT (email) DO UPDATE SET team = excluded.team RETURNING *"),
            4 => format!("UPDATE users SET email = 'e{a}' WHERE email = 'e{b}' RETURNING *"),
            5 => format!("UPDATE users SET score = score + 1 WHERE team = {team} RETURNING *"),
            6 => format!("UPDATE users SET tenant = {tenant} WHERE team = {team}"),
            7 => format!("UPDATE users SET team = {team} WHERE email IN ('e{a}', 'e{b}')"),
            8 => format!("DELETE FROM users WHERE email = 'e{a}' OR email = 'e{b}'"),
            9 => format!("SELECT * FROM users WHERE team = {team}"),
            10 => format!("SELECT count(*), sum(score) FROM users WHERE team = {team} AND id > {a}"),
            11 => format!("SELECT * FROM users WHERE email = 'e{a}'"),
            _ => ["BEGIN", "COMMIT", "ROLLBACK"][a % 3].into(),
        };
        both.protocol = if id % 2 == 0 { Protocol::Simple } else { Protocol::Extended };
        both.assert_same(&sql).await;
    }
    both.assert_same("COMMIT; SELECT * FROM users").await;
    assert!(assert_entries_match_rows(&twins.cluster).await > 0);
}

#[tokio::test]
async fn many_rows_are_loaded_moved_and_checked_a_page_at_a_time() {
    let twins = Twins::start().await;
    let mut both = twins.connect().await;
    both.execute(USERS).await;
    let file: String = (0..12_000).map(|n| format!("{n}\t{n}\te{n}\t{}\t0\n", n % 3)).collect();
    for session in [&mut both.howdah, &mut both.oracle] {
        let loaded = session.copy_in("COPY users FROM STDIN", [file.as_bytes()].into_iter()).await.unwrap();
        assert_eq!(loaded.tags.last().unwrap(), "COPY 12000");
        let again = session.copy_in("COPY users FROM STDIN", [&b"-1\t0\te7\t0\t0\n"[..]].into_iter()).await.unwrap();
        assert_eq!(again.error.unwrap().detail.unwrap(), "Key (email)=(e7) already exists.");
    }
    both.execute("UPDATE users SET email = 'f' || id; SELECT count(*) FROM users WHERE team = 1").await;
    both.assert_same("UPDATE users SET email = 'f' || 3 - id WHERE id IN (1, 2)").await;
    assert_eq!(assert_entries_match_rows(&twins.cluster).await, 24_000);
}

#[tokio::test]
async fn a_look_up_reads_only_the_shard_that_has_the_row() {
    let cluster = Cluster::start().await;
    let mut session = cluster.connect().await;
    session.execute(include_str!("../workloads/gateways/schema.sql")).await;
    session.execute(include_str!("../workloads/gateways/distribute.sql")).await;
    session.execute("SELECT create_global_index('gateways', 'source_name, lower(source_id)')").await;
    let rows = "SELECT 'source', prefix || n, md5(n::text)::uuid FROM generate_series(1, 60) n, unnest('{Id,Ü}'::text[]) prefix";
    session.execute(&format!("INSERT INTO gateways {rows}")).await;
    let update = "UPDATE gateways SET last_seen_time = now() WHERE source_name = $1 AND lower(source_id) = lower($2)";
    assert_eq!(task_count(&mut session, &update.replace("$1", "'source'").replace("$2", "'ID7'")).await, 1);

    // A statement that went to any other shard would wait for these locks.
    let mut workers = behind(&cluster).await;
    for worker in &mut workers {
        let others = "SELECT string_agg(shard::regclass::text, ', ') FROM howdah.shards
                      WHERE howdah.hash(md5('7')::uuid) NOT BETWEEN min_hash AND max_hash";
        let others = worker.value(others).await;
        worker.execute(&format!("BEGIN; LOCK {others}")).await;
    }
    let client = driver(cluster.url()).await;
    client.batch_execute("SET lock_timeout = '5s'").await.unwrap();
    for id in ["iD7", "Ü7", "ID7", "Id7"] {
        assert_eq!(client.execute(update, &[&"source", &id]).await.unwrap(), 1, "{id}");
    }
}

#[tokio::test]
async fn of_racing_writers_one_gets_each_value() {
    let cluster = Cluster::start().await;
    cluster.connect().await.execute(&format!("{USERS}; ALTER TABLE users ADD UNIQUE (id)")).await;
    let race = async |tenant: usize| {
        let (mut session, mut wins) = (cluster.connect().await, 0);
        for n in 0..40 {
            let insert = format!("INSERT INTO users VALUES ({tenant}, {n}, 'e{n}', 1)");
            match session.ask(&insert, Protocol::Simple).await.unwrap().error {
                None => wins += 1,
                Some(error) => assert_eq!(error.code, "23505", "{error}"),
            }
            let upsert = format!(
                "INSERT INTO users VALUES ({tenant}, NULL, 'u{}', 2, 1)
                 ON CONFLICT (email) DO UPDATE SET score = users.score + 1",
                n / 2
            );
            assert_eq!(session.execute(&upsert).await.tags, ["INSERT 0 1"]);
        }
        wins
    };
    assert_eq!(join_all((0..6).map(race)).await.into_iter().sum::<usize>(), 40);
    let scores = "SELECT count(*) || ' ' || min(score) || ' ' || max(score) FROM users WHERE team = 2";
    assert_eq!(cluster.connect().await.value(scores).await, "20 12 12");
    assert_entries_match_rows(&cluster).await;
}

#[tokio::test]
async fn a_look_up_never_sees_half_of_a_move() {
    let cluster = Cluster::start().await;
    let mut mover = cluster.connect().await;
    mover.execute(&format!("{USERS}; INSERT INTO users VALUES (0, 0, 'token', 1, 100)")).await;
    let is_done = std::cell::Cell::new(false);
    let moving = async {
        for n in 1..60 {
            // The team's score is split between two shards and gathered again, and the token goes with it.
            let split = format!("UPDATE users SET score = 40, email = NULL WHERE id = {}", n - 1);
            mover.execute(&format!("{split}; INSERT INTO users VALUES ({n}, {n}, 'token', 1, 60)")).await;
            mover
                .execute(&format!("DELETE FROM users WHERE id < {n}; UPDATE users SET score = 100 WHERE tenant = {n}"))
                .await;
        }
        is_done.set(true);
    };
    let read = async |sql: &str| {
        let mut session = cluster.connect().await;
        while !is_done.get() {
            let total: i32 = session.execute(sql).await.lines().iter().map(|line| line.parse::<i32>().unwrap()).sum();
            assert_eq!(total, 100, "{sql}");
        }
    };
    let readers = [
        "SELECT score FROM users WHERE team = 1",
        "SELECT sum(score) FROM users WHERE team = 1",
        "SELECT 100 FROM users WHERE email = 'token'",
    ];
    tokio::join!(moving, join_all(readers.map(read)));
    assert_eq!(assert_entries_match_rows(&cluster).await, 2);
}

#[tokio::test]
async fn a_write_that_waits_for_a_row_gets_the_answer_of_one_postgresql() {
    let cluster = Cluster::start().await;
    let (mut first, mut second) = (cluster.connect().await, cluster.connect().await);
    first.execute(USERS).await;
    let upsert = "INSERT INTO users VALUES (3, 2, 'a') ON CONFLICT (email) DO UPDATE SET score = 1 RETURNING id";
    let [by_email, by_team] =
        ["email = 'a'", "team = 1"].map(|test| format!("UPDATE users SET score = 1 WHERE {test} RETURNING id"));
    for (change, waiter, expected) in [
        ("UPDATE users SET id = 5", &*by_team, "5"),
        ("UPDATE users SET tenant = 2", &by_team, "1"),
        ("UPDATE users SET tenant = 2", &by_email, "1"),
        ("UPDATE users SET team = 2", &by_team, ""),
        ("DELETE FROM users", &by_email, ""),
        ("DELETE FROM users", upsert, "2"),
        ("UPDATE users SET tenant = 2", upsert, "1"),
        ("UPDATE users SET email = 'b'; INSERT INTO users VALUES (2, 7, 'a')", upsert, "7"),
        ("DELETE FROM users", "INSERT INTO users VALUES (2, 8, 'a') RETURNING id", "8"),
    ] {
        first.execute("DELETE FROM users; INSERT INTO users VALUES (1, 1, 'a', 1)").await;
        second.execute("SELECT FROM users WHERE team = 1").await;
        first.execute(&format!("BEGIN; {change}")).await;
        let commit = async {
            until_blocked(&cluster).await;
            first.execute("COMMIT").await;
        };
        assert_eq!(tokio::join!(second.execute(waiter), commit).0.lines().concat(), expected, "{change}; {waiter}");
    }

    // Rows that share a value of an index that is not unique do not wait for each other.
    first.execute("INSERT INTO users VALUES (1, 10, NULL, 9), (1, 11, NULL, 9), (1, 12, NULL, 9)").await;
    first.execute("BEGIN; DELETE FROM users WHERE id = 10").await;
    second.execute("SET lock_timeout = '5s'; DELETE FROM users WHERE id = 11").await;
    first.execute("COMMIT").await;
    assert_eq!(second.value("SELECT id FROM users WHERE team = 9").await, "12");

    // A snapshot from before an index has none of its entries.
    first.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await;
    second.execute("CREATE UNIQUE INDEX ON users (id)").await;
    assert_eq!(first.value("SELECT team FROM users WHERE id = 12").await, "9");
    assert_eq!(first.error("TRUNCATE users").await.code, "40001");
    first.execute("ROLLBACK").await;
    assert_entries_match_rows(&cluster).await;
}

#[tokio::test]
async fn a_role_needs_only_the_tables_privileges_and_cannot_reach_the_entries() {
    let twins = Twins::start().await;
    let mut both = twins.connect().await;
    both.execute(&format!(
        "CREATE ROLE owner; CREATE ROLE clerk; CREATE ROLE heir; GRANT CREATE ON SCHEMA public TO owner;
         ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO owner, clerk;
         CREATE FUNCTION run(sql text) RETURNS void LANGUAGE plpgsql AS 'BEGIN EXECUTE sql; END';
         SET ROLE owner; {USERS};
         CREATE FUNCTION plain(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS
             'BEGIN ASSERT current_user <> ''postgres''; RETURN n; END';
         INSERT INTO users SELECT n, n, 'e' || n, n FROM generate_series(1, 9) n; CREATE UNIQUE INDEX ON users (plain(id));
         GRANT INSERT, DELETE, UPDATE (score), SELECT (id, team) ON users TO clerk"
    ))
    .await;
    let script = "
        SET ROLE clerk; INSERT INTO users VALUES (2, 20, 'e1'); INSERT INTO users VALUES (2, 1, 'x');
        INSERT INTO users VALUES (2, 20, 'e20', 1); UPDATE users SET score = 1 WHERE team = 2; DELETE FROM users WHERE team = 3;
        INSERT INTO users VALUES (2, 21, 'e1') ON CONFLICT DO NOTHING;
        SET ROLE owner; GRANT SELECT, TRUNCATE ON users TO clerk; ALTER TABLE users ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own ON users USING (tenant = 2);
        SET ROLE clerk; INSERT INTO users VALUES (2, 22, 'e1'); SELECT * FROM users WHERE email = 'e1';
        SELECT * FROM users WHERE team = 1; TRUNCATE users; INSERT INTO users VALUES (2, 22, 'e1');
        RESET ROLE; ALTER TABLE users OWNER TO heir; SET ROLE heir; INSERT INTO users VALUES (1, 1, 'e1');
        INSERT INTO users VALUES (1, 1, 'e2')";
    for sql in pg_query::split_with_parser(script).unwrap() {
        assert_same_words(&mut both, sql).await;
    }

    let mut home = behind(&twins.cluster).await.remove(0);
    let id = home.value("SELECT min(id) FROM howdah.global_indexes('users'::regclass)").await;
    for role in ["clerk", "heir"] {
        both.howdah.execute(&format!("SET ROLE {role}")).await;
        for sql in [
            format!("TABLE howdah_shard_index.entries_{id}"),
            format!("DELETE FROM howdah_shard_index.entries_{id}"),
            format!("SELECT howdah_shard_index.look_up_{id}(''guess'', 0, 1)"),
            format!("SELECT howdah.apply_index_changes(''guess'', {id}, ''add'', ''{{}}'', '''')"),
            "DELETE FROM howdah.index_changes".into(),
        ] {
            assert_eq!(both.howdah.error(&format!("SELECT run('{sql}')")).await.code, "42501", "{role}: {sql}");
        }
    }
    // Code that names a shard cannot leave the index behind, even if it claims that the coordinator is watching.
    let shard = home.value("SELECT min(shard::regclass::text) FROM howdah.shards").await;
    let bounds = home
        .value(&format!("SELECT min_hash || ' AND ' || max_hash FROM howdah.shards WHERE shard = '{shard}'::regclass"))
        .await;
    let tenant = home
        .value(&format!("SELECT min(n) FROM generate_series(1, 999) n WHERE howdah.hash(n) BETWEEN {bounds}"))
        .await;
    let write = format!("run('INSERT INTO {shard} VALUES ({tenant}, 99, ''e1'')')");
    both.assert_refused(&format!("SELECT {write}")).await;
    both.assert_refused(&format!("SELECT run('SET LOCAL howdah.index_batch = 1'), {write}")).await;
    assert_eq!(assert_entries_match_rows(&twins.cluster).await, 4);
}

#[tokio::test]
async fn what_cannot_be_exact_is_refused() {
    let twins = Twins::start().await;
    let mut both = twins.connect().await;
    both.execute(&format!(
        "{USERS}; INSERT INTO users SELECT n, n, 'e' || n, n FROM generate_series(1, 20) n;
         CREATE TABLE notes (tenant int, email text, tags text[], size int GENERATED ALWAYS AS (length(email)) STORED UNIQUE);
         SELECT create_distributed_table('notes', 'tenant', colocate_with => 'users'); CREATE TABLE plain (n int);
         CREATE FUNCTION tidy() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.email := lower(NEW.email); RETURN NEW; END';
         CREATE TRIGGER tidy BEFORE INSERT ON users FOR EACH ROW EXECUTE FUNCTION tidy()"
    ))
    .await;
    for sql in [
        "ALTER TABLE users ADD UNIQUE (id) DEFERRABLE",
        "ALTER TABLE users ADD EXCLUDE (id WITH =)",
        "CREATE UNIQUE INDEX ON users ((users))",
        "ALTER TABLE users SET UNLOGGED",
        "ALTER TABLE users ALTER tenant TYPE bigint USING tenant",
        "ALTER TABLE notes ADD FOREIGN KEY (email) REFERENCES users (email)",
        "SELECT create_global_index('notes', 'tags')",
        "SELECT create_global_index('plain', 'n')",
        "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; CREATE UNIQUE INDEX ON users (id)",
        "INSERT INTO notes VALUES (1, 'a') ON CONFLICT (size) DO NOTHING",
        "INSERT INTO users VALUES (2, 0, 'e1') ON CONFLICT (email) DO UPDATE SET tenant = excluded.tenant",
        "INSERT INTO users VALUES (2, 0, 'E1') ON CONFLICT (email) DO NOTHING",
        "WITH new AS (INSERT INTO users VALUES (2, 0, 'e1') ON CONFLICT DO NOTHING RETURNING id) TABLE new",
    ] {
        both.assert_refused(sql).await;
    }
    let injected = both.howdah.error("SELECT create_global_index('users', 'id); DROP TABLE plain; SELECT (1')").await;
    assert_eq!(injected.code, "42601");
    both.execute("SELECT * FROM users; SELECT * FROM plain").await;
    assert_eq!(assert_entries_match_rows(&twins.cluster).await, 40);
    both.execute("DO 'BEGIN PERFORM create_global_index(''users'', ''id'', ''by_id''); END'").await;
    both.execute("SELECT indexdef FROM pg_indexes WHERE indexname = 'by_id'; SELECT * FROM users WHERE id = 1").await;
}
