//! A coordinator: the real `Commit` and `Cut`, whose orders it sends as its executor does.

use super::Cluster;
use super::worker::{Event, Request, Transactions};
use super::world::{Life, Socket};
use futures::future::select_all;
use futures::{FutureExt, StreamExt};
use howdah_coordinator::protocol::commit::{self, Commit, DECIDER, Outcome};
use howdah_coordinator::protocol::cut::{self, Cut};
use howdah_proto::tasks::Stamp;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;

type Lease = Socket<Request, Event>;

/// One run of a coordinator.
pub struct Coordinator {
    pub life: Life,
    cluster: Rc<Cluster>,
    highest: Cell<Option<Stamp>>,
}

impl Coordinator {
    pub fn start(cluster: &Rc<Cluster>) -> Rc<Coordinator> {
        Rc::new(Coordinator { life: Life::default(), cluster: cluster.clone(), highest: Cell::default() })
    }

    fn note(&self, stamp: Stamp) {
        self.highest.set(self.highest.get().max(Some(stamp)));
    }

    fn open(&self, groups: &[usize], first: impl Fn() -> Request) -> Vec<Lease> {
        groups.iter().map(|&group| self.cluster.open_lease(group)).inspect(|lease| lease.send(first())).collect()
    }

    pub async fn write(self: Rc<Self>, transaction: u64, groups: Vec<usize>) -> Outcome {
        let decider = groups[DECIDER];
        let mut leases = self.open(&groups, || Request::Begin { transaction, decider });
        for lease in &mut leases {
            if lease.receive().await.is_none() {
                return Outcome::RolledBack;
            }
        }
        leases.iter().for_each(|lease| lease.send(Request::Vote));
        let (mut commit, mut orders) = (Commit::new(leases.len()), Vec::new());
        for (index, lease) in leases.iter_mut().enumerate() {
            let proposal =
                if let Some(Event::Proposal(proposal)) = lease.receive().await { Some(proposal) } else { None };
            orders = commit.voted(index, proposal);
        }
        obey(&leases, orders);
        if let Some(stamp) = commit.stamp() {
            self.note(stamp);
            let heard = leases[DECIDER].receive().await;
            obey(&leases, commit.decided(if let Some(Event::Decided(it)) = heard { it } else { Outcome::Unknown }));
        }
        match commit.outcome().expect("every group has voted") {
            Outcome::Unknown => match self.cluster.call(decider, |decider| decider.resolve(transaction)).await {
                Some(resolution) if resolution.committed => Outcome::Committed,
                _ => Outcome::Unknown,
            },
            outcome => outcome,
        }
    }

    /// Returns each group's snapshot, unless the read fails.
    pub async fn read(self: Rc<Self>, groups: Vec<usize>) -> Option<Vec<Transactions>> {
        if groups.len() == 1 {
            return self.collect(self.open(&groups, || Request::Read)).await;
        }
        if let offer @ Some(_) = self.highest.get().filter(|_| self.cluster.world.chance(0.5))
            && let snapshots @ Some(_) = self.collect(self.open(&groups, || Request::Cut { offer })).await
        {
            return snapshots;
        }
        let mut leases = self.open(&groups, || Request::Cut { offer: None });
        self.note(self.seek_stamp(&mut leases).await?);
        self.collect(leases).await
    }

    async fn collect(&self, leases: Vec<Lease>) -> Option<Vec<Transactions>> {
        let mut snapshots = Vec::new();
        for mut lease in leases {
            match lease.receive().await? {
                Event::Snapshot(snapshot) => snapshots.push(snapshot),
                Event::Declined(counter) => {
                    self.note(counter);
                    return None;
                }
                _ => return None,
            }
        }
        Some(snapshots)
    }

    async fn seek_stamp(&self, leases: &mut [Lease]) -> Option<Stamp> {
        let (mut cut, mut is_abandoned) = (Cut::new(leases.len()), false);
        let mut running: BTreeMap<_, _> = leases.iter_mut().enumerate().collect();
        while !running.is_empty() {
            let events = running.iter_mut().map(|(&index, lease)| lease.incoming.next().map(move |it| (index, it)));
            let next = select_all(events).map(|(event, ..)| event);
            let event = match cut.patience() {
                Some(patience) => self.cluster.world.timeout(patience, next).await,
                None => Some(next.await),
            };
            let orders = match event {
                None => cut.overdue(),
                Some((index, Some(Event::Proposal(proposal)))) => cut.proposed(index, proposal),
                Some((index, Some(Event::Refused))) => {
                    self.cluster.count("refused cuts");
                    is_abandoned = running.remove(&index).is_some();
                    cut.refused(index)
                }
                Some((index, Some(Event::Failed))) if is_abandoned => running.remove(&index).map(|_| Vec::new())?,
                Some(_) => return None,
            };
            let mut stamp = None;
            for (index, order) in orders {
                let Some(lease) = running.get(&index) else { continue };
                lease.send(match order {
                    cut::Order::Stamp(agreed) => Request::Stamp(*stamp.insert(agreed)),
                    cut::Order::Withdraw => Request::Withdraw,
                    cut::Order::Propose => Request::Propose,
                    cut::Order::Cancel => Request::Cancel,
                });
            }
            if stamp.is_some() {
                return stamp;
            }
        }
        None
    }
}

fn obey(leases: &[Lease], orders: Vec<(usize, commit::Order)>) {
    for (index, order) in orders {
        match order {
            commit::Order::Stamp(stamp) => leases[index].send(Request::Stamp(stamp)),
            commit::Order::Commit => leases[index].send(Request::Verdict(true)),
            commit::Order::RollBack => leases[index].send(Request::Verdict(false)),
            commit::Order::Abandon => leases[index].close(),
        }
    }
}
