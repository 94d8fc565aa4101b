//! Passes what sessions have left on their parked connections from one primary to the next.

use super::eviction::Fate;
use super::{Pool, Tenant};
use howdah_proto::tasks::{Legacy, Residue, Transaction};
use std::sync::Arc;

impl Pool {
    pub fn has_served(&self, transaction: Option<Transaction>) -> bool {
        transaction.is_some() && self.owners.lock().values().any(|owner| owner.transaction == transaction)
    }

    /// Whether a session has yet to read back what its last task has set.
    pub fn has_unread_settings(&self) -> bool {
        self.waiting.lock().parked.values().any(|pooled| pooled.0.pinned && pooled.0.residue == Residue::Settings)
    }

    /// Takes every parked connection that its session can do without.
    pub async fn examine_parked(self: &Arc<Self>) {
        let examinations: Vec<_> = {
            let mut waiting = self.waiting.lock();
            std::iter::from_fn(|| self.start_eviction(&mut waiting)).collect()
        };
        for mut examination in examinations {
            examination.changed().await.ok();
        }
    }

    /// Those of a stream's sessions.
    pub fn legacies(&self, stream: u64) -> Vec<Legacy> {
        let waiting = self.waiting.lock();
        let parked = waiting.parked.values().filter_map(|pooled| Some((pooled.0.tenant?, None)));
        let taken = waiting.fates.values().map(|(tenant, fate)| match fate {
            Fate::Taken { draws } => (*tenant, Some(draws.clone())),
            Fate::Examined(_) | Fate::Lost => (*tenant, None),
        });
        let own = parked.chain(taken).filter(|(tenant, _)| tenant.stream == stream);
        own.map(|(tenant, draws)| Legacy { session: tenant.session, draws }).collect()
    }

    pub fn inherit(&self, stream: u64, Legacy { session, draws }: Legacy) {
        let fate = draws.map_or(Fate::Lost, |draws| Fate::Taken { draws });
        self.waiting.lock().fates.insert(session, (Tenant { session, stream }, fate));
    }
}
