//! What the names in a utility statement mean, and which shards stand behind them.

use super::calls::{call_all, complete_rows};
use crate::executor::{Call, Executor};
use howdah_common::error::{SqlError, SqlResult};
use howdah_common::ids::GroupId;
use howdah_common::quote;
use pg_query::protobuf::RangeVar;

/// A table, or one of its indexes.
pub struct Relation {
    /// Qualified and quoted, so it means the same in every group.
    pub name: String,
    pub table: String,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Temporary,
    Undistributed,
    Reference,
    Distributed,
}

/// The `regclass[]` that the names in `$1` stand for. One that means nothing is NULL.
pub const NAMED: &str = "ARRAY(SELECT pg_catalog.to_regclass(pg_catalog.unnest($1::pg_catalog.text[])))";

pub fn quoted<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).map(quote::identifier).collect::<Vec<_>>().join(".")
}

pub fn names<'a>(relations: impl IntoIterator<Item = &'a RangeVar>) -> Vec<String> {
    relations.into_iter().map(|name| quoted([&*name.catalogname, &name.schemaname, &name.relname])).collect()
}

pub fn text_array(texts: &[impl AsRef<str>]) -> String {
    quote::array(texts.iter().map(|text| Some(text.as_ref())))
}

/// Looks names up as the client would. Those that mean nothing are left out.
pub async fn describe(executor: &mut Executor, names: &[String]) -> SqlResult<Vec<Relation>> {
    if names.is_empty() { Ok(Vec::new()) } else { describe_query(executor, NAMED, text_array(names)).await }
}

/// Describes the relations in a `regclass[]` expression that has one parameter.
pub async fn describe_query(executor: &mut Executor, expression: &str, parameter: String) -> SqlResult<Vec<Relation>> {
    let call = Call::internal(format!("SELECT * FROM howdah.describe_relations({expression})")).bind(parameter);
    let relation = |[name, table, kind]: [String; 3]| {
        let kind = match kind.as_str() {
            "temporary" => Kind::Temporary,
            "reference" => Kind::Reference,
            "distributed" => Kind::Distributed,
            _ => Kind::Undistributed,
        };
        Relation { name, table, kind }
    };
    Ok(complete_rows(executor.call(GroupId::HOME, call).await?).map(relation).collect())
}

pub fn any(relations: &[Relation], kind: Kind) -> bool {
    relations.iter().any(|relation| relation.kind == kind)
}

/// Whether they are all temporary. A statement that names only some such could not be repeated in the other groups.
pub fn are_temporary(relations: &[Relation]) -> SqlResult<bool> {
    let temporary = relations.iter().filter(|relation| relation.kind == Kind::Temporary).count();
    if 0 < temporary && temporary < relations.len() {
        return Err(SqlError::unsupported(
            "this statement cannot name both temporary and permanent tables",
            "Use one statement for each kind.",
        ));
    }
    Ok(temporary > 0)
}

/// For each group, its shards of the relations. With `copies`, also its copies of reference tables, but for home's.
pub async fn counterparts(
    executor: &mut Executor,
    relations: &[Relation],
    copies: bool,
) -> SqlResult<Vec<(GroupId, Vec<RangeVar>)>> {
    let wanted =
        |relation: &&Relation| relation.kind == Kind::Distributed || copies && relation.kind == Kind::Reference;
    let names: Vec<_> = relations.iter().filter(wanted).map(|relation| &relation.name).collect();
    if names.is_empty() {
        return Ok(executor.groups().into_iter().map(|group| (group, Vec::new())).collect());
    }
    let groups = executor.groups();
    let call = Call::internal("SELECT * FROM howdah.counterparts($1)").bind(text_array(&names));
    let range_var =
        |[schemaname, relname]: [String; 2]| RangeVar { schemaname, relname, inh: true, ..Default::default() };
    let replies = call_all(executor, &groups, call).await?;
    Ok(groups
        .into_iter()
        .zip(replies)
        .map(|(group, reply)| (group, complete_rows(reply).map(range_var).collect()))
        .collect())
}
