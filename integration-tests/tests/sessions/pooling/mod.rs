//! Features that PostgreSQL ties to a connection, in sessions that share pooled ones.

use howdah_common::frame::backend;
use howdah_integration_tests::{ClusterOptions, Comparison, Connection, Protocol, Twins};
use std::time::Duration;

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
                 AS $$ BEGIN EXECUTE format('NOTIFY %I, %L', 'rows', NEW.k); RETURN NEW; END $$;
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

#[tokio::test]
async fn sessions_keep_their_state_when_connections_run_short() {
    const SESSIONS: usize = 60;
    let twins =
        start(ClusterOptions { pg_settings: vec!["max_connections=40".into()], ..ClusterOptions::default() }).await;
    let mut keeper = twins.cluster.connect().await;
    keeper.execute("CREATE TEMP TABLE kept AS SELECT 1 AS one; SELECT pg_advisory_lock(7)").await;

    let mut sessions = Vec::new();
    for key in 0..SESSIONS {
        let mut session = twins.cluster.connect().await;
        let id = session.value(&format!("INSERT INTO events (k) VALUES ({key}) RETURNING id")).await;
        let other = session.value("SELECT setval('events_other_seq', nextval('events_other_seq') + 1000)").await;
        sessions.push((session, id, other));
    }
    let crowd = sessions.iter_mut().enumerate().map(async |(number, (session, id, other))| {
        for round in 0..3 {
            let drawn = session.value("SELECT concat_ws(' ', currval('events_id_seq'), pg_catalog.lastval())").await;
            assert_eq!(drawn, format!("{id} {other}"));
            session.execute(&format!("SELECT set_config('app.tenant', '{number} {round}', false)")).await;
            session.execute(&format!("BEGIN; SET LOCAL app.tenant = ''; SET app.round = {round}; COMMIT")).await;
            let read = "SELECT current_setting('app.tenant') || current_setting('app.round') FROM t WHERE k = 2";
            assert_eq!(session.value(read).await, format!("{number} {round}{round}"));
        }
    });
    let keep = async {
        for _ in 0..20 {
            assert_eq!(keeper.value("SELECT one FROM kept").await, "1");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::join!(futures::future::join_all(crowd), keep);
    assert_eq!(keeper.value("SELECT pg_advisory_unlock(7)").await, "t");

    for (session, ..) in &mut sessions {
        let id = session.value("SELECT nextval('events_id_seq')").await;
        assert_eq!(session.value("SELECT lastval()").await, id);
    }
    let (first, ..) = &mut sessions[0];
    assert!(first.ask("DO 'BEGIN PERFORM lastval(); END'", Protocol::Simple).await.unwrap().is_refusal());
    first.execute("SELECT lastval(); DISCARD SEQUENCES").await;
    for session in [first, &mut twins.cluster.connect().await] {
        assert_eq!(session.error("SELECT lastval()").await.code, "55000");
        assert_eq!(session.error("SELECT currval('events_id_seq')").await.code, "55000");
    }

    // A function calls PostgreSQL's own, so from here on a session that has drawn keeps its connection.
    let mut drawer = twins.cluster.connect().await;
    drawer.execute("CREATE FUNCTION newest() RETURNS bigint LANGUAGE sql AS 'SELECT lastval()'").await;
    let id = drawer.value("SELECT nextval('events_id_seq')").await;
    sessions.clear();
    for _ in 0..SESSIONS {
        let mut session = twins.cluster.connect().await;
        session.execute("SET app.tenant = 'a'").await;
        sessions.push((session, String::new(), String::new()));
    }
    assert_eq!(drawer.value("SELECT newest()").await, id);
}
