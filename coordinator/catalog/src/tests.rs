//! Whole coordinators' catalogs talking over loopback.

use crate::{CatalogConfig, CatalogNode};
use howdah_common::catalog::{Change, Distribution};
use howdah_common::error::SqlError;
use howdah_common::ids::{CoordinatorId, DatabaseId, GroupId, SchemaVersion, TableId};
use howdah_common::layout::Layout;
use howdah_common::roster::Standing;
use howdah_common::tls::{Authority, NodeIdentity};
use howdah_proto::cluster::cluster_client::ClusterClient;
use howdah_proto::cluster::{RegisterRequest, Registration};
use std::collections::BTreeMap;
use std::time::Duration;
use tempfile::TempDir;
use tokio::net::TcpListener;
use tonic::transport::server::TcpIncoming;
use tonic::{Code, Status};

const DATABASE: DatabaseId = DatabaseId(5);
const WAIT: Option<Duration> = Some(Duration::from_secs(20));

struct Cluster {
    directory: TempDir,
    identity: NodeIdentity,
    /// Bound for the whole test, so that a stopped node's port goes to nobody else.
    listeners: BTreeMap<u64, std::net::TcpListener>,
    running: BTreeMap<u64, (CatalogNode, tokio::sync::oneshot::Sender<()>)>,
}

impl Cluster {
    async fn of(size: u64) -> Self {
        let directory = TempDir::new().unwrap();
        let tls = directory.path().join("tls");
        Authority::load_or_create(directory.path()).unwrap();
        Authority::load_or_create(directory.path()).unwrap().issue(&tls, "test", &["127.0.0.1"]).unwrap();
        let identity = NodeIdentity::load(&tls).unwrap();
        let mut cluster = Cluster { directory, identity, listeners: listeners(size), running: BTreeMap::new() };
        for id in 1..=size {
            cluster.start(id).await;
        }
        cluster
    }

    fn address(&self, id: u64) -> String {
        self.listeners[&id].local_addr().unwrap().to_string()
    }

    async fn start(&mut self, id: u64) {
        let config = CatalogConfig {
            id: CoordinatorId(id),
            peers: self.listeners.keys().map(|&id| (CoordinatorId(id), self.address(id))).collect(),
            joins: false,
            directory: self.directory.path().join(id.to_string()),
            identity: self.identity.clone(),
        };
        let node = CatalogNode::start(config).await.unwrap();
        let incoming = TcpIncoming::from(TcpListener::from_std(self.listeners[&id].try_clone().unwrap()).unwrap());
        let (stop, stopped) = tokio::sync::oneshot::channel();
        let server = self.identity.server().unwrap().add_routes(node.routes());
        tokio::spawn(server.serve_with_incoming_shutdown(incoming.with_nodelay(Some(true)), async {
            stopped.await.ok();
        }));
        self.running.insert(id, (node, stop));
    }

    async fn stop(&mut self, id: u64) {
        self.running.remove(&id).unwrap().0.shutdown().await;
    }

    fn node(&self, id: u64) -> &CatalogNode {
        &self.running[&id].0
    }

    /// The leader and the two others.
    async fn roles(&self) -> [u64; 3] {
        let node = &self.running.values().next().unwrap().0;
        node.refresh().await.unwrap();
        let leader = node.status().leader.unwrap().0;
        [leader, leader % 3 + 1, (leader + 1) % 3 + 1]
    }

    async fn register(&self, through: u64, group: u32) -> Result<Registration, Status> {
        let mut client = ClusterClient::new(self.identity.endpoint(&self.address(through)).unwrap().connect_lazy());
        let request = RegisterRequest {
            group,
            name: format!("worker-{group}"),
            address: "unused:1".into(),
            ..Default::default()
        };
        Ok(client.register(request).await?.into_inner())
    }

    async fn add_table(&self, through: u64, table: u32) {
        let (node, table) = (self.node(through), TableId(table));
        let change = Change::Distribute { database: DATABASE, table, distribution: Distribution::Reference };
        let version = node.propose(&format!("add {table}"), vec![change]).await.unwrap().unwrap();
        node.settle(version, true).await.unwrap();
        assert!(node.current().database(DATABASE).tables.contains_key(&table));
    }
}

fn listeners(size: u64) -> BTreeMap<u64, std::net::TcpListener> {
    let bind = |id| {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        (id, listener)
    };
    (1..=size).map(bind).collect()
}

#[tokio::test]
async fn a_single_coordinator_registers_workers_and_survives_a_restart() {
    let mut cluster = Cluster::of(1).await;
    let first = cluster.register(1, 1).await.unwrap();
    assert_eq!((first.era, first.schema_version, first.cluster_key.len()), (1, 0, 64));
    cluster.node(1).propose("pending", vec![]).await.unwrap().unwrap();
    cluster.stop(1).await;
    cluster.start(1).await;
    assert_eq!(cluster.register(1, 1).await.unwrap(), Registration { era: 2, schema_version: 1, ..first });
    assert_eq!(cluster.register(1, 0).await.unwrap_err().code(), Code::FailedPrecondition);
    // A worker that comes after a schema change has yet to get the schema.
    cluster.register(1, 2).await.unwrap();
    assert!(matches!(cluster.node(1).current().roster.standings.get(&GroupId(2)), Some(Standing::Joining(_))));
    assert_eq!(cluster.node(1).propose("other", vec![]).await.unwrap().unwrap_err().prepared_name, "pending");
    assert_eq!(
        cluster.node(1).colocation(DATABASE, "integer_ops", Layout::Hash, 0, true).await.unwrap_err().code(),
        "22023"
    );
}

#[tokio::test]
async fn any_coordinator_writes_and_outlives_the_leader() {
    let mut cluster = Cluster::of(3).await;
    let [leader, second, third] = cluster.roles().await;
    let mut changes = cluster.node(third).watch();
    cluster.register(second, 1).await.unwrap();
    changes.changed().await.unwrap();
    let colocation = cluster.node(second).colocation(DATABASE, "integer_ops", Layout::Hash, 8, true).await.unwrap();
    assert_eq!(
        cluster.node(third).refresh().await.unwrap().database(DATABASE).colocations[&colocation].shards.len(),
        8
    );

    cluster.stop(leader).await;
    cluster.add_table(second, 1).await;
    assert_eq!(cluster.node(third).refresh().await.unwrap().schema_version, SchemaVersion(1));
    for (id, _, status) in cluster.node(third).member_statuses().await {
        assert_eq!(status.map(|status| status.id), (id.0 != leader).then_some(id));
    }
}

#[tokio::test]
async fn a_restart_on_other_ports_serves_the_catalog_before_there_is_a_quorum() {
    let mut cluster = Cluster::of(3).await;
    cluster.add_table(2, 1).await;
    let before = cluster.node(2).current();
    for id in 1..=3 {
        cluster.stop(id).await;
    }
    cluster.listeners = listeners(3);
    cluster.start(2).await;
    assert_eq!(cluster.node(2).current(), before);
    assert!(matches!(cluster.node(2).refresh().await, Err(SqlError::CatalogUnavailable(_))));
    cluster.start(3).await;
    cluster.add_table(3, 2).await;
    assert_eq!(cluster.node(2).refresh().await.unwrap().database(DATABASE).tables.len(), 2);
}

#[tokio::test]
async fn a_coordinator_catches_up_from_a_snapshot() {
    let mut cluster = Cluster::of(3).await;
    let [leader, other, absent] = cluster.roles().await;
    cluster.stop(absent).await;
    for table in 1..=5 {
        cluster.add_table(leader, table).await;
    }
    let expected = cluster.node(other).refresh().await.unwrap();
    for raft in [leader, other].map(|id| &cluster.node(id).raft) {
        raft.trigger().snapshot().await.unwrap();
        let last = raft.wait(WAIT).metrics(|now| now.snapshot.is_some(), "a snapshot").await.unwrap().snapshot;
        raft.trigger().purge_log(last.unwrap().index).await.unwrap();
        raft.wait(WAIT).purged(last, "the purge").await.unwrap();
    }
    cluster.start(absent).await;
    assert_eq!(cluster.node(absent).refresh().await.unwrap(), expected);
    cluster.node(absent).raft.wait(WAIT).metrics(|now| now.snapshot.is_some(), "the leader's snapshot").await.unwrap();

    cluster.stop(absent).await;
    cluster.start(absent).await;
    assert_eq!(cluster.node(absent).current(), expected);

    cluster.stop(absent).await;
    std::fs::remove_dir_all(cluster.directory.path().join(absent.to_string())).unwrap();
    cluster.start(absent).await;
    assert_eq!(cluster.node(absent).refresh().await.unwrap(), expected);
}

#[tokio::test]
async fn a_message_for_another_coordinator_is_not_answered() {
    let cluster = Cluster::of(1).await;
    let refusal = async |ids: &[u64], recipient| {
        let peers = ids.iter().map(|&id| (CoordinatorId(id), cluster.address(1))).collect();
        let network =
            crate::network::Network::new(peers, ids.into(), cluster.identity.clone(), cluster.node(1).watch()).unwrap();
        network.call::<crate::RaftStatus>(recipient, crate::network::Message::Status).await.unwrap_err()
    };
    assert_eq!(refusal(&[2], 2).await.message(), "coordinator 1 listens at the address given for coordinator 2");
    assert_eq!(refusal(&[1, 2, 3], 1).await.message(), "coordinator 1 was first started with peers [1], not [1, 2, 3]");
}
