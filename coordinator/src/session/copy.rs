//! Sends each `COPY` where it belongs. One that the home group can run is relayed as it is.

use super::Session;
use super::dispatch::{Manner, Portal};
use super::firing::fire;
use super::prepare::Body;
use crate::executor::{Formats, Origin, Piece, Work, statement};
use crate::schema;
use howdah_common::error::SqlResult;
use howdah_common::ids::GroupId;
use howdah_planner::{CopyPlan, Statement, plan_copy};
use howdah_proto::tasks::request::Kind;
use howdah_proto::tasks::{self, Action, Cut, Empty};
use pg_query::protobuf::CopyStmt;

impl Session {
    pub(super) async fn copy(&mut self, copy: &CopyStmt, statement: &Statement, portal: &Portal) -> SqlResult<String> {
        if copy.query.is_some() {
            let prepared = self.prepare_inner(statement, &[]).await?;
            return match &prepared.body {
                Body::Query(query) if !query.plan.is_plain || !query.plan.effects.reference_targets.is_empty() => {
                    self.copy_out(copy, statement, prepared).await
                }
                _ => self.copy_at_home(copy, portal).await,
            };
        }
        match self.consult(&[], |context| plan_copy(statement, context)).await? {
            CopyPlan::Home => self.copy_at_home(copy, portal).await,
            CopyPlan::Reference { code, .. } => {
                self.executor.transaction.open_implicitly();
                self.executor.share_clock(&code).await?;
                schema::before_reference_write(&mut self.executor).await?;
                let tag = self.copy_at_home(copy, portal).await?;
                schema::after_reference_write(&mut self.executor).await.map(|()| tag)
            }
            CopyPlan::Out { query } => {
                let prepared = self.prepare(&query, &[]).await?;
                self.copy_out(copy, statement, prepared).await
            }
            CopyPlan::In(plan) => {
                self.executor.transaction.open_implicitly();
                self.executor.share_clock(&plan.code).await?;
                fire(&mut self.executor, &plan.firings.before).await?;
                if plan.has_global_index {
                    self.executor.watch_indexes();
                }
                let count = crate::copy::load(&mut self.executor, statement, &plan).await?;
                if plan.code.checks_roles {
                    self.executor.check_roles_untouched().await?;
                }
                if !plan.defaults.is_empty() {
                    self.executor.secure_draws().await?;
                }
                if plan.code.notifies {
                    self.executor.relay_notifications().await?;
                }
                self.executor.apply_index_changes().await?;
                fire(&mut self.executor, &plan.firings.after).await.map(|()| format!("COPY {count}"))
            }
        }
    }

    async fn copy_at_home(&mut self, copy: &CopyStmt, portal: &Portal) -> SqlResult<String> {
        if !copy.is_from || !copy.filename.is_empty() {
            return self.relay_home(Origin::Client, portal, Manner::default()).await;
        }
        let executor = &mut self.executor;
        let relayed = statement(&portal.prepared.text, &[], &Formats::default(), 0);
        let relayed = tasks::Statement { action: Action::StreamIn.into(), ..relayed };
        let mut flight =
            executor.launch(vec![Work::new(GroupId::HOME, Origin::Client, vec![relayed]).opaque()], Cut::None).await?;
        if let Some(Piece::Message(response)) = executor.pull(&mut flight).await? {
            executor.client().forward(&response).await?;
            let mut sent = 0;
            while let Some(data) = executor.client().read_copy_data().await? {
                executor.stream_in(&mut flight, &mut sent, data).await?;
            }
            executor.signal(&flight.members[0], Kind::CopyDone(Empty {}));
        }
        executor.drain(&mut flight).await?;
        Ok(flight.members[0].tag())
    }
}
