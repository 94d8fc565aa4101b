//! Databases whose shards cannot move, because the home group admits no connection to them.

use super::{ask_home, home_session};
use crate::Coordinator;
use crate::executor::{Call, Origin};
use howdah_common::catalog::Change;
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::GroupId;
use std::sync::Arc;

/// Empty if it has been dropped.
const NAME: &str = "SELECT coalesce((SELECT datname FROM pg_database WHERE oid = $1::oid), '')";

impl Coordinator {
    /// Fails if such a database has shards in the group. One that is gone, though the catalog has not heard of that
    /// because its coordinator died, is forgotten. It would keep the group from ever being empty.
    pub async fn check_databases_in(self: &Arc<Self>, group: GroupId) -> SqlResult<()> {
        let catalog = self.catalog.refresh().await?;
        let open = self.database_names().await?;
        for (&database, known) in &catalog.databases {
            if open.contains_key(&database) || known.shard_groups().all(|holder| holder != group) {
                continue;
            }
            let name = ask_home(self, Call::new(Origin::Planning, NAME).bind(database)).await?;
            if name.is_empty() {
                let mut executor = home_session(self).await?;
                executor.begin_statement();
                executor.begin_regardless();
                executor.transaction.open_implicitly();
                executor.hold_groups(Call::internal("SELECT howdah.hold_groups(true)")).await?;
                executor.publish_schema_change(vec![Change::DropDatabase { database }]).await?;
            } else {
                let message =
                    format!("worker group {group} has shards of database \"{name}\", which allows no connections");
                return Err(SqlError::raised(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message));
            }
        }
        Ok(())
    }
}
