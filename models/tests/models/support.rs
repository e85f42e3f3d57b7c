use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use strata_core::decoder::{self, KvCacheShape, Step};
use strata_core::reference::Interpreter;
use strata_core::{Builder, DType, PADDING, Sizes, Tensor};
use strata_models::{Chat, Checkpoint, HOST_INPUT, Result, Settings};
use tempfile::TempDir;

/// The folders whose logits and token ids are compared with those of transformers.
pub const FOLDERS: &[&str] = &[
    "llama",
    "llama3",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3-yarn",
    "mixtral",
    "qwen3-moe",
    "qwen3-moe-unnormalized",
    "granite-moe",
    "gpt-oss",
    "gpt-oss-floats",
    "phi3",
];
/// The DeltaNet hybrids, in every layout. Each starts with the name of its folder.
pub const HYBRIDS: [&str; 7] = [
    "qwen35",
    "qwen35/model.gguf",
    "qwen35-moe",
    "qwen35-moe/model.gguf",
    "flash-next",
    "flash-next/model.gguf",
    "flash-next/apart-00001-of-00002.gguf",
];
/// Each folder's GGUF twin.
pub const GGUFS: &[(&str, &str)] = &[
    ("llama", "llama/model.gguf"),
    ("llama3", "llama3/model.gguf"),
    ("qwen2", "qwen2/model.gguf"),
    ("qwen3", "qwen3/model-00001-of-00002.gguf"),
    ("mixtral", "mixtral/model.gguf"),
    ("qwen3-moe", "qwen3-moe/model.gguf"),
    ("granite-moe", "granite-moe/model.gguf"),
    ("gpt-oss", "gpt-oss/model.gguf"),
    ("phi3", "phi3/model.gguf"),
];

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(name)
}

pub fn folder_of(model: &str) -> &str {
    model.split('/').next().unwrap()
}

pub fn try_open(model: impl AsRef<Path>) -> Result<Checkpoint> {
    Checkpoint::open(&Settings::for_model(model)?.model, |_| {})
}

pub fn open(name: &str) -> Checkpoint {
    try_open(fixture(name)).unwrap()
}

/// Opened once, so that tests do not race to download it.
#[cfg(feature = "download")]
pub fn smollm2() -> &'static Checkpoint {
    static MODEL: std::sync::OnceLock<Checkpoint> = std::sync::OnceLock::new();
    MODEL.get_or_init(|| open("../../examples/model.toml"))
}

/// The chat with the `messages` and `tools` of a recorded case.
pub fn chat_of(case: &Value) -> Chat {
    let list = |key| case[key].as_array().cloned().unwrap_or_default();
    Chat { messages: list("messages"), tools: list("tools"), ..Chat::default() }
}

pub fn as_saved_on_windows(text: &str) -> String {
    format!("\u{feff}{}", text.replace('\n', "\r\n"))
}

pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn read_npy(path: impl AsRef<Path>) -> Vec<f32> {
    npyz::NpyFile::new(&fs::read(path).unwrap()[..]).unwrap().into_vec().unwrap()
}

/// Fails unless `result` is an error whose message has all of `parts`.
#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(result: Result<T>, parts: &[&str]) {
    let message = result.expect_err(&format!("expected a refusal with {parts:?}")).to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
}

/// A fixture folder to change, under a name with a space and an accent.
pub struct Copy(TempDir);

impl Copy {
    pub fn of(name: &str) -> Self {
        let copy = Self(TempDir::with_prefix("mon modèle ").unwrap());
        for entry in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), copy.0.path().join(entry.file_name())).unwrap();
        }
        copy
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    pub fn edit(self, file: &str, change: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut bytes = fs::read(self.path(file)).unwrap_or_default();
        change(&mut bytes);
        fs::write(self.path(file), bytes).unwrap();
        self
    }

    /// Sets the keys that `changes` has.
    pub fn with(self, file: &str, changes: Value) -> Self {
        let mut json = read_json(self.path(file));
        json.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        self.edit(file, |bytes| *bytes = serde_json::to_vec_pretty(&json).unwrap())
    }

    pub fn without(self, file: &str) -> Self {
        fs::remove_file(self.path(file)).unwrap();
        self
    }

    pub fn open(&self) -> Result<Checkpoint> {
        try_open(self.0.path())
    }
}

/// One page of f32, which holds all of a fixture's tokens.
pub const CACHE: KvCacheShape =
    KvCacheShape { dtype: DType::F32, page_size: 256, pages: 1, pages_per_sequence: 1 };

/// The reference's logits after the tokens at `wanted`.
pub fn logits(model: &Checkpoint, tokens: &[u32], wanted: &[u32]) -> Vec<f32> {
    let g = Builder::new();
    let step = Step::declare(&g, CACHE).unwrap();
    g.output(decoder::LOGITS, model.logits(&g, &step).unwrap()).unwrap();
    let (sizes, inputs) = step_inputs(model, tokens, 0, wanted);
    Interpreter::new(&g.finish()).run(&sizes, &inputs).unwrap()[decoder::LOGITS].to_f32()
}

/// For the step that takes a lone sequence from position `first` to the end of `tokens`.
pub fn step_inputs(
    model: &Checkpoint,
    tokens: &[u32],
    first: usize,
    wanted: &[u32],
) -> (Sizes, Vec<(&'static str, Tensor)>) {
    let count = tokens.len() - first;
    let (mut from, mut to) = (vec![PADDING; count], vec![PADDING; count]);
    (from[0], to[count - 1]) = (if first == 0 { decoder::FROM_ZEROS } else { 0 }, 0);
    let ids = |ids: Vec<u32>| Tensor::from_u32(&[ids.len()], ids).unwrap();
    let positions = ids((first as u32..tokens.len() as u32).collect());
    let mut inputs = vec![
        (decoder::TOKENS, ids(tokens[first..].to_vec())),
        (decoder::POSITIONS, positions.clone()),
        (decoder::SLOTS, positions),
        (decoder::SEQUENCES, ids(vec![0; count])),
        (decoder::WANTED, ids(wanted.to_vec())),
        (decoder::PAGES, Tensor::from_u32(&[1, 1], vec![0]).unwrap()),
        (decoder::STATE_FROM, ids(from)),
        (decoder::STATE_TO, ids(to)),
    ];
    if let Some(table) = model.host_input() {
        let so_far = Vec::from_iter((first..tokens.len()).map(|last| &tokens[..=last]));
        let rows = Tensor::from_f32(&[count, table.width()], table.rows(&so_far));
        inputs.push((HOST_INPUT, rows.unwrap()));
    }
    let sizes = Sizes::new().with(decoder::TOKENS, count).with(decoder::SEQUENCES, 1);
    (sizes.with(decoder::WANTED, wanted.len()), inputs)
}
