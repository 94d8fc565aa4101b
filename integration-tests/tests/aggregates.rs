//! Aggregates and windows that are split between the shards and later steps.

use crate::joins::{compare_lines, steps, total};
use howdah_integration_tests::{Comparison, Twins};

async fn readings(twins: &Twins, rows: u32) -> Comparison {
    let mut both = twins.connect().await;
    both.execute(&format!(
        "CREATE TABLE readings (id int, site text, kind int2, small int, large int8, exact numeric, rough float4,
                                fine float8, span interval, wild numeric, token uuid);
         SELECT create_distributed_table('readings', 'id', shard_count => 6);
         INSERT INTO readings
         SELECT n, 'site ' || nullif(n % 7, 3), n % 3, nullif(n * 7919 % 1009, 5), n::int8 * 1000000007 % 99991 * 9e12,
                round(n % 89 / 7.0, n % 4), n % 13 / 4.0, sqrt(n), n % 50 * interval '37 minutes',
                CASE n WHEN 1 THEN 'NaN' WHEN 2 THEN 'Infinity' ELSE 1.50 END, md5(n::text)::uuid
         FROM generate_series(1, {rows}) n;
         ANALYZE readings"
    ))
    .await;
    both
}

#[tokio::test]
async fn they_equal_postgres_and_are_not_gathered() {
    let twins = Twins::start().await;
    let mut both = readings(&twins, 3000).await;
    let statements = || include_str!("aggregates.sql").lines().filter(|line| !line.starts_with("--"));
    for strategy in ["auto", "repartition"] {
        compare_lines(&mut both, strategy, statements()).await;
    }
    // Without ORDER BY, the rows still come in their window's order.
    let numbered = both.howdah.execute("SELECT row_number() OVER (ORDER BY site) FROM readings").await.lines();
    assert!(numbered.into_iter().eq((1..=3000).map(|place| place.to_string())));
    for sql in statements().filter(|sql| !sql.ends_with("-- gathered") && !sql.ends_with("-- fails")) {
        let steps = steps(&mut both.howdah, sql).await;
        let last = steps.iter().find(|step| step["Node Type"] == "Gather");
        let gathered = last.map_or(0, |step| total(step["Plans"].as_array().unwrap(), "Rows Moved"));
        assert!(gathered < 1000, "{sql}\n{:#}", steps[0]);
    }
}

#[tokio::test]
async fn many_groups_are_divided_without_being_told() {
    let twins = Twins::start().await;
    let mut both = readings(&twins, 150_000).await;
    for sql in [
        "SELECT token, count(*) FROM readings GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 3",
        "SELECT count(DISTINCT token), max(fine) FROM readings",
        "SELECT max(place) FROM (SELECT rank() OVER (PARTITION BY small ORDER BY id) AS place FROM readings) ranked",
        "SELECT id, rank() OVER (PARTITION BY id / 100 ORDER BY token) FROM readings ORDER BY 2, 1 LIMIT 3",
        "SELECT id, sum(small) OVER (ORDER BY large, id) FROM readings ORDER BY token LIMIT 3",
    ] {
        both.execute(sql).await;
        let steps = steps(&mut both.howdah, sql).await;
        assert!(steps.iter().any(|step| step["Node Type"] == "Run on every worker"), "{sql}\n{:#}", steps[0]);
    }
    let median = "SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY fine) FROM readings";
    both.execute(median).await;
    assert!(total(&steps(&mut both.howdah, median).await, "Rows Moved") < 10_000);
    both.execute(
        "PREPARE tails (float8, float8[]) AS SELECT percentile_cont($1) WITHIN GROUP (ORDER BY fine DESC),
             percentile_disc($2) WITHIN GROUP (ORDER BY token) FROM readings",
    )
    .await;
    for sql in
        ["EXECUTE tails (0.9, '{0.25,0.75}')", "SELECT id, count(*) OVER () FROM readings ORDER BY token LIMIT 3"]
    {
        both.execute(sql).await;
        assert!(total(&steps(&mut both.howdah, sql).await, "Rows Moved") < 10_000, "{sql}");
    }

    // One bucket gets every row, and the other an empty scratch table.
    let skewed =
        "SELECT rank() OVER (PARTITION BY kind ORDER BY token), id FROM readings WHERE kind = 1 ORDER BY 1 LIMIT 3";
    both.execute(&format!("SET howdah.join_strategy = repartition; {skewed}; RESET howdah.join_strategy")).await;

    let session = &mut both.howdah;
    session.execute("SET howdah.count_distinct_error_rate = 0.02").await;
    for (values, count) in [("token", 150_000.0), ("small", 1008.0), ("site", 6.0), ("nullif(kind, kind)", 0.0)] {
        let sql = format!("SELECT count(DISTINCT {values}) FROM readings");
        let estimate: f64 = session.value(&sql).await.parse().unwrap();
        assert!((estimate - count).abs() <= 3.0 * 0.02 * count, "{estimate} values of {values}");
        assert!(format!("{:?}", steps(session, &sql).await).contains("sketch_estimate"));
    }
}

#[tokio::test]
async fn the_sketches_of_the_hll_extension_are_merged() {
    let twins = Twins::start().await;
    let mut both = readings(&twins, 3000).await;
    both.execute("CREATE EXTENSION hll").await;
    for sql in [
        "SELECT kind, hll_add_agg(hll_hash_integer(small)) FROM readings GROUP BY 1",
        "SELECT hll_cardinality(public.hll_add_agg(hll_hash_text(site), 12)) FROM readings",
        "SELECT hll_union_agg(hll_empty() || hll_hash_integer(id)) FROM readings WHERE small = 1",
    ] {
        both.execute(sql).await;
        assert!(total(&steps(&mut both.howdah, sql).await, "Rows Moved") <= 18, "{sql}");
    }
}
