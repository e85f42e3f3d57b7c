//! A model is judged before its weights are fetched.

use super::hub::*;
use crate::support::{fixture, stderr};

fn replace(bytes: &mut [u8], old: &str, new: &str) {
    let at = bytes.windows(old.len()).position(|window| window == old.as_bytes()).unwrap();
    bytes[at..at + old.len()].copy_from_slice(new.as_bytes());
}

/// Returns the llama fixture's GGUF with a second key of 256 KiB, as large vocabularies have.
fn gguf_with_long_header() -> Vec<u8> {
    let mut bytes = files("llama")["model.gguf"].clone();
    let string = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let pair = |key, value| [string(key), 8_u32.to_le_bytes().to_vec(), string(value)].concat();
    let key = "general.description";
    let padding = "x".repeat((256 << 10) - pair(key, "").len());
    let second = 24 + pair("general.architecture", "llama").len();
    bytes.splice(second..second, pair(key, &padding));
    // This is the count of keys.
    bytes[16] += 1;
    bytes.resize(4 << 20, 0);
    bytes
}

#[test]
fn an_unsupported_gguf_is_refused_by_its_header() {
    for (old, new, cause, most_bytes) in [
        ("llama", "mamba", "mamba", 32 << 10),
        ("GGUF", "PK..", "not a GGUF", 32 << 10),
        ("llama.block_count", "llama.other_count", "block_count` is missing", 512 << 10),
        ("llama.vocab_size", "llama.other_size", "other_size", 512 << 10),
        ("blk.1.attn_q.weight", "blk.1.attn_x.weight", "blk.1.attn_", 512 << 10),
    ] {
        let mut gguf = gguf_with_long_header();
        replace(&mut gguf, old, new);
        let mut sent = 0;
        let hub =
            Repository::of([("a.gguf".into(), gguf)].into()).serve_with(move |request, answer| {
                sent += if request.method == "GET" { answer.body.len() } else { 0 };
                if sent > most_bytes { Answer::new(400) } else { answer }
            });
        let user = User::of(&hub);
        user.assert_fails("/a.gguf", cause);
        assert!(!user.cache().exists());
    }
}

#[test]
fn an_unsupported_folder_is_refused_by_its_config() {
    let mut folder = files("llama");
    replace(folder.get_mut("config.json").unwrap(), "\"llama\"", "\"mamba\"");
    let repository = Repository::of(folder);
    let hub = repository.serve();
    let user = User::of(&hub);
    user.assert_fails("", "mamba");
    assert!(
        hub.take_requests().iter().all(|x| x.lists_files() || x.target.ends_with("config.json"))
    );
    repository.commit(files("llama"));
    assert_eq!(user.reply(""), reply_of("llama"));
}

#[test]
fn every_supported_gguf_passes_and_is_planned_by_its_header() {
    let mut all = Files::from([("long/model.gguf".into(), gguf_with_long_header())]);
    for entry in std::fs::read_dir(fixture("")).unwrap().map(Result::unwrap) {
        let folder = entry.file_name().into_string().unwrap();
        if entry.path().join("tokens.txt").exists() {
            all.extend(
                files(&folder).into_iter().map(|(x, bytes)| (format!("{folder}/{x}"), bytes)),
            );
        }
    }
    let is_model = |name: &&String| name.ends_with("/model.gguf") || name.contains("-00001-of-");
    let models =
        Vec::from_iter(all.keys().filter(is_model).filter(|x| x.ends_with(".gguf")).cloned());
    assert!(models.len() >= 15, "{models:?}");
    let user = User::of(&Repository::of(all).serve());
    for model in models {
        let json_of = |command: &str| {
            let line = format!("{command} hf:me/tiny/{model} --ram 1GiB --json");
            let output = user.command(&line).output().unwrap();
            assert!(output.status.success(), "{line}: {}", stderr(&output));
            serde_json::from_slice::<serde_json::Value>(&output.stdout).unwrap()
        };
        // The process's own memory differs from run to run.
        let parts = |mut plan: serde_json::Value| {
            let mut parts = plan["ram"]["bytes"].as_object_mut().unwrap().clone();
            parts.retain(|name, _| name != "program");
            assert!(parts.len() > 1, "{plan}");
            (parts, plan["choices"]["context"]["value"].take())
        };
        let remote = parts(json_of("plan"));
        let cached = user.snapshot(0).join(&model);
        assert!(!cached.exists(), "{model}");
        json_of("pull");
        assert!(cached.exists(), "{model}");
        assert_eq!(remote, parts(json_of("plan")), "{model}");
    }
}
