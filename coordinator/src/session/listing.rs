//! Feeds `pg_prepared_statements` and `pg_cursors`, which list what the coordinator keeps for the session.

use super::Session;
use super::current_of::Source;
use super::dispatch::Portal;
use crate::executor::{Call, Origin};
use howdah_common::error::SqlResult;
use howdah_common::ids::GroupId;
use serde_json::json;
use std::collections::BTreeSet;

const SCROLLABLE: &str = "SELECT name FROM pg_catalog.pg_cursor() WHERE is_scrollable";
const PROVIDE: &str = "SELECT pg_catalog.set_config('howdah.listing', $1, true) IS NULL";

impl Session {
    /// Precedes a statement that reads the views, in its transaction.
    pub(super) async fn provide_listing(&mut self, running: &Portal) -> SqlResult<()> {
        self.executor.transaction.open_implicitly();
        if running.prepared.text.to_ascii_lowercase().contains("pg_prepared_statements") {
            Box::pin(self.adopt_statements("")).await?;
        }
        let groups: BTreeSet<_> = self.cursors.values().map(|cursor| cursor.group).collect();
        let calls = groups.into_iter().map(|group| (group, Call::new(Origin::Planning, SCROLLABLE)));
        let replies = self.executor.call_each(calls.collect()).await?;
        let scrollable: BTreeSet<_> = replies.into_iter().flat_map(|reply| reply.rows).flatten().flatten().collect();

        let cursors = self.cursors.iter().map(|(name, cursor)| {
            json!({
                "name": name,
                "statement": cursor.text,
                "is_holdable": cursor.is_held,
                "is_binary": cursor.is_binary,
                "is_scrollable": scrollable.contains(name) && !matches!(cursor.source, Source::Rows(_)),
                "made": cursor.birth.time,
            })
        });
        let portals = self.portals.values().chain([running]).filter_map(|portal| {
            Some(json!({ "name": portal.name.as_ref()?, "statement": portal.prepared.text, "made": portal.birth.time }))
        });
        let statements = self.statements.iter().filter(|(name, _)| !name.is_empty()).map(|(name, named)| {
            json!({
                "name": name,
                "statement": named.source.as_ref().unwrap_or(&named.prepared.text),
                "made": named.time,
                "parameter_types": named.prepared.parameter_types,
                "result_types": named.prepared.columns.as_ref().map(|columns| &columns.types),
                "from_sql": named.source.is_some(),
                "uses": named.uses,
            })
        });
        let listing = json!({
            "cursors": cursors.chain(portals).collect::<Vec<_>>(),
            "statements": statements.collect::<Vec<_>>(),
        });
        self.executor.call(GroupId::HOME, Call::internal(PROVIDE).bind(listing)).await.map(drop)
    }
}
