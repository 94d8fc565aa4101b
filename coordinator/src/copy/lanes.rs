//! Holds each shard's rows and sends them in batches, one at a time to each group and to all groups at once.
//!
//! Batches overtake each other, so the first error to come back need not be the first in the file. After one, every
//! batch that holds an earlier line is still tried. A savepoint lets that happen in the group that failed too.

use super::batch::{Batch, Failure, Layout};
use super::options::Options;
use super::{copy_call, shard_name, unexpected};
use crate::executor::{Call, Executor, Origin};
use bytes::BytesMut;
use howdah_common::catalog::Shard;
use howdah_common::error::{SqlError, SqlResult};
use howdah_common::ids::GroupId;
use howdah_planner::CopyIn;

/// What a group may have waiting, for each of its shards. An idle group is sent a batch once it has half as much.
const BYTES_PER_SHARD: usize = 512 << 10;
const MAX_BYTES_PER_GROUP: usize = 16 << 20;
/// What a table with a foreign key to itself may be sent in one `COPY`, since none of it can go before the end.
const MAX_HELD_BYTES: usize = 512 << 20;

pub struct Lanes<'a> {
    layout: Layout<'a>,
    /// One for each shard, and a last one for the place where the file is malformed.
    queues: Vec<Queue>,
    lanes: Vec<Lane>,
    /// What follows the table's name, for rows and for the malformed place, which has no defaults.
    clauses: [String; 2],
    header: &'static [u8],
    holds_everything: bool,
    is_opaque: bool,
    /// `FREEZE` is refused inside a savepoint.
    uses_savepoints: bool,
    loaded: u64,
    failure: Option<Failure>,
}

struct Queue {
    table: String,
    lane: usize,
    data: BytesMut,
    lines: Vec<u64>,
}

impl Queue {
    fn size(&self) -> usize {
        self.data.len() + size_of_val(&self.lines[..])
    }
}

struct Lane {
    group: GroupId,
    queues: Vec<usize>,
    /// The size of its queues.
    held: usize,
    /// A batch and its queue.
    in_flight: Option<(usize, Batch)>,
    has_savepoint: bool,
    has_failed: bool,
}

impl Lane {
    fn capacity(&self) -> usize {
        MAX_BYTES_PER_GROUP.min(self.queues.len() * BYTES_PER_SHARD)
    }
}

impl<'a> Lanes<'a> {
    pub fn new(plan: &CopyIn, options: &Options, encoding: &str, shards: &[Shard], layout: Layout<'a>) -> Self {
        let filled: Vec<_> = plan.defaults.iter().map(|default| default.column.as_str()).collect();
        let mut lanes = Lanes {
            layout,
            queues: Vec::new(),
            lanes: Vec::new(),
            clauses: [options.batch_clauses(&filled, encoding), options.batch_clauses(&[], encoding)],
            header: b"",
            holds_everything: plan.references_itself,
            is_opaque: plan.opaque,
            uses_savepoints: !options.freezes(),
            loaded: 0,
            failure: None,
        };
        lanes.aim_at(plan, shards);
        lanes
    }

    /// No row may be waiting.
    pub fn aim_at(&mut self, plan: &CopyIn, shards: &[Shard]) {
        let (mut queues, mut lanes) = (Vec::new(), Vec::<Lane>::new());
        for shard in shards.iter().chain(shards.first()) {
            let group = shard.group;
            let lane = lanes.iter().position(|lane| lane.group == group).unwrap_or_else(|| {
                lanes.push(Lane {
                    group,
                    queues: vec![],
                    held: 0,
                    in_flight: None,
                    has_savepoint: false,
                    has_failed: false,
                });
                lanes.len() - 1
            });
            lanes[lane].queues.push(queues.len());
            queues.push(Queue { table: shard_name(plan, shard), lane, data: BytesMut::new(), lines: Vec::new() });
        }
        (self.queues, self.lanes) = (queues, lanes);
    }

    /// What each batch starts with from now on.
    pub fn set_header(&mut self, header: &'static [u8]) {
        self.header = header;
    }

    /// Queues the row that `put` writes for the shard at this index.
    pub fn add(&mut self, shard: usize, line: u64, put: impl FnOnce(&mut BytesMut) -> SqlResult<()>) -> SqlResult<()> {
        let queue = &mut self.queues[shard];
        let before = queue.size();
        if queue.lines.is_empty() {
            queue.data.extend_from_slice(self.header);
        }
        queue.lines.push(line);
        let outcome = put(&mut queue.data);
        self.lanes[queue.lane].held += queue.size() - before;
        outcome
    }

    /// Queues bytes that are no row, for PostgreSQL to say why.
    pub fn add_malformed(&mut self, bytes: &[u8], line: u64) -> SqlResult<()> {
        self.expect_failure(unexpected(&format!("line {line} is malformed")), line);
        self.add(self.queues.len() - 1, line, |out| {
            // A stray LF must not pair with the header's CR.
            if out[..] == *b"\r" && bytes.starts_with(b"\n") {
                out.extend_from_slice(b"x");
            }
            out.extend_from_slice(bytes);
            Ok(())
        })
    }

    /// Says that a queued line will fail. The client gets `error` only if PostgreSQL raises none of its own.
    pub fn expect_failure(&mut self, error: SqlError, line: u64) {
        self.record(Failure { error, noticed: line + 1, line: line + 1 });
    }

    pub fn abandon(&mut self, error: SqlError) {
        self.record(Failure::fatal(error));
    }

    pub fn is_doomed(&self) -> bool {
        self.failure.is_some()
    }

    /// Sends batches until no group has too much waiting.
    pub async fn make_room(&mut self, executor: &mut Executor) -> SqlResult<()> {
        if self.holds_everything {
            if self.lanes.iter().map(|lane| lane.held).sum::<usize>() <= MAX_HELD_BYTES {
                return Ok(());
            }
            return Err(SqlError::unsupported(
                format!(
                    "one COPY into a distributed table with a foreign key to itself may load at most {} MB",
                    MAX_HELD_BYTES >> 20
                ),
                "Split the file, or add the foreign key after loading.",
            ));
        }
        while !self.is_doomed() {
            self.feed(executor, true).await?;
            if self.lanes.iter().all(|lane| lane.held < lane.capacity()) {
                break;
            }
            self.await_one(executor).await?;
        }
        Ok(())
    }

    /// Waits until the home group can take another call. False if the load has failed.
    pub async fn free_home(&mut self, executor: &mut Executor) -> SqlResult<bool> {
        while !self.is_doomed() && self.busy_groups().any(|group| group == GroupId::HOME) {
            self.feed(executor, true).await?;
            self.await_one(executor).await?;
        }
        Ok(!self.is_doomed())
    }

    /// Sends what is left. Returns the number of rows loaded, or the error that one PostgreSQL would have met first.
    pub async fn finish(&mut self, executor: &mut Executor) -> SqlResult<u64> {
        while !self.is_interrupted() {
            self.feed(executor, false).await?;
            if self.busy_groups().next().is_none() {
                break;
            }
            self.await_one(executor).await?;
        }
        if let Some(failure) = self.failure.take() {
            return Err(failure.error);
        }
        let saved = self.lanes.iter().filter(|lane| lane.has_savepoint);
        let release = |lane: &Lane| (lane.group, Call::new(Origin::InternalControl, "RELEASE howdah_copy"));
        executor.call_each(saved.map(release).collect()).await?;
        Ok(self.loaded)
    }

    /// Starts a batch on each idle group that has enough waiting.
    async fn feed(&mut self, executor: &mut Executor, expects_more: bool) -> SqlResult<()> {
        for index in 0..self.lanes.len() {
            let lane = &self.lanes[index];
            if lane.in_flight.is_some() || (expects_more && lane.held < lane.capacity() / 2) {
                continue;
            }
            let Some((queue, batch)) = self.take_batch(index) else { continue };
            let clauses = &self.clauses[usize::from(queue + 1 == self.queues.len())];
            let mut call =
                copy_call(format!("COPY {} {clauses}", self.queues[queue].table), batch.data.clone(), self.is_opaque);
            let lane = &mut self.lanes[index];
            if std::mem::take(&mut lane.has_failed) {
                call = call.after("ROLLBACK TO howdah_copy");
            } else if self.uses_savepoints && !lane.has_savepoint && (expects_more || lane.held > 0) {
                call = call.after("SAVEPOINT howdah_copy");
                lane.has_savepoint = true;
            }
            executor.start(lane.group, call).await?;
            lane.in_flight = Some((queue, batch));
        }
        Ok(())
    }

    fn busy_groups(&self) -> impl Iterator<Item = GroupId> {
        self.lanes.iter().filter(|lane| lane.in_flight.is_some()).map(|lane| lane.group)
    }

    /// The fullest queue's rows. Once the load has failed, the earliest rows that could still change its error.
    fn take_batch(&mut self, index: usize) -> Option<(usize, Batch)> {
        let lane = &mut self.lanes[index];
        let waiting =
            lane.queues.iter().map(|&queue| (queue, &self.queues[queue])).filter(|(_, queue)| !queue.lines.is_empty());
        let chosen = match &self.failure {
            None => waiting.max_by_key(|(_, queue)| queue.size()),
            Some(_) if lane.has_failed && !lane.has_savepoint => None,
            Some(failure) => {
                waiting.min_by_key(|(_, queue)| queue.lines[0]).filter(|(_, queue)| queue.lines[0] <= failure.noticed)
            }
        };
        let Some((chosen, _)) = chosen else {
            lane.held = 0;
            return None;
        };
        let queue = &mut self.queues[chosen];
        lane.held -= queue.size();
        Some((
            chosen,
            Batch { data: std::mem::take(&mut queue.data).freeze(), lines: std::mem::take(&mut queue.lines) },
        ))
    }

    /// Waits for whichever batch ends first.
    async fn await_one(&mut self, executor: &mut Executor) -> SqlResult<()> {
        let group = executor.first_to_answer().await?;
        let lane = self.lanes.iter_mut().find(|lane| lane.group == group);
        let Some((Some((queue, batch)), lane)) = lane.map(|lane| (lane.in_flight.take(), lane)) else {
            return Err(unexpected("a group answered that had no batch"));
        };
        let rows = executor.finish(group).await.and_then(|reply| {
            let count = reply.tag.strip_prefix("COPY ").and_then(|count| count.parse::<u64>().ok());
            count.ok_or_else(|| unexpected("a shard did not count its rows"))
        });
        match rows {
            Ok(rows) => self.loaded += rows,
            Err(error) => {
                let filled = if queue + 1 == self.queues.len() { 0 } else { self.layout.filled };
                lane.has_failed = true;
                self.record(batch.failure(error, Layout { filled, ..self.layout }));
            }
        }
        Ok(())
    }

    fn record(&mut self, failure: Failure) {
        if self.failure.as_ref().is_none_or(|known| (failure.noticed, failure.line) < (known.noticed, known.line)) {
            self.failure = Some(failure);
        }
    }

    /// Nothing is then waited for: another group's batch may be stuck behind a lock that only a rollback frees.
    fn is_interrupted(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.noticed == 0)
    }
}
