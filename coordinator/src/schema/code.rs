//! Keeps the users' functions, views and policies working in every group and on every shard.

use super::calls::{ask_home, ask_home_json, call_all, call_others, keyed, unexpected};
use crate::executor::{Call, Executor};
use howdah_common::error::SqlResult;
use howdah_common::ids::GroupId;
use howdah_common::quote;
use howdah_planner::local::{LocalCode, StoredCode, localise};
use howdah_planner::{Consulting, Context, Facts, PlanError};
use serde::Deserialize;
use serde_json::json;
use std::collections::{HashMap, HashSet};

/// A round settles one more level of views on views, or of functions that call functions.
const MAX_ROUNDS: usize = 200;

/// An item of `howdah.stale_code`.
#[derive(Deserialize)]
struct Stale {
    object: u32,
    fingerprint: String,
    /// The schemas in which a function's names are looked for. Other definitions come qualified.
    path: Option<Vec<String>>,
    #[serde(flatten)]
    code: StoredCode,
}

/// What is known of the names on one search path.
struct Names {
    path: String,
    facts: Facts,
    asked: HashSet<String>,
}

/// Follows the replay of DDL, and precedes the reconciliation of the shards.
pub async fn adapt_outside_home(executor: &mut Executor) -> SqlResult<()> {
    call_others(executor, keyed(executor, "SELECT howdah.adapt_code($1)")).await.map(drop)
}

/// Follows the reconciliation of the shards. `local_code.sql` and `copies.sql` do the rest.
pub async fn copy_to_shards(executor: &mut Executor) -> SqlResult<()> {
    let mut results = Vec::new();
    for _ in 0..MAX_ROUNDS {
        let record = keyed(executor, "SELECT howdah.stale_code($1, $2)").bind(json!(results));
        let stale: Vec<Stale> = ask_home_json(executor, record).await?;
        if stale.is_empty() {
            return install_code(executor, &executor.groups()).await;
        }
        results.clear();
        let mut known = HashMap::new();
        for Stale { object, fingerprint, path, code } in stale {
            let names = known.entry(path).or_insert_with_key(|path| Names::on(path.as_deref()));
            let result = names.localise(executor, &code).await?;
            results
                .push(json!({ "kind": code.kind(), "object": object, "fingerprint": fingerprint, "result": result }));
        }
    }
    Err(unexpected("the copies of functions and views do not settle"))
}

/// Precedes the commit of a schema change, which has not waited for the others that were under way.
pub async fn confirm_copies(executor: &mut Executor) -> SqlResult<()> {
    match ask_home(executor, keyed(executor, "SELECT howdah.confirm_copies($1)")).await?.as_deref() {
        Some("t") => Ok(()),
        _ => copy_to_shards(executor).await,
    }
}

/// Gives these groups' shards the copies that they lack.
pub async fn install_code(executor: &mut Executor, groups: &[GroupId]) -> SqlResult<()> {
    let items = ask_home(executor, Call::internal("SELECT howdah.code_to_install()")).await?;
    let install = keyed(executor, "SELECT howdah.install_code($1, $2)").bind(items.unwrap_or_default());
    call_all(executor, groups, install).await.map(drop)
}

impl Names {
    fn on(path: Option<&[String]>) -> Self {
        let path = path.map_or("{pg_catalog}".into(), |path| quote::array(path.iter().map(|it| Some(it.as_str()))));
        Names { path, facts: Facts::for_stored_code(), asked: HashSet::new() }
    }

    async fn localise(&mut self, executor: &mut Executor, code: &StoredCode) -> SqlResult<Option<LocalCode>> {
        let database = executor.catalog().database(executor.database());
        loop {
            let outcome = localise(
                code,
                &Context {
                    facts: &self.facts,
                    database: &database,
                    parameter_types: &[],
                    examples: &[],
                    settings: &Default::default(),
                    consulting: &Consulting::default(),
                },
                &self.asked,
            );
            let request = match outcome {
                Err(PlanError::NeedFacts(request)) => request,
                Err(PlanError::Sql(error)) => return Err(error),
                Ok(local) => return Ok(local),
            };
            let ask = Call::internal("SELECT howdah.facts($1, $2)").bind(&request).bind(&self.path);
            let reply = executor.call(GroupId::HOME, ask).await?;
            self.facts.absorb_found(reply.value())?;
            self.asked.insert(request);
        }
    }
}
