//! Transactions that roll back unless they are committed.

use crate::{Client, Error, Result};
use howdah_proto::query::TransactionState;
use std::ops::{Deref, DerefMut};

/// An open transaction, with all the methods of its [`Client`]. Dropping it rolls it back.
///
/// A transaction begun inside another is a savepoint.
pub struct Transaction<'a> {
    client: &'a mut Client,
    is_nested: bool,
    is_open: bool,
}

impl<'a> Transaction<'a> {
    pub(crate) async fn begin(client: &'a mut Client) -> Result<Self> {
        let is_nested = client.session.settle().await? != TransactionState::Idle;
        // Made first, so that it also rolls back for a caller that stops waiting here.
        let mut transaction = Transaction { client, is_nested, is_open: true };
        let begin = if is_nested { "SAVEPOINT howdah_client" } else { "BEGIN" };
        let begun = transaction.client.session.control(begin).finish().await;
        transaction.is_open = begun.is_ok();
        begun.map(|_| transaction)
    }

    /// Fails with [`Error::RolledBack`] if one of the transaction's statements has failed.
    pub async fn commit(self) -> Result<()> {
        if self.client.session.settle().await? == TransactionState::Failed {
            return self.rollback().await.and(Err(Error::RolledBack));
        }
        let commit = if self.is_nested { "RELEASE howdah_client" } else { "COMMIT" };
        self.end(commit).await
    }

    pub async fn rollback(self) -> Result<()> {
        self.client.session.cancel();
        let rollback = self.rollback_sql();
        self.end(rollback).await
    }

    async fn end(mut self, sql: &str) -> Result<()> {
        self.is_open = false;
        self.client.session.control(sql).finish().await.map(drop)
    }

    fn rollback_sql(&self) -> &'static str {
        if self.is_nested { "ROLLBACK TO howdah_client; RELEASE howdah_client" } else { "ROLLBACK" }
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        if self.is_open {
            self.client.session.cancel();
            drop(self.client.session.control(self.rollback_sql()));
        }
    }
}

impl Deref for Transaction<'_> {
    type Target = Client;

    fn deref(&self) -> &Client {
        self.client
    }
}

impl DerefMut for Transaction<'_> {
    fn deref_mut(&mut self) -> &mut Client {
        self.client
    }
}
