//! An exported file is the model that it came from.

use std::fs;
use std::path::{Path, PathBuf};

use strata_engine::{Bucket, Config, Engine, Output, Request};

use crate::support::*;

/// Every folder of a model and every GGUF among the fixtures, so a new family is tested at once.
fn models() -> Vec<PathBuf> {
    let list =
        |folder: &Path| fs::read_dir(folder).into_iter().flatten().map(|x| x.unwrap().path());
    let is_first_gguf = |name: &str| {
        let is_model = name.ends_with(".gguf") && !["mtp.gguf", "vocabulary.gguf"].contains(&name);
        is_model && (!name.contains("-of-") || name.contains("-00001-of-"))
    };
    let files = list(&fixture("")).flat_map(|folder| list(&folder).collect::<Vec<_>>());
    let model = |file: PathBuf| match file.file_name()?.to_str()? {
        "config.json" => file.parent().map(Path::to_owned),
        name => is_first_gguf(name).then(|| file.clone()),
    };
    files.filter_map(model).collect()
}

/// The launches of a prefill and a decode step, and the bits of the logits.
pub fn behaviour(model: &Path) -> (Vec<String>, Vec<u32>) {
    let mut config = Config::default();
    config.context = Some(200);
    let mut engine = Engine::new(&checkpoint(model), cpu(), &config).unwrap();
    let plans = [1, 64].map(|rows| engine.plan(Bucket::holding(rows, 1, Output::Token)).unwrap());
    let stages = plans.iter().flat_map(|plan| &plan.stages);
    let launches = stages.map(|stage| format!("{} {:?}", stage.kernel.name, stage.task)).collect();
    let tokens: Vec<_> = (0..70).map(|i| i * 37 % engine.vocabulary() as u32).collect();
    let mut logits = score(&mut engine, &tokens, 0);
    logits.extend(generate(&mut engine, Request::new(tokens, 4)).1);
    (launches, bits(&logits))
}

#[test]
fn every_family_gives_the_same_launches_and_logits() {
    let models = models();
    let folder = tempfile::tempdir().unwrap();
    assert!(models.len() >= 12, "{models:?}");
    let file = folder.path().join("model.toml");
    for model in models {
        fs::write(&file, stdout_of("export {}", &[&model])).unwrap();
        assert!(behaviour(&file) == behaviour(&model), "{}", model.display());
    }
}

#[test]
fn a_graph_that_is_a_language_model_has_every_command() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("model.toml");
    fs::write(&file, stdout_of("export qwen3 --set max_new=5", &[])).unwrap();
    for (line, key) in [
        ("run {} --prompt Hello --seed 0 --set max_new=5", "tokens"),
        ("perplexity {} --text-file ../product/harbour.txt --context 32", "perplexity"),
        ("parity {}", "passed"),
        ("inspect {}", "launches"),
        ("bench {} -p 4 -n 2 -r 1", "backend"),
    ] {
        let [written, built_in] = [&*file, Path::new("qwen3")].map(|x| json_of(line, &[x]));
        assert!(!written[key].is_null() && written[key] == built_in[key], "{line}");
    }
    let output = command("run {} --prompt Hello --seed 0 --json", &[&file]).output().unwrap();
    assert!(!stderr(&output).contains("warning"), "{}", stderr(&output));
    let reply: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(reply["tokens"].as_array().unwrap().len(), 5);
}

#[test]
fn a_family_written_by_hand_follows_transformers() {
    let model = checkpoint(fixture("../product/mistral.toml"));
    let (tokens, expected) = expected("mistral");
    let mut engine = Engine::new(&model, cpu(), &Config::default()).unwrap();
    assert_close(&score(&mut engine, &tokens, 0), &expected, "mistral.toml");
}
