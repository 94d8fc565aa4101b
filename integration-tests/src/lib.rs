//! A harness over real processes: a cluster started by `howdah up`, a plain PostgreSQL, and comparisons of the two.
//!
//! Whatever it starts ends when its value is dropped, after a panic too. Failures panic with their explanation.

mod answer;
mod binary;
pub mod cases;
mod cluster;
mod compare;
mod connection;
mod diagnosis;
pub mod faults;
pub mod load;
mod plain;
mod psql;
mod standbys;
pub mod tpch;
pub mod workloads;

pub use answer::{Answer, Column, Failure, Row};
pub use binary::{howdah, howdah_binary};
pub use cluster::{Cluster, ClusterOptions, Process};
pub use compare::{Comparison, Difference, Twins, is_ordered};
pub use connection::{Connection, Protocol};
pub use plain::PlainPostgres;
pub use psql::{Psql, client_program};
pub use standbys::{GroupStatus, StandbyStatus};

use std::time::{Duration, Instant};

/// How long anything may take that should be quick. Generous, because tests share busy cores.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Repeats `attempt` until it succeeds. Panics with its last error when [`PATIENCE`] runs out.
pub async fn eventually<T>(what: &str, mut attempt: impl AsyncFnMut() -> anyhow::Result<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(error) => assert!(Instant::now() < deadline, "gave up waiting until {what}: {error:#}"),
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// The value of a variable such as `HOWDAH_SEED`.
pub fn number_from_environment(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

/// A `tokio-postgres` client, for tests that bind parameters or want binary results.
pub async fn driver(url: &str) -> tokio_postgres::Client {
    let (client, connection) = tokio_postgres::connect(url, tokio_postgres::NoTls).await.expect("cannot connect");
    tokio::spawn(connection);
    client
}

/// `url` with another user and password.
pub fn url_as(url: &str, user: &str, password: &str) -> String {
    let mut url = url::Url::parse(url).expect("not a URL");
    url.set_username(user).and_then(|()| url.set_password(Some(password))).expect("the URL has no host");
    url.into()
}

/// `url` with another database.
pub fn url_of_database(url: &str, database: &str) -> String {
    let mut url = url::Url::parse(url).expect("not a URL");
    url.set_path(database);
    url.into()
}
