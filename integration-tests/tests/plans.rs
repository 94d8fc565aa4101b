//! The plans and refusals in `plans.txt`, for the tables of `cases/schema.sql`.
//!
//! They show that a plan is stable and cheap. Only the differential tests show that it is right.
//! `HOWDAH_REWRITE_PLANS=1` writes the present plans into the file.

use howdah_common::catalog::{Colocation, Database, Distribution, Shard};
use howdah_common::error::SqlError;
use howdah_common::ids::{ColocationId, GroupId, ShardId, TableId};
use howdah_common::layout::Layout;
use howdah_integration_tests::{PlainPostgres, cases, driver};
use howdah_planner::{Context, FACTS_SQL, Facts, PlanError};
use std::sync::Arc;
use tokio_postgres::Client;

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/plans.txt");
const SEPARATOR: &str = "\n----\n";
/// Versions of PostgreSQL print a view of one table differently.
const JOINED_VIEW: &str = "CREATE VIEW staffed_tasks AS
    SELECT t.tenant_id, u.name FROM tasks t JOIN users u ON u.tenant_id = t.tenant_id AND u.user_id = t.assignee_id";

/// Each table with its co-location. The key is always the first column.
const DISTRIBUTED: [(&str, u32); 6] =
    [("tenants", 1), ("users", 1), ("projects", 1), ("tasks", 1), ("usage_daily", 1), ("payments", 2)];

#[tokio::test]
async fn plans_are_those_in_the_file() {
    let postgres = PlainPostgres::start(&[]).await;
    let mut client = driver(postgres.url()).await;
    let prepare = "DROP FUNCTION create_distributed_table, create_reference_table, create_global_index,
        create_distributed_function, citus_schema_distribute; CREATE SEQUENCE tickets;";
    client.batch_execute(&(prepare.to_owned() + &cases::read("schema.sql"))).await.unwrap();
    client.batch_execute(JOINED_VIEW).await.unwrap();
    howdah_worker::schema::ensure_installed(&mut client, GroupId::HOME, "key").await.unwrap();
    let database = database(&client).await;

    let expected = std::fs::read_to_string(FILE).unwrap();
    let mut facts = Facts::default();
    let mut entries = Vec::new();
    for entry in expected.trim_end().split("\n\n") {
        let question = entry.split(SEPARATOR).next().unwrap();
        let sql = question.lines().last().unwrap();
        entries.push((entry, format!("{question}{SEPARATOR}{}", plan(&client, &database, &mut facts, sql).await)));
    }
    if std::env::var_os("HOWDAH_REWRITE_PLANS").is_some() {
        let present: Vec<_> = entries.into_iter().map(|(_, present)| present).collect();
        return std::fs::write(FILE, present.join("\n\n") + "\n").unwrap();
    }
    for (expected, present) in entries {
        assert!(expected == present, "the file has\n{expected}\n\nbut the planner gives\n{present}");
    }
}

async fn database(client: &Client) -> Database {
    let id =
        async |name: &str| TableId(client.query_one("SELECT $1::text::regclass::oid", &[&name]).await.unwrap().get(0));
    let mut database = Database::default();
    database.tables.insert(id("plans").await, Distribution::Reference);
    for (name, number) in DISTRIBUTED {
        let colocation = ColocationId(number);
        let shard = |id, min_hash, max_hash| Shard { id: ShardId(id), min_hash, max_hash, group: GroupId::HOME };
        let shards = vec![shard(2 * number, i32::MIN, -1), shard(2 * number + 1, 0, i32::MAX)];
        let layout = Colocation { key_family: "integer_ops".into(), layout: Layout::Hash, is_default: false, shards };
        database.colocations.insert(colocation, Arc::new(layout));
        database.tables.insert(id(name).await, Distribution::Sharded { colocation, key: 1 });
    }
    database
}

async fn plan(client: &Client, database: &Database, facts: &mut Facts, sql: &str) -> String {
    let described = client.prepare(sql).await.unwrap_or_else(|error| panic!("{sql}\n{error:?}"));
    let parameter_types: &Vec<_> = &described.params().iter().map(|it| it.oid()).collect();
    let statement = howdah_planner::parse(sql).unwrap().remove(0);
    loop {
        let (settings, consulting) = (&Default::default(), &Default::default());
        match howdah_planner::plan(
            &statement,
            &Context { facts, database, parameter_types, examples: &[], settings, consulting },
        ) {
            Ok(plan) => return plan.step.to_string(),
            Err(PlanError::NeedFacts(request)) => {
                facts.absorb(client.query_one(FACTS_SQL, &[&request]).await.unwrap().get(0)).unwrap();
            }
            Err(PlanError::Sql(SqlError::Unsupported { what, hint })) => {
                return format!("Refused: {what}\nHint: {hint}");
            }
            Err(PlanError::Sql(error)) => panic!("{sql}\n{error}"),
        }
    }
}
