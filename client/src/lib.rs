//! The gRPC SDK for Howdah.
//!
//! ```no_run
//! # async fn example() -> howdah_client::Result<()> {
//! let mut client = howdah_client::Client::connect("postgresql://app:secret@localhost:5432/shop").await?;
//! for row in client.query("SELECT name FROM customers WHERE id = $1", &[&7i64]).await? {
//!     println!("{}", row.get::<&str>("name")?);
//! }
//! # Ok(())
//! # }
//! ```
//!
//! Parameters and columns are any types with [`ToSql`] and [`FromSql`].

pub mod admin;
pub mod backups;
mod client;
mod config;
mod error;
mod failover;
mod row;
pub mod scaling;
mod session;
mod tls;
mod transaction;
mod transport;
mod type_cache;

pub use admin::Admin;
pub use backups::Backups;
pub use client::{Client, Parameters};
pub use error::{Error, Result};
pub use howdah_proto::query::{Diagnostic, Notification};
pub use postgres_types::{self as types, FromSql, ToSql};
pub use row::{Column, ColumnIndex, Row, RowStream};
pub use transaction::Transaction;
