//! Graphs that are written in a model.toml. docs/model-toml.md describes the format.
//!
//! A [`GraphFile`] holds the file's lines, each parsed into an expression ([`syntax`]). The
//! evaluator ([`eval`]) runs them in order, and each call of one of the [`ops`] adds a node to the
//! graph. [`LanguageGraph`] opens a graph that generates text, and [`GraphModel`] any other.
//! [`export()`] goes the other way, and writes a built-in family or an ONNX model as such a file.

mod call;
mod eval;
mod export;
mod export_onnx;
mod file;
mod language;
mod open;
mod ops;
mod row_check;
mod syntax;
mod value;

pub use export::export;
use file::{Block, GraphHeader, Line, RETURN, unknown};
pub(crate) use file::{GraphFile, TABLES};
pub(crate) use language::LanguageGraph;
pub use open::{GraphModel, PromptInput};
