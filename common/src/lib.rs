//! What both daemons share: ids, catalog types, errors and PostgreSQL's framing. No logic of either daemon.

pub mod catalog;
pub mod error;
pub mod frame;
pub mod ids;
pub mod quote;
pub mod telemetry;
pub mod tls;
