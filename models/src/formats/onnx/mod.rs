//! Reads an ONNX model as a graph. docs/onnx.md says what is supported.
//!
//! [`file`] maps the file and its external data, and decodes the messages of [`proto`]. [`import`]
//! goes through the nodes in order, and has [`ops`] translate each. A translation is written in the
//! few functions of [`array`], which compute shapes and other small values at once, and add nodes to
//! the graph for the rest. [`patterns`] then replaces whatever is attention, a norm or an
//! activation with the one op for it.

mod array;
mod call;
mod file;
mod import;
mod ops;
mod overflow;
mod patterns;
mod proto;

use std::fmt;

use strata_core::Graph;

use crate::error::{Error, Result};
use crate::formats::folder::{Download, Folder};
use crate::formats::model_toml::settings::ModelSettings;
use crate::formats::weights::Weights;
use file::OnnxFile;

/// Imports the model that `settings` name. `progress` is called as files download.
pub(crate) fn read(
    settings: &ModelSettings,
    progress: &mut dyn FnMut(Download),
) -> Result<(Graph, Weights)> {
    settings.refuse_adapters("an ONNX model")?;
    let location = settings.weights.clone().unwrap_or_default();
    let (mut folder, Some(name)) = Folder::locate(&location, progress)? else {
        return Err(Error::invalid(location.display(), "is a folder; name the .onnx file in it"));
    };
    let file = OnnxFile::open(&mut folder, &name)?;
    Ok((file.graph()?, file.weights))
}

/// Reads only the tensors of a model.
pub(crate) fn read_weights(folder: &mut Folder, name: &str) -> Result<Weights> {
    Ok(OnnxFile::open(folder, name)?.weights)
}

/// Why a node or a tensor cannot be imported. The caller adds which one it is.
struct Refusal(String);

type Imported<T> = Result<T, Refusal>;

fn refuse<T>(problem: impl fmt::Display) -> Imported<T> {
    Err(Refusal(problem.to_string()))
}

/// Refuses with `problem` unless something holds.
fn require(holds: bool, problem: impl fmt::Display) -> Imported<()> {
    if holds { Ok(()) } else { refuse(problem) }
}

impl From<strata_core::Error> for Refusal {
    fn from(error: strata_core::Error) -> Self {
        match error {
            strata_core::Error::Node { message, .. } => Self(message),
            error => Self(error.to_string()),
        }
    }
}

impl From<prost::DecodeError> for Refusal {
    fn from(error: prost::DecodeError) -> Self {
        Self(format!("the file is cut off, damaged or not ONNX ({error})"))
    }
}

impl From<&str> for Refusal {
    fn from(problem: &str) -> Self {
        Self(problem.into())
    }
}
