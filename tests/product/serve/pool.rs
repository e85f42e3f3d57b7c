//! Several models on one port.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::http::*;
use crate::support::*;

/// Flags for models that load quickly, and whose plans do not depend on the budget.
const SMALL: &str = "--context 128 --sequences 2 --set cache_tokens=256 --set prefill_chunk=32";
/// Rounding differs with the company that a request keeps, so a closer call could go either way.
const CLEAR_LEAD: f64 = 0.02;
const NEW_TOKENS: usize = 6;

/// Writes the tiny twin of examples/minilm.toml as `embed.toml`.
fn write_embedder(folder: &Path) -> PathBuf {
    let weights = json!(fixture("examples/minilm-tiny")).to_string();
    let text = fs::read_to_string(example("minilm")).unwrap();
    let text = text
        .replace("\"hf:sentence-transformers/all-MiniLM-L6-v2\"", &weights)
        .replace("max_tokens = 256", "max_tokens = 64")
        .replace("layers = 6", "layers = 2")
        .replace("width = 384", "width = 32")
        .replace("heads = 12", "heads = 2");
    let path = folder.join("embed.toml");
    fs::write(&path, text).unwrap();
    path
}

fn chat(model: &str) -> Value {
    with(&question("Hi", 2), json!({"model": model}))
}

fn embed(client: Client) -> Answer {
    client.post(EMBEDDINGS, &json!({"model": "embed", "input": "A calm sea"}))
}

/// The models that `/v1/models` lists with this status.
fn having(client: Client, status: &str) -> Vec<String> {
    let list = client.get("/v1/models").json(200);
    let models = list["data"].as_array().unwrap().iter();
    let models = models.inspect(|x| assert_eq!(x["loaded"], x["status"] == "loaded"));
    models.filter(|x| x["status"] == status).map(|x| x["id"].as_str().unwrap().into()).collect()
}

fn metric_of(client: Client, name: &str, model: &str) -> u64 {
    client.metric(&format!("{name}{{model=\"{model}\"}}"))
}

/// What a loaded model takes of the CPU, which `--vram` caps as it would a GPU.
fn bytes_of(client: Client, model: &str) -> u64 {
    client.metric(&format!("model_memory_bytes{{model=\"{model}\",memory=\"cpu:0\"}}"))
}

/// The total of a language model's plan, as `plan` prints it.
fn planned_bytes(model: &str, flags: &str) -> u64 {
    let plan = json_of(&format!("plan {model} {flags} --vram 1GiB"), &[]);
    plan["devices"][0]["total_bytes"].as_u64().unwrap()
}

/// What a process holds that a model could leave behind: the threads of schedulers and of the CPU
/// backend, open files, and mapped weights.
#[cfg(target_os = "linux")]
fn held_by(process: &Process) -> [usize; 3] {
    let root = PathBuf::from(format!("/proc/{}", process.0.id()));
    let entries = |folder| fs::read_dir(root.join(folder)).unwrap().flatten();
    let names = entries("task").flat_map(|task| fs::read_to_string(task.path().join("comm")));
    let threads = names.filter(|x| x.starts_with("scheduler") || x.starts_with("strata-cpu"));
    let targets = entries("fd").flat_map(|file| fs::read_link(file.path()));
    let files = targets.filter(|target| target.is_file());
    let maps = fs::read_to_string(root.join("maps")).unwrap();
    [threads.count(), files.count(), maps.matches(".safetensors").count()]
}

#[test]
fn a_folder_is_listed_and_a_model_that_cannot_load_fails_only_its_own_requests() {
    let folder = TempDir::new().unwrap();
    let at = |name: &str| folder.path().join(name);
    fs::create_dir(at("owner")).unwrap();
    for shard in ["00001-of-00002", "00002-of-00002"] {
        let to = at(&format!("owner/qwen-{shard}.gguf"));
        fs::copy(fixture(&format!("qwen3/model-{shard}.gguf")), to).unwrap();
    }
    for damaged in ["torn.gguf", "mmproj-f16.gguf", "other.toml", "notes.txt"] {
        fs::write(at(damaged), "not a model").unwrap();
    }
    write_embedder(folder.path());
    let (client, _process) = spawn(&format!("{{}} {SMALL} --max-loaded 1"), &[folder.path()]);
    assert_eq!(having(client, "unloaded"), ["embed", "owner/qwen", "torn"]);
    assert_eq!(client.post(CHAT, &chat("other")).json(404)["error"]["code"], "model_not_found");

    assert_eq!(client.post(CHAT, &chat("owner/qwen")).json(200)["model"], "owner/qwen");
    let error = &client.post(CHAT, &chat("torn")).json(500)["error"];
    assert_eq!(error["code"], "model_load_failed");
    let message = error["message"].as_str().unwrap();
    assert!(message.starts_with("`torn` cannot be loaded: torn.gguf"), "{message}");
    assert_eq!([having(client, "loaded"), having(client, "failed")], [["owner/qwen"], ["torn"]]);
    let health = client.get("/health").json(200);
    assert_eq!(health["status"], "degraded");
    assert_eq!(health["models"], json!({"total": 3, "loaded": 1, "failing": 1}));

    fs::copy(fixture("llama/model.gguf"), at("torn.gguf")).unwrap();
    client.post(CHAT, &chat("torn")).json(200);
    assert_eq!(having(client, "loaded"), ["torn"]);
    assert_eq!(client.get("/health").json(200)["status"], "ok");
    // A request that names no model is for the first that suits it.
    assert_eq!(client.post(EMBEDDINGS, &json!({"input": "Fog"})).json(200)["model"], "embed");
}

#[test]
fn mistakes_are_refused_at_the_start() {
    let empty = TempDir::new().unwrap();
    for (line, problem) in [
        ("qwen3 qwen3", "two models are named `qwen3`"),
        ("qwen3 llama --served-model-name a", "give --served-model-name 2 times, not 1"),
        ("qwen3 absent.gguf", "absent.gguf"),
        ("qwen3 llama --chat-template absent.jinja", "absent.jinja"),
        ("encoders --chat-template absent.jinja", "absent.jinja"),
        ("qwen3 llama --draft-weights absent.gguf", "absent.gguf"),
        ("qwen3 llama --prompt-cache-dir qwen3/config.json", "cannot keep the prompt cache in"),
        ("qwen3 llama --kv f8", "kv `f8` is not supported"),
        ("qwen3 llama --backend quantum", "unknown backend `quantum`"),
        ("qwen3 llama --context 0", "1 or more"),
        ("{}", "no model was found in"),
    ] {
        let output = command(&format!("serve {line} --port 0"), &[empty.path()]).output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert!(stderr(&output).contains(problem), "{}", stderr(&output));
    }
}

#[test]
fn advice_names_the_prompt_cache_when_that_is_what_does_not_fit() {
    let folder = TempDir::new().unwrap();
    for (flag, advice) in [
        ("--prompt-cache-dir {}", "no --prompt-cache-dir, whose buffers take 208.0 MiB"),
        ("--cache-ram 1GiB", "a smaller --cache-ram"),
    ] {
        let line = format!("plan qwen3 --sequences 8 --ram 100MiB {flag}");
        let message = stderr(&command(&line, &[folder.path()]).output().unwrap());
        assert!(message.contains(advice) && !message.contains("a smaller model"), "{message}");
    }
}

#[test]
fn shards_projectors_and_the_files_of_a_folder_get_the_documented_names() {
    let root = TempDir::new().unwrap();
    let folder = root.path().join("models");
    fs::create_dir_all(folder.join("quants")).unwrap();
    let ggufs = ["UP.GGUF", "a-00001-of-00002.gguf", "a-00002-of-00002.gguf", "mmproj-f16.gguf"];
    for file in ggufs.into_iter().chain(["quants/config.json", "quants/q4.gguf", "quants/q8.gguf"])
    {
        fs::write(folder.join(file), "").unwrap();
    }
    fs::write(folder.join("model.toml"), "model.weights = 'UP.GGUF'").unwrap();
    fs::write(folder.join("faulty.toml"), "model.chat_template = 'absent.jinja'").unwrap();
    let (client, _process) = spawn("{}", &[&folder]);
    assert_eq!(having(client, "unloaded"), ["UP", "a", "models", "quants/q4", "quants/q8"]);

    let paths = ggufs.map(|file| folder.join(file));
    let (client, _process) = spawn("{} {} {} {}", &paths.each_ref().map(PathBuf::as_path));
    assert_eq!(having(client, "unloaded"), ["UP", "a"]);
}

#[test]
fn a_request_gets_the_first_model_of_its_kind_and_unloads_nothing_for_one_of_another() {
    let models = "encoders/bert-reranker encoders/bert qwen3 llama";
    let (client, _process) = spawn(&format!("{models} {SMALL} --max-loaded 1"), &[]);
    let routes = [
        ("/v1/rerank", json!({"query": "Fog", "documents": ["Fog"]}), "bert-reranker"),
        (EMBEDDINGS, json!({"input": "Fog"}), "bert"),
        (CHAT, chat(""), "qwen3"),
    ];
    for (path, request, model) in &routes {
        assert_eq!(client.post(path, request).json(200)["model"], *model);
    }
    for (route, model) in
        [(0, "bert"), (0, "llama"), (1, "bert-reranker"), (1, "llama"), (2, "bert")]
    {
        let (path, request, _) = &routes[route];
        let error = client.post(path, &with(request, json!({"model": model}))).json(400);
        let message = error["error"]["message"].as_str().unwrap();
        assert!(message.contains(&format!("`{model}` ")), "{message}");
        assert_eq!(having(client, "loaded"), ["qwen3"]);
    }
}

#[test]
fn a_model_whose_kind_shows_only_when_it_is_opened_unloads_nothing_either() {
    let folder = TempDir::new().unwrap();
    let late = folder.path().join("late.gguf");
    fs::write(&late, "").unwrap();
    let (client, _process) = spawn(&format!("{{}} qwen3 {SMALL} --max-loaded 1"), &[&late]);
    client.post(CHAT, &chat("qwen3")).json(200);
    fs::copy(fixture("encoders/bert/model.gguf"), late).unwrap();
    assert_eq!(client.post(CHAT, &chat("")).json(200)["model"], "qwen3");
    assert_eq!(metric_of(client, "model_unloads_total", "qwen3"), 0);
    assert_eq!(client.get("/v1/models/late").json(200)["generates_text"], false);
}

#[test]
fn a_shared_context_is_a_cap_on_each_model() {
    let short = copy_of("qwen3");
    let config = short.path().join("config.json");
    fs::write(&config, fs::read_to_string(&config).unwrap().replace("131072", "192")).unwrap();
    let [low, high] = [128, 1024].map(|context| {
        let path = short.path().join(format!("{context}.toml"));
        let weights = json!(fixture("qwen3"));
        fs::write(&path, format!("[model]\nweights = {weights}\ncontext = {context}")).unwrap();
        path
    });
    let names = ["a", "b", "c", "d"];
    let flags = names.map(|name| format!("--served-model-name {name}")).join(" ");
    let line = format!("{{}} {{}} {{}} qwen3 {flags} --context 256 --sequences 1");
    let (client, _process) = spawn(&line, &[short.path(), &low, &high]);
    let context =
        |name| client.get(&format!("/v1/models/{name}")).json(200)["max_model_len"].as_u64();
    assert_eq!(names.map(context), [None, Some(128), Some(256), None]);
    for name in names {
        client.post(CHAT, &chat(name)).json(200);
    }
    assert_eq!(names.map(context), [192, 128, 256, 256].map(Some));
}

#[test]
fn the_least_recently_used_model_makes_room() {
    let budget = planned_bytes("qwen3", SMALL) * 5 / 2;
    let names = "--served-model-name a --served-model-name b --served-model-name c";
    let (client, _process) =
        spawn(&format!("qwen3 qwen3 qwen3 {names} {SMALL} --vram {budget}B"), &[]);
    for model in ["a", "b", "a", "c"] {
        client.post(CHAT, &chat(model)).json(200);
    }
    assert_eq!(having(client, "loaded"), ["a", "c"]);
    assert_eq!(metric_of(client, "model_loads_total", "a"), 1);
    // A model's totals outlast it.
    assert_eq!(metric_of(client, "requests_finished_total", "b"), 1);
    assert_eq!(metric_of(client, "kv_pages", "b"), 0);
}

#[test]
fn a_chat_model_whose_cache_would_fill_the_device_leaves_room_for_an_embedding_model() {
    let folder = TempDir::new().unwrap();
    let flags = "--context 4096 --sequences 4 --set prefill_chunk=32 --set reserve=0B";
    let budget = planned_bytes("qwen3", flags);
    let line = format!("qwen3 {{}} {flags} --vram {budget}B");
    let (client, _process) = spawn(&line, &[&write_embedder(folder.path())]);
    client.post(CHAT, &chat("qwen3")).json(200);
    embed(client).json(200);
    assert_eq!(having(client, "loaded"), ["qwen3", "embed"]);
    assert!(bytes_of(client, "qwen3") + bytes_of(client, "embed") <= budget);
}

#[test]
fn encoders_stay_beside_a_chat_model_whose_context_they_could_not_have() {
    let line = "encoders/bert encoders/bert-reranker qwen3 --context 4096 --sequences 1";
    let (client, _process) = spawn(&format!("{line} --set prefill_chunk=32"), &[]);
    let generates_text =
        |model| client.get(&format!("/v1/models/{model}")).json(200)["generates_text"] == true;
    assert_eq!(["bert", "bert-reranker", "qwen3"].map(generates_text), [false, false, true]);
    client.post(CHAT, &chat("qwen3")).json(200);
    let input = json!({"model": "bert", "input": "A calm sea"});
    let (alone, _alone_process) = spawn("encoders/bert", &[]);
    assert_eq!(client.post(EMBEDDINGS, &input).json(200), alone.post(EMBEDDINGS, &input).json(200));
    let ranking = json!({"model": "bert-reranker", "query": "Fog", "documents": ["A calm sea"]});
    client.post("/v1/rerank", &ranking).json(200);
    assert_eq!(having(client, "loaded").len(), 3);
    assert_eq!(client.get("/stats").json(200)["models"][0]["names"], json!(["qwen3"]));
}

#[test]
fn a_model_in_use_is_not_unloaded_and_takes_no_new_requests_while_another_waits() {
    let names = "--served-model-name a --served-model-name b";
    let flags = "--context 65536 --sequences 1 --threads 1 --set prefill_chunk=32 --max-loaded 1";
    let (client, _process) = spawn(&format!("qwen3 qwen3 {names} {flags}"), &[]);
    let endless = json!({"max_tokens": 60_000, "ignore_eos": true, "stream": true});
    let endless = with(&chat("a"), endless);
    let waiting = |model| metric_of(client, "model_requests_waiting", model);
    let mut first = client.begin(CHAT, &endless);
    read_until(&mut first, "data: ");

    // Requests for `a` get in only until `b` has been planned.
    let hold_back_a = || {
        let mut admitted = Vec::new();
        loop {
            let socket = client.begin(CHAT, &endless);
            let queued = admitted.len() as u64 + 1;
            wait_until(|| {
                waiting("a") == 1 || metric_of(client, "requests_waiting", "a") == queued
            });
            if waiting("a") == 1 {
                return socket;
            }
            admitted.push(socket);
        }
    };
    let for_b = client.begin(CHAT, &chat("b"));
    wait_until(|| waiting("b") == 1);
    let mut held_back = hold_back_a();
    let generated = metric_of(client, "generated_tokens_total", "a");
    wait_until(|| metric_of(client, "generated_tokens_total", "a") > generated + 20);
    assert_eq!([having(client, "loaded"), having(client, "loading")], [["a"], ["b"]]);

    drop(first);
    assert_eq!(Answer::read(for_b).json(200)["model"], "b");
    read_until(&mut held_back, "data: ");
    assert_eq!(metric_of(client, "model_loads_total", "a"), 2);

    // If the request for `b` leaves, `a` goes on as it was.
    let for_b = client.begin(CHAT, &chat("b"));
    wait_until(|| waiting("b") == 1);
    let _held_back = hold_back_a();
    drop(for_b);
    wait_until(|| waiting("a") == 0);
    assert_eq!(metric_of(client, "model_unloads_total", "a"), 1);
}

#[cfg(target_os = "linux")]
#[test]
fn one_model_is_loaded_at_once_and_gives_everything_back_when_idle_or_broken() {
    let (client, process) = spawn(&format!("qwen3 {SMALL} --threads 2 --idle-unload 0"), &[]);
    assert_eq!(metric_of(client, "model_loads_total", "qwen3"), 1);
    wait_until(|| metric_of(client, "model_unloads_total", "qwen3") == 1);
    let [_, files, _] = held_by(&process);
    assert_eq!(client.post(CHAT, &chat("any name")).json(200)["model"], "qwen3");
    wait_until(|| metric_of(client, "model_unloads_total", "qwen3") == 2);
    wait_until(|| held_by(&process) == [0, files, 0]);
    assert_eq!(client.get("/health").json(200)["status"], "ok");

    let copy = copy_of("qwen3");
    let line = format!("{{}} {SMALL} --threads 2 --idle-unload 3600");
    let (client, process) = spawn(&line, &[copy.path()]);
    let before = client.post(CHAT, &chat("")).json(200);
    let [threads, _, maps] = held_by(&process);
    assert!(threads == 2 && maps > 0);
    let weights = copy.path().join("model.safetensors");
    fs::write(&weights, "").unwrap();
    client.post(CHAT, &chat("")).json(500);
    assert_eq!(client.get("/health").json(503)["status"], "failing");
    fs::copy(fixture("qwen3/model.safetensors"), weights).unwrap();
    assert_eq!(client.post(CHAT, &chat("")).json(200)["choices"], before["choices"]);
}

/// A request, with the part of its answer that it gets from its model alone.
struct Case {
    path: &'static str,
    request: Value,
    expected: Value,
}

/// Returns the part of an answer that must not depend on other models.
fn essence(path: &str, body: &Value) -> Value {
    let pointer = match path {
        CHAT => "/choices/0/message/content",
        COMPLETIONS => "/choices/0/text",
        _ => "/data",
    };
    body.pointer(pointer).unwrap().clone()
}

/// Returns requests of both routes in which every token of the reply has a clear lead.
fn language_cases(model: &str) -> Vec<Case> {
    let (alone, _process) = spawn(&format!("{model} {SMALL} --threads 1"), &[]);
    let case = |index: usize| {
        let text = format!("{}{index}?", "Why the fog ".repeat(index % 5));
        let fields = json!({"model": model, "max_tokens": NEW_TOKENS, "temperature": 0});
        let (path, request, logprobs) = if index.is_multiple_of(2) {
            let request = with(&question(&text, 1), json!({"reasoning_effort": "none"}));
            (CHAT, with(&request, fields), json!({"logprobs": true, "top_logprobs": 2}))
        } else {
            (COMPLETIONS, with(&fields, json!({"prompt": text})), json!({"logprobs": 2}))
        };
        let body = alone.post(path, &with(&request, logprobs)).json(200);
        let logprobs = &body["choices"][0]["logprobs"];
        let tokens = logprobs["content"].as_array().or(logprobs["top_logprobs"].as_array());
        let is_clear = |token: &Value| {
            let top: Vec<_> = match token.get("top_logprobs").and_then(Value::as_array) {
                Some(top) => top.iter().filter_map(|x| x["logprob"].as_f64()).collect(),
                None => token.as_object().unwrap().values().filter_map(Value::as_f64).collect(),
            };
            top.len() == 2 && (top[0] - top[1]).abs() > CLEAR_LEAD
        };
        let tokens = tokens.unwrap();
        let is_clear = tokens.len() == NEW_TOKENS && tokens.iter().all(is_clear);
        is_clear.then(|| Case { path, request, expected: essence(path, &body) })
    };
    let cases: Vec<_> = (0..24).filter_map(case).collect();
    assert!([CHAT, COMPLETIONS].iter().all(|path| cases.iter().any(|case| case.path == *path)));
    cases
}

fn visit(client: Client, seed: u64, cases: &[Vec<Case>]) {
    let mut random = fastrand::Rng::with_seed(seed);
    let cases = random.choice(cases).unwrap();
    let Case { path, request, expected } = random.choice(cases).unwrap();
    let streamed = with(request, json!({"stream": true}));
    let long = with(&streamed, json!({"max_tokens": 50, "ignore_eos": true}));
    match (*path, random.u8(0..6)) {
        (_, 0) => drop(client.begin(path, request)),
        (CHAT | COMPLETIONS, 1) => drop(read_until(&mut client.begin(path, &long), "data: ")),
        (CHAT, 2 | 3) => {
            assert_eq!(*expected, client.post(path, &streamed).joined("/choices/0/delta/content"));
        }
        (COMPLETIONS, 2 | 3) => {
            assert_eq!(*expected, client.post(path, &streamed).joined("/choices/0/text"));
        }
        _ => assert_eq!(*expected, essence(path, &client.post(path, request).json(200))),
    }
}

#[test]
fn mixed_requests_over_models_that_do_not_fit_together_get_the_answers_of_each_alone() {
    let folder = TempDir::new().unwrap();
    let embedder = write_embedder(folder.path());
    let (alone, _alone_process) = spawn("{} --threads 1", &[&embedder]);
    let embedding_case = |count: usize| {
        let request = json!({"model": "embed", "input": ["Fog", "A calm sea. ".repeat(count)]});
        let expected = essence(EMBEDDINGS, &alone.post(EMBEDDINGS, &request).json(200));
        Case { path: EMBEDDINGS, request, expected }
    };
    let cases =
        [language_cases("qwen3"), language_cases("llama"), (1..4).map(embedding_case).collect()];

    // The budget falls just short of both language models.
    let budget = planned_bytes("qwen3", SMALL) + planned_bytes("llama", SMALL);
    let line = format!("qwen3 llama {{}} {SMALL} --threads 2 --vram {budget}B --idle-unload 1");
    let (client, process) = spawn(&line, &[&embedder]);
    #[cfg(target_os = "linux")]
    let at_start = held_by(&process);
    let next = AtomicU64::new(0);
    let work = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        for seed in seeds.take_while(|&seed| seed < 150) {
            visit(client, seed, &cases);
            let metrics = client.get("/metrics").body;
            let is_loaded = |model| metrics.contains(&format!("loaded{{model=\"{model}\"}} 1"));
            assert!(!(is_loaded("qwen3") && is_loaded("llama")));
        }
    };
    std::thread::scope(|scope| (0..16).for_each(|_| drop(scope.spawn(work))));
    assert!(metric_of(client, "model_loads_total", "qwen3") > 1);
    wait_until(|| having(client, "unloaded").len() == 3);
    #[cfg(target_os = "linux")]
    wait_until(|| held_by(&process) == at_start);
    assert_eq!(client.get("/health").json(200)["failures"], 0);
    drop(process);
}
