//! What OpenAI's two routes that generate share.

use axum::response::sse::Event;
use serde_json::{Value, json};
use strata_models::Tokenizer;

use super::error::Result;
use super::fields::Fields;
use super::job::{Generator, Job};
use super::replies::{Delta, End, Usage};
use super::{new_id, unix_time};

const MAX_COPIES: i32 = 128;
pub const MAX_LOGPROBS: i32 = 20;

/// Refuses what OpenAI, llama.cpp or vLLM would act on and we cannot. Beside each field is the
/// value that asks for nothing, if it has one.
pub fn refuse_unsupported(fields: &mut Fields) -> Result<()> {
    // In llama.cpp, 0 turns it off too.
    if fields.peek("top_n_sigma").as_f64() == Some(0.0) {
        fields.value("top_n_sigma");
    }
    let neutral = json!({
        "modalities": ["text"], "verbosity": "medium", "skip_special_tokens": true,
        "include_stop_str_in_output": false, "use_beam_search": false, "length_penalty": 1,
        "typical_p": 1, "tfs_z": 1, "top_a": 0, "top_n_sigma": -1, "mirostat": 0,
        "dry_multiplier": 0, "xtc_probability": 0, "dynatemp_range": 0, "n_probs": 0,
        "repeat_last_n": -1, "add_special_tokens": true,
    });
    for (key, neutral) in neutral.as_object().into_iter().flatten() {
        fields.refuse_unless(key, neutral)?;
    }
    let others = "audio functions function_call web_search_options suffix grammar json_schema \
        guided_json guided_regex guided_choice guided_grammar structured_outputs bad_words \
        allowed_token_ids truncate_prompt_tokens prompt_logprobs chat_template documents lora";
    others.split(' ').try_for_each(|key| fields.refuse_unless(key, &Value::Null))
}

/// What goes around the choices of a response, or of each chunk.
pub struct Envelope {
    id: String,
    created: u64,
    model: String,
    streams_usage: bool,
    pub gives_ids: bool,
    tokenizer: Option<Tokenizer>,
}

impl Envelope {
    pub fn read(
        fields: &mut Fields,
        generator: &Generator,
        id_prefix: &str,
        model: String,
    ) -> Result<(Job, Self)> {
        refuse_unsupported(fields)?;
        let mut job = generator.job(fields, "stop")?;
        job.copies = fields.integer("n", 1..=MAX_COPIES)?.unwrap_or(1) as usize;
        fields.refuse_unless("best_of", &job.copies.into())?;
        let envelope = Self {
            id: new_id(id_prefix),
            created: unix_time(),
            model,
            streams_usage: fields.object("stream_options")?.flag("include_usage")?,
            gives_ids: fields.flag("return_token_ids")?,
            tokenizer: generator.checkpoint.tokenizer().cloned(),
        };
        Ok((job, envelope))
    }

    pub fn wrap(&self, object: &str, choices: Vec<Value>, usage: Option<Usage>) -> Value {
        let Self { id, created, model, .. } = self;
        let mut body = json!({"id": id, "object": object, "created": created, "model": model});
        body["choices"] = choices.into();
        if let Some(Usage { prompt, reused, generated }) = usage {
            body["usage"] = json!({
                "prompt_tokens": prompt,
                "completion_tokens": generated,
                "total_tokens": prompt + generated,
                "prompt_tokens_details": {"cached_tokens": reused},
            });
        }
        body
    }

    pub fn chunk(&self, object: &str, choice: Value) -> Event {
        Event::default().data(self.wrap(object, vec![choice], None).to_string())
    }

    pub fn closing(&self, object: &str, usage: Usage) -> Vec<Event> {
        let usage = self.streams_usage.then(|| self.wrap(object, vec![], Some(usage)).to_string());
        usage.into_iter().chain(["[DONE]".into()]).map(|x| Event::default().data(x)).collect()
    }

    /// A choice with `content` under `key`.
    pub fn choice(&self, delta: &Delta, key: &str, content: Value, logprobs: Value) -> Value {
        let reason = delta.end.as_ref().map(|end| match end {
            End::StopToken | End::StopString(_) => "stop",
            End::Calls => "tool_calls",
            End::Length => "length",
        });
        let mut choice = json!({"index": delta.index});
        (choice[key], choice["logprobs"]) = (content, logprobs);
        choice["finish_reason"] = json!(reason);
        if self.gives_ids {
            choice["token_ids"] = json!(delta.tokens);
        }
        if let Some(found) = delta.found_loop {
            choice["loop"] = json!({"position": found.position, "period": found.period});
        }
        choice
    }

    pub fn bytes(&self, id: u32) -> &[u8] {
        self.tokenizer.as_ref().map_or(&[], |tokenizer| tokenizer.token_bytes(id))
    }

    /// A token's text, or for a part of a character its bytes, as OpenAI writes them.
    pub fn name(&self, id: u32) -> String {
        match str::from_utf8(self.bytes(id)) {
            Ok("") => format!("token_id:{id}"),
            Ok(text) => text.into(),
            Err(_) => {
                let escaped = self.bytes(id).iter().map(|byte| format!("\\x{byte:02x}"));
                format!("bytes:{}", escaped.collect::<String>())
            }
        }
    }
}
