//! SQL for the position of a row or a key, which says what shard it is in. See [`Layout`].

use crate::analysis::{Query, Sharded};
use crate::facts::Column;
use crate::hash::{family, oid};
use crate::identifier;
use crate::ordinal::Locator;
use crate::plan::Sql;
use crate::syntax::splice::sql;
use howdah_common::layout::Layout;
use howdah_common::quote;

/// The helper function that gives PostgreSQL's hash of a key of any type.
pub const HASH_FUNCTION: &str = "howdah.hash";
/// The one that gives the id of the shard that has a `tableoid`.
pub const SHARD_FUNCTION: &str = "howdah.shard_of";

pub fn locator(layout: &Layout, key: &Column) -> Locator {
    if let Layout::Range(points) = layout { Locator::among(points, key) } else { Locator::Hash }
}

/// The position of a value of the key's family. It is never NULL.
pub fn of(layout: &Layout, key: impl Into<Sql>) -> Sql {
    sql!["coalesce(", unless_null(layout, key), ", 0)"]
}

pub fn unless_null(layout: &Layout, key: impl Into<Sql>) -> Sql {
    let Layout::Range(points) = layout else { return sql![HASH_FUNCTION, "(", key, ")"] };
    let values = quote::literal(&quote::array(points.values.iter().map(|value| Some(value.as_str()))));
    let key = collated(cast(key, &points.sql_type), points.collation.as_deref());
    sql!["pg_catalog.width_bucket(", key, ", ", cast(values, &format!("{}[]", points.sql_type)), ")"]
}

/// The position of a value once it is stored in a table's key column.
pub fn stored_hash(value: impl Into<Sql>, target: Sharded) -> Sql {
    of(target.layout, cast(value, &target.key_column().full_type))
}

/// The position by which a column of any type is compared with a table's key, or stored in it.
pub fn compared_hash(column: &str, target: Sharded) -> Sql {
    if family(target.key_column().base_type) != oid::INT8 {
        return stored_hash(column, target);
    }
    // A number that no key can equal may go to any shard.
    let in_range = format!("CASE WHEN {column} BETWEEN {} AND {} THEN {column} END", i64::MIN, i64::MAX);
    of(target.layout, cast(in_range, widest(target.key_column())))
}

/// The hash of a value of a column that could be a key. It is never NULL.
pub fn column_hash(value: &str, column: &Column) -> Sql {
    of(&Layout::Hash, cast(value, &column.plain_type))
}

/// The position of the row that a query has of a table.
pub fn row_hash(query: &Query, sharded: Sharded) -> String {
    let item = &query.items[sharded.key.item];
    let alias = identifier(item.alias);
    match sharded.layout {
        Layout::Append { .. } => format!("{SHARD_FUNCTION}({alias}.tableoid)"),
        Layout::Single => "CAST(0 AS integer)".into(),
        layout => of(layout, format!("{alias}.{}", identifier(item.columns[sharded.key.column]))).to_string(),
    }
}

pub fn cast(value: impl Into<Sql>, sql_type: &str) -> Sql {
    sql!["CAST(", value, " AS ", sql_type, ")"]
}

pub fn collated(value: Sql, collation: Option<&str>) -> Sql {
    sql![value, collation.map(|name| format!(" COLLATE {name}")).unwrap_or_default()]
}

/// A type that holds every value of a column's family.
pub fn widest(column: &Column) -> &str {
    if family(column.base_type) == oid::INT8 { "bigint" } else { &column.plain_type }
}
