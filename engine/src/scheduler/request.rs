//! What a caller asks the engine to generate, and the checks on it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use strata_core::sampling::Sampling;
use strata_models::{Checkpoint, GenerateSettings, ImageSpan};

use crate::{Dry, Engine, Error, Penalties, Result, Sampler, SamplerChain};

/// The settings for when neither the model nor its user says anything about sampling.
const USUAL_SAMPLING: Sampling = Sampling { temperature: 0.7, top_k: 40, top_p: 0.95, min_p: 0.05 };

/// Stops a generation from any thread. Clones share one flag.
#[derive(Clone, Debug, Default)]
pub struct Cancel(Arc<AtomicBool>);

impl Cancel {
    /// Ends the generation after the step that is running.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// Limits the tokens that a request may give, as a grammar does. An error fails that request.
pub trait Constraint: Send {
    /// Fills the mask of allowed tokens, once before each token. `mask` comes as zeros, and bit `id
    /// % 32` of word `id / 32` allows a token. Returning false allows every token.
    fn allow(&mut self, mask: &mut [u32]) -> Result<bool, String>;

    /// Advances past a token that has been generated.
    fn accept(&mut self, token: u32) -> Result<(), String>;
}

/// A prompt, and the settings with which to continue it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    pub prompt: Vec<u32>,
    /// The runs of the prompt's tokens that stand for images.
    pub images: Vec<ImageSpan>,
    /// The most tokens to generate. The end of the context stops it too.
    pub max_new: usize,
    pub sampler: Sampler,
    /// If set, the host samples through these stages.
    pub chain: Option<SamplerChain>,
    pub penalties: Penalties,
    pub dry: Option<Dry>,
    /// Added to the logits of these tokens, after the penalties. [`Self::BAN`] forbids a token.
    pub logit_bias: Vec<(u32, f32)>,
    pub stop_tokens: Vec<u32>,
    pub stop_on_loop: bool,
    /// The most leading tokens that may be reused from the KV cache. Any reuse makes the last bits
    /// of the logits depend on earlier requests.
    pub reuse: usize,
    /// Whether each token comes with its logits.
    pub logits: bool,
    /// If set, each token comes with its log-probability and with this many of the likeliest
    /// alternatives.
    pub logprobs: Option<usize>,
    /// The same for the tokens of the prompt, whose entries come with the first generated token.
    /// All of the prompt is then computed, whatever the KV cache holds.
    pub prompt_logprobs: Option<usize>,
    /// Whether it uses the engine's drafts, if the engine has any.
    pub drafts: bool,
    pub cancel: Cancel,
}

impl Request {
    /// The lowest logit bias. A request fails rather than give a token that has it.
    pub const BAN: f32 = -1e6;

    /// Makes a greedy request that only `max_new` stops.
    pub fn new(prompt: Vec<u32>, max_new: usize) -> Self {
        Self {
            prompt,
            images: Vec::new(),
            max_new,
            sampler: Sampler::GREEDY,
            chain: None,
            penalties: Penalties::NONE,
            dry: None,
            logit_bias: Vec::new(),
            stop_tokens: Vec::new(),
            stop_on_loop: false,
            reuse: 0,
            logits: false,
            logprobs: None,
            prompt_logprobs: None,
            drafts: true,
            cancel: Cancel::default(),
        }
    }

    /// Makes a request from `settings`, with the model's own defaults for what they leave out.
    pub fn from_settings(
        prompt: Vec<u32>,
        settings: &GenerateSettings,
        model: &Checkpoint,
    ) -> Self {
        let repetition = settings.repetition_penalty.or(model.sampling().repetition_penalty);
        let stops = settings.ignore_eos != Some(true);
        Self {
            sampler: Sampler {
                sampling: sampling(settings, model),
                seed: settings.seed.unwrap_or(0),
            },
            penalties: Penalties {
                repetition: repetition.unwrap_or(1.0),
                presence: settings.presence_penalty.unwrap_or(0.0),
                frequency: settings.frequency_penalty.unwrap_or(0.0),
                window: settings.repeat_last_n.and_then(|count| count.try_into().ok()),
            },
            dry: Dry::from_settings(settings, model),
            stop_tokens: if stops { model.stop_tokens().to_vec() } else { Vec::new() },
            stop_on_loop: settings.stop_on_loop == Some(true),
            ..Self::new(prompt, settings.max_new.unwrap_or(usize::MAX))
        }
    }

    /// Refuses a request that `engine` could never run.
    pub(crate) fn check(&self, engine: &Engine) -> Result<()> {
        let Sampling { temperature, top_p, min_p, .. } = self.sampler.sampling;
        let Penalties { repetition, presence, frequency, .. } = self.penalties;
        let len = self.prompt.len();
        let context = engine.context();
        let ids = engine.logits_len();
        let is_bad = |&&(id, bias): &&(u32, f32)| {
            id as usize >= ids || !(Self::BAN..=-Self::BAN).contains(&bias)
        };
        let is_bad_dry =
            |dry: &&Dry| !(0.0..=1e6).contains(&dry.multiplier) || !(1.0..=1e6).contains(&dry.base);
        let vocabulary = engine.vocabulary();
        let mut scored = self.prompt.iter().filter(|_| self.prompt_logprobs.is_some());
        let problem = if len == 0 {
            "the prompt has no tokens".into()
        } else if len > context {
            format!("the prompt has {len} tokens, but the context holds {context}")
        } else if !(0.0..=f32::MAX).contains(&temperature) {
            format!("the temperature must be 0 or more, not {temperature}")
        } else if ![top_p, min_p].iter().all(|p| (0.0..=1.0).contains(p)) {
            format!("top_p and min_p must be from 0 to 1, not {top_p} and {min_p}")
        } else if !(1e-3..=1e3).contains(&repetition) {
            format!("the repetition penalty must be from 0.001 to 1000, not {repetition}")
        } else if ![presence, frequency].iter().all(|penalty| penalty.abs() <= 1e6) {
            format!(
                "presence and frequency penalties must be within ±1e6, not {presence} and {frequency}"
            )
        } else if let Some(Dry { multiplier, base, .. }) = self.dry.as_ref().filter(is_bad_dry) {
            format!(
                "DRY needs a multiplier from 0 and a base from 1, both up to 1e6, not {multiplier} \
                 and {base}"
            )
        } else if self.prompt_logprobs.is_some() && self.max_new == 0 {
            "the prompt's log-probabilities come with the first token, so max_new cannot be 0"
                .into()
        } else if self.prompt_logprobs.is_some() && !self.images.is_empty() {
            "a prompt with images has no log-probabilities".into()
        } else if let Some(id) = scored.find(|&&id| id as usize >= vocabulary) {
            format!("token id {id} has no probability: the vocabulary's ids are below {vocabulary}")
        } else if let Some((id, bias)) = self.logit_bias.iter().find(is_bad) {
            format!(
                "a logit bias needs an id below {ids} and a value within ±1e6, not {id} and {bias}"
            )
        } else {
            engine.check_images(&self.images, len)?;
            return engine.check_tokens(&self.prompt);
        };
        Err(Error::Input(problem))
    }
}

/// Merges the user's sampling settings with the model's defaults.
fn sampling(settings: &GenerateSettings, model: &Checkpoint) -> Sampling {
    let defaults = model.sampling();
    let temperature = settings.temperature.or(defaults.temperature);
    let top_k = settings.top_k.or(defaults.top_k);
    let top_p = settings.top_p.or(defaults.top_p);
    let min_p = settings.min_p.or(defaults.min_p);
    if (temperature, top_k, top_p, min_p) == (None, None, None, None) {
        return USUAL_SAMPLING;
    }
    // So close to 0, dividing by it would overflow, and the result is the likeliest token anyway.
    let is_greedy = |temperature: &f32| (0.0..1e-6).contains(temperature);
    if temperature.as_ref().is_some_and(is_greedy) {
        return Sampling::GREEDY;
    }
    Sampling {
        temperature: temperature.unwrap_or(1.0),
        top_k: top_k.filter(|&count| count < model.vocabulary()).unwrap_or(0) as u32,
        top_p: top_p.unwrap_or(1.0),
        min_p: min_p.unwrap_or(0.0),
    }
}
