use super::{assert_fails, succeed};
use crate::backups::without_fsync;
use anyhow::ensure;
use howdah_client::Admin;
use howdah_common::process;
use howdah_integration_tests::load::{Load, Workload};
use howdah_integration_tests::workloads::{Bank, Business};
use howdah_integration_tests::{Cluster, Connection, eventually};
use std::sync::Arc;
use std::time::Duration;

fn url(cluster: &Cluster, id: u64) -> String {
    cluster.process(&format!("coordinator-{id}")).sql_url.clone().unwrap()
}

async fn members(url: &str) -> Vec<u64> {
    let status = Admin::connect(url).await.unwrap().status().await.unwrap();
    status.coordinators.iter().map(|coordinator| coordinator.id).collect()
}

#[tokio::test]
async fn every_coordinator_is_replaced_under_load() {
    let mut cluster = Cluster::start_with(without_fsync()).await;
    let (first, bank) = (url(&cluster, 1), Arc::new(Bank(vec![Business::Transfer, Business::TotalByItself])));
    bank.set_up(&cluster).await;
    let mut addresses = Vec::new();
    for id in 2..=4 {
        addresses.push(cluster.add_coordinator(id).await);
    }
    assert_fails(&first, &["nodes", "remove-coordinator", "1"], "1 to 7 coordinators, not 0").await;
    assert_fails(&first, &["nodes", "remove-coordinator", "2"], "there is no coordinator 2").await;
    assert_fails(&first, &["nodes", "add-coordinator", "5", &addresses[0]], "cannot reach coordinator 5").await;
    succeed(&first, &["nodes", "add-coordinator", "2", &addresses[0]]).await;
    let second = url(&cluster, 2);
    succeed(&second, &["nodes", "add-coordinator", "3", &addresses[1]]).await;
    assert_eq!(members(&second).await, [1, 2, 3]);

    // Sessions have distinct ids, by which any coordinator finds them.
    let (mut one, other) = (cluster.connect().await, Connection::open(&url(&cluster, 3)).await.unwrap());
    let sql = format!("SELECT nodeid FROM citus_stat_activity WHERE global_pid = {}", other.cancel_key().0);
    assert_eq!(one.value(&sql).await, "3");

    // One that is dead is replaced, and then the leader removes itself.
    cluster.kill("coordinator-3").await;
    cluster.forget("coordinator-3");
    assert_fails(&second, &["nodes", "remove-coordinator", "1"], "no quorum").await;
    succeed(&second, &["nodes", "add-coordinator", "4", &addresses[2], "--replaces", "3"]).await;
    assert_fails(&second, &["nodes", "add-coordinator", "3", &addresses[1]], "cannot be used again").await;
    let founder = cluster.process("coordinator-1").pid();
    cluster.forget("coordinator-1");
    let mut load = Load::new(1);
    load.add(&cluster, bank.clone(), Duration::from_millis(40));
    one.execute("BEGIN; CREATE TEMP TABLE nothing (); SELECT count(*) FROM accounts").await;
    succeed(&first, &["nodes", "remove-coordinator", "1"]).await;
    one.execute("COMMIT").await;
    eventually("it has stopped", async || {
        ensure!(!process::is_running(founder), "it still runs");
        Ok(())
    })
    .await;
    load.demand_progress(5).await;
    load.stop().await;
    for record in load.records() {
        assert!(record.violations.is_empty() && record.failed + record.unknown == 0, "{record:#?}");
    }

    // No daemon's flags name a coordinator that is left, but for itself.
    cluster.kill_daemons_and_postgres().await;
    cluster.restart_the_dead().await;
    let mut session = eventually("logins work", async || Connection::open(&second).await).await;
    session.execute("ALTER TABLE accounts ADD note text; UPDATE accounts SET note = 'still here'").await;
    assert_eq!(members(&url(&cluster, 4)).await, [2, 4]);
}
