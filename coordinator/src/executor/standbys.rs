//! What a statement does differently in a group that has standbys.

use super::Executor;
use crate::coordinator::now;
use crate::link::Link;
use howdah_common::error::SqlError;
use howdah_common::ids::GroupId;
use std::sync::Arc;
use std::time::Duration;

/// A try that has lasted longer has already waited for a new primary.
const PROMPT_FAILURE: Duration = Duration::from_secs(20);

/// Takes a statement's tasks to a standby of their group.
pub struct Detour {
    pub group: GroupId,
    pub link: Arc<Link>,
    pub staleness: Duration,
}

impl Executor {
    /// Returns whether there is a standby to take them, until [`Executor::end_detour`].
    pub fn begin_detour(&mut self, group: GroupId, staleness: Duration) -> bool {
        let link = self.coordinator.links.standby(group, self.leases.handle.number as usize);
        // Only the primary has temporary tables, and a standby needs the version that a task was planned for.
        let link = link.filter(|_| !self.has_temporary_objects() && !self.attempt.is_under_way);
        self.attempt.detour = link.map(|link| Box::new(Detour { group, link, staleness }));
        self.attempt.detour.is_some()
    }

    /// Returns whether the primary is to answer after all. It alone says whether an error is the statement's own.
    pub fn end_detour(&mut self, error: Option<&SqlError>) -> bool {
        if let (Some(detour), Some(SqlError::WorkerUnavailable { .. })) = (self.attempt.detour.take(), error) {
            self.coordinator.links.spare(&detour.link);
        }
        error.is_some() && self.is_repeatable() && self.attempt.interrupt.is_none() && !self.was_overtaken()
    }

    /// Whether the statement met a primary that a standby may replace, and its client has seen nothing of it.
    pub fn may_outlive_primary(&self, error: &SqlError) -> bool {
        let is_prompt = Duration::from_micros(now().saturating_sub(self.attempt.began)) < PROMPT_FAILURE;
        matches!(error, SqlError::WorkerUnavailable { group, .. } if self.coordinator.links.has_standbys(*group))
            && (self.is_repeatable() || !self.is_under_way())
            && self.attempt.interrupt.is_none()
            && is_prompt
    }
}
