//! Reads the fields that all generating routes share, and turns them into requests for the engine.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::{Arc, OnceLock};

use serde_json::{Map, Value};
use strata_engine::{Constraint, Engine, Request, SamplerChain, Scheduler};
use strata_models::{ChatFormat, ChatPrompt, Checkpoint, ImageSpan, ReplyParser, Tokenizer};

use crate::serve::error::{ApiError, Result, abbreviate};
use crate::serve::generation::constraints::{GrammarCompiler, GrammarConstraint, MinTokens};
use crate::serve::generation::line_limits::LineLimits;
use crate::serve::generation::reader::ReplyReader;
use crate::serve::generation::scheduler_thread::SchedulerThread;
use crate::serve::generation::thinking_budget::{self, ThinkingBudget};
use crate::serve::generation::{gbnf, samplers};
use crate::serve::ids::random;
use crate::serve::monitor::Monitor;
use crate::serve::options::Options;
use crate::serve::request::conversation::Conversation;
use crate::serve::request::fields::{JsonFields, TextOrTokens};
use crate::serve::request::images::ImageReader;
use crate::serve::request::limits;
use crate::serve::stats::Stats;
use crate::{Chat, Error, GenerateSettings, Reasoning};

/// A request that sets no `max_tokens` is refused if its replies would have fewer than this.
const LEAST_IMPLIED_MAX_TOKENS: usize = 4096;

/// A language model, and the thread that runs it.
pub struct Generator {
    pub checkpoint: Checkpoint,
    pub defaults: GenerateSettings,
    pub context: usize,
    /// How many replies may run or wait.
    pub capacity: usize,
    pub scheduler_thread: SchedulerThread,
    pub stats: Arc<Stats>,
    pub image_reader: ImageReader,
    chat_format: Option<ChatFormat>,
    stop_tokens: Vec<u32>,
    /// A tokenizer that gives up early on a text that is far longer than the context.
    pub tokenizer: Option<Tokenizer>,
    /// The compiler is made on first use, since that takes a while and many servers never need it.
    grammar_compiler: OnceLock<Result<GrammarCompiler, String>>,
}

/// The prompts and the sampling settings of one HTTP request, which gets `choices_per_prompt`
/// replies to each prompt.
pub struct GenerationParams {
    pub prompts: Vec<Vec<u32>>,
    /// The images of a conversation, which is then the only prompt.
    images: Vec<ImageSpan>,
    pub choices_per_prompt: usize,
    pub settings: GenerateSettings,
    pub logprobs: Option<usize>,
    pub prompt_logprobs: Option<usize>,
    pub streams: bool,
    pub line_limits: LineLimits,
    chain: Option<SamplerChain>,
    reuses_cache: bool,
    /// Whether `constraint` is the request's own `grammar`, which holds for the whole reply.
    has_grammar: bool,
    stop_strings: Vec<String>,
    pub(super) stop_tokens: Vec<u32>,
    min_tokens: usize,
    logit_bias: Vec<(u32, f32)>,
    chat_prompt: Option<ChatPrompt>,
    constraint: Option<GrammarConstraint>,
    single_call: bool,
    thinking_tokens: Option<usize>,
    thinking_budget: Option<ThinkingBudget>,
}

impl GenerationParams {
    pub fn replies(&self) -> usize {
        self.prompts.len() * self.choices_per_prompt
    }
}

impl Generator {
    pub fn new(
        checkpoint: Checkpoint,
        engine: Engine,
        defaults: GenerateSettings,
        options: &Options,
        monitor: &Arc<Monitor>,
    ) -> crate::Result<Self> {
        let context = engine.context();
        let capacity = options.capacity(engine.sequences());
        let scheduler = Scheduler::new(engine)?;
        let stats = Arc::new(Stats::new(scheduler.engine(), scheduler.counters())?);
        let scheduler_thread = SchedulerThread::start(scheduler, monitor.clone(), stats.clone())?;
        let tokenizer = checkpoint.tokenizer().map(|tokenizer| tokenizer.with_limit(context));
        let vocabulary = checkpoint.vocabulary() as u32;
        let chat_format = checkpoint
            .chat_template()
            .zip(tokenizer.as_ref())
            .map(|(template, tokenizer)| ChatFormat::new(template, tokenizer));
        let mut stop_tokens = checkpoint.stop_tokens().to_vec();
        stop_tokens.extend(chat_format.as_ref().and_then(ChatFormat::end_of_call));
        stop_tokens.retain(|&id| id < vocabulary);
        let grammar_compiler = OnceLock::new();
        Ok(Self {
            checkpoint,
            defaults,
            context,
            capacity,
            scheduler_thread,
            stats,
            image_reader: ImageReader::new(options.media_path.clone()),
            chat_format,
            stop_tokens,
            tokenizer,
            grammar_compiler,
        })
    }

    /// Reads the fields that every route shares. The result has no prompt yet.
    pub fn read_params(&self, fields: &mut JsonFields, stop_key: &str) -> Result<GenerationParams> {
        let mut settings = self.settings(fields)?;
        let chain = samplers::read(fields, &mut settings)?;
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
        let min_tokens = fields.integer("min_tokens", 0..=i32::MAX)?.unwrap_or(0) as usize;
        let constraint =
            self.grammar(fields, min_tokens > 0 || settings.ignore_eos == Some(true))?;
        Ok(GenerationParams {
            prompts: Vec::new(),
            images: Vec::new(),
            choices_per_prompt: 1,
            settings,
            logprobs: None,
            prompt_logprobs: None,
            line_limits: LineLimits::default(),
            chain,
            reuses_cache: fields.take("cache_prompt")?.unwrap_or(true),
            has_grammar: constraint.is_some(),
            streams: fields.flag("stream")?,
            stop_strings: self.stop_strings(fields, stop_key)?,
            stop_tokens,
            min_tokens,
            logit_bias: self.logit_bias(fields)?,
            chat_prompt: None,
            constraint,
            single_call: false,
            thinking_tokens: thinking_budget::read(fields)?,
            thinking_budget: None,
        })
    }

    fn settings(&self, fields: &mut JsonFields) -> Result<GenerateSettings> {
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
            if let Some(most) = fields.integer(key, -1..=i32::MAX)? {
                settings.max_new = Some(most.try_into().unwrap_or(usize::MAX));
            }
        }
        let top_k = fields.integer("top_k", -1..=i32::MAX)?;
        settings.top_k = top_k.map(|count| count.max(0) as usize).or(settings.top_k);
        settings.ignore_eos = fields.take("ignore_eos")?.or(settings.ignore_eos);
        let seed = fields.take::<i128>("seed")?.filter(|&seed| seed != -1).map(|seed| seed as u64);
        settings.seed = Some(seed.or(settings.seed).unwrap_or_else(random));
        Ok(settings)
    }

    /// Takes and compiles a GBNF grammar. `holds_back_stop` is whether the request would forbid
    /// the stop token that has to follow it.
    fn grammar(
        &self,
        fields: &mut JsonFields,
        holds_back_stop: bool,
    ) -> Result<Option<GrammarConstraint>> {
        let grammar = fields.take::<String>("grammar")?;
        let Some(grammar) = grammar.filter(|text| !text.trim().is_empty()) else { return Ok(None) };
        let lark = match &self.tokenizer {
            _ if holds_back_stop => {
                Err("`min_tokens` and `ignore_eos` would go past its end".into())
            }
            Some(tokenizer) => gbnf::to_lark(&grammar, tokenizer),
            None => Err("the model has no tokenizer".into()),
        };
        match lark.map_err(Error::Input).and_then(|lark| self.compiler()?.compile(&lark, true)) {
            Err(Error::Input(why)) => Err(fields.invalid("grammar", why)),
            compiled => Ok(Some(compiled?)),
        }
    }

    fn stop_strings(&self, fields: &mut JsonFields, key: &str) -> Result<Vec<String>> {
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

    fn logit_bias(&self, fields: &mut JsonFields) -> Result<Vec<(u32, f32)>> {
        fields.check_len("logit_bias", limits::MAX_LOGIT_BIASES)?;
        // llama.cpp's clients send a list of pairs.
        if fields.peek("logit_bias").is_array() {
            let pairs: Vec<(u32, Value)> = fields.require("logit_bias")?;
            let entries = pairs.into_iter().map(|(id, bias)| (id.to_string(), bias));
            fields.values.insert("logit_bias".into(), entries.collect());
        }
        let mut given = fields.object("logit_bias")?;
        let mut biases = BTreeMap::new();
        for (key, bias) in std::mem::take(&mut given.values) {
            let ban = (bias == false).then_some(f64::from(Request::BAN));
            let bias = bias.as_f64().filter(|bias| bias.abs() <= 100.0).or(ban);
            let bias =
                bias.ok_or_else(|| given.invalid(&abbreviate(&key), "must be from -100 to 100"))?;
            biases.insert(self.known_id(key.parse().ok(), "logit_bias")?, bias as f32);
        }
        Ok(biases.into_iter().collect())
    }

    fn known_id(&self, id: Option<u32>, param: &str) -> Result<u32> {
        let vocabulary = self.checkpoint.vocabulary();
        let problem = || ApiError::invalid(param, format!("token ids are below {vocabulary}"));
        id.filter(|&id| (id as usize) < vocabulary).ok_or_else(problem)
    }

    /// Refuses more replies than the queue can ever hold. `param` is the field that asks for them.
    pub fn check_replies(&self, param: &str, replies: usize) -> Result<()> {
        let capacity = self.capacity;
        let problem = || {
            format!(
                "that is {replies} replies, and the server holds {capacity}, which is --sequences \
                 plus --max-queue"
            )
        };
        if replies > capacity { Err(ApiError::invalid(param, problem())) } else { Ok(()) }
    }

    /// Bounds the log-probabilities and token ids of a response that is not streamed, since all of
    /// them are held until the last reply ends. Where the request sets no length, this sets one.
    pub fn limit_response(
        &self,
        params: &mut GenerationParams,
        returns_token_ids: bool,
    ) -> Result<()> {
        let prompt_tokens: usize = params.prompts.iter().map(Vec::len).sum();
        let per_prompt_token = params.prompt_logprobs.map_or(0, |top| top + 1);
        let scored = prompt_tokens * params.choices_per_prompt * per_prompt_token;
        // Those of a prompt come all at once, in a stream too.
        limits::check("prompt", scored, limits::MAX_RESPONSE_ENTRIES, "log-probabilities")?;
        let per_token = params.logprobs.map_or(0, |top| top + 1) + usize::from(returns_token_ids);
        if params.streams || per_token == 0 {
            return Ok(());
        }
        let limit = limits::MAX_RESPONSE_ENTRIES;
        let replies = params.replies();
        let allowed = (limit - scored) / (replies * per_token);
        let room = self.context + 1 - params.prompts.iter().map(Vec::len).min().unwrap_or(0);
        match params.settings.max_new.filter(|&asked| asked != usize::MAX) {
            asked if asked.unwrap_or(room).min(room) <= allowed => {}
            None if allowed >= LEAST_IMPLIED_MAX_TOKENS => params.settings.max_new = Some(allowed),
            _ => {
                let problem = format!(
                    "a response that is not streamed holds up to {limit} log-probabilities and \
                     token ids, which is {allowed} tokens for each of {replies} replies; ask for \
                     fewer, or set `stream`"
                );
                return Err(ApiError::invalid("max_tokens", problem));
            }
        }
        Ok(())
    }

    /// Adds a prompt that is continued without a chat template.
    pub fn add_raw_prompt(
        &self,
        params: &mut GenerationParams,
        prompt: TextOrTokens,
    ) -> Result<()> {
        let prompt = match (prompt, &self.tokenizer) {
            (TextOrTokens::Tokens(ids), _) => ids,
            (TextOrTokens::Text(text), Some(tokenizer)) => {
                tokenizer.encode(&text).map_err(|error| self.encoding_error("prompt", error))?
            }
            (TextOrTokens::Text(_), None) => {
                return Err(ApiError::invalid(
                    "prompt",
                    "the model has no tokenizer; give token ids",
                ));
            }
        };
        self.check_tokens("prompt", prompt.len())?;
        let highest = prompt.iter().copied().max();
        let highest = highest.ok_or_else(|| ApiError::invalid("prompt", "it has no tokens"))?;
        self.known_id(Some(highest), "prompt")?;
        params.prompts.push(prompt);
        Ok(())
    }

    /// Adds a conversation as the prompt, and compiles the grammar for its reply if it needs one.
    pub fn add_conversation(
        &self,
        params: &mut GenerationParams,
        conversation: Conversation,
    ) -> Result<()> {
        conversation.check_size()?;
        let Conversation { mut chat, continues_last_message, constraints } = conversation;
        if params.has_grammar {
            if !chat.tools.is_empty() || constraints.schema.is_some() {
                return Err(ApiError::invalid("grammar", "it cannot go with tools or a schema"));
            }
            // The grammar holds from the first token, so the template must not open a thought.
            chat.reasoning = chat.reasoning.or(Some(Reasoning::Off));
        }
        let chat_prompt = self.chat_prompt(chat, continues_last_message)?;
        self.check_tokens("messages", chat_prompt.tokens.len())?;
        if let Some(grammar) = chat_prompt.grammar(&constraints).map_err(grammar_error)? {
            let param = if constraints.schema.is_some() { "response_format" } else { "tools" };
            let constraint = match params.min_tokens > 0 || params.settings.ignore_eos == Some(true)
            {
                true => {
                    Err(Error::Input("`min_tokens` and `ignore_eos` would go past its end".into()))
                }
                false => self.compile(&grammar).or_else(|why| {
                    match chat_prompt.loose_grammar(&constraints) {
                        Ok(Some(loose)) if loose != grammar => self.compile(&loose),
                        _ => Err(why),
                    }
                }),
            };
            params.constraint = Some(constraint.map_err(|error| match error {
                Error::Input(why) => ApiError::invalid(
                    param,
                    format!("the schema cannot be enforced: {}", abbreviate(why)),
                ),
                error => error.into(),
            })?);
        }
        // A constraint slows sampling, so a budget that cannot be reached gets none.
        let can_bind = |&tokens: &usize| tokens < params.settings.max_new.unwrap_or(self.context);
        if let Some((tokens, tokenizer)) =
            params.thinking_tokens.filter(can_bind).zip(self.checkpoint.tokenizer())
        {
            params.thinking_budget = ThinkingBudget::new(tokens, &chat_prompt, tokenizer)?;
        }
        params.prompts.push(chat_prompt.tokens.clone());
        params.images.clone_from(&chat_prompt.images);
        params.chat_prompt = (!params.has_grammar).then_some(chat_prompt);
        params.single_call = constraints.single_call;
        Ok(())
    }

    /// Encodes a chat, with the server's default system message and reasoning effort.
    pub fn chat_prompt(&self, mut chat: Chat, continues_last_message: bool) -> Result<ChatPrompt> {
        let advice = "the model has no chat template; use /v1/completions, or give it one";
        let chat_format =
            self.chat_format.as_ref().ok_or_else(|| ApiError::invalid("messages", advice))?;
        let problem = "it is empty, and there must be one message or more";
        let first = chat.messages.first().ok_or_else(|| ApiError::invalid("messages", problem))?;
        if let Some(system) = self.defaults.system.as_ref().filter(|_| first["role"] != "system") {
            chat.push("system", system).messages.rotate_right(1);
        }
        chat.reasoning = chat.reasoning.or(self.defaults.reasoning);
        refuse_own_variables(&chat.variables)?;
        let chat_prompt = if continues_last_message {
            chat_format.continuation_prompt(chat)
        } else {
            chat_format.prompt(chat)
        };
        chat_prompt.map_err(|error| match error {
            // The index is not the client's, since a provider's tools have been left out.
            strata_models::Error::Invalid { place, problem } if place.starts_with("tools[") => {
                ApiError::invalid("tools", problem)
            }
            error => self.encoding_error("messages", error),
        })
    }

    fn compile(&self, grammar: &str) -> crate::Result<GrammarConstraint> {
        self.compiler()?.compile(grammar, false)
    }

    fn compiler(&self) -> crate::Result<&GrammarCompiler> {
        let grammar_compiler = self.grammar_compiler.get_or_init(|| {
            GrammarCompiler::new(
                self.checkpoint.tokenizer().ok_or("the model has no tokenizer")?,
                self.chat_format.as_ref(),
                self.checkpoint.vocabulary(),
                &self.stop_tokens,
            )
        });
        grammar_compiler.as_ref().map_err(|why| Error::Input(why.clone()))
    }

    /// Converts an error of the tokenizer, for a text in the field `param`.
    pub fn encoding_error(&self, param: &str, error: strata_models::Error) -> ApiError {
        match error {
            strata_models::Error::TooLong { tokens } => {
                self.too_long(param, format_args!("at least {tokens}"))
            }
            error => error.into(),
        }
    }

    fn check_tokens(&self, param: &str, tokens: usize) -> Result<()> {
        if tokens > self.context { Err(self.too_long(param, tokens)) } else { Ok(()) }
    }

    /// Makes the error for a prompt that exceeds the context. Clients look for these words,
    /// OpenAI's and Anthropic's, to know that they should compact their history.
    fn too_long(&self, param: &str, tokens: impl Display) -> ApiError {
        let context = self.context;
        let problem = format!(
            "prompt is too long: {tokens} tokens > {context} maximum; this model's maximum \
             context length is {context} tokens, as the server's --context sets it"
        );
        ApiError::invalid(param, problem).with_code("context_length_exceeded")
    }

    /// Returns the scheduler's request for one reply, and the reader of that reply.
    pub fn engine_request(
        &self,
        params: &GenerationParams,
        index: usize,
    ) -> ((Request, Option<Box<dyn Constraint>>), ReplyReader) {
        let prompt = params.prompts[index / params.choices_per_prompt].clone();
        let mut request = Request::from_settings(prompt, &params.settings, &self.checkpoint);
        // Randomness is keyed by seed and position, so replies with one seed would share it.
        request.sampler.seed = request.sampler.seed.wrapping_add(index as u64);
        request.images = params.images.clone();
        request.stop_tokens = params.stop_tokens.clone();
        request.logit_bias = params.logit_bias.clone();
        request.logprobs = params.logprobs;
        request.prompt_logprobs = params.prompt_logprobs;
        request.chain = params.chain.clone().filter(|_| request.sampler.sampling.temperature > 0.0);
        request.reuse = if params.reuses_cache { usize::MAX } else { 0 };

        let min_tokens = (params.min_tokens > 0).then(|| -> Box<dyn Constraint> {
            let stop_tokens = params.stop_tokens.clone();
            let vocabulary = self.checkpoint.vocabulary();
            Box::new(MinTokens { tokens: params.min_tokens, stop_tokens, vocabulary })
        });
        let raw = || self.checkpoint.tokenizer().map(ReplyParser::raw);
        let new_parser = if params.constraint.is_some() {
            ChatPrompt::constrained_parser
        } else {
            ChatPrompt::parser
        };
        let parser = params.chat_prompt.as_ref().map(new_parser).or_else(raw);
        let parser = parser.map(|parser| parser.with_stop_strings(&params.stop_strings));
        let reader = ReplyReader::new(&request, parser, params.single_call);
        let reader = reader.with_line_limits(params.line_limits.clone());
        // With `max_tokens: 0` the prompt still runs, and the reader drops the one token.
        request.max_new = request.max_new.max(1);
        let constraint =
            params.constraint.as_ref().map(GrammarConstraint::fresh_copy).or(min_tokens);
        let constraint = match params.thinking_budget.as_ref().zip(params.chat_prompt.as_ref()) {
            Some((budget, prompt)) => Some(budget.constraint(new_parser(prompt), constraint)),
            None => constraint,
        };
        ((request, constraint), reader)
    }
}

/// Converts an error in a grammar, whose place is the field of the request that has it.
fn grammar_error(error: strata_models::Error) -> ApiError {
    match error {
        strata_models::Error::Invalid { place, problem } => ApiError::invalid(place, problem),
        error => error.into(),
    }
}

/// Refuses template variables that would replace the conversation that has been checked.
fn refuse_own_variables(variables: &Map<String, Value>) -> Result<()> {
    match ["messages", "tools"].into_iter().find(|name| variables.contains_key(*name)) {
        Some(name) => Err(ApiError::invalid("chat_template_kwargs", format!("`{name}` is taken"))),
        None => Ok(()),
    }
}
