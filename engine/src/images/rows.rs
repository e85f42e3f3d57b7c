//! The inputs that tell a language model which rows of a step are images, and where all rows lie.

use std::ops::Range;
use std::sync::Arc;

use strata_core::decoder::{
    AXIS_POSITIONS, BLOCK_POSITIONS, IMAGE_EMBEDDINGS, IS_IMAGE, SPAN_ENDS,
};
use strata_core::{Graph, Op, PADDING, Program};
use strata_models::ImageSpan;

use super::{Images, is_image_key};
use crate::kv_cache::{KvCache, SlotMapping};
use crate::{Error, Result};

/// One span of a sequence's prompt.
pub(super) struct SequenceImage {
    pub span: ImageSpan,
    /// The KV cache's key for its first position.
    first_key: u32,
    /// Its embeddings, while a step needs them.
    pub embeddings: Option<Arc<[f32]>>,
}

impl SequenceImage {
    pub fn new(span: ImageSpan, first_key: u32) -> Self {
        Self { span, first_key, embeddings: None }
    }
}

/// What a step writes for a model that sees.
#[derive(Default)]
pub(crate) struct ImageInputs {
    /// The inputs of ids, each with its name and the value of a padding row.
    pub ids: Vec<(&'static str, Vec<u32>, u32)>,
    /// Each run of an image's rows: where it starts in the input, and its part of the embeddings.
    runs: Vec<(usize, Arc<[f32]>, Range<usize>)>,
}

impl ImageInputs {
    pub fn write_embeddings(&self, program: &Program) -> Result<()> {
        for (start, embeddings, part) in &self.runs {
            program.write_f32(IMAGE_EMBEDDINGS, *start, &embeddings[part.clone()])?;
        }
        Ok(())
    }
}

/// Returns the length of the blocks that a graph's indexer chooses among, if it has one.
pub(super) fn block_len(graph: &Graph) -> Option<usize> {
    graph.nodes().iter().find_map(|node| match node.op {
        Op::TopBlocks { blocks, .. } => Some(blocks.len),
        _ => None,
    })
}

impl Images {
    /// Returns the inputs for a step's rows, and replaces the keys among its `tokens`.
    pub fn inputs(
        &self,
        kv_cache: &KvCache,
        mapping: &SlotMapping,
        tokens: &mut [u32],
    ) -> Result<ImageInputs> {
        let hidden_size = self.vision.rows().hidden_size;
        let mut inputs = ImageInputs::default();
        let mut is_image = vec![0; tokens.len()];
        let mut span_ends = vec![PADDING; tokens.len()];
        let mut axes = Vec::new();
        let mut block_axes = Vec::new();
        for (row, token) in tokens.iter_mut().enumerate() {
            let sequence = mapping.sequences[row] as usize;
            let position = mapping.positions[row] as usize;
            // The sequence may since have been cut back, and continued without a request.
            let keys = kv_cache.tokens(sequence);
            let is_there =
                |image: &&SequenceImage| keys.get(image.span.start) == Some(&image.first_key);
            let images = || self.sequences[sequence].iter().take_while(is_there);
            axes.push(axis_positions(images(), position));
            block_axes
                .extend(self.block_len.map(|len| axis_positions(images(), position / len * len)));
            if !is_image_key(*token) {
                continue;
            }
            let image = images().find(|image| image.span.positions().contains(&position));
            let (span, embeddings) = (image.and_then(|x| Some((&x.span, x.embeddings.as_ref()?))))
                .ok_or_else(|| Error::internal("a row of an image has no embedding"))?;
            let offset = (position - span.start) * hidden_size;
            match inputs.runs.last_mut() {
                Some((start, own, part))
                    if Arc::ptr_eq(own, embeddings)
                        && (part.end, *start + part.len()) == (offset, row * hidden_size) =>
                {
                    part.end += hidden_size;
                }
                _ => inputs.runs.push((
                    row * hidden_size,
                    embeddings.clone(),
                    offset..offset + hidden_size,
                )),
            }
            *token = self.row_token();
            is_image[row] = 1;
            span_ends[row] = span.positions().end as u32 - 1;
        }
        inputs.ids = vec![(IS_IMAGE, is_image, 0), (SPAN_ENDS, span_ends, PADDING)];
        for (names, positions) in [(AXIS_POSITIONS, axes), (BLOCK_POSITIONS, block_axes)] {
            let on_axis = |axis: usize| positions.iter().map(|all| all[axis] as u32).collect();
            inputs.ids.extend([0, 1, 2].map(|axis| (names[axis], on_axis(axis), 0)));
        }
        inputs.ids.retain(|(name, ..)| self.input_names.iter().any(|own| own == name));
        Ok(inputs)
    }
}

/// Returns where a position lies in time, downwards and across (arXiv:2409.12191). An image is one
/// moment, and the text after it goes on from its longer side.
fn axis_positions<'a>(
    images: impl Iterator<Item = &'a SequenceImage>,
    position: usize,
) -> [usize; 3] {
    let mut saved = 0;
    for span in images.map(|image| &image.span).take_while(|span| span.start <= position) {
        let [rows, columns] = span.grid;
        let index = position - span.start;
        if index < rows * columns {
            let time = span.start - saved;
            return [time, time + index / columns, time + index % columns];
        }
        saved += rows * columns - rows.max(columns);
    }
    [position - saved; 3]
}
