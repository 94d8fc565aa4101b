//! Lets new tables use a group that has joined, once no transaction has a snapshot from before it.
//!
//! Such a transaction cannot read that group. So it would fail if it distributed a table and then used it.

use super::exclusion::Exclusion;
use super::{TICK, ask_home};
use crate::Coordinator;
use crate::executor::{Call, Origin};
use howdah_common::catalog::Catalog;
use howdah_common::error::SqlResult;
use howdah_common::ids::GroupId;
use howdah_common::roster::RosterChange;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// Whoever waits for a join goes on without the rest if an old snapshot lasts longer, as a dump's does.
const PATIENCE: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Every snapshot of several groups has a part at home.
const NOW: &str = "SELECT extract(epoch FROM clock_timestamp())";
const HAS_OLDER: &str = "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE backend_type = 'client backend' \
    AND backend_xmin IS NOT NULL AND extract(epoch FROM xact_start) < $1::numeric)";

pub async fn run(coordinator: &Arc<Coordinator>) {
    loop {
        let groups = coordinator.groups_to_drive(|catalog| catalog.roster.newcomers.iter().copied().collect()).await;
        if let Err(error) = settle(coordinator, groups).await {
            tracing::warn!("new tables cannot yet use a worker group that has joined: {error}");
            sleep(RETRY_PAUSE).await;
        }
    }
}

async fn settle(coordinator: &Arc<Coordinator>, groups: Vec<GroupId>) -> SqlResult<()> {
    let joined_by = ask_home(coordinator, Call::new(Origin::Planning, NOW)).await?;
    while has_older_snapshot(coordinator, &joined_by).await? {
        sleep(TICK).await;
    }
    for group in groups.into_iter().filter(|group| coordinator.catalog.current().roster.newcomers.contains(group)) {
        let change = RosterChange::Settle { group };
        Exclusion::for_change(coordinator, change).await?.commit(change).await?;
    }
    Ok(())
}

/// Returns once the group is no newcomer, or it is clear that some long transaction keeps it one.
pub async fn await_unless_held_up(coordinator: &Arc<Coordinator>, group: GroupId) -> SqlResult<()> {
    let is_settled = |now: &Catalog| !now.roster.newcomers.contains(&group);
    let joined_by = ask_home(coordinator, Call::new(Origin::Planning, NOW)).await?;
    while timeout(PATIENCE, coordinator.catalog_when(is_settled)).await.is_err() {
        if has_older_snapshot(coordinator, &joined_by).await? {
            break;
        }
    }
    Ok(())
}

async fn has_older_snapshot(coordinator: &Arc<Coordinator>, time: &str) -> SqlResult<bool> {
    Ok(ask_home(coordinator, Call::new(Origin::Planning, HAS_OLDER).bind(time)).await? == "t")
}
