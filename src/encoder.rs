//! The library's interface to an embedding model or a cross-encoder.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use strata_core::{Device, DeviceInfo, Mode};
use strata_models::{EncoderInput, EncoderModel, EncoderPipeline};

use crate::function::{Function, open_device};
use crate::{Download, Error, Result, Settings};

/// A BERT-family model on a device. An embedding model turns texts into vectors, and a
/// cross-encoder scores documents for a query. Both run their inputs in batches.
///
/// ```
/// use strata_graph::Encoder;
///
/// # let path = "tests/fixtures/encoders/bert";
/// let mut encoder = Encoder::load(path)?; // a folder, a GGUF or "hf:owner/name"
/// let vectors = encoder.embed(&["A calm sea", "Fog in the harbour"])?;
/// assert_eq!(Some(vectors[1].len()), encoder.dimensions());
/// # Ok::<(), strata_graph::Error>(())
/// ```
pub struct Encoder {
    pub(crate) function: Function,
    pub(crate) pipeline: EncoderPipeline,
    truncates: bool,
}

impl Encoder {
    /// Returns whether `settings` name an encoder, rather than a language model or a graph. It
    /// downloads no weights.
    pub fn is_named_by(settings: &Settings) -> Result<bool> {
        Ok(EncoderModel::is_named_by(&settings.model)?)
    }

    /// Opens a Hugging Face folder, a GGUF file, `hf:owner/name[/file.gguf]`, or a model.toml that
    /// names one of them. The weights reach the device with the first call.
    pub fn load(model: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(&Settings::for_model(model)?, |_| {})
    }

    /// Opens the model that `settings` name. `progress` is called as files download.
    pub fn load_with(settings: &Settings, progress: impl FnMut(Download)) -> Result<Self> {
        let device = open_device(settings)?;
        Self::of_model(EncoderModel::open(&settings.model, progress)?, settings, device)
    }

    /// Opens the model on a device that is already open, such as a host program's.
    pub fn load_on(settings: &Settings, device: Arc<dyn Device>) -> Result<Self> {
        Self::of_model(EncoderModel::open(&settings.model, |_| {})?, settings, device)
    }

    fn of_model(model: EncoderModel, settings: &Settings, device: Arc<dyn Device>) -> Result<Self> {
        let function = Function::of_files(model.graph, model.files, settings, device)?;
        Ok(Self { function, pipeline: model.pipeline, truncates: false })
    }

    /// Returns the device that it runs on.
    pub fn device(&self) -> &DeviceInfo {
        self.function.device().info()
    }

    /// Returns whether batches run eagerly or from recordings.
    pub fn mode(&self) -> Mode {
        self.function.mode()
    }

    /// Returns the length of an embedding, or `None` for a cross-encoder.
    pub fn dimensions(&self) -> Option<usize> {
        self.pipeline.dimensions()
    }

    /// Returns the most tokens in a text, or in a query and a document together.
    pub fn max_tokens(&self) -> usize {
        self.pipeline.max_tokens()
    }

    /// Sets whether an input past [`Self::max_tokens`] loses its end. By default it is refused.
    pub fn set_truncate(&mut self, truncates: bool) {
        self.truncates = truncates;
    }

    /// Returns the embedding of each text.
    pub fn embed(&mut self, texts: &[impl AsRef<str>]) -> Result<Vec<Vec<f32>>> {
        if self.dimensions().is_none() {
            let problem = "a cross-encoder gives no embeddings: it scores documents for a query";
            return Err(Error::Input(problem.into()));
        }
        let prompt = self.pipeline.prompt();
        let mut inputs = Vec::new();
        for (index, text) in texts.iter().enumerate() {
            let mut ids = prompt.encode_start(text.as_ref(), self.max_tokens())?;
            self.check_len(format_args!("text {index}"), ids.len())?;
            prompt.truncate(&mut ids, self.max_tokens())?;
            inputs.push(self.pipeline.single(ids)?);
        }
        self.run(&inputs)
    }

    /// Returns how well each document answers `query`. A higher score is better.
    pub fn score(&mut self, query: &str, documents: &[impl AsRef<str>]) -> Result<Vec<f32>> {
        if self.dimensions().is_some() {
            let problem = "an embedding model scores no documents: that takes a cross-encoder";
            return Err(Error::Input(problem.into()));
        }
        let query = self.pipeline.encode_part(query)?;
        let overhead = self.pipeline.pair_overhead()?;
        let mut inputs = Vec::new();
        for (index, document) in documents.iter().enumerate() {
            let document = self.pipeline.encode_part(document.as_ref())?;
            let len = overhead + query.len() + document.len();
            self.check_len(format_args!("document {index} with the query"), len)?;
            inputs.push(self.pipeline.pair(&query, &document, self.max_tokens())?);
        }
        Ok(self.run(&inputs)?.concat())
    }

    fn check_len(&self, what: fmt::Arguments, len: usize) -> Result<()> {
        let limit = self.max_tokens();
        if len <= limit || self.truncates {
            return Ok(());
        }
        Err(Error::Input(format!(
            "{what} has at least {len} tokens, and the model takes {limit}; shorten it, or turn on \
             `truncate` to have its end left out"
        )))
    }

    /// Returns the result of each input. A score is a list of one number.
    pub(crate) fn run(&mut self, inputs: &[EncoderInput]) -> Result<Vec<Vec<f32>>> {
        let mut results = Vec::new();
        for batch in self.pipeline.batches(inputs) {
            let outputs = self.function.run(&self.pipeline.pack(batch)?)?;
            let output = outputs[EncoderModel::OUTPUT].to_f32();
            // Pooling or an activation could hide a value that is not finite.
            if !output.iter().all(|x| x.is_finite()) {
                let problem = "the encoder's output is not finite: the weights are damaged, or the \
                               device computed them wrongly";
                return Err(strata_core::Error::Wrong(problem.into()).into());
            }
            results.extend(self.pipeline.unpack(batch, &output));
        }
        Ok(results)
    }
}

impl fmt::Debug for Encoder {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Encoder").field(self.device()).finish()
    }
}
