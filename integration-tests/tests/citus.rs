//! Citus's views, functions and settings, as its users and their libraries call them.

use crate::catalogs::SHOP;
use howdah_integration_tests::{Cluster, Connection, driver};

/// Statements, each with its rows.
const ANSWERS: &[(&str, &[&str])] = &[
    ("SELECT nodeid, groupid, noderack, isactive, noderole, shouldhaveshards FROM pg_dist_node ORDER BY 1",
     &["1|1|default|t|primary|t", "2|2|default|t|primary|t"]),
    ("SELECT count(*) FROM citus_get_active_worker_nodes() JOIN pg_dist_node ON (node_name, node_port) = (nodename, nodeport)",
     &["2"]),
    ("SELECT logicalrelid, partmethod, column_to_column_name(logicalrelid, partkey) FROM pg_dist_partition
      WHERE logicalrelid::text ~ 'orders|plans|events|Day|invoices' ORDER BY logicalrelid::text",
     &["\"Back Office\".\"Day Book\"|r|The Day", "events|a|at", "invoices|n|NULL", "orders|h|tenant", "plans|n|NULL"]),
    (r##"SELECT attname FROM pg_dist_partition JOIN pg_attribute ON attrelid = logicalrelid
         WHERE logicalrelid = 'orders'::regclass AND attnum = substring(partkey FROM '%:varattno #"[0-9]+#"%' FOR '#')::int"##,
     &["tenant"]),
    ("SELECT count(DISTINCT colocationid) FROM pg_dist_partition WHERE logicalrelid::text IN ('orders', 'tenants', 'loners')",
     &["2"]),
    ("SELECT shardminvalue, shardmaxvalue FROM pg_dist_shard WHERE logicalrelid::text ~ 'weeks|plans' ORDER BY 1, 2",
     &["2024-02-01|2024-03-01", "2024-03-01|NULL", "NULL|2024-02-01", "NULL|NULL"]),
    ("SELECT count(*), count(DISTINCT placementid), count(s.shardid) FROM pg_dist_shard d JOIN pg_dist_placement USING (shardid)
      JOIN pg_dist_node n USING (groupid)
      FULL JOIN citus_shards s ON (s.table_name, s.shardid, s.nodeport) = (d.logicalrelid, d.shardid, n.nodeport)",
     &["41|41|41"]),
    ("SELECT count(*) FROM tenants JOIN pg_dist_shard ON hashint8(tenant) BETWEEN shardminvalue::int AND shardmaxvalue::int
          AND shardid = get_shard_id_for_distribution_column('tenants', tenant)
      WHERE shardid IN (SELECT shardid FROM pg_dist_shard WHERE logicalrelid = 'tenants'::regclass)",
     &["200"]),
    ("SELECT shardminvalue FROM pg_dist_shard
      WHERE shardid = get_shard_id_for_distribution_column('\"Back Office\".weeks', '2024-02-29')",
     &["2024-02-01"]),
    ("SELECT count(*) FROM citus_shards WHERE shardid = get_shard_id_for_distribution_column('plans')", &["2"]),
    ("SELECT count(*) FROM citus_shards WHERE shardid = get_shard_id_for_distribution_column('invoices')", &["1"]),
    ("SELECT citus_relation_size('orders') = pg_relation_size('orders'), citus_table_size('orders') = pg_table_size('orders'),
             citus_relation_size('plans') = 2 * pg_relation_size('plans'),
             citus_total_relation_size(logicalrelid => 'howdah_notes')
                 = (SELECT sum(shard_size) FROM citus_shards WHERE table_name = 'howdah_notes'::regclass)",
     &["t|t|t|t"]),
    ("SELECT count(DISTINCT result), bool_and(success) FROM run_command_on_workers('SHOW data_directory')", &["2|t"]),
    ("SELECT success, result FROM run_command_on_workers(command := format('SELECT 1 / %s', 0), parallel := false)",
     &["f|ERROR:  division by zero"; 2]),
    ("BEGIN; SELECT result FROM run_command_on_workers($cmd$ VACUUM orders $cmd$); ROLLBACK", &["VACUUM"; 2]),
    ("SELECT success FROM run_command_on_workers('CREATE ROLE stray') UNION SELECT true FROM pg_roles WHERE rolname = 'stray'",
     &["f"]),
    ("SET ROLE clerk; SELECT result FROM run_command_on_workers('SELECT current_user'); RESET ROLE", &["clerk"; 2]),
    ("SHOW citus.shard_count", &["32"]),
    ("SET citus.shard_count = 3; SET LOCAL citus.multi_shard_modify_mode TO 'sequential';
      SET citus.enable_repartition_joins = on; SET citus.shard_replication_factor = 1;
      CREATE TABLE three (k text); SELECT FROM create_distributed_table_concurrently('three', 'k') WHERE random() > 1",
     &[]),
    ("SELECT shard_count FROM citus_tables WHERE table_name = 'three'::regclass", &["3"]),
    ("CREATE EXTENSION IF NOT EXISTS citus WITH SCHEMA pg_catalog; CREATE EXTENSION IF NOT EXISTS \"citus\";
      COMMENT ON EXTENSION citus IS 'Citus'; SELECT extversion FROM pg_extension WHERE extname = 'citus'",
     &["13.2-1"]),
    ("DROP EXTENSION citus; SELECT count(*) FROM pg_extension WHERE extname = 'citus'", &["0"]),
];

async fn check_refusals(session: &mut Connection) {
    for sql in ["SELECT citus_table_size('settings')", "SELECT get_shard_id_for_distribution_column('settings', 1)"] {
        assert_eq!(session.error(sql).await.message, "table \"settings\" is not distributed");
    }
}

#[tokio::test]
async fn citus_names_answer() {
    let cluster = Cluster::start().await;
    let mut session = cluster.connect().await;
    session.execute(SHOP).await;
    for (sql, expected) in ANSWERS {
        assert_eq!(session.execute(sql).await.lines(), *expected, "{sql}");
    }
    check_refusals(&mut session).await;

    let sql = "SELECT result FROM pg_catalog.run_command_on_workers($2) WHERE nodeport > $1";
    let rows = driver(cluster.url()).await.query(sql, &[&0, &"SELECT 6 * 7"]).await.unwrap();
    assert_eq!(rows.iter().map(|row| row.get(0)).collect::<Vec<String>>(), ["42"; 2]);
}
