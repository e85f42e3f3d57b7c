//! A graph that declares itself a language model.

use std::path::Path;
use std::sync::Arc;

use strata_core::decoder::{KvCacheShape, LOGITS, Step, WANTED};
use strata_core::{Builder, DType, Dim, Op, Sizes, Value};

use super::GraphFile;
use super::eval::{Evaluator, message};
use super::open::open_files;
use crate::error::Result;
use crate::families::Hyperparameters;
use crate::formats::folder::Download;
use crate::formats::model_toml::settings::ModelSettings;
use crate::formats::weights::Weights;
use crate::text::generation_config::GenerationConfig;

/// A graph file that has been checked to be a valid language model.
pub(crate) struct LanguageGraph {
    file: Arc<GraphFile>,
    pub hyperparameters: Hyperparameters,
}

impl LanguageGraph {
    pub fn open(
        file: &Arc<GraphFile>,
        settings: &ModelSettings,
        progress: &mut dyn FnMut(Download),
    ) -> Result<(Self, Weights, GenerationConfig)> {
        if !file.is_language_model() {
            return Err(file.invalid(
                "this needs a language model, and the graph does not declare \
                 kind = \"language-model\" under [graph]",
            ));
        }
        let (weights, generation) = open_files(settings, true, progress)?;
        Ok((Self::new(file.clone(), &weights)?, weights, generation))
    }

    fn new(file: Arc<GraphFile>, weights: &Weights) -> Result<Self> {
        let header = &file.header;
        let advice = "a language model needs `max_tokens` under [graph]: its longest sequence";
        let trained_context = header.max_tokens.ok_or_else(|| file.invalid(advice))?.get();
        if !file.inputs.is_empty() || header.prompt_input.is_some() || header.truncate {
            return Err(file.invalid(
                "the engine feeds a language model: remove [inputs], `prompt_input` and `truncate`",
            ));
        }
        let g = Builder::new();
        // Pages are long enough for any blocks that the engine's can hold.
        let cache =
            KvCacheShape { dtype: DType::F32, page_size: 256, pages: 1, pages_per_sequence: 1 };
        let step = Step::declare(&g, cache)?;
        let logits = build(&file, weights, &g, &step)?;
        let graph = g.finish();
        file.warn_of_unused(weights, &graph);

        let vocabulary_rows = graph[logits].ty.shape[1].fixed().unwrap_or_default();
        let needs = [
            (step.tokens, vocabulary_rows, "logits"),
            (step.paging.positions, trained_context, "`max_tokens`"),
        ];
        // A lookup past the end of its table would give zeros in silence.
        graph.check_fixed_ids().map_err(|error| file.invalid(error))?;
        for lookup in graph.lookups().into_iter().filter(|x| x.table != step.paging.pages) {
            let Ok(len) = lookup.capacity(&Sizes::new()) else { continue };
            if let Some((_, needed, what)) = needs.iter().find(|x| x.0 == lookup.ids && x.1 > len) {
                let table = &graph[lookup.table].name;
                return Err(file
                    .invalid(format!("\"{table}\" has {len} rows, too few for {needed} {what}")));
            }
        }
        let mixes_tokens = |op: &Op| {
            matches!(op, Op::Attention { .. } | Op::BlockAttention { .. } | Op::DeltaRule(_))
        };
        let layers = graph.nodes().iter().filter(|node| mixes_tokens(&node.op));
        let name = Path::new(&file.place).file_stem().unwrap_or_default();
        let architecture = name.to_string_lossy().into_owned();
        let hyperparameters = Hyperparameters {
            architecture,
            num_layers: layers.count(),
            vocabulary_rows,
            trained_context,
        };
        Ok(Self { file, hyperparameters })
    }

    pub fn logits(&self, weights: &Weights, g: &Builder, step: &Step) -> Result<Value> {
        build(&self.file, weights, g, step)
    }
}

/// Adds the file's nodes to `g`, and returns its logits.
pub(super) fn build(
    file: &GraphFile,
    weights: &Weights,
    g: &Builder,
    step: &Step,
) -> Result<Value> {
    let mut logits = None;
    Evaluator::new(file, g, weights).with_step(step)?.build(|name, value| {
        let ty = g.type_of(value).map_err(message)?;
        let is_logits =
            matches!(&ty.shape[..], [Dim::Named(rows), Dim::Fixed(_)] if &**rows == WANTED);
        if name != LOGITS {
            return Err(format!("a language model's one output is `{LOGITS}`"));
        }
        if !is_logits || ty.dtype != DType::F32 {
            let advice = "gather(x, wanted) picks the rows";
            return Err(format!("expected f32 [{WANTED}, vocabulary], found {ty}; {advice}"));
        }
        logits = Some(value);
        Ok(())
    })?;
    logits.ok_or_else(|| file.invalid(format!("a language model needs `{LOGITS}` under [outputs]")))
}
