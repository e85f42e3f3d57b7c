//! A graph's files, and the graphs that are not language models.

use std::collections::HashSet;

use strata_core::{Builder, DType, Graph, Op, Tensor};

use super::eval::{Evaluator, message};
use super::{GraphFile, GraphHeader, unknown};
use crate::error::{Error, Result};
use crate::families;
use crate::formats::folder::{Download, Folder};
use crate::formats::mapped::WeightFiles;
use crate::formats::metadata::Metadata;
use crate::formats::model_toml::settings::ModelSettings;
use crate::formats::weights::{WeightFormat, Weights};
use crate::formats::{gguf, onnx, safetensors};
use crate::nn::EncoderBatch;
use crate::text::generation_config::GenerationConfig;
use crate::text::tokenizer::Tokenizer;

/// A graph from an ONNX file, or from a model.toml that is not a language model. Its weights are
/// mapped, not read.
#[derive(Debug)]
#[non_exhaustive]
pub struct GraphModel {
    pub graph: Graph,
    /// Present if the file names a `prompt_input`.
    pub prompt: Option<PromptInput>,
    /// The files that hold the weights.
    pub files: WeightFiles,
}

/// How text becomes one of a graph's inputs.
#[derive(Clone, Debug)]
pub struct PromptInput {
    place: String,
    input: String,
    tokenizer: Tokenizer,
    max_tokens: Option<usize>,
    truncate: bool,
}

impl GraphModel {
    /// Builds the graph in `settings`. `progress` is called as files download.
    pub fn open(settings: &ModelSettings, mut progress: impl FnMut(Download)) -> Result<Self> {
        if settings.graph.is_none() && settings.is_onnx() {
            let (graph, weights) = onnx::read(settings, &mut progress)?;
            return Ok(Self { graph, prompt: None, files: weights.files });
        }
        let Some(file) = settings.graph.as_deref().filter(|file| !file.is_language_model()) else {
            let problem = "this is a language model: it takes a prompt, not inputs and outputs";
            return Err(Error::invalid("[model]", problem));
        };
        let GraphHeader { prompt_input, max_tokens, truncate, .. } = &file.header;
        if file.outputs.is_empty() {
            return Err(file.invalid("the graph needs a line under [outputs]"));
        }
        if (max_tokens.is_some() && prompt_input.is_none()) || (*truncate && max_tokens.is_none()) {
            let needs = "`truncate` needs `max_tokens`, which needs `prompt_input`";
            return Err(file.invalid(format!("{needs} or kind = \"language-model\"")));
        }
        let (weights, generation) = open_files(settings, prompt_input.is_some(), &mut progress)?;
        let g = Builder::new();
        Evaluator::new(file, &g, &weights).build(|name, x| g.output(name, x).map_err(message))?;
        let graph = g.finish();
        file.warn_of_unused(&weights, &graph);
        let prompt = |input: &String| PromptInput::new(file, &graph, input, generation.tokenizer);
        let prompt = prompt_input.as_ref().map(prompt).transpose()?;
        Ok(Self { graph, prompt, files: weights.files })
    }
}

impl PromptInput {
    fn new(
        file: &GraphFile,
        graph: &Graph,
        input: &str,
        tokenizer: Option<Tokenizer>,
    ) -> Result<Self> {
        let error_at = |problem: &str| file.invalid(format!("`prompt_input`: {problem}"));
        let names = graph.inputs().map(|(name, _)| name);
        let ty =
            &graph[graph.input(input).map_err(|_| error_at(&unknown("input", input, names)))?].ty;
        if ty.dtype != DType::U32 || ty.shape.len() != 1 {
            return Err(error_at(&format!("\"{input}\" is {ty}, but token ids are u32 [tokens]")));
        }
        Ok(Self {
            place: file.place.clone(),
            input: input.into(),
            tokenizer: tokenizer.ok_or_else(|| error_at("the weights come with no tokenizer"))?,
            max_tokens: file.header.max_tokens.map(usize::from),
            truncate: file.header.truncate,
        })
    }

    /// Returns the input of a built-in encoder, which takes up to `max_tokens`.
    pub(crate) fn of_encoder(place: &str, tokenizer: Tokenizer, max_tokens: usize) -> Self {
        let input = EncoderBatch::IDS.into();
        Self {
            place: place.into(),
            input,
            tokenizer,
            max_tokens: Some(max_tokens),
            truncate: false,
        }
    }

    /// Returns the name of the input.
    pub fn name(&self) -> &str {
        &self.input
    }

    /// Returns the most tokens that the graph takes, if its file says.
    pub fn max_tokens(&self) -> Option<usize> {
        self.max_tokens
    }

    /// Returns the ids of `text`, with the special tokens that the model expects around it. A text
    /// that is too long is refused, unless the file sets `truncate`.
    pub fn encode(&self, text: &str) -> Result<Tensor> {
        let most = self.max_tokens.unwrap_or(usize::MAX);
        let mut ids = self.encode_start(text, most)?;
        if ids.len() > most {
            let excess =
                format!("the text has at least {} tokens, and `max_tokens` is {most}", ids.len());
            if !self.truncate {
                let advice = "shorten it, or set `graph.truncate` to true to have its end left out";
                return Err(Error::invalid(&self.place, format!("{excess}; {advice}")));
            }
            tracing::warn!("{excess}: its end is left out");
            self.truncate(&mut ids, most)?;
        }
        Ok(Tensor::from_u32(&[ids.len()], ids)?)
    }

    /// Returns the ids of `text`. Of a very long text, only a start with more than `tokens` ids is
    /// encoded.
    pub fn encode_start(&self, text: &str, tokens: usize) -> Result<Vec<u32>> {
        let start = self.tokenizer.prefix_over_limit(text, tokens)?.map(|(start, _)| start);
        let ids = match start.map(|start| self.tokenizer.encode(start)).transpose()? {
            Some(ids) if ids.len() > tokens => ids,
            _ => self.tokenizer.encode(text)?,
        };
        if ids.is_empty() {
            return Err(Error::invalid(&self.place, "the text has no tokens"));
        }
        Ok(ids)
    }

    /// Cuts `ids` to at most `len`, and keeps the special tokens that close them.
    pub fn truncate(&self, ids: &mut Vec<u32>, len: usize) -> Result<()> {
        if ids.len() > len {
            let last = ids.iter().rev().take(self.tokenizer.closing_len()?.min(len));
            let closing = last.take_while(|&&id| self.tokenizer.is_special(id)).count();
            ids.drain(len - closing..ids.len() - closing);
        }
        Ok(())
    }
}

/// Opens the weights that `settings` names, if any. With `for_text` it reads the tokenizer and the
/// chat template too.
pub(super) fn open_files(
    settings: &ModelSettings,
    for_text: bool,
    progress: &mut dyn FnMut(Download),
) -> Result<(Weights, GenerationConfig)> {
    settings.refuse_adapters("a written graph")?;
    let Some(location) = &settings.weights else {
        return Ok((
            Weights::new("[model]", WeightFormat::Safetensors),
            GenerationConfig::default(),
        ));
    };
    let (mut folder, file) = Folder::locate(location, progress)?;
    let stacks_experts = settings.graph.as_ref().is_some_and(|file| file.header.stack_experts);
    let mut weights = match file {
        Some(file) if file.ends_with(".safetensors") => safetensors::read_one(&mut folder, &file)?,
        Some(file) if settings.is_onnx() => onnx::read_weights(&mut folder, &file)?,
        Some(file) => {
            let (mut metadata, mut weights) = gguf::read(&mut folder, &file)?;
            if stacks_experts {
                families::ollama::translate(&mut metadata, &mut weights)?;
                families::from_gguf(&metadata, &weights)?.arrange(&mut weights)?;
            }
            let generation =
                for_text.then(|| GenerationConfig::from_gguf(&metadata)).transpose()?;
            return Ok((weights, generation.unwrap_or_default()));
        }
        None => safetensors::read(&mut folder)?,
    };
    if stacks_experts {
        let config =
            families::text_settings(Metadata::read_json(&folder.require("config.json")?)?)?;
        crate::vision::open::take_tower(&mut weights)?;
        families::from_config(&config)?.arrange(&mut weights)?;
    }
    let generation = for_text.then(|| {
        let config = folder.optional_json("config.json")?;
        GenerationConfig::from_folder(&mut folder, &families::text_settings(config)?)
    });
    Ok((weights, generation.transpose()?.unwrap_or_default()))
}

impl GraphFile {
    /// Warns of weights that the graph does not use, which are often a layer or a bias that the
    /// file forgot.
    pub(super) fn warn_of_unused(&self, weights: &Weights, graph: &Graph) {
        let patterns = &self.header.unused_weights;
        let is_listed = |name: &str| patterns.iter().any(|pattern| matches(pattern, name));
        let unused: Vec<_> = unused(weights, graph).filter(|name| !is_listed(name)).collect();
        if let [first, ..] = unused[..] {
            tracing::warn!(
                "{}: the graph leaves out {} of the weights, such as `{first}`; if that is meant, \
                 list them in `unused_weights` under [graph]",
                self.place,
                unused.len()
            );
        }
    }
}

pub(super) fn unused<'a>(weights: &'a Weights, graph: &'a Graph) -> impl Iterator<Item = &'a str> {
    let constants = graph.nodes().iter().filter(|node| matches!(node.op, Op::Constant(_)));
    let used: HashSet<_> = constants.map(|node| node.name.as_str()).collect();
    weights.tensors.keys().map(String::as_str).filter(move |name| !used.contains(name))
}

/// Returns whether `name` matches `pattern`, in which a `*` stands for one of the parts between
/// dots.
fn matches(pattern: &str, name: &str) -> bool {
    pattern.split('.').count() == name.split('.').count()
        && pattern.split('.').zip(name.split('.')).all(|(want, part)| want == "*" || want == part)
}
