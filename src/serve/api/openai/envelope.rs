//! The request fields and the response wrapper that chat and completions share.

use axum::Json;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use strata_engine::Logprobs;
use strata_models::Tokenizer;

use crate::serve::error::Result;
use crate::serve::generation::generator::{GenerationParams, Generator};
use crate::serve::generation::reader::{FinishReason, ReplyDelta};
use crate::serve::generation::replies::TokenUsage;
use crate::serve::ids::{new_id, unix_time};
use crate::serve::request::fields::JsonFields;
use crate::serve::request::limits::{MAX_CHOICES_PER_PROMPT, MAX_TOP_LOGPROBS};

/// Refuses a field that OpenAI, llama.cpp or vLLM would act on and we cannot, unless it has its
/// neutral value, such as `mirostat: 0`.
pub fn refuse_unsupported(fields: &mut JsonFields) -> Result<()> {
    let neutral = json!({
        "modalities": ["text"], "verbosity": "medium", "skip_special_tokens": true,
        "include_stop_str_in_output": false, "use_beam_search": false, "length_penalty": 1,
        "tfs_z": 1, "top_a": 0, "mirostat": 0, "n_probs": 0, "add_special_tokens": true,
    });
    for (key, neutral) in neutral.as_object().into_iter().flatten() {
        fields.refuse_unless(key, neutral)?;
    }
    let others = "audio functions function_call web_search_options suffix json_schema \
        guided_json guided_regex guided_choice guided_grammar structured_outputs bad_words \
        allowed_token_ids truncate_prompt_tokens prompt_logprobs chat_template documents lora";
    others.split(' ').try_for_each(|key| fields.refuse_unless(key, &Value::Null))
}

/// JSON that is already written. Log-probabilities take ten times the memory as a `Value`.
pub type Serialized = Box<RawValue>;

pub fn serialized(value: &impl Serialize) -> Serialized {
    to_raw_value(value).expect("every key is a string")
}

/// One reply, or in a stream what has been added to it.
#[derive(Serialize)]
pub struct ResponseChoice {
    #[serde(flatten)]
    fields: Value,
    logprobs: Option<Serialized>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<Serialized>,
}

/// A response, or one chunk of a stream.
#[derive(Serialize)]
struct ResponseBody<'a> {
    id: &'a str,
    object: &'a str,
    created: u64,
    model: &'a str,
    choices: Vec<ResponseChoice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<Serialized>,
}

/// What goes around the choices of a response, or of each chunk.
pub struct Envelope {
    id: String,
    created: u64,
    model: String,
    streams_usage: bool,
    pub returns_token_ids: bool,
    /// How many alternatives the field `prompt_logprobs` has for each token, if it is wanted.
    prompt_logprobs: Option<usize>,
    tokenizer: Option<Tokenizer>,
}

impl Envelope {
    /// Reads the fields that chat and completions share.
    pub fn read(
        fields: &mut JsonFields,
        generator: &Generator,
        id_prefix: &str,
        model: String,
    ) -> Result<(GenerationParams, Self)> {
        let prompt_logprobs = fields.integer("prompt_logprobs", 0..=MAX_TOP_LOGPROBS)?;
        refuse_unsupported(fields)?;
        let mut params = generator.read_params(fields, "stop")?;
        params.prompt_logprobs = prompt_logprobs.map(|count| count as usize);
        if params.streams && prompt_logprobs.is_some() {
            return Err(fields.invalid("prompt_logprobs", "it cannot go with `stream`"));
        }
        params.choices_per_prompt =
            fields.integer("n", 1..=MAX_CHOICES_PER_PROMPT)?.unwrap_or(1) as usize;
        generator.check_replies("n", params.choices_per_prompt)?;
        fields.refuse_unless("best_of", &params.choices_per_prompt.into())?;
        let envelope = Self {
            id: new_id(id_prefix),
            created: unix_time(),
            model,
            streams_usage: fields.object("stream_options")?.flag("include_usage")?,
            returns_token_ids: fields.flag("return_token_ids")?,
            prompt_logprobs: params.prompt_logprobs,
            tokenizer: generator.checkpoint.tokenizer().cloned(),
        };
        Ok((params, envelope))
    }

    fn body<'a>(
        &'a self,
        object: &'a str,
        choices: Vec<ResponseChoice>,
        usage: Option<TokenUsage>,
    ) -> ResponseBody<'a> {
        let usage = usage.map(|TokenUsage { prompt, reused, generated }| {
            json!({
                "prompt_tokens": prompt,
                "completion_tokens": generated,
                "total_tokens": prompt + generated,
                "prompt_tokens_details": {"cached_tokens": reused},
            })
        });
        ResponseBody {
            id: &self.id,
            object,
            created: self.created,
            model: &self.model,
            choices,
            usage,
            prompt_logprobs: None,
        }
    }

    pub fn response(
        &self,
        object: &str,
        choices: Vec<ResponseChoice>,
        usage: TokenUsage,
    ) -> Response {
        Json(self.body(object, choices, Some(usage))).into_response()
    }

    /// Returns a response whose choices share one prompt, so that its scores go beside them.
    pub fn response_to_one_prompt(
        &self,
        object: &str,
        mut choices: Vec<ResponseChoice>,
        usage: TokenUsage,
    ) -> Response {
        let mut prompt_logprobs = None;
        choices.iter_mut().for_each(|choice| prompt_logprobs = choice.prompt_logprobs.take());
        Json(ResponseBody { prompt_logprobs, ..self.body(object, choices, Some(usage)) })
            .into_response()
    }

    pub fn chunk(&self, object: &str, choice: ResponseChoice) -> Event {
        Event::default().data(serialized(&self.body(object, vec![choice], None)).get())
    }

    pub fn last_events(&self, object: &str, usage: TokenUsage) -> Vec<Event> {
        let usage = self.streams_usage.then(|| serialized(&self.body(object, vec![], Some(usage))));
        let data = usage.iter().map(|usage| usage.get()).chain(["[DONE]"]);
        data.map(|data| Event::default().data(data)).collect()
    }

    /// Returns a choice with `content` under `key`.
    pub fn choice(
        &self,
        delta: &ReplyDelta,
        key: &str,
        content: Value,
        logprobs: Option<Serialized>,
    ) -> ResponseChoice {
        let reason = delta.end.as_ref().map(|end| match end {
            FinishReason::StopToken | FinishReason::StopString(_) => "stop",
            FinishReason::Calls => "tool_calls",
            FinishReason::Length => "length",
        });
        let mut fields = json!({"index": delta.index});
        fields[key] = content;
        fields["finish_reason"] = json!(reason);
        if let Some(found) = delta.found_loop {
            fields["loop"] = json!({"position": found.position, "period": found.period});
        }
        ResponseChoice {
            fields,
            logprobs,
            token_ids: self.returns_token_ids.then(|| delta.tokens.clone()),
            prompt_logprobs: self.prompt_logprobs.map(|count| self.scored_prompt(delta, count)),
        }
    }

    /// Writes the prompt's scores as vLLM does: for each token, an object with itself and `count`
    /// alternatives under their ids.
    fn scored_prompt(&self, delta: &ReplyDelta, count: usize) -> Serialized {
        let entry = |(rank, (id, logprob)): (usize, (u32, f32))| {
            (
                id.to_string(),
                json!({"logprob": logprob, "rank": rank, "decoded_token": self.name(id)}),
            )
        };
        let position = |id: u32, logprobs: &Logprobs| {
            let top = (1..).zip(logprobs.top.iter().copied()).take(count);
            let listed = [(logprobs.rank, (id, logprobs.chosen))].into_iter().chain(top);
            serialized(&listed.map(entry).collect::<Value>())
        };
        let positions = delta
            .prompt_logprobs
            .iter()
            .map(|(id, logprobs)| Some(position(*id, logprobs.as_ref()?)));
        serialized(&Vec::from_iter(positions))
    }

    pub fn bytes(&self, id: u32) -> &[u8] {
        self.tokenizer.as_ref().map_or(&[], |tokenizer| tokenizer.token_bytes(id))
    }

    pub fn name(&self, id: u32) -> String {
        token_name(id, self.bytes(id))
    }
}

/// Returns a token's text, or for a part of a character its bytes, as OpenAI writes them.
pub fn token_name(id: u32, bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok("") => format!("token_id:{id}"),
        Ok(text) => text.into(),
        Err(_) => {
            let escaped = bytes.iter().map(|byte| format!("\\x{byte:02x}"));
            format!("bytes:{}", escaped.collect::<String>())
        }
    }
}
