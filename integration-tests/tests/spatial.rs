//! PostGIS on distributed tables.

use crate::joins::{steps, total};
use howdah_integration_tests::{ClusterOptions, Comparison, Twins};

const GRID: &str = "howdah_grid";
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

    // The extension's own code reads the catalogs.
    both.execute(
        "DO $$ BEGIN ASSERT (SELECT count(*) FROM geometry_columns WHERE f_table_name = 'sites') = 1; END $$;
         CREATE TABLE areas (id int); SELECT create_distributed_table('areas', 'id');
         SELECT AddGeometryColumn('areas', 'shape', 4326, 'POLYGON', 2);
         SELECT f_table_schema, f_table_name, Find_SRID('public', 'areas', 'shape') FROM geometry_columns;
         SELECT DropGeometryColumn('areas', 'shape')",
    )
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

    // Later versions of PostGIS declare half the cost.
    both.execute(&format!(
        "INSERT INTO zones (id, geom) SELECT id + n * {ZONES}, geom FROM zones, generate_series(1, 3) n; ANALYZE zones"
    ))
    .await;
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

#[tokio::test]
async fn joins_through_a_grid_equal_postgres() {
    let twins = Twins::start().await;
    let mut both = twins.connect().await;
    both.execute(include_str!("spatial/shapes.sql")).await;
    for sql in include_str!("spatial/grid.sql").lines().filter(|line| !line.starts_with("--")) {
        let (plan, _) = run(&mut both, sql).await;
        assert!(plan.contains(GRID), "{sql}\n{plan}");
    }
    // It may not drop the rows that an outer join keeps, or show its own columns.
    both.execute(
        "SELECT s.id, d.id FROM spots s LEFT JOIN districts d ON ST_Intersects(d.shape, s.place);
         SELECT j FROM (spots s (n) JOIN districts d ON d.shape && s.place) j WHERE id = 2;
         SELECT to_jsonb(s) ->> 'id', d FROM spots s JOIN districts d ON d.shape && s.place WHERE d.id > 0",
    )
    .await;

    // An index pays for a few shapes, and not for many.
    both.execute("CREATE INDEX ON things USING gist (shape); SET max_parallel_workers_per_gather = 0").await;
    both.execute(
        "INSERT INTO things SELECT n, 0, ST_Point(n, n % 100) FROM generate_series(2000, 9000) n; ANALYZE things",
    )
    .await;
    for (last, expected) in [(0, "things_shape_idx"), (150, GRID)] {
        let sql = format!("SELECT a.id, t.id FROM areas a JOIN things t ON a.shape && t.shape WHERE a.id < {last}");
        let (plan, _) = run(&mut both, &sql).await;
        assert!(plan.contains(expected), "{sql}\n{plan}");
    }
    let (plan, _) = run(&mut both, "SELECT true FROM areas a JOIN things t ON a.shape && t.shape LIMIT 3").await;
    assert!(plan.contains("things_shape_idx"), "{plan}");
}
