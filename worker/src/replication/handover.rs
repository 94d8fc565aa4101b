//! A primary's side of a switchover: it lets its transactions end, gives new ones back, and shuts PostgreSQL down.

use super::Door;
use crate::Worker;
use crate::postgres::supervisor::Supervisor;
use howdah_common::group::{Group, Standby, Transition};
use howdah_proto::replication::Handover;
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// For how long new transactions are held, in one attempt after another. One that is held here may have a lock
/// elsewhere that an open one waits for, and only letting it through again ends that.
const HOLDS: [Duration; 5] = [
    Duration::from_millis(250),
    Duration::from_millis(500),
    Duration::from_secs(1),
    Duration::from_secs(2),
    Duration::from_secs(4),
];
const RESPITE: Duration = Duration::from_millis(250);
const POLL: Duration = Duration::from_millis(5);
/// How long sessions' connections are examined, and coordinators given to take their requests back.
const RETURN_PATIENCE: Duration = Duration::from_secs(2);

/// Returns once the worker has handed over, and the switchover has happened or been called off.
pub(super) async fn when_asked(worker: &Worker, supervisor: &Supervisor) -> anyhow::Result<()> {
    let member = &worker.member;
    loop {
        member.await_group(is_ready_to_switch).await;
        let has_drained = tokio::select! {
            has_drained = drain(worker) => has_drained,
            _ = member.await_group(|group| !is_ready_to_switch(group)) => {
                worker.mandate.set_door(Door::Open);
                continue;
            }
        };
        if has_drained {
            break;
        }
        member.note_handover(Handover::Failed);
        member.await_end_of_switch().await;
    }
    member.note_handover(Handover::UnderWay);
    return_leases(worker, true).await;
    timeout(RETURN_PATIENCE, worker.monitor.dismiss_other_readers()).await.ok();
    supervisor.halt().await?;
    member.note_handover(Handover::Done);
    tracing::info!("handed the group over");
    member.await_end_of_switch().await;
    Ok(())
}

fn is_ready_to_switch(group: &Group) -> bool {
    let Some(Transition::Switching { successor }) = &group.transition else { return false };
    group.standbys.get(successor).is_some_and(Standby::is_synchronous)
}

/// Returns whether nothing runs any more. New leases are then being held.
async fn drain(worker: &Worker) -> bool {
    // The one at shutdown then has little to write while sessions wait.
    worker.monitor.checkpoint().await.ok();
    for hold in HOLDS {
        worker.mandate.set_door(Door::Holding);
        let quiet = async {
            // A lease that came just before the door closed shows at the second look.
            let mut quiet_looks = 0;
            while quiet_looks < 2 {
                sleep(POLL).await;
                let is_quiet = worker.streams.are_at_rest() && !worker.pool.has_unread_settings();
                quiet_looks = if is_quiet { quiet_looks + 1 } else { 0 };
            }
        };
        if timeout(hold, quiet).await.is_ok() {
            return true;
        }
        worker.mandate.set_door(Door::Open);
        sleep(RESPITE).await;
    }
    false
}

/// Gives the coordinators back what has not begun to run. Only a sound PostgreSQL is asked what sessions have left on it.
pub(super) async fn return_leases(worker: &Worker, is_sound: bool) {
    if is_sound {
        timeout(RETURN_PATIENCE, worker.pool.examine_parked()).await.ok();
    }
    worker.mandate.set_door(Door::Returning);
    let returned = async {
        while !worker.streams.have_ended() {
            sleep(POLL).await;
        }
    };
    timeout(RETURN_PATIENCE, returned).await.ok();
}
