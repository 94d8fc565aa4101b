//! `REPEATABLE READ` holds one cut of every group. `SERIALIZABLE` is PostgreSQL's own, so it stays within one.

mod exports;

use crate::executor::{Executor, Origin, Work, fixed};
use howdah_common::error::{SqlError, SqlResult};
use howdah_proto::tasks::Cut;

/// Parsing a query would take the snapshot too early. A block takes it only when it runs.
pub const TAKE_SNAPSHOT: &str = "DO 'BEGIN PERFORM howdah.mark_snapshot(); END'";

#[derive(Clone, Copy, PartialEq)]
pub enum Isolation {
    ReadCommitted,
    RepeatableRead,
    Serializable,
}

impl Isolation {
    pub fn named(level: &str) -> Self {
        match level {
            "repeatable read" => Isolation::RepeatableRead,
            "serializable" => Isolation::Serializable,
            _ => Isolation::ReadCommitted,
        }
    }

    pub fn fixes_snapshot(self) -> bool {
        self != Isolation::ReadCommitted
    }
}

impl Executor {
    pub fn isolation(&self) -> Isolation {
        let default = || Isolation::named(self.transaction.settings_at_start.value("default_transaction_isolation"));
        self.transaction.isolation.unwrap_or_else(default)
    }

    /// Comes before any work in a transaction whose snapshot lasts.
    pub async fn fix_snapshot(&mut self, works: &[Work]) -> SqlResult<()> {
        let mut reading = works.iter().filter(|work| work.origin.takes_snapshot());
        if self.isolation() == Isolation::Serializable {
            for work in reading.clone().filter(|work| work.origin.joins()) {
                if *self.transaction.serial_group.get_or_insert(work.group) != work.group {
                    let what = "a serializable transaction cannot use more than one worker group";
                    return Err(SqlError::unsupported(what, "Keep it to one shard key value, or use REPEATABLE READ."));
                }
            }
        }
        self.check_snapshot_covers(works)?;
        let takes_snapshot =
            reading.any(|work| work.origin.joins() || self.transaction.participant(work.group).is_some());
        if !takes_snapshot || self.transaction.snapshot.is_some() {
            return Ok(());
        }
        if self.isolation() == Isolation::RepeatableRead {
            self.cut_every_group().await?;
        }
        self.transaction.snapshot = Some(self.planned_catalog());
        Ok(())
    }

    async fn cut_every_group(&mut self) -> SqlResult<()> {
        let was_under_way = self.is_under_way();
        let work = |group| Work::new(group, Origin::InternalControl, vec![fixed(TAKE_SNAPSHOT)]);
        let mut flight = self.send(self.groups().into_iter().map(work).collect(), Cut::AtMark)?;
        self.drain(&mut flight).await?;
        if !was_under_way {
            self.allow_replanning();
        }
        Ok(())
    }
}
