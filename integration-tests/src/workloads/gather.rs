//! A read so large that it passes through a scratch table.

use super::distribute;
use crate::Cluster;
use crate::load::{Outcome, Session, Workload};
use futures::FutureExt;
use futures::future::{BoxFuture, LocalBoxFuture};

const ROWS: u32 = 24;
const ROW_BYTES: u32 = 50_000;

pub struct Gather;

impl Gather {
    /// Its answer is the number of rows.
    pub const QUERY: &str =
        "SELECT max(place) FROM (SELECT rank() OVER (ORDER BY body) AS place FROM ballast) AS ranked";

    fn violation(answer: &str) -> Option<String> {
        (answer != ROWS.to_string()).then(|| format!("wrong gather: it counted {answer} rows, not {ROWS}"))
    }
}

impl Workload for Gather {
    fn name(&self) -> String {
        "gather".into()
    }

    fn set_up<'a>(&'a self, cluster: &'a Cluster) -> LocalBoxFuture<'a, ()> {
        let sql = format!(
            "CREATE TABLE ballast (k int, body text COLLATE \"C\", spare int); {};
             INSERT INTO ballast SELECT k, k || repeat('x', {ROW_BYTES}) FROM generate_series(1, {ROWS}) AS k",
            distribute("ballast", "k")
        );
        async move { drop(cluster.connect().await.execute(&sql).await) }.boxed_local()
    }

    fn step<'a>(&'a self, session: &'a mut Session) -> BoxFuture<'a, Outcome> {
        async move {
            let answer = session.run(Self::QUERY).await?.lines().concat();
            Self::violation(&answer).into_iter().for_each(|violation| session.report(violation));
            Ok(())
        }
        .boxed()
    }

    fn check<'a>(&'a self, cluster: &'a Cluster) -> LocalBoxFuture<'a, Vec<String>> {
        async move { Self::violation(&cluster.connect().await.value(Self::QUERY).await).into_iter().collect() }
            .boxed_local()
    }
}
