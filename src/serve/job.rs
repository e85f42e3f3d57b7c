//! What all the routes that generate have in common: from a prompt and settings to requests.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use serde_json::{Map, Value};
use strata_engine::{Constraint, Request, Scheduler};
use strata_models::{Checkpoint, Demands, Dialect, ReplyParser, Tokenizer, Turn};

use super::error::{Refusal, Result};
use super::fields::{Fields, Input, brief};
use super::guide::{AtLeast, Grammars, Guide};
use super::limits::{self, ConversationSize};
use super::monitor::Monitor;
use super::replies::Choice;
use super::worker::Worker;
use super::{Options, random};
use crate::{Chat, GenerateSettings, Model};

/// A request that sets no `max_tokens` is refused if its replies would have fewer than this.
const LEAST_IMPLIED_MAX_TOKENS: usize = 4096;

/// A language model, and the thread that runs it.
pub struct Generator {
    pub checkpoint: Checkpoint,
    pub defaults: GenerateSettings,
    pub context: usize,
    /// How many replies may run or wait.
    pub capacity: usize,
    pub worker: Worker,
    dialect: Option<Dialect>,
    stop_tokens: Vec<u32>,
    /// It gives up early on a text that is far longer than the context.
    tokenizer: Option<Tokenizer>,
    /// It takes a while to make, and many servers never need it.
    grammars: OnceLock<Result<Grammars, String>>,
}

/// The replies that one request asks for: `copies` of each prompt.
pub struct Job {
    pub prompts: Vec<Vec<u32>>,
    pub copies: usize,
    pub settings: GenerateSettings,
    pub logprobs: Option<usize>,
    pub streams: bool,
    stop_strings: Vec<String>,
    stop_tokens: Vec<u32>,
    min_tokens: usize,
    logit_bias: Vec<(u32, f32)>,
    turn: Option<Turn>,
    guide: Option<Guide>,
    single_call: bool,
}

impl Job {
    pub fn replies(&self) -> usize {
        self.prompts.len() * self.copies
    }
}

/// A conversation in OpenAI's form, and what the reply to it has to be.
#[derive(Default)]
pub struct Conversation {
    pub chat: Chat,
    /// Whether the reply goes on with the last message.
    pub is_unfinished: bool,
    pub demands: Demands,
}

impl Conversation {
    /// Refuses a conversation that is too large to render and tokenize.
    pub fn check_size(&self) -> Result<()> {
        let Chat { messages, tools, variables, .. } = &self.chat;
        limits::check("messages", messages.len(), limits::MAX_MESSAGES, "items")?;
        let mut size = ConversationSize::default();
        size.add("tools", tools)?;
        size.add("response_format", &self.demands.schema)?;
        size.add("chat_template_kwargs", variables.values())?;
        size.add("messages", messages)
    }
}

impl Generator {
    pub fn new(model: Model, options: &Options, monitor: &Arc<Monitor>) -> crate::Result<Self> {
        let (checkpoint, engine, defaults) = model.into_parts();
        let (context, capacity) = (engine.context(), options.capacity(engine.sequences()));
        let worker = Worker::start(Scheduler::new(engine)?, monitor.clone())?;
        let tokenizer = checkpoint.tokenizer().map(|tokenizer| tokenizer.with_limit(context));
        let vocabulary = checkpoint.vocabulary() as u32;
        let dialect =
            checkpoint.chat_template().zip(tokenizer.as_ref()).map(|(a, b)| Dialect::new(a, b));
        let mut stop_tokens = checkpoint.stop_tokens().to_vec();
        stop_tokens.extend(dialect.as_ref().and_then(Dialect::end_of_call));
        stop_tokens.retain(|&id| id < vocabulary);
        let grammars = OnceLock::new();
        Ok(Self {
            checkpoint,
            defaults,
            context,
            capacity,
            worker,
            dialect,
            stop_tokens,
            tokenizer,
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
        fields.check_len("stop_token_ids", limits::MAX_STOP_TOKENS)?;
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
            streams: fields.flag("stream")?,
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
        fields.check_len(key, limits::MAX_STOP_STRINGS)?;
        let strings: Vec<String> = match fields.peek(key) {
            Value::String(_) => vec![fields.require(key)?],
            _ => fields.take(key)?.unwrap_or_default(),
        };
        let longest = strings.iter().map(String::len).max().unwrap_or(0);
        limits::check(key, longest, limits::MAX_STOP_BYTES, "bytes in one string")?;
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
        fields.check_len("logit_bias", limits::MAX_LOGIT_BIASES)?;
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

    /// Refuses more replies than the queue can ever hold.
    pub fn check_replies(&self, replies: usize) -> Result<()> {
        let capacity = self.capacity;
        let problem = || format!("that is {replies} replies, and the server holds {capacity}");
        if replies > capacity { Err(Refusal::invalid("n", problem())) } else { Ok(()) }
    }

    /// Bounds the log-probabilities and token ids of a response that is not streamed, since all of
    /// them are held until the last reply ends. Where the request sets no length, this sets one.
    pub fn limit_response(&self, job: &mut Job, gives_ids: bool) -> Result<()> {
        let per_token = job.logprobs.map_or(0, |top| top + 1) + usize::from(gives_ids);
        if job.streams || per_token == 0 {
            return Ok(());
        }
        let (limit, replies) = (limits::MAX_RESPONSE_ENTRIES, job.replies());
        let allowed = limit / (replies * per_token);
        let room = self.context + 1 - job.prompts.iter().map(Vec::len).min().unwrap_or(0);
        match job.settings.max_new.filter(|&asked| asked != usize::MAX) {
            asked if asked.unwrap_or(room).min(room) <= allowed => {}
            None if allowed >= LEAST_IMPLIED_MAX_TOKENS => job.settings.max_new = Some(allowed),
            _ => {
                let problem = format!(
                    "a response that is not streamed holds up to {limit} log-probabilities and \
                     token ids, which is {allowed} tokens for each of {replies} replies; ask for \
                     fewer, or set `stream`"
                );
                return Err(Refusal::invalid("max_tokens", problem));
            }
        }
        Ok(())
    }

    pub fn add_raw_prompt(&self, job: &mut Job, prompt: Input) -> Result<()> {
        let prompt = match (prompt, &self.tokenizer) {
            (Input::Tokens(ids), _) => ids,
            (Input::Text(text), Some(tokenizer)) => {
                tokenizer.encode(&text).map_err(|error| self.encoding_refusal("prompt", error))?
            }
            (Input::Text(_), None) => {
                return Err(Refusal::invalid(
                    "prompt",
                    "the model has no tokenizer; give token ids",
                ));
            }
        };
        self.check_tokens("prompt", prompt.len())?;
        job.prompts.push(prompt);
        Ok(())
    }

    pub fn add_conversation(&self, job: &mut Job, conversation: Conversation) -> Result<()> {
        conversation.check_size()?;
        let Conversation { chat, is_unfinished, demands } = conversation;
        let turn = self.turn(chat, is_unfinished)?;
        self.check_tokens("messages", turn.prompt.len())?;
        if let Some(grammar) = turn.grammar(&demands).map_err(grammar_refusal)? {
            let param = if demands.schema.is_some() { "response_format" } else { "tools" };
            let guide = match job.min_tokens > 0 || job.settings.ignore_eos == Some(true) {
                true => Err("`min_tokens` and `ignore_eos` would go past its end".into()),
                false => self.compile(&grammar).or_else(|why| match turn.loose_grammar(&demands) {
                    Ok(Some(loose)) if loose != grammar => self.compile(&loose),
                    _ => Err(why),
                }),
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
        let turn = if is_unfinished { dialect.unfinished_turn(chat) } else { dialect.turn(chat) };
        turn.map_err(|error| self.encoding_refusal("messages", error))
    }

    fn compile(&self, grammar: &str) -> Result<Guide, String> {
        let grammars = self.grammars.get_or_init(|| {
            let both = self.checkpoint.tokenizer().zip(self.dialect.as_ref());
            let (tokenizer, dialect) = both.ok_or("the model has no chat template")?;
            Grammars::new(tokenizer, dialect, self.checkpoint.vocabulary(), &self.stop_tokens)
        });
        grammars.as_ref().map_err(String::clone)?.compile(grammar)
    }

    fn encoding_refusal(&self, param: &str, error: strata_models::Error) -> Refusal {
        match error {
            strata_models::Error::TooLong { tokens } => self.too_long(param, tokens),
            error => error.into(),
        }
    }

    fn check_tokens(&self, param: &str, tokens: usize) -> Result<()> {
        if tokens > self.context { Err(self.too_long(param, tokens)) } else { Ok(()) }
    }

    /// Clients look for these words, OpenAI's and Anthropic's, to know that they should compact.
    fn too_long(&self, param: &str, tokens: usize) -> Refusal {
        let context = self.context;
        let problem = format!(
            "prompt is too long: {tokens} tokens > {context} maximum; this model's maximum \
             context length is {context} tokens, as the server's --context sets it"
        );
        Refusal::invalid(param, problem).with_code("context_length_exceeded")
    }

    /// The scheduler's request for one reply, and the reader of that reply.
    pub fn request(
        &self,
        job: &Job,
        index: usize,
    ) -> ((Request, Option<Box<dyn Constraint>>), Choice) {
        let prompt = job.prompts[index / job.copies].clone();
        let mut request = Request::from_settings(prompt, &job.settings, &self.checkpoint);
        // Randomness is keyed by seed and position, so replies with one seed would share it.
        request.sampler.seed = request.sampler.seed.wrapping_add(index as u64);
        (request.stop_tokens, request.logit_bias) =
            (job.stop_tokens.clone(), job.logit_bias.clone());
        (request.logprobs, request.reuse) = (job.logprobs, usize::MAX);

        let at_least = (job.min_tokens > 0).then(|| -> Box<dyn Constraint> {
            let (stop_tokens, vocabulary) = (job.stop_tokens.clone(), self.checkpoint.vocabulary());
            Box::new(AtLeast { tokens: job.min_tokens, stop_tokens, vocabulary })
        });
        let raw = || self.checkpoint.tokenizer().map(ReplyParser::raw);
        let of_turn = if job.guide.is_some() { Turn::constrained_parser } else { Turn::parser };
        let parser = job.turn.as_ref().map(of_turn).or_else(raw);
        let parser = parser.map(|parser| parser.with_stop_strings(&job.stop_strings));
        let choice = Choice::new(&request, parser, job.single_call);
        ((request, job.guide.as_ref().map(Guide::fresh).or(at_least)), choice)
    }
}

/// The place of a fault in a grammar is the field of the request that has it.
fn grammar_refusal(error: strata_models::Error) -> Refusal {
    match error {
        strata_models::Error::Invalid { place, problem } => Refusal::invalid(place, problem),
        error => error.into(),
    }
}

/// These would replace the conversation that has been checked.
fn refuse_own_variables(variables: &Map<String, Value>) -> Result<()> {
    match ["messages", "tools"].into_iter().find(|name| variables.contains_key(*name)) {
        Some(name) => Err(Refusal::invalid("chat_template_kwargs", format!("`{name}` is taken"))),
        None => Ok(()),
    }
}
