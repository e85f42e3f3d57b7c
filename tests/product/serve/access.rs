//! Which callers are answered, and what an error shows them.

use serde_json::json;

use super::http::*;
use crate::support::*;

/// The status of a POST such as a web page can send without a preflight.
fn status(client: Client, headers: &[&str]) -> u16 {
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    let headers = headers + "content-type: text/plain\r\n";
    let body = question("Hi", 1).to_string();
    Answer::read(client.send(&format!("POST {CHAT}"), &headers, body.as_bytes())).status
}

#[test]
fn a_foreign_origin_or_host_is_refused_on_loopback_unless_it_is_allowed() {
    let flags = "--allow-origin https://chat.example/ --allow-host llm.example";
    let (client, _process) = spawn(&format!("qwen3 --context 64 --sequences 1 {flags}"), &[]);
    for allowed in [
        &[][..],
        &["host: 127.0.0.1:8080"],
        &["host: [::1]:8080"],
        &["host: LocalHost"],
        &["host: host.docker.internal:8080"],
        &["host: llm.example", "origin: https://llm.example"],
        &["host: localhost:8080", "origin: https://chat.example"],
    ] {
        assert_eq!(status(client, allowed), 200, "{allowed:?}");
    }
    for foreign in [
        &["origin: https://other.example"][..],
        &["origin: null"],
        &["host: localhost:8080", "origin: http://localhost:3000"],
        &["host: other.example"],
        &["host: localhost.other.example"],
        &["host: 127.0.0.1.other.example"],
        &["host: other.example:8080", "origin: http://other.example:8080"],
    ] {
        assert_eq!(status(client, foreign), 403, "{foreign:?}");
    }
}

#[test]
fn a_proxy_with_the_key_may_pass_on_any_host_and_origin() {
    let model = model(&fixture("qwen3"), &[], cpu());
    let (client, _server) = host(model, |options| options.api_key = Some("sesame".into()));
    let headers = ["host: llm.example", "origin: https://chat.example", "x-api-key: sesame"];
    assert_eq!([status(client, &headers), status(client, &headers[..2])], [200, 401]);
}

#[test]
fn a_server_on_every_address_takes_any_host_but_no_foreign_origin() {
    let (mut client, _process) = spawn("qwen3 --context 64 --sequences 1 --host 0.0.0.0", &[]);
    client.0.set_ip([127, 0, 0, 1].into());
    let headers = ["host: llm.example", "origin: https://other.example"];
    assert_eq!([status(client, &headers[..1]), status(client, &headers)], [200, 403]);
}

#[test]
fn an_error_names_a_file_without_its_directory() {
    let copy = copy_of("qwen3");
    let template = "{% if fails %}{{ raise_exception('see /srv/models/notes.txt') }}{% endif %}\
                    {{ messages[0].content }}";
    std::fs::write(copy.path().join("chat_template.jinja"), template).unwrap();
    let (client, _server) = host(model(copy.path(), &[], cpu()), |_| {});
    let request = with(&question("Hi", 1), json!({"chat_template_kwargs": {"fails": true}}));
    for path in [CHAT, MESSAGES, COUNT_TOKENS] {
        let message = client.post(path, &request).json(400)["error"]["message"].take();
        let message = message.as_str().unwrap();
        assert!(message.starts_with("chat_template.jinja") && !message.contains('/'), "{message}");
    }
}
