//! Ends deadlocks that span groups, which no one PostgreSQL can see.
//!
//! Each coordinator looks only while one of its own statements is slow, and ends only its own transactions. They all
//! choose the youngest of a cycle, so it has one victim.

use crate::Coordinator;
use crate::coordinator::now;
use crate::registry::{Inbound, Interrupt};
use howdah_common::ids::{CoordinatorId, GroupId, TransactionId};
use howdah_proto::tasks::{self, Empty};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

const INTERVAL: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Wait {
    waiter: TransactionId,
    holder: TransactionId,
    group: GroupId,
}

pub async fn end_deadlocks(coordinator: Arc<Coordinator>) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        let slow_before = now() - INTERVAL.as_micros() as u64;
        let mut slow = coordinator.registry.sessions();
        slow.retain(|session| session.activity.lock().busy_since.is_some_and(|since| since < slow_before));
        if slow.is_empty() {
            continue;
        }
        let first = waits(&coordinator).await;
        if victims(&first).is_empty() {
            continue;
        }
        // The groups answer at different moments, so only waits that last through two rounds are sure to coexist.
        let lasting = first.intersection(&waits(&coordinator).await).copied().collect();
        for victim in victims(&lasting) {
            for session in slow.iter().filter(|session| session.activity.lock().transaction == victim) {
                tracing::info!(transaction = %victim, "ending a distributed deadlock");
                session.send(Inbound::Interrupt(Interrupt::Deadlock(victim)));
            }
        }
    }
}

async fn waits(coordinator: &Coordinator) -> BTreeSet<Wait> {
    let id = |it: tasks::Transaction| TransactionId { started: it.started, coordinator: CoordinatorId(it.coordinator) };
    let mut all = BTreeSet::new();
    for (group, reply) in coordinator.ask_workers(|mut worker| async move { worker.list_waits(Empty {}).await }).await {
        let waits = reply.into_iter().flat_map(|reply| reply.waits);
        all.extend(waits.filter_map(|wait| Some(Wait { waiter: id(wait.waiter?), holder: id(wait.holder?), group })));
    }
    all
}

/// The transactions that are the youngest in some cycle. One that lies within a group is left to its PostgreSQL.
fn victims(waits: &BTreeSet<Wait>) -> Vec<TransactionId> {
    let mut by_waiter: BTreeMap<TransactionId, Vec<Wait>> = BTreeMap::new();
    waits.iter().for_each(|wait| by_waiter.entry(wait.waiter).or_default().push(*wait));
    let is_victim = |&victim: &TransactionId| {
        // A path is known by its end, and by its one group for as long as it has only one.
        let mut paths: Vec<_> = by_waiter[&victim].iter().map(|wait| (wait.holder, Some(wait.group))).collect();
        let mut seen = BTreeSet::new();
        while let Some(path @ (end, group)) = paths.pop() {
            if path == (victim, None) {
                return true;
            }
            if end < victim && seen.insert(path) {
                let onward = by_waiter.get(&end).into_iter().flatten();
                paths.extend(onward.map(|wait| (wait.holder, group.filter(|&group| group == wait.group))));
            }
        }
        false
    };
    by_waiter.keys().copied().filter(is_victim).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn victims_of(waits: &[(u64, u64, u32)]) -> Vec<u64> {
        let id = |started| TransactionId { started, coordinator: CoordinatorId(1) };
        let waits = waits.iter().map(|&(waiter, holder, group)| Wait {
            waiter: id(waiter),
            holder: id(holder),
            group: GroupId(group),
        });
        victims(&waits.collect()).into_iter().map(|victim| victim.started).collect()
    }

    #[test]
    fn the_youngest_of_a_cycle_across_groups_is_its_victim() {
        assert_eq!(victims_of(&[(1, 3, 1), (3, 2, 2), (2, 1, 1), (9, 1, 1)]), [3]);
    }

    #[test]
    fn chains_and_local_cycles_have_none() {
        assert_eq!(victims_of(&[(1, 2, 1), (2, 3, 2), (5, 6, 1), (6, 5, 1)]), [0; 0]);
    }
}
