//! model.toml: which model to run, and how.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use toml::de::DeTable;

use crate::error::{Error, Result, excerpt, suggestion};
use crate::formats::folder::{Room, hub_address};
use crate::formats::hub_name::hub_name;
use crate::formats::model_toml::graph::{GraphFile, TABLES};
use crate::formats::model_toml::values::{
    Amount, Draft, Lora, Residence, Size, Split, VisionDevice, adapters, counts, named_counts,
};
use crate::formats::text_file::{normalize_text, read_text_up_to};
use crate::text::chat::Reasoning;

pub(crate) const FORMAT_VERSION: u32 = 1;
const CACHE_FOLDER_KEY: &str = "prompt_cache_dir";
const MAX_FILE_BYTES: u64 = 16 << 20;

/// The contents of a model.toml. A key left out is `None`: the model or the engine chooses.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Settings {
    /// The `[model]` table.
    pub model: ModelSettings,
    /// The `[generate]` table.
    pub generate: GenerateSettings,
    /// The `[runtime]` table.
    pub runtime: RuntimeSettings,
    version: Option<u32>,
}

/// What to load.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ModelSettings {
    /// A GGUF or ONNX file, a Hugging Face folder, or `hf:owner/name[/file.gguf]`.
    pub weights: Option<PathBuf>,
    /// A file that holds the multi-token-prediction head, where `weights` lacks it.
    pub draft_weights: Option<PathBuf>,
    /// The GGUF that holds the vision tower, if it is not the `mmproj` file beside `weights`.
    pub mmproj: Option<PathBuf>,
    /// Whether a model that can see takes images. By default it does.
    pub vision: Option<bool>,
    /// The most tokens for one image. A larger image is scaled down.
    #[serde(deserialize_with = "at_least_one")]
    pub max_image_tokens: Option<usize>,
    /// LoRA adapters to apply to the weights. The file may give one, or a list.
    #[serde(deserialize_with = "adapters")]
    pub lora: Option<Vec<Lora>>,
    /// A Jinja file to use in place of the model's own chat template.
    pub chat_template: Option<PathBuf>,
    /// The most tokens in one sequence, prompt included.
    #[serde(deserialize_with = "at_least_one")]
    pub context: Option<usize>,
    /// Extends the model's context this many times by YaRN.
    #[serde(deserialize_with = "growth")]
    pub yarn_factor: Option<f32>,
    /// The context that YaRN extends, if it is not the one that the model's files state.
    #[serde(deserialize_with = "at_least_one")]
    pub yarn_original_context: Option<usize>,
    /// The number format of the KV cache.
    pub kv: Option<String>,
    /// The memory for which a quantization is chosen, if `weights` names none. It is not a key.
    #[serde(skip)]
    pub room: Option<Room>,
    #[serde(skip)]
    pub(crate) graph: Option<Arc<GraphFile>>,
}

/// What to generate.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct GenerateSettings {
    /// The user's message, or with `raw` the text to continue.
    pub prompt: Option<String>,
    /// The system message.
    pub system: Option<String>,
    /// Skip the chat template, and read special tokens in the prompt as such.
    pub raw: Option<bool>,
    /// How long a model that can think should do so.
    pub reasoning: Option<Reasoning>,
    /// The most tokens to generate.
    pub max_new: Option<usize>,
    /// Go on past stop tokens.
    pub ignore_eos: Option<bool>,
    /// Divides the logits; 0 always takes the likeliest token.
    #[serde(deserialize_with = "not_negative")]
    pub temperature: Option<f32>,
    /// Sample among this many tokens; 0 for all.
    pub top_k: Option<usize>,
    /// Sample among the likeliest tokens that hold this much probability.
    #[serde(deserialize_with = "probability")]
    pub top_p: Option<f32>,
    /// Drop tokens less likely than this fraction of the likeliest.
    #[serde(deserialize_with = "probability")]
    pub min_p: Option<f32>,
    /// Keys the random numbers.
    pub seed: Option<u64>,
    /// Scales down the logits of tokens seen before; 1 is off.
    #[serde(deserialize_with = "positive")]
    pub repetition_penalty: Option<f32>,
    /// Subtracted once from the logit of each token generated so far.
    #[serde(deserialize_with = "finite")]
    pub presence_penalty: Option<f32>,
    /// Subtracted from a token's logit for each time it was generated.
    #[serde(deserialize_with = "finite")]
    pub frequency_penalty: Option<f32>,
    /// The three penalties count this many of the latest tokens; -1 is no window.
    #[serde(deserialize_with = "window")]
    pub repeat_last_n: Option<i32>,
    /// The DRY penalty for extending a repeat of the allowed length; 0 is off.
    #[serde(deserialize_with = "not_negative")]
    pub dry_multiplier: Option<f32>,
    /// Multiplies the DRY penalty for each further token of the repeat.
    #[serde(deserialize_with = "growth")]
    pub dry_base: Option<f32>,
    /// DRY leaves repeats of fewer tokens alone.
    pub dry_allowed_length: Option<usize>,
    /// DRY searches this many of the latest tokens; -1 for all.
    #[serde(deserialize_with = "window")]
    pub dry_penalty_last_n: Option<i32>,
    /// The texts that end a repeat for DRY.
    pub dry_sequence_breakers: Option<Vec<String>>,
    /// Stop when the output starts to repeat itself.
    pub stop_on_loop: Option<bool>,
    /// Where drafted tokens come from.
    pub draft: Option<Draft>,
    /// The most tokens drafted for one step.
    #[serde(deserialize_with = "at_least_one")]
    pub draft_length: Option<usize>,
    /// What one more row adds to the time of a decode step, as a share of it.
    #[serde(deserialize_with = "probability")]
    pub draft_cost: Option<f32>,
}

/// Where and how to run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct RuntimeSettings {
    /// The backend's name.
    pub backend: Option<String>,
    /// The devices to use, separated by commas. The file may also give a number or a list.
    #[serde(deserialize_with = "comma_separated")]
    pub device: Option<String>,
    /// Whether steps run eagerly or from recordings.
    pub mode: Option<String>,
    /// The number of CPU threads.
    #[serde(deserialize_with = "at_least_one")]
    pub threads: Option<usize>,
    /// How many replies a server generates at once.
    #[serde(deserialize_with = "at_least_one")]
    pub sequences: Option<usize>,
    /// The most prompt tokens in one step.
    #[serde(deserialize_with = "at_least_one")]
    pub prefill_chunk: Option<usize>,
    /// The most tokens in a step that borrows no memory from the expert cache.
    #[serde(deserialize_with = "at_least_one")]
    pub reserved_chunk: Option<usize>,
    /// The tokens that a KV cache which grows has room for at the start.
    #[serde(deserialize_with = "at_least_one")]
    pub reserved_tokens: Option<usize>,
    /// Whether neighbouring nodes run as one kernel.
    pub fuse: Option<bool>,
    /// The most seconds that opening the device, or any wait for it, may take.
    #[serde(deserialize_with = "at_least_one")]
    pub deadline: Option<usize>,
    /// The seconds after which the driver resets a busy GPU, or 0 if it never does.
    pub driver_timeout: Option<u32>,
    /// Whether GPUs copy directly to each other where their driver offers that.
    pub peer_copies: Option<bool>,
    /// The most memory to use on each device, the driver's own share included.
    pub vram: Option<Size>,
    /// The most RAM to use.
    pub ram: Option<Size>,
    /// What to leave free on each device.
    pub reserve: Option<Size>,
    /// How several devices share the model.
    pub split: Option<Split>,
    /// The number of layers on each device. The rest run on the CPU.
    #[serde(deserialize_with = "counts")]
    pub layers: Option<Vec<usize>>,
    /// Each device's part of a tensor split, in proportion.
    #[serde(deserialize_with = "counts")]
    pub shares: Option<Vec<usize>>,
    /// The expert cache of each device: a size, or a percentage of the experts that it serves.
    pub expert_cache: Option<Amount>,
    /// Where experts are kept when they are not on a device.
    pub experts: Option<Residence>,
    /// The share of missed experts that cross the bus. The CPU computes the others.
    #[serde(deserialize_with = "probability")]
    pub bus_share: Option<f32>,
    /// A file that tells which experts were used most, for the expert cache to start from.
    pub expert_profile: Option<PathBuf>,
    /// Where a model's table of n-grams is kept.
    pub ngram_table: Option<Residence>,
    /// Where the vision tower runs.
    pub vision_device: Option<VisionDevice>,
    /// How many layers keep their KV in RAM.
    pub kv_in_ram: Option<usize>,
    /// Where the CPU's weights other than experts are kept.
    pub cpu_weights: Option<Residence>,
    /// A run stops when less RAM than this is available.
    pub ram_floor: Option<Size>,
    /// Values for the knobs of the device's kernels, by name.
    #[serde(deserialize_with = "named_counts")]
    pub tuning: Option<BTreeMap<String, usize>>,
    /// The card whose kernels and tile sizes a GPU takes in place of its own, such as `gfx1030`.
    pub kernels_for: Option<String>,
    /// Whether to use what `calibrate` has saved.
    pub calibration: Option<bool>,
    /// Steps of up to this many rows are recorded.
    pub recorded_rows: Option<usize>,
    /// The tokens in the KV cache that all sequences share.
    #[serde(deserialize_with = "at_least_one")]
    pub cache_tokens: Option<usize>,
    /// For how many earlier positions recurrent state and windows are kept, to resume from.
    pub checkpoints: Option<usize>,
    /// The most RAM in which a server keeps conversations that leave the KV cache.
    pub cache_ram: Option<Size>,
    /// A folder in which a server keeps conversations, so that they outlast a restart.
    pub prompt_cache_dir: Option<PathBuf>,
    /// The most to keep in that folder.
    pub cache_disk: Option<Size>,
}

impl ModelSettings {
    /// Returns whether `weights` names an ONNX file.
    pub(crate) fn is_onnx(&self) -> bool {
        let ending = self.weights.as_deref().and_then(Path::extension);
        ending.is_some_and(|ending| ending.eq_ignore_ascii_case("onnx"))
    }

    /// Returns the LoRA adapters, in the order given.
    pub(crate) fn adapters(&self) -> &[Lora] {
        self.lora.as_deref().unwrap_or_default()
    }

    /// Refuses any adapter, for a kind of model that would ignore it.
    pub(crate) fn refuse_adapters(&self, kind: &str) -> Result<()> {
        match self.adapters().first() {
            Some(lora) => {
                Err(Error::unsupported(lora.path.display(), format!("an adapter on {kind}"), &[]))
            }
            None => Ok(()),
        }
    }
}

impl RuntimeSettings {
    /// Returns the `deadline` key as a duration. One of more than a year counts as a year.
    pub fn deadline(&self) -> Option<std::time::Duration> {
        self.deadline.map(|seconds| std::time::Duration::from_secs(seconds.min(31_536_000) as u64))
    }
}

impl Settings {
    /// Returns the settings that a `MODEL` argument stands for: those in the file if it ends in
    /// `.toml`, and otherwise just these weights.
    pub fn for_model(model: impl AsRef<Path>) -> Result<Self> {
        let path = model.as_ref();
        if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml")) {
            return Self::parse(&read_text_up_to(path, MAX_FILE_BYTES)?, path);
        }
        let mut settings = Self::default();
        let on_hub = hub_name(path).map(|name| format!("hf:{name}").into());
        settings.model.weights = Some(on_hub.unwrap_or(path.to_owned()));
        Ok(settings)
    }

    /// Parses `text` as the model.toml at `path`, to which the paths in it are relative.
    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        let text = normalize_text(text);
        let located = |error: toml::de::Error| {
            let start = error.span().map_or(0, |span| span.start);
            let line = 1 + text.bytes().take(start).filter(|&byte| byte == b'\n').count();
            Error::invalid(format!("{}:{line}", path.display()), explain(error.message()))
        };
        // The version comes first: it is the reason why a newer file has keys unknown here.
        let mut root = DeTable::parse(&text).map_err(located)?;
        Versioned::deserialize(toml::Deserializer::from(root.clone())).map_err(located)?;
        let graph = GraphFile::take(root.get_mut(), &text, path)?;
        let mut settings = Self::deserialize(toml::Deserializer::from(root)).map_err(located)?;
        settings.model.graph = graph.map(Arc::new);
        let folder = path.parent().unwrap_or(Path::new(""));
        settings.paths().for_each(|(key, path)| *path = resolve(key, path, folder));
        Ok(settings)
    }

    /// Returns each path that is set, with its key.
    fn paths(&mut self) -> impl Iterator<Item = (&'static str, &mut PathBuf)> {
        let paths = [
            ("weights", &mut self.model.weights),
            ("draft_weights", &mut self.model.draft_weights),
            ("mmproj", &mut self.model.mmproj),
            ("chat_template", &mut self.model.chat_template),
            ("expert_profile", &mut self.runtime.expert_profile),
            (CACHE_FOLDER_KEY, &mut self.runtime.prompt_cache_dir),
        ];
        let adapters = self.model.lora.iter_mut().flatten().map(|lora| ("lora", &mut lora.path));
        paths.into_iter().filter_map(|(key, path)| Some((key, path.as_mut()?))).chain(adapters)
    }

    /// Returns whether the model generates text. An ONNX model does not, and a graph that the file
    /// spells out may not.
    pub fn is_language_model(&self) -> bool {
        self.model.graph.as_ref().map_or(!self.model.is_onnx(), |graph| graph.is_language_model())
    }

    /// Applies `KEY=VALUE`, where the key is `table.key` or just `key`. Text needs no quotes.
    pub fn set(&mut self, assignment: &str) -> Result<()> {
        let invalid = |problem| Error::invalid(format!("--set {}", excerpt(assignment)), problem);
        let Some((name, text)) = assignment.split_once('=') else {
            return Err(invalid("expected KEY=VALUE".to_owned()));
        };
        if let (Some(graph), Some((table @ ("graph" | "constants"), key))) =
            (&mut self.model.graph, name.trim().split_once('.'))
        {
            return Arc::make_mut(graph).set(table, key, text).map_err(invalid);
        }
        let (table, key) = find_key(name.trim()).map_err(invalid)?;
        let mut tree = serde_json::to_value(&*self).map_err(|error| invalid(error.to_string()))?;
        let mut with = |value| {
            tree[&table][&key] = value;
            Self::deserialize(&tree)
        };
        let changed = match serde_json::from_str(text) {
            Ok(quoted @ Value::String(_)) => with(quoted),
            Ok(Value::Null) | Err(_) => with(text.into()),
            Ok(value) => with(value.clone()).or_else(|error| with(text.into()).or(Err(error))),
        };
        let mut changed = changed.map_err(|error| invalid(explain(&error.to_string())))?;
        for (key, path) in changed.paths().filter(|(name, _)| *name == key) {
            *path = resolve(key, path, Path::new(""));
        }
        changed.model.graph = self.model.graph.take();
        *self = changed;
        Ok(())
    }
}

/// Returns what the `path` of a key means, if it is relative to `folder`. A leading `~` is the home
/// folder, unless it leads to a file to read in a folder that really has that name.
fn resolve(key: &str, path: &Path, folder: &Path) -> PathBuf {
    if hub_address(path).is_some() {
        return path.into();
    }
    let literal = folder.join(path);
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) if key == CACHE_FOLDER_KEY || !literal.exists() => home.join(rest),
        _ => literal,
    }
}

/// Returns every key with its table.
fn keys() -> Vec<(String, String)> {
    let tree = serde_json::to_value(Settings::default()).unwrap_or_default();
    let mut keys = Vec::new();
    for (table, entries) in tree.as_object().into_iter().flatten() {
        let entries = entries.as_object().into_iter().flatten();
        keys.extend(entries.map(|(key, _)| (table.clone(), key.clone())));
    }
    keys
}

fn find_key(name: &str) -> Result<(String, String), String> {
    let keys = keys();
    let spell = |(table, key): &(String, String)| {
        if name.contains('.') { format!("{table}.{key}") } else { key.clone() }
    };
    keys.iter().find(|key| spell(key) == name).cloned().ok_or_else(|| {
        let known: Vec<String> = keys.iter().map(spell).collect();
        let known: Vec<&str> = known.iter().map(String::as_str).collect();
        format!("unknown key `{}`; {}", excerpt(name), suggestion(&excerpt(name), &known))
    })
}

/// Turns serde's "unknown field `a`, expected one of `b`, `c`" into advice.
pub(crate) fn explain(message: &str) -> String {
    let Some((head, expected)) = message.rsplit_once("`, expected ") else {
        return message.to_owned();
    };
    let mut known: Vec<&str> = expected.split('`').skip(1).step_by(2).collect();
    if known.contains(&"version") {
        known.extend(TABLES);
    }
    match head.split_once(" `").map(|(kind, name)| (kind, excerpt(name))) {
        Some(("unknown field", name)) => match find_key(&name) {
            Ok((table, _)) => format!("`{name}` belongs under [{table}]"),
            Err(_) => format!("unknown key `{name}`; {}", suggestion(&name, &known)),
        },
        Some(("unknown variant", name)) => {
            format!("unknown value `{name}`; {}", suggestion(&name, &known))
        }
        _ => message.to_owned(),
    }
}

/// A view of a file that checks its `version`, and ignores all other keys.
#[derive(Deserialize)]
struct Versioned {
    #[serde(default, rename = "version", deserialize_with = "known_version")]
    _version: Option<u32>,
}

fn checked<'de, T: Deserialize<'de> + Copy, D: Deserializer<'de>>(
    input: D,
    is_valid: fn(T) -> bool,
    expected: &str,
) -> Result<Option<T>, D::Error> {
    match Option::deserialize(input)? {
        Some(value) if !is_valid(value) => Err(D::Error::custom(format!("expected {expected}"))),
        value => Ok(value),
    }
}

fn known_version<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u32>, D::Error> {
    let expected = format!("version = {FORMAT_VERSION}; this file may need a newer strata-graph");
    checked(input, |version| version == FORMAT_VERSION, &expected)
}

fn at_least_one<'de, D: Deserializer<'de>>(input: D) -> Result<Option<usize>, D::Error> {
    checked(input, |count| count > 0, "1 or more")
}

fn finite<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f32>, D::Error> {
    checked(input, f32::is_finite, "a finite number")
}

fn not_negative<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f32>, D::Error> {
    checked(input, |x: f32| x.is_finite() && x >= 0.0, "a number of 0 or more")
}

fn positive<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f32>, D::Error> {
    checked(input, |x: f32| x.is_finite() && x > 0.0, "a number above 0")
}

fn growth<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f32>, D::Error> {
    checked(input, |x: f32| x.is_finite() && x >= 1.0, "a number of 1 or more")
}

fn window<'de, D: Deserializer<'de>>(input: D) -> Result<Option<i32>, D::Error> {
    checked(input, |x: i32| x >= -1, "a number of tokens, or -1")
}

fn probability<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f32>, D::Error> {
    checked(input, |x| (0.0..=1.0).contains(&x), "a number from 0 to 1")
}

fn comma_separated<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    let item = |value: &Value| match value {
        Value::String(name) => Ok(name.clone()),
        Value::Number(index) if index.is_u64() => Ok(index.to_string()),
        _ => Err(D::Error::custom("expected a device's number or name, or a list of them")),
    };
    match Value::deserialize(input)? {
        Value::Null => Ok(None),
        Value::Array(items) => {
            Ok(Some(items.iter().map(item).collect::<Result<Vec<_>, _>>()?.join(",")))
        }
        value => item(&value).map(Some),
    }
}
