//! `EXPLAIN`: each distributed step with its task count and SQL, and PostgreSQL's plan for one of its tasks.

mod outline;
mod report;

use super::Session;
use super::control::{is_on, options};
use super::dispatch::{Manner, Portal};
use super::prepare::{Body, Query};
use crate::executor::{Formats, Origin, Usage};
use bytes::BufMut;
use howdah_common::error::{SqlError, SqlResult};
use howdah_common::frame::{self, backend};
use howdah_planner::Statement;
use howdah_planner::indexed::Indexed;
use outline::Outliner;
use pg_query::NodeEnum;
use pg_query::protobuf::ExplainStmt;
use report::{Report, milliseconds};
use serde_json::Value;
use std::time::Instant;

/// The options that PostgreSQL is given for a task's plan, and whether each needs `ANALYZE`.
const PASSED_ON: [(&str, bool); 6] =
    [("costs", false), ("verbose", false), ("settings", false), ("buffers", true), ("timing", true), ("wal", true)];

struct TaskOptions {
    is_json: bool,
    analyses: bool,
    passed_on: Vec<(String, bool)>,
}

impl TaskOptions {
    fn of(explain: &ExplainStmt) -> SqlResult<Self> {
        let option =
            |wanted| options(&explain.options).filter(|&(name, _)| name == wanted).last().map(|(_, value)| value);
        let flag = |name| option(name).map(|value| is_on(value.as_deref()));
        let is_json = match option("format").flatten().as_deref() {
            None | Some("text") => false,
            Some("json") => true,
            Some(_) => {
                let what = "a distributed plan cannot be shown in this format";
                return Err(SqlError::unsupported(what, "Use FORMAT TEXT or JSON."));
            }
        };
        let given = |(name, needs_analyze)| Some((format!(", {name} {}", flag(name)?), needs_analyze));
        let passed_on = PASSED_ON.into_iter().filter_map(given).collect();
        Ok(TaskOptions { is_json, analyses: flag("analyze") == Some(true), passed_on })
    }

    fn prefix(&self, analyses: bool) -> String {
        let passed_on = self.passed_on.iter().filter(|(_, needs_analyze)| analyses || !needs_analyze);
        let passed_on: String = passed_on.map(|(text, _)| text.as_str()).collect();
        format!("EXPLAIN (FORMAT {}, ANALYZE {analyses}{passed_on}) ", if self.is_json { "JSON" } else { "TEXT" })
    }

    fn task_plan(&self, lines: &[String]) -> Option<Value> {
        let text = lines.join("\n");
        if self.is_json { serde_json::from_str::<Vec<Value>>(&text).ok()?.pop() } else { Some(text.into()) }
    }
}

impl Session {
    pub(super) async fn explain(
        &mut self,
        explain: &ExplainStmt,
        statement: &Statement,
        portal: &Portal,
        manner: Manner,
    ) -> SqlResult<String> {
        let inner = match statement.inner() {
            Some(inner) if matches!(inner.node, NodeEnum::ExecuteStmt(_)) => {
                self.bind_named(&inner, Formats::default()).await?
            }
            Some(inner) if inner.is_query() => {
                let prepared = self.prepare_inner(statement, &portal.prepared.parameter_types).await?;
                if matches!(&prepared.body, Body::Query(query) if query.plan.is_plain && query.plan.effects.reference_targets.is_empty())
                {
                    return self.relay_home(Origin::Client, portal, manner).await;
                }
                Portal::new(prepared, portal.parameters.clone(), Formats::default())
            }
            // The guards refuse it if it reads a distributed table or creates one.
            _ => return self.relay_home(Origin::Client, portal, manner).await,
        };
        let Body::Query(query) = &inner.prepared.body else {
            return Err(SqlError::unsupported("only a query can be explained", "Run the statement by itself."));
        };
        let lines = self.report(query, &inner, &TaskOptions::of(explain)?).await?;
        let unsent = &mut self.executor.client().unsent;
        if let Some(columns) = portal.prepared.columns.as_ref().filter(|_| manner.describes) {
            columns.encode(&portal.formats, unsent);
        }
        for line in lines {
            frame::write(unsent, backend::DATA_ROW, |body| {
                body.put_u16(1);
                frame::put_value(body, Some(line.as_bytes()));
            });
        }
        Ok("EXPLAIN".into())
    }

    async fn report(&mut self, query: &Query, portal: &Portal, options: &TaskOptions) -> SqlResult<Vec<String>> {
        let (mut run, routed) = self.begin_query(query, portal, options.analyses).await?;
        let (executor, run) = (&mut self.executor, &mut run);
        let (mut looked_up, mut global_index) = (None, None);
        if let Some(Indexed::LookUp(look_up)) = query.plan.indexed.as_deref() {
            looked_up = executor.preview_look_up(look_up, &query.plan, run).await?;
            global_index = Some(look_up.name.clone());
        }
        let plan = Outliner::new(executor, run, options).outline_last(looked_up.as_ref().unwrap_or(&routed)).await?;
        run.bound = None;
        let mut report = Report { plan, milliseconds: None };
        global_index.into_iter().for_each(|name| report.plan.details.add("Global Index", name));
        if options.analyses {
            let started = Instant::now();
            executor.trace = Some(Box::default());
            let count = match executor.run_indexed(&query.plan, run, &portal.formats, false).await? {
                Some(held) => held.count,
                None => {
                    let mut rows = executor.start_step(routed, run, &portal.formats, Usage::Relay).await?;
                    while executor.next_rows(&mut rows).await?.is_some() {}
                    rows.count()
                }
            };
            report.milliseconds = Some(milliseconds(started.elapsed()));
            report.plan.details.add("Actual Rows", count);
            let trace = executor.trace.take().unwrap_or_default();
            Outliner::new(executor, run, options).annotate(&mut report.plan, &trace).await?;
        }
        self.end_query(query, portal).await?;
        Ok(if options.is_json { serde_json::to_string_pretty(&[report]).into_iter().collect() } else { report.lines() })
    }
}
