//! A language model as its files describe it.

use std::path::Path;
use std::sync::Arc;

use strata_core::decoder::{KvCacheShape, Step, TOKENS};
use strata_core::{Builder, DType, Op, Tensor, Value, dims};

use crate::error::{Error, Result};
use crate::families::{self, BuiltInModel, Forward, Hyperparameters, ollama};
use crate::formats::folder::{Download, Folder, hub_address};
use crate::formats::mapped::WeightFiles;
use crate::formats::metadata::Metadata;
use crate::formats::model_toml::graph::LanguageGraph;
use crate::formats::model_toml::settings::ModelSettings;
use crate::formats::weights::Weights;
use crate::formats::{gguf, lora, preview, safetensors};
use crate::host_input::HostInput;
use crate::text::chat::{Chat, ChatTemplate};
use crate::text::generation_config::{GenerationConfig, SamplingDefaults};
use crate::text::tokenizer::Tokenizer;
use crate::vision::open::{TextModel, take_tower};
use crate::vision::{EncodedPrompt, Vision};

/// The KV cache of the graphs that are only built to check a model, and never run.
const PLACEHOLDER_KV_CACHE: KvCacheShape =
    KvCacheShape { dtype: DType::F32, page_size: 64, pages: 1, pages_per_sequence: 1 };

const NO_TOWER: &str = "it has no vision tower of a supported kind";

/// A language model, checked and ready to be built into a graph. Its weights are mapped, not read.
pub struct Checkpoint {
    source: GraphSource,
    pub(crate) weights: Weights,
    /// The weights of the draft head.
    head: Option<Weights>,
    generation: GenerationConfig,
    /// The part that sees, or the reason that there is none.
    vision: Result<Arc<Vision>, String>,
}

/// Where a model's graph comes from: a built-in family, or the text of a model.toml.
enum GraphSource {
    BuiltIn(BuiltInModel),
    Written(LanguageGraph),
}

impl Checkpoint {
    /// Opens the weights that `settings` names. `progress` is called during any download.
    pub fn open(settings: &ModelSettings, progress: impl FnMut(Download)) -> Result<Self> {
        Self::open_with(settings, Self::from_gguf, progress)
    }

    /// Opens a model for a memory plan, and not to be run. Of a GGUF on the Hub it fetches only the
    /// headers, and has placeholders for the weights.
    pub fn open_to_plan(settings: &ModelSettings, progress: impl FnMut(Download)) -> Result<Self> {
        let from_headers = |folder: &mut Folder, file: &str| {
            Self::preview(folder, file)?.map_or_else(|| Self::read_gguf(folder, file), Ok)
        };
        Self::open_with(settings, from_headers, progress)
    }

    fn open_with(
        settings: &ModelSettings,
        from_gguf: impl Fn(&mut Folder, &str) -> Result<Self>,
        mut progress: impl FnMut(Download),
    ) -> Result<Self> {
        let own_template = settings.chat_template.as_deref().map(ChatTemplate::read).transpose()?;
        let mut checkpoint = match (&settings.graph, &settings.weights) {
            (Some(file), _) => {
                let (graph, weights, generation) =
                    LanguageGraph::open(file, settings, &mut progress)?;
                let source = GraphSource::Written(graph);
                Self { source, weights, head: None, generation, vision: Err(NO_TOWER.into()) }
            }
            (None, Some(location)) if settings.is_onnx() => {
                let problem =
                    "an ONNX model generates no text; `run` takes its inputs with --input";
                return Err(Error::invalid(location.display(), problem));
            }
            (None, Some(location)) => {
                match Folder::locate_within(location, settings.room, &mut progress)? {
                    (mut folder, Some(file)) => {
                        let mut checkpoint = from_gguf(&mut folder, &file)?;
                        if settings.draft_weights.is_none() {
                            checkpoint.take_head_from(&mut folder, &file);
                        }
                        if settings.mmproj.is_none() && settings.vision != Some(false) {
                            checkpoint.take_projector_from(&mut folder, &file, settings)?;
                        }
                        checkpoint
                    }
                    (mut folder, None) => Self::from_folder(&mut folder, settings)?,
                }
            }
            (None, None) => return Err(Error::invalid("[model]", "`weights` is missing")),
        };
        checkpoint.generation.choose_template(own_template);
        let architecture = checkpoint.hyperparameters().architecture.clone();
        for adapter in settings.adapters() {
            lora::attach(adapter, &mut checkpoint.weights, &architecture, &mut progress)?;
        }

        checkpoint.choose_vision(settings, &mut progress)?;
        checkpoint.extend_context(settings)?;
        checkpoint.check_graph()?;
        if let Some(location) = &settings.draft_weights {
            checkpoint.head = Some(checkpoint.read_head(location, &mut progress)?);
            checkpoint.check_head()?;
        } else if let Err(error) = checkpoint.check_head() {
            families::warn_of_draft_head(&error);
            checkpoint.head = None;
        }
        Ok(checkpoint)
    }

    /// Refuses a chat template, draft weights, a projector or an adapter that [`Self::open`] could
    /// not read. It downloads nothing.
    pub fn check_extra_files(settings: &ModelSettings) -> Result<()> {
        settings.chat_template.as_deref().map(ChatTemplate::read).transpose()?;
        let adapters = settings.adapters().iter().map(|lora| &lora.path);
        let paths = settings.draft_weights.iter().chain(&settings.mmproj).chain(adapters);
        for path in paths.filter(|path| hub_address(path).is_none()) {
            path.metadata().map_err(Error::io(path))?;
        }
        Ok(())
    }

    fn from_gguf(folder: &mut Folder, file: &str) -> Result<Self> {
        Self::preview(folder, file)?;
        let checkpoint = Self::read_gguf(folder, file)?;
        folder.fetch_companions();
        Ok(checkpoint)
    }

    fn preview(folder: &mut Folder, file: &str) -> Result<Option<Self>> {
        preview::judge(folder, file, |metadata, weights| {
            let checkpoint = Self::from_gguf_contents(metadata, weights)?;
            checkpoint.check_graph().map(|()| checkpoint)
        })
    }

    fn read_gguf(folder: &mut Folder, file: &str) -> Result<Self> {
        let (metadata, weights) = gguf::read(folder, file)?;
        Self::from_gguf_contents(metadata, weights)
    }

    fn from_gguf_contents(mut metadata: Metadata, mut weights: Weights) -> Result<Self> {
        if metadata.get("general.type")? == Some("adapter") {
            return Err(lora::is_no_model(&metadata.place));
        }
        ollama::translate(&mut metadata, &mut weights)?;
        let architecture: &str = metadata.require("general.architecture")?;
        weights.gguf_keys = metadata.under(&format!("{architecture}."));
        let family = families::from_gguf(&metadata, &weights)?;
        let head = family.arrange(&mut weights)?;
        let generation = GenerationConfig::from_gguf(&metadata)?;
        let vision = Err(NO_TOWER.into());
        Ok(Self { source: GraphSource::BuiltIn(family), weights, head, generation, vision })
    }

    fn from_folder(folder: &mut Folder, settings: &ModelSettings) -> Result<Self> {
        let Some(config) = folder.find("config.json")? else {
            if folder.find("adapter_config.json")?.is_some() {
                return Err(lora::is_no_model(&folder.place));
            }
            let problem =
                format!("found no config.json; for a GGUF, give {}/FILE.gguf", folder.place);
            return Err(Error::invalid(&folder.place, problem));
        };
        let whole = Metadata::read_json(&config)?;
        let config = families::text_settings(whole.clone())?;
        let family = families::from_config(&config)?;
        let mut generation = GenerationConfig::from_folder(folder, &config)?;
        let mut weights = safetensors::read(folder)?;
        let tower = take_tower(&mut weights)?;
        let head = family.arrange(&mut weights)?;
        weights.refuse_unreadable()?;
        if config.get("tie_word_embeddings")? == Some(true) {
            weights.remove_if_copy("lm_head.weight", "model.embed_tokens.weight");
        }
        let tokenizer = generation.tokenizer.as_ref().filter(|_| !tower.tensors.is_empty());
        let model_type = whole.require("model_type")?;
        let mut vision = Err(NO_TOWER.into());
        if let Some(text) =
            TextModel::of_folder(model_type, &config, tokenizer, settings.max_image_tokens)?
        {
            generation.read_processor_template(folder)?;
            if settings.vision != Some(false) {
                vision =
                    text.read_folder(folder, &whole, tower).map(Arc::new).map_err(warn_of_tower);
            }
        }
        Ok(Self { source: GraphSource::BuiltIn(family), weights, head, generation, vision })
    }

    /// Describes a GGUF model for its projector, if its family can have one.
    fn text_model(&self, settings: &ModelSettings) -> Result<Option<TextModel>> {
        let architecture = &self.hyperparameters().architecture;
        TextModel::of_gguf(architecture, &self.weights, self.tokenizer(), settings.max_image_tokens)
    }

    /// Takes the first projector beside the GGUF `model` that suits it.
    fn take_projector_from(
        &mut self,
        folder: &mut Folder,
        model: &str,
        settings: &ModelSettings,
    ) -> Result<()> {
        let Some(text) = self.text_model(settings)? else { return Ok(()) };
        let mut failure = None;
        for file in folder.projectors(model) {
            let vision = match (folder.needs_download(&file), folder.needs_download(model)) {
                (false, _) => {
                    gguf::read(folder, &file).and_then(|x| text.read_gguf(x.0, x.1)).map(Some)
                }
                // The model too is known only by its header, for a plan.
                (true, true) => preview::judge(folder, &file, |keys, x| text.read_gguf(keys, x)),
                (true, false) => Ok(None),
            };
            match vision {
                Ok(Some(vision)) => {
                    tracing::info!("taking the vision tower from {file}");
                    self.vision = Ok(Arc::new(vision));
                    return Ok(());
                }
                Ok(None) => {}
                Err(error) => _ = failure.get_or_insert(error),
            }
        }
        let absent = || "no mmproj file lies beside it; name one with `--mmproj`".into();
        self.vision = Err(failure.map_or_else(absent, warn_of_tower));
        Ok(())
    }

    /// Applies the settings `vision` and `mmproj`, and lets the chat template write images.
    fn choose_vision(
        &mut self,
        settings: &ModelSettings,
        progress: &mut dyn FnMut(Download),
    ) -> Result<()> {
        let adapters = &self.weights.adapters;
        if settings.vision == Some(false) {
            self.vision = Err("`vision` is turned off".into());
        } else if let Some(adapter) = adapters.iter().find(|adapter| adapter.changes_vision) {
            let place = &adapter.place;
            self.vision = Err(format!("{place} changes its vision tower, which is not supported"));
        } else if let Some(location) = &settings.mmproj {
            let refusal = |problem| Error::invalid(location.display(), problem);
            let text = self.text_model(settings).ok().flatten();
            let text =
                text.ok_or_else(|| refusal("the model is not a GGUF of a family that sees"))?;
            let (mut folder, file) = Folder::locate(location, progress)?;
            let file = file.ok_or_else(|| refusal("`mmproj` must name a GGUF file"))?;
            let (keys, weights) = gguf::read(&mut folder, &file)?;
            self.vision = Ok(Arc::new(text.read_gguf(keys, weights)?));
        }
        if let (Some(template), Ok(vision)) = (&mut self.generation.template, &self.vision) {
            template.image_processor = Some(vision.processor.clone());
        }
        Ok(())
    }

    /// Takes the draft head that came along with the GGUF `model`, if that lacks one and can use it.
    fn take_head_from(&mut self, folder: &mut Folder, model: &str) {
        let GraphSource::BuiltIn(family) = &self.source else { return };
        let is_wanted = self.head.is_none() && family.draft_hidden_size().is_some();
        let Some(file) = folder.draft_head().filter(|_| is_wanted) else { return };
        let head = match (folder.needs_download(&file), folder.needs_download(model)) {
            (false, _) => family.read_draft_weights(|| Ok(gguf::read(folder, &file)?.1)),
            // The model too is known only by its header, for a plan.
            (true, true) => {
                let check = |_, weights| family.read_draft_weights(|| Ok(weights));
                preview::judge(folder, &file, check).map(Option::flatten)
            }
            (true, false) => Ok(None),
        };
        self.head = head.inspect_err(families::warn_of_draft_head).unwrap_or(None);
    }

    /// Reads a draft head from files other than the model's.
    fn read_head(&self, location: &Path, progress: &mut dyn FnMut(Download)) -> Result<Weights> {
        let read = || match Folder::locate(location, progress)? {
            (mut folder, None) => {
                safetensors::read_shards_with(&mut folder, |name| name.contains("mtp."))
            }
            (mut folder, Some(file)) if file.ends_with(".safetensors") => {
                safetensors::read_one(&mut folder, &file)
            }
            (mut folder, Some(file)) => Ok(gguf::read(&mut folder, &file)?.1),
        };
        let head = self.family()?.read_draft_weights(read)?;
        head.ok_or_else(|| Error::invalid(location.display(), "holds no MTP head"))
    }

    /// Applies the settings' YaRN, if they have any.
    fn extend_context(&mut self, settings: &ModelSettings) -> Result<()> {
        let refusal = |problem| Error::invalid(&self.weights.place, problem);
        let original = settings.yarn_original_context;
        let Some(factor) = settings.yarn_factor else {
            let lone = || refusal("`yarn_original_context` needs a `yarn_factor`");
            return original.map_or(Ok(()), |_| Err(lone()));
        };
        let GraphSource::BuiltIn(family) = &self.source else {
            return Err(refusal("a written graph has its own frequencies, and no `yarn_factor`"));
        };
        let g = Builder::new();
        self.logits(&g, &Step::declare(&g, PLACEHOLDER_KV_CACHE)?)?;
        if !g.finish().nodes().iter().any(|node| matches!(node.op, Op::Rotations { .. })) {
            return Err(refusal("the model has no RoPE for `yarn_factor` to extend"));
        }
        self.source = GraphSource::BuiltIn(family.with_yarn(&self.weights, factor, original)?);
        Ok(())
    }

    /// Checks every tensor's name and shape, by building the graph.
    fn check_graph(&self) -> Result<()> {
        let g = Builder::new();
        self.logits(&g, &Step::declare(&g, PLACEHOLDER_KV_CACHE)?).map(drop)
    }

    /// Checks the draft head's tensors in the same way, if there is a head.
    fn check_head(&self) -> Result<()> {
        let Some(hidden_size) = self.draft_hidden_size() else { return Ok(()) };
        let g = Builder::new();
        let hidden = g.input("hidden", DType::F32, dims![TOKENS, hidden_size])?;
        self.draft(&g, &Step::declare(&g, PLACEHOLDER_KV_CACHE)?, hidden).map(drop)
    }

    fn family(&self) -> Result<&BuiltInModel> {
        match &self.source {
            GraphSource::BuiltIn(family) => Ok(family),
            GraphSource::Written(_) => {
                Err(Error::invalid(&self.weights.place, "a written graph has no MTP head"))
            }
        }
    }

    /// Adds the model to `g`, and returns its logits: `[wanted, vocabulary_rows]`.
    pub fn logits(&self, g: &Builder, step: &Step) -> Result<Value> {
        Ok(self.forward(g, step)?.logits)
    }

    /// Adds the model to `g`, and returns its logits and the hidden states for [`Self::draft`].
    pub fn forward(&self, g: &Builder, step: &Step) -> Result<Forward> {
        match &self.source {
            GraphSource::BuiltIn(family) => family.forward(&self.weights, g, step),
            GraphSource::Written(graph) => {
                Ok(Forward { logits: graph.logits(&self.weights, g, step)?, hidden: None })
            }
        }
    }

    /// Returns the length of a token's hidden state for [`Self::draft`], if there is a draft head.
    pub fn draft_hidden_size(&self) -> Option<usize> {
        self.head.as_ref().and(self.family().ok()?.draft_hidden_size())
    }

    /// Adds the draft head to `g`, with its own layer of the KV cache. After the model and
    /// [`Builder::new_part`], it shares the model's embedding and output weights.
    ///
    /// A row at position p takes the hidden state of p, from the model or from the head, and the
    /// token at p + 1. It gives logits for the token at p + 2, and a hidden state for p + 1.
    pub fn draft(&self, g: &Builder, step: &Step, hidden: Value) -> Result<Forward> {
        let advice = "the model has no MTP head; give one with `--draft-weights`";
        let head = self.head.as_ref().ok_or_else(|| Error::invalid(&self.weights.place, advice))?;
        self.family()?.draft([&self.weights, head], g, step, hidden)
    }

    /// Returns the input that the host computes for each step, if the model has one.
    pub fn host_input(&self) -> Option<&Arc<dyn HostInput>> {
        self.weights.table.as_ref()
    }

    /// Returns the part of the model that sees, or an error that says why it takes no images.
    pub fn vision(&self) -> Result<&Arc<Vision>> {
        let refusal = |why| Error::invalid(&self.weights.place, format!("takes no images: {why}"));
        self.vision.as_ref().map_err(refusal)
    }

    /// Returns the files that hold the weights, with those of the draft head and the vision tower.
    pub fn files(&self) -> WeightFiles {
        let mut files = self.weights.files.clone();
        self.head.iter().for_each(|head| files.extend(&head.files));
        self.vision.iter().for_each(|vision| files.extend(vision.files()));
        files
    }

    /// Returns the model's architecture and sizes.
    pub fn hyperparameters(&self) -> &Hyperparameters {
        match &self.source {
            GraphSource::BuiltIn(family) => &family.hyperparameters,
            GraphSource::Written(graph) => &graph.hyperparameters,
        }
    }

    /// Returns how many logits stand for tokens. The rest are padding, and must not be sampled.
    pub fn vocabulary(&self) -> usize {
        let rows = self.hyperparameters().vocabulary_rows;
        self.tokenizer().map_or(rows, |tokenizer| tokenizer.vocab_size().min(rows))
    }

    /// Returns the weights under the names that the files give them, except that experts always
    /// have their GGUF names.
    /// The host table, the draft head and the vision tower are not among them.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.weights.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// Returns the tokenizer, or `None` for a model that only takes token ids.
    pub fn tokenizer(&self) -> Option<&Tokenizer> {
        self.generation.tokenizer.as_ref()
    }

    /// Returns the chat template, or `None` for a model that only takes raw prompts.
    pub fn chat_template(&self) -> Option<&ChatTemplate> {
        self.generation.template.as_ref()
    }

    /// Returns the texts of the tokens that have a role, under names such as `eos_token`.
    pub fn named_tokens(&self) -> &std::collections::BTreeMap<String, String> {
        &self.generation.named_tokens
    }

    /// Returns the tokens that end a reply, in order of id.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.generation.stop_tokens
    }

    /// Returns the sampling settings that the model's makers recommend.
    pub fn sampling(&self) -> SamplingDefaults {
        self.generation.sampling
    }

    /// Returns the token ids of a raw prompt. See [`Tokenizer::encode`].
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.require_tokenizer()?.encode(text)
    }

    /// Returns the token ids of a document. See [`Tokenizer::encode_plain`].
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        self.require_tokenizer()?.encode_plain(text)
    }

    /// Returns the token ids of a conversation. See [`ChatTemplate::encode`].
    pub fn encode_chat(&self, chat: &Chat) -> Result<Vec<u32>> {
        Ok(self.encode_chat_with_images(chat)?.tokens)
    }

    /// Returns the token ids of a conversation, and the places of its images among them.
    pub fn encode_chat_with_images(&self, chat: &Chat) -> Result<EncodedPrompt> {
        if !chat.images.is_empty() {
            self.vision()?;
        }
        let tokenizer = self.require_tokenizer()?;
        let advice = "the model has no chat template; give it one, or use a raw prompt";
        let template =
            self.chat_template().ok_or_else(|| Error::invalid(&self.weights.place, advice))?;
        template.encode_with_images(chat, tokenizer)
    }

    fn require_tokenizer(&self) -> Result<&Tokenizer> {
        let advice = "the model has no tokenizer (in a folder, tokenizer.json); give token ids, \
                      as with `run --tokens-file`";
        self.tokenizer().ok_or_else(|| Error::invalid(&self.weights.place, advice))
    }
}

/// Warns of a fault in a vision tower that nobody asked for, and returns it as text. The model
/// still reads text.
fn warn_of_tower(error: Error) -> String {
    tracing::warn!("{error}; going on without the vision tower");
    error.to_string()
}

impl std::fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_tuple("Checkpoint")
            .field(&self.weights.place)
            .field(self.hyperparameters())
            .finish()
    }
}
