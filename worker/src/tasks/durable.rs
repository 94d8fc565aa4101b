//! Commits a task in a group with standbys.
//!
//! PostgreSQL answers a cancel during the wait for a standby by showing the commit and reporting success. So a task's
//! statements and its commit are sent apart, and only the statements are ever cancelled.

use super::lease::Lease;
use crate::postgres::connection::Connection;
use crate::postgres::script::Script;
use howdah_proto::tasks::{Action, Cut, Statement, Task};
use std::io;
use std::time::Duration;

/// A function may have turned the wait off. And if someone else cuts it short, the warning must not be hidden.
const INSIST: &str = "SELECT pg_catalog.set_config('synchronous_commit', 'on', true), \
    pg_catalog.set_config('client_min_messages', 'warning', true)\0\0\0";
/// How long a cancelled task still waits for its commit, before its outcome counts as unknown.
const GRACE: Duration = Duration::from_secs(1);

pub fn insist(connection: &mut Connection, script: &mut Script) {
    let statement = Statement { parse: INSIST.into(), bind: vec![0; 6].into(), quiet: true, ..Statement::default() };
    script.push(connection, &statement);
}

impl Lease<'_> {
    pub(super) fn must_guard(&self, task: &Task) -> bool {
        task.commits
            && self.worker.mandate.has_standbys()
            && task.cut() == Cut::None
            && task.statements.iter().all(|statement| statement.action() != Action::StreamIn)
    }

    /// If the commit is left to end by itself, the lease has no connection afterwards.
    pub(super) async fn run_guarded(&mut self, task: &Task, script: &mut Script) -> io::Result<()> {
        let (worker, port) = (self.worker, &mut self.port);
        let Some(connection) = &mut self.connection else { return Ok(()) };
        let commits_at_sync = connection.is_idle();
        if connection.can_commit() {
            insist(connection, script);
        }
        task.statements.iter().for_each(|statement| script.push(connection, statement));
        if commits_at_sync {
            script.flush(connection);
            port.relay(connection, script, worker.pool.socket_path(), |_| false).await?;
            if port.cancelled {
                // A procedure commits by itself.
                worker.mandate.raise_doubt();
            }
            if script.failed {
                return Ok(());
            }
            insist(connection, script);
        }
        script.sync(connection);
        if let Some(outcome) = port.unless_cancelled(finish(connection, script)).await {
            return outcome;
        }
        if let Ok(outcome) = tokio::time::timeout(GRACE, finish(connection, script)).await {
            return outcome;
        }
        if let Some(mut connection) = self.connection.take() {
            let (worker, mut script) = (port.worker(), std::mem::take(script));
            tokio::spawn(async move {
                finish(&mut connection, &mut script).await.map_err(|_| worker.mandate.raise_doubt())
            });
        }
        Err(io::Error::other("the commit was cancelled while it waited for a standby"))
    }
}

/// It is safe to abandon.
async fn finish(connection: &mut Connection, script: &mut Script) -> io::Result<()> {
    while !script.is_finished() {
        connection.exchange(true).await?;
        script.absorb(connection)?;
    }
    Ok(())
}
