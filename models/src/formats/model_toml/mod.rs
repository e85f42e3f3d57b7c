//! The model.toml file.
//!
//! [`settings`] reads its `[model]`, `[runtime]` and `[generate]` tables, and [`values`] the values
//! in them that have a syntax of their own, such as `8GiB`. [`graph`] reads and writes the tables
//! that describe a graph op by op.

pub(crate) mod graph;
pub(crate) mod settings;
pub(crate) mod values;
