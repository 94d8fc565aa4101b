//! The types and collations of an input's columns, which only PostgreSQL can tell.

use super::delivered::Delivered;
use super::render::Renderer;
use super::{Execution, Executor, Formats, Origin, Placed, Routed, Work};
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_planner::plan::{Delivery, Input, Step};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::Deserialize;
use std::sync::Arc;

const TEXT: Binary = Binary { element: 25, array: 1009 };

/// Those of one plan's inputs, by where each stands in memory.
#[derive(Default)]
pub struct Shapes(Mutex<FxHashMap<usize, Arc<Layout>>>);

/// How an input's rows travel and are read back.
pub struct Layout {
    /// With the hash, if there is one.
    pub columns: Vec<Shape>,
    /// The select list that restores the columns from `c1`, `c2` and so on.
    pub restored: String,
    pub is_hashed: bool,
    /// The column on which a scratch table has an index, counted from 1.
    pub indexed: Option<usize>,
}

#[derive(Deserialize)]
pub struct Shape {
    declared_type: String,
    base_type: String,
    collation: Option<String>,
    binary: Option<Binary>,
    /// It has no collation, or one that orders by bytes.
    pub is_bytewise: bool,
    is_pseudo: bool,
    text_ignores_settings: bool,
}

/// The numbers of a built-in type and of its array.
#[derive(Clone, Copy, Deserialize)]
pub struct Binary {
    pub element: u32,
    pub array: u32,
}

impl Shape {
    pub fn is_binary(&self) -> bool {
        self.binary.is_some()
    }

    /// The type as which it travels.
    pub fn carrier(&self) -> Binary {
        self.binary.unwrap_or(TEXT)
    }

    pub fn carrier_name(&self) -> &str {
        if self.is_binary() { &self.base_type } else { "pg_catalog.text" }
    }

    pub fn base_type(&self) -> &str {
        &self.base_type
    }
}

impl Layout {
    fn new(input: &Input, columns: Vec<Shape>) -> Self {
        let restore = |(index, (name, shape)): (usize, (&String, &Shape))| {
            let mut value = format!("c{}::{}", index + 1, shape.declared_type);
            if shape.declared_type != shape.base_type {
                // An outer join gives NULLs even to a domain that forbids them.
                value = format!("(SELECT {value} WHERE c{} IS NOT NULL)", index + 1);
            }
            let collation = shape.collation.as_ref().map(|name| format!(" COLLATE {name}")).unwrap_or_default();
            format!("{value}{collation} AS {}", howdah_common::quote::identifier(name))
        };
        let restored: Vec<_> = input.columns.iter().zip(&columns).enumerate().map(restore).collect();
        let indexed = input.probed.filter(|&at| columns.get(at).is_some_and(Shape::is_binary)).map(|at| at + 1);
        Layout { restored: restored.join(", "), is_hashed: input.delivery != Delivery::Whole, indexed, columns }
    }

    pub fn formats(&self) -> Formats {
        Formats(self.columns.iter().map(Shape::is_binary).collect())
    }

    /// `c1, c2` and so on.
    pub fn names(&self) -> String {
        column_names(self.columns.len())
    }
}

fn column_names(count: usize) -> String {
    (1..=count).map(|number| format!("c{number}")).collect::<Vec<_>>().join(", ")
}

impl Executor {
    pub(super) async fn layout(
        &mut self,
        input: &Input,
        source: &Routed<'_>,
        run: &mut Execution<'_>,
    ) -> SqlResult<Arc<Layout>> {
        let input = if let Step::Kept(stage) = &input.source { stage.rows().unwrap_or(input) } else { input };
        let key = std::ptr::from_ref(input).addr();
        let known = run.shapes.0.lock().get(&key).cloned();
        let layout = match known {
            Some(layout) => layout,
            None => Arc::new(Layout::new(input, Box::pin(self.probe(input, source, run)).await?)),
        };
        if let Some(shape) = layout.columns.iter().find(|shape| shape.is_pseudo) {
            let what = format!(
                "values of type {} cannot be moved between workers",
                shape.base_type.replace("pg_catalog.", "")
            );
            return Err(SqlError::unsupported(what, "Select their fields, or cast them to a named type."));
        }
        if !self.settings.write_exactly()
            && layout.columns.iter().any(|shape| !shape.is_binary() && !shape.text_ignores_settings)
        {
            let what = "arrays and users' types cannot be moved between workers under these settings";
            return Err(SqlError::unsupported(what, "Use DateStyle ISO, and extra_float_digits of 1 or more."));
        }
        run.shapes.0.lock().insert(key, layout.clone());
        Ok(layout)
    }

    /// With them a fragment can be parsed and planned.
    pub(super) async fn empty_inputs(
        &mut self,
        placed: &Placed<'_>,
        run: &mut Execution<'_>,
    ) -> SqlResult<Vec<Delivered>> {
        let mut inputs = Vec::new();
        for input in placed.inputs {
            let source = self.route_input(input, run).await?;
            inputs.push(Delivered::empty(Box::pin(self.layout(input, &source, run)).await?));
        }
        Ok(inputs)
    }

    /// Plans the source on one shard, and runs none of it.
    async fn probe(&mut self, input: &Input, source: &Routed<'_>, run: &mut Execution<'_>) -> SqlResult<Vec<Shape>> {
        let unreadable = || SqlError::raised(SqlState::INTERNAL_ERROR, "cannot tell the types of an input");
        if let Some(read) = self.route_past_stages(source, run).await? {
            return Box::pin(self.probe(input, &read, run)).await;
        }
        let Routed::Fragment(placed) = source else { return Err(unreadable()) };
        let inputs = self.empty_inputs(placed, run).await?;
        let (place, count) = (&placed.places[0], input.columns.len() + usize::from(input.delivery != Delivery::Whole));
        self.load_types(run, place.group, &Formats::default()).await?;
        let shape = |number| {
            format!(
                "howdah.column_shape(pg_catalog.pg_typeof(c{number}), \
                 pg_catalog.pg_collation_for(c{number}::pg_catalog.text)::pg_catalog.regcollation)"
            )
        };
        let mut renderer = Renderer::new(run, place.group, &inputs);
        renderer
            .text(&format!("SELECT {} FROM (SELECT * FROM (", (1..=count).map(shape).collect::<Vec<_>>().join(", ")));
        renderer.sql(placed.sql, place.shards.first());
        renderer.text(&format!(
            ") AS source ({}) LIMIT 0) AS source RIGHT JOIN (SELECT) AS one ON true",
            column_names(count)
        ));
        let statement = howdah_proto::tasks::Statement { reuse: 0, ..renderer.finish(&Formats::default())? };
        let replies = self.collect_work(vec![Work::new(place.group, Origin::Planning, vec![statement])]).await?;
        let shapes = replies.iter().flat_map(|reply| &reply.rows).flatten();
        shapes
            .map(|shape| serde_json::from_str(shape.as_deref().unwrap_or_default()).map_err(|_| unreadable()))
            .collect()
    }
}
