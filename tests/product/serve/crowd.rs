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

/// A request with the reply that it gets alone.
struct Case {
    question: String,
    prompt: Vec<u32>,
    tokens: Vec<u32>,
    text: String,
}

struct Cases {
    short: Vec<Case>,
    /// It grows from one page to three.
    long: Case,
}

fn cases() -> Cases {
    let model = checkpoint(fixture("qwen3"));
    let mut engine = engine("qwen3", &cpu(), |_| {});
    let is_clear = |row: &Vec<f32>| {
        let best = row.iter().copied().fold(f32::MIN, f32::max);
        row.iter().filter(|&&logit| logit > best - CLEAR_LEAD).count() == 1
    };
    let mut case = |question: String, prompt: Vec<u32>, max_new| {
        let mut request = Request::new(prompt.clone(), max_new);
        request.stop_tokens = model.stop_tokens().into();
        let (tokens, logits) = generate(&mut engine, request);
        let text = model.tokenizer().unwrap().decode(&tokens);
        logits.iter().all(is_clear).then_some(Case { question, prompt, tokens, text })
    };
    let long = (1..384)
        .find_map(|id| case(String::new(), vec![id], 140).filter(|x| x.tokens.len() == 140));
    let short = (0..80).filter_map(|index: usize| {
        let words = ["Why the fog ", "A ship "][index % 2].repeat(index / 4);
        let question = format!("{words}{index}?");
        let mut chat = Chat { reasoning: Some(Reasoning::Off), ..Chat::default() };
        let prompt = model.encode_chat(chat.push("user", &question)).unwrap();
        case(question, prompt, NEW_TOKENS)
    });
    Cases { short: short.collect(), long: long.unwrap() }
}

fn visit(client: Client, number: usize, cases: &Cases) {
    let case = &cases.short[(number + number / 10) % cases.short.len()];
    let chat = with(&question(&case.question, NEW_TOKENS), json!({"reasoning_effort": "none"}));
    let raw = json!({"prompt": case.prompt, "max_tokens": NEW_TOKENS, "temperature": 0});
    let streamed = |request: &Value| with(request, json!({"stream": true}));
    let long = with(&chat, json!({"max_tokens": 200, "ignore_eos": true}));
    let assert_each_is = |tokens: &[u32], request: Value| {
        let body = client.post(COMPLETIONS, &with(&request, json!({"return_token_ids": true})));
        for choice in body.json(200)["choices"].as_array().unwrap() {
            assert_eq!(choice["token_ids"], json!(tokens));
        }
    };
    match number % 10 {
        0 => assert_each_is(&case.tokens, with(&raw, json!({"n": 2, "logprobs": 2}))),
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
            let cut = &whole[..number % whole.len()];
            let nested = "[".repeat(5000);
            let bodies = [cut, b"\xff\xfe{\0}\0", nested.as_bytes(), br#"{"messages": [7]}"#];
            let socket = client.send("POST /v1/chat/completions", "", bodies[number / 10 % 4]);
            assert_eq!(Answer::read(socket).json(400)["error"]["type"], "invalid_request_error");
        }
        // Together these outgrow the cache, so some replies are preempted.
        7 if number % 200 == 7 => {
            let Case { prompt, tokens, .. } = &cases.long;
            let four = json!({"prompt": prompt, "max_tokens": tokens.len(), "n": 4});
            assert_each_is(tokens, with(&raw, four));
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
fn crowd(client: Client, numbers: Range<usize>, cases: &Cases) {
    let next = AtomicUsize::new(numbers.start);
    let work = || {
        let taken = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        for number in taken.take_while(|number| numbers.contains(number)) {
            visit(client, number, cases);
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
    assert!(cases.short.len() >= 20, "only {} cases are clear", cases.short.len());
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
    assert!(client.metric("reused_tokens_total") > 0 && preemptions > 0);
    // Had the 400 abandoned replies gone on, they would have made some 170 tokens each.
    assert!(client.metric("generated_tokens_total") < 1400 * NEW_TOKENS as u64 + 400 * 100);
}
