use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use super::*;

const CONTENT: &str = "0123456789";

/// A server on loopback that gives `answer` each request's head.
fn serve(answer: impl Fn(&str) -> String + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let _ = client.write_all(answer(&request.join("\n")).as_bytes());
        }
    });
    endpoint
}

fn reply(status: u16, headers: &str, body: &str) -> String {
    format!("HTTP/1.1 {status} -\r\nConnection: close\r\n{headers}\r\n{body}")
}

/// Like the Hub, it redirects a small file within itself and a large one to other storage. That
/// storage breaks off after six bytes.
fn hub() -> String {
    let storage = serve(|request| match request.contains("Range: bytes=6-") {
        true => reply(206, "", &CONTENT[6..]),
        false => reply(200, "Content-Length: 10\r\n", &CONTENT[..6]),
    });
    serve(move |request| {
        let version = |headers| format!("X-Repo-Commit: abc\r\n{headers}\r\n");
        let large = format!("X-Linked-ETag: \"w\"\r\nX-Linked-Size: 10\r\nLocation: {storage}/w");
        let words: Vec<_> = request.split(' ').collect();
        match (words[0], words[1].trim_start_matches("/owner/name/resolve/")) {
            _ if !request.contains("Bearer letmein") => reply(401, "", ""),
            ("HEAD", "main/config.json") => reply(307, "Location: /small\r\n", ""),
            ("HEAD", "/small") => reply(200, &version("ETag: W/\"c\"\r\nContent-Length: 2"), ""),
            ("HEAD", "main/escape") => reply(200, &version("ETag: ../x\r\nContent-Length: 2"), ""),
            ("GET", "abc/config.json") => reply(200, "", "{}"),
            (_, path) if path.ends_with("/model.safetensors") || path.ends_with("/q4/a.gguf") => {
                reply(302, &version(&large), "")
            }
            _ => reply(404, "", ""),
        }
    })
}

fn repository(home: &Path, endpoint: &str, token: &str) -> Repository {
    let variable = |name: &str| match name {
        "HF_HOME" => Some(home.to_str().unwrap().to_owned()),
        "HF_ENDPOINT" => Some(endpoint.to_owned()),
        "HF_TOKEN" => Some(token.to_owned()),
        _ => None,
    };
    Repository::new("owner/name", variable).unwrap()
}

fn read(repository: &mut Repository, file: &str) -> Result<Option<String>> {
    Ok(repository.find(file, &mut |_| {})?.map(|path| fs::read_to_string(path).unwrap()))
}

#[test]
fn a_download_that_breaks_off_is_resumed_with_progress() {
    let (home, mut reports) = (tempfile::tempdir().unwrap(), Vec::new());
    let mut record = |state: Download| reports.push((state.done, state.total));
    let path = repository(home.path(), &hub(), "letmein").find("q4/a.gguf", &mut record);
    let expected = home.path().join("hub/models--owner--name/snapshots/abc/q4/a.gguf");
    assert_eq!(fs::read_to_string(&expected).unwrap(), CONTENT);
    assert_eq!(path.unwrap(), Some(expected));
    assert!(reports.contains(&(6, 10)) && reports.ends_with(&[(10, 10)]), "{reports:?}");
}

#[test]
fn a_cached_model_needs_no_network() {
    let home = tempfile::tempdir().unwrap();
    let mut online = repository(home.path(), &hub(), "letmein");
    let mut cut_off = repository(home.path(), &serve(|_| String::new()), "letmein");
    for repository in [&mut online, &mut cut_off] {
        assert_eq!(read(repository, "config.json").unwrap().unwrap(), "{}");
        assert_eq!(read(repository, "absent.json").unwrap(), None);
        assert_eq!(repository.offline, None);
    }
    let error = read(&mut cut_off, "model.safetensors").unwrap_err().to_string();
    assert!(error.contains("cannot download hf:owner/name/model.safetensors"), "{error}");

    assert_eq!(read(&mut online, "model.safetensors").unwrap().unwrap(), CONTENT);
    assert_eq!(read(&mut cut_off, "never-asked-for.json").unwrap(), None);
}

#[test]
fn refusals_are_explained() {
    let (home, hub) = (tempfile::tempdir().unwrap(), hub());
    let error = |token, file| read(&mut repository(home.path(), &hub, token), file).unwrap_err();
    assert!(error("wrong", "config.json").to_string().contains("HF_TOKEN"));
    assert!(!error("hidden\nvalue", "config.json").to_string().contains("hidden"));
    assert!(error("letmein", "escape").to_string().contains("no valid etag"));
}
