//! `CREATE INDEX CONCURRENTLY` and `DROP INDEX CONCURRENTLY`.
//!
//! They run outside any transaction. The home group's shell changes last, so an index that clients see is complete,
//! and a statement that was cut short can be run again.

use super::calls::{SEARCH_PATH, call_all, call_others, complete_rows, keyed, marked, run_at_home, run_scripts};
use super::reading::{self, deparse};
use super::relations::{self, Kind, Relation};
use super::{global_index, unqueued};
use crate::executor::{Call, Executor};
use howdah_common::error::{SqlError, SqlResult};
use howdah_common::ids::GroupId;
use pg_query::NodeEnum;
use pg_query::protobuf::{DropStmt, IndexStmt};

/// Writers wait for the build of a global index, which up to this size is short.
const LARGEST_MB: u64 = 16;

pub async fn create_concurrently(executor: &mut Executor, text: &str, index: &IndexStmt) -> SqlResult<String> {
    let table = relations::describe(executor, &relations::names(&index.relation)).await?.pop();
    let tag = match table {
        None | Some(Relation { kind: Kind::Temporary, .. }) => return run_at_home(executor, &marked(text)).await,
        Some(Relation { kind: Kind::Distributed, table, .. }) => {
            return create_on_shards(executor, text, index, &table).await;
        }
        Some(_) => {
            // A build that fails leaves an invalid index, which the other groups need as well.
            let at_home = run_at_home(executor, &marked(text)).await;
            let elsewhere = call_others(executor, Call::internal(marked(text))).await;
            at_home.and_then(|tag| elsewhere.and(Ok(tag)))?
        }
    };
    executor.publish_schema_change(Vec::new()).await?;
    Ok(tag)
}

async fn create_on_shards(executor: &mut Executor, text: &str, index: &IndexStmt, table: &str) -> SqlResult<String> {
    let plain = deparse(NodeEnum::IndexStmt(Box::new(IndexStmt { concurrent: false, ..index.clone() })))?;
    let trial = keyed(executor, &format!("SELECT * FROM howdah.try_index($1, $2, $3, {SEARCH_PATH})"));
    let trial = executor.call(GroupId::HOME, trial.bind(table).bind(&plain)).await?;
    let Some([name, definition, is_global]) = complete_rows(trial).next() else {
        return run_at_home(executor, &marked(text)).await;
    };
    // No write may come between reading the entries of a global index and keeping them, so the build is an ordinary one.
    if is_global == "t" {
        check_is_small(executor, table).await?;
        return unqueued::run(executor, &[plain]).await;
    }

    let ask =
        Call::internal("SELECT * FROM howdah.index_builds($1, $2, $3, $4)").bind(table).bind(&name).bind(definition);
    let (builds, undos) = scripts(executor, ask.clone().bind(false)).await?;
    // An earlier attempt may have left indexes of this name.
    run_scripts(executor, &undos).await?;
    if let Err(error) = run_scripts(executor, &builds).await {
        if let Err(error) = run_scripts(executor, &undos).await {
            tracing::warn!(%error, index = name, "could not drop the shards' indexes after a failed build");
        }
        return Err(error);
    }
    let named = deparse(NodeEnum::IndexStmt(Box::new(IndexStmt { idxname: name, ..index.clone() })))?;
    let tag = run_at_home(executor, &marked(&named)).await?;
    // An append table may have grown meanwhile.
    let (builds, _) = scripts(executor, ask.bind(true)).await?;
    run_scripts(executor, &builds).await?;
    call_all(executor, &executor.groups(), keyed(executor, "SELECT howdah.adopt_indexes($1, $2)").bind(table)).await?;
    executor.publish_schema_change(Vec::new()).await?;
    Ok(tag)
}

async fn check_is_small(executor: &mut Executor, table: &str) -> SqlResult<()> {
    let ask = Call::internal("SELECT howdah.bytes_here($1)").bind(table);
    let replies = call_all(executor, &executor.groups(), ask).await?;
    if replies.iter().filter_map(|reply| reply.value().parse::<u64>().ok()).sum::<u64>() > LARGEST_MB << 20 {
        return Err(SqlError::unsupported(
            format!("a global index cannot be built concurrently on a table of over {LARGEST_MB} MB"),
            "Add the shard key to the index, or leave out CONCURRENTLY and let writes wait.",
        ));
    }
    Ok(())
}

type Scripts = Vec<(GroupId, Vec<String>)>;

/// Each group's statements that build an index, and those that drop it.
async fn scripts(executor: &mut Executor, ask: Call) -> SqlResult<(Scripts, Scripts)> {
    let groups = executor.groups();
    let replies = groups.iter().zip(call_all(executor, &groups, ask).await?);
    let pairs = replies.map(|(&group, reply)| {
        let (build, undo) = complete_rows(reply).map(|[build, undo]| (build, undo)).unzip();
        ((group, build), (group, undo))
    });
    Ok(pairs.unzip())
}

pub async fn drop_concurrently(executor: &mut Executor, text: &str, drop: &DropStmt) -> SqlResult<String> {
    let name = match drop.objects.iter().map(|object| &object.node).collect::<Vec<_>>()[..] {
        [Some(NodeEnum::List(parts))] if drop.behavior() != pg_query::protobuf::DropBehavior::DropCascade => {
            vec![relations::quoted(parts.items.iter().filter_map(reading::string))]
        }
        // The home group refuses any other form.
        _ => Vec::new(),
    };
    let found = relations::describe(executor, &name).await?;
    let Some(index) = found.first().filter(|index| index.kind != Kind::Temporary && index.name != index.table) else {
        return run_at_home(executor, &marked(text)).await;
    };
    // Its entries and the shards' triggers must go at one moment, so the drop is an ordinary one.
    if !global_index::named(executor, &found).await?.is_empty() {
        return unqueued::run(executor, &[format!("DROP INDEX {}", index.name)]).await;
    }
    let mut scripts = Vec::new();
    for (group, shards) in relations::counterparts(executor, &found, false).await? {
        let mut names = relations::names(&shards);
        names.extend((group != GroupId::HOME).then(|| index.name.clone()));
        scripts.push((group, names.iter().map(|name| format!("DROP INDEX CONCURRENTLY IF EXISTS {name}")).collect()));
    }
    run_scripts(executor, &scripts).await?;
    let tag = run_at_home(executor, &marked(text)).await?;
    executor.publish_schema_change(Vec::new()).await?;
    Ok(tag)
}
