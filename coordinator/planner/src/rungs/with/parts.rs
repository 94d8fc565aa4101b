//! Divides a statement into its CTEs and its main part, and writes each as a statement of its own.

use crate::analysis::{LevelId, Query, TOP};
use crate::rungs::stages::Kept;
use crate::syntax::splice::Edits;
use crate::syntax::tokens::Span;
use crate::{PlanError, refuse};
use pg_query::NodeEnum;
use pg_query::protobuf::Token;
use std::collections::BTreeSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    /// Counted among the statement's own CTEs.
    Cte(usize),
    Main,
}

struct Cte {
    level: LevelId,
    /// From its name to the parenthesis that opens its body.
    head: Span,
    body: Span,
    /// The parts that name it, apart from itself.
    readers: BTreeSet<Part>,
    /// It runs as a stage. Otherwise its text goes into the one stage that reads it.
    is_staged: bool,
    kept: Option<Kept>,
}

pub struct Parts<'q, 'a> {
    query: &'q Query<'a>,
    ctes: Vec<Cte>,
    is_recursive: bool,
    main: Span,
}

impl<'q, 'a> Parts<'q, 'a> {
    pub fn of(query: &'q Query<'a>) -> Option<Self> {
        let tokens = &query.statement.tokens;
        let own: Vec<_> = query.ctes.iter().filter(|cte| cte.owner == TOP).collect();
        let mut ctes = Vec::new();
        for cte in &own {
            let name = tokens.at(cte.node.location);
            let open = tokens.find(tokens.find(name..tokens.len(), Token::As)?..tokens.len(), Token::Ascii40)?;
            let is_plain = cte.node.search_clause.is_none() && cte.node.cycle_clause.is_none();
            let level = cte.body.filter(|_| is_plain && tokens.parent(name).is_none())?;
            let (head, body) = (name..open + 1, tokens.inside(open));
            ctes.push(Cte { level, head, body, readers: BTreeSet::new(), is_staged: false, kept: None });
        }
        let main = ctes.last()?.body.end + 1..tokens.len();
        let mut parts = Parts { query, ctes, is_recursive: tokens.kind(1) == Token::Recursive, main };
        for (index, cte) in own.iter().enumerate().rev() {
            let readers = cte.uses.iter().map(|&item| parts.holding(query.items[item].level));
            let readers: BTreeSet<_> = readers.filter(|&reader| reader != Part::Cte(index)).collect();
            let level = &query.levels[parts.ctes[index].level];
            let is_merge = matches!(level.node, Some(NodeEnum::MergeStmt(_)));
            if is_merge || readers.iter().any(|&reader| reader < Part::Cte(index)) {
                return None;
            }
            parts.ctes[index].readers = readers;
            parts.ctes[index].is_staged = level.write.is_some() || parts.stages_reading(index).len() > 1;
            if parts.ctes[index].is_staged
                && parts.is_read(Part::Cte(index))
                && (level.open || level.outputs.is_empty())
            {
                return None;
            }
        }
        Some(parts)
    }

    /// The part whose text has a level.
    fn holding(&self, level: LevelId) -> Part {
        self.ctes.iter().position(|cte| self.query.inside(cte.level).contains(&level)).map_or(Part::Main, Part::Cte)
    }

    fn stages_reading(&self, cte: usize) -> BTreeSet<Part> {
        self.ctes[cte].readers.iter().flat_map(|&reader| self.stages_running(reader)).collect()
    }

    fn stages_running(&self, part: Part) -> BTreeSet<Part> {
        match part {
            Part::Cte(cte) if !self.ctes[cte].is_staged => self.stages_reading(cte),
            stage => [stage].into(),
        }
    }

    /// The stage that evaluates a level, if one does.
    pub fn stage_of(&self, level: LevelId) -> Option<Part> {
        self.stages_running(self.holding(level)).first().copied()
    }

    /// The stages, as they are written.
    pub fn stages(&self) -> Vec<Part> {
        (0..self.ctes.len()).filter(|&cte| self.ctes[cte].is_staged).map(Part::Cte).chain([Part::Main]).collect()
    }

    pub fn level(&self, part: Part) -> LevelId {
        if let Part::Cte(cte) = part { self.ctes[cte].level } else { TOP }
    }

    /// Whether a later stage or the client reads a part's rows.
    pub fn is_read(&self, part: Part) -> bool {
        if let Part::Cte(cte) = part { !self.stages_reading(cte).is_empty() } else { true }
    }

    /// Whether one stage reads the rows of another.
    pub fn reads(&self, reader: Part, part: Part) -> bool {
        matches!(part, Part::Cte(cte) if self.stages_reading(cte).contains(&reader))
    }

    pub fn keep(&mut self, cte: usize, kept: Kept) {
        self.ctes[cte].kept = Some(kept);
    }

    /// A stage, or other text in its place, after the CTEs that it reads.
    pub fn statement(&self, part: Part, edits: &Edits, instead: Option<String>) -> Result<String, PlanError> {
        let (query, statement) = (self.query, self.query.statement);
        let text = |span: &Span| edits.render_clauses(span.clone()).to_string();
        let definition = |cte: &Cte| {
            let names = query.levels[cte.level].outputs.iter().map(|output| output.name);
            format!(
                "{}{})",
                statement.slice(cte.head.clone()),
                cte.kept.map_or_else(|| text(&cte.body), |it| it.renamed(names))
            )
        };
        let read = (0..self.ctes.len()).filter(|&cte| self.reads(part, Part::Cte(cte)));
        let mut definitions: Vec<_> = read.map(|cte| definition(&self.ctes[cte])).collect();
        let with = if self.is_recursive { "WITH RECURSIVE" } else { "WITH" };
        let body = match (instead, part) {
            (Some(text), _) => text,
            (None, Part::Main) => text(&self.main),
            (None, Part::Cte(cte)) => match &self.ctes[cte] {
                own if query.levels[own.level].write.is_none() => {
                    definitions.push(definition(own));
                    let name = own.head.start..statement.tokens.after_identifier(own.head.start);
                    format!("SELECT * FROM {}", statement.slice(name))
                }
                own if statement.tokens.kind(own.body.start) == Token::With && !definitions.is_empty() => {
                    return refuse(
                        "a data-modifying CTE that reads another cannot have a WITH of its own",
                        "Move those CTEs to the outer WITH.",
                    );
                }
                own => text(&own.body),
            },
        };
        Ok(if definitions.is_empty() { body } else { format!("{with} {} {body}", definitions.join(", ")) })
    }
}
