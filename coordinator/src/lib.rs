//! The coordinator daemon: it plans statements, routes them to workers and passes rows on.
