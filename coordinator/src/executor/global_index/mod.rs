//! Global indexes: keeping their entries (`changes`), routing by them (`look_up`) and conflicting on them (`upsert`).
//!
//! An entry lives in the group of the shard that owns the hash of the indexed value.

mod changes;
mod look_up;
mod upsert;

pub(super) use changes::Batch;
pub(super) use look_up::Horizon;

use super::{Call, Execution, Executor, Formats, Origin, Placed, Routed, Usage, Work, Writing};
use bytes::{BufMut, Bytes, BytesMut};
use howdah_common::catalog::{Colocation, Shard};
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::GroupId;
use howdah_planner::indexed::Indexed;
use howdah_planner::plan::{Command, Plan, Sql};
use howdah_proto::tasks::shard_bit;
use std::collections::BTreeMap;

/// No client can name this savepoint.
const TRIAL: &str = "\0trial";

/// A statement's whole result. It is held back until it is known to be right.
pub struct Held {
    pub rows: Bytes,
    pub count: u64,
}

/// The items that one group owns, and the mask of their shards.
struct Share<T> {
    items: Vec<T>,
    shards: u64,
}

impl Executor {
    /// Returns `None` if the plan's step must run after all. `is_last` says that the transaction ends next.
    pub async fn run_indexed(
        &mut self,
        plan: &Plan,
        run: &mut Execution<'_>,
        formats: &Formats,
        is_last: bool,
    ) -> SqlResult<Option<Held>> {
        match plan.indexed.as_deref() {
            Some(Indexed::LookUp(look_up)) => self.run_by_look_up(look_up, plan, run, formats, is_last).await,
            Some(Indexed::Upsert(upsert)) => Box::pin(self.upsert(upsert, run, formats, is_last)).await.map(Some),
            None => Ok(None),
        }
    }

    /// Runs a step to its end. Returns `None` if it has more than `limit` bytes of rows.
    pub(super) async fn hold(
        &mut self,
        routed: Routed<'_>,
        run: &mut Execution<'_>,
        formats: &Formats,
        limit: usize,
    ) -> SqlResult<Option<Held>> {
        let mut rows = self.start_step(routed, run, formats, Usage::Run).await?;
        let mut held = BytesMut::new();
        while let Some((data, _)) = self.next_rows(&mut rows).await? {
            held.put_slice(&data);
            if held.len() > limit {
                self.drain(&mut rows.flight).await?;
                return Ok(None);
            }
        }
        Ok(Some(Held { rows: held.freeze(), count: rows.count() }))
    }

    /// The notices of a trial that failed are dropped if another follows, which would repeat them.
    pub(super) fn begin_trial(&mut self) {
        let start = self.client.held_from.unwrap_or(self.client.position());
        self.client.retract(start);
        self.client.held_from = Some(start);
        self.transaction.open_implicitly();
        self.savepoint(TRIAL);
    }

    /// Keeps what the trial did if it has a result, and otherwise undoes it.
    pub(super) async fn end_trial(
        &mut self,
        outcome: SqlResult<Option<Held>>,
        is_last: bool,
    ) -> SqlResult<Option<Held>> {
        let is_kept = matches!(outcome, Ok(Some(_)));
        if let Some(start) = self.client.held_from.take_if(|_| outcome.is_ok()).filter(|_| !is_kept) {
            self.client.retract(start);
        }
        if !is_kept {
            self.quiesce().await;
            if let Err(error) = self.roll_back_to(TRIAL).await {
                return Err(outcome.err().unwrap_or(error));
            }
        }
        if !(is_kept && is_last && !self.in_block()) {
            self.release_savepoint(TRIAL).await?;
        }
        outcome
    }

    /// A call whose first parameter is the cluster's key.
    fn index_call(&self, origin: Origin, sql: impl Into<String>) -> Call {
        Call::new(origin, sql).bind(&self.planned.cluster_key.0).staying_prepared()
    }
}

fn on_one_shard(sql: &Sql, shard: Shard, command: Command) -> Routed<'_> {
    Routed::Fragment(Placed::on_shard(sql, command.access_on_one_shard(), &[], shard))
}

fn work(call: Call, group: GroupId, shards: u64, writing: Writing) -> Work {
    Work { shards, writing, ..call.into_work(group) }
}

/// Sorts items, each with its hash, by the group that owns the hash.
fn shares<T>(colocation: &Colocation, items: impl IntoIterator<Item = (i32, T)>) -> BTreeMap<GroupId, Share<T>> {
    let mut shares = BTreeMap::new();
    for (hash, item) in items {
        let shard = colocation.entry_shard(hash);
        let share = shares.entry(shard.group).or_insert(Share { items: Vec::new(), shards: 0 });
        share.items.push(item);
        share.shards |= shard_bit(shard.id.0);
    }
    shares
}

/// The text of a row that holds the hash of an indexed value and, for a unique index, the value.
struct Entry {
    hash: i32,
    text: String,
}

impl Entry {
    fn parse(text: String) -> SqlResult<Entry> {
        Ok(Entry { hash: number(text.split(['(', ',', ')']).nth(1))?, text })
    }

    /// As a row of the table of entries.
    fn row(&self, key_hash: i32, rows: i64) -> String {
        format!("{},{key_hash},{rows})", self.text.strip_suffix(')').unwrap_or_default())
    }
}

fn number<T: std::str::FromStr>(text: Option<&str>) -> SqlResult<T> {
    text.and_then(|text| text.parse().ok()).ok_or_else(unreadable)
}

fn unreadable() -> SqlError {
    SqlError::raised(SqlState::INTERNAL_ERROR, "a worker's answer about a global index is unreadable")
}

fn text_array(texts: &[String]) -> String {
    howdah_common::quote::array(texts.iter().map(|text| Some(text.as_str())))
}
