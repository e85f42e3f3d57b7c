//! Edits the keys and tensors of a fixture's GGUF.

use std::collections::BTreeMap;
use std::mem::take;

use strata_models::{Checkpoint, Result};

use crate::support::*;

const ALIGNMENT: usize = 32;

#[derive(Clone, Debug)]
pub enum Value {
    U32(u32),
    F32(f32),
    Bool(bool),
    Text(&'static str),
    List(Vec<Value>),
    /// A value's type and bytes, as the fixture has them.
    Stored(u32, Vec<u8>),
}

impl Value {
    fn encoded(&self) -> (u32, Vec<u8>) {
        match self {
            Self::U32(number) => (4, number.to_le_bytes().into()),
            Self::F32(number) => (6, number.to_le_bytes().into()),
            Self::Bool(flag) => (7, vec![u8::from(*flag)]),
            Self::Text(text) => (8, string(text)),
            Self::List(items) => {
                let mut bytes = items[0].encoded().0.to_le_bytes().to_vec();
                bytes.extend((items.len() as u64).to_le_bytes());
                bytes.extend(items.iter().flat_map(|item| item.encoded().1));
                (9, bytes)
            }
            Self::Stored(kind, bytes) => (*kind, bytes.clone()),
        }
    }
}

#[derive(Clone)]
pub struct Tensor {
    /// The innermost axis is first.
    pub dims: Vec<u64>,
    pub kind: u32,
    pub bytes: Vec<u8>,
}

pub struct Gguf {
    pub keys: BTreeMap<String, Value>,
    pub tensors: BTreeMap<String, Tensor>,
    architecture: String,
}

impl Gguf {
    pub fn of(name: &str) -> Self {
        let file = std::fs::read(fixture(name).join("model.gguf")).unwrap();
        let mut reader = Reader(&file[8..]);
        let [tensor_count, key_count] = [reader.u64(), reader.u64()];
        let keys = BTreeMap::from_iter((0..key_count).map(|_| {
            let key = reader.string();
            let kind = reader.u32();
            let start = reader.0;
            reader.skip_value(kind);
            (key, Value::Stored(kind, start[..start.len() - reader.0.len()].to_vec()))
        }));
        let descriptions = Vec::from_iter((0..tensor_count).map(|_| {
            let name = reader.string();
            let dims = Vec::from_iter((0..reader.u32()).map(|_| reader.u64()));
            (name, dims, reader.u32(), reader.u64() as usize)
        }));
        let data = &file[(file.len() - reader.0.len()).next_multiple_of(ALIGNMENT)..];
        let tensors = descriptions.into_iter().map(|(name, dims, kind, offset)| {
            let elements = dims.iter().product::<u64>() as usize;
            let len = match kind {
                0 => 4 * elements,
                1 | 30 => 2 * elements,
                39 => 17 * elements / 32,
                _ => panic!("{name} has type {kind}"),
            };
            (name, Tensor { dims, kind, bytes: data[offset..][..len].to_vec() })
        });
        let architecture = Reader(&keys["general.architecture"].encoded().1).string();
        Self { keys, tensors: tensors.collect(), architecture }
    }

    /// Returns the value of `key` under the architecture's name.
    pub fn get(&self, key: &str) -> Value {
        self.keys[&format!("{}.{key}", self.architecture)].clone()
    }

    pub fn size(&self, key: &str) -> usize {
        Reader(&self.get(key).encoded().1).u32() as usize
    }

    pub fn set(&mut self, key: &str, value: Value) {
        self.keys.insert(format!("{}.{key}", self.architecture), value);
    }

    pub fn set_if_absent(&mut self, key: &str, value: Value) {
        self.keys.entry(format!("{}.{key}", self.architecture)).or_insert(value);
    }

    pub fn add_f32(&mut self, name: &str, values: &[f32]) {
        let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        self.tensors
            .insert(name.into(), Tensor { dims: vec![values.len() as u64], kind: 0, bytes });
    }

    /// Adds `more` to the end of a list that the fixture has.
    pub fn extend_list(&mut self, key: &str, more: &[Value]) {
        let Some(Value::Stored(_, bytes)) = self.keys.get_mut(key) else { panic!("no {key}") };
        let len = Reader(&bytes[4..]).u64() + more.len() as u64;
        bytes[4..12].copy_from_slice(&len.to_le_bytes());
        bytes.extend(more.iter().flat_map(|item| item.encoded().1));
    }

    /// Replaces `old` in the names of all keys and tensors.
    pub fn rename(&mut self, old: &str, new: &str) {
        self.keys =
            take(&mut self.keys).into_iter().map(|x| (x.0.replace(old, new), x.1)).collect();
        self.tensors =
            take(&mut self.tensors).into_iter().map(|x| (x.0.replace(old, new), x.1)).collect();
    }

    /// Opens the file under a name without an extension, as Ollama stores it.
    pub fn open(&self) -> Result<Checkpoint> {
        let mut file = b"GGUF\x03\0\0\0".to_vec();
        file.extend((self.tensors.len() as u64).to_le_bytes());
        file.extend((self.keys.len() as u64).to_le_bytes());
        for (key, value) in &self.keys {
            let (kind, bytes) = value.encoded();
            file.extend([string(key), kind.to_le_bytes().into(), bytes].concat());
        }
        let mut data = Vec::<u8>::new();
        for (name, tensor) in &self.tensors {
            file.extend(string(name));
            file.extend((tensor.dims.len() as u32).to_le_bytes());
            file.extend(tensor.dims.iter().flat_map(|len| len.to_le_bytes()));
            file.extend(tensor.kind.to_le_bytes());
            file.extend((data.len() as u64).to_le_bytes());
            data.extend(&tensor.bytes);
            data.resize(data.len().next_multiple_of(ALIGNMENT), 0);
        }
        file.resize(file.len().next_multiple_of(ALIGNMENT), 0);
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("sha256-0123");
        std::fs::write(&path, [file, data].concat()).unwrap();
        try_open(path)
    }
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes()[..], text.as_bytes()].concat()
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn bytes(&mut self, len: usize) -> &'a [u8] {
        self.0.split_off(..len).unwrap()
    }

    fn u32(&mut self) -> u32 {
        u32::from_le_bytes(self.bytes(4).try_into().unwrap())
    }

    fn u64(&mut self) -> u64 {
        u64::from_le_bytes(self.bytes(8).try_into().unwrap())
    }

    fn string(&mut self) -> String {
        let len = self.u64() as usize;
        String::from_utf8_lossy(self.bytes(len)).into_owned()
    }

    fn skip_value(&mut self, kind: u32) {
        match kind {
            0 | 1 | 7 => _ = self.bytes(1),
            2 | 3 => _ = self.bytes(2),
            4..=6 => _ = self.bytes(4),
            8 => _ = self.string(),
            9 => {
                let kind = self.u32();
                (0..self.u64()).for_each(|_| self.skip_value(kind));
            }
            _ => _ = self.bytes(8),
        }
    }
}
