//! Decides when a transfer goes before DDL. DDL makes a copy start again, so frequent DDL would keep it from ever ending.

use howdah_proto::sync::{Progress, Stage};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;
use tokio::time::Instant;

/// DDL goes first this often.
const MOST_RESTARTS: usize = 3;
/// A transaction may keep a finished copy from cutting over for ever, and DDL should not wait for that.
const MOST_IDLING: Duration = Duration::from_secs(30);
/// Nor for a worker that is down.
const MOST_TROUBLE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Precedence {
    /// Each target's, as far as they were seen.
    snapshots: BTreeMap<usize, BTreeSet<u64>>,
    /// When the present copy was first ready to cut over.
    ready_since: Option<Instant>,
    troubled_since: Option<Instant>,
}

impl Precedence {
    /// `targets` are absent if one of them has not answered.
    pub fn observe(&mut self, targets: Option<&[Progress]>, now: Instant) {
        let is_stuck = |target: &Progress| target.stage() == Stage::Preparing && !target.problem.is_empty();
        let is_troubled = targets.is_none_or(|targets| targets.iter().any(is_stuck));
        self.troubled_since = is_troubled.then(|| self.troubled_since.unwrap_or(now));
        let Some(targets) = targets else { return };
        for (index, target) in targets.iter().enumerate() {
            if target.snapshot.is_some_and(|snapshot| self.snapshots.entry(index).or_default().insert(snapshot)) {
                self.ready_since = None;
            }
        }
        if targets.iter().all(|target| target.stage() == Stage::Current) {
            self.ready_since.get_or_insert(now);
        }
    }

    pub fn holds_ddl(&self, now: Instant) -> bool {
        let is_over = |since: Option<Instant>, most| since.is_some_and(|since| now - since > most);
        self.snapshots.values().any(|seen| seen.len() > MOST_RESTARTS)
            && !is_over(self.ready_since, MOST_IDLING)
            && !is_over(self.troubled_since, MOST_TROUBLE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether DDL is held after each report: its second, and the target's snapshot and stage if it has answered.
    fn holds(reports: &[(u64, Option<(u64, Stage)>)]) -> Vec<bool> {
        let (start, mut precedence) = (Instant::now(), Precedence::default());
        let observe = |&(second, report): &(u64, Option<(u64, Stage)>)| {
            let now = start + Duration::from_secs(second);
            let targets =
                report.map(|(id, stage)| [Progress { stage: stage.into(), snapshot: Some(id), ..Progress::default() }]);
            precedence.observe(targets.as_ref().map(|it| &it[..]), now);
            precedence.holds_ddl(now)
        };
        let restarts = [1, 1, 2, 3, 3].map(|snapshot| (0, Some((snapshot, Stage::Copying))));
        let mut held: Vec<_> = restarts.iter().chain(reports).map(observe).collect();
        assert!(!held.drain(..restarts.len()).any(|is_held| is_held));
        held
    }

    #[test]
    fn ddl_waits_for_the_fourth_copy_however_long_it_takes() {
        assert_eq!(holds(&[(1, Some((4, Stage::Copying))), (7200, Some((4, Stage::Current)))]), [true, true]);
    }

    #[test]
    fn ddl_does_not_wait_for_a_cut_over_that_never_comes() {
        let ready = Some((4, Stage::Current));
        assert_eq!(holds(&[(1, ready), (40, ready), (41, Some((5, Stage::Copying)))]), [true, false, true]);
    }

    #[test]
    fn ddl_does_not_wait_for_a_worker_that_is_down() {
        let copying = Some((4, Stage::Copying));
        assert_eq!(holds(&[(1, copying), (2, None), (6, None), (9, copying)]), [true, true, false, true]);
    }
}
