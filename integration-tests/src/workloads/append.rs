//! Transactions that read lists and append to them. The lists' contents show who saw whom.
//!
//! The lists come in pages, and a transaction keeps to one. So each page is a short history that is checked by itself.

use super::isolation::{Action, History, Lists, Statement, Transaction};
use super::{behind_each, distribute, number, pairs, shards_of};
use crate::load::{Miss, Outcome, Session, Workload};
use crate::{Answer, Cluster};
use futures::FutureExt;
use futures::future::{BoxFuture, LocalBoxFuture};
use rand::RngExt;
use rand::seq::IteratorRandom;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};

const KEYS: u64 = 8;
const PAGE_TRANSACTIONS: u64 = 60;
const MOST_STATEMENTS: usize = 4;

#[derive(Default)]
pub struct ListAppend {
    /// Orders the beginnings and ends of statements, and numbers the elements.
    clock: AtomicU64,
    begun: AtomicU64,
    pages: Mutex<BTreeMap<u64, Vec<Transaction>>>,
    /// The worker of each key.
    groups: OnceLock<BTreeMap<u64, usize>>,
}

impl ListAppend {
    fn tick(&self) -> u64 {
        self.clock.fetch_add(1, SeqCst)
    }

    async fn transact(&self, session: &mut Session) -> Outcome {
        let page = self.begun.fetch_add(1, SeqCst) / PAGE_TRANSACTIONS;
        let length = session.random.random_range(1..=MOST_STATEMENTS);
        let is_repeatable_read = length > 1 && session.random.random();
        let mut statements = Vec::new();
        let outcome = async {
            if length == 1 {
                return self.perform(session, page, &mut statements).await;
            }
            session.run(if is_repeatable_read { "BEGIN ISOLATION LEVEL REPEATABLE READ" } else { "BEGIN" }).await?;
            for _ in 0..length {
                self.perform(session, page, &mut statements).await.map_err(|_| Miss::Failed)?;
            }
            session.commit("COMMIT").await.map(drop)
        }
        .await;
        let transaction = Transaction { is_repeatable_read, statements, outcome, ended: self.tick() };
        self.pages.lock().unwrap().entry(page).or_default().push(transaction);
        outcome
    }

    async fn perform(&self, session: &mut Session, page: u64, statements: &mut Vec<Statement>) -> Outcome {
        let appends = session.random.random_ratio(2, 5);
        let count = session.random.random_range(1..=if appends { 2 } else { KEYS as usize });
        let mut keys = (0..KEYS).sample(&mut session.random, count);
        keys.sort();
        let began = self.tick();
        if appends {
            let rows: Vec<_> = keys.iter().map(|key| format!("({page}, {key}, '{{{began}}}')")).collect();
            statements.push(Statement { began, action: Action::Append(keys) });
            let conflict = "ON CONFLICT (page, key) DO UPDATE SET items = lists.items || excluded.items";
            session.commit(&format!("INSERT INTO lists VALUES {} {conflict}", rows.join(", "))).await?;
        } else {
            let lists = lists(&session.run(&select(page, &keys)).await?, &keys);
            statements.push(Statement { began, action: Action::Read(lists) });
        }
        Ok(())
    }

    async fn create(&self, cluster: &Cluster) {
        let sql = format!(
            "CREATE TABLE lists (page bigint, key int, items bigint[] NOT NULL, PRIMARY KEY (page, key)); {};
             INSERT INTO lists SELECT 0, generate_series(0, {KEYS} - 1), '{{}}'",
            distribute("lists", "key")
        );
        cluster.connect().await.execute(&sql).await;
        let mut groups = BTreeMap::new();
        for (group, mut behind) in behind_each(cluster).await.into_iter().enumerate() {
            for shard in shards_of(&mut behind, "lists").await {
                let keys = behind.execute(&format!("SELECT key FROM {shard}")).await.lines();
                groups.extend(keys.iter().map(|key| (number(key), group)));
            }
        }
        self.groups.set(groups).expect("it was set up twice");
    }

    async fn audit(&self, cluster: &Cluster) -> Vec<String> {
        let (mut connection, mut violations) = (cluster.connect().await, Vec::new());
        let (groups, keys) = (self.groups.get().expect("it was not set up"), Vec::from_iter(0..KEYS));
        let pages = self.pages.lock().unwrap().clone();
        for (page, transactions) in &pages {
            let lists = &lists(&connection.execute(&select(*page, &keys)).await, &keys);
            let anomalies = History { transactions, lists, groups }.anomalies();
            violations.extend(anomalies.into_iter().map(|anomaly| format!("{anomaly}, on page {page}")));
        }
        violations
    }
}

impl Workload for ListAppend {
    fn name(&self) -> String {
        "list-append".into()
    }

    fn set_up<'a>(&'a self, cluster: &'a Cluster) -> LocalBoxFuture<'a, ()> {
        self.create(cluster).boxed_local()
    }

    fn step<'a>(&'a self, session: &'a mut Session) -> BoxFuture<'a, Outcome> {
        self.transact(session).boxed()
    }

    fn check<'a>(&'a self, cluster: &'a Cluster) -> LocalBoxFuture<'a, Vec<String>> {
        self.audit(cluster).boxed_local()
    }
}

fn select(page: u64, keys: &[u64]) -> String {
    let keys: Vec<_> = keys.iter().map(u64::to_string).collect();
    format!("SELECT key, items FROM lists WHERE page = {page} AND key IN ({})", keys.join(", "))
}

/// A key with no row has the empty list.
fn lists(answer: &Answer, keys: &[u64]) -> Lists {
    let elements = |array: &str| array.trim_matches(['{', '}']).split_terminator(',').map(number).collect();
    let found = pairs(answer).map(|(key, array)| (key, elements(array)));
    keys.iter().map(|&key| (key, Vec::new())).chain(found).collect()
}
