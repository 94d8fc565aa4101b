//! Times a script that moves shards, once on each system that has any, perhaps while pgbench runs.

use crate::pgbench::{Load, Sample};
use crate::report::{show, table};
use crate::system::System;
use crate::workload::Query;
use std::cell::Cell;
use std::fmt;
use std::time::Instant;

const HEADINGS: [&str; 7] = ["Move", "System", "Seconds", "Clients", "Per second", "Longest ms", "Failed"];

#[derive(Default)]
pub struct Moves(Vec<Vec<String>>);

impl Moves {
    pub async fn measure(
        &mut self,
        script: &Query,
        load: Option<&Load<'_>>,
        system: &System<'_>,
    ) -> anyhow::Result<()> {
        // Otherwise the longest transaction is one that waits for its connection and its first plan.
        if let Some(load) = load {
            load.run_on(system).await?;
        }
        let is_done = Cell::new(false);
        let moving = async {
            let started = Instant::now();
            let outcome = system.run(&script.sql).await;
            is_done.set(true);
            outcome.map(|_| started.elapsed())
        };
        // pgbench cannot be told to stop, so one run follows another.
        let clients = async {
            let mut samples = Vec::new();
            while let Some(load) = load.filter(|_| !is_done.get()) {
                samples.push(load.run_on(system).await?);
            }
            anyhow::Ok(samples)
        };
        let (time, samples) = tokio::try_join!(moving, clients)?;
        let figures = |figure: fn(&Sample) -> f64| samples.iter().map(figure);
        let row = vec![
            script.name.clone(),
            system.name.to_owned(),
            format!("{:.1}", time.as_secs_f64()),
            load.map_or(0, |load| load.clients).to_string(),
            show(load.map(|_| figures(|it| it.per_second).sum::<f64>() / samples.len() as f64), 0),
            show(figures(|it| it.longest_milliseconds).reduce(f64::max), 0),
            samples.iter().map(|sample| sample.failed).sum::<u64>().to_string(),
        ];
        eprintln!("{}", row.join("  "));
        self.0.push(row);
        Ok(())
    }
}

impl fmt::Display for Moves {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() { Ok(()) } else { writeln!(formatter, "\n{}", table(&HEADINGS, &self.0, 2)) }
    }
}
