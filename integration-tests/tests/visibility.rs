//! Transfers and totals on three coordinators, with no pause: no total is wrong and nobody starves.
//!
//! Each commit takes a while, so a reader hardly ever finds a worker with none under way.

use howdah_integration_tests::Cluster;
use howdah_integration_tests::faults::{slow_commits, summary};
use howdah_integration_tests::load::{Load, Workload};
use howdah_integration_tests::workloads::{Bank, Business, ListAppend};
use std::sync::Arc;
use std::time::Duration;

const COMMIT_DELAY: Duration = Duration::from_millis(20);
const READERS: [Business; 3] =
    [Business::TotalByItself, Business::TotalsInReadCommitted, Business::TotalInRepeatableRead];
/// What each client must do while all the others go on.
const LEAST_SUCCESSES: u64 = 40;
const STARVED: Duration = Duration::from_secs(10);

async fn run_bank(cluster: &Cluster) -> Load {
    Bank::default().set_up(cluster).await;
    let mut load = Load::new(1);
    for business in [Business::Transfer; 2].into_iter().chain(READERS) {
        load.add(cluster, Arc::new(Bank(vec![business])), Duration::ZERO);
    }
    load.demand_progress(LEAST_SUCCESSES).await;
    load.stop().await;
    eprintln!("{}", summary(load.records()));
    load
}

/// Returns the anomalies.
async fn run_lists(cluster: &Cluster) -> Vec<String> {
    let (lists, mut load) = (Arc::new(ListAppend::default()), Load::new(1));
    lists.set_up(cluster).await;
    load.add(cluster, lists.clone(), Duration::ZERO);
    load.demand_progress(2 * LEAST_SUCCESSES).await;
    load.stop().await;
    [load.violations(), lists.check(cluster).await].concat()
}

#[tokio::test]
async fn no_total_is_wrong_and_nobody_starves() {
    let cluster = Cluster::start_with(slow_commits(COMMIT_DELAY, "")).await;
    for record in run_bank(&cluster).await.records() {
        assert!(record.violations.is_empty() && record.failed + record.unknown == 0, "{record:#?}");
        assert!(record.longest < STARVED, "{record:#?}");
    }
    assert_eq!(Bank::default().check(&cluster).await, [""; 0]);
    assert_eq!(run_lists(&cluster).await, [""; 0]);
}

/// The workers take their snapshots without regard to the agreed stamp. Nothing is lost, so only readers can tell.
#[tokio::test]
async fn planted_torn_cuts_are_caught() {
    let cluster = Cluster::start_with(slow_commits(COMMIT_DELAY, "planted-torn-cut=return")).await;
    let violations = run_bank(&cluster).await.violations();
    assert!(violations.iter().any(|it| it.starts_with("wrong total")), "{violations:#?}");
    assert_eq!(Bank::default().check(&cluster).await, [""; 0]);
    let anomalies = run_lists(&cluster).await;
    assert!(anomalies.iter().any(|it| it.starts_with("fractured")), "{anomalies:#?}");
}
