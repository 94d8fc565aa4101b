//! Shards move, split and are copied while they are written, and every answer stays one PostgreSQL's.

mod replicas;

use crate::check::assert_sound;
use anyhow::{Context, ensure};
use howdah_integration_tests::faults::await_tidiness;
use howdah_integration_tests::load::{Load, Workload};
use howdah_integration_tests::workloads::{Bank, Business, Moves};
use howdah_integration_tests::{Answer, Cluster, ClusterOptions, Comparison, Connection, Protocol, Twins, eventually};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use tokio::task::JoinHandle;

/// The arguments by which the functions name the shard of a key, its worker and another.
async fn arguments(session: &mut Connection, table: &str, key: i32) -> String {
    let sql = format!(
        "SELECT format('%s, %L, %s, %L, %s', shardid, s.nodename, s.nodeport, n.nodename, n.nodeport)
         FROM pg_dist_shard_placement s, pg_dist_node n
         WHERE shardid = get_shard_id_for_distribution_column('{table}', {key}) AND n.nodeport <> s.nodeport LIMIT 1"
    );
    session.value(&sql).await
}

pub async fn in_background(cluster: &Cluster, sql: String) -> JoinHandle<Answer> {
    let mut session = cluster.connect().await;
    tokio::spawn(async move { session.execute(&sql).await })
}

pub async fn await_loaded_replicas(cluster: &Cluster, job: &JoinHandle<Answer>, count: usize) {
    let mut behind = Vec::new();
    for worker in cluster.primaries().await {
        behind.push(cluster.await_postgres(&worker).await);
    }
    eventually("the replicas have their snapshots", async || {
        assert!(!job.is_finished(), "the job has ended");
        let mut loaded = 0;
        for worker in &mut behind {
            loaded += worker.try_execute("SELECT FROM howdah.replicas WHERE position > 0").await?.rows.len();
        }
        ensure!(loaded == count, "{loaded} have");
        Ok(())
    })
    .await;
}

/// An open transaction keeps the job from cutting over, so that the writes reach its copies as logical changes. That
/// transaction then writes too.
async fn write_during(twins: &Twins, both: &mut Comparison, round: u32, call: String, replicas: usize) -> Answer {
    let mut holder = twins.connect().await;
    holder.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM ranks").await;
    let job = in_background(&twins.cluster, call).await;
    await_loaded_replicas(&twins.cluster, &job, replicas).await;
    both.execute(&include_str!("writes.sql").replace("{n}", &round.to_string())).await;
    holder
        .execute(&format!("TABLE ranks; INSERT INTO ranks SELECT k, -{round} FROM generate_series(100, 120) k"))
        .await;
    assert!(!job.is_finished());
    holder.execute("COMMIT").await;
    let answer = job.await.unwrap();
    both.assert_same(include_str!("reads.sql")).await;
    answer
}

#[tokio::test]
async fn every_kind_of_table_keeps_its_rows_and_rules() {
    let twins = Twins::start().await;
    let (mut both, mut admin) = (twins.connect().await, twins.cluster.connect().await);
    for line in include_str!("schema.sql").lines() {
        match line.starts_with("SELECT create_") {
            true => drop(admin.execute(line).await),
            false => both.execute(line).await,
        }
    }
    for round in [1, 2] {
        let before = arguments(&mut admin, "tenants", 2).await;
        write_during(&twins, &mut both, round, format!("SELECT citus_move_shard_placement({before})"), 1).await;
        let after = arguments(&mut admin, "tenants", 2).await;
        assert!(after != before && after.split(',').next() == before.split(',').next(), "{before} and {after}");
    }

    let split = "SELECT citus_split_shard_by_split_points(shardid, '{-1500000000,-700000000}', '{1,2,2}')
                 FROM pg_dist_shard WHERE logicalrelid = 'tenants'::regclass AND shardminvalue::int < 0";
    write_during(&twins, &mut both, 3, split.into(), 2).await;
    let isolate = "SELECT isolate_tenant_to_new_shard('orders', 3, 'CASCADE')";
    let isolated = write_during(&twins, &mut both, 4, isolate.into(), 1).await.lines();
    assert_eq!(admin.execute("SELECT get_shard_id_for_distribution_column('orders', 3)").await.lines(), isolated);
    assert_eq!(admin.execute(isolate).await.lines(), isolated);
    let shards = "SELECT count(*), count(*) FILTER (WHERE shardminvalue = shardmaxvalue) FROM pg_dist_shard
                  WHERE logicalrelid = 'visits_late'::regclass";
    assert_eq!(admin.execute(shards).await.lines(), ["6|1"]);

    let distribute = "SELECT create_distributed_table_concurrently('latecomers', 'tenant', colocate_with => 'tenants')";
    write_during(&twins, &mut both, 5, distribute.into(), 2).await;
    assert_eq!(admin.value("SELECT shard_count FROM citus_tables WHERE table_name::text = 'latecomers'").await, "6");
    both.assert_same("INSERT INTO latecomers VALUES (0, 0, 'name 50'); SELECT count(*) FROM pg_publication").await;
    await_tidiness(&twins.cluster).await;
    assert_sound(twins.cluster.url()).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn clients_of_every_coordinator_see_no_error() {
    let scratch = tempfile::tempdir().unwrap();
    let trap = scratch.path().join("trap");
    let failpoint = format!("coordinator-cut-over-before-commit=return({})", trap.display());
    let environment = vec![("FAILPOINTS".into(), failpoint)];
    let cluster =
        Cluster::start_with(ClusterOptions { workers: 3, coordinators: 3, environment, ..Default::default() }).await;
    // None of these conflicts with another in a way that fails.
    let business =
        vec![Business::Transfer, Business::Transfer, Business::TotalByItself, Business::TotalInRepeatableRead];
    let (bank, moves) = (Arc::new(Bank(business)), Arc::new(Moves));
    bank.set_up(&cluster).await;
    let (mut clients, mut movers) = (Load::new(1), Load::new(2));
    clients.add(&cluster, bank.clone(), Duration::from_millis(20));
    movers.add(&cluster, moves, Duration::ZERO);
    movers.demand_progress(2).await;
    movers.stop().await;
    clients.stop().await;
    let errors = clients.records().into_iter().flat_map(|record| record.errors.into_keys());
    assert_eq!(errors.collect::<Vec<_>>(), [""; 0]);
    assert_eq!([clients.violations(), movers.violations(), bank.check(&cluster).await].concat(), [""; 0]);
    a_missed_pause_gives_no_wrong_error(&cluster, &trap).await;
    await_tidiness(&cluster).await;
}

/// Two reads wait for the cut-over's lock, and then find the shard gone.
async fn a_missed_pause_gives_no_wrong_error(cluster: &Cluster, trap: &Path) {
    let (present, absent) = (["coordinator-1", "coordinator-2"], "coordinator-3");
    let open = async |name| Connection::open(cluster.process(name).sql_url.as_ref().unwrap()).await.unwrap();
    let (mut mover, mut alone, mut in_block) = (open(present[0]).await, open(absent).await, open(absent).await);
    let read = "SELECT count(*) FROM accounts WHERE id = 1";
    alone.execute(read).await;
    in_block.execute("BEGIN").await;
    let call = format!("SELECT citus_move_shard_placement({})", arguments(&mut mover, "accounts", 1).await);

    let mut behind = Vec::new();
    for worker in cluster.worker_names() {
        behind.push(cluster.await_postgres(&worker).await);
    }

    std::fs::write(trap, present.map(|name| cluster.process(name).pid.to_string()).join("\n")).unwrap();
    cluster.pause(absent);
    let moving = tokio::spawn(async move { mover.execute(&call).await });
    let find_leader = async || present.into_iter().find(|name| cluster.is_paused(name)).context("none has stopped");
    let leader = eventually("the cut-over is about to commit", find_leader).await;
    cluster.resume(absent);
    let commit = async {
        eventually("both reads wait", async || {
            let mut waiting = 0;
            for worker in &mut behind {
                let sql = "SELECT FROM pg_stat_activity WHERE wait_event = 'relation' AND query LIKE 'SELECT count%'";
                waiting += worker.try_execute(sql).await?.rows.len();
            }
            ensure!(waiting == 2, "{waiting} do");
            Ok(())
        })
        .await;
        cluster.resume(leader);
    };
    let (count, failure, ()) = tokio::join!(alone.value(read), in_block.error(read), commit);
    assert_eq!((&*count, &*failure.code), ("1", "40001"));
    moving.await.unwrap();
}

#[tokio::test]
async fn a_move_outlasts_ddl_and_refuses_what_it_cannot_do() {
    let cluster = Cluster::start().await;
    let (mut session, mut holder) = (cluster.connect().await, cluster.connect().await);
    session
        .execute(
            "CREATE ROLE stranger; CREATE TYPE mood AS ENUM ('calm'); CREATE TABLE t (k int, m mood);
             CREATE TABLE shared (k int); SELECT create_reference_table('shared');
             SELECT create_distributed_table('t', 'k', shard_count => 2); INSERT INTO t SELECT generate_series(1, 50)",
        )
        .await;
    let arguments = arguments(&mut session, "t", 1).await;
    let (shard, call) =
        (arguments.split(',').next().unwrap(), format!("SELECT citus_move_shard_placement({arguments})"));

    // A table that joins the co-location in the middle must come along, and the copy must block no DROP.
    holder.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; TABLE shared").await;
    let job = in_background(&cluster, call.clone()).await;
    await_loaded_replicas(&cluster, &job, 1).await;
    assert_eq!(session.error(&call).await.message, "another job is already moving these rows");
    for ddl in [
        "ALTER TABLE t DROP m; DROP TYPE mood",
        "TRUNCATE t; INSERT INTO t SELECT generate_series(1, 70)",
        "CREATE TABLE u AS TABLE t; SELECT create_distributed_table('u', 'k', colocate_with => 't')",
    ] {
        session.execute(ddl).await;
        await_loaded_replicas(&cluster, &job, 1).await;
        session.execute("UPDATE t SET k = k").await;
    }
    // Now it is the move's turn.
    session.execute("SET lock_timeout = '100ms'").await;
    eventually("DDL waits for the move", async || {
        let answer = session.ask("DROP TABLE IF EXISTS missing", Protocol::Simple).await?;
        ensure!(answer.error.is_some_and(|error| error.code == "55P03"));
        Ok(())
    })
    .await;
    session.execute("RESET lock_timeout").await;
    cluster.connect().await.execute("CREATE TEMP TABLE own (k int); TRUNCATE own").await;
    let ddl = in_background(&cluster, "ALTER TABLE t ADD later int".into()).await;
    holder.execute("COMMIT").await;
    job.await.unwrap();
    ddl.await.unwrap();
    assert_eq!(session.value("SELECT count(*) FROM t JOIN u USING (k)").await, "70");

    for (sql, code) in [
        (call.clone(), "22023"),
        (format!("SET LOCAL ROLE stranger; {call}"), "42501"),
        (format!("SELECT citus_move_shard_placement({shard}, 'nowhere', 1, 'nowhere', 2)"), "22023"),
        (format!("SELECT citus_move_shard_placement({shard}, NULL, 1, 'nowhere', 2)"), "22004"),
        (format!("SELECT citus_move_shard_placement({arguments}, 'by post')"), "22023"),
        ("SELECT citus_move_shard_placement(7, 'nowhere', 1, 'nowhere', 2)".into(), "22023"),
        (format!("SELECT citus_split_shard_by_split_points({shard}, '{{2147483647}}', '{{1,2}}')"), "22023"),
        (format!("SELECT citus_split_shard_by_split_points({shard}, '{{-5}}', '{{1}}')"), "22023"),
        ("SELECT isolate_tenant_to_new_shard('t', 1)".into(), "22023"),
        ("SELECT isolate_tenant_to_new_shard('shared', 1)".into(), "22023"),
        ("BEGIN; SELECT isolate_tenant_to_new_shard('t', '1', 'CASCADE')".into(), "25001"),
    ] {
        assert_eq!(session.error(&sql).await.code, code, "{sql}");
    }

    // A cancel stops the job, and nothing of it is left.
    holder.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; TABLE shared").await;
    session.execute("ROLLBACK; SET statement_timeout = '1s'").await;
    assert_eq!(session.error("SELECT isolate_tenant_to_new_shard('t', 1, 'CASCADE')").await.code, "57014");
    holder.execute("COMMIT").await;
    await_tidiness(&cluster).await;
    assert_eq!(holder.value("SELECT shard_count FROM citus_tables WHERE table_name::text = 't'").await, "2");
    assert_sound(cluster.url()).await;
}

#[tokio::test]
async fn a_copy_that_differs_never_takes_over_and_every_layout_moves() {
    let cluster = Cluster::start().await;
    let mut session = cluster.connect().await;
    session
        .execute(
            "SET howdah.max_shard_size = '16kB';
             CREATE TABLE ranged (k int, v int UNIQUE); CREATE TABLE appended (LIKE ranged INCLUDING ALL);
             CREATE TABLE single (LIKE ranged INCLUDING ALL); SELECT create_distributed_table('single', NULL);
             SELECT create_distributed_table('ranged', 'k', 'range', split_points => '{300,600}'::int[]);
             SELECT create_distributed_table('appended', 'k', 'append')",
        )
        .await;
    for table in ["ranged", "appended", "single"] {
        for start in [1, 301, 601] {
            session
                .execute(&format!("INSERT INTO {table} SELECT n, n FROM generate_series({start}, {start} + 299) n"))
                .await;
        }
        let all = format!(
            "SELECT citus_move_shard_placement(shardid, s.nodename, s.nodeport, n.nodename, n.nodeport)
             FROM citus_shards s JOIN pg_dist_node n ON n.nodeport <> s.nodeport WHERE table_name::text = '{table}'"
        );
        for statement in ["SELECT", &all] {
            session.execute(statement).await;
            let again =
                format!("INSERT INTO {table} SELECT -n, n FROM generate_series(1, 900) n ON CONFLICT DO NOTHING");
            assert_eq!(session.execute(&again).await.tags, ["INSERT 0 0"], "{table}");
        }
    }
    await_tidiness(&cluster).await;
    assert_sound(cluster.url()).await;

    // Each row that is computed again gets another value.
    session
        .execute(
            "CREATE FUNCTION fickle() RETURNS text LANGUAGE sql IMMUTABLE AS 'SELECT current_setting(''application_name'')';
             ALTER TABLE single ADD mark text GENERATED ALWAYS AS (fickle()) STORED",
        )
        .await;
    let before = arguments(&mut session, "single", 0).await;
    let failure = session.error(&format!("SELECT citus_move_shard_placement({before})")).await;
    assert!(failure.message.ends_with("table public.single does not have the checksum of its source"), "{failure}");
    assert_eq!(arguments(&mut session, "single", 0).await, before);
    await_tidiness(&cluster).await;
}
