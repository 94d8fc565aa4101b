//! The table of results, in Markdown.

use crate::moves::Moves;
use crate::pgbench::Sample;
use crate::queries::Timings;
use crate::system::{HOWDAH, PEER, POSTGRES};
use comfy_table::{CellAlignment, Table, presets};
use std::fmt;

const HEADINGS: [&str; 10] =
    ["Script", "Clients", "System", "Per second", "Range", "× peer", "× PostgreSQL", "p99 ms", "PSS MiB", "Failed"];
const FIRST_FIGURE: usize = 3;
const MEBIBYTE: f64 = (1 << 20) as f64;

/// The rounds of one script at one client count on one system.
pub struct Cell {
    system: &'static str,
    pub samples: Vec<Sample>,
    pub error: Option<String>,
}

impl Cell {
    pub fn new(system: &'static str) -> Cell {
        Cell { system, samples: Vec::new(), error: None }
    }

    /// Nothing, if any round broke off.
    fn sorted(&self, figure: impl Fn(&Sample) -> Option<f64>) -> Vec<f64> {
        let mut figures: Vec<_> = self.samples.iter().filter(|_| self.error.is_none()).filter_map(figure).collect();
        figures.sort_by(f64::total_cmp);
        figures
    }

    fn rates(&self) -> Vec<f64> {
        self.sorted(|sample| Some(sample.per_second))
    }
}

#[derive(Default)]
pub struct Report {
    rows: Vec<Vec<String>>,
    errors: Vec<String>,
    pub timings: Vec<Timings>,
    pub moves: Moves,
}

impl Report {
    pub fn add(&mut self, script: &str, clients: u32, cells: Vec<Cell>) {
        let rate_of = |system| median(&cells.iter().find(|cell| cell.system == system)?.rates());
        for cell in &cells {
            let rates = cell.rates();
            let ratio_to = |other| median(&rates).zip(rate_of(other)).map(|(ours, theirs)| ours / theirs);
            self.rows.push(vec![
                script.to_owned(),
                clients.to_string(),
                cell.system.to_owned(),
                median(&rates).map_or("error".to_owned(), |rate| format!("{rate:.0}")),
                rates.first().zip(rates.last()).map_or("-".to_owned(), |(low, high)| format!("{low:.0}-{high:.0}")),
                show(ratio_to(PEER), 2),
                show(ratio_to(POSTGRES), 2),
                show(median(&cell.sorted(|sample| Some(sample.p99_milliseconds))), 2),
                show(median(&cell.sorted(|sample| Some(sample.memory? as f64 / MEBIBYTE))), 0),
                cell.samples.iter().map(|sample| sample.failed).sum::<u64>().to_string(),
            ]);
            self.errors
                .extend(cell.error.iter().map(|error| format!("{script} ×{clients} on {}: {error}", cell.system)));
        }
    }

    pub fn check(&self) -> anyhow::Result<()> {
        let failures = self.timings.iter().flat_map(|timings| timings.failures(&[HOWDAH, POSTGRES]));
        let errors: Vec<_> = self.errors.iter().cloned().chain(failures).collect();
        anyhow::ensure!(errors.is_empty(), "some runs failed:\n{}", errors.join("\n"));
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.rows.is_empty() {
            writeln!(formatter, "{}", table(&HEADINGS, &self.rows, FIRST_FIGURE))?;
        }
        self.timings.iter().try_for_each(|timings| write!(formatter, "\n{timings}"))?;
        write!(formatter, "{}", self.moves)
    }
}

pub fn table(headings: &[&str], rows: &[Vec<String>], first_figure: usize) -> Table {
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header(headings).add_rows(rows);
    table.column_iter_mut().skip(first_figure).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table
}

pub fn median(sorted: &[f64]) -> Option<f64> {
    Some((sorted.get(sorted.len() / 2)? + sorted[(sorted.len() - 1) / 2]) / 2.0)
}

pub fn show(figure: Option<f64>, decimals: usize) -> String {
    figure.map_or("-".to_owned(), |figure| format!("{figure:.decimals$}"))
}
