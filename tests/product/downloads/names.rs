//! Names as people type them, the choice of a quantization, and `pull`, `list` and `rm`.

use std::fs;

use serde_json::Value;

use super::hub::*;
use crate::support::stderr;

fn repository_of(names: &[(&str, &str)]) -> Files {
    let bytes = |path: &str| fs::read(crate::support::fixture(path)).unwrap();
    names.iter().map(|(name, path)| (name.to_string(), bytes(path))).collect()
}

/// Q4_0 has 59,232 bytes, and Q8_0 has 102,240. The largest "Q8_0" files are not models.
fn quantizations() -> Files {
    repository_of(&[
        ("config.json", "llama3/config.json"),
        ("tiny-Q4_0.gguf", "llama3/model-q4_0.gguf"),
        ("tiny.q8_0.gguf", "llama3/model-q8_0.gguf"),
        ("tiny-F16.gguf", "llama3/model.gguf"),
        ("mmproj-tiny-Q8_0.gguf", "llama/model.gguf"),
        ("imatrix-Q8_0.gguf", "llama/model.gguf"),
    ])
}

/// Returns what a command prints to stdout and to stderr.
#[track_caller]
fn succeed(user: &User, line: &str) -> (String, String) {
    let output = user.command(line).output().unwrap();
    assert!(output.status.success(), "{line}: {}", stderr(&output));
    (String::from_utf8_lossy(&output.stdout).into_owned(), stderr(&output))
}

#[track_caller]
fn fail(user: &User, line: &str, cause: &str) {
    let output = user.command(line).output().unwrap();
    assert!(!output.status.success() && stderr(&output).contains(cause), "{}", stderr(&output));
}

fn listed(user: &User) -> Vec<String> {
    let list: Value = serde_json::from_str(&succeed(user, "list --json").0).unwrap();
    list["models"].as_array().unwrap().iter().map(|x| x["name"].as_str().unwrap().into()).collect()
}

#[test]
fn each_form_of_name_fetches_its_file() {
    let hub = Repository::of(quantizations()).serve();
    for (name, file) in [
        ("me/tiny", "tiny.q8_0.gguf"),
        ("me/tiny:q4_0", "tiny-Q4_0.gguf"),
        ("me/tiny@v1:F16", "tiny-F16.gguf"),
        ("hf:me/tiny:Q8_0", "tiny.q8_0.gguf"),
        ("hf.co/me/tiny:Q4_0", "tiny-Q4_0.gguf"),
        ("https://huggingface.co/me/tiny/", "tiny.q8_0.gguf"),
        ("https://huggingface.co/me/tiny/tree/refs%2Fpr%2F1", "tiny.q8_0.gguf"),
        ("https://huggingface.co/me/tiny/blob/main/tiny-F16.gguf", "tiny-F16.gguf"),
        ("https://hf.co/me/tiny/resolve/v1/tiny-Q4_0.gguf?download=true", "tiny-Q4_0.gguf"),
    ] {
        let user = User::of(&hub);
        succeed(&user, &format!("inspect {name}"));
        let mut expected =
            [file, "mmproj-tiny-Q8_0.gguf"].map(|x| etag(x, &quantizations()[x])).to_vec();
        // A file that is named comes alone.
        expected.truncate(if name.contains(".gguf") { 1 } else { 2 });
        expected.sort();
        assert_eq!(user.stored(), expected, "{name}");
    }
    User::of(&hub).assert_fails(":Q5_K_M", "`Q5_K_M`; it has F16, Q4_0, Q8_0\n");
}

#[test]
fn a_path_is_never_sent_to_the_hub() {
    let hub = Repository::of(quantizations()).serve();
    let user = User::of(&hub);
    succeed(&user, "plan encoders/../llama3");
    fail(&user, "plan encoders/bert", "generates no text");
    for path in ["models/x.gguf", "./a/b", "../a", "a/b/c", "a/b/", "encoders/brt"] {
        fail(&user, &format!("plan {path}"), "(os error");
    }
    assert!(hub.take_requests().is_empty());
}

#[test]
fn the_choice_fits_the_memory_and_then_stays() {
    let hub = Repository::of(quantizations()).serve();
    let mut user = User::of(&hub);
    let (_, notes) = succeed(&user, "pull me/tiny --ram 100kB");
    assert!(notes.contains("me/tiny:Q4_0") && notes.contains("best that fits"), "{notes}");
    succeed(&user, "pull me/tiny:Q8_0");
    hub.take_requests();
    for offline in [0, 1] {
        user.set("HF_HUB_OFFLINE", offline);
        let tensors = succeed(&user, "inspect me/tiny --json").0.to_uppercase();
        assert!(tensors.contains("Q4_0"), "{tensors}");
        assert_eq!(user.reply(":q8_0"), reply_of("llama3/model-q8_0.gguf"));
    }
    assert!(hub.take_requests().is_empty());
}

#[test]
fn all_parts_come_and_go_together() {
    let hub = Repository::of(repository_of(&[
        ("Q6_K/x-Q6_K-00001-of-00002.gguf", "flash-next/apart-00001-of-00002.gguf"),
        ("Q6_K/x-Q6_K-00002-of-00002.gguf", "flash-next/apart-00002-of-00002.gguf"),
    ]))
    .serve();
    let mut user = User::of(&hub);
    succeed(&user, "pull https://huggingface.co/me/tiny/tree/main/Q6_K");
    user.set("HF_HUB_OFFLINE", 1);
    assert_eq!(user.reply(""), reply_of("flash-next/apart-00001-of-00002.gguf"));
    assert_eq!(listed(&user), ["me/tiny:Q6_K"]);
    succeed(&user, "rm me/tiny:q6_k");
    assert!(user.stored().is_empty());
    assert!(!user.cache().join("refs/main").exists());
}

/// A model without a draft head, in two quantizations, with a head and a projector beside it.
fn with_companions() -> Repository {
    let model = "flash-next/apart-00001-of-00002.gguf";
    let table = "flash-next/apart-00002-of-00002.gguf";
    Repository::of(repository_of(&[
        ("x-Q4_0-00001-of-00002.gguf", model),
        ("x-Q4_0-00002-of-00002.gguf", table),
        ("x-Q8_0-00001-of-00002.gguf", model),
        ("x-Q8_0-00002-of-00002.gguf", table),
        ("mtp-x-Q8_0.gguf", "flash-next/mtp.gguf"),
        ("mmproj-F16.gguf", "llama/model.gguf"),
    ]))
}

#[test]
fn the_draft_head_and_the_projector_come_with_a_model_and_go_with_the_last() {
    let hub = with_companions().serve();
    let draft = "--prompt Hi --raw --max-new 8 --ignore-eos --draft mtp";
    fail(
        &User::of(&hub),
        &format!("run hf:me/tiny/x-Q4_0-00001-of-00002.gguf {draft}"),
        "no multi",
    );
    for fetch in ["pull", "inspect"] {
        let mut user = User::of(&hub);
        succeed(&user, "plan me/tiny:Q4_0 --draft mtp");
        assert!(!user.cache().exists());
        succeed(&user, &format!("{fetch} me/tiny:Q4_0"));
        assert_eq!(user.stored().len(), 4);
        succeed(&user, "pull me/tiny:Q8_0");
        succeed(&user, "rm me/tiny:Q8_0");
        assert_eq!(user.stored().len(), 4);
        succeed(user.set("HF_HUB_OFFLINE", 1), &format!("run me/tiny:Q4_0 {draft}"));
        succeed(&user, "rm me/tiny:Q4_0");
        assert!(user.stored().is_empty());
    }
}

#[test]
fn a_missing_projector_stops_a_pull_but_not_a_run() {
    let hub = with_companions().serve_with(|request, answer| {
        if request.target.contains("mmproj") { Answer::new(403) } else { answer }
    });
    let user = User::of(&hub);
    assert!(succeed(&user, "inspect me/tiny:Q4_0").1.contains("mmproj-F16.gguf"));
    fail(&user, "pull me/tiny:Q4_0", "mmproj-F16.gguf");
}

#[test]
fn pull_updates_only_what_it_names() {
    let repository = Repository::of(files("llama"));
    let hub = repository.serve();
    let mut user = User::of(&hub);
    succeed(&user, "pull me/tiny");
    succeed(&user, "pull hf:me/tiny/model.gguf");
    repository.commit(files("llama3"));
    assert_eq!(user.reply(""), reply_of("llama"));
    assert!(succeed(&user, "pull me/tiny").0.contains(&commit(1)));
    user.set("HF_HUB_OFFLINE", 1);
    assert_eq!(user.reply(""), reply_of("llama3"));
    assert_eq!(user.reply("/model.gguf"), reply_of("llama/model.gguf"));
    fail(&user, "pull me/tiny", "HF_HUB_OFFLINE");
    succeed(user.set("HF_HUB_OFFLINE", 0), "pull hf:me/tiny/model.gguf");
    assert_eq!(user.reply("/model.gguf"), reply_of("llama3/model.gguf"));
}

#[test]
fn rm_keeps_what_other_snapshots_use() {
    let repository = Repository::of(quantizations());
    repository.commit(quantizations());
    let hub = repository.serve();
    let mut user = User::of(&hub);
    for name in ["me/tiny@v1:Q4_0", "me/tiny:Q4_0", "me/tiny:Q8_0"] {
        succeed(&user, &format!("pull {name}"));
    }
    let old = format!("me/tiny@{}:Q4_0", commit(0));
    assert_eq!(listed(&user), ["me/tiny:Q4_0", "me/tiny:Q8_0", old.as_str()]);
    fail(&user, "rm me/tiny:latest", "without `:latest`");
    fail(&user, "rm me/tiny:F16", "no such model");
    succeed(&user, "rm me/tiny@v1:Q4_0 me/tiny:Q8_0");
    assert_eq!(listed(&user), ["me/tiny:Q4_0"]);
    assert_eq!(user.stored().len(), 2, "the model and its projector");
    assert_eq!(user.set("HF_HUB_OFFLINE", 1).reply(":Q4_0"), reply_of("llama3/model-q4_0.gguf"));
    succeed(&user, "rm me/tiny");
    assert!(!user.cache().exists());
}

#[cfg(unix)]
#[test]
fn rm_follows_no_link_out_of_the_cache() {
    use std::os::unix::fs::symlink;

    let user = User::of(&Repository::of(quantizations()).serve());
    succeed(&user, "pull me/tiny:Q4_0");
    let outside = user.home.path().join("outside");
    let own = outside.join("own-Q2_K.gguf");
    fs::create_dir(&outside).unwrap();
    fs::write(&own, "mine").unwrap();
    let snapshot = user.snapshot(0);
    symlink(&own, snapshot.join("own-Q2_K.gguf")).unwrap();
    symlink(&outside, snapshot.join("folder")).unwrap();
    symlink(&outside, user.cache().with_file_name("models--me--linked")).unwrap();
    fail(&user, "rm me/linked", "through this link");
    fail(&user, "rm me/tiny/folder/own-Q2_K.gguf", "no such model");
    succeed(&user, "rm me/tiny:Q2_K me/tiny");
    assert!(own.exists());
}

#[test]
fn a_file_that_the_disk_cannot_hold_is_not_started() {
    let hub = Repository::of(files("llama3")).serve_with(|request, answer| {
        match request.target.ends_with(".safetensors") {
            true => answer.with("X-Linked-Size", 1_u64 << 60),
            false => answer,
        }
    });
    User::of(&hub).assert_fails("", "of disk space");
    assert!(!hub.take_requests().iter().any(|request| request.downloads(".safetensors")));
}
