//! Asks a global index which shards have a value, and runs the statement there.
//!
//! The look-up and the statement have different snapshots, and rows may gain or lose the value between them. So an
//! answer counts only with one of these proofs. Without any, the statement is undone and runs on all shards.
//!
//! 1. The transaction has one snapshot.
//! 2. The index is unique and the statement found a row. No other shard had the value at that moment.
//! 3. The index had one row, and the statement found a row version that was committed before the look-up began. That is
//!    the row, so the statement might as well have had the look-up's snapshot.
//! 4. The index had no row, and the statement is held to 2 or 3. It finds nothing, as it would have then.
//! 5. A second look-up finds no further shard, and no entry was removed in the meantime. Each row that the statement
//!    could have seen then had its entry in one of the two.

use super::{Held, number, on_one_shard, shares, text_array, work};
use crate::executor::{Call, Execution, Executor, Formats, Origin, Routed, Writing};
use crate::transaction::Isolation;
use howdah_common::catalog::{Colocation, Shard};
use howdah_common::error::SqlResult;
use howdah_common::ids::GroupId;
use howdah_planner::indexed::{LookUp, OneRow};
use howdah_planner::plan::{Command, Parameter, Plan};
use std::collections::BTreeMap;

/// Beyond these, all shards are likely to be needed anyway.
const MAX_VALUES: usize = 256;
const MAX_ENTRIES: usize = 256;
const MAX_ROWS: i64 = 10_000;
/// A read with more rows than fit here is streamed from all shards instead.
const MAX_HELD_BYTES: usize = 8 << 20;

/// The errors for a missing table and a missing function.
const UNDEFINED: [&str; 2] = ["42P01", "42883"];
const XID: u32 = 28;
const ASK_HORIZON: &str = "SELECT pg_catalog.xid(pg_catalog.pg_snapshot_xmin(pg_catalog.pg_current_snapshot()))";
/// In microseconds. A horizon is dropped long before transaction ids could wrap around.
const HORIZON_LIFE: u64 = 60_000_000;
const HORIZON_FRESH: u64 = 100_000;

/// Every transaction of a group with a lower id had ended when the session last heard from it.
#[derive(Clone, Copy)]
pub struct Horizon {
    xid: u32,
    heard: u64,
    /// A PostgreSQL that crashed may give out an id again.
    era: u64,
}

#[derive(Default)]
struct Found {
    /// The marks of removals before and after each value was looked up.
    before: Vec<i64>,
    after: Vec<i64>,
    /// The number of rows for each hash of the shard key.
    rows: BTreeMap<i32, i64>,
}

impl Found {
    fn count(&self) -> i64 {
        self.rows.values().sum()
    }

    /// In order. With no rows, any one shard gives the statement's answer.
    fn shards(&self, colocation: &Colocation, hashes: &[i32]) -> Vec<Shard> {
        let spare = hashes.first().or(Some(&0)).filter(|_| self.rows.is_empty());
        let mut shards: Vec<_> = self.rows.keys().chain(spare).map(|&hash| *colocation.shard_for(hash)).collect();
        shards.dedup();
        shards
    }
}

impl Executor {
    pub(super) async fn run_by_look_up(
        &mut self,
        look_up: &LookUp,
        plan: &Plan,
        run: &mut Execution<'_>,
        formats: &Formats,
        is_last: bool,
    ) -> SqlResult<Option<Held>> {
        let colocation = self.colocation(look_up.colocation)?;
        let Some((hashes, found)) = self.first_look_up(look_up, &colocation, run).await? else { return Ok(None) };
        let shards = found.shards(&colocation, &hashes);
        if let (Some(one_row), 0..=1, &[shard]) = (&look_up.one_row, found.count(), &shards[..])
            && !self.has_one_snapshot()
        {
            let held = self.try_one_row(one_row, look_up, shard, plan.command, run, formats).await?;
            if let Some(held) = held.filter(|held| held.count > 0 || found.rows.is_empty()) {
                return Ok(Some(held));
            }
            if *one_row != OneRow::Unique {
                Box::pin(self.renew_horizon(shard.group)).await?;
            }
        }
        if shards.len() == colocation.shards.len() {
            return Ok(None);
        }
        let has_effects = plan.command != Command::Select || plan.effects.opaque || plan.effects.locks_rows;
        let is_trial = has_effects && !self.has_one_snapshot();
        Box::pin(async {
            if is_trial {
                self.begin_trial();
            }
            let outcome = async {
                let routed = self.route_to(&shards, look_up, plan, run).await?;
                let held =
                    self.hold(routed, run, formats, if has_effects { usize::MAX } else { MAX_HELD_BYTES }).await?;
                let is_right = held.is_some() && self.still_holds(look_up, &colocation, &hashes, &found).await?;
                Ok(held.filter(|_| is_right))
            };
            let outcome = outcome.await;
            run.bound = None;
            if is_trial { self.end_trial(outcome, is_last).await } else { outcome }
        })
        .await
    }

    /// Where the statement would run now, for `EXPLAIN`. It leaves `run` bound to those shards.
    pub async fn preview_look_up<'a>(
        &mut self,
        look_up: &'a LookUp,
        plan: &'a Plan,
        run: &mut Execution<'_>,
    ) -> SqlResult<Option<Routed<'a>>> {
        let colocation = self.colocation(look_up.colocation)?;
        let found = if look_up.may_be_shown { self.first_look_up(look_up, &colocation, run).await? } else { None };
        let Some((hashes, found)) = found else { return Ok(None) };
        self.route_to(&found.shards(&colocation, &hashes), look_up, plan, run).await.map(Some)
    }

    fn has_one_snapshot(&self) -> bool {
        self.transaction.is_open() && self.isolation().fixes_snapshot()
    }

    /// The hashes of the values, and what the index has for them. `None` if it is of no use.
    async fn first_look_up(
        &mut self,
        look_up: &LookUp,
        colocation: &Colocation,
        run: &mut Execution<'_>,
    ) -> SqlResult<Option<(Vec<i32>, Found)>> {
        // A serializable transaction must read what it depends on, so that PostgreSQL sees its conflicts.
        if self.isolation() == Isolation::Serializable || colocation.shards.len() == 1 {
            return Ok(None);
        }
        let mut hashes = vec![0];
        for key in &look_up.keys {
            let own = match key.folded_hash(&run.parameters) {
                Some(hash) => Some(vec![hash]),
                None => self.hashes(&key.values, run).await?,
            };
            let Some(own) = own.filter(|own| (1..=MAX_VALUES).contains(&(own.len() * hashes.len()))) else {
                return Ok(None);
            };
            hashes = hashes.iter().flat_map(|so_far| own.iter().map(move |hash| so_far ^ hash)).collect();
        }
        hashes.sort_unstable();
        hashes.dedup();
        let found = self.look_up(look_up, colocation, &hashes).await?;
        Ok(found.filter(|found| found.count() <= MAX_ROWS).map(|found| (hashes, found)))
    }

    /// `None` if a value has too many entries, or the index is gone or newer than the transaction's snapshot.
    async fn look_up(&mut self, look_up: &LookUp, colocation: &Colocation, hashes: &[i32]) -> SqlResult<Option<Found>> {
        let (id, has_one_snapshot) = (look_up.index, self.has_one_snapshot());
        let mut groups = Vec::new();
        let mut works = Vec::new();
        for (group, share) in shares(colocation, hashes.iter().map(|&hash| (hash, hash.to_string()))) {
            let each =
                || format!("SELECT howdah_shard_index.look_up_{id}($1, pg_catalog.unnest($2::int[]), {MAX_ENTRIES})");
            let call = match &share.items[..] {
                items if has_one_snapshot => {
                    let sql = format!("{} FROM pg_catalog.pg_class WHERE {}", each(), entries_exist(id));
                    self.index_call(Origin::Internal, sql).bind(text_array(items))
                }
                [hash] => {
                    let sql = format!("SELECT howdah_shard_index.look_up_{id}($1, $2, {MAX_ENTRIES})");
                    self.index_call(Origin::Planning, sql).bind(hash)
                }
                items => self.index_call(Origin::Planning, each()).bind(text_array(items)),
            };
            groups.push(group);
            works.push(work(call, group, share.shards, Writing::No));
        }
        let replies = match self.collect_work(works).await {
            // The index was dropped while the look-up waited for its lock. Outside the transaction that does no harm.
            Err(error)
                if UNDEFINED.contains(&error.code())
                    && groups.iter().all(|&group| self.transaction.participant(group).is_none()) =>
            {
                return Ok(None);
            }
            replies => replies?,
        };
        let mut found = Found::default();
        for (reply, group) in replies.into_iter().zip(groups) {
            for answer in reply.rows.iter().flatten().flatten() {
                let mut words = answer.split_ascii_whitespace();
                found.before.push(number(words.next())?);
                found.after.push(number(words.next())?);
                self.note_horizon(group, number(words.next())?);
                let mut entries = 0;
                while let Some(key_hash) = words.next() {
                    *found.rows.entry(number(Some(key_hash))?).or_default() += number::<i64>(words.next())?;
                    entries += 1;
                }
                if entries == MAX_ENTRIES {
                    return Ok(None);
                }
            }
        }
        found.rows.retain(|_, rows| *rows > 0);
        Ok((found.before.len() == hashes.len()).then_some(found))
    }

    /// Returns `None` if the statement has not run.
    async fn try_one_row(
        &mut self,
        one_row: &OneRow,
        look_up: &LookUp,
        shard: Shard,
        command: Command,
        run: &mut Execution<'_>,
        formats: &Formats,
    ) -> SqlResult<Option<Held>> {
        let sql = match one_row {
            OneRow::Unique => &look_up.one_shard,
            OneRow::Settled(sql) => {
                let Some(Horizon { xid, .. }) = self.horizon(shard.group, HORIZON_LIFE) else { return Ok(None) };
                run.parameters.push(Parameter {
                    type_id: XID,
                    binary: true,
                    value: Some(xid.to_be_bytes().to_vec().into()),
                });
                sql
            }
        };
        let was_under_way = self.is_under_way();
        let held = self.hold(on_one_shard(sql, shard, command), run, formats, usize::MAX).await?;
        if !was_under_way && held.as_ref().is_some_and(|held| held.count == 0) {
            self.allow_replanning();
        }
        Ok(held)
    }

    async fn route_to<'a>(
        &mut self,
        shards: &[Shard],
        look_up: &'a LookUp,
        plan: &'a Plan,
        run: &mut Execution<'_>,
    ) -> SqlResult<Routed<'a>> {
        if let &[shard] = shards {
            return Ok(on_one_shard(&look_up.one_shard, shard, plan.command));
        }
        run.bound = Some(shards.iter().map(|shard| shard.min_hash).collect());
        self.route(&plan.step, plan.command, run).await
    }

    async fn still_holds(
        &mut self,
        look_up: &LookUp,
        colocation: &Colocation,
        hashes: &[i32],
        first: &Found,
    ) -> SqlResult<bool> {
        if self.has_one_snapshot() {
            return Ok(true);
        }
        let shards = first.shards(colocation, hashes);
        let was_asked = |&hash: &i32| shards.contains(colocation.shard_for(hash));
        let second = self.look_up(look_up, colocation, hashes).await?;
        Ok(second.is_some_and(|second| second.after == first.before && second.rows.keys().all(was_asked)))
    }

    fn horizon(&self, group: GroupId, max_age: u64) -> Option<Horizon> {
        let is_usable = |it: &Horizon| it.era == self.planned.era && self.attempt.began.abs_diff(it.heard) < max_age;
        self.horizons.get(&group).copied().filter(is_usable)
    }

    fn note_horizon(&mut self, group: GroupId, xid: u32) {
        self.horizons.insert(group, Horizon { xid, heard: self.attempt.began, era: self.planned.era });
    }

    /// For later statements. Look-ups renew only the horizons of the groups that have the entries.
    async fn renew_horizon(&mut self, group: GroupId) -> SqlResult<()> {
        if self.horizon(group, HORIZON_FRESH).is_none() {
            let reply = self.call(group, Call::new(Origin::Planning, ASK_HORIZON).staying_prepared()).await?;
            self.note_horizon(group, number(Some(reply.value()))?);
        }
        Ok(())
    }
}

fn entries_exist(index: u32) -> String {
    format!("oid OPERATOR(pg_catalog.=) 'howdah_shard_index.entries_{index}'::pg_catalog.regclass")
}
