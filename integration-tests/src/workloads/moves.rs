//! Moves and splits the shards of `bank`, and so those of every table that is co-located with its accounts.

use crate::load::{Outcome, Session, Workload};
use crate::{Cluster, Failure};
use futures::FutureExt;
use futures::future::{BoxFuture, LocalBoxFuture};
use howdah_client::Admin;
use rand::RngExt;

/// Splits stop here, since nothing joins shards again.
const MOST_SHARDS: u32 = 16;
/// Other clients move shards too.
const RACES: [&str; 4] = ["another job is", "the shard is not on", "the shard does not exist", "worker group"];

pub struct Moves;

impl Moves {
    async fn transfer(&self, session: &mut Session) -> Outcome {
        let (choice, splits) = (session.random.random::<i32>(), session.random.random_ratio(1, 4));
        let call = match splits {
            true => "citus_split_shard_by_split_points(shardid, ARRAY[middle::text], ARRAY[p.groupid, n.nodeid])",
            false => "citus_move_shard_placement(shardid, s.nodename, s.nodeport, n.nodename, n.nodeport)",
        };
        let sql = format!(
            "SELECT {call}
             FROM (SELECT shardid, (shardminvalue::bigint + shardmaxvalue::bigint) / 2 AS middle, count(*) OVER () AS shards
                   FROM pg_dist_shard WHERE logicalrelid = 'accounts'::regclass ORDER BY hashint8(shardid + {choice}) LIMIT 1) one
             JOIN pg_dist_placement p USING (shardid) JOIN pg_dist_shard_placement s USING (shardid),
             LATERAL (SELECT * FROM pg_dist_node WHERE groupid <> p.groupid AND noderole = 'primary'
                      ORDER BY hashint8(nodeid::bigint + {choice}) LIMIT 1) n
             WHERE NOT {splits} OR shards < {MOST_SHARDS}"
        );
        let is_race = |failure: &Failure| RACES.iter().any(|race| failure.message.starts_with(race));
        session.commit_excusing(&sql, is_race).await.map(drop)
    }
}

impl Workload for Moves {
    fn name(&self) -> String {
        "moves".into()
    }

    fn set_up<'a>(&'a self, _: &'a Cluster) -> LocalBoxFuture<'a, ()> {
        std::future::ready(()).boxed_local()
    }

    fn step<'a>(&'a self, session: &'a mut Session) -> BoxFuture<'a, Outcome> {
        self.transfer(session).boxed()
    }

    fn check<'a>(&'a self, cluster: &'a Cluster) -> LocalBoxFuture<'a, Vec<String>> {
        let check = async {
            let report = Admin::connect(cluster.url()).await.expect("cannot connect").check(None).await;
            report.expect("cannot check").problems.iter().map(|problem| format!("wrong shard: {problem:?}")).collect()
        };
        check.boxed_local()
    }
}
