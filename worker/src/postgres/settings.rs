//! Brings a pooled connection's settings into line with a session's.

use super::connection::{Connection, ConnectionError};
use super::script::Script;
use howdah_common::quote;
use std::collections::BTreeSet;

/// They decide who may change the other settings, so they are lifted first and set last.
const IDENTITY: [&str; 2] = ["session_authorization", "role"];
/// A NULL value resets. What is already right is left alone, because setting it may need a privilege.
const APPLY: &str = "SELECT pg_catalog.count(pg_catalog.set_config(name, value, $3)) FROM ROWS FROM \
    (pg_catalog.unnest($1::pg_catalog.text[]), pg_catalog.unnest($2::pg_catalog.text[])) AS setting (name, value) \
    WHERE coalesce(value OPERATOR(pg_catalog.<>) pg_catalog.current_setting(name, true), true)";

#[derive(Default)]
pub struct AppliedSettings {
    /// `name NUL value NUL` for each.
    encoded: Vec<u8>,
    /// A rollback may have undone some of them.
    doubtful: bool,
    /// `encoded` and `doubtful` as they will be again when the transaction ends, if it has changed them.
    before_transaction: Option<(Vec<u8>, bool)>,
    /// Every name that was ever set. PostgreSQL never forgets a custom one: it reads as '' rather than as missing.
    names: BTreeSet<String>,
}

fn decode(encoded: &[u8]) -> impl Iterator<Item = (&str, &str)> {
    let mut parts = std::str::from_utf8(encoded).unwrap_or_default().split('\0');
    std::iter::from_fn(move || Some((parts.next()?, parts.next()?)))
}

impl AppliedSettings {
    pub fn are(&self, wanted: &[u8]) -> bool {
        !self.doubtful && self.encoded == wanted
    }

    /// Whether a session with these settings would see no trace of earlier ones.
    pub fn can_become(&self, wanted: &[u8]) -> bool {
        let mut custom = self.names.iter().filter(|name| name.contains('.'));
        custom.all(|name| decode(wanted).any(|(wanted, _)| wanted == name))
    }

    pub fn note_rollback(&mut self) {
        self.doubtful |= self.before_transaction.is_some();
    }

    pub fn note_transaction_end(&mut self) {
        if let Some(before) = self.before_transaction.take() {
            (self.encoded, self.doubtful) = before;
        }
    }

    pub fn note_reset(&mut self) {
        self.encoded.clear();
        self.doubtful = false;
    }

    /// The assignments, in order, that lead to `wanted`.
    fn changes<'a>(&'a self, wanted: &'a [u8]) -> Vec<(&'a str, Option<&'a str>)> {
        let value = |encoded, name: &str| decode(encoded).find(|(known, _)| *known == name).map(|(_, value)| value);
        let names: BTreeSet<_> =
            self.names.iter().map(String::as_str).chain(decode(wanted).map(|pair| pair.0)).collect();
        let lifted = IDENTITY.into_iter().filter(|name| names.contains(name)).map(|name| (name, None));
        let ordinary = names
            .iter()
            .filter(|name| !IDENTITY.contains(name))
            .map(|&name| (name, value(wanted, name)))
            .filter(|&(name, wanted)| self.doubtful || wanted != value(&self.encoded, name));
        let identity = IDENTITY.into_iter().filter_map(|name| Some((name, Some(value(wanted, name)?))));
        lifted.chain(ordinary).chain(identity).collect()
    }
}

/// Within a transaction the changes are local, so that what outlasts it is only what the session itself has set.
pub async fn apply(connection: &mut Connection, wanted: &[u8]) -> Result<(), ConnectionError> {
    let changes = connection.settings.changes(wanted);
    let names = quote::array(changes.iter().map(|&(name, _)| Some(name)));
    let values = quote::array(changes.iter().map(|&(_, value)| value));
    let (mut script, is_local) = (Script::default(), !connection.is_idle());
    script.push_sql(connection, APPLY, &[&names, &values, &is_local.to_string()]);
    let outcome = connection.run(script).await;
    let settings = &mut connection.settings;
    if is_local && settings.before_transaction.is_none() {
        settings.before_transaction = Some((settings.encoded.clone(), settings.doubtful));
    }
    // An error undoes the assignments, but a custom name may already have come to exist.
    let names = decode(wanted).map(|(name, _)| name).filter(|name| outcome.is_ok() || name.contains('.'));
    settings.names.extend(names.map(str::to_owned));
    settings.doubtful = outcome.is_err();
    wanted.clone_into(&mut settings.encoded);
    outcome.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn applied(encoded: &[u8]) -> AppliedSettings {
        let names = decode(encoded).map(|(name, _)| name.to_owned()).collect();
        AppliedSettings { encoded: encoded.to_vec(), names, ..AppliedSettings::default() }
    }

    #[test]
    fn the_role_is_lifted_first_and_set_last() {
        let settings = applied(b"role\0reader\0timezone\0UTC\0work_mem\08MB\0");
        assert_eq!(
            settings.changes(b"role\0writer\0search_path\0app\0timezone\0UTC\0"),
            [("role", None), ("search_path", Some("app")), ("work_mem", None), ("role", Some("writer"))]
        );
    }

    #[test]
    fn a_custom_name_keeps_other_sessions_away() {
        let settings = applied(b"app.tenant\0a\0");
        assert!(settings.can_become(b"app.tenant\0b\0"));
        assert!(!settings.can_become(b"timezone\0UTC\0"));
    }
}
