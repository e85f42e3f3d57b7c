//! Values of model.toml that are more than a number or a text.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use bytesize::ByteSize;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use crate::error::excerpt;
use crate::formats::model_toml::settings::explain;

/// A number of bytes, written with its unit: `8GiB`, `7.5 GB`, `512mb`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        // Nobody who writes `--vram 8` means bytes, and the unit should not be guessed.
        let has_unit = text == "0" || text.ends_with(char::is_alphabetic);
        let size = text.parse::<ByteSize>().ok().filter(|_| has_unit);
        size.map(|size| Self(size.as_u64())).ok_or_else(|| {
            format!("expected a size with its unit, such as 8GiB or 500MB, not `{}`", excerpt(text))
        })
    }
}

impl Serialize for Size {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(&format_args!("{}B", self.0))
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        parse_written(input)
    }
}

/// A [`Size`], or a percentage of some whole.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amount {
    Size(Size),
    /// From 0 to 100.
    Percent(f64),
}

impl Amount {
    /// Returns the amount in bytes. A percentage is taken of `whole` bytes.
    pub fn of(self, whole: u64) -> u64 {
        match self {
            Self::Size(size) => size.0,
            Self::Percent(percent) => (whole as f64 * (percent / 100.0)).ceil() as u64,
        }
    }
}

impl FromStr for Amount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some(number) = text.trim().strip_suffix('%') else {
            return text.parse().map(Self::Size);
        };
        let percent = number.trim().parse().ok().filter(|x| (0.0..=100.0).contains(x));
        percent.map(Self::Percent).ok_or_else(|| "expected from 0% to 100%".into())
    }
}

impl Serialize for Amount {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Size(size) => size.serialize(output),
            Self::Percent(percent) => output.collect_str(&format_args!("{percent}%")),
        }
    }
}

impl<'de> Deserialize<'de> for Amount {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        parse_written(input)
    }
}

/// How a model is divided among several devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Split {
    /// The planner chooses.
    Auto,
    /// Each device holds a run of layers.
    Layer,
    /// Each device holds a share of every layer.
    Tensor,
    /// The first device runs the model, and the others serve as more expert cache.
    Experts,
}

/// Where drafted tokens come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Draft {
    /// The engine chooses.
    Auto,
    None,
    /// What followed the same tokens earlier in the context.
    Suffix,
    /// The model's multi-token-prediction head.
    Mtp,
}

/// Where weights that the host reads are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Residence {
    /// Read in at the start.
    Ram,
    /// Left in their file, and paged in as they are used.
    Disk,
}

/// Where a model's vision tower runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum VisionDevice {
    /// On the model's first device, where it stays.
    Main,
    /// On that device, in memory that the expert cache lends while it runs.
    Borrowed,
    /// On the CPU.
    Cpu,
}

/// A LoRA adapter and its strength, written as `PATH` or `PATH:SCALE`.
#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    /// A PEFT folder, a GGUF file, or `hf:owner/name[/file.gguf]`.
    pub path: PathBuf,
    /// The factor on the adapter's changes. At 1 they are as trained.
    pub scale: f32,
}

impl FromStr for Lora {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let scaled = text.rsplit_once(':').and_then(|(path, x)| Some((path, x.parse().ok()?)));
        let (path, scale): (&str, f32) = scaled.unwrap_or((text, 1.0));
        if path.is_empty() || !scale.is_finite() {
            return Err(format!("expected PATH or PATH:SCALE, not `{}`", excerpt(text)));
        }
        Ok(Self { path: path.into(), scale })
    }
}

impl fmt::Display for Lora {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.path.display(), self.scale)
    }
}

impl Serialize for Lora {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(self)
    }
}

/// Reads one adapter, or a list of them.
pub(crate) fn adapters<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Vec<Lora>>, D::Error> {
    let items = match Value::deserialize(input)? {
        Value::Null => return Ok(None),
        Value::Array(items) => items,
        value => vec![value],
    };
    let read = |item: Value| match item {
        Value::String(text) => text.parse::<Lora>().map_err(D::Error::custom),
        _ => Err(D::Error::custom("expected \"PATH\" or \"PATH:SCALE\", or a list of them")),
    };
    items.into_iter().map(read).collect::<Result<_, _>>().map(Some)
}

macro_rules! from_word {
    ($($choice:ty),*) => {$(
        impl FromStr for $choice {
            type Err = String;

            fn from_str(word: &str) -> Result<Self, String> {
                Self::deserialize(Value::from(word)).map_err(|error| explain(&error.to_string()))
            }
        }
    )*};
}

from_word!(Split, Draft);

fn text_of(value: Value) -> String {
    match value {
        Value::String(text) => text,
        other => other.to_string(),
    }
}

/// Reads a value through its `FromStr`.
fn parse_written<'de, T: FromStr<Err = String>, D: Deserializer<'de>>(
    input: D,
) -> Result<T, D::Error> {
    text_of(Value::deserialize(input)?).parse().map_err(D::Error::custom)
}

/// Reads one whole number, a list of them, or a text in which commas separate them.
pub(crate) fn counts<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Vec<usize>>, D::Error> {
    let items: Vec<String> = match Value::deserialize(input)? {
        Value::Null => return Ok(None),
        Value::Array(items) => items.into_iter().map(text_of).collect(),
        value => text_of(value).split(',').map(str::to_owned).collect(),
    };
    let counts = items.iter().map(|item| item.trim().parse::<u32>().ok().map(|x| x as usize));
    let counts = counts.collect::<Option<Vec<_>>>().filter(|counts| !counts.is_empty());
    counts.map(Some).ok_or_else(|| D::Error::custom("expected whole numbers, such as 20,12"))
}

/// Reads a table of whole numbers, or a text such as `a=1,b=2`.
pub(crate) fn named_counts<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<BTreeMap<String, usize>>, D::Error> {
    let entry = |entry: &str| {
        let (name, count) = entry.split_once('=')?;
        Some((name.trim().to_owned(), count.trim().parse().ok()?))
    };
    let table = match Value::deserialize(input)? {
        Value::Null => return Ok(None),
        Value::String(text) => text.split(',').map(entry).collect(),
        table => BTreeMap::deserialize(table).ok(),
    };
    let expected = "expected names with whole numbers, such as matvec_threads=256,flash_block=64";
    table.map(Some).ok_or_else(|| D::Error::custom(expected))
}
