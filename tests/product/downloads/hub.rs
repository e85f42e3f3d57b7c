//! A stand-in for the Hub and its storage on loopback, and a user who downloads from it.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Command, Output};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::support::{command, fixture, json_of, stderr};

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub target: String,
    pub headers: BTreeMap<String, String>,
}

impl Request {
    pub fn lists_files(&self) -> bool {
        self.target.contains("/api/models/")
    }

    /// Returns whether this asks for all of a file's bytes that are still missing.
    pub fn downloads(&self, file: &str) -> bool {
        let is_to_end = self.headers.get("range").is_none_or(|range| range.ends_with('-'));
        self.method == "GET" && self.target.ends_with(file) && is_to_end
    }
}

pub struct Answer {
    pub status: u16,
    pub headers: BTreeMap<&'static str, String>,
    pub body: Vec<u8>,
}

impl Answer {
    pub fn new(status: u16) -> Self {
        Self { status, headers: [("Content-Length", "0".into())].into(), body: Vec::new() }
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.insert(name, value.to_string());
        self
    }
}

pub struct Server {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub fn start(mut answer: impl FnMut(&Request) -> Answer + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::new(Mutex::new(Vec::new()));
        let log = requests.clone();
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let mut lines = BufReader::new(&client).lines().map_while(Result::ok);
                let Some(first) = lines.next() else { continue };
                let words: Vec<_> = first.split(' ').collect();
                let headers = lines.map_while(|line| {
                    line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into()))
                });
                let request = Request {
                    method: words[0].into(),
                    target: words[1].into(),
                    headers: headers.collect(),
                };
                log.lock().unwrap().push(request.clone());
                let Answer { status, headers, body } = answer(&request);
                let mut head = format!("HTTP/1.1 {status} -\r\nConnection: close\r\n");
                headers.iter().for_each(|(name, value)| head += &format!("{name}: {value}\r\n"));
                let body = if request.method == "HEAD" { &[] } else { &body[..] };
                let _ = client.write_all(&[head.as_bytes(), b"\r\n", body].concat());
            }
        });
        Self { url, requests }
    }

    /// Returns the requests since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

pub type Files = BTreeMap<String, Vec<u8>>;

/// The commits of the repository `me/tiny`. The last is `main`, and the first has the tag `v1`.
#[derive(Clone, Default)]
pub struct Repository(Arc<Mutex<Vec<Files>>>);

impl Repository {
    pub fn of(files: Files) -> Self {
        Self(Arc::new(Mutex::new(vec![files])))
    }

    pub fn commit(&self, files: Files) {
        self.0.lock().unwrap().push(files);
    }

    pub fn answer(&self, request: &Request) -> Answer {
        let commits = self.0.lock().unwrap();
        let (_, path) = request.target.split_once("/me/tiny/").unwrap();
        let (revision, file) = match path.strip_prefix("revision/") {
            Some(rest) => (rest.strip_suffix("?blobs=true").unwrap(), ""),
            None => path.strip_prefix("resolve/").unwrap().split_once('/').unwrap(),
        };
        let index = match revision {
            "main" => Some(commits.len() - 1),
            "v1" | "refs%2Fpr%2F1" => Some(0),
            _ => (0..commits.len()).find(|&index| commit(index) == revision),
        };
        let Some(index) = index else {
            return Answer::new(404).with("X-Error-Code", "RevisionNotFound");
        };
        if request.lists_files() {
            let files = commits[index]
                .iter()
                .map(|(x, bytes)| json!({"rfilename": x, "size": bytes.len()}));
            let body =
                json!({"sha": commit(index), "siblings": files.collect::<Value>()}).to_string();
            let answer = Answer::new(200).with("Content-Length", body.len());
            return Answer { body: body.into(), ..answer };
        }
        let Some(bytes) = commits[index].get(file) else { return Answer::new(404) };
        let mut answer = Answer::new(200).with("X-Repo-Commit", commit(index));
        let mut sent = &bytes[..];
        if let Some(range) = request.headers.get("range") {
            let (first, last) = range["bytes=".len()..].split_once('-').unwrap();
            let first: usize = first.parse().unwrap();
            let last = last.parse().unwrap_or(bytes.len() - 1);
            sent = &bytes[first..=last];
            answer = answer.with("Content-Range", format!("bytes {first}-{last}/{}", bytes.len()));
            answer.status = 206;
        }
        answer.body = sent.to_vec();
        answer.with("ETag", format!("\"{}\"", etag(file, bytes))).with("Content-Length", sent.len())
    }

    /// Starts a hub that lets `alter` change each answer about a file.
    pub fn serve_with(
        &self,
        mut alter: impl FnMut(&Request, Answer) -> Answer + Send + 'static,
    ) -> Server {
        let repository = self.clone();
        Server::start(move |request| match repository.answer(request) {
            listing if request.lists_files() => listing,
            answer => alter(request, answer),
        })
    }

    pub fn serve(&self) -> Server {
        self.serve_with(|_, answer| answer)
    }
}

pub fn commit(index: usize) -> String {
    index.to_string().repeat(40)
}

/// Weights are in Git LFS, and all else is in git.
pub fn etag(file: &str, bytes: &[u8]) -> String {
    let digest = match file.ends_with(".gguf") || file.ends_with(".safetensors") {
        true => Sha256::digest(bytes).to_vec(),
        false => {
            Sha1::digest([format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat()).to_vec()
        }
    };
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Returns the files of a fixture.
pub fn files(folder: &str) -> Files {
    let entries = fs::read_dir(fixture(folder)).unwrap().map(Result::unwrap);
    entries.map(|x| (x.file_name().into_string().unwrap(), fs::read(x.path()).unwrap())).collect()
}

const REQUEST: &str = "--prompt Hello --raw --greedy --max-new 4 --ignore-eos --threads 1";

/// Returns what a fixture replies when it is read from the disk.
pub fn reply_of(model: &str) -> Value {
    json_of(&format!("run {model} {REQUEST}"), &[])["tokens"].take()
}

/// A home folder, and an environment with nothing of this machine's hub or proxies in it.
pub struct User {
    pub home: tempfile::TempDir,
    variables: BTreeMap<&'static str, String>,
}

impl User {
    pub fn of(hub: &Server) -> Self {
        let variables = [("HF_ENDPOINT", hub.url.clone())].into();
        Self { home: tempfile::Builder::new().prefix("Zoë 王 ").tempdir().unwrap(), variables }
    }

    pub fn set(&mut self, name: &'static str, value: impl ToString) -> &mut Self {
        self.variables.insert(name, value.to_string());
        self
    }

    /// Returns the repository's folder in the default cache.
    pub fn cache(&self) -> PathBuf {
        self.home.path().join(".cache/huggingface/hub/models--me--tiny")
    }

    /// Returns the folder of that commit in the default cache.
    pub fn snapshot(&self, index: usize) -> PathBuf {
        self.cache().join("snapshots").join(commit(index))
    }

    /// Returns the hash of each file whose bytes the cache holds, as a blob or in a snapshot.
    pub fn stored(&self) -> Vec<String> {
        let mut folders = vec![self.cache().join("blobs"), self.cache().join("snapshots")];
        let mut hashes = Vec::new();
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(&folder).unwrap().map(Result::unwrap) {
                let name = entry.file_name().into_string().unwrap();
                match entry.file_type().unwrap() {
                    kind if kind.is_dir() => folders.push(entry.path()),
                    kind if kind.is_symlink() => {}
                    _ if folder.ends_with("blobs") => hashes.push(name),
                    _ => hashes.push(etag(&name, &fs::read(entry.path()).unwrap())),
                }
            }
        }
        hashes.sort();
        hashes
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = command(line, &[]);
        command.env_clear().envs(["HOME", "USERPROFILE"].map(|name| (name, self.home.path())));
        // Windows opens no socket without this.
        command.envs(std::env::var_os("SYSTEMROOT").map(|root| ("SYSTEMROOT", root)));
        command.envs(&self.variables);
        command
    }

    fn run(&self, model: &str) -> Output {
        self.command(&format!("run hf:me/tiny{model} {REQUEST} --json")).output().unwrap()
    }

    /// Runs `hf:me/tiny` followed by `model`, and returns the reply.
    #[track_caller]
    pub fn reply(&self, model: &str) -> Value {
        let output = self.run(model);
        assert!(output.status.success(), "{}", stderr(&output));
        serde_json::from_slice::<Value>(&output.stdout).unwrap()["tokens"].take()
    }

    #[track_caller]
    pub fn assert_fails(&self, model: &str, cause: &str) {
        let output = self.run(model);
        let words = stderr(&output);
        let error = words.split_once("error: ").map_or("", |(_, error)| error);
        assert!(!output.status.success() && error.contains(cause), "{words}");
    }
}
