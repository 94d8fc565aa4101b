//! `EXPLAIN`: each distributed step with its task count and SQL, and PostgreSQL's plan for one of its tasks.

use super::Session;
use super::control::{is_on, options};
use super::dispatch::{Manner, Portal};
use super::prepare::Body;
use crate::executor::{Execution, Formats, Origin, Placed, Routed, Staged, Usage};
use bytes::BufMut;
use howdah_common::error::{SqlError, SqlResult};
use howdah_common::frame::{self, backend};
use howdah_planner::Statement;
use howdah_planner::indexed::Indexed;
use howdah_planner::plan::{Command, Delivery, Input, StageWork};
use pg_query::NodeEnum;
use pg_query::protobuf::ExplainStmt;
use serde::Serialize;
use std::time::Instant;

#[derive(Serialize)]
struct Node {
    #[serde(rename = "Node Type")]
    kind: &'static str,
    #[serde(rename = "Task Count")]
    task_count: usize,
    #[serde(rename = "Query", skip_serializing_if = "String::is_empty")]
    query: String,
    #[serde(rename = "Global Index", skip_serializing_if = "Option::is_none")]
    global_index: Option<String>,
    #[serde(rename = "Stage", skip_serializing_if = "Option::is_none")]
    stage: Option<usize>,
    #[serde(rename = "Delivery", skip_serializing_if = "Option::is_none")]
    delivery: Option<&'static str>,
    #[serde(rename = "Task Plan", skip_serializing_if = "Vec::is_empty")]
    task_plan: Vec<String>,
    #[serde(rename = "Plans", skip_serializing_if = "Vec::is_empty")]
    inputs: Vec<Node>,
}

#[derive(Serialize)]
struct Report {
    #[serde(rename = "Plan")]
    plan: Node,
    #[serde(rename = "Actual Rows", skip_serializing_if = "Option::is_none")]
    rows: Option<u64>,
    #[serde(rename = "Execution Time", skip_serializing_if = "Option::is_none")]
    milliseconds: Option<f64>,
}

impl Node {
    fn write(&self, indent: usize, lines: &mut Vec<String>) {
        let (arrow, inner) = if indent == 0 { ("", 2) } else { ("->  ", indent + 6) };
        lines.push(format!("{:indent$}{arrow}{}", "", self.kind));
        let details = [
            self.stage.map(|stage| format!("Stage: {stage}")),
            self.global_index.as_ref().map(|name| format!("Global Index: {name}")),
            Some(format!("Task Count: {}", self.task_count)),
            (!self.query.is_empty()).then(|| format!("Query: {}", self.query)),
            self.delivery.map(|delivery| format!("Delivery: {delivery}")),
        ];
        let details = details.into_iter().flatten();
        let task_plan = self.task_plan.iter().map(|line| format!("  {line}"));
        let heading = (!self.task_plan.is_empty()).then(|| "Task Plan:".to_owned());
        lines.extend(details.chain(heading).chain(task_plan).map(|line| format!("{:inner$}{line}", "")));
        self.inputs.iter().for_each(|input| input.write(inner, lines));
    }
}

impl Report {
    fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        self.plan.write(0, &mut lines);
        lines.extend(self.rows.map(|rows| format!("Actual Rows: {rows}")));
        lines.extend(self.milliseconds.map(|time| format!("Execution Time: {time:.3} ms")));
        lines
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
        let option =
            |wanted| options(&explain.options).filter(|&(name, _)| name == wanted).last().map(|(_, value)| value);
        let format = option("format").flatten().unwrap_or_else(|| "text".into());
        let (Body::Query(query), "text" | "json") = (&inner.prepared.body, format.as_str()) else {
            return Err(SqlError::unsupported(
                "a distributed plan cannot be shown in this format",
                "Use FORMAT TEXT or JSON.",
            ));
        };
        let shows_costs = option("costs").is_none_or(|value| is_on(value.as_deref()));
        let task_prefix = format!("EXPLAIN (COSTS {shows_costs}) ");
        let analyses = option("analyze").is_some_and(|value| is_on(value.as_deref()));

        let (mut run, routed) = self.begin_query(query, &inner, analyses).await?;
        let (mut looked_up, mut global_index) = (None, None);
        if let Some(Indexed::LookUp(look_up)) = query.plan.indexed.as_deref() {
            looked_up = self.executor.preview_look_up(look_up, &query.plan, &mut run).await?;
            global_index = Some(look_up.name.clone());
        }
        let plan = self.outline(looked_up.as_ref().unwrap_or(&routed), &mut run, &task_prefix).await?;
        run.bound = None;
        let mut report = Report { plan: Node { global_index, ..plan }, rows: None, milliseconds: None };
        if analyses {
            let started = Instant::now();
            let count = match self.executor.run_indexed(&query.plan, &mut run, &inner.formats, false).await? {
                Some(held) => held.count,
                None => {
                    let mut rows = self.executor.start_step(routed, &mut run, &inner.formats, Usage::Run).await?;
                    self.executor.drain(&mut rows.flight).await?;
                    rows.count()
                }
            };
            (report.rows, report.milliseconds) = (Some(count), Some(started.elapsed().as_micros() as f64 / 1000.0));
        }
        self.end_query(query, &inner).await?;

        let lines = if format == "json" {
            serde_json::to_string_pretty(&[report]).into_iter().collect()
        } else {
            report.lines()
        };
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

    async fn outline(&mut self, routed: &Routed<'_>, run: &mut Execution<'_>, task_prefix: &str) -> SqlResult<Node> {
        let (kind, query) = match routed {
            Routed::Rows { head, tail, .. } => ("Insert into shards", format!("{head}…{tail}")),
            Routed::Fragment(placed) => (kind_of(placed), placed.sql.to_string()),
            Routed::Staged(_) => ("Run in stages", String::new()),
            Routed::Kept(stage) => ("Read kept rows", format!("those of stage {}", stage.number)),
        };
        let query = query.split_whitespace().collect::<Vec<_>>().join(" ");
        let mut node = Node {
            kind,
            task_count: routed.task_count(),
            query,
            global_index: None,
            stage: None,
            delivery: None,
            task_plan: Vec::new(),
            inputs: Vec::new(),
        };
        if let Routed::Staged(staged) = routed {
            return Box::pin(self.outline_stages(staged, node, run, task_prefix)).await;
        }
        let Routed::Fragment(placed) = routed else { return Ok(node) };
        for input in placed.inputs {
            let source = self.executor.route(&input.source, Command::Select, run).await?;
            let delivery =
                if input.delivery == Delivery::Whole { "to every task" } else { "by the hash of the shard key" };
            node.inputs
                .push(Node { delivery: Some(delivery), ..Box::pin(self.outline(&source, run, task_prefix)).await? });
        }
        if placed.inputs.is_empty() {
            node.task_plan = self.executor.explain_one_task(placed, run, task_prefix).await?;
        }
        Ok(node)
    }

    /// The node counts the tasks of all its steps.
    async fn outline_stages(
        &mut self,
        staged: &Staged<'_>,
        mut node: Node,
        run: &mut Execution<'_>,
        task_prefix: &str,
    ) -> SqlResult<Node> {
        let steps = staged.stages.iter().flat_map(|stage| {
            let steps = match &stage.work {
                StageWork::Read(Input { source: step, .. }) | StageWork::Write { step, .. } => vec![step],
                StageWork::Lock(locking) => vec![&locking.candidates, &locking.lock.source],
            };
            steps.into_iter().map(|step| (Some(stage.number), step))
        });
        let steps: Vec<_> = steps.chain([(None, staged.last)]).collect();
        for (stage, step) in steps {
            let routed = self.executor.route(step, Command::Select, run).await?;
            node.task_count += routed.task_count();
            node.inputs.push(Node { stage, ..self.outline(&routed, run, task_prefix).await? });
        }
        Ok(node)
    }
}

fn kind_of(placed: &Placed) -> &'static str {
    match (placed.places[0].shards.is_empty(), placed.inputs.is_empty()) {
        (false, _) => "Run on shards",
        (true, true) => "Run on one worker",
        (true, false) => "Gather",
    }
}
