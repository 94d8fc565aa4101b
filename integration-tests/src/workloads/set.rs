//! Inserts batches of rows that span workers. Nothing acknowledged may be lost, and nothing may be half there.

use super::{behind_each, distribute, number, pairs};
use crate::load::{Miss, Outcome, Session, Workload};
use crate::{Answer, Cluster};
use futures::FutureExt;
use futures::future::{BoxFuture, LocalBoxFuture};
use rand::RngExt;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

/// Enough keys that every batch but one in thousands spans workers.
const BATCH_ROWS: u64 = 12;
/// How many of the latest batches a read covers.
const RECENT: usize = 20;
/// How many batches are looked up by their keys at the end.
const LOOKED_UP: usize = 10;

/// Batches are numbered by their place here. One that is under way is unknown.
#[derive(Default)]
pub struct Set(Mutex<Vec<Outcome>>);

/// Whether a batch also adds its number to the reference table.
fn is_labelled(batch: u64) -> bool {
    batch.is_multiple_of(3)
}

fn count_from(first: usize) -> String {
    format!("SELECT batch, count(*) FROM entries WHERE batch >= {first} GROUP BY batch")
}

fn sizes(answer: &Answer) -> BTreeMap<u64, u64> {
    pairs(answer).map(|(batch, rows)| (batch, number(rows))).collect()
}

impl Set {
    async fn insert(&self, session: &mut Session) -> Outcome {
        let batch = {
            let mut history = self.0.lock().unwrap();
            history.push(Err(Miss::Unknown));
            history.len() - 1
        };
        let outcome = insert(session, batch as u64).await;
        self.0.lock().unwrap()[batch] = outcome;
        outcome
    }

    async fn read(&self, session: &mut Session) -> Outcome {
        let (first, mut known) = {
            let history = self.0.lock().unwrap();
            let first = history.len().saturating_sub(RECENT);
            (first, history[first..].to_vec())
        };
        let found = sizes(&session.run(&count_from(first)).await?);
        known.resize(self.0.lock().unwrap().len() - first, Err(Miss::Unknown));
        violations(first as u64, &known, &found).into_iter().for_each(|violation| session.report(violation));
        Ok(())
    }

    async fn audit(&self, cluster: &Cluster) -> Vec<String> {
        let mut connection = cluster.connect().await;
        let found = sizes(&connection.execute(&count_from(0)).await);
        let mut violations = violations(0, &self.0.lock().unwrap(), &found);

        for (batch, _) in found.iter().filter(|(_, rows)| **rows == BATCH_ROWS).step_by(found.len() / LOOKED_UP + 1) {
            for id in batch * BATCH_ROWS..(batch + 1) * BATCH_ROWS {
                if connection.value(&format!("SELECT count(*) FROM entries WHERE id = {id}")).await != "1" {
                    violations.push(format!("misplaced row: {id} is not on the shard that its key names"));
                }
            }
        }
        let labelled: BTreeSet<_> = found.into_keys().filter(|&batch| is_labelled(batch)).collect();
        for (worker, mut behind) in (1..).zip(behind_each(cluster).await) {
            let copy = behind.execute("TABLE labels").await.lines().iter().map(|batch| number(batch)).collect();
            let differences = labelled.symmetric_difference(&copy);
            violations.extend(differences.map(|batch| format!("unequal copies: worker {worker} differs in {batch}")));
        }
        violations
    }
}

impl Workload for Set {
    fn name(&self) -> String {
        "set".into()
    }

    fn set_up<'a>(&'a self, cluster: &'a Cluster) -> LocalBoxFuture<'a, ()> {
        let sql = format!(
            "CREATE TABLE entries (id bigint NOT NULL, batch bigint NOT NULL); CREATE INDEX ON entries (batch); {};
             CREATE TABLE labels (batch bigint PRIMARY KEY); SELECT create_reference_table('labels')",
            distribute("entries", "id")
        );
        async move { drop(cluster.connect().await.execute(&sql).await) }.boxed_local()
    }

    fn step<'a>(&'a self, session: &'a mut Session) -> BoxFuture<'a, Outcome> {
        if session.random.random_ratio(1, 3) { self.read(session).boxed() } else { self.insert(session).boxed() }
    }

    fn check<'a>(&'a self, cluster: &'a Cluster) -> LocalBoxFuture<'a, Vec<String>> {
        self.audit(cluster).boxed_local()
    }
}

/// As one statement, or as a transaction of several.
async fn insert(session: &mut Session, batch: u64) -> Outcome {
    let rows: Vec<_> = (0..BATCH_ROWS).map(|row| format!("({}, {batch})", batch * BATCH_ROWS + row)).collect();
    let statement = |rows: &[String]| format!("INSERT INTO entries VALUES {}", rows.join(", "));
    if !is_labelled(batch) {
        return session.commit(&statement(&rows)).await.map(drop);
    }
    let (first, second) = rows.split_at(rows.len() / 2);
    for sql in ["BEGIN", &statement(first), &format!("INSERT INTO labels VALUES ({batch})"), &statement(second)] {
        session.run(sql).await?;
    }
    session.commit("COMMIT").await.map(drop)
}

/// `history` begins with the batch `first`, and `found` has the number of rows in each batch.
fn violations(first: u64, history: &[Outcome], found: &BTreeMap<u64, u64>) -> Vec<String> {
    let unsent = found.range(first + history.len() as u64..).map(|(&batch, _)| (batch, Err(Miss::Failed)));
    let check = |(batch, outcome)| match (outcome, found.get(&batch).copied().unwrap_or(0)) {
        (Ok(()) | Err(Miss::Unknown), BATCH_ROWS) | (Err(_), 0) => None,
        (_, rows) => Some(format!("wrong batch: {batch} ended as {outcome:?} and has {rows} of {BATCH_ROWS} rows")),
    };
    (first..).zip(history.iter().copied()).chain(unsent).filter_map(check).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_is_whole_or_absent_as_its_outcome_says() {
        let history = [Ok(()), Err(Miss::Failed), Err(Miss::Unknown)];
        let passes = |found: &[(u64, u64)]| violations(1, &history, &found.iter().copied().collect()).is_empty();
        assert!(passes(&[(1, BATCH_ROWS)]));
        assert!(passes(&[(1, BATCH_ROWS), (3, BATCH_ROWS)]));
        assert!(!passes(&[]));
        assert!(!passes(&[(1, BATCH_ROWS * 2)]));
        assert!(!passes(&[(1, BATCH_ROWS), (2, BATCH_ROWS)]));
        assert!(!passes(&[(1, BATCH_ROWS), (3, BATCH_ROWS - 1)]));
        assert!(!passes(&[(1, BATCH_ROWS), (4, BATCH_ROWS)]));
    }
}
