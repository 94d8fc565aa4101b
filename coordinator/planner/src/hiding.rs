//! Keeps shards and helper objects out of what clients see of the system catalogs.

use crate::facts::Relation;
use crate::identifier;

const INTERNAL_SCHEMA: &str = "OPERATOR(pg_catalog.~) '^howdah($|_shard_)'";
const INTERNAL_NAME: &str = "OPERATOR(pg_catalog.~) '^howdah_'";

/// Columns that hold the id of the relation to which a row belongs.
const RELATION_IDS: &[&str] = &["attrelid", "adrelid", "indrelid", "tgrelid", "polrelid", "ev_class", "seqrelid"];
/// Columns that name an object which Howdah may have put beside the user's.
const OBJECT_NAMES: &[&str] =
    &["tgname", "stxname", "conname", "evtname", "trigger_name", "constraint_name", "statistics_name"];

pub fn is_catalog(relation: &Relation) -> bool {
    ["pg_catalog", "information_schema"].contains(&&*relation.schema)
}

/// Whether its rows come from the cluster's catalog.
pub fn is_metadata(relation: &Relation) -> bool {
    reads_any(relation, &["citus_tables", "citus_shards", "howdah_statistics"])
}

/// Whether its rows come from the coordinators' sessions.
pub fn is_activity(relation: &Relation) -> bool {
    reads_any(relation, &["citus_stat_activity", "citus_lock_waits", "pg_cursors", "pg_prepared_statements"])
}

fn reads_any(relation: &Relation, views: &[&str]) -> bool {
    let is_view_of = |name| relation.view.as_ref().is_some_and(|view| view.definition.contains(name));
    views.iter().any(|&name| is_catalog(relation) && relation.name == name || is_view_of(name))
}

/// The condition that a catalog's visible rows pass. None if it has nothing to hide.
pub fn filter(relation: &Relation) -> Option<String> {
    if !is_catalog(relation) || is_metadata(relation) || is_activity(relation) {
        return None;
    }
    let schemas = format!("SELECT n.oid FROM pg_catalog.pg_namespace n WHERE n.nspname {INTERNAL_SCHEMA}");
    let among = |ids: &str| format!("OPERATOR(pg_catalog.=) ANY ({ids})");
    let tests = relation.columns.iter().filter_map(|column| {
        let name = &*column.name;
        let test = if ["nspname", "schemaname", "schema_name"].contains(&name) || name.ends_with("_schema") {
            INTERNAL_SCHEMA.to_owned()
        } else if OBJECT_NAMES.contains(&name) {
            INTERNAL_NAME.to_owned()
        } else if name.ends_with("namespace") {
            among(&schemas)
        } else if RELATION_IDS.contains(&name) {
            among(&format!("SELECT c.oid FROM pg_catalog.pg_class c WHERE c.relnamespace {}", among(&schemas)))
        } else {
            return None;
        };
        Some(format!("({} {test}) IS NOT TRUE", identifier(name)))
    });
    Some(tests.collect::<Vec<_>>().join(" AND ")).filter(|filter| !filter.is_empty())
}
