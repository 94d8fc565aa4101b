//! A portal that the client does not execute at once, and how long portals and cursors last.

use super::Session;
use super::dispatch::{Completion, Manner, Portal, Progress};
use super::prepare::Body;
use crate::executor::{Formats, Origin, Work, statement};
use howdah_common::error::SqlResult;
use howdah_common::ids::GroupId;

/// When a portal or a cursor was made.
#[derive(Clone, Copy, Default)]
pub struct Birth {
    /// In microseconds since 1970.
    pub time: u64,
    /// How far its transaction's history had come. `None` once that transaction has committed.
    pub milestones: Option<usize>,
}

/// A Bind that nothing but Describe has followed. No group has heard of it.
pub struct JustBound {
    pub portal: String,
    /// Where its answer stands in the output.
    pub position: usize,
}

impl Session {
    pub(super) fn birth(&self) -> Birth {
        Birth { time: crate::coordinator::now(), milestones: Some(self.executor.milestones()) }
    }

    /// Does what PostgreSQL does at Bind: it reads the parameters, and a query takes its snapshot.
    pub(super) async fn open_portal(&mut self, bound: JustBound) -> SqlResult<()> {
        let Some(mut portal) = self.portals.remove(&bound.portal) else { return Ok(()) };
        if matches!(&portal.prepared.body, Body::Query(query) if query.can_wait_in_portal()) {
            let manner = Manner { limit: 1, only_opens: true, ..Manner::default() };
            self.advance(&bound.portal, &mut portal, manner).await.map(|completion| {
                if let Completion::Suspended(suspended) = completion {
                    portal.progress = Progress::Suspended(suspended);
                }
            })
        } else {
            self.check_parameters(&portal).await
        }
        .inspect_err(|_| drop(self.executor.client.retract(bound.position)))?;
        self.portals.insert(bound.portal, portal);
        Ok(())
    }

    async fn check_parameters(&mut self, portal: &Portal) -> SqlResult<()> {
        if portal.parameters.is_empty() {
            return Ok(());
        }
        self.executor.begin_statement();
        self.executor.begin_regardless();
        let nothing = statement("SELECT", &portal.parameters, &Formats::default(), 0);
        self.executor.collect_work(vec![Work::new(GroupId::HOME, Origin::Analysis, vec![nothing])]).await.map(drop)
    }

    /// After `ROLLBACK TO`, which has closed in the groups whatever was made since the savepoint.
    pub(super) fn drop_undone_portals(&mut self) {
        let savepoint = Some(self.executor.milestones());
        self.portals.retain(|_, portal| portal.birth.milestones < savepoint);
        self.cursors.retain(|_, cursor| cursor.birth.milestones < savepoint);
    }

    /// After `RELEASE`, which hands them to the savepoint before.
    pub(super) fn inherit_portals(&mut self) {
        let present = Some(self.executor.milestones());
        let cursors = self.cursors.values_mut().map(|cursor| &mut cursor.birth);
        for birth in self.portals.values_mut().map(|portal| &mut portal.birth).chain(cursors) {
            birth.milestones = birth.milestones.min(present);
        }
    }

    pub(super) fn keep_held_cursors(&mut self) {
        self.cursors.values_mut().filter(|cursor| cursor.is_held).for_each(|cursor| cursor.birth.milestones = None);
    }

    pub(super) fn drop_transaction_state(&mut self) {
        self.postponed_modes.clear();
        self.portals.clear();
        self.cursors.retain(|_, cursor| cursor.birth.milestones.is_none());
    }
}
