//! Clients that stall, stop reading or leave.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::json;
use tokio::runtime::Runtime;

use super::http::*;
use crate::support::*;

const HALF_A_HEADER: &str = "POST /v1/completions HTTP/1.1\r\ncontent-le";
const HALF_A_BODY: &str = "POST /v1/completions HTTP/1.1\r\ncontent-length: 1000000\r\n\r\n{";
/// A timeout that no test reaches.
const AN_HOUR: Duration = Duration::from_secs(3600);

/// A server that holds one reply, and so 257 connections, and 4 MiB of uploads.
fn serve(client_timeout: Duration) -> (Client, Runtime) {
    host(model(&fixture("qwen3"), &["context=65536", "sequences=1"], cpu()), |options| {
        options.client_timeout = client_timeout;
        options.max_queue = 0;
        options.max_body = 1 << 20;
    })
}

fn stall(client: Client, sent: &str) -> TcpStream {
    let mut socket = TcpStream::connect(client.0).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.write_all(sent.as_bytes()).unwrap();
    socket
}

/// Waits until the server closes the connection, and returns what it has sent.
#[track_caller]
fn read_to_close(mut socket: TcpStream) -> String {
    let mut text = String::new();
    if let Err(error) = socket.read_to_string(&mut text) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
    text
}

#[test]
fn a_client_that_stalls_is_disconnected() {
    let (client, _server) = serve(Duration::from_millis(300));
    let sent = ["", HALF_A_HEADER, "GET /health HTTP/1.1\r\n\r\n", HALF_A_BODY];
    let [idle, header, kept_alive, body] = sent.map(|x| stall(client, x)).map(read_to_close);
    assert_eq!([idle, header], ["", ""]);
    assert!(kept_alive.starts_with("HTTP/1.1 200") && body.starts_with("HTTP/1.1 408"), "{body}");

    let mut trickle = stall(client, HALF_A_BODY);
    wait_until(|| trickle.write_all(b" ").is_err());
}

#[test]
fn stalled_connections_make_room_for_new_ones_and_a_reply_goes_on() {
    let (client, _server) = serve(AN_HOUR);
    let endless = json!({"prompt": "Hi", "max_tokens": 60_000, "ignore_eos": true});
    let _running = client.begin(COMPLETIONS, &endless);
    client.await_metric("requests_running", 1);
    let sent = ["", HALF_A_HEADER, HALF_A_BODY].into_iter().cycle().take(300);
    let mut sockets: Vec<_> = sent.map(|sent| stall(client, sent)).collect();
    client.get("/health").json(200);
    read_to_close(sockets.remove(0));
    assert_eq!(client.metric("requests_running"), 1);
}

#[test]
fn stalled_uploads_give_up_their_memory() {
    let (client, _server) = serve(AN_HOUR);
    let most = format!("{HALF_A_BODY}{}", " ".repeat(990_000));
    let _stalled: Vec<_> = (0..5).map(|_| stall(client, &most)).collect();
    wait_until(|| client.get("/metrics").body.contains(r#"status="408""#));
    let large = json!({"prompt": "Hi", "max_tokens": 1, "user": "a".repeat(1_000_000)});
    client.post(COMPLETIONS, &large).json(200);
    // The client is still writing when the limit is passed, and gets its answer all the same.
    Answer::read(client.send("POST /v1/completions", "", &vec![b' '; 16 << 20])).json(413);
}

/// Six bodies are more than the memory for uploads holds, and so are their first 800 kB.
#[test]
fn large_uploads_at_once_do_not_wait_for_one_another() {
    let model = model(&fixture("qwen3"), &[], cpu());
    let (client, _server) = host(model, |options| options.max_body = 1 << 20);
    let head =
        "POST /v1/completions HTTP/1.1\r\nconnection: close\r\ncontent-length: 1000000\r\n\r\n";
    let upload = || {
        let mut socket = stall(client, head);
        for _ in 0..20 {
            socket.write_all(&[b' '; 50_000]).unwrap();
            std::thread::sleep(Duration::from_millis(10));
        }
        read_to_close(socket)
    };
    std::thread::scope(|scope| {
        for upload in [(); 6].map(|()| scope.spawn(upload)) {
            // The body is read to its end, and only then found not to be JSON.
            let answer = upload.join().unwrap();
            assert!(answer.starts_with("HTTP/1.1 400"), "{answer}");
        }
    });
}

#[test]
fn a_client_that_stops_reading_loses_its_place() {
    let (client, _server) = serve(Duration::from_secs(1));
    let endless = json!({"stream": true, "ignore_eos": true, "logprobs": true, "top_logprobs": 20});
    let mut unread = client.begin(CHAT, &with(&question("Count.", 60_000), endless));
    read_until(&mut unread, "data: ");
    wait_until(|| client.post(CHAT, &question("Hi", 1)).status == 200);
    assert!(client.metric("generated_tokens_total") < 60_000);
}

#[test]
fn embedding_stops_when_its_client_leaves() {
    let (client, _process) = spawn_embedder("--max-queue 0");
    let socket = client.begin(EMBEDDINGS, &json!({"input": vec![vec![5; 256]; 2048]}));
    wait_until(|| client.metric("embeddings_total") > 0);
    drop(socket);
    wait_until(|| client.post(EMBEDDINGS, &json!({"input": "fog"})).status == 200);
    assert!(client.metric("embeddings_total") < 2048);
}

#[cfg(unix)]
#[test]
fn sigterm_does_not_wait_for_stalled_clients() {
    let flags = "--context 64 --sequences 1 --drain 60 --client-timeout 3600";
    let (client, mut process) = spawn(&format!("qwen3 {flags}"), &[]);
    let second = format!("GET /health HTTP/1.1\r\n\r\n{HALF_A_HEADER}");
    let _stalled = ["", HALF_A_HEADER, &second, HALF_A_BODY].map(|sent| stall(client, sent));
    client.get("/health").json(200);
    let kill = format!("kill -TERM {}", process.0.id());
    assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    assert_eq!(process.0.wait().unwrap().code(), Some(0));
}
