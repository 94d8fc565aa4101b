//! SQL's cursors and the protocol's portals are one thing in PostgreSQL, so each can be read in the other's way.

use super::Session;
use super::dispatch::{Completion, Manner, Portal, Progress};
use super::extended::no_portal;
use crate::executor::Formats;
use howdah_common::error::{SqlError, SqlResult};
use howdah_common::frame::backend;
use howdah_common::quote;
use pg_query::protobuf::{FetchDirection, FetchStmt};

fn count_in(tag: &str) -> &str {
    tag.rsplit(' ').next().unwrap_or_default()
}

impl Session {
    pub(super) async fn execute_cursor(&mut self, name: &str, limit: u32) -> SqlResult<()> {
        let formats = Formats(vec![self.cursors.get(name).ok_or_else(|| no_portal(name))?.is_binary]);
        let wanted = if limit == 0 { "ALL".into() } else { limit.to_string() };
        self.executor.begin_statement();
        let fetch = self.prepare(&format!("FETCH {wanted} FROM {}", quote::identifier(name)), &[]).await?;
        match count_in(&self.fetch(name, &Portal::new(fetch, Vec::new(), formats), Manner::default()).await?) {
            count if count == wanted => self.executor.client.send_empty(backend::PORTAL_SUSPENDED),
            count => self.executor.client.send_completion(&format!("SELECT {count}")),
        }
        Ok(())
    }

    pub(super) async fn fetch_from_portal(
        &mut self,
        fetch: &FetchStmt,
        own: &Portal,
        manner: Manner,
    ) -> SqlResult<String> {
        let name = &fetch.portalname;
        let mut portal = self.portals.remove(name).ok_or_else(|| no_portal(name))?;
        let is_forward = fetch.direction() == FetchDirection::FetchForward && fetch.how_many > 0;
        let columns = portal.prepared.columns.clone().filter(|columns| {
            fetch.ismove
                || (0..columns.types.len())
                    .all(|column| portal.formats.is_binary(column) == own.formats.is_binary(column))
        });
        let Some(columns) = columns.filter(|_| is_forward) else {
            self.portals.insert(name.clone(), portal);
            let what = "a portal can only be fetched forward, in the formats that it was bound with";
            return Err(SqlError::unsupported(what, "Use DECLARE for a cursor."));
        };
        if manner.describes && !fetch.ismove {
            columns.encode(&own.formats, &mut self.executor.client.unsent);
        }
        let limit = u32::try_from(fetch.how_many).unwrap_or(0);
        self.executor.client.is_muted = fetch.ismove;
        let completion = Box::pin(self.advance(name, &mut portal, Manner { limit, ..Manner::default() })).await;
        self.executor.client.is_muted = false;
        let count;
        (count, portal.progress) = match completion? {
            Completion::Suspended(suspended) => (limit.to_string(), Progress::Suspended(suspended)),
            Completion::Tag(tag) => (count_in(&tag).into(), Progress::Finished(tag)),
            Completion::Empty => ("0".into(), Progress::Fresh),
        };
        self.portals.insert(name.clone(), portal);
        Ok(format!("{} {count}", if fetch.ismove { "MOVE" } else { "FETCH" }))
    }
}
