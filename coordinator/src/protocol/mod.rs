//! The coordinator's side of distributed commits and cuts. Events go in and orders come out, with no clock or I/O.

pub mod commit;
pub mod cut;
pub mod failover;
