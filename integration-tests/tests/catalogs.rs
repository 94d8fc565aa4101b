//! The system catalogs, sizes and estimates of a cluster, compared with one PostgreSQL's.

use howdah_integration_tests::{Comparison, Connection, Psql, Twins};
use std::collections::BTreeMap;

/// A database with every kind of table, and with rows.
pub const SHOP: &str =
    concat!("CREATE ROLE clerk;", include_str!("catalogs/schema.sql"), include_str!("catalogs/distribute.sql"));

/// All but those that describe a server's processes, files or samples.
const CATALOGS: &str = "
    SELECT oid::regclass FROM pg_class
    WHERE relnamespace::regnamespace::text IN ('pg_catalog', 'information_schema') AND relkind IN ('r', 'v') AND oid < 16384
      AND (relname !~ '^pg_(stat(s|istic|istic_ext_data)?$|stat_|stats_|locks|cursors|prepared_statements|settings|hba_|ident_|file_'
                      '|shmem_|backend_|timezone_|aios|wait_events)' OR relname ~ '_(tables|indexes)$')";
/// Columns whose values depend on a server's history or hold parse trees, by the starts of their names.
const INCIDENTAL: &[&str] = &[
    "relfilenode",
    "relfrozenxid",
    "relminmxid",
    "relpages",
    "reltuples",
    "relall",
    "datfrozenxid",
    "datminmxid",
    "rolpassword",
    "attoptions",
    "adbin",
    "indexprs",
    "passwd",
    "seq_",
    "idx_",
    "n_",
    "last_",
    "heap_",
    "toast_",
    "tidx_",
    "blks_",
    "total_",
    "vacuum_",
    "auto",
    "analyze_",
];
/// Howdah gives some of the system's views other definitions. These conditions leave those out.
const REDEFINED: &[(&str, &str)] = &[
    ("pg_rewrite", "oid >= 16384"),
    ("pg_depend", "classid <> 'pg_rewrite'::regclass OR objid >= 16384"),
    ("pg_views", "schemaname NOT IN ('pg_catalog', 'information_schema')"),
    ("information_schema.views", "table_schema NOT IN ('pg_catalog', 'information_schema')"),
];
/// Citus's interface, and the oracle's stand-ins for it.
const INTERFACE: &str = "
    SELECT relname FROM pg_class WHERE relnamespace = 'pg_catalog'::regnamespace AND oid >= 16384
    UNION SELECT proname FROM pg_proc WHERE pronamespace = 'pg_catalog'::regnamespace AND oid >= 16384";

/// Applies `replace` to each number that could be the id of a user's object.
fn replace_ids(text: &str, replace: impl Fn(&str) -> Option<String>) -> String {
    // Digits inside a word, as in `gb18030`, are no id.
    let runs = text.as_bytes().chunk_by(|one, next| one.is_ascii_alphanumeric() == next.is_ascii_alphanumeric());
    let replaced = runs.map(|run| {
        let run = std::str::from_utf8(run).unwrap();
        run.parse::<u32>().is_ok_and(|id| id >= 16384).then(|| replace(run)).flatten().unwrap_or_else(|| run.into())
    });
    replaced.collect()
}

/// Every row, with names for object ids. The id of a hidden object has no name, so a row that holds one will differ.
async fn catalog_rows(server: &mut Connection, interface: &[String]) -> BTreeMap<String, usize> {
    let with_ids = "SELECT attrelid::regclass FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
                    WHERE attname = 'oid' AND relkind = 'r' AND relnamespace = 'pg_catalog'::regnamespace";
    let mut names = BTreeMap::new();
    for catalog in server.execute(with_ids).await.lines() {
        let name = if catalog == "pg_enum" { "enumlabel" } else { "pg_describe_object(tableoid, oid, 0)" };
        for line in server.execute(&format!("SELECT oid, {name} FROM {catalog} WHERE oid >= 16384")).await.lines() {
            let (id, name) = line.split_once('|').unwrap();
            names.insert(id.to_owned(), replace_ids(name, |_| Some("N".into())));
        }
    }
    let mut rows = BTreeMap::new();
    for catalog in server.execute(CATALOGS).await.lines() {
        let condition = REDEFINED.iter().find(|(name, _)| *name == catalog).map_or("true", |(_, condition)| condition);
        let answer = server.execute(&format!("SELECT * FROM {catalog} WHERE {condition}")).await;
        for row in &answer.rows {
            let values = answer.columns.iter().zip(row);
            let lasting = values.filter(|(column, _)| !INCIDENTAL.iter().any(|start| column.name.starts_with(start)));
            let line = lasting.map(|(_, value)| value.as_deref().unwrap_or("NULL")).collect::<Vec<_>>().join("|");
            let line = replace_ids(&line, |id| names.get(id).cloned());
            if !interface.iter().any(|name| line.contains(name)) {
                *rows.entry(format!("{catalog}: {line}")).or_default() += 1;
            }
        }
    }
    rows
}

pub async fn assert_same_catalogs(both: &mut Comparison) {
    let interface = both.howdah.execute(INTERFACE).await.lines();
    let (ours, theirs) =
        tokio::join!(catalog_rows(&mut both.howdah, &interface), catalog_rows(&mut both.oracle, &interface));
    assert!(theirs.len() > 30_000 && theirs.keys().any(|row| row.starts_with("information_schema.columns: ")));
    let only = |side: &str, one: &BTreeMap<String, usize>, other: &BTreeMap<String, usize>| -> Vec<_> {
        let differing = one.iter().filter(|&(row, count)| other.get(row) != Some(count));
        differing.map(|(row, count)| format!("{side} has {count} of {row}")).take(25).collect()
    };
    let differences = [only("Howdah", &ours, &theirs), only("PostgreSQL", &theirs, &ours)].concat();
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

/// The sum over the workers of `value`, for the relations of this name in the shards' schemas.
async fn sum_of_shards(twins: &Twins, value: &str, name: &str) -> String {
    let sql = format!(
        "SELECT coalesce(sum({value}), 0) FROM pg_class
         WHERE relname = '{name}' AND relnamespace::regnamespace::text ~ '^howdah_shard_'"
    );
    let mut sum = 0;
    for worker in twins.cluster.worker_names() {
        sum += twins.cluster.await_postgres(&worker).await.value(&sql).await.parse::<i64>().unwrap();
    }
    assert!(sum > 0, "{sql}");
    sum.to_string()
}

async fn check_sizes(twins: &Twins, both: &mut Comparison) {
    for (value, name) in [
        ("pg_relation_size(oid)", "orders"),
        ("pg_catalog.pg_relation_size(oid, 'vm')", "orders"),
        ("pg_relation_size(oid)", "orders_pkey"),
        ("relpages", "orders"),
        ("pg_table_size(oid)", "howdah_notes"),
        ("pg_indexes_size(oid)", "howdah_notes"),
        ("pg_total_relation_size(oid)", "howdah_notes"),
        ("pg_total_relation_size(reltoastrelid)", "howdah_notes"),
    ] {
        let shown = both.howdah.value(&format!("SELECT {value} FROM pg_class WHERE relname = '{name}'")).await;
        assert_eq!(shown, sum_of_shards(twins, value, name).await, "{value} of {name}");
    }
    let through_view = both.howdah.value("SELECT size FROM own_tables WHERE relname = 'orders'").await;
    assert_eq!(through_view, sum_of_shards(twins, "pg_table_size(oid)", "orders").await);
    let size = both.howdah.value("SELECT pg_size_pretty(pg_table_size('howdah_notes'))").await;
    assert!(Psql::output(twins.cluster.url(), "\\dt+ howdah_notes").await.contains(&format!("|{size}|")));
    let entries_count = "SELECT pg_relation_size('tenants_email_key') > pg_relation_size('tenants_pkey')";
    assert_eq!(both.howdah.value(entries_count).await, "t");
    let at_home = twins.cluster.await_postgres("worker-1").await.value("SELECT pg_database_size('postgres')").await;
    let whole =
        format!("SELECT pg_database_size(oid) > 1.8 * {at_home} AND pg_database_size(datname) < 2.2 * {at_home}");
    assert_eq!(both.howdah.value(&format!("{whole} FROM pg_database WHERE datname = 'postgres'")).await, "t");
    both.assert_same(
        "SELECT pg_relation_size('plans'), pg_table_size('settings'), pg_relation_size(0), pg_indexes_size('big_orders');
         SELECT pg_relation_size('orders', 'spoon'); SELECT pg_database_size('none'); SELECT pg_table_size(NULL);
         BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT pg_table_size('orders') > 0; COMMIT",
    )
    .await;

    let mut locker = twins.cluster.connect().await;
    locker.execute("BEGIN; LOCK tenants").await;
    both.execute("SELECT pg_total_relation_size('orders') > 0; SELECT count(*) > 0 FROM pg_locks").await;
    let locked = "SELECT relation::regclass FROM pg_locks WHERE mode = 'AccessExclusiveLock'";
    assert_eq!(both.howdah.execute(locked).await.lines(), ["tenants"]);
    locker.execute("ROLLBACK").await;
}

async fn check_estimates(both: &mut Comparison) {
    both.execute(
        "SELECT relname, reltuples FROM pg_class WHERE relname ~ '^(orders|orders_pkey|tenants|visits.*|plans|Day Book|settings)$';
         SELECT c.relname, c.reltuples, count(*) FROM pg_class c JOIN pg_index ON indrelid = c.oid
         WHERE c.relname = 'orders' GROUP BY c.oid;
         SELECT relname, analyze_count, last_analyze > now() - interval '1 h' FROM pg_stat_user_tables;
         SELECT attname, inherited, null_frac, n_distinct, cardinality(most_common_freqs) FROM pg_stats
         WHERE tablename = 'orders' AND attname = 'note';
         SELECT most_common_vals::text, most_common_freqs FROM pg_stats WHERE (tablename, attname) = ('tenants', 'plan');
         SELECT n_distinct FROM pg_stats WHERE (tablename, attname) = ('tenants', 'tenant');
         SELECT tablename, attname FROM pg_stats JOIN pg_tables USING (schemaname, tablename) WHERE schemaname = 'public';
         SET ROLE clerk; SELECT tablename, attname FROM pg_stats JOIN pg_tables USING (schemaname, tablename) WHERE schemaname = 'public'; RESET ROLE",
    )
    .await;
    // A backend reports its inserts late, and they then count on top of what ANALYZE found.
    let live = "SELECT n_live_tup BETWEEN 4000 AND 8000 FROM pg_stat_all_tables WHERE relname = 'orders'";
    assert_eq!(both.howdah.value(live).await, "t");
}

#[tokio::test]
async fn catalogs_sizes_and_estimates_are_those_of_one_server() {
    let twins = Twins::start().await;
    let mut both = twins.connect().await;
    both.execute(SHOP).await;
    both.execute("VACUUM ANALYZE").await;
    assert_same_catalogs(&mut both).await;
    let described = "\\d *.*order*\n\\d+ plans\n\\d+ tenants\n\\d colours\n\\dn\n\\df\n\\da\n\\dT\n\\dy\n\\dX\n\\dp\n\\di\n\\ds\nCOPY pg_event_trigger TO STDOUT";
    assert_eq!(Psql::output(twins.cluster.url(), described).await, Psql::output(twins.oracle.url(), described).await);
    both.execute(
        "CREATE FUNCTION keyed() RETURNS SETOF text LANGUAGE sql AS $$
             SELECT table_schema || table_name FROM information_schema.columns WHERE column_name = 'tenant'
             UNION ALL SELECT tablename FROM pg_tables WHERE schemaname !~ '^pg_' $$;
         SELECT keyed(); TABLE table_names; SELECT reltuples FROM own_tables WHERE relname = 'orders'",
    )
    .await;
    check_estimates(&mut both).await;
    check_sizes(&twins, &mut both).await;
}
