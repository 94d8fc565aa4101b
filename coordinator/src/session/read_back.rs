//! Finds out which settings a query, a function or a commit has changed, in whichever group it ran.

use super::Session;
use super::dispatch::Portal;
use super::settings::{IDENTITY, TRANSACTION_MODES, is_custom, watched};
use crate::executor::{Call, Holding, Origin, Reply, Settings, Work};
use howdah_common::error::SqlResult;
use howdah_common::ids::GroupId;
use howdah_common::quote;
use howdah_planner::plan::SettingChanges;
use howdah_proto::tasks::Residue;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

const READ: &str = "SELECT * FROM howdah.read_settings($1, $2)";
const NAMES_IN_CODE: &str = "SELECT * FROM howdah.setting_names_in_code($1)";
/// The row by which [`READ`] says that the connection listens.
const LISTENS: &str = "listen";

#[derive(Default)]
pub struct ReadBack {
    /// The settings that the transaction has changed outside the home group, and where.
    pub setters: BTreeMap<String, GroupId>,
    /// The custom settings that the database's code names, and the scope in which it did.
    names_in_code: Option<(u64, Vec<String>)>,
    /// A custom setting may have been assigned by a computed name. PostgreSQL does not list those.
    pub may_lack_names: bool,
}

/// The words in a statement's strings and parameters that could name custom settings.
fn names_in(portal: &Portal) -> Vec<String> {
    let strings = portal.prepared.text.split('\'').skip(1);
    let values = portal.parameters.iter().filter_map(|parameter| std::str::from_utf8(parameter.value.as_ref()?).ok());
    let words =
        strings.chain(values).flat_map(|text| text.split(|it: char| !it.is_alphanumeric() && !"_$.".contains(it)));
    let is_name = |word: &&str| {
        is_custom(word) && word.split('.').all(|part| part.starts_with(|it: char| it.is_alphabetic() || it == '_'))
    };
    words.filter(is_name).map(str::to_lowercase).filter(|name| !name.starts_with("howdah.")).collect()
}

/// Reads these custom settings and the ones already known, and with `reads_all` every built-in one as well.
fn read_call(known: &Settings, names: &[String], reads_all: bool) -> Call {
    let names = names.iter().map(String::as_str).chain(known.assigned().map(|(name, _)| name));
    let names = names.filter(|name| is_custom(name)).chain(watched().filter(|_| reads_all).map(|name| name as &str));
    Call::new(Origin::Planning, READ).bind(quote::array(names.map(Some))).bind(reads_all)
}

/// `known` as one group's reply has it.
fn as_read(known: &Settings, reply: &Reply, reads_all: bool) -> Settings {
    let mut settings = known.clone();
    let is_listed = |name| reads_all && !is_custom(name) && !IDENTITY.contains(&name);
    known.assigned().filter(|&(name, _)| is_listed(name)).for_each(|(name, _)| settings.assign(name, None));
    for row in &reply.rows {
        let [Some(name), Some(value), Some(is_assigned)] = &row[..] else { continue };
        if is_assigned == "t" && !TRANSACTION_MODES.contains(&name.as_str()) {
            settings.assign(name, Some(value));
        }
        if let Some(name) = watched().find(|watched| watched == name) {
            settings.observe(name, value);
        }
    }
    settings
}

fn copy_setting(name: &str, from: &Settings, to: &mut Settings) {
    to.assign(name, from.assignment(name));
    watched().filter(|watched| watched.eq_ignore_ascii_case(name)).for_each(|name| to.observe(name, from.value(name)));
}

impl Session {
    pub(super) async fn read_settings_after_query(
        &mut self,
        changes: &SettingChanges,
        portal: &Portal,
    ) -> SqlResult<()> {
        let bound = changes.parameters.iter().filter_map(|&index| portal.parameters.get(index)?.value.as_deref());
        let mut names: Vec<_> =
            changes.names.iter().cloned().chain(bound.map(|name| String::from_utf8_lossy(name).into())).collect();
        let reads_all = changes.computed || !names.iter().all(|name| is_custom(name));
        if changes.computed {
            self.read_back.may_lack_names = true;
            names.extend(names_in(portal).into_iter().chain(self.names_in_code().await?));
        }
        self.note_setting_change(true, true);
        self.read_settings(&names, reads_all).await
    }

    /// After `DO`, `CALL` or a function call.
    pub(super) async fn read_settings_after_code(&mut self, code: &str) -> SqlResult<()> {
        self.note_setting_change(true, true);
        self.read_back.may_lack_names = true;
        let names = self.seek_names(code).await?;
        self.read_settings(&names, true).await
    }

    /// Before a query, which may read on shards what only the home group knows of.
    pub(super) async fn read_named_settings(&mut self, portal: &Portal) -> SqlResult<()> {
        if !portal.prepared.text.to_ascii_lowercase().contains("current_setting") {
            return Ok(());
        }
        let mut names = names_in(portal);
        names.retain(|name| self.executor.settings.assignment(name).is_none());
        if !names.is_empty() {
            self.read_settings(&names, false).await?;
            // Otherwise they may be this transaction's own.
            if !self.executor.transaction.setting_changes.local && !self.executor.transaction.setting_changes.lasting {
                self.executor.transaction.settings_at_start = self.executor.settings.clone();
            }
        }
        Ok(())
    }

    async fn seek_names(&mut self, code: &str) -> SqlResult<Vec<String>> {
        let reply = self.executor.call(GroupId::HOME, Call::new(Origin::Planning, NAMES_IN_CODE).bind(code)).await?;
        Ok(reply.rows.into_iter().flatten().flatten().collect())
    }

    async fn names_in_code(&mut self) -> SqlResult<Vec<String>> {
        let scope = self.executor.scope().id;
        let names = match self.read_back.names_in_code.take() {
            Some((known, names)) if known == scope => names,
            _ => self.seek_names("").await?,
        };
        self.read_back.names_in_code = Some((scope, names.clone()));
        Ok(names)
    }

    async fn read_settings(&mut self, names: &[String], reads_all: bool) -> SqlResult<()> {
        let known = self.executor.settings.clone();
        let mut groups = std::mem::take(&mut self.executor.leases.changing_settings);
        groups.insert(GroupId::HOME);
        let call = read_call(&known, names, reads_all);
        let replies = self.executor.call_each(groups.iter().map(|&group| (group, call.clone())).collect()).await?;
        let mut settings = Settings::clone(&known);
        for (&group, reply) in groups.iter().zip(&replies) {
            let read = as_read(&known, reply, reads_all);
            let names: BTreeSet<_> = known.assigned().chain(read.assigned()).map(|(name, _)| name).collect();
            for name in names.into_iter().filter(|name| known.assignment(name) != read.assignment(name)) {
                copy_setting(name, &read, &mut settings);
                if group != GroupId::HOME && self.executor.transaction.is_open() {
                    self.read_back.setters.insert(name.into(), group);
                } else {
                    self.read_back.setters.remove(name);
                }
            }
            if group == GroupId::HOME {
                read.effective.iter().for_each(|(name, value)| settings.observe(name, value));
                self.note_listening(reply);
            }
        }
        self.adopt(settings)
    }

    fn note_listening(&mut self, reply: &Reply) {
        let listens = reply.rows.iter().any(|row| row.first().is_some_and(|name| name.as_deref() == Some(LISTENS)));
        self.listening.may_have_changed = listens || self.listening.is_wanted();
    }

    /// Before a commit, so that the connections which will be asked are not given to other sessions first.
    pub(super) async fn hold_changed_connections(&mut self) -> SqlResult<()> {
        let transaction = &mut self.executor.transaction;
        if !transaction.setting_changes.lasting {
            return Ok(());
        }
        self.read_back.setters.retain(|_, &mut group| transaction.participant(group).is_some());
        let groups: BTreeSet<_> = self.read_back.setters.values().copied().chain([GroupId::HOME]).collect();
        let held = groups.into_iter().filter(|&group| transaction.participant(group).is_some());
        let hold = |group| Work { residue: Residue::Settings, ..Work::new(group, Origin::InternalControl, Vec::new()) };
        let works = held.map(hold).collect();
        self.executor.leases.changing_settings.clear();
        self.executor.begin_regardless();
        self.executor.collect_work(works).await.map(drop)
    }

    /// After a commit. If the groups cannot say which changes last, the session cannot go on.
    pub(super) async fn drop_local_settings(&mut self) {
        let executor = &mut self.executor;
        let (start, end) = (executor.transaction.settings_at_start.clone(), executor.settings.clone());
        executor.settings = Arc::new(start.remembering(&end));
        if executor.transaction.setting_changes.lasting && self.read_lasting_settings(&start, &end).await.is_err() {
            self.executor.client.is_broken = true;
        }
    }

    async fn read_lasting_settings(&mut self, start: &Settings, end: &Settings) -> SqlResult<()> {
        let built_in = |settings: &Settings| -> Vec<_> {
            let assigned = settings.assigned().filter(|(name, _)| !is_custom(name));
            assigned.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
        };
        let reads_all = built_in(start) != built_in(end);
        let (known, setters) = (self.executor.settings.clone(), std::mem::take(&mut self.read_back.setters));
        let mut settings = Settings::clone(&known);
        for group in std::mem::take(&mut self.executor.leases.changing_settings) {
            let reply = self.executor.call_aside(Holding::Passing, group, read_call(end, &[], reads_all)).await?;
            let read = as_read(&known, &reply, reads_all);
            if group == GroupId::HOME {
                settings = read;
                self.note_listening(&reply);
            } else {
                setters
                    .iter()
                    .filter(|&(_, &setter)| setter == group)
                    .for_each(|(name, _)| copy_setting(name, &read, &mut settings));
            }
        }
        self.adopt(settings)
    }
}
