//! GGUF files: a header of keys and tensor descriptions, and then the tensors' bytes.

use std::path::Path;

use serde_json::{Map, Number, Value};
use strata_core::{DType, Spec, Tensor};

use crate::error::{Error, Result, excerpt};
use crate::families::ollama;
use crate::formats::folder::Folder;
use crate::formats::metadata::Metadata;
use crate::formats::weights::{WeightFormat, Weights};

const MAX_KEYS: usize = 1 << 16;
const MAX_TENSORS: usize = 1 << 18;
const MAX_AXES: usize = 4;
const MAX_STRING_BYTES: usize = 64 << 20;
/// The most items in all the lists of one header together.
const MAX_LIST_ITEMS: usize = 1 << 22;
const CUT_OFF: &str = "the file is cut off inside its header";

/// The number that Ollama gave to its own packing of MXFP4, before ggml had the type.
const OLLAMA_MXFP4: u32 = 4;

/// The names of ggml's tensor types, by number. Gaps are types that it has dropped.
#[rustfmt::skip]
const TYPE_NAMES: [&str; 44] = [
    "F32", "F16", "Q4_0", "Q4_1", "", "", "Q5_0", "Q5_1", "Q8_0", "Q8_1",
    "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S",
    "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "I8", "I16", "I32", "I64", "F64", "IQ1_M",
    "BF16", "", "", "", "TQ1_0", "TQ2_0", "", "", "", "MXFP4",
    "NVFP4", "Q1_0", "Q2_0", "F8_E4M3",
];

/// Reads the file `name`, and the other parts if it is the first of several.
pub(crate) fn read(folder: &mut Folder, name: &str) -> Result<(Metadata, Weights)> {
    let path = folder.require(name)?;
    let weights = Weights::new(&path.display().to_string(), WeightFormat::Gguf);
    read_parts(name, weights, |part, weights| read_file(&folder.require(part)?, weights))
}

/// Calls `read_part` with the name of each part in turn, and returns the keys of the first.
pub(super) fn read_parts(
    name: &str,
    mut weights: Weights,
    mut read_part: impl FnMut(&str, &mut Weights) -> Result<Metadata>,
) -> Result<(Metadata, Weights)> {
    let metadata = read_part(name, &mut weights)?;
    let parts = metadata.get::<u16>("split.count")?.unwrap_or(1);
    if parts <= 1 {
        return Ok((metadata, weights));
    }
    let suffix = |part: u16| format!("-{:05}-of-{parts:05}.gguf", part + 1);
    let (0, Some(stem)) = (metadata.require::<u16>("split.no")?, name.strip_suffix(&suffix(0)))
    else {
        let problem = format!("one of {parts} parts; give the first, named NAME{}", suffix(0));
        return Err(metadata.invalid(problem));
    };
    for part in 1..parts {
        let other = read_part(&format!("{stem}{}", suffix(part)), &mut weights)?;
        if (other.get("split.no")?, other.get("split.count")?) != (Some(part), Some(parts)) {
            return Err(other.invalid(format!("this is not part {} of {parts}", part + 1)));
        }
    }
    Ok((metadata, weights))
}

fn read_file(path: &Path, weights: &mut Weights) -> Result<Metadata> {
    let storage = weights.files.map(path)?;
    let header = GgufHeader::parse(&path.display().to_string(), storage.bytes())?;
    storage.release(0..header.len);
    let view = |spec, start| Ok(Tensor::view(spec, storage.clone(), start)?);
    header.add_tensors(storage.size(), weights, view)
}

/// Returns a file's first key alone, if that is its architecture. llama.cpp writes it there.
pub(crate) fn leading_architecture(place: &str, start: &[u8]) -> Option<Metadata> {
    // It follows the magic number, the version, and the counts of tensors and keys.
    let rest = start.get(4 + 4 + 8 + 8..)?;
    let mut reader = HeaderReader { place, rest, items_left: 0 };
    let key = reader.string().ok().filter(|key| key == "general.architecture")?;
    let value = reader.u32().and_then(|kind| reader.value(kind)).ok()?;
    Some(Metadata::new(place.to_owned(), Map::from_iter([(key, value)])))
}

/// Returns whether [`GgufHeader::parse`] failed for want of more bytes.
pub(super) fn is_cut_off(error: &Error) -> bool {
    matches!(error, Error::Invalid { problem, .. } if problem == CUT_OFF)
}

/// All that comes before the tensors' bytes.
pub(super) struct GgufHeader {
    metadata: Metadata,
    tensor_infos: Vec<GgufTensorInfo>,
    len: usize,
}

impl GgufHeader {
    pub fn parse(place: &str, start: &[u8]) -> Result<Self> {
        let mut reader = HeaderReader { place, rest: start, items_left: MAX_LIST_ITEMS };
        let (values, tensor_infos) = reader.header()?;
        let metadata = Metadata::new(place.to_owned(), values);
        Ok(Self { metadata, tensor_infos, len: start.len() - reader.rest.len() })
    }

    /// Adds the tensors of a file of `size` bytes to `weights`, and returns its keys.
    /// `tensor_at` makes each from its position in the file.
    pub fn add_tensors(
        self,
        size: usize,
        weights: &mut Weights,
        tensor_at: impl Fn(Spec, usize) -> Result<Tensor>,
    ) -> Result<Metadata> {
        let Self { metadata, tensor_infos, len } = self;
        let alignment = metadata.get::<u32>("general.alignment")?.unwrap_or(32);
        if !alignment.is_power_of_two() {
            return Err(metadata.invalid("`general.alignment` is not a power of two"));
        }
        let data = len.next_multiple_of(alignment as usize);
        // Tensors that overlap would let a small file claim any amount of device memory.
        let mut free_from = data;
        for GgufTensorInfo { name, spec, offset } in tensor_infos {
            let invalid =
                |problem| metadata.invalid(format!("tensor `{}` {problem}", excerpt(&name)));
            let start = data.saturating_add(offset);
            let end = start.saturating_add(spec.bytes());
            if end > size {
                return Err(invalid(format!(
                    "ends at byte {end}, but the file is cut off at {size}"
                )));
            }
            if start < std::mem::replace(&mut free_from, end) {
                return Err(invalid("overlaps another".to_owned()));
            }
            weights.insert(&name, tensor_at(spec, start)?)?;
        }
        Ok(metadata)
    }
}

/// A tensor's entry in the header.
struct GgufTensorInfo {
    name: String,
    spec: Spec,
    /// The offset of the tensor's bytes from the start of the data section.
    offset: usize,
}

/// A cursor in a header's bytes, which checks each count against its limit before allocating.
struct HeaderReader<'a> {
    place: &'a str,
    rest: &'a [u8],
    items_left: usize,
}

impl HeaderReader<'_> {
    /// Reads the keys, and the tensors' entries in the order of their offsets.
    fn header(&mut self) -> Result<(Map<String, Value>, Vec<GgufTensorInfo>)> {
        if self.bytes().ok() != Some(*b"GGUF") {
            return Err(self.invalid("not a GGUF file; for safetensors, give the model's folder"));
        }
        match self.u32()? {
            2 | 3 => {}
            version if version.swap_bytes() <= 3 => return Err(self.refuse("big-endian GGUF", &[])),
            version => return Err(self.refuse(&format!("GGUF version {version}"), &["2", "3"])),
        }
        let tensors = self.count("tensors", MAX_TENSORS)?;
        let mut values = Map::new();
        for _ in 0..self.count("keys", MAX_KEYS)? {
            let key = self.string()?;
            let kind = self.u32()?;
            if values.contains_key(&key) {
                return Err(self.invalid(&format!("the key `{}` appears twice", excerpt(&key))));
            }
            values.insert(key, self.value(kind)?);
        }
        let is_ollamas = values.get("general.architecture").is_some_and(|x| x == ollama::GPT_OSS);
        let mut tensors: Vec<_> =
            (0..tensors).map(|_| self.tensor_info(is_ollamas)).collect::<Result<_>>()?;
        tensors.sort_by_key(|tensor| tensor.offset);
        Ok((values, tensors))
    }

    fn value(&mut self, kind: u32) -> Result<Value> {
        // JSON has no NaN. As text it fails where a number is read; as null it would be a default.
        let float =
            |x: f64| Number::from_f64(x).map_or_else(|| x.to_string().into(), Value::Number);
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => float(f32::from_le_bytes(self.bytes()?).into()),
            7 => (self.bytes()? != [0]).into(),
            8 => self.string()?.into(),
            9 => self.list()?,
            10 => u64::from_le_bytes(self.bytes()?).into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => float(f64::from_le_bytes(self.bytes()?)),
            _ => return Err(self.invalid(&format!("a key has the unknown type {kind}"))),
        })
    }

    fn list(&mut self) -> Result<Value> {
        let kind = self.u32()?;
        if kind == 9 {
            return Err(self.refuse("a list of lists", &[]));
        }
        let count = self.count("items in a list", self.items_left)?;
        self.items_left -= count;
        (0..count).map(|_| self.value(kind)).collect()
    }

    fn tensor_info(&mut self, is_ollamas: bool) -> Result<GgufTensorInfo> {
        let name = self.string()?;
        let tensor = format!("tensor `{}`", excerpt(&name));
        let axes = self.u32()? as usize;
        if axes > MAX_AXES {
            return Err(self.invalid(&format!("{tensor} has {axes} axes; the limit is {MAX_AXES}")));
        }
        let mut shape: Vec<usize> = (0..axes).map(|_| self.size()).collect::<Result<_>>()?;
        // GGUF lists the innermost axis first.
        shape.reverse();
        let number = self.u32()?;
        if is_ollamas && number == OLLAMA_MXFP4 {
            return Err(ollama::first_gpt_oss_layout(self.place));
        }
        let kind = TYPE_NAMES.get(number as usize).filter(|kind| !kind.is_empty());
        let kind = kind.map_or(number.to_string(), |kind| kind.to_string());
        let Ok(dtype) = kind.parse::<DType>() else {
            let known = TYPE_NAMES.into_iter().filter(|kind| kind.parse::<DType>().is_ok());
            return Err(
                self.refuse(&format!("type {kind} of {tensor}"), &known.collect::<Vec<_>>())
            );
        };
        let spec =
            Spec::new(dtype, shape).map_err(|error| self.invalid(&format!("{tensor}: {error}")))?;
        Ok(GgufTensorInfo { name, spec, offset: self.size()? })
    }

    fn string(&mut self) -> Result<String> {
        let len = self.count("bytes in a string", MAX_STRING_BYTES)?;
        let (text, rest) = self.rest.split_at(len);
        self.rest = rest;
        Ok(String::from_utf8_lossy(text).into_owned())
    }

    /// Reads the number of `things` that follow, each of which takes at least a byte.
    fn count(&mut self, things: &str, limit: usize) -> Result<usize> {
        match self.size()? {
            count if count > limit => {
                Err(self
                    .invalid(&format!("the header claims {count} {things}; the limit is {limit}")))
            }
            count if count > self.rest.len() => Err(self.cut_off()),
            count => Ok(count),
        }
    }

    fn size(&mut self) -> Result<usize> {
        Ok(usize::try_from(u64::from_le_bytes(self.bytes()?)).unwrap_or(usize::MAX))
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or_else(|| self.cut_off())?;
        self.rest = rest;
        Ok(*bytes)
    }

    fn cut_off(&self) -> Error {
        self.invalid(CUT_OFF)
    }

    fn invalid(&self, problem: &str) -> Error {
        Error::invalid(self.place, problem)
    }

    fn refuse(&self, what: &str, known: &[&str]) -> Error {
        Error::unsupported(self.place, what, known)
    }
}
