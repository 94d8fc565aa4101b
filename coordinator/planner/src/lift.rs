//! Lifts literals out of simple-protocol statements, so that those that differ only in them share one plan.

use crate::Statement;
use crate::hash::oid;
use crate::plan::Parameter;
use crate::syntax::tree::{self, child, nodes};
use bytes::Bytes;
use pg_query::NodeEnum;
use pg_query::protobuf::{AExprKind, SelectStmt, Token, a_const::Val};
use std::fmt::Write;
use std::ops::Range;

/// Longer statements are seldom repeated. This also keeps their parameters well below the protocol's 65,535.
const MAX_TEXT: usize = 32 * 1024;

/// A query's tokens with its plain literals blanked out.
#[derive(Clone, Debug)]
pub struct Shape {
    key: String,
    /// The statement without the comments and semicolons around it.
    bytes: Range<usize>,
    literals: Vec<Range<usize>>,
}

impl Shape {
    /// None for anything but one query of modest size without parameters. It scans and does not parse.
    pub fn of(text: &str) -> Option<Shape> {
        if text.len() > MAX_TEXT {
            return None;
        }
        let mut tokens = crate::syntax::tokens::scan(text).ok()?;
        tokens.retain(|token| !matches!(token.token(), Token::SqlComment | Token::CComment));
        while tokens.pop_if(|token| token.token() == Token::Ascii59).is_some() {}
        use Token::{DeleteP, Insert, Select, Update, With};
        let first =
            tokens.first().filter(|first| matches!(first.token(), Select | Insert | Update | DeleteP | With))?;
        let bytes = first.start as usize..tokens.last()?.end as usize;
        let mut shape = Shape { key: String::with_capacity(text.len() + tokens.len()), bytes, literals: Vec::new() };
        for token in &tokens {
            let bytes = token.start as usize..token.end as usize;
            let word = text.get(bytes.clone())?;
            let blank = match token.token() {
                Token::Ascii59 | Token::Param => return None,
                Token::Iconst | Token::Fconst if word.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'.')) => "0",
                // A backslash depends on a setting, and a line break may join two strings.
                Token::Sconst if word.starts_with('\'') && !word.contains(['\\', '\n', '\r']) => "''",
                _ => "",
            };
            shape.key.push_str(if blank.is_empty() { word } else { blank });
            shape.key.push(' ');
            shape.literals.extend((!blank.is_empty()).then_some(bytes));
        }
        Some(shape)
    }

    /// Statements with the same key have the same [`Lifting`].
    pub fn key(&self) -> &str {
        &self.key
    }
}

/// Which literals of a shape can become parameters without changing what the statement means.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Lifting {
    /// The position of each among the shape's literals, and whether a minus sign belongs to it.
    lifted: Vec<(usize, bool)>,
}

impl Lifting {
    /// `statement` is the parse of the text that `shape` was made from.
    pub fn of(statement: &Statement, shape: &Shape) -> Lifting {
        let mut found = Finder::default();
        if statement.is_query() {
            found.query(&statement.node);
        }
        let tokens = &statement.tokens;
        let position = |location: &i32| {
            let first = tokens.at(*location);
            let negative = tokens.kind(first) == Token::Ascii45;
            let token = first + usize::from(negative);
            let start = shape.bytes.start + tokens.bytes(token..token + 1).start;
            Some((shape.literals.binary_search_by_key(&start, |literal| literal.start).ok()?, negative))
        };
        let mut lifted: Vec<_> = found.locations.iter().filter_map(position).collect();
        lifted.sort_unstable();
        lifted.dedup();
        Lifting { lifted }
    }

    /// The parameterised text and its values. A quoted string has type 0, which leaves its type to PostgreSQL.
    /// None if there is nothing to lift.
    pub fn apply(&self, text: &str, shape: &Shape) -> Option<(String, Vec<Parameter>)> {
        let mut lifted = String::with_capacity(shape.bytes.len() + 2 * self.lifted.len());
        let mut parameters = Vec::with_capacity(self.lifted.len());
        let mut copied = shape.bytes.start;
        for &(position, negative) in &self.lifted {
            let bytes = shape.literals.get(position)?;
            let (before, literal) = (text.get(copied..bytes.start)?, text.get(bytes.clone())?);
            let (type_id, value) = match literal.strip_prefix('\'') {
                Some(quoted) => (0, quoted.strip_suffix('\'')?.replace("''", "'")),
                None => number(if negative { format!("-{literal}") } else { literal.to_owned() }),
            };
            parameters.push(Parameter { type_id, binary: false, value: Some(Bytes::from(value)) });
            lifted.push_str(if negative { before.strip_suffix('-')? } else { before });
            // `$` may be part of an identifier, so a parameter must not touch a word.
            let gap = |touches: bool| if touches { " " } else { "" };
            let before = gap(lifted.ends_with(char::is_alphabetic));
            let after = gap(text[bytes.end..].starts_with(char::is_alphabetic));
            write!(lifted, "{before}${}{after}", parameters.len()).ok()?;
            copied = bytes.end;
        }
        lifted.push_str(text.get(copied..shape.bytes.end)?);
        (!parameters.is_empty()).then_some((lifted, parameters))
    }
}

fn number(text: String) -> (u32, String) {
    let type_id = match text.parse::<i64>() {
        Ok(value) if i32::try_from(value).is_ok() => oid::INT4,
        Ok(_) => oid::INT8,
        Err(_) => oid::NUMERIC,
    };
    (type_id, text)
}

/// Stays out of select lists, `GROUP BY` and `ON CONFLICT` targets, whose expressions must match others literally.
#[derive(Default)]
struct Finder {
    locations: Vec<i32>,
}

impl Finder {
    fn query(&mut self, node: &NodeEnum) {
        let (with, from, condition) = match node {
            NodeEnum::SelectStmt(select) => return self.select(select),
            NodeEnum::InsertStmt(insert) => {
                match tree::inserted_values(insert) {
                    Some(values) => tree::rows(values).flat_map(nodes).for_each(|item| self.assigned(item)),
                    None => child(&insert.select_stmt).into_iter().for_each(|source| self.query(source)),
                }
                insert.on_conflict_clause.iter().for_each(|conflict| self.assignments(&conflict.target_list));
                (&insert.with_clause, &[][..], &None)
            }
            NodeEnum::UpdateStmt(update) => {
                self.assignments(&update.target_list);
                (&update.with_clause, &*update.from_clause, &update.where_clause)
            }
            NodeEnum::DeleteStmt(delete) => (&delete.with_clause, &*delete.using_clause, &delete.where_clause),
            NodeEnum::JoinExpr(join) => {
                [&join.larg, &join.rarg].into_iter().filter_map(child).for_each(|side| self.query(side));
                (&None, &[][..], &join.quals)
            }
            NodeEnum::RangeSubselect(_) | NodeEnum::CommonTableExpr(_) => {
                return tree::each_child(node, &mut |inner| self.query(inner));
            }
            _ => return,
        };
        with.iter().flat_map(|with| nodes(&with.ctes)).chain(nodes(from)).for_each(|inner| self.query(inner));
        child(condition).into_iter().for_each(|condition| self.condition(condition));
    }

    fn select(&mut self, select: &SelectStmt) {
        let with = select.with_clause.iter().flat_map(|with| nodes(&with.ctes));
        with.chain(nodes(&select.from_clause)).for_each(|inner| self.query(inner));
        select.larg.iter().chain(&select.rarg).for_each(|arm| self.select(arm));
        child(&select.where_clause).into_iter().for_each(|condition| self.condition(condition));
    }

    fn condition(&mut self, node: &NodeEnum) {
        match node {
            NodeEnum::BoolExpr(logic) => nodes(&logic.args).for_each(|operand| self.condition(operand)),
            NodeEnum::SubLink(link) => child(&link.subselect).into_iter().for_each(|query| self.query(query)),
            NodeEnum::AExpr(comparison) => {
                use AExprKind::{AexprBetween, AexprIn, AexprOp};
                let symbol = tree::strings(&comparison.name);
                let compares = matches!(symbol[..], ["=" | "<>" | "<" | "<=" | ">" | ">="]);
                match (comparison.kind(), child(&comparison.lexpr), child(&comparison.rexpr)) {
                    (AexprIn | AexprBetween, Some(NodeEnum::ColumnRef(_)), Some(NodeEnum::List(list))) => {
                        nodes(&list.items).for_each(|item| self.literal(item));
                    }
                    (AexprOp, Some(NodeEnum::ColumnRef(_)), Some(other))
                    | (AexprOp, Some(other), Some(NodeEnum::ColumnRef(_)))
                        if compares =>
                    {
                        self.literal(other)
                    }
                    _ => {}
                }
            }
            _ => {}
        }
    }

    fn assignments(&mut self, list: &[pg_query::Node]) {
        tree::targets(list).filter_map(|target| child(&target.val)).for_each(|value| self.assigned(value));
    }

    /// A number has its type wherever it stands, so it is lifted out of arithmetic too.
    fn assigned(&mut self, node: &NodeEnum) {
        match node {
            NodeEnum::AExpr(arithmetic) if arithmetic.kind() == AExprKind::AexprOp => {
                let operands = [&arithmetic.lexpr, &arithmetic.rexpr].into_iter().filter_map(child);
                operands.filter(|operand| tree::string_constant(operand).is_none()).for_each(|it| self.assigned(it));
            }
            _ => self.literal(node),
        }
    }

    fn literal(&mut self, node: &NodeEnum) {
        if let Some(Val::Ival(_) | Val::Fval(_) | Val::Sval(_)) = tree::constant(node) {
            self.locations.extend(tree::location(node));
        }
    }
}
