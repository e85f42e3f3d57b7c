//! What enters the cache, and what is found there.

use std::fs;
use std::path::Path;

use super::hub::*;

/// A repository whose `model.gguf` is Llama 2 at first, and Llama 3 on `main`.
fn two_commits() -> Repository {
    let repository = Repository::of(files("llama"));
    repository.commit(files("llama3"));
    repository
}

fn write(path: &Path, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_damaged_file_is_fetched_again_and_never_cached() {
    for file in ["model.safetensors", "tokenizer.json"] {
        let good = files("llama3")[file].clone();
        let mut damages = 3;
        let hub = Repository::of(files("llama3")).serve_with(move |request, mut answer| {
            if request.downloads(file) && damages > 0 {
                damages -= 1;
                *answer.body.last_mut().unwrap() ^= 1;
            }
            answer
        });
        let user = User::of(&hub);
        let blob = user.cache().join("blobs").join(etag(file, &good));
        user.assert_fails("", "does not match the file's hash");
        assert!(!blob.exists() && !blob.with_extension("part").exists());
        assert_eq!(user.reply(""), reply_of("llama3"));
        assert!(fs::read(user.snapshot(0).join(file)).unwrap() == good);
    }
}

#[test]
fn what_an_earlier_run_left_is_used_only_if_it_is_sound() {
    let hub = Repository::of(files("llama3")).serve();
    let good = &files("llama3")["model.gguf"];
    let cases: [(_, _, &[_]); 6] = [
        ("part", good[..100].to_vec(), &["bytes=100-"]),
        ("part", vec![0; 100], &["bytes=100-", "all"]),
        ("part", good.clone(), &[]),
        ("part", vec![0; good.len() + 1], &["all"]),
        ("", good.clone(), &[]),
        ("", vec![0; good.len()], &["all"]),
    ];
    for (extension, left, expected) in cases {
        let user = User::of(&hub);
        let blob = user.cache().join("blobs").join(etag("model.gguf", good));
        write(&blob.with_extension(extension), left);
        user.reply("/model.gguf");
        assert!(fs::read(user.snapshot(0).join("model.gguf")).unwrap() == *good);
        let requests = hub.take_requests();
        let downloads = requests.iter().filter(|request| request.downloads("model.gguf"));
        let ranges = downloads.map(|x| x.headers.get("range").map_or("all", String::as_str));
        assert_eq!(Vec::from_iter(ranges), expected);
    }
}

#[test]
fn a_commit_during_a_download_does_not_mix_revisions() {
    let repository = Repository::of(files("llama"));
    let author = repository.clone();
    let hub = repository.serve_with(move |request, answer| {
        if request.downloads("config.json") {
            author.commit(files("llama3"));
        }
        answer
    });
    assert_eq!(User::of(&hub).reply(""), reply_of("llama"));
}

#[test]
fn a_download_that_is_resumed_after_a_commit_does_not_mix_revisions() {
    let repository = Repository::of(files("llama"));
    let broken = repository.serve_with(|request, mut answer| {
        if request.downloads("model.safetensors") {
            answer.body.truncate(100);
            if answer.status == 206 {
                return Answer::new(400);
            }
        }
        answer
    });
    let mut user = User::of(&broken);
    user.assert_fails("", "400");
    repository.commit(files("llama3"));
    user.set("HF_ENDPOINT", repository.serve().url);
    assert_eq!(user.reply(""), reply_of("llama3"));
    assert_eq!(user.set("HF_HUB_OFFLINE", 1).reply(""), reply_of("llama3"));
}

#[test]
fn the_later_parts_of_a_model_come_from_the_commit_of_its_first() {
    const FIRST: &str = "/apart-00001-of-00002.gguf";
    const SECOND: &str = "apart-00002-of-00002.gguf";
    let repository = Repository::of(files("flash-next"));
    let broken =
        repository.serve_with(
            |request, answer| if request.downloads(SECOND) { Answer::new(400) } else { answer },
        );
    let mut user = User::of(&broken);
    user.assert_fails(FIRST, "400");

    let mut changed = files("flash-next");
    changed.get_mut(SECOND).unwrap().fill(0);
    // This mirror has only the newest commit, and gives it for any revision.
    let mirror = Repository::of(changed.clone())
        .serve_with(|_, answer| answer.with("X-Repo-Commit", commit(1)));
    user.set("HF_ENDPOINT", mirror.url).assert_fails(FIRST, "no longer has the commit");
    repository.commit(changed);
    user.set("HF_ENDPOINT", repository.serve().url);
    assert_eq!(user.reply(FIRST), reply_of(&format!("flash-next{FIRST}")));
}

#[test]
fn a_second_file_does_not_orphan_the_first() {
    let repository = Repository::of(files("llama"));
    let hub = repository.serve();
    let user = User::of(&hub);
    user.reply("/model.gguf");
    user.assert_fails("/q8/new.gguf", "missing");
    repository.commit([("q8/new.gguf".into(), files("llama3")["model.gguf"].clone())].into());
    user.reply("/q8/new.gguf");
    hub.take_requests();
    assert_eq!(user.reply("/model.gguf"), reply_of("llama/model.gguf"));
    assert_eq!(user.reply("/q8/new.gguf"), reply_of("llama3/model.gguf"));
    assert!(hub.take_requests().is_empty());
}

#[test]
fn a_revision_is_fetched_and_cached_apart_from_main() {
    let hub = two_commits().serve();
    let mut user = User::of(&hub);
    user.assert_fails("@v2", "no such revision");
    user.assert_fails("@../up", "expected owner/name[@revision]");
    let old_gguf = reply_of("llama/model.gguf");
    let cases = [
        ("@v1".to_owned(), reply_of("llama")),
        (String::new(), reply_of("llama3")),
        ("@refs/pr/1/model.gguf".to_owned(), old_gguf.clone()),
        ("/model.gguf@v1".to_owned(), old_gguf.clone()),
        (format!("@{}/model.gguf", commit(0)), old_gguf),
        ("/model.gguf".to_owned(), reply_of("llama3/model.gguf")),
    ];
    assert_ne!(cases[0].1, cases[1].1);
    for offline in [0, 1] {
        user.set("HF_HUB_OFFLINE", offline);
        cases.iter().for_each(|(model, reply)| assert_eq!(user.reply(model), *reply, "{model}"));
    }
}

#[test]
fn a_cached_folder_needs_no_request() {
    let hub = two_commits().serve();
    let user = User::of(&hub);
    let first = user.reply("");
    hub.take_requests();
    assert_eq!(user.reply(""), first);
    assert!(hub.take_requests().is_empty());
    assert_eq!(fs::read_to_string(user.cache().join("refs/main")).unwrap(), commit(1));
}

/// The layout is that of huggingface_hub and of version 0.1.
#[cfg(unix)]
#[test]
fn a_cache_that_another_program_wrote_opens() {
    let hub = two_commits().serve();
    let mut user = User::of(&hub);
    let snapshot = user.cache().join("snapshots").join(commit(0));
    fs::create_dir_all(&snapshot).unwrap();
    write(&user.cache().join("refs/main"), commit(0));
    for (file, bytes) in files("llama") {
        let blob = Path::new("blobs").join(etag(&file, &bytes));
        write(&user.cache().join(&blob), bytes);
        std::os::unix::fs::symlink(Path::new("../..").join(blob), snapshot.join(file)).unwrap();
    }
    let elsewhere = user.home.path().join("xdg").display().to_string();
    for (name, value) in
        [("HF_HUB_OFFLINE", "1"), ("XDG_CACHE_HOME", &elsewhere), ("HF_HUB_OFFLINE", "")]
    {
        user.set(name, value);
        assert_eq!(user.reply(""), reply_of("llama"));
        assert_eq!(user.reply("/model.gguf"), reply_of("llama/model.gguf"));
    }
    assert!(hub.take_requests().iter().all(|request| request.method == "HEAD"));
}

#[test]
fn the_environment_names_the_cache_and_the_token_file() {
    let hub = two_commits().serve();
    let mut user = User::of(&hub);
    // Each variable overrides those before it.
    for (name, value, cache, token_file) in [
        ("XDG_CACHE_HOME", "~/xdg", "xdg/huggingface/hub", "xdg/huggingface/token"),
        ("HF_HOME", "~/hf", "hf/hub", "hf/token"),
        ("HF_HUB_CACHE", "~/models", "models", "hf/token"),
        ("HF_TOKEN_PATH", "~/secret", "models", "secret"),
    ] {
        write(&user.home.path().join(token_file), format!("{name}\r\n"));
        user.set(name, value).reply("/model.gguf");
        fs::remove_dir_all(user.home.path().join(cache).join("models--me--tiny")).unwrap();
        assert_eq!(hub.take_requests()[0].headers["authorization"], format!("Bearer {name}"));
    }
}

#[cfg(feature = "serve")]
#[test]
fn a_server_recognizes_a_cached_encoder_and_asks_the_hub_nothing() {
    use crate::serve::http::start;
    use crate::support::{fixture, stderr};

    let gguf = fs::read(fixture("encoders/bert/model.gguf")).unwrap();
    let hub = Repository::of([("model.gguf".into(), gguf)].into_iter().collect()).serve();
    let user = User::of(&hub);
    let output = user.command("run hf:me/tiny/model.gguf --prompt Fog").output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
    hub.take_requests();
    let line = "serve hf:me/tiny/model.gguf hf:me/absent --port 0 --json";
    let (client, _process) = start(&mut user.command(line));
    let models = client.get("/v1/models").json(200);
    assert_eq!([0, 1].map(|at| models["data"][at]["generates_text"] == true), [false, true]);
    assert!(hub.take_requests().is_empty());
}
