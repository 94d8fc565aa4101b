//! `pg_dump` and `pg_restore`, out of a cluster and into one, and the exported snapshots that parallel dumps need.

use crate::catalogs::SHOP;
use howdah_integration_tests::load::{Load, Workload};
use howdah_integration_tests::workloads::{Bank, Business};
use howdah_integration_tests::{
    Cluster, ClusterOptions, Connection, PATIENCE, Psql, Twins, client_program, howdah, url_of_database,
};
use std::sync::Arc;
use std::time::Duration;

async fn run(program: &str, options: &[&str], url: &str) -> String {
    // The URL comes last, and pg_restore takes it only as an option's value.
    let output = client_program(program, options.iter().copied().chain(["--dbname"]), url).output();
    let output = tokio::time::timeout(PATIENCE, output).await.expect("it did not finish in time").unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && errors.is_empty(), "{program} {options:?}: {errors}");
    String::from_utf8(output.stdout).unwrap()
}

/// A plain dump whose rows are in order, without the key that is new in each.
pub async fn sorted_dump(url: &str) -> Vec<String> {
    let dump = run("pg_dump", &[], url).await;
    let mut lines: Vec<_> = dump.lines().filter(|line| !line.contains("restrict ")).map(str::to_owned).collect();
    let blocks = lines.split_mut(|line| line.starts_with("COPY ") || line == "\\.");
    blocks.skip(1).step_by(2).for_each(|rows| rows.sort());
    lines
}

pub async fn assert_dump(url: &str, expected: &[String]) {
    let found = sorted_dump(url).await;
    let difference = found.iter().zip(expected).find(|(found, expected)| found != expected);
    assert_eq!((difference, found.len()), (None, expected.len()));
}

pub fn distribution(url: &str, options: &[&str]) -> String {
    let output = howdah().arg("distribution").args(options).env("HOWDAH_URL", url).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

async fn new_database(server: &str, name: &str) -> String {
    Connection::open(server).await.unwrap().execute(&format!("CREATE DATABASE {name}")).await;
    url_of_database(server, name)
}

const DISTRIBUTION: &str = r#"SELECT create_reference_table('public.colours');
SELECT create_reference_table('public.plans');
SELECT create_distributed_table('"Back Office"."Day Book"', 'The Day', 'range', split_points => '{2024-02-01,2024-03-01}'::date[]);
SELECT create_distributed_table('"Back Office".weeks', 'day', 'range', colocate_with => '"Back Office"."Day Book"');
SELECT create_distributed_table('public.events', 'at', 'append');
SELECT create_distributed_table('public.howdah_notes', 'id', shard_count => 3);
SELECT create_distributed_table('public.invoice_lines', NULL, colocate_with => 'none');
SELECT create_distributed_table('public.invoices', NULL, colocate_with => 'public.invoice_lines');
SELECT create_distributed_table('public.loners', 'k', colocate_with => 'none', shard_count => 4);
SELECT create_distributed_table('public.orders', 'tenant', shard_count => 4);
SELECT create_distributed_table('public.tenants', 'tenant', colocate_with => 'public.orders');
SELECT create_distributed_table('public.visits', 'tenant', colocate_with => 'public.orders');
SELECT citus_schema_distribute('acme');
DROP INDEX IF EXISTS public.orders_global_idx; SELECT create_global_index('public.orders', 'id, lower(note)', 'orders_global_idx');
SELECT set_config('search_path', 'public', true), create_distributed_function('public.spent(bigint)', '$1', 'public.tenants');
"#;

#[tokio::test]
async fn a_dump_is_that_of_one_server_and_restores_into_a_cluster() {
    let twins = Twins::start().await;
    let (cluster, oracle) = (twins.cluster.url(), twins.oracle.url());
    let mut both = twins.connect().await;
    both.execute(SHOP).await;
    both.execute("SELECT lo_from_bytea(70000, 'large'); GRANT SELECT ON LARGE OBJECT 70000 TO clerk").await;
    both.howdah.execute("CREATE EXTENSION citus").await;
    let expected = sorted_dump(oracle).await;
    assert_dump(cluster, &expected).await;
    assert_eq!(distribution(cluster, &[]), DISTRIBUTION);
    // pg_dump makes this setting, and Howdah's own questions must work under it.
    let restricted =
        "SET restrict_nonsystem_relation_kind = 'view, foreign-table'; BEGIN ISOLATION LEVEL REPEATABLE READ";
    both.execute(&format!("{restricted}; TABLE pg_shseclabel; SELECT count(*), now() IS NULL FROM orders; COMMIT"))
        .await;

    let scratch = tempfile::tempdir().unwrap();
    let archive = scratch.path().join("archive").to_str().unwrap().to_owned();
    run("pg_dump", &["--format=directory", "--jobs=3", "--file", &archive], cluster).await;
    let plain = new_database(oracle, "plain").await;
    run("pg_restore", &[&archive], &plain).await;
    assert_dump(&plain, &expected).await;

    let by_psql = new_database(cluster, "by_psql").await;
    Psql::output(&by_psql, run("pg_dump", &[], oracle).await).await;
    Psql::output(&by_psql, DISTRIBUTION).await;

    // The rows go straight to their shards.
    let in_sections = new_database(cluster, "in_sections").await;
    run("pg_restore", &[&archive, "--section=pre-data"], &in_sections).await;
    Psql::output(&in_sections, distribution(cluster, &["--section=tables"])).await;
    run("pg_restore", &[&archive, "--section=data", "--section=post-data", "--jobs=3"], &in_sections).await;
    Psql::output(&in_sections, distribution(cluster, &["--section=indexes"])).await;

    for (url, name) in [(by_psql, "by_psql"), (in_sections, "in_sections")] {
        assert_dump(&url, &expected).await;
        assert_eq!(distribution(cluster, &["--database", name]), DISTRIBUTION);
        crate::check::assert_sound(&url).await;
    }
}

#[tokio::test]
async fn an_exported_snapshot_is_one_cut_for_all_who_import_it() {
    let cluster = Cluster::start_with(ClusterOptions { coordinators: 3, ..ClusterOptions::default() }).await;
    let transfers = Arc::new(Bank(vec![Business::Transfer]));
    transfers.set_up(&cluster).await;
    let urls = cluster.coordinator_urls();
    let (mut exporter, mut importer) = (cluster.connect().await, Connection::open(&urls[1]).await.unwrap());
    let total = exporter.value("SELECT sum(balance) FROM accounts").await;
    exporter
        .execute(
            "CREATE TABLE debits (k int, amount int); CREATE TABLE credits (LIKE debits); CREATE TABLE late AS SELECT 1 AS k;
             SELECT create_distributed_table('debits', 'k', shard_count => 2);
             SELECT create_distributed_table('credits', 'k', shard_count => 2)",
        )
        .await;
    let mut load = Load::new(1);
    load.add(&cluster, transfers, Duration::ZERO);
    load.demand_progress(1).await;

    let import = |name: &str| format!("BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT '{name}'");
    let balances = "SELECT string_agg(balance::text, ' ' ORDER BY id) FROM accounts";
    for level in ["READ COMMITTED", "REPEATABLE READ"].repeat(10) {
        exporter.execute(&format!("BEGIN ISOLATION LEVEL {level}")).await;
        let name = exporter.value("SELECT pg_export_snapshot()").await;
        load.demand_progress(1).await;
        importer.execute(&import(&name)).await;
        assert_eq!(importer.value("SELECT sum(balance) FROM accounts").await, total);
        assert_eq!(importer.value(balances).await == exporter.value(balances).await, level == "REPEATABLE READ");
        importer.execute("COMMIT").await;
        exporter.execute("COMMIT").await;
    }

    // Each of the dump's connections reads one side of the ledger.
    let mut writer = Connection::open(&urls[2]).await.unwrap();
    let book = async {
        for n in 0..i32::MAX {
            writer
                .execute(&format!("INSERT INTO debits VALUES ({n}, 1); INSERT INTO credits VALUES ({n} + 1, 1)"))
                .await;
        }
    };
    let scratch = tempfile::tempdir().unwrap();
    let archive = scratch.path().join("archive").to_str().unwrap().to_owned();
    let options = ["--format=directory", "--jobs=4", "--file", &archive];
    tokio::select! {
        () = book => {}
        _ = run("pg_dump", &options, cluster.url()) => {}
    }
    load.stop().await;
    let copy = new_database(cluster.url(), "copy").await;
    run("pg_restore", &[&archive, "--jobs=2"], &copy).await;
    let books =
        "SELECT sum(balance), (SELECT count(*) FROM debits) = (SELECT nullif(count(*), 0) FROM credits) FROM accounts";
    assert_eq!(Psql::output(&copy, books).await.trim(), format!("{total}|t"));

    exporter.execute("BEGIN ISOLATION LEVEL REPEATABLE READ").await;
    let name = exporter.value("SELECT pg_export_snapshot()").await;
    importer.execute("SELECT create_distributed_table('late', 'k', shard_count => 2)").await;
    importer.execute(&import(&name)).await;
    assert_eq!(importer.value("SELECT sum(balance) FROM accounts").await, total);
    assert_eq!(importer.error("SELECT count(*) FROM late").await.code, "0A000");
    let too_late = format!("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1; SET TRANSACTION SNAPSHOT '{name}'");
    for (sql, code) in [(too_late, "25001"), (import("no such name"), "22023"), (import("1_'' OR_x"), "22023")] {
        importer.execute("ROLLBACK").await;
        assert_eq!(importer.error(&sql).await.code, code, "{sql}");
    }
}
