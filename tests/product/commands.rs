//! Each subcommand, as a script sees it.

use std::fs;
use std::io::{Read, Write};
use std::path::Path;
use std::process::{Child, Stdio};

use serde_json::{Value, json};
use strata_core::compare::argmax;

use crate::support::*;

#[test]
fn run_gives_its_tokens_and_their_logits() {
    let folder = tempfile::tempdir().unwrap();
    let (tokens, expected) = expected("qwen3");
    let path = folder.path().join("logits.npy");
    let line = "run qwen3 --tokens-file qwen3/tokens.txt --greedy --max-new 5 --ignore-eos \
                --kv f16 --draft none --device 0 --threads 2 --mode eager --logits-out {}";
    let result = json_of(line, &[&path]);
    let logits = read_rows(&path);
    assert_close(&logits[..1], &expected[149..], "the first token");
    assert_eq!(result["prompt_tokens"], json!(tokens));
    assert_eq!(result["tokens"], logits.iter().map(|row| argmax(row)).collect::<Value>());
    assert_eq!(logits.len(), 5);
    assert_eq!(
        [&result["finish_reason"], &result["backend"], &result["mode"]],
        ["length", "cpu", "eager"]
    );
    assert!(["prefill_tok_s", "decode_tok_s"].iter().all(|key| result[key].as_f64() > Some(0.0)));
    assert_eq!(stdout_of(line, &[&path]), format!("{}\n", result["text"].as_str().unwrap()));
}

#[test]
fn run_prints_ids_for_a_model_with_no_tokenizer() {
    let folder = copy_of("qwen3");
    fs::remove_file(folder.path().join("tokenizer.json")).unwrap();
    let printed =
        stdout_of("run {} --tokens-file qwen3/tokens.txt --greedy -n 1", &[folder.path()]);
    assert_eq!(printed.trim_end(), argmax(&expected("qwen3").1[149]).to_string());
}

#[test]
fn run_ends_at_the_models_stop_token() {
    let result = json_of("run qwen3 --prompt Hello --temperature 50 --seed 0", &[]);
    assert_eq!(result["finish_reason"], "stop");
    let tokens = result["tokens"].as_array().unwrap();
    assert_eq!(tokens.iter().position(|token| token == 381), Some(tokens.len() - 1));
}

#[test]
fn flags_override_set_which_overrides_the_file() {
    let folder = copy_of("qwen3");
    let path = folder.path().join("model.toml");
    let text =
        "\u{feff}[model]\r\nweights = \".\"\r\n[generate]\r\nprompt = \"Hi\"\r\nmax_new = 2\r\n";
    fs::write(&path, text).unwrap();
    let count = |flags| {
        json_of(&format!("run {{}} --ignore-eos {flags}"), &[&path])["tokens"]
            .as_array()
            .unwrap()
            .len()
    };
    assert_eq!(["", "--set max_new=3", "--max-new 4 --set max_new=3"].map(count), [2, 3, 4]);
}

#[test]
fn a_prompt_file_reads_like_the_flag() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("prompt.txt");
    let template = folder.path().join("chat.jinja");
    fs::write(&path, "\u{feff}café\r\n").unwrap();
    fs::write(&template, "{{ messages[0].content }}{{ reasoning_effort }}").unwrap();
    let ids = |flags, paths: &[&Path]| {
        json_of(&format!("run qwen3 --max-new 0 {flags}"), paths)["prompt_tokens"].take()
    };
    assert_eq!(ids("--prompt-file {}", &[&path]), ids("--prompt café", &[]));
    assert_eq!(
        ids("--raw --prompt-file {}", &[&path]),
        ids("--raw --prompt {}", &[Path::new("café\n")])
    );
    assert_eq!(
        ids("--prompt so --reasoning low --chat-template {}", &[&template]),
        ids("--raw --prompt solow", &[])
    );
}

#[test]
fn a_loop_is_reported_with_a_command_that_works() {
    let folder = tempfile::tempdir().unwrap();
    // This penalty makes the first token the only one.
    let line = "run qwen3 --prompt Hi --greedy --presence-penalty -100 --max-new 120 --json";
    for (flag, finish, count) in [("", "length", 120), ("--stop-on-loop", "loop", 96)] {
        let output = command(&format!("{line} {flag}"), &[])
            .envs(["TMPDIR", "TMP"].map(|name| (name, folder.path())))
            .output()
            .unwrap();
        let result = serde_json::from_slice::<Value>(&output.stdout).unwrap();
        let warning = stderr(&output);
        assert_eq!(result["finish_reason"], finish);
        assert_eq!(result["tokens"].as_array().unwrap().len(), count);
        let start = result["prompt_tokens"].as_array().unwrap().len();
        assert_eq!(warning.matches(&format!("warning: from position {start} on")).count(), 1);
        let advice = warning.lines().find_map(|line| line.trim().strip_prefix("strata-graph "));
        stdout_of(advice.unwrap(), &[]);
    }
}

/// A run that would take minutes, once it has printed something.
fn endless_run() -> Child {
    let line = "run qwen3 --prompt Hi --ignore-eos --temperature 2 --seed 0 --context 131072";
    let mut child = command(line, &[]).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    child
}

#[test]
fn a_closed_pipe_ends_the_run_quietly() {
    let mut child = endless_run();
    drop(child.stdout.take());
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), stderr(&output).as_str()), (Some(0), ""));
}

#[cfg(unix)]
#[test]
fn ctrl_c_ends_the_reply_cleanly() {
    let child = endless_run();
    let kill = format!("kill -INT {}", child.id());
    assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(130));
    assert!(stderr(&output).contains("tok/s") && output.stdout.ends_with(b"\n"));
}

#[test]
fn chat_computes_only_what_is_new_in_a_turn() {
    let mut child = command("chat qwen3 --max-new 4 --greedy --json", &[])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(b"The sea\r\n\nThe sky\n/clear\nThe sea\n").unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
    let turns: Vec<Value> = serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter()
        .map(Result::unwrap)
        .collect();
    let [first, second, again] = &turns[..] else { panic!("{turns:?}") };
    let opening = first["prompt_tokens"].as_array().unwrap();
    assert!(second["prompt_tokens"].as_array().unwrap().starts_with(opening));
    assert!(second["reused_tokens"].as_u64() >= Some(opening.len() as u64));
    assert_eq!(
        (&again["prompt_tokens"], &again["tokens"]),
        (&first["prompt_tokens"], &first["tokens"])
    );
}

fn chat(flags: &str, lines: &[u8]) -> std::process::Output {
    let mut command = command(&format!("chat qwen3 --max-new 1 --json {flags}"), &[]);
    let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(lines).unwrap();
    child.wait_with_output().unwrap()
}

#[test]
fn chat_picks_a_new_seed_after_clear_unless_one_was_given() {
    let seeds = |flags| -> Vec<Value> {
        let output = chat(flags, b"Fog\nSea\n/clear\nFog\n");
        let turns = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
        turns.map(|turn| turn.unwrap()["seed"].take()).collect()
    };
    assert_eq!(seeds("--seed 7"), [7, 7, 7]);
    let picked = seeds("--temperature 1");
    assert!(picked[0] == picked[1] && picked[1] != picked[2], "{picked:?}");
}

#[test]
fn chat_names_the_line_that_is_not_utf_8() {
    let output = chat("--greedy", b"Fog\n\nS\xffa\n");
    let message = stderr(&output);
    assert!(!output.status.success() && message.contains("stdin: line 3: "), "{message}");
}

#[test]
fn perplexity_is_that_of_llama_cpp() {
    // From `llama-perplexity -m MODEL -f harbour.txt -c 32`, build 9222. Both models add BOS.
    for (model, expected) in [("llama", 807.524), ("llama3", 628.348)] {
        let line = format!(
            "perplexity {model}/model.gguf --text-file ../product/harbour.txt --context 32"
        );
        let found = json_of(&line, &[])["perplexity"].as_f64().unwrap();
        assert!((found / expected - 1.0).abs() < 2e-3, "{model}: {found} against {expected}");
    }
}

#[test]
fn bench_reports_each_half_that_it_ran() {
    for flags in ["", "--sequences 3"] {
        let both =
            json_of(&format!("bench llama3/model-q4_0.gguf -p 70 -n 9 -d 5 -r 3 {flags}"), &[]);
        for half in ["prefill", "decode"] {
            let mut runs: Vec<f64> =
                serde_json::from_value(both[format!("{half}_runs")].clone()).unwrap();
            runs.sort_by(f64::total_cmp);
            assert!(runs.len() == 3 && runs[0] > 0.0 && both[format!("{half}_tok_s")] == runs[1]);
        }
    }
    let decode = json_of("bench qwen3 -p 0 -n 4 -r 1", &[]);
    assert!(decode["prefill_tok_s"].is_null() && decode["decode_tok_s"].is_f64());
    assert_eq!([&decode["backend"], &decode["mode"]], ["cpu", "graph"]);
    // Keys and values, in 2 layers, for a page of 64 tokens with 2 heads of 32 in f16.
    assert_eq!(decode["kv_bytes"], 2 * 2 * 64 * 2 * 32 * 2);
    // In int8, such a head is 32 bytes and two scales.
    assert_eq!(
        json_of("bench qwen3 -p 0 -n 4 -r 1 --kv int8", &[])["kv_bytes"],
        2 * 2 * 64 * 2 * 36
    );
}

#[test]
fn inspect_accounts_for_every_launch() {
    let result = json_of("inspect qwen3 --tensors --graph --plan --time --tokens 16 -d 10", &[]);
    let rows = |table: &str| result[table].as_array().unwrap();
    assert_eq!((&result["architecture"], &result["layers"]), (&json!("qwen3"), &json!(2)));
    assert_eq!(rows("tensors").len(), 2 * 11 + 2);
    let timed: u64 =
        rows("kernels").iter().map(|kernel| kernel["launches"].as_u64().unwrap()).sum();
    assert_eq!(timed as usize, rows("plan").len());
    assert!(result["launches"].as_u64() < result["nodes"].as_u64(), "nothing was fused");
    let dot = stdout_of("inspect qwen3 --dot", &[]);
    assert!(dot.starts_with("digraph") && dot.matches("label=").count() == rows("graph").len());
}

#[test]
fn inspect_prints_a_kernel_as_wgsl() {
    let wgsl = stdout_of("inspect qwen3 --kernel matvec", &[]);
    assert!(wgsl.contains("// selected matvec: ") && wgsl.contains("@compute"), "{wgsl}");
    // The launch that the first line names gives the same text.
    let (_, launch) = wgsl.split_once("in launch ").unwrap();
    let (launch, _) = launch.split_once(':').unwrap();
    assert_eq!(stdout_of(&format!("inspect qwen3 --kernel matvec --launch {launch}"), &[]), wgsl);
}

#[cfg(all(feature = "cuda", feature = "hip", feature = "level-zero"))]
#[test]
fn inspect_prints_a_kernel_for_an_absent_gpu() {
    for (flags, expected) in [
        ("--language cuda", "mma.sync"),
        ("--language cuda --target sm89", "mma.sync"),
        ("--language hip", "__builtin_amdgcn"),
        ("--language opencl", "#define WGSL_LANES 16"),
    ] {
        let source = stdout_of(&format!("inspect qwen3 --tokens 64 --kernel flash {flags}"), &[]);
        assert!(source.contains(expected) && source.contains("void kernel_flash("), "{flags}");
        assert!(source.contains("// not flash_hopper: needs Hopper's"), "{flags}");
    }
    let source =
        stdout_of("inspect qwen3 --kernel matvec --language opencl --target alchemist", &[]);
    assert!(source.contains("#define WGSL_LANES 8"));
    let all = stdout_of("inspect qwen3 --kernel all --language cuda --target sm89", &[]);
    assert!(all.contains("=sm_89"), "the compiler's flags do not name the architecture");
}

#[cfg(feature = "wgpu")]
#[test]
fn a_gpu_takes_the_kernels_of_another_card() {
    use crate::support::{needed, open_or_skip};
    let gpu = open_or_skip("wgpu", "kernels_for");
    let gpu = gpu.filter(|gpu| gpu.info().features.iter().any(|x| x.contains("matrices")));
    let gpu = gpu.ok_or("no GPU has matrix units");
    if needed("matrices", "kernels_for", gpu).is_none() {
        return;
    }
    let line = "inspect gpt-oss --tokens 64 --plan --backend wgpu --set runtime.kernels_for=";
    assert!(stdout_of(&format!("{line}metal"), &[]).contains(" gemm "));
    assert!(!stdout_of(&format!("{line}gfx1030"), &[]).contains(" gemm "));
    let refused = crate::support::command(&format!("{line}voodoo"), &[]).output().unwrap();
    assert!(crate::support::stderr(&refused).contains("use one of gfx1030, gfx1100"));
}

#[test]
fn parity_passes_a_sound_backend() {
    assert_eq!(json_of("parity mistral", &[])["passed"], true);
}

#[test]
fn the_default_device_is_never_a_software_gpu() {
    let listing = json_of("devices", &[]);
    let devices = listing["devices"].as_array().unwrap();
    let defaults: Vec<_> = devices.iter().filter(|device| device["default"] == true).collect();
    assert!(matches!(defaults[..], [device] if device["kind"] != "software"), "{listing}");
    let result = json_of("run qwen3 --prompt Hi --max-new 1 --backend auto", &[]);
    assert_eq!(result["backend"], defaults[0]["backend"]);
}

#[test]
fn inspect_times_the_sequences_that_its_flag_asks_for() {
    for (flags, sampled) in [("--set runtime.sequences=4", "u32 [1]"), ("--sequences 4", "u32 [4]")]
    {
        let report = json_of(&format!("inspect llama --time {flags}"), &[]);
        let mut kernels = report["kernels"].as_array().unwrap().iter();
        assert_eq!(kernels.find(|x| x["node"] == "sampling.sample").unwrap()["shapes"], sampled);
    }
}
