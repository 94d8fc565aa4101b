//! Ends the deadlocks that no PostgreSQL can see: those that span groups, or two connections of one session.
//!
//! Each coordinator looks only while one of its own statements is slow, and ends only its own transactions. They all
//! choose the youngest of a cycle, so it has one victim.

use crate::coordinator::now;
use crate::registry::{Inbound, Interrupt};
use crate::{Coordinator, activity};
use howdah_common::ids::{GroupId, TransactionId};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

const INTERVAL: Duration = Duration::from_millis(400);
/// As long as PostgreSQL waits before `log_lock_waits` reports it.
const LONG_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Wait {
    waiter: TransactionId,
    holder: TransactionId,
    /// The group whose PostgreSQL can follow it further.
    seen_by: Option<GroupId>,
}

/// Ends deadlocks, and logs each long wait once.
pub async fn watch_waits(coordinator: Arc<Coordinator>) {
    let mut logged = BTreeSet::new();
    loop {
        tokio::time::sleep(INTERVAL).await;
        let slower_than = |time: Duration| {
            let (before, sessions) = (now() - time.as_micros() as u64, coordinator.registry.sessions());
            sessions.into_iter().filter(move |session| session.activity.lock().is_busy_since(before))
        };
        if slower_than(INTERVAL).next().is_none() {
            logged.clear();
            continue;
        }
        let waits = activity::waits(&coordinator).await;
        if !victims(&between_waiters(&waits)).is_empty() {
            // The groups answer at different moments, so only waits that last through two rounds are sure to coexist.
            let lasting = waits.intersection(&activity::waits(&coordinator).await).copied().collect();
            end(&coordinator, &victims(&between_waiters(&lasting)));
        }
        let slow: BTreeSet<_> = slower_than(LONG_WAIT).map(|session| session.number).collect();
        let long: BTreeSet<_> = waits.into_iter().filter(|wait| slow.contains(&wait.waiter)).collect();
        let new: Vec<_> = long.difference(&logged).copied().collect();
        logged = long;
        if !new.is_empty() {
            let coordinator = coordinator.clone();
            tokio::spawn(async move { activity::log_waits(&coordinator, &new).await });
        }
    }
}

fn end(coordinator: &Coordinator, victims: &[TransactionId]) {
    for session in coordinator.registry.sessions() {
        let transaction = session.activity.lock().transaction;
        if victims.contains(&transaction) {
            tracing::info!(session = session.number, %transaction, "ending a distributed deadlock");
            session.send(Inbound::Interrupt(Interrupt::Deadlock(transaction)));
        }
    }
}

/// Only a holder that waits too can be part of a cycle.
fn between_waiters(waits: &BTreeSet<activity::Wait>) -> BTreeSet<Wait> {
    let transactions: BTreeMap<_, _> = waits.iter().map(|wait| (wait.waiter, wait.transaction)).collect();
    let edge = |wait: &activity::Wait| {
        let seen_by = (!wait.holder_idles).then_some(wait.group);
        Some(Wait { waiter: wait.transaction, holder: *transactions.get(&wait.holder)?, seen_by })
    };
    waits.iter().filter_map(edge).collect()
}

/// The transactions that are the youngest in some cycle. One that a PostgreSQL sees whole is left to it.
fn victims(waits: &BTreeSet<Wait>) -> Vec<TransactionId> {
    let mut by_waiter: BTreeMap<TransactionId, Vec<Wait>> = BTreeMap::new();
    waits.iter().for_each(|wait| by_waiter.entry(wait.waiter).or_default().push(*wait));
    let is_victim = |&victim: &TransactionId| {
        // A path is known by its end, and by its one group for as long as it has only one.
        let mut paths: Vec<_> = by_waiter[&victim].iter().map(|wait| (wait.holder, wait.seen_by)).collect();
        let mut seen = BTreeSet::new();
        while let Some(path @ (end, group)) = paths.pop() {
            if path == (victim, None) {
                return true;
            }
            if end < victim && seen.insert(path) {
                let onward = by_waiter.get(&end).into_iter().flatten();
                paths.extend(onward.map(|wait| (wait.holder, group.filter(|_| group == wait.seen_by))));
            }
        }
        false
    };
    by_waiter.keys().copied().filter(is_victim).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use howdah_common::ids::CoordinatorId;

    /// In group 0 the holder is idle.
    fn victims_of(waits: &[(u64, u64, u32)]) -> Vec<u64> {
        let id = |started| TransactionId { started, coordinator: CoordinatorId(1) };
        let waits = waits.iter().map(|&(waiter, holder, group)| Wait {
            waiter: id(waiter),
            holder: id(holder),
            seen_by: (group > 0).then_some(GroupId(group)),
        });
        victims(&waits.collect()).into_iter().map(|victim| victim.started).collect()
    }

    #[test]
    fn the_youngest_of_a_cycle_across_groups_is_its_victim() {
        assert_eq!(victims_of(&[(1, 3, 1), (3, 2, 2), (2, 1, 1), (9, 1, 1)]), [3]);
    }

    #[test]
    fn a_cycle_through_two_connections_of_a_session_has_one() {
        assert_eq!(victims_of(&[(1, 2, 1), (2, 1, 0)]), [2]);
    }

    #[test]
    fn chains_and_local_cycles_have_none() {
        assert_eq!(victims_of(&[(1, 2, 1), (2, 3, 2), (5, 6, 1), (6, 5, 1)]), [0; 0]);
    }
}
