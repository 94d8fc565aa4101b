//! The worker daemon: it fronts one PostgreSQL and runs the coordinators' tasks there.

pub mod backup;
mod cluster;
pub mod commit;
mod config;
mod exchange;
mod joining;
pub mod postgres;
mod replication;
pub mod roster;
pub mod schema;
mod sealing;
mod service;
pub mod sync;
mod tasks;

pub use config::Config;
pub use replication::FailureConfig;

use cluster::Cluster;
use commit::{Deciders, Gate};
use howdah_common::ids::GroupId;
use howdah_common::tls::NodeIdentity;
use howdah_proto::cluster::Registration;
use postgres::admin::{Admin, FIRST_DATABASE, PrepareError};
use postgres::pool::Pool;
use postgres::supervisor::Supervisor;
use replication::{Keeper, Mandate, Member, Monitor, Site};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use tokio::sync::SetOnce;
use tonic::service::Routes;

/// What a worker's services share.
struct Worker {
    group: GroupId,
    cluster: Cluster,
    admin: Arc<Admin>,
    pool: Arc<Pool>,
    gate: Gate,
    deciders: Deciders,
    intakes: exchange::Intakes,
    streams: tasks::Streams,
    member: Arc<Member>,
    mandate: Mandate,
    monitor: Monitor,
    freshness: replication::Freshness,
    syncs: sync::Syncs,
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
    // This runtime only looks after PostgreSQL. The services have one of their own.
    howdah_common::daemon::run(NonZeroUsize::MIN, || async {
        let stop = howdah_common::daemon::stop_signal()?;
        let identity = NodeIdentity::load(&config.tls_dir)?;
        let supervisor = Arc::new(Supervisor::open(&config.dir, &config.postgres).await?);
        let services = replication::run(config.clone(), identity.clone(), supervisor.clone());
        let outcome = tokio::select! {
            outcome = Box::pin(roster::while_member(&config, identity, services)) => outcome,
            () = stop => Ok(()),
        };
        outcome.and(supervisor.halt().await)
    })
}

/// Runs the services of a primary until its term ends, or those of a standby. Their tasks end with them.
async fn serve(site: Site, registration: Registration, mandate: Mandate) -> anyhow::Result<()> {
    let Site { config, identity, supervisor, member } = &site;
    let cluster = Cluster::new(identity.clone(), config)?;
    let (directory, port) = (supervisor.socket_directory(), supervisor.port());
    let admin = Admin::new(directory, port, GroupId(config.group));
    let admin = Arc::new(admin.with_cluster_key(registration.cluster_key));
    // With standbys it is left to the first task, because a commit waits for them and they for these services.
    if !member.group().has_standbys() {
        match admin.prepare_database(FIRST_DATABASE, 0).await {
            Ok(()) | Err(PrepareError::NoDatabase(_) | PrepareError::Closed(_)) => {}
            Err(PrepareError::Failed(error)) => return Err(error),
        }
    }
    let worker = Arc::new(Worker {
        group: GroupId(config.group),
        cluster,
        pool: Pool::start(directory.join(format!(".s.PGSQL.{port}")), admin.clone()).await?,
        syncs: sync::Syncs::new(admin.clone(), identity.clone(), config.sync.clone()),
        admin,
        gate: Gate::new(registration.era),
        deciders: Deciders::default(),
        intakes: exchange::Intakes::default(),
        streams: tasks::Streams::default(),
        member: member.clone(),
        mandate,
        monitor: Monitor::new(supervisor, GroupId(config.group)),
        freshness: Default::default(),
        schema_version: AtomicU64::new(registration.schema_version),
        recovered: SetOnce::new(),
    });

    let routes = Routes::new(service::new(worker.clone()));
    if worker.mandate.is_standby {
        worker.recovered.set(()).ok();
        return site.listen(routes.add_service(replication::service(&site, None))).await;
    }

    // Recovery asks other workers for outcomes while they ask this one, so it runs beside the server.
    tokio::spawn(commit::recover_and_sweep(worker.clone()));
    tokio::spawn(sealing::run(worker.clone()));
    let keeper = Keeper::new(worker.clone());
    let routes = routes.add_service(replication::service(&site, Some(keeper.clone())));
    let routes = routes.add_service(joining::service(worker.clone(), supervisor));
    let routes = routes.add_service(backup::service(worker.clone(), config));
    let routes = routes.add_service(sync::service(worker.clone()));
    tokio::select! {
        outcome = site.listen(routes) => outcome,
        outcome = keeper.run(supervisor) => outcome,
    }
}
