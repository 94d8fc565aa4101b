//! Finishes prepared transactions whatever has crashed, and forgets decisions that nobody can still ask about.

use crate::Worker;
use anyhow::{Context, ensure};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use howdah_common::failpoint;
use howdah_common::prepared_name::{self, PreparedName};
use howdah_common::quote;
use howdah_proto::tasks::{self, Empty, Resolution, Transaction};
use std::sync::Arc;
use std::time::Duration;
use tokio_postgres::error::SqlState;

const RETRY_PAUSE: Duration = Duration::from_millis(100);
const REPEAT_AFTER: Duration = Duration::from_millis(500);
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

/// The decider's side of a doubt.
pub async fn resolve(worker: &Worker, name: &PreparedName) -> anyhow::Result<Resolution> {
    // The caller's address for the decider may be out of date, and here the row would be missing.
    ensure!(name.decider == worker.group, "group {} was asked in place of group {}", worker.group, name.decider);
    worker.confirm_primacy().await?;
    let id = name.transaction;
    worker.deciders.fence(Transaction { started: id.started, coordinator: id.coordinator.0 }).await;
    let committed = match worker.admin.connect(&name.database).await {
        Ok(client) => {
            let query = "SELECT EXISTS (SELECT FROM howdah.decisions WHERE sha256(token) = decode($1, 'hex'))";
            client.query_one(query, &[&name.digest]).await?.get(0)
        }
        Err(error) if error.code() == Some(&SqlState::INVALID_CATALOG_NAME) => false,
        Err(error) => return Err(error.into()),
    };
    // A row that only the primary has would be gone after a failover.
    if committed {
        worker.await_replication().await?;
    }
    Ok(Resolution { committed, stamp: Some(worker.gate.counter()), schema_version: worker.schema_version() })
}

/// Asks the decider until it answers. A question to a primary that hangs does not hold up the next, to its successor.
pub async fn learn_outcome(worker: &Worker, name: &PreparedName) -> Resolution {
    let ask = || async {
        let mut decider = worker.cluster.workers().await?.remove(&name.decider).context("its decider is unknown")?;
        anyhow::Ok(decider.resolve(tasks::PreparedName { name: name.to_string() }).await?.into_inner())
    };
    let resolution = persist("learn the outcome of a prepared transaction", || async {
        let mut questions = FuturesUnordered::new();
        loop {
            questions.push(ask());
            if let Ok(Some(answer)) = tokio::time::timeout(REPEAT_AFTER, questions.next()).await {
                return answer;
            }
        }
    })
    .await;
    failpoint::reach("worker-after-resolution");
    resolution
}

/// Returns once a backend whose connection broke has gone. Until then it may have logged a commit or a `PREPARE` that
/// does not show: one that was killed stays listed, and its transaction in progress, until PostgreSQL has restarted.
pub async fn await_exit(worker: &Worker, backend: i32) {
    let query = "SELECT FROM pg_stat_activity WHERE pid = $1 AND pid <> pg_backend_pid() AND state <> 'idle'";
    persist("learn how a lost connection's transaction ended", || async {
        let listed = worker.admin.connect_anywhere().await?.query(query, &[&backend]).await?;
        ensure!(listed.is_empty(), "process {backend} is still there");
        Ok(())
    })
    .await;
}

/// Tries until the transaction is no longer prepared.
pub async fn finish_prepared(worker: &Worker, name: &PreparedName, commit: bool) {
    let verb = if commit { "COMMIT" } else { "ROLLBACK" };
    let sql = format!("{verb} PREPARED {}", quote::literal(&name.to_string()));
    persist("finish a prepared transaction", || async {
        match worker.admin.connect(&name.database).await?.batch_execute(&sql).await {
            Err(error) if error.code() != Some(&SqlState::UNDEFINED_OBJECT) => Err(error.into()),
            _ => Ok(()),
        }
    })
    .await;
}

/// One that is not listed has ended for good, whichever standby is promoted.
pub async fn list_prepared(worker: &Worker) -> anyhow::Result<Vec<String>> {
    worker.confirm_primacy().await?;
    let query = "SELECT gid FROM pg_prepared_xacts WHERE starts_with(gid, $1)";
    let rows = worker.admin.connect_anywhere().await?.query(query, &[&prepared_name::PREFIX]).await?;
    worker.await_replication().await?;
    Ok(rows.iter().map(|row| row.get(0)).collect())
}

pub async fn recover_and_sweep(worker: Arc<Worker>) {
    let names = persist("list prepared transactions", || list_prepared(&worker)).await;
    for name in names.iter().filter_map(|name| name.parse::<PreparedName>().ok()) {
        let resolution @ Resolution { committed, .. } = learn_outcome(&worker, &name).await;
        worker.gate.note_recovered(&resolution);
        finish_prepared(&worker, &name, committed).await;
        tracing::info!(transaction = %name.transaction, committed, "recovered a prepared transaction");
    }
    worker.recovered.set(()).ok();

    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        for database in worker.admin.prepared_databases() {
            if worker.deciders.start_sweep(&database) && !matches!(sweep(&worker, &database).await, Ok(true)) {
                worker.deciders.note_unswept(&database);
            }
        }
    }
}

/// Returns whether nothing is left to sweep.
///
/// A decision is made only after every other group has prepared. So if it was there before the groups were asked, and
/// none of them lists it, they have all durably finished.
async fn sweep(worker: &Worker, database: &str) -> anyhow::Result<bool> {
    let query = "SELECT pg_current_snapshot()::text";
    let horizon: String = worker.admin.connect(database).await?.query_one(query, &[]).await?.get(0);
    let mut in_doubt = Vec::new();
    for (group, mut peer) in worker.cluster.participants(worker.schema_version()).await? {
        let listed = peer.list_prepared(Empty {}).await?.into_inner();
        ensure!(listed.group == group.0, "group {} answers at the address of group {group}", listed.group);
        in_doubt.extend(listed.names.iter().filter_map(|name| Some(name.parse::<PreparedName>().ok()?.digest)));
    }
    failpoint::reach("worker-before-forget");
    // An idle connection would stop the database being dropped.
    let client = worker.admin.connect(database).await?.once();
    let forget = "SELECT howdah.forget_decisions($1::text::pg_snapshot, $2, $3)";
    client.execute(forget, &[&horizon, &in_doubt, &(worker.schema_version() as i64)]).await?;
    Ok(in_doubt.is_empty())
}

pub async fn persist<T, F: Future<Output = anyhow::Result<T>>>(goal: &str, attempt: impl Fn() -> F) -> T {
    let mut failures = 0u64;
    loop {
        match attempt().await {
            Ok(outcome) => return outcome,
            Err(error) if failures.is_multiple_of(100) => tracing::warn!("cannot yet {goal}: {error:#}"),
            Err(_) => {}
        }
        failures += 1;
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}
