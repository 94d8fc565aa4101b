//! Leaves out the shards whose bounds rule out every row that a fragment wants.
//!
//! Split points never change. A seal may have broken since the catalog heard of it, so each group checks those that were
//! relied on, in the statement's own snapshot, before it gives a row. If one fails, the fragment runs on every shard.

use super::flight::State;
use super::render::Renderer;
use super::{Execution, Executor, Flight, Place, Placed};
use crate::transaction::Isolation;
use howdah_common::catalog::Shard;
use howdah_common::error::SqlResult;
use howdah_common::frame::backend;
use howdah_common::ids::ShardId;
use howdah_common::layout::SplitPoints;
use howdah_common::quote;
use howdah_common::seal::Bounds;
use howdah_planner::plan::Parameter;
use howdah_planner::skipping::{Check, ColumnTest, Filter, Source};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

const TEXT_ARRAY: u32 = 1009;

/// How many shards were left out, for each reason.
pub type Skipped = BTreeMap<String, usize>;

fn between(points: &SplitPoints, shard: &Shard) -> Bounds {
    let point = |position: i32| points.values.get(usize::try_from(position).ok()?).cloned();
    Bounds {
        has_nulls: shard.min_hash == 0,
        has_values: true,
        low: point(shard.min_hash - 1),
        high: point(shard.max_hash),
    }
}

fn ends(bounds: Option<&Bounds>) -> [Option<&str>; 2] {
    bounds.map_or([None; 2], |bounds| [bounds.low.as_deref(), bounds.high.as_deref()])
}

fn without_rows(test: &ColumnTest, bounds: &Bounds) -> bool {
    if test.check == Check::IsNull { !bounds.has_nulls } else { !bounds.has_values }
}

impl Executor {
    /// At least one shard stays.
    pub(super) async fn within_split_points(
        &mut self,
        points: &SplitPoints,
        shards: &mut Vec<Shard>,
        filters: &[Filter],
        run: &mut Execution<'_>,
    ) -> SqlResult<Skipped> {
        let mut skipped = Skipped::new();
        for filter in filters.iter().filter(|filter| filter.source == Source::SplitPoints) {
            let bounds: Vec<_> = shards.iter().map(|shard| between(points, shard)).collect();
            let mut failures = self.failures(filter, shards.len(), |shard, _| Some(&bounds[shard]), run).await?;
            if failures.iter().all(Option::is_some) {
                failures[0] = None;
            }
            for column in failures.iter().flatten() {
                *skipped.entry(format!("the range of {column}")).or_default() += 1;
            }
            let mut failures = failures.into_iter();
            shards.retain(|_| failures.next().flatten().is_none());
        }
        Ok(skipped)
    }

    /// The fragment without the sealed shards that have no rows for it, if there are any.
    pub async fn without_sealed<'a>(
        &mut self,
        placed: &Placed<'a>,
        run: &mut Execution<'_>,
    ) -> SqlResult<Option<Placed<'a>>> {
        // A fixed snapshot may show a seal that was lifted before the transaction's own writes.
        let trusts_seals = match self.isolation() {
            Isolation::Serializable => false,
            isolation => !isolation.fixes_snapshot() || self.transaction.has_only_read(),
        };
        if !trusts_seals || run.effects.opaque || run.effects.locks_rows {
            return Ok(None);
        }
        let database = self.planned_catalog().database(self.database);
        let (mut relied, mut skipped) = (FxHashMap::<ShardId, i64>::default(), placed.skipped.clone());
        for filter in placed.filters {
            let Source::Seal(table) = filter.source else { continue };
            let Some(seals) = database.seals.get(&table) else { continue };
            let open = placed.places.iter().flat_map(|place| &place.shards).filter(|it| !relied.contains_key(&it.id));
            let mut sealed: Vec<_> = open.filter_map(|shard| Some((shard.id, seals.get(&shard.id)?))).collect();
            {
                let broken = self.coordinator.broken_seals.lock();
                sealed.retain(|(_, seal)| !broken.contains_key(&seal.version));
            }
            let failures =
                self.failures(filter, sealed.len(), |shard, column| sealed[shard].1.columns.get(&column), run).await?;
            for ((shard, seal), column) in sealed.iter().zip(failures).filter_map(|(it, column)| Some((it, column?))) {
                relied.insert(*shard, seal.version);
                *skipped.entry(format!("the bounds of {column}")).or_default() += 1;
            }
        }
        if relied.is_empty() {
            return Ok(None);
        }
        let places = placed.places.iter().map(|place| place.without(&relied)).collect();
        Ok(Some(Placed { places, skipped, ..*placed }))
    }

    /// For each shard, a column that rules it out. `bounds` takes a shard's position and a column's signature.
    async fn failures<'f, 'b>(
        &mut self,
        filter: &'f Filter,
        shards: usize,
        bounds: impl Fn(usize, i64) -> Option<&'b Bounds>,
        run: &mut Execution<'_>,
    ) -> SqlResult<Vec<Option<&'f str>>> {
        let mut tests = Vec::new();
        filter.test.leaves(&mut tests);
        let of_test = |test: &ColumnTest| (0..shards).map(|shard| bounds(shard, test.signature)).collect::<Vec<_>>();
        let (mut passes, mut hard) = (Vec::new(), Vec::new());
        for (index, test) in tests.iter().enumerate() {
            let all = of_test(test);
            let mut own: Vec<_> = all.iter().map(|bounds| bounds.is_none_or(|it| !without_rows(test, it))).collect();
            if let Check::Values { sql, comparison } = &test.check
                && all.iter().any(Option::is_some)
            {
                let each = all.iter().map(|bounds| ends(*bounds));
                match comparison.as_ref().and_then(|it| it.may_pass(filter.source, &run.parameters, each)) {
                    Some(may_pass) => own.iter_mut().zip(may_pass).for_each(|(own, may_pass)| *own &= may_pass),
                    None => hard.push((index, sql, all)),
                }
            }
            passes.push(own);
        }
        if !hard.is_empty() {
            let write = |renderer: &mut Renderer| {
                for (position, (index, sql, all)) in hard.iter().enumerate() {
                    renderer.text(if position == 0 { "" } else { " UNION ALL " });
                    renderer.text(&format!("SELECT {index}, place FROM ROWS FROM ("));
                    for (end, separator) in [(0, ", "), (1, ")")] {
                        let array = quote::array(all.iter().map(|bounds| ends(*bounds)[end]));
                        renderer.text("pg_catalog.unnest(");
                        renderer.value(Parameter { type_id: TEXT_ARRAY, binary: false, value: Some(array.into()) });
                        renderer.text(&format!("){separator}"));
                    }
                    renderer.text(" WITH ORDINALITY AS bounds (low, high, place) WHERE (");
                    renderer.sql(sql, None);
                    renderer.text(") IS FALSE");
                }
            };
            for row in self.ask_any_group(run, write).await? {
                let numbers: Vec<usize> = row.iter().flatten().filter_map(|text| text.parse().ok()).collect();
                if let [test, place] = numbers[..] {
                    passes[test][place - 1] = false;
                }
            }
        }
        Ok((0..shards).map(|shard| filter.test.failure(&mut passes.iter().map(|own| own[shard]))).collect())
    }

    /// Waits for the groups to confirm the seals. If they do not, the flight has ended.
    pub(super) async fn seals_hold(&mut self, placed: &Placed<'_>, flight: &mut Flight) -> SqlResult<bool> {
        for (member, place) in flight.members.iter_mut().zip(&placed.places) {
            member.awaits_verdict = !place.seals.is_empty();
        }
        self.agree(flight).await?;
        let mut holds = true;
        for member in &mut flight.members {
            while member.awaits_verdict
                && member.state == State::Running
                && member.output.first().is_none_or(|&tag| tag != backend::DATA_ROW)
            {
                self.read_front(member, |member| !member.awaits_verdict)?;
                if member.awaits_verdict && member.state == State::Running && member.output.is_empty() {
                    self.await_event(true).await;
                }
            }
            // PostgreSQL may have found that it need not ask. A refused task is for the flight to deal with.
            holds &= member.broken_seals.is_empty() && (!member.awaits_verdict || member.state == State::Refused);
            member.awaits_verdict = false;
        }
        if !holds {
            for member in &flight.members {
                self.await_end(member.lease).await;
            }
            // An old snapshot misses seals that do hold.
            if !self.isolation().fixes_snapshot() {
                let mut known = self.coordinator.broken_seals.lock();
                flight
                    .members
                    .iter()
                    .flat_map(|it| &it.broken_seals)
                    .for_each(|&version| _ = known.insert(version, ()));
            }
        }
        Ok(holds)
    }
}

impl Place {
    /// A group with no shard left keeps one for its columns, which it does not read.
    fn without(&self, relied: &FxHashMap<ShardId, i64>) -> Place {
        let seals = self.shards.iter().filter_map(|shard| relied.get(&shard.id).copied()).collect();
        let mut shards: Vec<_> = self.shards.iter().filter(|shard| !relied.contains_key(&shard.id)).copied().collect();
        let is_idle = shards.is_empty();
        shards.extend(self.shards.first().filter(|_| is_idle));
        Place { shards, seals, is_idle, ..*self }
    }
}
