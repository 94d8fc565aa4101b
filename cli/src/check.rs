//! `howdah check`: whether a database's shards, copies and global indexes are what they should be.

use crate::cluster::Database;
use howdah_client::admin::CheckReport;
use serde_json::json;
use std::io::Write;
use std::process::ExitCode;

/// 1 means that the check could not be made, and 2 that the arguments were wrong.
pub const FOUND_PROBLEMS: u8 = 3;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    database: Database,
    /// Check only this table
    #[arg(long)]
    table: Option<String>,
    /// Print JSON in place of text
    #[arg(long)]
    json: bool,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let report = arguments.database.connect().await?.check(arguments.table.as_deref()).await?;
    writeln!(
        std::io::stdout(),
        "{}",
        if arguments.json { format!("{:#}", as_json(&report)) } else { as_text(&report) }
    )?;
    Ok(if report.problems.is_empty() { ExitCode::SUCCESS } else { FOUND_PROBLEMS.into() })
}

fn as_json(report: &CheckReport) -> serde_json::Value {
    let problems = report.problems.iter().map(
        |problem| json!({ "table": problem.table, "kind": problem.kind, "worker": problem.worker, "detail": problem.detail }),
    );
    json!({ "tables": report.tables, "problems": Vec::from_iter(problems) })
}

fn as_text(report: &CheckReport) -> String {
    let lines = report.problems.iter().map(|problem| {
        let parts = [problem.table.as_ref(), problem.worker.as_ref(), Some(&problem.kind), Some(&problem.detail)];
        parts.into_iter().flatten().cloned().collect::<Vec<_>>().join(": ")
    });
    let summary = format!("Tables checked: {}. Problems found: {}.", report.tables.len(), report.problems.len());
    lines.chain([summary]).collect::<Vec<_>>().join("\n")
}
