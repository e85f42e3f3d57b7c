//! `/v1/embeddings`, for a graph that turns a text into a vector.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};
use strata_core::Tensor;
use strata_models::PromptInput;

use crate::graph::Function;
use crate::serve::error::{ApiError, Result};
use crate::serve::monitor::Monitor;
use crate::serve::request::fields::{JsonFields, TextOrTokens};
use crate::serve::request::limits::{MAX_EMBEDDING_TOKENS, max_embedding_bytes};
use crate::{Cancel, Error};

const OUTPUT: &str = "embedding";

/// An embedding model, which runs one input at a time.
pub struct Embedder {
    function: Mutex<Function>,
    input: PromptInput,
    output: String,
    dimensions: usize,
}

/// The body of a response. It is not a `Value`, in which each number would take 72 bytes.
#[derive(Serialize)]
pub struct EmbeddingsResponse {
    object: &'static str,
    data: Vec<EmbeddingObject>,
    model: String,
    usage: Value,
}

/// The vector of one input, as an entry of the response's `data`.
#[derive(Serialize)]
struct EmbeddingObject {
    object: &'static str,
    index: usize,
    embedding: EncodedVector,
}

/// A vector in the `encoding_format` that the request has asked for.
#[derive(Serialize)]
#[serde(untagged)]
enum EncodedVector {
    Float(Vec<f32>),
    Base64(String),
}

impl Embedder {
    /// Runs the graph, so that the gate has checked it before any request.
    pub fn new(function: Function) -> crate::Result<Self> {
        let names: Vec<String> = function.graph().outputs().map(|(name, _)| name.into()).collect();
        let output = names.iter().find(|name| *name == OUTPUT || names.len() == 1).cloned();
        let problem = || Error::Input(format!("of several outputs, one must be \"{OUTPUT}\""));
        let output = output.ok_or_else(problem)?;
        let input = function.prompt_input()?.clone();
        let short = input.encode("a")?;
        let long = input.encode("a b c d")?;
        let mut embedder = Self { function: function.into(), input, output, dimensions: 0 };
        embedder.dimensions = embedder.embed(short)?.len();
        if embedder.embed(long)?.len() != embedder.dimensions {
            let problem = format!("\"{}\" must be one vector for the whole text", embedder.output);
            return Err(Error::Input(problem));
        }
        Ok(embedder)
    }

    /// Checks every input before it runs any, and stops between inputs once `cancel` is set.
    pub fn answer(
        &self,
        fields: &mut JsonFields,
        model: String,
        monitor: &Monitor,
        cancel: &Cancel,
    ) -> Result<EmbeddingsResponse> {
        fields.refuse_unless("dimensions", &self.dimensions.into())?;
        let in_base64 = match fields.take::<String>("encoding_format")?.as_deref() {
            None | Some("float") => false,
            Some("base64") => true,
            Some(_) => return Err(fields.invalid("encoding_format", "expected float or base64")),
        };
        let inputs = self.inputs(fields, cancel)?;
        let mut data = Vec::new();
        let tokens = inputs.iter().map(Vec::len).sum::<usize>();
        for (index, ids) in inputs.into_iter().enumerate() {
            ApiError::if_cancelled(cancel)?;
            let vector = self.embed(Tensor::from_u32(&[ids.len()], ids)?).map_err(|error| {
                monitor.record_failure(&error);
                ApiError::from_engine(&error)
            })?;
            monitor.record_embedding();
            let embedding = if in_base64 {
                let bytes: Vec<u8> = vector.iter().flat_map(|x| x.to_le_bytes()).collect();
                EncodedVector::Base64(BASE64_STANDARD.encode(bytes))
            } else {
                EncodedVector::Float(vector)
            };
            data.push(EmbeddingObject { object: "embedding", index, embedding });
        }
        monitor.record_success();
        let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
        Ok(EmbeddingsResponse { object: "list", data, model, usage })
    }

    /// Returns the token ids of each input. One that is too long is cut only if the request says
    /// so, with Ollama's field or vLLM's, because its client would not learn of the cut.
    fn inputs(&self, fields: &mut JsonFields, cancel: &Cancel) -> Result<Vec<Vec<u32>>> {
        let limit = self.input.max_tokens().unwrap_or(MAX_EMBEDDING_TOKENS);
        let max_bytes = max_embedding_bytes(limit);
        let key = "truncate_prompt_tokens";
        let highest = limit.try_into().unwrap_or(i32::MAX);
        let (truncates, limit) =
            match (fields.flag("truncate")?, fields.integer(key, -1..=highest)?) {
                (_, Some(0)) => return Err(fields.invalid(key, "must be at least 1, or -1")),
                (_, Some(kept)) => (true, kept.try_into().unwrap_or(limit)),
                (truncates, None) => (truncates, limit),
            };
        let ids = |(index, input)| {
            ApiError::if_cancelled(cancel)?;
            let (mut ids, bytes) = match input {
                TextOrTokens::Text(text) => {
                    let start = &text[..text.floor_char_boundary(max_bytes)];
                    (self.input.encode_start(start, limit)?, text.len())
                }
                TextOrTokens::Tokens(ids) => (ids, 0),
            };
            let excess = if ids.len() > limit {
                Some(format!(
                    "at least {} tokens, and this model's maximum context length is {limit} tokens",
                    ids.len()
                ))
            } else {
                (bytes > max_bytes).then(|| format!("{bytes} bytes, and the limit is {max_bytes}"))
            };
            if let Some(excess) = excess.filter(|_| !truncates) {
                let problem = format!(
                    "it has {excess}; split it, or set `truncate` to true to have its end left out"
                );
                let error = ApiError::invalid(format!("input[{index}]"), problem);
                return Err(error.with_code("context_length_exceeded"));
            }
            self.input.truncate(&mut ids, limit)?;
            Ok(ids)
        };
        fields.inputs("input")?.into_iter().enumerate().map(ids).collect()
    }

    fn embed(&self, ids: Tensor) -> crate::Result<Vec<f32>> {
        let position = ids.spec().elements() - 1;
        let vector = self.function.lock().run(&[(self.input.name(), ids)])?[&self.output].to_f32();
        let is_finite = vector.iter().all(|x| x.is_finite());
        if is_finite { Ok(vector) } else { Err(Error::NonFinite { position }) }
    }
}
