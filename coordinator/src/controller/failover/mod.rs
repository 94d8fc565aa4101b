//! Watches the groups that have standbys, and records in Raft what [`crate::protocol::failover`] decides.

mod logins;
mod orders;
mod status;

use crate::Coordinator;
use crate::protocol::failover::{Observed, next_change};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use howdah_common::group::Group;
use howdah_common::ids::GroupId;
use howdah_proto::replication::replication_client::ReplicationClient;
use howdah_proto::replication::{Assignment, Report};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until, timeout};

const ROUND: Duration = Duration::from_millis(200);
/// While a group has no primary that serves.
const HURRIED_ROUND: Duration = Duration::from_millis(25);
/// A worker that has not answered for so long counts as not answering, though its answer may yet come.
const RECENT: Duration = Duration::from_millis(600);

pub async fn drive(coordinator: Arc<Coordinator>) {
    let mut catalog = coordinator.catalog.watch();
    // With the revision at which each began.
    let mut watchers = BTreeMap::<GroupId, (u64, JoinHandle<()>)>::new();
    loop {
        let groups = catalog.borrow_and_update().clone();
        if coordinator.catalog.status().leader != Some(coordinator.id) {
            std::mem::take(&mut watchers).values().for_each(|(_, watcher)| watcher.abort());
        } else {
            // A group that has never had a standby is at revision 0.
            for (&id, group) in groups.groups.iter().filter(|(_, group)| group.revision > 0) {
                if watchers.get(&id).is_none_or(|(began, watcher)| watcher.is_finished() && *began != group.revision) {
                    watchers.insert(id, (group.revision, tokio::spawn(watch(coordinator.clone(), id))));
                }
            }
        }
        timeout(ROUND, catalog.changed()).await.ok();
    }
}

/// Returns once the group has no standby, and its primary knows.
async fn watch(coordinator: Arc<Coordinator>, id: GroupId) {
    let (coordinator, mut catalog) = (&*coordinator, coordinator.catalog.watch());
    let (mut observed, mut answered) = (Observed::new(), BTreeMap::<String, Instant>::new());
    let (mut calls, mut asked) = (FuturesUnordered::new(), BTreeSet::new());
    let (mut last_round, mut revision) = (Instant::now(), 0);
    loop {
        let Some(group) = catalog.borrow_and_update().groups.get(&id).cloned() else { return };
        let is_settled = group.transition.is_none() && observed.get(&group.name).is_some_and(|sight| sight.is_well());
        let round = if is_settled || !group.has_standbys() { ROUND } else { HURRIED_ROUND };
        if last_round.elapsed() >= round || revision != group.revision {
            // Time in which this coordinator did not run says nothing about the workers.
            let passed = std::mem::replace(&mut last_round, Instant::now()).elapsed().min(round * 2);
            revision = group.revision;
            observed.retain(|name, _| group.members().any(|(member, _)| member == name));
            for (name, address) in group.members() {
                let sight = observed.entry(name.clone()).or_default();
                sight.report.take_if(|_| answered.get(name).is_none_or(|at| at.elapsed() > RECENT));
                sight.unwell_for = if sight.is_well() { Duration::ZERO } else { sight.unwell_for + passed };
                let call = (name.clone(), group.revision);
                if asked.insert(call.clone()) {
                    let report = coordinator.ask_member(id, &group, name, address);
                    calls.push(async move { (call, report.await) });
                }
            }
        }
        if let Some(change) = next_change(&group, &observed) {
            tracing::info!(group = %id, ?change, "changing a group");
            match coordinator.catalog.change_group(id, group.revision, change).await {
                Ok(_) => continue,
                Err(error) => tracing::warn!(group = %id, "cannot change the group: {error}"),
            }
        }
        let primary = observed.get(&group.name).and_then(|sight| sight.report.as_ref());
        if !group.has_standbys() && !group.is_deposed() && primary.is_some_and(|it| it.revision == group.revision) {
            return;
        }
        tokio::select! {
            Some((call, report)) = calls.next() => {
                asked.remove(&call);
                answered.insert(call.0.clone(), Instant::now());
                let sight = observed.entry(call.0).or_default();
                sight.report = report;
                sight.unwell_for = if sight.is_well() { Duration::ZERO } else { sight.unwell_for };
            }
            _ = catalog.changed() => {}
            () = sleep_until(last_round + round) => {}
        }
    }
}

impl Coordinator {
    /// Tells a worker of a revision that Raft has committed. One that does not answer in time has no report.
    fn ask_member(
        &self,
        id: GroupId,
        group: &Group,
        name: &str,
        address: &str,
    ) -> impl Future<Output = Option<Report>> + use<> {
        let (channel, patience) = (self.links.channel_at(id, address), group.policy.failure_timeout);
        let assignment = Assignment { recipient: name.into(), group: group.to_json() };
        async move {
            let mut worker = ReplicationClient::new(channel.ok()?);
            Some(timeout(patience, worker.assign(assignment)).await.ok()?.ok()?.into_inner())
        }
    }
}
