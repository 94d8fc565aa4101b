//! Jobs as people see them, in the admin API and in SQL.

use crate::Coordinator;
use futures::future::join_all;
use howdah_common::catalog::Catalog;
use howdah_common::ids::JobId;
use howdah_common::jobs::{Goal, Job, Transfer, TransferState};
use howdah_proto::scaling::{self as proto, State};
use howdah_proto::sync::Stage;
use std::collections::BTreeSet;

impl Coordinator {
    /// It asks the workers how far the running transfers have come.
    pub async fn report_job(&self, catalog: &Catalog, id: JobId, job: &Job) -> proto::Job {
        let running: &BTreeSet<_> = &job.running().map(Transfer::id).collect();
        let report = async |transfer: &Transfer| {
            let mut report = describe(catalog, transfer);
            if running.contains(&transfer.id()) {
                let progress = self.progress_of(transfer).await;
                report.set_state(State::Running);
                report.stage = stage(progress.stage()).into();
                (report.copied_bytes, report.total_bytes) = (progress.copied_bytes, progress.total_bytes);
                report.problem = Some(progress.problem).filter(|problem| !problem.is_empty());
            }
            report
        };
        let transfers = join_all(job.transfers.iter().map(report)).await;
        let any = |state: &State| transfers.iter().any(|transfer| transfer.state() == *state);
        let state = [State::Running, State::Failed, State::Stopped].into_iter().find(any).unwrap_or(State::Done);
        proto::Job { id: id.0, purpose: job.purpose.clone(), started: job.started, state: state.into(), transfers }
    }
}

fn describe(catalog: &Catalog, transfer: &Transfer) -> proto::Transfer {
    let (state, problem) = match &transfer.state {
        TransferState::Pending => (State::Waiting, None),
        TransferState::Done => (State::Done, None),
        TransferState::Stopped => (State::Stopped, None),
        TransferState::Failed(cause) => (State::Failed, Some(cause.clone())),
    };
    let action = match transfer.order.goal {
        Goal::Move { .. } => "move",
        Goal::Replicate { .. } => "copy",
        Goal::Split { .. } => "split",
        Goal::Distribute { .. } => "distribute",
    };
    proto::Transfer {
        action: action.into(),
        shard: transfer.order.goal.source().map(|shard| shard.0),
        targets: transfer.pieces_by_group().into_keys().map(|group| catalog.name_of(group)).collect(),
        state: state.into(),
        problem,
        ..proto::Transfer::default()
    }
}

fn stage(stage: Stage) -> &'static str {
    match stage {
        Stage::Absent | Stage::Preparing => "preparing",
        Stage::Copying => "copying",
        Stage::Indexing => "indexing",
        Stage::CatchingUp => "catching up",
        Stage::Comparing => "comparing",
        Stage::Current => "finishing",
        Stage::Broken => "starting again",
    }
}
