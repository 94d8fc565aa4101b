//! The worker daemon: it fronts one PostgreSQL and runs the coordinators' tasks there.

pub mod backup;
mod cluster;
pub mod commit;
mod config;
mod exchange;
pub mod postgres;
pub mod schema;
mod sealing;
mod service;
mod tasks;

pub use config::Config;

use anyhow::Context;
use cluster::Cluster;
use commit::{Deciders, Gate};
use howdah_common::ids::GroupId;
use howdah_common::tls::NodeIdentity;
use postgres::admin::{Admin, FIRST_DATABASE, PrepareError};
use postgres::pool::Pool;
use postgres::supervisor::Supervisor;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use tokio::net::TcpListener;
use tokio::sync::SetOnce;
use tonic::transport::server::TcpIncoming;

/// What a worker's services share.
struct Worker {
    group: GroupId,
    cluster: Cluster,
    admin: Arc<Admin>,
    pool: Arc<Pool>,
    gate: Gate,
    deciders: Deciders,
    intakes: exchange::Intakes,
    /// The newest schema version that may have been committed here.
    schema_version: AtomicU64,
    /// Set once every transaction that was prepared before this start has been finished.
    recovered: SetOnce<()>,
}

impl Worker {
    fn schema_version(&self) -> u64 {
        self.schema_version.load(Ordering::SeqCst)
    }

    fn raise_schema_version(&self, version: u64) {
        self.schema_version.fetch_max(version, Ordering::SeqCst);
    }
}

/// Runs a worker until SIGTERM or SIGINT.
pub fn run(config: Config) -> anyhow::Result<()> {
    howdah_common::daemon::run(config.threads, || async {
        let stop = howdah_common::daemon::stop_signal()?;
        let identity = NodeIdentity::load(&config.tls_dir)?;
        let supervisor = Supervisor::start(&config.dir, &config.postgres).await?;
        let outcome = tokio::select! {
            outcome = serve(&config, identity, &supervisor) => outcome,
            () = stop => Ok(()),
        };
        supervisor.stop().await;
        outcome
    })
}

async fn serve(config: &Config, identity: NodeIdentity, supervisor: &Supervisor) -> anyhow::Result<()> {
    let cluster = Cluster::new(identity.clone(), &config.coordinators)?;
    let (directory, port) = (supervisor.socket_directory(), supervisor.port());
    let admin = Admin::new(directory, port, GroupId(config.group));
    let platform = postgres::platform::read(&*admin.connect_anywhere().await?).await?;
    let registration = cluster.register(config, platform).await?;
    let admin = Arc::new(admin.with_cluster_key(registration.cluster_key));
    match admin.prepare_database(FIRST_DATABASE, 0).await {
        Ok(()) | Err(PrepareError::NoDatabase(_) | PrepareError::Closed(_)) => {}
        Err(PrepareError::Failed(error)) => return Err(error),
    }
    let worker = Arc::new(Worker {
        group: GroupId(config.group),
        cluster,
        pool: Pool::start(directory.join(format!(".s.PGSQL.{port}")), admin.clone()).await?,
        admin,
        gate: Gate::new(registration.era),
        deciders: Deciders::default(),
        intakes: exchange::Intakes::default(),
        schema_version: AtomicU64::new(registration.schema_version),
        recovered: SetOnce::new(),
    });

    let listener =
        TcpListener::bind(config.listen).await.with_context(|| format!("cannot listen on {}", config.listen))?;
    tracing::info!(name = config.name, address = %config.listen, "listening");
    // Recovery asks other workers for outcomes while they ask this one, so it runs beside the server.
    tokio::spawn(commit::recover_and_sweep(worker.clone()));
    tokio::spawn(sealing::run(worker.clone()));
    let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
    let archiving = backup::service(worker.clone(), config);
    Ok(identity
        .server()?
        .add_service(archiving)
        .add_service(service::new(worker))
        .serve_with_incoming(incoming)
        .await?)
}
