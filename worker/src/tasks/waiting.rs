//! Keeps new leases waiting while the worker may not serve, and gives them back if it never will again.

use super::Stream;
use crate::Worker;
use crate::replication::{Door, PATIENCE};
use futures::FutureExt;
use futures::future::BoxFuture;
use howdah_proto::tasks::event::End;
use howdah_proto::tasks::request::Kind;
use howdah_proto::tasks::{Event, Handback, Opening, Request};
use parking_lot::Mutex;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, timeout};

const ROUND: Duration = Duration::from_secs(1);

/// The coordinators' streams to this worker.
#[derive(Default)]
pub struct Streams {
    all: Mutex<Vec<Weak<Stream>>>,
    /// Has a holder for each stream whose last event has not left.
    unflushed: Arc<()>,
}

impl Streams {
    pub(super) fn add(&self, stream: &Arc<Stream>) {
        let mut all = self.all.lock();
        all.retain(|stream| stream.strong_count() > 0);
        all.push(Arc::downgrade(stream));
    }

    /// Whether the only leases left are those that listen for notifications.
    pub fn are_at_rest(&self) -> bool {
        let all: Vec<_> = self.all.lock().iter().filter_map(Weak::upgrade).collect();
        all.iter().all(|stream| stream.leases.lock().len() < Arc::strong_count(&stream.resting))
    }

    pub fn have_ended(&self) -> bool {
        Arc::strong_count(&self.unflushed) == 1
    }
}

impl Stream {
    /// A transaction that has been here may hold a lease that ends only after this one.
    pub(super) fn admits(&self, opening: &Opening) -> bool {
        let mandate = &self.worker.mandate;
        let is_let_in = match mandate.door() {
            Door::Open => true,
            Door::Holding => self.worker.pool.has_served(opening.transaction),
            Door::Returning => false,
        };
        is_let_in && mandate.is_serving()
    }

    /// Lets the waiting leases run as soon as they may. Returns once the coordinator has been told to go elsewhere.
    pub(super) async fn attend(self: Arc<Self>) {
        let (mandate, mut since) = (&self.worker.mandate, Instant::now());
        loop {
            let changed = mandate.changed();
            match mandate.door() {
                Door::Returning => break,
                Door::Open if mandate.is_serving() => {
                    let mut backlog = self.backlog.lock();
                    backlog.take().into_iter().for_each(|request| self.dispatch(request));
                    since = Instant::now();
                }
                _ if since.elapsed() >= PATIENCE => {
                    let ends = self
                        .backlog
                        .lock()
                        .turn_away("its primary is down, or has lost touch with a synchronous standby");
                    ends.into_iter().for_each(|end| drop(self.events.send(end)));
                }
                _ => {}
            }
            timeout(ROUND, changed).await.ok();
        }
        for (lease, _) in self.leases.lock().drain() {
            self.events.send(loss(lease)).ok();
        }
        self.hand_back(Handback::default());
    }

    /// Follows the coordinator's last request.
    pub(super) fn hand_back_the_rest(&self) {
        let legacies = self.worker.pool.legacies(self.id).into_iter();
        let legacies = legacies.map(|legacy| Request { lease: 0, kind: Some(Kind::Legacy(legacy)) });
        self.hand_back(Handback { requests: legacies.chain(self.backlog.lock().take()).collect(), is_last: true });
    }

    fn hand_back(&self, handback: Handback) {
        self.events.send(Event { handback: Some(Box::new(handback)), ..Event::default() }).ok();
    }
}

fn loss(lease: u64) -> Event {
    Event { lease, end: Some(End::Broken("its primary has changed".into())), ..Event::default() }
}

/// A stream's events. None leaves while it may rest on a commit that a failover would undo.
pub struct Outgoing {
    worker: Arc<Worker>,
    events: UnboundedReceiver<Event>,
    detained: Option<BoxFuture<'static, Event>>,
    _unflushed: Arc<()>,
}

impl Outgoing {
    pub fn new(worker: Arc<Worker>, events: UnboundedReceiver<Event>) -> Outgoing {
        Outgoing { _unflushed: worker.streams.unflushed.clone(), worker, events, detained: None }
    }
}

impl futures::Stream for Outgoing {
    type Item = Result<Event, tonic::Status>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        loop {
            if let Some(detained) = &mut self.detained {
                let event = ready!(detained.poll_unpin(context));
                self.detained = None;
                return Poll::Ready(Some(Ok(event)));
            }
            let Some(event) = ready!(self.events.poll_recv(context)) else { return Poll::Ready(None) };
            if self.worker.mandate.is_certain() || event.handback.is_some() {
                return Poll::Ready(Some(Ok(event)));
            }
            self.detained = Some(detain(self.worker.clone(), event).boxed());
        }
    }
}

async fn detain(worker: Arc<Worker>, event: Event) -> Event {
    let is_harmless = matches!(event.end, Some(End::Unavailable(_) | End::Broken(_))) && event.output.is_empty();
    if is_harmless {
        return event;
    }
    let settled = worker.mandate.wait_until(|mandate| mandate.is_certain() || mandate.door() == Door::Returning);
    settled.await;
    if worker.mandate.is_certain() { event } else { loss(event.lease) }
}
