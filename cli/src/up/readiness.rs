//! Waits until a cluster can be used.

use super::directory::ClusterDirectory;
use super::layout::{Daemon, Layout, Role};
use anyhow::Context;
use howdah_worker::roster;
use std::time::{Duration, Instant};
use tokio_postgres::NoTls;
use tokio_postgres::error::SqlState;

const POLL: Duration = Duration::from_millis(15);
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
const REPORT_INTERVAL: Duration = Duration::from_secs(10);

/// Answers that only a working cluster gives, once its owner has changed the superuser or dropped its database.
const LOGIN_CHANGED: [SqlState; 3] =
    [SqlState::INVALID_PASSWORD, SqlState::INVALID_AUTHORIZATION_SPECIFICATION, SqlState::INVALID_CATALOG_NAME];

/// Returns once every worker serves, with its standbys, and every coordinator has answered a query. Crash recovery
/// takes as long as it takes, so there is no deadline; a long wait is explained on standard error.
pub async fn wait(directory: &ClusterDirectory, layout: &Layout) {
    let mut reported = Instant::now();
    // Workers come last in the list, and no login works without them.
    for daemon in layout.daemons.iter().rev() {
        while !roster::was_removed(&directory.data(&daemon.name)) {
            let probed = tokio::time::timeout(PROBE_TIMEOUT, probe(daemon, layout, directory))
                .await
                .context("no answer")
                .flatten();
            let Err(error) = probed else { break };
            let code = error.downcast_ref().and_then(tokio_postgres::Error::code);
            if !directory.is_new() && code.is_some_and(|code| LOGIN_CHANGED.contains(code)) {
                let file = directory.password_file();
                tracing::warn!("{} refuses the URL, whose password is from {}: {error:#}", daemon.name, file.display());
                break;
            }
            if reported.elapsed() >= REPORT_INTERVAL {
                tracing::info!(
                    "waiting for {} ({error:#}); the logs are in {}",
                    daemon.name,
                    directory.logs().display()
                );
                reported = Instant::now();
            }
            tokio::time::sleep(POLL).await;
        }
    }
}

async fn probe(daemon: &Daemon, layout: &Layout, directory: &ClusterDirectory) -> anyhow::Result<()> {
    match &daemon.role {
        // A worker listens only once it is ready.
        Role::Worker { .. } => drop(tokio::net::TcpStream::connect(daemon.address).await?),
        Role::Coordinator { sql_url } => {
            let (client, connection) = tokio_postgres::connect(sql_url, NoTls).await?;
            tokio::spawn(connection);
            client.simple_query("SELECT current_database()").await?;
            if layout.size.standbys > 0 && *sql_url == layout.url {
                probe_standbys(layout).await?;
            }
            if directory.grows_to(layout.size) && *sql_url == layout.url {
                probe_joins(layout).await?;
            }
        }
    }
    Ok(())
}

async fn probe_joins(layout: &Layout) -> anyhow::Result<()> {
    let status = howdah_client::Admin::connect(&layout.url).await?.status().await?;
    let mut own = status.workers.iter().filter(|worker| worker.group <= layout.size.workers);
    match own.find(|worker| ["joining", "settling"].contains(&worker.standing.as_str())) {
        Some(worker) => anyhow::bail!("{} is {}. {}", worker.name, worker.standing, worker.obstacle()),
        None => Ok(()),
    }
}

async fn probe_standbys(layout: &Layout) -> anyhow::Result<()> {
    let status = howdah_client::Admin::connect(&layout.url).await?.status().await?;
    for primary in status.workers.iter().filter(|worker| layout.size.groups().any(|group| group == worker.group)) {
        let standbys = primary.replication.iter().flat_map(|replication| &replication.standbys);
        let synchronous = standbys.filter(|standby| standby.is_healthy && standby.state == "synchronous").count();
        let is_ready = primary.is_reachable && synchronous >= layout.size.standbys as usize;
        anyhow::ensure!(is_ready, "{} has {synchronous} synchronous standbys", primary.name);
    }
    Ok(())
}
