//! A year of flights, loaded through psql and analysed.
//!
//! The rows are made up, unless `HOWDAH_FLIGHTS` names a folder with the real data set as `<table>.csv` or `.csv.gz`.

use howdah_integration_tests::{Psql, Twins};
use std::path::{Path, PathBuf};

const TABLES: [&str; 5] = ["airlines", "airports", "planes", "weather", "flights"];
const FORMAT: &str = "(FORMAT csv, HEADER, NULL 'NA')";

#[tokio::test]
async fn joins_windows_percentiles_and_rollups_equal_postgres() {
    let twins = Twins::start().await;
    let mut both = twins.connect().await;
    both.execute(include_str!("flights/schema.sql")).await;
    both.execute(include_str!("flights/distribute.sql")).await;

    let scratch = tempfile::tempdir().unwrap();
    let folder = match std::env::var_os("HOWDAH_FLIGHTS") {
        Some(real) => PathBuf::from(real),
        None => {
            generate(twins.oracle.url(), scratch.path()).await;
            scratch.path().to_owned()
        }
    };
    let load = TABLES.map(|table| format!("\\copy {table} FROM PROGRAM 'gzip -dcf {table}.csv*' {FORMAT}\n")).concat();
    let load = format!("{}{load}ANALYZE;", Psql::change_directory(&folder));
    assert_eq!(Psql::output(twins.cluster.url(), &load).await, Psql::output(twins.oracle.url(), &load).await);

    assert_eq!(both.howdah.value("SELECT count(*) >= 30000 FROM flights").await, "t");
    both.execute(include_str!("flights/queries.sql")).await;
}

/// Writes the CSV files, and leaves the tables empty.
async fn generate(url: &str, folder: &Path) {
    let export = TABLES.map(|table| format!("\\copy {table} TO '{table}.csv' {FORMAT}\n")).concat();
    let script = format!(
        "{}BEGIN;\n{}\n{export}ROLLBACK;",
        Psql::change_directory(folder),
        include_str!("flights/generate.sql")
    );
    Psql::output(url, script).await;
}
