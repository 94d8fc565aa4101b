//! `howdah shards`: lists, moves and splits single shards, and makes them from a table.

use super::progress::accompany;
use crate::cluster::Database;
use crate::status::table;
use howdah_client::admin::{Shard, Sharding};
use indicatif::HumanBytes;
use std::io::Write;
use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the shards, with the ids that the other commands take
    List {
        #[arg(long)]
        table: Option<String>,
        #[command(flatten)]
        database: Database,
    },
    /// Move a shard, with those of its co-located tables
    Move(Placement),
    /// Keep a replica of a shard on another worker
    Copy(Placement),
    /// Split a shard of a hash-distributed table
    Split {
        shard: u64,
        /// The highest hash of each new shard but the last
        #[arg(long, required = true, value_name = "HASH,…", value_delimiter = ',', allow_hyphen_values = true)]
        at: Vec<i32>,
        /// The worker of each new shard
        #[arg(long, required = true, value_name = "WORKER,…", value_delimiter = ',')]
        to: Vec<String>,
        #[command(flatten)]
        database: Database,
    },
    /// Give one tenant a shard of its own, and print its id
    Isolate {
        table: String,
        /// The tenant's value of the distribution column
        #[arg(allow_negative_numbers = true)]
        key: String,
        #[command(flatten)]
        database: Database,
    },
    /// Distribute a table while it is being read and written
    Distribute {
        table: String,
        column: String,
        #[arg(long, value_name = "N", conflicts_with = "colocate_with")]
        shard_count: Option<u32>,
        #[arg(long, value_name = "TABLE")]
        colocate_with: Option<String>,
        #[command(flatten)]
        database: Database,
    },
}

#[derive(clap::Args)]
pub struct Placement {
    shard: u64,
    /// The worker's name, its address or its group's number
    #[arg(long, value_name = "WORKER")]
    to: String,
    #[command(flatten)]
    database: Database,
}

pub async fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::List { table: name, database } => {
            let shards = database.connect().await?.shards(name.as_deref()).await?;
            let size = |shard: &Shard| shard.size_bytes.map(|bytes| HumanBytes(bytes).to_string()).unwrap_or_default();
            let rows = shards.iter().map(|it| [it.table.clone(), it.id.to_string(), it.worker.clone(), size(it)]);
            writeln!(std::io::stdout(), "{}", table(["TABLE", "SHARD", "WORKER", "SIZE"], rows))?;
        }
        Command::Move(Placement { shard, to, database }) => {
            let admin = database.connect().await?;
            accompany(&admin, admin.move_shard(shard, &to)).await?;
        }
        Command::Copy(Placement { shard, to, database }) => {
            let admin = database.connect().await?;
            accompany(&admin, admin.copy_shard(shard, &to)).await?;
        }
        Command::Split { shard, at, to, database } => {
            let admin = database.connect().await?;
            accompany(&admin, admin.split_shard(shard, at, to)).await?;
        }
        Command::Isolate { table, key, database } => {
            let admin = database.connect().await?;
            writeln!(std::io::stdout(), "{}", accompany(&admin, admin.isolate_tenant(&table, &key)).await?)?;
        }
        Command::Distribute { table, column, shard_count, colocate_with, database } => {
            let admin = database.connect().await?;
            let sharding = shard_count.map(Sharding::Count).or(colocate_with.as_deref().map(Sharding::ColocatedWith));
            accompany(&admin, admin.distribute_table_concurrently(&table, &column, sharding.unwrap_or_default()))
                .await?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
