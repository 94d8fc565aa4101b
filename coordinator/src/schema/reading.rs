//! What a DDL statement says that no event trigger is told, and how it reads in the other groups.

use super::calls::unexpected;
use howdah_common::error::SqlResult;
use howdah_planner::Statement;
use pg_query::protobuf::{
    AlterTableCmd, AlterTableStmt, AlterTableType, DefElem, GrantTargetType, ObjectType, RangeVar, ResTarget,
    SelectStmt,
};
use pg_query::{Node, NodeEnum};
use std::collections::BTreeMap;

pub fn node(node: NodeEnum) -> Node {
    Node { node: Some(node) }
}

pub fn deparse(statement: NodeEnum) -> SqlResult<String> {
    statement.deparse(Default::default()).map_err(unexpected)
}

pub fn option<'a>(options: &'a [Node], name: &str) -> Option<&'a DefElem> {
    options.iter().find_map(|option| match &option.node {
        Some(NodeEnum::DefElem(option)) if option.defname == name => Some(&**option),
        _ => None,
    })
}

pub fn string(node: &Node) -> Option<&str> {
    match &node.node {
        Some(NodeEnum::String(string)) => Some(&string.sval),
        _ => None,
    }
}

/// The relations in a list of names or of `VACUUM` targets.
pub fn relations(nodes: &[Node]) -> impl Iterator<Item = &RangeVar> {
    nodes.iter().filter_map(|node| match &node.node {
        Some(NodeEnum::RangeVar(relation)) => Some(relation),
        Some(NodeEnum::VacuumRelation(target)) => target.relation.as_ref(),
        _ => None,
    })
}

pub fn commands(alter: &AlterTableStmt) -> impl Iterator<Item = &AlterTableCmd> {
    alter.cmds.iter().filter_map(|command| match &command.node {
        Some(NodeEnum::AlterTableCmd(command)) => Some(&**command),
        _ => None,
    })
}

pub fn definition(command: &AlterTableCmd) -> Option<&NodeEnum> {
    command.def.as_ref()?.node.as_ref()
}

pub fn detaches_concurrently(alter: &AlterTableStmt) -> bool {
    commands(alter)
        .any(|command| matches!(definition(command), Some(NodeEnum::PartitionCmd(detach)) if detach.concurrent))
}

/// Whether it changes roles or databases, which fires no event trigger.
pub fn is_global(statement: &NodeEnum) -> bool {
    use NodeEnum::*;
    match statement {
        CreateRoleStmt(_) | AlterRoleStmt(_) | AlterRoleSetStmt(_) | DropRoleStmt(_) | GrantRoleStmt(_) => return true,
        AlterDatabaseStmt(_) | AlterDatabaseSetStmt(_) | AlterDatabaseRefreshCollStmt(_) => return true,
        ReassignOwnedStmt(_) | AlterTableSpaceOptionsStmt(_) => return true,
        _ => {}
    }
    use self::ObjectType::*;
    matches!(object_type(statement), Some(ObjectRole | ObjectDatabase | ObjectTablespace | ObjectParameterAcl))
}

/// The kind of object that one of the statements which serve many kinds is about.
fn object_type(statement: &NodeEnum) -> Option<ObjectType> {
    match statement {
        NodeEnum::RenameStmt(rename) => Some(rename.rename_type()),
        NodeEnum::AlterOwnerStmt(alter) => Some(alter.object_type()),
        NodeEnum::GrantStmt(grant) => Some(grant.objtype()),
        NodeEnum::CommentStmt(comment) => Some(comment.objtype()),
        NodeEnum::SecLabelStmt(label) => Some(label.objtype()),
        _ => None,
    }
}

/// Whether its text has to stay out of PostgreSQL's logs.
pub fn may_hold_password(statement: &Statement) -> bool {
    statement.text.to_ascii_lowercase().contains("password")
}

/// The relations on which it grants or revokes privileges by name.
pub fn granted(statement: &NodeEnum) -> Vec<&RangeVar> {
    match statement {
        NodeEnum::GrantStmt(grant) => relations(&grant.objects).collect(),
        _ => Vec::new(),
    }
}

/// Whether it can change the privileges on tables or schemas that it does not name as relations.
pub fn changes_unnamed_grants(statement: &NodeEnum) -> bool {
    match statement {
        NodeEnum::GrantStmt(grant) => match grant.objtype() {
            ObjectType::ObjectTable => grant.targtype() == GrantTargetType::AclTargetAllInSchema,
            object => object == ObjectType::ObjectSchema,
        },
        NodeEnum::AlterOwnerStmt(alter) => alter.object_type() == ObjectType::ObjectSchema,
        NodeEnum::ReassignOwnedStmt(_) | NodeEnum::DropOwnedStmt(_) => true,
        _ => false,
    }
}

/// What `ALTER TABLE` says beyond the table's final shape.
#[derive(Default)]
pub struct Alterations<'a> {
    /// The `USING` expression of each column that has one.
    pub conversions: BTreeMap<&'a str, String>,
    /// The columns whose default is set or dropped.
    pub redefaulted: Vec<&'a str>,
    /// The tables to which it adds a foreign key.
    pub referenced: Vec<&'a RangeVar>,
}

pub fn alterations(statement: &NodeEnum) -> SqlResult<Alterations<'_>> {
    let mut found = Alterations::default();
    let NodeEnum::AlterTableStmt(alter) = statement else { return Ok(found) };
    for command in commands(alter) {
        match (command.subtype(), definition(command)) {
            (AlterTableType::AtAlterColumnType, Some(NodeEnum::ColumnDef(column))) if column.raw_default.is_some() => {
                found.conversions.insert(&command.name, expression_text(column.raw_default.clone())?);
            }
            (AlterTableType::AtColumnDefault, _) => found.redefaulted.push(&command.name),
            (_, Some(NodeEnum::Constraint(constraint))) => found.referenced.extend(&constraint.pktable),
            _ => {}
        }
    }
    Ok(found)
}

fn expression_text(expression: Option<Box<Node>>) -> SqlResult<String> {
    let target = node(NodeEnum::ResTarget(Box::new(ResTarget { val: expression, ..Default::default() })));
    let select = SelectStmt {
        target_list: vec![target],
        op: pg_query::protobuf::SetOperation::SetopNone.into(),
        limit_option: pg_query::protobuf::LimitOption::Default.into(),
        ..Default::default()
    };
    let text = deparse(NodeEnum::SelectStmt(Box::new(select)))?;
    text.strip_prefix("SELECT ").map(str::to_owned).ok_or_else(|| unexpected("an expression has no text"))
}

/// The statement as the other groups run it, if they have to. Their sequences stay exhausted, so they ignore any change
/// to a sequence's range or position.
pub fn outside_home(statement: &Statement) -> SqlResult<Option<String>> {
    let is_named = |option: &Node, name| self::option(std::slice::from_ref(option), name).is_some();
    match &statement.node {
        NodeEnum::AlterSeqStmt(alter) => {
            let mut alter = alter.clone();
            alter.options.retain(|option| is_named(option, "owned_by"));
            (!alter.options.is_empty()).then(|| deparse(NodeEnum::AlterSeqStmt(alter))).transpose()
        }
        NodeEnum::AlterTableStmt(alter) if commands(alter).any(|c| c.subtype() == AlterTableType::AtSetIdentity) => {
            let mut alter = alter.clone();
            alter.cmds.retain_mut(|command| {
                let Some(NodeEnum::AlterTableCmd(command)) = &mut command.node else { return true };
                let sets_identity = command.subtype() == AlterTableType::AtSetIdentity;
                match command.def.as_mut().and_then(|options| options.node.as_mut()) {
                    Some(NodeEnum::List(options)) if sets_identity => {
                        options.items.retain(|option| is_named(option, "generated"));
                        !options.items.is_empty()
                    }
                    _ => true,
                }
            });
            (!alter.cmds.is_empty()).then(|| deparse(NodeEnum::AlterTableStmt(alter))).transpose()
        }
        // Large objects live at home.
        node if object_type(node) == Some(ObjectType::ObjectLargeobject) => Ok(None),
        // A concurrent build that was cut short may have reached only some groups.
        NodeEnum::DropStmt(drop) if drop.remove_type() == ObjectType::ObjectIndex => {
            deparse(NodeEnum::DropStmt(pg_query::protobuf::DropStmt { missing_ok: true, ..drop.clone() })).map(Some)
        }
        _ => Ok(Some(statement.text.clone())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(sql: &str) -> Statement {
        howdah_planner::parse(sql).unwrap().remove(0)
    }

    #[test]
    fn other_groups_leave_their_sequences_alone() {
        let outside = |sql| outside_home(&parse(sql)).unwrap();
        assert_eq!(outside("ALTER SEQUENCE s RESTART WITH 7"), None);
        assert_eq!(outside("ALTER SEQUENCE s MAXVALUE 9 OWNED BY t.id").unwrap(), "ALTER SEQUENCE s OWNED BY t.id");
        assert_eq!(outside("ALTER TABLE t ALTER id RESTART"), None);
        assert_eq!(
            outside("ALTER TABLE t ALTER id SET GENERATED ALWAYS SET INCREMENT 2").unwrap(),
            "ALTER TABLE t ALTER id SET GENERATED ALWAYS"
        );
    }

    #[test]
    fn using_clauses_are_kept_by_column() {
        let statement =
            parse("ALTER TABLE t ALTER a TYPE int USING (a + 1) * 2, ALTER b TYPE text, ALTER c DROP DEFAULT");
        let found = alterations(&statement.node).unwrap();
        assert_eq!(found.conversions, BTreeMap::from([("a", "(a + 1) * 2".to_owned())]));
        assert_eq!(found.redefaulted, ["c"]);
    }
}
