//! One coordinator's stream of tasks. Each lease on it runs by itself, so none can hold up another.

mod cut;
mod lease;
mod port;
mod vote;

use crate::Worker;
use howdah_proto::tasks::event::End;
use howdah_proto::tasks::request::Kind;
use howdah_proto::tasks::{Event, Request};
use parking_lot::Mutex;
use port::Port;
use rustc_hash::FxHashMap;
use std::sync::Arc;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tonic::Streaming;

/// What the leases of one stream share.
struct Stream {
    id: u64,
    worker: Arc<Worker>,
    /// Bounded by each lease's credit.
    events: UnboundedSender<Event>,
    leases: Mutex<FxHashMap<u64, UnboundedSender<Kind>>>,
}

pub async fn serve(worker: Arc<Worker>, mut requests: Streaming<Request>, events: UnboundedSender<Event>) {
    // Recovery needs the deciders. While one is down, ending the stream fails its tasks instead of leaving them to hang.
    if tokio::time::timeout(lease::COMMIT_PATIENCE, worker.recovered.wait()).await.is_err() {
        return;
    }
    let stream = Arc::new(Stream { id: rand::random(), worker: worker.clone(), events, leases: Mutex::default() });
    while let Ok(Some(Request { lease, kind: Some(kind) })) = requests.message().await {
        match kind {
            Kind::EndSession(session) => worker.pool.end_session(session),
            Kind::Task(task) if task.opening.is_some() => {
                let (sender, inbox) = unbounded_channel();
                stream.leases.lock().insert(lease, sender);
                tokio::spawn(lease::run(worker.clone(), Port::new(lease, stream.clone(), inbox), task));
            }
            kind => stream.deliver(lease, kind),
        }
    }
    stream.leases.lock().clear();
    worker.pool.end_stream(stream.id);
}

impl Stream {
    fn deliver(&self, lease: u64, request: Kind) {
        match self.leases.lock().get(&lease) {
            Some(inbox) => drop(inbox.send(request)),
            None => self.turn_away(lease, &request),
        }
    }

    /// Answers a request to a lease that has ended, if it expects an answer.
    fn turn_away(&self, lease: u64, request: &Kind) {
        if matches!(request, Kind::Task(_) | Kind::Verdict(_)) {
            let end = Some(End::Broken("the transaction's connection has ended".into()));
            self.events.send(Event { lease, end, ..Event::default() }).ok();
        }
    }
}
