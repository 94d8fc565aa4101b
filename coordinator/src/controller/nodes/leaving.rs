//! Forgets each group that is leaving, once nothing needs it.

use crate::Coordinator;
use futures::future::join_all;
use howdah_catalog::RosterCommand;
use howdah_common::ids::GroupId;
use howdah_common::roster::Standing;
use howdah_proto::joining::Departure;
use howdah_proto::joining::joining_client::JoiningClient;

pub async fn run(coordinator: &Coordinator) {
    loop {
        for group in coordinator.groups_to_drive(|now| now.groups_that(|it| *it == Standing::Leaving)).await {
            if is_dispensable(coordinator, group).await {
                match coordinator.catalog.change_roster(RosterCommand::Forget { group }).await {
                    Ok(()) => tracing::info!(%group, "a worker group has been removed"),
                    Err(error) => tracing::warn!(%group, "cannot yet forget a worker group: {error}"),
                }
            }
        }
    }
}

/// Its decision rows must outlast every transaction that another group has prepared, so all of those have to answer. It
/// decides no new ones, since nothing writes there. If it is down itself, it has no readers to wait for.
async fn is_dispensable(coordinator: &Coordinator, leaving: GroupId) -> bool {
    let catalog = &coordinator.catalog.current();
    let needs = |group| async move {
        let mut worker = JoiningClient::new(coordinator.links.channel(group, catalog).ok()?);
        Some(worker.needs(Departure { group: leaving.0 }).await.ok()?.into_inner().is_needed)
    };
    needs(leaving).await != Some(true)
        && join_all(catalog.serving_groups().map(needs)).await.iter().all(|answer| *answer == Some(false))
}
