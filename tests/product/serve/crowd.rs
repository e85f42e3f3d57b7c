//! Many clients at once, on a cache that is too small for them.

use std::io::Write;
use std::net::TcpStream;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};
use strata_engine::Request;
use strata_graph::{Chat, Reasoning};

use super::http::*;
use crate::support::*;

const CLIENTS: usize = 64;
const NEW_TOKENS: usize = 12;
/// Rounding differs with the company that a request keeps, so a closer call could go either way.
const CLEAR_LEAD: f32 = 0.02;

/// A request with the reply that it gets alone, from an engine that has no scheduler.
struct Case {
    question: String,
    prompt: Vec<u32>,
    tokens: Vec<u32>,
    text: String,
}

fn cases() -> Vec<Case> {
    let (model, mut engine) = (checkpoint(fixture("qwen3")), engine("qwen3", &cpu(), |_| {}));
    let is_clear = |row: &Vec<f32>| {
        let best = row.iter().copied().fold(f32::MIN, f32::max);
        row.iter().filter(|&&logit| logit > best - CLEAR_LEAD).count() == 1
    };
    let case = |index: usize| {
        let question =
            format!("{}{index}?", ["Why the fog ", "A ship "][index % 2].repeat(index / 4));
        let mut chat = Chat { reasoning: Some(Reasoning::Off), ..Chat::default() };
        let prompt = model.encode_chat(chat.push("user", &question)).unwrap();
        let mut request = Request::new(prompt.clone(), NEW_TOKENS);
        request.stop_tokens = model.stop_tokens().into();
        let (tokens, logits) = generate(&mut engine, request);
        let text = model.tokenizer().unwrap().decode(&tokens);
        logits.iter().all(is_clear).then_some(Case { question, prompt, tokens, text })
    };
    (0..80).filter_map(case).collect()
}

fn visit(client: Client, number: usize, case: &Case) {
    let chat = with(&question(&case.question, NEW_TOKENS), json!({"reasoning_effort": "none"}));
    let raw = json!({"prompt": case.prompt, "max_tokens": NEW_TOKENS, "temperature": 0});
    let streamed = |request: &Value| with(request, json!({"stream": true}));
    let long = with(&chat, json!({"max_tokens": 200, "ignore_eos": true}));
    match number % 10 {
        0 => {
            let twice = with(&raw, json!({"n": 2, "return_token_ids": true, "logprobs": 2}));
            for choice in client.post(COMPLETIONS, &twice).json(200)["choices"].as_array().unwrap()
            {
                assert_eq!(choice["token_ids"], json!(case.tokens));
            }
        }
        1 => assert_eq!(
            client.post(COMPLETIONS, &streamed(&raw)).joined("/choices/0/text"),
            case.text
        ),
        2 => assert_eq!(
            client.post(CHAT, &chat).json(200)["choices"][0]["message"]["content"],
            case.text
        ),
        3 => assert_eq!(
            client.post(CHAT, &streamed(&chat)).joined("/choices/0/delta/content"),
            case.text
        ),
        4 => assert_eq!(client.post(MESSAGES, &streamed(&chat)).joined("/delta/text"), case.text),
        5 => {
            let format =
                json!({"type": "json_schema", "json_schema": {"schema": {"const": number}}});
            let body =
                client.post(CHAT, &with(&chat, json!({"response_format": format}))).json(200);
            assert_eq!(body["choices"][0]["message"]["content"], number.to_string());
        }
        6 => {
            let whole = chat.to_string().into_bytes();
            let (cut, nested) = (&whole[..number % whole.len()], "[".repeat(5000));
            let bodies = [cut, b"\xff\xfe{\0}\0", nested.as_bytes(), br#"{"messages": [7]}"#];
            let socket = client.send("POST /v1/chat/completions", "", bodies[number / 10 % 4]);
            assert_eq!(Answer::read(socket).json(400)["error"]["type"], "invalid_request_error");
        }
        // These grow by pages that were not kept for them, so that others are preempted.
        7 if number % 40 == 7 => {
            let growing = json!({"prompt": [5], "max_tokens": 250, "ignore_eos": true});
            let mut socket = client.begin(COMPLETIONS, &streamed(&growing));
            (0..140).for_each(|_| drop(read_until(&mut socket, "data: ")));
        }
        7 => drop(read_until(&mut client.begin(CHAT, &streamed(&long)), r#""delta":{"content""#)),
        8 => drop(client.begin(CHAT, &long)),
        _ if number % 20 == 9 => {
            let half = b"POST /v1/completions HTTP/1.1\r\ncontent-length: 99\r\n\r\n{\"prompt\":";
            TcpStream::connect(client.0).unwrap().write_all(half).unwrap();
        }
        _ => {
            let body = client.post(COMPLETIONS, &json!({"prompt": vec![7; 257]})).json(400);
            assert_eq!(body["error"]["code"], "context_length_exceeded");
        }
    }
}

/// Makes these requests, and checks that every page has come back.
fn crowd(client: Client, numbers: Range<usize>, cases: &[Case]) {
    let next = AtomicUsize::new(numbers.start);
    let work = || {
        let taken = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        for number in taken.take_while(|number| numbers.contains(number)) {
            visit(client, number, &cases[(number + number / 10) % cases.len()]);
        }
    };
    std::thread::scope(|scope| (0..CLIENTS).for_each(|_| drop(scope.spawn(work))));
    wait_until(|| {
        let [all, cached, free] =
            ["", "_cached", "_free"].map(|x| client.metric(&format!("kv_pages{x}")));
        let held = ["requests_running", "requests_waiting", "kv_pages_in_use"];
        held.map(|name| client.metric(name)) == [0; 3] && cached + free == all
    });
}

/// In KiB, where the system tells it.
fn resident(process: &Process) -> Option<usize> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.0.id())).ok()?;
    status.split_once("VmRSS:")?.1.split_whitespace().next()?.parse().ok()
}

#[test]
fn two_thousand_mixed_requests_get_right_answers_and_leave_nothing_behind() {
    let cases = cases();
    assert!(cases.len() >= 20, "only {} cases are clear", cases.len());
    let (client, process) = spawn("qwen3 --context 256 --threads 1 --set cache_tokens=512", &[]);
    crowd(client, 0..500, &cases);
    let warm = resident(&process);
    crowd(client, 500..2000, &cases);
    let last = resident(&process);
    let preemptions = client.metric("preemptions_total");
    println!("{warm:?} KiB, then {last:?}; {preemptions} preemptions");
    // A leak of 3 KiB for each request would show.
    assert!(last <= warm.map(|warm| warm + 4096), "{warm:?} KiB grew to {last:?}");
    assert_eq!(client.get("/health").json(200)["failures"], 0);
    assert!(client.metric("reused_tokens_total") > 0);
    // Had the 400 abandoned replies gone on, they would have made some 170 tokens each.
    assert!(client.metric("generated_tokens_total") < 1400 * NEW_TOKENS as u64 + 400 * 100);
}
