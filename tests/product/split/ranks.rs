//! Two ranks under `mpirun`, on this machine.

use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::support::*;

const RUN: &str = "run gpt-oss/model.gguf --tokens-file gpt-oss/tokens.txt --greedy --ignore-eos \
    --backend cpu --threads 1 --mode graph --set runtime.prefill_chunk=64";

/// Each rank first writes its process id to the file of its number in `folder`.
fn mpirun(line: &str, folder: &std::path::Path) -> Command {
    let mut command = Command::new("mpirun");
    let script = r#"echo $$ >"$0/${PMI_RANK:-$PMIX_RANK}"; exec "$@""#;
    command
        .args(["-n", "2", "sh", "-c", script])
        .arg(folder)
        .arg(env!("CARGO_BIN_EXE_strata-graph"));
    command.args(line.split_whitespace()).current_dir(fixture(""));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[test]
fn two_ranks_give_the_bits_of_two_local_devices() {
    for split in ["layer", "tensor"] {
        let folder = tempfile::tempdir().unwrap();
        let [ranks, local] = ["ranks", "local"].map(|name| folder.path().join(name));
        let line = format!("{RUN} --context 256 --max-new 16 --split {split}");
        let expected = json_of(&format!("{line} --device 0,0 --logits-out {{}}"), &[&local]);
        let mut command = mpirun(&format!("{line} --json --logits-out"), folder.path());
        let output = command.arg(&ranks).output().unwrap();
        assert!(output.status.success(), "{}", stderr(&output));
        // This also fails if a second rank prints.
        let found: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(found["tokens"], expected["tokens"]);
        assert!(bits(&read_rows(&ranks)) == bits(&read_rows(&local)), "{split}");
    }
}

#[test]
fn bad_input_ends_every_rank_and_is_told_once() {
    let folder = tempfile::tempdir().unwrap();
    let output = mpirun(&format!("{RUN} --device 0,7"), folder.path()).output().unwrap();
    let message = stderr(&output);
    assert_eq!(
        (output.status.code(), message.matches("error:").count()),
        (Some(2), 1),
        "{message}"
    );
    assert!(message.contains("rank 1 on") && message.contains("no device 7"), "{message}");
}

/// What the job prints after `victim` gets a signal in the middle of an answer.
fn after_signal(signal: &str, victim: usize) -> String {
    let folder = tempfile::tempdir().unwrap();
    let line = format!("{RUN} --context 16384 --split tensor --set runtime.deadline=2");
    let mut job: Child = mpirun(&line, folder.path()).spawn().unwrap();
    job.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    let ids = ["0", "1"].map(|rank| std::fs::read_to_string(folder.path().join(rank)).unwrap());
    let send =
        |signal: &str, id: &str| Command::new("kill").args([signal, id.trim()]).output().unwrap();
    assert!(send(signal, &ids[victim]).status.success());
    let started = Instant::now();
    let output = job.wait_with_output().unwrap();
    assert!(!output.status.success() && started.elapsed() < Duration::from_secs(30));
    let state = std::fs::read_to_string(format!("/proc/{}/status", ids[1 - victim].trim()));
    assert!(state.map_or(true, |state| state.contains("zombie")), "the other rank lives on");
    stderr(&output) + &String::from_utf8_lossy(&output.stdout)
}

#[test]
fn a_rank_that_dies_ends_the_job() {
    for victim in [0, 1] {
        let printed = after_signal("-KILL", victim);
        // The process that MPICH names may be the one that it has just killed itself.
        assert!(printed.contains("signal 9"), "{printed}");
    }
}

#[test]
fn a_rank_that_stalls_ends_the_job_and_is_named() {
    for victim in [0, 1] {
        let printed = after_signal("-STOP", victim);
        let is_named = printed.contains(&format!("rank {victim} on"));
        assert!(is_named && printed.contains("gave no answer within 2 s"), "{printed}");
    }
}
