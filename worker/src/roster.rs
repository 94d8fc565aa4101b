//! Follows the cluster's roster: where the coordinators are by now, and whether this worker's group has been removed.

use crate::Config;
use crate::cluster::Cluster;
use howdah_common::files;
use howdah_common::tls::NodeIdentity;
use std::path::Path;
use std::time::Duration;

const INTERVAL: Duration = Duration::from_secs(1);
/// One address on each line, so that the worker can start when none of those in its flags is left.
const COORDINATORS_FILE: &str = "coordinators";
const REMOVED_FILE: &str = "removed";

pub fn known_coordinators(directory: &Path) -> Vec<String> {
    let text = files::read_if_present(&directory.join(COORDINATORS_FILE)).ok().flatten();
    text.iter().flat_map(|text| text.lines()).map(str::to_owned).collect()
}

/// Whether the worker of this directory has stopped because its group was removed.
pub fn was_removed(directory: &Path) -> bool {
    directory.join(REMOVED_FILE).exists()
}

/// Runs the worker's services until they fail or the group is removed, which is no failure.
pub async fn while_member(
    config: &Config,
    identity: NodeIdentity,
    services: impl Future<Output = anyhow::Result<()>>,
) -> anyhow::Result<()> {
    let cluster = Cluster::new(identity, config)?;
    let removal = async {
        while !is_removed(&cluster, config).await {
            tokio::time::sleep(INTERVAL).await;
        }
    };
    tokio::select! {
        // A worker that was down at the time learns of it when it may not register.
        outcome = services => if !is_removed(&cluster, config).await { return outcome },
        () = removal => {}
    }
    tracing::warn!("worker group {} has been removed from the cluster; its directory can be deleted", config.group);
    files::write_private(&config.dir.join(REMOVED_FILE), "")
}

async fn is_removed(cluster: &Cluster, config: &Config) -> bool {
    let Ok(roster) = cluster.groups(0).await else { return false };
    if !roster.coordinators.is_empty()
        && roster.coordinators != known_coordinators(&config.dir)
        && let Err(error) = files::write_private(&config.dir.join(COORDINATORS_FILE), roster.coordinators.join("\n"))
    {
        tracing::warn!("cannot record the coordinators' addresses: {error:#}");
    }
    roster.removed.contains(&config.group)
}
