//! Fills the holes in a fragment's SQL for one group.

use super::delivered::Delivered;
use super::route::{Place, Placed};
use super::types::TypeMap;
use super::{Execution, Formats, statement};
use howdah_common::catalog::{Shard, ShardSchema};
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::GroupId;
use howdah_common::quote;
use howdah_planner::plan::{Parameter, Part, Sql};
use howdah_proto::tasks::Statement;
use rustc_hash::FxHashMap;
use std::fmt::Write;

/// Writes one statement, which is sent only the parameters that it uses.
pub struct Renderer<'a> {
    run: &'a Execution<'a>,
    types: Option<&'a TypeMap>,
    inputs: &'a [Delivered],
    text: String,
    parameters: Vec<Parameter>,
    /// The number of each of the plan's parameters, and of each input's first array, once it has been used.
    numbers: FxHashMap<Source, usize>,
    is_quoting: bool,
}

/// In text that is yet to be quoted, it stands on both sides of a parameter's number. No SQL can hold it.
const MARK: char = '\0';

#[derive(PartialEq, Eq, Hash)]
enum Source {
    Parameter(usize),
    Input(usize),
}

impl<'a> Renderer<'a> {
    pub fn new(run: &'a Execution<'a>, group: GroupId, inputs: &'a [Delivered]) -> Self {
        let types = run.types.iter().find(|(known, _)| *known == group).map(|(_, types)| &**types);
        Renderer {
            run,
            types,
            inputs,
            text: String::with_capacity(256),
            parameters: Vec::new(),
            numbers: FxHashMap::default(),
            is_quoting: false,
        }
    }

    pub fn text(&mut self, text: &str) {
        self.text.push_str(text);
    }

    pub fn value(&mut self, value: Parameter) {
        self.parameters.push(value);
        self.text(&self.reference(self.parameters.len()));
    }

    fn reference(&self, number: usize) -> String {
        if self.is_quoting { format!("{MARK}{number}{MARK}") } else { format!("${number}") }
    }

    /// Writes an expression that gives the text which `write` renders, with the values in place of its parameters.
    pub fn quoted(&mut self, write: impl FnOnce(&mut Renderer)) {
        let (outer, was_quoting) = (std::mem::take(&mut self.text), std::mem::replace(&mut self.is_quoting, true));
        write(self);
        let inner = std::mem::replace(&mut self.text, outer);
        self.is_quoting = was_quoting;
        let piece = |(index, piece): (usize, &str)| match piece.parse() {
            Ok(number) if index % 2 == 1 => format!("howdah.literal({})", self.reference(number)),
            _ => quote::literal(piece),
        };
        let pieces: Vec<_> = inner.split(MARK).enumerate().map(piece).collect();
        write!(self.text, "pg_catalog.array_to_string(ARRAY[{}], '')", pieces.join(", ")).ok();
    }

    pub fn sql(&mut self, sql: &Sql, shard: Option<&Shard>) {
        self.sql_over(sql, shard, &[]);
    }

    /// Writes it for one shard, or else for all of these at once.
    fn sql_over(&mut self, sql: &Sql, shard: Option<&Shard>, shards: &[Shard]) {
        for part in &sql.0 {
            match *part {
                Part::Text(ref text) => self.text(text),
                Part::ShardSchema(namespace) => {
                    write!(self.text, "{}", ShardSchema(shard.map(|shard| shard.id).unwrap_or_default(), namespace))
                        .ok();
                }
                Part::Parameter(index)
                    if let Some((_, sequence)) = self.run.undrawn.iter().find(|it| it.0 == index) =>
                {
                    write!(self.text, "pg_catalog.nextval('{sequence}')").ok();
                }
                Part::Parameter(index) => {
                    let number = self.number(Source::Parameter(index), &self.run.parameters[index..=index]);
                    self.text(&self.reference(number));
                }
                Part::Input(index) => {
                    let input = &self.inputs[index];
                    let first = self.number(Source::Input(index), input.arrays());
                    let arrays: Vec<_> = (first..first + input.arrays().len()).map(|it| self.reference(it)).collect();
                    input.write(&mut self.text, &arrays, shard);
                }
                Part::Quoted(ref inner) => self.quoted(|renderer| renderer.sql(inner, shard)),
                Part::EachShard(ref inner) => {
                    self.text("(");
                    self.arms(inner, shard.into_iter().chain(shards));
                    self.text(")");
                }
            }
        }
    }

    fn arms<'s>(&mut self, sql: &Sql, shards: impl Iterator<Item = &'s Shard>) {
        for (index, shard) in shards.enumerate() {
            self.text(if index == 0 { "SELECT * FROM (" } else { " UNION ALL SELECT * FROM (" });
            self.sql(sql, Some(shard));
            self.text(") AS shard");
        }
    }

    /// The rows of a read from all of a group's shards. Being one statement, they share a snapshot.
    pub fn union(&mut self, placed: &Placed, place: &Place) {
        let Some(guards) = place.guards().reduce(|all, guard| all + " AND " + &guard) else {
            return self.unguarded(placed, place);
        };
        self.text("SELECT * FROM (");
        self.unguarded(placed, place);
        write!(self.text, ") AS shards WHERE {guards}").ok();
    }

    fn unguarded(&mut self, placed: &Placed, place: &Place) {
        if place.shards.len() <= 1 && placed.recheck.is_none() {
            return self.sql(placed.sql, place.shards.first());
        }
        if placed.sql.runs_per_group() {
            return self.sql_over(placed.sql, None, &place.shards);
        }
        // A recheck has an arm of its own, which gives no rows.
        self.arms(placed.sql, place.shards.iter().chain(placed.recheck.and(place.shards.first())));
        if let Some(recheck) = placed.recheck {
            self.text(" WHERE ");
            self.sql(recheck, None);
        }
    }

    /// One statement that writes all of a group's shards. It returns their `RETURNING` rows, or else their number.
    pub fn writes(&mut self, placed: &Placed, place: &Place, returning: bool, marks_snapshot: bool) {
        for (index, shard) in place.tasks().enumerate() {
            write!(self.text, "{} howdah_{index} AS (", if index == 0 { "WITH" } else { "," }).ok();
            self.sql(placed.sql, shard);
            self.text(if returning { ")" } else { " RETURNING NULL)" });
        }
        let (result, columns) = if returning { ("*", "*") } else { ("pg_catalog.count(*)", "") };
        write!(self.text, " SELECT {result} FROM (").ok();
        for index in 0..place.tasks().count() {
            write!(self.text, "{}SELECT {columns} FROM howdah_{index}", if index == 0 { "" } else { " UNION ALL " })
                .ok();
        }
        if let Some(recheck) = placed.recheck {
            write!(self.text, " UNION ALL SELECT {columns} FROM howdah_0 WHERE ").ok();
            self.sql(recheck, None);
        }
        self.text(") AS written");
        let mark = marks_snapshot.then(|| "(SELECT howdah.mark_snapshot())".to_owned());
        for (index, condition) in mark.into_iter().chain(place.guards()).enumerate() {
            write!(self.text, " {} {condition}", if index == 0 { "WHERE" } else { "AND" }).ok();
        }
    }

    pub fn finish(self, formats: &Formats) -> SqlResult<Statement> {
        if self.parameters.len() > usize::from(u16::MAX) {
            let message = format!("a statement on a distributed table can have at most {} parameters", u16::MAX);
            return Err(SqlError::raised(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        let is_unique = self.inputs.iter().any(Delivered::needs_own_plan);
        Ok(statement(&self.text, &self.parameters, formats, if is_unique { 0 } else { self.run.reuse }))
    }

    /// The number of the first of these parameters.
    fn number(&mut self, source: Source, values: &[Parameter]) -> usize {
        *self.numbers.entry(source).or_insert_with(|| {
            let local = |value: &Parameter| self.types.map_or_else(|| value.clone(), |types| types.parameter(value));
            self.parameters.extend(values.iter().map(local));
            self.parameters.len() + 1 - values.len()
        })
    }
}
