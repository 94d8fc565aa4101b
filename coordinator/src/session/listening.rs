//! Brings notifications to a session that is idle. The home group has its channels, and is passed most notifications
//! of code on shards. A `NOTIFY` in dynamic SQL stays in its shard's group, so the session listens in every group.

use super::Session;
use crate::executor::{Call, Formats, Holding, Origin, statement};
use crate::link::LeaseId;
use howdah_common::error::{SqlError, SqlResult};
use howdah_common::ids::GroupId;
use howdah_common::quote;
use howdah_proto::tasks::{Residue, Task};
use std::collections::BTreeMap;

const CHANNELS: &str = "SELECT * FROM pg_catalog.pg_listening_channels()";
const MAY_NOTIFY: &str = "SELECT howdah.code_notifies()";

#[derive(Default)]
pub struct Listening {
    pub may_have_changed: bool,
    channels: Vec<String>,
    /// Holds the session's home connection between statements.
    home: Option<LeaseId>,
    others: BTreeMap<GroupId, LeaseId>,
    /// The cluster's groups when it last began to listen in them.
    groups: Vec<GroupId>,
}

impl Listening {
    pub fn is_wanted(&self) -> bool {
        self.may_have_changed || !self.channels.is_empty()
    }

    pub fn is_waiting(&self) -> bool {
        self.home.is_some()
    }
}

impl Session {
    /// Outside a transaction. A session that cannot listen would silently miss notifications, so an error here ends it.
    pub(super) async fn start_listening(&mut self) -> SqlResult<()> {
        if std::mem::take(&mut self.listening.may_have_changed) {
            let reply = self
                .executor
                .call_aside(Holding::Passing, GroupId::HOME, Call::new(Origin::Planning, CHANNELS))
                .await?;
            let channels = reply.rows.into_iter().flatten().flatten().collect();
            if std::mem::replace(&mut self.listening.channels, channels) != self.listening.channels {
                self.listen_in_other_groups().await?;
            }
        }
        if self.listening.channels.is_empty() {
            return Ok(());
        }
        let lease = self.executor.open_lease(GroupId::HOME, Holding::Passing)?;
        self.listening.home = Some(lease);
        self.executor.run_on(lease, GroupId::HOME, Task::default()).await?;
        self.check_listeners().await
    }

    pub(super) async fn stop_listening(&mut self) {
        if let Some(lease) = self.listening.home.take() {
            let released = self.executor.run_on(lease, GroupId::HOME, Task { release: true, ..Task::default() }).await;
            self.executor.client.is_broken |= released.is_err();
        }
    }

    /// While the session waits for its client.
    pub(super) async fn check_listeners(&mut self) -> SqlResult<()> {
        self.executor.follow_groups();
        if self.executor.groups() != self.listening.groups {
            self.listen_in_other_groups().await?;
        }
        let leases = &mut self.executor.leases;
        if self.listening.home.is_some_and(|lease| leases.is_lost(lease)) {
            return Err(SqlError::session_lost());
        }
        let lost: Vec<_> = self.listening.others.extract_if(.., |_, &mut lease| leases.is_lost(lease)).collect();
        lost.iter().for_each(|&(_, lease)| leases.forget(lease));
        let Some(&(group, _)) = lost.first() else { return Ok(()) };
        let cause = "the connection on which the session listens there has ended".into();
        self.go_on_without_listener(SqlError::WorkerUnavailable { group, cause }).await
    }

    async fn listen_in_other_groups(&mut self) -> SqlResult<()> {
        let Listening { channels, others, groups, .. } = &mut self.listening;
        *groups = self.executor.groups();
        let unwanted = others.extract_if(.., |group, _| channels.is_empty() || !groups.contains(group));
        unwanted.for_each(|(_, lease)| self.executor.leases.close(lease));
        if channels.is_empty() {
            return Ok(());
        }
        for group in self.executor.groups().into_iter().filter(|&group| group != GroupId::HOME) {
            if let Err(error) = self.listen_in(group).await {
                self.listening.others.remove(&group).into_iter().for_each(|lease| self.executor.leases.close(lease));
                self.go_on_without_listener(error).await?;
            }
        }
        Ok(())
    }

    /// One transaction replaces the channels, so those that stay miss nothing.
    async fn listen_in(&mut self, group: GroupId) -> SqlResult<()> {
        let lease = match self.listening.others.get(&group) {
            Some(&lease) => lease,
            None => self.executor.open_lease(group, Holding::Apart)?,
        };
        self.listening.others.insert(group, lease);
        let listens = self.listening.channels.iter().map(|channel| format!("LISTEN {}", quote::identifier(channel)));
        let statements = ["UNLISTEN *".into()].into_iter().chain(listens);
        let statements = statements.map(|sql| statement(&sql, &[], &Formats::default(), 0)).collect();
        self.executor.run_on(lease, group, Task { statements, residue: Residue::Any.into(), ..Task::default() }).await
    }

    /// Returns the error if a notification could come from a shard.
    async fn go_on_without_listener(&mut self, error: SqlError) -> SqlResult<()> {
        let reply =
            self.executor.call_aside(Holding::Apart, GroupId::HOME, Call::new(Origin::Planning, MAY_NOTIFY)).await?;
        if reply.value() == "f" { Ok(()) } else { Err(error) }
    }
}
