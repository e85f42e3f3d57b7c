//! Servers to test, and a client for them. It speaks HTTP/1.0, where a body ends with its socket.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use strata_core::Device;
use strata_graph::serve::{Options, Server};
use strata_graph::{Model, Settings};
use tokio::runtime::Runtime;

use crate::support::{command, example};

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";
pub const COUNT_TOKENS: &str = "/v1/messages/count_tokens";
pub const EMBEDDINGS: &str = "/v1/embeddings";
pub const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy)]
pub struct Client(pub SocketAddr);

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Client {
    /// Sends a request, and leaves its answer unread. Each of `headers` ends its own line.
    pub fn send(self, line: &str, headers: &str, body: &[u8]) -> TcpStream {
        let mut socket = TcpStream::connect(self.0).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let head = format!("{line} HTTP/1.0\r\n{headers}content-length: {}\r\n\r\n", body.len());
        socket.write_all(&[head.as_bytes(), body].concat()).unwrap();
        socket
    }

    pub fn begin(self, path: &str, body: &Value) -> TcpStream {
        self.send(&format!("POST {path}"), "", body.to_string().as_bytes())
    }

    pub fn post(self, path: &str, body: &Value) -> Answer {
        Answer::read(self.begin(path, body))
    }

    pub fn get(self, path: &str) -> Answer {
        Answer::read(self.send(&format!("GET {path}"), "", b""))
    }

    pub fn metric(self, name: &str) -> u64 {
        let text = self.get("/metrics").body;
        let prefix = format!("strata_{name} ");
        text.lines().find_map(|line| line.strip_prefix(&prefix)).expect(name).parse().unwrap()
    }

    #[track_caller]
    pub fn await_metric(self, name: &str, value: u64) {
        wait_until(|| self.metric(name) == value);
    }
}

#[track_caller]
pub fn wait_until(mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Reads until `text` has come, and gives all that came.
pub fn read_until(socket: &mut TcpStream, text: &str) -> Vec<u8> {
    let mut read = Vec::new();
    let mut byte = [0];
    while !read.ends_with(text.as_bytes()) {
        assert_eq!(socket.read(&mut byte).unwrap(), 1, "{}", String::from_utf8_lossy(&read));
        read.extend(byte);
    }
    read
}

impl Answer {
    pub fn read(mut socket: impl Read) -> Self {
        let mut text = String::new();
        socket.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Self { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
    }

    #[track_caller]
    pub fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    /// The data of each event of a stream, with `[DONE]` as a string.
    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        assert!(self.status == 200 && self.head.contains("text/event-stream"), "{self:?}");
        let data = self.body.lines().filter_map(|line| line.strip_prefix("data: "));
        let parse = |data| if data == "[DONE]" { json!(data) } else { data_of(data) };
        data.map(parse).collect()
    }

    /// The strings at `pointer` in a stream's events, joined.
    #[track_caller]
    pub fn joined(&self, pointer: &str) -> String {
        self.events().iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
    }
}

#[track_caller]
pub fn data_of(json: &str) -> Value {
    serde_json::from_str(json).expect(json)
}

/// `body` with more fields.
pub fn with(body: &Value, more: Value) -> Value {
    let mut body = body.clone();
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

/// A greedy request of one message, which suits OpenAI's route and Anthropic's.
pub fn question(text: &str, max_tokens: usize) -> Value {
    let messages = json!([{"role": "user", "content": text}]);
    json!({"model": "model", "messages": messages, "max_tokens": max_tokens, "temperature": 0})
}

/// A model with a context of 512 for each of two replies, unless `keys` change that.
pub fn model(path: &Path, keys: &[&str], device: Arc<dyn Device>) -> Model {
    let mut settings = Settings::for_model(path).unwrap();
    ["context=512", "sequences=2"].iter().chain(keys).for_each(|key| settings.set(key).unwrap());
    Model::load_on(settings, device).unwrap()
}

/// A server in this process, for as long as the runtime lives.
pub fn host(model: Model, adjust: impl FnOnce(&mut Options)) -> (Client, Runtime) {
    let mut options = Options::default();
    adjust(&mut options);
    let server = Server::new(model, options).unwrap();
    let runtime = Runtime::new().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let client = Client(listener.local_addr().unwrap());
    runtime.spawn(server.run(listener, std::future::pending()));
    (client, runtime)
}

/// The binary, which is killed when this is dropped.
pub struct Process(pub Child);

pub fn spawn(arguments: &str, paths: &[&Path]) -> (Client, Process) {
    start(&mut command(&format!("serve {arguments} --port 0 --json"), paths))
}

/// Runs a `serve` command that has `--json`, and waits for its address.
pub fn start(command: &mut std::process::Command) -> (Client, Process) {
    let child = command.env_remove("STRATA_API_KEY").stderr(Stdio::inherit()).spawn().unwrap();
    let mut process = Process(child);
    let mut line = String::new();
    BufReader::new(process.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    let address = data_of(&line)["url"].as_str().unwrap().trim_start_matches("http://").parse();
    (Client(address.unwrap()), process)
}

/// The binary with the tiny twin of examples/minilm.toml, which takes 256 tokens.
pub fn spawn_embedder(flags: &str) -> (Client, Process) {
    let keys =
        "weights=examples/minilm-tiny constants.layers=2 constants.width=32 constants.heads=2";
    spawn(&format!("{{}} {flags} --set {}", keys.replace(' ', " --set ")), &[&example("minilm")])
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = (self.0.kill(), self.0.wait());
    }
}
