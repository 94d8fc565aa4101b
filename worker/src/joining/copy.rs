//! Makes a joining worker's PostgreSQL like any other group's. Each copy starts from nothing, so none has to be repaired.

use super::source;
use super::tools::Tools;
use super::wiping::{self, drop_database, other_than};
use crate::Worker;
use crate::postgres::admin::FIRST_DATABASE;
use anyhow::Context;
use futures::{SinkExt, TryStreamExt};
use howdah_common::{failpoint, quote};
use howdah_proto::joining::joining_client::JoiningClient;
use howdah_proto::joining::{self as proto, Chunk, DatabaseName, KnownRows, Nothing, Server};
use std::collections::{BTreeMap, HashMap};
use std::pin::pin;
use tonic::Streaming;
use tonic::transport::Channel;

const SET_FOR_ALL_ROLES: &str = "INSERT INTO pg_db_role_setting SELECT 0, 0, $1::text[] WHERE cardinality($1) > 0";
/// A dump asks for an extension's default version. This has a statement for each that is in another, as the dump lists it.
const OTHER_VERSIONS: &str = "
    SELECT object, format('CREATE EXTENSION %I SCHEMA %s VERSION %L', name, schema, version)
    FROM jsonb_to_recordset($1::text::jsonb -> 'versions') AS home (object text, name name, schema text, version text)
    JOIN pg_available_extensions USING (name) WHERE version <> default_version";

/// The reference tables of each database.
pub type References = BTreeMap<String, Vec<String>>;
type Home = JoiningClient<Channel>;

/// What this side reads of `howdah.describe_for_joining`.
#[derive(serde::Deserialize)]
struct Records {
    hidden: Vec<String>,
    references: Vec<String>,
}

pub async fn schema(worker: &Worker, tools: &Tools, order: &proto::Copy) -> anyhow::Result<References> {
    failpoint::reach("worker-before-copy");
    wiping::claim(worker, &order.cluster).await?;
    let mut home = connect(worker, &order.home).await?;
    let Server { databases, settings_of_all_roles, .. } =
        home.describe_server(Nothing {}).await.map_err(said)?.into_inner();
    wiping::wipe(worker).await.context("cannot remove an earlier copy")?;
    let roles = whole(home.dump_roles(Nothing {}).await.map_err(said)?.into_inner()).await?;
    let roles = without_preamble(&String::from_utf8(roles)?);
    worker.admin.connect_anywhere().await?.once().batch_execute(&roles).await.context("cannot copy the roles")?;
    let mut references = References::new();
    for name in &databases {
        let tables = database(worker, tools, &mut home, name).await;
        references.insert(name.clone(), tables.with_context(|| format!("cannot copy database \"{name}\""))?);
        failpoint::reach("worker-after-database-copy");
    }
    if !references.contains_key(FIRST_DATABASE) {
        drop_database(worker, FIRST_DATABASE).await?;
    }
    worker.admin.connect_anywhere().await?.execute(SET_FOR_ALL_ROLES, &[&settings_of_all_roles]).await?;
    references.retain(|_, tables| !tables.is_empty());
    Ok(references)
}

pub async fn catch_up(worker: &Worker, references: &References, order: &proto::Copy) -> anyhow::Result<()> {
    let mut home = connect(worker, &order.home).await?;
    for (database, tables) in references {
        for table in tables {
            let copied = reference_rows(worker, &mut home, database, table).await;
            copied.with_context(|| format!("cannot copy the rows of {table} in database \"{database}\""))?;
        }
        if order.is_last {
            let tidy =
                "SET LOCAL session_replication_role = replica; TRUNCATE howdah.copied_rows, howdah.arriving_rows";
            worker.admin.connect(database).await?.batch_execute(tidy).await?;
        }
    }
    settings(worker, &mut home).await.context("cannot repeat what ALTER SYSTEM has set")
}

async fn connect(worker: &Worker, address: &str) -> anyhow::Result<Home> {
    let channel = worker.cluster.connect_to(address).await.context("cannot reach the home group")?;
    Ok(JoiningClient::new(channel).max_decoding_message_size(usize::MAX))
}

fn said(status: tonic::Status) -> anyhow::Error {
    anyhow::anyhow!("{}", status.message())
}

async fn whole(mut chunks: Streaming<Chunk>) -> anyhow::Result<Vec<u8>> {
    let mut all = Vec::new();
    while let Some(chunk) = chunks.message().await.map_err(said)? {
        all.extend_from_slice(&chunk.data);
    }
    Ok(all)
}

/// pg_dumpall writes for psql, and makes the superuser too.
fn without_preamble(script: &str) -> String {
    let key = script.lines().find_map(|line| line.strip_prefix("\\restrict ")).unwrap_or_default();
    let unwanted = [format!("\\restrict {key}"), format!("\\unrestrict {key}"), "CREATE ROLE postgres;".into()];
    unwanted.iter().fold(script.into(), |script, line| script.replacen(&format!("\n{line}\n"), "\n", 1))
}

/// Returns its reference tables.
async fn database(worker: &Worker, tools: &Tools, home: &mut Home, name: &str) -> anyhow::Result<Vec<String>> {
    let named = || DatabaseName { name: name.into() };
    let dump = whole(home.dump_schema(named()).await.map_err(said)?.into_inner()).await?;
    let described = home.describe_database(named()).await.map_err(said)?.into_inner().json;
    let archive = tools.open(&dump).await?;
    drop_database(worker, name).await?;
    tools.create_database(&archive, other_than(name)).await?;
    let Some(json) = described else { return Ok(Vec::new()) };
    let records: Records = serde_json::from_str(&json)?;

    // Users' objects may use Howdah's, and their default privileges must not apply to those.
    worker.admin.prepare_database(name, 0).await?;
    let mut client = worker.admin.connect(name).await?.once();
    client.batch_execute(&switch_event_triggers("DISABLE")).await?;
    let versions = client.query(OTHER_VERSIONS, &[&json]).await?;
    let versions: HashMap<&str, &str> = versions.iter().map(|row| (row.get(0), row.get(1))).collect();
    let adoption = client.transaction().await?;
    adoption.batch_execute("SET LOCAL idle_in_transaction_session_timeout = 0; SELECT pg_current_xact_id()").await?;
    let entries = archive.objects(&records.hidden);
    for part in Vec::from_iter(entries.chunk_by(|_, next| !versions.contains_key(next.object))) {
        if let Some(create) = versions.get(part[0].object) {
            worker.admin.connect(name).await?.once().batch_execute(create).await.with_context(|| create.to_string())?;
        }
        tools.fill_database(&archive, name, part).await?;
    }
    adoption.batch_execute(&switch_event_triggers("ENABLE ALWAYS")).await?;
    adoption.execute("SELECT howdah.adopt_schema($1::text::jsonb)", &[&json]).await?;
    adoption.commit().await?;
    Ok(records.references)
}

/// They refuse DDL that no coordinator has announced.
fn switch_event_triggers(state: &str) -> String {
    format!(
        "SELECT howdah.execute(ARRAY(SELECT format('ALTER EVENT TRIGGER %I {state}', evtname) FROM pg_event_trigger))"
    )
}

async fn reference_rows(worker: &Worker, home: &mut Home, database: &str, table: &str) -> anyhow::Result<()> {
    let mut client = worker.admin.connect(database).await?;
    let fingerprints = client.query_one("SELECT howdah.known_ranges($1)::text", &[&table]).await?.get(0);
    let known = KnownRows { database: database.into(), table: table.into(), fingerprints };
    let mut chunks = home.read_changed_rows(known).await.map_err(said)?.into_inner();
    let transaction = client.transaction().await?;
    let mut arriving = pin!(transaction.copy_in("COPY howdah.arriving_rows FROM STDIN").await?);
    while let Some(chunk) = chunks.try_next().await.map_err(said)? {
        arriving.send(chunk.data).await?;
    }
    arriving.finish().await?;
    transaction.execute("SELECT howdah.apply_arriving_rows($1)", &[&table]).await?;
    Ok(transaction.commit().await?)
}

async fn settings(worker: &Worker, home: &mut Home) -> anyhow::Result<()> {
    let wanted = home.describe_server(Nothing {}).await.map_err(said)?.into_inner().settings;
    let client = worker.admin.connect_anywhere().await?;
    let mut present = source::settings(&client).await?;
    // A group with standbys sets these for itself.
    present.retain(|name, _| wanted.contains_key(name) || !["wal_keep_size", "wal_log_hints"].contains(&name.as_str()));
    if present == wanted {
        return Ok(());
    }
    let client = client.once();
    for name in present.keys().chain(wanted.keys()).filter(|name| present.get(*name) != wanted.get(*name)) {
        // Before PostgreSQL 17, ALTER SYSTEM takes only the names that its session knows.
        let introduce = "SELECT set_config($1, '', false) WHERE current_setting($1, true) IS NULL";
        client.execute(introduce, &[name]).await?;
        let reset = format!("ALTER SYSTEM RESET {}", quote::identifier(name));
        client.batch_execute(wanted.get(name).unwrap_or(&reset)).await?;
    }
    Ok(client.batch_execute("SELECT pg_reload_conf()").await?)
}
