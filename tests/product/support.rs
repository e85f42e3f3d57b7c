use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::{Arc, OnceLock};

use strata_backends::Backend;
use strata_core::compare::{MODEL_KL, kl_divergence};
use strata_core::{Device, DeviceKind};
use strata_engine::{Config, Engine, Request};
use strata_models::{Checkpoint, Settings, read_token_ids};

pub type Rows = Vec<Vec<f32>>;

/// Makes a module of tests, one for each backend, from a function that takes a device.
macro_rules! on_backends {
    ($test:ident: $($name:ident),+) => {
        mod $test {
            $(#[test]
            fn $name() {
                let test = concat!(stringify!($test), "::", stringify!($name));
                if let Some(device) = crate::support::open_or_skip(stringify!($name), test) {
                    super::$test(device);
                }
            })+
        }
    };
}

/// Only a GPU backend may be absent, and only if `STRATA_REQUIRE` does not list it.
pub fn open_or_skip(name: &str, test: &str) -> Option<Arc<dyn Device>> {
    // One device for all tests, since it remembers the kernels that it has compiled.
    static WGPU: OnceLock<strata_core::Result<Arc<dyn Device>>> = OnceLock::new();
    let opened = match name.parse().unwrap() {
        Backend::Wgpu => WGPU.get_or_init(|| strata_backends::open(Backend::Wgpu)).clone(),
        backend => strata_backends::open(backend),
    };
    needed(name, test, opened)
}

/// What a test of that backend needs, or `None` after saying why the test is skipped.
pub fn needed<T>(name: &str, test: &str, found: Result<T, impl std::fmt::Display>) -> Option<T> {
    let required = std::env::var("STRATA_REQUIRE").unwrap_or_default() + ",cpu,reference";
    let skip = |reason: &_| {
        assert!(!required.split([',', ' ']).any(|other| other == name), "{reason}");
        // The harness hides `eprintln!` in a test that passes.
        std::io::stderr().write_all(format!("SKIPPED {test}: {reason}\n").as_bytes()).unwrap();
    };
    found.inspect_err(skip).ok()
}

/// A software GPU takes many seconds to compile each bucket, so it is given fewer of them.
pub fn is_slow(device: &Arc<dyn Device>) -> bool {
    device.info().kind == DeviceKind::Software
}

pub fn cpu() -> Arc<dyn Device> {
    strata_backends::open(Backend::Cpu).unwrap()
}

pub fn fixture(path: &str) -> PathBuf {
    // Tests that were built on Linux for Windows have no drive in that path.
    std::path::absolute(env!("CARGO_MANIFEST_DIR")).unwrap().join("tests/fixtures").join(path)
}

pub fn checkpoint(path: impl AsRef<Path>) -> Checkpoint {
    Checkpoint::open(&Settings::for_model(path).unwrap().model, |_| {}).unwrap()
}

/// An engine for a fixture, with a context of 256 unless `adjust` changes it.
pub fn engine(model: &str, device: &Arc<dyn Device>, adjust: impl FnOnce(&mut Config)) -> Engine {
    let mut config = Config::default();
    config.context = Some(256);
    adjust(&mut config);
    Engine::new(&checkpoint(fixture(model)), device.clone(), &config).unwrap()
}

/// A fixture's tokens, and the logits that transformers gives them in f32.
pub fn expected(folder: &str) -> (Vec<u32>, Rows) {
    let folder = fixture(folder);
    (read_token_ids(folder.join("tokens.txt")).unwrap(), read_rows(&folder.join("logits.npy")))
}

pub fn read_rows(path: &Path) -> Rows {
    let file =
        npyz::NpyFile::new(fs::File::open(path).map(std::io::BufReader::new).unwrap()).unwrap();
    let row_len = file.shape()[1] as usize;
    file.into_vec().unwrap().chunks(row_len).map(<[f32]>::to_vec).collect()
}

pub fn score(engine: &mut Engine, tokens: &[u32], first: usize) -> Rows {
    let mut rows = Vec::new();
    engine.score(tokens, first, |_, logits| rows.push(logits.to_vec())).unwrap();
    rows
}

/// The tokens of a request, and their logits.
pub fn generate(engine: &mut Engine, mut request: Request) -> (Vec<u32>, Rows) {
    request.logits = true;
    let generation = engine.generate(request, |_, _| {}).unwrap();
    generation.map(Result::unwrap).map(|token| (token.id, token.logits)).unzip()
}

pub fn mean_kl(found: &[Vec<f32>], expected: &[Vec<f32>]) -> f64 {
    assert_eq!(found.len(), expected.len());
    found.iter().zip(expected).map(|(a, b)| kl_divergence(a, b)).sum::<f64>() / found.len() as f64
}

/// Holds every row to the bound for the mean, so that one wrong row cannot hide among many.
#[track_caller]
pub fn assert_close(found: &[Vec<f32>], expected: &[Vec<f32>], what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    for (row, (found, expected)) in found.iter().zip(expected).enumerate() {
        let kl = kl_divergence(found, expected);
        assert!(kl < MODEL_KL, "{what}: KL {kl:e} in row {row}");
    }
}

pub fn bits(rows: &[Vec<f32>]) -> Vec<u32> {
    rows.iter().flatten().map(|value| value.to_bits()).collect()
}

/// A copy of a fixture, for a test to damage.
pub fn copy_of(folder: &str) -> tempfile::TempDir {
    let copy = tempfile::Builder::new().prefix("un modèle ").tempdir().unwrap();
    for entry in fs::read_dir(fixture(folder)).unwrap().map(Result::unwrap) {
        fs::write(copy.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    copy
}

/// The qwen3 fixture with a NaN in its last norm.
pub fn model_with_nan() -> tempfile::TempDir {
    let copy = copy_of("qwen3");
    spoil(copy.path(), "model.norm.weight");
    copy
}

/// Puts a NaN at the start of one tensor in a copy of a fixture.
pub fn spoil(folder: &Path, tensor: &str) {
    let path = folder.join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let data = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header: serde_json::Value = serde_json::from_slice(&bytes[8..data]).unwrap();
    let start = data + header[tensor]["data_offsets"][0].as_u64().unwrap() as usize;
    bytes[start..start + 4].copy_from_slice(&f32::NAN.to_le_bytes());
    fs::write(path, bytes).unwrap();
}

/// The binary, in the fixtures' folder. In `line`, `{}` stands for each of `paths` in turn.
pub fn command(line: &str, paths: &[&Path]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_strata-graph"));
    let mut paths = paths.iter();
    for word in line.split_whitespace() {
        command.arg(if word == "{}" { paths.next().unwrap() } else { Path::new(word) });
    }
    if !line.contains("--backend")
        && !["devices", "list", "rm "].iter().any(|x| line.starts_with(x))
    {
        command.args(["--backend", "cpu"]);
    }
    command
        .current_dir(fixture(""))
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

pub fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

#[track_caller]
pub fn stdout_of(line: &str, paths: &[&Path]) -> String {
    let output = command(line, paths).output().unwrap();
    assert!(output.status.success(), "{line}: {}", stderr(&output));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn json_of(line: &str, paths: &[&Path]) -> serde_json::Value {
    serde_json::from_str(&stdout_of(&format!("{line} --json"), paths)).unwrap()
}

pub fn example(name: &str) -> PathBuf {
    fixture(&format!("../../examples/{name}.toml"))
}
