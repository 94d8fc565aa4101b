//! Features that PostgreSQL ties to a connection, in sessions that share pooled ones.

use howdah_common::frame::backend;
use howdah_integration_tests::{ClusterOptions, Comparison, Connection, Protocol, Twins};

const SHARDS: &str =
    "SELECT k, current_user, session_user, to_timestamp(k)::text, current_setting('app.tenant', true) FROM t";
const TRACES: &str = "
    SELECT count(*) FROM t; SELECT lastval(); SELECT * FROM pg_listening_channels();
    SELECT name FROM pg_prepared_statements UNION ALL SELECT name FROM pg_cursors WHERE name <> ''";

async fn start(options: ClusterOptions) -> Twins {
    let twins = Twins::start_with(options).await;
    twins.connect().await.execute(include_str!("schema.sql")).await;
    twins
}

/// Waits for the next notification, and returns its channel and payload.
async fn notification(listener: &mut Connection) -> String {
    let message = listener.receive_frame().await.unwrap();
    assert_eq!(message[0], backend::NOTIFICATION, "{message:?}");
    String::from_utf8_lossy(&message[9..]).replace('\0', " ").trim_end().into()
}

#[tokio::test]
async fn each_feature_works_and_leaves_nothing_for_the_next_session() {
    let twins = start(ClusterOptions::default()).await;
    for protocol in [Protocol::Simple, Protocol::Extended] {
        let connect = || Comparison::open(twins.cluster.url(), twins.oracle.url(), protocol);
        for script in include_str!("features.sql").split("\n\n").skip(1) {
            connect().await.assert_same(&script.replace("{shards}", SHARDS)).await;
            connect().await.assert_same(&format!("{SHARDS}; {TRACES}")).await;
        }
    }

    // Busy in one group for longer than it may be idle.
    let mut both = twins.connect().await;
    both.execute(
        "SET idle_in_transaction_session_timeout = '1500ms'; BEGIN; UPDATE t SET n = 1;
         SELECT pg_sleep(2) FROM t WHERE k = 1; SHOW idle_in_transaction_session_timeout; COMMIT; SELECT sum(n) FROM t",
    )
    .await;
    both.execute("CREATE TEMP TABLE own (k int); INSERT INTO own VALUES (2)").await;
    both.assert_refused("UPDATE t SET note = own::text FROM own WHERE own.k = t.k").await;
}

#[tokio::test]
async fn notifications_come_from_statements_and_from_triggers_on_any_shard() {
    let twins = start(ClusterOptions::default()).await;
    let mut sender = twins.connect().await;
    sender
        .execute(
            "CREATE FUNCTION announce() RETURNS trigger LANGUAGE plpgsql
                 AS $$ BEGIN PERFORM pg_notify('rows', NEW.k::text); RETURN NEW; END $$;
             CREATE TRIGGER announce AFTER INSERT ON events FOR EACH ROW EXECUTE FUNCTION announce();
             CREATE FUNCTION subscribe(channel text) RETURNS void LANGUAGE plpgsql
                 AS $$ BEGIN EXECUTE format('LISTEN %I', channel); END $$",
        )
        .await;
    for subscription in [
        "LISTEN rows",
        "SELECT subscribe('rows')",
        "BEGIN; SELECT subscribe('rows'); COMMIT",
        "DO 'BEGIN LISTEN rows; END'",
    ] {
        let mut listener = twins.connect().await;
        listener.execute(&format!("BEGIN; LISTEN undone; ROLLBACK; {subscription}")).await;
        for (statements, expected) in [
            ("NOTIFY undone; INSERT INTO events (k) VALUES (1)", "rows 1"),
            ("BEGIN; INSERT INTO events (k) VALUES (2); ROLLBACK; INSERT INTO events (k) VALUES (3)", "rows 3"),
            ("INSERT INTO events (k) VALUES (2)", "rows 2"),
            ("BEGIN; UPDATE t SET n = 2; NOTIFY rows, 'all'; COMMIT", "rows all"),
        ] {
            sender.execute(statements).await;
            assert_eq!(notification(&mut listener.oracle).await, expected);
            assert_eq!(notification(&mut listener.howdah).await, expected, "{subscription}");
        }
        listener.execute("UNLISTEN rows; LISTEN last").await;
        sender.execute("INSERT INTO events (k) VALUES (2); INSERT INTO events (k) VALUES (3); NOTIFY last").await;
        assert_eq!(notification(&mut listener.howdah).await, "last");
    }
    sender.howdah.execute("BEGIN; INSERT INTO events (k) SELECT generate_series(1, 8)").await;
    sender.assert_refused("COMMIT").await;

    let mut listener = twins.cluster.connect().await;
    listener.execute("LISTEN rows").await;
    twins.cluster.kill_postgres("worker-2").await;
    let ending = listener.receive_frame().await.unwrap();
    assert!(String::from_utf8_lossy(&ending).contains("FATAL"), "{ending:?}");
}
