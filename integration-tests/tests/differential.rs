//! Every case in `cases/`, on clusters of several shapes and through both protocols, against one PostgreSQL.
//!
//! `HOWDAH_CASE=text` runs only the cases whose `file.sql: comment` contains the text.

use howdah_integration_tests::{ClusterOptions, Comparison, Protocol, Twins, cases};

#[derive(Clone, Copy)]
struct Shape {
    workers: u32,
    coordinators: u32,
    shards: u32,
    /// The tables already have their rows when they are distributed.
    load_first: bool,
}

#[tokio::test]
async fn default_cluster() {
    check(Shape { workers: 2, coordinators: 1, shards: 32, load_first: false }).await;
}

#[tokio::test]
async fn one_worker_and_one_shard() {
    check(Shape { workers: 1, coordinators: 1, shards: 1, load_first: false }).await;
}

#[tokio::test]
async fn more_workers_than_shards() {
    check(Shape { workers: 3, coordinators: 1, shards: 2, load_first: false }).await;
}

#[tokio::test]
async fn three_coordinators_and_tables_distributed_with_their_rows() {
    check(Shape { workers: 3, coordinators: 3, shards: 5, load_first: true }).await;
}

#[test]
fn every_refused_case_exists() {
    let cases = cases::all();
    for name in cases::refused() {
        assert_eq!(cases.iter().filter(|case| case.name == name).count(), 1, "refused.txt lists {name:?}");
    }
}

async fn check(shape: Shape) {
    let filter = std::env::var("HOWDAH_CASE").unwrap_or_default();
    let chosen: Vec<_> = cases::all().into_iter().filter(|case| case.name.contains(&filter)).collect();
    assert!(!chosen.is_empty(), "no case's name contains {filter:?}");
    let refused = cases::refused();
    let mut twins = set_up(shape).await;
    let mut failures = Vec::new();

    for (index, case) in chosen.iter().enumerate() {
        for protocol in [Protocol::Simple, Protocol::Extended] {
            let urls = twins.cluster.coordinator_urls();
            let mut both = Comparison::open(&urls[index % urls.len()], twins.oracle.url(), protocol).await;
            both.execute(&format!("SET citus.shard_count = {}", shape.shards)).await;
            let outcome = case.run(both).await;
            if outcome.is_err() && case.autocommit {
                // The two sides may now hold different data.
                twins = set_up(shape).await;
            }
            let complaint = match (outcome, refused.contains(&case.name)) {
                (Ok(()), false) => continue,
                (Ok(()), true) => "matches now: take it out of refused.txt".to_owned(),
                (Err(difference), true) if difference.refused => continue,
                (Err(difference), false) if difference.refused => {
                    format!("is refused, but not in refused.txt\n{difference}")
                }
                (Err(difference), _) => format!("gets a wrong answer\n{difference}"),
            };
            failures.push(format!("== {} ({protocol:?}) {complaint}", case.name));
            break;
        }
    }
    assert!(failures.is_empty(), "{} of {} cases failed\n\n{}\n", failures.len(), chosen.len(), failures.join("\n\n"));
}

async fn set_up(shape: Shape) -> Twins {
    let options = ClusterOptions { workers: shape.workers, coordinators: shape.coordinators, ..Default::default() };
    let twins = Twins::start_with(options).await;
    let mut both = twins.connect().await;
    both.execute(&format!("SET citus.shard_count = {}", shape.shards)).await;
    let steps = if shape.load_first { ["load.sql", "distribute.sql"] } else { ["distribute.sql", "load.sql"] };
    for file in ["schema.sql"].into_iter().chain(steps) {
        both.execute(&cases::read(file)).await;
    }
    twins
}
