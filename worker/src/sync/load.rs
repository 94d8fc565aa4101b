//! Loads a snapshot into a replica's tables, in one sync window.

use super::Setback;
use super::window::{Store, Writer};
use bytes::Bytes;
use futures::SinkExt;
use howdah_common::{failpoint, quote};
use howdah_proto::sync::sync_client::SyncClient;
use howdah_proto::sync::{Replica, SnapshotRequest};
use std::time::Duration;
use tokio::time::{Instant, sleep_until};
use tokio_postgres::types::Type;
use tonic::transport::Channel;

pub enum Loading {
    Copied(u64),
    Indexing,
}

/// With `unlogged`, it replaces the rows of the tables that the log says nothing of, and keeps the position.
pub async fn run(
    writer: &mut Writer<'_>,
    source: &mut SyncClient<Channel>,
    replica: &Replica,
    unlogged: bool,
    report: impl Fn(Loading),
) -> Result<(), Setback> {
    writer.open(&[]).await?;
    let mut batches = source.snapshot(SnapshotRequest { replica: Some(replica.clone()), unlogged }).await?.into_inner();
    let position = batches.message().await?.ok_or_else(|| Setback::unreadable("the snapshot"))?.position;
    let (start, mut copied, mut next) = (Instant::now(), 0, batches.message().await?);
    let tables = writer.stores.chunk_by(|one, next| one.name == next.name);
    for pieces in tables.filter(|pieces| pieces[0].is_unlogged == unlogged) {
        let mut former_states: Vec<Option<String>> = Vec::new();
        for store in pieces {
            let begin = "SELECT howdah.begin_load($1, $2)";
            former_states.push(writer.value(begin, &[(&writer.replica, Type::INT4), (&store.id, Type::OID)]).await?);
        }
        while let Some(rows) = next.take_if(|rows| rows.table == pieces[0].name) {
            copied += rows.lines.len() as u64;
            if let Some(limit) = replica.bytes_per_second.filter(|_| !unlogged) {
                sleep_until(start + Duration::from_secs_f64(copied as f64 / limit as f64)).await;
            }
            let store = pieces.iter().find(|store| store.piece == rows.piece);
            store_lines(writer, store.ok_or_else(|| Setback::unreadable("the snapshot"))?, rows.lines).await?;
            report(Loading::Copied(copied));
            failpoint::reach("worker-sync-while-copying");
            next = batches.message().await?;
        }
        report(Loading::Indexing);
        for (store, former) in pieces.iter().zip(&former_states) {
            writer
                .call("SELECT howdah.end_load($1, $2::jsonb)", &[(&store.id, Type::OID), (former, Type::TEXT)])
                .await?;
        }
    }
    if next.is_some() {
        return Err(Setback::Gap("its tables have been altered".into()));
    }
    writer.close(if unlogged { writer.position.cast_unsigned() } else { position }).await
}

async fn store_lines(writer: &Writer<'_>, store: &Store, lines: Bytes) -> Result<(), Setback> {
    let Some(copying) = &store.copying else {
        let lines = str::from_utf8(&lines).map_err(|_| Setback::unreadable("the snapshot"))?;
        return writer.write(store, &[], &lines.split_terminator('\n').map(as_array).collect::<Vec<_>>()).await;
    };
    let mut sink = std::pin::pin!(writer.client.copy_in(copying).await?);
    sink.send(lines).await?;
    Ok(sink.finish().await.map(drop)?)
}

/// Rewrites a line that `COPY TO` has written.
fn as_array(line: &str) -> String {
    let values: Vec<_> = line.split('\t').map(|field| (field != r"\N").then(|| unescaped(field))).collect();
    quote::array(values.iter().map(Option::as_deref))
}

fn unescaped(field: &str) -> String {
    let mut characters = field.chars();
    let next = || match characters.next()? {
        '\\' => characters.next().map(|escaped| match escaped {
            'b' => '\x08',
            'f' => '\x0c',
            'n' => '\n',
            'r' => '\r',
            't' => '\t',
            'v' => '\x0b',
            other => other,
        }),
        plain => Some(plain),
    };
    std::iter::from_fn(next).collect()
}
