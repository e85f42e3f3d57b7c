//! Each model of tests/fixtures/families, through all that the engine can do with it.

use std::sync::Arc;

use strata_backends::open_list;
use strata_core::compare::{MODEL_KL, argmax, relative_error};
use strata_core::{Device, Gate, Mode};
use strata_engine::{Bucket, Config, Output};
use strata_models::{Draft, Split};

use crate::experts::{cached, options};
use crate::export::behaviour;
use crate::scheduler::{Script, answer, drain, request, scheduler, simulated_gpu};
use crate::support::*;
use crate::transformers::{choose_kv, decode, is_reference};

/// The fixtures keep the logits of one position in this many.
const STRIDE: usize = 7;
/// The length of the prompt, and the position at which decoding ends.
const SPAN: [usize; 2] = [120, 150];

fn folders() -> Vec<String> {
    let entries = std::fs::read_dir(fixture("families")).unwrap().map(Result::unwrap);
    let folders = Vec::from_iter(entries.map(|x| format!("families/{}", x.file_name().display())));
    assert!(folders.len() >= 14);
    folders
}

fn gguf(folder: &str) -> String {
    format!("{folder}/model.gguf")
}

/// Runs a prompt and then decodes, in each of `modes`, and compares the logits with transformers'.
fn check(
    model: &str,
    [prompt, end]: [usize; 2],
    modes: &[Mode],
    device: impl Fn() -> Arc<dyn Device>,
    adjust: impl Fn(&mut Config),
) {
    let (tokens, expected) = expected(model.trim_end_matches("/model.gguf"));
    let results = Vec::from_iter(modes.iter().map(|&mode| {
        let device = device();
        let mut engine = engine(model, &device, |config| {
            choose_kv(config, &device);
            config.mode = Some(mode);
            config.gate = Some(Gate::Refuse);
            config.prefill_chunk = Some(63);
            adjust(config);
        });
        let mut rows = if prompt > 0 { score(&mut engine, &tokens[..prompt], 0) } else { vec![] };
        rows.extend(decode(&mut engine, &tokens[prompt..end]));
        rows
    }));
    assert!(results.iter().all(|rows| bits(rows) == bits(&results[0])), "{model}: modes differ");
    let found = Rows::from_iter(results[0].iter().step_by(STRIDE).cloned());
    let expected = &expected[..found.len()];
    let kl = mean_kl(&found, expected);
    let error = relative_error(&found.concat(), &expected.concat(), found[0].len());
    println!("{model}: mean KL {kl:.1e}, relative error {error:.1e}");
    assert!(kl < MODEL_KL, "{model}: mean KL {kl:e}");
    assert!(!is_reference(&device()) || error < 1e-4, "{model}: relative error {error:e}");
}

const BOTH_MODES: &[Mode] = &[Mode::Eager, Mode::Graph];

// A software GPU compiles slowly, so it only decodes one model unless `STRATA_TEST_ALL_FAMILIES=1`.
on_backends!(both_formats_match_transformers_in_both_modes: reference, cpu, wgpu);
pub fn both_formats_match_transformers_in_both_modes(device: Arc<dyn Device>) {
    let run = |model: &str, span, modes| check(model, span, modes, || device.clone(), |_| {});
    if is_slow(&device) && std::env::var_os("STRATA_TEST_ALL_FAMILIES").is_none() {
        return run("families/nemotron-h-moe/model.gguf", [0, 30], BOTH_MODES);
    }
    let modes = if is_reference(&device) { &BOTH_MODES[..1] } else { BOTH_MODES };
    for folder in folders() {
        run(&folder, SPAN, modes);
        run(&gguf(&folder), SPAN, modes);
    }
}

#[test]
fn in_each_split() {
    let pair = || open_list(Some("cpu"), Some("0,0"), Some(1), None).unwrap();
    for folder in folders() {
        for split in [Split::Layer, Split::Tensor] {
            check(&gguf(&folder), SPAN, BOTH_MODES, pair, |config| config.split = Some(split));
        }
    }
}

#[test]
fn with_an_expert_cache() {
    let models = Vec::from_iter(folders().into_iter().filter(|folder| {
        checkpoint(fixture(folder)).tensors().any(|(name, _)| name.contains("_exps"))
    }));
    assert!(models.len() >= 6, "{models:?}");
    for model in models {
        let device = cached(&cpu(), options(0.5));
        check(&gguf(&model), SPAN, &[Mode::Graph], || device.clone(), |_| {});
        let activity = device.expert_cache().unwrap().activity();
        assert!(activity.hits > 0 && activity.helped > 0, "{model}");
    }
}

#[test]
fn after_a_reused_prefix() {
    for folder in folders() {
        let (tokens, expected) = expected(&folder);
        let mut scheduler = scheduler(&folder, &simulated_gpu(), |x| x.context = Some(256));
        answer(&mut scheduler, request(&tokens, 1));
        let second = answer(&mut scheduler, request(&tokens[..=20 * STRIDE], 1));
        assert!(second.summary().timings.reused_tokens >= 64, "{folder}");
        assert_close(&second.logits, &expected[20..21], &folder);
    }
}

#[test]
fn heads_draft_what_transformers_does() {
    for folder in [
        "families/glm4-moe",
        "families/glm4-moe-lite",
        "families/qwen3-next",
        "families/nemotron-h-moe",
    ] {
        let mut scheduler =
            scheduler(&gguf(folder), &simulated_gpu(), |config| config.draft = Some(Draft::Mtp));
        let tokens = expected(folder).0;
        let drafted = argmax(&read_rows(&fixture(folder).join("draft-1.npy"))[10]) as u32;
        let position = 10 * STRIDE;
        for (second, accepted) in [(drafted, 1), (drafted ^ 1, 0)] {
            let mut request = request(&tokens[..=position], 3);
            request.reuse = 0;
            let script = Script(vec![tokens[position + 1], second, 0]);
            scheduler.submit(request, Some(Box::new(script))).unwrap();
            let timings = drain(&mut scheduler)[0].summary().timings;
            assert_eq!(
                (timings.drafted_tokens, timings.accepted_tokens),
                (1, accepted),
                "{folder}"
            );
        }
    }
}

#[test]
fn exported_as_a_graph() {
    let scratch = tempfile::tempdir().unwrap();
    let file = scratch.path().join("model.toml");
    for model in folders().iter().flat_map(|folder| [fixture(folder), fixture(&gguf(folder))]) {
        std::fs::write(&file, stdout_of("export {}", &[&model])).unwrap();
        assert!(behaviour(&file) == behaviour(&model), "{}", model.display());
    }
}

#[test]
fn long_rope_has_its_short_factors_in_a_short_context() {
    let folder = "families/phi3-long";
    let tokens = &expected(folder).0[..64];
    let short = read_rows(&fixture(folder).join("short.npy"));
    for model in [folder.to_owned(), gguf(folder)] {
        let mut engine = engine(&model, &cpu(), |config| config.context = Some(64));
        let found = Rows::from_iter(score(&mut engine, tokens, 0).into_iter().step_by(STRIDE));
        assert_close(&found, &short, &model);
    }
}

/// Returns the ops of each task of a decode step.
fn tasks(model: &str) -> Vec<String> {
    let engine = engine(model, &cpu(), |_| {});
    let plan = engine.plan(Bucket::holding(1, 1, Output::Token)).unwrap();
    Vec::from_iter(plan.stages.iter().map(|stage| {
        Vec::from_iter(stage.task.definition.iter().map(|node| node.op.name())).join(" ")
    }))
}

#[test]
fn routing_is_one_task() {
    for (model, layers, expected) in [
        ("families/glm4-moe", 1, "gather add top_k pick sum add div"),
        // Its bias is part of the router's product.
        ("gpt-oss", 2, "gather top_k pick softmax"),
    ] {
        let routes = Vec::from_iter(tasks(model).into_iter().filter(|x| x.contains("top_k")));
        assert_eq!(routes, vec![expected; layers]);
    }
}

#[test]
fn latent_attention_is_seven_tasks_and_one_cache() {
    let ops = tasks("families/glm4-moe-lite").into_iter();
    let ops = Vec::from_iter(ops.skip_while(|ops| !ops.contains("matmul")).take(7));
    let expected = [
        "rms_norm matmul matmul matmul",
        "rms_norm matmul matmul",
        "head_matmul",
        "rms_norm rope concat rope concat scatter",
        "attention",
        "head_matmul",
        "matmul add",
    ];
    assert_eq!(ops, expected);
}

#[test]
fn layers_that_share_a_kv_cache_add_none() {
    let engine = engine("families/gemma4-shared", &cpu(), |_| {});
    let count = |name| engine.graph().nodes().iter().filter(|x| x.op.name() == name).count();
    assert_eq!([count("attention"), count("state")], [5, 2 * 3]);
}
