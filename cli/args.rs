//! The flags that several subcommands share. Each overrides a key of model.toml.

use std::path::{Path, PathBuf};

use clap::builder::{PathBufValueParser, TypedValueParser};
use strata_graph::{Draft, Lora, Reasoning, Settings, Size, Split};

use crate::failure::Result;

/// The flags that name a model, and say where and how it runs.
#[derive(clap::Args)]
pub struct ModelArgs {
    /// A model.toml, a .gguf file, a Hugging Face folder, owner/name[:QUANT], or a URL on the Hub.
    /// It may also be given as -m MODEL
    pub model: PathBuf,
    /// The most tokens in a sequence, prompt included
    #[arg(short, long, alias = "ctx-size", value_name = "N")]
    context: Option<usize>,
    /// The KV cache's number format: f16, int8 or f32
    #[arg(long, value_name = "TYPE")]
    kv: Option<String>,
    /// auto, cpu, wgpu, hip, cuda, level-zero or reference
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// Devices by their numbers, as `devices` lists them, separated by commas
    #[arg(long, value_name = "LIST")]
    device: Option<String>,
    /// How several devices share the model: auto, layer, tensor or experts
    #[arg(long, value_name = "HOW")]
    split: Option<Split>,
    /// The most memory to use on each device, such as 8GiB
    #[arg(long, value_name = "SIZE")]
    pub vram: Option<Size>,
    /// The most RAM to use, such as 24GiB
    #[arg(long, value_name = "SIZE")]
    pub ram: Option<Size>,
    /// A file that holds the multi-token-prediction head
    #[arg(long, value_name = "FILE")]
    draft_weights: Option<PathBuf>,
    /// The GGUF that holds the vision tower [default: the mmproj file beside the model]
    #[arg(long, value_name = "FILE")]
    mmproj: Option<PathBuf>,
    /// A LoRA adapter, as a PEFT folder or a GGUF; repeat the flag or use commas for more
    #[arg(long, alias = "lora-scaled", value_name = "PATH[:SCALE]", value_delimiter = ',')]
    lora: Option<Vec<Lora>>,
    /// How decode steps run: auto, eager or graph
    #[arg(long)]
    mode: Option<String>,
    /// The CPU backend's threads
    #[arg(short, long, value_name = "N")]
    threads: Option<usize>,
    /// Override any key of model.toml
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}

/// The flags that control how tokens are sampled and drafted.
#[derive(clap::Args)]
#[command(next_help_heading = "Sampling", allow_negative_numbers = true)]
pub struct SamplingArgs {
    /// Always take the likeliest token
    #[arg(long, conflicts_with_all = ["temperature", "top_k", "top_p", "min_p"])]
    greedy: bool,
    /// Divide the logits by this
    #[arg(long, visible_alias = "temp", value_name = "T")]
    temperature: Option<f32>,
    /// Sample among this many tokens; 0 for all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Sample among the likeliest tokens that hold this much probability
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Drop tokens less likely than this fraction of the likeliest
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// The key of the random numbers [default: drawn at random]
    #[arg(short, long, value_name = "S")]
    seed: Option<u64>,
    /// Scale down the logits of tokens in the prompt or the output; 1 is off
    #[arg(long, alias = "repeat-penalty", value_name = "X")]
    repetition_penalty: Option<f32>,
    /// Subtract this from the logits of tokens in the output
    #[arg(long, value_name = "X")]
    presence_penalty: Option<f32>,
    /// Subtract this for each time that a token is in the output
    #[arg(long, value_name = "X")]
    frequency_penalty: Option<f32>,
    /// Count only the latest N tokens for those three penalties; 0 is off, -1 no window
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(-1..))]
    repeat_last_n: Option<i32>,
    /// Penalize a token that would extend a repeated run of tokens (DRY); 0 is off
    #[arg(long, value_name = "X")]
    dry_multiplier: Option<f32>,
    /// Multiply the DRY penalty by this for each further token of the run [default: 1.75]
    #[arg(long, value_name = "X")]
    dry_base: Option<f32>,
    /// The length of run from which DRY applies [default: 2]
    #[arg(long, value_name = "N")]
    dry_allowed_length: Option<usize>,
    /// How many of the latest tokens DRY searches; -1 for all [default: 64]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(-1..))]
    dry_penalty_last_n: Option<i32>,
    /// A text that ends a run for DRY, or `none`; repeat it for more [default: newline : " *]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    dry_sequence_breaker: Option<Vec<String>>,
    /// Where drafted tokens come from: none, suffix, mtp or auto
    #[arg(long, value_name = "SOURCE")]
    draft: Option<Draft>,
}

/// The flags that shape the prompt of a reply, and say when the reply ends.
#[derive(clap::Args)]
#[command(next_help_heading = "Conversation")]
pub struct ReplyArgs {
    /// The system message
    #[arg(long, alias = "system-prompt", value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// How long a model that can think does so: off, low, medium or high
    #[arg(long, value_name = "EFFORT")]
    reasoning: Option<Reasoning>,
    /// A Jinja file to use in place of the model's chat template
    #[arg(long, alias = "chat-template-file", value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// The most tokens to generate [default: until the context is full]
    #[arg(short = 'n', long, aliases = ["predict", "n-predict"], value_name = "N")]
    max_new: Option<usize>,
    /// Go on past stop tokens
    #[arg(long)]
    ignore_eos: bool,
    /// Stop when the output starts to repeat itself
    #[arg(long)]
    stop_on_loop: bool,
}

/// The flags that say where a server keeps conversations that leave the KV cache.
#[derive(clap::Args)]
#[command(next_help_heading = "Prompt cache")]
pub struct PromptCacheArgs {
    /// The RAM for conversations that leave the KV cache; 0 for none [default: planned, up to 8GiB]
    #[arg(long, value_name = "SIZE")]
    cache_ram: Option<Size>,
    /// Keep conversations in this folder too, so that they outlast a restart
    #[arg(long, value_name = "FOLDER")]
    prompt_cache_dir: Option<PathBuf>,
    /// The most to keep in that folder [default: 32GiB]
    #[arg(long, value_name = "SIZE")]
    cache_disk: Option<Size>,
}

impl ModelArgs {
    /// Returns the model's settings, overridden by `--set` and then by the other flags.
    pub fn settings(&self) -> Result<Settings> {
        let mut settings = self.settings_without_caps(&self.model)?;
        override_with(&mut settings.runtime.vram, &self.vram);
        override_with(&mut settings.runtime.ram, &self.ram);
        Ok(settings)
    }

    /// Returns the settings of any model, with all flags applied but `--vram` and `--ram`.
    pub fn settings_without_caps(&self, model: &Path) -> Result<Settings> {
        let mut settings = Settings::for_model(model)?;
        self.set.iter().try_for_each(|assignment| settings.set(assignment))?;
        override_with(&mut settings.model.context, &self.context);
        override_with(&mut settings.model.kv, &self.kv);
        override_with(&mut settings.runtime.backend, &self.backend);
        override_with(&mut settings.runtime.device, &self.device);
        override_with(&mut settings.runtime.split, &self.split);
        override_with(&mut settings.model.draft_weights, &self.draft_weights);
        override_with(&mut settings.model.mmproj, &self.mmproj);
        override_with(&mut settings.model.lora, &self.lora);
        override_with(&mut settings.runtime.mode, &self.mode);
        override_with(&mut settings.runtime.threads, &self.threads);
        Ok(settings)
    }

    /// Returns the context that `--context` or `--set` gives.
    #[cfg(feature = "serve")]
    pub fn context(&self) -> Option<usize> {
        let mut settings = Settings::default();
        // A bad assignment is reported when it is applied to a model.
        self.set.iter().for_each(|assignment| _ = settings.set(assignment));
        self.context.or(settings.model.context)
    }

    /// Returns the model and the flags that affect its results, as arguments for another command.
    pub fn to_flags(&self) -> Vec<String> {
        let context = self.context.map(|context| context.to_string());
        let split = self.split.map(|split| format!("{split:?}").to_lowercase());
        let [vram, ram] = [self.vram, self.ram].map(|size| size.map(|x| format!("{}B", x.0)));
        let flags = [
            ("context", &context),
            ("kv", &self.kv),
            ("device", &self.device),
            ("split", &split),
            ("vram", &vram),
            ("ram", &ram),
        ];
        let given = flags.into_iter().filter_map(|(name, value)| Some((name, value.as_ref()?)));
        let flags = given.chain(self.set.iter().map(|assignment| ("set", assignment)));
        let flags = flags.map(|(name, value)| format!("--{name}={value}"));
        let adapters = self.lora.iter().flatten().map(|lora| format!("--lora={lora}"));
        [self.model.display().to_string()].into_iter().chain(flags).chain(adapters).collect()
    }
}

impl SamplingArgs {
    pub fn apply(&self, settings: &mut Settings) -> Result {
        let generate = &mut settings.generate;
        override_with(&mut generate.draft, &self.draft);
        override_with(&mut generate.temperature, &self.greedy.then_some(0.0).or(self.temperature));
        override_with(&mut generate.top_k, &self.top_k);
        override_with(&mut generate.top_p, &self.top_p);
        override_with(&mut generate.min_p, &self.min_p);
        override_with(&mut generate.seed, &self.seed);
        if self.greedy {
            // The likeliest token is the model's own, so its default penalty does not apply.
            generate.repetition_penalty.get_or_insert(1.0);
        }
        override_with(&mut generate.repetition_penalty, &self.repetition_penalty);
        override_with(&mut generate.presence_penalty, &self.presence_penalty);
        override_with(&mut generate.frequency_penalty, &self.frequency_penalty);
        override_with(&mut generate.repeat_last_n, &self.repeat_last_n);
        override_with(&mut generate.dry_multiplier, &self.dry_multiplier);
        override_with(&mut generate.dry_base, &self.dry_base);
        override_with(&mut generate.dry_allowed_length, &self.dry_allowed_length);
        override_with(&mut generate.dry_penalty_last_n, &self.dry_penalty_last_n);
        let mut breakers = self.dry_sequence_breaker.clone();
        breakers.iter_mut().for_each(|breakers| breakers.retain(|text| text != "none"));
        override_with(&mut generate.dry_sequence_breakers, &breakers);
        Ok(())
    }
}

impl ReplyArgs {
    pub fn apply(&self, settings: &mut Settings) {
        override_with(&mut settings.model.chat_template, &self.chat_template);
        let generate = &mut settings.generate;
        override_with(&mut generate.system, &self.system);
        override_with(&mut generate.reasoning, &self.reasoning);
        override_with(&mut generate.max_new, &self.max_new);
        override_with(&mut generate.ignore_eos, &self.ignore_eos.then_some(true));
        override_with(&mut generate.stop_on_loop, &self.stop_on_loop.then_some(true));
    }
}

impl PromptCacheArgs {
    pub fn apply(&self, settings: &mut Settings) {
        let runtime = &mut settings.runtime;
        override_with(&mut runtime.cache_ram, &self.cache_ram);
        override_with(&mut runtime.prompt_cache_dir, &self.prompt_cache_dir);
        override_with(&mut runtime.cache_disk, &self.cache_disk);
    }
}

/// Replaces a setting with the flag's value, if the flag was given.
fn override_with<T: Clone>(setting: &mut Option<T>, flag: &Option<T>) {
    *setting = flag.clone().or(setting.take());
}

/// Parses the path of a file to write. A missing folder is refused before the work, whose result
/// would otherwise be lost.
pub fn output_file() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(|path| {
        let folder = path.parent().filter(|x| !x.as_os_str().is_empty() && !x.is_dir());
        folder.map_or(Ok(path.clone()), |x| Err(format!("there is no folder {}", x.display())))
    })
}
