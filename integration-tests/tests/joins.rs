//! Joins of tables that are not co-located, under each strategy.

use howdah_integration_tests::{Comparison, Connection, Psql, Twins, tpch};
use serde_json::Value;

pub const STRATEGIES: [&str; 4] = ["auto", "broadcast", "repartition", "gather"];
const JOIN: &str = "SELECT count(*), max(b.name || s.note) FROM sales s JOIN buyers b USING (buyer)";

macro_rules! workload {
    ($file:literal) => {
        include_str!(concat!("../workloads/", $file))
    };
}

async fn shop(twins: &Twins, sales: u32) -> Comparison {
    let mut both = twins.connect().await;
    both.execute(include_str!("joins/schema.sql")).await;
    both.execute(&include_str!("joins/load.sql").replace("{sales}", &sales.to_string())).await;
    both
}

async fn choose(both: &mut Comparison, strategy: &str) {
    both.execute(&format!("SET howdah.join_strategy = {strategy}")).await;
}

/// A line must succeed unless it says that it fails.
pub async fn compare_lines(both: &mut Comparison, strategy: &str, lines: impl Iterator<Item = &str>) {
    choose(both, strategy).await;
    let mut differences = Vec::new();
    for sql in lines.filter(|line| !line.starts_with("--")) {
        match both.compare(sql).await {
            Ok(answer) => assert_eq!(answer.error.is_some(), sql.ends_with("-- fails"), "{sql}\n{:?}", answer.error),
            Err(difference) => differences.push(difference.to_string()),
        }
    }
    assert!(differences.is_empty(), "under {strategy}:\n{}", differences.join("\n\n"));
}

/// The steps of a plan that has run, from the last to the first.
pub async fn steps(connection: &mut Connection, sql: &str) -> Vec<Value> {
    let text = connection.execute(&format!("EXPLAIN (ANALYZE, FORMAT JSON) {sql}")).await.lines().concat();
    let mut steps = vec![serde_json::from_str::<Value>(&text).unwrap()[0]["Plan"].take()];
    let mut next = 0;
    while let Some(step) = steps.get(next) {
        steps.extend(step["Plans"].as_array().cloned().unwrap_or_default());
        next += 1;
    }
    steps
}

pub fn total(steps: &[Value], figure: &str) -> u64 {
    steps.iter().filter_map(|step| step[figure].as_u64()).sum()
}

#[tokio::test]
async fn every_kind_of_join_equals_postgres_under_every_strategy() {
    let twins = Twins::start().await;
    let mut both = shop(&twins, 300).await;
    let statements = include_str!("joins/small.sql").lines().chain(include_str!("joins/large.sql").lines());
    for strategy in STRATEGIES {
        compare_lines(&mut both, strategy, statements.clone()).await;
    }

    for (strategy, joined_on, delivery) in [
        ("broadcast", "Run on shards", "to every task"),
        ("repartition", "Run on shards", "by the hash of the shard key"),
        ("gather", "Gather", "to every task"),
    ] {
        choose(&mut both, strategy).await;
        let steps = steps(&mut both.howdah, JOIN).await;
        let join = steps.iter().find(|step| step["Query"].as_str().unwrap().contains(" JOIN ")).unwrap();
        assert_eq!([&join["Node Type"], &join["Plans"][0]["Delivery"]], [joined_on, delivery], "{strategy}");
    }

    // A transaction must find its own writes, and a write can take its rows from a join.
    choose(&mut both, "repartition").await;
    for isolation in ["READ COMMITTED", "REPEATABLE READ"] {
        let insert = "INSERT INTO items SELECT sale + 100, b.name FROM sales JOIN buyers b USING (buyer)";
        let read = "SELECT i.item, b.buyer FROM items i JOIN buyers b ON b.name = i.kind";
        both.execute(&format!("BEGIN ISOLATION LEVEL {isolation}; {JOIN}; {insert}; {read}; ROLLBACK")).await;
    }

    choose(&mut both, "sideways").await;
    assert_eq!(both.howdah.error(JOIN).await.code, "22023");
}

#[tokio::test]
async fn large_inputs_are_reduced_and_go_from_worker_to_worker() {
    const SALES: u64 = 40_000;
    let twins = Twins::start().await;
    let mut both = shop(&twins, SALES as u32).await;
    for strategy in ["auto", "broadcast", "repartition"] {
        compare_lines(&mut both, strategy, include_str!("joins/large.sql").lines()).await;
    }
    let by_note = "SELECT max(a.sale - b.sale) FROM sales a JOIN sales b USING (note)";
    assert!(total(&steps(&mut both.howdah, by_note).await, "Bytes Sent Directly") > 0);

    choose(&mut both, "auto").await;
    for (most_rows, sql) in [
        // The smaller side moves, after its filter.
        (50, "SELECT sum(l.price * i.weight) FROM lines l JOIN items i USING (item) WHERE i.kind = 'kind 1'"),
        // The rows of an outer join's inner side are cut down by the other side's keys.
        (1000, "SELECT b.name, s.note FROM buyers b LEFT JOIN sales s USING (buyer) WHERE b.credit = 5"),
        // They are counted before they move.
        (500, "SELECT i.item, count(l.sale) FROM items i LEFT JOIN lines l USING (item) GROUP BY 1"),
        (500, "SELECT item, (SELECT avg(price) FROM lines l WHERE l.item = i.item) FROM items i"),
        // A test for existence needs each key once.
        (500, "SELECT item FROM items i WHERE NOT EXISTS (SELECT * FROM lines l WHERE l.item = i.item)"),
    ] {
        both.execute(sql).await;
        let steps = steps(&mut both.howdah, sql).await;
        assert!((1..=most_rows).contains(&total(&steps, "Rows Moved")), "{sql}\n{:#}", steps[0]);
    }
}

#[tokio::test]
async fn tpch_equals_postgres() {
    const SCALE: f64 = 0.01;
    let twins = Twins::start().await;
    let mut both = twins.connect().await;
    both.execute(concat!("SET citus.shard_count = 6;", workload!("tpch/schema.sql"))).await;
    both.execute(workload!("tpch/distribute.sql")).await;
    let folder = tempfile::tempdir().unwrap();
    let load = tpch::generate(SCALE, folder.path()).unwrap() + workload!("tpch/after_load.sql");
    assert_eq!(Psql::output(twins.cluster.url(), &load).await, Psql::output(twins.oracle.url(), &load).await);
    for strategy in ["auto", "repartition"] {
        compare_lines(&mut both, strategy, tpch::queries(SCALE).iter().map(String::as_str)).await;
    }
}
