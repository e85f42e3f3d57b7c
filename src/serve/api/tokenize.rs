//! `/tokenize`, `/detokenize` and `/tokenizer_info`, with the fields of both llama.cpp and vLLM.

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::{Value, json};
use strata_models::{ChatTemplate, Tokenizer};

use crate::serve::api::openai::envelope::{serialized, token_name};
use crate::serve::api::openai::request;
use crate::serve::error::{ApiError, Result};
use crate::serve::generation::generator::Generator;
use crate::serve::request::fields::JsonFields;
use crate::serve::request::limits::{self, MAX_TEXT_BYTES};

/// The response of `/tokenize`. A token is its id, or its id and its piece.
#[derive(Serialize)]
struct Tokenized<T> {
    tokens: Vec<T>,
    count: usize,
    max_model_len: usize,
    token_strs: Option<Vec<String>>,
}

pub fn tokenize(fields: &mut JsonFields, generator: &Generator) -> Result<Response> {
    let tokenizer = tokenizer_of(generator)?;
    let has_pieces = fields.flag("with_pieces")?;
    let has_names = fields.flag("return_token_strs")?;
    let tokens = if fields.peek("messages").is_null() {
        encode_text(fields, generator, tokenizer)?
    } else {
        let conversation = request::conversation(fields, generator)?;
        conversation.check_size()?;
        generator.chat_prompt(conversation.chat, conversation.continues_last_message)?.tokens
    };
    let count = tokens.len();
    let max_model_len = generator.context;
    let name = |&id: &u32| token_name(id, tokenizer.token_bytes(id));
    let token_strs = has_names.then(|| tokens.iter().map(name).collect());
    if !has_pieces {
        return Ok(Json(Tokenized { tokens, count, max_model_len, token_strs }).into_response());
    }
    let with_piece = |id: u32| {
        let bytes = tokenizer.token_bytes(id);
        let piece = str::from_utf8(bytes).map_or_else(|_| json!(bytes), Value::from);
        serialized(&json!({"id": id, "piece": piece}))
    };
    let tokens = tokens.into_iter().map(with_piece).collect();
    Ok(Json(Tokenized { tokens, count, max_model_len, token_strs }).into_response())
}

/// Encodes llama.cpp's `content`, to which nothing is added by default, or vLLM's `prompt`, which
/// gets BOS and the like by default.
fn encode_text(
    fields: &mut JsonFields,
    generator: &Generator,
    tokenizer: &Tokenizer,
) -> Result<Vec<u32>> {
    let key = if fields.peek("prompt").is_null() { "content" } else { "prompt" };
    let text: Option<String> = fields.take(key)?;
    let text = text.ok_or_else(|| fields.invalid(key, "give it, `prompt` or `messages`"))?;
    limits::check_text(key, text.len())?;
    let adds_special = fields.take::<bool>("add_special")?.or(fields.take("add_special_tokens")?);
    let reads_special = fields.take("parse_special")?.unwrap_or(true);
    let tokens = tokenizer.encode_piece(&text, reads_special);
    let tokens = tokens.map_err(|error| generator.encoding_error(key, error))?;
    if !adds_special.unwrap_or(key == "prompt") {
        return Ok(tokens);
    }
    let [before, after] = tokenizer.surrounding_tokens()?;
    Ok([before, tokens, after].concat())
}

pub fn detokenize(fields: &mut JsonFields, generator: &Generator) -> Result<Response> {
    let tokenizer = tokenizer_of(generator)?;
    let tokens: Vec<u32> = fields.require("tokens")?;
    let vocabulary = tokenizer.vocab_size();
    if let Some(id) = tokens.iter().find(|&&id| id as usize >= vocabulary) {
        return Err(fields.invalid("tokens", format!("token ids are below {vocabulary}, not {id}")));
    }
    let pieces = Vec::from_iter(tokens.iter().map(|&id| tokenizer.token_bytes(id)));
    let len = pieces.iter().map(|piece| piece.len()).sum();
    limits::check("tokens", len, MAX_TEXT_BYTES, "bytes of text")?;
    let bytes = pieces.concat();
    let text = String::from_utf8_lossy(&bytes);
    Ok(Json(json!({"content": text, "prompt": text})).into_response())
}

/// Returns what lm-eval needs to use this server as its tokenizer.
pub fn tokenizer_info(_: &mut JsonFields, generator: &Generator) -> Result<Response> {
    tokenizer_of(generator)?;
    let mut info = json!(generator.checkpoint.named_tokens());
    info["chat_template"] = json!(generator.checkpoint.chat_template().map(ChatTemplate::source));
    Ok(Json(info).into_response())
}

fn tokenizer_of(generator: &Generator) -> Result<&Tokenizer> {
    generator.tokenizer.as_ref().ok_or_else(|| ApiError::invalid("model", "it has no tokenizer"))
}
