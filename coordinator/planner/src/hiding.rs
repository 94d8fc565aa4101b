//! Makes the system catalogs read as one server's. Shards and helper objects are left out, and the columns that they
//! affect are computed. The worker's `hiding.sql` says which objects those are, and sees to `information_schema`.

use crate::facts::{Column, Relation};
use crate::identifier;
use crate::provisions::{self, Provision};

const IS: &str = "OPERATOR(pg_catalog.=)";

/// Columns that hold the id of a relation to which the row belongs.
const RELATION_IDS: &[&str] = &[
    "adrelid",
    "attrelid",
    "ev_class",
    "ftrelid",
    "indrelid",
    "inhrelid",
    "partrelid",
    "polrelid",
    "relid",
    "seqrelid",
    "starelid",
    "stxrelid",
];
/// Pairs of columns that name a catalog and an object in it.
const OBJECT_IDS: &[(&str, &str)] = &[("classid", "objid"), ("refclassid", "refobjid"), ("classoid", "objoid")];

pub fn is_catalog(relation: &Relation) -> bool {
    ["pg_catalog", "information_schema"].contains(&&*relation.schema)
}

/// The condition that a catalog's visible rows pass, where the catalog has its own name. None if it has nothing to hide.
pub fn filter(relation: &Relation) -> Option<String> {
    if relation.schema != "pg_catalog" || relation.id.0 >= FIRST_USER_ID {
        return None;
    }
    let tests = hidden_rows(relation);
    (!tests.is_empty()).then(|| format!("({}) IS NOT TRUE", tests.join(" OR ")))
}

/// The views that Howdah adds to `pg_catalog` have at least this object id.
const FIRST_USER_ID: u32 = 16384;

/// Conditions of which a hidden row passes at least one.
fn hidden_rows(relation: &Relation) -> Vec<String> {
    let own = |column: &str| format!("{}.{}", identifier(&relation.name), identifier(column));
    let among = |set: &str, column: &str| {
        format!("EXISTS (SELECT FROM howdah.hidden_{set}() hidden WHERE hidden.id {IS} {})", own(column))
    };
    let object = |catalog: String, column: &str| {
        let test = format!("hidden.catalog {IS} {catalog} AND hidden.id {IS} {}", own(column));
        format!("EXISTS (SELECT FROM howdah.hidden_objects() hidden WHERE {test})")
    };
    let by_column = relation.columns.iter().filter_map(|column| match &*column.name {
        name @ ("nspname" | "schemaname" | "statistics_schemaname") => Some(format!("howdah.is_hidden({})", own(name))),
        name if name.ends_with("namespace") => Some(among("schemas", name)),
        name if RELATION_IDS.contains(&name) => Some(among("relations", name)),
        name @ ("aggfnoid" | "evtfoid") => Some(among("functions", name)),
        name => OBJECT_IDS.iter().find(|(_, id)| *id == name).map(|(catalog, id)| object(own(catalog), id)),
    });
    // Another database's object ids mean nothing in this one.
    let in_this_database = |column: &str, tests: Vec<String>| {
        let this =
            format!("SELECT d.oid FROM pg_catalog.pg_database d WHERE d.datname {IS} pg_catalog.current_database()");
        vec![format!("{} {IS} ({this}) AND ({})", own(column), tests.join(" OR "))]
    };
    match &*relation.name {
        "pg_class" => vec![among("relations", "oid")],
        "pg_trigger" => vec![among("triggers", "oid")],
        "pg_statistic_ext_data" => vec![object("'pg_catalog.pg_statistic_ext'::pg_catalog.regclass".into(), "stxoid")],
        "pg_locks" => {
            let on_schema = format!("classid {IS} CAST(pg_catalog.hashtext('howdah schema') AS pg_catalog.oid)");
            in_this_database("database", by_column.chain([among("relations", "relation"), on_schema]).collect())
        }
        "pg_shdepend" => in_this_database("dbid", by_column.collect()),
        "pg_prepared_xacts" => vec!["pg_catalog.starts_with(gid, 'howdah')".into()],
        "pg_shdescription" | "pg_shseclabel" => Vec::new(),
        _ => by_column.collect(),
    }
}

/// What clients see in place of a catalog's column. None if that is the column itself.
pub fn disguise(relation: &Relation, column: &Column, has_shards: bool) -> Option<String> {
    let named = "howdah.find(pg_catalog.format('%I.%I', schemaname, tablename))";
    let shown = match (&*relation.name, &*column.name) {
        ("pg_class", "relhastriggers") => "relhastriggers AND howdah.shows_triggers(oid)".into(),
        ("pg_tables", "hastriggers") => format!("hastriggers AND howdah.shows_triggers({named})"),
        ("pg_trigger", "tgenabled") => {
            "howdah.shown_trigger_state(tgenabled, tgisinternal, tgrelid, tgconstrrelid)".into()
        }
        (_, name) => {
            let figures =
                provisions::figures(relation).filter(|it| has_shards && it.columns.iter().any(|it| it == name))?;
            let (id, provided) = (figures.id, Provision::Figures(figures).provided());
            let path = format!("CAST({id} AS pg_catalog.text), '{name}'");
            format!(
                "coalesce(CAST(pg_catalog.jsonb_extract_path_text({provided}, {path}) AS {}), {name})",
                column.plain_type
            )
        }
    };
    Some(shown)
}

/// What is read in place of a catalog that lacks rows. A shell's own statistics date from before it was emptied.
pub fn completed(relation: &Relation, has_shards: bool) -> Option<String> {
    const GIVEN: &[&str] = &[
        "schemaname",
        "tablename",
        "attname",
        "inherited",
        "null_frac",
        "avg_width",
        "n_distinct",
        "most_common_freqs",
    ];
    if relation.name != "pg_stats" || !has_shards {
        return None;
    }
    let columns = relation.columns.iter().map(|column| match &*column.name {
        name if GIVEN.contains(&name) => name,
        "most_common_vals" => "pg_catalog.array_in(CAST(common AS pg_catalog.cstring), type, -1)",
        _ => "NULL",
    });
    Some(format!(
        "(SELECT * FROM pg_catalog.pg_stats \
          WHERE NOT howdah.is_distributed(howdah.find(pg_catalog.format('%I.%I', schemaname, tablename))) \
          UNION ALL SELECT {} FROM howdah.column_statistics()) AS pg_stats",
        columns.collect::<Vec<_>>().join(", ")
    ))
}
