//! A server with a folder for its prompt cache remembers conversations after it has been stopped.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde_json::{Value, json};

use super::http::*;
use crate::prompt_cache::files;

const TOKENS: usize = 680;

fn start(folder: &Path) -> (Client, Process) {
    spawn("qwen35 --context 1024 --sequences 1 --threads 1 --prompt-cache-dir {}", &[folder])
}

/// Returns how many tokens of a prompt were reused, and its reply with the log-probabilities.
fn complete(client: Client, seed: usize) -> (Value, Value) {
    let prompt = Vec::from_iter((0..TOKENS).map(|position| (seed + position * position) % 300));
    let request = json!({"prompt": prompt, "max_tokens": 4, "temperature": 0, "logprobs": 5});
    let reply = client.post(COMPLETIONS, &request).json(200);
    (reply["usage"]["prompt_tokens_details"]["cached_tokens"].clone(), reply["choices"].clone())
}

#[test]
fn conversations_outlast_sigkill_and_sigterm_in_private_files() {
    let parent = tempfile::tempdir().unwrap();
    let folder = &parent.path().join("new");
    let (client, process) = start(folder);
    complete(client, 1);
    let expected = complete(client, 1);
    assert_eq!(expected.0, 640);
    client.await_metric("prompt_cache_pending", 0);
    // The kill comes as this one is being written, or just after.
    let interrupted = complete(client, 2);
    drop(process);
    // This is what a kill leaves if it comes within a file.
    fs::write(folder.join("strata-kv/.tmp.partial"), "strata-kv").unwrap();

    let (client, mut process) = start(folder);
    assert_eq!(files(folder, ".partial").len(), 0);
    assert_eq!(complete(client, 1), expected);
    assert_eq!(client.metric("restored_tokens_total"), 640);
    assert_eq!(complete(client, 2).1[0]["text"], interrupted.1[0]["text"]);
    assert_eq!(client.metric("prompt_cache_read_errors_total"), 0);
    complete(client, 3);
    let kill = format!("kill -TERM {}", process.0.id());
    assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    assert_eq!(process.0.wait().unwrap().code(), Some(0));

    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(&folder.join("strata-kv")), 0o700);
    assert!(files(folder, "").iter().all(|file| mode(file) == 0o600));
    let (client, _process) = start(folder);
    assert_eq!(complete(client, 3).0, 640);
}
