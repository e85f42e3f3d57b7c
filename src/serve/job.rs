//! What all the routes that generate have in common: from a prompt and settings to requests.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use serde_json::{Map, Value};
use strata_engine::{Constraint, Request, Scheduler};
use strata_models::{Checkpoint, Demands, Dialect, ReplyParser, Turn};

use super::error::{Refusal, Result};
use super::fields::{Fields, Input, brief};
use super::guide::{AtLeast, Grammars, Guide};
use super::monitor::Monitor;
use super::random;
use super::replies::Choice;
use super::worker::Worker;
use crate::{Chat, GenerateSettings, Model};

const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// A language model, and the thread that runs it.
pub struct Generator {
    pub checkpoint: Checkpoint,
    pub defaults: GenerateSettings,
    pub context: usize,
    pub sequences: usize,
    pub worker: Worker,
    dialect: Option<Dialect>,
    stop_tokens: Vec<u32>,
    /// No text with more bytes than this fits the context.
    max_text: usize,
    /// It takes a while to make, and many servers never need it.
    grammars: OnceLock<Result<Grammars, String>>,
}

/// The replies that one request asks for: `copies` of each prompt.
pub struct Job {
    pub prompts: Vec<Vec<u32>>,
    pub copies: usize,
    pub settings: GenerateSettings,
    pub logprobs: Option<usize>,
    stop_strings: Vec<String>,
    stop_tokens: Vec<u32>,
    min_tokens: usize,
    logit_bias: Vec<(u32, f32)>,
    turn: Option<Turn>,
    guide: Option<Guide>,
    single_call: bool,
}

/// A conversation in OpenAI's form, and what the reply to it has to be.
#[derive(Default)]
pub struct Conversation {
    pub chat: Chat,
    /// Whether the reply goes on with the last message.
    pub is_unfinished: bool,
    pub demands: Demands,
}

impl Generator {
    pub fn new(model: Model, monitor: &Arc<Monitor>) -> crate::Result<Self> {
        let (checkpoint, engine, defaults) = model.into_parts();
        let (context, sequences) = (engine.context(), engine.sequences());
        let worker = Worker::start(Scheduler::new(engine)?, monitor.clone())?;
        let (tokenizer, vocabulary) = (checkpoint.tokenizer(), checkpoint.vocabulary() as u32);
        let dialect = checkpoint.chat_template().zip(tokenizer).map(|(a, b)| Dialect::new(a, b));
        let mut stop_tokens = checkpoint.stop_tokens().to_vec();
        stop_tokens.extend(dialect.as_ref().and_then(Dialect::end_of_call));
        stop_tokens.retain(|&id| id < vocabulary);
        let lengths = (0..vocabulary).filter_map(|id| Some(tokenizer?.token_bytes(id).len()));
        let max_text = lengths.max().map_or(usize::MAX, |longest| longest * context);
        let grammars = OnceLock::new();
        Ok(Self {
            checkpoint,
            defaults,
            context,
            sequences,
            worker,
            dialect,
            stop_tokens,
            max_text,
            grammars,
        })
    }

    /// A job with no prompt yet, from the fields that every route shares.
    pub fn job(&self, fields: &mut Fields, stop_key: &str) -> Result<Job> {
        let settings = self.settings(fields)?;
        let mut stop_tokens = match settings.ignore_eos {
            Some(true) => Vec::new(),
            _ => self.stop_tokens.clone(),
        };
        for id in fields.take::<Vec<u32>>("stop_token_ids")?.unwrap_or_default() {
            stop_tokens.push(self.known_id(Some(id), "stop_token_ids")?);
        }
        stop_tokens.sort_unstable();
        stop_tokens.dedup();
        Ok(Job {
            prompts: Vec::new(),
            copies: 1,
            settings,
            logprobs: None,
            stop_strings: self.stop_strings(fields, stop_key)?,
            stop_tokens,
            min_tokens: fields.integer("min_tokens", 0..=i32::MAX)?.unwrap_or(0) as usize,
            logit_bias: self.logit_bias(fields)?,
            turn: None,
            guide: None,
            single_call: false,
        })
    }

    fn settings(&self, fields: &mut Fields) -> Result<GenerateSettings> {
        let mut settings = self.defaults.clone();
        for (key, range, setting) in [
            ("temperature", 0.0..=100.0, &mut settings.temperature),
            ("top_p", 0.0..=1.0, &mut settings.top_p),
            ("min_p", 0.0..=1.0, &mut settings.min_p),
            ("presence_penalty", -2.0..=2.0, &mut settings.presence_penalty),
            ("frequency_penalty", -2.0..=2.0, &mut settings.frequency_penalty),
        ] {
            *setting = fields.number(key, range)?.map(|number| number as f32).or(*setting);
        }
        // Of two names for one thing, the later is the standard one. For llama.cpp, -1 is "all".
        for key in ["repeat_penalty", "repetition_penalty"] {
            let penalty = fields.number(key, 0.001..=1000.0)?.map(|penalty| penalty as f32);
            settings.repetition_penalty = penalty.or(settings.repetition_penalty);
        }
        for key in ["n_predict", "max_tokens", "max_completion_tokens"] {
            match fields.integer(key, -1..=i32::MAX)? {
                Some(0) => return Err(fields.invalid(key, "must be at least 1")),
                Some(most) => settings.max_new = Some(most.try_into().unwrap_or(usize::MAX)),
                None => {}
            }
        }
        let top_k = fields.integer("top_k", -1..=i32::MAX)?;
        settings.top_k = top_k.map(|count| count.max(0) as usize).or(settings.top_k);
        settings.ignore_eos = fields.take("ignore_eos")?.or(settings.ignore_eos);
        let seed = fields.take::<i128>("seed")?.filter(|&seed| seed != -1).map(|seed| seed as u64);
        settings.seed = Some(seed.or(settings.seed).unwrap_or_else(random));
        Ok(settings)
    }

    fn stop_strings(&self, fields: &mut Fields, key: &str) -> Result<Vec<String>> {
        let strings: Vec<String> = match fields.peek(key) {
            Value::String(_) => vec![fields.require(key)?],
            _ => fields.take(key)?.unwrap_or_default(),
        };
        if strings.len() > MAX_STOP_STRINGS || strings.iter().any(|x| x.len() > MAX_STOP_BYTES) {
            let limit = format!("the limit is {MAX_STOP_STRINGS} of {MAX_STOP_BYTES} bytes each");
            return Err(fields.invalid(key, limit));
        }
        if !strings.is_empty() && self.checkpoint.tokenizer().is_none() {
            return Err(fields.invalid(key, "the model has no tokenizer; use `stop_token_ids`"));
        }
        Ok(strings)
    }

    fn logit_bias(&self, fields: &mut Fields) -> Result<Vec<(u32, f32)>> {
        // llama.cpp's clients send an empty list for none.
        if fields.peek("logit_bias").as_array().is_some_and(Vec::is_empty) {
            fields.value("logit_bias");
        }
        let mut given = fields.object("logit_bias")?;
        let mut biases = BTreeMap::new();
        for (key, bias) in std::mem::take(&mut given.values) {
            let bias = bias.as_f64().filter(|bias| bias.abs() <= 100.0);
            let bias =
                bias.ok_or_else(|| given.invalid(&brief(&key), "must be from -100 to 100"))?;
            biases.insert(self.known_id(key.parse().ok(), "logit_bias")?, bias as f32);
        }
        Ok(biases.into_iter().collect())
    }

    fn known_id(&self, id: Option<u32>, param: &str) -> Result<u32> {
        let vocabulary = self.checkpoint.vocabulary();
        let problem = || Refusal::invalid(param, format!("token ids are below {vocabulary}"));
        id.filter(|&id| (id as usize) < vocabulary).ok_or_else(problem)
    }

    pub fn add_raw_prompt(&self, job: &mut Job, prompt: Input) -> Result<()> {
        let prompt = match prompt {
            Input::Tokens(ids) => ids,
            Input::Text(text) => {
                self.check_text("prompt", text.len())?;
                self.checkpoint.encode(&text)?
            }
        };
        self.check_tokens("prompt", prompt.len())?;
        job.prompts.push(prompt);
        Ok(())
    }

    pub fn add_conversation(&self, job: &mut Job, conversation: Conversation) -> Result<()> {
        let Conversation { chat, is_unfinished, demands } = conversation;
        let texts = chat.messages.iter().filter_map(|message| message["content"].as_str());
        self.check_text("messages", texts.map(str::len).sum())?;
        let turn = self.turn(chat, is_unfinished)?;
        self.check_tokens("messages", turn.prompt.len())?;
        if let Some(grammar) = turn.grammar(&demands)? {
            let param = if demands.schema.is_some() { "response_format" } else { "tools" };
            let guide = match job.min_tokens > 0 || job.settings.ignore_eos == Some(true) {
                true => Err("`min_tokens` and `ignore_eos` would go past its end".into()),
                false => self.compile(grammar),
            };
            job.guide = Some(guide.map_err(|why| {
                Refusal::invalid(param, format!("the schema cannot be enforced: {}", brief(why)))
            })?);
        }
        job.prompts.push(turn.prompt.clone());
        (job.turn, job.single_call) = (Some(turn), demands.single_call);
        Ok(())
    }

    pub fn turn(&self, mut chat: Chat, is_unfinished: bool) -> Result<Turn> {
        let advice = "the model has no chat template; use /v1/completions, or give it one";
        let dialect = self.dialect.as_ref().ok_or_else(|| Refusal::invalid("messages", advice))?;
        let first = chat.messages.first();
        let first = first.ok_or_else(|| Refusal::invalid("messages", "there must be one"))?;
        if let Some(system) = self.defaults.system.as_ref().filter(|_| first["role"] != "system") {
            chat.push("system", system).messages.rotate_right(1);
        }
        chat.reasoning = chat.reasoning.or(self.defaults.reasoning);
        refuse_own_variables(&chat.variables)?;
        Ok(if is_unfinished { dialect.unfinished_turn(chat)? } else { dialect.turn(chat)? })
    }

    fn compile(&self, grammar: String) -> Result<Guide, String> {
        let grammars = self.grammars.get_or_init(|| {
            let both = self.checkpoint.tokenizer().zip(self.dialect.as_ref());
            let (tokenizer, dialect) = both.ok_or("the model has no chat template")?;
            Grammars::new(tokenizer, dialect, self.checkpoint.vocabulary(), &self.stop_tokens)
        });
        grammars.as_ref().map_err(String::clone)?.compile(grammar)
    }

    /// Spares the tokenizer a text that cannot fit.
    fn check_text(&self, param: &str, bytes: usize) -> Result<()> {
        match bytes > self.max_text {
            true => self.check_tokens(param, bytes.div_ceil(self.max_text / self.context)),
            false => Ok(()),
        }
    }

    /// Clients look for these words, OpenAI's and Anthropic's, to know that they should compact.
    fn check_tokens(&self, param: &str, tokens: usize) -> Result<()> {
        let context = self.context;
        if tokens <= context {
            return Ok(());
        }
        let problem = format!(
            "prompt is too long: {tokens} tokens > {context} maximum; this model's maximum \
             context length is {context} tokens, as the server's --context sets it"
        );
        Err(Refusal::invalid(param, problem).with_code("context_length_exceeded"))
    }

    /// The scheduler's request for one reply, and the reader of that reply.
    pub fn request(
        &self,
        job: &Job,
        index: usize,
    ) -> ((Request, Option<Box<dyn Constraint>>), Choice) {
        let prompt = job.prompts[index / job.copies].clone();
        let mut request = Request::from_settings(prompt, &job.settings, &self.checkpoint);
        request.sampler.seed = request.sampler.seed.wrapping_add((index % job.copies) as u64);
        (request.stop_tokens, request.logit_bias) =
            (job.stop_tokens.clone(), job.logit_bias.clone());
        (request.logprobs, request.reuse) = (job.logprobs, usize::MAX);

        let at_least = (job.min_tokens > 0).then(|| -> Box<dyn Constraint> {
            let (stop_tokens, vocabulary) = (job.stop_tokens.clone(), self.checkpoint.vocabulary());
            Box::new(AtLeast { tokens: job.min_tokens, stop_tokens, vocabulary })
        });
        let raw = || self.checkpoint.tokenizer().map(ReplyParser::raw);
        let parser = job.turn.as_ref().map(Turn::parser).or_else(raw);
        let parser = parser.map(|parser| parser.with_stop_strings(&job.stop_strings));
        let choice = Choice::new(&request, parser, job.single_call);
        ((request, job.guide.as_ref().map(Guide::fresh).or(at_least)), choice)
    }
}

/// These would replace the conversation that has been checked.
fn refuse_own_variables(variables: &Map<String, Value>) -> Result<()> {
    match ["messages", "tools"].into_iter().find(|name| variables.contains_key(*name)) {
        Some(name) => Err(Refusal::invalid("chat_template_kwargs", format!("`{name}` is taken"))),
        None => Ok(()),
    }
}
