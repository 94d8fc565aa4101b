//! What a function or a `DO` block has done to roles at home. No event trigger is told, so two surveys are compared.

use super::calls::{ask_home, call_others, keyed};
use crate::executor::{Call, Executor};
use howdah_common::error::SqlResult;

const SURVEY: &str = "SELECT howdah.survey_roles() FROM pg_catalog.set_config('howdah.is_surveyed', 'on', true)";
/// A transaction that has no id has changed nothing, whatever others have committed meanwhile.
const SURVEY_IF_WRITTEN: &str = "SELECT CASE WHEN pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL \
    THEN howdah.survey_roles() END FROM pg_catalog.set_config('howdah.is_surveyed', '', true)";

/// Precedes code that may change roles, in its transaction.
pub async fn survey_roles(executor: &mut Executor) -> SqlResult<()> {
    let survey = ask_home(executor, Call::internal(SURVEY).staying_prepared()).await?;
    executor.transaction.surveyed_roles = survey.unwrap_or_default();
    Ok(())
}

/// The calls that add and remove in another group what has changed since. Commands that use the roles go between them.
pub async fn changes(executor: &mut Executor) -> SqlResult<Option<[Call; 2]>> {
    let before = std::mem::take(&mut executor.transaction.surveyed_roles);
    let after = ask_home(executor, Call::internal(SURVEY_IF_WRITTEN).staying_prepared()).await?;
    Ok(after.filter(|after| *after != before).map(|after| {
        ["SELECT howdah.add_roles($1, $2, $3)", "SELECT howdah.remove_roles($1, $2, $3)"]
            .map(|sql| keyed(executor, sql).bind(&before).bind(&after))
    }))
}

/// Follows such code, where it can have run no other DDL.
pub async fn repeat_role_changes(executor: &mut Executor) -> SqlResult<()> {
    let Some(calls) = changes(executor).await? else { return Ok(()) };
    executor.hold_groups(Call::internal("SELECT howdah.hold_groups(true)")).await?;
    for call in calls {
        call_others(executor, call).await?;
    }
    executor.change_schema(Vec::new());
    Ok(())
}
