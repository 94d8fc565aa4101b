//! `CREATE TABLE AS`, `SELECT INTO` and materialised views whose query the home group cannot run by itself.
//!
//! The home group makes the relation with no rows. The query then runs as any other, and its rows are sent there.

use super::Session;
use super::dispatch::Portal;
use super::prepare::Body;
use crate::executor::{Formats, Shapes, Usage};
use crate::schema::change;
use crate::schema::filling::{self, Filling, Source};
use howdah_common::error::{SqlError, SqlResult};
use howdah_planner::Statement;
use howdah_planner::plan::{Access, Command, Part, Step, Target};
use pg_query::NodeEnum;
use pg_query::protobuf::RefreshMatViewStmt;
use std::sync::Arc;

impl Session {
    /// Returns the tag. None if the statement is ordinary DDL.
    pub(super) async fn materialise(&mut self, statement: &Statement, portal: &Portal) -> SqlResult<Option<String>> {
        match &statement.node {
            NodeEnum::RefreshMatViewStmt(refresh) if !refresh.skip_data => self.refresh_view(refresh).await,
            NodeEnum::SelectStmt(_) => self.create_from_query(statement, portal, true).await,
            NodeEnum::CreateTableAsStmt(create) => {
                let has_rows = create.into.as_ref().is_some_and(|into| !into.skip_data);
                self.create_from_query(statement, portal, has_rows).await
            }
            _ => Ok(None),
        }
    }

    async fn create_from_query(
        &mut self,
        statement: &Statement,
        portal: &Portal,
        has_rows: bool,
    ) -> SqlResult<Option<String>> {
        let Some(inner) = statement.inner() else { return Ok(None) };
        let is_named = matches!(inner.node, NodeEnum::ExecuteStmt(_));
        let is_whole = !is_named && portal.parameters.is_empty();
        let source = if is_named {
            self.bind_named(&inner, Formats::default()).await?
        } else if has_rows || !is_whole {
            let prepared = self.prepare_inner(statement, &portal.prepared.parameter_types).await?;
            Portal::new(prepared, portal.parameters.clone(), Formats::default())
        } else {
            return Ok(None);
        };
        let prepared = source.prepared.clone();
        if is_whole && matches!(&prepared.body, Body::Query(query) if query.plan.is_plain) {
            return Ok(None);
        }

        self.executor.transaction.open_implicitly();
        let types = self.name_types(&prepared.parameter_types).await?;
        let definition = filling::without_rows(statement, &inner, &prepared.text, &types)?;
        let started = change::start(&mut self.executor, &definition).await?;
        let mut count = None;
        if has_rows && let Some(filling) = Filling::of_created(&mut self.executor).await? {
            count = Some(self.insert_at_home(&source, &filling.target).await?);
            filling.close(&mut self.executor, false).await?;
        }
        let tag = started.complete(&mut self.executor, &definition).await?;
        Ok(Some(count.map_or(tag, |count| format!("SELECT {count}"))))
    }

    async fn refresh_view(&mut self, refresh: &RefreshMatViewStmt) -> SqlResult<Option<String>> {
        let Some(view) = &refresh.relation else { return Ok(None) };
        self.executor.transaction.open_implicitly();
        let Some(source) = Source::of(&mut self.executor, view).await? else { return Ok(None) };
        let filling = Filling::open(&mut self.executor, source.view).await?;
        let callers = self.executor.settings.clone();
        if let Some(owner) = &source.role {
            Arc::make_mut(&mut self.executor.settings).assign("role", Some(owner));
        }
        let filled = async {
            let portal = Portal::new(self.prepare(&source.query, &[]).await?, Vec::new(), Formats::default());
            self.insert_at_home(&portal, &filling.target).await
        }
        .await;
        self.executor.settings = callers;
        filled?;
        filling.close(&mut self.executor, refresh.concurrent).await?;
        Ok(Some("REFRESH MATERIALIZED VIEW".into()))
    }

    /// Runs a query, and returns the number of its rows.
    async fn insert_at_home(&mut self, portal: &Portal, table: &str) -> SqlResult<u64> {
        let (Body::Query(query), Some(columns)) = (&portal.prepared.body, &portal.prepared.columns) else {
            return Err(SqlError::unsupported("a table can be made only from a query", "Run the statement by itself."));
        };
        let (mut insert, shapes) = (super::cursors::gathered(&query.plan.step, columns.types.len()), Shapes::default());
        if let Step::Run(fragment) = &mut insert {
            fragment.sql.0.insert(0, Part::Text(format!("INSERT INTO {table} ")));
            (fragment.target, fragment.access) = (Target::Home, Access::Write { returning: false });
        }
        let mut run = self.begin_run(query, portal, true).await?;
        (run.shapes, run.column_types) = (&shapes, &[]);
        let routed = self.executor.route(&insert, Command::Insert, &mut run).await?;
        let mut rows = self.executor.start_step(routed, &mut run, &portal.formats, Usage::Relay).await?;
        while self.executor.next_rows(&mut rows).await?.is_some() {}
        self.end_query(query, portal).await?;
        Ok(rows.count())
    }
}
