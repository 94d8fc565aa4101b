//! Turns conditions into tests on the bounds of shards.
//!
//! A test that no NULL passes bounds its column as a pin does, so it travels along the same edges.

use super::flow::filters;
use super::pins::{Pinner, compared_pairs, has_star};
use super::positions::{cast, collated, widest};
use super::{Flow, Overlap};
use crate::analysis::{Condition, ItemId, Meaning, Query, Sharded, Test as Form, Var, calls};
use crate::facts::{Column, Name, Ordering};
use crate::hash::oid;
use crate::plan::Sql;
use crate::skipping::{Check, ColumnTest, Comparison, Filter, Operand, Operator, Source, Test};
use crate::syntax::splice::sql;
use crate::syntax::tree::{self, child, nodes};
use pg_query::NodeEnum;
use pg_query::protobuf::{AExpr, AExprKind, BoolExprType, NullTestType, a_const::Val};
use std::collections::{BTreeSet, HashMap};

/// A condition with more tests than this costs more to evaluate than it is likely to save.
const MAX_TESTS: usize = 64;

/// The filters on the shards of each table whose key has no pin.
pub fn of(pinner: Pinner, flow: &Flow) -> HashMap<ItemId, Vec<Filter>> {
    let query = pinner.query;
    let open: Vec<_> = query.sharded().filter(|sharded| flow.pin(sharded.key).is_none()).collect();
    let mut own = Vec::new();
    for condition in query.conditions.iter().filter(|_| !open.is_empty()) {
        let Form::Expression(node) = condition.test else { continue };
        let columns = columns_in(query, condition, node);
        let reached: Vec<_> = columns.into_iter().map(|var| (var, flow.reach(var))).collect();
        for &sharded in &open {
            let item = sharded.key.item;
            let mut subjects = Vec::from_iter(reached.iter().any(|(var, _)| var.item == item).then_some(Subject::Own));
            for (from, targets) in reached.iter().filter(|(from, _)| from.item != item) {
                let to = targets.iter().filter(|to| to.item == item && order_alike(query, *from, **to)).min();
                subjects.extend(to.map(|&to| Subject::Bounding(*from, to)));
            }
            let is_range = !sharded.is_hashed() && sharded.appended().is_none();
            let sources = is_range.then_some(Source::SplitPoints).into_iter();
            // Bounds tell of rows and columns that the caller may not see.
            let relation = sharded.table.relation;
            let seal = (relation.may_select && !relation.has_policies).then_some(Source::Seal(relation.id));
            for source in sources.chain(seal) {
                let tests =
                    subjects.iter().filter_map(|&subject| Reader { pinner, sharded, source, subject }.test(node));
                own.extend(tests.filter(is_modest).map(|test| (sharded, Filter { source, test })));
            }
        }
    }
    // A co-located table that has no rows in a shard leaves none to the tables whose keys its own key bounds.
    let mut found: HashMap<ItemId, Vec<Filter>> = HashMap::new();
    for (owner, filter) in own {
        let bounded = flow.reach(owner.key);
        for other in open.iter().filter(|it| it.colocation == owner.colocation && bounded.contains(&it.key)) {
            let list = found.entry(other.key.item).or_default();
            if !list.contains(&filter) {
                list.push(filter.clone());
            }
        }
    }
    found.values_mut().for_each(|list| list.sort_by_key(|filter| filter.source != Source::SplitPoints));
    found
}

fn is_modest(test: &Test) -> bool {
    let mut leaves = Vec::new();
    test.leaves(&mut leaves);
    leaves.len() <= MAX_TESTS
}

/// The columns whose rows a condition filters, outside its subqueries.
fn columns_in(query: &Query, condition: &Condition, node: &NodeEnum) -> BTreeSet<Var> {
    let mut columns = BTreeSet::new();
    tree::walk(node, &mut |inner| {
        columns.extend(query.var(inner).filter(|&var| filters(query, condition, var)));
        !matches!(inner, NodeEnum::SubLink(_))
    });
    columns
}

/// Equal values of two columns may still be ordered by different collations.
fn order_alike(query: &Query, a: Var, b: Var) -> bool {
    query.origin(a).zip(query.origin(b)).is_some_and(|(a, b)| a.collation == b.collation)
}

/// Which columns of a condition count.
#[derive(Clone, Copy)]
enum Subject {
    /// The table's own.
    Own,
    /// One column, which bounds one of the table's.
    Bounding(Var, Var),
}

#[derive(Clone, Copy)]
struct Reader<'q, 'a> {
    pinner: Pinner<'q, 'a>,
    sharded: Sharded<'a>,
    source: Source,
    subject: Subject,
}

type Ordered<'a> = (&'a Column, &'a Ordering);

fn leaf((column, ordering): Ordered, check: Check) -> Test {
    Test::Column(ColumnTest { name: column.name.clone(), signature: ordering.signature, check })
}

fn all(tests: impl IntoIterator<Item = Option<Test>>) -> Option<Test> {
    Some(tests.into_iter().flatten().collect::<Vec<_>>()).filter(|tests| !tests.is_empty()).map(Test::All)
}

fn any(tests: impl Iterator<Item = Option<Test>>) -> Option<Test> {
    tests.take(MAX_TESTS + 1).collect::<Option<Vec<_>>>().filter(|tests| tests.len() <= MAX_TESTS).map(Test::Any)
}

impl<'a> Reader<'_, 'a> {
    fn column(self, node: &NodeEnum) -> Option<Ordered<'a>> {
        let Meaning::Column(var) = self.pinner.query.meaning(node)? else { return None };
        let own = match self.subject {
            Subject::Own => Some(var).filter(|var| var.item == self.sharded.key.item),
            Subject::Bounding(from, to) => (from == var).then_some(to),
        };
        let own = own.filter(|&own| self.source != Source::SplitPoints || own == self.sharded.key)?;
        let column = self.sharded.table.relation.columns.get(own.column)?;
        Some((column, column.ordering.as_ref()?))
    }

    /// None if any shard may pass.
    fn test(self, node: &NodeEnum) -> Option<Test> {
        match node {
            NodeEnum::BoolExpr(logic) => match logic.boolop() {
                BoolExprType::AndExpr => all(nodes(&logic.args).map(|operand| self.test(operand))),
                BoolExprType::OrExpr => any(nodes(&logic.args).map(|operand| self.test(operand))),
                _ => self.flag(nodes(&logic.args).next()?, "false"),
            },
            NodeEnum::ColumnRef(_) => self.flag(node, "true"),
            NodeEnum::NullTest(test) => {
                let column = self.column(child(&test.arg)?)?;
                if test.nulltesttype() == NullTestType::IsNotNull {
                    return Some(leaf(column, Check::IsNotNull));
                }
                // Dropping a row below an outer join would add one of NULLs.
                let is_never_padded = self.pinner.query.items[self.sharded.key.item].nullable_from.is_none();
                (is_never_padded && matches!(self.subject, Subject::Own)).then(|| leaf(column, Check::IsNull))
            }
            _ if let Some(overlap) = Overlap::of(self.pinner.query, node) => self.overlap(overlap),
            NodeEnum::AExpr(test) => self.operation(test),
            _ => None,
        }
    }

    fn flag(self, node: &NodeEnum, wanted: &str) -> Option<Test> {
        let column = self.column(node).filter(|(column, _)| column.base_type == oid::BOOL)?;
        Some(leaf(column, Check::Values { sql: self.passes(column, Operator::Equal, wanted.into()), comparison: None }))
    }

    fn operation(self, test: &AExpr) -> Option<Test> {
        let (left, right) = (child(&test.lexpr)?, child(&test.rexpr)?);
        let symbol = match (test.kind(), &tree::strings(&test.name)[..]) {
            (AExprKind::AexprBetween, _) => "<=",
            (_, [symbol] | ["pg_catalog", symbol]) => *symbol,
            _ => return None,
        };
        let is_standard = |symbol| calls::is_standard(&Name::new("", symbol), self.pinner.query.context.facts);
        if !is_standard(symbol) {
            return None;
        }
        use Operator::*;
        let (operator, mirrored) = match symbol {
            "<" => (Less, Greater),
            "<=" => (AtMost, AtLeast),
            "=" => (Equal, Equal),
            ">=" => (AtLeast, AtMost),
            ">" => (Greater, Less),
            _ => return None,
        };
        let either = |(a, b), operator, mirrored| self.compare(a, operator, b).or_else(|| self.compare(b, mirrored, a));
        match (test.kind(), left, right) {
            (AExprKind::AexprOp, ..) if operator == Equal => {
                all(compared_pairs(left, right).into_iter().map(|pair| either(pair, Equal, Equal)))
            }
            // Rows are ordered by their first fields, unless those are equal.
            (AExprKind::AexprOp, NodeEnum::RowExpr(_), NodeEnum::RowExpr(_)) => {
                let (operator, mirrored) =
                    if matches!(operator, Less | AtMost) { (AtMost, AtLeast) } else { (AtLeast, AtMost) };
                either(*compared_pairs(left, right).first()?, operator, mirrored)
            }
            (AExprKind::AexprOp, ..) => either((left, right), operator, mirrored),
            (AExprKind::AexprBetween, _, NodeEnum::List(ends)) if is_standard(">=") => {
                let mut ends = nodes(&ends.items);
                all([either((left, ends.next()?), AtLeast, AtMost), either((left, ends.next()?), AtMost, AtLeast)])
            }
            (AExprKind::AexprIn, _, NodeEnum::List(list)) if !has_star(&list.items) => {
                // The items are given one type first, which may not be the one that each would have alone.
                let strings = nodes(&list.items).filter(|item| tree::string_constant(item).is_some()).count();
                self.column(left)
                    .filter(|(it, _)| it.base_type != oid::FLOAT4 && [0, list.items.len()].contains(&strings))?;
                any(nodes(&list.items).map(|item| self.compare(left, operator, item)))
            }
            (AExprKind::AexprOpAny, ..) => self.any_element(left, operator, right),
            _ => None,
        }
    }

    fn compare(self, subject: &NodeEnum, operator: Operator, operand: &NodeEnum) -> Option<Test> {
        // Under `transform_null_equals`, `a = NULL` is a test for NULL.
        let ordered @ (column, _) =
            self.column(subject).filter(|(_, it)| it.postgis.is_none() && !tree::is_null(operand))?;
        let sql = self.passes(ordered, operator, sql!["(", self.pinner.independent(operand)?, ")"]);
        let operand = match (operand, tree::constant(operand)) {
            (NodeEnum::ParamRef(parameter), _) => Some(Operand::Parameter(parameter.number as usize - 1)),
            (_, Some(Val::Ival(number))) => Some(Operand::Literal(oid::INT8, number.ival.to_string())),
            (_, Some(Val::Sval(text))) => Some(Operand::Literal(0, text.sval.clone())),
            _ => None,
        };
        let operand = operand.filter(|_| column.is_bytewise());
        let comparison = operand.map(|operand| Comparison { column_type: column.base_type, operator, operand });
        Some(leaf(ordered, Check::Values { sql, comparison }))
    }

    fn any_element(self, subject: &NodeEnum, operator: Operator, array: &NodeEnum) -> Option<Test> {
        let ordered @ (column, _) =
            self.column(subject).filter(|(_, it)| it.postgis.is_none() && !tree::is_null(array))?;
        let elements = match self.pinner.independent(array)? {
            literal if tree::string_constant(array).is_some() => cast(literal, &format!("{}[]", widest(column))),
            typed => typed,
        };
        let passes = self.passes(ordered, operator, "element".into());
        let sql =
            sql!["EXISTS (SELECT FROM pg_catalog.unnest(", elements, ") AS element WHERE ", passes, " IS NOT FALSE)"];
        Some(leaf(ordered, Check::Values { sql, comparison: None }))
    }

    /// The bounds say something only if the comparison orders values as the column does.
    fn passes(self, (column, ordering): Ordered, operator: Operator, operand: Sql) -> Sql {
        let bound = |name| collated(cast(name, widest(column)), ordering.collation.as_deref());
        let test = |name, symbol| sql![bound(name), " ", symbol, " ", operand.clone()];
        let has_type = |types: &[u32]| {
            let types = Sql::join(types.iter().map(u32::to_string), ",");
            sql!["CAST(pg_catalog.pg_typeof(", operand.clone(), ") AS pg_catalog.oid) = ANY ('{", types, "}')"]
        };
        let reaches = || match self.source {
            Source::Seal(_) => test("high", ">="),
            // A key below the split point may round up to it.
            Source::SplitPoints => {
                sql![
                    "(",
                    test("high", ">"),
                    " OR ",
                    test("high", ">="),
                    " AND ",
                    has_type(&[oid::FLOAT4, oid::FLOAT8]),
                    ")"
                ]
            }
        };
        let passes = match operator {
            Operator::Less => test("low", "<"),
            Operator::AtMost => test("low", "<="),
            Operator::Equal => sql![test("low", "<="), " AND ", reaches()],
            Operator::AtLeast => reaches(),
            Operator::Greater => test("high", ">"),
        };
        let own_type = sql!["pg_catalog.pg_typeof(", cast("NULL", &column.plain_type), ")"];
        let is_own_type = sql!["pg_catalog.pg_typeof(", operand.clone(), ") = ", own_type.clone()];
        let mut is_faithful = sql!["(", is_own_type, " OR ", has_type(kindred_types(column.base_type)), ")"];
        if ordering.collation.is_some() {
            let collation = sql!["pg_catalog.pg_collation_for(", cast(operand.clone(), "pg_catalog.text"), ")"];
            is_faithful.push(sql![" AND ", collation, " IN ('\"default\"', 'pg_catalog.\"default\"')"]);
        }
        if ordering.has_own_operators {
            is_faithful.push(sql![" AND pg_catalog.pg_type_is_visible(", own_type, ")"]);
        }
        sql!["CASE WHEN ", is_faithful, " THEN ", passes, " END"]
    }

    /// A geometry column's box, which is its `low` bound, must come within the distance of the other operand's.
    fn overlap(self, overlap: Overlap) -> Option<Test> {
        let [a, b] = overlap.operands;
        let (ordered @ (column, ordering), other) = self.column(a).zip(Some(b)).or(self.column(b).zip(Some(a)))?;
        let plain = |node| self.pinner.independent(node);
        let (postgis, other) = (ordering.postgis.as_deref()?, plain(other)?);
        let (own, shape) = (cast("low", &column.plain_type), cast(other.clone(), &column.plain_type));
        let call = |name: &str, argument: Sql| sql![postgis, ".", name, "(", argument, ")"];
        let reach = match overlap.distance() {
            Some(distance) => call("st_expand", sql![shape.clone(), ", ", cast(plain(distance)?, "pg_catalog.float8")]),
            None => shape.clone(),
        };
        // Beside a geography the column is one too. Mixed reference systems are for the shards to refuse.
        let sql = sql![
            "CASE WHEN CAST(pg_catalog.pg_typeof(",
            other,
            ") AS pg_catalog.text) ~ '(geometry|box[23]d|unknown)$' AND NOT ",
            call("st_isempty", shape.clone()),
            " AND ",
            call("st_srid", shape),
            " = ",
            call("st_srid", own.clone()),
            " THEN ",
            own,
            format!(" OPERATOR({postgis}.&&) "),
            reach,
            " END"
        ];
        Some(leaf(ordered, Check::Values { sql, comparison: None }))
    }
}

/// The types of operands that keep a column's order when it is compared with them.
fn kindred_types(column_type: u32) -> &'static [u32] {
    use oid::*;
    match column_type {
        INT2 | INT4 | INT8 | FLOAT4 | FLOAT8 | NUMERIC => &[UNKNOWN, INT2, INT4, INT8, FLOAT4, FLOAT8, NUMERIC],
        DATE | TIMESTAMP | TIMESTAMPTZ => &[UNKNOWN, DATE, TIMESTAMP, TIMESTAMPTZ],
        TEXT | VARCHAR | BPCHAR => &[UNKNOWN, TEXT, VARCHAR],
        _ => &[UNKNOWN],
    }
}
