//! Unlogged tables for large inputs. A temporary table would stop the transaction from being prepared.
//!
//! Each is loaded frozen on a connection of its own, so every snapshot sees it. Its worker drops it when its lease ends.

use super::carrier::Holding;
use super::flight::Member;
use super::shapes::Layout;
use super::work::fixed;
use super::{Call, Executor, Flight, Formats, Origin, Piece, statement};
use crate::copy::BINARY_HEADER;
use bytes::Bytes;
use howdah_common::error::SqlResult;
use howdah_common::ids::GroupId;
use howdah_proto::tasks::request::Kind;
use howdah_proto::tasks::{Action, Empty, Statement, Task, WINDOW};

const CREATE: &str = "SELECT howdah.create_scratch($1, $2, $3, $4, CURRENT_USER)";

pub struct Scratch {
    pub name: String,
    flight: Flight,
    sent: u64,
}

impl Executor {
    /// Returns once each table is ready for rows from anywhere.
    pub(super) async fn open_scratches(&mut self, groups: &[GroupId], layout: &Layout) -> SqlResult<Vec<Scratch>> {
        let mut opened = groups.iter().map(|&group| self.begin_load(group, layout)).collect::<SqlResult<Vec<_>>>()?;
        for scratch in &mut opened {
            // Data that came before PostgreSQL asked for it would be dropped.
            while self.pull(&mut scratch.flight).await?.is_some_and(|piece| !matches!(piece, Piece::Message(_))) {}
            self.feed_scratch(scratch, Bytes::from_static(BINARY_HEADER)).await?;
        }
        for Scratch { flight, sent, .. } in &mut opened {
            while flight.members[0].credit < *sent && self.pull(flight).await?.is_some() {}
        }
        Ok(opened)
    }

    fn begin_load(&mut self, group: GroupId, layout: &Layout) -> SqlResult<Scratch> {
        let name = format!("scratch_{:032x}", rand::random::<u128>());
        let columns =
            layout.columns.iter().enumerate().map(|(index, shape)| format!("c{} {}", index + 1, shape.carrier_name()));
        let create = Call::internal(CREATE)
            .bind(&self.planned.cluster_key.0)
            .bind(&name)
            .bind(columns.collect::<Vec<_>>().join(", "))
            .bind(layout.indexed.map(|number| format!("c{number}")).unwrap_or_default());
        let copy =
            statement(&format!("COPY howdah.{name} FROM STDIN (FORMAT binary, FREEZE)"), &[], &Formats::default(), 0);
        let mut statements = vec![fixed("BEGIN ISOLATION LEVEL READ COMMITTED, READ WRITE")];
        statements.append(&mut create.into_work(group).statements);
        statements.push(Statement { action: Action::StreamIn.into(), ..copy });

        let member = Member::new(self.open_lease(group, Holding::Apart)?, group, Origin::Planning);
        if !self.spread.adopt(member.lease) {
            self.transaction.scratch_leases.push(member.lease);
        }
        let task = Task {
            statements,
            settings: Some(self.settings.encoded()),
            scratch_table: name.clone(),
            ..Task::default()
        };
        self.send_task(&member, Box::new(task));
        Ok(Scratch { name, flight: Flight::of(vec![member]), sent: 0 })
    }

    pub(super) async fn feed_scratch(&mut self, scratch: &mut Scratch, rows: Bytes) -> SqlResult<()> {
        self.stream_in(&mut scratch.flight, &mut scratch.sent, rows).await
    }

    /// Sends data to a `COPY` that has been `sent` so much, and waits while PostgreSQL is behind.
    pub async fn stream_in(&mut self, flight: &mut Flight, sent: &mut u64, data: Bytes) -> SqlResult<()> {
        *sent += data.len() as u64;
        self.signal(&flight.members[0], Kind::CopyData(data));
        while *sent > flight.members[0].credit + u64::from(WINDOW) && self.pull(flight).await?.is_some() {}
        Ok(())
    }

    /// Ends each load with its last rows. Returns the names of the tables, unless they are empty.
    pub(super) async fn finish_scratches(
        &mut self,
        mut loads: Vec<(Scratch, Bytes)>,
    ) -> SqlResult<Vec<Option<String>>> {
        for (scratch, last_rows) in &mut loads {
            self.feed_scratch(scratch, std::mem::take(last_rows)).await?;
            self.signal(&scratch.flight.members[0], Kind::CopyDone(Empty {}));
        }
        let (mut tables, mut commits) = (Vec::new(), Flight::uninterruptible(Vec::new()));
        for (Scratch { name, mut flight, .. }, _) in loads {
            self.drain(&mut flight).await?;
            // A small sample tells the planner enough.
            let analyse = statement(&format!("ANALYZE howdah.{name}"), &[], &Formats::default(), 0);
            let statements = vec![fixed("SET LOCAL default_statistics_target = 10"), analyse, fixed("COMMIT")];
            let member = Member::new(flight.members[0].lease, flight.members[0].group, Origin::InternalControl);
            let task = Task { statements, release: true, scratch_table: name.clone(), ..Task::default() };
            self.send_task(&member, Box::new(task));
            commits.members.push(member);
            tables.push((flight.members[0].tag() != "COPY 0").then_some(name));
        }
        self.see_through(&mut commits).await?;
        howdah_common::failpoint::reach("coordinator-after-scratch");
        Ok(tables)
    }

    pub fn drop_scratch_tables(&mut self) {
        self.transaction.scratch_leases.drain(..).for_each(|lease| self.leases.close(lease));
    }
}
