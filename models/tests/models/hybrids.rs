//! The DeltaNet hybrids and their draft heads, on the reference interpreter.

use std::path::Path;
use std::sync::Arc;

use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use strata_core::compare::relative_error;
use strata_core::decoder::{LOGITS, SEQUENCES, Step, TOKENS, WANTED};
use strata_core::reference::{Interpreter, ReferenceDevice};
use strata_core::{Builder, DType, Place, Session, Sizes, Tensor, dims};
use strata_models::{Checkpoint, Result, Settings, read_token_ids};

use crate::support::*;

const BOUND: f64 = 1e-4;
const HIDDEN: &str = "hidden";
/// The fixtures keep a head's logits for one position in this many.
const DRAFT_STRIDE: usize = 7;

/// Logits and hidden rows, from steps of `chunk` tokens. With `hidden`, they are the head's.
fn run(model: &Checkpoint, tokens: &[u32], hidden: Option<&[f32]>, chunk: usize) -> [Vec<f32>; 2] {
    let (g, width) = (Builder::new(), model.draft_hidden_size().unwrap_or(0));
    let step = Step::declare(&g, CACHE).unwrap();
    let input = || g.input(HIDDEN, DType::F32, dims![TOKENS, width]).unwrap();
    let forward =
        if hidden.is_some() { model.draft(&g, &step, input()) } else { model.forward(&g, &step) };
    let forward = forward.unwrap();
    g.output(LOGITS, forward.logits).unwrap();
    g.output(HIDDEN, forward.hidden.unwrap()).unwrap();

    let (graph, mut results) = (g.finish(), [Vec::new(), Vec::new()]);
    let mut reference = Interpreter::new(&graph);
    for first in (0..tokens.len()).step_by(chunk) {
        let end = tokens.len().min(first + chunk);
        let wanted = Vec::from_iter(0..(end - first) as u32);
        let (sizes, mut inputs) = step_inputs(model, &tokens[..end], first, &wanted);
        let rows = hidden.map(|rows| rows[first * width..end * width].to_vec());
        inputs.extend(rows.map(|x| (HIDDEN, Tensor::from_f32(&[end - first, width], x).unwrap())));
        let outputs = reference.run(&sizes, &inputs).unwrap();
        results[0].extend(outputs[LOGITS].to_f32());
        results[1].extend(outputs[HIDDEN].to_f32());
    }
    results
}

fn tokens(folder: &str) -> Vec<u32> {
    read_token_ids(fixture(folder).join("tokens.txt")).unwrap()
}

fn error(model: &Checkpoint, folder: &str, chunk: usize) -> f64 {
    let [found, _] = run(model, &tokens(folder), None, chunk);
    let expected = read_npy(fixture(folder).join("logits.npy"));
    relative_error(&found, &expected, model.hyperparameters().vocabulary_rows)
}

fn with_head(model: &str, head: impl AsRef<Path>) -> Result<Checkpoint> {
    let mut settings = Settings::for_model(fixture(model))?;
    settings.model.draft_weights = Some(head.as_ref().to_owned());
    Checkpoint::open(&settings.model, |_| {})
}

fn with_text_config(folder: &str, changes: Value) -> Copy {
    let mut text = read_json(fixture(folder).join("config.json"))["text_config"].take();
    text.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    Copy::of(folder).with("config.json", json!({"text_config": text}))
}

/// Writes to `file` those of the fixture's tensors for which `change` gives a number of rows.
fn with_tensors(file: &str, change: impl Fn(&str, usize) -> Option<usize>) -> Copy {
    let source = std::fs::read(fixture("flash-next/model.safetensors")).unwrap();
    let tensors = SafeTensors::deserialize(&source).unwrap().tensors();
    let kept = tensors.iter().filter_map(|(name, tensor)| {
        let (mut shape, data) = (tensor.shape().to_vec(), tensor.data());
        let row_bytes = data.len() / shape[0];
        shape[0] = change(name, shape[0])?;
        let data = &data[..shape[0] * row_bytes];
        Some((name, TensorView::new(tensor.dtype(), shape, data).unwrap()))
    });
    Copy::of("flash-next").edit(file, |bytes| *bytes = safetensors::serialize(kept, None).unwrap())
}

/// Overwrites what stands `skip` bytes after the start of a key.
fn overwrite(file: &mut [u8], key: &str, skip: usize, bytes: &[u8]) {
    let at = file.windows(key.len()).position(|window| window == key.as_bytes()).unwrap();
    file[at + skip..][..bytes.len()].copy_from_slice(bytes);
}

#[test]
fn in_prefill_and_step_by_step_every_layout_matches_transformers() {
    for name in HYBRIDS.into_iter().chain(["flash-next-fp8/model.gguf"]) {
        let model = open(name);
        for chunk in [150, 1] {
            let error = error(&model, folder_of(name), chunk);
            println!("{name} in steps of {chunk}: {error:.1e}");
            assert!(error < BOUND, "{name} in steps of {chunk}");
        }
    }
}

/// The second round of drafts goes on from the hidden rows of the first.
#[test]
fn draft_heads_match_transformers() {
    let headless = "flash-next/apart-00001-of-00002.gguf";
    let lone_head =
        with_tensors("head.safetensors", |name, n| name.starts_with("mtp.").then_some(n));
    assert_eq!(open(headless).draft_hidden_size(), None);
    for (folder, model, chunk) in [
        ("families/glm4-moe", open("families/glm4-moe"), 150),
        ("families/glm4-moe", open("families/glm4-moe/model.gguf"), 150),
        ("families/glm4-moe-lite", open("families/glm4-moe-lite"), 150),
        ("families/glm4-moe-lite", open("families/glm4-moe-lite/model.gguf"), 3),
        ("families/qwen3-next", open("families/qwen3-next"), 150),
        ("families/qwen3-next", open("families/qwen3-next/model.gguf"), 150),
        ("families/nemotron-h-moe", open("families/nemotron-h-moe"), 150),
        ("families/nemotron-h-moe", open("families/nemotron-h-moe/model.gguf"), 150),
        ("qwen35-moe", open("qwen35-moe"), 150),
        ("qwen35-moe", open("qwen35-moe/model.gguf"), 3),
        ("flash-next", open("flash-next"), 150),
        ("flash-next", open("flash-next/model.gguf"), 3),
        ("flash-next", with_head(headless, fixture("flash-next/mtp.gguf")).unwrap(), 150),
        ("flash-next", with_head(headless, fixture("flash-next")).unwrap(), 150),
        ("flash-next", with_head(headless, lone_head.path("head.safetensors")).unwrap(), 150),
    ] {
        let (tokens, len) = (tokens(folder), model.hyperparameters().vocabulary_rows);
        let [_, mut hidden] = run(&model, &tokens, None, 150);
        for depth in [1, 2] {
            let [logits, next] = run(&model, &tokens[depth..], Some(&hidden), chunk);
            let kept = Vec::from_iter(logits.chunks(len).step_by(DRAFT_STRIDE)).concat();
            let expected = read_npy(fixture(folder).join(format!("draft-{depth}.npy")));
            let error = relative_error(&kept, &expected, len);
            println!("{model:?}, draft {depth}: {error:.1e}");
            assert!(error < BOUND, "{model:?}, draft {depth}");
            hidden = next;
        }
    }
}

#[test]
fn a_head_shares_the_embedding_and_the_output_and_no_state() {
    let model = with_head("flash-next/model.gguf", fixture("flash-next/mtp.gguf")).unwrap();
    let g = Builder::new();
    let step = Step::declare(&g, CACHE).unwrap();
    g.output(LOGITS, model.logits(&g, &step).unwrap()).unwrap();
    g.new_part();
    let hidden =
        g.input(HIDDEN, DType::F32, dims![TOKENS, model.draft_hidden_size().unwrap()]).unwrap();
    g.output("drafted", model.draft(&g, &step, hidden).unwrap().logits).unwrap();

    let session = Session::new(g.finish(), Arc::new(ReferenceDevice::default())).unwrap();
    let sizes = Sizes::new().with(TOKENS, 2).with(SEQUENCES, 1).with(WANTED, 1);
    let [own, heads] = [LOGITS, "drafted"].map(|x| session.plan(&sizes, &[x]).unwrap().places());
    let shared = own.iter().filter(|place| heads.contains(place)).filter_map(|place| match place {
        Place::Weight(value) | Place::State(value) => Some(&*session.graph()[*value].name),
        _ => None,
    });
    let mut shared = Vec::from_iter(shared);
    shared.sort_unstable();
    assert_eq!(shared, ["output.weight", "token_embd.weight"]);
    assert!(heads.iter().any(|place| matches!(place, Place::State(_))));
}

#[test]
fn a_head_may_have_another_number_of_experts() {
    let pruned = with_tensors("model.safetensors", |name, rows| match name {
        "mtp.layers.0.mlp.gate.weight" => Some(5),
        _ => (!name.contains(".experts.5.")).then_some(rows),
    });
    assert_eq!(
        with_head("flash-next/model.gguf", pruned.path("")).unwrap().draft_hidden_size(),
        Some(128)
    );
}

#[test]
fn a_broken_head_stops_only_those_who_ask_for_it() {
    let broken =
        with_tensors("model.safetensors", |x, rows| (!x.contains("fc_hidden")).then_some(rows));
    assert_eq!(broken.open().unwrap().draft_hidden_size(), None);
    assert_refused(with_head("flash-next", broken.path("")), &["mtp.fc_hidden.weight", "missing"]);

    let lone = fixture("flash-next/mtp.gguf");
    assert_refused(try_open(&lone), &["only an MTP head", "--draft-weights"]);
    assert_refused(with_head("llama", &lone), &["`draft_weights`", "llama model has no MTP head"]);
    assert_refused(with_head("qwen35-moe", &lone), &["mtp.gguf", "nextn.hnorm", "call for [32]"]);
    assert_refused(with_head("flash-next", fixture("qwen35")), &["qwen35", "holds no MTP head"]);
}

#[test]
fn the_fixtures_notice_a_wrong_setting() {
    let rope =
        |share| json!({"rope_parameters": {"rope_theta": 1e3, "partial_rotary_factor": share}});
    for (folder, change) in [
        ("qwen35-moe", rope(0.25)),
        ("flash-next", json!({"indexer_budget": 2048})),
        ("flash-next", json!({"indexer_budget": 20})),
        ("flash-next", json!({"indexer_compress_ratio": 2})),
        ("flash-next", json!({"output_gate_type": null})),
        ("flash-next", json!({"eos_token_id": 381})),
        ("flash-next", json!({"norm_topk_prob": false})),
    ] {
        let model = with_text_config(folder, change.clone());
        assert!(error(&model.open().unwrap(), folder, 150) > 10.0 * BOUND, "{change}");
    }
}

#[test]
fn other_spellings_of_the_settings_give_the_same_logits() {
    let indexed = ["linear_attention", "linear_attention", "indexed_attention"];
    let older_rope =
        json!({"rope_parameters": null, "rope_theta": 1e3, "partial_rotary_factor": 0.5});
    for (folder, change) in [
        ("flash-next", json!({"layer_types": indexed, "eos_token_id": [379, 381]})),
        ("qwen35-moe", json!({"layer_types": null})),
        ("qwen35-moe", older_rope),
    ] {
        let model = with_text_config(folder, change.clone());
        assert!(error(&model.open().unwrap(), folder, 150) < BOUND, "{change}");
    }
    // The first GGUFs have only the interval between layers of attention.
    let older = Copy::of("qwen35-moe").edit("model.gguf", |file| {
        overwrite(file, "qwen35moe.attention.recurrent_layers", 0, b"general.x");
    });
    assert!(error(&try_open(older.path("model.gguf")).unwrap(), "qwen35-moe", 150) < BOUND);
}

/// That is what the converter writes under transformers 5.
#[test]
fn block_lengths_of_zero_never_turn_the_indexer_off() {
    const LENS: &str = "attention.compress_ratios";
    let zeroed = |layers: usize, budget: u32| {
        let copy = Copy::of("flash-next").edit("model.gguf", |file| {
            overwrite(file, LENS, LENS.len() + 16, &vec![0; 4 * layers]);
            overwrite(file, "indexer.top_k", 17, &budget.to_le_bytes());
        });
        try_open(copy.path("model.gguf"))
    };
    // The head's own entry is left.
    assert!(error(&zeroed(3, 16).unwrap(), "flash-next", 150) < BOUND);
    assert_refused(zeroed(4, 16), &[LENS, "convert the model again"]);

    let (released, g) = (zeroed(4, 2048).unwrap(), Builder::new());
    released.logits(&g, &Step::declare(&g, CACHE).unwrap()).unwrap();
    let chooses = |op: &_| matches!(op, strata_core::Op::TopBlocks { count: 512, .. });
    assert!(g.finish().nodes().iter().any(|node| chooses(&node.op)));
}

#[test]
fn files_that_do_not_fit_their_settings_are_refused_by_name() {
    for (change, parts) in [
        (json!({"attention_bias": true}), ["`text_config.attention_bias`", "not supported"]),
        (json!({"output_gate_type": "tanh"}), ["output_gate_type", "sigmoid, silu"]),
        (
            json!({"layer_types": ["sliding_attention", "a", "b"]}),
            ["layer_types", "linear_attention"],
        ),
        (json!({"linear_num_value_heads": 5}), ["5 value heads", "2 key heads"]),
        (json!({"linear_conv_kernel_dim": 3}), ["conv1d.weight", "call for [160, 3]"]),
        (json!({"rope_parameters": {"partial_rotary_factor": 2}}), ["turn 32", "16 elements"]),
        (json!({"indexer_budget": 18}), ["`indexer_budget` = 18", "blocks of 4"]),
        (json!({"indexer_n_heads": null}), ["indexer_n_heads", "missing"]),
        (json!({"hc_count": 2}), ["hc_norm.weight", "call for [2, 32]"]),
        (json!({"ple_layer_ids": [1, 2]}), ["ple_layer_ids", "one of the model's layers"]),
        (json!({"ple_layer_ids": []}), ["ple_embedding", "type I64"]),
        (json!({"ngram_size": 2}), ["layer_multipliers", "call for [2]"]),
        (json!({"split_ngram_parts": 5}), ["shard_4", "missing"]),
        (json!({"split_ngram_parts": 3}), ["table has 384 rows", "311..420"]),
    ] {
        assert_refused(with_text_config("flash-next", change).open(), &parts);
    }
}

#[test]
fn the_table_is_no_weight_of_the_graph_and_reads_the_same_from_ram() {
    let (copy, tokens) = (Copy::of("flash-next"), tokens("flash-next"));
    let model = copy.open().unwrap();
    let table = model.host_input().unwrap();
    assert_eq!([table.bytes(), table.width(), table.history()], [512 * 8 * 2, 32, 3]);
    assert!(model.tensors().all(|(name, _)| !name.contains("ngram")));

    let whole = Vec::from_iter((1..tokens.len()).map(|len| &tokens[..len]));
    let mapped = table.rows(&whole);
    table.load().unwrap();
    let ends = Vec::from_iter(whole.iter().map(|x| &x[x.len().saturating_sub(table.history())..]));
    assert_eq!(table.rows(&ends), mapped);
}
