//! The leader's side of [`crate::pauses`].

use crate::Coordinator;
use futures::future::{join_all, try_join_all};
use howdah_common::ids::{DatabaseId, SchemaVersion};
use howdah_proto::pauses::pauses_client::PausesClient;
use howdah_proto::pauses::{Hold, Paused, Pausing};
use std::time::Duration;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::timeout;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, Streaming};

const CONNECT_TIME: Duration = Duration::from_secs(2);

/// A pause on each coordinator that answers. Dropping it lifts it.
pub struct Pause {
    database: DatabaseId,
    shards: u64,
    streams: Vec<(UnboundedSender<Pausing>, Streaming<Paused>)>,
}

impl Pause {
    /// It holds nothing back yet.
    pub async fn open(coordinator: &Coordinator, database: DatabaseId, shards: u64) -> Pause {
        let open = |address: String| async move {
            let mut client = PausesClient::new(coordinator.identity.endpoint(&address)?.connect().await?);
            let (requests, outgoing) = unbounded_channel();
            anyhow::Ok((requests, client.pause(UnboundedReceiverStream::new(outgoing)).await?.into_inner()))
        };
        let members = coordinator.catalog.status().members.into_iter();
        let opened = join_all(members.map(|(_, address)| timeout(CONNECT_TIME, open(address)))).await;
        Pause { database, shards, streams: opened.into_iter().flatten().flatten().collect() }
    }

    pub async fn hold(&mut self, hold: Hold, patience: Duration) -> Result<(), Status> {
        let (database, shards, patience_ms) = (self.database.0, self.shards, patience.as_millis() as u64);
        try_join_all(self.ask(Pausing { database, shards, patience_ms, hold: hold.into(), schema_version: None }))
            .await
            .map(drop)
    }

    pub async fn lift(mut self, version: SchemaVersion) {
        join_all(self.ask(Pausing { schema_version: Some(version.0), ..Pausing::default() })).await;
    }

    fn ask(&mut self, request: Pausing) -> impl Iterator<Item = impl Future<Output = Result<Option<Paused>, Status>>> {
        self.streams.iter_mut().map(move |(requests, replies)| {
            requests.send(request).ok();
            replies.message()
        })
    }
}
