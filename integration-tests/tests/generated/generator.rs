//! Writes random statements. They aim at the planner's reasoning about which rows are in which shard, so most conditions
//! compare keys, and keys repeat and may be NULL.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

/// Co-located ones are the likeliest.
const READ: [&str; 16] = [
    "a",
    "a",
    "a",
    "b",
    "b",
    "b",
    "ranged",
    "ranged",
    "beside",
    "beside",
    "appended",
    "appended",
    "copied",
    "copied",
    "elsewhere",
    "whole",
];
pub const WRITTEN: [&str; 6] = ["a", "b", "ranged", "appended", "elsewhere", "whole"];

pub fn statement(seed: u64) -> String {
    Generator { random: StdRng::seed_from_u64(seed), aliases: 0 }.statement()
}

/// Every relation that it makes has the columns `k` and `v`.
struct Generator {
    random: StdRng,
    aliases: usize,
}

impl Generator {
    fn pick<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices.choose(&mut self.random).unwrap()
    }

    fn below(&mut self, bound: u32) -> u32 {
        self.random.random_range(0..bound)
    }

    fn alias(&mut self) -> String {
        self.aliases += 1;
        format!("t{}", self.aliases)
    }

    fn column(&mut self, scope: &[String]) -> String {
        format!("{}.{}", scope.choose(&mut self.random).unwrap().clone(), self.pick(&["k", "k", "k", "k", "v"]))
    }

    /// It tests a column of `own`, perhaps against one of `all`.
    fn condition(&mut self, own: &[String], all: &[String], depth: u32) -> String {
        let (column, constant) = (self.column(own), 1 + self.below(6));
        match self.below(if depth == 0 { 11 } else { 20 }) {
            0..=3 => format!("{column} = {}", self.column(all)),
            4 | 5 => format!("{column} = {constant}"),
            6 => format!("{column} IN ({constant}, {})", 1 + self.below(6)),
            7 => format!("{column} {}", self.pick(&["IS NULL", "IS NOT NULL", "IS DISTINCT FROM 1"])),
            8 | 9 => format!("{column} {} {constant}", self.pick(&["<", "<=", ">", ">=", "BETWEEN 3 AND"])),
            10 => format!("{column} {} {}", self.pick(&["<", "<>", "= 1 +"]), self.column(all)),
            11..=13 => {
                let operator = self.pick(&["AND", "AND", "OR"]);
                format!("({} {operator} {})", self.condition(own, all, depth - 1), self.condition(own, all, depth - 1))
            }
            14 | 15 => format!("{} ({})", self.pick(&["EXISTS", "NOT EXISTS"]), self.select(all, depth - 1)),
            16 => {
                let inner = self.select(all, depth - 1);
                format!("{column} >= (SELECT {}(v) FROM ({inner}) s)", self.pick(&["avg", "count", "max"]))
            }
            17 if own == all => {
                let table = self.pick(&WRITTEN);
                let (test, count) = if self.below(2) == 0 { ("=", 1) } else { ("IN", 3) };
                format!("{column} {test} (SELECT {} FROM {table} ORDER BY 1 LIMIT {count})", self.pick(&["k", "v"]))
            }
            _ => {
                let (test, outer) = (self.pick(&["IN", "IN", "NOT IN"]), if self.below(3) == 0 { all } else { &[] });
                format!("{column} {test} (SELECT k FROM ({}) s)", self.select(outer, depth - 1))
            }
        }
    }

    /// An item of `FROM`, and the aliases in it. It may refer to `lateral`.
    fn item(&mut self, lateral: &[String], depth: u32) -> (String, Vec<String>) {
        let alias = self.alias();
        let text = match self.below(if depth == 0 { 4 } else { 7 }) {
            0..=3 => self.pick(&READ).into(),
            4 => {
                let (join, aliases) = self.join(depth - 1);
                return (format!("({join})"), aliases);
            }
            5 => format!("LATERAL ({})", self.select(lateral, depth - 1)),
            _ => format!("({})", self.select(&[], depth - 1)),
        };
        (format!("{text} {alias}"), vec![alias])
    }

    fn join(&mut self, depth: u32) -> (String, Vec<String>) {
        let (left, before) = self.item(&[], depth);
        let kind = self.pick(&["", "", "LEFT", "LEFT", "RIGHT", "FULL"]);
        let (right, after) = self.item(if ["", "LEFT"].contains(&kind) { &before } else { &[] }, depth);
        let mut on = format!("{} = {}", self.column(&before), self.column(&after));
        let all = [before, after].concat();
        if kind != "FULL" && self.below(8) == 0 {
            on = on.replace('=', self.pick(&["<", "<>", "+ 1 ="]));
        }
        if kind != "FULL" && self.below(3) == 0 {
            on += &format!(" AND {}", self.condition(&all, &all, 0));
        }
        (format!("{left} {kind} JOIN {right} ON {on}"), all)
    }

    /// An `int` that does not depend on the order of the rows.
    fn aggregate(&mut self, value: &str) -> String {
        let call = self.pick(&[
            "count(*)",
            "count($)",
            "count(DISTINCT $)",
            "sum($)",
            "sum(DISTINCT $)",
            "sum($) FILTER (WHERE $ > 1)",
            "max($)",
            "avg($)",
            "stddev($)",
            "percentile_disc(0.5) WITHIN GROUP (ORDER BY $)",
            "percentile_cont(0.25) WITHIN GROUP (ORDER BY $)",
            "percentile_disc(0.4) WITHIN GROUP (ORDER BY $ DESC) FILTER (WHERE $ <> 2)",
            "(percentile_disc(ARRAY[0.7, 0.2, 1]) WITHIN GROUP (ORDER BY $))[1]",
            "(8 * (percentile_cont(ARRAY[0, 0.375, 0.75]) WITHIN GROUP (ORDER BY $ DESC))[2])",
        ]);
        format!("{}::int", call.replace('$', value))
    }

    /// An `int` that does not depend on the order of rows that `order` cannot tell apart.
    fn window(&mut self, value: &str, partition: &str, order: &str) -> String {
        let call = self.pick(&["count(*)", "rank()", "sum($)", "avg($)", "max($)", "count($) FILTER (WHERE $ > 1)"]);
        let partition = self.pick(&["", "", "", "PARTITION BY $", "PARTITION BY $ / 2"]).replace('$', partition);
        let order = self.pick(&["", "ORDER BY $", "ORDER BY $ DESC", "ORDER BY $ NULLS FIRST"]).replace('$', order);
        format!("{} OVER ({partition} {order})::int", call.replace('$', value))
    }

    fn select(&mut self, outer: &[String], depth: u32) -> String {
        let (from, own) = if self.below(2) == 0 { self.join(depth) } else { self.item(&[], depth) };
        let mut conditions = vec!["true".to_owned()];
        if !outer.is_empty() {
            conditions.push(format!("{} = {}", self.column(&own), self.column(outer)));
        }
        if self.below(2) == 0 {
            conditions.push(self.condition(&own, &[&own, outer].concat(), depth));
        }
        let (k, v, rows) =
            (self.column(&own), self.column(&own), format!("FROM {from} WHERE {}", conditions.join(" AND ")));
        let (aggregate, other) = (self.aggregate(&v), self.column(&own));
        let select = match self.below(22) {
            0 | 1 | 8 => format!("SELECT {k} AS k, {aggregate} AS v {rows} GROUP BY 1"),
            2 | 9 => format!("SELECT min({k}) AS k, {aggregate} AS v {rows}"),
            3 => format!("SELECT {k} AS k, {aggregate} AS v {rows} GROUP BY ROLLUP ({k}, {other})"),
            10 => format!("SELECT {k} AS k, {aggregate} AS v {rows} GROUP BY {other}, {k} HAVING count(*) > 1"),
            4 => format!("SELECT DISTINCT {k} AS k, {v} AS v {rows}"),
            5 => format!("SELECT DISTINCT ON (1) {k} AS k, {v} AS v {rows} ORDER BY 1, 2"),
            6 | 11 => format!("SELECT {k} AS k, {} AS v {rows}", self.window(&k, &v, &other)),
            12 => format!("SELECT {k} AS k, row_number() OVER (ORDER BY {other} DESC, {k})::int AS v {rows}"),
            13 => format!("SELECT {k} / 2 AS k, {aggregate} AS v {rows} GROUP BY 1"),
            7 if depth > 0 => {
                let inner = self.select(&own, depth - 1);
                format!("SELECT {k} AS k, (SELECT count(*)::int FROM ({inner}) s) AS v {rows}")
            }
            _ => format!("SELECT {k} AS k, {v} AS v {rows}"),
        };
        match self.below(12) {
            0 | 1 if !select.contains("DISTINCT ON (1)") => {
                format!("{select} ORDER BY 1, 2 LIMIT 3 OFFSET {}", self.below(2))
            }
            2 if depth > 0 => {
                format!(
                    "({select}) {} ({})",
                    self.pick(&["UNION", "UNION ALL", "EXCEPT"]),
                    self.select(outer, depth - 1)
                )
            }
            _ => select,
        }
    }

    /// What it stores does not depend on which of several matches comes first.
    fn write(&mut self, returning: bool) -> String {
        let (table, alias) = (self.pick(&WRITTEN), self.alias());
        let mut scope = vec![alias.clone()];
        let mut joined = None;
        if self.below(2) == 0 {
            let (item, aliases) = self.item(&[], 1);
            joined = Some((item, format!("{} = {} AND ", self.column(&scope), self.column(&aliases))));
            scope.extend(aliases);
        }
        let condition = self.condition(&scope, &scope, 1);
        let rest = |keyword| match &joined {
            Some((item, on)) => format!("{keyword} {item} WHERE {on}{condition}"),
            None => format!("WHERE {condition}"),
        };
        let write = match self.below(5) {
            0 => format!("DELETE FROM {table} {alias} {}", rest("USING")),
            1 => format!("UPDATE {table} {alias} SET v = {alias}.v + 10 {}", rest("FROM")),
            2 => format!(
                "UPDATE {table} {alias} SET k = {} {}",
                self.pick(&["2", "NULL", &format!("{alias}.v")]),
                rest("FROM")
            ),
            _ => format!("INSERT INTO {table} AS {alias} {}", self.select(&[], 1)),
        };
        if returning { format!("{write} RETURNING {alias}.k, {alias}.v") } else { write }
    }

    fn merge(&mut self) -> String {
        let (table, on) =
            (self.pick(&WRITTEN[..4]), self.pick(&["t.k = s.k", "t.k = s.k", "t.v = s.k", "t.k = s.v AND t.k = 2"]));
        let matched = self.pick(&["UPDATE SET v = s.v", "DELETE", "DO NOTHING"]);
        let unmatched =
            self.pick(&["INSERT VALUES (s.k, s.v)", "INSERT VALUES (s.v, s.k)", "INSERT (v) VALUES (9)", "DO NOTHING"]);
        let source = self.select(&[], 1);
        format!(
            "MERGE INTO {table} t USING (SELECT k, max(v) AS v FROM ({source}) s GROUP BY k) s ON {on}
             WHEN MATCHED THEN {matched} WHEN NOT MATCHED THEN {unmatched}"
        )
    }

    fn statement(&mut self) -> String {
        match self.below(15) {
            0..=4 => self.select(&[], 2),
            10..=12 => self.select(&[], 1),
            13 | 14 => self.select(&[], 0),
            5 | 6 => {
                let returning = self.below(2) == 0;
                self.write(returning)
            }
            7 => self.merge(),
            8 => format!(
                "WITH w AS ({}) SELECT * FROM w FULL JOIN ({}) s USING (k)",
                self.write(true),
                self.select(&[], 1)
            ),
            _ => format!(
                "WITH w AS ({}) SELECT x.k, y.v FROM w x JOIN {} y USING (k)",
                self.select(&[], 1),
                self.pick(&["w", "a"])
            ),
        }
    }
}
