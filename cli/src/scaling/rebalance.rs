//! `howdah rebalance`: shows a plan, and then carries out that very plan.

use super::{PaceArguments, progress};
use crate::cluster::Cluster;
use crate::status::table;
use howdah_client::scaling::{Move, Plan, Share, Strategy, Wish};
use indicatif::HumanBytes;
use std::io::{IsTerminal, Write};
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    cluster: Cluster,
    /// Only show the plan
    #[arg(long, conflicts_with_all = ["yes", "detach"])]
    plan: bool,
    /// Do not ask before starting. Only a terminal is asked
    #[arg(long, short)]
    yes: bool,
    /// Return once the job has started
    #[arg(long)]
    detach: bool,
    /// What to even out
    #[arg(long, value_enum, default_value_t = By::SizeAndLoad)]
    by: By,
    /// How far a worker's share may fall short of another's [default: 0.1]
    #[arg(long, value_name = "FRACTION")]
    threshold: Option<f64>,
    /// Only empty the workers that are draining
    #[arg(long)]
    drain_only: bool,
    /// Move no more shards than this
    #[arg(long, value_name = "N")]
    max_moves: Option<u32>,
    #[command(flatten)]
    pace: PaceArguments,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum By {
    SizeAndLoad,
    Size,
    ShardCount,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let Arguments { cluster, threshold, drain_only, max_moves, .. } = arguments;
    let strategy = match arguments.by {
        By::SizeAndLoad => Strategy::SizeAndLoad,
        By::Size => Strategy::Size,
        By::ShardCount => Strategy::ShardCount,
    };
    let admin = cluster.connect().await?;
    let plan = admin.plan_rebalance(Wish { strategy: strategy.into(), threshold, drain_only, max_moves }).await?;
    writeln!(std::io::stdout(), "{}", describe(&plan))?;
    if arguments.plan || plan.moves.is_empty() || !arguments.yes && !is_confirmed()? {
        return Ok(ExitCode::SUCCESS);
    }
    if let Some(job) = admin.start_rebalance(plan.moves, arguments.pace.pace()).await? {
        writeln!(
            std::io::stdout(),
            "Started job {job}. It goes on until it is done, or until `howdah jobs stop {job}`."
        )?;
        if !arguments.detach {
            progress::watch(&admin, job).await?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn is_confirmed() -> std::io::Result<bool> {
    if !std::io::stdin().is_terminal() {
        return Ok(true);
    }
    eprint!("Move these shards? [y/N] ");
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}

fn describe(Plan { moves, shares }: &Plan) -> String {
    let size = |bytes| HumanBytes(bytes).to_string();
    let share = |it: &Share| [it.worker.clone(), size(it.bytes_before), size(it.bytes_after)];
    let shares = table(["WORKER", "NOW", "AFTERWARDS"], shares.iter().map(share));
    if moves.is_empty() {
        return format!("{shares}\n\nNothing has to move.");
    }
    let row =
        |it: &Move| [it.database.clone(), it.shard.to_string(), size(it.bytes), it.source.clone(), it.target.clone()];
    format!(
        "{}\n\n{shares}\n\nShards to move: {}, with {}.",
        table(["DATABASE", "SHARD", "SIZE", "FROM", "TO"], moves.iter().map(row)),
        moves.len(),
        size(moves.iter().map(|it| it.bytes).sum())
    )
}
