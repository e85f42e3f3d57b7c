//! The official Python clients against SmolLM2 and a scripted model. `STRATA_TEST_PYTHON` names a
//! Python that has them.

use std::process::Command;

use super::http::{Client, spawn};
use super::scripted;
use crate::support::*;

fn python() -> Option<String> {
    let python = std::env::var("STRATA_TEST_PYTHON").map_err(|_| "STRATA_TEST_PYTHON is not set");
    needed("clients", "the openai and anthropic clients", python)
}

/// Runs the named test cases of clients.py.
fn run(python: String, client: Client, cases: &[&str]) {
    let mut script = Command::new(python);
    script.arg(fixture("../product/serve/clients.py")).args(cases).env("NO_PROXY", "127.0.0.1");
    let output = script.env("STRATA_URL", format!("http://{}", client.0)).output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
}

#[test]
fn the_openai_and_anthropic_clients_work() {
    let Some(python) = python() else { return };
    let flags = "--context 1024 --sequences 2 --api-key sesame --served-model-name smol";
    let line =
        format!("hf:HuggingFaceTB/SmolLM2-135M-Instruct {flags} --max-body 64KiB --threads 1");
    let (client, _process) = spawn(&line, &[]);
    run(python, client, &["OpenAI", "Anthropic"]);
}

#[test]
fn the_clients_finish_a_tool_loop_on_every_chat_route() {
    let Some(python) = python() else { return };
    let (client, _server) = scripted::serve(|options| options.api_key = Some("sesame".into()));
    run(python, client, &["Scripted"]);
}
