//! One `SELECT`'s `FROM` and `WHERE`, taken apart so that they can be put together in another way.

use crate::analysis::{ItemId, LevelId, Meaning, Query, Source, Test, Var};
use crate::identifier;
use crate::locality::hash_alike;
use crate::locality::pins::has_star;
use crate::rewrite::{keep_label, relations};
use crate::rungs::inputs::where_clause;
use crate::rungs::spread::Subject;
use crate::syntax::clauses::Clauses;
use crate::syntax::splice::Edits;
use crate::syntax::tree::{self, child, nodes, strings};
use pg_query::NodeEnum;
use pg_query::protobuf::{BoolExprType, JoinExpr, JoinType};
use std::collections::BTreeMap;

/// A position among the statement's conditions.
pub type ConditionId = usize;

#[derive(Clone)]
pub enum Joins {
    Item(ItemId),
    /// A new item.
    Text(String),
    /// Operands that may be joined in any order. None of them is another such.
    Inner(Vec<Joins>, Vec<ConditionId>),
    Outer(&'static str, Box<[Joins; 2]>, Vec<ConditionId>),
}

pub struct Block<'p, 's, 'q, 'a> {
    pub subject: &'p Subject<'s, 'q, 'a>,
    pub query: &'q Query<'a>,
    pub level: LevelId,
    pub clauses: Clauses,
    /// An `Inner` whose conditions include those of `WHERE`.
    pub joins: Joins,
    /// No subquery has another item of the same name.
    aliases: BTreeMap<ItemId, String>,
}

impl<'p, 's, 'q, 'a> Block<'p, 's, 'q, 'a> {
    /// None unless every reference to its items is known, and can be written as `alias.column`.
    pub fn of(subject: &'p Subject<'s, 'q, 'a>, level: LevelId) -> Option<Self> {
        let query = subject.query;
        let own = &query.levels[level];
        let select = own.select.filter(|it| !it.from_clause.is_empty() && !own.open && !query.is_correlated(level))?;
        let has_alias = |node: &NodeEnum| matches!(node, NodeEnum::JoinExpr(join) if join.alias.is_some() || join.join_using_alias.is_some());
        let is_plain = !own.traits.volatile
            && query.items_of(level).all(|item| is_plain_item(query, item))
            && has_plain_references(query, level)
            && !tree::contains(own.node?, has_alias);
        let clauses = Clauses::within(query.statement, query.span_of_level(level).filter(|_| is_plain)?)?;

        let mut items = query.items_of(level);
        let operands = nodes(&select.from_clause).map(|node| read_joins(query, node, &mut items));
        let joins = inner(operands.collect::<Option<_>>()?, conditions_in(query, child(&select.where_clause))?);
        let alias = |item: ItemId| {
            let name = query.items[item].alias;
            let is_rival = |other| other != item && query.is_inside(other, level) && query.items[other].alias == name;
            let is_taken = name.is_empty() || (0..query.items.len()).any(is_rival);
            (item, if is_taken { subject.search.alias(query, &format!("t{item}")) } else { identifier(name) })
        };
        Some(Block { subject, query, level, clauses, joins, aliases: query.items_of(level).map(alias).collect() })
    }

    /// The alias of a column's item, and the column's name.
    pub fn name(&self, var: Var) -> (String, String) {
        (self.aliases[&var.item].clone(), self.query.items[var.item].columns[var.column].to_owned())
    }

    /// Writes every reference to the level's items as `name` says, so that it means the same anywhere in the level.
    pub fn writer<'w>(&'w self, name: &'w dyn Fn(Var) -> (String, String)) -> Option<Writer<'w, 'a>> {
        let query = self.query;
        let (aliases, edits) = (&self.aliases, Edits::new(query.statement));
        let mut writer = Writer { query, level: self.level, clauses: &self.clauses, aliases, name, edits };
        for reference in query.references.values() {
            let Meaning::Column(var) = reference.meaning else { continue };
            if query.items[var.item].level == self.level {
                writer.edits.replace(query.span_of(reference), writer.column(var));
                if strings(&reference.node.fields).last() != Some(&&*name(var).1) {
                    keep_label(query, reference.node.location, &mut writer.edits);
                }
            }
        }
        writer.expand_stars()?;
        Some(writer)
    }
}

/// Writes the parts of a block.
pub struct Writer<'w, 'a> {
    query: &'w Query<'a>,
    level: LevelId,
    clauses: &'w Clauses,
    aliases: &'w BTreeMap<ItemId, String>,
    name: &'w dyn Fn(Var) -> (String, String),
    pub edits: Edits<'a>,
}

impl Writer<'_, '_> {
    pub fn column(&self, var: Var) -> String {
        let (alias, name) = (self.name)(var);
        format!("{alias}.{}", identifier(&name))
    }

    /// A table that has gone into a subquery has no primary key.
    pub fn restate_dependent_columns(&mut self, item: ItemId) -> Option<()> {
        let Some(table) = self.query.table(item) else { return Some(()) };
        let mut edits = self.edits.clone();
        let sql_of = |column| self.column(Var { item, column });
        relations::restate_dependent_columns_as(self.query, item, table, &sql_of, &mut edits).ok()?;
        self.edits = edits;
        Some(())
    }

    fn expand_stars(&mut self) -> Option<()> {
        let (query, own) = (self.query, &self.query.levels[self.level]);
        let values: Vec<_> = tree::targets(&own.select?.target_list).filter_map(|it| it.val.as_deref()).collect();
        let is_star = |value: &pg_query::Node| has_star(std::slice::from_ref(value));
        let mut expansions =
            own.outputs.chunk_by(|a, b| a.node.is_none() == b.node.is_none()).filter(|it| it[0].node.is_none());
        for stars in values.chunk_by(|a, b| is_star(a) == is_star(b)).filter(|run| is_star(run[0])) {
            let span = |star: &pg_query::Node| Some(query.span_of(query.references_in(star.node.as_ref()?).first()?));
            let list = expansions
                .next()?
                .iter()
                .map(|it| Some(format!("{} AS {}", self.column(it.var?), identifier(it.name))));
            let list = list.collect::<Option<Vec<_>>>()?.join(", ");
            self.edits.replace(span(stars[0])?.start..span(stars.last()?)?.end, list);
        }
        Some(())
    }

    pub fn expression(&self, node: &NodeEnum) -> Option<String> {
        Some(self.edits.render(self.query.statement.expression(node)?).to_string())
    }

    pub fn conditions(&self, conditions: &[ConditionId]) -> Option<Vec<String>> {
        let text = |&index: &ConditionId| match self.query.conditions[index].test {
            Test::Using(left, right) => Some(format!("{} = {}", self.column(left), self.column(right))),
            Test::Expression(node) => Some(format!("({})", self.expression(node)?)),
        };
        conditions.iter().map(text).collect()
    }

    /// `FROM … WHERE …`
    pub fn from(&self, joins: &Joins) -> Option<String> {
        let Joins::Inner(operands, conditions) = joins else { return Some(format!("FROM {}", self.operand(joins)?)) };
        let operands: Option<Vec<_>> = operands.iter().map(|operand| self.operand(operand)).collect();
        Some(format!("FROM {}{}", operands?.join(", "), where_clause(self.conditions(conditions)?)))
    }

    pub fn operand(&self, joins: &Joins) -> Option<String> {
        let on = |conditions| {
            Some(self.conditions(conditions)?.into_iter().reduce(|a, b| a + " AND " + &b).unwrap_or("true".into()))
        };
        match joins {
            Joins::Item(item) => self.item(*item),
            Joins::Text(text) => Some(text.clone()),
            Joins::Outer(kind, sides, conditions) => {
                let (left, right) = (self.operand(&sides[0])?, self.operand(&sides[1])?);
                Some(format!("({left} {kind} JOIN {right} ON {})", on(conditions)?))
            }
            Joins::Inner(operands, conditions) => {
                let mut operands = operands.iter().map(|operand| self.operand(operand)).collect::<Option<Vec<_>>>()?;
                let last = operands.pop()?;
                if operands.is_empty() {
                    return conditions.is_empty().then_some(last);
                }
                Some(format!("({} JOIN {last} ON {})", operands.join(" CROSS JOIN "), on(conditions)?))
            }
        }
    }

    fn item(&self, item: ItemId) -> Option<String> {
        let (query, own) = (self.query, &self.query.items[item]);
        let (source, is_renamed) = match own.source {
            Source::Table(table) => {
                let name = query.statement.slice(query.statement.relation_name(table.node));
                let is_renamed = table.node.alias.as_ref().is_some_and(|alias| !alias.colnames.is_empty());
                (format!("{}{name}", if table.node.inh { "" } else { "ONLY " }), is_renamed)
            }
            Source::Subquery(level) => {
                let names = query.levels[level].outputs.iter().map(|output| output.name);
                (
                    format!("({})", query.statement.slice(query.span_of_level(level)?)),
                    names.ne(own.columns.iter().copied()),
                )
            }
            Source::Cte(cte) => (identifier(query.ctes[cte].name), !own.columns.is_empty()),
            Source::Excluded(_) | Source::Function => return None,
        };
        let columns: Vec<_> = own.columns.iter().map(|name| identifier(name)).collect();
        let columns = if is_renamed { format!(" ({})", columns.join(", ")) } else { String::new() };
        Some(format!("{source} AS {}{columns}", self.aliases[&item]))
    }

    /// The whole statement, with these joins in place of the block's.
    pub fn statement(mut self, joins: &Joins) -> Option<String> {
        self.edits.replace(self.clauses.from..self.clauses.group, self.from(joins)?);
        Some(self.edits.render_all().to_string())
    }
}

fn is_plain_item(query: &Query, item: ItemId) -> bool {
    let own = &query.items[item];
    let is_unique = |name: &&str| own.columns.iter().filter(|other| *other == name).count() == 1;
    let is_known = match own.source {
        Source::Subquery(level) => !query.is_correlated(level),
        Source::Table(_) | Source::Cte(_) => true,
        Source::Excluded(_) | Source::Function => false,
    };
    is_known && !own.open && own.columns.iter().zip(&own.needed).all(|(name, &is_needed)| !is_needed || is_unique(name))
}

fn has_plain_references(query: &Query, level: LevelId) -> bool {
    let own = &query.levels[level];
    let targets = own.select.into_iter().flat_map(|select| tree::targets(&select.target_list));
    let starts: Vec<_> = targets.filter_map(|target| tree::location(child(&target.val)?)).collect();
    own.node.into_iter().flat_map(|node| query.references_in(node)).all(|reference| match reference.meaning {
        Meaning::Column(_) => true,
        Meaning::Unknown => strings(&reference.node.fields).is_empty(),
        Meaning::EachColumn(_) if starts.contains(&reference.node.location) => true,
        other => other.item().is_some_and(|item| query.items[item].level != level),
    })
}

/// `items` gives the level's items in the order of the text.
fn read_joins(query: &Query, node: &NodeEnum, items: &mut dyn Iterator<Item = ItemId>) -> Option<Joins> {
    let NodeEnum::JoinExpr(join) = node else { return items.next().map(Joins::Item) };
    let left = read_joins(query, child(&join.larg)?, items)?;
    let sides = [left, read_joins(query, child(&join.rarg)?, items)?];
    let mut conditions = conditions_in(query, child(&join.quals))?;
    conditions.extend(using_conditions(query, join, &sides)?);
    let kind = match join.jointype() {
        JoinType::JoinInner => return Some(inner(sides.into(), conditions)),
        JoinType::JoinLeft => "LEFT",
        JoinType::JoinRight => "RIGHT",
        JoinType::JoinFull => "FULL",
        _ => return None,
    };
    Some(Joins::Outer(kind, Box::new(sides), conditions))
}

/// None unless each merged column is exactly that of one side, or is used by nothing.
fn using_conditions(query: &Query, join: &JoinExpr, [left, right]: &[Joins; 2]) -> Option<Vec<ConditionId>> {
    let form = |var| query.origin(var).filter(|it| it.deterministic).map(|it| (&it.full_type, it.collation));
    let is_shown = |var: Var| {
        query.items[var.item].starred || query.references.values().any(|it| it.meaning == Meaning::Widened(var))
    };
    let is_exact = |a, b| form(a) == form(b) || hash_alike(query, a, b) && !is_shown(a) && !is_shown(b);
    let is_own = |&index: &ConditionId| match query.conditions[index].test {
        Test::Using(a, b) => left.has(a.item) && right.has(b.item) && form(a).and(form(b)).is_some() && is_exact(a, b),
        Test::Expression(_) => false,
    };
    let own: Vec<_> = (0..query.conditions.len()).filter(is_own).collect();
    let is_coalesced = join.jointype() == JoinType::JoinFull && !own.is_empty();
    (own.len() == join.using_clause.len() && !join.is_natural && !is_coalesced).then_some(own)
}

/// Those of a `WHERE` or an `ON`.
pub fn conditions_in(query: &Query, node: Option<&NodeEnum>) -> Option<Vec<ConditionId>> {
    match node {
        None => Some(Vec::new()),
        Some(NodeEnum::BoolExpr(all)) if all.boolop() == BoolExprType::AndExpr => {
            let parts: Option<Vec<_>> = nodes(&all.args).map(|operand| conditions_in(query, Some(operand))).collect();
            Some(parts?.concat())
        }
        Some(node) => {
            let is_it = |test| matches!(test, Test::Expression(own) if std::ptr::eq(own, node));
            Some(vec![query.conditions.iter().position(|condition| is_it(condition.test))?])
        }
    }
}

fn inner(operands: Vec<Joins>, own: Vec<ConditionId>) -> Joins {
    let (mut flat, mut conditions) = (Vec::new(), Vec::new());
    for operand in operands {
        match operand {
            Joins::Inner(operands, more) => {
                flat.extend(operands);
                conditions.extend(more);
            }
            other => flat.push(other),
        }
    }
    conditions.extend(own);
    Joins::Inner(flat, conditions)
}

impl Joins {
    pub fn operands(&self) -> &[Joins] {
        match self {
            Joins::Item(_) | Joins::Text(_) => &[],
            Joins::Inner(operands, _) => operands,
            Joins::Outer(_, sides, _) => &**sides,
        }
    }

    fn has(&self, item: ItemId) -> bool {
        matches!(self, Joins::Item(own) if *own == item) || self.operands().iter().any(|operand| operand.has(item))
    }
}

/// The computed columns of a new subquery.
pub struct Columns {
    pub alias: String,
    values: Vec<String>,
}

impl Columns {
    pub fn new(alias: String) -> Self {
        Columns { alias, values: Vec::new() }
    }

    /// Has the subquery select a value, and returns what the level calls that.
    pub fn add(&mut self, value: String) -> String {
        self.values.extend((!self.values.contains(&value)).then(|| value.clone()));
        format!("{}.{}", self.alias, Columns::name(self.values.iter().take_while(|&known| *known != value).count()))
    }

    pub fn count(&self) -> usize {
        self.values.len()
    }

    pub fn name(position: usize) -> String {
        format!("howdah_p{}", position + 1)
    }

    pub fn labelled(&self) -> Vec<String> {
        self.values.iter().enumerate().map(|(at, value)| format!("{value} AS {}", Columns::name(at))).collect()
    }
}
