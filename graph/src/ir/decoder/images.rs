//! The inputs through which the rows of images enter a language model.

use super::step::{Step, TOKENS, shared_ids};
use crate::{Attention, Builder, DType, Result, Tensor, Value, dims};

/// Input `[tokens]`: 1 for a row of an image, and 0 for any other.
pub const IS_IMAGE: &str = "is_image";
/// Input `[tokens, hidden_size]`: the embedding of each row of an image. The other rows may hold
/// any finite values.
pub const IMAGE_EMBEDDINGS: &str = "image_embeddings";
/// Input `[tokens]`: the last position of the image that a row is in, or [`crate::PADDING`].
pub const SPAN_ENDS: &str = "span_ends";
/// Inputs `[tokens]`: each row's position for RoPE in time, down the image and across it.
pub const AXIS_POSITIONS: [&str; 3] = ["time_positions", "row_positions", "column_positions"];
/// Inputs `[tokens]`: the same for the first token of each row's block, in indexed attention.
pub const BLOCK_POSITIONS: [&str; 3] =
    ["block_time_positions", "block_row_positions", "block_column_positions"];

/// How a language model treats the rows of an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImageRows {
    /// The length of a row's embedding.
    pub hidden_size: usize,
    pub two_way: TwoWay,
    /// How many of RoPE's pairs each axis has, if the rows have positions on three axes.
    pub rope_sections: Option<[usize; 3]>,
}

/// The layers in which a row of an image also attends to the later rows of that image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TwoWay {
    Nowhere,
    WindowLayers,
    AllLayers,
}

impl Step {
    /// Returns the embeddings `x [tokens, hidden_size]` with those of images in their rows. A step
    /// without [`Self::images`] returns `x` itself.
    pub fn with_image_embeddings(&self, g: &Builder, x: Value) -> Result<Value> {
        let Some(images) = self.images else { return Ok(x) };
        let embeddings =
            g.input(IMAGE_EMBEDDINGS, DType::F32, dims![TOKENS, images.hidden_size])?;
        let one_hot = g.constant("one_hot", Tensor::from_f32(&[2, 2], vec![1.0, 0.0, 0.0, 1.0])?);
        let masks = g.gather(one_hot, shared_ids(g, IS_IMAGE, dims![TOKENS])?)?;
        let text = g.mul(x, g.slice(masks, 1, 0..1)?)?;
        g.add(text, g.mul(embeddings, g.slice(masks, 1, 1..2)?)?)
    }

    /// Returns the inputs `names`, which are [`AXIS_POSITIONS`] or [`BLOCK_POSITIONS`].
    pub fn axis_positions(&self, g: &Builder, names: [&str; 3]) -> Result<[Value; 3]> {
        let [time, row, column] = names.map(|name| shared_ids(g, name, dims![TOKENS]));
        Ok([time?, row?, column?])
    }

    /// Returns the input [`SPAN_ENDS`], if a layer with these settings attends both ways.
    pub(super) fn span_ends(&self, g: &Builder, settings: &Attention) -> Result<Option<Value>> {
        let is_two_way = self.images.is_some_and(|images| match images.two_way {
            TwoWay::Nowhere => false,
            TwoWay::WindowLayers => settings.window.is_some(),
            TwoWay::AllLayers => true,
        });
        is_two_way.then(|| shared_ids(g, SPAN_ENDS, dims![TOKENS])).transpose()
    }
}
