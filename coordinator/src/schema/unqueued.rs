//! The `CONCURRENTLY` commands that must change every shard at one moment, and so take ordinary locks.
//!
//! Writers would queue behind such a lock while it waits for an old transaction. So each wait is short, and is tried again.

use super::calls::{ask_home, call_all};
use super::change;
use crate::executor::{Call, Executor};
use howdah_common::error::{SqlResult, SqlState};
use std::time::{Duration, Instant};

const SHORTEST_WAIT: Duration = Duration::from_millis(50);
/// Longer waits outlast transactions that overlap without end.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// Runs the statements in the implicit transaction, which holds nothing yet. Returns the tag of the first.
pub async fn run(executor: &mut Executor, statements: &[String]) -> SqlResult<String> {
    let own_timeout = executor.settings.lock_timeout();
    let (start, output) = (Instant::now(), executor.client.position());
    loop {
        let wait = (start.elapsed() / 20).clamp(SHORTEST_WAIT, LONGEST_WAIT);
        executor.transaction.open_implicitly();
        match attempt(executor, statements, wait).await {
            Ok(tag) => return limit_waits(executor, own_timeout.unwrap_or_default()).await.map(|()| tag),
            Err(error)
                if error.is(SqlState::LOCK_NOT_AVAILABLE) && own_timeout.is_none_or(|most| start.elapsed() < most) => {}
            Err(error) => return Err(error),
        }
        executor.start_over(output).await?;
        ask_home(executor, Call::internal("SELECT pg_catalog.pg_sleep($1)").bind((wait * 3).as_secs_f64())).await?;
    }
}

async fn attempt(executor: &mut Executor, statements: &[String], wait: Duration) -> SqlResult<String> {
    limit_waits(executor, wait).await?;
    let mut first = None;
    for sql in statements {
        first.get_or_insert(change::run_text(executor, sql).await?);
    }
    Ok(first.unwrap_or_default())
}

async fn limit_waits(executor: &mut Executor, wait: Duration) -> SqlResult<()> {
    let limit = Call::internal("SELECT pg_catalog.set_config('lock_timeout', $1, true)").bind(wait.as_millis());
    call_all(executor, &executor.groups(), limit).await.map(drop)
}
