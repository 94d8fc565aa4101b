//! What the home group's worker tells one that joins.

use crate::Worker;
use crate::service::unavailable;
use bytes::{Bytes, BytesMut};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use howdah_common::quote;
use howdah_proto::joining::{Chunk, KnownRows, Records, Server};
use howdah_proto::tasks::BATCH_BYTES;
use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use tokio::sync::mpsc;
use tokio_postgres::Client;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

pub type Chunks = BoxStream<'static, Result<Chunk, Status>>;

const DATABASES: &str = "SELECT datname::text FROM pg_database WHERE datname <> 'template0' AND datconnlimit <> -2";
const SET_FOR_ALL_ROLES: &str =
    "SELECT unnest(setconfig) FROM pg_db_role_setting WHERE setdatabase = 0 AND setrole = 0";
/// Settings of replication and archiving belong to one group. Those that list names must be given item by item.
const SETTINGS: &str = r#"
    SELECT name, format('ALTER SYSTEM SET %I = %s', name, coalesce(
        (SELECT string_agg(quote_literal(coalesce(replace(item[1], '""', '"'), item[2])), ', ')
         FROM regexp_matches(setting, '"((?:[^"]|"")*)"|([^", ]+)', 'g') item
         WHERE name ~ '^(search_path|temp_tablespaces|.*_libraries)$'), quote_literal(setting)))
    FROM pg_file_settings
    WHERE sourcefile LIKE '%postgresql.auto.conf'
      AND name !~ '^(synchronous_standby_names|primary_.*|recovery_.*|restore_command|archive_.*|default_transaction_read_only)$'"#;

pub async fn describe_server(worker: &Worker) -> anyhow::Result<Server> {
    let client = worker.admin.connect_anywhere().await?;
    let databases = client.query(DATABASES, &[]).await?.iter().map(|row| row.get(0)).collect();
    let settings_of_all_roles = client.query(SET_FOR_ALL_ROLES, &[]).await?.iter().map(|row| row.get(0)).collect();
    Ok(Server { databases, settings_of_all_roles, settings: settings(&client).await? })
}

pub async fn settings(client: &Client) -> anyhow::Result<HashMap<String, String>> {
    Ok(client.query(SETTINGS, &[]).await?.iter().map(|row| (row.get(0), row.get(1))).collect())
}

pub async fn describe_database(worker: &Worker, database: &str) -> anyhow::Result<Records> {
    // An idle connection would stop the database being dropped.
    let client = worker.admin.connect(database).await?.once();
    if !crate::schema::is_installed(&*client).await? {
        return Ok(Records { json: None });
    }
    Ok(Records { json: client.query_one("SELECT howdah.describe_for_joining()::text", &[]).await?.get(0) })
}

pub fn in_chunks(whole: Vec<u8>) -> Chunks {
    let whole = Bytes::from(whole);
    let starts = (0..whole.len()).step_by(BATCH_BYTES);
    let chunk = move |start: usize| Ok(Chunk { data: whole.slice(start..whole.len().min(start + BATCH_BYTES)) });
    futures::stream::iter(starts.map(chunk)).boxed()
}

pub fn changed_rows(worker: Arc<Worker>, known: KnownRows) -> Chunks {
    let (sender, receiver) = mpsc::channel(2);
    tokio::spawn(async move {
        if let Err(error) = send_changed_rows(&worker, &known, &sender).await {
            sender.send(Err(unavailable(error))).await.ok();
        }
    });
    ReceiverStream::new(receiver).boxed()
}

async fn send_changed_rows(
    worker: &Worker,
    known: &KnownRows,
    sender: &mpsc::Sender<Result<Chunk, Status>>,
) -> anyhow::Result<()> {
    let client = worker.admin.connect(&known.database).await?;
    let (table, fingerprints) = (quote::literal(&known.table), quote::literal(&known.fingerprints));
    let copy = format!("COPY (SELECT * FROM howdah.changed_rows({table}, {fingerprints})) TO STDOUT");
    let mut rows = pin!(client.copy_out(&copy).await?);
    let mut batch = BytesMut::new();
    while let Some(row) = rows.try_next().await? {
        batch.extend_from_slice(&row);
        if batch.len() >= BATCH_BYTES {
            sender.send(Ok(Chunk { data: batch.split().freeze() })).await?;
        }
    }
    Ok(sender.send(Ok(Chunk { data: batch.freeze() })).await?)
}
