//! What the cluster's sessions are doing, and which of them wait for each other's locks.

use crate::Coordinator;
use crate::executor::{Call, Executor};
use howdah_common::error::SqlResult;
use howdah_common::ids::{CoordinatorId, GroupId, TransactionId};
use howdah_proto::sessions::Session;
use howdah_proto::tasks::Empty;
use serde_json::json;
use std::collections::BTreeSet;

/// Sessions are known by their numbers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Wait {
    pub waiter: u32,
    /// The waiter's. The holder's may have ended, since a session can hold an advisory lock for longer.
    pub transaction: TransactionId,
    pub holder: u32,
    pub group: GroupId,
}

/// Leaves out the groups that do not answer.
pub async fn waits(coordinator: &Coordinator) -> BTreeSet<Wait> {
    let mut all = BTreeSet::new();
    for (group, reply) in coordinator.ask_workers(|mut worker| async move { worker.list_waits(Empty {}).await }).await {
        all.extend(reply.into_iter().flat_map(|reply| reply.waits).map(|wait| {
            let id = wait.transaction.unwrap_or_default();
            let transaction = TransactionId { started: id.started, coordinator: CoordinatorId(id.coordinator) };
            Wait { waiter: wait.waiter, transaction, holder: wait.holder, group }
        }));
    }
    all
}

pub async fn log_waits(coordinator: &Coordinator, waits: &[Wait]) {
    let sessions = coordinator.all_sessions().await;
    let statement = |number| match sessions.iter().find(|session| session.number == number) {
        Some(session) if session.query.to_lowercase().contains("password") => "<it may hold a password>",
        Some(session) => &session.query,
        None => "<unknown>",
    };
    for &Wait { waiter, holder, group, .. } in waits {
        let (waiting, blocking) = (statement(waiter), statement(holder));
        tracing::warn!(session = waiter, ?waiting, blocker = holder, ?blocking, %group, "a statement waits long for a lock");
    }
}

/// Precedes a statement that reads `citus_stat_activity` or `citus_lock_waits`, in its transaction.
pub async fn provide(executor: &mut Executor) -> SqlResult<()> {
    let coordinator = executor.coordinator.clone();
    let (sessions, waits) = tokio::join!(coordinator.all_sessions(), waits(&coordinator));
    let describe = |session: &Session| {
        let blockers = waits.iter().filter(|wait| wait.waiter == session.number);
        json!({
            "pid": session.number,
            "coordinator": crate::registry::coordinator_of(session.number),
            "database": session.database,
            "role": session.role,
            "application": session.application,
            "connected": session.connected,
            "transaction_start": session.transaction_start,
            "query_start": session.query_start,
            "state": session.state,
            "query": session.query,
            "blockers": blockers.map(|wait| json!({ "pid": wait.holder, "node": wait.group })).collect::<Vec<_>>(),
        })
    };
    let described = json!(sessions.iter().map(describe).collect::<Vec<_>>());
    executor.call(GroupId::HOME, Call::internal("SELECT howdah.keep_activity($1)").bind(described)).await.map(drop)
}
