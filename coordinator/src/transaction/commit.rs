//! Commits a transaction: in one phase if at most one group wrote, and otherwise by [`crate::protocol::commit`].

use super::{Isolation, Participant, Wrote};
use crate::executor::{Call, Executor, Flight, Formats, Member, Origin, fixed, statement};
use crate::protocol::commit::{Commit, DECIDER, Order, Outcome};
use howdah_common::error::{SqlError, SqlResult};
use howdah_common::failpoint;
use howdah_common::ids::{GroupId, SchemaVersion};
use howdah_common::prepared_name::PreparedName;
use howdah_common::quote;
use howdah_proto::tasks::request::Kind;
use howdah_proto::tasks::{Statement, Task, Verdict, Vote};
use sha2::{Digest, Sha256};
use std::time::Duration;

const HAS_WRITTEN: &str = "SELECT pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL";
const CAN_DEFER: &str =
    "SELECT EXISTS (SELECT FROM pg_catalog.pg_trigger WHERE tgdeferrable AND tgname <> 'howdah_batch_taken')";
/// A function may have turned `synchronous_commit` off, and a decision that a crash undid would leave half a commit.
const DECIDE: &str = "INSERT INTO howdah.decisions (token, schema_version) VALUES ($1, $2) \
    RETURNING pg_catalog.set_config('synchronous_commit', 'on', true)";
/// For how long a decider that was lost in the middle of its commit is asked for the outcome.
const INQUIRY_PATIENCE: Duration = Duration::from_secs(3);
const INQUIRY_PAUSE: Duration = Duration::from_millis(100);

/// What a distributed commit is known by.
pub struct Decision {
    pub name: String,
    token: [u8; 16],
    /// The schema version that it leads to, if it changes the schema.
    pub version: Option<SchemaVersion>,
}

impl Executor {
    /// The transaction has ended afterwards, whatever the outcome.
    pub async fn commit(&mut self) -> SqlResult<()> {
        self.begin_regardless();
        let outcome = self.commit_writers().await;
        if outcome.is_ok() {
            self.commit_readers().await;
            self.end_transaction();
            if !self.transaction.analysed.is_empty() {
                Box::pin(crate::statistics::seal_analysed(self)).await;
            }
        } else {
            self.quiesce().await;
            self.roll_back().await;
        }
        outcome
    }

    async fn commit_writers(&mut self) -> SqlResult<()> {
        self.check_participants()?;
        if self.transaction.changes.is_some() {
            return Box::pin(self.commit_schema_change()).await;
        }
        // PostgreSQL may find at its commit that even a reader cannot be serialized.
        if let Some(group) = self.transaction.serial_group.filter(|_| self.isolation() == Isolation::Serializable) {
            self.transaction.note_written(group);
        }
        if self.writers().count() > 1 {
            Box::pin(self.ask_who_wrote()).await?;
        }
        if self.writers().count() > 1 {
            Box::pin(self.run_deferred_constraints()).await?;
            let writers = self.take_writers();
            let decision = self.decision(writers[DECIDER].group);
            return Box::pin(self.commit_together(writers, &decision)).await;
        }
        let writer = self.take_writers().pop().map(|writer| Member { commits: true, ..writer.member() });
        self.run_in_each(writer.into_iter().collect(), "COMMIT", true).await
    }

    fn writers(&self) -> impl Iterator<Item = &Participant> {
        self.transaction.participants.iter().filter(|participant| participant.wrote != Wrote::No)
    }

    /// Whether its commit is sure to flush the home group's log.
    pub fn has_written_at_home(&self) -> bool {
        self.writers().any(|writer| writer.group == GroupId::HOME && writer.wrote == Wrote::Yes)
    }

    /// The home group comes first, and so decides: it may hold notifications or temporary tables, and cannot prepare.
    pub(super) fn take_writers(&mut self) -> Vec<Participant> {
        let participants = &mut self.transaction.participants;
        let mut writers: Vec<_> = participants.extract_if(.., |participant| participant.wrote != Wrote::No).collect();
        writers.sort_by_key(|writer| writer.group != GroupId::HOME);
        writers
    }

    async fn ask_who_wrote(&mut self) -> SqlResult<()> {
        let doubtful: Vec<_> =
            self.writers().filter(|writer| writer.wrote == Wrote::Perhaps).map(|it| it.group).collect();
        let ask = |&group| (group, Call::new(Origin::InternalControl, HAS_WRITTEN).staying_prepared());
        for (reply, group) in self.call_each(doubtful.iter().map(ask).collect()).await?.iter().zip(doubtful) {
            if let Some(participant) = self.transaction.participant(group) {
                participant.wrote = if reply.value() == "t" { Wrote::Yes } else { Wrote::No };
            }
        }
        Ok(())
    }

    /// They may wait for locks. A vote must not, because readers wait for the groups that have already voted.
    pub(super) async fn run_deferred_constraints(&mut self) -> SqlResult<()> {
        let (scope, groups): (_, Vec<_>) = (self.scope(), self.writers().map(|writer| writer.group).collect());
        let can_defer = match scope.can_defer.get() {
            Some(&known) => known,
            None => self.call(groups[0], Call::new(Origin::InternalControl, CAN_DEFER)).await?.value() == "t",
        };
        if *scope.can_defer.get_or_init(|| can_defer) {
            let call = Call::new(Origin::InternalControl, "SET CONSTRAINTS ALL IMMEDIATE").staying_prepared();
            self.call_each(groups.into_iter().map(|group| (group, call.clone())).collect()).await?;
        }
        Ok(())
    }

    pub(super) fn decision(&self, decider: GroupId) -> Decision {
        let token: [u8; 16] = rand::random();
        let (digest, database) = (hex::encode(Sha256::digest(token)), self.database_name());
        Decision {
            name: PreparedName { transaction: self.transaction.id, decider, digest, database }.to_string(),
            token,
            version: None,
        }
    }

    /// Returns once the decider has committed. Whoever reads the others' rows next waits there for the rest.
    pub(super) async fn commit_together(&mut self, writers: Vec<Participant>, decision: &Decision) -> SqlResult<()> {
        failpoint::reach("coordinator-before-vote");
        let mut commit = Commit::new(writers.len());
        for (index, writer) in writers.iter().enumerate() {
            self.send_task(&writer.member(), Box::new(vote(writer, decision, index == DECIDER)));
        }
        let (mut outcome, mut orders) = (Ok(()), Vec::new());
        for (index, writer) in writers.iter().enumerate() {
            let mut flight = Flight::uninterruptible(vec![writer.member()]);
            let voted = self.see_through(&mut flight).await;
            orders = commit.voted(index, flight.members[0].proposal.filter(|_| voted.is_ok()));
            outcome = outcome.and(voted);
        }
        failpoint::reach("coordinator-after-vote");
        self.obey(&writers, orders);
        let Some(stamp) = commit.stamp() else { return outcome };

        self.coordinator.offers.note_contention(stamp);
        let decider = Member { commits: true, ..writers[DECIDER].member() };
        let outcome = self.see_through(&mut Flight::uninterruptible(vec![decider])).await;
        failpoint::reach("coordinator-after-decision");
        let orders = commit.decided(match &outcome {
            Ok(()) => Outcome::Committed,
            Err(SqlError::CommitUnknown(_)) => Outcome::Unknown,
            Err(_) => Outcome::RolledBack,
        });
        self.obey(&writers, orders);
        match commit.outcome() {
            Some(Outcome::Unknown) => self.inquire(writers[DECIDER].group, decision).await,
            _ => outcome,
        }
    }

    fn obey(&mut self, writers: &[Participant], orders: Vec<(usize, Order)>) {
        for (index, order) in orders {
            let lease = writers[index].lease;
            match order {
                Order::Stamp(stamp) => self.leases.signal(lease, Kind::Stamp(stamp)),
                Order::Commit if index == DECIDER => self.send_request(lease, Kind::Verdict(Verdict { commit: true })),
                Order::Commit | Order::RollBack => {
                    self.leases.signal(lease, Kind::Verdict(Verdict { commit: order == Order::Commit }));
                    self.leases.forget(lease);
                }
                Order::Abandon => self.leases.close(lease),
            }
        }
    }

    async fn inquire(&mut self, decider: GroupId, decision: &Decision) -> SqlResult<()> {
        let coordinator = &self.coordinator;
        let ask = async {
            loop {
                match coordinator.resolve(decider, &decision.name).await {
                    Ok(resolution) => return resolution.committed,
                    Err(_) => tokio::time::sleep(INQUIRY_PAUSE).await,
                }
            }
        };
        // Only "committed" is proof. Once the others have finished, the decision row may be forgotten.
        match Box::pin(tokio::time::timeout(INQUIRY_PATIENCE, ask)).await {
            Ok(true) => Ok(()),
            Ok(false) | Err(_) => Err(SqlError::CommitUnknown(self.transaction.id)),
        }
    }

    /// They end last, so that their locks cover the writers' commit.
    async fn commit_readers(&mut self) {
        let mut awaited = Vec::new();
        for reader in std::mem::take(&mut self.transaction.participants) {
            // The session's next task may need the very same connection, and a lock may be expected to be gone.
            if self.leases.has_dirtied(reader.group) || reader.shards == u64::MAX {
                awaited.push(reader.member());
            } else {
                self.leases.send_task(
                    reader.lease,
                    Box::new(Task { statements: vec![fixed("COMMIT")], release: true, ..Task::default() }),
                );
                self.leases.forget(reader.lease);
            }
        }
        if let Err(error) = self.run_in_each(awaited, "COMMIT", true).await {
            let warning = error.into_diagnostic().with_severity("WARNING");
            warning.encode(howdah_common::frame::backend::NOTICE, &mut self.client.unsent);
        }
    }
}

fn vote(writer: &Participant, decision: &Decision, decides: bool) -> Task {
    let statements = if decides {
        let call = Call::internal(DECIDE).bind_binary(decision.token.to_vec().into()).staying_prepared();
        match decision.version {
            Some(version) => call.bind(version),
            None => call.bind_null(),
        }
        .into_work(writer.group)
        .statements
    } else {
        vec![statement(&format!("PREPARE TRANSACTION {}", quote::literal(&decision.name)), &[], &Formats::default(), 0)]
    };
    let statements = statements.into_iter().map(|statement| Statement { quiet: true, ..statement }).collect();
    let schema_version = decision.version.unwrap_or_default().0;
    let vote = Vote { prepared_name: decision.name.clone(), decides, shards: writer.shards, schema_version };
    Task { statements, vote: Some(vote), ..Task::default() }
}
