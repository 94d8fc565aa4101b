//! A lease's part in a distributed commit. It sees the commit through even if the coordinator dies.

use super::lease::{DONE, Lease};
use crate::Worker;
use crate::commit::{OVERDUE_VERDICT, Registered, await_exit, finish_prepared, learn_outcome};
use crate::postgres::connection::ConnectionError;
use crate::postgres::script::Script;
use howdah_common::error::{Diagnostic, SqlState};
use howdah_common::failpoint;
use howdah_common::prepared_name::PreparedName;
use howdah_proto::tasks::event::End;
use howdah_proto::tasks::request::Kind;
use howdah_proto::tasks::{Task, Vote};
use tokio::time::sleep;

/// The task prepares the transaction or, on the decider, adds the decision row. The lease always ends.
pub async fn take_part(lease: &mut Lease<'_>, task: &Task, vote: Vote) -> bool {
    let worker = lease.worker;
    let mut script = Script::default();
    // In a failed transaction, PREPARE TRANSACTION rolls back and reports no error.
    let backend = lease.connection.as_ref().filter(|connection| connection.can_commit()).map(|it| it.process_id);
    let Some((name, backend)) = vote.prepared_name.parse::<PreparedName>().ok().zip(backend) else {
        lease.release().await;
        lease.port.send(&mut script, Some(End::Unavailable("the transaction cannot commit".into())));
        return false;
    };

    failpoint::reach("worker-before-vote");
    let end = lease.perform(task, &mut script).await;
    let has_voted = end == DONE && !script.failed;
    failpoint::reach("worker-after-vote");
    if !vote.decides || !has_voted {
        lease.release().await;
    }
    if !has_voted {
        let is_broken = matches!(end, End::Broken(_));
        lease.report(&mut script, end);
        // With no proposal there can be no commit, and the PREPARE may have gone through before the connection broke.
        if !vote.decides && is_broken {
            await_exit(worker, backend).await;
            finish_prepared(worker, &name, false).await;
        }
        return false;
    }

    let registered = worker.gate.register_commit(vote.shards);
    script.proposal = Some(registered.proposal);
    lease.report(&mut script, DONE);
    let verdict = tokio::time::timeout(OVERDUE_VERDICT, await_verdict(lease, &registered)).await.ok().flatten();
    failpoint::reach("worker-after-verdict");
    let end = if vote.decides {
        let end = decide(lease, &vote, &registered, verdict == Some(true), &mut script).await;
        if matches!(end, End::Broken(_)) {
            lease.report(&mut script, end);
            // The lease's candidate makes doubts wait meanwhile, and `registered` makes readers wait.
            await_exit(worker, backend).await;
            worker.deciders.note_unswept(&name.database);
            return false;
        }
        worker.deciders.note_unswept(&name.database);
        end
    } else {
        let commit = match verdict {
            Some(commit) => commit,
            None => {
                let resolution = learn_outcome(worker, &name).await;
                tracing::info!(transaction = %name.transaction, resolution.committed, "resolved a transaction in doubt");
                registered.resolve(&resolution);
                resolution.committed
            }
        };
        if commit {
            await_commit_turn(worker, &vote, &registered).await;
        }
        finish_prepared(worker, &name, commit && !failpoint::is_planted("planted-lost-commit")).await;
        DONE
    };
    drop(registered);
    failpoint::reach("worker-after-commit");
    // Without a verdict nobody waits for this; a late one is turned away, and its coordinator asks the decider.
    if verdict.is_some() {
        lease.report(&mut script, end);
    }
    false
}

async fn await_verdict(lease: &mut Lease<'_>, registered: &Registered<'_>) -> Option<bool> {
    while !lease.port.closed {
        match lease.port.receive().await {
            Some(Kind::Stamp(stamp)) => {
                registered.stamp(stamp);
                failpoint::reach("worker-after-stamp");
            }
            Some(Kind::Verdict(verdict)) => return Some(verdict.commit),
            _ => {}
        }
    }
    None
}

async fn await_commit_turn(worker: &Worker, vote: &Vote, registered: &Registered<'_>) {
    registered.await_commit_turn(sleep).await;
    worker.raise_schema_version(vote.schema_version);
    failpoint::reach("worker-before-commit");
}

async fn decide(
    lease: &mut Lease<'_>,
    vote: &Vote,
    registered: &Registered<'_>,
    commit: bool,
    script: &mut Script,
) -> End {
    let mut end = DONE;
    let may_commit = commit && lease.candidate.as_ref().is_some_and(|candidate| candidate.claim());
    if let Some(connection) = lease.connection.as_mut().filter(|_| may_commit) {
        await_commit_turn(lease.worker, vote, registered).await;
        // No cancel reaches this COMMIT.
        let mut commit = Script::default();
        if lease.worker.mandate.has_standbys() {
            super::durable::insist(connection, &mut commit);
        }
        commit.push_sql(connection, "COMMIT", &[]);
        match connection.run(commit).await {
            Ok(output) => script.pass_on(&output),
            Err(ConnectionError::Postgres(error)) => script.fail(error),
            Err(ConnectionError::Io(error)) => end = lease.lose_connection(&error),
        }
    } else if commit {
        let message = "the transaction was rolled back because its commit stalled";
        script.fail(Diagnostic::new("ERROR", SqlState::SERIALIZATION_FAILURE.0, message));
    }
    lease.release().await;
    end
}
