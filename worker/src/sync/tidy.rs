//! Removes the slots, feeds and tables of replicas that are no longer wanted, and the shards that have moved away.

use super::Setback;
use super::source::{PREFIX, drop_slot};
use crate::Worker;
use howdah_common::failpoint;
use howdah_proto::sync::Wanted;
use tokio_postgres::types::Type;

/// Returns false if something is still left, as when its lock was in use.
pub async fn run(worker: &Worker, wanted: &Wanted) -> Result<bool, Setback> {
    failpoint::reach("worker-sync-before-tidying");
    let ids: Vec<_> = wanted.replicas.iter().map(|&id| i64::from(id)).collect();
    let (horizon, most_lag) = (i64::from(wanted.horizon), i64::from(worker.syncs.means.config.sync_max_lag_mb) << 20);
    let client = worker.admin.connect_anywhere().await?;
    let query = "SELECT slot_name::text FROM pg_replication_slots, substring(slot_name FROM '^' || $3 || '(\\d+)$') id \
        WHERE id::bigint <= $2 AND (id::bigint <> ALL ($1) OR pg_current_wal_lsn() - restart_lsn > $4)";
    let arguments: &super::window::Parameters =
        &[(&ids, Type::INT8_ARRAY), (&horizon, Type::INT8), (&PREFIX, Type::TEXT), (&most_lag, Type::INT8)];
    for slot in client.query_typed(query, arguments).await? {
        drop_slot(&client, slot.get(0)).await?;
    }
    drop(client);

    let mut is_clean = true;
    for database in worker.admin.list_databases().await? {
        if worker.syncs.is_vacated(&database.name) {
            is_clean = false;
            continue;
        }
        // An idle connection would stop the database being dropped.
        let client = worker.admin.connect(&database.name).await?.once();
        if client.query_typed("SELECT WHERE to_regclass('howdah.feeds') IS NOT NULL", &[]).await?.is_empty() {
            continue;
        }
        for id in client.query_typed("SELECT howdah.leftovers($1, $2)", &arguments[..2]).await? {
            let dropped =
                client.query_typed("SELECT howdah.drop_leftover($1)", &[(&id.get::<_, i64>(0), Type::INT8)]).await;
            match dropped.map_err(Setback::from) {
                Ok(_) => {}
                Err(Setback::LockTimeout | Setback::Passing(_)) => is_clean = false,
                Err(setback) => return Err(setback),
            }
        }
    }
    Ok(is_clean)
}
