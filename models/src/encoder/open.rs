//! Recognizes an encoder's files, and builds its graph from them.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use strata_core::{Builder, Graph};
use tracing::subscriber::{NoSubscriber, with_default};

use super::batch;
use super::head::{Activation, Head, Pooling};
use super::pipeline::EncoderPipeline;
use super::sentence_transformers::Modules;
use crate::error::{Error, Result};
use crate::families::bert::{Bert, MODEL_TYPES};
use crate::formats::folder::{Download, Folder, hub_address};
use crate::formats::mapped::WeightFiles;
use crate::formats::metadata::Metadata;
use crate::formats::model_toml::settings::ModelSettings;
use crate::formats::weights::Weights;
use crate::formats::{gguf, preview, safetensors};
use crate::nn::EncoderBatch;
use crate::text::tokenizer::Tokenizer;

/// The start of a GGUF that holds its first key.
const LEADING_BYTES: usize = 1024;

/// An embedding model or a cross-encoder. Its weights are mapped, not read.
#[derive(Debug)]
#[non_exhaustive]
pub struct EncoderModel {
    /// It takes what [`EncoderPipeline::pack`] gives, and has the one output [`Self::OUTPUT`].
    pub graph: Graph,
    pub pipeline: EncoderPipeline,
    /// The files that hold the weights.
    pub files: WeightFiles,
}

/// What either file format says of an encoder.
struct Description {
    bert: Bert,
    head: Head,
    tokenizer: Tokenizer,
    /// The length that the model's makers cut inputs to.
    max_tokens: Option<usize>,
    has_segments: bool,
}

impl EncoderModel {
    /// The name of the graph's output.
    pub const OUTPUT: &str = "output";

    /// Returns whether `settings` name an encoder. It reads config.json or the start of a GGUF, and
    /// downloads no weights. Files that cannot be read are left for a loader to report.
    pub fn is_named_by(settings: &ModelSettings) -> Result<bool> {
        let (None, Some(location)) = (&settings.graph, &settings.weights) else { return Ok(false) };
        match architecture(location) {
            Ok(name) => Ok(MODEL_TYPES.contains(&name.as_str())),
            Err(error @ Error::Download { .. }) => Err(error),
            Err(_) => Ok(false),
        }
    }

    /// Returns whether the files on disk, those in the Hub's cache included, are an encoder's. It
    /// returns `None` if they are absent or cannot be read.
    pub fn is_on_disk(settings: &ModelSettings) -> Option<bool> {
        let (None, Some(location)) = (&settings.graph, &settings.weights) else {
            return Some(false);
        };
        let name = architecture(&path_on_disk(location)?).ok()?;
        (!name.is_empty()).then(|| MODEL_TYPES.contains(&name.as_str()))
    }

    /// Opens an encoder if the files on disk are enough. It does not use the network.
    pub fn open_from_disk(settings: &ModelSettings) -> Option<Self> {
        let weights = Some(path_on_disk(settings.weights.as_ref()?)?);
        let settings = ModelSettings { weights, ..ModelSettings::default() };
        // Any warning will come again when the model is loaded.
        with_default(NoSubscriber::new(), || Self::open(&settings, |_| {})).ok()
    }

    /// Opens the weights that `settings` name. `progress` is called as files download.
    pub fn open(settings: &ModelSettings, mut progress: impl FnMut(Download)) -> Result<Self> {
        settings.refuse_adapters("an encoder")?;
        let (None, Some(location)) = (&settings.graph, &settings.weights) else {
            return Err(Error::invalid("[model]", "an encoder needs `weights`, and no graph"));
        };
        let (mut folder, file) = Folder::locate_within(location, settings.room, &mut progress)?;
        let Some(file) = file else {
            let description = Description::of_folder(&mut folder)?;
            let mut weights = safetensors::read(&mut folder)?;
            description.bert.arrange(&mut weights, description.classifies())?;
            return description.build(weights, settings.context);
        };
        let from_gguf = |metadata: Metadata, weights: Weights| {
            Description::of_gguf(&metadata, &weights)?.build(weights, settings.context)
        };
        preview::judge(&mut folder, &file, |keys, weights| from_gguf(keys, weights).map(drop))?;
        let (metadata, weights) = gguf::read(&mut folder, &file)?;
        from_gguf(metadata, weights)
    }
}

/// Returns the path of a model's GGUF or folder, unless that would need a download.
fn path_on_disk(location: &Path) -> Option<PathBuf> {
    let Some(name) = hub_address(location) else { return Some(location.into()) };
    let mut progress = |_: Download| {};
    let (mut folder, file) = Folder::locate_cached(&name, &mut progress).ok()?;
    let name = file.as_deref().unwrap_or("config.json");
    if folder.needs_download(name) {
        return None;
    }
    let path = folder.require(name).ok()?;
    if file.is_some() { Some(path) } else { path.parent().map(Path::to_owned) }
}

/// Returns a folder's `model_type`, or a GGUF's architecture.
fn architecture(location: &Path) -> Result<String> {
    let mut progress = |_: Download| {};
    let (mut folder, file) = Folder::locate(location, &mut progress)?;
    let Some(file) = file else {
        return folder.optional_json("config.json")?.require("model_type");
    };
    let mut start = Vec::new();
    let is_remote = folder.needs_download(&file);
    if is_remote {
        folder.peek(&file, LEADING_BYTES, &mut start)?;
    } else {
        let path = folder.require(&file)?;
        // Reading a pipe would wait, and would take its bytes.
        if !path.is_file() {
            return Ok(String::new());
        }
        let read = |file: File| file.take(LEADING_BYTES as u64).read_to_end(&mut start);
        File::open(&path).and_then(read).map_err(Error::io(&path))?;
    }
    let keys = match gguf::leading_architecture(&file, &start) {
        Some(keys) => keys,
        None if is_remote => Metadata::default(),
        None => gguf::read(&mut folder, &file)?.0,
    };
    keys.require("general.architecture")
}

impl Description {
    fn of_folder(folder: &mut Folder) -> Result<Self> {
        let config = Metadata::read_json(&folder.require("config.json")?)?;
        let bert = Bert::from_config(&config)?;
        let modules = Modules::read(folder, &config)?;
        let settings = folder.optional_json("tokenizer_config.json")?;
        settings.expect("truncation_side", "right")?;
        let path = folder.require("tokenizer.json")?;
        let tokenizer = Tokenizer::from_json(&path, "", &settings, std::iter::empty())?
            .with_encoder_settings(&settings, modules.lowercases)?;
        // A tokenizer with no limit has 1e30 here.
        let model_max_length = settings.positive("model_max_length")?.map(|x| x.ceil() as usize);
        let inputs: Option<Vec<&str>> = settings.get("model_input_names")?;
        let has_segments = bert.padding_id.is_none()
            && inputs.is_none_or(|names| names.contains(&"token_type_ids"));
        let max_tokens = modules.max_seq_length.or(model_max_length);
        Ok(Self { bert, head: modules.head, tokenizer, max_tokens, has_segments })
    }

    /// A GGUF records neither normalization nor a score's activation, so these are the usual ones.
    fn of_gguf(file: &Metadata, weights: &Weights) -> Result<Self> {
        let bert = Bert::from_gguf(file, weights)?;
        let key = "bert.pooling_type";
        let embedding = |pooling| Head::Embedding { pooling, normalizes: true };
        let has_classifier = weights.contains("cls.output.weight");
        let head = match file.get::<u32>(key)? {
            Some(1) => embedding(Pooling::Mean),
            Some(2) => embedding(Pooling::Cls),
            Some(3) => embedding(Pooling::Last),
            None | Some(0 | 4) if has_classifier => Head::Score(Activation::Sigmoid),
            None => return Err(file.missing(key)),
            _ => return Err(file.unsupported(key, &["1 (mean)", "2 (CLS)", "3 (last token)"])),
        };
        if matches!(head, Head::Score(_)) && !weights.contains("cls.weight") {
            return Err(file.invalid(
                "this cross-encoder lacks its pooler, which llama.cpp's converter leaves out, so \
                 its scores would be wrong; use the model's safetensors folder",
            ));
        }
        if weights.contains("dense_2.weight") {
            return Err(Error::unsupported(&file.place, "a Dense module", &[]));
        }
        let tokenizer = Tokenizer::from_encoder_gguf(file)?;
        Ok(Self { bert, head, tokenizer, max_tokens: None, has_segments: true })
    }

    fn classifies(&self) -> bool {
        matches!(self.head, Head::Score(_))
    }

    /// Builds the graph. A `context` takes the place of the model's own limit on tokens.
    fn build(self, weights: Weights, context: Option<usize>) -> Result<EncoderModel> {
        let positions = self.bert.max_tokens();
        if let Some(context) = context.filter(|&context| context > positions) {
            let problem =
                format!("the context is {context}, but the model has {positions} positions");
            return Err(Error::invalid(&weights.place, problem));
        }
        let shape = batch::shape(context.or(self.max_tokens).unwrap_or(positions).min(positions));
        let g = Builder::new();
        let batch = EncoderBatch::declare(&g, shape)?;
        let output = self.bert.forward(&g, &weights, &batch, self.classifies())?;
        g.output(EncoderModel::OUTPUT, output)?;
        let pipeline = EncoderPipeline {
            place: weights.place,
            has_segments: self.has_segments && self.bert.type_vocab_size > 1,
            bert: self.bert,
            head: self.head,
            shape,
            tokenizer: self.tokenizer,
        };
        Ok(EncoderModel { graph: g.finish(), pipeline, files: weights.files })
    }
}
