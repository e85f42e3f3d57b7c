//! What `run` and `chat` take from a pipe, and the seeds that they draw.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Output, Stdio};

use serde_json::Value;

use crate::support::*;

fn pipe(input: &[u8], line: &str, paths: &[&Path]) -> Output {
    let mut child = command(line, paths).stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    child.wait_with_output().unwrap()
}

#[track_caller]
fn results(output: &Output) -> Vec<Value> {
    assert!(output.status.success(), "{}", stderr(output));
    serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
}

#[test]
fn piped_text_comes_before_the_prompt() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "Why?\n").unwrap();
    for (input, flags, message) in [
        ("\u{feff}café\r\nnotes\r\n", "--prompt Why?", "café\nnotes\n\nWhy?"),
        ("notes\n", "--prompt-file {}", "notes\n\nWhy?"),
        ("notes\n", "", "notes"),
        ("\n", "--prompt Why?", "Why?"),
        ("notes\n", "--raw --prompt Why?", "notes\nWhy?"),
    ] {
        let output = pipe(
            input.as_bytes(),
            &format!("run qwen3 --max-new 0 --json {flags}"),
            &[file.path()],
        );
        let raw = if flags.contains("--raw") { "--raw" } else { "" };
        let line = format!("run qwen3 --max-new 0 {raw} --prompt {{}}");
        let expected = json_of(&line, &[Path::new(message)]);
        assert_eq!(results(&output)[0]["prompt_tokens"], expected["prompt_tokens"], "{flags}");
    }
    let refused = pipe(b"\xff\xfe", "run qwen3 --prompt Why?", &[]);
    assert!(refused.status.code() == Some(2) && stderr(&refused).contains("stdin: "));
}

#[cfg(unix)]
#[test]
fn a_prompt_file_that_is_stdin_is_read_once() {
    let text = fixture("../product/harbour.txt");
    let mut run = command("run qwen3 --max-new 0 --json --prompt-file /dev/stdin", &[]);
    let output = run.stdin(std::fs::File::open(&text).unwrap()).output().unwrap();
    let expected = json_of("run qwen3 --max-new 0 --prompt-file {}", &[&text]);
    assert_eq!(results(&output)[0]["prompt_tokens"], expected["prompt_tokens"]);
}

#[test]
fn a_silent_stdin_is_reported_and_still_read() {
    let line = "run qwen3 --max-new 0 --json";
    let mut child = command(line, &[]).stdin(Stdio::piped()).spawn().unwrap();
    let mut note = String::new();
    BufReader::new(child.stderr.as_mut().unwrap()).read_line(&mut note).unwrap();
    assert!(note.contains("waiting for text on stdin"), "{note}");
    child.stdin.take().unwrap().write_all(b"late").unwrap();
    let expected = json_of("run qwen3 --max-new 0 --prompt late", &[]);
    let output = child.wait_with_output().unwrap();
    assert_eq!(results(&output)[0]["prompt_tokens"], expected["prompt_tokens"]);
}

#[test]
fn an_unseeded_command_reports_a_seed_that_repeats_it() {
    for name in ["run", "chat"] {
        let line = format!("{name} qwen3 --temperature 5 --max-new 16 --ignore-eos --json");
        let ask = |flags: &str| pipe(b"The sea\nThe sky\n", &format!("{line} {flags}"), &[]);
        let tokens = |output| Vec::from_iter(results(&output).iter().map(|x| x["tokens"].clone()));
        let first = ask("");
        let seed = results(&first)[0]["seed"].as_u64().unwrap();
        assert!(stderr(&first).contains(&format!("seed {seed}:")), "{}", stderr(&first));
        let first = tokens(first);
        assert_ne!(tokens(ask("")), first);
        assert_eq!(tokens(ask(&format!("--seed {seed}"))), first);
    }
}
