//! From an image file to the embeddings that stand for it in a prompt.
//!
//! An [`Image`] is a checked file. A model's [`processor`] says how large it becomes, into which
//! tiles it is cut, and which tokens surround each tile in the prompt. Each tile is an
//! [`ImageSpan`] of that prompt. Its pixels become the [`inputs`] of the [`tower`], a static graph
//! that gives one embedding for each of the span's tokens.
//!
//! [`open`] reads all of that from a checkpoint or from an `mmproj` GGUF, which [`projector`] finds.

mod image;
mod inputs;
mod names;
pub(crate) mod open;
mod pixels;
pub(crate) mod processor;
pub(crate) mod projector;
mod tower;

use std::sync::Arc;

use strata_core::decoder::ImageRows;
use strata_core::{DType, Graph, Sizes, Tensor};

pub use self::image::{Image, ImageDigest};
use crate::error::Result;
use crate::formats::mapped::WeightFiles;
use crate::formats::weights::Weights;
pub use pixels::Pixels;
use processor::ImageProcessor;
use tower::Tower;

/// The part of a model that sees: how it prepares images, and its vision tower.
pub struct Vision {
    pub(crate) processor: Arc<ImageProcessor>,
    tower: Tower,
    weights: Weights,
    rows: ImageRows,
    row_token: u32,
}

/// The kinds of vision tower, each with its own way of preparing an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    /// SmolVLM and Idefics3.
    Idefics3,
    /// Qwen3.5 and later.
    Qwen,
    Gemma3,
    Gemma4,
}

/// The tokens of a prompt that stand for one tile of an image. Most models take an image as one
/// tile.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ImageSpan {
    pub image: Image,
    /// The tile's index among those of the image.
    pub tile: usize,
    /// The position of its first token.
    pub start: usize,
    /// Its rows and columns of tokens.
    pub grid: [usize; 2],
}

impl ImageSpan {
    /// Returns the positions of its tokens.
    pub fn positions(&self) -> std::ops::Range<usize> {
        self.start..self.start + self.grid[0] * self.grid[1]
    }
}

/// The token ids of a prompt, and the runs of them that stand for images.
#[derive(Clone, Debug, Default)]
pub struct EncodedPrompt {
    pub tokens: Vec<u32>,
    /// The spans, in the order of their positions.
    pub images: Vec<ImageSpan>,
}

impl From<Vec<u32>> for EncodedPrompt {
    fn from(tokens: Vec<u32>) -> Self {
        Self { tokens, images: Vec::new() }
    }
}

impl Vision {
    /// The tower's output: `[tokens, hidden_size]`.
    pub const OUTPUT: &str = "embeddings";

    /// Returns how the language model treats the rows of an image.
    pub fn rows(&self) -> ImageRows {
        self.rows
    }

    /// Returns the id that the language model's lookups by token see in the rows of an image.
    pub fn row_token(&self) -> u32 {
        self.row_token
    }

    /// Returns the most tokens in one tile.
    pub fn max_tile_tokens(&self) -> usize {
        self.processor.max_tile_tokens()
    }

    /// Returns the rows and columns of tokens in each of an image's tiles.
    pub fn grids(&self, image: &Image) -> Vec<[usize; 2]> {
        self.processor.grids(image.size())
    }

    /// Decodes an image, and resizes it and cuts it as the model's own processor does.
    pub fn tiles(&self, image: &Image) -> Result<Vec<Pixels>> {
        Ok(self.processor.tiles(image.decode()?))
    }

    /// Builds the tower, with keys and values of the type `kv`. Its attention is divided into
    /// launches of about `launch_flops` or less, if that is given.
    pub fn graph(&self, kv: DType, launch_flops: Option<f64>) -> Result<Graph> {
        self.tower.graph(&self.weights, self.max_tile_tokens(), kv, launch_flops)
    }

    /// Returns the tower's named sizes, for tiles of up to `tokens` tokens.
    pub fn sizes(&self, tokens: usize) -> Sizes {
        self.tower.sizes(tokens)
    }

    /// Returns the tower's inputs for a tile, padded to [`Self::sizes`] for `tokens`.
    pub fn inputs(&self, tile: &Pixels, tokens: usize) -> Result<Vec<(&'static str, Tensor)>> {
        inputs::of_tile(self, tile, tokens)
    }

    /// Describes all that an image's embeddings depend on, apart from the weights.
    pub fn settings(&self) -> String {
        format!("{:?} {:?}", self.processor, self.tower)
    }

    /// Returns the files that hold the tower's weights.
    pub fn files(&self) -> &WeightFiles {
        &self.weights.files
    }
}
