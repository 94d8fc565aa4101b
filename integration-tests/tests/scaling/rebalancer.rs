use super::{assert_fails, assert_sound, node, succeed};
use crate::backups::without_fsync;
use howdah_client::Admin;
use howdah_client::scaling::State;
use howdah_integration_tests::load::{Load, Workload};
use howdah_integration_tests::workloads::{Bank, Business};
use howdah_integration_tests::{Cluster, Connection};
use std::sync::Arc;
use std::time::Duration;

/// The first shards are several times the size of the last.
const SKEWED: &str = "CREATE TABLE skewed (k int, filler text); \
    SELECT create_distributed_table('skewed', 'k', shard_count => 12); \
    INSERT INTO skewed SELECT n, repeat('x', 900) FROM generate_series(1, 16000) n \
    WHERE n % 16 >= 6 + hashint4(n) / 400000000";
const SIZES: &str = "SELECT sum(shard_size) FROM citus_shards GROUP BY nodeport ORDER BY 1";
const PLAN: &str = "SELECT count(*) FROM get_rebalance_table_shards_plan(rebalance_strategy := 'by_disk_size')";

async fn assert_even(session: &mut Connection, workers: usize) {
    // From PostgreSQL 16 on a load leaves spare pages, which would count in shards as small as these.
    session.execute("VACUUM FULL skewed").await;
    let sizes: Vec<f64> = session.execute(SIZES).await.lines().iter().map(|size| size.parse().unwrap()).collect();
    assert!(sizes.len() == workers && sizes[0] >= 0.9 * sizes[workers - 1], "{sizes:?}");
}

#[tokio::test]
async fn a_skewed_cluster_is_evened_out_and_drained_under_load() {
    let mut cluster = Cluster::start_with(without_fsync()).await;
    let bank = Arc::new(Bank(vec![Business::Transfer, Business::TotalByItself]));
    bank.set_up(&cluster).await;
    let (mut session, url) = (cluster.connect().await, cluster.url().to_owned());
    session.execute(SKEWED).await;
    let rows = session.value("SELECT count(*) FROM skewed").await;
    cluster.add_worker(3, &[]).await;
    assert_eq!(session.value(&format!("SELECT master_add_node({})", node(&cluster, "worker-3"))).await, "3");
    let mut load = Load::new(1);
    load.add(&cluster, bank.clone(), Duration::from_millis(40));

    // So little bandwidth that the job is still running when it is stopped.
    let plan = succeed(&url, &["rebalance", "--plan", "--by=size"]).await;
    assert!(plan.contains(&format!("Shards to move: {},", session.value(PLAN).await)), "{plan}");
    session.execute("SET howdah.rebalance_bandwidth = '1kB'; SET howdah.rebalance_parallelism = 2").await;
    let job = session.value("SELECT citus_rebalance_start('by_disk_size')").await;
    let status =
        "SELECT concat_ws(' ', job_id, state, details #> '{task_state_counts,running}') FROM citus_rebalance_status()";
    assert_eq!(session.value(status).await, format!("{job} running 2"));
    assert_eq!(session.error("SELECT citus_rebalance_start('by_disk_size')").await.code, "55000");
    assert!(succeed(&url, &["jobs"]).await.contains("running"));
    session.execute("SELECT citus_rebalance_stop(); RESET ALL").await;
    assert_eq!(session.value(status).await, format!("{job} cancelled"));
    assert_fails(&url, &["jobs", "watch", &job], "was stopped").await;

    session.execute("SELECT citus_rebalance_start('by_disk_size')").await;
    session.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; COMMIT; SELECT citus_rebalance_wait()").await;
    assert_even(&mut session, 3).await;
    assert_eq!(session.value(PLAN).await, "0");
    session.execute("SELECT rebalance_table_shards(rebalance_strategy := 'by_disk_size')").await;

    session.execute(&format!("SELECT citus_drain_node({})", node(&cluster, "worker-1"))).await;
    let admin = Admin::connect(&url).await.unwrap();
    let home = admin.status().await.unwrap().workers.remove(0);
    assert_eq!((home.standing.as_str(), home.shard_count), ("draining", 0));
    succeed(&url, &["nodes", "undrain", "worker-1"]).await;
    succeed(&url, &["nodes", "drain", "worker-2", "--parallelism=8"]).await;
    succeed(&url, &["nodes", "remove-worker", "worker-2"]).await;
    cluster.forget("worker-2");
    succeed(&url, &["rebalance"]).await;
    assert_even(&mut session, 2).await;

    // Single shards, through the commands that run the SQL functions.
    let shards = async || admin.shards(Some("skewed")).await.unwrap();
    let (first, home) = (shards().await.remove(0), cluster.process("worker-1").option("--listen"));
    let (id, (here, there)) = (first.id.to_string(), if first.worker == home { ("1", "3") } else { ("3", "1") });
    succeed(&url, &["shards", "move", &id, "--to", there]).await;
    assert_ne!(shards().await[0].worker, first.worker);
    succeed(&url, &["shards", "split", &id, "--at=-2000000000", "--to=1,3"]).await;
    let isolated = succeed(&url, &["shards", "isolate", "skewed", "15"]).await;
    assert_eq!(isolated.trim(), session.value("SELECT get_shard_id_for_distribution_column('skewed', 15)").await);
    assert_eq!(shards().await.len(), 15);
    let last = shards().await.pop().unwrap();
    let elsewhere = if last.worker == first.worker { there } else { here };
    succeed(&url, &["shards", "copy", &last.id.to_string(), "--to", elsewhere]).await;
    session.execute("CREATE TABLE later (k int); INSERT INTO later VALUES (1), (2)").await;
    succeed(&url, &["shards", "distribute", "later", "k", "--shard-count=2"]).await;
    assert_eq!(admin.shards(Some("later")).await.unwrap().len(), 2);
    assert!(admin.jobs(None).await.unwrap().iter().skip(1).all(|job| job.state() == State::Done));

    load.demand_progress(5).await;
    load.stop().await;
    for record in load.records() {
        assert!(record.violations.is_empty() && record.failed + record.unknown == 0, "{record:#?}");
    }
    assert_eq!(bank.check(&cluster).await, [""; 0]);
    assert_eq!(session.value("SELECT count(*) FROM skewed").await, rows);
    assert_sound(&url).await;
}
