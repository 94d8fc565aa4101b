//! What both daemons share: ids, catalog types, errors and PostgreSQL's framing. No logic of either daemon.

pub mod backups;
pub mod catalog;
pub mod daemon;
pub mod error;
pub mod failpoint;
pub mod files;
pub mod frame;
pub mod group;
pub mod ids;
pub mod jobs;
pub mod layout;
pub mod port;
pub mod prepared_name;
pub mod process;
pub mod quote;
pub mod roster;
pub mod seal;
pub mod statistics;
pub mod telemetry;
pub mod tls;
