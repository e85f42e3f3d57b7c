//! An ONNX file: its nodes, and its tensors wherever their data is.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use half::f16;
use prost::Message;
use prost::bytes::Bytes;
use strata_core::{DType, Spec, Storage, Tensor};

use super::array::{Array, Elem, MAX_EXACT, MAX_KNOWN, MAX_RANK, Scalar};
use super::{Imported, Refusal, proto, refuse, require};
use crate::error::{Error, Result, excerpt};
use crate::formats::folder::Folder;
use crate::formats::weights::{WeightFormat, Weights};

/// The most nodes in a graph, and the most initializers, inputs or outputs.
const MAX_NODES: usize = 100_000;
const MAX_ATTRIBUTES: usize = 32;
const MAX_NAME_BYTES: usize = 1024;
/// The older opsets broadcast in another way.
const FIRST_OPSET: i64 = 7;
/// A tensor of more floats than this is a weight, and takes no part in the arithmetic of shapes.
const MAX_KNOWN_FLOATS: usize = 8;

/// An ONNX model whose messages are decoded, and whose tensors are mapped.
pub(super) struct OnnxFile {
    pub opset: i64,
    pub nodes: Vec<Node>,
    pub inputs: Vec<proto::ValueInfo>,
    pub outputs: Vec<String>,
    /// The initializers and the results of `Constant` nodes, or why each cannot be read.
    pub constants: HashMap<String, Imported<Constant>>,
    /// The same tensors as floats, for a graph in a model.toml.
    pub weights: Weights,
}

pub(super) struct Node {
    pub name: String,
    /// The op's name, after its domain unless that is the default one.
    pub op: String,
    /// An empty name stands for an optional input or output that is left out.
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    pub attributes: Vec<proto::Attribute>,
    /// The attribute `value`, if it is a tensor.
    pub tensor: Option<Imported<Constant>>,
}

/// A tensor from the file.
pub(super) enum Constant {
    Known(Array),
    Weight(Elem, Tensor),
}

impl OnnxFile {
    /// Opens the file `name` of a folder.
    pub fn open(folder: &mut Folder, name: &str) -> Result<Self> {
        let path = folder.require(name)?;
        let place = path.display().to_string();
        let mut weights = Weights::new(&place, WeightFormat::Safetensors);
        let main = weights.files.map(&path)?;
        let inner = Path::new(name).parent().unwrap_or(Path::new("")).to_owned();
        let reader =
            Reader { folder, inner, path, main, external: BTreeMap::new(), weights, converted: 0 };
        reader.read().map_err(|Refusal(problem)| Error::invalid(place, problem))
    }
}

/// Lends a mapped file to the decoder, which then copies no tensor.
struct MappedBytes(Arc<dyn Storage>);

impl AsRef<[u8]> for MappedBytes {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

/// A file that is being read.
struct Reader<'a, 'f> {
    folder: &'a mut Folder<'f>,
    /// The model's own folder within `folder`, to which external data is relative.
    inner: PathBuf,
    path: PathBuf,
    main: Arc<dyn Storage>,
    /// The files of external data, by their real paths.
    external: BTreeMap<PathBuf, Arc<dyn Storage>>,
    weights: Weights,
    /// The bytes of the tensors so far that had to be converted.
    converted: usize,
}

impl Reader<'_, '_> {
    fn read(mut self) -> Imported<OnnxFile> {
        let is_pointer = self.main.bytes().starts_with(b"version https://git-lfs");
        require(!is_pointer, "this is a Git LFS pointer, not the model; run `git lfs pull`")?;
        let model = proto::Model::decode(Bytes::from_owner(MappedBytes(self.main.clone())))?;
        let graph = model.graph.ok_or("the file holds no ONNX graph")?;
        let opset = model.opsets.iter().find(|opset| is_default(&opset.domain));
        let opset = opset.map_or(FIRST_OPSET, |opset| opset.version);
        require(
            opset >= FIRST_OPSET,
            format_args!(
                "opset {opset} is older than {FIRST_OPSET}; convert it with onnx.version_converter"
            ),
        )?;

        let mut constants = HashMap::new();
        for tensor in decoded::<proto::Tensor>(graph.initializers, MAX_NODES, "initializers")? {
            let tensor = tensor?;
            constants.insert(tensor.name.clone(), self.constant(&tensor.name, &tensor, true));
        }
        let mut nodes = Vec::new();
        for node in decoded(graph.nodes, MAX_NODES, "nodes")? {
            let mut node = self.node(node?)?;
            match (node.op.as_str(), &node.outputs[..], node.tensor.take()) {
                ("Constant", [name], Some(tensor)) => _ = constants.insert(name.clone(), tensor),
                (.., tensor) => nodes.push(Node { tensor, ..node }),
            }
        }
        let inputs = decoded(graph.inputs, MAX_NODES, "inputs")?.collect::<Imported<_>>()?;
        let outputs = decoded::<proto::ValueInfo>(graph.outputs, MAX_NODES, "outputs")?;
        let outputs = outputs.map(|output| Ok(output?.name)).collect::<Imported<_>>()?;
        Ok(OnnxFile { opset, nodes, inputs, outputs, constants, weights: self.weights })
    }

    fn node(&mut self, node: proto::Node) -> Imported<Node> {
        let proto::Node { inputs, outputs, name, op, attributes, domain } = node;
        let attributes: Vec<proto::Attribute> =
            decoded(attributes, MAX_ATTRIBUTES, "attributes in a node")?
                .collect::<Imported<_>>()?;
        let result = outputs.first().cloned().unwrap_or_default();
        let value = attributes.iter().find(|attribute| attribute.name == "value");
        let tensor =
            value.and_then(|x| x.tensor.as_ref()).map(|x| self.constant(&result, x, false));
        let name = if name.is_empty() { result } else { name };
        require(name.len() <= MAX_NAME_BYTES, format_args!("`{}` is too long", excerpt(&name)))?;
        let op = if is_default(&domain) { op } else { format!("{domain}.{op}") };
        Ok(Node { name, op, inputs, outputs, attributes, tensor })
    }

    fn constant(
        &mut self,
        name: &str,
        tensor: &proto::Tensor,
        is_initializer: bool,
    ) -> Imported<Constant> {
        let (elem, bits) = Elem::of(tensor.data_type.into())?;
        require(tensor.dims.len() <= MAX_RANK, "it has too many axes")?;
        let shape = tensor.dims.iter().map(|&len| usize::try_from(len).ok());
        let shape: Vec<_> = shape.collect::<Option<_>>().ok_or("it has a negative size")?;
        if shape.contains(&0) {
            return Ok(Constant::Known(Array::known(elem, &shape, Vec::new())));
        }
        let count = Spec::new(DType::F32, shape.clone())?.elements();
        let (storage, offset) = self.data(tensor, bits, (count * bits).div_ceil(8))?;
        if elem != Elem::Float || bits == 64 {
            // Tensors may share their external data, but not so often that copies fill the memory.
            self.converted += count * bits / 8;
            let mapped: usize = self.external.values().chain([&self.main]).map(|x| x.size()).sum();
            require(self.converted <= 16 * mapped, "too many tensors share its data")?;
        }
        let bytes = &storage.bytes()[offset..];
        let view =
            |dtype| Tensor::view(Spec { dtype, shape: shape.clone() }, storage.clone(), offset);
        let integers = || (0..count).map(|index| integer(bytes, index, elem, bits));
        let floats = match (elem, bits) {
            (Elem::Float, 16) if tensor.data_type == Elem::BFLOAT16 => view(DType::BF16),
            (Elem::Float, 16) => view(DType::F16),
            (Elem::Float, 32) => view(DType::F32),
            (Elem::Float, _) => {
                let doubles = bytes.as_chunks().0[..count].iter();
                Tensor::from_f32(&shape, doubles.map(|&x| f64::from_le_bytes(x) as f32).collect())
            }
            (_, ..=8) => {
                let halves = Vec::from_iter((-128..=255_i16).map(|x| f16::from_f32(x.into())));
                let halves = Vec::from_iter(integers().map(|x| halves[(x + 128) as usize]));
                Tensor::new(DType::F16, &shape, halves)
            }
            _ => Tensor::from_f32(&shape, integers().map(|x| x as f32).collect()),
        }?;
        let is_known = count <= if elem == Elem::Float { MAX_KNOWN_FLOATS } else { MAX_KNOWN };
        // The small results of `Constant` nodes are shapes and the like, and no weights.
        if !is_known || is_initializer {
            self.weights.tensors.insert(name.into(), floats.clone());
        }
        let known = |items| Ok(Constant::Known(Array::known(elem, &shape, items)));
        match elem {
            Elem::Float if is_known => {
                known(floats.to_f32().into_iter().map(Scalar::Float).collect())
            }
            Elem::Float => Ok(Constant::Weight(elem, floats)),
            _ if is_known => known(integers().map(Scalar::Int).collect()),
            // Large 32-bit integers are quantized biases, which become floats in any case.
            _ if bits == 64 && integers().any(|x| x.unsigned_abs() > MAX_EXACT) => {
                refuse(format_args!("it has integers beyond {MAX_EXACT}"))
            }
            _ => Ok(Constant::Weight(elem, floats)),
        }
    }

    /// Returns the storage that has a tensor's `len` bytes, and where they start.
    fn data(
        &mut self,
        tensor: &proto::Tensor,
        bits: usize,
        len: usize,
    ) -> Imported<(Arc<dyn Storage>, usize)> {
        let (storage, offset, stated) = if tensor.location == 1 {
            let entry = |key| tensor.external.iter().find(|x| x.key == key).map(|x| &x.value);
            let number = |key| entry(key).map(|text| text.parse::<usize>()).transpose();
            let (Some(location), Ok(offset), Ok(stated)) =
                (entry("location"), number("offset"), number("length"))
            else {
                return refuse("its external data has no valid location, offset and length");
            };
            (self.external(location)?, offset.unwrap_or(0), stated.unwrap_or(len))
        } else if tensor.raw.is_empty() {
            let bytes = listed(tensor, bits);
            let stated = bytes.len();
            (Arc::new(bytes) as Arc<dyn Storage>, 0, stated)
        } else {
            let offset = tensor.raw.as_ptr().addr().wrapping_sub(self.main.bytes().as_ptr().addr());
            (self.main.clone(), offset, tensor.raw.len())
        };
        let found = stated.min(storage.size().saturating_sub(offset));
        require(found == len, format_args!("its shape calls for {len} bytes, but it has {found}"))?;
        Ok((storage, offset))
    }

    /// Maps a file of external data, which must lie within the model's folder.
    fn external(&mut self, location: &str) -> Imported<Arc<dyn Storage>> {
        let plain = |error: Error| Refusal(error.to_string());
        let name = self.inner.join(location.trim_start_matches("./"));
        let path = self.folder.require(&name.to_string_lossy()).map_err(plain)?;
        // A link may lead only to where the model itself is, as those in the Hub's cache do.
        let real = |path: &Path| path.canonicalize().map_err(Error::io(path)).map_err(plain);
        let [data, model] = [real(&path)?, real(&self.path)?];
        let own = real(&self.path.with_file_name("."))?;
        let is_inside = data.starts_with(own) || data.parent() == model.parent();
        require(
            is_inside,
            format_args!("`{}` leads outside the model's folder", excerpt(location)),
        )?;
        if !self.external.contains_key(&data) {
            self.external.insert(data.clone(), self.weights.files.map(&path).map_err(plain)?);
        }
        Ok(self.external[&data].clone())
    }
}

fn is_default(domain: &str) -> bool {
    ["", "ai.onnx"].contains(&domain)
}

/// Decodes a list of messages one by one, unless it has more than `most`.
fn decoded<T: Message + Default>(
    list: Vec<Bytes>,
    most: usize,
    what: &str,
) -> Imported<impl Iterator<Item = Imported<T>> + use<T>> {
    require(list.len() <= most, format_args!("the model is over the limit of {most} {what}"))?;
    Ok(list.into_iter().map(|bytes| Ok(T::decode(bytes)?)))
}

/// Returns the elements that a tensor lists by their type, as it would have them raw.
fn listed(tensor: &proto::Tensor, bits: usize) -> Vec<u8> {
    let floats = tensor.floats.iter().map(|x| u64::from(x.to_bits()));
    let words = (floats.chain(tensor.doubles.iter().map(|x| x.to_bits())))
        .chain(tensor.int32s.iter().map(|&x| x as u64))
        .chain(tensor.int64s.iter().map(|&x| x as u64))
        .chain(tensor.uint64s.iter().copied());
    words.flat_map(|word| word.to_le_bytes().into_iter().take(bits.div_ceil(8))).collect()
}

/// Reads one of the packed integers of `bytes`.
fn integer(bytes: &[u8], index: usize, elem: Elem, bits: usize) -> i64 {
    let mut word = [0; 8];
    word[..bits.div_ceil(8)].copy_from_slice(&bytes[index * bits / 8..][..bits.div_ceil(8)]);
    let at_top = u64::from_le_bytes(word) >> (index * bits % 8) << (64 - bits);
    match elem {
        Elem::Int { signed: true, .. } => at_top as i64 >> (64 - bits),
        Elem::Bool => (at_top != 0).into(),
        _ => i64::try_from(at_top >> (64 - bits)).unwrap_or(i64::MAX),
    }
}
