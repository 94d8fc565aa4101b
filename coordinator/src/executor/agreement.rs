//! Sees a cut through, so that the snapshots of a flight's groups agree.

use super::flight::State;
use super::{Executor, Flight, Member};
use crate::protocol::cut::{self, Order};
use howdah_common::error::{SqlResult, SqlState};
use howdah_common::frame::backend;
use howdah_proto::tasks::Empty;
use howdah_proto::tasks::request::Kind;

/// How far the groups are from snapshots that agree.
pub enum Agreement {
    Reached,
    /// Output is held back until each has accepted.
    Offered,
    Sought(cut::Cut),
}

impl Executor {
    /// Returns once the groups' snapshots are sure to agree. No row is read before that.
    pub(super) async fn agree(&mut self, flight: &mut Flight) -> SqlResult<()> {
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
            }
            match cut.patience() {
                None => self.await_event(true).await,
                Some(patience) => {
                    if tokio::time::timeout(patience, self.await_event(true)).await.is_err() {
                        orders = cut.overdue();
                    }
                }
            }
        }
    }

    fn await_proposal(&mut self, member: &mut Member) -> SqlResult<()> {
        self.read_front(member, |member| member.proposal.is_some())
    }

    /// Reads what has come of a member's output until it `has_enough`, and no further than its first row.
    pub(super) fn read_front(&mut self, member: &mut Member, has_enough: fn(&Member) -> bool) -> SqlResult<()> {
        while member.state == State::Running {
            let is_result = |tag| matches!(tag, backend::DATA_ROW | backend::ROW_DESCRIPTION);
            match member.output.first() {
                Some(&tag) if is_result(tag) => break,
                Some(_) => drop(self.read_output(member, 0)?),
                None if has_enough(member) => break,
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
}
