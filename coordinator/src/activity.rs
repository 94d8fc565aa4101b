//! What the cluster's sessions are doing, and which of them wait for each other's locks.

use crate::Coordinator;
use crate::executor::{Call, Executor};
use howdah_common::error::SqlResult;
use howdah_common::ids::{CoordinatorId, GroupId, TransactionId};
use howdah_proto::sessions::Session;
use howdah_proto::tasks::{Backend, Empty};
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};

/// Sessions are known by their numbers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Wait {
    pub waiter: u32,
    /// The waiter's. The holder's may have ended, since a session can hold an advisory lock for longer.
    pub transaction: TransactionId,
    pub holder: u32,
    pub holder_idles: bool,
    pub group: GroupId,
}

/// Leaves out the groups that do not answer.
pub async fn waits(coordinator: &Coordinator) -> BTreeSet<Wait> {
    let mut all = BTreeSet::new();
    for (group, reply) in coordinator.ask_workers(|mut worker| async move { worker.list_waits(Empty {}).await }).await {
        all.extend(reply.into_iter().flat_map(|reply| reply.waits).map(|wait| {
            let id = wait.transaction.unwrap_or_default();
            let transaction = TransactionId { started: id.started, coordinator: CoordinatorId(id.coordinator) };
            Wait { waiter: wait.waiter, transaction, holder: wait.holder, holder_idles: wait.holder_idles, group }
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

/// Precedes a statement that lists or signals sessions, in its transaction.
pub async fn provide(executor: &mut Executor) -> SqlResult<()> {
    let coordinator = executor.coordinator.clone();
    let backends = coordinator.ask_workers(|mut worker| async move { worker.list_backends(Empty {}).await });
    let (sessions, waits, backends) = tokio::join!(coordinator.all_sessions(), waits(&coordinator), backends);
    let backends: Vec<_> = backends
        .into_iter()
        .flat_map(|(group, reply)| reply.into_iter().flat_map(|it| it.backends).map(move |backend| (group, backend)))
        .collect();
    let describe = |session: &Session| {
        let blockers = waits.iter().filter(|wait| wait.waiter == session.number);
        let own = backends.iter().map(|(_, backend)| backend).filter(|backend| backend.session == session.number);
        json!({
            "pid": session.number,
            "coordinator": crate::registry::coordinator_of(session.number),
            "database": session.database,
            "role": session.role,
            "application": session.application,
            "address": session.address,
            "port": session.port,
            "connected": session.connected,
            "transaction_start": session.transaction_start,
            "query_start": session.query_start,
            "state_change": session.state_change,
            "state": session.state,
            "wait": wait_event(session, own),
            "query": session.query,
            "blockers": blockers.map(|wait| json!({ "pid": wait.holder, "node": wait.group })).collect::<Vec<_>>(),
        })
    };
    // One that has yet to log in has no role.
    let described: Vec<_> = sessions.iter().filter(|session| !session.role.is_empty()).map(describe).collect();
    let mut served = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (group, backend) in &backends {
        served.entry(group).or_default().insert(backend.pid, backend.session);
    }
    let keep = Call::internal("SELECT howdah.keep_activity($1, $2, $3)").bind(json!(described)).bind(json!(served));
    executor.call(GroupId::HOME, keep.bind(executor.leases.handle.number)).await.map(drop)
}

/// What a session waits for, as `pg_stat_activity` names it. A backend's client is its worker, so that wait is not its.
fn wait_event<'a>(session: &Session, backends: impl Iterator<Item = &'a Backend>) -> Option<[&'a str; 2]> {
    if session.state != "active" {
        return Some(["Client", "ClientRead"]);
    }
    let events = backends.filter_map(|backend| Some([backend.wait.first()?.as_str(), backend.wait.get(1)?.as_str()]));
    events.filter(|&[_, event]| event != "ClientRead").max_by_key(|&[kind, _]| kind == "Lock")
}
