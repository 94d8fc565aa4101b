//! The sending end.

use super::QUEUED_BATCHES;
use crate::Worker;
use crate::postgres::script::Script;
use anyhow::{anyhow, ensure};
use bytes::{BufMut, Bytes, BytesMut};
use futures::StreamExt;
use howdah_proto::tasks::{BATCH_BYTES, Batch, Diversion, HashRange, Outlet, range_of};
use std::sync::Arc;
use tokio::sync::mpsc::{Receiver, Sender, channel};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;

pub struct Outlets {
    pipes: Vec<Pipe>,
    ranges: Vec<HashRange>,
    has_stray_row: bool,
}

struct Pipe {
    /// The body of a `DataRow` is also a row of a binary `COPY`.
    rows: BytesMut,
    queue: Sender<Bytes>,
    carrier: AbortOnDropHandle<anyhow::Result<()>>,
}

impl Outlets {
    pub fn open(worker: &Arc<Worker>, diversion: Diversion) -> Self {
        let pipe = |outlet| {
            let (queue, batches) = channel(QUEUED_BATCHES);
            let carrier = AbortOnDropHandle::new(tokio::spawn(carry(worker.clone(), outlet, batches)));
            Pipe { rows: BytesMut::new(), queue, carrier }
        };
        let pipes = diversion.outlets.into_iter().map(pipe).collect();
        Outlets { pipes, ranges: diversion.ranges, has_stray_row: false }
    }

    pub fn take_rows(&mut self, script: &mut Script) {
        script.divert_rows(|row| {
            if self.ranges.is_empty() {
                return self.pipes.iter_mut().for_each(|pipe| pipe.rows.put_slice(row));
            }
            match range_of(&self.ranges, row).and_then(|at| self.pipes.get_mut(self.ranges[at].outlet as usize)) {
                Some(pipe) => pipe.rows.put_slice(row),
                None => self.has_stray_row = true,
            }
        });
    }

    pub fn has_batch(&self) -> bool {
        self.pipes.iter().any(Pipe::has_batch)
    }

    /// It is safe to abandon.
    pub async fn send_batches(&mut self) -> anyhow::Result<()> {
        for pipe in self.pipes.iter_mut().filter(|pipe| pipe.has_batch()) {
            pipe.send().await?;
        }
        Ok(())
    }

    /// Returns once every receiver has all its rows.
    pub async fn finish(mut self) -> anyhow::Result<()> {
        ensure!(!self.has_stray_row, "a row has no place to go");
        for pipe in self.pipes.iter_mut().filter(|pipe| !pipe.rows.is_empty()) {
            pipe.send().await?;
        }
        // A carrier ends once its queue is dropped.
        let carriers: Vec<_> = self.pipes.into_iter().map(|pipe| pipe.carrier).collect();
        futures::future::try_join_all(carriers).await?.into_iter().collect()
    }
}

impl Pipe {
    fn has_batch(&self) -> bool {
        self.rows.len() >= BATCH_BYTES
    }

    async fn send(&mut self) -> anyhow::Result<()> {
        let Ok(room) = self.queue.reserve().await else {
            return (&mut self.carrier).await?.and(Err(anyhow!("its receiver has stopped early")));
        };
        room.send(self.rows.split().freeze());
        Ok(())
    }
}

async fn carry(worker: Arc<Worker>, outlet: Outlet, batches: Receiver<Bytes>) -> anyhow::Result<()> {
    let Outlet { group, address, scratch_table } = outlet;
    let mut batches =
        ReceiverStream::new(batches).map(move |rows| Batch { scratch_table: scratch_table.clone(), rows });
    if group == worker.group.0 {
        while let Some(batch) = batches.next().await {
            worker.intakes.feed(batch).await?;
        }
        return Ok(());
    }
    let delivered = worker.cluster.connect_to_worker(&address).await?.deliver(batches).await;
    delivered.map(drop).map_err(|status| anyhow!("{}", status.message()))
}
