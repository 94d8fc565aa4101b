//! A worker's calls to the other daemons.

use crate::Config;
use crate::replication::{ReplicationConfig, WithoutStandby};
use anyhow::{Context, bail};
use howdah_common::ids::GroupId;
use howdah_common::tls::NodeIdentity;
use howdah_proto::cluster::cluster_client::ClusterClient;
use howdah_proto::cluster::{GroupAddresses, GroupsRequest, RegisterRequest, Registration};
use howdah_proto::replication::replication_client::ReplicationClient;
use howdah_proto::tasks::worker_client::WorkerClient;
use parking_lot::Mutex;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;
use tonic::Code;
use tonic::transport::Channel;

const RETRY_PAUSE: Duration = Duration::from_millis(50);
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Cluster {
    identity: NodeIdentity,
    flagged: Vec<String>,
    directory: std::path::PathBuf,
    /// By address.
    workers: Mutex<HashMap<String, Channel>>,
}

impl Cluster {
    pub fn new(identity: NodeIdentity, config: &Config) -> anyhow::Result<Self> {
        config.coordinators.iter().try_for_each(|address| identity.endpoint(address).map(drop))?;
        let (flagged, directory) = (config.coordinators.clone(), config.dir.clone());
        Ok(Cluster { identity, flagged, directory, workers: Mutex::default() })
    }

    /// Those in the flags, and those that the roster had when it was last read.
    fn coordinators(&self) -> Vec<ClusterClient<Channel>> {
        let learned = crate::roster::known_coordinators(&self.directory);
        let addresses = self.flagged.iter().chain(learned.iter().filter(|address| !self.flagged.contains(address)));
        addresses.filter_map(|address| self.channel_to(address).ok()).map(ClusterClient::new).collect()
    }

    /// Waits for as long as the coordinators have no quorum.
    pub async fn register(
        &self,
        config: &Config,
        platform: HashMap<String, String>,
        system_id: Option<u64>,
    ) -> anyhow::Result<Registration> {
        let address = config.advertise.clone().unwrap_or_else(|| config.listen.to_string());
        self.identity.endpoint(&address)?;
        let ReplicationConfig { standby, zone, synchronous_standbys, failure } = config.replication.clone();
        let request = RegisterRequest {
            group: config.group,
            name: config.name.clone(),
            address,
            platform,
            zone,
            system_id,
            joins_as_standby: standby,
            synchronous_standbys,
            stops_writes: failure.without_standby.map(|policy| policy == WithoutStandby::StopWrites),
            failure_timeout_milliseconds: failure.failure_timeout,
        };
        for (attempt, coordinator) in self.coordinators().iter().cycle().enumerate() {
            match coordinator.clone().register(request.clone()).await {
                Ok(registration) => return Ok(registration.into_inner()),
                Err(status) if status.code() == Code::FailedPrecondition => bail!("{}", status.message()),
                Err(status) if attempt % 100 == 20 => tracing::warn!(cause = status.message(), "cannot register yet"),
                Err(_) => {}
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        bail!("no coordinator was given")
    }

    /// Every group's worker, as the quickest coordinator knows them.
    pub async fn workers(&self) -> anyhow::Result<BTreeMap<GroupId, WorkerClient<Channel>>> {
        self.workers_at(self.groups(0).await?.addresses)
    }

    /// Those that can take part in a commit at this schema version.
    pub async fn participants(&self, schema_version: u64) -> anyhow::Result<BTreeMap<GroupId, WorkerClient<Channel>>> {
        // The first groups are fixed only by the first change.
        let GroupAddresses { mut addresses, bystanders, .. } = self.groups(schema_version.max(1)).await?;
        addresses.retain(|group, _| !bystanders.contains(group));
        self.workers_at(addresses)
    }

    pub async fn groups(&self, schema_version: u64) -> anyhow::Result<GroupAddresses> {
        let (calls, request) = (self.coordinators().into_iter(), GroupsRequest { schema_version });
        let calls = calls.map(|mut coordinator| Box::pin(async move { coordinator.groups(request).await }));
        Ok(futures::future::select_ok(calls).await.context("no coordinator answers")?.0.into_inner())
    }

    fn workers_at(&self, addresses: HashMap<u32, String>) -> anyhow::Result<BTreeMap<GroupId, WorkerClient<Channel>>> {
        addresses
            .into_iter()
            .map(|(group, at)| Ok((GroupId(group), WorkerClient::new(self.channel_to(&at)?))))
            .collect()
    }

    /// A connection of its own, with no deadline, for a stream that must hold up no other call.
    pub async fn connect_to_worker(&self, address: &str) -> anyhow::Result<WorkerClient<Channel>> {
        self.connect_to(address).await.map(WorkerClient::new)
    }

    pub async fn connect_to(&self, address: &str) -> anyhow::Result<Channel> {
        Ok(self.identity.endpoint(address)?.connect().await?)
    }

    pub fn replication_at(&self, address: &str) -> anyhow::Result<ReplicationClient<Channel>> {
        self.channel_to(address).map(ReplicationClient::new)
    }

    fn channel_to(&self, address: &str) -> anyhow::Result<Channel> {
        let mut workers = self.workers.lock();
        if !workers.contains_key(address) {
            workers.insert(address.into(), channel(&self.identity, address)?);
        }
        Ok(workers[address].clone())
    }
}

fn channel(identity: &NodeIdentity, address: &str) -> anyhow::Result<Channel> {
    Ok(identity.endpoint(address)?.timeout(CALL_TIMEOUT).connect_lazy())
}
