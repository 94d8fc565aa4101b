//! Turns SQL and a catalog into a distributed plan. It does no I/O.

pub mod plan;
