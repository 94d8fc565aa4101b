//! Times single queries, and checks their answers against one PostgreSQL's.

use crate::report::{median, show, table};
use crate::system::{HOWDAH, PEER, POSTGRES, System};
use crate::workload::Query;
use howdah_integration_tests::{Answer, Connection, PATIENCE, Protocol, is_ordered};
use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

const HEADINGS: [&str; 6] = ["Step", "Howdah ms", "peer ms", "PostgreSQL ms", "× peer", "× PostgreSQL"];
const TIMED_OUT: &str = "57014";

/// Milliseconds, or a word for why there are none and its explanation.
type Outcome = Result<f64, (&'static str, String)>;

/// One step on each system.
struct Row {
    name: String,
    outcomes: BTreeMap<&'static str, Outcome>,
}

impl Row {
    fn speed_against(&self, other: &str) -> Option<f64> {
        let time = |system| self.outcomes.get(system)?.as_ref().ok();
        Some(time(other)? / time(HOWDAH)?)
    }

    fn cells(&self) -> Vec<String> {
        let times = [HOWDAH, PEER, POSTGRES].map(|system| match self.outcomes.get(system) {
            Some(Err((word, _))) => (*word).to_owned(),
            outcome => show(outcome.and_then(|it| it.clone().ok()), 1),
        });
        let ratios = [PEER, POSTGRES].map(|other| show(self.speed_against(other), 2));
        [self.name.clone()].into_iter().chain(times).chain(ratios).collect()
    }
}

/// Of one workload.
#[derive(Default)]
pub struct Timings {
    preparation: Vec<Row>,
    queries: Vec<Row>,
    pub daemon_memory: Option<u64>,
}

impl Timings {
    pub fn add_preparation(&mut self, name: String, system: &'static str, time: Duration) {
        let position = self.preparation.iter().position(|row| row.name == name).unwrap_or_else(|| {
            self.preparation.push(Row { name, outcomes: BTreeMap::new() });
            self.preparation.len() - 1
        });
        self.preparation[position].outcomes.insert(system, Ok(milliseconds(time)));
    }

    /// The first run on each system is not measured. One that fails is not tried again.
    pub async fn measure(&mut self, query: &Query, systems: &[System<'_>], rounds: u32, timeout: Duration) {
        let mut runs = Vec::new();
        for system in systems {
            runs.push(Runs { system: system.name, session: connect(system, timeout).await, times: Vec::new() });
        }
        // PostgreSQL's own answer comes first.
        runs.sort_by_key(|run| run.system != POSTGRES);
        let mut expected = None;
        for round in 0..=rounds {
            for run in &mut runs {
                run.repeat(&query.sql, &mut expected, round > 0).await;
            }
            runs.rotate_left(1);
        }
        let row = Row { name: query.name.clone(), outcomes: runs.into_iter().map(Runs::finish).collect() };
        eprintln!("{}", row.cells().join("  "));
        self.queries.push(row);
    }

    /// What went wrong on these systems.
    pub fn failures(&self, systems: &[&str]) -> Vec<String> {
        let outcomes = self.queries.iter().flat_map(|row| row.outcomes.iter().map(move |outcome| (&row.name, outcome)));
        let failure = |(name, (system, outcome)): (_, (&&str, &Outcome))| {
            let (_, why) = outcome.as_ref().err().filter(|_| systems.contains(system))?;
            Some(format!("{name} on {system}: {why}"))
        };
        outcomes.filter_map(failure).collect()
    }
}

impl fmt::Display for Timings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows: Vec<_> = self.preparation.iter().chain(&self.queries).map(Row::cells).collect();
        writeln!(formatter, "{}", table(&HEADINGS, &rows, 1))?;
        let right = self.queries.len() - self.failures(&[HOWDAH]).len();
        writeln!(formatter, "Howdah gave PostgreSQL's answer to {right} of {} queries", self.queries.len())?;
        for other in [PEER, POSTGRES] {
            let ratios: Vec<_> = self.queries.iter().filter_map(|row| row.speed_against(other)).collect();
            if let Some(least) = ratios.iter().copied().reduce(f64::min) {
                let (count, logarithms) = (ratios.len(), ratios.iter().map(|ratio| ratio.ln()).sum::<f64>());
                let mean = (logarithms / count as f64).exp();
                writeln!(formatter, "× {other}: geometric mean {mean:.2}, least {least:.2}, over {count} queries")?;
            }
        }
        if let Some(bytes) = self.daemon_memory {
            writeln!(formatter, "Howdah's daemons have used at most {} MiB, without PostgreSQL", bytes >> 20)?;
        }
        self.failures(&[PEER]).iter().try_for_each(|failure| writeln!(formatter, "{failure}"))
    }
}

struct Runs {
    system: &'static str,
    session: Result<Connection, (&'static str, String)>,
    times: Vec<f64>,
}

impl Runs {
    async fn repeat(&mut self, sql: &str, expected: &mut Option<Answer>, is_measured: bool) {
        let Ok(connection) = &mut self.session else { return };
        let started = Instant::now();
        let reply = connection.ask(sql, Protocol::Simple).await;
        self.times.extend(is_measured.then(|| milliseconds(started.elapsed())));
        let failure = match reply {
            Err(error) => ("error", format!("{error:#}")),
            Ok(Answer { error: Some(error), .. }) => {
                (if error.code == TIMED_OUT { "timeout" } else { "error" }, error.to_string())
            }
            Ok(answer) if self.system == POSTGRES => return *expected = Some(answer),
            Ok(answer) => match expected.as_ref().map(|it| answer.difference_from(it, is_ordered(sql))) {
                Some(None) => return,
                Some(Some(difference)) => ("wrong", difference),
                None => ("unchecked", "PostgreSQL gave no answer to compare with".to_owned()),
            },
        };
        self.session = Err(failure);
    }

    fn finish(mut self) -> (&'static str, Outcome) {
        self.times.sort_by(f64::total_cmp);
        (self.system, self.session.map(|_| median(&self.times).unwrap_or(f64::NAN)))
    }
}

async fn connect(system: &System<'_>, timeout: Duration) -> Result<Connection, (&'static str, String)> {
    let opened = async {
        let mut connection = Connection::open(&system.url).await?;
        connection.patience = timeout + PATIENCE;
        connection.try_execute(&format!("SET statement_timeout = {}", timeout.as_millis())).await?;
        if system.name == PEER {
            // Without it Citus refuses the joins that are not co-located.
            connection.try_execute("SET citus.enable_repartition_joins = on").await?;
        }
        anyhow::Ok(connection)
    };
    opened.await.map_err(|error| ("error", format!("{error:#}")))
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}
