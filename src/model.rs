//! The library's interface to a language model: load it, and generate from prompts.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::Arc;

use strata_core::{Device, DeviceInfo, Mode};
use strata_engine::planner::{Budget, Machine};
use strata_engine::{Config, Engine, Request};
use strata_models::{Checkpoint, EncodedPrompt};

use crate::{Cancel, Chat, Download, GenerateSettings, Result, Settings, Setup, Tokens};

/// A context that was not set grows in steps of this many tokens.
const CONTEXT_STEP: usize = 4096;
/// The room that a growing context leaves for a reply of no set length.
const DEFAULT_REPLY_TOKENS: usize = 2048;

/// What a [`Model`] continues.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Prompt {
    /// A user's message, or with the `raw` setting a text to continue.
    Text(String),
    /// Token ids, taken as they are.
    Tokens(Vec<u32>),
    /// A conversation, which may have images. What it shares with the previous prompt and reply is
    /// not computed again.
    Chat(Chat),
}

impl From<&str> for Prompt {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<Vec<u32>> for Prompt {
    fn from(tokens: Vec<u32>) -> Self {
        Self::Tokens(tokens)
    }
}

impl From<&Chat> for Prompt {
    fn from(chat: &Chat) -> Self {
        Self::Chat(chat.clone())
    }
}

/// What [`Model::generate_with`] takes beyond the model's settings.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// Keep a clone, and any thread can stop the generation.
    pub cancel: Cancel,
    /// Whether each token comes with its logits.
    pub logits: bool,
}

/// A language model on a device. Dropping it gives back all of its memory.
pub struct Model {
    checkpoint: Checkpoint,
    config: Config,
    machine: Machine,
    engine: Engine,
    settings: GenerateSettings,
}

impl Model {
    /// Opens a model.toml, a GGUF file, a Hugging Face folder or `hf:owner/name[/file.gguf]`.
    /// Memory is planned now, and the weights reach the device with the first request.
    pub fn load(model: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(Settings::for_model(model)?, |_| {})
    }

    /// Opens the model that `settings` name. `progress` is called as files download.
    pub fn load_with(settings: Settings, progress: impl FnMut(Download)) -> Result<Self> {
        Self::start(Setup::open(&settings, progress)?, settings.generate)
    }

    /// Opens the model on a device that is already open, such as a host program's.
    pub fn load_on(settings: Settings, device: Arc<dyn Device>) -> Result<Self> {
        Self::start(Setup::on(&settings, &device)?, settings.generate)
    }

    fn start(setup: Setup, settings: GenerateSettings) -> Result<Self> {
        let engine = setup.engine()?;
        Ok(Self::with_engine(setup, engine, settings))
    }

    pub(crate) fn with_engine(setup: Setup, engine: Engine, settings: GenerateSettings) -> Self {
        let Setup { checkpoint, config, machine } = setup;
        Self { checkpoint, config, machine, engine, settings }
    }

    /// Returns the device that it runs on.
    pub fn device(&self) -> &DeviceInfo {
        self.engine.device().info()
    }

    /// Returns the model's files, for the command.
    #[doc(hidden)]
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// Returns whether decode steps run eagerly or from recordings.
    pub fn mode(&self) -> Mode {
        self.engine.mode()
    }

    /// Saves how much each expert has been used, for `runtime.expert_profile` to start from. It
    /// gives false if the model runs without an expert cache, and then writes nothing.
    pub fn save_expert_profile(&self, path: impl AsRef<Path>) -> Result<bool> {
        let saved =
            self.engine.device().expert_cache().map(|cache| cache.save_profile(path.as_ref()));
        Ok(saved.transpose()?.is_some())
    }

    /// Returns the `[generate]` settings of the requests to come: length, sampling, system message.
    pub fn settings_mut(&mut self) -> &mut GenerateSettings {
        &mut self.settings
    }

    /// Runs the prompt, and gives the tokens that follow it.
    pub fn generate(&mut self, prompt: impl Into<Prompt>) -> Result<Tokens<'_>> {
        self.generate_with(prompt, &Options::default(), |_, _| {})
    }

    /// Generates as [`Self::generate`] does, with options. During prefill, `progress` is called
    /// with the number of prompt tokens that are done, and their total.
    ///
    /// ```
    /// use strata_graph::{Finish, Model, Options};
    ///
    /// let mut model = Model::load("tests/fixtures/qwen3")?;
    /// let options = Options::default();
    /// let mut tokens = model.generate_with("Count to ten.", &options, |_done, _total| {})?;
    /// options.cancel.cancel();
    /// assert!(tokens.next().is_none());
    /// assert_eq!(tokens.finish(), Some(Finish::Cancelled));
    /// # Ok::<(), strata_graph::Error>(())
    /// ```
    pub fn generate_with(
        &mut self,
        prompt: impl Into<Prompt>,
        options: &Options,
        progress: impl FnMut(usize, usize),
    ) -> Result<Tokens<'_>> {
        let prompt = prompt.into();
        let reuse = if matches!(prompt, Prompt::Chat(_)) { usize::MAX } else { 0 };
        let EncodedPrompt { tokens, images } = self.encode_with_images(prompt)?;
        let mut request = Request::from_settings(tokens, &self.settings, &self.checkpoint);
        request.images = images;
        request.reuse = reuse;
        request.logits = options.logits;
        request.cancel = options.cancel.clone();
        let seed = self.settings.seed.unwrap_or_else(draw_seed);
        request.sampler.seed = seed;
        self.grow_context(request.prompt.len())?;
        let generation = self.engine.generate(request, progress)?;
        Ok(Tokens::new(generation, self.checkpoint.tokenizer(), seed))
    }

    /// Returns the token ids that a prompt stands for.
    pub fn encode(&self, prompt: impl Into<Prompt>) -> Result<Vec<u32>> {
        Ok(self.encode_with_images(prompt.into())?.tokens)
    }

    fn encode_with_images(&self, prompt: Prompt) -> Result<EncodedPrompt> {
        let mut chat = match prompt {
            Prompt::Tokens(tokens) => return Ok(tokens.into()),
            Prompt::Text(text) if self.takes_raw_text() => {
                if self.settings.system.is_some() {
                    tracing::warn!("a raw prompt has no system message, so `system` is not used");
                }
                return Ok(self.checkpoint.encode(&text)?.into());
            }
            Prompt::Text(text) => std::mem::take(Chat::default().push("user", &text)),
            Prompt::Chat(chat) => chat,
        };
        let has_system = chat.messages.first().is_some_and(|first| first["role"] == "system");
        if let Some(system) = self.settings.system.as_ref().filter(|_| !has_system) {
            chat.push("system", system).messages.rotate_right(1);
        }
        chat.reasoning = chat.reasoning.or(self.settings.reasoning);
        Ok(self.checkpoint.encode_chat_with_images(&chat)?)
    }

    /// Returns how many replies it can generate at once.
    #[cfg(feature = "serve")]
    pub(crate) fn sequences(&self) -> usize {
        self.engine.sequences()
    }

    /// Takes the model apart for a server, which runs the engine through a scheduler.
    #[cfg(feature = "serve")]
    pub(crate) fn into_parts(self) -> (Checkpoint, Engine, GenerateSettings) {
        (self.checkpoint, self.engine, self.settings)
    }

    fn takes_raw_text(&self) -> bool {
        let is_base_model =
            self.checkpoint.tokenizer().is_some() && self.checkpoint.chat_template().is_none();
        self.settings.raw.unwrap_or_else(|| {
            let raw = is_base_model && self.settings.system.is_none();
            if raw {
                tracing::warn!(
                    "the model has no chat template, so it continues the prompt as raw text"
                );
            }
            raw
        })
    }

    /// Grows a context that was not set until the prompt and a reply fit. The KV cache's size is
    /// part of the graph, so that takes a new engine.
    fn grow_context(&mut self, prompt: usize) -> Result<()> {
        let needed = prompt.saturating_add(self.settings.max_new.unwrap_or(DEFAULT_REPLY_TOKENS));
        let trained = self.checkpoint.hyperparameters().trained_context;
        let context = needed.checked_next_multiple_of(CONTEXT_STEP).unwrap_or(trained).min(trained);
        if self.config.context.is_none() && context > self.engine.context() {
            let mut config = self.config.clone();
            config.context = Some(context);
            self.engine =
                Budget::new(&self.checkpoint, &self.machine, &config)?.engine(&self.checkpoint)?;
        }
        Ok(())
    }
}

/// Returns a random seed of 32 bits, which is short to type and exact in any reader of JSON.
fn draw_seed() -> u64 {
    RandomState::new().hash_one(0) >> 32
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Model").field(&self.checkpoint).field(self.device()).finish()
    }
}
