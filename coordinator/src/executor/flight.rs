//! Reads what a statement's tasks send back, from whichever group is ready.

use super::agreement::Agreement;
use super::{Executor, Origin, Writing, faults};
use crate::link::LeaseId;
use crate::protocol::cut;
use bytes::{BufMut, Bytes};
use howdah_common::error::{Diagnostic, SqlError, SqlResult};
use howdah_common::frame::{self, backend};
use howdah_common::ids::GroupId;
use howdah_proto::tasks::event::End;
use howdah_proto::tasks::request::Kind;
use howdah_proto::tasks::{Cut, Stamp, Task};

/// The code of the notice by which the home group reports a change to temporary objects.
const TEMPORARY_OBJECTS: &str = "HD001";
/// That of the one by which `howdah.check_seals` lists those that do not hold.
const BROKEN_SEALS: &str = "HD005";

/// Tasks that run side by side. After an error some may still run, until [`Executor::quiesce`].
pub struct Flight {
    pub members: Vec<Member>,
    pub(super) agreement: Agreement,
    /// The statement had had no effect before it.
    is_checked: bool,
    is_interruptible: bool,
    /// The member that is read first next time, so that none starves.
    turn: usize,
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
    /// The size of the rows that it sent straight to other workers.
    pub diverted_bytes: u64,
    /// Its group has yet to say whether the seals hold that it relies on.
    pub awaits_verdict: bool,
    pub broken_seals: Vec<i64>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Running,
    /// It was planned for an older schema, and has not run.
    Refused,
    Ended,
}

pub enum Piece {
    /// Whole `DataRow` or `CopyData` messages.
    Rows {
        member: usize,
        rows: Bytes,
        count: u64,
    },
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

    pub(super) fn any(&self, state: State) -> bool {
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
            diverted_bytes: 0,
            awaits_verdict: false,
            broken_seals: Vec::new(),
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
        self.pull_among(flight, |_| true).await
    }

    /// Reads only some members. The others' workers wait once their credit is used up.
    pub(super) async fn pull_among(
        &mut self,
        flight: &mut Flight,
        is_wanted: impl Fn(usize) -> bool,
    ) -> SqlResult<Option<Piece>> {
        loop {
            if !matches!(flight.agreement, Agreement::Reached) {
                Box::pin(self.agree(flight)).await?;
            }
            let size = flight.members.len();
            for index in (flight.turn..size).chain(0..flight.turn).filter(|&index| is_wanted(index)) {
                if let Some(piece) = self.read_member(&mut flight.members[index], index)? {
                    flight.turn = (index + 1) % size;
                    return Ok(Some(piece));
                }
            }
            if (0..size).any(|index| is_wanted(index) && flight.members[index].state == State::Running) {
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

    pub(super) fn read_output(&mut self, member: &mut Member, index: usize) -> SqlResult<Option<Piece>> {
        let (mut size, mut count) = (0, 0);
        for row in
            frame::frames(&member.output).take_while(|it| matches!(it.tag(), backend::DATA_ROW | backend::COPY_DATA))
        {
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
        let message = take_message(&mut member.output);
        let body = message.get(frame::HEADER..).unwrap_or_default();
        match message[0] {
            backend::COMMAND_COMPLETE => {
                member.tag = message.slice_ref(body.strip_suffix(&[0]).unwrap_or(body));
                member.count += if member.counts_in_row { 0 } else { last_number(&member.tag) };
            }
            backend::ERROR => {
                return Err(faults::present(Diagnostic::parse(body), member.origin, self.attempt.interrupt));
            }
            backend::NOTICE => match Diagnostic::parse(body) {
                notice if notice.code() == TEMPORARY_OBJECTS => self.note_temporary_objects(),
                notice if notice.code() == super::signals::SIGNAL => self.send_signal(&notice)?,
                notice if notice.code() == BROKEN_SEALS => {
                    member.broken_seals = notice.message().split(',').filter_map(|it| it.parse().ok()).collect();
                    // A task that was sent again has nobody waiting to run it on more shards.
                    if !std::mem::take(&mut member.awaits_verdict) && !member.broken_seals.is_empty() {
                        return Err(faults::overtaken());
                    }
                }
                notice if member.origin.shows_notice(member.group, &notice) => {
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

    pub(super) fn conclude(&mut self, member: &mut Member, end: End) -> SqlResult<()> {
        member.state = if matches!(end, End::Stale(_)) { State::Refused } else { State::Ended };
        if let End::Done(done) = &end {
            member.diverted_bytes = done.diverted_bytes;
            self.trace.iter_mut().for_each(|trace| trace.note_end(member.lease));
        }
        match end {
            End::Done(_) if member.writing == Writing::Rows && member.count > 0 => {
                self.transaction.note_written(member.group)
            }
            End::Done(_) | End::Stale(_) => {}
            End::Broken(_) if member.commits => return Err(SqlError::CommitUnknown(self.transaction.id)),
            End::Unavailable(_) if let Some(interrupt) = self.attempt.interrupt => {
                return Err(faults::interruption(interrupt));
            }
            End::Broken(cause) | End::Unavailable(cause) => {
                return Err(SqlError::WorkerUnavailable { group: member.group, cause });
            }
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

    pub(super) fn overtake(&mut self, flight: &Flight) -> SqlError {
        self.attempt.is_under_way &= !flight.is_checked;
        faults::overtaken()
    }
}

pub fn take_message(output: &mut Bytes) -> Bytes {
    let size = frame::frames(output).next().map_or(output.len(), |message| message.0.len());
    output.split_to(size)
}

/// The number at the end of a text, or 0.
fn last_number(text: &[u8]) -> u64 {
    let digits = text.rsplit(|&byte| byte == b' ').next().unwrap_or_default();
    std::str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok()).unwrap_or(0)
}
