//! Every case in `cases/`, on clusters of several shapes and through both protocols, against one PostgreSQL.
//!
//! `HOWDAH_CASE=text` runs only the cases whose `file.sql: comment` contains the text.

use bytes::Buf;
use howdah_integration_tests::{ClusterOptions, Comparison, Protocol, Twins, cases, driver};
use tokio_postgres::types::{Field, FromSql, Kind, ToSql, Type};

#[derive(Clone, Copy)]
struct Shape {
    workers: u32,
    coordinators: u32,
    shards: u32,
    /// The tables already have their rows when they are distributed.
    load_first: bool,
}

#[tokio::test]
async fn default_cluster() {
    check(Shape { workers: 2, coordinators: 1, shards: 32, load_first: false }).await;
}

#[tokio::test]
async fn one_worker_and_one_shard() {
    check(Shape { workers: 1, coordinators: 1, shards: 1, load_first: false }).await;
}

#[tokio::test]
async fn more_workers_than_shards() {
    check(Shape { workers: 3, coordinators: 1, shards: 2, load_first: false }).await;
}

#[tokio::test]
async fn three_coordinators_and_tables_distributed_with_their_rows() {
    check(Shape { workers: 3, coordinators: 3, shards: 5, load_first: true }).await;
}

#[test]
fn every_refused_case_exists() {
    let cases = cases::all();
    for name in cases::refused() {
        assert_eq!(cases.iter().filter(|case| case.name == name).count(), 1, "refused.txt lists {name:?}");
    }
}

/// A driver sends its parameters and asks for its results in binary.
#[tokio::test]
async fn bound_parameters_choose_the_same_rows() {
    let twins = set_up(Shape { workers: 2, coordinators: 1, shards: 4, load_first: false }).await;
    let (keys, none, names) = (vec![Some(2_i32), None, Some(5), Some(77)], Vec::<i64>::new(), vec!["todo", "done"]);
    let statements: &[(&str, &[&(dyn ToSql + Sync)])] = &[
        ("SELECT name FROM tenants WHERE tenant_id = $1", &[&3_i64]),
        ("SELECT name FROM tenants WHERE tenant_id = $1", &[&None::<i64>]),
        ("SELECT name FROM tenants WHERE tenant_id = $1::int2", &[&4_i16]),
        ("SELECT name FROM tenants WHERE tenant_id = $1::float8", &[&4.0_f64]),
        ("SELECT name FROM tenants WHERE tenant_id = $1::text::int + $2", &[&"5", &1_i32]),
        ("SELECT name FROM tenants WHERE tenant_id = ANY ($1::int[]) ORDER BY 1", &[&keys]),
        ("SELECT count(*), max(name) FROM tenants WHERE tenant_id = ANY ($1)", &[&none]),
        (
            "SELECT state, ARRAY[state], count(*) FROM tasks WHERE state::text = ANY ($1) GROUP BY 1 ORDER BY 1",
            &[&names],
        ),
        (
            "SELECT t, ARRAY[progress] FROM tasks t ORDER BY cost, tenant_id, task_id LIMIT $1 OFFSET $2",
            &[&3_i64, &9_i64],
        ),
        ("SELECT n, y FROM tenants n JOIN payments y USING (tenant_id) WHERE payment_id < $1 ORDER BY 2", &[&9_i32]),
        ("SELECT t FROM tasks t WHERE priority = $2 ORDER BY score, 1 LIMIT $1 FOR UPDATE", &[&2_i64, &1_i16]),
        ("INSERT INTO usage_daily SELECT k, 'epoch' FROM unnest($1::int[]) k WHERE k > 0 RETURNING *", &[&keys]),
        ("UPDATE tasks SET tenant_id = $1 WHERE tenant_id = $2 AND task_id = 1 RETURNING tasks", &[&12_i64, &3_i64]),
        (
            "WITH d AS (DELETE FROM tasks WHERE task_id = $1 RETURNING state, tags) SELECT * FROM d ORDER BY 1, 2",
            &[&2_i32],
        ),
    ];
    let mut clients = [driver(twins.cluster.url()).await, driver(twins.oracle.url()).await];
    for (sql, parameters) in statements {
        let mut answers = Vec::new();
        for client in &mut clients {
            let statement = client.prepare(sql).await.unwrap();
            // PostgreSQL plans a statement anew for its first five runs only.
            for _ in 0..7 {
                let transaction = client.transaction().await.unwrap();
                let rows = transaction.query(&statement, parameters).await.unwrap_or_else(|it| panic!("{sql}\n{it:?}"));
                let values = rows.iter().flat_map(|row| (0..row.len()).map(|column| row.get(column)));
                answers.push(values.collect::<Vec<Option<Binary>>>());
            }
        }
        assert!(answers.iter().all(|answer| *answer == answers[0]), "{sql}\n{answers:?}");
    }
}

/// A value as it was sent, with the names of the types inside it in place of their numbers, which differ.
#[derive(Debug, PartialEq)]
enum Binary {
    Plain(Vec<u8>),
    Nested(Vec<(String, Option<Binary>)>),
}

impl FromSql<'_> for Binary {
    fn from_sql(own: &Type, mut raw: &[u8]) -> Result<Self, Box<dyn std::error::Error + Sync + Send>> {
        let take = |raw: &mut &[u8], inner: &Type| {
            let value = usize::try_from(raw.get_i32()).ok().and_then(|length| raw.split_off(..length));
            (inner.name().to_owned(), value.map(|value| Binary::from_sql(inner, value).unwrap()))
        };
        Ok(match own.kind() {
            Kind::Composite(fields) => {
                assert_eq!(raw.get_u32() as usize, fields.len());
                let field = |field: &Field| {
                    assert_eq!(raw.get_u32(), field.type_().oid());
                    take(&mut raw, field.type_())
                };
                Binary::Nested(fields.iter().map(field).collect())
            }
            Kind::Array(element) => {
                let (dimensions, _has_nulls) = (raw.get_u32(), raw.get_u32());
                assert_eq!(raw.get_u32(), element.oid());
                raw.advance(8 * dimensions as usize);
                Binary::Nested(std::iter::from_fn(|| (!raw.is_empty()).then(|| take(&mut raw, element))).collect())
            }
            _ => Binary::Plain(raw.to_vec()),
        })
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

async fn check(shape: Shape) {
    let filter = std::env::var("HOWDAH_CASE").unwrap_or_default();
    let chosen: Vec<_> = cases::all().into_iter().filter(|case| case.name.contains(&filter)).collect();
    assert!(!chosen.is_empty(), "no case's name contains {filter:?}");
    let refused = cases::refused();
    let mut twins = set_up(shape).await;
    let mut failures = Vec::new();

    for (index, case) in chosen.iter().enumerate() {
        // Two shapes have an even number of shards and two an odd one, so each case meets each protocol twice.
        let protocol = [Protocol::Simple, Protocol::Extended][(index + shape.shards as usize) % 2];
        let urls = twins.cluster.coordinator_urls();
        let mut both = Comparison::open(&urls[index % urls.len()], twins.oracle.url(), protocol).await;
        both.execute(&format!("SET citus.shard_count = {}", shape.shards)).await;
        let outcome = case.run(both).await;
        if outcome.is_err() && case.autocommit {
            // The two sides may now hold different data.
            twins = set_up(shape).await;
        }
        let complaint = match (outcome, refused.contains(&case.name)) {
            (Ok(()), false) => continue,
            (Ok(()), true) => "matches now: take it out of refused.txt".to_owned(),
            (Err(difference), true) if difference.refused => continue,
            (Err(difference), false) if difference.refused => {
                format!("is refused, but not in refused.txt\n{difference}")
            }
            (Err(difference), _) => format!("gets a wrong answer\n{difference}"),
        };
        failures.push(format!("== {} ({protocol:?}) {complaint}", case.name));
    }
    assert!(failures.is_empty(), "{} of {} cases failed\n\n{}\n", failures.len(), chosen.len(), failures.join("\n\n"));
}

async fn set_up(shape: Shape) -> Twins {
    let options = ClusterOptions { workers: shape.workers, coordinators: shape.coordinators, ..Default::default() };
    let twins = Twins::start_with(options).await;
    let mut both = twins.connect().await;
    both.execute(&format!("SET citus.shard_count = {}", shape.shards)).await;
    let steps = if shape.load_first { ["load.sql", "distribute.sql"] } else { ["distribute.sql", "load.sql"] };
    for file in ["schema.sql"].into_iter().chain(steps) {
        both.execute(&cases::read(file)).await;
    }
    twins
}
