//! An `UPDATE` whose new rows cannot be made on their shards: it may change the shard key, or draws on a sequence.
//!
//! The rows are locked and read with their new values. Those that stay in their shard are then updated by `ctid`, which
//! the lock keeps valid. The others are deleted, and inserted into their new shards.

use super::stages::{self, Kept, Stages};
use super::{Planner, beside, inputs, row_ids, run};
use crate::analysis::{Meaning, Sharded, TOP, Write};
use crate::expand::defaults;
use crate::facts::Column;
use crate::locality::Driver;
use crate::locality::positions::{row_hash, stored_hash};
use crate::plan::{Access, Delivery, Input, Part, Sql, Step, Target};
use crate::rewrite::relations::shard_name;
use crate::syntax::clauses::WriteClauses;
use crate::syntax::splice::{Edits, sql};
use crate::syntax::tree::{self, child, nodes};
use crate::{PlanError, identifier, refuse};
use pg_query::NodeEnum;
use pg_query::protobuf::UpdateStmt;

/// The locked rows have their `ctid`, the hash of their old key, and then the new value of each stored column.
const ROW: &str = "c1";
const OLD_HASH: &str = "c2";

fn value_column(position: usize) -> String {
    format!("c{}", position + 3)
}

struct Rewrite<'p, 'q, 'a> {
    planner: &'p Planner<'q, 'a>,
    write: &'q Write<'a>,
    target: Sharded<'a>,
    clauses: WriteClauses,
    alias: String,
    /// The columns that are not generated.
    columns: Vec<&'a Column>,
}

pub fn plan(planner: &Planner, update: &UpdateStmt, driver: &Driver, keeps_key: bool) -> Result<Step, PlanError> {
    let query = planner.query;
    let (write, target) = planner.target()?;
    let on_shards = nodes(&update.from_clause).chain(child(&update.where_clause)).chain(nodes(write.returning));
    if query.levels[TOP].traits.needs_home && on_shards.into_iter().any(|node| query.traits_of(node).needs_home) {
        return beside::refuse_level(planner, TOP);
    }
    let relation = target.table.relation;
    row_ids::check_readable(target.table)?;
    let rewrite = Rewrite {
        planner,
        write,
        target,
        clauses: WriteClauses::of(query, target.table),
        alias: identifier(query.items[write.target].alias),
        columns: relation.columns.iter().filter(|column| !column.generated).collect(),
    };
    let returning = rewrite.returning()?;
    let like = returning.clone().map(|list| {
        let sql = sql!["SELECT ", list, " FROM ", rewrite.shard()];
        stages::rows(run(rewrite.shards(), sql, Access::Read, Vec::new()), query.levels[TOP].outputs.len())
    });

    let mut stages = Stages::new(planner);
    let rows = stages.read(rewrite.new_rows(driver)?, rewrite.columns.len() + 2);
    let (stays, leaves) = match keeps_key {
        true => (sql![rows.sql()], None),
        false => (rewrite.rows_whose_shard(rows, "="), Some(rewrite.rows_whose_shard(rows, "<>"))),
    };
    if let Some(leaves) = &leaves {
        stages.write(rewrite.delete(leaves.clone()), None);
    }
    let mut written = vec![stages.counted_write(rewrite.update(stays, returning.clone()), like.clone())];
    // Without the privilege, the deletion has refused any row that leaves.
    if let Some(leaves) = leaves.filter(|_| relation.may_insert) {
        written.push(stages.counted_write(rewrite.insert(leaves, returning), like));
    }
    Ok(stages.returning(&written))
}

impl Rewrite<'_, '_, '_> {
    fn shard(&self) -> Sql {
        sql![shard_name(self.target.table), " AS ", &*self.alias]
    }

    fn shards(&self) -> Target {
        Target::all_shards(self.target.colocation)
    }

    fn assignment(&self, column: &Column) -> Option<Option<&NodeEnum>> {
        self.write.assignments.iter().find(|(name, _)| *name == column.name).map(|(_, value)| *value)
    }

    /// The list of `RETURNING`, which will see only the new row.
    fn returning(&self) -> Result<Option<Sql>, PlanError> {
        let query = self.planner.query;
        let mut edits = self.planner.on_shards.clone();
        let mut is_local = !query.levels[TOP].open;
        for item in nodes(self.write.returning) {
            tree::walk(item, &mut |node| {
                match (node, query.meaning(node).map(Meaning::item)) {
                    (NodeEnum::ColumnRef(star), _) if tree::strings(&star.fields).is_empty() => {
                        is_local &= self.clauses.from == self.clauses.filter;
                        edits.replace(query.statement.tokens.name(star.location, 1), format!("{}.*", self.alias));
                    }
                    (_, Some(item)) => is_local &= item == Some(self.write.target),
                    (NodeEnum::SubLink(_), _) => is_local = false,
                    _ => {}
                }
                true
            });
        }
        if !is_local {
            return refuse(
                "RETURNING can use only the updated row if the UPDATE sets the shard key or draws on a sequence",
                "Put the UPDATE in a WITH, and join its result to the rest.",
            );
        }
        let WriteClauses { returning, end, .. } = self.clauses;
        Ok((returning < end).then(|| edits.render_clauses(returning + 1..end)))
    }

    /// A column's new value as its shard computes it, and as the home group does if only that one can.
    fn new_value(&self, column: &Column, edits: &Edits) -> Result<(Sql, Option<Sql>), PlanError> {
        let query = self.planner.query;
        // Length limits and domains are checked when the row is stored.
        let cast = |value: Sql| sql!["CAST(", value, " AS ", &*column.plain_type, ")"];
        let node = match self.assignment(column) {
            None => return Ok((format!("{}.{}", self.alias, identifier(&column.name)).into(), None)),
            Some(Some(NodeEnum::SetToDefault(_))) => return Ok((cast(defaults::text(column).into()), None)),
            Some(node) => node,
        };
        let Some((node, span)) = node.and_then(|node| Some((node, query.statement.expression(node)?))) else {
            return refuse(
                "an UPDATE that sets the shard key or draws on a sequence must give each column a value of its own",
                "Assign subscripts, fields and rows of subqueries in another UPDATE.",
            );
        };
        let mut needs_home = false;
        tree::walk(node, &mut |inner| {
            needs_home |= crate::analysis::calls::traits(inner, query.context.facts).needs_home;
            !matches!(inner, NodeEnum::SelectStmt(_))
        });
        if !needs_home {
            Ok((cast(edits.render(span)), None))
        } else if tree::contains(node, |inner| matches!(inner, NodeEnum::ColumnRef(_) | NodeEnum::SubLink(_))) {
            beside::refuse_level(self.planner, TOP)
        } else {
            Ok(("false".into(), Some(cast(self.planner.edits.render(span)))))
        }
    }

    fn new_rows(&self, driver: &Driver) -> Result<Step, PlanError> {
        let (planner, clauses, alias) = (self.planner, &self.clauses, &*self.alias);
        let inputs = beside::inputs_of(planner, driver, planner.query.inside(TOP))?;
        let edits = &inputs.edits;
        let values: Vec<_> = self.columns.iter().map(|it| self.new_value(it, edits)).collect::<Result<_, _>>()?;
        let sql = sql![
            edits.render_clauses(0..clauses.target.start - 1),
            if clauses.target.start > 1 { " " } else { "" },
            format!(
                "SELECT {}, {}, ",
                row_ids::within_shard(self.target.table, alias),
                row_hash(planner.query, self.target)
            ),
            Sql::join(values.iter().map(|(on_shard, _)| on_shard.clone()), ", "),
            " FROM ",
            clauses.relations(edits),
            " ",
            edits.render_clauses(clauses.filter..clauses.returning),
            format!(" FOR NO KEY UPDATE OF {alias}"),
        ];
        let locked = beside::fragment(planner, driver, inputs, sql, Access::Read);
        let is_joined = clauses.from < clauses.filter;
        if !is_joined && values.iter().all(|(_, at_home)| at_home.is_none()) {
            return Ok(locked);
        }
        // A row that has several partners in the join is updated once.
        let rows = sql![format!("(SELECT DISTINCT ON ({OLD_HASH}, {ROW}) * FROM "), Part::Input(0), " AS locked)"];
        let width = values.len() + 2;
        let list = values.into_iter().enumerate().map(|(at, (_, at_home))| at_home.unwrap_or(value_column(at).into()));
        let sql = sql![format!("SELECT {ROW}, {OLD_HASH}, "), Sql::join(list, ", "), " FROM ", rows, " AS once"];
        Ok(run(Target::Home, sql, Access::Read, vec![inputs::whole(locked, inputs::numbered(width))]))
    }

    fn new_hash(&self) -> Sql {
        let key = self.target.key_column();
        stored_hash(value_column(self.columns.iter().take_while(|it| it.number != key.number).count()), self.target)
    }

    /// The rows whose old and new shards compare in this way.
    fn rows_whose_shard(&self, rows: Kept, comparison: &str) -> Sql {
        let colocation = self.planner.query.context.database.colocations.get(&self.target.colocation);
        let starts: Vec<_> = colocation.iter().flat_map(|it| &it.shards).map(|it| it.min_hash.to_string()).collect();
        let shard = |hash: Sql| {
            sql!["pg_catalog.width_bucket(", hash, format!(", CAST('{{{}}}' AS integer[]))", starts.join(","))]
        };
        sql![rows.sql(), " WHERE ", shard(OLD_HASH.into()), format!(" {comparison} "), shard(self.new_hash())]
    }

    /// Runs a write on the shards that own `hash`. It sees the rows' columns under names that no table has.
    fn by_hash(&self, sql: Sql, returning: Option<Sql>, mut columns: Vec<String>, rows: Sql, hash: Sql) -> Step {
        let source = stages::select(sql!["SELECT ", columns.join(", "), ", ", hash, " FROM ", rows]);
        columns.iter_mut().for_each(|column| column.insert_str(0, "howdah_"));
        let input = Input { delivery: Delivery::ByHash, ..inputs::whole(source, columns) };
        let access = Access::Write { returning: returning.is_some() };
        let returning = returning.map(|list| sql![" RETURNING ", list]);
        run(self.shards(), sql![sql, returning.unwrap_or_default()], access, vec![input])
    }

    fn update(&self, rows: Sql, returning: Option<Sql>) -> Step {
        let assigned = || self.columns.iter().enumerate().filter(|(_, column)| self.assignment(column).is_some());
        let set = assigned().map(|(at, column)| format!("{} = howdah_{}", identifier(&column.name), value_column(at)));
        let is_row = row_ids::is_row(self.target.table, &self.alias, &format!("howdah_{ROW}"));
        let condition = format!(" AS howdah_new WHERE {is_row}");
        let sql = sql!["UPDATE ", self.shard(), " SET ", Sql::join(set, ", "), " FROM ", Part::Input(0), condition];
        let columns = [ROW.to_owned()].into_iter().chain(assigned().map(|(at, _)| value_column(at))).collect();
        self.by_hash(sql, returning, columns, rows, OLD_HASH.into())
    }

    /// A function does it, so that a role which may not delete can still update rows that stay.
    fn delete(&self, rows: Sql) -> Step {
        let relation = self.target.table.relation;
        let schema = sql!["'", Part::ShardSchema(relation.namespace), "', "];
        let name = howdah_common::quote::literal(&relation.name);
        let leaving = sql![format!(", ARRAY(SELECT howdah_{ROW} FROM "), Part::Input(0), " AS leaving)"];
        let sql = sql!["INSERT INTO howdah.departures SELECT * FROM howdah.take_rows(", schema, name, leaving, ")"];
        self.by_hash(sql, None, vec![ROW.to_owned()], rows, OLD_HASH.into())
    }

    fn insert(&self, rows: Sql, returning: Option<Sql>) -> Step {
        let names = Sql::join(self.columns.iter().map(|column| identifier(&column.name)), ", ");
        let sql = sql!["INSERT INTO ", self.shard(), " (", names, ") SELECT * FROM ", Part::Input(0), " AS arriving"];
        self.by_hash(sql, returning, (0..self.columns.len()).map(value_column).collect(), rows, self.new_hash())
    }
}
