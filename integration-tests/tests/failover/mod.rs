//! Standbys, failovers and switchovers. The tests ask who is the primary: on a busy machine that can change by itself.

mod fencing;
mod members;
mod replacement;

use howdah_integration_tests::{Cluster, ClusterOptions, Connection};

const SCHEMA: &str = "
    CREATE TABLE notes (id int PRIMARY KEY, body text); SELECT create_distributed_table('notes', 'id', shard_count => 2);
    CREATE TABLE diary (id serial PRIMARY KEY, body text)";

async fn start(workers: u32, coordinators: u32, flags: &[&str]) -> Cluster {
    let flags = flags.iter().map(|&flag| flag.into()).collect();
    let cluster = Cluster::start_with(ClusterOptions { workers, coordinators, flags, ..Default::default() }).await;
    cluster.connect().await.execute(SCHEMA).await;
    cluster
}

/// The home group's primary and its first standby, once that can be promoted.
async fn home(cluster: &Cluster) -> (String, String) {
    let mut home = cluster.await_standbys().await.remove(0);
    (home.name, home.standbys.remove(0).name)
}

async fn entries(session: &mut Connection) -> Vec<String> {
    session.execute("SELECT body FROM diary ORDER BY id").await.lines()
}

fn log_of(cluster: &Cluster, daemon: &str) -> String {
    std::fs::read_to_string(cluster.log(daemon)).expect("cannot read a log")
}
