//! Redirects, busy servers, broken connections and proxies.

use std::time::{Duration, Instant};

use super::hub::*;
use crate::support::stderr;

fn llama3() -> Repository {
    Repository::of(files("llama3"))
}

fn has_token(request: &Request) -> bool {
    request.headers.get("authorization").is_some_and(|value| value == "Bearer letmein")
}

#[test]
fn redirects_are_followed_and_the_token_stays_with_the_hub() {
    // Storage knows nothing of commits, and its etags are not the Hub's.
    let storage = llama3().serve_with(|_, mut answer| {
        answer.headers.remove("X-Repo-Commit");
        answer.with("ETag", "f".repeat(64))
    });
    let storage_url = storage.url.clone();
    let hub = llama3().serve_with(move |request, answer| {
        let Request { target, headers, .. } = request;
        let described = |redirect: Answer| {
            redirect
                .with("X-Repo-Commit", &answer.headers["X-Repo-Commit"])
                .with("X-Linked-ETag", &answer.headers["ETag"])
        };
        match target.split('/').nth(2).unwrap() {
            _ if !has_token(request) => Answer::new(401),
            _ if !target.starts_with("/mirror/") => Answer::new(400),
            "me" => Answer::new(301)
                .with("Location", format!("http://{}/mirror/renamed{target}", headers["host"])),
            "renamed" if answer.status == 404 => answer,
            "renamed" if target.ends_with(".safetensors") => described(Answer::new(302))
                .with("X-Linked-Size", &answer.headers["Content-Length"])
                .with("Location", format!("{storage_url}{target}")),
            "renamed" if target.ends_with("tokenizer.json") => {
                described(Answer::new(302)).with("Location", format!("{storage_url}{target}"))
            }
            "renamed" => {
                described(Answer::new(307)).with("Location", format!("/mirror/small{target}"))
            }
            _ => answer,
        }
    });
    let mut user = User::of(&hub);
    user.set("HF_ENDPOINT", format!("{}/mirror/", hub.url)).assert_fails("", "HF_TOKEN");
    assert_eq!(user.set("HF_TOKEN", "letmein").reply(""), reply_of("llama3"));
    let stored = storage.take_requests();
    assert!(stored.iter().any(|request| request.downloads("model.safetensors")));
    assert!(stored.iter().all(|request| !request.headers.contains_key("authorization")));
}

#[test]
fn a_busy_server_is_asked_again_when_it_says() {
    let mut refusals = vec![
        ("GET", 503, "Sun, 06 Nov 1994 08:49:37 GMT"),
        ("GET", 429, "0"),
        ("HEAD", 500, "0"),
        ("HEAD", 429, "1"),
    ];
    let mut not_before = Instant::now();
    let hub = llama3().serve_with(move |request, answer| {
        if Instant::now() < not_before {
            return Answer::new(400);
        }
        let Some((_, status, wait)) = refusals.pop_if(|next| next.0 == request.method) else {
            return answer;
        };
        not_before = Instant::now() + Duration::from_secs(wait.parse().unwrap_or(0));
        Answer::new(status).with("Retry-After", wait)
    });
    assert_eq!(User::of(&hub).reply("/model.gguf"), reply_of("llama3/model.gguf"));
}

#[test]
fn a_server_that_stays_busy_is_given_up() {
    for (wait, requests) in [("0", 6), ("86400", 1), ("Fri, 01 Jan 9999 00:00:00 GMT", 1)] {
        let hub = Server::start(move |_| Answer::new(429).with("Retry-After", wait));
        User::of(&hub).assert_fails("/model.gguf", "429");
        assert_eq!(hub.take_requests().len(), requests, "{wait}");
    }
}

#[test]
fn a_download_survives_any_number_of_breaks() {
    let whole = files("llama3")["model.gguf"].clone();
    let step = whole.len() / 20;
    let with_ranges = llama3().serve_with(move |_, mut answer| {
        answer.body.truncate(step);
        answer
    });
    let mut sent = 0;
    let without_ranges = llama3().serve_with(move |request, mut answer| {
        if request.downloads("model.gguf") {
            sent = whole.len().min(sent + step);
            answer = Answer::new(200).with("Content-Length", whole.len());
            answer.body = whole[..sent].to_vec();
        }
        answer
    });
    for hub in [with_ranges, without_ranges] {
        assert_eq!(User::of(&hub).reply("/model.gguf"), reply_of("llama3/model.gguf"));
        assert!(hub.take_requests().len() > 20);
    }
}

#[test]
fn a_host_in_no_proxy_is_reached_directly() {
    let hub = Server::start(|_| Answer::new(404));
    let proxy = Server::start(|_| Answer::new(404));
    let port = hub.url.rsplit(':').next().unwrap();
    for (host, variable, list, is_direct) in [
        ("127.0.0.1", "NO_PROXY", "", false),
        ("127.0.0.1", "NO_PROXY", "127.0.0.2,10.0.0.0/8,0.1,127.0.0.1:1", false),
        ("127.0.0.1", "NO_PROXY", "other, 127.0.0.1", true),
        ("127.0.0.1", "no_proxy", "127.0.0.0/8", true),
        ("127.0.0.1", "NO_PROXY", &format!("127.0.0.1:{port}"), true),
        ("127.0.0.1", "NO_PROXY", "*", true),
        ("localhost", "NO_PROXY", "host,", false),
        ("localhost", "NO_PROXY", ".LocalHost", true),
    ] {
        let mut user = User::of(&hub);
        user.set("HF_ENDPOINT", format!("http://{host}:{port}")).set("HF_TOKEN", "letmein");
        user.set("http_proxy", &proxy.url).set(variable, list).assert_fails("/a.gguf", "a.gguf");
        let asked = [&hub, &proxy].map(|server| !server.take_requests().is_empty());
        assert_eq!(asked, [is_direct, !is_direct], "{host} with {list}");
    }
}

#[test]
fn the_proxy_is_chosen_for_each_host_and_scheme() {
    let storage = llama3().serve();
    let proxy = llama3().serve();
    let storage_url = storage.url.clone();
    let hub = Server::start(move |request| {
        Answer::new(302).with("Location", format!("{storage_url}{}", request.target))
    });
    let mut user = User::of(&hub);
    user.set("HF_TOKEN", "letmein").set("NO_PROXY", &hub.url["http://".len()..]);
    user.set("ALL_PROXY", &proxy.url).set("HTTPS_PROXY", &storage.url).reply("/model.gguf");
    assert!(hub.take_requests().iter().all(has_token));
    assert!(!proxy.take_requests().iter().any(has_token));
    assert!(storage.take_requests().is_empty());
}

#[test]
fn refusals_are_explained() {
    let hub = llama3().serve_with(|_, answer| answer.with("ETag", "../escape"));
    let mut user = User::of(&hub);
    user.assert_fails("", "no valid etag");
    let circle = Server::start(|request| Answer::new(302).with("Location", &request.target));
    user.set("HF_ENDPOINT", circle.url).assert_fails("", "redirects more than");
    let output = user.set("HF_TOKEN", "hidden\nvalue").command("inspect hf:me/tiny").output();
    let words = stderr(&output.unwrap());
    assert!(words.contains("HF_TOKEN") && !words.contains("hidden"), "{words}");
    user.set("HF_HUB_OFFLINE", 1).assert_fails("", "HF_HUB_OFFLINE is set");
    user.set("HF_ENDPOINT", "no URL").assert_fails("", "HF_ENDPOINT");
}
