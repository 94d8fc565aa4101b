//! What `EXPLAIN` prints, as text or as JSON.

use howdah_planner::plan::{Input, Sql};
use serde::Serialize;
use serde_json::Value;

#[derive(Serialize)]
pub struct Report<'a> {
    #[serde(rename = "Plan")]
    pub plan: Node<'a>,
    #[serde(rename = "Execution Time", skip_serializing_if = "Option::is_none")]
    pub milliseconds: Option<f64>,
}

#[derive(Default, Serialize)]
pub struct Node<'a> {
    #[serde(rename = "Node Type")]
    pub kind: &'static str,
    #[serde(flatten)]
    pub details: Details,
    /// PostgreSQL's own, in the report's format.
    #[serde(rename = "Task Plan", skip_serializing_if = "Option::is_none")]
    pub task_plan: Option<Value>,
    #[serde(rename = "Plans", skip_serializing_if = "Vec::is_empty")]
    pub inputs: Vec<Node<'a>>,
    /// The measurements are found by these.
    #[serde(skip)]
    pub sql: Option<&'a Sql>,
    #[serde(skip)]
    pub input: Option<&'a Input>,
}

/// Names and values, in the order in which they are shown.
#[derive(Default)]
pub struct Details(Vec<(&'static str, Value)>);

impl Details {
    pub fn add(&mut self, name: &'static str, value: impl Into<Value>) {
        self.0.push((name, value.into()));
    }
}

impl Serialize for Details {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}

pub fn milliseconds(time: std::time::Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}

impl Node<'_> {
    fn write(&self, indent: usize, lines: &mut Vec<String>) {
        let (arrow, inner) = if indent == 0 { ("", 2) } else { ("->  ", indent + 6) };
        lines.push(format!("{:indent$}{arrow}{}", "", self.kind));
        let details = self.details.0.iter().map(|(name, value)| match value {
            Value::String(text) => format!("{name}: {text}"),
            _ if name.ends_with("Time") => format!("{name}: {value} ms"),
            _ => format!("{name}: {value}"),
        });
        let task_plan = self.task_plan.iter().filter_map(Value::as_str);
        let task_plan = task_plan.flat_map(|plan| ["Task Plan:".into()].into_iter().chain(plan.lines().map(indented)));
        lines.extend(details.chain(task_plan).map(|line| format!("{:inner$}{line}", "")));
        self.inputs.iter().for_each(|input| input.write(inner, lines));
    }
}

fn indented(line: &str) -> String {
    format!("  {line}")
}

impl Report<'_> {
    pub fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        self.plan.write(0, &mut lines);
        lines.extend(self.milliseconds.map(|time| format!("Execution Time: {time:.3} ms")));
        lines
    }
}
