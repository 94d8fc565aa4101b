//! Runs the same statements on a cluster and on one PostgreSQL, and compares the answers.

use crate::{Answer, Cluster, ClusterOptions, Connection, PlainPostgres, Protocol};
use pg_query::NodeEnum;
use pg_query::protobuf::Node;
use std::collections::HashMap;
use std::fmt;

/// A cluster and its oracle.
///
/// ```no_run
/// # async fn example() {
/// let twins = howdah_integration_tests::Twins::start().await;
/// let mut both = twins.connect().await;
/// both.execute("CREATE TABLE t (k int PRIMARY KEY); SELECT create_distributed_table('t', 'k')").await;
/// both.assert_same("INSERT INTO t VALUES (1), (2); INSERT INTO t VALUES (2); SELECT * FROM t").await;
/// # }
/// ```
pub struct Twins {
    pub cluster: Cluster,
    pub oracle: PlainPostgres,
}

impl Twins {
    pub async fn start() -> Twins {
        Twins::start_with(ClusterOptions::default()).await
    }

    pub async fn start_with(options: ClusterOptions) -> Twins {
        let settings = options.pg_settings.clone();
        let (oracle, cluster) = tokio::join!(PlainPostgres::start(&settings), Cluster::start_with(options));
        Twins { cluster, oracle }
    }

    /// The superuser on both, by the simple protocol.
    pub async fn connect(&self) -> Comparison {
        Comparison::open(self.cluster.url(), self.oracle.url(), Protocol::Simple).await
    }
}

/// One session on each side. Either connection may also be used alone.
pub struct Comparison {
    pub howdah: Connection,
    pub oracle: Connection,
    pub protocol: Protocol,
    orders: Orders,
}

/// A statement to which Howdah did not give PostgreSQL's answer.
#[derive(Debug)]
pub struct Difference {
    pub sql: String,
    pub explanation: String,
    /// Howdah said `0A000` and gave a hint.
    pub refused: bool,
}

impl fmt::Display for Difference {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}\n{}", self.sql, self.explanation)
    }
}

impl Comparison {
    pub async fn open(howdah_url: &str, oracle_url: &str, protocol: Protocol) -> Comparison {
        Comparison {
            howdah: Connection::open(howdah_url).await.expect("cannot connect to the cluster"),
            oracle: Connection::open(oracle_url).await.expect("cannot connect to PostgreSQL"),
            protocol,
            orders: Orders::default(),
        }
    }

    /// Each statement of `script` must get the same answer from both. That may be the same error.
    pub async fn assert_same(&mut self, script: &str) {
        for sql in statements(script) {
            self.agreed(sql).await;
        }
    }

    /// Each statement of `script` must succeed, and get the same answer from both.
    pub async fn execute(&mut self, script: &str) {
        for sql in statements(script) {
            if let Some(error) = self.agreed(sql).await.error {
                panic!("{sql}\nfailed on both: {error}");
            }
        }
    }

    /// Howdah must refuse `sql` with `0A000` and a hint. The oracle does not run it.
    pub async fn assert_refused(&mut self, sql: &str) {
        let answer = self.howdah.ask(sql, self.protocol).await.unwrap_or_else(|error| panic!("{sql}\n{error:#}"));
        assert!(
            answer.is_refusal(),
            "{sql}\nshould be refused with a hint, but gave {:?} {:?}",
            answer.tags,
            answer.error
        );
    }

    /// Sends `sql` as it is to both, and returns the answer if they agree.
    pub async fn compare(&mut self, sql: &str) -> Result<Answer, Difference> {
        let (ours, theirs) = tokio::join!(self.howdah.ask(sql, self.protocol), self.oracle.ask(sql, self.protocol));
        let theirs = theirs.unwrap_or_else(|error| panic!("{sql}\nPostgreSQL: {error:#}"));
        let differs = |explanation, refused| Difference { sql: sql.to_owned(), explanation, refused };
        let ours = ours.map_err(|error| differs(format!("the connection to Howdah broke: {error:#}"), false))?;
        match ours.difference_from(&theirs, self.orders.is_ordered(sql)) {
            Some(explanation) => Err(differs(explanation, ours.is_refusal())),
            None => Ok(ours),
        }
    }

    async fn agreed(&mut self, sql: &str) -> Answer {
        self.compare(sql).await.unwrap_or_else(|difference| panic!("{difference}"))
    }
}

/// A script that does not parse is sent whole, so that syntax errors can be compared too.
fn statements(script: &str) -> Vec<&str> {
    pg_query::split_with_parser(script).unwrap_or_else(|_| vec![script]).into_iter().map(str::trim).collect()
}

/// Whether a query has an outermost `ORDER BY`.
pub fn is_ordered(sql: &str) -> bool {
    Orders::default().is_ordered(sql)
}

/// Which of a session's prepared statements and cursors have an outermost `ORDER BY`.
#[derive(Default)]
struct Orders {
    prepared: HashMap<String, bool>,
    cursors: HashMap<String, bool>,
}

impl Orders {
    fn is_ordered(&mut self, sql: &str) -> bool {
        let parsed = pg_query::parse(sql, pg_query::ParserOptions::default())
            .ok()
            .and_then(|mut parsed| parsed.protobuf.stmts.pop());
        parsed.is_some_and(|statement| self.note(statement.stmt))
    }

    fn note(&mut self, statement: Option<Box<Node>>) -> bool {
        match statement.and_then(|node| node.node) {
            Some(NodeEnum::SelectStmt(select)) => !select.sort_clause.is_empty(),
            Some(NodeEnum::CopyStmt(copy)) => self.note(copy.query),
            Some(NodeEnum::ExecuteStmt(execute)) => self.prepared.get(&execute.name) == Some(&true),
            Some(NodeEnum::FetchStmt(fetch)) => self.cursors.get(&fetch.portalname) == Some(&true),
            Some(NodeEnum::PrepareStmt(prepare)) => {
                let ordered = self.note(prepare.query);
                self.prepared.insert(prepare.name, ordered);
                false
            }
            Some(NodeEnum::DeclareCursorStmt(declare)) => {
                let ordered = self.note(declare.query);
                self.cursors.insert(declare.portalname, ordered);
                false
            }
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_outermost_order_by_orders_the_rows() {
        let mut orders = Orders::default();
        for (sql, ordered) in [
            ("SELECT 1 UNION SELECT 2 ORDER BY 1", true),
            ("SELECT rank() OVER (ORDER BY a) FROM (SELECT * FROM t ORDER BY a) s", false),
            ("PREPARE p AS SELECT a FROM t ORDER BY a", false),
            ("DECLARE p CURSOR FOR SELECT a FROM t", false),
            ("EXECUTE p", true),
            ("FETCH ALL p", false),
        ] {
            assert_eq!(orders.is_ordered(sql), ordered, "{sql}");
        }
    }
}
