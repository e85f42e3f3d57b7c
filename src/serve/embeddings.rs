//! `/v1/embeddings`, for a graph that turns a text into a vector.

use std::sync::Mutex;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};
use strata_core::Tensor;

use super::error::{Refusal, Result};
use super::fields::{Fields, Input};
use super::lock;
use super::monitor::Monitor;
use crate::Error;
use crate::graph::Function;

const OUTPUT: &str = "embedding";

pub struct Embedder {
    function: Mutex<Function>,
    input: String,
    output: String,
    width: usize,
}

impl Embedder {
    /// Runs the graph, so that the gate has its say before any request.
    pub fn new(function: Function) -> crate::Result<Self> {
        let names: Vec<String> = function.graph().outputs().map(|(name, _)| name.into()).collect();
        let output = names.iter().find(|name| *name == OUTPUT || names.len() == 1).cloned();
        let problem = || Error::Input(format!("of several outputs, one must be \"{OUTPUT}\""));
        let output = output.ok_or_else(problem)?;
        let (input, short) = function.encode("a")?;
        let long = function.encode("a b c d")?.1;
        let mut embedder = Self { function: function.into(), input, output, width: 0 };
        embedder.width = embedder.embed(short)?.len();
        if embedder.embed(long)?.len() != embedder.width {
            let problem = format!("\"{}\" must be one vector for the whole text", embedder.output);
            return Err(Error::Input(problem));
        }
        Ok(embedder)
    }

    pub fn answer(&self, fields: &mut Fields, model: &str, monitor: &Monitor) -> Result<Value> {
        fields.refuse_unless("dimensions", &self.width.into())?;
        let in_base64 = match fields.take::<String>("encoding_format")?.as_deref() {
            None | Some("float") => false,
            Some("base64") => true,
            Some(_) => return Err(fields.invalid("encoding_format", "expected float or base64")),
        };
        let inputs = fields.inputs("input")?;
        let (mut data, mut tokens) = (Vec::new(), 0);
        for (index, input) in inputs.into_iter().enumerate() {
            let ids = match input {
                Input::Text(text) => lock(&self.function).encode(&text)?.1,
                Input::Tokens(ids) => Tensor::from_u32(&[ids.len()], ids)?,
            };
            tokens += ids.spec().elements();
            let vector = self.embed(ids).map_err(|error| {
                monitor.note_failure(&error);
                Refusal::of(&error)
            })?;
            let embedding = if in_base64 {
                let bytes: Vec<u8> = vector.iter().flat_map(|x| x.to_le_bytes()).collect();
                Value::from(BASE64_STANDARD.encode(bytes))
            } else {
                Value::from(vector)
            };
            data.push(json!({"object": "embedding", "index": index, "embedding": embedding}));
        }
        monitor.note_success();
        let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
        Ok(json!({"object": "list", "data": data, "model": model, "usage": usage}))
    }

    fn embed(&self, ids: Tensor) -> crate::Result<Vec<f32>> {
        let position = ids.spec().elements() - 1;
        let vector = lock(&self.function).run(&[(&self.input, ids)])?[&self.output].to_f32();
        let is_finite = vector.iter().all(|x| x.is_finite());
        if is_finite { Ok(vector) } else { Err(Error::NonFinite { position }) }
    }
}
