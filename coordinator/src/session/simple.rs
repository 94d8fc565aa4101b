//! The simple query protocol.

use super::Session;
use super::dispatch::{Completion, Manner, Portal};
use super::prepare::{Prepared, shift};
use crate::executor::{Formats, Origin};
use crate::wire::take_text;
use bytes::Bytes;
use howdah_common::error::{SqlError, SqlResult, field};
use howdah_planner::plan::Parameter;
use howdah_planner::{Lifting, Shape, Statement};
use std::sync::Arc;

/// One statement of a query string.
struct Source<'a> {
    text: &'a str,
    /// How many characters come before it.
    offset: usize,
    /// Absent until a cache miss makes it necessary.
    parsed: Option<Statement>,
}

impl Session {
    pub(super) async fn query(&mut self, mut body: Bytes) -> SqlResult<()> {
        let text = take_text(&mut body)?;
        self.announce(&text);
        self.statements.remove("");
        let mut tries = self.first_try();
        if let Some(portal) = self.cached_portal(&text, Shape::of(&text).as_ref()) {
            return self.run_source(&Source { text: &text, offset: 0, parsed: None }, Some(portal), true).await;
        }
        let mut statements = loop {
            match Box::pin(self.split(&text)).await {
                Ok(statements) => break statements,
                Err(error) => Box::pin(self.try_again(&mut tries, error)).await?,
            }
        };
        if statements.len() <= 1 {
            return Box::pin(self.run_source(&Source { text: &text, offset: 0, parsed: statements.pop() }, None, true))
                .await;
        }

        let (mut rest, mut offset, count) = (text.as_str(), 0, statements.len());
        for (index, statement) in statements.into_iter().enumerate() {
            let (skipped, found) = rest.split_at(rest.find(&statement.text).unwrap_or(0));
            let (own, after) = found.split_at(statement.text.len());
            offset += skipped.chars().count();
            // Several statements form one transaction, even the last of them.
            self.executor.begin_statement();
            self.executor.transaction.open_implicitly();
            Box::pin(self.run_source(&Source { text: own, offset, parsed: Some(statement) }, None, index + 1 == count))
                .await?;
            (rest, offset) = (after, offset + own.chars().count());
        }
        Ok(())
    }

    async fn run_source(&mut self, source: &Source<'_>, mut cached: Option<Portal>, is_last: bool) -> SqlResult<()> {
        let manner = Manner { describes: true, is_last, ..Manner::default() };
        let mut tries = self.first_try();
        loop {
            match self.try_source(source, cached.take(), manner).await {
                Ok((mut portal, completion)) => return self.complete(&mut portal, completion, manner).await,
                Err(error) => Box::pin(self.try_again(&mut tries, error)).await?,
            }
        }
    }

    async fn try_source(
        &mut self,
        source: &Source<'_>,
        cached: Option<Portal>,
        manner: Manner,
    ) -> SqlResult<(Portal, Completion)> {
        let mut portal = match cached.filter(|portal| self.is_current(&portal.prepared)) {
            Some(portal) => portal,
            None => Box::pin(self.prepare_portal(source)).await?,
        };
        match self.run_portal(&mut portal, manner).await {
            Ok(completion) => Ok((portal, completion)),
            // The client sent literals, and knows of no parameter.
            Err(SqlError::Postgres(error))
                if error.get(field::CONTEXT).is_some_and(|it| it.starts_with("unnamed portal")) =>
            {
                Err(error.without(&[field::CONTEXT]).into())
            }
            Err(error) => Err(shift(error, source.offset)),
        }
    }

    /// The hot path: a token scan and two look-ups.
    fn cached_portal(&mut self, text: &str, shape: Option<&Shape>) -> Option<Portal> {
        let lifted = shape.and_then(|shape| self.executor.coordinator.plans.lifting(shape.key())?.apply(text, shape));
        let (text, parameters) = lifted.as_ref().map_or((text, &[][..]), |(text, parameters)| (text, parameters));
        let prepared =
            self.cached(text, &types_of(parameters)).filter(|it| it.parameter_types.len() == parameters.len())?;
        Some(bound(prepared, lifted.map(|(_, parameters)| parameters).unwrap_or_default()))
    }

    async fn prepare_portal(&mut self, source: &Source<'_>) -> SqlResult<Portal> {
        let shape = Shape::of(source.text);
        if let Some(portal) = self.cached_portal(source.text, shape.as_ref()) {
            return Ok(portal);
        }
        let parsed = match source.parsed.clone() {
            None => self.split(source.text).await?.pop(),
            parsed => parsed,
        };
        if let (Some(shape), Some(statement), false) = (&shape, &parsed, self.executor.transaction.has_failed) {
            let lifting = Arc::new(Lifting::of(statement, shape));
            self.executor.coordinator.plans.keep_lifting(shape.key(), lifting.clone());
            if let Some((text, parameters)) = lifting.apply(source.text, shape).filter(|(_, lifted)| !lifted.is_empty())
            {
                // Errors must speak of the text that the client sent.
                self.analyse(source.text, &[], Origin::Analysis).await.map_err(|error| shift(error, source.offset))?;
                self.examples.clone_from(&parameters);
                let prepared = self.prepare(&text, &types_of(&parameters)).await;
                self.examples.clear();
                return Ok(bound(prepared?, parameters));
            }
        }
        let prepared = self.prepare_parsed(source.text, parsed, &[], source.offset).await?;
        if !prepared.parameter_types.is_empty() {
            return Err(SqlError::raised(
                howdah_common::error::SqlState::UNDEFINED_PARAMETER,
                "there is no parameter $1",
            ));
        }
        Ok(bound(prepared, Vec::new()))
    }
}

fn types_of(parameters: &[Parameter]) -> Vec<u32> {
    parameters.iter().map(|parameter| parameter.type_id).collect()
}

fn bound(prepared: Arc<Prepared>, mut parameters: Vec<Parameter>) -> Portal {
    parameters.iter_mut().zip(&prepared.parameter_types).for_each(|(parameter, &id)| parameter.type_id = id);
    Portal::new(prepared, parameters, Formats::default())
}
