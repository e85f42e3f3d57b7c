use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use strata_core::decoder::{self, CacheShape, Step};
use strata_core::reference::Interpreter;
use strata_core::{Builder, DType, Sizes, Tensor};
use strata_models::{Chat, Checkpoint, Result, Settings};
use tempfile::TempDir;

pub const FOLDERS: [&str; 12] = [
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
];
/// Each folder's GGUF twin.
pub const GGUFS: [(&str, &str); 8] = [
    ("llama", "llama/model.gguf"),
    ("llama3", "llama3/model.gguf"),
    ("qwen2", "qwen2/model.gguf"),
    ("qwen3", "qwen3/model-00001-of-00002.gguf"),
    ("mixtral", "mixtral/model.gguf"),
    ("qwen3-moe", "qwen3-moe/model.gguf"),
    ("granite-moe", "granite-moe/model.gguf"),
    ("gpt-oss", "gpt-oss/model.gguf"),
];

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(name)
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

/// The reference's logits after the tokens at `wanted`, with an f32 cache.
pub fn logits(model: &Checkpoint, tokens: &[u32], wanted: &[u32]) -> Vec<f32> {
    let (count, g) = (tokens.len(), Builder::new());
    let cache = CacheShape { dtype: DType::F32, page_size: 256, pages: 1, pages_per_sequence: 1 };
    let step = Step::declare(&g, cache).unwrap();
    g.output(decoder::LOGITS, model.logits(&g, &step).unwrap()).unwrap();

    let ids = |ids: Vec<u32>| Tensor::from_u32(&[ids.len()], ids).unwrap();
    let inputs = [
        (decoder::TOKENS, ids(tokens.to_vec())),
        (decoder::POSITIONS, ids((0..count as u32).collect())),
        (decoder::SLOTS, ids((0..count as u32).collect())),
        (decoder::SEQUENCES, ids(vec![0; count])),
        (decoder::WANTED, ids(wanted.to_vec())),
        (decoder::PAGES, Tensor::from_u32(&[1, 1], vec![0]).unwrap()),
    ];
    let sizes = Sizes::new()
        .with(decoder::TOKENS, count)
        .with(decoder::SEQUENCES, 1)
        .with(decoder::WANTED, wanted.len());
    Interpreter::new(&g.finish()).run(&sizes, &inputs).unwrap()[decoder::LOGITS].to_f32()
}
