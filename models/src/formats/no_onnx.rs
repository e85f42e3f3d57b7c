//! Stands in for the ONNX importer in a build without it.

use strata_core::Graph;

use crate::error::{Error, Result};
use crate::formats::folder::{Download, Folder};
use crate::formats::model_toml::settings::ModelSettings;
use crate::formats::weights::Weights;

pub(crate) fn read(_: &ModelSettings, _: &mut dyn FnMut(Download)) -> Result<(Graph, Weights)> {
    Err(refusal("[model]"))
}

pub(crate) fn read_weights(_: &mut Folder, name: &str) -> Result<Weights> {
    Err(refusal(name))
}

fn refusal(place: &str) -> Error {
    Error::invalid(place, "this build lacks the `onnx` feature")
}
