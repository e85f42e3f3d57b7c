//! A language model as its files describe it.

use strata_core::decoder::{CacheShape, Step};
use strata_core::{Builder, DType, Tensor, Value};

use crate::chat::{Chat, ChatTemplate};
use crate::error::{Error, Result};
use crate::families::{self, Facts, Family};
use crate::files::folder::{Download, Folder};
use crate::files::metadata::Metadata;
use crate::files::weights::Weights;
use crate::files::{gguf, safetensors};
use crate::generation::{Generation, SamplingDefaults};
use crate::graph_file::LanguageGraph;
use crate::settings::ModelSettings;
use crate::tokenizer::Tokenizer;

/// A language model, checked and ready to be built into a graph. Its weights are mapped, not read.
pub struct Checkpoint {
    architecture: Architecture,
    pub(crate) weights: Weights,
    generation: Generation,
}

enum Architecture {
    BuiltIn(Box<dyn Family>),
    Written(LanguageGraph),
}

impl Checkpoint {
    /// Opens the weights that `settings` names. `progress` hears of any download that this takes.
    pub fn open(settings: &ModelSettings, mut progress: impl FnMut(Download)) -> Result<Self> {
        let own_template = settings.chat_template.as_deref().map(ChatTemplate::read).transpose()?;
        let mut checkpoint = match (&settings.graph, &settings.weights) {
            (Some(file), _) => {
                let (graph, weights, generation) =
                    LanguageGraph::open(file, settings, &mut progress)?;
                Self { architecture: Architecture::Written(graph), weights, generation }
            }
            (None, Some(location)) => match Folder::locate(location, &mut progress)? {
                (mut folder, Some(file)) => Self::from_gguf(&mut folder, &file)?,
                (mut folder, None) => Self::from_folder(&mut folder)?,
            },
            (None, None) => return Err(Error::invalid("[model]", "`weights` is missing")),
        };
        let Generation { template, named_tokens, stop_tokens, .. } = &mut checkpoint.generation;
        let chosen = own_template.or(template.take());
        *template = chosen.map(|chosen| chosen.with_named_tokens(named_tokens.clone()));
        stop_tokens.sort_unstable();
        stop_tokens.dedup();

        // Building the graph is what checks every tensor's name and shape.
        let g = Builder::new();
        let cache = CacheShape { dtype: DType::F32, page_size: 1, pages: 1, pages_per_sequence: 1 };
        checkpoint.logits(&g, &Step::declare(&g, cache)?)?;
        Ok(checkpoint)
    }

    fn from_gguf(folder: &mut Folder, file: &str) -> Result<Self> {
        let (metadata, weights) = gguf::read(folder, file)?;
        let family = families::from_gguf(&metadata, &weights)?;
        Ok(Self {
            architecture: Architecture::BuiltIn(family),
            weights,
            generation: Generation::from_gguf(&metadata)?,
        })
    }

    fn from_folder(folder: &mut Folder) -> Result<Self> {
        let Some(config) = folder.find("config.json")? else {
            let problem =
                format!("found no config.json; for a GGUF, give {}/FILE.gguf", folder.place);
            return Err(Error::invalid(&folder.place, problem));
        };
        let config = Metadata::read_json(&config)?;
        let family = families::from_config(&config)?;
        let generation = Generation::from_folder(folder, &config)?;
        let mut weights = safetensors::read(folder)?;
        family.arrange(&mut weights)?;
        weights.refuse_unreadable()?;
        if config.get("tie_word_embeddings")? == Some(true) {
            weights.remove_if_copy("lm_head.weight", "model.embed_tokens.weight");
        }
        Ok(Self { architecture: Architecture::BuiltIn(family), weights, generation })
    }

    /// Adds the model to `g`, and gives its logits: `[wanted, vocabulary_rows]`.
    pub fn logits(&self, g: &Builder, step: &Step) -> Result<Value> {
        match &self.architecture {
            Architecture::BuiltIn(family) => families::build(&**family, &self.weights, g, step),
            Architecture::Written(graph) => graph.logits(&self.weights, g, step),
        }
    }

    /// The model's architecture and sizes.
    pub fn facts(&self) -> &Facts {
        match &self.architecture {
            Architecture::BuiltIn(family) => family.facts(),
            Architecture::Written(graph) => &graph.facts,
        }
    }

    /// How many of the logits stand for tokens. The rest are padding, and must not be sampled.
    pub fn vocabulary(&self) -> usize {
        let rows = self.facts().vocabulary_rows;
        self.tokenizer().map_or(rows, |tokenizer| tokenizer.vocab_size().min(rows))
    }

    /// The weights, under the names that the files give them. Experts have their names in GGUF.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.weights.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// `None` for a model that only takes token ids.
    pub fn tokenizer(&self) -> Option<&Tokenizer> {
        self.generation.tokenizer.as_ref()
    }

    /// `None` for a model that only takes raw prompts.
    pub fn chat_template(&self) -> Option<&ChatTemplate> {
        self.generation.template.as_ref()
    }

    /// The tokens that end a reply, in order of id.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.generation.stop_tokens
    }

    /// How the model's makers would have it sampled.
    pub fn sampling(&self) -> SamplingDefaults {
        self.generation.sampling
    }

    /// The ids of a raw prompt. See [`Tokenizer::encode`].
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.require_tokenizer()?.encode(text)
    }

    /// The ids of a document. See [`Tokenizer::encode_plain`].
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        self.require_tokenizer()?.encode_plain(text)
    }

    /// The ids of a conversation. See [`ChatTemplate::encode`].
    pub fn encode_chat(&self, chat: &Chat) -> Result<Vec<u32>> {
        let tokenizer = self.require_tokenizer()?;
        let advice = "the model has no chat template; give it one, or use a raw prompt";
        let template =
            self.chat_template().ok_or_else(|| Error::invalid(&self.weights.place, advice))?;
        template.encode(chat, tokenizer)
    }

    fn require_tokenizer(&self) -> Result<&Tokenizer> {
        let advice = "the model has no tokenizer (in a folder, tokenizer.json); give token ids";
        self.tokenizer().ok_or_else(|| Error::invalid(&self.weights.place, advice))
    }
}

impl std::fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_tuple("Checkpoint").field(&self.weights.place).field(self.facts()).finish()
    }
}
