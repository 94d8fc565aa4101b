//! A session has one process id, by which others list, cancel and terminate it.

use super::await_waiters;
use howdah_integration_tests::{Cluster, Connection, url_as};
use postgres_protocol::message::backend::Message;

pub async fn check(cluster: &Cluster) {
    let urls = cluster.coordinator_urls();
    let mut admin = Connection::open(&urls[0]).await.unwrap();
    admin
        .execute(
            "CREATE TABLE t (k int PRIMARY KEY, n int); SELECT create_distributed_table('t', 'k', shard_count => 2);
             INSERT INTO t SELECT generate_series(1, 10), 0; CREATE ROLE app LOGIN PASSWORD 'app'; GRANT ALL ON t TO app",
        )
        .await;
    let open = async |url: &str| Connection::open(&url_as(url, "app", "app")).await.unwrap();
    let (mut holder, mut waiter) = (open(&urls[1]).await, open(&urls[2]).await);
    let [own, holding, waiting] = [&admin, &holder, &waiter].map(|session| session.cancel_key().0);
    assert_eq!(holder.value("SELECT pg_backend_pid() FROM pg_advisory_lock(1)").await, holding.to_string());
    assert_eq!(admin.value("SELECT pid FROM pg_locks WHERE locktype = 'advisory'").await, holding.to_string());

    // One of these rows is in each group.
    for side in ["<", ">"] {
        let key = admin.value(&format!("SELECT min(k) FROM t WHERE hashint4(k) {side} 0")).await;
        let update = format!("UPDATE t SET n = n + 1 WHERE k = {key}");
        holder.execute(&format!("BEGIN; {update}")).await;
        let cancel = async {
            await_waiters(&mut admin, 1).await;
            let listed =
                "SELECT pid, state, wait_event_type, pg_blocking_pids(pid), host(client_addr), state_change <= now()
                          FROM pg_stat_activity WHERE usename = 'app' ORDER BY state";
            let expected = [
                format!("{waiting}|active|Lock|{{{holding}}}|127.0.0.1|t"),
                format!("{holding}|idle in transaction|Client|{{}}|127.0.0.1|t"),
            ];
            assert_eq!(admin.execute(listed).await.lines(), expected);
            let blocked = "SELECT w.pid, h.pid, w.mode FROM pg_locks w JOIN pg_locks h USING (transactionid)
                           WHERE h.granted AND NOT w.granted";
            assert_eq!(admin.execute(blocked).await.lines(), [format!("{waiting}|{holding}|ShareLock")]);
            let on_table = format!("SELECT mode FROM pg_locks WHERE relation = 't'::regclass AND pid = {holding}");
            assert_eq!(admin.execute(&on_table).await.lines(), ["RowExclusiveLock"]);
            admin.value(&format!("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE query = '{update}'")).await
        };
        let (failure, was_sent) = tokio::join!(waiter.error(&update), cancel);
        assert_eq!((&*failure.code, &*was_sent), ("57014", "t"));
        holder.execute("ROLLBACK").await;
    }

    assert_eq!(holder.error(&format!("SELECT pg_terminate_backend({own})")).await.code, "42501");
    let hidden = format!("SELECT query, state IS NULL FROM pg_stat_activity WHERE pid = {own}");
    assert_eq!(holder.execute(&hidden).await.lines(), ["<insufficient privilege>|t"]);
    holder
        .execute(&format!("DO $$ BEGIN RAISE INFO SQLSTATE 'HD010' USING MESSAGE = 'terminate {own} postgres'; END $$"))
        .await;
    assert_eq!(holder.error("SELECT pg_cancel_backend(pg_backend_pid()), pg_sleep(50)").await.code, "57014");
    assert_eq!(admin.value("SELECT pg_cancel_backend(2000000000)").await, "f");

    admin.execute("LISTEN news").await;
    holder.execute("NOTIFY news").await;
    let Message::NotificationResponse(news) = admin.receive().await.unwrap() else { panic!("no notification came") };
    assert_eq!(news.process_id(), holding);

    // As a migration does with whoever is in its way.
    holder.execute("BEGIN; UPDATE t SET n = 7").await;
    let clear = format!("DO $$ BEGIN PERFORM pg_terminate_backend({holding}, 50000); ALTER TABLE t ADD m int; END $$");
    admin.execute(&clear).await;
    assert_eq!(admin.execute("SELECT sum(n), pg_try_advisory_lock(1) FROM t").await.lines(), ["0|t"]);
    let ending = holder.try_execute("COMMIT").await.unwrap_err();
    assert!(format!("{ending:#}").contains("due to administrator command"), "{ending:#}");
    let ending = waiter.try_execute("SELECT pg_terminate_backend(pg_backend_pid())").await.unwrap_err();
    assert!(format!("{ending:#}").contains("due to administrator command"), "{ending:#}");
}
