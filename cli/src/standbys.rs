//! `howdah switchover` and `howdah remove-standby`.

use crate::cluster::Cluster;
use std::io::Write;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Switchover {
    /// The standby to promote. A primary's name stands for the best of its standbys
    worker: String,
    /// If the primary is down, promote the standby even if it may lack acknowledged commits
    #[arg(long)]
    accept_data_loss: bool,
    #[command(flatten)]
    cluster: Cluster,
}

#[derive(clap::Args)]
pub struct Removal {
    /// The standby's name
    standby: String,
    #[command(flatten)]
    cluster: Cluster,
}

pub async fn switch_over(Switchover { worker, accept_data_loss, cluster }: Switchover) -> anyhow::Result<ExitCode> {
    let admin = cluster.connect().await?;
    let switched = match accept_data_loss {
        true => admin.switchover_accepting_data_loss(&worker).await,
        false => admin.switchover(&worker).await,
    };
    let howdah_client::admin::Switched { group, old_primary, new_primary } = switched.map_err(with_hint)?;
    writeln!(std::io::stdout(), "{new_primary} is the primary of group {group}, in place of {old_primary}")?;
    Ok(ExitCode::SUCCESS)
}

pub async fn remove(Removal { standby, cluster }: Removal) -> anyhow::Result<ExitCode> {
    cluster.connect().await?.remove_standby(&standby).await.map_err(with_hint)?;
    writeln!(std::io::stdout(), "{standby} has been removed, and its directory can be deleted")?;
    Ok(ExitCode::SUCCESS)
}

fn with_hint(error: howdah_client::Error) -> anyhow::Error {
    match error.diagnostic().and_then(|diagnostic| diagnostic.hint.as_ref()) {
        Some(hint) => anyhow::anyhow!("{error}\nhint: {hint}"),
        None => error.into(),
    }
}
