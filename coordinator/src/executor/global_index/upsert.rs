//! `INSERT … ON CONFLICT` on global indexes.
//!
//! Each row is sent to the shard where the index says that it will conflict, or else to its own. If another transaction
//! changes that in the meantime, either a row is inserted in a shard that is not its own or its entry proves a duplicate.
//! Both are errors, after which the statement is undone and the rows are sent anew.

use super::{Entry, Held, number, on_one_shard, shares, text_array, unreadable, work};
use crate::executor::{Execution, Executor, Formats, Origin, Routed, Writing};
use howdah_common::catalog::{Colocation, Shard};
use howdah_common::error::{SqlError, SqlResult, SqlState, field};
use howdah_common::frame;
use howdah_planner::indexed::Upsert;
use howdah_planner::plan::{Command, Part, Sql};
use std::collections::{BTreeMap, HashMap};

const FIND: &str = "SELECT * FROM howdah.find_conflicts($1, $2, $3)";
const UNIQUE_VIOLATION: &str = "23505";
/// A row was inserted in a shard that is not its own.
const STRAY_ROW: &str = "HD004";
const MAX_PROPOSED_BYTES: usize = 64 << 20;
/// A failure that recurs this often, with the rows sent to the same shards, is not another transaction's doing.
const MAX_REPEATS: usize = 6;

#[derive(Default)]
struct Proposed {
    rows: Vec<Sql>,
    key_hashes: Vec<i32>,
    /// For each arbiter, the rows that have an entry.
    entries: Vec<Vec<(usize, Entry)>>,
}

/// What one arbiter says of one row.
#[derive(Clone, Copy)]
struct Finding {
    /// Proposed rows with equal values have the same one.
    value: (usize, usize),
    /// The hash of the shard key of the row that has the value.
    holder: Option<i32>,
}

impl Executor {
    pub(super) async fn upsert(
        &mut self,
        upsert: &Upsert,
        run: &mut Execution<'_>,
        formats: &Formats,
        is_last: bool,
    ) -> SqlResult<Held> {
        let colocation = self.colocation(upsert.colocation)?;
        let proposed = self.propose(upsert, run).await?;
        if proposed.rows.is_empty() {
            let routed = on_one_shard(&upsert.without_rows, *colocation.shard_for(0), Command::Insert);
            return self.hold(routed, run, formats, usize::MAX).await?.ok_or_else(unreadable);
        }
        // The rows stand in the statements' text.
        run.reuse = 0;
        let (mut previous, mut repeats) = (Vec::new(), 0);
        loop {
            let findings = self.find_conflicts(upsert, &colocation, &proposed).await?;
            let destinations = destinations(upsert, &colocation, &proposed.key_hashes, &findings)?;
            let mut shards = BTreeMap::new();
            for (row, shard) in destinations.iter().enumerate() {
                shards.entry((shard.group, shard.id)).or_insert((*shard, Vec::new())).1.push(row);
            }
            let (head, tail, shards) = (&upsert.head, &upsert.tail, shards.into_values().collect());

            self.watch_indexes().has_visitors = true;
            self.begin_trial();
            let mut outcome =
                self.hold(Routed::Rows { head, rows: &proposed.rows, tail, shards }, run, formats, usize::MAX).await;
            let mut is_race = outcome.as_ref().is_err_and(|error| error.code() == STRAY_ROW);
            if outcome.is_ok() {
                outcome = self.apply_index_changes().await.and(outcome);
                is_race = outcome.as_ref().is_err_and(|error| violates_arbiter(upsert, error));
            }
            repeats = if destinations == previous { repeats + 1 } else { 0 };
            match self.end_trial(outcome, is_last).await {
                Ok(held) => return held.ok_or_else(unreadable),
                Err(error) if !is_race => return Err(error),
                Err(error) if repeats == MAX_REPEATS || self.isolation().fixes_snapshot() => {
                    return Err(lasting_failure(upsert, error, self.isolation().fixes_snapshot()));
                }
                Err(_) => previous = destinations,
            }
        }
    }

    /// Evaluates the rows once, however often they are sent.
    async fn propose(&mut self, upsert: &Upsert, run: &mut Execution<'_>) -> SqlResult<Proposed> {
        let returned = std::mem::take(&mut run.column_types);
        let routed = self.route(&upsert.source, Command::Select, run).await?;
        let held = self.hold(routed, run, &Formats::default(), MAX_PROPOSED_BYTES).await?.ok_or_else(|| {
            let what = format!("ON CONFLICT on a global index takes at most {} MB of rows", MAX_PROPOSED_BYTES >> 20);
            SqlError::unsupported(what, "Insert the rows in several statements.")
        })?;
        run.column_types = returned;

        let mut proposed =
            Proposed { entries: upsert.arbiters.iter().map(|_| Vec::new()).collect(), ..Default::default() };
        for (row, message) in frame::frames(&held.rows).enumerate() {
            let values: Vec<_> = frame::row_values(message.body()).map(|it| it.map(String::from_utf8_lossy)).collect();
            let [Some(literals), key_hash, entries @ ..] = &values[..] else { return Err(unreadable()) };
            proposed.rows.push(Sql(vec![Part::Text(format!("({literals})"))]));
            proposed.key_hashes.push(number(key_hash.as_deref())?);
            for (known, entry) in proposed.entries.iter_mut().zip(entries) {
                if let Some(entry) = entry {
                    known.push((row, Entry::parse(entry.to_string())?));
                }
            }
        }
        Ok(proposed)
    }

    /// For each row, in the order of the arbiters.
    async fn find_conflicts(
        &mut self,
        upsert: &Upsert,
        colocation: &Colocation,
        proposed: &Proposed,
    ) -> SqlResult<Vec<Vec<Finding>>> {
        let mut findings = vec![Vec::new(); proposed.rows.len()];
        for (arbiter, ((index, _), entries)) in upsert.arbiters.iter().zip(&proposed.entries).enumerate() {
            let shares = shares(colocation, entries.iter().map(|item| (item.1.hash, item)));
            let find = self.index_call(Origin::Internal, FIND).bind(index);
            let works = shares.iter().map(|(&group, share)| {
                let rows: Vec<_> = share.items.iter().map(|(_, entry)| entry.row(0, 1)).collect();
                work(find.clone().bind(text_array(&rows)), group, share.shards, Writing::No)
            });
            for (reply, share) in self.collect_work(works.collect()).await?.into_iter().zip(shares.values()) {
                for (answer, (row, _)) in reply.rows.iter().zip(&share.items) {
                    let [first, holder] = &answer[..] else { return Err(unreadable()) };
                    let first =
                        share.items.get(number::<usize>(first.as_deref())?.wrapping_sub(1)).ok_or_else(unreadable)?;
                    let holder = holder.as_deref().map(|hash| number(Some(hash))).transpose()?;
                    findings[*row].push(Finding { value: (arbiter, first.0), holder });
                }
            }
        }
        Ok(findings)
    }
}

/// A row conflicts with a stored one, or with an earlier proposed one that will have been inserted.
fn destinations(
    upsert: &Upsert,
    colocation: &Colocation,
    key_hashes: &[i32],
    findings: &[Vec<Finding>],
) -> SqlResult<Vec<Shard>> {
    let mut inserted = HashMap::new();
    let destination = |(&own, findings): (&i32, &Vec<Finding>)| {
        let holders = findings.iter().filter_map(|it| it.holder.or_else(|| inserted.get(&it.value).copied()));
        let shards: Vec<_> = holders.map(|hash| *colocation.shard_for(hash)).collect();
        if upsert.has_target && shards.iter().any(|shard| *shard != shards[0]) {
            return Err(SqlError::unsupported(
                "a row conflicts in several shards, on indexes that the conflict target may all mean",
                "Use ON CONFLICT ON CONSTRAINT, or drop one of the indexes.",
            ));
        }
        if shards.is_empty() {
            inserted.extend(findings.iter().map(|finding| (finding.value, own)));
        }
        Ok(shards.first().copied().unwrap_or(*colocation.shard_for(own)))
    };
    key_hashes.iter().zip(findings).map(destination).collect()
}

fn violates_arbiter(upsert: &Upsert, error: &SqlError) -> bool {
    let SqlError::Postgres(diagnostic) = error else { return false };
    let is_arbiter = |name| upsert.arbiters.iter().any(|(_, arbiter)| arbiter == name);
    error.code() == UNIQUE_VIOLATION && diagnostic.get(field::CONSTRAINT).is_some_and(is_arbiter)
}

/// What the client is told of a failure that another try would meet again.
fn lasting_failure(upsert: &Upsert, error: SqlError, has_one_snapshot: bool) -> SqlError {
    let is_stray = error.code() == STRAY_ROW;
    if upsert.has_trigger {
        SqlError::unsupported(
            "a trigger cannot change the shard key or the conflict target of a row that may conflict on a global index",
            "Give the final values in the INSERT itself.",
        )
    } else if !is_stray && upsert.updates_arbiter {
        error
    } else if has_one_snapshot {
        SqlError::raised(SqlState::SERIALIZATION_FAILURE, "could not serialize access due to concurrent update")
    } else {
        SqlError::unsupported(
            "the rows of this INSERT change each other's conflicts on a global index",
            "Insert them one at a time.",
        )
    }
}
