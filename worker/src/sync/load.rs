//! Loads a snapshot into a replica's tables, in one sync window.

use super::Setback;
use super::window::{Store, Writer};
use bytes::Bytes;
use futures::SinkExt;
use howdah_common::{failpoint, quote};
use howdah_proto::sync::sync_client::SyncClient;
use howdah_proto::sync::{Replica, Rows, SnapshotRequest};
use std::pin::Pin;
use std::time::Duration;
use tokio::time::{Instant, sleep_until};
use tokio_postgres::CopyInSink;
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
    // Nothing is written before this: a new slot waits for every writer in its group, which may be this one.
    let freezes = replica.cuts_over && !unlogged;
    if freezes {
        writer.call("SELECT howdah.renew_stores($1)", &[(&writer.replica, Type::INT4)]).await?;
    }
    let (start, mut copied, mut next) = (Instant::now(), 0, batches.message().await?);
    let tables = writer.stores.chunk_by(|one, next| one.name == next.name);
    for pieces in tables.filter(|pieces| pieces[0].is_unlogged == unlogged) {
        let mut former_states: Vec<Option<String>> = Vec::new();
        for store in pieces {
            let begin = "SELECT howdah.begin_load($1, $2)";
            former_states.push(writer.value(begin, &[(&writer.replica, Type::INT4), (&store.id, Type::OID)]).await?);
        }
        let mut loader = Loader { writer, freezes, copy: None };
        while let Some(rows) = next.take_if(|rows| rows.table == pieces[0].name) {
            copied += rows.data.len() as u64;
            if let Some(limit) = replica.bytes_per_second.filter(|_| !unlogged) {
                sleep_until(start + Duration::from_secs_f64(copied as f64 / limit as f64)).await;
            }
            let store = pieces.iter().find(|store| store.piece == rows.piece);
            loader.store(store.ok_or_else(|| Setback::unreadable("the snapshot"))?, rows).await?;
            report(Loading::Copied(copied));
            failpoint::reach("worker-sync-while-copying");
            next = batches.message().await?;
        }
        loader.finish().await?;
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

struct Loader<'a> {
    writer: &'a Writer<'a>,
    freezes: bool,
    /// The `COPY` that is under way, and its table.
    copy: Option<(u32, Pin<Box<CopyInSink<Bytes>>>)>,
}

impl Loader<'_> {
    async fn store(&mut self, store: &Store, rows: Rows) -> Result<(), Setback> {
        if self.copy.as_ref().is_some_and(|(table, _)| *table != store.id) {
            self.finish().await?;
        }
        let Some(copying) = &store.copying else {
            let lines = str::from_utf8(&rows.data).map_err(|_| Setback::unreadable("the snapshot"))?;
            return self
                .writer
                .write(store, &[], &lines.split_terminator('\n').map(as_array).collect::<Vec<_>>())
                .await;
        };
        let (_, sink) = match &mut self.copy {
            Some(copy) => copy,
            None => {
                let (format, freezes) =
                    (if rows.is_binary { "binary" } else { "text" }, self.freezes && !store.is_entries);
                let sink =
                    self.writer.client.copy_in(&format!("{copying} (FORMAT {format}, FREEZE {freezes})")).await?;
                self.copy.insert((store.id, Box::pin(sink)))
            }
        };
        Ok(sink.send(rows.data).await?)
    }

    async fn finish(&mut self) -> Result<(), Setback> {
        if let Some((_, mut sink)) = self.copy.take() {
            sink.as_mut().finish().await?;
        }
        Ok(())
    }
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
