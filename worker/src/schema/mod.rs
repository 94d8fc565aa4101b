//! What Howdah installs in each database: the schema `howdah`, its event triggers and the Citus-named functions.

use anyhow::{Context, bail, ensure};
use howdah_common::error::SqlState;
use howdah_common::ids::GroupId;
use tokio_postgres::{Client, GenericClient};

/// Rises when the installed objects change in a way that an older or newer worker could not use.
const FORMAT_VERSION: i32 = 1;

macro_rules! scripts {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("sql/", $name, ".sql")))),*] };
}

/// In the order of installation. The last one makes the event triggers, which would refuse any later script.
const SCRIPTS: &[(&str, &str)] = scripts![
    "base",
    "guards",
    "statement_triggers",
    "keys",
    "layouts",
    "partitions",
    "limits",
    "shard_columns",
    "shard_parts",
    "shard_access",
    "index_definitions",
    "index_entries",
    "index_building",
    "reconcile",
    "distribute",
    "replicas",
    "reference",
    "numbering",
    "changes",
    "roles",
    "maintenance",
    "provisions",
    "rewriting",
    "stand_ins",
    "hiding",
    "figures",
    "citus",
    "citus_metadata",
    "restore_points",
    "distribution_calls",
    "drift",
    "inspection",
    "activity",
    "listing",
    "orderings",
    "facts",
    "errands",
    "clock",
    "local_code",
    "copies",
    "statistics",
    "appending",
    "seals",
    "aggregates",
    "grid",
    "session",
    "processes",
    "locks",
    "disguises",
    "draws",
    "decisions",
    "moves",
    "partition_rows",
    "time_partitions",
    "filling",
    "redistribute",
    "schemas",
    "feeds",
    "replica_tables",
    "cut_over",
    "transfers",
    "retention",
    "sequences",
    "joining",
    "rebalancing",
    "dumps",
    "journal"
];

/// Installs the helper objects unless the database has them, and checks that they suit this worker.
///
/// `client` must be a superuser's. Where they are installed this only reads, so no prepared transaction can block it.
pub async fn ensure_installed(client: &mut Client, group: GroupId, cluster_key: &str) -> anyhow::Result<()> {
    if !is_installed(client).await? {
        install(client, group, cluster_key).await.context("could not install the schema \"howdah\"")?;
    }
    check_installation(client, group, cluster_key).await?;
    check_guard(client).await
}

pub async fn is_installed(client: &impl GenericClient) -> anyhow::Result<bool> {
    let query = "SELECT FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
                 WHERE n.nspname = 'howdah' AND c.relname = 'installation'";
    Ok(client.query_opt(query, &[]).await?.is_some())
}

async fn install(client: &mut Client, group: GroupId, cluster_key: &str) -> anyhow::Result<()> {
    let transaction = client.transaction().await?;
    transaction
        .batch_execute(
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED, READ WRITE;
             SET LOCAL search_path = pg_catalog, pg_temp;
             SET LOCAL standard_conforming_strings = on;
             SET LOCAL check_function_bodies = off;
             SET LOCAL allow_system_table_mods = on;
             SELECT pg_advisory_xact_lock(hashtext('howdah'), hashtext('install'))",
        )
        .await?;
    if !is_installed(&transaction).await? {
        for (name, script) in SCRIPTS {
            transaction.batch_execute(script).await.with_context(|| format!("in {name}.sql"))?;
        }
        let record = "INSERT INTO howdah.installation (format_version, group_id, cluster_key) VALUES ($1, $2, $3)";
        transaction.execute(record, &[&FORMAT_VERSION, &i64::from(group.0), &cluster_key]).await?;
    }
    Ok(transaction.commit().await?)
}

async fn check_installation(client: &Client, group: GroupId, cluster_key: &str) -> anyhow::Result<()> {
    let version: i32 = client.query_one("SELECT format_version FROM howdah.installation", &[]).await?.try_get(0)?;
    ensure!(
        version == FORMAT_VERSION,
        "the schema \"howdah\" has format version {version}, and this worker knows only version {FORMAT_VERSION}"
    );
    let row = client.query_one("SELECT group_id, cluster_key FROM howdah.installation", &[]).await?;
    ensure!(row.try_get::<_, &str>(1)? == cluster_key, "the database belongs to another cluster");
    let owner: i64 = row.try_get(0)?;
    ensure!(owner == i64::from(group.0), "the database belongs to worker group {owner}, not {group}");
    Ok(())
}

/// Guards rest on the planner evaluating the expressions of extended statistics, which PostgreSQL does not document.
async fn check_guard(client: &Client) -> anyhow::Result<()> {
    match client.batch_execute("SELECT howdah.test_guard()").await {
        Err(error) if error.code().is_some_and(|state| state.code() == SqlState::GUARD.0) => {
            bail!("this PostgreSQL reads a guarded table without raising, so functions could see empty shells")
        }
        outcome => outcome.context("could not test the guard on shell tables"),
    }
}
