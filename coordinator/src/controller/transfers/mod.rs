//! Moves, splits and replicas of shards.
//!
//! Raft's leader has a driver for each running transfer and each replica. It keeps no state that matters: it tells the
//! targets what to keep, and acts on what they report. So a new leader goes on from wherever the last one stopped.

mod cut_over;
mod driver;
mod ends;
mod jobs;
mod pausing;
mod precedence;
mod tidying;

use crate::Coordinator;
use howdah_common::jobs::{Job, Transfer};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;
use tokio_util::task::AbortOnDropHandle;

const LEADER_POLL: Duration = Duration::from_millis(200);

pub async fn drive_transfers(coordinator: Arc<Coordinator>) {
    // Pauses that overlapped would keep each other from closing.
    let turn = Arc::new(tokio::sync::Mutex::new(()));
    let (mut drivers, mut tidying, mut catalog) = (HashMap::new(), None, coordinator.catalog.watch());
    loop {
        let jobs = catalog.borrow_and_update().jobs.clone();
        let is_needed = jobs.last_copy.0 > 0 && coordinator.catalog.status().leader == Some(coordinator.id);
        let running = jobs.all.values().flat_map(|job| job.running().map(move |transfer| (transfer, bandwidth(job))));
        let wanted = running.chain(jobs.replicas.iter().map(|replica| (replica, None))).filter(|_| is_needed);
        let mut earlier = std::mem::take(&mut drivers);
        for (transfer, bandwidth) in wanted {
            let start = || {
                let driver = driver::run(coordinator.clone(), Transfer::clone(transfer), bandwidth, turn.clone());
                AbortOnDropHandle::new(tokio::spawn(driver))
            };
            let key = (transfer.id(), transfer.is_pending());
            drivers.insert(key, earlier.remove(&key).unwrap_or_else(start));
        }
        drop(earlier);
        let start = || AbortOnDropHandle::new(tokio::spawn(tidying::run(coordinator.clone())));
        tidying = is_needed.then(|| tidying.unwrap_or_else(start));
        tokio::time::timeout(LEADER_POLL, catalog.changed()).await.ok();
    }
}

/// One transfer's share.
fn bandwidth(job: &Job) -> Option<u64> {
    job.pace.bytes_per_second.map(|all| (all / job.running().count().max(1) as u64).max(1))
}
