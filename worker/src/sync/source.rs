//! The source's end: it sends a snapshot of a feed's tables, and then their changes.

use super::decode::{self, Message};
use super::walsender::Walsender;
use super::{BATCH_BYTES, Outlet, Setback, giving_way};
use crate::Worker;
use crate::postgres::admin::AdminClient;
use bytes::BytesMut;
use futures::FutureExt;
use howdah_common::failpoint;
use howdah_proto::sync::{Feed, Following, LocateRequest, Publication, Replica, Rows, SnapshotRequest, Table};
use std::collections::BTreeMap;
use std::time::Duration;
use tokio_postgres::types::{PgLsn, Type};
use tonic::Streaming;

/// The slot and the publication of a feed have this name and its id.
pub const PREFIX: &str = "howdah_sync_";

const WRITER_POLL: Duration = Duration::from_millis(20);

struct FeedTable {
    name: String,
    id: u32,
    is_unlogged: bool,
    is_routed: bool,
    is_binary: bool,
    copying: String,
    bytes: i64,
}

async fn tables_of(client: &AdminClient<'_>, replica: &Replica) -> Result<Vec<FeedTable>, Setback> {
    let query = "SELECT name, store, is_unlogged, is_routed, copying, bytes, is_binary FROM howdah.feed_tables($1)";
    let rows = client.query_typed(query, &[(&i64::from(replica.id), Type::INT8)]).await?;
    let table = |row: tokio_postgres::Row| FeedTable {
        name: row.get(0),
        id: row.get(1),
        is_unlogged: row.get(2),
        is_routed: row.get(3),
        copying: row.get(4),
        bytes: row.get(5),
        is_binary: row.get(6),
    };
    Ok(rows.into_iter().map(table).collect())
}

/// Ends whatever streams from a slot, which may serve a target that has been paused or cut off.
async fn free_slot(client: &AdminClient<'_>, slot: &str) -> Result<bool, Setback> {
    let query = "SELECT wal_status <> 'lost', pg_terminate_backend(active_pid, 2000) \
        FROM pg_replication_slots WHERE slot_name = $1";
    Ok(client.query_typed(query, &[(&slot, Type::TEXT)]).await?.first().is_some_and(|row| row.get(0)))
}

pub async fn drop_slot(client: &AdminClient<'_>, slot: &str) -> Result<(), Setback> {
    free_slot(client, slot).await?;
    let query = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = $1";
    Ok(client.query_typed(query, &[(&slot, Type::TEXT)]).await.map(drop)?)
}

pub async fn publish(worker: &Worker, replica: &Replica) -> Result<Publication, Setback> {
    let client = worker.admin.connect(&replica.database).await?;
    drop_slot(&client, &format!("{PREFIX}{}", replica.id)).await?;
    let begin = "SELECT howdah.begin_feed($1::jsonb)::text";
    let tables = client.query_typed_one(begin, &[(&replica.description, Type::TEXT)]).await?.get(0);
    drop(client);
    let id = i64::from(replica.id);
    let mut writers: Option<Vec<String>> = None;
    let client = loop {
        let client = worker.admin.connect(&replica.database).await?;
        let query = "SELECT ARRAY(SELECT w FROM howdah.unaware_writers($1) w WHERE $2 IS NULL OR w = ANY ($2))";
        let left = client.query_typed_one(query, &[(&id, Type::INT8), (&writers, Type::TEXT_ARRAY)]).await?;
        if writers.insert(left.get(0)).is_empty() {
            break client;
        }
        drop(client);
        tokio::time::sleep(WRITER_POLL).await;
    };
    client.query_typed("SELECT howdah.publish($1)", &[(&id, Type::INT8)]).await?;
    failpoint::reach("worker-sync-after-publish");
    Ok(Publication { tables, bytes: tables_of(&client, replica).await?.iter().map(|it| it.bytes as u64).sum() })
}

pub async fn snapshot(worker: &Worker, request: SnapshotRequest, outlet: Outlet<Rows>) -> Result<(), Setback> {
    let replica = request.replica.unwrap_or_default();
    let tables = tables_of(&worker.admin.connect(&replica.database).await?, &replica).await?;
    let mut sender = Walsender::open(worker, &replica.database).await?;
    let position = match request.unlogged {
        true => 0,
        false => sender.begin_at_new_slot(&format!("{PREFIX}{}", replica.id), false).await?,
    };
    outlet.send(Ok(Rows { position, ..Rows::default() })).await?;
    failpoint::reach("worker-sync-after-slot");
    for table in tables.iter().filter(|table| table.is_unlogged == request.unlogged) {
        let rows = |piece, data: BytesMut| Rows {
            position,
            table: table.name.clone(),
            piece,
            data: data.freeze(),
            is_binary: table.is_binary,
        };
        let mut pieces = BTreeMap::<u32, BytesMut>::new();
        sender.send(&table.copying);
        while let Some(line) = sender.next().await? {
            let (piece, line) = if table.is_routed { routed(&line)? } else { (0, &line[..]) };
            let lines = pieces.entry(piece).or_default();
            lines.extend_from_slice(line);
            if lines.len() >= BATCH_BYTES {
                outlet.send(Ok(rows(piece, lines.split()))).await?;
            }
        }
        for (piece, lines) in pieces {
            outlet.send(Ok(rows(piece, lines))).await?;
        }
    }
    Ok(())
}

/// Takes the number of its piece off a line.
fn routed(line: &[u8]) -> Result<(u32, &[u8]), Setback> {
    let parts = line.iter().position(|&byte| byte == b'\t').map(|tab| (&line[..tab], &line[tab + 1..]));
    let parsed = parts.and_then(|(piece, rest)| Some((str::from_utf8(piece).ok()?.parse().ok()?, rest)));
    parsed.ok_or_else(|| Setback::unreadable("a row of the snapshot"))
}

pub async fn locate(worker: &Worker, request: LocateRequest) -> Result<u64, Setback> {
    let replica = request.replica.unwrap_or_default();
    // A distributed commit is acknowledged before each of its groups has committed.
    worker.recovered.wait().await;
    worker.gate.pass(u64::MAX).await;
    let query = match request.is_final {
        true => "SELECT pg_logical_emit_message(true, 'howdah', '') FROM howdah.feed_of($1)",
        false => "SELECT pg_current_wal_flush_lsn() FROM howdah.feed_of($1)",
    };
    let client = worker.admin.connect(&replica.database).await?;
    let position: PgLsn = client.query_typed_one(query, &[(&i64::from(replica.id), Type::INT8)]).await?.get(0);
    // A deposed primary knows nothing of its successor's commits.
    match worker.mandate.is_serving() {
        true => Ok(position.into()),
        false => Err(Setback::Passing("its source is not its group's primary".into())),
    }
}

/// A snapshot in which the source's checksums are to be taken, and the position that it stands for.
struct Checkpoint {
    sender: Walsender,
    position: u64,
}

struct Stream<'a> {
    worker: &'a Worker,
    replica: Replica,
    outlet: Outlet<Feed>,
    tables: Vec<FeedTable>,
    unsent: Feed,
    unsent_bytes: usize,
    is_in_transaction: bool,
    /// The last boundary between transactions that has been read.
    position: u64,
    checkpoint: Option<Checkpoint>,
}

pub async fn follow(worker: &Worker, mut requests: Streaming<Following>, outlet: Outlet<Feed>) -> Result<(), Setback> {
    let Some(Following { replica: Some(replica), position, .. }) = requests.message().await? else { return Ok(()) };
    let slot = format!("{PREFIX}{}", replica.id);
    let client = worker.admin.connect(&replica.database).await?;
    let tables = tables_of(&client, &replica).await?;
    if !free_slot(&client, &slot).await? {
        return Err(Setback::Gap("its source no longer has the changes that it needs".into()));
    }
    drop(client);
    let mut sender = Walsender::open(worker, &replica.database).await?;
    let options = format!("proto_version '1', publication_names '{slot}', messages 'true'");
    sender.send(&format!("START_REPLICATION SLOT {slot} LOGICAL {} ({options})", PgLsn::from(position)));
    let (unsent, checkpoint) = Default::default();
    let mut stream = Stream {
        worker,
        replica,
        outlet,
        tables,
        unsent,
        unsent_bytes: 0,
        is_in_transaction: false,
        position,
        checkpoint,
    };
    loop {
        tokio::select! {
            request = requests.message() => {
                let Some(request) = request? else { return Ok(()) };
                sender.confirm(request.position);
                if request.compares {
                    stream.set_checkpoint().await?;
                }
            }
            data = sender.next() => {
                // All that has arrived leaves in one message.
                let mut next = Some(data);
                while let Some(data) = next {
                    stream.read(&data?.ok_or_else(|| Setback::Passing("its stream has ended".into()))?).await?;
                    next = if stream.has_flushed() { None } else { sender.next().now_or_never() };
                }
                if !stream.is_in_transaction && !stream.has_flushed() {
                    stream.flush().await?;
                }
            }
        }
    }
}

impl Stream<'_> {
    fn has_flushed(&self) -> bool {
        self.unsent_bytes == 0
    }

    async fn read(&mut self, data: &[u8]) -> Result<(), Setback> {
        self.unsent_bytes += data.len();
        match decode::message(data).ok_or_else(|| Setback::unreadable("a logical change"))? {
            Message::Begin(commit) => {
                self.pass_checkpoint(commit).await?;
                self.is_in_transaction = true;
            }
            Message::Commit(end) => (self.is_in_transaction, self.position) = (false, end),
            Message::Progress(end) if !self.is_in_transaction => {
                self.position = self.position.max(end);
                self.pass_checkpoint(end).await?;
            }
            Message::Table { id, columns } => {
                let name = self.tables.iter().find(|table| table.id == id).map(|table| table.name.clone());
                self.unsent.tables.push(Table { id, name: name.unwrap_or_default(), columns });
            }
            Message::Change(change) => self.unsent.changes.push(change),
            Message::Truncate => return Err(Setback::Gap("its tables have been truncated".into())),
            Message::Progress(_) | Message::Other => {}
        }
        if self.unsent_bytes >= BATCH_BYTES { self.flush().await } else { Ok(()) }
    }

    async fn flush(&mut self) -> Result<(), Setback> {
        let position = (!self.is_in_transaction).then_some(self.position);
        self.unsent_bytes = 0;
        Ok(self.outlet.send(Ok(Feed { position, ..std::mem::take(&mut self.unsent) })).await?)
    }

    /// A new slot is the one way to learn a snapshot's position without stopping the writers.
    async fn set_checkpoint(&mut self) -> Result<(), Setback> {
        let mut sender = Walsender::open(self.worker, &self.replica.database).await?;
        let position = sender.begin_at_new_slot(&format!("howdah_sum_{:x}", rand::random::<u64>()), true).await?;
        self.checkpoint = Some(Checkpoint { sender, position });
        Ok(())
    }

    /// No commit before `position` is still to come.
    async fn pass_checkpoint(&mut self, position: u64) -> Result<(), Setback> {
        let Some(mut checkpoint) = self.checkpoint.take_if(|it| it.position <= position) else { return Ok(()) };
        self.unsent.is_checkpoint = true;
        self.flush().await?;
        let query = format!("SELECT howdah.feed_checksums({})", self.replica.id);
        let checksums = giving_way(&self.worker.admin, checkpoint.sender.run(&query)).await?.pop();
        Ok(self.outlet.send(Ok(Feed { checksums, ..Feed::default() })).await?)
    }
}
