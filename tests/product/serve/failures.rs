//! Full queues, slow and failing devices, wrong results, and the end of the process.

use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde_json::{Value, json};
use strata_graph::ErrorKind;
use strata_graph::serve::{Options, Server};

use super::http::*;
use crate::faulty::{Fault, Faulty};
use crate::support::*;

/// A reply that outlasts any test.
const LONG_CONTEXT: &str = "context=65536";

fn endless() -> Value {
    with(&question("Count.", 60_000), json!({"ignore_eos": true}))
}

fn streamed(request: &Value) -> Value {
    with(request, json!({"stream": true}))
}

#[test]
fn a_waiting_stream_is_kept_alive_a_full_queue_refuses_and_a_disconnect_frees_its_place() {
    let model = model(&fixture("qwen3"), &[LONG_CONTEXT, "sequences=1"], cpu());
    let (client, _server) = host(model, |options| {
        options.max_queue = 2;
        options.keep_alive = Duration::from_millis(20);
    });
    let running = client.begin(CHAT, &endless());
    client.await_metric("requests_running", 1);
    let short = streamed(&question("Hi", 2));
    let waiting = [(CHAT, ": keep-alive"), (MESSAGES, "event: ping")].map(|(path, sign)| {
        let mut socket = client.begin(path, &short);
        (read_until(&mut socket, sign), socket)
    });
    let refused = client.post(CHAT, &short);
    assert_eq!(refused.json(429)["error"]["code"], "queue_full");
    assert!(refused.head.contains("retry-after"));

    drop(running);
    let last = waiting.map(|(read, rest)| Answer::read(read.chain(rest)).events().pop().unwrap());
    assert_eq!(last, [json!("[DONE]"), json!({"type": "message_stop"})]);
    assert!(client.metric("generated_tokens_total") < 60_000);
    client.await_metric("kv_pages_in_use", 0);
}

#[test]
fn a_lost_device_fails_every_request_and_the_health_check() {
    let device = Arc::new(Faulty::new(Fault::Sound));
    let model = model(&fixture("qwen3"), &[LONG_CONTEXT, "sequences=4"], device.clone());
    let (client, _server) = host(model, |_| {});
    let whole = client.begin(CHAT, &endless());
    let streams = [CHAT, MESSAGES].map(|path| client.begin(path, &streamed(&endless())));
    let response =
        client.begin(RESPONSES, &json!({"input": "Count.", "ignore_eos": true, "stream": true}));
    client.await_metric("requests_running", 4);
    assert_eq!(client.get("/health").json(200)["status"], "ok");

    device.is_lost.store(true, Relaxed);
    let error = &Answer::read(whole).json(500)["error"];
    assert_eq!([&error["type"], &error["code"]], ["server_error", "device_failed"]);
    for (stream, kind) in streams.into_iter().zip(["server_error", "api_error"]) {
        let error = &Answer::read(stream).events().pop().unwrap()["error"];
        assert!(error["type"] == kind && error["message"].to_string().contains("lost"), "{error}");
    }
    let last = Answer::read(response).events().pop().unwrap();
    assert_eq!(
        [&last["type"], &last["response"]["error"]["code"]],
        ["response.failed", "device_failed"]
    );
    let health = client.get("/health").json(503);
    assert!(health["status"] == "broken" && health.to_string().contains("lost"), "{health}");
    client.post(CHAT, &streamed(&question("Hi", 1))).json(503);
    assert_eq!([client.metric("healthy"), client.metric("requests_failed_total")], [0, 4]);
}

#[cfg(unix)]
#[test]
fn a_truncated_weights_file_is_named_to_clients_and_in_the_health_check() {
    let copy = copy_of("qwen3");
    let (client, _server) = host(model(copy.path(), &[], cpu()), |_| {});
    std::fs::write(copy.path().join("model.safetensors"), "").unwrap();
    let failed = client.post(CHAT, &question("Hi", 2)).json(500);
    for message in [&failed["error"]["message"], &client.get("/health").json(503)["last_failure"]] {
        let message = message.as_str().unwrap();
        assert!(message.starts_with("model.safetensors: the file was changed"), "{message}");
    }
}

#[cfg(unix)]
#[test]
fn the_health_check_finds_a_changed_weights_file_before_any_request() {
    let language = copy_of("qwen3");
    let embedding = copy_of("examples/minilm-tiny");
    let (generator, _server) = host(model(language.path(), &[], cpu()), |_| {});
    let weights = format!("weights={}", embedding.path().display());
    let line =
        "{} --set {} --set constants.layers=2 --set constants.width=32 --set constants.heads=2";
    let (embedder, _process) = spawn(line, &[&example("minilm"), weights.as_ref()]);
    for (client, copy) in [(generator, &language), (embedder, &embedding)] {
        client.get("/health").json(200);
        std::fs::write(copy.path().join("model.safetensors"), "").unwrap();
        let health = client.get("/health").json(503);
        assert_eq!(health["status"], "broken");
        assert!(health["last_failure"].as_str().unwrap().starts_with("model.safetensors: "));
    }
}

#[test]
fn logits_that_are_not_finite_fail_their_own_request_alone() {
    // A token with a NaN in its embedding spoils only the replies that have read it.
    let copy = copy_of("llama");
    spoil(copy.path(), "model.embed_tokens.weight");
    let (client, _server) = host(model(copy.path(), &[], cpu()), |_| {});
    let ask = |prompt| client.post(COMPLETIONS, &json!({"prompt": prompt, "max_tokens": 1}));
    assert_eq!(ask([5, 0, 5]).json(500)["error"]["code"], "wrong_results");
    assert_eq!(client.get("/health").json(503)["status"], "failing");
    ask([5, 6, 7]).json(200);
    assert_eq!(client.get("/health").json(200)["failures"], 1);
}

#[test]
fn a_device_that_the_gate_refuses_is_never_served() {
    let model = model(&fixture("qwen3"), &[], Arc::new(Faulty::new(Fault::RunsNothing)));
    assert_eq!(Server::new(model, Options::default()).unwrap_err().kind(), ErrorKind::Wrong);
}

#[cfg(unix)]
#[test]
fn sigterm_lets_replies_end_but_not_past_the_deadline() {
    for (drain, tokens, code) in [(100, 1500, 0), (0, 60_000, 1)] {
        let line = format!("qwen3 --context 65536 --sequences 1 --threads 1 --drain {drain}");
        let (client, mut process) = spawn(&line, &[]);
        let request = with(&streamed(&endless()), json!({"max_tokens": tokens}));
        let mut socket = client.begin(CHAT, &request);
        let read = read_until(&mut socket, "data: ");
        let kill = format!("kill -TERM {}", process.0.id());
        assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        wait_until(|| std::net::TcpStream::connect(client.0).is_err());
        let answer = Answer::read(read.chain(socket));
        assert_eq!(answer.body.ends_with("data: [DONE]\n\n"), code == 0);
        assert_eq!(process.0.wait().unwrap().code(), Some(code));
    }
}
