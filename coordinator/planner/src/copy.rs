//! Plans `COPY` of a table.

use crate::expand::defaults::{self, Dependencies};
use crate::facts::{Name, Relation, RelationKind, Request};
use crate::locality::positions;
use crate::ordinal::Locator;
use crate::plan::Appended;
use crate::rewrite::clock;
use crate::{CodeEffects, Context, PlanError, Statement, identifier, refuse, syntax::tree};
use howdah_common::catalog::Distribution;
use howdah_common::error::{SqlError, SqlState};
use howdah_common::ids::{ColocationId, NamespaceId, TableId};
use howdah_common::layout::Layout;
use pg_query::NodeEnum;

#[derive(Clone, Debug, PartialEq)]
pub enum CopyPlan {
    /// The home group runs the statement unchanged.
    Home,
    /// Into a reference table. The home group runs the statement unchanged.
    Reference { table: TableId, code: CodeEffects },
    /// Out of a distributed table, whose rows this `SELECT` gives.
    Out { query: String },
    /// Into a distributed table.
    In(Box<CopyIn>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct CopyIn {
    pub table: TableId,
    /// Names are not quoted.
    pub schema: String,
    pub name: String,
    pub namespace: NamespaceId,
    pub colocation: ColocationId,
    /// Present for an append table, whose key plays no part.
    pub appended: Option<Appended>,
    /// The columns of the client's file, in its order.
    pub columns: Vec<String>,
    /// Columns that the file leaves out and that a shard must not fill in itself.
    pub defaults: Vec<CopyDefault>,
    pub key: CopyKey,
    /// The table has a foreign key to itself, so a shard's rows must arrive in one statement.
    pub references_itself: bool,
    /// Loading it may run code that the planner cannot see.
    pub opaque: bool,
    pub has_global_index: bool,
    pub code: CodeEffects,
    pub firings: crate::Firings,
}

#[derive(Clone, Debug, PartialEq)]
pub struct CopyKey {
    pub name: String,
    /// Its position among `columns` followed by `defaults`.
    pub position: usize,
    /// Its type, or its base type, for the locator.
    pub type_id: u32,
    /// That type in SQL, with its modifier.
    pub sql_type: String,
    /// PostgreSQL's `atttypmod`. Unless it is -1, storing a value may round or cut it.
    pub modifier: i32,
    pub locator: Locator,
    /// SQL for the position of the column `key`, which has that type.
    pub position_sql: String,
}

/// A default that draws on a sequence, the clock or the home group, or that gives the key.
#[derive(Clone, Debug, PartialEq)]
pub struct CopyDefault {
    pub column: String,
    /// An expression for the home group to evaluate once for each row. It has the column's base type.
    pub sql: String,
}

fn copy_out(table: &Relation, copy: &pg_query::protobuf::CopyStmt) -> Result<CopyPlan, PlanError> {
    let list: Vec<_> =
        file_columns(table, &tree::strings(&copy.attlist))?.iter().map(|name| identifier(name)).collect();
    Ok(CopyPlan::Out { query: format!("SELECT {} FROM ONLY {}", list.join(", "), table.qualified_name()) })
}

/// Plans a `COPY` that names a table. [`Statement::inner`] gives the query of any other.
pub fn plan_copy(statement: &Statement, context: &Context) -> Result<CopyPlan, PlanError> {
    let NodeEnum::CopyStmt(copy) = &statement.node else { return Ok(CopyPlan::Home) };
    let Some(named) = &copy.relation else { return Ok(CopyPlan::Home) };
    let mut request = Request::default();
    let Some(table) = context.relation(Name::new(&named.schemaname, &named.relname), &mut request)? else {
        return request.check().map(|()| CopyPlan::Home);
    };
    let (colocation, key) = match context.database.tables.get(&table.id) {
        Some(Distribution::Reference) if copy.is_from => {
            let reads_clock = table.write_code.reads_clock;
            let reads_session = table.write_code.reads_session();
            let code =
                CodeEffects { reads_clock, needs_home_clock: reads_clock, reads_session, ..CodeEffects::default() };
            return Ok(CopyPlan::Reference { table: table.id, code });
        }
        None if !copy.is_from && table.kind == RelationKind::Table && table.disguise.is_some() => {
            return copy_out(table, copy);
        }
        Some(Distribution::Reference) | None => return Ok(CopyPlan::Home),
        // PostgreSQL refuses it.
        Some(_) if !copy.is_from && table.kind == RelationKind::Partitioned => return Ok(CopyPlan::Home),
        Some(&Distribution::Sharded { colocation, key }) => {
            (colocation, &table.columns[crate::key_column(table, key)?])
        }
    };
    let columns = file_columns(table, &tree::strings(&copy.attlist))?;
    if !copy.is_from {
        return copy_out(table, copy);
    }
    let (mut defaults, mut reads_clock) = (Vec::new(), table.write_code.reads_clock || table.read_code.reads_clock);
    for column in table.columns.iter().filter(|column| !column.generated && !columns.contains(&column.name)) {
        let draws_on = Dependencies::of(column, context.facts, &mut request)?;
        if column.name == key.name || draws_on.clock || draws_on.home {
            let text = defaults::text(column);
            let value = if draws_on.clock { clock::with_shared_time(text, context)? } else { text.to_owned() };
            reads_clock |= draws_on.clock;
            let sql = format!("CAST({value} AS {})", column.plain_type);
            defaults.push(CopyDefault { column: column.name.clone(), sql });
        }
    }
    request.check()?;
    let mut sent = columns.iter().chain(defaults.iter().map(|default| &default.column));
    let Some(position) = sent.position(|name| *name == key.name) else {
        return refuse("a generated column cannot be a shard key", "Distribute the table by another column.");
    };
    let layout = context.database.colocations.get(&colocation).map_or(&Layout::Hash, |it| &it.layout);
    let appended = Appended { id: table.id, namespace: table.namespace, colocation };
    Ok(CopyPlan::In(Box::new(CopyIn {
        appended: (!layout.has_key()).then_some(appended),
        table: table.id,
        schema: table.schema.clone(),
        name: table.name.clone(),
        namespace: table.namespace,
        colocation,
        key: CopyKey {
            name: key.name.clone(),
            position,
            type_id: key.base_type,
            sql_type: key.full_type.clone(),
            modifier: key.modifier,
            locator: positions::locator(layout, key),
            position_sql: positions::of(layout, "key").to_string(),
        },
        columns,
        defaults,
        references_itself: table.references_itself,
        opaque: table.write_code.opaque,
        firings: crate::Firings::of_load(table),
        code: CodeEffects {
            reads_clock,
            needs_home_clock: reads_clock,
            notifies: table.write_code.notifies,
            reads_session: table.write_code.reads_session() || table.write_code.changes_roles.is_some(),
            checks_roles: table.write_code.changes_roles.is_some(),
            ..CodeEffects::default()
        },
        has_global_index: table.write_code.changes_indexes
            || table.indexing.as_ref().is_some_and(|indexing| indexing.covers_new_rows()),
    })))
}

/// Parse does not analyse `COPY`, so its column list is checked here.
fn file_columns(table: &Relation, listed: &[&str]) -> Result<Vec<String>, SqlError> {
    if listed.is_empty() {
        return Ok(table.columns.iter().filter(|column| !column.generated).map(|column| column.name.clone()).collect());
    }
    let mut seen = vec![false; table.columns.len()];
    for name in listed {
        let (state, problem) = match table.column(name) {
            None => ("42703", format!("of relation \"{}\" does not exist", table.name)),
            Some(index) if table.columns[index].generated => ("42P10", "is a generated column".into()),
            Some(index) if std::mem::replace(&mut seen[index], true) => ("42701", "specified more than once".into()),
            Some(_) => continue,
        };
        return Err(SqlError::raised(SqlState(state), format!("column \"{name}\" {problem}")));
    }
    Ok(listed.iter().map(|&name| name.to_owned()).collect())
}
