//! Readies a `DO` block to see one server, as `stand_ins.sql` does a function.

use super::Session;
use super::control::options;
use crate::executor::{Call, Origin};
use crate::{activity, schema};
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::GroupId;
use howdah_planner::{Needs, Statement};
use pg_query::protobuf::DoStmt;
use serde::Deserialize;

const DESCRIBE: &str = "SELECT howdah.describe_block($1, $2, howdah.search_path())";

/// What `howdah.describe_block` returns.
#[derive(Deserialize)]
struct Described {
    body: String,
    needs: Needs,
}

impl Session {
    pub(super) async fn run_block(&mut self, block: &DoStmt, statement: &Statement) -> SqlResult<String> {
        self.executor.transaction.open_implicitly();
        let rewritten = self.ready_block(block).await?;
        let tag = schema::run(&mut self.executor, rewritten.as_ref().unwrap_or(statement)).await?;
        self.executor.await_signals().await;
        self.read_settings_after_code(&statement.text).await.map(|()| tag)
    }

    /// Provides what the block needs. Returns it as it is to run, unless that is as it was written.
    async fn ready_block(&mut self, block: &DoStmt) -> SqlResult<Option<Statement>> {
        let option = |wanted| options(&block.args).find(|(name, _)| *name == wanted).and_then(|(_, value)| value);
        let Some(given) = option("as") else { return Ok(None) };
        let language = option("language").unwrap_or_else(|| "plpgsql".into());
        let describe = Call::new(Origin::Planning, DESCRIBE).bind(&given).bind(language);
        let reply = self.executor.call(GroupId::HOME, describe).await?;
        let Described { body, needs } = serde_json::from_str(reply.value())
            .map_err(|error| SqlError::raised(SqlState::INTERNAL_ERROR, format!("a block is unreadable: {error}")))?;
        if needs.session {
            self.executor.transaction.clock.introduce_session();
        }
        if needs.activity {
            activity::provide(&mut self.executor).await?;
        }
        schema::provide_metadata(&mut self.executor, &needs.provisions, &[], true).await?;
        if body == given {
            return Ok(None);
        }
        // The checks that read a block's text expect its words as they were written, which other quotes could escape.
        let tag = format!("$b{:016x}$", rand::random::<u64>());
        Ok(self.split(&format!("DO {tag}{body}{tag}")).await?.pop())
    }
}
