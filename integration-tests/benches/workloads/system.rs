//! A system under measurement, and the tables that the benchmark has made in it.

use crate::memory;
use crate::workload::Workload;
use howdah_common::process::Pid;
use howdah_common::quote;
use howdah_integration_tests::{Cluster, PlainPostgres, Psql, url_of_database};
use std::time::{Duration, Instant};
use url::Url;

pub const HOWDAH: &str = "Howdah";
pub const POSTGRES: &str = "PostgreSQL";
pub const PEER: &str = "peer";

const LONGEST_SCRIPT: Duration = Duration::from_secs(6 * 3600);
const CAN_DISTRIBUTE: &str = "SELECT count(*) > 0 FROM pg_proc WHERE proname = 'create_distributed_table'";
const NODES: &str = "SELECT nodename, nodeport FROM pg_dist_node";

pub struct System<'a> {
    pub name: &'static str,
    pub url: String,
    processes: Box<dyn Fn() -> Vec<Pid> + 'a>,
    pub distributes: bool,
    tables: Vec<String>,
    own_database: Option<OwnDatabase>,
}

struct OwnDatabase {
    name: String,
    made_through: String,
}

impl<'a> System<'a> {
    pub fn howdah(cluster: &'a Cluster) -> Self {
        System::new(HOWDAH, cluster.url(), true, || cluster.pids())
    }

    pub fn plain(server: &'a PlainPostgres) -> Self {
        System::new(POSTGRES, server.url(), false, || server.pids())
    }

    pub async fn peer(given: &Url, new_database: bool) -> anyhow::Result<Self> {
        let mut peer = System::new(PEER, given.as_str(), false, Vec::new);
        if new_database {
            let name = format!("howdah_bench_{:08x}", rand::random::<u32>());
            match peer.run(&format!("CREATE DATABASE {name}")).await {
                Ok(_) => {
                    peer.url = url_of_database(given.as_str(), &name);
                    peer.own_database = Some(OwnDatabase { name, made_through: given.to_string() });
                }
                Err(error) => eprintln!("using the peer's own database, as no other can be made: {error}"),
            }
        }
        peer.distributes = peer.run(CAN_DISTRIBUTE).await?.trim() == "t";
        let nodes = if peer.distributes {
            peer.run(NODES).await.unwrap_or_default()
        } else {
            eprintln!("the peer has no create_distributed_table, so its tables stay as they are made");
            String::new()
        };
        let mut servers = vec![(given.host_str().unwrap_or_default(), given.port().unwrap_or(5432))];
        servers.extend(
            nodes.lines().filter_map(|line| line.split_once('|').and_then(|(h, p)| Some((h, p.parse().ok()?)))),
        );
        if let Some(roots) = memory::local_servers(&servers) {
            peer.processes = Box::new(move || memory::with_descendants(&roots));
        }
        Ok(peer)
    }

    fn new(name: &'static str, url: &str, distributes: bool, processes: impl Fn() -> Vec<Pid> + 'a) -> Self {
        let processes = Box::new(processes);
        System { name, url: url.to_owned(), processes, distributes, tables: Vec::new(), own_database: None }
    }

    /// Bytes in use now, if the system's processes are on this machine and ours to see.
    pub fn memory(&self) -> Option<u64> {
        memory::proportional_size(&(self.processes)())
    }

    /// Runs each named script in the workload's new tables, and returns their times. Fails, and changes nothing, if a
    /// table's name is taken.
    pub async fn load(&mut self, workload: &Workload, scripts: &[(&str, String)]) -> anyhow::Result<Vec<Duration>> {
        let tables = workload.tables()?;
        self.run(&format!("BEGIN;\n{}\nCOMMIT;", workload.read("schema.sql")?)).await?;
        self.tables = tables;
        if self.distributes {
            self.run(&workload.read("distribute.sql")?).await?;
        }
        let mut times = Vec::new();
        for (_, script) in scripts {
            let started = Instant::now();
            self.run(script).await?;
            times.push(started.elapsed());
        }
        self.run(&format!("VACUUM {}", self.table_list())).await?;
        Ok(times)
    }

    pub async fn unload(&mut self) -> anyhow::Result<()> {
        if !self.tables.is_empty() {
            self.run(&format!("DROP TABLE {}", self.table_list())).await?;
            self.tables.clear();
        }
        Ok(())
    }

    /// Removes all that the benchmark has made.
    pub async fn leave(&mut self) -> anyhow::Result<()> {
        match self.own_database.take() {
            Some(own) => {
                Psql::try_output(&own.made_through, format!("DROP DATABASE {} (FORCE)", own.name)).await.map(drop)
            }
            None => self.unload().await,
        }
    }

    fn table_list(&self) -> String {
        self.tables.iter().map(|table| quote::identifier(table)).collect::<Vec<_>>().join(", ")
    }

    pub async fn run(&self, script: &str) -> anyhow::Result<String> {
        Psql::run_within(&self.url, script, LONGEST_SCRIPT).await.into_output()
    }
}
