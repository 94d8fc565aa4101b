//! Keeps a standby following its primary. One that cannot is rewound, and if that does not help it is copied anew.

use super::member::{assignment, parse_group};
use super::tunnel::{self, Entrance};
use super::{Member, Monitor, Site};
use crate::cluster::Cluster;
use crate::commit::persist;
use crate::postgres::supervisor::Setting;
use anyhow::Context;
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
            site.supervisor.halt().await?;
            site.supervisor.make_standby()?;
        }
        let mut repair = (site.member.lacks_data() || !site.supervisor.is_standby()).then_some(Repair::Rewind);
        loop {
            let mut next = Repair::Rewind;
            if let Some(repair) = repair {
                let outcome = site.stand_by().during(self.repair(repair)).await?;
                site.member.note_data(site.supervisor.system_id());
                outcome.unwrap_or_else(|error| tracing::warn!("cannot yet copy the primary's data: {error:#}"));
                next = Repair::Copy;
            }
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
                        Ok(()) => site.serve(registration, 0, true).end().await,
                        Err(error) => {
                            tracing::error!("{error:#}");
                            Ok(())
                        }
                    }
                };
                let mut has_followed = false;
                tokio::select! {
                    outcome = serve => outcome?,
                    () = self.await_trouble(&mut has_followed) => {}
                }
                if has_followed {
                    (next, pause) = (Repair::Rewind, ROUND);
                }
            }
            if next == Repair::Copy {
                site.stand_by().during(sleep(pause)).await?;
                pause = (pause * 2).min(LONGEST_RETRY_PAUSE);
            }
            repair = Some(next);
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
        let database = persist("reach the primary", || self.attach(false)).await.database;
        member.give_up_data().await;
        supervisor.halt().await?;
        self.attach(true).await?;
        let (source, forced_term) = (self.connection("howdah_copy"), member.group().forced_term);
        if least == Repair::Rewind && can_rewind && !member.predates_forced_term() {
            match supervisor.rewind(&format!("{source} dbname={}", quoted(&database))).await {
                Ok(()) => {
                    tracing::info!("rewound the data to the primary's timeline");
                    return Ok(());
                }
                Err(error) => tracing::warn!("cannot rewind the data, so it is copied anew: {error:#}"),
            }
        }
        supervisor.copy(&source, &self.label).await?;
        tracing::info!("copied the primary's data");
        member.record_lineage(forced_term, true)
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
