//! In `READ COMMITTED`, a statement that runs in several steps has one snapshot, as it has in PostgreSQL.

use howdah_integration_tests::{Connection, Protocol, Twins, eventually};

/// `pause` waits for a lock that the test holds. It is not really immutable, but so it runs wherever its rows are.
const SCHEMA: &str = "
    CREATE TABLE parents (id int PRIMARY KEY, worth int);
    CREATE TABLE children (id int PRIMARY KEY, parent int, worth int);
    CREATE TABLE toys (id int PRIMARY KEY, worth int);
    CREATE TABLE copies (id int PRIMARY KEY, worth int);
    CREATE TABLE rates (id int PRIMARY KEY, worth int);
    CREATE TABLE notes (id int PRIMARY KEY, worth int);
    CREATE VIEW noted AS SELECT sum(worth) AS worth FROM notes;
    CREATE FUNCTION pause(int) RETURNS boolean IMMUTABLE COST 1 LANGUAGE plpgsql
    AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN true; END';
    SELECT create_distributed_table('parents', 'id', shard_count => 4);
    SELECT create_distributed_table('children', 'id', shard_count => 4);
    SELECT create_distributed_table('toys', 'id', shard_count => 4);
    SELECT create_distributed_table('copies', 'id', shard_count => 4);
    SELECT create_reference_table('rates')";
const ROWS: &str = "
    DELETE FROM parents; DELETE FROM children; DELETE FROM toys; DELETE FROM copies; DELETE FROM rates; DELETE FROM notes;
    INSERT INTO parents SELECT n, n FROM generate_series(1, 20) n;
    INSERT INTO children SELECT n, n, 0 FROM generate_series(1, 24) n;
    INSERT INTO toys SELECT n, n FROM generate_series(1, 24) n;
    INSERT INTO copies SELECT n, 0 FROM generate_series(1, 24, 2) n;
    INSERT INTO rates VALUES (1, 1);
    INSERT INTO notes SELECT n, n FROM generate_series(1, 4) n";
/// It commits while the statement has paused. Rows made under a savepoint have an id that no snapshot lists.
const OVERTAKER: &str = "
    BEGIN;
    INSERT INTO parents SELECT n, n FROM generate_series(31, 40) n;
    UPDATE parents SET worth = worth + 100;
    SAVEPOINT s;
    INSERT INTO children SELECT n, n, 0 FROM generate_series(31, 40) n;
    UPDATE children SET parent = 31 WHERE id <= 4;
    UPDATE children SET worth = 1000 WHERE id BETWEEN 5 AND 8 OR id = 22;
    UPDATE toys SET worth = worth + 100;
    DELETE FROM toys WHERE id BETWEEN 9 AND 12;
    UPDATE rates SET worth = 2;
    UPDATE notes SET worth = worth + 100;
    INSERT INTO notes VALUES (31, 0);
    COMMIT";
const STATE: &str =
    "SELECT 'children', id, parent, worth FROM children UNION ALL SELECT 'copies', id, 0, worth FROM copies
    UNION ALL SELECT 'toys', id, 0, worth FROM toys UNION ALL SELECT 'notes', id, 0, worth FROM notes ORDER BY 1, 2";
const STATEMENTS: &[&str] = &[
    "DELETE FROM children WHERE parent NOT IN (SELECT id FROM parents WHERE pause(id)) RETURNING id",
    "UPDATE children SET worth = worth + (SELECT sum(worth) FROM parents WHERE pause(id))",
    "UPDATE children c SET worth = c.worth + t.worth + r.worth FROM toys t, rates r
     WHERE t.id = c.id AND (SELECT count(*) FROM parents WHERE pause(id)) > 0",
    "UPDATE children c SET worth = (SELECT t.worth FROM toys t WHERE t.id = c.id)
     WHERE (SELECT count(*) FROM parents WHERE pause(id)) > 0",
    "UPDATE children SET id = id + 100 WHERE parent NOT IN (SELECT id FROM parents WHERE pause(id))",
    "DELETE FROM notes WHERE id NOT IN (SELECT id FROM parents WHERE pause(id))",
    "SELECT id FROM children WHERE parent NOT IN (SELECT id FROM parents WHERE pause(id)) FOR UPDATE",
    "SELECT id FROM children WHERE parent NOT IN (SELECT id FROM parents WHERE pause(id)) ORDER BY id LIMIT 9 FOR UPDATE",
    "SELECT c.id, c.parent FROM (SELECT * FROM children WHERE parent > 20) c
     WHERE (SELECT count(*) FROM parents WHERE pause(id)) > 0 FOR UPDATE",
    "MERGE INTO copies c USING (SELECT * FROM toys WHERE pause(id)) t ON c.id = t.id
     WHEN MATCHED THEN UPDATE SET worth = t.worth WHEN NOT MATCHED THEN INSERT VALUES (t.id, t.worth)",
    "MERGE INTO children c USING (SELECT 31 AS id, sum(worth) AS worth FROM parents WHERE pause(id)) p ON c.parent = p.id
     WHEN MATCHED THEN DELETE WHEN NOT MATCHED THEN INSERT VALUES (99, p.id, p.worth)",
    "WITH first AS (UPDATE copies SET worth = 1 WHERE pause(id) RETURNING id), second AS (
         DELETE FROM children WHERE parent > 20 AND (SELECT count(*) FROM first) > 0 RETURNING id)
     SELECT (SELECT count(*) FROM second), (SELECT sum(worth) FROM parents), (SELECT sum(worth) FROM toys)",
    "INSERT INTO copies SELECT max(id) + 1, sum(worth) FROM parents WHERE pause(id)
     ON CONFLICT (id) DO UPDATE SET worth = excluded.worth + (SELECT worth FROM rates)",
    "SELECT p.worth, (SELECT worth FROM noted) FROM parents p WHERE pause(id)",
    "SELECT p.id, p.worth, c.worth, t.worth FROM (SELECT * FROM parents WHERE pause(id)) p
     JOIN children c ON c.parent = p.id JOIN toys t ON t.worth = c.parent",
];

/// The statement's answer, and the rows that it leaves.
async fn overtaken(url: &str, statement: &str, has_written: bool) -> (Vec<String>, Vec<String>, Vec<String>) {
    let (mut session, mut other) = (Connection::open(url).await.unwrap(), Connection::open(url).await.unwrap());
    other.execute(ROWS).await;
    other.execute("SELECT pg_advisory_lock(1)").await;
    session.execute("SET howdah.join_strategy = repartition").await;
    if has_written {
        session.execute("BEGIN; INSERT INTO children VALUES (50, 50, 0); INSERT INTO toys VALUES (50, 50)").await;
    }
    let overtake = async {
        eventually("the statement pauses", async || {
            let waiting =
                other.value("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted").await;
            anyhow::ensure!(waiting != "0", "nothing waits in {statement}");
            Ok(())
        })
        .await;
        other.execute(OVERTAKER).await;
        other.execute("SELECT pg_advisory_unlock(1)").await;
    };
    let (answer, ()) = tokio::join!(session.ask(statement, Protocol::Extended), overtake);
    let answer = answer.unwrap();
    assert_eq!(answer.error, None, "{statement}");
    session.execute("COMMIT").await;
    let mut rows = answer.lines();
    rows.sort();
    (answer.tags, rows, other.execute(STATE).await.lines())
}

#[tokio::test]
async fn no_step_sees_a_commit_that_overtakes_its_statement() {
    let twins = Twins::start().await;
    twins.connect().await.execute(SCHEMA).await;
    for statement in STATEMENTS {
        for has_written in [false, true] {
            let expected = overtaken(twins.oracle.url(), statement, has_written).await;
            assert_eq!(overtaken(twins.cluster.url(), statement, has_written).await, expected, "{statement}");
        }
    }
}

#[tokio::test]
async fn a_snapshot_ends_with_its_statement() {
    let twins = Twins::start().await;
    twins.connect().await.execute(&format!("{SCHEMA}; {ROWS}")).await;
    let mut session = twins.cluster.connect().await;
    session.execute(&format!("BEGIN; {}; TRUNCATE toys", STATEMENTS[0])).await;
    let loaded = session.copy_in("COPY toys FROM STDIN (FREEZE)", [&b"1\t1\n"[..]].into_iter()).await.unwrap();
    assert_eq!((loaded.error, loaded.tags), (None, ["CopyInResponse", "COPY 1"].map(String::from).into()));
}

#[tokio::test]
async fn no_update_is_lost_on_rows_that_keep_changing() {
    const CLIENTS: usize = 6;
    const ROUNDS: usize = 40;
    let twins = Twins::start().await;
    let mut both = twins.connect().await;
    both.execute(&format!("{SCHEMA}; {ROWS}")).await;
    let client = async |_| {
        let mut session = twins.cluster.connect().await;
        for _ in 0..ROUNDS {
            let update =
                "UPDATE children SET worth = worth + 1 WHERE parent IN (SELECT id FROM parents WHERE worth = 7)";
            assert_eq!(session.execute(update).await.tags, ["UPDATE 1"]);
        }
    };
    futures::future::join_all((0..CLIENTS).map(client)).await;
    assert_eq!(both.howdah.value("SELECT sum(worth) FROM children").await, (CLIENTS * ROUNDS).to_string());
}
