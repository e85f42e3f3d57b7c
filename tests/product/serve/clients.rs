//! The official Python clients against SmolLM2. `STRATA_TEST_PYTHON` names a Python that has them.

use std::process::Command;

use super::http::spawn;
use crate::support::*;

#[test]
fn the_openai_and_anthropic_clients_work() {
    let python = std::env::var("STRATA_TEST_PYTHON").map_err(|_| "STRATA_TEST_PYTHON is not set");
    let Some(python) = needed("clients", "the openai and anthropic clients", python) else {
        return;
    };
    let flags = "--context 1024 --sequences 2 --api-key sesame --served-model-name smol";
    let line =
        format!("hf:HuggingFaceTB/SmolLM2-135M-Instruct {flags} --max-body 64KiB --threads 1");
    let (client, _process) = spawn(&line, &[]);
    let mut script = Command::new(python);
    script.arg(fixture("../product/serve/clients.py")).env("NO_PROXY", "127.0.0.1");
    let output = script.env("STRATA_URL", format!("http://{}", client.0)).output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
}
