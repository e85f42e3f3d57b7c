//! llama.cpp's own routes, `/completion` and `/infill`, which editors and story writers use.

use axum::Json;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::{Value, json};
use strata_models::{FimFile, ReplyPart, Tokenizer};

use crate::Timings;
use crate::serve::api::endpoint::Endpoint;
use crate::serve::api::openai::envelope::{Serialized, refuse_unsupported, serialized};
use crate::serve::error::Result;
use crate::serve::generation::generator::{GenerationParams, Generator};
use crate::serve::generation::line_limits::LineLimits;
use crate::serve::generation::reader::{FinishReason, ReplyDelta};
use crate::serve::generation::replies::TokenUsage;
use crate::serve::request::fields::JsonFields;
use crate::serve::request::limits::{MAX_INPUTS, MAX_RESPONSE_FIELDS, MAX_TOP_LOGPROBS};

pub type Completion = NativeCompletion<false>;
pub type Infill = NativeCompletion<true>;

/// Either endpoint, with the state of one response. They differ only in their prompts.
pub struct NativeCompletion<const IS_INFILL: bool> {
    model: String,
    tokenizer: Option<Tokenizer>,
    /// For each reply, the tokens of its prompt.
    evaluated: Vec<usize>,
    /// For each reply, the tokens generated so far.
    predicted: Vec<usize>,
    is_truncated: bool,
    returns_tokens: bool,
    /// The paths of the fields that a finished reply has, such as `timings/prompt_n`. With none,
    /// it has them all.
    response_fields: Vec<String>,
}

/// One reply, or in a stream what has been added to it.
#[derive(Serialize)]
struct NativeReply {
    #[serde(flatten)]
    fields: Value,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    completion_probabilities: Vec<Serialized>,
}

impl<const IS_INFILL: bool> Endpoint for NativeCompletion<IS_INFILL> {
    fn read(
        fields: &mut JsonFields,
        generator: &Generator,
        model: String,
    ) -> Result<(GenerationParams, Self)> {
        let alternatives = fields.integer("n_probs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0) as usize;
        if fields.flag("post_sampling_probs")? && alternatives > 0 {
            let problem = "probabilities are those before sampling; leave it out";
            return Err(fields.invalid("post_sampling_probs", problem));
        }
        refuse_unsupported(fields)?;
        ["n", "n_cmpl"].iter().try_for_each(|key| fields.refuse_unless(key, &1.into()))?;
        let mut params = generator.read_params(fields, "stop")?;
        params.logprobs = (alternatives > 0).then_some(alternatives);
        params.line_limits = LineLimits::read(fields)?;
        let mut is_truncated = false;
        if IS_INFILL {
            is_truncated = add_infill_prompt(fields, generator, &mut params)?;
        } else {
            let prompts = fields.inputs("prompt")?;
            generator.check_replies("prompt", prompts.len())?;
            prompts
                .into_iter()
                .try_for_each(|prompt| generator.add_raw_prompt(&mut params, prompt))?;
        }
        let returns_tokens = fields.flag("return_tokens")? || params.streams;
        generator.limit_response(&mut params, returns_tokens)?;
        fields.check_len("response_fields", MAX_RESPONSE_FIELDS)?;
        let endpoint = Self {
            model,
            tokenizer: generator.tokenizer.clone(),
            evaluated: params.prompts.iter().map(Vec::len).collect(),
            predicted: vec![0; params.replies()],
            is_truncated,
            returns_tokens,
            response_fields: fields.take("response_fields")?.unwrap_or_default(),
        };
        Ok((params, endpoint))
    }

    fn response(mut self, replies: Vec<ReplyDelta>, _: TokenUsage) -> Response {
        match &Vec::from_iter(replies.iter().map(|reply| self.reply(reply)))[..] {
            [only] => Json(only).into_response(),
            several => Json(several).into_response(),
        }
    }

    fn first_events(&mut self, _: TokenUsage) -> Vec<Event> {
        Vec::new()
    }

    fn delta_events(&mut self, delta: ReplyDelta) -> Vec<Event> {
        vec![Event::default().data(serialized(&self.reply(&delta)).get())]
    }

    fn last_events(&mut self, _: TokenUsage) -> Vec<Event> {
        Vec::new()
    }
}

/// Reads the texts around the gap, and other files. Returns whether they had to be cut to fit.
fn add_infill_prompt(
    fields: &mut JsonFields,
    generator: &Generator,
    params: &mut GenerationParams,
) -> Result<bool> {
    let mut prefix: String = fields.require("input_prefix")?;
    // This is the start of the line that the cursor is on.
    prefix += &fields.take::<String>("prompt")?.unwrap_or_default();
    let suffix: String = fields.require("input_suffix")?;
    let file = |mut file: JsonFields| {
        let name = file.take("filename")?.unwrap_or_else(|| "tmp".into());
        Ok(FimFile { name, text: file.require("text")? })
    };
    fields.check_len("input_extra", MAX_INPUTS)?;
    let files = fields.objects("input_extra")?.into_iter().map(file).collect::<Result<Vec<_>>>()?;
    generator.add_infill_prompt(params, &prefix, &suffix, &files)
}

impl<const IS_INFILL: bool> NativeCompletion<IS_INFILL> {
    fn reply(&mut self, delta: &ReplyDelta) -> NativeReply {
        self.predicted[delta.index] += delta.tokens.len();
        let predicted = self.predicted[delta.index];
        let evaluated = self.evaluated[delta.index];
        let texts = delta.parts.iter().filter_map(|part| match part {
            ReplyPart::Text(text) => Some(text.as_str()),
            _ => None,
        });
        let content: String = texts.collect();
        let tokens = if self.returns_tokens { &delta.tokens[..] } else { &[] };
        let mut fields = json!({
            "index": delta.index,
            "content": content,
            "tokens": tokens,
            "stop": delta.end.is_some(),
            "tokens_predicted": predicted,
            "tokens_evaluated": evaluated,
        });
        let mut completion_probabilities = self.probabilities(delta);
        let Some(end) = &delta.end else { return NativeReply { fields, completion_probabilities } };

        let (stop_type, stopping_word) = match end {
            FinishReason::StopString(word) => ("word", word.as_str()),
            FinishReason::Length => ("limit", ""),
            _ => ("eos", ""),
        };
        fields["model"] = self.model.as_str().into();
        fields["stop_type"] = stop_type.into();
        fields["stopping_word"] = stopping_word.into();
        fields["truncated"] = self.is_truncated.into();
        // The last token is sampled, but never run.
        fields["tokens_cached"] = (evaluated + predicted.saturating_sub(1)).into();
        fields["timings"] = timings(&delta.timings, predicted);
        if !self.response_fields.is_empty() {
            let field =
                |path: &String| Some((path.clone(), fields.pointer(&format!("/{path}"))?.clone()));
            fields = self.response_fields.iter().filter_map(field).collect();
            if !self.response_fields.iter().any(|path| path == "completion_probabilities") {
                completion_probabilities.clear();
            }
        }
        NativeReply { fields, completion_probabilities }
    }

    fn probabilities(&self, delta: &ReplyDelta) -> Vec<Serialized> {
        let entry = |(id, logprob): (u32, f32)| {
            let bytes =
                self.tokenizer.as_ref().map_or(&[][..], |tokenizer| tokenizer.token_bytes(id));
            let token = String::from_utf8_lossy(bytes);
            json!({"id": id, "token": token, "bytes": bytes, "logprob": logprob})
        };
        let entries = delta.logprobs.iter().map(|(id, logprobs)| {
            let mut chosen = entry((*id, logprobs.chosen));
            chosen["top_logprobs"] = logprobs.top.iter().copied().map(entry).collect();
            serialized(&chosen)
        });
        entries.collect()
    }
}

fn timings(timings: &Timings, predicted: usize) -> Value {
    let prompt_ms = 1e3 * timings.prefill.as_secs_f64();
    let predicted_ms = 1e3 * timings.decode.as_secs_f64();
    json!({
        "cache_n": timings.reused_tokens,
        "prompt_n": timings.prefill_tokens,
        "prompt_ms": prompt_ms,
        "prompt_per_token_ms": prompt_ms / timings.prefill_tokens.max(1) as f64,
        "prompt_per_second": timings.prefill_rate(),
        "predicted_n": predicted,
        "predicted_ms": predicted_ms,
        "predicted_per_token_ms": predicted_ms / timings.decode_tokens.max(1) as f64,
        "predicted_per_second": timings.decode_rate(),
    })
}
