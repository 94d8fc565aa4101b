//! Tells each worker which replicas are still wanted, so that it can drop the rest.

use super::ends::Ends;
use crate::Coordinator;
use futures::future::join_all;
use howdah_common::catalog::Catalog;
use howdah_common::ids::GroupId;
use howdah_proto::sync::Wanted;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, sleep};

const POLL: Duration = Duration::from_millis(250);
/// A call that was under way when its replica was given up may leave something behind afterwards.
const SECOND_LOOK: Duration = Duration::from_secs(2);
const WHILE_SYNCING: Duration = Duration::from_secs(10);
const WHILE_IDLE: Duration = Duration::from_secs(300);
/// A source keeps its log this long for a target that does not answer.
const SILENCE: Duration = Duration::from_secs(60);

/// What a worker was last told, and when it is to be told again.
struct Told {
    wanted: Wanted,
    /// A promoted standby or a restarted worker may have missed it.
    era: u64,
    due: Instant,
}

pub async fn run(coordinator: Arc<Coordinator>) {
    let (mut told, mut silent_since) = (HashMap::<GroupId, Told>::new(), HashMap::<GroupId, Instant>::new());
    loop {
        let catalog = coordinator.catalog.current();
        let is_lost = |group| silent_since.get(&group).is_some_and(|since| since.elapsed() > SILENCE);
        let is_news = |group, wanted: &Wanted| {
            told.get(&group).is_none_or(|told| (&told.wanted, told.era) != (wanted, catalog.era))
        };
        let is_due = |group| told.get(&group).is_some_and(|told| told.due <= Instant::now());
        let calls = wanted(&catalog, is_lost).into_iter().filter(|(group, it)| is_news(*group, it) || is_due(*group));
        let tell = |(group, wanted): (GroupId, Wanted)| {
            let (is_news, client) = (is_news(group, &wanted), coordinator.sync_client(group));
            async move {
                let reply = async { anyhow::Ok(client?.tidy(wanted.clone()).await?.into_inner()) }.await;
                (group, wanted, is_news, reply.ok())
            }
        };
        for (group, wanted, is_news, reply) in join_all(calls.map(tell)).await {
            match reply {
                Some(_) => drop(silent_since.remove(&group)),
                None => drop(silent_since.entry(group).or_insert_with(Instant::now)),
            }
            let rest = match reply.is_some_and(|reply| reply.is_clean) {
                false => SECOND_LOOK / 2,
                true if is_news => SECOND_LOOK,
                true if wanted.replicas.is_empty() => WHILE_IDLE,
                true => WHILE_SYNCING,
            };
            told.insert(group, Told { wanted, era: catalog.era, due: Instant::now() + rest });
        }
        sleep(POLL).await;
    }
}

fn wanted(catalog: &Catalog, is_lost: impl Fn(GroupId) -> bool) -> BTreeMap<GroupId, Wanted> {
    let nothing = |group| (group, Wanted { replicas: Vec::new(), horizon: catalog.jobs.last_copy.0 });
    let mut all: BTreeMap<_, _> = catalog.serving_groups().map(nothing).collect();
    // Those that have yet to begin count too, in case a newer leader has begun them.
    let transfers = catalog.jobs.pending().chain(&catalog.jobs.replicas);
    for ends in transfers.filter_map(|transfer| Ends::of(transfer, catalog)) {
        for target in &ends.targets {
            for group in [Some(target.group), (!is_lost(target.group)).then_some(ends.source)].into_iter().flatten() {
                all.entry(group).and_modify(|wanted| wanted.replicas.push(target.replica.id));
            }
        }
    }
    all
}
