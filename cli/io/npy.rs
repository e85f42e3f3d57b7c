//! Whole tensors in NumPy's .npy files.

use std::error::Error;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;

use npyz::half::f16;
use npyz::{Deserialize, NpyFile, Order, TypeChar, WriteOptions, WriterBuilder};
use strata_core::{DType, Spec, Tensor};

use crate::failure::{Failure, Result};

/// A result whose error says what is wrong with a file, without naming the file.
type Decoded<T> = std::result::Result<T, Box<dyn Error>>;

/// Far more than a plain array needs. Parsing a header takes time and stack.
const MAX_HEADER_BYTES: u32 = 4096;

/// Reads floats of any width for an `F32` input, and booleans or integers of any width for a `U32`
/// one.
pub fn read(path: &Path, dtype: DType) -> Result<Tensor> {
    decode(path, dtype).map_err(|problem| Failure::input(format!("{}: {problem}", path.display())))
}

fn decode(path: &Path, dtype: DType) -> Decoded<Tensor> {
    let mut reader = BufReader::new(File::open(path)?);
    check_header(reader.fill_buf()?)?;
    let file = NpyFile::new(reader)?;
    let spec = Spec::new(dtype, file.shape().iter().map(|&len| len as usize).collect())?;
    let npyz::DType::Plain(found) = file.dtype() else {
        return Err("holds records, not plain numbers".into());
    };
    let shape = &spec.shape;
    Ok(match (dtype, found.type_char(), found.size_field()) {
        (DType::F32, TypeChar::Float, 2) => {
            Tensor::from_f32(shape, elements(file, &spec, float::<f16>)?)
        }
        (DType::F32, TypeChar::Float, 4) => {
            Tensor::from_f32(shape, elements(file, &spec, float::<f32>)?)
        }
        (DType::F32, TypeChar::Float, 8) => {
            Tensor::from_f32(shape, elements(file, &spec, float::<f64>)?)
        }
        (DType::U32, kind @ (TypeChar::Int | TypeChar::Uint), bytes) => {
            let ids = match (kind, bytes) {
                (TypeChar::Int, 1) => elements(file, &spec, id::<i8>),
                (TypeChar::Int, 2) => elements(file, &spec, id::<i16>),
                (TypeChar::Int, 4) => elements(file, &spec, id::<i32>),
                (TypeChar::Int, _) => elements(file, &spec, id::<i64>),
                (_, 1) => elements(file, &spec, id::<u8>),
                (_, 2) => elements(file, &spec, id::<u16>),
                (_, 4) => elements(file, &spec, id::<u32>),
                _ => elements(file, &spec, id::<u64>),
            };
            Tensor::from_u32(shape, ids?)
        }
        (DType::U32, TypeChar::Bool, _) => {
            Tensor::from_u32(shape, elements(file, &spec, id::<bool>)?)
        }
        (_, kind, bytes) => {
            let needs = if dtype == DType::F32 { "floats" } else { "whole numbers" };
            let found = format!("{kind:?}{} ('{found}')", 8 * bytes).to_lowercase();
            Err(format!("holds {found}, but the input is {dtype}; save it as an array of {needs}"))?
        }
    }?)
}

/// Refuses a header that is too long or too deeply nested to describe a plain array.
fn check_header(start: &[u8]) -> Decoded<()> {
    let len = match start.strip_prefix(b"\x93NUMPY") {
        Some(&[1, _, a, b, ..]) => u16::from_le_bytes([a, b]).into(),
        Some(&[_, _, a, b, c, d, ..]) => u32::from_le_bytes([a, b, c, d]),
        _ => return Err("not a .npy file; write one with numpy.save".into()),
    };
    let brackets = start.iter().take(len as usize).filter(|byte| b"([{".contains(byte));
    match len <= MAX_HEADER_BYTES && brackets.count() <= 8 {
        true => Ok(()),
        false => Err("its header does not describe a plain array".into()),
    }
}

/// Reads and converts the elements, and returns them in C order. Memory grows with what the file
/// holds, not with what its header claims.
fn elements<T: Deserialize, U: Copy>(
    file: NpyFile<impl Read>,
    spec: &Spec,
    convert: fn(T) -> std::result::Result<U, String>,
) -> Decoded<Vec<U>> {
    let order = file.order();
    let strides = file.strides().to_vec();
    let mut values = Vec::new();
    for value in file.data()? {
        let cut = |error| {
            format!("ends after {} of {} elements ({error})", values.len(), spec.elements())
        };
        values.push(convert(value.map_err(cut)?)?);
    }
    if order == Order::C {
        return Ok(values);
    }
    let steps = spec.strides();
    let stored_at = |flat: usize| -> usize {
        let axes = steps.iter().zip(&spec.shape).zip(&strides);
        axes.map(|((step, len), &stride)| flat / step % len * stride as usize).sum()
    };
    Ok((0..values.len()).map(|flat| values[stored_at(flat)]).collect())
}

/// Converts a float to `f32`, and refuses NaN and overflow. An infinity is kept, since masks are
/// made of them.
fn float<T: Into<f64>>(value: T) -> std::result::Result<f32, String> {
    match value.into() {
        wide if wide.is_infinite() || (wide as f32).is_finite() => Ok(wide as f32),
        wide => Err(format!("holds {wide:e}, which is not a number that fits an f32")),
    }
}

fn id<T: Into<i128>>(value: T) -> std::result::Result<u32, String> {
    let wide = value.into();
    u32::try_from(wide).map_err(|_| format!("holds {wide}, but ids go from 0 to {}", u32::MAX))
}

pub fn write(path: &Path, tensor: &Tensor) -> Result {
    let shape: Vec<_> = tensor.shape().iter().map(|&len| len as u64).collect();
    let bytes = match tensor.to_u32() {
        Ok(ids) => encode(&shape, ids),
        Err(_) => encode(&shape, tensor.to_f32()),
    };
    let describe = |error| format!("cannot write {}: {error}", path.display());
    // A path that cannot be created is the user's mistake, but a full disk is not.
    let mut file = File::create(path).map_err(|error| Failure::input(describe(error)))?;
    bytes.and_then(|bytes| file.write_all(&bytes)).map_err(|error| Failure::system(describe(error)))
}

fn encode<T: npyz::AutoSerialize>(shape: &[u64], values: Vec<T>) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut writer =
        WriteOptions::new().default_dtype().shape(shape).writer(&mut bytes).begin_nd()?;
    writer.extend(values)?;
    writer.finish()?;
    Ok(bytes)
}
