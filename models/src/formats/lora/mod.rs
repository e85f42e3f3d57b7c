//! LoRA adapters (arXiv:2106.09685), from a folder that PEFT saved ([`peft`]) or from a GGUF.
//!
//! An [`Adapter`] names its updates as the model's own files name the matrices. The layers apply
//! them at run time, so the model's weights stay as they are, quantized or not.

mod gguf_layout;
mod peft;

use std::collections::BTreeMap;

use strata_core::Tensor;

use crate::error::{Error, Result, excerpt};
use crate::formats::folder::{Download, Folder};
use crate::formats::gguf;
use crate::formats::model_toml::values::Lora;
use crate::formats::weights::{WeightFormat, Weights};

/// The changes that one adapter makes to a model.
pub(crate) struct Adapter {
    /// The file or folder, for messages.
    pub place: String,
    /// The update of each matrix, by the matrix's name without `.weight`.
    pub updates: BTreeMap<String, LowRankUpdate>,
    /// Whether it also changes the vision tower, to which it cannot be applied.
    pub changes_vision: bool,
}

/// The change `scale * b * a` to one matrix.
pub(crate) struct LowRankUpdate {
    /// `[rank, in_features]`, or for an embedding `[vocab_size, rank]`.
    pub a: Tensor,
    /// `[out_features, rank]`.
    pub b: Tensor,
    pub scale: f32,
}

/// Reads an adapter, and adds it to the weights of a model of that `architecture`.
pub(crate) fn attach(
    lora: &Lora,
    weights: &mut Weights,
    architecture: &str,
    progress: &mut dyn FnMut(Download),
) -> Result<()> {
    let (mut folder, file) = Folder::locate(&lora.path, progress)?;
    let (mut adapter, source) = match file {
        Some(file) if !peft::FILES.contains(&file.as_str()) => {
            read_gguf(&mut folder, &file, weights, architecture)?
        }
        _ => peft::read(&mut folder)?,
    };
    if source.format != weights.format {
        gguf_layout::translate(&mut adapter, architecture, &weights.gguf_keys)?;
    } else {
        let updates = adapter.updates.into_iter();
        adapter.updates = updates.map(|(name, x)| (weights.current_name(name), x)).collect();
    }
    if adapter.updates.is_empty() {
        return Err(Error::invalid(&adapter.place, "the adapter changes no matrix of the model"));
    }
    adapter.updates.values_mut().for_each(|update| update.scale *= lora.scale);
    weights.files.extend(&source.files);
    weights.adapters.push(adapter);
    Ok(())
}

/// Reads a file from llama.cpp's `convert_lora_to_gguf.py`. It also returns what is left of it.
fn read_gguf(
    folder: &mut Folder,
    name: &str,
    model: &Weights,
    architecture: &str,
) -> Result<(Adapter, Weights)> {
    let (file, mut source) = gguf::read(folder, name)?;
    if file.get("general.type")? != Some("adapter") {
        return Err(file.invalid("this GGUF is no adapter"));
    }
    file.expect("adapter.type", "lora")?;
    if file.values.contains_key("adapter.alora.invocation_tokens") {
        return Err(Error::unsupported(&file.place, "an activated LoRA (aLoRA)", &[]));
    }
    if model.format != WeightFormat::Gguf {
        let advice = "a GGUF adapter needs a GGUF model; for a folder, give the PEFT folder";
        return Err(file.invalid(advice));
    }
    let own: &str = file.require("general.architecture")?;
    if own != architecture {
        let own = excerpt(own);
        return Err(file.invalid(format!("the adapter is for `{own}`, not `{architecture}`")));
    }
    // As in llama.cpp, an alpha of 0 means no scaling.
    let alpha = file.get::<f32>("adapter.lora.alpha")?.filter(|&alpha| alpha != 0.0);
    let mut updates = BTreeMap::new();
    for (matrix, [a, b]) in take_pairs(&mut source, [".weight.lora_a", ".weight.lora_b"])? {
        let scale = alpha.map_or(1.0, |alpha| alpha / b.spec().row_len() as f32);
        updates.insert(matrix, LowRankUpdate { a, b, scale });
    }
    refuse_other_tensors(&source)?;
    Ok((Adapter { place: file.place, updates, changes_vision: false }, source))
}

/// Takes out each pair of matrices whose names differ only in these endings.
fn take_pairs(source: &mut Weights, endings: [&str; 2]) -> Result<Vec<(String, [Tensor; 2])>> {
    let stems = source.tensors.keys().filter_map(|name| name.strip_suffix(endings[0]));
    let mut pairs = Vec::new();
    for stem in Vec::from_iter(stems.map(str::to_owned)) {
        let [a, b] = endings.map(|ending| source.take(&[&stem, ending].concat()));
        let pair = [a?, b?];
        if pair.iter().any(|tensor| tensor.shape().len() != 2) {
            return Err(cannot_adapt(&source.place, &stem));
        }
        pairs.push((stem, pair));
    }
    Ok(pairs)
}

/// Refuses what is left of an adapter once its pairs are taken out, such as whole trained layers.
fn refuse_other_tensors(source: &Weights) -> Result<()> {
    match source.tensors.keys().chain(source.unreadable.keys()).next() {
        Some(name) => Err(Error::Unsupported {
            place: source.place.clone(),
            what: format!("tensor `{name}`, which is not half of a low-rank pair,"),
            hint: Some(MERGE.into()),
        }),
        None => Ok(()),
    }
}

const MERGE: &str = "merge the adapter into its model first";

/// Returns the error for an adapter that was named in place of a model.
pub(crate) fn is_no_model(place: &str) -> Error {
    Error::invalid(place, "this is an adapter; give it to its model with `--lora`")
}

/// Returns the error for an update that no layer of the model applies.
pub(crate) fn cannot_adapt(place: &str, matrix: &str) -> Error {
    let problem = format!(
        "`{}` is no linear layer or embedding of this model; the adapter is for another model, or \
         it changes experts (then {MERGE})",
        excerpt(matrix)
    );
    Error::invalid(place, problem)
}
