//! Workloads that know what they may see.

mod append;
mod bank;
mod gather;
mod isolation;
mod migrations;
mod moves;
mod set;

pub use append::ListAppend;
pub use bank::{Bank, Business};
pub use gather::Gather;
pub use migrations::Migrations;
pub use moves::Moves;
pub use set::Set;

use crate::{Answer, Cluster, Connection};

/// Two for each of three workers.
const SHARDS: u32 = 6;

fn distribute(table: &str, key: &str) -> String {
    format!("SELECT create_distributed_table('{table}', '{key}', shard_count => {SHARDS})")
}

fn number(text: &str) -> u64 {
    text.parse().unwrap_or_else(|_| panic!("{text:?} is not a number"))
}

/// The rows of an answer that has two columns, the first a number.
fn pairs(answer: &Answer) -> impl Iterator<Item = (u64, &str)> {
    answer.rows.iter().map(|row| (number(row[0].as_deref().unwrap_or("NULL")), row[1].as_deref().unwrap_or("NULL")))
}

/// A connection straight to each primary's PostgreSQL.
async fn behind_each(cluster: &Cluster) -> Vec<Connection> {
    let mut connections = Vec::new();
    for worker in cluster.primaries().await {
        connections.push(cluster.connect_behind(&worker, "postgres").await.expect("cannot connect to PostgreSQL"));
    }
    connections
}

/// The names of a table's shards in one worker's PostgreSQL.
async fn shards_of(behind: &mut Connection, table: &str) -> Vec<String> {
    let sql = format!(
        "SELECT oid::regclass FROM pg_class
         WHERE relname = '{table}' AND starts_with(relnamespace::regnamespace::text, 'howdah_shard_')"
    );
    behind.execute(&sql).await.lines()
}
