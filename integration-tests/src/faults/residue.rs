//! What a cluster at rest must have cleaned up by itself.

use crate::cluster::entries;
use crate::{Cluster, eventually};
use anyhow::ensure;
use std::path::PathBuf;

/// The row of the newest schema change stays until there is another.
const LEFTOVERS: &str = "
    SELECT 'prepared transaction ' || gid FROM pg_prepared_xacts
    UNION ALL SELECT 'decision row of transaction ' || made_by FROM howdah.decisions
        WHERE schema_version IS NULL OR schema_version < (SELECT max(schema_version) FROM howdah.decisions)
    UNION ALL SELECT 'scratch table ' || relname FROM pg_class
        WHERE relnamespace = 'howdah'::regnamespace AND starts_with(relname, 'scratch_')
    UNION ALL SELECT 'replica ' || id FROM howdah.replicas
    UNION ALL SELECT 'publication ' || pubname FROM pg_publication
    UNION ALL SELECT 'replica identity of ' || store::regclass FROM howdah.identities
    UNION ALL SELECT 'unrecorded shard ' || oid::regclass FROM pg_class
        WHERE relkind = 'r' AND relnamespace::regnamespace::text ~ '^howdah_shard_(\\d|retired)'
          AND oid NOT IN (SELECT shard FROM howdah.shards)
    UNION ALL SELECT 'replication slot ' || slot_name FROM pg_replication_slots
        WHERE NOT (active AND starts_with(slot_name, 'howdah_standby_'))
    UNION ALL SELECT 'lock held for ' || query FROM pg_locks JOIN pg_stat_activity USING (pid)
        WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()";

/// Panics unless every worker's PostgreSQL comes to hold nothing of past transactions, or if a daemon has panicked.
pub async fn await_tidiness(cluster: &Cluster) {
    for worker in cluster.worker_names() {
        let mut behind = cluster.await_postgres(&worker).await;
        eventually(&format!("{worker} has cleaned up"), async || {
            let leftovers = behind.try_execute(LEFTOVERS).await?.lines();
            ensure!(leftovers.is_empty(), "it still has {leftovers:?}");
            Ok(())
        })
        .await;
        let is_unfinished = |path: &PathBuf| path.to_string_lossy().contains("/postgres.new-");
        assert_eq!(entries(&cluster.directory().join(&worker)).find(is_unfinished), None);
    }
    for daemon in cluster.processes() {
        let log = std::fs::read_to_string(cluster.log(&daemon.name)).expect("cannot read a log");
        assert_eq!(log.lines().find(|line| line.contains("panicked")), None, "in the log of {}", daemon.name);
    }
}
