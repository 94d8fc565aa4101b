//! The streams to standbys, for reads that may be stale.

use super::stream::Phase;
use super::{Link, Links};
use howdah_common::ids::GroupId;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// For how long a standby is left alone that has failed to connect or to keep up.
const RESPITE: Duration = Duration::from_secs(1);

pub struct StandbyLink {
    link: Arc<Link>,
    failed: Option<Instant>,
}

impl Links {
    /// One that is connected. A read never waits for that, but its call begins to connect for later ones.
    pub fn standby(&self, group: GroupId, turn: usize) -> Option<Arc<Link>> {
        let (catalog, mut links) = (self.catalog.borrow().clone(), self.standbys.lock());
        let standbys = catalog.groups.get(&group)?.standbys.values();
        let count = standbys.len();
        standbys.cycle().skip(turn % count.max(1)).take(count).find_map(|standby| {
            let open = || StandbyLink { link: self.open(group, Some(standby.address.clone())), failed: None };
            let known = links.entry(standby.number).or_insert_with(open);
            if known.link.has_ended() && known.failed.get_or_insert_with(Instant::now).elapsed() >= RESPITE {
                *known = open();
            }
            known.failed.take_if(|failed| failed.elapsed() >= RESPITE);
            (known.failed.is_none() && *known.link.phase.borrow() == Phase::Connected).then(|| known.link.clone())
        })
    }

    pub fn spare(&self, link: &Arc<Link>) {
        if let Some(known) = self.standbys.lock().values_mut().find(|known| Arc::ptr_eq(&known.link, link)) {
            known.failed = Some(Instant::now());
        }
    }
}
