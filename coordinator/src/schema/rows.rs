//! Copies a whole table between groups, a bounded batch at a time, as text that reads back exactly.

use super::calls::{call_others, complete_rows, keyed, other_groups, set_mode, unexpected};
use super::relations::text_array;
use crate::executor::{Call, Executor};
use howdah_common::catalog::Shard;
use howdah_common::error::SqlResult;
use howdah_common::ids::GroupId;
use std::collections::BTreeMap;

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    /// The table itself, in the home group.
    Home,
    /// The shards that it had until now.
    Retired,
}

/// Moves the rows of a table into its new shards.
pub async fn move_to_shards(
    executor: &mut Executor,
    table: &str,
    source: Source,
    shards: &[Shard],
    is_appended: bool,
) -> SqlResult<()> {
    let bounds: Vec<_> =
        shards.iter().zip(0..).map(|(shard, number)| if is_appended { number } else { shard.min_hash }).collect();
    copy(executor, table, source, &bounds, |batch| {
        let mut by_group: BTreeMap<GroupId, (Vec<String>, Vec<String>)> = BTreeMap::new();
        for (range, rows) in batch {
            let shard = shards.get(range).ok_or_else(|| unexpected("a row belongs to no shard"))?;
            by_group.entry(shard.group).or_default().extend([(shard.id.to_string(), rows)]);
        }
        let load = Call::internal("SELECT howdah.load_shards($1, $2, $3)").bind(table);
        let call = |(ids, rows): (Vec<_>, Vec<_>)| load.clone().bind(text_array(&ids)).bind(text_array(&rows));
        Ok(by_group.into_iter().map(|(group, loads)| (group, call(loads))).collect())
    })
    .await?;
    if source == Source::Home {
        executor.call(GroupId::HOME, keyed(executor, "SELECT howdah.empty($1, $2)").bind(table)).await?;
    }
    Ok(())
}

/// Moves the rows of a table's retired shards into the table itself.
pub async fn move_home(executor: &mut Executor, table: &str) -> SqlResult<()> {
    let load = keyed(executor, "SELECT howdah.load_shell($1, $2, $3)").bind(table);
    copy(executor, table, Source::Retired, &[i32::MIN], |batch| {
        Ok(batch.into_iter().map(|(_, rows)| (GroupId::HOME, load.clone().bind(rows))).collect())
    })
    .await
}

/// Replaces the rows of a reference table in the other groups with those at home.
pub async fn refill_copies(executor: &mut Executor, table: &str) -> SqlResult<()> {
    let groups = other_groups(executor);
    if groups.is_empty() {
        return Ok(());
    }
    call_others(executor, set_mode(executor, Some("reconcile"))).await?;
    call_others(executor, keyed(executor, "SELECT howdah.empty($1, $2)").bind(table)).await?;
    call_others(executor, set_mode(executor, None)).await?;
    let apply = keyed(executor, "SELECT howdah.apply_changes($1, $2)");
    copy(executor, table, Source::Home, &[i32::MIN], |batch| {
        let runs: Vec<_> =
            batch.iter().map(|(_, rows)| serde_json::json!({ "name": table, "new_rows": rows })).collect();
        let call = apply.clone().bind(serde_json::json!(runs).to_string());
        Ok(groups.iter().map(|&group| (group, call.clone())).collect())
    })
    .await
}

/// `bounds` holds the lowest hash of each range. `deliver` gets an array of rows for each range, by its index.
async fn copy(
    executor: &mut Executor,
    table: &str,
    source: Source,
    bounds: &[i32],
    deliver: impl Fn(Vec<(usize, String)>) -> SqlResult<Vec<(GroupId, Call)>>,
) -> SqlResult<()> {
    let is_retired = source == Source::Retired;
    let open = keyed(executor, "SELECT howdah.open_rows($1, $2, $3)").bind(table).bind(is_retired);
    let bounds: Vec<_> = bounds.iter().map(i32::to_string).collect();
    let next = keyed(executor, "SELECT * FROM howdah.next_rows($1, $2)").bind(text_array(&bounds));
    for group in if is_retired { executor.groups() } else { vec![GroupId::HOME] } {
        executor.call(group, open.clone()).await?;
        loop {
            let reply = executor.call(group, next.clone()).await?;
            if reply.rows.is_empty() {
                break;
            }
            let batch = complete_rows(reply).map(|[range, rows]| Ok((range.parse().map_err(unexpected)?, rows)));
            executor.call_each(deliver(batch.collect::<SqlResult<_>>()?)?).await?;
        }
    }
    Ok(())
}
