//! Seals the shards that have gone quiet, and stops watching those whose seal has broken.

use crate::Worker;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_secs(5);
const QUIET: Duration = Duration::from_secs(15);
/// A shard whose seal has broken must be quiet for a second more for so many rows, so that scans stay a small load.
const ROWS_PER_SECOND: u32 = 10_000;

const WATCH: &str = "SELECT howdah.watch_writes(cluster_key, $1::oid, $2) FROM howdah.installation";
const MEASURE: &str = "SELECT howdah.measure_bounds(cluster_key, $1::oid) FROM howdah.installation";

#[derive(Default)]
struct Database {
    /// The count of its writes when nothing was left to do.
    settled_at: Option<u64>,
    unsealed: HashMap<u32, Unsealed>,
}

struct Unsealed {
    writes: i64,
    since: Instant,
    has_broken: bool,
}

pub async fn run(worker: Arc<Worker>) {
    let mut known = HashMap::<u32, Database>::new();
    loop {
        tokio::time::sleep(INTERVAL).await;
        let Ok(databases) = worker.admin.list_databases().await else { continue };
        known.retain(|id, _| databases.iter().any(|database| database.id == *id));
        let prepared = worker.admin.prepared_databases();
        for found in databases.iter().filter(|database| prepared.contains(&database.name)) {
            let database = known.entry(found.id).or_default();
            if database.settled_at != Some(found.writes) {
                match tend(&worker, &found.name, &mut database.unsealed).await {
                    Ok(()) => database.settled_at = database.unsealed.is_empty().then_some(found.writes),
                    Err(error) => tracing::debug!(database = found.name, "cannot yet seal shards: {error}"),
                }
            }
        }
    }
}

async fn tend(
    worker: &Worker,
    database: &str,
    known: &mut HashMap<u32, Unsealed>,
) -> Result<(), tokio_postgres::Error> {
    // An idle connection would stop the database being dropped.
    let client = worker.admin.connect(database).await?.once();
    client.batch_execute("SET lock_timeout = 100; SELECT howdah.forget_dropped_seals()").await?;
    let unsealed = "SELECT store, is_broken, writes, rows FROM howdah.unsealed_shards() WHERE is_broken OR rows > 0";
    let mut before = std::mem::take(known);
    for row in client.query(unsealed, &[]).await? {
        let (store, is_broken, writes, rows): (u32, bool, i64, i64) = (row.get(0), row.get(1), row.get(2), row.get(3));
        let earlier = before.remove(&store);
        let has_broken = is_broken || earlier.as_ref().is_some_and(|earlier| earlier.has_broken);
        let since = earlier.filter(|earlier| earlier.writes == writes).map_or_else(Instant::now, |it| it.since);
        known.insert(store, Unsealed { writes, since, has_broken });
        let wait = QUIET + Duration::from_secs(if has_broken { rows.unsigned_abs() } else { 0 }) / ROWS_PER_SECOND;
        if is_broken {
            client.execute(WATCH, &[&store, &false]).await?;
        } else if since.elapsed() >= wait && client.query_one(WATCH, &[&store, &true]).await?.get(0) {
            client.execute(MEASURE, &[&store]).await?;
        }
    }
    Ok(())
}
