//! What code, tools and other sessions see of a cluster is what they would see of one server.

mod loads;
mod locks;
mod processes;

pub use loads::Raw;

use crate::logic::run_script;
use howdah_integration_tests::{Cluster, ClusterOptions, Connection, Protocol, Twins, eventually, url_of_database};

#[tokio::test]
async fn code_sees_one_server() {
    let twins = Twins::start().await;
    let mut differences = run_script(&twins, "catalogs", include_str!("catalogs.sql"), Protocol::Simple).await;
    differences.extend(run_script(&twins, "code", include_str!("code.sql"), Protocol::Extended).await);
    differences.extend(run_script(&twins, "triggers", include_str!("triggers.sql"), Protocol::Simple).await);
    differences.extend(run_script(&twins, "reaches", include_str!("reaches.sql"), Protocol::Extended).await);
    let mut databases = vec!["catalogs", "code", "triggers"];
    if twins.oracle.connect().await.value("SELECT current_setting('server_version_num')::int >= 180000").await == "t" {
        differences.extend(run_script(&twins, "newest", include_str!("newest.sql"), Protocol::Simple).await);
        databases.push("newest");
    }
    assert!(differences.is_empty(), "{}", differences.join("\n\n"));
    for name in databases {
        crate::check::assert_sound(&url_of_database(twins.cluster.url(), name)).await;
    }
    a_statement_that_is_run_again_sends_its_notices_once(&twins).await;
    loads::check(&twins).await;
    for url in [twins.cluster.url(), twins.oracle.url()] {
        modes_show_and_take_no_snapshot(&url_of_database(url, "reaches")).await;
    }
}

async fn modes_show_and_take_no_snapshot(url: &str) {
    let (mut reader, mut writer) = (Connection::open(url).await.unwrap(), Connection::open(url).await.unwrap());
    reader.execute("SET synchronous_commit = off").await;
    assert!(reader.execute("SHOW ALL").await.lines().iter().any(|line| line.starts_with("synchronous_commit|off|")));
    reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SET CONSTRAINTS once DEFERRED; SAVEPOINT s").await;
    writer.execute("UPDATE orders SET pg_type = 'later'").await;
    assert_eq!(reader.value("SELECT DISTINCT pg_type FROM orders").await, "later");
}

async fn a_statement_that_is_run_again_sends_its_notices_once(twins: &Twins) {
    let mut both = twins.connect().await;
    both.execute(
        "CREATE TABLE tickets (k int, n bigint); CREATE SEQUENCE numbers;
         SELECT create_distributed_table('tickets', 'k', shard_count => 2);
         CREATE FUNCTION number() RETURNS trigger LANGUAGE plpgsql AS
             $$ BEGIN RAISE NOTICE '% %', NEW.k, repeat('.', 1000); NEW.n := nextval('numbers'); RETURN NEW; END $$;
         CREATE TRIGGER numbers BEFORE INSERT ON tickets FOR EACH ROW EXECUTE FUNCTION number()",
    )
    .await;
    let insert = "INSERT INTO tickets SELECT generate_series(1, 200)";
    let [mut ours, mut theirs] = [both.howdah.execute(insert).await.notices, both.oracle.execute(insert).await.notices];
    ours.sort();
    theirs.sort();
    assert!(ours == theirs, "{} notices came, and PostgreSQL sends {}", ours.len(), theirs.len());
}

#[tokio::test]
async fn sessions_meet_as_on_one_server() {
    let cluster = Cluster::start_with(ClusterOptions { coordinators: 3, ..ClusterOptions::default() }).await;
    processes::check(&cluster).await;
    locks::check(&cluster).await;

    let mut session = cluster.connect().await;
    session.execute("ALTER SYSTEM SET temp_buffers = '9MB'").await;
    session.execute("SELECT pg_reload_conf()").await;
    eventually("every group has the setting", async || {
        let values = session
            .value("SELECT array_agg(DISTINCT current_setting('temp_buffers' || left(k::text, 0))) FROM t")
            .await;
        anyhow::ensure!(values == "{9MB}", "they have {values}");
        Ok(())
    })
    .await;
}

/// Waits until so many sessions wait for locks.
async fn await_waiters(observer: &mut Connection, count: usize) {
    eventually("the sessions wait", async || {
        let waiting = observer.value("SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'").await;
        anyhow::ensure!(waiting == count.to_string(), "{waiting} wait");
        Ok(())
    })
    .await;
}
