//! The values that a plan leaves to the coordinator: the time, and the next values of sequences.

use super::clock::since_2000;
use super::{Execution, Executor};
use bytes::Bytes;
use howdah_common::error::SqlResult;
use howdah_common::ids::GroupId;
use howdah_planner::plan::{Parameter, Plan, Step, Supplied};

const INT8: u32 = 20;
const INT4: u32 = 23;
const TEXT: u32 = 25;
const TIMESTAMPTZ: u32 = 1184;

/// A parameter that is NULL for as long as a group's own clock will do.
pub struct Clock {
    parameter: usize,
    is_transactions: bool,
}

impl Executor {
    /// A statement that is only explained draws from no sequence.
    pub async fn supply(&mut self, run: &mut Execution<'_>, plan: &Plan, will_run: bool) -> SqlResult<()> {
        let supplied = &plan.supplied;
        self.transaction.clock.note(&plan.effects.code);
        let draws = supplied.iter().any(|value| matches!(value, Supplied::NextValue { .. }));
        let draws_in_place = draws && self.inserts_at_home(plan, &run.parameters);
        let sequences = supplied.iter().filter_map(|value| match value {
            Supplied::NextValue { sequence } => Some(*sequence),
            _ => None,
        });
        let sequences: Vec<_> = sequences.filter(|_| will_run && !draws_in_place).collect();
        let mut drawn = self.draw(&sequences).await?.into_iter();
        for value in supplied {
            run.parameters.push(match value {
                Supplied::NextValue { sequence } => {
                    run.undrawn.extend(draws_in_place.then_some((run.parameters.len(), *sequence)));
                    Parameter { type_id: INT8, binary: false, value: Some(drawn.next().unwrap_or("1".into())) }
                }
                Supplied::OpenShard { table, rows } => {
                    let position = match will_run {
                        true => Box::pin(self.position_for(*table, *rows)).await?,
                        false => self.colocation(table.colocation)?.open_shard().min_hash,
                    };
                    Parameter { type_id: INT4, binary: true, value: Some(position.to_be_bytes().to_vec().into()) }
                }
                Supplied::Variable => Parameter { type_id: TEXT, binary: false, value: None },
                Supplied::TransactionTime | Supplied::StatementTime => {
                    let is_transactions = *value == Supplied::TransactionTime;
                    run.clocks.push(Clock { parameter: run.parameters.len(), is_transactions });
                    Parameter { type_id: TIMESTAMPTZ, binary: true, value: None }
                }
            });
        }
        Ok(())
    }

    /// Whether the statement's own parameters send all its rows to one shard that lies beside the sequences.
    fn inserts_at_home(&self, plan: &Plan, own: &[Parameter]) -> bool {
        let (Step::InsertRows { colocation, keys, .. }, None) = (&plan.step, &plan.indexed) else { return false };
        let (Ok(colocation), Some(hashes)) = (self.colocation(*colocation), keys.hashes_of(own)) else { return false };
        let mut shards = hashes.into_iter().map(|hash| colocation.shard_for(hash));
        shards.next().is_some_and(|first| first.group == GroupId::HOME && shards.all(|shard| shard == first))
    }

    /// Gives the statement times that hold in every group.
    pub(super) async fn fix_clock(&mut self, run: &mut Execution<'_>) -> SqlResult<()> {
        for clock in std::mem::take(&mut run.clocks) {
            let value =
                if clock.is_transactions { self.transaction_time().await? } else { since_2000(self.attempt.began) };
            run.parameters[clock.parameter].value = Some(Bytes::copy_from_slice(&value.to_be_bytes()));
        }
        Ok(())
    }
}
