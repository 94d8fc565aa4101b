//! Locks the first rows of an order that spans shards, and no others.
//!
//! Candidates are read without locks. Never more of them are then locked than are still missing, so every lock that
//! succeeds is on a row of the result.

use super::route::Placed;
use super::spool::Spool;
use super::{Execution, Executor, Formats, Piece, Routed, Usage};
use howdah_common::catalog::{Colocation, Shard};
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::ShardId;
use howdah_common::{frame, quote};
use howdah_planner::plan::{Command, Fragment, Locking, Step, Target};
use rustc_hash::FxHashSet;

/// With `SKIP LOCKED`, how many more candidates than are wanted the first read brings. Others may hold that many.
const FIRST_SPARE: usize = 32;
/// Locking in exact order takes a round trip for nearly each row. More rows than this are locked shard by shard.
const MAX_ORDERED: usize = 1000;

struct Candidate {
    shard: Shard,
    /// Its `ctid`, as text.
    row: String,
}

/// How far the locking has come.
struct Progress<'a> {
    fragment: &'a Fragment,
    formats: &'a Formats,
    spool: &'a mut Spool,
    /// The rows that have been locked, skipped or found to have changed.
    tried: FxHashSet<(ShardId, String)>,
    held: usize,
}

fn unreadable() -> SqlError {
    SqlError::raised(SqlState::INTERNAL_ERROR, "the candidates for locking are unreadable")
}

impl Executor {
    /// Returns how many rows it has locked and put in `spool`.
    pub(super) async fn lock_in_turn(
        &mut self,
        locking: &Locking,
        run: &mut Execution<'_>,
        formats: &Formats,
        spool: &mut Spool,
    ) -> SqlResult<u64> {
        let Step::Run(fragment @ Fragment { target: Target::Shards { colocation, .. }, .. }) = &locking.lock.source
        else {
            return Err(unreadable());
        };
        let colocation = self.colocation(*colocation)?;
        let mut progress = Progress { fragment, formats, spool, tried: FxHashSet::default(), held: 0 };
        loop {
            // Rows that were tried may come again, and those that others hold certainly do.
            let tried = progress.tried.len();
            let spare = if locking.skips_locked { FIRST_SPARE + 4 * tried } else { tried };
            let (mut candidates, wanted) = self.candidates(locking, &colocation, spare, run).await?;
            let mut may_have_more = candidates.len() >= wanted + spare && wanted > 0;
            candidates.retain(|it| !progress.tried.contains(&(it.shard.id, it.row.clone())));
            let mut rest = &mut candidates[..];
            while progress.held < wanted && !rest.is_empty() {
                let (batch, later) = rest.split_at_mut(rest.len().min(wanted - progress.held));
                if !locking.is_ordered || batch.len() > MAX_ORDERED {
                    batch.sort_by_key(|candidate| candidate.shard.id);
                }
                rest = later;
                if !self.lock_batch(locking, batch, &mut progress, run).await? {
                    may_have_more = true;
                    break;
                }
            }
            if progress.held >= wanted || !may_have_more {
                return Ok(progress.held as u64);
            }
        }
    }

    /// The candidates in order, and how many rows are wanted.
    async fn candidates(
        &mut self,
        locking: &Locking,
        colocation: &Colocation,
        spare: usize,
        run: &mut Execution<'_>,
    ) -> SqlResult<(Vec<Candidate>, usize)> {
        run.parameters[locking.spare].value = Some(spare.to_string().into());
        let routed = self.route(&locking.candidates, Command::Select, run).await?;
        let rows = self.start_step(routed, run, &Formats::default(), Usage::Run).await?;
        let (mut candidates, mut wanted) = (Vec::new(), 0);
        for values in self.collect(rows.flight).await?.into_iter().flat_map(|reply| reply.rows) {
            let Ok([Some(hash), Some(row), Some(count)]) = <[_; 3]>::try_from(values) else { return Err(unreadable()) };
            candidates.push(Candidate { shard: *colocation.shard_for(hash.parse().map_err(|_| unreadable())?), row });
            // PostgreSQL reports a negative limit later.
            wanted = count.parse().unwrap_or(0);
        }
        Ok((candidates, wanted))
    }

    /// False if it stopped because a candidate has changed. The row may then come first under another `ctid`.
    async fn lock_batch(
        &mut self,
        locking: &Locking,
        batch: &[Candidate],
        progress: &mut Progress<'_>,
        run: &mut Execution<'_>,
    ) -> SqlResult<bool> {
        let Fragment { sql, access, inputs, .. } = progress.fragment;
        for neighbours in batch.chunk_by(|one, next| one.shard.id == next.shard.id) {
            let shard = neighbours[0].shard;
            let rows = quote::array(neighbours.iter().map(|candidate| Some(&*candidate.row)));
            run.parameters[locking.rows].value = Some(rows.into());
            progress.tried.extend(neighbours.iter().map(|candidate| (shard.id, candidate.row.clone())));
            let placed = Placed::on_shard(sql, *access, inputs, shard);
            let mut flight = self.start_step(Routed::Fragment(placed), run, progress.formats, Usage::Run).await?.flight;
            while let Some(piece) = self.pull(&mut flight).await? {
                let Piece::Rows { rows, .. } = piece else { continue };
                // A lock that has waited may have followed the row to a newer version.
                let locked = frame::frames(&rows).filter_map(|row| frame::row_values(row.body()).last().flatten());
                progress.tried.extend(locked.map(|row| (shard.id, String::from_utf8_lossy(row).into_owned())));
                progress.spool.push(&rows).await?;
            }
            progress.held += flight.count() as usize;
            if !locking.skips_locked && (flight.count() as usize) < neighbours.len() {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
