//! Changes to a session's settings. The home group makes each change, and the session reads the result back.

use super::Session;
use super::control::constant;
use super::dispatch::{Manner, Portal};
use crate::executor::{Call, FORCED, Formats, OBSERVED, Origin, REPORTED, Settings, Work, statement};
use bytes::BufMut;
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::frame::{self, backend};
use howdah_common::ids::{DatabaseId, GroupId};
use howdah_common::quote;
use howdah_planner::Statement;
use howdah_proto::tasks::Residue;
use pg_query::protobuf::{DiscardMode, DiscardStmt, VariableSetKind, VariableSetStmt};
use std::sync::Arc;

pub const IDENTITY: [&str; 2] = ["session_authorization", "role"];
pub const TRANSACTION_MODES: [&str; 3] = ["transaction_isolation", "transaction_read_only", "transaction_deferrable"];
/// What `SET SESSION CHARACTERISTICS` sets.
const DEFAULT_MODES: [&str; 3] =
    ["default_transaction_isolation", "default_transaction_read_only", "default_transaction_deferrable"];
const ASSIGN: &str = "SELECT pg_catalog.set_config($1, $2, $3)";
const DATABASE_ID: &str =
    "SELECT oid FROM pg_catalog.pg_database WHERE datname OPERATOR(pg_catalog.=) pg_catalog.current_database()";

pub fn watched() -> impl Iterator<Item = &'static str> {
    REPORTED.into_iter().chain(OBSERVED)
}

pub fn is_custom(name: &str) -> bool {
    name.contains('.')
}

impl Session {
    /// Connects as the client would to PostgreSQL, so that its refusals are the same.
    pub(super) async fn log_in(&mut self) -> SqlResult<()> {
        let mut tries = self.first_try();
        let database = loop {
            match self.show(vec![DATABASE_ID.into()], watched().collect(), Origin::Planning).await {
                Ok((settings, values)) => break self.adopt(settings).map(|()| values)?,
                Err(error) => self.try_again(&mut tries, error).await?,
            }
        };
        self.executor.complete_login(DatabaseId(database.first().and_then(|id| id.parse().ok()).unwrap_or_default()));
        Ok(())
    }

    pub(super) async fn set(&mut self, set: &VariableSetStmt, statement: &Statement) -> SqlResult<String> {
        let name = set.name.to_lowercase();
        let is_reset = matches!(set.kind(), VariableSetKind::VarReset | VariableSetKind::VarSetDefault);
        let names = match (set.kind(), name.as_str()) {
            (VariableSetKind::VarSetMulti, "transaction") => {
                self.warn_outside_block("SET TRANSACTION");
                return self.set_modes(&set.args).await.map(|()| "SET".into());
            }
            (VariableSetKind::VarSetValue, name) if TRANSACTION_MODES.contains(&name) => {
                return self
                    .set_mode(name, &set.args.first().and_then(constant).unwrap_or_default())
                    .await
                    .map(|()| "SET".into());
            }
            (VariableSetKind::VarSetMulti, "transaction snapshot") => {
                self.warn_outside_block("SET TRANSACTION");
                let name = set.args.first().and_then(constant).unwrap_or_default();
                return self.executor.import_snapshot(&name).await.map(|()| "SET".into());
            }
            (VariableSetKind::VarSetMulti, _) => DEFAULT_MODES.into(),
            (VariableSetKind::VarResetAll, _) => return self.reset_all(&statement.text).await.map(|()| "RESET".into()),
            (_, name) if name == "seed" || IDENTITY.contains(&name) || TRANSACTION_MODES.contains(&name) => Vec::new(),
            (_, name) => vec![name],
        };

        let mut statements = vec![statement.text.clone()];
        let default =
            self.defaults.assigned().find(|&(known, _)| is_reset && known == name).map(|(_, value)| value.to_owned());
        let assigns = !is_reset || default.is_some() || is_custom(&name);
        statements.extend(
            names
                .iter()
                .map(|name| format!("SHOW {}", name.split('.').map(quote::identifier).collect::<Vec<_>>().join("."))),
        );
        if let Some(default) = &default {
            // The connection's own default is not what the client's start-up packet said.
            let assign = ASSIGN.replace("$3", &set.is_local.to_string()).replace("$1", &quote::literal(&name));
            statements.insert(1, assign.replace("$2", &quote::literal(default)));
        }
        if name == FORCED {
            statements.push(format!("SET {} {FORCED} = on", if set.is_local { "LOCAL" } else { "" }));
        }
        let is_watched = |watched: &&str| match IDENTITY.contains(&name.as_str()) {
            true => IDENTITY.contains(watched) || *watched == "is_superuser",
            false => names.iter().any(|name| name.eq_ignore_ascii_case(watched)),
        };
        let (mut settings, values) =
            self.show(statements, watched().filter(is_watched).collect(), Origin::ClientControl).await?;
        self.note_setting_change(set.is_local, !set.is_local);
        for (name, value) in names.iter().rev().zip(values.iter().rev()) {
            settings.assign(name, assigns.then_some(value));
            self.read_back.setters.remove(*name);
        }
        if set.is_local && !self.executor.transaction.is_open() {
            settings = self.executor.settings.remembering(&settings);
        }
        self.adopt(settings)?;
        Ok(if set.kind() == VariableSetKind::VarReset { "RESET" } else { "SET" }.into())
    }

    /// Follows a statement that has called `pg_reload_conf` at home, since `ALTER SYSTEM` reaches every group.
    pub(super) async fn reload_other_groups(&mut self) -> SqlResult<()> {
        let reload = Call::new(Origin::Planning, "SELECT pg_catalog.pg_reload_conf()");
        let others = self.executor.groups().into_iter().filter(|&group| group != GroupId::HOME);
        self.executor.call_each(others.map(|group| (group, reload.clone())).collect()).await.map(drop)
    }

    /// Answers `SHOW`. The home group's value of one setting is not the session's.
    pub(super) async fn show_setting(&mut self, name: &str, portal: &Portal, manner: Manner) -> SqlResult<String> {
        let rows = match self.executor.settings.assignment(FORCED).cloned() {
            Some(value) if name.eq_ignore_ascii_case(FORCED) => vec![vec![Some(value)]],
            Some(value) if name.eq_ignore_ascii_case("all") => {
                let mut rows =
                    self.executor.call(GroupId::HOME, Call::new(Origin::ClientControl, "SHOW ALL")).await?.rows;
                if let Some([_, shown, _]) =
                    rows.iter_mut().find(|row| row[0].as_deref() == Some(FORCED)).map(Vec::as_mut_slice)
                {
                    *shown = Some(value);
                }
                rows
            }
            _ => return self.relay_home(Origin::ClientControl, portal, manner).await,
        };
        let unsent = &mut self.executor.client().unsent;
        if let Some(columns) = portal.prepared.columns.as_ref().filter(|_| manner.describes) {
            columns.encode(&portal.formats, unsent);
        }
        for row in rows {
            frame::write(unsent, backend::DATA_ROW, |body| {
                body.put_u16(row.len() as u16);
                row.iter().for_each(|value| frame::put_value(body, value.as_deref().map(str::as_bytes)));
            });
        }
        Ok("SHOW".into())
    }

    /// `sql` resets the settings of the home connection.
    async fn reset_all(&mut self, sql: &str) -> SqlResult<()> {
        let assign = |(name, value)| {
            format!("SELECT pg_catalog.set_config({}, {}, false)", quote::literal(name), quote::literal(value))
        };
        let statements = [sql.into()].into_iter().chain(self.defaults.assigned().map(assign)).collect();
        let (shown, _) = self.show(statements, watched().collect(), Origin::ClientControl).await?;
        self.note_setting_change(false, true);
        let mut settings = self.defaults.remembering(&shown);
        shown.effective.iter().for_each(|(name, value)| settings.observe(name, value));
        self.adopt(settings)
    }

    pub(super) async fn discard(&mut self, discard: &DiscardStmt, portal: &Portal) -> SqlResult<String> {
        if discard.target() == DiscardMode::DiscardAll && self.executor.transaction.is_open() {
            return Err(SqlError::raised(
                SqlState::ACTIVE_SQL_TRANSACTION,
                "DISCARD ALL cannot run inside a transaction block",
            ));
        }
        let tag = self.relay_home(Origin::ClientControl, portal, Manner::default()).await?;
        self.executor.forget_names();
        if discard.target() == DiscardMode::DiscardAll {
            self.executor.give_up_connections();
            self.statements.retain(|name, _| name.is_empty());
            self.cursors.clear();
            self.listening.may_have_changed = self.listening.is_wanted();
            self.read_back = Default::default();
            self.executor.settings = Arc::new(self.defaults.remembering(&self.executor.settings));
            let (settings, _) = self.show(Vec::new(), watched().collect(), Origin::Planning).await?;
            self.adopt(settings)?;
        }
        Ok(tag)
    }

    /// Runs `statements` at home and then shows the `watched` settings, which unlike a query takes no snapshot.
    /// Returns the session's settings with those values, and the values that `statements` returned.
    async fn show(
        &mut self,
        statements: Vec<String>,
        watched: Vec<&'static str>,
        origin: Origin,
    ) -> SqlResult<(Settings, Vec<String>)> {
        let own = statements.iter().map(|sql| statement(sql, &[], &Formats::default(), 0));
        let shows = watched.iter().map(|name| statement(&format!("SHOW {name}"), &[], &Formats::default(), 1));
        let work = Work {
            residue: if origin == Origin::ClientControl { Residue::Any } else { Residue::None },
            ..Work::new(GroupId::HOME, origin, own.chain(shows).collect())
        };
        let reply = self.executor.collect_work(vec![work]).await?.remove(0);
        let mut values: Vec<_> = reply.rows.into_iter().flatten().flatten().collect();
        let mut settings = Settings::clone(&self.executor.settings);
        let shown = values.split_off(values.len().saturating_sub(watched.len()));
        watched.into_iter().zip(shown).for_each(|(name, value)| settings.observe(name, &value));
        Ok((settings, values))
    }

    pub(super) fn note_setting_change(&mut self, local: bool, lasting: bool) {
        let transaction = &mut self.executor.transaction;
        if transaction.is_open() {
            transaction.setting_changes.local |= local;
            transaction.setting_changes.lasting |= lasting;
        }
    }

    pub(super) fn adopt(&mut self, mut settings: Settings) -> SqlResult<()> {
        if let Err(error) = check_supported(&settings) {
            // Outside a transaction the change has stuck to the connection.
            if !self.executor.transaction.is_open() {
                self.executor.give_up_connections();
            }
            return Err(error);
        }
        for (name, usual) in IDENTITY.into_iter().zip([self.executor.role.as_str(), "none"]) {
            let value = settings.value(name).to_owned();
            settings.assign(name, (value != usual).then_some(&value));
        }
        self.executor.settings = Arc::new(settings);
        if !self.executor.transaction.is_open() {
            self.executor.transaction.settings_at_start = self.executor.settings.clone();
        }
        Ok(())
    }
}

/// The coordinator must read a statement's text exactly as PostgreSQL will.
fn check_supported(settings: &Settings) -> SqlResult<()> {
    let encoding = settings.value("client_encoding");
    if !["UTF8", "UNICODE", "SQL_ASCII"].contains(&encoding) {
        let hint = "Use UTF8. To load a file in another encoding, give COPY the ENCODING option.";
        return Err(SqlError::unsupported(format!("client encoding {encoding} is not supported"), hint));
    }
    // Arrays travel between workers as text.
    if settings.value("array_nulls") != "on" {
        return Err(SqlError::unsupported(
            "array_nulls cannot be turned off",
            "Quote the elements that are the word NULL.",
        ));
    }
    if settings.value("standard_conforming_strings") != "on" {
        let hint = "Write strings that use backslash escapes as E'…'.";
        return Err(SqlError::unsupported("standard_conforming_strings cannot be turned off", hint));
    }
    Ok(())
}
