//! Keeps a standby following its primary. One that cannot is rewound, and if that does not help it is copied anew.

use super::member::{assignment, parse_group};
use super::tunnel::{self, Entrance};
use super::{Member, Monitor, Site};
use crate::cluster::Cluster;
use crate::commit::persist;
use crate::postgres::supervisor::Setting;
use anyhow::{Context, ensure};
use howdah_common::group::Standby;
use howdah_proto::cluster::Registration;
use howdah_proto::replication::AttachRequest;
use howdah_proto::replication::replication_client::ReplicationClient;
use std::time::Duration;
use tokio::time::sleep;
use tonic::transport::Channel;

const ROUND: Duration = Duration::from_secs(1);
/// For so many rounds PostgreSQL must have asked for the log, and the primary have seen nothing come of it.
const FRUITLESS_ROUNDS: u32 = 3;
const COPIER: &str = "howdah_copy";
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Repair {
    Rewind,
    Copy,
}

/// The primary's answer to a standby.
pub struct Attached {
    database: String,
    is_following: bool,
}

struct Following<'a> {
    site: &'a Site,
    cluster: &'a Cluster,
    entrance: &'a Entrance,
    label: String,
}

/// Returns only with an error.
pub async fn follow(
    site: &Site,
    cluster: &Cluster,
    monitor: &Monitor,
    entrance: &Entrance,
    registration: &Registration,
) -> anyhow::Result<()> {
    let Some(standby) = site.member.group().standbys.get(&site.member.name).cloned() else { return Ok(()) };
    let following = Following { site, cluster, entrance, label: standby.label() };
    tokio::select! {
        outcome = entrance.serve(site) => outcome,
        outcome = following.maintain(&standby, monitor, registration) => outcome,
    }
}

/// Fails unless the worker that is asked is the primary, and knows this one as its standby.
pub async fn attach(
    primary: &mut ReplicationClient<Channel>,
    member: &Member,
    starts_over: bool,
) -> anyhow::Result<Attached> {
    let group = member.group();
    let request =
        AttachRequest { assignment: Some(assignment(&group.name, &group)), standby: member.name.clone(), starts_over };
    let attachment = primary.attach(request).await?.into_inner();
    member.adopt(parse_group(&attachment.group)?);
    let database = attachment.database.with_context(|| format!("{} does not serve as the primary", group.name))?;
    Ok(Attached { database, is_following: attachment.is_following })
}

impl Following<'_> {
    async fn maintain(&self, standby: &Standby, monitor: &Monitor, registration: &Registration) -> anyhow::Result<()> {
        let (site, mut pause) = (self.site, ROUND);
        // The successor of a primary that has handed over has all its log.
        if standby.is_awaited() && !site.member.lacks_data() && !site.supervisor.is_standby() {
            let made = site.supervisor.halt().await.and_then(|()| site.supervisor.make_standby());
            made.unwrap_or_else(|error| tracing::warn!("cannot follow the successor without a rewind: {error:#}"));
        }
        let mut repair = (site.member.lacks_data() || !site.supervisor.is_standby()).then_some(Repair::Rewind);
        loop {
            let mut next = Repair::Rewind;
            if let Some(repair) = repair {
                let outcome = site.stand_by().during(self.repair(repair)).await?;
                site.member.note_data(site.supervisor.system_id());
                // One that could not be carried out has not been shown to be too little.
                next = if outcome.is_ok() { Repair::Copy } else { repair };
                outcome.unwrap_or_else(|error| tracing::warn!("cannot yet copy the primary's data: {error:#}"));
            }
            let mut has_followed = false;
            if site.supervisor.is_standby() {
                let started = async {
                    site.supervisor.run(self.settings()).await?;
                    persist("prepare PostgreSQL for a promotion", async || Ok(monitor.configure_standby().await?))
                        .await;
                    monitor.disconnect_all();
                    anyhow::Ok(())
                };
                let serve = async {
                    match site.stand_by().during(started).await? {
                        Ok(()) => self.serve(registration).await,
                        Err(error) => {
                            tracing::error!("{error:#}");
                            Ok(())
                        }
                    }
                };
                tokio::select! {
                    outcome = serve => outcome?,
                    () = self.await_trouble(&mut has_followed) => {}
                }
            }
            if has_followed {
                (next, pause) = (Repair::Rewind, ROUND);
            } else if repair.is_some() {
                site.stand_by().during(sleep(pause)).await?;
                pause = (pause * 2).min(LONGEST_RETRY_PAUSE);
            }
            repair = Some(next);
        }
    }

    /// The services cannot start while PostgreSQL restarts.
    async fn serve(&self, registration: &Registration) -> anyhow::Result<()> {
        loop {
            match self.site.serve(registration, 0, true).end().await {
                Err(error) if error.is::<tokio_postgres::Error>() => tracing::warn!("cannot yet serve: {error:#}"),
                outcome => return outcome,
            }
            self.site.stand_by().during(sleep(ROUND)).await?;
        }
    }

    /// Returns when PostgreSQL has a way to the primary, and yet does not follow it.
    async fn await_trouble(&self, has_followed: &mut bool) {
        let (member, mut fruitless) = (&self.site.member, 0);
        while fruitless < FRUITLESS_ROUNDS && !member.predates_forced_term() {
            sleep(ROUND).await;
            let attached = tokio::time::timeout(ROUND, self.attach(false)).await;
            let is_following = attached.ok().and_then(Result::ok).map(|attached| attached.is_following);
            *has_followed |= is_following == Some(true);
            let is_stuck = self.entrance.was_used() && is_following == Some(false);
            fruitless = if is_stuck && member.is_dispensable_in(&member.group()) { fruitless + 1 } else { 0 };
        }
    }

    async fn attach(&self, starts_over: bool) -> anyhow::Result<Attached> {
        let (member, group) = (&self.site.member, self.site.member.group());
        let mut primary = self.cluster.replication_at(&group.address)?;
        tokio::select! {
            attached = attach(&mut primary, member, starts_over) => attached,
            _ = member.await_group(|now| now.term != group.term) => anyhow::bail!("the primary has changed"),
        }
    }

    async fn repair(&self, least: Repair) -> anyhow::Result<()> {
        let Site { member, supervisor, .. } = self.site;
        let can_rewind = !member.lacks_data() && member.lineage().is_rewindable;
        // Until there is a primary to copy, an operator may still choose to promote this data.
        self.reach_primary(false).await;
        member.give_up_data().await;
        supervisor.halt().await?;
        let forced_term = member.group().forced_term;
        if least == Repair::Rewind && can_rewind && !member.predates_forced_term() {
            match self.rewind().await {
                Ok(()) => {
                    tracing::info!("rewound the data to the primary's timeline");
                    return Ok(());
                }
                Err(error) => tracing::warn!("cannot rewind the data, so it is copied anew: {error:#}"),
            }
        }
        supervisor.halt().await?;
        self.reach_primary(true).await;
        supervisor.copy(&self.connection(COPIER), &self.label).await?;
        tracing::info!("copied the primary's data");
        member.record_lineage(forced_term, true)
    }

    /// Tries twice, since the primary may fail meanwhile, and the data of a crash must first replay its log.
    async fn rewind(&self) -> anyhow::Result<()> {
        let Site { member, supervisor, .. } = self.site;
        let attempt = async || {
            let database = self.reach_primary(true).await.database;
            ensure!(!member.predates_forced_term(), "a primary has been appointed by force");
            supervisor.rewind(&format!("{} dbname={}", self.connection(COPIER), quoted(&database))).await
        };
        match attempt().await {
            Err(error) if supervisor.has_data() => tracing::info!("trying a rewind again: {error:#}"),
            outcome => return outcome,
        }
        if !supervisor.is_standby() {
            supervisor.run(Vec::new()).await?;
            supervisor.halt().await?;
        }
        attempt().await
    }

    async fn reach_primary(&self, starts_over: bool) -> Attached {
        persist("reach the primary", || self.attach(starts_over)).await
    }

    fn connection(&self, application: &str) -> String {
        let host = quoted(&self.site.supervisor.socket_directory().to_string_lossy());
        format!("host={host} port={} user=postgres application_name={application}", tunnel::PORT)
    }

    fn settings(&self) -> Vec<Setting> {
        vec![
            Setting::new("primary_conninfo", self.connection(&self.label)),
            Setting::new("primary_slot_name", &self.label),
            // The tunnel keeps a connection waiting until there is a primary, so this is no busy loop.
            Setting::new("wal_retrieve_retry_interval", "100ms"),
            Setting::new("wal_receiver_status_interval", "1s"),
        ]
    }
}

/// A value in a connection string.
fn quoted(value: &str) -> String {
    format!("'{}'", value.replace('\\', "\\\\").replace('\'', "\\'"))
}
