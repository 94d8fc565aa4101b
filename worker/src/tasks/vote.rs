//! A lease's part in a distributed commit. It sees the commit through even if the coordinator dies.

use super::lease::{DONE, Lease};
use crate::commit::{Registered, finish_prepared, learn_outcome};
use crate::postgres::connection::ConnectionError;
use crate::postgres::script::Script;
use howdah_common::error::{Diagnostic, SqlState};
use howdah_common::prepared_name::PreparedName;
use howdah_proto::tasks::event::End;
use howdah_proto::tasks::request::Kind;
use howdah_proto::tasks::{Task, Vote};
use std::time::Duration;

/// How long a vote waits for its verdict before the workers settle the transaction among themselves.
const OVERDUE_VERDICT: Duration = Duration::from_secs(10);

/// The task prepares the transaction or, on the decider, adds the decision row. The lease always ends.
pub async fn take_part(lease: &mut Lease<'_>, task: &Task, vote: Vote) -> bool {
    let worker = lease.worker;
    let mut script = Script::default();
    // In a failed transaction, PREPARE TRANSACTION rolls back and reports no error.
    let is_sound = lease.connection.as_ref().is_some_and(|connection| connection.can_commit());
    let Some(name) = vote.prepared_name.parse::<PreparedName>().ok().filter(|_| is_sound) else {
        lease.release().await;
        lease.port.send(&mut script, Some(End::Unavailable("the transaction cannot commit".into())));
        return false;
    };

    let end = lease.perform(task, &mut script).await;
    let has_voted = end == DONE && !script.failed;
    fail::fail_point!("worker-after-vote");
    if !vote.decides || !has_voted {
        lease.release().await;
    }
    if !has_voted {
        lease.report(&mut script, end);
        // With no proposal there can be no commit, and the PREPARE may have gone through before the connection broke.
        if !vote.decides {
            finish_prepared(worker, &name, false).await;
        }
        return false;
    }

    let registered = worker.gate.register_commit(vote.shards);
    script.proposal = Some(registered.proposal);
    lease.report(&mut script, DONE);
    let verdict = tokio::time::timeout(OVERDUE_VERDICT, await_verdict(lease, &registered)).await.ok().flatten();
    fail::fail_point!("worker-after-verdict");
    let end = if vote.decides {
        let end = decide(lease, &vote, &registered, verdict == Some(true), &mut script).await;
        worker.deciders.note_unswept(&name.database);
        end
    } else {
        let commit = match verdict {
            Some(commit) => commit,
            None => {
                let resolution = learn_outcome(worker, &name).await;
                tracing::info!(transaction = %name.transaction, resolution.committed, "resolved a transaction in doubt");
                registered.stamp_at_most(resolution.stamp.unwrap_or_default());
                resolution.committed
            }
        };
        if commit {
            registered.await_commit_turn().await;
            worker.raise_schema_version(vote.schema_version);
        }
        finish_prepared(worker, &name, commit).await;
        DONE
    };
    drop(registered);
    fail::fail_point!("worker-after-commit");
    // Without a verdict nobody waits for this; a late one is turned away, and its coordinator asks the decider.
    if verdict.is_some() {
        lease.report(&mut script, end);
    }
    false
}

async fn await_verdict(lease: &mut Lease<'_>, registered: &Registered<'_>) -> Option<bool> {
    while !lease.port.closed {
        match lease.port.receive().await {
            Some(Kind::Stamp(stamp)) => registered.stamp(stamp),
            Some(Kind::Verdict(verdict)) => return Some(verdict.commit),
            _ => {}
        }
    }
    None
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
        registered.await_commit_turn().await;
        lease.worker.raise_schema_version(vote.schema_version);
        // No cancel reaches this COMMIT.
        match connection.run_sql("COMMIT").await {
            Ok(output) => script.pass_on(&output),
            Err(ConnectionError::Postgres(error)) => script.fail(error),
            Err(ConnectionError::Io(error)) => (end, lease.connection) = (End::Broken(error.to_string()), None),
        }
    } else if commit {
        let message = "the transaction was rolled back because its commit stalled";
        script.fail(Diagnostic::new("ERROR", SqlState::SERIALIZATION_FAILURE.0, message));
    }
    lease.release().await;
    end
}
