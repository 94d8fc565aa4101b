//! Words errors and notices as one PostgreSQL would, with no trace of shards.

use super::Origin;
use crate::registry::Interrupt;
use howdah_common::catalog::ShardSchema;
use howdah_common::error::{Diagnostic, SqlError, SqlState, field};

/// How the message of a guard's refusal begins.
const REFUSAL: &str = "howdah: ";
/// The constraint that keeps each row in its own shard.
const PLACEMENT: &str = "howdah_hash";
const UNDEFINED_SCHEMA: &str = "3F000";
const SEQUENCE_EXHAUSTED: &str = "2200H";
/// The highest value of each sequence outside the home group, where none is left to give.
const STAND_IN_LIMIT: &str = "(-32766)";

pub fn overtaken() -> SqlError {
    SqlError::raised(SqlState::SERIALIZATION_FAILURE, "could not serialize access due to a concurrent schema change")
}

pub fn interruption(interrupt: Interrupt) -> SqlError {
    match interrupt {
        Interrupt::Cancel => SqlError::raised(SqlState::QUERY_CANCELED, "canceling statement due to user request"),
        Interrupt::Timeout => {
            SqlError::raised(SqlState::QUERY_CANCELED, "canceling statement due to statement timeout")
        }
        Interrupt::Deadlock(_) => {
            let error = SqlError::raised(SqlState::DEADLOCK_DETECTED, "deadlock detected").into_diagnostic();
            error.with(field::DETAIL, "Transactions wait for each other's locks in several worker groups.").into()
        }
    }
}

pub fn present(error: Diagnostic, origin: Origin, interrupt: Option<Interrupt>) -> SqlError {
    if let Some(interrupt) = interrupt.filter(|_| error.code() == SqlState::QUERY_CANCELED.0) {
        return interruption(interrupt);
    }
    if let Some(what) = error.message().strip_prefix(REFUSAL).filter(|_| error.code() == SqlState::GUARD.0) {
        return SqlError::unsupported(what, error.get(field::HINT).unwrap_or_default());
    }
    if origin != Origin::Internal && error.get(field::CONSTRAINT) == Some(PLACEMENT) {
        return SqlError::unsupported(
            "a trigger or a foreign key cannot change a shard key",
            "Set the key in the statement.",
        );
    }
    if origin != Origin::Internal && error.code() == SEQUENCE_EXHAUSTED && error.message().contains(STAND_IN_LIMIT) {
        return SqlError::unsupported(
            "a sequence cannot be used from a function or trigger that runs on a shard",
            "Draw the value in the statement, or in the column's default.",
        );
    }
    if !origin.is_clients_text() && error.code() == UNDEFINED_SCHEMA && error.message().contains("\"pg_temp") {
        return SqlError::unsupported(
            "a temporary type or function, or a whole row of a temporary table, cannot be used on a shard",
            "Use a permanent one, or the table's columns.",
        );
    }
    if error.get(field::ROUTINE) == Some("AtPrepare_Notify") {
        return SqlError::unsupported(
            "a transaction that writes in several worker groups cannot send a notification from a shard's trigger",
            "Send it with NOTIFY in a statement of its own.",
        );
    }
    if needs_catalog_itself(&error) {
        return SqlError::unsupported(
            "a function or DO block cannot use the system columns, the key or the row type of a catalog",
            "Name the catalog's own columns, and list in GROUP BY all those that are selected.",
        );
    }
    // The session puts the user's schema in place of a shard's.
    worded_for_client(error, origin).into()
}

/// Code reads a view in place of a catalog, as `stand_ins.sql` has it.
fn needs_catalog_itself(error: &Diagnostic) -> bool {
    let message = error.message();
    let names_system_column = || {
        let mut words = message.split(|letter: char| !letter.is_alphanumeric());
        words.any(|word| ["xmin", "xmax", "cmin", "cmax", "ctid", "tableoid"].contains(&word))
    };
    let reads_view = error.get(field::INTERNAL_QUERY).is_some_and(|query| query.contains("howdah.pg_"));
    match error.code() {
        "42803" => reads_view,
        "42703" => reads_view && names_system_column(),
        code => code.starts_with("42") && code != SqlState::INSUFFICIENT_PRIVILEGE.0 && message.contains("howdah.pg_"),
    }
}

pub fn without_internals(mut notice: Diagnostic, origin: Origin) -> Diagnostic {
    if notice.get(field::SCHEMA).is_some_and(|schema| schema.starts_with(ShardSchema::PREFIX)) {
        notice = notice.without(&[field::SCHEMA]);
    }
    worded_for_client(notice, origin)
}

fn worded_for_client(mut diagnostic: Diagnostic, origin: Origin) -> Diagnostic {
    if !origin.is_clients_text() {
        diagnostic = diagnostic.without(&[field::POSITION]);
    }
    // A session can have errors list their parameters, and one of Howdah's own may be the cluster's key.
    let is_own = !origin.is_clients_text() && origin != Origin::Fragment;
    let is_internal = |context: &str| context.contains("function howdah.") || is_own && context.contains('$');
    if diagnostic.get(field::CONTEXT).is_some_and(is_internal) {
        diagnostic = diagnostic.without(&[field::CONTEXT, field::INTERNAL_QUERY, field::INTERNAL_POSITION]);
    }
    for code in [field::MESSAGE, field::HINT, field::CONTEXT] {
        if let Some(text) = diagnostic.get(code).filter(|text| text.contains(ShardSchema::PREFIX)).map(unqualified) {
            diagnostic = diagnostic.with(code, text);
        }
    }
    diagnostic
}

/// Drops the shard's schema from each name.
fn unqualified(text: &str) -> String {
    let mut parts = text.split(ShardSchema::PREFIX);
    let mut plain = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        match part
            .trim_start_matches(|character: char| character.is_ascii_digit() || character == '_')
            .strip_prefix('.')
        {
            Some(rest) => plain.push_str(rest),
            None => plain.extend([ShardSchema::PREFIX, part]),
        }
    }
    plain
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_lose_their_shard() {
        assert_eq!(unqualified(r#"relation "howdah_shard_3_2200.orders" is gone"#), r#"relation "orders" is gone"#);
        assert_eq!(unqualified("schema howdah_shard_3_2200"), "schema howdah_shard_3_2200");
    }
}
