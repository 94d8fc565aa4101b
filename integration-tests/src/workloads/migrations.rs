//! DDL, which must take effect in every group and shard or in none. It also alters the tables of `bank` and `gather`.

use super::{SHARDS, behind_each, distribute, shards_of};
use crate::load::{Miss, Outcome, Session, Workload};
use crate::{Cluster, Connection, Protocol};
use futures::FutureExt;
use futures::future::{BoxFuture, LocalBoxFuture};
use rand::RngExt;
use std::collections::BTreeSet;
use std::sync::Mutex;

const ROWS: u32 = 9;
const UNDEFINED_TABLE: &str = "42P01";

/// Whether each table `made_N` must exist, if that is known.
#[derive(Default)]
pub struct Migrations(Mutex<Vec<Option<bool>>>);

impl Migrations {
    async fn migrate(&self, session: &mut Session) -> Outcome {
        let choice = session.random.random_range(0..1_000_000);
        let sql = match choice % 4 {
            0 => format!("ALTER TABLE accounts ALTER balance SET DEFAULT {choice}"),
            // A snapshot from before a rewrite would find the table empty.
            1 => format!("ALTER TABLE ballast ALTER spare TYPE numeric({}) USING 0", 1 + choice % 999),
            _ => return self.create_or_drop(session).await,
        };
        session.commit(&sql).await.map(drop)
    }

    async fn create_or_drop(&self, session: &mut Session) -> Outcome {
        let (number, existed) = {
            let mut tables = self.0.lock().unwrap();
            let number = tables.iter().position(|&exists| exists == Some(true)).unwrap_or(tables.len());
            if number == tables.len() {
                tables.push(None);
            }
            (number, tables[number].take().is_some())
        };
        let table = format!("made_{number}");
        let outcome = if existed {
            session.commit(&format!("DROP TABLE {table}")).await.map(drop)
        } else {
            create(session, &table).await
        };
        self.0.lock().unwrap()[number] = match outcome {
            Ok(()) => Some(!existed),
            Err(Miss::Failed) => Some(existed),
            Err(Miss::Unknown) => None,
        };
        outcome
    }

    async fn audit(&self, cluster: &Cluster) -> Vec<String> {
        let (mut violations, mut workers, mut coordinators) = (Vec::new(), behind_each(cluster).await, Vec::new());
        for url in cluster.coordinator_urls() {
            coordinators.push(Connection::open(&url).await.expect("cannot connect"));
        }
        let tables = self.0.lock().unwrap().clone();
        for (number, exists) in tables.into_iter().enumerate() {
            let table = format!("made_{number}");
            let found = traces(&table, &mut coordinators, &mut workers).await;
            // A split of `accounts` splits every table that is co-located with it.
            let listed = format!("SELECT count(*) FROM pg_dist_shard WHERE logicalrelid = to_regclass('{table}')");
            let shards: usize = coordinators[0].value(&listed).await.parse().expect("a count is a number");
            let whole = (vec![ROWS.to_string(); coordinators.len()], workers.len(), shards.max(SHARDS as usize));
            let absent = (vec![UNDEFINED_TABLE.to_owned(); coordinators.len()], 0, 0);
            if !(found == whole && exists != Some(false) || found == absent && exists != Some(true)) {
                violations.push(format!("wrong table: {table} has {found:?}, and that it exists is {exists:?}"));
            }
        }
        for table in ["accounts", "ballast"] {
            let sql = format!(
                "SELECT string_agg(concat_ws(' ', attname, format_type(atttypid, atttypmod)), ', ' ORDER BY attnum)
                 FROM pg_class c JOIN pg_attribute ON attrelid = c.oid WHERE relname = '{table}' GROUP BY c.oid
                 UNION SELECT 'default ' || pg_get_expr(adbin, adrelid)
                 FROM pg_attrdef WHERE adrelid = '{table}'::regclass ORDER BY 1"
            );
            let mut forms = BTreeSet::new();
            for behind in &mut workers {
                forms.insert(behind.execute(&sql).await.lines());
            }
            let columns = forms.iter().flatten().filter(|line| !line.starts_with("default "));
            if forms.len() > 1 || columns.count() > 1 {
                violations.push(format!("wrong table: the shells and shards of {table} differ: {forms:?}"));
            }
        }
        violations
    }
}

impl Workload for Migrations {
    fn name(&self) -> String {
        "migrations".into()
    }

    fn set_up<'a>(&'a self, _: &'a Cluster) -> LocalBoxFuture<'a, ()> {
        std::future::ready(()).boxed_local()
    }

    fn step<'a>(&'a self, session: &'a mut Session) -> BoxFuture<'a, Outcome> {
        self.migrate(session).boxed()
    }

    fn check<'a>(&'a self, cluster: &'a Cluster) -> LocalBoxFuture<'a, Vec<String>> {
        self.audit(cluster).boxed_local()
    }
}

async fn create(session: &mut Session, table: &str) -> Outcome {
    let fill = format!("INSERT INTO {table} SELECT generate_series(1, {ROWS})");
    for sql in ["BEGIN", &format!("CREATE TABLE {table} (k int)"), &distribute(table, "k"), &fill] {
        session.run(sql).await?;
    }
    session.commit("COMMIT").await.map(drop)
}

/// Each coordinator's count of a table's rows or its error, and then the numbers of its shells and of its shards.
async fn traces(
    table: &str,
    coordinators: &mut [Connection],
    workers: &mut [Connection],
) -> (Vec<String>, usize, usize) {
    let (mut counts, mut shells, mut shards) = (Vec::new(), 0, 0);
    for connection in coordinators {
        let answer = connection.ask(&format!("SELECT count(*) FROM {table}"), Protocol::Simple).await;
        let answer = answer.expect("cannot count a table's rows");
        counts.push(answer.error.as_ref().map_or_else(|| answer.lines().concat(), |error| error.code.clone()));
    }
    for behind in workers {
        shells += usize::from(behind.value(&format!("SELECT to_regclass('{table}') IS NOT NULL")).await == "t");
        shards += shards_of(behind, table).await.len();
    }
    (counts, shells, shards)
}
