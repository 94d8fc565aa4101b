//! Transfers between accounts, whose total must never change.

use super::{distribute, number};
use crate::Cluster;
use crate::load::{Miss, Outcome, Session, Workload};
use futures::FutureExt;
use futures::future::{BoxFuture, LocalBoxFuture};
use rand::RngExt;
use rand::seq::IndexedRandom;

const ACCOUNTS: u64 = 24;
/// So much that no balance falls below zero.
const OPENING_BALANCE: u64 = 1_000_000;
const TOTAL: u64 = ACCOUNTS * OPENING_BALANCE;
const SUM: &str = "SELECT coalesce(sum(balance), 0) FROM accounts";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Business {
    /// Two updates in the order of their keys, so that it never deadlocks.
    Transfer,
    TransferInOneStatement,
    /// Reads two balances and writes new ones, so an update that it missed would be lost.
    TransferByRepeatableRead,
    TotalByItself,
    TotalsInReadCommitted,
    /// Adds up what several statements read.
    TotalInRepeatableRead,
}

/// Each operation is one of these, at random.
pub struct Bank(pub Vec<Business>);

impl Default for Bank {
    fn default() -> Self {
        use Business::*;
        let transfers = [Transfer, Transfer, TransferInOneStatement, TransferByRepeatableRead];
        Bank([&transfers[..], &[TotalByItself, TotalsInReadCommitted, TotalInRepeatableRead]].concat())
    }
}

impl Workload for Bank {
    fn name(&self) -> String {
        if let [only] = &self.0[..] { format!("bank: {only:?}") } else { "bank".into() }
    }

    fn set_up<'a>(&'a self, cluster: &'a Cluster) -> LocalBoxFuture<'a, ()> {
        let sql = format!(
            "CREATE TABLE accounts (id int PRIMARY KEY, balance bigint NOT NULL); {};
             INSERT INTO accounts SELECT generate_series(1, {ACCOUNTS}), {OPENING_BALANCE}",
            distribute("accounts", "id")
        );
        async move { drop(cluster.connect().await.execute(&sql).await) }.boxed_local()
    }

    fn step<'a>(&'a self, session: &'a mut Session) -> BoxFuture<'a, Outcome> {
        let business = *self.0.choose(&mut session.random).expect("the bank has no business");
        conduct(business, session).boxed()
    }

    fn check<'a>(&'a self, cluster: &'a Cluster) -> LocalBoxFuture<'a, Vec<String>> {
        async move {
            let (mut connection, mut total) = (cluster.connect().await, 0);
            for id in 1..=ACCOUNTS {
                total += number(&connection.value(&format!("{SUM} WHERE id = {id}")).await);
            }
            wrong_total("at the end", total).into_iter().collect()
        }
        .boxed_local()
    }
}

async fn conduct(business: Business, session: &mut Session) -> Outcome {
    let low = session.random.random_range(1..ACCOUNTS);
    let high = session.random.random_range(low + 1..=ACCOUNTS);
    let amount = session.random.random_range(1..=50i64) * if session.random.random() { 1 } else { -1 };
    let legs = [(low, -amount), (high, amount)];
    let check = |session: &Session, total| {
        wrong_total(&format!("in {business:?}"), total).into_iter().for_each(|violation| session.report(violation));
    };
    match business {
        Business::Transfer => {
            session.run("BEGIN").await?;
            for (id, change) in legs {
                session.run(&format!("UPDATE accounts SET balance = balance + {change} WHERE id = {id}")).await?;
            }
        }
        Business::TransferInOneStatement => {
            let change = format!("CASE id WHEN {high} THEN {amount} ELSE {} END", -amount);
            let sql = format!("UPDATE accounts SET balance = balance + {change} WHERE id IN ({low}, {high})");
            return session.commit(&sql).await.map(drop);
        }
        Business::TransferByRepeatableRead => {
            session.run("BEGIN ISOLATION LEVEL REPEATABLE READ").await?;
            for (id, change) in legs {
                let balance = sum(session, &format!("id = {id}")).await?.saturating_add_signed(change);
                session.run(&format!("UPDATE accounts SET balance = {balance} WHERE id = {id}")).await?;
            }
        }
        Business::TotalByItself => return sum(session, "true").await.map(|total| check(session, total)),
        Business::TotalsInReadCommitted => {
            session.run("BEGIN").await?;
            for _ in 0..2 {
                let total = sum(session, "true").await?;
                check(session, total);
            }
        }
        Business::TotalInRepeatableRead => {
            session.run("BEGIN ISOLATION LEVEL REPEATABLE READ").await?;
            let mut total = 0;
            for comparison in ["=", "<", ">"] {
                total += sum(session, &format!("id {comparison} {low}")).await?;
            }
            check(session, total);
        }
    }
    session.commit("COMMIT").await.map(drop)
}

async fn sum(session: &mut Session, condition: &str) -> Result<u64, Miss> {
    Ok(number(&session.run(&format!("{SUM} WHERE {condition}")).await?.lines().concat()))
}

fn wrong_total(when: &str, total: u64) -> Option<String> {
    (total != TOTAL).then(|| format!("wrong total: {total} {when}, not {TOTAL}"))
}
