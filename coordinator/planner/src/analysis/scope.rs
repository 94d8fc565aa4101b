//! Which names are visible where, and what a column reference means.

use super::bind::Binder;
use super::{ItemId, LevelId, Meaning, Output, Reference, Source, Var};
use crate::syntax::tree::strings;
use pg_query::protobuf::ColumnRef;
use std::ops::Range;

const SYSTEM_COLUMNS: [&str; 6] = ["tableoid", "ctid", "xmin", "xmax", "cmin", "cmax"];

/// The names that one level offers to its expressions and to the levels inside it.
pub struct Frame<'a> {
    pub level: LevelId,
    pub entries: Vec<Entry<'a>>,
    pub ctes: Vec<usize>,
    /// The expression being bound is evaluated after groups are formed.
    pub after_grouping: bool,
}

/// An item or a join.
#[derive(Clone)]
pub struct Entry<'a> {
    pub name: Option<&'a str>,
    /// None for a join.
    pub item: Option<ItemId>,
    pub covers: Range<ItemId>,
    pub fields: Vec<Field<'a>>,
    /// It has columns besides `fields`, so their positions are unknown too.
    pub open: bool,
    /// Its columns can be named without it. Inside a join they are the join's.
    pub unqualified: bool,
}

#[derive(Clone, Copy)]
pub struct Field<'a> {
    pub name: &'a str,
    pub meaning: Meaning<'a>,
}

impl<'a> Entry<'a> {
    pub fn field(&self, name: &str) -> Option<Field<'a>> {
        self.fields.iter().find(|field| field.name == name).copied()
    }
}

impl Field<'_> {
    pub fn var(&self) -> Option<Var> {
        if let Meaning::Column(var) | Meaning::Widened(var) = self.meaning { Some(var) } else { None }
    }
}

impl<'a> Binder<'a> {
    pub fn need(&mut self, meaning: Meaning) {
        match meaning {
            Meaning::Column(var) | Meaning::Widened(var) => self.query.items[var.item].needed[var.column] = true,
            Meaning::WholeRow(item) | Meaning::EachColumn(item) | Meaning::RowFunction(item) => {
                self.query.items[item].needed.fill(true);
            }
            Meaning::System(..) | Meaning::Unknown => {}
        }
    }

    /// Marks every column of some items of the current level as used, and their positions as mattering.
    pub fn need_all(&mut self, items: Range<ItemId>) {
        let level = self.level();
        self.need_all_of(level, items);
    }

    fn need_all_of(&mut self, level: LevelId, items: Range<ItemId>) {
        for item in self.query.items[items].iter_mut().filter(|item| item.level == level) {
            item.needed.fill(true);
            item.starred = true;
        }
    }

    /// Binds a reference that is one value. `t.*` is then the whole row.
    pub fn column_reference(&mut self, node: &'a ColumnRef) {
        let parts = strings(&node.fields);
        let found = match parts[..] {
            _ if parts.len() < node.fields.len() => self.whole_row(&parts),
            [name] => self.unqualified(name).or_else(|| self.whole_row(&parts)),
            [ref qualifier @ .., name] => self.entry(qualifier).map(|(depth, entry)| {
                let function = entry.item.filter(|_| !entry.open).map_or(Meaning::Unknown, Meaning::RowFunction);
                (depth, self.column_of(entry, name).unwrap_or(function))
            }),
            [] => None,
        };
        // A name that is nowhere to be seen belongs to an entry whose columns are unknown, perhaps the outermost.
        let outermost_open = || self.frames.iter().position(|frame| frame.entries.iter().any(|entry| entry.open));
        let (depth, meaning) =
            found.unwrap_or_else(|| (outermost_open().unwrap_or(self.frames.len() - 1), Meaning::Unknown));
        self.record(node, depth, meaning);
    }

    /// Binds `*` or `t.*` where it stands for each column. None if those are unknown.
    pub fn star(&mut self, node: &'a ColumnRef) -> Option<Vec<Output<'a>>> {
        let qualifier = strings(&node.fields);
        let (depth, entries): (usize, Vec<Entry>) = match self.entry(&qualifier) {
            Some((depth, entry)) => (depth, vec![entry.clone()]),
            None if qualifier.is_empty() => {
                (self.frames.len() - 1, self.frame().entries.iter().filter(|it| it.unqualified).cloned().collect())
            }
            None => return None,
        };
        let item = entries.first().and_then(|entry| entry.item).filter(|_| !qualifier.is_empty());
        self.record(node, depth, item.map_or(Meaning::Unknown, Meaning::EachColumn));
        entries.iter().for_each(|entry| self.need_all_of(self.frames[depth].level, entry.covers.clone()));
        let fields = entries.iter().flat_map(|entry| &entry.fields);
        let outputs = fields.map(|field| Output { name: field.name, node: None, var: field.var() });
        entries.iter().all(|entry| !entry.open).then(|| outputs.collect())
    }

    /// Whether the current level certainly has a column of this name.
    pub fn has_own_column(&mut self, name: &str) -> bool {
        self.frame().entries.iter().any(|entry| entry.unqualified && entry.field(name).is_some())
    }

    fn record(&mut self, node: &'a ColumnRef, depth: usize, meaning: Meaning<'a>) {
        self.need(meaning);
        let Frame { level, after_grouping, .. } = self.frames[depth];
        for inner in &self.frames[depth..] {
            let reach = &mut self.query.levels[inner.level].column_reach;
            *reach = level.min(*reach);
        }
        self.referenced_levels.push(level);
        self.query.references.insert(node.location, Reference { node, meaning, after_grouping });
    }

    fn unqualified(&mut self, name: &'a str) -> Option<(usize, Meaning<'a>)> {
        let mut may_be_hidden = false;
        for (depth, frame) in self.frames.iter().enumerate().rev() {
            let mut visible = frame.entries.iter().filter(|entry| entry.unqualified);
            if let Some(meaning) = visible.clone().find_map(|entry| self.column_of(entry, name)) {
                self.need(meaning);
                return Some((depth, if may_be_hidden { Meaning::Unknown } else { meaning }));
            }
            may_be_hidden |= visible.any(|entry| entry.open);
        }
        None
    }

    fn column_of(&self, entry: &Entry<'a>, name: &'a str) -> Option<Meaning<'a>> {
        let system = || {
            let item = entry.item.filter(|_| SYSTEM_COLUMNS.contains(&name))?;
            let is_stored = self.query.table(item)?.relation.kind != crate::facts::RelationKind::View;
            is_stored.then_some(Meaning::System(item, name))
        };
        entry.field(name).map(|field| field.meaning).or_else(system)
    }

    fn whole_row(&mut self, name: &[&str]) -> Option<(usize, Meaning<'a>)> {
        let (depth, entry) = self.entry(name)?;
        let (item, covers) = (entry.item, entry.covers.clone());
        self.need_all_of(self.frames[depth].level, covers);
        Some((depth, item.map_or(Meaning::Unknown, Meaning::WholeRow)))
    }

    /// The nearest entry with this name, which may include a schema.
    fn entry(&self, name: &[&str]) -> Option<(usize, &Entry<'a>)> {
        let (&alias, qualifiers) = name.split_last()?;
        let is_in = |entry: &Entry, schema: &str| match entry.item.map(|item| self.query.items[item].source) {
            Some(Source::Table(table)) if table.node.alias.is_none() => {
                table.relation.schema == schema || schema == "pg_temp" && table.relation.temporary
            }
            _ => false,
        };
        let matches = |entry: &&Entry| entry.name == Some(alias) && qualifiers.last().is_none_or(|it| is_in(entry, it));
        let mut frames = self.frames.iter().enumerate().rev();
        frames.find_map(|(depth, frame)| Some((depth, frame.entries.iter().find(matches)?)))
    }
}
