//! Makes a joining worker's PostgreSQL like any other group's. Each copy starts from nothing, so none has to be repaired.

use super::source;
use super::tools::Tools;
use crate::Worker;
use crate::postgres::admin::FIRST_DATABASE;
use anyhow::Context;
use futures::{SinkExt, TryStreamExt};
use howdah_common::{failpoint, quote};
use howdah_proto::joining::joining_client::JoiningClient;
use howdah_proto::joining::{self as proto, Chunk, DatabaseName, KnownRows, Nothing};
use std::collections::BTreeMap;
use std::pin::pin;
use tonic::Streaming;
use tonic::transport::Channel;

/// A worker needs one of them to start, so they are replaced one at a time, each from the other.
const LASTING: [&str; 2] = [FIRST_DATABASE, "template1"];
const USERS_ROLES: &str = "SELECT rolname::text FROM pg_roles WHERE oid >= 16384";

/// The reference tables of each database.
pub type References = BTreeMap<String, Vec<String>>;
type Home = JoiningClient<Channel>;

/// What this side reads of `howdah.describe_for_joining`.
#[derive(serde::Deserialize)]
struct Records {
    hidden: Vec<String>,
    references: Vec<String>,
}

pub async fn schema(worker: &Worker, tools: &Tools, address: &str) -> anyhow::Result<References> {
    let mut home = connect(worker, address).await?;
    let databases = home.describe_server(Nothing {}).await.map_err(said)?.into_inner().databases;
    wipe(worker).await.context("cannot remove an earlier copy")?;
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

async fn wipe(worker: &Worker) -> anyhow::Result<()> {
    let present = source::describe_server(worker).await?.databases;
    for name in present.iter().filter(|name| !LASTING.contains(&name.as_str())) {
        drop_database(worker, name).await?;
    }
    let roles = worker.admin.connect_anywhere().await?.query(USERS_ROLES, &[]).await?;
    // Objects in them would keep the roles from being dropped.
    let is_soiled = |name: &&str| !roles.is_empty() || !present.iter().any(|it| it == name);
    let mut soiled: Vec<_> = LASTING.into_iter().filter(is_soiled).collect();
    soiled.sort_by_key(|name| present.iter().any(|it| it == name));
    for name in soiled {
        drop_database(worker, name).await?;
        let client = worker.admin.connect(other_than(name)).await?.once();
        client.batch_execute(&format!("CREATE DATABASE {name} TEMPLATE template0")).await?;
    }
    let client = worker.admin.connect_anywhere().await?.once();
    if !roles.is_empty() {
        let names = Vec::from_iter(roles.iter().map(|row| quote::identifier(row.get(0)))).join(", ");
        let release = "SET LOCAL session_replication_role = replica";
        client.batch_execute(&format!("{release}; DROP OWNED BY {names}; DROP ROLE {names}")).await?;
    }
    Ok(client.batch_execute("ALTER ROLE postgres RESET ALL; ALTER ROLE ALL RESET ALL").await?)
}

fn other_than(database: &str) -> &'static str {
    LASTING[usize::from(database == LASTING[0])]
}

async fn drop_database(worker: &Worker, name: &str) -> anyhow::Result<()> {
    worker.pool.disconnect(name);
    worker.monitor.disconnect(name);
    let client = worker.admin.connect(other_than(name)).await?.once();
    if client.query_opt("SELECT FROM pg_database WHERE datname = $1", &[&name]).await?.is_some() {
        // Unlike ALTER DATABASE, this also works for one whose drop was cut short.
        client.execute("UPDATE pg_database SET datistemplate = false WHERE datname = $1", &[&name]).await?;
        client.batch_execute(&format!("DROP DATABASE {} WITH (FORCE)", quote::identifier(name))).await?;
    }
    Ok(())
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
    let adoption = client.transaction().await?;
    adoption.batch_execute("SET LOCAL idle_in_transaction_session_timeout = 0; SELECT pg_current_xact_id()").await?;
    tools.fill_database(&archive, name, &records.hidden).await?;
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
