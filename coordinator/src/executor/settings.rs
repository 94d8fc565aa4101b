//! A session's settings, which each of its tasks carries.

use bytes::{BufMut, Bytes};
use howdah_common::error::{SqlError, SqlResult, SqlState};
use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::time::Duration;

/// What PostgreSQL tells a client whenever it changes.
pub const REPORTED: [&str; 13] = [
    "application_name",
    "client_encoding",
    "DateStyle",
    "default_transaction_read_only",
    "in_hot_standby",
    "integer_datetimes",
    "IntervalStyle",
    "is_superuser",
    "server_encoding",
    "server_version",
    "session_authorization",
    "standard_conforming_strings",
    "TimeZone",
];
/// What else the coordinator needs to know.
pub const OBSERVED: [&str; 14] = [
    "array_nulls",
    "default_transaction_isolation",
    "extra_float_digits",
    "howdah.count_distinct_error_rate",
    "howdah.join_strategy",
    REPLICA_STALENESS,
    "howdah.max_shard_size",
    "idle_in_transaction_session_timeout",
    "idle_session_timeout",
    "lock_timeout",
    "max_parallel_workers_per_gather",
    "role",
    "search_path",
    "statement_timeout",
];

const REPLICA_STALENESS: &str = "howdah.max_replica_staleness";

/// It stays on in the groups, and only shows what the session has set.
pub const FORCED: &str = "synchronous_commit";

/// They differ from session to session, and change the meaning of no statement.
const INCIDENTAL: [&str; 6] = [
    "application_name",
    "idle_in_transaction_session_timeout",
    "idle_session_timeout",
    "lock_timeout",
    "statement_timeout",
    "work_mem",
];

#[derive(Clone, Default)]
pub struct Settings {
    /// What the session has set, by names in lower case.
    assigned: BTreeMap<String, String>,
    /// The values of [`REPORTED`] and [`OBSERVED`], whoever set them.
    pub effective: BTreeMap<&'static str, String>,
    pub statement_timeout: Option<Duration>,
    pub idle_in_transaction_timeout: Option<Duration>,
    pub idle_timeout: Option<Duration>,
    pub reads_replicas: bool,
    encoded: OnceLock<Bytes>,
}

impl Settings {
    /// `None` leaves it at its default.
    pub fn assign(&mut self, name: &str, value: Option<&String>) {
        let name = name.to_lowercase();
        self.encoded.take();
        match value {
            Some(value) => drop(self.assigned.insert(name, value.clone())),
            None => drop(self.assigned.remove(&name)),
        }
    }

    pub fn assigned(&self) -> impl Iterator<Item = (&str, &str)> {
        self.assigned.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub fn assignment(&self, name: &str) -> Option<&String> {
        self.assigned.get(name)
    }

    pub fn observe(&mut self, name: &'static str, value: &str) {
        match name {
            "statement_timeout" => self.statement_timeout = shown_time(value),
            "idle_in_transaction_session_timeout" => self.idle_in_transaction_timeout = shown_time(value),
            "idle_session_timeout" => self.idle_timeout = shown_time(value),
            REPLICA_STALENESS => self.reads_replicas = !["", "0"].contains(&value),
            _ => {}
        }
        self.effective.insert(name, value.into());
    }

    pub fn value(&self, name: &str) -> &str {
        self.effective.get(name).map_or("", String::as_str)
    }

    pub fn lock_timeout(&self) -> Option<Duration> {
        shown_time(self.value("lock_timeout"))
    }

    /// PostgreSQL takes any text for it. A number alone counts milliseconds.
    pub fn replica_staleness(&self) -> SqlResult<Duration> {
        let text = self.value(REPLICA_STALENESS);
        let time = text.parse().ok().map(Duration::from_millis).or_else(|| shown_time(&text.replace(' ', "")));
        time.ok_or_else(|| {
            let message = format!("invalid value for parameter \"{REPLICA_STALENESS}\": \"{text}\"");
            SqlError::raised(SqlState::INVALID_PARAMETER_VALUE, message)
        })
    }

    /// These settings after `undone` were in force. PostgreSQL never forgets a custom name: it reads as ''.
    pub fn remembering(&self, undone: &Settings) -> Settings {
        let mut settings = self.clone();
        for name in undone.assigned.keys().filter(|name| name.contains('.') && !self.assigned.contains_key(*name)) {
            settings.assign(name, Some(&String::new()));
        }
        settings
    }

    /// `name NUL value NUL` for each that is assigned.
    pub fn encoded(&self) -> Bytes {
        // An acknowledged commit is never lost.
        let durable = |(name, value)| (name, if name == FORCED { "on" } else { value });
        let wished = || self.assignment(FORCED).map(|value| ("howdah.synchronous_commit", value.as_str()));
        self.encoded.get_or_init(|| encode(self.assigned().map(durable).chain(wished())).into()).clone()
    }

    /// Those that may change what a statement means, or how it is best planned.
    pub fn meaningful(&self) -> Vec<u8> {
        let effective = self.effective.iter().map(|(&name, value)| (name, value.as_str()));
        let built_in = self.assigned().filter(|(name, _)| !name.contains('.'));
        encode(built_in.chain(effective).filter(|(name, _)| !INCIDENTAL.contains(name)))
    }

    /// Whether every value's text reads back as the same value.
    pub fn write_exactly(&self) -> bool {
        self.value("DateStyle").starts_with("ISO")
            && self.value("extra_float_digits").parse().is_ok_and(|digits: i32| digits > 0)
    }
}

/// Reads a time as `SHOW` writes it. 0 has no unit, and means none.
fn shown_time(text: &str) -> Option<Duration> {
    let (count, unit) = text.split_at(text.find(char::is_alphabetic)?);
    let units = [("ms", 1), ("s", 1000), ("min", 60_000), ("h", 3_600_000), ("d", 86_400_000)];
    count
        .parse::<u64>()
        .ok()?
        .checked_mul(units.into_iter().find(|(name, _)| *name == unit)?.1)
        .map(Duration::from_millis)
}

fn encode<'a>(settings: impl Iterator<Item = (&'a str, &'a str)>) -> Vec<u8> {
    let mut encoded = Vec::new();
    for text in settings.flat_map(<[&str; 2]>::from) {
        encoded.put_slice(text.as_bytes());
        encoded.put_u8(0);
    }
    encoded
}
