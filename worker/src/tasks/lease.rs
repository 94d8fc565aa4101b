//! One session's hold on one connection, from its first task to its last.

use super::port::{Port, cancellation};
use super::{cut, vote};
use crate::Worker;
use crate::commit::Candidate;
use crate::postgres::connection::{ConnectionError, split_login};
use crate::postgres::pool::{AcquireError, Pooled, Tenant};
use crate::postgres::script::Script;
use crate::postgres::settings;
use howdah_proto::tasks::event::End;
use howdah_proto::tasks::request::Kind;
use howdah_proto::tasks::{Cut, Done, Opening, ReplicaRead, Residue, Task};
use std::sync::Arc;
use std::time::Duration;

/// How long a task waits for other transactions' commits, which stall only while their decider is down.
pub const COMMIT_PATIENCE: Duration = Duration::from_secs(30);
const SCRATCH_RETRY: Duration = Duration::from_secs(1);
/// Stands for a task that ran to its end, until [`Lease::report`] fills it in.
pub const DONE: End = End::Done(Done { is_open: false, schema_version: 0, diverted_bytes: 0 });

pub struct Lease<'a> {
    pub worker: &'a Worker,
    pub port: Port,
    pub opening: Opening,
    pub connection: Option<Pooled>,
    pub candidate: Option<Candidate<'a>>,
}

pub async fn run(worker: Arc<Worker>, port: Port, mut task: Box<Task>) {
    let opening = task.opening.take().unwrap_or_default();
    let mut lease = Lease { worker: &worker, port, opening, connection: None, candidate: None };
    let mut scratch_table = String::new();
    loop {
        if !task.scratch_table.is_empty() {
            scratch_table = std::mem::take(&mut task.scratch_table);
            lease.port.open_intake(&scratch_table);
        }
        let goes_on = match task.vote.take() {
            Some(vote) => {
                task.commits = !vote.decides;
                Box::pin(vote::take_part(&mut lease, &task, vote)).await
            }
            None => lease.serve(&task).await,
        };
        match if goes_on { lease.next_task().await } else { None } {
            Some(next) => task = next,
            None => break,
        }
    }
    if !scratch_table.is_empty() {
        Box::pin(lease.drop_scratch_table(&scratch_table)).await;
    }
}

impl Lease<'_> {
    /// Returns whether the lease goes on.
    async fn serve(&mut self, task: &Task) -> bool {
        let mut script = Script::default();
        let end = self.perform(task, &mut script).await;
        // The connection goes back first, because the session's next lease may need this very one.
        let never_began =
            self.opening.begins && self.connection.as_ref().is_some_and(|connection| connection.is_idle());
        if (task.release && end == DONE) || never_began {
            self.release().await;
        }
        self.report(&mut script, end);
        self.connection.is_some()
    }

    /// Sends a task's last event.
    pub fn report(&mut self, script: &mut Script, mut end: End) {
        if let End::Done(done) = &mut end {
            (done.is_open, done.schema_version) = (self.connection.is_some(), self.worker.schema_version());
            done.diverted_bytes = std::mem::take(&mut script.diverted_bytes);
        }
        self.port.send(script, Some(end));
    }

    /// Runs a task, and leaves its last output in `script`. A connection that broke is gone afterwards.
    pub async fn perform(&mut self, task: &Task, script: &mut Script) -> End {
        if let Err(end) = self.admit(task, script).await {
            return end;
        }
        match self.run_statements(task, script).await {
            Ok(()) => DONE,
            Err(ConnectionError::Postgres(error)) => {
                script.fail(error);
                DONE
            }
            Err(ConnectionError::Io(error)) => self.lose_connection(&error),
        }
    }

    /// Its backend may have ended in the wait for a standby, and then its commit shows.
    pub fn lose_connection(&mut self, cause: &std::io::Error) -> End {
        if self.connection.take().is_some() {
            self.worker.mandate.raise_doubt();
        }
        End::Broken(cause.to_string())
    }

    /// Waits until the task may run and has a connection.
    async fn admit(&mut self, task: &Task, script: &mut Script) -> Result<(), End> {
        let worker = self.worker;
        let mut fail = |error| {
            script.fail(error);
            DONE
        };
        if worker.mandate.is_standby || !worker.mandate.is_serving() {
            let allowed = Box::pin(worker.await_leave_to_run(task));
            if let Err(cause) = self.port.unless_cancelled(allowed).await.ok_or_else(|| fail(cancellation()))? {
                self.release().await;
                return Err(End::Unavailable(format!("{cause:#}")));
            }
        }
        if !worker.gate.is_clear(task.shards) {
            let passed = Box::pin(tokio::time::timeout(COMMIT_PATIENCE, worker.gate.pass(task.shards)));
            if self.port.unless_cancelled(passed).await.ok_or_else(|| fail(cancellation()))?.is_err() {
                self.release().await;
                return Err(End::Unavailable("it cannot learn the outcome of a distributed commit".into()));
            }
        }
        // After the wait, because the commit that it waited for may have changed the schema.
        let schema_version = worker.schema_version();
        if task.schema_version.is_some_and(|planned| planned < schema_version) {
            return Err(End::Stale(schema_version));
        }
        if self.connection.is_none() {
            let settings = task.settings.as_deref().unwrap_or_default();
            let acquired = worker.pool.acquire(&self.opening, settings, schema_version);
            match self.port.unless_cancelled(acquired).await.ok_or_else(|| fail(cancellation()))? {
                Ok(connection) => self.connection = Some(connection),
                Err(AcquireError::Refused(error)) => return Err(fail(error)),
                Err(AcquireError::Unavailable(cause)) => {
                    worker.mandate.raise_doubt();
                    return Err(End::Unavailable(cause));
                }
            }
            let transaction = self.opening.transaction.filter(|_| self.opening.begins);
            self.candidate = transaction.map(|transaction| worker.deciders.admit(transaction));
            let is_fresh = |read: ReplicaRead| worker.syncs.is_fresh(read.id, Duration::from_millis(read.staleness_ms));
            if !self.opening.replica.is_none_or(is_fresh) {
                self.release().await;
                return Err(End::Unavailable("its replica is too stale".into()));
            }
        }
        Ok(())
    }

    async fn run_statements(&mut self, task: &Task, script: &mut Script) -> Result<(), ConnectionError> {
        let is_guarded = self.must_guard(task);
        let Some(connection) = &mut self.connection else { return Ok(()) };
        if task.residue() != Residue::None {
            let tenant = Tenant { session: self.opening.session, stream: self.port.stream_id() };
            self.worker.pool.reserve(connection, tenant, task.residue());
        } else if task.settings.is_some() {
            connection.unpin();
        }
        if let Some(wanted) = task.settings.as_deref().filter(|wanted| !connection.settings.are(wanted)) {
            Box::pin(settings::apply(connection, wanted)).await?;
        }
        if connection.earlier_draws.is_some() {
            Box::pin(connection.offer_draws(task)).await?;
        }
        script.close_unkept(connection);
        if is_guarded {
            return Ok(Box::pin(self.run_guarded(task, script)).await?);
        } else if task.cut() == Cut::None {
            task.statements.iter().for_each(|statement| script.push(connection, statement));
            script.sync(connection);
        } else {
            Box::pin(cut::start(self.worker, &mut self.port, connection, script, task)).await?;
        }
        Ok(self.port.relay(connection, script, self.worker.pool.socket_path(), |_| false).await?)
    }

    /// Passes on notifications meanwhile. Returns `None` once the lease has ended.
    async fn next_task(&mut self) -> Option<Box<Task>> {
        let mut script = Script::default();
        let _resting = self.connection.as_ref()?.is_idle().then(|| self.port.rest());
        while !self.port.closed {
            let connection = self.connection.as_mut()?;
            tokio::select! {
                biased;
                request = self.port.receive() => if let Some(Kind::Task(task)) = request {
                    self.port.cancelled = false;
                    return Some(task);
                },
                moved = connection.exchange(true) => match moved.and_then(|()| script.absorb(connection)) {
                    Ok(()) => self.port.send(&mut script, None),
                    Err(error) => {
                        self.connection = None;
                        self.port.send(&mut script, Some(End::Broken(error.to_string())));
                    }
                },
            }
        }
        self.release().await;
        None
    }

    /// Rolls back what is still open, and gives the connection back.
    pub async fn release(&mut self) {
        let Some(mut connection) = self.connection.take() else { return };
        // The session of a closed lease may be gone, and then nobody would free a parked connection.
        let is_abandoned = self.port.closed && connection.is_reserved();
        if !is_abandoned && (connection.is_idle() || Box::pin(connection.run_sql("ROLLBACK")).await.is_ok()) {
            self.worker.pool.release(connection);
        }
        self.candidate = None;
    }

    async fn drop_scratch_table(&mut self, table: &str) {
        while !self.port.closed {
            self.port.receive().await;
        }
        let (database, _) = split_login(&self.opening.login);
        while let Ok(client) = self.worker.admin.connect(database).await
            && client.drop_scratch_table(table).await.is_err()
        {
            drop(client);
            tokio::time::sleep(SCRATCH_RETRY).await;
        }
    }
}
