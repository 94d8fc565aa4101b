//! `howdah jobs`: the moves, splits and copies of shards that the cluster is running or has run.

use super::progress;
use crate::cluster::Cluster;
use crate::status::table;
use howdah_client::scaling::{Job, State};
use indicatif::HumanDuration;
use std::io::Write;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    cluster: Cluster,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show a job's progress until it ends. Fails unless all of it was done
    Watch(Chosen),
    /// Stop a job. What has been moved stays where it is
    Stop(Chosen),
}

#[derive(clap::Args)]
struct Chosen {
    job: u64,
    #[command(flatten)]
    cluster: Cluster,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    match arguments.command {
        Some(Command::Watch(Chosen { job, cluster })) => progress::watch(&cluster.connect().await?, job).await?,
        Some(Command::Stop(Chosen { job, cluster })) => cluster.connect().await?.stop_job(job).await?,
        None => {
            let jobs = arguments.cluster.connect().await?.jobs(None).await?;
            let header = ["JOB", "PURPOSE", "STATE", "DONE", "STARTED", "PROBLEM"];
            writeln!(std::io::stdout(), "{}", table(header, jobs.iter().map(row)))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn row(job: &Job) -> [String; 6] {
    let done = job.transfers.iter().filter(|transfer| transfer.state() == State::Done).count();
    let age = (SystemTime::UNIX_EPOCH + Duration::from_micros(job.started)).elapsed().unwrap_or_default();
    let problem =
        job.transfers.iter().find_map(|it| Some(format!("{}: {}", progress::describe(it), it.problem.as_ref()?)));
    [
        job.id.to_string(),
        job.purpose.clone(),
        format!("{:?}", job.state()).to_lowercase(),
        format!("{done}/{}", job.transfers.len()),
        format!("{} ago", HumanDuration(age)),
        problem.unwrap_or_default(),
    ]
}
