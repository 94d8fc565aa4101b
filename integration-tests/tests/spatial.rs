//! PostGIS on distributed tables.

use crate::joins::{steps, total};
use howdah_integration_tests::{ClusterOptions, Comparison, Twins};

const ZONES: u64 = 300;
const SITES: u64 = 20_000;
const JOINS: [&str; 5] = [
    include_str!("../workloads/spatial/join.query"),
    "SELECT z.id, count(s.id) FROM zones z LEFT JOIN sites s ON ST_Intersects(z.geom, s.geom) GROUP BY z.id",
    "SELECT id FROM zones z WHERE NOT EXISTS (SELECT * FROM sites s WHERE ST_Contains(z.geom, s.geom))",
    "SELECT id, (SELECT count(*) FROM sites s WHERE ST_DWithin(s.geom, z.geom, 500)) FROM zones z",
    "SELECT z.id, near.id FROM zones z, LATERAL (
         SELECT id FROM sites s ORDER BY s.geom <-> ST_PointN(ST_ExteriorRing(z.geom), 1) LIMIT 2) near",
];

/// The plans of the tasks that ran, which must give PostgreSQL's answer, and the rows that they moved.
async fn run(both: &mut Comparison, sql: &str) -> (String, u64) {
    both.execute(sql).await;
    let steps = steps(&mut both.howdah, sql).await;
    (format!("{:#}", steps[0]), total(&steps, "Rows Moved"))
}

#[tokio::test]
async fn spatial_queries_use_the_index_and_the_cores() {
    // As on workers that have cores to spare.
    let pg_settings = vec!["max_parallel_workers_per_gather=2".to_owned()];
    let twins = Twins::start_with(ClusterOptions { pg_settings, ..Default::default() }).await;
    let mut both = twins.connect().await;
    both.execute(concat!("SET citus.shard_count = 8;", include_str!("../workloads/spatial/schema.sql"))).await;
    both.execute(include_str!("../workloads/spatial/distribute.sql")).await;
    let load = include_str!("../workloads/spatial/load.sql");
    both.execute(&load.replace("1, 4000)", &format!("1, {ZONES})")).replace("1, 400000)", &format!("1, {SITES})")))
        .await;

    for sql in JOINS {
        let (plan, moved) = run(&mut both, sql).await;
        assert!(plan.contains("sites_geom_idx") && moved < SITES / 2, "{sql}\n{plan}");
    }
    let (plan, moved) = run(&mut both, include_str!("../workloads/spatial/nearest.query")).await;
    assert!(plan.contains("sites_geom_idx") && moved <= 8 * 10, "{plan}");

    let extent =
        "SELECT ST_AsEWKB(ST_Extent(geom)::geometry), ST_NumGeometries(ST_Union(geom)) FROM sites WHERE id < 2000";
    assert_eq!(run(&mut both, extent).await.1, 8);

    const PARALLEL: &str = "Workers Planned";
    for sql in
        [include_str!("../workloads/spatial/target_list.query"), include_str!("../workloads/spatial/filter.query")]
    {
        let (plan, _) = run(&mut both, sql).await;
        assert!(plan.contains(PARALLEL), "{sql}\n{plan}");
    }
    let (plan, _) = run(&mut both, "SELECT id, ST_SRID(geom) FROM zones WHERE id % 2 = 0").await;
    assert!(plan.contains("Seq Scan") && !plan.contains(PARALLEL), "{plan}");
}
