//! Weights in safetensors files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use safetensors::{Dtype, SafeTensorError, SafeTensors};
use strata_core::{DType, Spec, Tensor};

use crate::error::{Error, Result};
use crate::formats::folder::Folder;
use crate::formats::metadata::Metadata;
use crate::formats::quantized::Quantization;
use crate::formats::weights::{Packed, WeightFormat, Weights};

/// The header's length comes before it, in this many bytes.
const LENGTH_BYTES: usize = 8;

/// Reads model.safetensors, or the shards that model.safetensors.index.json lists.
pub(crate) fn read(folder: &mut Folder) -> Result<Weights> {
    read_shards_with(folder, |_| true)
}

/// Reads the shards that hold a wanted tensor. The others are neither opened nor downloaded.
pub(crate) fn read_shards_with(
    folder: &mut Folder,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<Weights> {
    let quantization = Quantization::read(&folder.optional_json("config.json")?)?;
    let mut weights = map_shards(folder, &is_wanted)?;
    quantization.repack(&mut weights, &is_wanted)?;
    Ok(weights)
}

fn map_shards(folder: &mut Folder, is_wanted: impl Fn(&str) -> bool) -> Result<Weights> {
    let mut weights = Weights::new(&folder.place, WeightFormat::Safetensors);
    if let Some(path) = folder.find("model.safetensors")? {
        read_file(&path, &mut weights)?;
        return Ok(weights);
    }
    let Some(index) = folder.find("model.safetensors.index.json")? else {
        let problem = "there is no model.safetensors or model.safetensors.index.json";
        return Err(Error::invalid(&folder.place, problem));
    };
    let index = Metadata::read_json(&index)?;
    let mut shard_of: BTreeMap<&str, &str> = index.require("weight_map")?;
    shard_of.retain(|name, _| is_wanted(name));
    for shard in shard_of.into_values().collect::<BTreeSet<_>>() {
        read_file(&folder.require(shard)?, &mut weights)?;
    }
    Ok(weights)
}

/// Reads one file of any name.
pub(crate) fn read_one(folder: &mut Folder, file: &str) -> Result<Weights> {
    let mut weights = Weights::new(&folder.place, WeightFormat::Safetensors);
    read_file(&folder.require(file)?, &mut weights).map(|()| weights)
}

fn read_file(path: &Path, weights: &mut Weights) -> Result<()> {
    let storage = weights.files.map(path)?;
    let (header_bytes, header) = SafeTensors::read_metadata(storage.bytes())
        .map_err(|error| Error::invalid(path.display(), explain(&error, storage.bytes())))?;
    for (name, info) in header.tensors().into_iter().collect::<BTreeMap<_, _>>() {
        let offset = LENGTH_BYTES + header_bytes + info.data_offsets.0;
        let dtype = match info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            Dtype::F8_E4M3 => DType::F8_E4M3,
            other => {
                let range = offset..LENGTH_BYTES + header_bytes + info.data_offsets.1;
                let raw = Packed { shape: info.shape.clone(), file: storage.clone(), range };
                match other {
                    Dtype::U8 => _ = weights.packed.insert(name.clone(), raw),
                    Dtype::I32 => _ = weights.words.insert(name.clone(), raw),
                    Dtype::I64 => _ = weights.integers.insert(name.clone(), raw),
                    _ => {}
                }
                weights.unreadable.insert(name, other.to_string());
                continue;
            }
        };
        let tensor =
            Tensor::view(Spec { dtype, shape: info.shape.clone() }, storage.clone(), offset)
                .map_err(|error| weights.invalid(&name, &format!("is unusable: {error}")))?;
        weights.insert(&name, tensor)?;
    }
    Ok(())
}

fn explain(error: &SafeTensorError, file: &[u8]) -> String {
    use SafeTensorError::{HeaderTooSmall, InvalidHeaderLength, MetadataIncompleteBuffer};
    match error {
        _ if file.starts_with(b"version https://git-lfs") => {
            "this is a Git LFS pointer, not the weights; run `git lfs pull`".to_owned()
        }
        HeaderTooSmall | InvalidHeaderLength | MetadataIncompleteBuffer => {
            format!(
                "the file is cut off or damaged: its {} bytes do not match its header",
                file.len()
            )
        }
        error => format!("not a valid safetensors file: {error}"),
    }
}
