//! One link's stream, from worker to worker.
//!
//! In a group with standbys, requests wait while there is no primary. A primary that steps down hands back those that
//! it has not begun, and they go to the next one, so the sessions notice nothing but a pause.

use super::{CALL_TIMEOUT, LeaseId, Link};
use crate::registry::{Inbound, Registry};
use anyhow::Context as _;
use futures::FutureExt;
use howdah_common::catalog::Catalog;
use howdah_common::group::Group;
use howdah_common::tls::NodeIdentity;
use howdah_proto::backlog::Backlog;
use howdah_proto::tasks::event::End;
use howdah_proto::tasks::worker_client::WorkerClient;
use howdah_proto::tasks::{Event, FOR_STANDBY, Request};
use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, timeout};
use tonic::Streaming;

/// How long requests wait for a group to have a primary.
const PATIENCE: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// How long a deposed primary is given to hand requests back.
const HANDBACK_PATIENCE: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Connecting,
    /// For a primary, after an attempt has failed.
    Waiting,
    Connected,
    Ended,
}

pub struct Carrier {
    pub link: Arc<Link>,
    /// That of the standby that it leads to, if it does not lead to the primary.
    pub standby_address: Option<String>,
    pub identity: NodeIdentity,
    pub catalog: watch::Receiver<Arc<Catalog>>,
    pub registry: Arc<Registry>,
}

/// The requests that have yet to be sent. One of no kind ends a stream.
struct Queue {
    earlier: VecDeque<Request>,
    later: UnboundedReceiver<Request>,
}

/// A stream that a worker has accepted, and on which nothing has been sent.
struct Connection {
    term: u64,
    events: Streaming<Event>,
    lend: oneshot::Sender<Queue>,
    returned: oneshot::Receiver<Queue>,
}

/// It has the queue only on loan, so that a worker that refuses the stream takes no request with it.
struct Outgoing {
    lent: oneshot::Receiver<Queue>,
    queue: Option<Queue>,
    give_back: Option<oneshot::Sender<Queue>>,
}

impl Carrier {
    pub async fn run(self, requests: UnboundedReceiver<Request>) {
        let mut queue = Queue { earlier: VecDeque::new(), later: requests };
        let end = loop {
            let connection = match self.connect_holding(&mut queue).await {
                Ok(connection) => connection,
                Err(error) => break End::Unavailable(format!("cannot connect to its worker: {}", error.root_cause())),
            };
            self.link.phase.send_replace(Phase::Connected);
            let deposed = self.await_other_term(connection.term).then(|()| sleep(HANDBACK_PATIENCE));
            // In a task of its own, the relay of each event polls nothing else.
            let mut relay = tokio::spawn(relay(self.link.clone(), self.registry.clone(), connection, queue));
            let outcome = tokio::select! {
                outcome = &mut relay => outcome.map_err(anyhow::Error::from).flatten(),
                () = deposed => Err(anyhow::anyhow!("it is no longer the primary")),
            };
            relay.abort();
            match outcome {
                Ok(returned) => queue = returned,
                Err(cause) => {
                    tracing::warn!(group = %self.link.group, "lost the stream to a worker: {cause:#}");
                    break End::Broken("the connection to its worker was lost".into());
                }
            }
        };
        self.link.end.set(end).ok();
        self.link.phase.send_replace(Phase::Ended);
        self.registry.sessions().iter().for_each(|session| session.send(Inbound::LinkLost));
    }

    fn group(&self) -> Option<Group> {
        self.catalog.borrow().groups.get(&self.link.group).cloned()
    }

    async fn await_other_term(&self, term: u64) {
        let has_moved = |catalog: &Arc<Catalog>| catalog.groups.get(&self.link.group).is_some_and(|it| it.term != term);
        if self.catalog.clone().wait_for(has_moved).await.is_err() {
            std::future::pending().await
        }
    }

    /// Meanwhile a request that waits can be cancelled.
    async fn connect_holding(&self, queue: &mut Queue) -> anyhow::Result<Connection> {
        let (mut backlog, mut connecting) = (Backlog::default(), std::pin::pin!(self.connect()));
        let mut hold = |request| backlog.push(request).into_iter().for_each(|end| deliver(&self.registry, end));
        queue.earlier.drain(..).for_each(&mut hold);
        let connection = loop {
            tokio::select! {
                connection = &mut connecting => break connection,
                Some(request) = queue.later.recv() => hold(request),
            }
        };
        queue.earlier = backlog.take();
        connection
    }

    async fn connect(&self) -> anyhow::Result<Connection> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let group = self.group().context("its worker has not joined the cluster")?;
            let error = tokio::select! {
                attempt = timeout(CALL_TIMEOUT, self.attempt(&group)) => match attempt.map_err(anyhow::Error::from).flatten() {
                    Ok(connection) => return Ok(connection),
                    Err(error) => error,
                },
                () = self.await_other_term(group.term) => continue,
            };
            if !group.has_standbys() || self.standby_address.is_some() || Instant::now() >= deadline {
                return Err(error);
            }
            self.link.phase.send_replace(Phase::Waiting);
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn attempt(&self, group: &Group) -> anyhow::Result<Connection> {
        anyhow::ensure!(!group.is_deposed(), "it has no primary");
        let channel =
            self.identity.endpoint(self.standby_address.as_ref().unwrap_or(&group.address))?.connect().await?;
        let ((lend, lent), (give_back, returned)) = (oneshot::channel(), oneshot::channel());
        let mut request = tonic::Request::new(Outgoing { lent, queue: None, give_back: Some(give_back) });
        if self.standby_address.is_some() {
            request.metadata_mut().insert(FOR_STANDBY, self.link.group.0.into());
        }
        // PostgreSQL's own limit on a row is the one that holds.
        let mut worker = WorkerClient::new(channel).max_decoding_message_size(usize::MAX);
        let events =
            worker.tasks(request).await.map_err(|status| anyhow::anyhow!("{}", status.message()))?.into_inner();
        Ok(Connection { term: group.term, events, lend, returned })
    }
}

/// Returns what is left to send, if the worker hands back.
async fn relay(
    link: Arc<Link>,
    registry: Arc<Registry>,
    mut connection: Connection,
    queue: Queue,
) -> anyhow::Result<Queue> {
    connection.lend.send(queue).ok();
    while let Some(mut event) = connection.events.message().await? {
        match event.handback.take() {
            None => deliver(&registry, event),
            Some(handback) if handback.is_last => {
                let mut queue = connection.returned.await?;
                queue.earlier = handback.requests.into();
                return Ok(queue);
            }
            Some(_) => {
                link.phase.send_replace(Phase::Waiting);
                link.requests.send(Request::default()).ok();
            }
        }
    }
    anyhow::bail!("the worker has ended it")
}

fn deliver(registry: &Registry, event: Event) {
    registry.deliver(LeaseId(event.lease).session(), Inbound::Event(event));
}

impl futures::Stream for Outgoing {
    type Item = Request;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Request>> {
        let Outgoing { lent, queue, give_back } = self.get_mut();
        if queue.is_none() && give_back.is_some() {
            *queue = ready!(lent.poll_unpin(context)).ok();
        }
        let request = match queue {
            Some(Queue { earlier, .. }) if !earlier.is_empty() => earlier.pop_front(),
            Some(Queue { later, .. }) => ready!(later.poll_recv(context)).filter(|request| request.kind.is_some()),
            None => None,
        };
        if request.is_none()
            && let Some((give_back, queue)) = give_back.take().zip(queue.take())
        {
            give_back.send(queue).ok();
        }
        Poll::Ready(request)
    }
}
