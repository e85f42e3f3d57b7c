//! The web page in headless Chromium, and the routes that it needs.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use serde_json::{Value, json};
use strata_core::Device;
use strata_engine::expert_cache::{ExpertCache, ExpertCacheOptions};

use super::http::*;
use super::scripted;
use crate::support::*;

/// How many characters of a reply make one token. Markup thus straddles tokens.
const TOKEN_CHARS: usize = 24;

/// A model that answers with reply.txt, or that never stops if it is told so.
fn scripted_model(folder: &Path) -> tempfile::TempDir {
    let read = |name: &str| fs::read_to_string(folder.join(name)).unwrap();
    let characters = Vec::from_iter(read("reply.txt").chars());
    let tokens = Vec::from_iter(characters.chunks(TOKEN_CHARS).map(String::from_iter));
    let mut answer = vec!["<|answer|>"];
    answer.extend(tokens.iter().map(String::as_str));
    scripted::write_model(&[&answer, &[" and on", " and on"]], &read("template.jinja"))
}

/// The CPU in the place of a GPU that holds half of the experts.
fn expert_cache() -> Arc<dyn Device> {
    let options = ExpertCacheOptions { share: 0.5, bus_share: Some(0.5), ..Default::default() };
    ExpertCache::wrap(cpu(), cpu(), options).unwrap()
}

#[test]
fn the_page_works_in_chromium() {
    let variable = |name| std::env::var(name).map_err(|_| format!("{name} is not set"));
    let tools = variable("STRATA_TEST_CHROMIUM").and(variable("STRATA_TEST_PYTHON"));
    let Some(python) = needed("browser", "the web page", tools) else { return };
    let folder = fixture("../product/serve/page");
    let weights = scripted_model(&folder);
    let (chat, _server) = host(model(weights.path(), &["context=65536"], cpu()), |options| {
        options.api_key = Some("sesame".into());
        options.names = vec!["first".into(), "second".into()];
    });
    let (experts, _server) = host(model(&fixture("qwen3-moe"), &[], expert_cache()), |_| {});
    let (vision, _server) = host(model(&fixture("vision/gemma3"), &["max_new=4"], cpu()), |_| {});
    let mut script = Command::new(python);
    script.env("STRATA_VISION_URL", format!("http://{}", vision.0));
    script.arg(folder.join("browser.py")).env("NO_PROXY", "127.0.0.1");
    script.env("STRATA_URL", format!("http://{}", chat.0));
    script.env("STRATA_EXPERTS_URL", format!("http://{}", experts.0));
    let output = script.output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
}

#[test]
fn only_the_files_of_the_page_need_no_key() {
    let model = model(&fixture("qwen3"), &[], cpu());
    let (client, _server) = host(model, |options| options.api_key = Some("sesame".into()));
    let sources = fixture("../../src/serve/page");
    let mut files = vec![("/".to_string(), sources.join("index.html"))];
    for folder in ["scripts", "styles"] {
        for entry in fs::read_dir(sources.join(folder)).unwrap().map(Result::unwrap) {
            files.push((format!("/page/{folder}/{}", entry.file_name().display()), entry.path()));
        }
    }
    for (path, source) in files {
        let answer = client.get(&path);
        assert_eq!(answer.status, 200, "{path}");
        assert!(answer.body == fs::read_to_string(source).unwrap(), "{path}");
        assert!(answer.head.contains("content-security-policy: default-src 'none';"), "{path}");
    }
    for path in ["/stats", "/metrics", "/page/", "/page/mod.rs", "/page/../v1/models"] {
        assert_eq!(client.get(path).status, 401, "{path}");
    }
}

#[test]
fn the_page_and_its_stats_are_refused_to_a_foreign_host_or_origin() {
    let (client, _server) = host(model(&fixture("qwen3"), &[], cpu()), |_| {});
    for line in ["GET /", "GET /stats"] {
        let headers = ["", "host: other.example\r\n", "origin: https://other.example\r\n"];
        let statuses = headers.map(|header| Answer::read(client.send(line, header, b"")).status);
        assert_eq!(statuses, [200, 403, 403], "{line}");
    }
}

#[test]
fn stats_count_the_tokens_and_the_experts_of_requests_alone() {
    let (client, _server) = host(model(&fixture("qwen3-moe"), &[], expert_cache()), |_| {});
    let stats = || client.get("/stats").json(200)["models"][0].take();
    let choices = |stats: &Value| {
        let counts = ["hits", "over_bus", "on_cpu"].map(|key| stats["experts"][key].as_u64());
        counts.into_iter().sum::<Option<u64>>()
    };
    assert_eq!(choices(&stats()), Some(0));

    let complete = |prompt: &[u32]| {
        let request = json!({"prompt": prompt, "max_tokens": 8, "ignore_eos": true});
        client.post(COMPLETIONS, &request).json(200);
        stats()
    };
    // A prompt of one token is a decode step. Each of 8 steps has 2 layers, which choose 3 experts.
    let first = complete(&[7]);
    assert_eq!([&first["prefill"]["tokens"], &first["decode"]["tokens"]], [0, 8]);
    assert_eq!(choices(&first), Some(8 * 2 * 3));
    assert!(first["prefill"]["seconds"] == 0.0 && first["decode"]["seconds"] != 0.0);
    // Prefill gives the first of the 8 tokens.
    let second = complete(&[1, 2, 3, 4, 5]);
    assert_eq!([&second["prefill"]["tokens"], &second["decode"]["tokens"]], [5, 8 + 7]);
    // Two sequences of 512 tokens, in pages of 64.
    assert_eq!(second["kv_pages"]["total"], 16);
}
