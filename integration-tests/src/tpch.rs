//! TPC-H's rows and queries, both from the `tpchgen` crate. The tables are in `workloads/tpch`.

use std::fmt::{Display, Write as _};
use std::io::{BufWriter, Write};
use std::path::Path;
use tpchgen::generators::{
    CustomerGenerator, LineItemGenerator, NationGenerator, OrderGenerator, PartGenerator, PartSuppGenerator,
    RegionGenerator, SupplierGenerator,
};

/// The specification's validation parameters for each query, and the number of rows that it asks for.
const PARAMETERS: [(&str, Option<u32>); 22] = [
    ("90", None),
    ("15|BRASS|EUROPE", Some(100)),
    ("BUILDING|1995-03-15", Some(10)),
    ("1993-07-01", None),
    ("ASIA|1994-01-01", None),
    ("1994-01-01|0.06|24", None),
    ("FRANCE|GERMANY", None),
    ("BRAZIL|AMERICA|ECONOMY ANODIZED STEEL", None),
    ("green", None),
    ("1993-10-01", Some(20)),
    ("GERMANY|{fraction}", None),
    ("MAIL|SHIP|1994-01-01", None),
    ("special|requests", None),
    ("1995-09-01", None),
    ("1996-01-01", None),
    ("Brand#45|MEDIUM POLISHED|49|14|23|45|19|3|36|9", None),
    ("Brand#23|MED BOX", None),
    ("300", Some(100)),
    ("Brand#12|Brand#23|Brand#34|1|10|20", None),
    ("forest|1994-01-01|CANADA", None),
    ("SAUDI ARABIA", Some(100)),
    ("13|31|23|29|30|18|17", None),
];

/// The 22 queries in order, each one statement on one line.
pub fn queries(scale: f64) -> Vec<String> {
    let query = |(number, (parameters, limit)): (i32, (&str, Option<u32>))| {
        let template = tpchgen::q_and_a::queries::query(number).expect("TPC-H has 22 queries");
        let mut text = without_view(&template.split_whitespace().collect::<Vec<_>>().join(" ")).replace(" (3)", "");
        let parameters = parameters.replace("{fraction}", &(0.0001 / scale).to_string());
        // `:1` is the start of `:10`.
        for (index, value) in parameters.split('|').collect::<Vec<_>>().into_iter().enumerate().rev() {
            text = text.replace(&format!(":{}", index + 1), value);
        }
        text.trim_end_matches(';').to_owned() + &limit.map(|rows| format!(" limit {rows}")).unwrap_or_default()
    };
    (1..).zip(PARAMETERS).map(query).collect()
}

/// Query 15 makes a view, reads it and drops it. This is its approved variant with `WITH`.
fn without_view(text: &str) -> String {
    let Some(rest) = text.strip_prefix("create view ") else { return text.to_owned() };
    let mut statements = rest.split(';');
    let (view, query) = (statements.next().unwrap_or_default(), statements.next().unwrap_or_default());
    format!("with {}){query}", view.replacen(" as ", " as (", 1)).replace(":s", "0")
}

/// Writes each table's rows into `folder`, and returns the psql script that loads them.
pub fn generate(scale: f64, folder: &Path) -> std::io::Result<String> {
    let loads = [
        write(folder, "region", RegionGenerator::new(scale, 1, 1).iter())?,
        write(folder, "nation", NationGenerator::new(scale, 1, 1).iter())?,
        write(folder, "supplier", SupplierGenerator::new(scale, 1, 1).iter())?,
        write(folder, "customer", CustomerGenerator::new(scale, 1, 1).iter())?,
        write(folder, "part", PartGenerator::new(scale, 1, 1).iter())?,
        write(folder, "partsupp", PartSuppGenerator::new(scale, 1, 1).iter())?,
        write(folder, "orders", OrderGenerator::new(scale, 1, 1).iter())?,
        write(folder, "lineitem", LineItemGenerator::new(scale, 1, 1).iter())?,
    ];
    Ok(crate::Psql::change_directory(folder) + &loads.concat())
}

fn write(folder: &Path, table: &str, rows: impl Iterator<Item = impl Display>) -> std::io::Result<String> {
    let mut file = BufWriter::new(std::fs::File::create(folder.join(table))?);
    let mut line = String::new();
    for row in rows {
        line.clear();
        write!(line, "{row}").map_err(std::io::Error::other)?;
        writeln!(file, "{}", line.strip_suffix('|').unwrap_or(&line))?;
    }
    file.flush()?;
    Ok(format!("\\copy {table} FROM '{table}' (DELIMITER '|')\n"))
}
