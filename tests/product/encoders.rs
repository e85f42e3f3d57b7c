//! Embedding models and cross-encoders, against what sentence-transformers gives for tiny ones.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Value, from_value, json};
use strata_core::Device;
use strata_core::compare::relative_error;
use strata_graph::{Encoder, ErrorKind, Settings};

use crate::support::{command, cpu, fixture, json_of, spoil, stderr};

/// The relative error that is allowed on the CPU, where everything is f32.
pub const BOUND: f64 = 1e-4;
/// The same for a GPU, whose matrix products may round their inputs to f16.
const GPU_BOUND: f64 = 2e-3;
const BERT: &str = "bert";
const RERANKER: &str = "bert-reranker";
const XLM_ROBERTA: &str = "xlm-roberta-reranker";

/// Returns one entry of a fixture's expected.json.
pub fn expected<T: serde::de::DeserializeOwned>(model: &str, key: &str) -> T {
    let text = fs::read_to_string(fixture(&format!("encoders/{model}/expected.json"))).unwrap();
    from_value(serde_json::from_str::<Value>(&text).unwrap()[key].take()).unwrap()
}

/// A GGUF does not record `max_seq_length`, so it is given as the context.
fn open(path: &Path, device: Arc<dyn Device>) -> strata_graph::Result<Encoder> {
    let mut settings = Settings::for_model(path)?;
    settings.model.context = path.is_file().then_some(48);
    let mut encoder = Encoder::load_on(&settings, device)?;
    encoder.set_truncate(true);
    Ok(encoder)
}

/// A copy of a fixture in which one JSON file has other keys, or is another list.
fn changed(model: &str, file: &str, change: Value) -> tempfile::TempDir {
    fn copy_tree(from: &Path, to: &Path) {
        fs::create_dir_all(to).unwrap();
        for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
            match entry.path().is_dir() {
                true => copy_tree(&entry.path(), &to.join(entry.file_name())),
                false => _ = fs::copy(entry.path(), to.join(entry.file_name())).unwrap(),
            }
        }
    }
    let copy = tempfile::tempdir().unwrap();
    copy_tree(&fixture("encoders").join(model), copy.path());
    edit(&copy.path().join(file), change);
    copy
}

fn edit(path: &Path, change: Value) {
    let mut json: Value = serde_json::from_str(&fs::read_to_string(path).unwrap()).unwrap();
    match change {
        Value::Object(keys) => json.as_object_mut().unwrap().extend(keys),
        list => json = list,
    }
    fs::write(path, json.to_string()).unwrap();
}

/// A modules.json as the first versions of sentence-transformers wrote it.
fn modules(classes: &[&str]) -> Value {
    let module = |(index, class): (usize, &&str)| {
        let path = if index == 0 { String::new() } else { format!("{index}_{class}") };
        json!({"path": path, "type": format!("sentence_transformers.models.{class}")})
    };
    classes.iter().enumerate().map(module).collect()
}

fn embedding_error(path: &Path, device: Arc<dyn Device>) -> f64 {
    let texts: Vec<String> = expected(BERT, "texts");
    let found = open(path, device).unwrap().embed(&texts).unwrap();
    relative_error(&found.concat(), &expected::<Vec<Vec<f32>>>(BERT, "embeddings").concat(), 32)
}

fn scores(path: &Path, model: &str, device: Arc<dyn Device>) -> Vec<f32> {
    let mut encoder = open(path, device).unwrap();
    let texts: Vec<String> = expected(model, "texts");
    let queries: Vec<String> = expected(model, "queries");
    queries.iter().flat_map(|query| encoder.score(query, &texts).unwrap()).collect()
}

fn expected_scores(model: &str) -> Vec<f32> {
    expected::<Vec<Vec<f32>>>(model, "scores").concat()
}

on_backends!(a_batch_matches_sentence_transformers: cpu, wgpu);
fn a_batch_matches_sentence_transformers(device: Arc<dyn Device>) {
    let bound = if device.info().backend == "cpu" { BOUND } else { GPU_BOUND };
    let error = embedding_error(&fixture("encoders/bert"), device);
    assert!(error < bound, "{error}");
}

#[test]
fn a_gguf_matches_sentence_transformers() {
    let error = embedding_error(&fixture("encoders/bert/model.gguf"), cpu());
    assert!(error < BOUND, "{error}");
}

#[test]
fn scores_match_sentence_transformers() {
    for (model, file) in [(RERANKER, ""), (XLM_ROBERTA, ""), (XLM_ROBERTA, "model.gguf")] {
        let found = scores(&fixture("encoders").join(model).join(file), model, cpu());
        let error = relative_error(&found, &expected_scores(model), 1);
        assert!(error < BOUND, "{model}/{file}: {error}");
    }
}

#[test]
fn a_vector_does_not_depend_on_its_neighbours() {
    let mut encoder = open(&fixture("encoders/bert"), cpu()).unwrap();
    let texts: Vec<String> = expected(BERT, "texts");
    let vectors: Vec<Vec<f32>> = expected(BERT, "embeddings");
    // One input, a batch that is full of inputs, one that is full of tokens, and a mix of lengths.
    let mixed = Vec::from_iter((0..90).map(|index| index * index % 11 % texts.len()));
    for order in [vec![3], vec![1; 65], vec![5; 22], mixed] {
        let found = encoder.embed(&Vec::from_iter(order.iter().map(|&at| &texts[at]))).unwrap();
        let wanted = Vec::from_iter(order.iter().flat_map(|&at| vectors[at].clone()));
        assert!(relative_error(&found.concat(), &wanted, 32) < BOUND, "{order:?}");
    }
}

#[test]
fn each_pooling_matches_in_both_forms_of_its_file() {
    let texts: Vec<String> = expected(BERT, "texts");
    let vectors: Value = expected(BERT, "unnormalized");
    let named = ["mean", "cls", "max", "lasttoken", "mean_sqrt_len_tokens"]
        .map(|name| (name, json!({"pooling_mode": name})));
    let flagged = ("cls", json!({"pooling_mode": null, "pooling_mode_cls_token": true}));
    for (name, keys) in named.into_iter().chain([flagged]) {
        let copy = changed(BERT, "1_Pooling/config.json", keys);
        edit(&copy.path().join("modules.json"), modules(&["Transformer", "Pooling"]));
        let found = open(copy.path(), cpu()).unwrap().embed(&[&texts[3], &texts[0]]).unwrap();
        let wanted: Vec<f32> = from_value(vectors[name].clone()).unwrap();
        assert!(relative_error(&found[1], &wanted, 32) < BOUND, "{name}");
    }
}

#[test]
fn an_older_cross_encoder_names_its_activation_in_config_json() {
    let identity = "torch.nn.modules.linear.Identity";
    let logits = expected_scores(RERANKER);
    let sigmoids = Vec::from_iter(logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())));
    for (keys, wanted) in [
        (json!({"sbert_ce_default_activation_function": identity}), &logits),
        (json!({"sentence_transformers": {"activation_fn": identity}}), &logits),
        (json!({"sentence_transformers": null}), &sigmoids),
    ] {
        let copy = changed(RERANKER, "config.json", keys.clone());
        fs::remove_file(copy.path().join("modules.json")).unwrap();
        let found = scores(copy.path(), RERANKER, cpu());
        assert!(relative_error(&found, wanted, 1) < BOUND, "{keys}");
    }
}

#[test]
fn the_fixture_notices_a_wrong_setting() {
    for (file, keys) in [
        ("config.json", json!({"hidden_act": "relu"})),
        ("config.json", json!({"layer_norm_eps": 1e-2})),
        ("config.json", json!({"num_attention_heads": 4})),
        ("sentence_bert_config.json", json!({"max_seq_length": 47})),
        ("tokenizer_config.json", json!({"do_lower_case": false})),
    ] {
        let copy = changed(BERT, file, keys.clone());
        assert!(embedding_error(copy.path(), cpu()) > 5.0 * BOUND, "{keys}");
    }
    let cased = json!({"do_lower_case": false, "strip_accents": true});
    let copy = changed(BERT, "tokenizer_config.json", cased);
    edit(&copy.path().join("sentence_bert_config.json"), json!({"do_lower_case": true}));
    assert!(embedding_error(copy.path(), cpu()) < BOUND);
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    let model = "config_sentence_transformers.json";
    let pooling = "1_Pooling/config.json";
    let prompt = json!({"default_prompt_name": "query", "prompts": {"query": "query: "}});
    for (folder, file, change, named) in [
        (BERT, "modules.json", modules(&["Transformer", "Pooling", "Dense"]), "Dense"),
        (BERT, pooling, json!({"pooling_mode": "weightedmean"}), "weightedmean"),
        (BERT, pooling, json!({"pooling_mode": ["cls", "mean"]}), "cls and mean"),
        (BERT, model, prompt, "default_prompt_name"),
        (BERT, model, json!({"truncate_dim": 8}), "truncate_dim"),
        (BERT, "sentence_bert_config.json", json!({"query_length": 8}), "query_length"),
        (BERT, "tokenizer_config.json", json!({"truncation_side": "left"}), "truncation_side"),
        (BERT, "config.json", json!({"position_embedding_type": "alibi"}), "alibi"),
        (BERT, "config.json", json!({"is_decoder": true}), "is_decoder"),
        (BERT, "config.json", json!({"num_hidden_layers": 1}), "encoder.layer.1"),
        (RERANKER, "config.json", json!({"id2label": {"0": "no", "1": "yes"}}), "2 labels"),
        (RERANKER, model, json!({"activation_fn": "torch.nn.GELU"}), "GELU"),
    ] {
        let error = open(changed(folder, file, change).path(), cpu()).unwrap_err();
        assert!(error.to_string().contains(named), "{error}");
    }
    let error = open(&fixture("encoders/bert-reranker/model.gguf"), cpu()).unwrap_err();
    assert!(error.to_string().contains("lacks its pooler"), "{error}");
}

#[test]
fn damaged_weights_give_no_vector() {
    let copy = changed(BERT, "1_Pooling/config.json", json!({"pooling_mode": "max"}));
    spoil(copy.path(), "encoder.layer.1.output.LayerNorm.bias");
    let error = open(copy.path(), cpu()).unwrap().embed(&["Fog"]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Wrong, "{error}");
}

#[test]
fn run_embeds_a_text_and_scores_documents() {
    let values = |line: &str, name: &str| -> Vec<f32> {
        from_value(json_of(line, &[])["outputs"][name]["values"].take()).unwrap()
    };
    let vectors: Vec<Vec<f32>> = expected(BERT, "embeddings");
    for model in ["encoders/bert", "encoders/bert/model.gguf"] {
        let found = values(&format!("run {model} --prompt Fog"), "embedding");
        assert!(relative_error(&found, &vectors[3], 32) < BOUND);
    }
    let line = "run encoders/bert-reranker --prompt {} --document Fog --document=";
    let query = Path::new("Who counted the ships?");
    let found: Vec<f32> =
        from_value(json_of(line, &[query])["outputs"]["scores"]["values"].take()).unwrap();
    let scores = expected_scores(RERANKER);
    assert!(relative_error(&found, &[scores[3], scores[1]], 1) < BOUND);

    for (line, named) in [
        ("run encoders/bert --prompt Fog --context 2", "truncate"),
        ("run encoders/bert --prompt Fog --context 65", "64 positions"),
        ("run encoders/bert --prompt Fog --max-new 4", "generating"),
        ("run encoders/bert --prompt Fog --document Fog", "cross-encoder"),
        ("run encoders/bert --prompt Fog --output y=y.npy", "embedding"),
        ("run encoders/bert-reranker --prompt Fog", "--document"),
        ("run qwen3 --prompt Fog --document Fog", "--document"),
        ("chat encoders/bert/model.gguf", "generates no text"),
    ] {
        let output = command(line, &[]).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{line}");
        assert!(stderr(&output).contains(named), "{line}: {}", stderr(&output));
    }
}
