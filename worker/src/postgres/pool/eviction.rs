//! Takes a parked connection from its session when connections run short, unless the session would miss it.

use super::{Pool, Pooled, Tenant, Waiting};
use crate::postgres::connection::ConnectionError;
use crate::postgres::script::Script;
use howdah_common::error::{Diagnostic, SqlError, field};
use howdah_common::frame::{self, backend};
use howdah_proto::tasks::{Residue, Task};
use std::sync::Arc;
use tokio::sync::watch;

const EXAMINE: &str = "SELECT howdah.portable_state($1)";
const OFFER_DRAWS: &str = "SELECT pg_catalog.set_config('howdah.draws', $1, false)";
/// What `howdah.portable_state` returns for a session that has drawn nothing.
const NO_DRAWS: &str = "{}";
/// The planner puts these in place of PostgreSQL's own.
const READERS_OF_DRAWS: [&str; 2] = ["howdah.currval", "howdah.lastval"];

/// What has become of a session's parked connection.
pub enum Fate {
    /// It is being asked what it holds. The channel closes with the answer.
    Examined(watch::Receiver<()>),
    /// It was taken, and this is what `currval` and `lastval` gave on it.
    Taken {
        draws: String,
    },
    Lost,
}

/// For a session whose connection was taken. Code that did not exist then cannot find what it had drawn.
pub fn explain_missing_draw(error: Diagnostic) -> Diagnostic {
    let is_missing = error.code() == "55000" && matches!(error.get(field::ROUTINE), Some("currval_oid" | "lastval"));
    if !is_missing || error.get(field::CONTEXT).is_some_and(|context| context.contains("function howdah.")) {
        return error;
    }
    let what = "a DO block or a new function cannot read what the session drew from a sequence on another connection";
    SqlError::unsupported(what, "Read the value in a statement of its own, or draw it in the same transaction.")
        .into_diagnostic()
}

impl Pool {
    /// It runs by itself, because whoever waits for it may give up.
    pub(super) fn start_eviction(self: &Arc<Self>, waiting: &mut Waiting) -> Option<watch::Receiver<()>> {
        let tenant = waiting.parked.values().find(|pooled| !pooled.0.pinned)?.0.tenant?;
        let pooled = waiting.parked.remove(&tenant.session)?;
        let (sender, receiver) = watch::channel(());
        waiting.fates.insert(tenant.session, (tenant, Fate::Examined(receiver.clone())));
        tokio::spawn(self.clone().evict(pooled, tenant, sender));
        Some(receiver)
    }

    async fn evict(self: Arc<Self>, mut pooled: Pooled, tenant: Tenant, examination: watch::Sender<()>) {
        let state = pooled.portable_state().await;
        {
            let mut waiting = self.waiting.lock();
            // Otherwise the session has ended meanwhile.
            let is_this = |fate: &Fate| matches!(fate, Fate::Examined(it) if it.same_channel(&examination.subscribe()));
            if waiting.fates.get(&tenant.session).is_none_or(|(_, fate)| !is_this(fate)) {
                return;
            }
            match state {
                Ok(Some(draws)) if draws == NO_DRAWS => drop(waiting.fates.remove(&tenant.session)),
                Ok(Some(draws)) => drop(waiting.fates.insert(tenant.session, (tenant, Fate::Taken { draws }))),
                Err(ConnectionError::Io(_)) => return drop(waiting.fates.insert(tenant.session, (tenant, Fate::Lost))),
                Ok(None) | Err(ConnectionError::Postgres(_)) => {
                    pooled.0.pinned = true;
                    waiting.fates.remove(&tenant.session);
                    return drop(waiting.parked.insert(tenant.session, pooled));
                }
            }
        }
        self.recycle(pooled).await;
    }

    /// Frees a connection for other sessions if all that it holds can be discarded, and otherwise closes it.
    pub(super) async fn recycle(&self, mut pooled: Pooled) {
        if pooled.0.residue != Residue::Draws {
            return;
        }
        let mut script = Script::default();
        script.push_sql(&mut pooled, "DISCARD SEQUENCES", &[]);
        if pooled.earlier_draws.take().is_some() {
            script.push_sql(&mut pooled, OFFER_DRAWS, &[""]);
        }
        if pooled.run(script).await.is_ok() {
            (pooled.0.tenant, pooled.0.residue, pooled.0.pinned) = (None, Residue::None, false);
            self.release(pooled);
        }
    }

    /// Keeps the connection for the session of a task that may leave something on it.
    pub fn reserve(&self, pooled: &mut Pooled, tenant: Tenant, residue: Residue) {
        if pooled.0.tenant.replace(tenant).is_none()
            && let Some((_, Fate::Taken { draws })) = self.waiting.lock().fates.remove(&tenant.session)
        {
            pooled.earlier_draws = Some(draws);
        }
        (pooled.0.residue, pooled.0.pinned) = (pooled.0.residue.max(residue), residue == Residue::Settings);
    }
}

impl Pooled {
    /// `None` if the session would miss the connection itself.
    async fn portable_state(&mut self) -> Result<Option<String>, ConnectionError> {
        let earlier = self.earlier_draws.clone().filter(|draws| !draws.is_empty());
        let output = self.run_with(EXAMINE, earlier.as_deref().unwrap_or(NO_DRAWS)).await?;
        let row = frame::frames(&output).find(|message| message.tag() == backend::DATA_ROW);
        Ok(row.and_then(|row| frame::row_values(row.body()).next()?).map(|text| String::from_utf8_lossy(text).into()))
    }

    /// Lets a task read what its session drew on earlier connections.
    pub async fn offer_draws(&mut self, task: &Task) -> Result<(), ConnectionError> {
        let reads = |text: &[u8]| READERS_OF_DRAWS.iter().any(|name| String::from_utf8_lossy(text).contains(name));
        match self.earlier_draws.clone().filter(|_| task.statements.iter().any(|statement| reads(&statement.parse))) {
            Some(draws) => self.run_with(OFFER_DRAWS, &draws).await.map(drop),
            None => Ok(()),
        }
    }

    async fn run_with(&mut self, sql: &str, parameter: &str) -> Result<bytes::Bytes, ConnectionError> {
        let mut script = Script::default();
        script.push_sql(self, sql, &[parameter]);
        self.run(script).await
    }
}
