//! Random statements over small tables of every kind, against one PostgreSQL, with each strategy forced in turn.
//!
//! `HOWDAH_SEEDS=n` tries more than the first few hundred, and `HOWDAH_SEED` says which is the first.

mod generator;

use crate::joins::STRATEGIES;
use howdah_integration_tests::{Comparison, Protocol, Twins, number_from_environment, url_of_database};

const SEEDS: u64 = 600;
/// Each has a database of its own, so that their writes do not meet.
const SESSIONS: u64 = 2;

const TABLES: &str = "
    SET citus.shard_count = 3; SET howdah.max_shard_size = '8kB';
    CREATE TABLE a (k int, v int); CREATE TABLE b (k bigint, v int); CREATE TABLE elsewhere (k int, v int);
    CREATE TABLE copied (k int, v int); CREATE TABLE whole (k int, v int);
    CREATE TABLE ranged (k int, v int); CREATE TABLE beside (k bigint, v int); CREATE TABLE appended (k int, v int);
    SELECT create_distributed_table('a', 'k'), create_distributed_table('b', 'k', colocate_with => 'a'),
           create_distributed_table('elsewhere', 'k', shard_count => 2), create_reference_table('copied'),
           create_distributed_table('ranged', 'k', 'range', split_points => '{2,4}'),
           create_distributed_table('beside', 'k', 'range', split_points => '{2,4}'),
           create_distributed_table('appended', 'k', 'append');
    INSERT INTO a VALUES (1, 1), (1, 2), (2, 1), (3, NULL), (4, 3), (6, 2), (NULL, 1), (NULL, NULL);
    INSERT INTO b VALUES (1, 2), (2, 2), (2, 3), (3, 1), (5, NULL), (6, 6), (NULL, 4);
    INSERT INTO ranged VALUES (1, 4), (2, 2), (3, 1), (3, 3), (4, NULL), (6, 5), (NULL, 2);
    INSERT INTO beside VALUES (1, 1), (2, NULL), (2, 6), (4, 4), (5, 3), (NULL, NULL);
    INSERT INTO appended VALUES (1, 2), (2, 2), (1, 1), (2, 1);
    INSERT INTO appended VALUES (2, 5), (3, NULL), (4, 4);
    INSERT INTO appended VALUES (6, 1), (NULL, 3), (4, 1);
    INSERT INTO elsewhere VALUES (1, 3), (2, NULL), (4, 1), (5, 2), (NULL, 2);
    INSERT INTO copied VALUES (1, 1), (2, 3), (3, 3), (7, 2), (NULL, 5);
    INSERT INTO whole VALUES (1, 2), (4, 4), (8, NULL);
    RESET howdah.max_shard_size; ANALYZE";

fn contents() -> String {
    generator::WRITTEN.map(|table| format!("SELECT '{table}', * FROM {table}")).join(" UNION ALL ")
}

/// Returns how many statements had an answer, and the differences.
async fn try_seeds(mut both: Comparison, seeds: impl Iterator<Item = u64>) -> (u64, Vec<String>) {
    both.execute(TABLES).await;
    assert_eq!(crate::layouts::shard_count(&mut both.howdah, "appended").await, 3);
    let (mut answered, mut failures, mut chosen) = (0, Vec::new(), "");
    for seed in seeds {
        let strategy = STRATEGIES[(seed / 50) as usize % STRATEGIES.len()];
        if std::mem::replace(&mut chosen, strategy) != strategy {
            both.execute(&format!("SET howdah.join_strategy = {strategy}")).await;
        }
        let sql = generator::statement(seed);
        let writes = ["INSERT", "UPDATE", "DELETE", "MERGE"].iter().any(|verb| sql.contains(verb));
        if writes {
            both.execute("BEGIN").await;
        }
        let outcome = match both.compare(&sql).await {
            Ok(answer) if answer.error.is_none() && writes => both.compare(&contents()).await,
            outcome => outcome,
        };
        match outcome {
            Ok(answer) => answered += u64::from(answer.error.is_none()),
            Err(difference) if difference.refused && writes => {}
            Err(difference) => {
                failures.push(format!("== seed {seed}, under {strategy}\n{sql}\n{}", difference.explanation));
                eprintln!("seed {seed} differs");
            }
        }
        if writes {
            both.execute("ROLLBACK").await;
        }
    }
    (answered, failures)
}

#[tokio::test]
async fn random_statements_get_postgres_answers() {
    let (first, count) = (number_from_environment("HOWDAH_SEED", 0), number_from_environment("HOWDAH_SEEDS", SEEDS));
    let twins = Twins::start().await;
    let mut sessions = Vec::new();
    for session in 0..SESSIONS {
        let name = format!("generated_{session}");
        twins.connect().await.execute(&format!("CREATE DATABASE {name}")).await;
        let [ours, theirs] = [twins.cluster.url(), twins.oracle.url()].map(|url| url_of_database(url, &name));
        let both = Comparison::open(&ours, &theirs, [Protocol::Simple, Protocol::Extended][session as usize % 2]).await;
        sessions.push(try_seeds(both, (first..first + count).filter(move |seed| seed % SESSIONS == session)));
    }
    let (answered, failures): (Vec<_>, Vec<_>) = futures::future::join_all(sessions).await.into_iter().unzip();
    let (answered, failures) = (answered.iter().sum::<u64>(), failures.concat());
    assert!(failures.is_empty(), "{} of {count} statements differ\n\n{}\n", failures.len(), failures.join("\n\n"));
    assert!(answered * 100 >= count * 95, "only {answered} of {count} statements had an answer");
    eprintln!("{answered} of {count} statements had an answer, and none differed");
}
