//! `citus_create_restore_point`.

use super::metadata::evaluate;
use crate::controller::backup::requests;
use crate::executor::Executor;
use howdah_common::error::SqlResult;
use howdah_planner::plan::Parameter;
use serde_json::Value;

/// Returns its name and its place in the home group's WAL, or nothing if the call is to have no effect.
pub async fn create(
    executor: &mut Executor,
    arguments: &str,
    parameters: &[Parameter],
) -> SqlResult<Option<(String, Value)>> {
    let name = evaluate(executor, &format!("howdah.restore_point_name({arguments})"), parameters).await?;
    let Some(name) = name else { return Ok(None) };
    let coordinator = executor.coordinator().clone();
    let (_, place) = executor.unless_interrupted(requests::create_restore_point(&coordinator, &name)).await?;
    Ok(Some((name, place.into())))
}
