//! One coordinator's member of the Raft group.

use crate::Raft;
use crate::members::MAX_COORDINATOR_ID;
use crate::network::{Message, Network, SNAPSHOT_TIMEOUT};
use crate::restore::Seed;
use crate::state::{Applied, Command, Outcome, Rejected, Request};
use crate::storage::{Machine, Store};
use anyhow::{Context, ensure};
use howdah_common::catalog::{Catalog, Change, PendingChange};
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::{ColocationId, CoordinatorId, DatabaseId, SchemaVersion, ShardId, TableId};
use howdah_common::layout::Layout;
use howdah_common::seal::Seal;
use howdah_common::statistics::TableStatistics;
use howdah_common::tls::NodeIdentity;
use openraft::async_runtime::WatchReceiver;
use openraft::{ReadPolicy, SnapshotPolicy};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;

/// How long a read or a write waits for a quorum.
const PATIENCE: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(25);
const STATUS_TIMEOUT: Duration = Duration::from_secs(1);
const EARLY_CAMPAIGNS: u32 = 6;
const EARLY_CAMPAIGN_PAUSE: Duration = Duration::from_millis(150);

pub struct CatalogConfig {
    pub id: CoordinatorId,
    /// `host:port` of this coordinator and of others. At the first start they make a cluster, unless it `joins` one.
    pub peers: BTreeMap<CoordinatorId, String>,
    pub joins: bool,
    pub directory: PathBuf,
    pub identity: NodeIdentity,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RaftStatus {
    pub id: CoordinatorId,
    pub leader: Option<CoordinatorId>,
    pub term: u64,
    /// The index of the last log entry that this coordinator has applied.
    pub applied: u64,
    /// Also those that do not vote yet.
    pub members: Vec<(CoordinatorId, String)>,
    pub voters: BTreeSet<CoordinatorId>,
    /// Those that have been removed, and are no longer needed for a quorum.
    pub departed: BTreeSet<CoordinatorId>,
}

/// The leader's answer to a read or a write.
#[derive(Serialize, Deserialize)]
pub(crate) struct Served {
    /// A coordinator that has applied the log up to here has the write, and every one before it.
    index: u64,
    outcome: Option<Outcome>,
}

#[derive(Clone)]
pub struct CatalogNode {
    pub(crate) raft: Raft,
    pub(crate) network: Network,
    pub(crate) seed: Arc<Seed>,
    store: Store,
    published: watch::Sender<Arc<Catalog>>,
}

impl CatalogNode {
    /// Returns with the catalog that this coordinator last applied, without waiting for a quorum.
    pub async fn start(config: CatalogConfig) -> anyhow::Result<Self> {
        let CatalogConfig { id, peers, joins, directory, identity } = config;
        ensure!(peers.contains_key(&id), "coordinator {id} is not among its own peers");
        let is_possible = |id: &CoordinatorId| (1..=MAX_COORDINATOR_ID).contains(&id.0);
        ensure!(peers.keys().all(is_possible), "a coordinator's id must be between 1 and {MAX_COORDINATOR_ID}");
        let offered = peers.keys().map(|id| id.0).filter(|_| !joins).collect();
        let (store, members) = Store::open(&directory, id.0, &offered).await?;
        let machine = Machine::load(store.clone()).await.context("cannot read the catalog's snapshot")?;
        let seed = Seed::in_directory(&directory)?;
        let published = machine.published();
        let network = Network::new(peers, members.iter().copied().collect(), identity, published.subscribe())?;
        let raft = Raft::new(id.0, Arc::new(raft_config()), network.clone(), store.clone(), machine).await?;
        if !members.is_empty() && !raft.is_initialized().await? {
            // Every member writes the same first entry, so none has to go first.
            raft.initialize(members.clone()).await?;
        }
        if members.first() == Some(&id.0) {
            tokio::spawn(campaign_early(raft.clone()));
        }
        Ok(CatalogNode { raft, network, seed, store, published })
    }

    pub async fn shutdown(&self) {
        if let Err(error) = self.raft.shutdown().await {
            tracing::warn!(%error, "Raft did not stop cleanly");
        }
        if let Err(error) = self.store.close().await {
            tracing::warn!(%error, "the catalog's file did not close cleanly");
        }
    }

    /// The catalog as this coordinator last applied it, which may lag the leader's.
    pub fn current(&self) -> Arc<Catalog> {
        self.published.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Arc<Catalog>> {
        self.published.subscribe()
    }

    /// A catalog with every write that any coordinator finished before this call.
    pub async fn refresh(&self) -> SqlResult<Arc<Catalog>> {
        self.submit(None).await?;
        Ok(self.current())
    }

    /// If `is_default`, finds the default co-location that is like this. Otherwise, or if there is none, makes one.
    pub async fn colocation(
        &self,
        database: DatabaseId,
        key_family: &str,
        layout: Layout,
        shard_count: u32,
        is_default: bool,
    ) -> SqlResult<ColocationId> {
        match self
            .write(Command::Colocate { database, key_family: key_family.into(), layout, shard_count, is_default })
            .await??
        {
            Applied::Colocated(id) => Ok(id),
            other => Err(mismatched(other)),
        }
    }

    pub async fn record_statistics(
        &self,
        database: DatabaseId,
        tables: Vec<(TableId, TableStatistics)>,
    ) -> SqlResult<()> {
        self.write(Command::RecordStatistics { database, tables }).await??;
        Ok(())
    }

    pub async fn record_seals(
        &self,
        database: DatabaseId,
        seals: Vec<(TableId, ShardId, Option<Seal>)>,
    ) -> SqlResult<()> {
        self.write(Command::RecordSeals { database, seals }).await??;
        Ok(())
    }

    pub async fn reserve_shard(&self) -> SqlResult<ShardId> {
        match self.write(Command::ReserveShard).await?? {
            Applied::Reserved(id) => Ok(id),
            other => Err(mismatched(other)),
        }
    }

    /// Records a schema change as pending, or returns the other one that is. After an error it may yet be recorded.
    pub async fn propose(
        &self,
        prepared_name: &str,
        changes: Vec<Change>,
    ) -> SqlResult<Result<SchemaVersion, PendingChange>> {
        match self.write(Command::Propose { prepared_name: prepared_name.into(), changes }).await? {
            Ok(Applied::Proposed(version)) => Ok(Ok(version)),
            Err(Rejected::Pending(other)) => Ok(Err(other)),
            Err(rejected) => Err(rejected.into()),
            other => Err(mismatched(other)),
        }
    }

    /// Ends the pending change that leads to `version`. Does nothing if it has ended already.
    pub async fn settle(&self, version: SchemaVersion, committed: bool) -> SqlResult<()> {
        self.write(Command::Settle { version, committed }).await??;
        Ok(())
    }

    pub fn status(&self) -> RaftStatus {
        let (receiver, catalog) = (self.raft.metrics(), self.current());
        let metrics = receiver.borrow_watched();
        let (own, membership) = (CoordinatorId(metrics.id), metrics.membership_config.membership());
        let address = |id| if id == own { self.network.flagged_address(id) } else { self.network.address(id) };
        let members = membership.nodes().map(|(&id, _)| CoordinatorId(id));
        let former = catalog.roster.former_coordinators.keys().copied();
        let is_gone = |id: &CoordinatorId| metrics.committed_membership_config.get_node(&id.0).is_none();
        RaftStatus {
            id: own,
            leader: metrics.current_leader.map(CoordinatorId),
            term: metrics.current_term,
            applied: metrics.last_applied.map_or(0, |entry| entry.index),
            members: members.map(|id| (id, address(id).unwrap_or_default())).collect(),
            voters: metrics.committed_membership_config.voter_ids().map(CoordinatorId).collect(),
            departed: former.filter(is_gone).collect(),
        }
    }

    /// The way to each other coordinator's services.
    pub fn peers(&self, patience: Duration) -> BTreeMap<CoordinatorId, Channel> {
        let others = self.status().members.into_iter().filter(|(id, _)| id.0 != *self.raft.node_id());
        others.filter_map(|(id, address)| Some((id, self.network.channel(&address, patience).ok()?))).collect()
    }

    /// Each coordinator's id, address and own status: `None` if it does not answer within a second.
    pub async fn member_statuses(&self) -> Vec<(CoordinatorId, String, Option<RaftStatus>)> {
        let ask = |(id, address): (CoordinatorId, String)| async move {
            if id.0 == *self.raft.node_id() {
                return (id, address, Some(self.status()));
            }
            let answer = timeout(STATUS_TIMEOUT, self.network.call(id.0, Message::Status)).await;
            (id, address, answer.ok().and_then(Result::ok))
        };
        futures::future::join_all(self.status().members.into_iter().map(ask)).await
    }

    pub(crate) async fn write(&self, command: Command) -> SqlResult<Outcome> {
        let outcome = self.submit(Some(Request { id: rand::random(), command })).await?;
        outcome.ok_or_else(|| mismatched("nothing"))
    }

    /// Has the leader serve a write, or with `None` a read, and waits until this coordinator has caught up with it.
    async fn submit(&self, request: Option<Request>) -> SqlResult<Option<Outcome>> {
        let mut cause = "no quorum of coordinators answered".to_owned();
        let attempts = async {
            loop {
                match self.attempt(request.clone()).await {
                    Ok(outcome) => return outcome,
                    Err(error) => cause = format!("no quorum of coordinators answered ({error})"),
                }
                sleep(RETRY_PAUSE).await;
            }
        };
        let outcome = timeout(PATIENCE, attempts).await;
        outcome.map_err(|_| SqlError::CatalogUnavailable(cause))
    }

    async fn attempt(&self, request: Option<Request>) -> anyhow::Result<Option<Outcome>> {
        let leader = self.raft.current_leader().await.context("there is no leader")?;
        let ask = async {
            if leader == *self.raft.node_id() {
                return self.serve(request).await;
            }
            let answer = self.network.call(leader, Message::Serve(request)).await;
            answer.map_err(|status| anyhow::anyhow!("coordinator {leader}: {}", status.message()))
        };
        let wait = self.raft.wait(None);
        // A leader that is cut off never answers.
        let served = tokio::select! {
            served = ask => served?,
            changed = wait.metrics(|now| now.current_leader != Some(leader), "another leader") => {
                changed?;
                anyhow::bail!("the leader changed");
            }
        };
        wait.applied_index_at_least(Some(served.index), "the leader's position").await?;
        Ok(served.outcome)
    }

    /// Fails unless this coordinator is the leader.
    pub(crate) async fn serve(&self, request: Option<Request>) -> anyhow::Result<Served> {
        self.plant_seed().await?;
        Ok(match request {
            Some(request) => {
                let written = self.raft.client_write(request).await?;
                Served { index: written.log_id.index, outcome: written.data }
            }
            None => {
                Served { index: self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await?.index(), outcome: None }
            }
        })
    }
}

/// A follower stands for election after 1.5 to 2 seconds of silence: the leader's lease and then the timeout.
fn raft_config() -> openraft::Config {
    openraft::Config {
        cluster_name: "howdah".into(),
        heartbeat_interval: 150,
        election_timeout_min: 500,
        election_timeout_max: 1000,
        enable_pre_vote: Some(true),
        install_snapshot_timeout: SNAPSHOT_TIMEOUT.as_millis() as u64,
        snapshot_policy: SnapshotPolicy::LogsSinceLast(500),
        max_in_snapshot_log_to_keep: 100,
        // A coordinator that comes back with an empty directory is sent the catalog again.
        allow_log_reversion: Some(true),
        ..Default::default()
    }
}

/// Coordinators that start together miss each other's first requests for votes. Asking again early saves a timeout,
/// and the pre-vote keeps it from unseating a leader.
async fn campaign_early(raft: Raft) {
    for _ in 0..EARLY_CAMPAIGNS {
        sleep(EARLY_CAMPAIGN_PAUSE).await;
        if raft.current_leader().await.is_some() || raft.trigger().elect(true).await.is_err() {
            return;
        }
    }
}

fn mismatched(answer: impl std::fmt::Debug) -> SqlError {
    SqlError::raised(SqlState::INTERNAL_ERROR, format!("the catalog answered a command with {answer:?}"))
}
