//! What the `ALTER TABLE` commands of a block mean for shards, which are rewritten only once, when the block has ended.

use super::change::Command;
use super::reading;
use howdah_common::error::SqlResult;
use howdah_planner::Statement;
use pg_query::NodeEnum;
use pg_query::protobuf::{AlterTableType, ObjectType};
use serde::Serialize;
use std::collections::BTreeMap;

/// The hints for one table, as `howdah.end_change` takes them.
#[derive(Default, Serialize)]
pub struct Rewrite {
    conversions: BTreeMap<String, String>,
    redefaulted: Vec<String>,
    /// One step cannot do what the commands did in turn.
    is_tangled: bool,
    /// The columns that the commands so far have added or retyped.
    #[serde(skip)]
    changed: Vec<String>,
}

/// By the object id of each table.
pub fn of(commands: &[(&Command, Option<Statement>)]) -> SqlResult<BTreeMap<u32, Rewrite>> {
    let mut tables = BTreeMap::<_, Rewrite>::new();
    for (command, statement) in commands {
        if let Some((table, statement)) = command.table.zip(statement.as_ref()) {
            tables.entry(table).or_default().add(&statement.node)?;
        }
    }
    Ok(tables)
}

impl Rewrite {
    fn add(&mut self, statement: &NodeEnum) -> SqlResult<()> {
        let alter = match statement {
            NodeEnum::AlterTableStmt(alter) => alter,
            NodeEnum::RenameStmt(rename) if rename.rename_type() == ObjectType::ObjectColumn => {
                self.is_tangled = true;
                return Ok(());
            }
            _ => return Ok(()),
        };
        let (mut own, mut dropped) = (Vec::new(), Vec::new());
        for command in reading::commands(alter) {
            match (command.subtype(), reading::definition(command)) {
                (AlterTableType::AtAddColumn, Some(NodeEnum::ColumnDef(column))) => own.push(column.colname.clone()),
                (AlterTableType::AtAlterColumnType, _) => {
                    self.is_tangled |= self.changed.contains(&command.name);
                    own.push(command.name.clone());
                }
                (AlterTableType::AtDropColumn, _) => dropped.push(&command.name),
                _ => {}
            }
        }
        let found = reading::alterations(statement)?;
        self.is_tangled |= found.conversions.values().any(|using| self.changed.iter().any(|it| mentions(using, it)));
        self.conversions.extend(found.conversions.into_iter().map(|(column, using)| (column.to_owned(), using)));
        self.is_tangled |= self.conversions.values().any(|using| dropped.iter().any(|it| mentions(using, it)));
        self.redefaulted.extend(found.redefaulted.into_iter().map(str::to_owned));
        self.changed.extend(own);
        Ok(())
    }
}

/// Whether an expression may name a column.
fn mentions(expression: &str, column: &str) -> bool {
    let is_word = |letter: char| letter.is_alphanumeric() || letter == '_';
    let column = column.replace('"', "\"\"");
    expression.match_indices(&column).any(|(start, _)| {
        !expression[..start].ends_with(is_word) && !expression[start + column.len()..].starts_with(is_word)
    })
}
