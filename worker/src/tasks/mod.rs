//! One coordinator's stream of tasks. Each lease on it runs by itself, so none can hold up another.

mod cut;
mod durable;
mod lease;
mod port;
mod vote;
mod waiting;

pub use waiting::{Outgoing, Streams};

use crate::Worker;
use crate::replication::Door;
use howdah_proto::backlog::Backlog;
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
    /// Has a holder for each lease that only listens for notifications.
    resting: Arc<()>,
    backlog: Mutex<Backlog>,
}

pub async fn serve(worker: Arc<Worker>, mut requests: Streaming<Request>, events: UnboundedSender<Event>) {
    // Recovery needs the deciders. While one is down, ending the stream fails its tasks instead of leaving them to hang.
    if tokio::time::timeout(lease::COMMIT_PATIENCE, worker.recovered.wait()).await.is_err() {
        return;
    }
    let (leases, resting, backlog) = Default::default();
    let stream = Arc::new(Stream { id: rand::random(), worker: worker.clone(), events, leases, resting, backlog });
    worker.streams.add(&stream);
    let attendant = tokio::spawn(stream.clone().attend());
    while let Ok(Some(request)) = requests.message().await {
        stream.receive(request);
    }
    attendant.abort();
    if worker.mandate.door() == Door::Returning {
        stream.hand_back_the_rest();
    }
    stream.leases.lock().clear();
    worker.pool.end_stream(stream.id);
}

impl Stream {
    fn receive(self: &Arc<Self>, request: Request) {
        let mut backlog = self.backlog.lock();
        let must_wait = match &request.kind {
            Some(Kind::Task(task)) if let Some(opening) = &task.opening => !self.admits(opening),
            Some(Kind::EndSession(_) | Kind::Legacy(_)) => self.worker.mandate.door() == Door::Returning,
            _ => !backlog.is_empty() && backlog.holds(request.lease),
        };
        if !must_wait {
            self.dispatch(request);
        } else if let Some(end) = backlog.push(request) {
            self.events.send(end).ok();
        }
    }

    fn dispatch(self: &Arc<Self>, Request { lease, kind }: Request) {
        match kind {
            Some(Kind::EndSession(session)) => self.worker.pool.end_session(session),
            Some(Kind::Legacy(legacy)) => self.worker.pool.inherit(self.id, legacy),
            Some(Kind::Task(task)) if task.opening.is_some() => {
                let (sender, inbox) = unbounded_channel();
                self.leases.lock().insert(lease, sender);
                tokio::spawn(lease::run(self.worker.clone(), Port::new(lease, self.clone(), inbox), task));
            }
            Some(request) => match self.leases.lock().get(&lease) {
                Some(inbox) => drop(inbox.send(request)),
                None => self.turn_away(lease, &request),
            },
            None => {}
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
