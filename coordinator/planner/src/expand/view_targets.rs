//! Turns a write to an automatically updatable view into one to the relation below it, as PostgreSQL does.

use super::insert::Insert;
use super::views;
use crate::analysis::{LevelId, Meaning, Query, TOP, Table, Write, analyse};
use crate::facts::View;
use crate::rewrite::keep_label;
use crate::syntax::clauses::{Clauses, WriteClauses};
use crate::syntax::splice::Edits;
use crate::syntax::tree::{self, child};
use crate::{PlanError, identifier, refuse};
use pg_query::NodeEnum;

/// A view's definition in terms of one alias for the relation that it reads.
struct Definition {
    relation: String,
    is_only: bool,
    /// The relation's own columns, which the statement must not come to mean.
    hidden: Vec<String>,
    columns: Vec<ViewColumn>,
    condition: Option<String>,
}

struct ViewColumn {
    value: String,
    /// The relation's column that it is.
    stored: Option<String>,
}

/// Does one write at a time, because the references of two could overlap.
pub fn rewrite(query: &Query, edits: &mut Edits) -> Result<(), PlanError> {
    let view_of = |write: &Write| views::of_shards(query, query.table(write.target)?);
    let first = query.writes().find_map(|(level, write)| Some((level, view_of(write)?)));
    first.map_or(Ok(()), |(level, view)| retarget(query, level, view, edits))
}

/// Whether a write to the relation below the view would mean the same.
pub fn is_plain(table: Table, view: &View, write: &NodeEnum) -> bool {
    let privilege = match write {
        NodeEnum::InsertStmt(insert) if insert.on_conflict_clause.is_none() => "INSERT",
        NodeEnum::UpdateStmt(_) => "UPDATE",
        NodeEnum::DeleteStmt(_) => "DELETE",
        _ => return false,
    };
    view.is_plainly_updatable && !table.relation.has_rules && view.allows(privilege)
}

fn retarget(query: &Query, level: LevelId, view: &View, edits: &mut Edits) -> Result<(), PlanError> {
    let own = &query.levels[level];
    let Some((write, table)) = own.write.as_ref().and_then(|write| Some((write, query.table(write.target)?))) else {
        return Ok(());
    };
    let alias = format!("howdah_target_{level}");
    let is_plain = own.node.is_some_and(|node| is_plain(table, view, node));
    let definition = if is_plain { Definition::of(query, view, &alias)? } else { None };
    let rewritten = definition.and_then(|definition| {
        let rewrite = Rewrite { query, level, write, table, definition, alias };
        rewrite.references(edits)?;
        match Insert::of(query, level) {
            Some(insert) => rewrite.insert(&insert, edits),
            None => rewrite.modification(edits),
        }
    });
    if rewritten.is_none() {
        let name = &table.relation.name;
        let what = format!("view \"{name}\" of a distributed table cannot be written in this way");
        return refuse(
            what,
            "Name the table itself, or use a view that keeps to one shard for each row and shows the shard key.",
        );
    }
    Ok(())
}

impl Definition {
    fn of(outer: &Query, view: &View, alias: &str) -> Result<Option<Definition>, PlanError> {
        let statement = crate::reparse(&view.definition)?;
        Ok(Definition::from(&analyse(&statement, outer.context)?, alias))
    }

    fn from(query: &Query, alias: &str) -> Option<Definition> {
        let statement = query.statement;
        let (item, table) = query.tables().find(|&(item, _)| query.items[item].level == TOP)?;
        let name = |column: usize| identifier(&table.relation.columns[column].name);
        let mut edits = Edits::new(statement);
        for reference in query.references.values().filter(|reference| reference.meaning.item() == Some(item)) {
            let Meaning::Column(var) = reference.meaning else { return None };
            let span = statement.tokens.name(reference.node.location, reference.node.fields.len());
            edits.replace(span, format!("{alias}.{}", name(var.column)));
        }
        let columns = query.levels[TOP].outputs.iter().map(|output| {
            let value = edits.render(statement.expression(output.node?)?);
            Some(ViewColumn { value: format!("({value})"), stored: output.var.map(|var| name(var.column)) })
        });
        let Clauses { filter, group, .. } = Clauses::of(statement)?;
        Some(Definition {
            relation: table.relation.qualified_name(),
            is_only: !table.node.inh,
            hidden: table.relation.columns.iter().map(|column| column.name.clone()).collect(),
            columns: columns.collect::<Option<_>>()?,
            condition: (filter < group).then(|| edits.render(filter + 1..group).to_string()),
        })
    }
}

struct Rewrite<'q, 'a> {
    query: &'q Query<'a>,
    level: LevelId,
    write: &'q Write<'a>,
    table: Table<'a>,
    definition: Definition,
    alias: String,
}

impl Rewrite<'_, '_> {
    /// None if some reference cannot keep its meaning.
    fn references(&self, edits: &mut Edits) -> Option<()> {
        let (query, target) = (self.query, self.write.target);
        let is_alone = query.items.iter().filter(|item| item.level == self.level).count() == 1;
        let each_column = || {
            let columns = self.definition.columns.iter().zip(&query.items[target].columns);
            columns
                .map(|(column, name)| format!("{} AS {}", column.value, identifier(name)))
                .collect::<Vec<_>>()
                .join(", ")
        };
        let is_returned = |node| {
            let is_it = |value: &NodeEnum| matches!(value, NodeEnum::ColumnRef(it) if std::ptr::eq(it, node));
            tree::targets(self.write.returning).filter_map(|item| child(&item.val)).any(is_it)
        };
        for reference in query.references.values() {
            let (node, names) = (reference.node, tree::strings(&reference.node.fields));
            let is_hidden_name = matches!(names[..], [name] if node.fields.len() == 1 && self.definition.hidden.iter().any(|it| it == name));
            let text = match reference.meaning {
                Meaning::Column(var) if var.item == target => self.definition.columns.get(var.column)?.value.clone(),
                Meaning::EachColumn(item) if item == target && is_returned(node) => each_column(),
                Meaning::Unknown if names.is_empty() && is_returned(node) => is_alone.then(each_column)?,
                Meaning::Column(var) if is_hidden_name && !query.items[var.item].alias_hidden => {
                    format!("{}.{}", identifier(query.items[var.item].alias), identifier(names[0]))
                }
                meaning if meaning.item() == Some(target) || is_hidden_name => return None,
                _ => continue,
            };
            edits.replace(query.statement.tokens.name(node.location, node.fields.len()), text);
            keep_label(query, node.location, edits);
        }
        Some(())
    }

    fn stored(&self, view_column: &str) -> Option<String> {
        self.definition.columns.get(self.table.relation.column(view_column)?)?.stored.clone()
    }

    /// Renames the columns of a column list or a `SET` list.
    fn rename(&self, list: &[pg_query::Node], edits: &mut Edits) -> Option<()> {
        tree::targets(list).try_for_each(|target| {
            edits.replace(self.query.statement.tokens.name(target.location, 1), self.stored(&target.name)?);
            Some(())
        })
    }

    fn insert(&self, insert: &Insert, edits: &mut Edits) -> Option<()> {
        self.rename(&insert.node.cols, edits)?;
        let mut head = format!("INSERT INTO {} AS {}", self.definition.relation, self.alias);
        if insert.node.cols.is_empty() && insert.level.is_some() {
            let names: Option<Vec<_>> = insert.columns.as_ref()?.iter().map(|it| self.stored(&(*it)?.name)).collect();
            head += &format!(" ({})", names?.join(", "));
        }
        edits.replace(insert.head.clone(), head);
        Some(())
    }

    fn modification(&self, edits: &mut Edits) -> Option<()> {
        let node = self.query.levels[self.level].node?;
        if let NodeEnum::UpdateStmt(update) = node {
            self.rename(&update.target_list, edits)?;
        }
        let clauses = WriteClauses::of(self.query, self.table);
        let only = if self.definition.is_only { "ONLY " } else { "" };
        edits.replace(clauses.target.clone(), format!("{only}{} AS {}", self.definition.relation, self.alias));
        self.definition.condition.iter().for_each(|condition| clauses.add_condition(condition, edits));
        (!tree::contains(node, |inner| matches!(inner, NodeEnum::CurrentOfExpr(_)))).then_some(())
    }
}
