//! `howdah distribution`: the SQL that distributes a database's tables again, which `pg_dump` leaves out.

use crate::cluster::Database;
use std::io::Write;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    database: Database,
    /// Print only the calls that can come before the rows are loaded, or only those that must follow the indexes
    #[arg(long, value_parser = ["tables", "indexes"])]
    section: Option<String>,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let calls = arguments.database.connect().await?.distribution().await?;
    for call in calls.iter().filter(|call| arguments.section.as_ref().is_none_or(|section| *section == call.section)) {
        writeln!(std::io::stdout(), "{}", call.sql)?;
    }
    Ok(ExitCode::SUCCESS)
}
