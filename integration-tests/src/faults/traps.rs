//! Stops a running daemon at a failpoint. Each step has a file, which lists the daemons that may stop there.

use super::plan::{MOVE_STEPS, STEPS};
use crate::Cluster;
use std::path::{Path, PathBuf};

pub struct Traps {
    directory: PathBuf,
}

/// It catches the first of its daemons to reach the step, and no other.
pub struct SetTrap {
    file: PathBuf,
    daemons: Vec<String>,
}

impl Traps {
    pub fn new(directory: &Path) -> Traps {
        Traps { directory: directory.into() }
    }

    /// What every daemon needs in `FAILPOINTS`.
    pub fn failpoints(&self) -> String {
        let action = |step: &&str| format!("{step}=return({})", self.directory.join(step).display());
        STEPS.iter().chain(&MOVE_STEPS).map(action).collect::<Vec<_>>().join(";")
    }

    pub fn set(&self, cluster: &Cluster, step: &str, daemons: Vec<String>) -> SetTrap {
        let file = self.directory.join(step);
        let pids: String = daemons.iter().map(|name| format!("{}\n", cluster.process(name).pid)).collect();
        std::fs::write(&file, pids).expect("cannot set a trap");
        SetTrap { file, daemons }
    }
}

impl SetTrap {
    pub fn catch(&self, cluster: &Cluster) -> Option<String> {
        self.daemons.iter().find(|name| cluster.is_paused(name)).cloned()
    }

    /// Returns false if it is too late: a daemon has stopped, or is about to.
    pub fn remove(&self) -> bool {
        std::fs::remove_file(&self.file).is_ok()
    }
}
