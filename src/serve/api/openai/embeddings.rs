//! `/v1/embeddings`, for an encoder or a graph that turns a text into a vector.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};
use strata_core::Tensor;
use strata_models::PromptInput;

use crate::graph::Function;
use crate::serve::encoder::SharedEncoder;
use crate::serve::error::{ApiError, Result, public_message};
use crate::serve::monitor::Monitor;
use crate::serve::request::fields::{JsonFields, TextOrTokens};
use crate::serve::request::limits::MAX_EMBEDDING_TOKENS;
use crate::serve::request::truncation::Truncation;
use crate::{Cancel, Encoder, Error, ErrorKind};

const OUTPUT: &str = "embedding";

/// A model that generates no text: an embedding model, or a cross-encoder.
pub struct Embedder {
    runner: Runner,
    input: PromptInput,
    /// The length of a vector. A cross-encoder has none.
    dimensions: Option<usize>,
}

/// Where the model's graph comes from.
enum Runner {
    Written(Box<WrittenGraph>),
    BuiltIn(Box<SharedEncoder>),
}

/// A graph from a model.toml, with the names of its input and output. It runs one input at a time.
struct WrittenGraph {
    function: Mutex<Function>,
    input: String,
    output: String,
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
        let graph = WrittenGraph { function: function.into(), input: input.name().into(), output };
        let dimensions = graph.embed(input.encode("a")?)?.len();
        if graph.embed(input.encode("a b c d")?)?.len() != dimensions {
            let problem = format!("\"{}\" must be one vector for the whole text", graph.output);
            return Err(Error::Input(problem));
        }
        Ok(Self { runner: Runner::Written(graph.into()), input, dimensions: Some(dimensions) })
    }

    pub fn of_encoder(encoder: Encoder) -> crate::Result<Self> {
        let encoder = SharedEncoder::new(encoder)?;
        let input = encoder.pipeline.prompt();
        let dimensions = encoder.pipeline.dimensions();
        Ok(Self { runner: Runner::BuiltIn(encoder.into()), input, dimensions })
    }

    /// Returns the model if it scores pairs of texts.
    pub fn cross_encoder(&self) -> Option<&SharedEncoder> {
        match &self.runner {
            Runner::BuiltIn(encoder) if self.dimensions.is_none() => Some(encoder.as_ref()),
            _ => None,
        }
    }

    /// Checks every input before it runs any, and stops between batches once `cancel` is set.
    pub fn answer(
        &self,
        fields: &mut JsonFields,
        model: String,
        monitor: &Monitor,
        cancel: &Cancel,
    ) -> Result<EmbeddingsResponse> {
        let advice = "a cross-encoder gives no embeddings; use /v1/rerank";
        let dimensions = self.dimensions.ok_or_else(|| ApiError::invalid("model", advice))?;
        fields.refuse_unless("dimensions", &dimensions.into())?;
        let in_base64 = match fields.take::<String>("encoding_format")?.as_deref() {
            None | Some("float") => false,
            Some("base64") => true,
            Some(_) => return Err(fields.invalid("encoding_format", "expected float or base64")),
        };
        let inputs = self.inputs(fields, cancel)?;
        let tokens = inputs.iter().map(Vec::len).sum::<usize>();
        let vectors = match &self.runner {
            Runner::Written(graph) => graph.run(inputs, monitor, cancel)?,
            Runner::BuiltIn(encoder) => {
                let single = |(index, ids)| encoder.pipeline.single(ids).map_err(in_input(index));
                let inputs = inputs.into_iter().enumerate().map(single);
                encoder.run(&inputs.collect::<Result<Vec<_>, _>>()?, monitor, cancel)?
            }
        };
        monitor.record_success();
        let object = |(index, vector): (usize, Vec<f32>)| {
            let embedding = if in_base64 {
                let bytes: Vec<u8> = vector.iter().flat_map(|x| x.to_le_bytes()).collect();
                EncodedVector::Base64(BASE64_STANDARD.encode(bytes))
            } else {
                EncodedVector::Float(vector)
            };
            EmbeddingObject { object: "embedding", index, embedding }
        };
        let data = vectors.into_iter().enumerate().map(object).collect();
        let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
        Ok(EmbeddingsResponse { object: "list", data, model, usage })
    }

    /// Returns the token ids of each input.
    fn inputs(&self, fields: &mut JsonFields, cancel: &Cancel) -> Result<Vec<Vec<u32>>> {
        let max_tokens = self.input.max_tokens().unwrap_or(MAX_EMBEDDING_TOKENS);
        let truncation = Truncation::read(fields, max_tokens)?;
        let ids = |(index, input): (usize, TextOrTokens)| -> Result<Vec<u32>> {
            ApiError::if_cancelled(cancel)?;
            let (mut ids, bytes) = match input {
                TextOrTokens::Text(text) => {
                    let start = truncation.start(&text);
                    let ids = self.input.encode_start(start, truncation.limit);
                    (ids.map_err(in_input(index))?, text.len())
                }
                TextOrTokens::Tokens(ids) => (ids, 0),
            };
            truncation.check(format_args!("input[{index}]"), ids.len(), bytes)?;
            self.input.truncate(&mut ids, truncation.limit)?;
            Ok(ids)
        };
        fields.inputs("input")?.into_iter().enumerate().map(ids).collect()
    }
}

impl WrittenGraph {
    fn run(
        &self,
        inputs: Vec<Vec<u32>>,
        monitor: &Monitor,
        cancel: &Cancel,
    ) -> Result<Vec<Vec<f32>>> {
        let mut vectors = Vec::new();
        for (index, ids) in inputs.into_iter().enumerate() {
            ApiError::if_cancelled(cancel)?;
            let vector = self.embed(Tensor::from_u32(&[ids.len()], ids)?);
            let vector = vector.inspect_err(|error| monitor.record_failure(error));
            vectors.push(vector.map_err(in_input(index))?);
            monitor.record_embedding();
        }
        Ok(vectors)
    }

    fn embed(&self, ids: Tensor) -> crate::Result<Vec<f32>> {
        let position = ids.spec().elements() - 1;
        let vector = self.function.lock().run(&[(&self.input, ids)])?[&self.output].to_f32();
        let is_finite = vector.iter().all(|x| x.is_finite());
        if is_finite { Ok(vector) } else { Err(Error::NonFinite { position }) }
    }
}

/// Returns a function that converts an error, and names the input at `index` if that is at fault.
fn in_input<E: Into<Error>>(index: usize) -> impl FnOnce(E) -> ApiError {
    move |error| {
        let problem = match error.into() {
            Error::Model(strata_models::Error::Invalid { problem, .. }) => problem,
            error if error.kind() == ErrorKind::Input => public_message(&error),
            error => return error.into(),
        };
        ApiError::invalid(format!("input[{index}]"), problem)
    }
}
