//! How large and how busy each shard is.

use crate::Coordinator;
use crate::executor::{Call, Executor, Origin};
use howdah_common::catalog::Catalog;
use howdah_common::error::SqlResult;
use howdah_common::ids::{DatabaseId, GroupId, ShardId};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// A busy backend reports its counts once a second.
const SAMPLE_TIME: Duration = Duration::from_secs(2);
/// With fewer rows than this in a sample, load is no reason to move anything.
const NOTABLE_ROWS: u64 = 1000;

#[derive(Clone, Copy, Default)]
pub struct Weight {
    /// With indexes and large values.
    pub bytes: u64,
    /// Those read and written.
    pub rows: u64,
}

type Weights = BTreeMap<(DatabaseId, ShardId, GroupId), Weight>;
type Names = BTreeMap<DatabaseId, String>;

/// Also returns the names of the databases that have shards.
pub async fn measure(
    coordinator: &Arc<Coordinator>,
    catalog: &Catalog,
    with_load: bool,
) -> SqlResult<(Names, Weights)> {
    let mut names = coordinator.database_names().await?;
    names.retain(|&id, _| catalog.database(id).used_colocations().next().is_some());
    let mut weights = read(coordinator, &names).await?;
    if with_load && !weights.is_empty() {
        tokio::time::sleep(SAMPLE_TIME).await;
        let earlier = std::mem::replace(&mut weights, read(coordinator, &names).await?);
        for (shard, weight) in &mut weights {
            weight.rows = earlier.get(shard).map_or(0, |earlier| weight.rows.saturating_sub(earlier.rows));
        }
    }
    if !with_load || weights.values().map(|weight| weight.rows).sum::<u64>() < NOTABLE_ROWS {
        weights.values_mut().for_each(|weight| weight.rows = 0);
    }
    Ok((names, weights))
}

async fn read(coordinator: &Arc<Coordinator>, names: &Names) -> SqlResult<Weights> {
    let mut weights = Weights::new();
    for (&database, name) in names {
        let mut executor = Executor::own(coordinator.clone(), database, name);
        executor.begin_statement();
        executor.begin_regardless();
        let (groups, weigh) = (executor.groups(), Call::new(Origin::Planning, "SELECT * FROM howdah.weigh_shards()"));
        let replies = executor.call_each(groups.iter().map(|&group| (group, weigh.clone())).collect()).await?;
        for (group, reply) in groups.into_iter().zip(replies) {
            for row in reply.rows {
                let [shard, bytes, rows] =
                    [0, 1, 2].map(|at| row.get(at)?.as_ref()?.parse().ok()).map(Option::unwrap_or_default);
                weights.insert((database, ShardId(shard as u32), group), Weight { bytes, rows });
            }
        }
    }
    Ok(weights)
}
