//! The coordinator daemon: it plans clients' statements, sends their tasks to the workers and commits them.

mod activity;
mod config;
mod controller;
mod coordinator;
mod copy;
mod executor;
mod frontend;
mod link;
mod pauses;
pub mod protocol;
mod registry;
mod schema;
mod schema_view;
mod session;
mod statistics;
mod transaction;
mod wire;

pub use config::Config;

use anyhow::Context;
use coordinator::Coordinator;
use howdah_catalog::{CatalogConfig, CatalogNode};
use howdah_common::ids::CoordinatorId;
use howdah_common::tls::NodeIdentity;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Handle};
use tonic::transport::server::TcpIncoming;

const FAREWELL_SECONDS: u32 = 30;

/// Runs a coordinator until SIGTERM or SIGINT, or until it is removed.
pub fn run(config: Config) -> anyhow::Result<()> {
    // Raft has a thread of its own, so busy sessions cannot cost the leader its heartbeats.
    let raft = Builder::new_multi_thread().worker_threads(1).thread_name("raft").enable_all().build()?;
    let outcome = howdah_common::daemon::run(config.threads, || serve(&config, raft.handle()));
    raft.shutdown_background();
    outcome
}

async fn serve(config: &Config, raft: &Handle) -> anyhow::Result<()> {
    let stop = howdah_common::daemon::stop_signal()?;
    let identity = NodeIdentity::load(&config.tls_dir)?;
    let clients = listen(config.sql_listen).await?;
    let catalog = CatalogConfig {
        id: CoordinatorId(config.id),
        peers: config.peers.iter().cloned().collect(),
        joins: config.join,
        directory: config.dir.clone(),
        identity: identity.clone(),
    };
    let catalog = raft.spawn(CatalogNode::start(catalog)).await??;
    let coordinator = Arc::new(Coordinator::new(config, identity, catalog.clone())?);
    let daemons = raft.spawn(serve_daemons(coordinator.clone(), config.listen));
    tokio::spawn(controller::backup::drive(coordinator.clone()));
    tokio::spawn(controller::failover::drive(coordinator.clone()));
    tokio::spawn(controller::drive_transfers(coordinator.clone()));
    tokio::spawn(transaction::watch_waits(coordinator.clone()));
    tokio::spawn(schema_view::settle_abandoned_changes(coordinator.clone()));
    tokio::spawn(controller::nodes::run(coordinator.clone()));
    tokio::spawn(statistics::keep_fresh(coordinator.clone()));
    tracing::info!(id = config.id, clients = %config.sql_listen, daemons = %config.listen, "listening");
    let outcome = tokio::select! {
        outcome = serve_while_member(coordinator, clients) => outcome,
        outcome = daemons => outcome?,
        () = stop => Ok(()),
    };
    catalog.shutdown().await;
    outcome
}

/// A coordinator that has been removed takes no new clients, and gives the transactions under way time to end.
async fn serve_while_member(coordinator: Arc<Coordinator>, clients: TcpListener) -> anyhow::Result<()> {
    tokio::select! {
        outcome = frontend::serve(coordinator.clone(), clients) => return outcome,
        () = coordinator.catalog.keep_membership() => tracing::info!("this coordinator has been removed"),
    }
    let is_busy = |session: &Arc<registry::Handle>| session.activity.lock().state != registry::State::Idle;
    for _ in 0..FAREWELL_SECONDS {
        tokio::time::sleep(Duration::from_secs(1)).await;
        if !coordinator.registry.sessions().iter().any(is_busy) {
            break;
        }
    }
    Ok(())
}

async fn serve_daemons(coordinator: Arc<Coordinator>, address: SocketAddr) -> anyhow::Result<()> {
    let routes = coordinator.catalog.routes().add_service(registry::service(coordinator.registry.clone()));
    let routes = routes.add_service(pauses::service(coordinator.clone()));
    let incoming = TcpIncoming::from(listen(address).await?).with_nodelay(Some(true));
    Ok(coordinator.identity.server()?.add_routes(routes).serve_with_incoming(incoming).await?)
}

async fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}
