//! What would explain a cluster's hang. It must be read while the clients that wait are still connected.

use crate::cluster::{connect_behind, entries};
use std::path::{Path, PathBuf};
use std::time::Duration;
use tokio::sync::OnceCell;

/// A PostgreSQL may be paused.
const PATIENCE: Duration = Duration::from_secs(2);
const STATE: &str = "
    SELECT concat_ws(' | ', 'backend ' || pid, application_name, state, 'for ' || now() - state_change,
                     'xid ' || backend_xid, wait_event_type || ':' || wait_event,
                     'blocked by ' || nullif(pg_blocking_pids(pid), '{}')::text, left(regexp_replace(query, '\\s+', ' ', 'g'), 300))
    FROM pg_stat_activity WHERE state <> 'idle' AND pid <> pg_backend_pid()
    UNION ALL SELECT concat_ws(' | ', CASE WHEN granted THEN 'holds' ELSE 'awaits' END,
                               coalesce('backend ' || pid, 'prepared ' || virtualtransaction), mode, locktype,
                               relation::regclass, transactionid, classid, objid)
    FROM pg_locks WHERE (locktype, relation, transactionid::text, classid, objid)::text IN (
        SELECT (locktype, relation, transactionid::text, classid, objid)::text FROM pg_locks WHERE NOT granted)
    UNION ALL SELECT concat_ws(' | ', 'prepared ' || transaction, gid, 'for ' || now() - prepared) FROM pg_prepared_xacts
    UNION ALL SELECT concat_ws(' | ', 'slot ' || slot_name, 'backend ' || active_pid, restart_lsn) FROM pg_replication_slots
    UNION ALL SELECT concat_ws(' | ', 'sends to ' || application_name, state, sync_state, sent_lsn, flush_lsn) FROM pg_stat_replication
    UNION ALL SELECT concat_ws(' | ', CASE WHEN pg_is_in_recovery() THEN 'standby' ELSE 'primary' END,
                               current_setting('synchronous_standby_names'))";

pub struct Diagnosis {
    directory: PathBuf,
    printed: OnceCell<()>,
}

impl Diagnosis {
    pub fn of(directory: &Path) -> Diagnosis {
        Diagnosis { directory: directory.into(), printed: OnceCell::new() }
    }

    /// Prints each PostgreSQL's activity, contended locks, prepared transactions and replication, the first time only.
    pub async fn print(&self, occasion: &str) {
        let print = async || {
            let mut report = format!("{} {occasion}", now());
            for worker in entries(&self.directory).filter(|path| path.join("socket").exists()) {
                let lines = match tokio::time::timeout(PATIENCE, state_of(&worker)).await {
                    Ok(lines) => lines.unwrap_or_else(|error| vec![format!("{error:#}")]),
                    Err(_) => vec!["it does not answer".into()],
                };
                report += &format!("\n  {}\n    {}", worker.display(), lines.join("\n    "));
            }
            eprintln!("{report}");
        };
        self.printed.get_or_init(print).await;
    }
}

async fn state_of(worker: &Path) -> anyhow::Result<Vec<String>> {
    let mut behind = connect_behind(worker, "postgres").await?;
    Ok(behind.try_execute(STATE).await?.lines())
}

/// As the daemons' logs have it.
pub fn now() -> impl std::fmt::Display {
    humantime::format_rfc3339_millis(std::time::SystemTime::now())
}
