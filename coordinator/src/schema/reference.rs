//! Writes to reference tables. The statement runs at home, and the rows that it changed are applied to the other copies.

use super::calls::{call_others, complete_rows, keyed};
use crate::executor::Executor;
use howdah_common::error::SqlResult;
use howdah_common::ids::GroupId;

/// Precedes a statement that writes reference tables at home, in its transaction.
pub async fn before_reference_write(executor: &mut Executor) -> SqlResult<()> {
    executor.hold_groups(keyed(executor, "SELECT howdah.hold_groups(false), howdah.set_mode($1, 'reference')")).await
}

/// Follows such a statement, in its transaction.
pub async fn after_reference_write(executor: &mut Executor) -> SqlResult<()> {
    let mut is_first = true;
    loop {
        let take = keyed(executor, "SELECT * FROM howdah.take_changes($1, $2)").bind(is_first.to_string());
        let Some([runs, has_more]) = complete_rows(executor.call(GroupId::HOME, take).await?).next() else {
            return Ok(());
        };
        call_others(executor, keyed(executor, "SELECT howdah.apply_changes($1, $2)").bind(runs)).await?;
        if has_more != "t" {
            return Ok(());
        }
        is_first = false;
    }
}
