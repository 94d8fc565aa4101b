//! Moves, splits and replicas of shards.
#![allow(dead_code)]

mod jobs;
