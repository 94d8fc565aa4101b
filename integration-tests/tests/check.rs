//! `howdah check` finds each kind of planted damage, and none in a sound cluster under traffic.

use crate::catalogs::SHOP;
use howdah_client::Admin;
use howdah_integration_tests::{Cluster, howdah};

pub async fn assert_sound(url: &str) {
    let report = Admin::connect(url).await.unwrap().check(None).await.unwrap();
    assert!(report.problems.is_empty() && !report.tables.is_empty(), "{report:#?}");
}

/// Lets a superuser change shards behind a worker's back.
const UNWATCHED: &str = "SELECT howdah.set_mode(cluster_key, 'reconcile') FROM howdah.installation";

/// A table, damage to it in the second worker, and a part of what the check then says. `{shard}` is one of the table's
/// shards there, and `{entries}` holds the entries of its global index `{index}`.
const DAMAGE: &[(&str, &str, &str)] = &[
    (
        "loners",
        "ALTER TABLE {shard} ALTER k SET NOT NULL",
        "worker-2: schema: shard {id} has an extra column 1 k bigint not null",
    ),
    ("loners", "GRANT SELECT ON {shard} TO clerk", "shard {id} has an extra privilege SELECT for clerk"),
    ("loners", "ALTER TABLE loners ADD extra int", "worker-2: schema: the table has an extra column 2 extra"),
    ("loners", "ALTER TABLE loners DISABLE TRIGGER howdah_guard", "the table lacks trigger howdah_guard"),
    ("loners", "INSERT INTO loners VALUES (1)", "placement: rows outside any shard: 1"),
    ("loners", "ALTER TABLE {shard} DROP CONSTRAINT howdah_hash", "shard {id} lacks the check of its keys"),
    (
        "loners",
        "INSERT INTO {shard} SELECT generate_series(1, 40)",
        "placement: rows in shard {id} that belong to another",
    ),
    ("loners", "DROP TABLE {shard}", "worker-2: schema: lacks shard {id} of table public.loners"),
    ("orders", "DROP INDEX {schema}.orders_total_idx", "lacks index CREATE INDEX orders_total_idx ON public.orders"),
    ("orders", "ALTER TABLE {shard} DROP CONSTRAINT orders_tenant_fkey", "lacks constraint orders_tenant_fkey"),
    ("orders", "ALTER TABLE {shard} DISABLE TRIGGER stamp", "stamp() in state D"),
    ("orders", "ALTER POLICY small ON {shard} USING (true)", "lacks policy small"),
    (
        "orders",
        "UPDATE {entries} SET key_hash = ~key_hash",
        "global index: the 3000 entries of public.orders_global_idx differ",
    ),
    ("orders", r#"ALTER TABLE {shard} DISABLE TRIGGER "Howdah_index_{index}""#, "lacks the trigger of global index"),
    (
        "tenants",
        "UPDATE {entries} SET v1 = upper(v1)",
        "the 200 entries of public.tenants_email_key differ from the 200",
    ),
    (
        "tenants",
        "INSERT INTO {entries} VALUES (-2147483648, '', 0, 1)",
        "public.tenants_email_key that belong to another worker: 1",
    ),
    ("visits_2024", "ALTER TABLE {schema}.visits DETACH PARTITION {shard}", "lacks parent public.visits"),
    (
        "plans",
        "UPDATE plans SET seats = seats + 1",
        "worker-2: reference: its copy of 2 rows differs from the home group's of 2",
    ),
    ("colours", "DELETE FROM colours WHERE name = 'red'", "its copy of 1 rows differs from the home group's of 3"),
];

/// The exit status and the output.
fn check(cluster: &Cluster, options: &[&str]) -> (Option<i32>, String) {
    let output = howdah().arg("check").args(options).arg("--dir").arg(cluster.directory()).output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

async fn check_under_traffic(cluster: &Cluster) {
    let (mut writer, mut migrator) = (cluster.connect().await, cluster.connect().await);
    let (writes, migrations) = (std::cell::Cell::new(0), std::cell::Cell::new(0));
    let write = async {
        loop {
            let n = writes.replace(writes.get() + 1);
            let sql = format!(
                "UPDATE plans SET seats = {n}; UPDATE tenants SET email = tenant || '@{n}' WHERE tenant < 9;
                 UPDATE orders SET note = 'note {n}' WHERE id IN (1, 2, 3)"
            );
            writer.execute(&sql).await;
        }
    };
    let migrate = async {
        for sql in [
            "CREATE INDEX CONCURRENTLY by_kind ON events (kind)",
            "ALTER INDEX by_kind RENAME TO renamed",
            "ALTER TABLE events ADD n int DEFAULT 1",
            "ALTER TABLE events ALTER n TYPE bigint",
            "ALTER TABLE events DROP n; DROP INDEX renamed",
        ]
        .into_iter()
        .cycle()
        {
            migrator.execute(sql).await;
            migrations.set(migrations.get() + 1);
        }
    };
    let checks = async {
        while writes.get() < 20 || migrations.get() < 10 {
            assert_sound(cluster.url()).await;
        }
    };
    tokio::select! { () = write => {} () = migrate => {} () = checks => {} }
}

#[tokio::test]
async fn damage_is_found_and_traffic_is_not_taken_for_it() {
    let cluster = Cluster::start().await;
    cluster.connect().await.execute(SHOP).await;
    check_under_traffic(&cluster).await;
    assert_eq!(check(&cluster, &[]), (Some(0), "Tables checked: 15. Problems found: 0.\n".into()));
    let (status, output) = check(&cluster, &["--table", "settings"]);
    assert!(status == Some(1) && output.contains("is not distributed"), "{output}");

    let mut worker = cluster.await_postgres("worker-2").await;
    for (table, damage, expected) in DAMAGE {
        let of_table = |sql: &str| {
            format!("SELECT coalesce(({sql} LIMIT 1)::text, '')").replace("$1", &format!("'{table}'::regclass"))
        };
        let first = "FROM howdah.shards JOIN pg_class c ON c.oid = shard WHERE relation = $1 ORDER BY id";
        let mut fill = (damage.to_string(), expected.to_string());
        for (name, sql) in [
            ("{shard}", format!("SELECT shard::regclass {first}")),
            ("{schema}", format!("SELECT relnamespace::regnamespace {first}")),
            ("{id}", format!("SELECT id {first}")),
            ("{entries}", "SELECT entries FROM howdah.global_indexes($1)".into()),
            ("{index}", "SELECT id FROM howdah.global_indexes($1)".into()),
        ] {
            let value = worker.value(&of_table(&sql)).await;
            fill = (fill.0.replace(name, &value), fill.1.replace(name, &value));
        }
        let (damage, expected) = fill;
        let options: &[&str] = if damage.starts_with("DROP TABLE") { &[] } else { &["--table", table] };
        assert!(!check(&cluster, options).1.contains(&expected), "{expected}");
        worker.execute(&format!("{UNWATCHED}; {damage}")).await;
        let (status, output) = check(&cluster, options);
        assert!(status == Some(3) && output.contains(&expected), "{damage}\n{output}");
    }
    let report: serde_json::Value = serde_json::from_str(&check(&cluster, &["--json", "--table", "plans"]).1).unwrap();
    assert_eq!([&report["problems"][0]["table"], &report["problems"][0]["kind"]], ["public.plans", "reference"]);
}
