//! Joins a group's shards to a few rows by their geometries, in one pass over the shards.
//!
//! The few rows are numbered and *boxed*. The plane is cut where their boxes lie, so cells are small where those are
//! dense. A hash join on cells then gives each *scanned* row once for each box that meets its own, with that box's
//! number. The statement joins on the number, and still makes its own test, so a box needs only to be large enough.

use crate::analysis::{Query, Var};
use crate::facts::Column;
use crate::identifier;
use crate::locality::pins::Pinner;
use crate::locality::positions::cast;
use crate::locality::{Overlap, OverlapKind};
use crate::plan::Sql;
use crate::syntax::splice::{Edits, sql};
use pg_query::NodeEnum;
use pg_query::protobuf::Token;

/// The CTE of the boxed rows, and the column that the statement needs of it besides theirs.
pub const BOXED: &str = "howdah_boxed";
pub const NUMBER: &str = "howdah_number";
/// Points meet a shape of more bytes one after another, so that PostGIS prepares it. A smaller one gains less from that
/// than the sort costs.
const LARGE_SHAPE: usize = 2000;

#[derive(Clone, Copy)]
pub struct Grid<'a> {
    pub scanned: Var,
    pub boxed: Var,
    pub test: &'a NodeEnum,
    pub overlap: Overlap<'a>,
}

impl Grid<'_> {
    /// Adds the CTE of the boxed `rows`, whose columns `name` knows, and makes the test compare the numbers.
    pub fn prepare(
        &self,
        pinner: Pinner,
        rows: Sql,
        name: &dyn Fn(Var) -> Option<String>,
        edits: &mut Edits,
    ) -> Option<()> {
        let (query, shape) = (pinner.query, name(self.boxed)?);
        let distance = match self.overlap.distance() {
            Some(node) if let Some(var) = query.var(node) => name(var)?.into(),
            Some(node) => pinner.independent(node)?,
            None => "0".into(),
        };
        let cte = sql![
            format!(" {BOXED} AS MATERIALIZED (SELECT *, howdah.reach(howdah_box, "),
            cast(distance, "pg_catalog.float8"),
            format!(") AS howdah_reach, pg_catalog.pg_column_size({shape}) AS howdah_size, "),
            format!("{ROW_NUMBER} AS howdah_rank, howdah.unordered({ROW_NUMBER}) AS {NUMBER} FROM "),
            with_box(rows, &shape),
            " AS boxed)"
        ];
        let tokens = &query.statement.tokens;
        match tokens.kind(0) {
            Token::Select => edits.prepend(&(0..1), sql!["WITH", cte, " "]),
            Token::With => edits.append(&(0..1 + usize::from(tokens.kind(1) == Token::Recursive)), sql![cte, ","]),
            _ => return None,
        }
        // `CASE` keeps PostgreSQL from expecting that hardly any pair will pass.
        let span = query.statement.expression(self.test)?;
        let start = format!("({NUMBER} OPERATOR(pg_catalog.=) howdah_match AND CASE WHEN ");
        edits.replace(span.clone(), sql![start, edits.render(span), " THEN true END)"]);
        Some(())
    }

    /// What takes the table's place: these columns of its `rows`, with the number of each box that they meet.
    pub fn pairs(&self, query: &Query, rows: Sql, columns: &[usize]) -> Option<Sql> {
        let name = |column: usize| identifier(query.items[self.scanned.item].columns[column]);
        let (shape, column) = (name(self.scanned.column), query.origin(self.scanned)?);
        let postgis = column.ordering.as_ref()?.postgis.as_deref()?;
        // `&&` lets a coordinate that is NaN meet any other, as a reach does.
        let compares_boxes = matches!(self.overlap.kind, OverlapKind::Boxes);
        let is_point = holds_points(column) && !compares_boxes;
        let (scanned, meets) = if is_point {
            (points_in_cells(rows, &shape, postgis), HOLDS_POINT)
        } else {
            let (reach, once) =
                if compares_boxes { ("howdah.reach(howdah_box, 0)", " OFFSET 0") } else { ("howdah_box", "") };
            let rows =
                sql!["(SELECT *, ", reach, " AS howdah_reach FROM ", with_box(rows, &shape), " AS scanned", once, ")"];
            (boxes_in_cells(rows), MEETS_FIRST)
        };
        // PostGIS prepares whichever of two shapes it is given again and again, and the larger gains more.
        let is_larger = |size| {
            format!(" ORDER BY CASE WHEN boxes.howdah_size OPERATOR(pg_catalog.>) {size} THEN boxes.howdah_rank")
        };
        let order = match self.overlap.kind {
            OverlapKind::Relation if is_point => is_larger(LARGE_SHAPE.to_string()) + " END",
            OverlapKind::Relation => {
                is_larger(format!("pg_catalog.pg_column_size({shape})")) + " ELSE howdah.box_hash(howdah_box) END"
            }
            OverlapKind::Boxes | OverlapKind::Within(_) => String::new(),
        };
        let cuts = [("0", "xs"), ("1", "ys")].map(|(axis, name)| {
            format!(
                "pg_catalog.percentile_disc(howdah.cut_fractions((SELECT pg_catalog.count(*) FROM {BOXED}))) \
                 WITHIN GROUP (ORDER BY (howdah_reach[1])[{axis}]) AS howdah_{name}"
            )
        });
        let list: Vec<_> = columns.iter().map(|&column| name(column)).collect();
        Some(sql![
            format!("(WITH howdah_grid AS MATERIALIZED (SELECT {} FROM {BOXED}) ", cuts.join(", ")),
            format!("SELECT {}, howdah.unordered(boxes.howdah_rank) AS howdah_match FROM ", list.join(", ")),
            boxes_in_cells(format!("(SELECT howdah_reach, howdah_size, howdah_rank FROM {BOXED})").into()),
            " AS boxes JOIN ",
            scanned,
            format!(" AS scanned ON boxes.howdah_cell OPERATOR(pg_catalog.=) scanned.howdah_cell AND {meets}"),
            order,
            " OFFSET 0)"
        ])
    }
}

const ROW_NUMBER: &str = "CAST(pg_catalog.row_number() OVER () AS int)";
const HOLDS_POINT: &str = "boxes.howdah_reach OPERATOR(pg_catalog.@>) pg_catalog.point(howdah_east, howdah_north)";
/// Two boxes may share many cells, of which only the first counts.
const MEETS_FIRST: &str = "boxes.howdah_reach OPERATOR(pg_catalog.&&) scanned.howdah_reach \
    AND howdah.is_first_shared(boxes.howdah_x, boxes.howdah_x1, scanned.howdah_x1) \
    AND howdah.is_first_shared(boxes.howdah_y, boxes.howdah_y1, scanned.howdah_y1)";

/// PostGIS keeps the kind of geometry in these bits of a type modifier.
fn holds_points(column: &Column) -> bool {
    column.modifier >= 0 && (column.modifier & 0xfc) >> 2 == 1
}

/// `OFFSET 0` has each box worked out once. An empty geometry has none.
fn with_box(rows: Sql, shape: &str) -> Sql {
    sql!["(SELECT *, ", cast(shape, "pg_catalog.box"), " AS howdah_box FROM ", rows, " AS shapes OFFSET 0)"]
}

fn points_in_cells(rows: Sql, shape: &str, postgis: &str) -> Sql {
    sql![
        "(SELECT points.*, howdah.cell(pg_catalog.width_bucket(howdah_east, howdah_xs), ",
        "pg_catalog.width_bucket(howdah_north, howdah_ys)) AS howdah_cell FROM ",
        format!("(SELECT *, {postgis}.st_x({shape}) AS howdah_east, {postgis}.st_y({shape}) AS howdah_north FROM "),
        rows,
        " AS shapes OFFSET 0) AS points, howdah_grid OFFSET 0)"
    ]
}

/// Repeats a row for each cell that its `howdah_reach` touches. A box's corner 1 is its lower left, and 0 the other.
fn boxes_in_cells(rows: Sql) -> Sql {
    let ends = [("x", 0), ("y", 1)].into_iter().flat_map(|(name, axis)| {
        [0, 1].map(|corner| {
            format!(
                "pg_catalog.width_bucket((howdah_reach[{corner}])[{axis}], howdah_{name}s) AS howdah_{name}{corner}"
            )
        })
    });
    sql![
        "(SELECT *, howdah.cell(howdah_x, howdah_y) AS howdah_cell FROM ",
        "(SELECT *, howdah.strips(howdah_y1, howdah_y0) AS howdah_y FROM ",
        "(SELECT *, howdah.strips(howdah_x1, howdah_x0) AS howdah_x FROM (SELECT boxes.*, ",
        Sql::join(ends, ", "),
        " FROM ",
        rows,
        " AS boxes, howdah_grid OFFSET 0) AS boxes) AS strips) AS cells OFFSET 0)"
    ]
}
