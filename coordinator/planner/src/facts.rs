//! What the home group knows of the names in a statement, as one role with one `search_path` resolves them.

use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::{ColocationId, NamespaceId, TableId};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

/// Takes the text of [`crate::PlanError::NeedFacts`] and returns one text value for [`Facts::absorb`].
pub const FACTS_SQL: &str = "SELECT howdah.facts($1, pg_catalog.current_schemas(true))";

/// Holds until the schema changes. A session with temporary relations needs its own, because they hide others.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub(crate) relations: HashMap<Name, Arc<Relation>>,
    /// Every overload that the name can mean.
    pub(crate) functions: HashMap<Name, Arc<[Function]>>,
    /// The functions behind the operators of this name that are not built in.
    pub(crate) operators: HashMap<Name, Arc<[Function]>>,
    pub(crate) types: HashMap<Name, Type>,
    /// For a partitioned table, SQL for the id of the partition that holds a row. It names the row's columns.
    pub(crate) partitions: HashMap<TableId, String>,
    /// Whether the database stores code that reads the clock of the group in which it runs.
    pub(crate) has_clock_code: Option<bool>,
    /// They serve code that any role may run, so nothing may rest on this one's privileges.
    pub(crate) is_for_stored_code: bool,
}

/// A name as it was written. The schema is empty if none was given.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Name {
    pub schema: String,
    pub name: String,
}

impl Name {
    pub fn new(schema: &str, name: &str) -> Self {
        Name { schema: schema.to_owned(), name: name.to_owned() }
    }

    pub fn from_parts(parts: &[&str]) -> Self {
        match parts {
            [.., schema, name] => Name::new(schema, name),
            _ => Name::new("", parts.first().unwrap_or(&"")),
        }
    }
}

/// The names to ask about.
#[derive(Default, PartialEq, Serialize)]
pub(crate) struct Request {
    pub relations: BTreeSet<Name>,
    pub functions: BTreeSet<Name>,
    pub operators: BTreeSet<Name>,
    pub types: BTreeSet<Name>,
    pub partitions: BTreeSet<TableId>,
    pub has_clock_code: bool,
}

impl Request {
    /// Fails with the request unless it is empty.
    pub fn check(&self) -> Result<(), crate::PlanError> {
        if *self == Request::default() {
            return Ok(());
        }
        Err(crate::PlanError::NeedFacts(serde_json::json!(self).to_string()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub(crate) enum RelationKind {
    #[serde(rename = "r")]
    Table,
    #[serde(rename = "p")]
    Partitioned,
    #[serde(rename = "v")]
    View,
    #[serde(rename = "S")]
    Sequence,
    #[serde(other)]
    Other,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Relation {
    pub id: TableId,
    pub namespace: NamespaceId,
    pub schema: String,
    pub name: String,
    pub kind: RelationKind,
    pub temporary: bool,
    /// In order, without dropped ones.
    pub columns: Vec<Column>,
    /// The numbers of the columns on which all others depend.
    pub primary_key: Vec<i16>,
    pub has_rules: bool,
    pub references_itself: bool,
    pub foreign_keys: Vec<ForeignKey>,
    /// The numbers of the columns to which foreign keys point.
    pub referenced_columns: Vec<i16>,
    /// The tables from which a chain of foreign keys leads to it.
    pub dependents: Vec<TableId>,
    /// The caller may insert into every column.
    pub may_insert: bool,
    /// The caller may select every column, and so the system columns too.
    pub may_select: bool,
    /// Row-level security is on.
    pub has_policies: bool,
    /// A policy that applies to the caller reads other tables in the row's shard.
    pub has_local_policies: bool,
    /// A policy that applies to the caller reads any table.
    pub policies_read_tables: bool,
    /// Only those of a distributed table, other than for `TRUNCATE`.
    pub statement_triggers: Vec<crate::firing::StatementTrigger>,
    /// What reading it runs: policies, or the calls in a view.
    pub read_code: Code,
    /// What writing it runs besides: triggers, checks, defaults and index expressions, and those of its cascades.
    pub write_code: Code,
    pub view: Option<View>,
    /// Present if it is a catalog that would show more or less than one server's.
    pub disguise: Option<crate::hiding::Disguise>,
    /// Present if it has a global index, or a write to it can cascade to a table that has.
    pub indexing: Option<Indexing>,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Indexing {
    /// Its own, in the order in which they were made.
    pub indexes: Vec<GlobalIndex>,
    /// One of its partitions has a global index, and one has a unique one.
    pub has_indexed_partitions: bool,
    pub has_unique_partitions: bool,
    /// The numbers of the columns whose change may change an entry.
    pub watched: Vec<i16>,
    /// A trigger or a generated column may change those in any `UPDATE`.
    pub watches_all: bool,
    /// A trigger may change a row before it is inserted.
    pub rewrites_inserts: bool,
    pub may_select: bool,
    /// The caller may select, and no policy hides a row.
    pub sees_all: bool,
    /// `lower` and `upper` treat ASCII text as the C locale does.
    pub folds_ascii: bool,
}

#[derive(Debug, Deserialize)]
pub(crate) struct GlobalIndex {
    pub id: crate::indexed::IndexId,
    pub name: String,
    pub unique: bool,
    /// In SQL, and what each gives.
    pub keys: Vec<String>,
    pub columns: Vec<Column>,
    pub predicate: Option<String>,
    /// Every key counts in an entry's hash.
    pub is_hashed: bool,
    /// The table's columns that the keys and the predicate read.
    pub inputs: Vec<IndexInput>,
    /// A query for the entry of the one row of `howdah_proposed`, which has those columns.
    pub entry: String,
}

#[derive(Debug, Deserialize)]
pub(crate) struct IndexInput {
    pub number: i16,
    pub collation: Option<String>,
}

#[derive(Debug, Deserialize)]
pub(crate) struct ForeignKey {
    pub parent: TableId,
    pub columns: Vec<i16>,
}

/// Code that runs without the statement naming it.
#[derive(Debug, Default, Deserialize)]
pub(crate) struct Code {
    pub opaque: bool,
    pub uses_sequences: bool,
    /// It seems to hold DDL.
    pub changes_schema: bool,
    /// The names that it passes to `set_config` or `SET`. None stands for a computed one.
    pub settings: Vec<Option<String>>,
    /// It reads `now()` or one of its kin.
    pub reads_clock: bool,
    pub changes_roles: Option<RoleChanges>,
    /// A function in it calls `nextval`.
    pub draws: bool,
    pub notifies: bool,
    pub takes_advisory_locks: bool,
    /// It is a declared function that writes a table with a global index.
    pub changes_indexes: bool,
    pub needs: Option<Needs>,
}

/// What code asks about the cluster, which the coordinator must tell the groups first.
#[derive(Debug, Deserialize)]
pub struct Needs {
    /// The session's process id, or the statement's time.
    pub session: bool,
    /// The list of all sessions.
    pub activity: bool,
    pub provisions: Vec<crate::Provision>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RoleChanges {
    /// It runs text that it is given.
    Possible,
    /// Its source has such a command.
    Likely,
    /// It also commits, so no transaction can hold the change until the other groups have made it.
    Committed,
}

/// What the coordinator must do for the code that a statement runs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CodeEffects {
    /// It reads the clock, so each group must be told the transaction's time.
    pub reads_clock: bool,
    /// Some code in the database does, so that time must be the home group's.
    pub needs_home_clock: bool,
    /// Each group must be told the session's process id and the statement's time.
    pub reads_session: bool,
    /// It runs dynamic SQL on shards, which must then be asked whether that changed a role.
    pub checks_roles: bool,
    /// It may change roles at home, which the other groups must then repeat.
    pub changes_roles: Option<RoleChanges>,
    /// It may draw from sequences on shards, which must be given values.
    pub draws: bool,
    /// It may send notifications on shards, which must be passed to the home group.
    pub notifies: bool,
    /// It may change a global index, in a declared function or through a view's copies.
    pub changes_indexes: bool,
}

#[derive(Debug, Deserialize)]
pub(crate) struct View {
    /// With every name outside `pg_catalog` qualified.
    pub definition: String,
    /// Every relation below it, through other views too.
    pub reads: Vec<TableId>,
    pub may_select: bool,
    pub may_select_a_column: bool,
    /// The definition gives the caller the rows and the errors that it gives the owner.
    pub same_rights: bool,
    /// The same for these of `INSERT`, `UPDATE` and `DELETE`, which the caller may also apply to the view.
    pub write_privileges: Vec<String>,
    /// PostgreSQL would write the relation below it, with no trigger, default, check option or barrier in between.
    pub is_plainly_updatable: bool,
    pub barrier: bool,
    /// It reads itself, through other views.
    pub is_recursive: bool,
    /// It or a view below it seems to use the catalogs or sizes, and none that only its owner may read.
    pub reads_catalogs: bool,
    pub copy: Option<ViewCopy>,
}

/// Each shard of a co-location has a copy of the view, and their rows together are the view's.
#[derive(Debug, Deserialize)]
pub(crate) struct ViewCopy {
    pub colocation: ColocationId,
    /// The position of the column that is a shard key.
    pub key: Option<usize>,
    /// No rule or statement trigger would act once for each copy.
    pub is_writable: bool,
}

/// Each shard of a co-location has a copy of a declared function.
#[derive(Debug, Deserialize)]
pub(crate) struct Delegation {
    pub colocation: ColocationId,
    /// Names the copies' schemas.
    pub namespace: NamespaceId,
    pub schema: String,
    /// In SQL, with commas between them.
    pub argument_types: String,
    /// That whose value chooses the shard.
    pub argument: Option<Argument>,
    /// The key of one of the co-location's tables.
    pub key: Option<Column>,
    pub changes_indexes: bool,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Argument {
    pub position: usize,
    pub name: String,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Column {
    pub name: String,
    pub number: i16,
    /// Its type, or the type below its domain.
    pub base_type: u32,
    /// That type in SQL, without and with its modifier.
    pub plain_type: String,
    pub full_type: String,
    pub modifier: i32,
    pub not_null: bool,
    /// Its collation, if it has one, calls only identical strings equal.
    pub deterministic: bool,
    /// It can stand in `GROUP BY`.
    pub groupable: bool,
    /// Its type can be a shard key's.
    pub hashable: bool,
    /// PostgreSQL can hash it.
    pub has_hash: bool,
    pub collation: u32,
    /// Present if sealed shards keep bounds of it.
    pub ordering: Option<Ordering>,
    pub generated: bool,
    pub identity: bool,
    /// In SQL. That of an identity column is a call of `nextval`.
    pub default: Option<String>,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Ordering {
    /// Stands for the column's name and all that decides the text and the order of its values.
    pub signature: i64,
    /// In SQL.
    pub collation: Option<String>,
    pub is_bytewise: bool,
    /// The type's operators are not built in, so the search path decides whether a statement uses them.
    pub has_own_operators: bool,
    /// The quoted schema of PostGIS, if the column is a geometry. Its bounds are then a box.
    pub postgis: Option<String>,
    pub has_spatial_index: bool,
}

impl Column {
    /// Whether it has no collation, or one that orders strings by their bytes.
    pub fn is_bytewise(&self) -> bool {
        self.ordering.as_ref().is_some_and(|ordering| ordering.is_bytewise)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub(crate) enum FunctionKind {
    #[serde(rename = "a")]
    Aggregate,
    #[serde(other)]
    Other,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Function {
    pub builtin: bool,
    /// The one that it is a part of.
    pub extension: Option<String>,
    pub kind: FunctionKind,
    pub min_arguments: usize,
    /// None if it is variadic.
    pub max_arguments: Option<usize>,
    pub returns_set: bool,
    /// It returns `record`, `void` or the like.
    pub returns_pseudo_type: bool,
    /// In `FROM` it gives exactly one column, which is named after it.
    pub scalar: bool,
    /// The names of the columns that it gives in `FROM`, if its declaration has them.
    pub columns: Option<Vec<String>>,
    pub volatile: bool,
    /// It is immutable or compiled, so it is taken to read no table.
    pub self_contained: bool,
    /// It is stable and seems to read tables, which it does in the snapshot of the statement that calls it.
    pub reads_as_caller: bool,
    /// Its source mentions something that only the home group has.
    pub needs_home: bool,
    /// It is an operator that could be chosen over a built-in one for built-in operands.
    pub shadows: bool,
    pub delegation: Option<Delegation>,
    pub code: Code,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Type {
    pub id: u32,
    /// The names of its fields, if it is a composite type.
    pub fields: Option<Vec<String>>,
    /// A cast to it may run a function that is not built in.
    pub opaque: bool,
    pub temporary: bool,
}

#[derive(Deserialize)]
struct Reply {
    relations: Vec<(Name, Option<Arc<Relation>>)>,
    functions: Vec<(Name, Arc<[Function]>)>,
    operators: Vec<(Name, Arc<[Function]>)>,
    types: Vec<(Name, Option<Type>)>,
    partitions: Vec<(TableId, String)>,
    has_clock_code: Option<bool>,
}

impl Facts {
    pub fn for_stored_code() -> Facts {
        Facts { is_for_stored_code: true, ..Facts::default() }
    }

    /// Adds a reply to [`FACTS_SQL`]. A relation or type that does not exist is an error and is not remembered.
    pub fn absorb(&mut self, reply: &str) -> SqlResult<()> {
        self.absorb_found(reply)?.map_or(Ok(()), Err)
    }

    /// The same, but it returns the error for the first name that does not exist.
    pub fn absorb_found(&mut self, reply: &str) -> SqlResult<Option<SqlError>> {
        let reply: Reply = serde_json::from_str(reply).map_err(|error| {
            SqlError::raised(SqlState::INTERNAL_ERROR, format!("the home group's facts are unreadable: {error}"))
        })?;
        self.has_clock_code = reply.has_clock_code.or(self.has_clock_code);
        self.functions.extend(reply.functions);
        self.operators.extend(reply.operators);
        self.partitions.extend(reply.partitions);
        let relation = keep_found(&mut self.relations, reply.relations).map(|name| ("42P01", "relation", name));
        let type_name = keep_found(&mut self.types, reply.types).map(|name| ("42704", "type", name));
        Ok(relation.or(type_name).map(|(state, what, Name { schema, name })| {
            let dot = if schema.is_empty() { "" } else { "." };
            SqlError::raised(SqlState(state), format!("{what} \"{schema}{dot}{name}\" does not exist"))
        }))
    }

    /// Known only if some relation here is in that schema.
    pub fn schema_name(&self, id: NamespaceId) -> Option<&str> {
        self.relations.values().find(|relation| relation.namespace == id).map(|relation| &*relation.schema)
    }

    /// Whether some name resolved to a temporary relation, so that no other session may use these facts.
    pub fn names_temporary_relation(&self) -> bool {
        self.relations.values().any(|relation| relation.temporary)
    }
}

/// Returns the first name for which nothing was found.
fn keep_found<T>(known: &mut HashMap<Name, T>, answers: Vec<(Name, Option<T>)>) -> Option<Name> {
    let missing = answers.iter().find(|(_, found)| found.is_none()).map(|(name, _)| name.clone());
    known.extend(answers.into_iter().filter_map(|(name, found)| Some((name, found?))));
    missing
}

impl Code {
    pub fn reads_session(&self) -> bool {
        self.needs.as_ref().is_some_and(|needs| needs.session)
    }
}

impl Function {
    pub fn takes(&self, arguments: usize) -> bool {
        self.min_arguments <= arguments && self.max_arguments.is_none_or(|most| arguments <= most)
    }
}

impl Column {
    /// Whether two of its values are the same if they are equal, as `1.0` and `1.00` are not.
    pub fn is_exact(&self) -> bool {
        use crate::hash::{family, oid};
        let types = [oid::BOOL, oid::INT8, oid::TEXT, oid::DATE, oid::TIMESTAMP, oid::TIMESTAMPTZ, oid::UUID];
        let is_padded_alike = [oid::BPCHAR, oid::NUMERIC].contains(&self.base_type) && self.modifier >= 0;
        self.deterministic && (types.contains(&family(self.base_type)) || is_padded_alike)
    }
}

impl View {
    /// Whether its definition can stand in its place.
    pub fn is_expandable(&self, is_locked: bool) -> bool {
        self.may_select && self.same_rights && (!is_locked || self.allows("UPDATE"))
    }

    pub fn allows(&self, privilege: &str) -> bool {
        self.may_select
            && self.same_rights
            && !self.is_recursive
            && self.write_privileges.iter().any(|it| it == privilege)
    }
}

impl Indexing {
    pub fn covers_new_rows(&self) -> bool {
        !self.indexes.is_empty() || self.has_indexed_partitions
    }
}

impl Relation {
    pub fn global_indexes(&self) -> &[GlobalIndex] {
        self.indexing.as_ref().map_or(&[], |indexing| &indexing.indexes)
    }

    pub fn qualified_name(&self) -> String {
        format!("{}.{}", crate::identifier(&self.schema), crate::identifier(&self.name))
    }

    pub fn column(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name)
    }

    pub fn column_numbered(&self, number: i16) -> Option<usize> {
        self.columns.iter().position(|column| column.number == number)
    }
}
