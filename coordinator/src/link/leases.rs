//! One session's leases, and the events that have come for each.

use super::Link;
use crate::registry::{Handle, Inbound, Interrupt, Registry};
use bytes::{BufMut, BytesMut};
use howdah_common::frame::{self, backend};
use howdah_common::ids::GroupId;
use howdah_proto::tasks::event::End;
use howdah_proto::tasks::request::Kind;
use howdah_proto::tasks::{Empty, Event, Opening, Residue, Task, WINDOW};
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use tokio::sync::mpsc::UnboundedReceiver;

/// The session's number, and then a serial one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaseId(pub u64);

impl LeaseId {
    pub fn session(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// What the reader of a lease gets when nothing more can come, so that it never waits for ever.
pub fn loss(lease: LeaseId) -> Event {
    Event {
        lease: lease.0,
        end: Some(End::Broken("the transaction's connection has ended".into())),
        ..Event::default()
    }
}

pub struct Leases {
    pub handle: Arc<Handle>,
    registry: Arc<Registry>,
    inbox: UnboundedReceiver<Inbound>,
    held: Vec<Lease>,
    serial: u32,
    /// The streams whose workers may have parked a connection for this session.
    dirtied: Vec<Arc<Link>>,
    /// The groups in which a connection broke that may have been this session's own.
    broken: Vec<GroupId>,
    /// The groups whose tasks may have changed settings that have yet to be read back.
    pub changing_settings: BTreeSet<GroupId>,
    /// Notifications that the client has yet to be sent.
    pub unsolicited: BytesMut,
}

struct Lease {
    id: LeaseId,
    link: Arc<Link>,
    /// Goes with the first task.
    opening: Option<Opening>,
    /// The worker owes an end.
    is_busy: bool,
    /// Why it ended while no task was running.
    loss: Option<End>,
    events: VecDeque<Event>,
    /// Bytes of output that were taken and not yet credited.
    taken: u32,
}

impl Leases {
    pub fn new(registry: Arc<Registry>) -> Self {
        let (handle, inbox) = registry.add();
        Leases {
            handle,
            registry,
            inbox,
            held: Vec::new(),
            serial: 0,
            dirtied: Vec::new(),
            broken: Vec::new(),
            changing_settings: BTreeSet::new(),
            unsolicited: BytesMut::new(),
        }
    }

    /// Names the session to the workers.
    pub fn session(&self) -> u64 {
        u64::from(self.handle.number) << 32 | u64::from(self.handle.secret.cast_unsigned())
    }

    pub fn open(&mut self, link: Arc<Link>, opening: Opening) -> LeaseId {
        self.serial = self.serial.wrapping_add(1);
        let id = LeaseId(u64::from(self.handle.number) << 32 | u64::from(self.serial));
        self.held.push(Lease {
            id,
            link,
            opening: Some(opening),
            is_busy: false,
            loss: None,
            events: VecDeque::new(),
            taken: 0,
        });
        id
    }

    pub fn send_task(&mut self, id: LeaseId, mut task: Box<Task>) {
        let Some(lease) = self.held.iter_mut().find(|lease| lease.id == id) else { return };
        task.opening = lease.opening.take();
        if task.residue() != Residue::None && !self.dirtied.iter().any(|link| Arc::ptr_eq(link, &lease.link)) {
            self.dirtied.push(lease.link.clone());
        }
        if task.residue() == Residue::Settings {
            self.changing_settings.insert(lease.link.group);
        }
        self.request(id, Kind::Task(task));
    }

    /// Sends what the worker answers with an end.
    pub fn request(&mut self, id: LeaseId, request: Kind) {
        let Some(lease) = self.find(id) else { return };
        lease.is_busy = true;
        match lease.loss.clone().or_else(|| lease.link.end.get().cloned()) {
            Some(end) => lease.accept(Event { end: Some(end), ..Event::default() }),
            None => lease.link.send(id.0, request),
        }
    }

    /// Sends what needs no answer.
    pub fn signal(&mut self, id: LeaseId, request: Kind) {
        if let Some(lease) = self.find(id) {
            lease.link.send(id.0, request);
        }
    }

    /// Stops listening to a lease that has ended, or will by itself.
    pub fn forget(&mut self, id: LeaseId) {
        self.held.retain(|lease| lease.id != id);
    }

    pub fn close(&mut self, id: LeaseId) {
        self.signal(id, Kind::Close(Empty {}));
        self.forget(id);
    }

    /// The next event of a lease's task, if it has come. Taking it lets the worker send more.
    pub fn take_event(&mut self, id: LeaseId) -> Option<Event> {
        let Some(lease) = self.find(id) else { return Some(loss(id)) };
        let event = lease.events.pop_front()?;
        lease.taken = lease.taken.saturating_add(event.output.len() as u32);
        if lease.taken >= WINDOW / 4 {
            lease.link.send(id.0, Kind::Credit(std::mem::take(&mut lease.taken)));
        }
        Some(event)
    }

    pub fn has_event(&self, id: LeaseId) -> bool {
        !self.held.iter().any(|lease| lease.id == id && lease.events.is_empty())
    }

    pub fn is_lost(&self, id: LeaseId) -> bool {
        !self.held.iter().any(|lease| lease.id == id && lease.loss.is_none())
    }

    pub fn cancel_busy(&self) {
        for lease in self.held.iter().filter(|lease| lease.is_busy) {
            lease.link.send(lease.id.0, Kind::Cancel(Empty {}));
        }
    }

    /// Waits for one thing to happen. It is safe to abandon.
    pub async fn receive(&mut self) -> Option<Interrupt> {
        let inbound = self.inbox.recv().await?;
        if let Inbound::Event(Event { lease, end: Some(End::Broken(_)), .. }) = &inbound {
            let group = self.find(LeaseId(*lease)).map(|lease| lease.link.group);
            self.broken.extend(group.filter(|&group| self.has_dirtied(group) && !self.broken.contains(&group)));
        }
        match inbound {
            Inbound::Event(event) => match self.held.iter_mut().find(|lease| lease.id.0 == event.lease) {
                Some(lease) if lease.is_busy => lease.accept(event),
                Some(lease) => {
                    let notifications = frame::frames(&event.output).filter(|it| it.tag() == backend::NOTIFICATION);
                    notifications.for_each(|notification| self.unsolicited.put_slice(notification.0));
                    lease.link.send(event.lease, Kind::Credit(event.output.len() as u32));
                    lease.accept(event);
                }
                None => {}
            },
            Inbound::LinkLost => {
                for lease in &mut self.held {
                    if let Some(end) = lease.link.end.get() {
                        lease.accept(Event { end: Some(end.clone()), ..Event::default() });
                    }
                }
            }
            Inbound::Interrupt(interrupt) => return Some(interrupt),
        }
        None
    }

    pub fn has_dirtied(&self, group: GroupId) -> bool {
        self.dirtied.iter().any(|link| link.group == group)
    }

    /// Whether a connection that the group kept for this session has gone.
    pub fn has_lost_parked(&self, group: GroupId) -> bool {
        self.broken.contains(&group) || self.dirtied.iter().any(|link| link.group == group && link.has_ended())
    }

    pub fn give_up_parked(&mut self) {
        let session = self.session();
        self.broken.clear();
        self.dirtied.drain(..).for_each(|link| link.send(0, Kind::EndSession(session)));
    }

    fn find(&mut self, id: LeaseId) -> Option<&mut Lease> {
        self.held.iter_mut().find(|lease| lease.id == id)
    }
}

impl Lease {
    fn accept(&mut self, event: Event) {
        if self.is_busy {
            self.is_busy = event.end.is_none();
            self.events.push_back(event);
        } else if self.loss.is_none() {
            self.loss = event.end;
        }
    }
}

impl Drop for Leases {
    fn drop(&mut self) {
        self.held.iter().for_each(|lease| lease.link.send(lease.id.0, Kind::Close(Empty {})));
        self.give_up_parked();
        self.registry.remove(self.handle.number);
    }
}
