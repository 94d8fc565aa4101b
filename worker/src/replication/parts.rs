//! Plays whichever part the catalog gives a worker, one after another.

use super::member::{Part, parse_group};
use super::shift::Shift;
use super::{Mandate, Member, Monitor, following, service, tunnel};
use crate::Config;
use crate::cluster::Cluster;
use crate::commit::persist;
use crate::postgres::platform;
use crate::postgres::supervisor::Supervisor;
use anyhow::{Context, ensure};
use futures::FutureExt;
use futures::future::{pending, select};
use howdah_common::files;
use howdah_common::ids::GroupId;
use howdah_common::tls::NodeIdentity;
use howdah_proto::cluster::Registration;
use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;

/// Marks data that this worker has made and no group has accepted, so that a copy may replace it.
const DISPOSABLE: &str = "disposable";
const POLL: Duration = Duration::from_millis(10);
const EXIT_PATIENCE: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
const LOGS_HINT_BITS: &str = "SELECT 'on' IN (current_setting('wal_log_hints'), current_setting('data_checksums'))";

/// What all of a worker's parts have in common.
#[derive(Clone)]
pub struct Site {
    pub config: Arc<Config>,
    pub identity: NodeIdentity,
    pub supervisor: Arc<Supervisor>,
    pub member: Arc<Member>,
}

/// Returns only once the worker has been removed from its group.
pub async fn run(config: Config, identity: NodeIdentity, supervisor: Arc<Supervisor>) -> anyhow::Result<()> {
    let cluster = Cluster::new(identity.clone(), &config)?;
    let monitor = Monitor::new(&supervisor, GroupId(config.group));
    let (had_data, disposable) = (supervisor.has_data(), config.dir.join(DISPOSABLE));
    if !had_data {
        files::write_private(&disposable, "")?;
    }
    let mut platform = HashMap::from([(platform::MAJOR_VERSION.into(), supervisor.version().to_string())]);
    // A standby may need its primary to start at all.
    if !supervisor.is_standby() && (had_data || !config.replication.standby) {
        supervisor.initialize(&config.postgres).await?;
        match supervisor.run(Vec::new()).await {
            Ok(()) => platform = platform::read(&*monitor.connect().await?).await?,
            // Damaged data matters only if the worker is still the primary.
            Err(error) if had_data => tracing::error!("{error:#}"),
            Err(error) => return Err(error),
        }
    }
    let mut registration = cluster.register(&config, platform, supervisor.system_id()).await?;
    let member = Member::new(&config.name, &config.dir, parse_group(&registration.group)?, supervisor.system_id())?;
    ensure!(
        disposable.exists() || !member.lacks_data(),
        "{} holds data that is no copy of group {}'s; remove it, and the worker will copy the group's",
        config.dir.display(),
        config.group
    );
    if !member.lacks_data() {
        files::remove_if_present(&disposable)?;
    }
    let site = Site { config: Arc::new(config), identity, supervisor, member: Arc::new(member) };
    let (member, mut is_first_part) = (&site.member, true);
    let entrance = tunnel::Entrance::default();
    loop {
        let group = member.group();
        let part = member.part_in(&group);
        if group.has_standbys() {
            tracing::info!(?part, term = group.term, "taking a part in the group");
        }
        let other_part = member.await_group(|now| member.part_in(now) != part);
        match part {
            Part::Primary => {
                let lead = async {
                    ensure!(site.supervisor.has_data(), "group {} has no other worker to copy", site.group_id());
                    site.promote(&monitor).await?;
                    if !is_first_part {
                        let platform = platform::read(&*monitor.connect().await?).await?;
                        registration = cluster.register(&site.config, platform, site.supervisor.system_id()).await?;
                        member.adopt(parse_group(&registration.group)?);
                    }
                    member.record_lineage(group.forced_term, monitor.value(LOGS_HINT_BITS).await?)?;
                    monitor.disconnect_all();
                    if member.group().term == group.term {
                        site.serve(&registration, group.term, false).end().await?;
                    }
                    Ok(())
                };
                match lead.await {
                    Err(error) if is_first_part => return Err(error),
                    // Its flags have worked before, so PostgreSQL has died meanwhile or the disk is full.
                    Err(error) => {
                        tracing::error!("cannot yet serve as the primary: {error:#}");
                        site.stand_by().during(sleep(RETRY_PAUSE)).await?;
                    }
                    Ok(()) => {}
                }
            }
            Part::Deposed => {
                // It can be reinstated only if PostgreSQL runs.
                let start = persist("start PostgreSQL", || site.start_postgres()).then(|()| pending::<()>());
                site.stand_by().during(select(pin!(other_part), pin!(start))).await?;
            }
            Part::Standby => tokio::select! {
                _ = other_part => {}
                outcome = following::follow(&site, &cluster, &monitor, &entrance, &registration) => outcome?,
            },
            Part::Removed => {
                tracing::info!("this worker has been removed from its group, and its directory can be deleted");
                return Ok(());
            }
        }
        is_first_part = false;
    }
}

impl Site {
    pub fn group_id(&self) -> GroupId {
        GroupId(self.config.group)
    }

    pub async fn listen(&self, routes: Routes) -> anyhow::Result<()> {
        let address = self.config.listen;
        let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
        tracing::info!(name = self.config.name, %address, "listening");
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        Ok(self.identity.server()?.add_routes(routes).serve_with_incoming(incoming).await?)
    }

    /// Runs tasks.
    pub(super) fn serve(&self, registration: &Registration, term: u64, is_standby: bool) -> Shift {
        let (site, registration) = (self.clone(), registration.clone());
        let mandate = Mandate::new(term, is_standby, self.member.group().has_standbys());
        Shift::begin(self.config.threads, move || crate::serve(site, registration, mandate))
    }

    /// Only answers the rest of the group, and the coordinators' leader.
    pub(super) fn stand_by(&self) -> Shift {
        let site = self.clone();
        Shift::begin(std::num::NonZeroUsize::MIN, || async move {
            site.listen(Routes::new(service::new(&site, None))).await
        })
    }

    async fn start_postgres(&self) -> anyhow::Result<()> {
        if !self.supervisor.is_running() && self.supervisor.has_data() {
            self.supervisor.run(Vec::new()).await?;
        }
        Ok(())
    }

    /// Returns once PostgreSQL is a primary that awaits the group's standbys, and runs nothing for an earlier part.
    async fn promote(&self, monitor: &Monitor) -> anyhow::Result<()> {
        self.start_postgres().await?;
        let attempt = async || {
            monitor.configure_primary(&self.member.group()).await?;
            // A reader may hold up a promotion. And a commit of an earlier term, which may still wait for a standby,
            // must show before any doubt about it is resolved.
            match timeout(EXIT_PATIENCE, monitor.end_other_backends()).await {
                Ok(ended) => ended?,
                // One that drops its temporary tables waits for a standby, which waits for this worker to serve.
                Err(_) => self.supervisor.run(Vec::new()).await?,
            }
            if monitor.value("SELECT pg_is_in_recovery()").await? {
                monitor.connect().await?.batch_execute("SELECT pg_promote(false)").await?;
                while monitor.value("SELECT pg_is_in_recovery()").await? {
                    sleep(POLL).await;
                }
            }
            anyhow::Ok(())
        };
        persist("make PostgreSQL the primary", attempt).await;
        Ok(())
    }
}
