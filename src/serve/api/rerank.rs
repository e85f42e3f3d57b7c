//! `/v1/rerank`, in the shape that Jina's and Cohere's APIs share.

use serde_json::{Value, json};
use strata_models::{EncoderInput, EncoderPipeline};

use crate::Cancel;
use crate::serve::encoder::SharedEncoder;
use crate::serve::error::{ApiError, Result};
use crate::serve::ids::new_id;
use crate::serve::monitor::Monitor;
use crate::serve::request::fields::JsonFields;
use crate::serve::request::limits::{self, MAX_INPUTS};
use crate::serve::request::truncation::Truncation;

/// Scores each document for the query, and lists them best first. It checks every document before
/// it runs any.
pub fn answer(
    encoder: &SharedEncoder,
    fields: &mut JsonFields,
    model: String,
    monitor: &Monitor,
    cancel: &Cancel,
) -> Result<Value> {
    fields.refuse_unless("rank_fields", &json!(["text"]))?;
    fields.refuse_unless("max_chunks_per_doc", &json!(1))?;
    // vLLM's clients send 0 for all.
    let top_n = fields.integer("top_n", 0..=i32::MAX)?.filter(|&count| count > 0);
    let returns_documents = fields.take("return_documents")?.unwrap_or(true);
    let query: String = fields.require("query")?;
    let documents = documents(fields)?;
    let inputs = inputs(&encoder.pipeline, fields, &query, &documents, cancel)?;

    let scores = encoder.run(&inputs, monitor, cancel)?.concat();
    monitor.record_success();
    let mut order = Vec::from_iter(0..scores.len());
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    order.truncate(top_n.map_or(usize::MAX, |count| count as usize));
    let result = |index: usize| {
        let mut result = json!({"index": index, "relevance_score": scores[index]});
        if returns_documents {
            result["document"] = json!({"text": documents[index]});
        }
        result
    };
    let tokens: usize = inputs.iter().map(|input| input.ids().len()).sum();
    Ok(json!({
        "id": new_id("rerank-"),
        "object": "list",
        "model": model,
        "results": Vec::from_iter(order.into_iter().map(result)),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }))
}

/// Takes the documents, each of which is a text or an object with a `text`.
fn documents(fields: &mut JsonFields) -> Result<Vec<String>> {
    fields.check_len("documents", MAX_INPUTS)?;
    let items: Vec<Value> = fields.require("documents")?;
    let text = |(index, item): (usize, Value)| {
        let path = format!("documents[{index}]");
        match item {
            Value::String(text) => Ok(text),
            Value::Object(_) => JsonFields::at(path, item)?.require("text"),
            _ => Err(ApiError::invalid(path, "expected a text, or an object with a `text`")),
        }
    };
    let documents = items.into_iter().enumerate().map(text).collect::<Result<Vec<String>>>()?;
    limits::check_text("documents", documents.iter().map(String::len).sum())?;
    Ok(documents)
}

/// Returns the pair of the query and each document.
fn inputs(
    pipeline: &EncoderPipeline,
    fields: &mut JsonFields,
    query: &str,
    documents: &[String],
    cancel: &Cancel,
) -> Result<Vec<EncoderInput>> {
    let mut truncation = Truncation::read(fields, pipeline.max_tokens())?;
    // Cohere's field. A request that has it expects long documents to be cut.
    let per_document = fields.integer("max_tokens_per_doc", 0..=i32::MAX)?.filter(|&len| len > 0);
    truncation.truncates |= per_document.is_some();
    let overhead = pipeline.pair_overhead()?;
    let least = overhead + 2;
    if truncation.limit < least {
        let problem = format!("a pair needs at least {least} tokens, not {}", truncation.limit);
        return Err(fields.invalid("truncate_prompt_tokens", problem));
    }
    let query_ids = pipeline.encode_part(truncation.start(query))?;
    truncation.check("query", overhead + query_ids.len(), query.len())?;
    let pair = |(index, text): (usize, &String)| -> Result<EncoderInput> {
        ApiError::if_cancelled(cancel)?;
        let mut ids = pipeline.encode_part(truncation.start(text))?;
        ids.truncate(per_document.map_or(usize::MAX, |len| len as usize));
        let tokens = overhead + query_ids.len() + ids.len();
        truncation.check(format_args!("documents[{index}]"), tokens, text.len())?;
        Ok(pipeline.pair(&query_ids, &ids, truncation.limit)?)
    };
    documents.iter().enumerate().map(pair).collect()
}
