//! Carries a standby's connections to its primary's PostgreSQL over the workers' mutual TLS, so that PostgreSQL needs
//! no port. A connection lasts no longer than the term that it was made in.

use super::member::assignment;
use super::{Site, following};
use crate::Worker;
use futures::stream::{BoxStream, FuturesUnordered};
use futures::{StreamExt, future, stream};
use howdah_common::group::Group;
use howdah_proto::replication::Chunk;
use howdah_proto::replication::replication_client::ReplicationClient;
use std::cell::{Cell, OnceCell};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};
use tokio_util::io::ReaderStream;
use tonic::transport::Channel;
use tonic::{Status, Streaming};

/// Only names the socket, which lies beside PostgreSQL's own.
pub const PORT: u16 = 5433;
const CHUNK_BYTES: usize = 128 << 10;
const CONNECT_PATIENCE: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(25);

/// The standby's end.
#[derive(Default)]
pub struct Entrance {
    listener: OnceCell<UnixListener>,
    open: Cell<u32>,
    has_opened: Cell<bool>,
}

struct Passage<'a>(&'a Entrance);

impl Drop for Passage<'_> {
    fn drop(&mut self) {
        self.0.open.update(|open| open - 1);
    }
}

impl Entrance {
    /// Whether a connection has reached the primary since the last call.
    pub fn was_used(&self) -> bool {
        self.has_opened.replace(self.open.get() > 0)
    }

    pub async fn serve(&self, site: &Site) -> anyhow::Result<()> {
        let listener = match self.listener.get() {
            Some(listener) => listener,
            None => site.supervisor.listen_beside(PORT).map(|listener| self.listener.get_or_init(|| listener))?,
        };
        let mut connections = FuturesUnordered::new();
        loop {
            tokio::select! {
                accepted = listener.accept() => connections.push(self.carry(site, accepted?.0)),
                Some(()) = connections.next() => {}
            }
        }
    }

    async fn carry(&self, site: &Site, client: UnixStream) {
        let member = &site.member;
        let (group, primary) = loop {
            let group = member.await_group(|group| !group.is_deposed()).await;
            tokio::select! {
                connected = timeout(CONNECT_PATIENCE, connect(site, &group)) => match connected {
                    Ok(Ok(primary)) => break (group, primary),
                    _ => sleep(RETRY_PAUSE).await,
                },
                _ = member.await_group(|now| now.term != group.term) => {}
            }
        };
        self.open.update(|open| open + 1);
        self.has_opened.set(true);
        let _passage = Passage(self);
        tokio::select! {
            biased;
            _ = member.await_group(|now| now.term != group.term) => {}
            outcome = relay(site, &group, primary, client) => tracing::debug!(?outcome, "a tunnel has ended"),
        }
    }
}

/// A connection of its own, so that a base backup holds up no lease.
async fn connect(site: &Site, group: &Group) -> anyhow::Result<ReplicationClient<Channel>> {
    let mut primary = ReplicationClient::new(site.identity.endpoint(&group.address)?.connect().await?);
    following::attach(&mut primary, &site.member, false).await?;
    Ok(primary)
}

async fn relay(
    site: &Site,
    group: &Group,
    mut primary: ReplicationClient<Channel>,
    client: UnixStream,
) -> anyhow::Result<()> {
    let (reader, mut writer) = client.into_split();
    let opening = Chunk { assignment: Some(assignment(&group.name, group)), ..Chunk::default() };
    let data = ReaderStream::with_capacity(reader, CHUNK_BYTES).scan((), |(), data| future::ready(data.ok()));
    let outgoing = stream::iter([opening]).chain(data.map(|data| Chunk { data, ..Chunk::default() }));
    let mut incoming = primary.tunnel(outgoing).await?.into_inner();
    while let Some(chunk) = incoming.message().await? {
        site.member.streamed_version.fetch_max(chunk.schema_version, SeqCst);
        writer.write_all(&chunk.data).await?;
    }
    Ok(())
}

/// The primary's end.
pub(super) async fn exit(
    worker: Arc<Worker>,
    mut incoming: Streaming<Chunk>,
) -> std::io::Result<BoxStream<'static, Result<Chunk, Status>>> {
    let (reader, mut writer) = UnixStream::connect(worker.pool.socket_path()).await?.into_split();
    tokio::spawn(async move {
        while let Ok(Some(chunk)) = incoming.message().await
            && writer.write_all(&chunk.data).await.is_ok()
        {}
    });
    // A version is raised before its commit, so it is never behind the data.
    let chunk = move |data: std::io::Result<_>| {
        Ok(Chunk { data: data?, schema_version: worker.schema_version(), assignment: None })
    };
    Ok(ReaderStream::with_capacity(reader, CHUNK_BYTES).map(chunk).boxed())
}
