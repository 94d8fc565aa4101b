//! Reads what a statement's tasks send back, from whichever group is ready.

use super::{Executor, Origin, Writing, faults};
use crate::link::LeaseId;
use crate::protocol::cut::{self, Order};
use crate::registry::Interrupt;
use bytes::{BufMut, Bytes};
use howdah_common::error::{Diagnostic, SqlError, SqlResult, SqlState};
use howdah_common::frame::{self, backend};
use howdah_common::ids::{GroupId, SchemaVersion};
use howdah_proto::tasks::event::End;
use howdah_proto::tasks::request::Kind;
use howdah_proto::tasks::{Cut, Empty, Event, Stamp, Task};
use std::time::Duration;

/// How long proposals may hold up commits while a cut waits for other groups.
const CUT_PATIENCE: Duration = Duration::from_millis(100);
/// The code of the notice by which the home group reports a change to temporary objects.
const TEMPORARY_OBJECTS: &str = "HD001";

/// Tasks that run side by side. After an error some may still run, until [`Executor::quiesce`].
pub struct Flight {
    pub members: Vec<Member>,
    agreement: Agreement,
    /// The statement had had no effect before it.
    is_checked: bool,
    is_interruptible: bool,
    /// The member that is read first next time, so that none starves.
    turn: usize,
}

/// How far the groups are from snapshots that agree.
enum Agreement {
    Reached,
    /// Output is held back until each has accepted.
    Offered,
    Sought(cut::Cut),
}

pub struct Member {
    pub lease: LeaseId,
    pub group: GroupId,
    pub origin: Origin,
    pub writing: Writing,
    pub counts_in_row: bool,
    /// It commits by itself, so its outcome is unknown if it is lost.
    pub commits: bool,
    /// How many of its leading statements only bring the group up to date with the transaction.
    pub briefing: usize,
    /// Kept in case its group alone refuses it.
    pub copy: Option<Box<Task>>,
    pub output: Bytes,
    /// The end that follows `output`.
    pub end: Option<End>,
    pub state: State,
    pub tag: Bytes,
    pub count: u64,
    pub proposal: Option<Stamp>,
    pub is_suspended: bool,
    /// How many bytes of `COPY` data PostgreSQL has taken.
    pub credit: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Running,
    /// It was planned for an older schema, and has not run.
    Refused,
    Ended,
}

/// A task whose end has not been read.
pub struct Unfinished {
    pub lease: LeaseId,
    /// The lease outlives its connection.
    pub keeps_lease: bool,
}

pub enum Piece {
    /// Whole `DataRow` or `CopyData` messages.
    Rows { member: usize, rows: Bytes, count: u64 },
    /// Any one other message that is not an error, a notice or a completion.
    Message(Bytes),
    Credit,
}

impl Flight {
    pub(super) fn new(size: usize, cut: Cut, offer: Option<Stamp>, is_checked: bool) -> Self {
        let agreement = match (cut, offer) {
            (Cut::None, _) => Agreement::Reached,
            (_, Some(_)) => Agreement::Offered,
            (_, None) => Agreement::Sought(cut::Cut::new(size)),
        };
        Flight { members: Vec::with_capacity(size), agreement, is_checked, is_interruptible: true, turn: 0 }
    }

    pub fn of(members: Vec<Member>) -> Self {
        Flight { members, ..Flight::new(0, Cut::None, None, false) }
    }

    pub fn uninterruptible(members: Vec<Member>) -> Self {
        Flight { is_interruptible: false, ..Flight::of(members) }
    }

    /// The rows that its statements returned or wrote.
    pub fn count(&self) -> u64 {
        self.members.iter().map(|member| member.count).sum()
    }

    fn any(&self, state: State) -> bool {
        self.members.iter().any(|member| member.state == state)
    }
}

impl Member {
    pub fn new(lease: LeaseId, group: GroupId, origin: Origin) -> Self {
        Member {
            lease,
            group,
            origin,
            writing: Writing::No,
            counts_in_row: false,
            commits: false,
            briefing: 0,
            copy: None,
            output: Bytes::new(),
            end: None,
            state: State::Running,
            tag: Bytes::new(),
            count: 0,
            proposal: None,
            is_suspended: false,
            credit: 0,
        }
    }

    /// That of its last statement.
    pub fn tag(&self) -> String {
        String::from_utf8_lossy(&self.tag).into_owned()
    }
}

impl Executor {
    /// Returns `None` once every task has ended.
    pub async fn pull(&mut self, flight: &mut Flight) -> SqlResult<Option<Piece>> {
        loop {
            if !matches!(flight.agreement, Agreement::Reached) {
                Box::pin(self.agree(flight)).await?;
            }
            let size = flight.members.len();
            for index in (flight.turn..size).chain(0..flight.turn) {
                if let Some(piece) = self.read_member(&mut flight.members[index], index)? {
                    flight.turn = (index + 1) % size;
                    return Ok(Some(piece));
                }
            }
            if flight.any(State::Running) {
                if flight.is_interruptible {
                    self.client.flush_if_full().await?;
                }
                self.await_event(flight.is_interruptible).await;
            } else if flight.any(State::Refused) {
                self.handle_refusals(flight)?;
            } else {
                return Ok(None);
            }
        }
    }

    pub async fn drain(&mut self, flight: &mut Flight) -> SqlResult<()> {
        while self.pull(flight).await?.is_some() {}
        Ok(())
    }

    /// Drains a flight, and after an error waits for its tasks to end by themselves.
    pub async fn see_through(&mut self, flight: &mut Flight) -> SqlResult<()> {
        let outcome = self.drain(flight).await;
        for member in &flight.members {
            self.await_end(member.lease).await;
        }
        outcome
    }

    pub fn signal(&mut self, member: &Member, request: Kind) {
        self.leases.signal(member.lease, request);
    }

    /// Reads as far as the member's next piece, if that has come.
    fn read_member(&mut self, member: &mut Member, index: usize) -> SqlResult<Option<Piece>> {
        while member.state == State::Running {
            if !member.output.is_empty() {
                if let Some(piece) = self.read_output(member, index)? {
                    return Ok(Some(piece));
                }
            } else if let Some(end) = member.end.take() {
                self.conclude(member, end)?;
            } else {
                let Some(event) = self.take_event(member.lease) else { break };
                (member.output, member.end) = (event.output, event.end);
                member.proposal = event.proposal.or(member.proposal);
                if event.credit > 0 {
                    member.credit += u64::from(event.credit);
                    return Ok(Some(Piece::Credit));
                }
            }
        }
        Ok(None)
    }

    fn read_output(&mut self, member: &mut Member, index: usize) -> SqlResult<Option<Piece>> {
        let (mut size, mut count) = (0, 0);
        for row in frame::frames(&member.output).take_while(|it| matches!(it.tag(), backend::DATA_ROW | backend::COPY_DATA)) {
            (size, count) = (size + row.0.len(), count + 1);
        }
        if count > 0 {
            let rows = member.output.split_to(size);
            if !member.counts_in_row {
                return Ok(Some(Piece::Rows { member: index, rows, count }));
            }
            member.count += frame::row_values(&rows[frame::HEADER..]).flatten().map(last_number).sum::<u64>();
            return Ok(None);
        }
        let size = frame::frames(&member.output).next().map_or(member.output.len(), |message| message.0.len());
        let message = member.output.split_to(size);
        let body = message.get(frame::HEADER..).unwrap_or_default();
        match message[0] {
            backend::COMMAND_COMPLETE if member.briefing > 0 => {
                member.briefing -= 1;
                self.transaction.note_briefed(member.group);
            }
            backend::COMMAND_COMPLETE => {
                member.tag = message.slice_ref(body.strip_suffix(&[0]).unwrap_or(body));
                member.count += if member.counts_in_row { 0 } else { last_number(&member.tag) };
            }
            backend::ERROR => return Err(faults::present(Diagnostic::parse(body), member.origin, self.attempt.interrupt)),
            backend::NOTICE => match Diagnostic::parse(body) {
                notice if notice.code() == TEMPORARY_OBJECTS => self.note_temporary_objects(),
                notice if member.origin.shows_notices(member.group) => {
                    faults::without_internals(notice, member.origin).encode(backend::NOTICE, &mut self.client.unsent);
                }
                _ => {}
            },
            backend::NOTIFICATION => self.leases.unsolicited.put_slice(&message),
            backend::PORTAL_SUSPENDED => member.is_suspended = true,
            backend::EMPTY_QUERY => {}
            _ => return Ok(Some(Piece::Message(message))),
        }
        Ok(None)
    }

    fn conclude(&mut self, member: &mut Member, end: End) -> SqlResult<()> {
        member.state = if matches!(end, End::Stale(_)) { State::Refused } else { State::Ended };
        match end {
            End::Done(_) if member.writing == Writing::Rows && member.count > 0 => self.transaction.note_written(member.group),
            End::Done(_) | End::Stale(_) => {}
            End::Broken(_) if member.commits => return Err(SqlError::CommitUnknown(self.transaction.id)),
            End::Broken(cause) | End::Unavailable(cause) => return Err(SqlError::WorkerUnavailable { group: member.group, cause }),
        }
        Ok(())
    }

    /// The statement is planned again if nothing of it has run. Otherwise the rest of it runs too.
    fn handle_refusals(&mut self, flight: &mut Flight) -> SqlResult<()> {
        if !flight.any(State::Ended) {
            return Err(self.overtake(flight));
        }
        for member in flight.members.iter_mut().filter(|member| member.state == State::Refused) {
            let task = member.copy.take().ok_or_else(faults::overtaken)?;
            member.state = State::Running;
            self.resend(member, task)?;
        }
        Ok(())
    }

    fn overtake(&mut self, flight: &Flight) -> SqlError {
        self.attempt.is_under_way &= !flight.is_checked;
        faults::overtaken()
    }

    /// Returns once the groups' snapshots are sure to agree. No row is read before that.
    async fn agree(&mut self, flight: &mut Flight) -> SqlResult<()> {
        match std::mem::replace(&mut flight.agreement, Agreement::Reached) {
            Agreement::Reached => Ok(()),
            Agreement::Offered => self.await_acceptance(flight).await,
            Agreement::Sought(cut) => self.seek_stamp(flight, cut).await,
        }
    }

    async fn await_acceptance(&mut self, flight: &mut Flight) -> SqlResult<()> {
        loop {
            let mut is_accepted = true;
            for index in 0..flight.members.len() {
                let member = &mut flight.members[index];
                match self.await_proposal(member) {
                    Err(error) if error.is(SqlState::OFFER_DECLINED) => {
                        self.coordinator.offers.note_contention(member.proposal.unwrap_or_default());
                        self.attempt.was_declined = true;
                        return Err(self.overtake(flight));
                    }
                    outcome => outcome?,
                }
                if member.state == State::Refused {
                    return Err(self.overtake(flight));
                }
                is_accepted &= member.proposal.is_some();
            }
            if is_accepted {
                return Ok(());
            }
            self.await_event(true).await;
        }
    }

    async fn seek_stamp(&mut self, flight: &mut Flight, mut cut: cut::Cut) -> SqlResult<()> {
        let mut orders = Vec::new();
        loop {
            for index in 0..flight.members.len() {
                let is_abandoned = flight.any(State::Refused);
                let member = &mut flight.members[index];
                let was_running = member.state == State::Running;
                match self.await_proposal(member) {
                    Err(error) if is_abandoned && error.is(SqlState::QUERY_CANCELED) => member.state = State::Ended,
                    outcome => outcome?,
                }
                if let Some(proposal) = member.proposal.take() {
                    orders.extend(cut.proposed(index, proposal));
                } else if was_running && member.state == State::Refused {
                    orders.extend(cut.refused(index));
                }
            }
            let mut stamp = None;
            for (index, order) in orders.drain(..) {
                let request = match order {
                    Order::Stamp(agreed) => Kind::Stamp(*stamp.insert(agreed)),
                    Order::Withdraw => Kind::Withdraw(Empty {}),
                    Order::Propose => Kind::Propose(Empty {}),
                    Order::Cancel => Kind::Cancel(Empty {}),
                };
                self.signal(&flight.members[index], request);
            }
            if let Some(stamp) = stamp {
                self.coordinator.offers.note_stamp(stamp);
                return Ok(());
            } else if !flight.any(State::Running) {
                return Err(self.overtake(flight));
            } else if !cut.holds_up_commits() {
                self.await_event(true).await;
            } else if tokio::time::timeout(CUT_PATIENCE, self.await_event(true)).await.is_err() {
                orders = cut.overdue();
            }
        }
    }

    /// Reads what has come of a member's output up to its proposal, or its first row if both came together.
    fn await_proposal(&mut self, member: &mut Member) -> SqlResult<()> {
        while member.state == State::Running {
            let is_result = |tag| matches!(tag, backend::DATA_ROW | backend::ROW_DESCRIPTION);
            match member.output.first() {
                Some(&tag) if is_result(tag) => break,
                Some(_) => drop(self.read_output(member, 0)?),
                None if member.proposal.is_some() => break,
                None => match member.end.take() {
                    Some(end) => self.conclude(member, end)?,
                    None => {
                        let Some(event) = self.take_event(member.lease) else { break };
                        (member.output, member.proposal, member.end) = (event.output, event.proposal, event.end);
                    }
                },
            }
        }
        Ok(())
    }

    /// Takes a lease's next event, and keeps the books if it ends a task.
    fn take_event(&mut self, lease: LeaseId) -> Option<Event> {
        let event = self.leases.take_event(lease)?;
        let (is_open, version) = match &event.end {
            None => return Some(event),
            Some(End::Done(done)) => (done.is_open, done.schema_version),
            Some(End::Stale(version)) => (self.transaction.is_begun_on(lease), *version),
            Some(End::Unavailable(_) | End::Broken(_)) => (false, 0),
        };
        self.newest_version = self.newest_version.max(SchemaVersion(version));
        let position = self.unfinished.iter().position(|task| task.lease == lease);
        let keeps_lease = position.is_some_and(|position| self.unfinished.swap_remove(position).keeps_lease);
        if !is_open && !keeps_lease {
            self.leases.forget(lease);
            self.transaction.note_ended(lease);
        }
        Some(event)
    }

    /// A cancel goes on to the workers, because only they know whether a statement has ended before it. It is safe to
    /// abandon.
    pub async fn await_event(&mut self, is_interruptible: bool) {
        match self.leases.receive().await.filter(|_| is_interruptible) {
            Some(Interrupt::Deadlock(victim)) if victim != self.transaction.id => {}
            Some(interrupt) => {
                self.attempt.interrupt = Some(interrupt);
                self.leases.cancel_busy();
            }
            None => {}
        }
    }

    /// Drops the rest of a task's output.
    pub async fn await_end(&mut self, lease: LeaseId) {
        while self.unfinished.iter().any(|task| task.lease == lease) {
            if self.take_event(lease).is_none() {
                self.await_event(false).await;
            }
        }
    }

    /// Stops every task that is still running, and waits for it.
    pub async fn quiesce(&mut self) {
        self.started.clear();
        self.leases.cancel_busy();
        while let Some(task) = self.unfinished.last() {
            self.await_end(task.lease).await;
        }
    }
}

/// The number at the end of a text, or 0.
fn last_number(text: &[u8]) -> u64 {
    let digits = text.rsplit(|&byte| byte == b' ').next().unwrap_or_default();
    std::str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok()).unwrap_or(0)
}
