//! `pg_export_snapshot` and `SET TRANSACTION SNAPSHOT`. A snapshot of the cluster is a cut that every group has exported.

use crate::executor::{Call, Executor, Origin};
use howdah_common::catalog::{Catalog, Distribution};
use howdah_common::error::{SqlError, SqlResult};
use howdah_common::ids::{GroupId, SchemaVersion};
use howdah_common::quote;
use howdah_common::roster::Standing;
use howdah_proto::tasks::Cut;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

const EXPORT: &str = "SELECT pg_catalog.pg_export_snapshot() WHERE (SELECT howdah.mark_snapshot())";
const PLACED_TABLES: &str = "SELECT pg_catalog.concat_ws(' ', home_id, colocation) FROM howdah.tables";
/// A snapshot's name is the schema version and then, for each group, its number, a dot and its own name for the snapshot.
const SEPARATOR: &str = "_";

impl Executor {
    pub async fn export_snapshot(&mut self) -> SqlResult<String> {
        let groups = self.reading_groups();
        let works = groups.iter().map(|&group| Call::new(Origin::Fragment, EXPORT).into_work(group));
        let flight = self.launch(works.collect(), Cut::AtMark).await?;
        let replies = self.collect(flight).await?;
        let names: Vec<_> =
            groups.iter().zip(replies).map(|(group, reply)| format!("{group}.{}", reply.value())).collect();
        Ok(format!("{}{SEPARATOR}{}", self.planned_catalog().schema_version, names.join(SEPARATOR)))
    }

    pub async fn import_snapshot(&mut self, name: &str) -> SqlResult<()> {
        let import =
            |name| Call::new(Origin::ClientControl, format!("SET TRANSACTION SNAPSHOT {}", quote::literal(name)));
        self.begin_regardless();
        let Some((version, mut parts)) = parse(name) else {
            // PostgreSQL says what is wrong with any name but one of its own.
            self.call(GroupId::HOME, import(name)).await?;
            let what = "a snapshot that was exported inside a function covers only one worker group";
            return Err(SqlError::unsupported(what, "Call pg_export_snapshot in a statement of its own."));
        };
        // A group that has left since had no shard.
        let groups = self.groups();
        parts.retain(|group, _| groups.contains(group));
        self.call_each(parts.iter().map(|(&group, name)| (group, import(name))).collect()).await?;
        self.coordinator.reach(version).await?;
        let mut catalog = self.coordinator.view();
        for group in Vec::from_iter(catalog.serving_groups().filter(|group| !parts.contains_key(group))) {
            Arc::make_mut(&mut catalog).roster.standings.insert(group, Standing::Joining(Default::default()));
        }
        self.transaction.snapshot = Some(catalog.clone());
        if catalog.schema_version != version {
            self.transaction.snapshot = Some(Arc::new(self.as_of_snapshot(&catalog, version).await?));
            self.forget_names();
        }
        Ok(())
    }

    /// Leaves out the tables that have been distributed since, whose shards would look empty. Their guards refuse them.
    async fn as_of_snapshot(&mut self, now: &Catalog, schema_version: SchemaVersion) -> SqlResult<Catalog> {
        let reply = self.call(GroupId::HOME, Call::new(Origin::Planning, PLACED_TABLES)).await?;
        let placed: BTreeSet<_> = reply.rows.into_iter().flatten().flatten().collect();
        let mut then = Catalog { schema_version, ..now.clone() };
        then.database_mut(self.database()).tables.retain(|table, distribution| match distribution {
            Distribution::Sharded { colocation, .. } => placed.contains(&format!("{table} {colocation}")),
            Distribution::Reference => placed.contains(&table.to_string()),
        });
        Ok(then)
    }
}

fn parse(name: &str) -> Option<(SchemaVersion, BTreeMap<GroupId, &str>)> {
    let mut fields = name.split(SEPARATOR);
    let version = SchemaVersion(fields.next()?.parse().ok()?);
    let parts =
        fields.map(|part| part.split_once('.').and_then(|(group, name)| Some((GroupId(group.parse().ok()?), name))));
    Some((version, parts.collect::<Option<BTreeMap<_, _>>>().filter(|parts| parts.contains_key(&GroupId::HOME))?))
}
