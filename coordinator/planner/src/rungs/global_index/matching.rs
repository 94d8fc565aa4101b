//! Recognises an index's expressions in a statement. It may miss one, and never takes another for it.

use crate::analysis::{ItemId, Meaning, Query, Var, calls};
use crate::facts::Name;
use crate::hash::oid;
use crate::syntax::tree::{self, child, nodes, strings};
use pg_query::NodeEnum;
use pg_query::protobuf::{AExprKind, BoolExprType, FuncCall, TypeCast};

/// Parses an expression as PostgreSQL prints it.
pub fn parse(definition: &str) -> Option<NodeEnum> {
    let NodeEnum::SelectStmt(select) = crate::reparse(&format!("SELECT {definition}")).ok()?.node else { return None };
    child(&tree::targets(&select.target_list).next()?.val).cloned()
}

pub fn conjuncts(node: &NodeEnum) -> Vec<&NodeEnum> {
    match node {
        NodeEnum::BoolExpr(logic) if logic.boolop() == BoolExprType::AndExpr => {
            nodes(&logic.args).flat_map(conjuncts).collect()
        }
        _ => vec![node],
    }
}

/// The names of the columns that an expression reads.
pub fn column_names(node: &NodeEnum) -> Vec<&str> {
    let mut names = Vec::new();
    tree::walk(node, &mut |node| {
        if let NodeEnum::ColumnRef(reference) = node {
            names.extend(strings(&reference.fields).pop());
        }
        true
    });
    names
}

/// Compares the expressions of an index on the table `item` with the statement's.
#[derive(Clone, Copy)]
pub struct Matcher<'q, 'a> {
    pub query: &'q Query<'a>,
    pub item: ItemId,
}

impl Matcher<'_, '_> {
    /// The column that an index's expression plainly is.
    pub fn column(self, defined: &NodeEnum) -> Option<Var> {
        let NodeEnum::ColumnRef(reference) = defined else { return None };
        let column = self.query.table(self.item)?.relation.column(strings(&reference.fields).pop()?)?;
        Some(Var { item: self.item, column })
    }

    pub fn is_same(self, defined: &NodeEnum, given: &NodeEnum) -> bool {
        use NodeEnum::*;
        let facts = self.query.context.facts;
        let is_alike = match (defined, given) {
            (ColumnRef(_), _) => {
                return self.column(defined).is_some_and(|var| self.query.meaning(given) == Some(Meaning::Column(var)));
            }
            (TypeCast(ours), TypeCast(theirs)) => builtin_type(ours).is_some_and(|name| {
                let is_builtin =
                    |named| facts.types.get(&calls::type_name(named)).is_some_and(|it| it.id < FIRST_USER_ID);
                builtin_type(theirs) == Some(name) && theirs.type_name.as_ref().is_some_and(is_builtin)
            }),
            (TypeCast(cast), _) => {
                return child(&cast.arg)
                    .is_some_and(|inner| self.is_implied(cast, inner) && self.is_same(inner, given));
            }
            (AConst(ours), AConst(theirs)) => ours.val == theirs.val,
            (FuncCall(ours), FuncCall(theirs)) => self.is_same_function(ours, theirs),
            (AExpr(ours), AExpr(theirs)) => {
                let (name, is_operator) = (strings(&ours.name), ours.kind() == AExprKind::AexprOp);
                is_operator
                    && (ours.kind, &name) == (theirs.kind, &strings(&theirs.name))
                    && calls::is_standard(&Name::from_parts(&name), facts)
            }
            (BoolExpr(ours), BoolExpr(theirs)) => ours.boolop == theirs.boolop,
            (NullTest(ours), NullTest(theirs)) => ours.nulltesttype == theirs.nulltesttype,
            (BooleanTest(ours), BooleanTest(theirs)) => ours.booltesttype == theirs.booltesttype,
            (CoalesceExpr(_), CoalesceExpr(_)) => true,
            _ => false,
        };
        let (ours, theirs) = (children(defined), children(given));
        is_alike && ours.len() == theirs.len() && ours.into_iter().zip(theirs).all(|(a, b)| self.is_same(a, b))
    }

    /// PostgreSQL prints the casts to text that it has added to a literal or a `varchar`.
    fn is_implied(self, cast: &TypeCast, inner: &NodeEnum) -> bool {
        let column = self.column(inner).and_then(|var| self.query.origin(var));
        let is_text = column.is_some_and(|column| [oid::TEXT, oid::VARCHAR].contains(&column.base_type));
        builtin_type(cast) == Some("text") && (is_text || tree::string_constant(inner).is_some())
    }

    /// PostgreSQL prints a function's schema unless it is built in.
    fn is_same_function(self, defined: &FuncCall, given: &FuncCall) -> bool {
        let is_named = match strings(&defined.funcname)[..] {
            [name] => calls::builtin(given, self.query.context.facts) == Some(name),
            ref qualified => qualified == strings(&given.funcname),
        };
        is_named && defined.func_variadic == given.func_variadic
    }
}

const FIRST_USER_ID: u32 = 16384;

/// The name of a cast's type if it may be a built-in scalar, and has no modifier.
fn builtin_type(cast: &TypeCast) -> Option<&str> {
    let name = cast.type_name.as_ref().filter(|name| name.typmods.is_empty() && name.array_bounds.is_empty())?;
    if let [name] | ["pg_catalog", name] = strings(&name.names)[..] { Some(name) } else { None }
}

fn children(node: &NodeEnum) -> Vec<&NodeEnum> {
    let mut children = Vec::new();
    tree::each_child(node, &mut |child| children.push(child));
    children
}
