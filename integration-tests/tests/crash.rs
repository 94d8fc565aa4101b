//! Kills processes during inserts that span workers. Nothing acknowledged may be lost, and nothing may be half there.
//!
//! `HOWDAH_SEED` and `HOWDAH_ROUNDS` choose other and more faults.

use anyhow::ensure;
use howdah_integration_tests::{Cluster, ClusterOptions, Connection, Failure, eventually};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use tokio::task::JoinSet;

const WRITERS: usize = 6;
/// Enough keys that every batch but one in thousands spans workers.
const BATCH_ROWS: u64 = 12;
/// Each fault comes only after this many more acknowledged batches.
const LEAST_SUCCESSES: u64 = 25;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    Done,
    Failed,
    Unknown,
}

type History = BTreeMap<u64, Outcome>;

#[tokio::test]
async fn killing_every_process_loses_nothing() {
    survive(4, async |cluster, _| {
        cluster.kill_everything().await;
        cluster.up().await;
    })
    .await;
}

#[tokio::test]
async fn killing_one_process_loses_nothing() {
    survive(8, async |cluster, random| {
        let victim = cluster.processes().choose(random).unwrap().clone();
        if victim.postgres_data.is_some() && random.random() {
            eprintln!("killing the PostgreSQL of {}", victim.name);
            cluster.kill_postgres(&victim.name).await;
        } else {
            eprintln!("killing {}", victim.name);
            cluster.kill(&victim.name).await;
            cluster.restart(&victim.name).await;
        }
    })
    .await;
}

#[test]
fn the_check_catches_planted_faults() {
    let history = History::from([(1, Outcome::Done), (2, Outcome::Failed), (3, Outcome::Unknown)]);
    let passes = |found: &[(u64, u64)]| violations(&history, &found.iter().copied().collect()).is_empty();
    assert!(passes(&[(1, BATCH_ROWS)]));
    assert!(passes(&[(1, BATCH_ROWS), (3, BATCH_ROWS)]));
    assert!(!passes(&[]));
    assert!(!passes(&[(1, BATCH_ROWS * 2)]));
    assert!(!passes(&[(1, BATCH_ROWS), (2, BATCH_ROWS)]));
    assert!(!passes(&[(1, BATCH_ROWS), (3, BATCH_ROWS - 1)]));
    assert!(!passes(&[(1, BATCH_ROWS), (4, BATCH_ROWS)]));
}

async fn survive(rounds: u64, mut inflict: impl AsyncFnMut(&mut Cluster, &mut StdRng)) {
    let chosen = |name, default| std::env::var(name).map_or(default, |text| text.parse().expect("not a number"));
    let mut random = StdRng::seed_from_u64(chosen("HOWDAH_SEED", 1));
    let mut cluster = Cluster::start_with(ClusterOptions { workers: 3, ..Default::default() }).await;
    let mut session = cluster.connect().await;
    session.execute("CREATE TABLE entries (id bigint NOT NULL, batch bigint NOT NULL)").await;
    session.execute("SELECT create_distributed_table('entries', 'id', shard_count => 6)").await;

    let (next_batch, mut history) = (Arc::new(AtomicU64::new(0)), History::new());
    for round in 1..=chosen("HOWDAH_ROUNDS", rounds) {
        let load = Arc::new(Load::new(cluster.url(), next_batch.clone()));
        let writers: JoinSet<_> = (0..WRITERS).map(|_| load.clone().write()).collect();
        eventually("enough inserts succeed", async || {
            ensure!(load.successes.load(Relaxed) >= LEAST_SUCCESSES, "only {:?} did", load.successes);
            Ok(())
        })
        .await;
        tokio::time::sleep(Duration::from_millis(random.random_range(0..200))).await;
        inflict(&mut cluster, &mut random).await;
        load.stopping.store(true, Relaxed);
        history.extend(writers.join_all().await.into_iter().flatten());

        let violations = violations(&history, &settled_batches(&cluster).await);
        assert!(violations.is_empty(), "after round {round}:\n{}", violations.join("\n"));
    }
}

struct Load {
    url: String,
    next_batch: Arc<AtomicU64>,
    successes: AtomicU64,
    stopping: AtomicBool,
}

impl Load {
    fn new(url: &str, next_batch: Arc<AtomicU64>) -> Load {
        Load { url: url.to_owned(), next_batch, successes: 0.into(), stopping: false.into() }
    }

    async fn write(self: Arc<Self>) -> History {
        let mut history = History::new();
        while !self.stopping.load(Relaxed) {
            if let Ok(mut session) = Connection::open(&self.url).await {
                while !self.stopping.load(Relaxed) {
                    let batch = self.next_batch.fetch_add(1, Relaxed);
                    let outcome = insert(&mut session, batch).await;
                    history.insert(batch, outcome);
                    if outcome != Outcome::Done {
                        break;
                    }
                    self.successes.fetch_add(1, Relaxed);
                }
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        history
    }
}

/// By turns as one statement and as a transaction of two.
async fn insert(session: &mut Connection, batch: u64) -> Outcome {
    let rows: Vec<_> = (0..BATCH_ROWS).map(|row| format!("({}, {batch})", batch * BATCH_ROWS + row)).collect();
    let statement = |rows: &[String]| format!("INSERT INTO entries VALUES {}", rows.join(", "));
    let (first, second) = rows.split_at(rows.len() / 2);
    let committing = if batch.is_multiple_of(2) {
        statement(&rows)
    } else {
        if session.try_execute(&format!("BEGIN; {}; {}", statement(first), statement(second))).await.is_err() {
            return Outcome::Failed;
        }
        "COMMIT".to_owned()
    };
    match session.try_execute(&committing).await.map_err(anyhow::Error::downcast::<Failure>) {
        Ok(_) => Outcome::Done,
        // A broken connection leaves the outcome open, with one PostgreSQL too. Any other error promises a rollback.
        Err(Ok(failure)) if !failure.code.starts_with("08") && !failure.code.starts_with("57P") => Outcome::Failed,
        Err(_) => Outcome::Unknown,
    }
}

/// The number of rows in each batch, once no worker holds a prepared transaction.
async fn settled_batches(cluster: &Cluster) -> BTreeMap<u64, u64> {
    let counts = eventually("recovery is complete", async || {
        for worker in cluster.worker_names() {
            let mut behind = cluster.connect_behind(&worker, "postgres").await?;
            let prepared = behind.try_execute("SELECT gid FROM pg_prepared_xacts").await?.lines();
            ensure!(prepared.is_empty(), "{worker} still has the prepared transactions {prepared:?}");
        }
        Connection::open(cluster.url()).await?.try_execute("SELECT batch, count(*) FROM entries GROUP BY batch").await
    });
    let number = |cell: &Option<String>| cell.as_ref().unwrap().parse().unwrap();
    counts.await.rows.iter().map(|row| (number(&row[0]), number(&row[1]))).collect()
}

fn violations(history: &History, found: &BTreeMap<u64, u64>) -> Vec<String> {
    let unsent = found.keys().filter(|batch| !history.contains_key(batch)).map(|batch| (batch, &Outcome::Failed));
    let check = |(batch, outcome): (&u64, &Outcome)| match (outcome, found.get(batch).copied().unwrap_or(0)) {
        (Outcome::Done | Outcome::Unknown, BATCH_ROWS) | (Outcome::Failed | Outcome::Unknown, 0) => None,
        (_, rows) => Some(format!("batch {batch} was {outcome:?} and has {rows} of {BATCH_ROWS} rows")),
    };
    history.iter().chain(unsent).filter_map(check).collect()
}
