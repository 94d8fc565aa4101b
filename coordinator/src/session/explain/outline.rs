//! Turns a routed plan into the nodes of a report.

use super::TaskOptions;
use super::report::{Node, milliseconds};
use crate::executor::{Execution, Executor, Placed, Routed, Staged, Trace};
use howdah_common::error::SqlResult;
use howdah_planner::plan::{Access, Command, Delivery, Input, Step};

pub struct Outliner<'e, 'r, 'x> {
    executor: &'e mut Executor,
    run: &'r mut Execution<'x>,
    options: &'e TaskOptions,
    is_spread: bool,
    /// The next step would leave out sealed shards.
    may_skip: bool,
}

impl<'e, 'r, 'x> Outliner<'e, 'r, 'x> {
    pub fn new(executor: &'e mut Executor, run: &'r mut Execution<'x>, options: &'e TaskOptions) -> Self {
        Outliner { executor, run, options, is_spread: false, may_skip: true }
    }

    /// For the step whose rows the client gets.
    pub async fn outline_last<'a>(&mut self, routed: &Routed<'a>) -> SqlResult<Node<'a>> {
        if let Routed::Spread { step, .. } = routed {
            self.is_spread = true;
            let routed = self.executor.route(step, Command::Select, self.run).await?;
            return Box::pin(self.outline_last(&routed)).await;
        }
        let Routed::Fragment(placed) = routed else { return self.outline(routed).await };
        let Some(merger) = self.executor.merger(placed, self.run).await? else { return self.outline(routed).await };
        let mut node = Node { kind: "Merge streams", ..Node::default() };
        node.details.add("Query", one_line(&placed.sql.to_string()));
        node.inputs.push(self.outline(&Routed::Fragment(merger.source)).await?);
        Ok(node)
    }

    async fn outline<'a>(&mut self, routed: &Routed<'a>) -> SqlResult<Node<'a>> {
        let fewer = match routed {
            Routed::Fragment(placed) if self.may_skip && placed.access == Access::Read => {
                self.executor.without_sealed(placed, self.run).await?.map(Routed::Fragment)
            }
            _ => None,
        };
        let routed = fewer.as_ref().unwrap_or(routed);
        let (kind, query) = match routed {
            Routed::Rows { head, tail, .. } => ("Insert into shards", format!("{head}…{tail}")),
            Routed::Fragment(placed) => (kind_of(placed), placed.sql.to_string()),
            Routed::Kept(stage) => ("Read kept rows", format!("those of stage {}", stage.number)),
            Routed::Spread { step, .. } => {
                self.is_spread = true;
                return self.outline_step(step).await;
            }
            Routed::Retained(retained, _) => return self.outline_step(&retained.step).await,
            Routed::Staged(staged) => return self.outline_stages(staged).await,
        };
        let mut node = Node { kind, ..Node::default() };
        node.details.add("Task Count", routed.task_count());
        node.details.add("Query", one_line(&query));
        let Routed::Fragment(placed) = routed else { return Ok(node) };
        node.sql = Some(placed.sql);
        if !placed.skipped.is_empty() {
            node.details.add("Shards Skipped", placed.skipped.values().sum::<usize>());
            let reasons: Vec<_> = placed.skipped.iter().map(|(reason, count)| format!("{count} by {reason}")).collect();
            node.details.add("Skipped", reasons.join(", "));
        }
        for input in placed.inputs {
            // Inputs that share a snapshot by sharing a statement cannot be run again one by one.
            self.may_skip = self.is_spread || placed.inputs.len() == 1;
            node.inputs.push(self.outline_input(input, delivery_of(input, placed)).await?);
        }
        if placed.inputs.is_empty() && !self.options.analyses {
            let lines = self.executor.explain_one_task(placed, self.run, &self.options.prefix(false)).await?;
            node.task_plan = self.options.task_plan(&lines);
        }
        Ok(node)
    }

    async fn outline_step<'a>(&mut self, step: &'a Step) -> SqlResult<Node<'a>> {
        let routed = self.executor.route(step, Command::Select, self.run).await?;
        Box::pin(self.outline(&routed)).await
    }

    async fn outline_input<'a>(&mut self, input: &'a Input, delivery: &str) -> SqlResult<Node<'a>> {
        let mut node = Node { input: Some(input), ..self.outline_step(&input.source).await? };
        node.details.add("Delivery", delivery);
        Ok(node)
    }

    /// The node counts the tasks of all its steps.
    async fn outline_stages<'a>(&mut self, staged: &Staged<'a>) -> SqlResult<Node<'a>> {
        let steps = staged
            .stages
            .iter()
            .flat_map(|stage| stage.work.steps().into_iter().map(|step| (Some(stage.number), step)));
        let steps: Vec<_> = steps.chain([(None, staged.last)]).collect();
        let (mut node, mut tasks) = (Node { kind: "Run in stages", ..Node::default() }, 0);
        for (stage, step) in steps {
            let routed = self.executor.route(step, Command::Select, self.run).await?;
            tasks += routed.task_count();
            self.may_skip = true;
            let mut inner = Box::pin(self.outline(&routed)).await?;
            stage.into_iter().for_each(|number| inner.details.add("Stage", number));
            node.inputs.push(inner);
        }
        node.details.add("Task Count", tasks);
        Ok(node)
    }

    /// Adds what was measured. The slowest task of a read runs once more, because its rows left no room for its plan.
    pub async fn annotate(&mut self, node: &mut Node<'_>, trace: &Trace) -> SqlResult<()> {
        if let Some(moved) = node.input.and_then(|input| trace.moved(input)) {
            node.details.add("Rows Moved", moved.rows);
            node.details.add("Bytes Moved", moved.bytes);
            node.details.add("Bytes Sent Directly", moved.direct_bytes);
        }
        if let Some(task) = node.sql.and_then(|sql| trace.slowest(sql)) {
            let catalog = self.executor.planned_catalog();
            node.details.add("Slowest Worker", catalog.groups.get(&task.group).map(|group| group.name.clone()));
            node.details.add("Slowest Time", milliseconds(task.time));
            let lines = self.executor.explain_traced(task, &self.options.prefix(task.is_repeatable)).await?;
            node.task_plan = self.options.task_plan(&lines);
        }
        for input in &mut node.inputs {
            Box::pin(self.annotate(input, trace)).await?;
        }
        Ok(())
    }
}

fn one_line(sql: &str) -> String {
    sql.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn kind_of(placed: &Placed) -> &'static str {
    match (placed.places[0].shards.is_empty(), placed.inputs.is_empty()) {
        (false, _) => "Run on shards",
        (true, _) if placed.places.len() > 1 => "Run on every worker",
        (true, true) => "Run on one worker",
        (true, false) => "Gather",
    }
}

fn delivery_of(input: &Input, reader: &Placed) -> &'static str {
    match input.delivery {
        Delivery::Whole => "to every task",
        Delivery::Partitioned if reader.places[0].shards.is_empty() => "by hash",
        Delivery::ByHash | Delivery::Partitioned => "by the hash of the shard key",
    }
}
