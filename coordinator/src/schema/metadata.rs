//! Feeds the views `citus_tables` and `citus_shards`.

use super::calls::{call_all, complete_rows};
use crate::executor::{Call, Executor};
use howdah_common::error::SqlResult;
use howdah_common::ids::GroupId;
use serde_json::json;

/// Precedes a statement that reads the views, in its transaction.
pub async fn provide_metadata(executor: &mut Executor) -> SqlResult<()> {
    crate::statistics::provide(executor).await?;
    let (groups, catalog) = (executor.groups(), executor.catalog());
    let replies = call_all(executor, &groups, Call::internal("SELECT * FROM howdah.sizes()")).await?;
    let mut placements = Vec::new();
    for (group, reply) in groups.iter().zip(replies) {
        let (host, port) = catalog.groups.get(group).and_then(|group| group.address.rsplit_once(':')).unzip();
        let placement = |[name, shard, size]: [String; 3]| json!({ "name": name, "shard": shard, "size": size, "host": host, "port": port });
        placements.extend(complete_rows(reply).map(placement));
    }
    let provide = Call::internal("SELECT pg_catalog.set_config('howdah.placements', $1, true) IS NULL");
    executor.call(GroupId::HOME, provide.bind(json!(placements).to_string())).await.map(drop)
}
