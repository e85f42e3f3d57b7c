//! `/v1/embeddings` and `/v1/rerank`, served from an encoder's own files.

use serde_json::{Value, from_value, json};
use strata_core::compare::relative_error;

use super::http::{Answer, CHAT, EMBEDDINGS, question, spawn, wait_until, with};
use crate::encoders::{BOUND, expected};

const RERANK: &str = "/v1/rerank";

#[test]
fn a_folder_gives_the_embeddings_of_sentence_transformers() {
    let (client, _process) = spawn("encoders/bert --max-queue 0", &[]);
    let request = json!({"input": expected::<Value>("bert", "texts")});
    let refusal = client.post(EMBEDDINGS, &request).json(400);
    assert_eq!(refusal["error"]["param"], "input[5]");
    assert_eq!(refusal["error"]["code"], "context_length_exceeded");

    let answer = client.post(EMBEDDINGS, &with(&request, json!({"truncate": true}))).json(200);
    for (index, wanted) in expected::<Vec<Vec<f32>>>("bert", "embeddings").iter().enumerate() {
        let found: Vec<f32> = from_value(answer["data"][index]["embedding"].clone()).unwrap();
        assert!(relative_error(&found, wanted, wanted.len()) < BOUND, "{index}");
    }
    assert_eq!(client.metric("embeddings_total"), 6);
    for wrong in [json!([1 << 20]), json!([u32::MAX]), json!(null)] {
        let refusal = client.post(EMBEDDINGS, &json!({"input": ["a", wrong]})).json(400);
        assert_eq!(refusal["error"]["param"], "input[1]");
    }
    client.post(RERANK, &json!({"query": "Fog", "documents": ["Fog"]})).json(400);
    client.post(CHAT, &question("Hi", 1)).json(400);

    // The work stops when its client leaves.
    let socket = client.begin(EMBEDDINGS, &json!({"input": vec![vec![5; 48]; 2048]}));
    wait_until(|| client.metric("embeddings_total") > 6);
    drop(socket);
    wait_until(|| client.post(EMBEDDINGS, &json!({"input": "fog"})).status == 200);
    assert!(client.metric("embeddings_total") < 2048);
}

#[test]
fn rerank_lists_the_scores_of_sentence_transformers_best_first() {
    let model = "bert-reranker";
    let (client, _process) = spawn("encoders/bert-reranker", &[]);
    let texts: Vec<String> = expected(model, "texts");
    let queries: Vec<String> = expected(model, "queries");
    let scores = expected::<Vec<Vec<f32>>>(model, "scores").swap_remove(0);
    let mut order = Vec::from_iter(0..texts.len());
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let request = json!({"query": queries[0], "documents": texts, "truncate": true});

    let all = client.post(RERANK, &request).json(200);
    assert_eq!(all["results"].as_array().unwrap().len(), texts.len());
    for (result, &index) in all["results"].as_array().unwrap().iter().zip(&order) {
        assert_eq!(result["index"], index);
        assert_eq!(result["document"]["text"], texts[index]);
        let found = result["relevance_score"].as_f64().unwrap() as f32;
        assert!(relative_error(&[found], &[scores[index]], 1) < BOUND);
    }
    let objects = Vec::from_iter(texts.iter().map(|text| json!({"text": text})));
    let fields = json!({"documents": objects, "top_n": 1, "return_documents": false});
    let best = client.post("/v2/rerank", &with(&request, fields)).json(200);
    let score = &all["results"][0]["relevance_score"];
    assert_eq!(best["results"], json!([{"index": order[0], "relevance_score": score}]));

    // Three special tokens, one of the query, and two of the document.
    let cut = json!({"query": "a", "documents": ["a ".repeat(99)], "max_tokens_per_doc": 2});
    assert_eq!(client.post(RERANK, &cut).json(200)["usage"]["total_tokens"], 6);
    let none = client.post(RERANK, &json!({"query": "a", "documents": []})).json(200);
    assert_eq!(none["results"], json!([]));

    for (wrong, param) in [
        (json!({"truncate": false}), "documents[5]"),
        (json!({"truncate": false, "query": queries[1]}), "query"),
        (json!({"query": null}), "query"),
        (json!({"documents": "Fog"}), "documents"),
        (json!({"documents": vec![""; 2049]}), "documents"),
        (json!({"documents": ["Fog", 1]}), "documents[1]"),
        (json!({"documents": [{"image": "a.png"}]}), "documents[0].text"),
        (json!({"top_n": -1}), "top_n"),
        (json!({"truncate_prompt_tokens": 3}), "truncate_prompt_tokens"),
        (json!({"rank_fields": ["title"]}), "rank_fields"),
    ] {
        assert_eq!(client.post(RERANK, &with(&request, wrong)).json(400)["error"]["param"], param);
    }
    client.post(EMBEDDINGS, &json!({"input": "Fog"})).json(400);
    let origin = "origin: http://example.com\r\n";
    let body = request.to_string();
    Answer::read(client.send(&format!("POST {RERANK}"), origin, body.as_bytes())).json(403);
}
