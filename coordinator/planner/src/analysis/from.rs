//! Binds the items and joins of `FROM`.

use super::bind::Binder;
use super::scope::{Entry, Field};
use super::{Condition, Item, ItemId, KEPT_FUNCTION, LevelId, Meaning, Placement, Source, Table, Test, Var, calls};
use crate::facts::Name;
use crate::hash::family;
use crate::syntax::tree::{self, child, nodes, strings};
use crate::{key_column, provisions};
use howdah_common::catalog::Distribution;
use pg_query::protobuf::{
    Alias, FuncCall, JoinExpr, JoinType, RangeFunction, RangeTableSample, RangeVar, a_const::Val,
};
use pg_query::{Node, NodeEnum};
use std::ops::Range;

/// The names of an item's first columns, and whether unknown ones may follow.
type Columns<'a> = (Vec<&'a str>, bool);

impl<'a> Binder<'a> {
    /// Binds an item or a join and makes it visible. The last entry that it adds stands for all of it.
    pub fn add_from(&mut self, node: &'a NodeEnum) {
        match node {
            NodeEnum::RangeVar(named) => self.add_named(named, None),
            NodeEnum::RangeTableSample(sample) => {
                nodes(&sample.args).chain(child(&sample.repeatable)).for_each(|argument| self.expression(argument));
                if let Some(NodeEnum::RangeVar(named)) = child(&sample.relation) {
                    self.add_named(named, Some(sample));
                }
            }
            NodeEnum::RangeSubselect(subquery) => {
                let Some(inner) = child(&subquery.subquery) else { return };
                let hidden = if subquery.lateral { Vec::new() } else { std::mem::take(&mut self.frame().entries) };
                let level = self.statement(inner);
                self.frame().entries.extend(hidden);
                self.add_item(Source::Subquery(level), "", &subquery.alias, self.columns_of(level));
            }
            NodeEnum::JoinExpr(join) => {
                self.note(node);
                self.add_join(join);
            }
            NodeEnum::RangeFunction(function) if let Some(kept) = kept_rows(function) => {
                self.query.kept.push(kept);
                self.add_item(Source::Function, "", &function.alias, (Vec::new(), false));
            }
            _ => {
                self.operands(node);
                self.current().has_volatile_source |= self.query.traits_of(node).volatile;
                let (name, alias, columns) = match node {
                    NodeEnum::RangeFunction(function) => self.function(function),
                    NodeEnum::RangeTableFunc(table) => ("xmltable", &table.alias, (Vec::new(), true)),
                    NodeEnum::JsonTable(table) => ("json_table", &table.alias, (Vec::new(), true)),
                    _ => ("", &None, (Vec::new(), true)),
                };
                self.add_item(Source::Function, name, alias, columns);
            }
        }
    }

    fn add_named(&mut self, named: &'a RangeVar, sample: Option<&'a RangeTableSample>) {
        let visible = self.frames.iter().rev().flat_map(|frame| &frame.ctes).copied();
        let mut ctes = visible.filter(|&cte| named.schemaname.is_empty() && self.query.ctes[cte].name == named.relname);
        let Some(index) = ctes.next() else {
            self.add_table(named, sample, false);
            return;
        };
        let cte = &self.query.ctes[index];
        let (mut columns, open) = cte.body.map_or((Vec::new(), true), |body| self.columns_of(body));
        rename(&mut columns, &cte.aliases);
        // `SEARCH` and `CYCLE` add columns to a recursive one.
        let (owner, recursive) = (cte.owner, cte.recursive || cte.body.is_none());
        let item = self.add_item(Source::Cte(index), &named.relname, &named.alias, (columns, open || recursive));
        self.query.ctes[index].uses.push(item);
        self.query.ctes[index].recursive = recursive;
        for frame in self.frames.iter().filter(|frame| frame.level > owner) {
            let reach = &mut self.query.levels[frame.level].cte_reach;
            *reach = owner.min(*reach);
        }
    }

    pub fn add_table(&mut self, node: &'a RangeVar, sample: Option<&'a RangeTableSample>, is_target: bool) -> ItemId {
        let context = self.query.context;
        let found = context.relation(Name::new(&node.schemaname, &node.relname), &mut self.request);
        let Some(relation) = self.checked(found).flatten() else {
            return self.add_item(Source::Function, &node.relname, &node.alias, (Vec::new(), true));
        };
        let placement = match context.database.tables.get(&relation.id) {
            None => Placement::Home,
            Some(Distribution::Reference) => Placement::Reference,
            Some(&Distribution::Sharded { colocation, key }) => {
                let key = self.checked(key_column(relation, key).map_err(Into::into));
                key.map_or(Placement::Home, |key| Placement::Sharded { colocation, key })
            }
        };
        let effects = &mut self.query.effects;
        calls::add_code(&relation.read_code, effects);
        effects.uses_sequences |= relation.read_code.uses_sequences;
        effects.reads_activity |= provisions::is_activity(relation);
        let table = Table { node, sample, relation, placement, is_target, is_locked: false };
        let columns = relation.columns.iter().map(|column| &*column.name).collect();
        self.add_item(Source::Table(table), &node.relname, &node.alias, (columns, false))
    }

    pub fn add_item(
        &mut self,
        source: Source<'a>,
        name: &'a str,
        alias: &'a Option<Alias>,
        columns: Columns<'a>,
    ) -> ItemId {
        let (mut columns, open) = columns;
        let item = self.query.items.len();
        alias.iter().for_each(|alias| rename(&mut columns, &strings(&alias.colnames)));
        let alias = alias.as_ref().map_or(name, |alias| &alias.aliasname);
        let field = |(column, &name)| Field { name, meaning: Meaning::Column(Var { item, column }) };
        let fields = columns.iter().enumerate().map(field).collect();
        let entry =
            Entry { name: Some(alias), item: Some(item), covers: item..item + 1, fields, open, unqualified: true };
        self.frame().entries.push(entry);
        self.query.items.push(Item {
            level: self.level(),
            alias,
            source,
            needed: vec![false; columns.len()],
            columns,
            open,
            later_levels: self.query.levels.len(),
            nullable_from: None,
            starred: false,
            alias_hidden: false,
        });
        item
    }

    fn columns_of(&self, level: LevelId) -> Columns<'a> {
        let level = &self.query.levels[level];
        (level.outputs.iter().map(|output| output.name).collect(), level.open)
    }

    fn function(&self, function: &'a RangeFunction) -> (&'a str, &'a Option<Alias>, Columns<'a>) {
        let first = first_function(function);
        let name = first.and_then(|first| super::labels::implied(first, &|_| None)).map_or("", |(name, _)| name);
        let declared = nodes(&function.coldeflist).filter_map(|column| match column {
            NodeEnum::ColumnDef(column) => Some(&*column.colname),
            _ => None,
        });
        let columns = match first {
            _ if !function.coldeflist.is_empty() => Some(declared.collect()),
            Some(NodeEnum::FuncCall(call))
                if !function.is_rowsfrom
                    && let Some(names) = self.named_columns(call) =>
            {
                Some(names.iter().map(String::as_str).collect())
            }
            Some(NodeEnum::FuncCall(call)) if !function.is_rowsfrom => self.scalar_count(call).map(|count| {
                let only_alias = function.alias.as_ref().filter(|_| count == 1);
                vec![only_alias.map_or(name, |alias| &alias.aliasname); count]
            }),
            _ => None,
        };
        let open = columns.is_none();
        let mut columns: Vec<_> = columns.unwrap_or_default();
        columns.extend((function.ordinality && !open).then_some("ordinality"));
        (name, &function.alias, (columns, open))
    }

    /// The columns of a call that its declaration or the type of its first argument names.
    fn named_columns(&self, call: &FuncCall) -> Option<&'a [String]> {
        let facts = self.query.context.facts;
        let row_type = |is_array: bool| {
            let NodeEnum::TypeCast(cast) = nodes(&call.args).next()? else { return None };
            let name = cast.type_name.as_ref().filter(|name| name.array_bounds.is_empty() != is_array)?;
            facts.types.get(&calls::type_name(name))?.fields.as_deref()
        };
        match calls::builtin(call, facts) {
            Some(name) if name.starts_with("json") && name.contains("_populate_record") && !name.ends_with("valid") => {
                row_type(false)
            }
            Some("unnest") => row_type(true).filter(|_| call.args.len() == 1),
            _ => {
                let mut overloads = calls::overloads(call, facts).map(|function| function.columns.as_deref());
                overloads.next()?.filter(|&first| overloads.all(|other| other == Some(first)))
            }
        }
    }

    /// How many columns a call gives, if none of them can be a row that expands.
    fn scalar_count(&self, call: &FuncCall) -> Option<usize> {
        let facts = self.query.context.facts;
        if calls::builtin(call, facts) == Some("unnest") {
            return nodes(&call.args).all(|array| self.is_array_of_scalars(array)).then_some(call.args.len());
        }
        let mut overloads = calls::overloads(call, facts).peekable();
        (overloads.peek().is_some() && overloads.all(|function| function.scalar)).then_some(1)
    }

    fn is_array_of_scalars(&self, node: &NodeEnum) -> bool {
        // The built-in types below this id include no array of rows, only `tsvector`, which also unnests to rows.
        const FIRST_ROW_ARRAY: u32 = 10_000;
        const TSVECTOR: u32 = 3614;
        let context = self.query.context;
        let type_id = match node {
            NodeEnum::AArrayExpr(array) => return nodes(&array.elements).any(|it| tree::constant(it).is_some()),
            NodeEnum::TypeCast(cast) => cast
                .type_name
                .as_ref()
                .and_then(|name| context.facts.types.get(&calls::type_name(name)))
                .map(|it| it.id),
            NodeEnum::ParamRef(parameter) => context.parameter_type(parameter),
            _ => self.query.var(node).and_then(|var| self.query.origin(var)).map(|column| column.base_type),
        };
        type_id.is_some_and(|id| id < FIRST_ROW_ARRAY && id != TSVECTOR)
    }

    fn add_side(&mut self, side: &'a Option<Box<Node>>) -> Option<(Entry<'a>, Range<ItemId>)> {
        let first = self.query.items.len();
        self.add_from(child(side)?);
        Some((self.frame().entries.last()?.clone(), first..self.query.items.len()))
    }

    fn add_join(&mut self, join: &'a JoinExpr) {
        let first_entry = self.frame().entries.len();
        let (Some((left, left_items)), Some((right, right_items))) =
            (self.add_side(&join.larg), self.add_side(&join.rarg))
        else {
            return;
        };
        let covers = left_items.start..right_items.end;
        let (filters, nullable) = match join.jointype() {
            JoinType::JoinLeft => (right_items.clone(), right_items),
            JoinType::JoinRight => (left_items.clone(), left_items),
            JoinType::JoinFull => (0..0, covers.clone()),
            _ => (covers.clone(), 0..0),
        };
        let mut open = left.open || right.open;
        let merged = self.merge_columns(join, &left, &right, &filters);

        // `ON` sees the two sides and nothing else of this level.
        let sides = self.frame().entries.split_off(first_entry);
        let before = std::mem::replace(&mut self.frame().entries, sides);
        self.conditions(child(&join.quals), filters);
        let mut sides = std::mem::replace(&mut self.frame().entries, before);

        let (level, conditions) = (self.level(), self.query.conditions.len());
        for item in self.query.items[nullable].iter_mut().filter(|item| item.level == level) {
            item.nullable_from.get_or_insert(conditions);
        }
        let is_unmerged = |field: &&Field| merged.iter().all(|common| common.name != field.name);
        let mut fields = merged.clone();
        fields.extend(left.fields.iter().chain(&right.fields).filter(is_unmerged));
        let aliases = join.alias.as_ref().map(|alias| strings(&alias.colnames)).unwrap_or_default();
        if !aliases.is_empty() || join.is_natural && open {
            self.need_all(covers.clone());
            fields.retain(|_| !open);
            open |= aliases.len() > fields.len();
            fields.iter_mut().zip(aliases).for_each(|(field, alias)| field.name = alias);
        }
        if join.alias.is_some() {
            sides.clear();
            self.query.items[covers.clone()].iter_mut().for_each(|item| item.alias_hidden |= item.level == level);
        }
        sides.iter_mut().for_each(|side| side.unqualified = false);
        let name = join.alias.as_ref().map(|alias| &*alias.aliasname);
        let entry = Entry { name, item: None, covers, fields, open, unqualified: true };
        if let Some(alias) = &join.join_using_alias {
            sides.push(Entry {
                name: Some(&alias.aliasname),
                fields: merged,
                open: false,
                unqualified: false,
                ..entry.clone()
            });
        }
        self.frame().entries.extend(sides.into_iter().chain([entry]));
    }

    /// The columns of `USING` or of a natural join.
    fn merge_columns(
        &mut self,
        join: &'a JoinExpr,
        left: &Entry<'a>,
        right: &Entry<'a>,
        filters: &Range<ItemId>,
    ) -> Vec<Field<'a>> {
        let common = left.fields.iter().map(|field| field.name).filter(|name| right.field(name).is_some());
        let names = if join.is_natural { common.collect() } else { strings(&join.using_clause) };
        let merge = |name| {
            let sides = [left, right].map(|side| side.field(name));
            sides.iter().flatten().for_each(|field| self.need(field.meaning));
            let [Some(left), Some(right)] = sides.map(|field| field?.var()) else {
                return Field { name, meaning: Meaning::Unknown };
            };
            let level = self.level();
            self.query.conditions.push(Condition { level, test: Test::Using(left, right), filters: filters.clone() });
            let is_exact = sides.iter().flatten().all(|field| matches!(field.meaning, Meaning::Column(_)));
            let kept = if join.jointype() == JoinType::JoinRight { right } else { left };
            let meaning = match [left, right].map(|var| self.query.origin(var)) {
                _ if join.jointype() == JoinType::JoinFull => Meaning::Unknown,
                [Some(left), Some(right)] if left.deterministic && right.deterministic => {
                    // The merged column of strings may take its collation from either side.
                    if is_exact && left.base_type == right.base_type && left.collation == right.collation {
                        Meaning::Column(kept)
                    } else if family(left.base_type) == family(right.base_type) {
                        Meaning::Widened(kept)
                    } else {
                        Meaning::Unknown
                    }
                }
                _ => Meaning::Unknown,
            };
            Field { name, meaning }
        };
        names.into_iter().map(merge).collect()
    }
}

fn first_function(function: &RangeFunction) -> Option<&NodeEnum> {
    let NodeEnum::List(pair) = nodes(&function.functions).next()? else { return None };
    nodes(&pair.items).next()
}

fn kept_rows(function: &RangeFunction) -> Option<(&FuncCall, usize)> {
    let NodeEnum::FuncCall(call) = first_function(function)? else { return None };
    let Val::Ival(stage) = tree::constant(nodes(&call.args).next()?)? else { return None };
    (strings(&call.funcname).join(".") == KEPT_FUNCTION).then_some((call, stage.ival as usize))
}

fn rename<'a>(columns: &mut Vec<&'a str>, aliases: &[&'a str]) {
    columns.splice(..aliases.len().min(columns.len()), aliases.iter().copied());
}
