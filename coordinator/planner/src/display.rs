//! Shows plans to people, in `EXPLAIN` and in the golden files.

use crate::plan::{Delivery, Fragment, Input, KeyValue, Keys, Part, Sql, Stage, StageWork, Step, Target};
use std::fmt::{Display, Formatter, Result};

/// A shard shows under its table's plain name, and inputs as `{input 1}`.
impl Display for Sql {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let mut after_schema = false;
        for part in &self.0 {
            match part {
                Part::Text(text) => f.write_str(text.strip_prefix('.').filter(|_| after_schema).unwrap_or(text))?,
                Part::ShardSchema(_) => {}
                Part::Parameter(index) => write!(f, "${}", index + 1)?,
                Part::Input(index) => write!(f, "{{input {}}}", index + 1)?,
                Part::EachShard(sql) => write!(f, "{{each shard: {sql}}}")?,
                Part::Quoted(sql) => write!(f, "{{text of: {sql}}}")?,
            }
            after_schema = matches!(part, Part::ShardSchema(_));
        }
        Ok(())
    }
}

impl Display for Keys {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        const SHOWN: usize = 8;
        for (index, value) in self.values.iter().take(SHOWN).enumerate() {
            f.write_str(if index == 0 { "" } else { ", " })?;
            match value {
                KeyValue::Hashed(hash) => write!(f, "hash {hash}")?,
                KeyValue::Parameter(index) => write!(f, "${}", index + 1)?,
                KeyValue::ArrayParameter(index) => write!(f, "each of ${}", index + 1)?,
                KeyValue::Position(_) => f.write_str("the newest rows")?,
                KeyValue::Computed => f.write_str("a computed key")?,
            }
        }
        match self.values.len() {
            0 => f.write_str("no key"),
            count if count > SHOWN => write!(f, " and {} more", count - SHOWN),
            _ => Ok(()),
        }
    }
}

impl Display for Target {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self {
            Target::Home => f.write_str("Home"),
            Target::AnyGroup => f.write_str("Any group"),
            Target::Buckets => f.write_str("Every group"),
            Target::Shards { keys: None, .. } => f.write_str("All shards"),
            Target::Shards { keys: Some(keys), .. } => write!(f, "Shards of {keys}"),
        }
    }
}

/// One line for each step, with its inputs indented below it.
impl Display for Step {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write_step(self, 0, f)
    }
}

fn write_step(step: &Step, indent: usize, f: &mut Formatter<'_>) -> Result {
    let otherwise = match step {
        Step::Run(fragment) => return write_fragment(fragment, indent, f),
        Step::Refuse { what, .. } => return write!(f, "Refuse: {what}"),
        Step::Staged { stages, last } => {
            stages.iter().try_for_each(|stage| write_stage(stage, indent, f))?;
            f.write_str("Then: ")?;
            return write_step(last, indent, f);
        }
        Step::CurrentOf(current) => {
            write!(f, "Shard of cursor {}: {}\n{:indent$}", current.cursor, current.write.sql, "")?;
            write!(f, "Or of its gathered row: {}", current.by_row)?;
            return write_inputs(&current.write.inputs, indent + 2, f);
        }
        Step::Kept(stage) => return write!(f, "Rows of stage {}", stage.number),
        Step::Spread { step, otherwise } => {
            f.write_str("In one snapshot: ")?;
            write_step(step, indent, f)?;
            otherwise
        }
        Step::IfEqual { pairs, step, otherwise } => {
            pairs.iter().try_for_each(|(one, other)| write!(f, "If ${} is ${}: ", one + 1, other + 1))?;
            write_step(step, indent, f)?;
            otherwise
        }
        Step::Retained(retained) => {
            f.write_str("In a retained snapshot: ")?;
            write_step(&retained.step, indent, f)?;
            &retained.otherwise
        }
        Step::IfOneShard { keys, sql, inputs, otherwise, .. } => {
            write!(f, "One shard of {keys}: {sql}")?;
            write_inputs(inputs, indent + 2, f)?;
            otherwise
        }
        Step::InsertRows { keys, head, rows, tail, otherwise, .. } => {
            write!(f, "Rows to the shards of {keys}: {head}{}{tail}", Sql::join(rows.iter().cloned(), ", "))?;
            otherwise
        }
    };
    write!(f, "\n{:indent$}Otherwise: ", "")?;
    write_step(otherwise, indent, f)
}

fn write_stage(stage: &Stage, indent: usize, f: &mut Formatter<'_>) -> Result {
    write!(f, "Stage {}{}: ", stage.number, if stage.is_counted { ", counted" } else { "" })?;
    match &stage.work {
        StageWork::Read(Input { source: step, .. }) | StageWork::Write { step, .. } => write_step(step, indent + 2, f)?,
        StageWork::Lock(locking) => {
            f.write_str("Lock in turn: ")?;
            write_step(&locking.lock.source, indent + 2, f)?;
            write!(f, "\n{:indent$}  Candidates: ", "")?;
            write_step(&locking.candidates, indent + 2, f)?;
        }
    }
    write!(f, "\n{:indent$}", "")
}

fn write_fragment(fragment: &Fragment, indent: usize, f: &mut Formatter<'_>) -> Result {
    write!(f, "{}: {}", fragment.target, fragment.sql)?;
    let indent = indent + 2;
    if fragment.merge.is_some() {
        write!(f, "\n{:indent$}Can stream", "")?;
    }
    if let Some(recheck) = &fragment.recheck {
        write!(f, "\n{:indent$}Recheck: {recheck}", "")?;
    }
    write_inputs(&fragment.inputs, indent, f)
}

fn write_inputs(inputs: &[Input], indent: usize, f: &mut Formatter<'_>) -> Result {
    for (index, input) in inputs.iter().enumerate() {
        let delivery = match input.delivery {
            Delivery::Whole => "",
            Delivery::ByHash => " by hash",
            Delivery::Partitioned => " partitioned",
        };
        let probed = input.probed.map(|column| format!(", indexed by {}", input.columns[column])).unwrap_or_default();
        write!(f, "\n{:indent$}Input {} ({}){delivery}{probed}: ", "", index + 1, input.columns.join(", "))?;
        write_step(&input.source, indent, f)?;
    }
    Ok(())
}
