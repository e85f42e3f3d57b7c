//! Bad input gets one message that names the cause, and the exit code that scripts expect.

use std::fs;
use std::path::Path;

use crate::support::*;

#[track_caller]
fn assert_fails(line: &str, paths: &[&Path], code: i32, cause: &str) {
    let output = command(line, paths).output().unwrap();
    let message = stderr(&output);
    assert_eq!(output.status.code(), Some(code), "{line}: {message}");
    assert!(message.starts_with("error: ") && message.contains(cause), "{line}: {message}");
    assert_eq!(
        message.lines().filter(|line| line.starts_with("error")).count(),
        1,
        "{line}: {message}"
    );
    assert!(output.stdout.is_empty(), "{line}");
}

#[test]
fn wrong_flags() {
    for (flags, cause) in [
        ("--backend quantum", "unknown backend `quantum`"),
        ("--backend reference --device 1", "no device 1"),
        ("--device 0,x", "not a number"),
        ("--device 0,0 --split tensor --set runtime.shares=1,2,3", "2 shares"),
        ("--set kernels_for=gfx1030", "need a GPU"),
        ("--device first", "`first`"),
        ("--mode lazy", "unknown mode `lazy`"),
        ("--kv int4", "kv `int4` is not supported"),
        ("--draft sufix", "did you mean `suffix`?"),
        ("--vram 8", "a size with its unit"),
        ("--threads 0", "threads must be"),
        ("--threads 99999999", "threads must be"),
        ("--context 0", "context of 0"),
        ("--context 18446744073709551615", "range of 1 to 131072"),
        ("--context 131073", "`--set yarn_factor=N` extends it"),
        ("--rope-scaling yarn", "docs/from-llama-cpp.md"),
        ("--lora-scaled absent.gguf 0.5", "absent.gguf: "),
        ("--context 4", "the context holds 4"),
        ("--temperature -1", "temperature"),
        ("--temperature NaN", "temperature"),
        ("--top-p 1.5", "top_p"),
        ("--repetition-penalty 0", "repetition penalty"),
        ("--frequency-penalty inf", "frequency"),
        ("--greedy --temperature 1", "--greedy"),
        ("--reasoning hihg", "did you mean `high`"),
        ("--set max_neww=3", "did you mean `max_new`"),
        ("--chat-template absent.jinja", "absent.jinja"),
        ("--logits-out absent/logits.npy", "absent/logits.npy"),
        ("--tokens-file qwen3/tokens.txt", "--tokens-file"),
    ] {
        assert_fails(&format!("run qwen3 --prompt Hello {flags}"), &[], 2, cause);
    }
    assert_fails("run llama --prompt Hello --kv int8", &[], 2, "by 32, and this model's is 16");
}

#[test]
fn wrong_commands() {
    for (line, cause) in [
        ("run qwen3", "no prompt"),
        ("run absent.gguf --prompt Hello", "absent.gguf"),
        ("run absent.toml", "absent.toml"),
        ("run smollm2:135m --prompt Hello", "with its owner, as in owner/name:Q4_K_M"),
        ("run blocks --prompt Hello", "config.json"),
        ("run qwen3 --prompt-file absent.txt", "absent.txt"),
        ("run qwen3 --prompt-file qwen3/logits.npy", "UTF-8"),
        ("run qwen3 --raw --prompt=", "no tokens"),
        ("bench qwen3 -p 0 -n 0", "nothing to measure"),
        ("selftest --kernels-for gfx1030", "need a GPU"),
        ("bench qwen3 -r 0", "--repeats"),
        ("bench qwen3 -d 18446744073709551615", "range of 1 to 131072"),
        ("bench qwen3 -p 100 --context 64", "context of 64"),
        ("bench qwen3 --sequences 0", "sequences"),
        ("inspect qwen3 --tokens 100 --context 64", "context of 64"),
        ("inspect qwen3 --kernel absent", "heads, "),
        ("inspect qwen3 --kernel flash --tokens 64", "needs matrix units"),
        ("inspect qwen3 --kernel matvec --launch 9999", "no launch 9999"),
        ("inspect qwen3 --kernel matvec --target sm_1", "sm_75 and later"),
        ("inspect qwen3 --kernel matvec --language hip --target webgpu", "such as gfx1100"),
        ("inspect qwen3 --language cuda", "--kernel"),
        ("perplexity qwen3 --text-file qwen3/config.json --context 4096", "--context"),
        ("perplexity qwen3 --text-file qwen3/config.json --context 2", "3 tokens or more"),
    ] {
        assert_fails(line, &[], 2, cause);
    }
}

#[test]
fn an_absent_backend() {
    let absent = json_of("devices", &[])["absent"].as_array().unwrap().clone();
    assert!(!absent.is_empty(), "this test needs a machine that lacks some backend");
    for entry in absent {
        let backend = entry["backend"].as_str().unwrap();
        let cause = format!("the {backend} backend is not available");
        assert_fails(&format!("run qwen3 --prompt Hello --backend {backend}"), &[], 2, &cause);
    }
}

#[test]
fn wrong_text_files() {
    let folder = copy_of("qwen3");
    for (name, text, line, cause) in [
        (
            "ids.txt",
            "1 2 384",
            "run qwen3 --tokens-file {}",
            "token id 384 at position 2 is out of range",
        ),
        ("ids.txt", "1\n-2", "run qwen3 --tokens-file {}", "ids.txt:2"),
        ("ids.txt", "", "run qwen3 --tokens-file {}", "no token ids"),
        ("prompt.txt", "\r\n", "run qwen3 --prompt-file {}", "prompt.txt: holds no text"),
        ("model.toml", "[model]\nwieghts = \".\"", "run {}", "model.toml:2: unknown key `wieghts`"),
        ("model.toml", "[model\n", "run {}", "model.toml:1"),
        ("chat.jinja", "{% if %}", "chat qwen3 --chat-template {}", "chat.jinja"),
    ] {
        let path = folder.path().join(name);
        fs::write(&path, text).unwrap();
        assert_fails(line, &[&path], 2, cause);
    }
}

#[test]
fn damaged_weights() {
    fn overwrite(bytes: &mut [u8], after: &str, skip: usize, new: &[u8]) {
        let found = bytes.windows(after.len()).position(|window| window == after.as_bytes());
        bytes[found.unwrap() + after.len() + skip..][..new.len()].copy_from_slice(new);
    }
    type Damage = fn(&mut Vec<u8>);
    let cases: [(&str, Damage, &str); 6] = [
        ("model.gguf", |bytes| bytes.truncate(bytes.len() - 1000), "model.gguf"),
        ("model.gguf", |bytes| bytes.truncate(100), "model.gguf"),
        ("model.safetensors", |bytes| bytes.truncate(bytes.len() - 1), "model.safetensors"),
        // Past the value's type and length.
        ("model.gguf", |bytes| overwrite(bytes, "general.architecture", 12, b"mamba"), "mamba"),
        // Past the rank and two axes.
        ("model.gguf", |bytes| overwrite(bytes, "token_embd.weight", 20, &[200]), "200"),
        ("config.json", |bytes| overwrite(bytes, "\"model_type\": \"", 0, b"mamba"), "mamba"),
    ];
    for (file, damage, cause) in cases {
        let folder = copy_of("llama3");
        let path = folder.path().join(file);
        let mut bytes = fs::read(&path).unwrap();
        damage(&mut bytes);
        fs::write(&path, bytes).unwrap();
        let model = if file == "model.gguf" { &path } else { folder.path() };
        assert_fails("run {} --prompt Hello", &[model], 2, cause);
    }
}

#[test]
fn non_finite_logits_exit_with_3() {
    let folder = model_with_nan();
    for line in [
        "run {} --prompt Hello",
        "run {} --prompt Hello --json",
        "bench {} -p 4 -n 0",
        "bench {} -p 0 -n 4 --sequences 2",
        "perplexity {} --text-file qwen3/config.json --context 16",
    ] {
        assert_fails(line, &[folder.path()], 3, "not finite");
    }
}

#[test]
fn a_refused_prompt_leaves_the_logits_file_alone() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "earlier").unwrap();
    let line = "run llama --prompt Hello --context 2 --logits-out {}";
    assert_eq!(command(line, &[file.path()]).output().unwrap().status.code(), Some(2));
    assert_eq!(std::fs::read(&file).unwrap(), b"earlier");
}
