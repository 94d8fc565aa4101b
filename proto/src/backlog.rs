//! Requests that wait for a group's primary, at a coordinator or at a worker.

use crate::tasks::event::End;
use crate::tasks::request::Kind;
use crate::tasks::{Event, Request};
use std::collections::{HashSet, VecDeque};

#[derive(Default)]
pub struct Backlog {
    requests: VecDeque<Request>,
    /// Those whose first task is among them, so that nothing of them has run.
    leases: HashSet<u64>,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn holds(&self, lease: u64) -> bool {
        self.leases.contains(&lease)
    }

    /// Returns the end of a waiting lease that the request cancels.
    pub fn push(&mut self, request: Request) -> Option<Event> {
        match &request.kind {
            Some(Kind::Task(task)) if task.opening.is_some() => drop(self.leases.insert(request.lease)),
            Some(Kind::Cancel(_) | Kind::Close(_)) if self.leases.remove(&request.lease) => {
                self.requests.retain(|earlier| earlier.lease != request.lease);
                return Some(unavailable(request.lease, "the wait for its primary was cancelled"));
            }
            _ => {}
        }
        self.requests.push_back(request);
        None
    }

    pub fn take(&mut self) -> VecDeque<Request> {
        std::mem::take(self).requests
    }

    /// Returns the ends of the waiting leases.
    pub fn turn_away(&mut self, cause: &str) -> Vec<Event> {
        self.requests.retain(|request| !self.leases.contains(&request.lease));
        self.leases.drain().map(|lease| unavailable(lease, cause)).collect()
    }
}

fn unavailable(lease: u64, cause: &str) -> Event {
    Event { lease, end: Some(End::Unavailable(cause.into())), ..Event::default() }
}
