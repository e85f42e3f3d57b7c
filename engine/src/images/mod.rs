//! The images of prompts: their identity in the KV cache, their embeddings, and their rows in a step.
//!
//! A prompt has the same id at every position of every image, so the KV cache is given other ids
//! there: the [`keys`], which follow from the image's contents. Prefix reuse and the prompt cache
//! then tell images apart without knowing of them.
//!
//! Before a step that has rows of an image, the [`encoder`] runs the vision tower, unless the
//! embeddings are in its [`cache`]. [`rows`] turns them into the step's inputs.

mod cache;
mod encoder;
mod keys;
mod rows;

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use strata_core::decoder::TwoWay;
use strata_core::{Device, Graph, members};
use strata_models::{Checkpoint, Image, ImageSpan, Vision};

use crate::{Config, Engine, Error, Result};
use cache::EmbeddingCache;
pub(crate) use cache::capacity_bytes;
use encoder::ImageEncoder;
pub(crate) use encoder::tower_graph;
pub(crate) use keys::is_image_key;
pub(crate) use rows::ImageInputs;
use rows::SequenceImage;

/// All that an engine keeps for the images of a model that sees.
pub(crate) struct Images {
    vision: Arc<Vision>,
    /// It is `None` if there is no room for the tower.
    encoder: Option<ImageEncoder>,
    /// The bytes that the tower borrows from the expert cache while it runs, or 0.
    loan: usize,
    cache: EmbeddingCache,
    /// The images of the request that each sequence last ran.
    sequences: Vec<Vec<SequenceImage>>,
    /// The length of the indexer's blocks, in a model with indexed attention.
    block_len: Option<usize>,
    /// The inputs of the model's graph.
    input_names: Vec<String>,
}

/// The result of [`Engine::encode_image`].
#[non_exhaustive]
pub struct ImageEncoding {
    /// The embeddings of the image's tokens, one after another.
    pub embeddings: Vec<f32>,
    pub tokens: usize,
    pub tiles: usize,
    /// The time to decode and resize the image.
    pub preprocessing: Duration,
    /// The time from those pixels to the embeddings on the host.
    pub tower: Duration,
}

impl Images {
    /// Returns the state for a model that sees, whose tower runs on the first of its devices.
    pub fn of(
        model: &Checkpoint,
        graph: &Graph,
        device: &Arc<dyn Device>,
        config: &Config,
    ) -> Option<Self> {
        let vision = model.vision().ok()?;
        Some(Self {
            vision: vision.clone(),
            encoder: Some(ImageEncoder::new(vision.clone(), members(device)[0].clone(), config)),
            loan: 0,
            cache: EmbeddingCache::new(vision),
            sequences: (0..config.sequences).map(|_| Vec::new()).collect(),
            block_len: rows::block_len(graph),
            input_names: graph.inputs().map(|(name, _)| name.to_owned()).collect(),
        })
    }

    /// Returns the id that the model's lookups by token see in place of a key.
    pub fn row_token(&self) -> u32 {
        self.vision.row_token()
    }

    fn encoder(&mut self) -> Result<&mut ImageEncoder> {
        self.encoder.as_mut().ok_or_else(no_room)
    }
}

fn no_room() -> Error {
    let advice = "there is no room for the vision tower; try a smaller `max_image_tokens`";
    Error::NoRoom(advice.into())
}

fn takes_no_images() -> Error {
    Error::Input("the model takes no images".into())
}

/// Returns the fewest rows in a prefill chunk. An image whose rows attend both ways needs one step.
pub(crate) fn least_chunk(model: &Checkpoint) -> usize {
    let vision = model.vision().ok().filter(|vision| vision.rows().two_way != TwoWay::Nowhere);
    vision.map_or(1, |vision| vision.max_tile_tokens())
}

impl Engine {
    /// Moves the tower to `device`, on which it borrows `loan` bytes while it runs. Without a device,
    /// images are refused.
    pub(crate) fn place_tower(&mut self, device: Option<Arc<dyn Device>>, loan: usize) {
        if let Some(images) = &mut self.images {
            images.encoder = images.encoder.take().zip(device).map(|(x, device)| x.on(device));
            images.loan = loan;
        }
    }

    /// Runs an image through the vision tower, whether or not it has been seen before.
    pub fn encode_image(&mut self, image: &Image) -> Result<ImageEncoding> {
        let vision = self.images.as_ref().ok_or_else(takes_no_images)?.vision.clone();
        let started = Instant::now();
        let tiles = vision.tiles(image)?;
        let preprocessing = started.elapsed();
        let grids = vision.grids(image);
        let embeddings = self.with_tower(|images| {
            let encoder = images.encoder()?;
            let each = tiles.iter().zip(&grids).map(|(tile, &grid)| encoder.encode(tile, grid));
            Ok(each.collect::<Result<Vec<_>>>()?.concat())
        })?;
        let tower = started.elapsed() - preprocessing;
        let tokens = embeddings.len() / vision.rows().hidden_size;
        Ok(ImageEncoding { embeddings, tokens, tiles: tiles.len(), preprocessing, tower })
    }

    /// Returns the device of the vision tower, if there is one.
    pub fn tower_device(&self) -> Option<&Arc<dyn Device>> {
        Some(self.images.as_ref()?.encoder.as_ref()?.device())
    }

    /// Refuses spans that this model did not make for a prompt of `len` tokens, or cannot run.
    pub(crate) fn check_images(&self, spans: &[ImageSpan], len: usize) -> Result<()> {
        let Some(last) = spans.last() else { return Ok(()) };
        let images = self.images.as_ref().ok_or_else(takes_no_images)?;
        images.encoder.as_ref().ok_or_else(no_room)?;
        let is_own = |span: &ImageSpan| {
            images.vision.grids(&span.image).get(span.tile) == Some(&span.grid) && span.start < len
        };
        let is_in_order = || spans.is_sorted_by(|a, b| a.positions().end <= b.start);
        if !spans.iter().all(is_own) || !is_in_order() || last.positions().end >= len {
            return Err(Error::Input("the images do not suit the prompt or the model".into()));
        }
        let longest = spans.iter().map(|span| span.positions().len()).max().unwrap_or(0);
        if self.attends_both_ways() && longest > self.chunk() {
            return Err(Error::Input(format!(
                "an image's {longest} tokens have to run in one step, but prefill_chunk is {}",
                self.chunk()
            )));
        }
        Ok(())
    }

    pub(crate) fn attends_both_ways(&self) -> bool {
        self.images.as_ref().is_some_and(|images| images.vision.rows().two_way != TwoWay::Nowhere)
    }

    /// Returns the ids under which the KV cache knows a prompt.
    pub(crate) fn cache_keys(&self, prompt: &[u32], spans: &[ImageSpan]) -> Vec<u32> {
        let mut ids = prompt.to_vec();
        for (images, span) in self.images.iter().cycle().zip(spans) {
            ids[span.positions()]
                .iter_mut()
                .zip(keys::of(&images.vision, span))
                .for_each(|x| *x.0 = x.1);
        }
        ids
    }

    /// Tells a sequence the images of its new request, which has these [`Self::cache_keys`].
    pub(crate) fn attach_images(&mut self, sequence: usize, spans: &[ImageSpan], keys: &[u32]) {
        if let Some(images) = &mut self.images {
            let attach = |span: &ImageSpan| SequenceImage::new(span.clone(), keys[span.start]);
            images.sequences[sequence] = spans.iter().map(attach).collect();
        }
    }

    /// Gets the embeddings for a sequence's next step, which has these positions, and lets go of all
    /// others. Returns how many tiles had to be encoded.
    pub(crate) fn embed_images(&mut self, sequence: usize, step: Range<usize>) -> Result<usize> {
        let Some(images) = &mut self.images else { return Ok(0) };
        let mut missing = Vec::new();
        for (index, image) in images.sequences[sequence].iter_mut().enumerate() {
            let is_needed = image.span.start < step.end && step.start < image.span.positions().end;
            let held = image.embeddings.take().filter(|_| is_needed);
            image.embeddings = held.or_else(|| is_needed.then(|| images.cache.get(&image.span))?);
            missing.extend((is_needed && image.embeddings.is_none()).then_some(index));
        }
        if missing.is_empty() {
            return Ok(0);
        }
        self.with_tower(|images| {
            let mut encoded = 0;
            for index in missing {
                let span = images.sequences[sequence][index].span.clone();
                let embeddings = match images.cache.get(&span) {
                    Some(embeddings) => embeddings,
                    None => {
                        encoded += 1;
                        let embeddings = images.encoder()?.encode_span(&span)?;
                        images.cache.insert(&span, embeddings)
                    }
                };
                images.sequences[sequence][index].embeddings = Some(embeddings);
            }
            Ok(encoded)
        })
    }

    /// Runs `work` with the device to itself, and with the memory that the tower needs.
    fn with_tower<T>(&mut self, work: impl FnOnce(&mut Images) -> Result<T>) -> Result<T> {
        self.drain("making way for an image")?;
        let loan = self.images.as_ref().map_or(0, |images| images.loan);
        if loan > 0 {
            self.borrow_on_first_device(loan)?;
        }
        let images = self.images.as_mut().ok_or_else(takes_no_images)?;
        let result = work(images);
        if loan > 0 || result.is_err() {
            images.encoder.iter_mut().for_each(ImageEncoder::unload);
        }
        result
    }
}
