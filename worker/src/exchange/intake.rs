//! The receiving end.

use super::QUEUED_BATCHES;
use crate::Worker;
use anyhow::Context;
use bytes::Bytes;
use howdah_proto::tasks::Batch;
use parking_lot::Mutex;
use std::collections::HashMap;
use std::sync::Arc;
use tokio::sync::mpsc::{Receiver, Sender, channel};

const CLOSED: &str = "its receiver has stopped";

/// The scratch tables that are being loaded, by name.
#[derive(Default)]
pub struct Intakes(Mutex<HashMap<String, Sender<Bytes>>>);

impl Intakes {
    /// Waits while the load is behind.
    pub async fn feed(&self, batch: Batch) -> anyhow::Result<()> {
        let queue = self.0.lock().get(&batch.scratch_table).cloned().context(CLOSED)?;
        queue.send(batch.rows).await.ok().context(CLOSED)
    }
}

pub struct Intake {
    worker: Arc<Worker>,
    scratch_table: String,
    queue: Receiver<Bytes>,
}

impl Intake {
    pub fn open(worker: Arc<Worker>, scratch_table: &str) -> Self {
        let (sender, queue) = channel(QUEUED_BATCHES);
        worker.intakes.0.lock().insert(scratch_table.into(), sender);
        Intake { worker, scratch_table: scratch_table.into(), queue }
    }

    pub async fn next(&mut self) -> Option<Bytes> {
        self.queue.recv().await
    }

    pub fn queued(&mut self) -> Option<Bytes> {
        self.queue.try_recv().ok()
    }
}

impl Drop for Intake {
    fn drop(&mut self) {
        self.worker.intakes.0.lock().remove(&self.scratch_table);
    }
}
