//! How each group's standbys are, for the admin API.

use crate::Coordinator;
use futures::future::join_all;
use howdah_common::group::{Group, Transition};
use howdah_common::ids::GroupId;
use howdah_proto::admin::{Replication, Standby};
use std::collections::BTreeMap;

impl Coordinator {
    pub async fn replication_statuses(&self) -> BTreeMap<GroupId, Replication> {
        let catalog = self.catalog.current();
        let statuses = catalog.groups.iter().map(|(&id, group)| async move { (id, self.replication(id, group).await) });
        join_all(statuses).await.into_iter().collect()
    }

    async fn replication(&self, id: GroupId, group: &Group) -> Replication {
        let members = group.members().filter(|_| group.has_standbys());
        let mut reports =
            join_all(members.map(|(name, address)| self.ask_member(id, group, name, address))).await.into_iter();
        let flushed = reports.next().flatten().filter(|report| report.is_healthy).map(|report| report.position);
        let standbys = group.standbys.iter().zip(reports).map(|((name, standby), report)| Standby {
            name: name.clone(),
            address: standby.address.clone(),
            zone: standby.zone.clone(),
            state: standby.state.name().into(),
            is_reachable: report.is_some(),
            is_healthy: report.as_ref().is_some_and(|report| report.is_healthy),
            lag_bytes: flushed
                .zip(report.filter(|it| it.is_healthy))
                .map(|(all, own)| all.saturating_sub(own.position)),
        });
        let transition = group.transition.as_ref().map(|transition| match transition {
            Transition::Switching { .. } => "switching over".into(),
            Transition::Deposed { .. } => "failing over".into(),
        });
        let stops_writes = group.policy.stops_writes && group.has_standbys() && group.awaited().next().is_none();
        Replication { zone: group.zone.clone(), standbys: standbys.collect(), transition, stops_writes }
    }
}
