//! Shows how a job goes: as bars on a terminal, and otherwise as a line for each shard that is done.

use howdah_client::Admin;
use howdah_client::scaling::{Job, State, Transfer};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::time::Duration;

const INTERVAL: Duration = Duration::from_millis(250);
const WHOLE: &str = "{prefix:28} [{bar:30}] {pos}/{len} shards, {elapsed}";
const PART: &str = "  {prefix:26} [{bar:30}] {bytes:>10} {wide_msg}";

#[derive(Default)]
struct Display {
    bars: MultiProgress,
    whole: Option<ProgressBar>,
    /// By their places in the job.
    running: BTreeMap<usize, ProgressBar>,
    reported: BTreeSet<usize>,
}

/// Fails unless all of the job is done.
pub async fn watch(admin: &Admin, job: u64) -> anyhow::Result<()> {
    Ok(follow(admin, admin.await_job(job), Some(job), |_| true).await?)
}

/// For a call that starts a job of its own and waits for it.
pub async fn accompany<T>(admin: &Admin, call: impl Future<Output = howdah_client::Result<T>>) -> anyhow::Result<T> {
    let latest = admin.jobs(None).await?.last().map(|job| job.id);
    Ok(follow(admin, call, None, |job| Some(job.id) > latest).await?)
}

async fn follow<T>(
    admin: &Admin,
    work: impl Future<Output = T>,
    mut id: Option<u64>,
    is_own: impl Fn(&Job) -> bool,
) -> T {
    let (mut work, mut display) = (pin!(work), Display::default());
    loop {
        let outcome = tokio::time::timeout(INTERVAL, &mut work).await;
        if let Some(job) = admin.jobs(id).await.into_iter().flatten().find(&is_own) {
            id = Some(job.id);
            display.show(&job);
        }
        if let Ok(outcome) = outcome {
            display.whole.iter().for_each(ProgressBar::abandon);
            return outcome;
        }
    }
}

pub fn describe(transfer: &Transfer) -> String {
    let subject = transfer.shard.map_or("a table".into(), |shard| format!("shard {shard}"));
    format!("{} {subject} to {}", transfer.action, transfer.targets.join(", "))
}

impl Display {
    fn show(&mut self, job: &Job) {
        let Display { bars, whole, running, reported } = self;
        let whole = whole.get_or_insert_with(|| bar(bars, WHOLE, format!("job {} ({})", job.id, job.purpose)));
        for (place, transfer) in job.transfers.iter().enumerate() {
            if transfer.state() == State::Running {
                let part = running.entry(place).or_insert_with(|| bar(bars, PART, describe(transfer)));
                // The total is a size on disk, which the rows' text may exceed.
                part.set_length(transfer.total_bytes.max(transfer.copied_bytes).max(1));
                part.set_position(transfer.copied_bytes);
                part.set_message(transfer.problem.clone().unwrap_or_else(|| transfer.stage.clone()));
            } else if let Some(part) = running.remove(&place) {
                bars.remove(&part);
            }
            if transfer.state() == State::Done && reported.insert(place) && bars.is_hidden() {
                eprintln!("{}/{}: {}", reported.len(), job.transfers.len(), describe(transfer));
            }
        }
        whole.set_length(job.transfers.len() as u64);
        whole.set_position(reported.len() as u64);
    }
}

fn bar(bars: &MultiProgress, template: &str, name: String) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are valid").progress_chars("=> ");
    bars.add(ProgressBar::new(1).with_style(style).with_prefix(name))
}
