//! The commands that record how backups are made, and how far they have come.

use crate::CatalogNode;
use crate::state::{Applied, Command};
use howdah_common::backups::{Backups, Credentials, Moment, Policy};
use howdah_common::error::SqlResult;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum BackupCommand {
    /// Gives the cluster a name for its archives, unless it has one.
    Identify {
        owner: u64,
    },
    /// Begins a backup too, if the store is another.
    Configure {
        policy: Box<Policy>,
        now: Moment,
    },
    Stop,
    /// Every worker has obeyed that revision.
    Stopped {
        revision: u64,
    },
    /// Begins a backup unless one is running.
    Begin {
        now: Moment,
    },
    /// A restore point is in the store, and it may complete a backup.
    Reached {
        point: Moment,
        backup: Option<Moment>,
    },
    Troubled {
        problem: Option<String>,
    },
}

impl CatalogNode {
    /// Returns the state after it.
    pub async fn change_backups(&self, command: BackupCommand) -> SqlResult<Backups> {
        self.write(Command::Backups(command)).await??;
        Ok(self.current().backups.clone())
    }
}

pub fn apply(backups: &mut Backups, command: BackupCommand) -> Applied {
    match command {
        BackupCommand::Identify { owner } if backups.owner == 0 => backups.owner = owner,
        BackupCommand::Configure { policy, now } => {
            if backups.policy.as_ref().is_none_or(|known| known.store.location != policy.store.location) {
                (backups.finished, backups.newest_point, backups.problem) = (None, None, None);
                begin(backups, now);
            }
            (backups.policy, backups.is_stopping) = (Some(*policy), false);
            backups.revision += 1;
        }
        BackupCommand::Stop => {
            if let Some(mut policy) = backups.policy.take() {
                policy.store.credentials = Credentials::None;
                backups.former_policy = Some(policy);
            }
            (backups.is_stopping, backups.problem) = (true, None);
            backups.revision += 1;
        }
        BackupCommand::Stopped { revision } if revision == backups.revision => backups.is_stopping = false,
        BackupCommand::Begin { now } if backups.policy.is_some() && backups.running().is_none() => begin(backups, now),
        BackupCommand::Reached { point, backup } => {
            backups.newest_point = backups.newest_point.max(Some(point));
            backups.finished = backup.filter(|backup| *backup == backups.begun).or(backups.finished);
        }
        BackupCommand::Troubled { problem } if backups.policy.is_some() => backups.problem = problem,
        BackupCommand::Identify { .. }
        | BackupCommand::Stopped { .. }
        | BackupCommand::Begin { .. }
        | BackupCommand::Troubled { .. } => {}
    }
    Applied::Recorded
}

/// Backups stay in order even if a clock is set back.
fn begin(backups: &mut Backups, now: Moment) {
    backups.begun = now.max(Moment(backups.begun.0 + 1));
    backups.revision += 1;
}
