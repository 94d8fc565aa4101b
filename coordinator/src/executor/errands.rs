//! What functions and triggers on shards need from the home group. See `errands.sql`.
//!
//! Nobody knows beforehand how many values such code will draw from a sequence. So the statement runs under a savepoint
//! with a stock of them in each group, and again with a larger one if that runs out.

use super::global_index::Held;
use super::{Call, Execution, Executor, Formats, Origin, Work};
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::GroupId;
use howdah_planner::plan::Plan;
use parking_lot::Mutex;
use std::collections::BTreeMap;

/// How `howdah.nextval` says that it has run out. The sequence's name follows.
const SHORTAGE: &str = "code that runs on a shard cannot here draw from sequence ";
/// How many times as many values the next try gets.
const GROWTH: usize = 4;
/// A group whose stock of one sequence has passed this gets no more.
const MAX_STOCK: usize = 1 << 20;
const FIND_SEQUENCE: &str = "SELECT $1::pg_catalog.regclass::pg_catalog.oid";
const SET_STOCK: &str = "SELECT pg_catalog.set_config('howdah.stock', $1, true)";

/// The sequences that a plan's code has been seen to draw from, by name.
#[derive(Default)]
pub struct KnownSequences(Mutex<BTreeMap<String, u32>>);

/// The values of each sequence that one group may use.
type Stock = BTreeMap<String, Vec<i64>>;

/// The settings that the groups have yet to be sent in this try.
#[derive(Default)]
pub struct Undelivered(BTreeMap<GroupId, String>);

impl Executor {
    /// Runs a plan whose code may draw from sequences. `is_last` says that the transaction ends next.
    pub async fn run_stocked(
        &mut self,
        plan: &Plan,
        known: &KnownSequences,
        run: &mut Execution<'_>,
        formats: &Formats,
        is_last: bool,
    ) -> SqlResult<Option<Held>> {
        let current_row = run.current_row.clone();
        let mut stocks = BTreeMap::<GroupId, Stock>::new();
        let mut short = known.0.lock().clone();
        loop {
            (run.current_row, run.kept) = (current_row.clone(), Vec::new());
            let routed = self.route(&plan.step, plan.command, run).await?;
            let groups = routed.only_group().map_or_else(|| self.groups(), |only| vec![only]);
            for group in groups.into_iter().filter(|&group| group != GroupId::HOME) {
                let stock = stocks.entry(group).or_default();
                for (name, &sequence) in &short {
                    self.enlarge(stock.entry(name.clone()).or_default(), name, sequence).await?;
                }
            }
            self.attempt.stocks = Undelivered(stocks.iter().map(|(&group, stock)| (group, setting(stock))).collect());
            self.begin_trial();
            let outcome = self.hold(routed, run, formats, usize::MAX).await;
            let outcome = self.end_trial(outcome, is_last).await;
            self.attempt.stocks = Undelivered::default();
            let Err(SqlError::Unsupported { what, .. }) = &outcome else { return outcome };
            let Some(name) = what.strip_prefix(SHORTAGE) else { return outcome };
            let found = self.call(GroupId::HOME, Call::new(Origin::Planning, FIND_SEQUENCE).bind(name)).await?;
            let is_hopeless = stocks.values().all(|stock| stock.get(name).is_some_and(|it| it.len() > MAX_STOCK));
            let Some(sequence) = found.value().parse().ok().filter(|_| !is_hopeless) else { return outcome };
            short = [(name.to_owned(), sequence)].into();
            known.0.lock().extend(short.clone());
        }
    }

    async fn enlarge(&mut self, values: &mut Vec<i64>, name: &str, sequence: u32) -> SqlResult<()> {
        let drawn = self.draw(&vec![sequence; (values.len() * (GROWTH - 1)).max(1)]).await.map_err(|error| {
            if !error.is(SqlState::INSUFFICIENT_PRIVILEGE) {
                return error;
            }
            let what = format!("code that runs on a shard can draw from sequence {name} only with the caller's rights");
            SqlError::unsupported(what, "Grant the caller USAGE on the sequence.")
        })?;
        values.extend(drawn.iter().filter_map(|value| std::str::from_utf8(value).ok()?.parse::<i64>().ok()));
        Ok(())
    }

    /// Sends a group its stock, once. A second time would give out its values again.
    pub(super) fn stocked(&mut self, work: Work) -> Work {
        match work.origin.joins().then(|| self.attempt.stocks.0.remove(&work.group)).flatten() {
            Some(stock) => work.preceded_by(Call::internal(SET_STOCK).bind(stock)),
            None => work,
        }
    }

    /// Follows a statement whose code may have sent notifications on shards, in its transaction.
    pub async fn relay_notifications(&mut self) -> SqlResult<()> {
        let take = Call::internal("SELECT howdah.take_notifications($1)").bind(&self.planned.cluster_key.0);
        let mut groups = self.groups();
        groups.retain(|&group| group != GroupId::HOME && self.transaction.participant(group).is_some());
        let calls = groups.into_iter().map(|group| (group, take.clone().staying_prepared())).collect();
        for taken in self.call_each(calls).await?.iter().filter(|reply| !reply.value().is_empty()) {
            let send = Call::client("SELECT howdah.send_notifications($1)").bind(taken.value());
            self.call(GroupId::HOME, send.staying_prepared()).await?;
        }
        Ok(())
    }
}

/// JSON with a multirange for each sequence.
fn setting(stock: &Stock) -> String {
    let ranges = |values: &[i64]| {
        let runs = values.chunk_by(|a, b| a.checked_add(1) == Some(*b));
        Vec::from_iter(runs.map(|run| format!("[{},{}]", run[0], run[run.len() - 1]))).join(",")
    };
    let stock: BTreeMap<_, _> = stock.iter().map(|(name, values)| (name, format!("{{{}}}", ranges(values)))).collect();
    serde_json::json!(stock).to_string()
}
