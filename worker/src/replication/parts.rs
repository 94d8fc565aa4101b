//! Plays whichever part the catalog gives a worker, one after another.

use super::member::{Part, parse_group};
use super::shift::Shift;
use super::{Mandate, Member, Monitor, following, service, tunnel};
use crate::Config;
use crate::cluster::Cluster;
use crate::postgres::platform;
use crate::postgres::supervisor::Supervisor;
use anyhow::{Context, ensure};
use howdah_common::files;
use howdah_common::ids::GroupId;
use howdah_common::tls::NodeIdentity;
use howdah_proto::cluster::Registration;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpListener;
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;

/// Marks data that this worker has made and no group has accepted, so that a copy may replace it.
const DISPOSABLE: &str = "disposable";
const POLL: Duration = Duration::from_millis(10);
/// A reader may hold up the replay of the log, and so the promotion.
const PROMOTE: &str = "SELECT pg_promote(false), (SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity \
    WHERE backend_type = 'client backend' AND application_name <> 'howdah')";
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
    // A standby may need its primary to start at all. A former primary must have replayed its log to be rewound.
    let platform = if supervisor.is_standby() || (config.replication.standby && !had_data) {
        HashMap::from([(platform::MAJOR_VERSION.into(), supervisor.version().to_string())])
    } else {
        supervisor.initialize(&config.postgres).await?;
        supervisor.run(Vec::new()).await?;
        platform::read(&*monitor.connect().await?).await?
    };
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
    let (member, mut has_fresh_era) = (&site.member, true);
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
                ensure!(site.supervisor.has_data(), "group {} has no other worker to copy", site.group_id());
                site.promote(&monitor).await?;
                if !has_fresh_era {
                    let platform = platform::read(&*monitor.connect().await?).await?;
                    registration = cluster.register(&site.config, platform, site.supervisor.system_id()).await?;
                    member.adopt(parse_group(&registration.group)?);
                }
                member.record_lineage(group.forced_term, monitor.value(LOGS_HINT_BITS).await?)?;
                monitor.disconnect_all();
                if member.group().term == group.term {
                    site.serve(&registration, group.term, false).end().await?;
                }
            }
            Part::Deposed => {
                site.start_postgres().await?;
                site.stand_by().during(other_part).await?;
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
        has_fresh_era = false;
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

    /// Returns once PostgreSQL is a primary that awaits the group's standbys.
    async fn promote(&self, monitor: &Monitor) -> anyhow::Result<()> {
        self.start_postgres().await?;
        let attempt = async || {
            monitor.configure_primary(&self.member.group()).await?;
            if monitor.value("SELECT pg_is_in_recovery()").await? {
                monitor.connect().await?.batch_execute(PROMOTE).await?;
                while monitor.value("SELECT pg_is_in_recovery()").await? {
                    tokio::time::sleep(POLL).await;
                }
            }
            anyhow::Ok(())
        };
        crate::commit::persist("make PostgreSQL the primary", attempt).await;
        Ok(())
    }
}
