//! Single statements whose few rows the coordinator reads itself.

use super::work::fixed;
use super::{Executor, Flight, Formats, Holding, Member, Origin, Piece, Work, statement};
use bytes::Bytes;
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::frame;
use howdah_common::ids::GroupId;
use howdah_planner::plan::Parameter;
use howdah_proto::tasks::{Cut, Statement, Task};

#[derive(Clone)]
pub struct Call {
    origin: Origin,
    sql: String,
    parameters: Vec<Parameter>,
    preceded_by: Option<&'static str>,
    copy_data: Option<Bytes>,
    is_opaque: bool,
    stays_prepared: bool,
}

#[derive(Default)]
pub struct Reply {
    pub rows: Vec<Vec<Option<String>>>,
    pub tag: String,
}

impl Reply {
    /// The first value of the first row.
    pub fn value(&self) -> &str {
        self.rows.first().and_then(|row| row.first()?.as_deref()).unwrap_or_default()
    }
}

impl Call {
    pub fn new(origin: Origin, sql: impl Into<String>) -> Self {
        let (sql, is_opaque) = (sql.into(), origin == Origin::Client);
        Call {
            origin,
            sql,
            parameters: Vec::new(),
            preceded_by: None,
            copy_data: None,
            is_opaque,
            stays_prepared: false,
        }
    }

    pub fn client(sql: impl Into<String>) -> Self {
        Call::new(Origin::Client, sql)
    }

    pub fn internal(sql: impl Into<String>) -> Self {
        Call::new(Origin::Internal, sql)
    }

    pub fn bind(self, value: impl ToString) -> Self {
        self.with(false, Some(value.to_string().into()))
    }

    pub fn bind_binary(self, value: Bytes) -> Self {
        self.with(true, Some(value))
    }

    pub fn bind_null(self) -> Self {
        self.with(false, None)
    }

    fn with(mut self, binary: bool, value: Option<Bytes>) -> Self {
        self.parameters.push(Parameter { type_id: 0, binary, value });
        self
    }

    pub fn after(self, sql: &'static str) -> Self {
        Call { preceded_by: Some(sql), ..self }
    }

    pub fn copy_in(self, data: Bytes) -> Self {
        Call { copy_data: Some(data), ..self }
    }

    /// It runs no code of the user's, so it leaves nothing on its connection.
    pub fn only_writing_rows(self) -> Self {
        Call { is_opaque: false, ..self }
    }

    /// For frequent text that means the same in every session.
    pub fn staying_prepared(self) -> Self {
        Call { stays_prepared: true, ..self }
    }

    pub fn into_work(self, group: GroupId) -> Work {
        let own = statement(&self.sql, &self.parameters, &Formats::default(), self.stays_prepared.into());
        let own = Statement { copy_data: self.copy_data, ..own };
        let leading = self.preceded_by.map(|sql| Statement { quiet: true, ..fixed(sql) });
        let work = Work::new(group, self.origin, leading.into_iter().chain([own]).collect());
        if self.is_opaque { work.opaque() } else { work }
    }
}

impl Work {
    /// Puts first a frequent call whose result nobody reads.
    pub fn preceded_by(mut self, call: Call) -> Work {
        let statements = call.staying_prepared().into_work(self.group).statements.into_iter();
        self.statements.splice(0..0, statements.map(|statement| Statement { quiet: true, ..statement }));
        self
    }
}

impl Executor {
    pub async fn call(&mut self, group: GroupId, call: Call) -> SqlResult<Reply> {
        Ok(self.call_each(vec![(group, call)]).await?.pop().unwrap_or_default())
    }

    /// Runs a call outside the transaction, whatever its state, and leaves the connection's settings as they are.
    pub async fn call_aside(&mut self, holding: Holding, group: GroupId, call: Call) -> SqlResult<Reply> {
        let member = Member::new(self.open_lease(group, holding)?, group, call.origin);
        let (lease, statements) = (member.lease, call.into_work(group).statements);
        self.send_task(&member, Box::new(Task { statements, release: true, ..Task::default() }));
        let replies = self.collect(Flight::uninterruptible(vec![member])).await;
        self.await_end(lease).await;
        Ok(replies?.pop().unwrap_or_default())
    }

    /// Runs the calls side by side, each in a different group.
    pub async fn call_each(&mut self, calls: Vec<(GroupId, Call)>) -> SqlResult<Vec<Reply>> {
        self.collect_work(calls.into_iter().map(|(group, call)| call.into_work(group)).collect()).await
    }

    /// After an error no task is left running.
    pub async fn collect_work(&mut self, works: Vec<Work>) -> SqlResult<Vec<Reply>> {
        let flight = self.launch(works, Cut::None).await?;
        let replies = self.collect(flight).await;
        if replies.is_err() {
            self.quiesce().await;
        }
        replies
    }

    /// Begins a call that runs while the session does other things.
    pub async fn start(&mut self, group: GroupId, call: Call) -> SqlResult<()> {
        let flight = self.launch(vec![call.into_work(group)], Cut::None).await?;
        self.started.push(flight);
        Ok(())
    }

    /// Waits until one of the started calls has something to say.
    pub async fn first_to_answer(&mut self) -> SqlResult<GroupId> {
        while !self.started.is_empty() {
            let mut members = self.started.iter().flat_map(|flight| &flight.members);
            if let Some(member) = members.find(|member| self.leases.has_event(member.lease)) {
                return Ok(member.group);
            }
            self.await_event(true).await;
        }
        Err(not_started())
    }

    /// An error leaves the other started calls running.
    pub async fn finish(&mut self, group: GroupId) -> SqlResult<Reply> {
        let index = self.started.iter().position(|flight| flight.members[0].group == group).ok_or_else(not_started)?;
        let flight = self.started.swap_remove(index);
        let lease = flight.members[0].lease;
        let reply = self.collect(flight).await;
        self.await_end(lease).await;
        Ok(reply?.pop().unwrap_or_default())
    }

    pub async fn collect(&mut self, mut flight: Flight) -> SqlResult<Vec<Reply>> {
        let mut replies: Vec<_> = flight.members.iter().map(|_| Reply::default()).collect();
        while let Some(piece) = self.pull(&mut flight).await? {
            if let Piece::Rows { member, rows, .. } = piece {
                let text = |value: Option<&[u8]>| value.map(|bytes| String::from_utf8_lossy(bytes).into_owned());
                let rows = frame::frames(&rows).map(|row| frame::row_values(row.body()).map(text).collect());
                replies[member].rows.extend(rows);
            }
        }
        replies.iter_mut().zip(&flight.members).for_each(|(reply, member)| reply.tag = member.tag());
        Ok(replies)
    }
}

fn not_started() -> SqlError {
    SqlError::raised(SqlState::INTERNAL_ERROR, "no call is under way")
}
