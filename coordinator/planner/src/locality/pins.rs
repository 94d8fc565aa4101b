//! Finds the values to which a condition or a write ties a column.

use super::positions::{self, cast, widest};
use crate::analysis::{Query, Sharded, Var, calls};
use crate::facts::Column;
use crate::hash::{self, family, oid};
use crate::plan::{KeyValue, Keys, Part, Sql};
use crate::syntax::splice::{Edits, sql};
use crate::syntax::tree::{self, child, nodes};
use howdah_common::layout::Layout;
use howdah_common::quote;
use pg_query::NodeEnum;
use pg_query::protobuf::{AExpr, AExprKind, BoolExprType, TypeCast, a_const::Val};

/// Some values of a key.
#[derive(Clone, Default)]
pub struct Pin {
    values: Vec<Value>,
    may_be_cut: bool,
}

#[derive(Clone)]
enum Value {
    /// Its text, which the coordinator can read, or None for NULL.
    Literal(Option<String>),
    /// Each of these has SQL for the value as a key's type.
    Parameter(usize, Sql),
    Computed(Sql),
    /// It is NULL where it says nothing about the key.
    Doubtful(Sql),
    ArrayParameter(usize),
}

impl Pin {
    fn one(value: Value) -> Pin {
        Pin { values: vec![value], may_be_cut: false }
    }

    /// None unless the coordinator can read it.
    fn literal(of: u32, type_id: u32, text: Option<&[u8]>) -> Option<Pin> {
        hash::of_value(of, type_id, false, text)?;
        Some(Pin::one(Value::Literal(text.map(|text| String::from_utf8_lossy(text).into_owned()))))
    }

    /// Lower is better.
    pub fn cost(&self) -> usize {
        let cost = |value: &Value| if matches!(value, Value::Literal(_) | Value::Parameter(..)) { 1 } else { 4 };
        self.values.iter().map(cost).sum()
    }

    pub fn without_repeats(mut self) -> Pin {
        let mut seen = std::collections::HashSet::new();
        self.values.retain(|value| {
            let text = match value {
                Value::Literal(text) => text.clone(),
                Value::Parameter(_, sql) | Value::Computed(sql) | Value::Doubtful(sql) => Some(sql.to_string()),
                Value::ArrayParameter(index) => Some(index.to_string()),
            };
            seen.insert((std::mem::discriminant(value), text))
        });
        self
    }

    /// As the keys of a table's shards.
    pub fn keys_of(&self, sharded: Sharded) -> Keys {
        self.located(sharded.key_column(), sharded.layout)
    }

    /// As values that are hashed.
    pub fn keys(&self, key: &Column) -> Keys {
        self.located(key, &Layout::Hash)
    }

    /// SQL for whether every value that a key can equal has its position in `range`, which is `BETWEEN … AND …`.
    pub fn lies_within(&self, sharded: Sharded, range: &str) -> Sql {
        let typed = |value: &str| cast(value, widest(sharded.key_column()));
        let test = |value: Sql| sql!["(", positions::unless_null(sharded.layout, value), " ", range, ")"];
        let tests = self.values.iter().map(|value| match value {
            Value::Literal(None) => "true".into(),
            Value::Literal(Some(text)) => test(typed(&quote::literal(text))),
            Value::Parameter(_, sql) | Value::Computed(sql) => sql![test(sql.clone()), " IS NOT FALSE"],
            Value::Doubtful(sql) => test(sql.clone()),
            Value::ArrayParameter(index) => sql![
                "NOT EXISTS (SELECT FROM pg_catalog.unnest(",
                Part::Parameter(*index),
                ") AS howdah_key WHERE NOT ",
                test(typed("howdah_key")),
                ")"
            ],
        });
        Sql::join(["true".into()].into_iter().chain(tests), " AND ")
    }

    pub fn located(&self, key: &Column, layout: &Layout) -> Keys {
        let locator = positions::locator(layout, key);
        let known = |value: &Value| match value {
            Value::Literal(text) => {
                let position = locator.position(key.base_type, 0, false, text.as_deref().map(str::as_bytes));
                position.map_or(KeyValue::Computed, KeyValue::Hashed)
            }
            Value::Parameter(index, _) => KeyValue::Parameter(*index),
            Value::ArrayParameter(index) => KeyValue::ArrayParameter(*index),
            Value::Computed(_) | Value::Doubtful(_) => KeyValue::Computed,
        };
        let values: Vec<_> = self.values.iter().map(known).collect();
        let is_constant = values.iter().all(|value| matches!(value, KeyValue::Hashed(_)));
        let hashes = (!is_constant).then(|| self.positions_sql(&values, key, layout)).flatten();
        Keys { key_type: key.base_type, values, locator, may_be_cut: self.may_be_cut, hashes }
    }

    fn positions_sql(&self, known: &[KeyValue], key: &Column, layout: &Layout) -> Option<Sql> {
        let position = |(value, known): (&Value, &KeyValue)| match (value, known) {
            (_, KeyValue::Hashed(position)) => position.to_string().into(),
            (Value::Literal(text), _) => {
                positions::of(layout, cast(quote::literal(text.as_deref().unwrap_or_default()), widest(key)))
            }
            (Value::Parameter(_, sql) | Value::Computed(sql), _) => positions::of(layout, sql.clone()),
            (Value::Doubtful(sql), _) => positions::unless_null(layout, sql.clone()),
            (Value::ArrayParameter(index), _) => {
                let each = sql![" FROM pg_catalog.unnest(", Part::Parameter(*index), ") AS element)"];
                sql!["ARRAY(SELECT ", positions::of(layout, cast("element", widest(key))), each]
            }
        };
        let pairs: Vec<_> = self.values.iter().zip(known).collect();
        let is_array = |(value, _): &(&Value, _)| matches!(value, Value::ArrayParameter(_));
        let runs = pairs.chunk_by(|a, b| !is_array(a) && !is_array(b)).map(|run| match run {
            [only] if is_array(only) => position(*only),
            _ => sql!["ARRAY[", Sql::join(run.iter().copied().map(position), ", "), "]"],
        });
        let all = runs.reduce(|before, run| sql!["pg_catalog.array_cat(", before, ", ", run, ")"])?;
        Some(sql!["SELECT CAST(pg_catalog.unnest(", all, ") AS integer)"])
    }
}

impl FromIterator<Pin> for Pin {
    fn from_iter<I: IntoIterator<Item = Pin>>(pins: I) -> Pin {
        pins.into_iter().fold(Pin::default(), |mut all, pin| {
            all.values.extend(pin.values);
            all.may_be_cut |= pin.may_be_cut;
            all
        })
    }
}

/// The pairs of expressions that `=` between two values or two rows compares.
pub fn compared_pairs<'a>(left: &'a NodeEnum, right: &'a NodeEnum) -> Vec<(&'a NodeEnum, &'a NodeEnum)> {
    match (left, right) {
        (NodeEnum::RowExpr(left), NodeEnum::RowExpr(right)) if !has_star(&left.args) && !has_star(&right.args) => {
            nodes(&left.args).zip(nodes(&right.args)).collect()
        }
        _ => vec![(left, right)],
    }
}

pub fn has_star(items: &[pg_query::Node]) -> bool {
    nodes(items).any(|item| match item {
        NodeEnum::ColumnRef(reference) => tree::strings(&reference.fields).len() < reference.fields.len(),
        NodeEnum::AIndirection(selected) => nodes(&selected.indirection).any(|it| matches!(it, NodeEnum::AStar(_))),
        _ => false,
    })
}

/// Reads pins from expressions.
#[derive(Clone, Copy)]
pub struct Pinner<'q, 'a> {
    pub query: &'q Query<'a>,
    pub edits: &'q Edits<'a>,
}

impl Pinner<'_, '_> {
    /// The columns among `wanted` that have one of some values wherever a condition is true.
    pub fn condition(self, node: &NodeEnum, wanted: &dyn Fn(Var) -> bool) -> Vec<(Var, Pin)> {
        match node {
            NodeEnum::BoolExpr(logic) => {
                let operands = nodes(&logic.args).map(|operand| self.condition(operand, wanted));
                match logic.boolop() {
                    BoolExprType::AndExpr => operands.flatten().collect(),
                    BoolExprType::OrExpr => any_of(operands),
                    _ => Vec::new(),
                }
            }
            NodeEnum::AExpr(comparison) if calls::is_equality(comparison, self.query.context.facts) => {
                self.comparison(comparison, wanted).unwrap_or_default()
            }
            _ => Vec::new(),
        }
    }

    fn comparison(self, comparison: &AExpr, wanted: &dyn Fn(Var) -> bool) -> Option<Vec<(Var, Pin)>> {
        let (left, right) = (child(&comparison.lexpr)?, child(&comparison.rexpr)?);
        let column = |node| {
            let var = self.query.var(node).filter(|&var| wanted(var))?;
            Some((var, self.query.origin(var).filter(|column| column.deterministic)?))
        };
        let equal = |left, right| {
            let pairs = compared_pairs(left, right).into_iter().flat_map(|(a, b)| [(a, b), (b, a)]);
            let pins = pairs.filter_map(|(a, b)| column(a).and_then(|(var, it)| Some((var, self.compared(b, it)?))));
            pins.collect()
        };
        match (comparison.kind(), right) {
            (AExprKind::AexprOp, _) => Some(equal(left, right)),
            (AExprKind::AexprIn, NodeEnum::List(list)) => {
                Some(any_of(nodes(&list.items).map(|item| equal(left, item))))
            }
            (AExprKind::AexprOpAny, _) => {
                column(left).and_then(|(var, column)| Some(vec![(var, self.elements(right, column)?)]))
            }
            _ => None,
        }
    }

    /// The type that a cast without a modifier names. For an array it is the element's.
    fn cast_type(self, cast: &TypeCast, to_array: bool) -> Option<u32> {
        let name =
            cast.type_name.as_ref().filter(|it| it.typmods.is_empty() && it.array_bounds.is_empty() != to_array)?;
        Some(self.query.context.facts.types.get(&calls::type_name(name))?.id)
    }

    /// Strips the casts that leave a value of this family as it is, or fail.
    fn uncast(self, node: &NodeEnum, of: u32, to_array: bool) -> &NodeEnum {
        match node {
            NodeEnum::TypeCast(cast) if self.cast_type(cast, to_array).map(family) == Some(of) => {
                child(&cast.arg).map_or(node, |inner| self.uncast(inner, of, to_array))
            }
            _ => node,
        }
    }

    /// A literal or parameter that the coordinator can hash as it stands.
    fn plain(self, node: &NodeEnum, column: &Column, sql_type: &str) -> Option<Pin> {
        let of = family(column.base_type);
        let literal = |text: &str, type_id| Pin::literal(of, type_id, Some(text.as_bytes()));
        let node = self.uncast(node, of, false);
        match (node, tree::constant(node)) {
            (_, Some(Val::Ival(number))) => literal(&number.ival.to_string(), oid::INT8),
            (_, Some(Val::Fval(number))) => literal(&number.fval, oid::INT8),
            (_, Some(Val::Sval(text))) => literal(&text.sval, 0),
            (NodeEnum::ParamRef(parameter), _)
                if self.query.context.parameter_type(parameter).map(family) == Some(of) =>
            {
                let index = parameter.number as usize - 1;
                Some(Pin::one(Value::Parameter(index, cast(Part::Parameter(index), sql_type))))
            }
            _ => tree::is_null(node).then(|| Pin::one(Value::Literal(None))),
        }
    }

    /// An expression that any group can evaluate beforehand.
    pub fn independent(self, node: &NodeEnum) -> Option<Sql> {
        use NodeEnum::{CollateClause, ColumnRef, SetToDefault, SubLink};
        let depends =
            tree::contains(node, |it| matches!(it, ColumnRef(_) | SubLink(_) | CollateClause(_) | SetToDefault(_)));
        let is_independent = !depends && self.query.traits_of(node).is_repeatable();
        Some(self.edits.render(is_independent.then(|| self.query.statement.expression(node))??))
    }

    /// The one value with which a column is compared.
    pub fn compared(self, node: &NodeEnum, column: &Column) -> Option<Pin> {
        let (of, sql_type) = (family(column.base_type), widest(column));
        if let Some(pin) = self.plain(node, column, sql_type) {
            return Some(pin);
        }
        let is_typed = tree::string_constant(node).is_some() || !std::ptr::eq(self.uncast(node, of, false), node);
        let members = match of {
            _ if !column.hashable => return None,
            _ if is_typed => return Some(Pin::one(Value::Computed(cast(self.independent(node)?, sql_type)))),
            _ if matches!(node, NodeEnum::AConst(_) | NodeEnum::ParamRef(_)) => return None,
            oid::INT8 => "20,21,23",
            oid::TEXT => "25,1043",
            oid::UUID => "2950",
            _ => return None,
        };
        // Only PostgreSQL knows the expression's type, and one of another family says nothing about the shard.
        let value = self.independent(node)?;
        let type_id = sql!["CAST(pg_catalog.pg_typeof(", value.clone(), ") AS pg_catalog.oid)"];
        let text =
            sql!["CASE WHEN ", type_id, " = ANY ('{", members, "}') THEN CAST(", value, " AS pg_catalog.text) END"];
        Some(Pin::one(Value::Doubtful(cast(text, sql_type))))
    }

    /// The elements of the array in `= ANY (…)`.
    fn elements(self, node: &NodeEnum, column: &Column) -> Option<Pin> {
        let of = family(column.base_type);
        match self.uncast(node, of, true) {
            NodeEnum::AArrayExpr(array) => {
                nodes(&array.elements).map(|element| self.plain(element, column, widest(column))).collect()
            }
            NodeEnum::ParamRef(parameter) => {
                let element = oid::element_of(self.query.context.parameter_type(parameter)?)?;
                (family(element) == of).then(|| Pin::one(Value::ArrayParameter(parameter.number as usize - 1)))
            }
            literal => {
                let mut pins = Vec::new();
                hash::each_text_element(tree::string_constant(literal)?.as_bytes(), &mut |element| {
                    pins.push(Pin::literal(of, 0, element)?);
                    Some(())
                })?;
                Some(pins.into_iter().collect())
            }
        }
    }

    /// The one value that a write stores in a key column.
    pub fn stored(self, node: &NodeEnum, key: &Column) -> Option<Pin> {
        let may_be_cut = key.modifier >= 0 && key.base_type == oid::VARCHAR;
        let ends_in_space = |node: &NodeEnum| tree::string_constant(node).is_some_and(|text| text.ends_with(' '));
        let is_kept =
            key.modifier < 0 || key.base_type == oid::BPCHAR || may_be_cut && !tree::contains(node, ends_in_space);
        match self.plain(node, key, &key.full_type).filter(|_| is_kept) {
            Some(pin) => Some(Pin { may_be_cut, ..pin }),
            None => Some(Pin::one(Value::Computed(cast(self.independent(node)?, &key.full_type)))),
        }
    }
}

/// The columns that every alternative pins, each to the values of all of them.
fn any_of(mut alternatives: impl Iterator<Item = Vec<(Var, Pin)>>) -> Vec<(Var, Pin)> {
    let first = alternatives.next().unwrap_or_default();
    alternatives.fold(first, |so_far, next| {
        let widen = |(var, pin): (Var, Pin)| {
            let (_, more) = next.iter().find(|(other, _)| *other == var)?;
            let mut pin = pin;
            pin.values.extend(more.values.iter().cloned());
            Some((var, pin))
        };
        so_far.into_iter().filter_map(widen).collect()
    })
}
