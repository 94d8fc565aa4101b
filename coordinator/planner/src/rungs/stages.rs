//! Builds plans that run in stages, each of which may read the rows of earlier ones.

use super::{Planner, inputs, run};
use crate::analysis::KEPT_FUNCTION;
use crate::plan::{Access, Appended, Delivery, Input, Locking, Part, Sql, Stage, StageWork, Step, Target};
use crate::rewrite::Supplies;
use crate::syntax::splice::sql;
use std::sync::Arc;

/// Until [`connect`] has made them inputs of their fragments, the rows of stages are numbered from here.
const FIRST_KEPT: usize = usize::MAX / 2;

impl Part {
    pub(crate) fn kept(stage: usize) -> Part {
        Part::Input(FIRST_KEPT + stage)
    }
}

pub struct Stages<'q> {
    supplies: &'q Supplies,
    list: Vec<Arc<Stage>>,
}

/// The rows of a stage. Their columns are numbered.
#[derive(Clone, Copy)]
pub struct Kept {
    number: usize,
    width: usize,
}

impl<'q> Stages<'q> {
    pub fn new(planner: &Planner<'q, '_>) -> Self {
        Stages { supplies: planner.supplies, list: Vec::new() }
    }

    fn add(&mut self, work: StageWork, is_counted: bool) -> Kept {
        self.push(Stage { number: self.supplies.next_stage(), work, is_counted, appends_to: None })
    }

    /// Reads rows for an append table. A fragment sees on each shard those that were given to it.
    pub fn appended(&mut self, rows: Input, table: Appended) -> Kept {
        let (number, work) = (self.supplies.next_stage(), StageWork::Read(rows));
        self.push(Stage { number, work, is_counted: false, appends_to: Some(table) })
    }

    fn push(&mut self, stage: Stage) -> Kept {
        let kept = Kept { number: stage.number, width: stage.rows().map_or(0, |rows| rows.columns.len()) };
        self.list.push(Arc::new(stage));
        kept
    }

    pub fn read(&mut self, step: Step, width: usize) -> Kept {
        self.input(rows(step, width))
    }

    /// Reads an input once, for several fragments.
    pub fn input(&mut self, input: Input) -> Kept {
        self.add(StageWork::Read(Input { columns: inputs::numbered(input.columns.len()), ..input }), false)
    }

    pub fn lock(&mut self, locking: Locking) -> Kept {
        self.add(StageWork::Lock(locking), false)
    }

    pub fn write(&mut self, step: Step, like: Option<Input>) -> Kept {
        self.add(StageWork::Write { step, like }, false)
    }

    /// A write whose rows count towards the command tag.
    pub fn counted_write(&mut self, step: Step, like: Option<Input>) -> Kept {
        self.add(StageWork::Write { step, like }, true)
    }

    pub fn then(self, last: Step) -> Step {
        if self.list.is_empty() { last } else { Step::Staged { stages: self.list, last: Box::new(last) } }
    }

    /// Ends a write by returning the rows of these stages.
    pub fn returning(self, kept: &[Kept]) -> Step {
        let selects = kept.iter().filter(|kept| kept.width > 0).map(|kept| sql!["SELECT * FROM ", kept.sql()]);
        let sql = Some(Sql::join(selects, " UNION ALL ")).filter(|sql| !sql.0.is_empty());
        self.then(select(sql.unwrap_or_else(|| "SELECT WHERE false".into())))
    }
}

impl Kept {
    /// An item of `FROM` in a fragment.
    pub fn sql(self) -> Sql {
        sql![Part::kept(self.number), " AS kept"]
    }

    /// An item of `FROM` in a statement that is still to be planned.
    pub fn text(self) -> String {
        self.text_as("kept", &inputs::numbered(self.width))
    }

    pub fn text_as(self, alias: &str, columns: &[String]) -> String {
        format!("{KEPT_FUNCTION}({}) AS {alias} ({})", self.number, columns.join(", "))
    }

    /// A query that gives the first columns these names.
    pub fn renamed<'n>(self, names: impl Iterator<Item = &'n str>) -> String {
        format!("SELECT {} FROM {}", inputs::renamed(names), self.text())
    }

    /// The same in a fragment, in parentheses.
    pub fn renamed_sql<'n>(self, names: impl Iterator<Item = &'n str>) -> Sql {
        sql!["(SELECT ", inputs::renamed(names), " FROM ", self.sql(), ")"]
    }
}

/// A read that needs no table.
pub fn select(sql: Sql) -> Step {
    run(Target::AnyGroup, sql, Access::Read, Vec::new())
}

/// A read's rows, with their columns numbered.
pub fn rows(step: Step, width: usize) -> Input {
    inputs::whole(step, inputs::numbered(width))
}

/// Gives each fragment an input for each stage that its SQL reads. `known` collects the stages, as they run.
pub fn connect(step: &mut Step, known: &mut Vec<Arc<Stage>>) {
    match step {
        Step::Run(fragment) => connect_fragment(&mut [&mut fragment.sql], &mut fragment.inputs, known),
        Step::IfOneShard { sql, inputs, otherwise, .. } => {
            connect_fragment(&mut [sql], inputs, known);
            connect(otherwise, known);
        }
        Step::InsertRows { otherwise, .. } => connect(otherwise, known),
        Step::Staged { stages, last } => {
            for stage in stages {
                let steps = match &mut Arc::make_mut(stage).work {
                    StageWork::Read(rows) => [Some(&mut rows.source), None],
                    StageWork::Write { step, like } => [Some(step), like.as_mut().map(|like| &mut like.source)],
                    StageWork::Lock(locking) => [Some(&mut locking.candidates), Some(&mut locking.lock.source)],
                };
                steps.into_iter().flatten().for_each(|step| connect(step, known));
                known.push(stage.clone());
            }
            connect(last, known);
        }
        Step::CurrentOf(current) => {
            connect_fragment(&mut [&mut current.write.sql, &mut current.by_row], &mut current.write.inputs, known);
        }
        Step::Spread { step, otherwise } | Step::IfEqual { step, otherwise, .. } => {
            [step, otherwise].into_iter().for_each(|step| connect(step, known))
        }
        Step::Retained(retained) => {
            [&mut retained.step, &mut retained.otherwise].into_iter().for_each(|step| connect(step, known));
        }
        Step::Refuse { .. } | Step::Kept(_) => {}
    }
}

fn connect_fragment(texts: &mut [&mut Sql], inputs: &mut Vec<Input>, known: &mut Vec<Arc<Stage>>) {
    inputs.iter_mut().for_each(|input| connect(&mut input.source, known));
    let mut connect_part = |part: &mut Part| {
        let Some(stage) = known.iter().rfind(|stage| *part == Part::kept(stage.number)) else { return };
        let is_it = |input: &Input| matches!(&input.source, Step::Kept(other) if other.number == stage.number);
        *part = Part::Input(inputs.iter().position(is_it).unwrap_or_else(|| {
            let columns = stage.rows().map(|rows| rows.columns.clone()).unwrap_or_default();
            let delivery = if stage.appends_to.is_some() { Delivery::ByHash } else { Delivery::Whole };
            inputs.push(Input { delivery, ..inputs::whole(Step::Kept(stage.clone()), columns) });
            inputs.len() - 1
        }));
    };
    texts.iter_mut().for_each(|sql| sql.for_each_part(&mut connect_part));
}
