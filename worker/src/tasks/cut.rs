//! Starts a statement whose snapshot must agree with those that it takes on other groups.

use super::port::{Port, cancellation};
use crate::Worker;
use crate::commit::Registered;
use crate::postgres::connection::Connection;
use crate::postgres::script::Script;
use howdah_common::error::{Diagnostic, SqlState};
use howdah_common::failpoint;
use howdah_proto::tasks::request::Kind;
use howdah_proto::tasks::{Action, Cut, Task};
use std::io;

/// Returns once the task's last statement has its snapshot, or has failed. The rest of the script is then under way.
pub async fn start(
    worker: &Worker,
    port: &mut Port,
    connection: &mut Connection,
    script: &mut Script,
    task: &Task,
) -> io::Result<()> {
    let socket_path = worker.pool.socket_path();
    let (statement, leading) = task.statements.split_last().ok_or_else(|| io::Error::other("the task is empty"))?;

    let run = |connection: &mut Connection, script: &mut Script, name| {
        script.bind(connection, statement, name, task.cut() == Cut::AtBind);
        if statement.action() != Action::Open {
            script.execute(connection, statement);
        }
        script.sync(connection);
    };

    if let Some(offer) = task.offer {
        let accepted = worker.gate.accept(offer);
        if accepted.is_some() {
            leading.iter().for_each(|statement| script.push(connection, statement));
            run(connection, script, None);
            port.relay(connection, script, socket_path, |script| script.has_snapshot).await?;
        }
        if accepted.is_some_and(|since| worker.gate.is_undisturbed(since)) {
            script.proposal = Some(offer);
        } else {
            script.proposal = Some(worker.gate.counter());
            abort(port, script, SqlState::OFFER_DECLINED, "a distributed commit has overtaken the cut");
        }
        return Ok(());
    }

    // Table locks come first: commits wait for a registered cut, so it must not wait for a lock.
    leading.iter().for_each(|statement| script.push(connection, statement));
    let name = script.describe(connection, statement, true);
    script.flush(connection);
    port.relay(connection, script, socket_path, |_| false).await?;
    if script.failed {
        return Ok(());
    }

    let Some(cut) = agree_on_stamp(worker, port, script).await else {
        script.fail(cancellation());
        script.sync(connection);
        return Ok(());
    };
    failpoint::reach("worker-before-snapshot");
    run(connection, script, Some(name));
    port.relay(connection, script, socket_path, |script| script.has_snapshot).await?;
    if !cut.finish() && !script.failed {
        let message = "could not serialize access because a snapshot of several worker groups took too long";
        abort(port, script, SqlState::SERIALIZATION_FAILURE, message);
    }
    Ok(())
}

/// Stops a statement whose snapshot must not be used.
fn abort(port: &mut Port, script: &mut Script, state: SqlState, message: &str) {
    script.drop_results();
    script.fail(Diagnostic::new("ERROR", state.0, message));
    port.cancelled = true;
}

/// Returns when the snapshot may be taken, or with `None` if the task is cancelled.
async fn agree_on_stamp<'a>(worker: &'a Worker, port: &mut Port, script: &mut Script) -> Option<Registered<'a>> {
    let mut cut: Option<Registered> = None;
    let mut request = Some(Kind::Propose(Default::default()));
    while !port.cancelled {
        match request {
            Some(Kind::Propose(_)) => {
                let registered = port.unless_cancelled(worker.gate.register_cut()).await?;
                script.proposal = Some(registered.proposal);
                port.send(script, None);
                cut = Some(registered);
            }
            Some(Kind::Withdraw(_)) => cut = None,
            Some(Kind::Stamp(stamp)) => {
                let cut = cut?;
                cut.stamp(if failpoint::is_planted("planted-torn-cut") { Default::default() } else { stamp });
                port.unless_cancelled(cut.await_turn()).await?;
                return Some(cut);
            }
            _ => {}
        }
        request = port.receive().await;
    }
    None
}
