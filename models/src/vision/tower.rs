//! The graph of a vision transformer (arXiv:2010.11929), and of the projector after it.
//!
//! The host cuts a tile into patches, so the first convolution is a matrix product. A tile is padded
//! to the size of its program, and attention hides the padding as it does in a text encoder: every
//! patch attends to a paged cache up to the tile's last patch.

use strata_core::decoder::TOKENS;
use strata_core::{
    Attention, Binary, Builder, DType, Graph, Paging, Reduce, RopeStyle, Sizes, Unary, Value, dims,
};

use super::inputs::{self, PAGE_SIZE, PATCHES};
use super::{Kind, Vision};
use crate::error::Result;
use crate::formats::weights::Weights;
use crate::nn::{LayerNorm, Linear, Params, RmsNorm, Rope};

/// Attention runs on a GPU's matrix units only for heads whose length divides by this.
const HEAD_MULTIPLE: usize = 16;

/// The sizes of a vision tower. It reads tensors by the names that an `mmproj` GGUF gives them.
#[derive(Debug)]
pub(super) struct Tower {
    pub kind: Kind,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_layers: usize,
    pub num_heads: usize,
    pub eps: f32,
    /// The side of a patch, in pixels.
    pub patch_size: usize,
    /// The side of the square of patches that becomes one token.
    pub merge_size: usize,
    /// The side of the grid of position embeddings. Gemma 4 has this many for each axis instead.
    pub position_side: usize,
    /// The base of RoPE, in a tower that has it.
    pub rope_theta: Option<f64>,
    /// The language model's `hidden_size`.
    pub output_size: usize,
    /// What is subtracted from each channel on a scale of 0 to 1, and what it is then divided by.
    pub mean: [f32; 3],
    pub deviation: [f32; 3],
}

/// What the layers of a tower share.
struct Shared {
    /// The rotations for each patch's row and for its column.
    rotations: Option<[Value; 2]>,
    slots: Value,
    paging: Paging,
    /// The latest keys and values of each group of heads that attends in one launch. No layer needs
    /// an earlier one's, so all use the same caches.
    caches: Vec<[Value; 2]>,
}

impl Shared {
    /// Adds attention among all patches, with a launch for each group of heads.
    fn attend(&mut self, g: &Builder, qkv: [Value; 3], heads: usize, scale: f32) -> Result<Value> {
        let each = heads / self.caches.len();
        let mut results = Vec::new();
        for (group, cache) in self.caches.iter_mut().enumerate() {
            let own = |x| match each == heads {
                true => Ok(x),
                false => g.slice(x, 1, group * each..(group + 1) * each),
            };
            let q = own(qkv[0])?;
            let k = g.scatter(cache[0], own(qkv[1])?, self.slots)?;
            let v = g.scatter(cache[1], own(qkv[2])?, self.slots)?;
            *cache = [k, v];
            results.push(g.paged_attention([q, k, v], self.paging, None, Attention::new(scale))?);
        }
        Ok(results[1..].iter().try_fold(results[0], |all, &more| g.concat(all, more, 1))?)
    }
}

impl Tower {
    pub fn sizes(&self, tokens: usize) -> Sizes {
        Sizes::new().with(TOKENS, tokens).with(PATCHES, tokens * self.merge_size.pow(2))
    }

    /// Returns the patches along each side of a square tile, or `None` if tiles differ in size.
    pub fn fixed_side(&self) -> Option<usize> {
        matches!(self.kind, Kind::Idefics3 | Kind::Gemma3).then_some(self.position_side)
    }

    /// Returns how many position embeddings each patch mixes.
    pub fn position_taps(&self) -> usize {
        match self.kind {
            Kind::Idefics3 | Kind::Gemma3 => 1,
            Kind::Gemma4 => 2,
            Kind::Qwen => 4,
        }
    }

    /// Returns the pages of the cache for tiles of up to `max_tokens`.
    pub fn pages(&self, max_tokens: usize) -> usize {
        (max_tokens * self.merge_size.pow(2)).div_ceil(PAGE_SIZE)
    }

    /// Builds the graph, and refuses weights that it lacks or has no use for.
    pub fn graph(
        &self,
        weights: &Weights,
        max_tokens: usize,
        kv: DType,
        launch_flops: Option<f64>,
    ) -> Result<Graph> {
        let g = Builder::new();
        let w = Params::of_files(&g, weights, &[]);
        let mut shared = self.shared(&g, self.pages(max_tokens), kv, launch_flops)?;
        let mut x = self.embed(&g, &w)?;
        for index in 0..self.num_layers {
            let _scope = g.layer(format!("vision.{index}"));
            x = self.block(&g, &w.with_prefix(&format!("v.blk.{index}.")), x, &mut shared)?;
        }
        g.output(Vision::OUTPUT, self.project(&g, &w, x)?)?;
        w.check_all_used()?;
        Ok(g.finish())
    }

    fn head_dim(&self) -> usize {
        self.hidden_size / self.num_heads
    }

    /// Returns the length of a head in attention itself. See [`HEAD_MULTIPLE`].
    fn padded_head_dim(&self) -> usize {
        self.head_dim().next_multiple_of(HEAD_MULTIPLE).min(2 * self.head_dim())
    }

    /// Returns the most heads that attend among `patches` within `launch_flops`. They divide the
    /// number of all heads.
    fn heads_per_launch(&self, patches: usize, launch_flops: Option<f64>) -> usize {
        let per_head = 4.0 * (patches as f64).powi(2) * self.padded_head_dim() as f64;
        let fits = |heads: usize| launch_flops.is_none_or(|most| heads as f64 * per_head <= most);
        let divisors = (1..=self.num_heads).filter(|&heads| self.num_heads.is_multiple_of(heads));
        divisors.filter(|&heads| fits(heads)).max().unwrap_or(1)
    }

    fn shared(
        &self,
        g: &Builder,
        pages: usize,
        kv: DType,
        launch_flops: Option<f64>,
    ) -> Result<Shared> {
        let per_patch = |name| g.input(name, DType::U32, dims![PATCHES]);
        let rotations = |theta| -> Result<_> {
            let rope = Rope::new(theta, self.head_dim() / 2);
            let rows = rope.rotations(g, per_patch(inputs::ROWS)?)?;
            Ok([rows, rope.rotations(g, per_patch(inputs::COLUMNS)?)?])
        };
        let mut rotations = self.rope_theta.map(rotations).transpose()?;
        if let (Kind::Qwen, Some([rows, columns])) = (self.kind, rotations) {
            rotations = Some([g.concat(rows, columns, 2)?; 2]);
        }
        let heads = self.heads_per_launch(pages * PAGE_SIZE, launch_flops);
        let shape = [pages * PAGE_SIZE, heads, self.padded_head_dim()];
        let cache = |_| Ok([g.state("keys", kv, &shape)?, g.state("values", kv, &shape)?]);
        Ok(Shared {
            rotations,
            slots: per_patch(inputs::SLOTS)?,
            paging: Paging {
                positions: per_patch(inputs::LAST_PATCH)?,
                sequences: per_patch(inputs::SEQUENCES)?,
                pages: g.input(inputs::PAGES, DType::U32, dims![1, pages])?,
                page_size: PAGE_SIZE,
            },
            caches: (0..self.num_heads / heads).map(cache).collect::<Result<_>>()?,
        })
    }

    /// Adds the embedding of each patch, and that of its position.
    fn embed(&self, g: &Builder, w: &Params) -> Result<Value> {
        let Self { hidden_size, position_side: side, .. } = *self;
        let pixels =
            g.input(inputs::PIXELS, DType::F32, dims![PATCHES, 3 * self.patch_size.pow(2)])?;
        let mut x = g.matmul(pixels, self.patch_matrix(g, w)?)?;
        if self.kind != Kind::Gemma4 {
            x = g.add(x, w.bias("v.patch_embd", &[hidden_size])?)?;
        }
        let table = match self.kind {
            Kind::Gemma4 => {
                let tables = w.weight("v.position_embd", &[2, side, hidden_size])?;
                g.reshape(tables, dims![2 * side, hidden_size])?
            }
            _ => w.weight("v.position_embd", &[side * side, hidden_size])?,
        };
        let taps = || dims![PATCHES, self.position_taps()];
        let entries = g.gather(table, g.input(inputs::POSITION_IDS, DType::U32, taps())?)?;
        let shares = g.input(inputs::POSITION_SHARES, DType::F32, taps())?;
        Ok(g.add(x, g.mix(entries, shares)?)?)
    }

    /// Returns the patch embedding as a matrix, each of whose rows is a channel after another.
    fn patch_matrix(&self, g: &Builder, w: &Params) -> Result<Value> {
        const NAME: &str = "v.patch_embd";
        const SECOND_FRAME: &str = "v.patch_embd.weight.1";
        let Self { hidden_size, patch_size: side, .. } = *self;
        let area = side * side;
        let matrix = match w.weight_shape(NAME) {
            // Qwen takes an image as two equal frames of a video.
            Some(&[_, _, frames, _, _]) => {
                let all = w.weight(NAME, &[hidden_size, 3, frames, side, side])?;
                g.reduce(Reduce::Sum, g.reshape(all, dims![3 * hidden_size, frames, area])?, 1)?
            }
            // Gemma 4's checkpoints have a pixel after another.
            Some([_, _]) => {
                let by_pixel = w.weight(NAME, &[hidden_size, 3 * area])?;
                g.transpose(g.reshape(by_pixel, dims![hidden_size, area, 3])?, &[0, 2, 1])?
            }
            _ if self.kind == Kind::Qwen => {
                let shape = [hidden_size, 3, side, side];
                g.add(w.weight(NAME, &shape)?, w.tensor(SECOND_FRAME, &shape)?)?
            }
            _ => w.weight(NAME, &[hidden_size, 3, side, side])?,
        };
        Ok(g.reshape(matrix, dims![hidden_size, 3 * area])?)
    }

    fn block(&self, g: &Builder, w: &Params, x: Value, shared: &mut Shared) -> Result<Value> {
        let post_norm = |name, h| match self.kind {
            Kind::Gemma4 => self.norm(g, w, name, h),
            _ => Ok(h),
        };
        let h = self.attention(g, w, self.norm(g, w, "ln1", x)?, shared)?;
        let x = g.add(x, post_norm("attn_post_norm", h)?)?;
        let h = self.mlp(g, w, self.norm(g, w, "ln2", x)?)?;
        Ok(g.add(x, post_norm("ffn_post_norm", h)?)?)
    }

    fn attention(&self, g: &Builder, w: &Params, x: Value, shared: &mut Shared) -> Result<Value> {
        let Self { hidden_size, num_heads, .. } = *self;
        let head_dim = self.head_dim();
        let heads = |linear, name| -> Result<Value> {
            let y = self.linear(g, w, linear, name, x)?;
            Ok(g.reshape(y, dims![PATCHES, num_heads, head_dim])?)
        };
        let [q, k, v] = Linear::fused("attn_qkv", hidden_size, [hidden_size; 3]);
        let mut qkv = [heads(q, "attn_q")?, heads(k, "attn_k")?, heads(v, "attn_v")?];
        let mut scale = (head_dim as f32).sqrt().recip();
        if self.kind == Kind::Gemma4 {
            let norm = RmsNorm::new(head_dim, self.eps);
            let q = norm.forward(g, w, "attn_q_norm", qkv[0])?;
            let k = norm.forward(g, w, "attn_k_norm", qkv[1])?;
            qkv = [q, k, norm.unweighted(g, qkv[2])?];
            scale = 1.0;
        }
        if let Some(rotations) = shared.rotations {
            qkv = [self.rotate(g, qkv[0], rotations)?, self.rotate(g, qkv[1], rotations)?, qkv[2]];
        }
        let padding = self.padded_head_dim() - head_dim;
        for x in qkv.iter_mut().filter(|_| padding > 0) {
            *x = g.concat(*x, g.mul(g.slice(*x, 2, 0..padding)?, g.scalar(0.0))?, 2)?;
        }
        let mut y = shared.attend(g, qkv, num_heads, scale)?;
        if padding > 0 {
            y = g.slice(y, 2, 0..head_dim)?;
        }
        let y = g.reshape(y, dims![PATCHES, hidden_size])?;
        self.linear(g, w, Linear::new(hidden_size, hidden_size), "attn_out", y)
    }

    /// Applies RoPE on two axes. Qwen gives half of a head's pairs to each, and Gemma 4 half of its
    /// elements.
    fn rotate(&self, g: &Builder, x: Value, [rows, columns]: [Value; 2]) -> Result<Value> {
        if self.kind == Kind::Qwen {
            return Ok(g.rope(x, rows, RopeStyle::Halves)?);
        }
        let half = self.head_dim() / 2;
        let across = g.rope(g.slice(x, 2, 0..half)?, columns, RopeStyle::Halves)?;
        let down = g.rope(g.slice(x, 2, half..2 * half)?, rows, RopeStyle::Halves)?;
        Ok(g.concat(across, down, 2)?)
    }

    fn mlp(&self, g: &Builder, w: &Params, x: Value) -> Result<Value> {
        let Self { hidden_size, intermediate_size, .. } = *self;
        let widen = |name| self.linear(g, w, Linear::new(hidden_size, intermediate_size), name, x);
        let h = match self.kind {
            Kind::Gemma4 => {
                g.mul(g.unary(Unary::GeluTanh, widen("ffn_gate")?)?, widen("ffn_up")?)?
            }
            _ => g.unary(Unary::GeluTanh, widen("ffn_up")?)?,
        };
        self.linear(g, w, Linear::new(intermediate_size, hidden_size), "ffn_down", h)
    }

    /// Adds a linear layer of a block. Gemma 4's have no bias, and some clamp what goes in and out.
    fn linear(
        &self,
        g: &Builder,
        w: &Params,
        linear: Linear,
        name: &str,
        x: Value,
    ) -> Result<Value> {
        let clamp = |side: &str, x: Value| -> Result<Value> {
            let [least, most] = ["min", "max"].map(|end| format!("{name}.{side}_{end}"));
            let Some(shape) = w.tensor_shape(&least) else { return Ok(x) };
            let x = g.binary(Binary::Maximum, x, w.tensor(&least, shape)?)?;
            Ok(g.binary(Binary::Minimum, x, w.tensor(&most, shape)?)?)
        };
        let linear = linear.with_bias(self.kind != Kind::Gemma4);
        clamp("output", linear.forward(g, w, name, clamp("input", x)?)?)
    }

    fn norm(&self, g: &Builder, w: &Params, name: &str, x: Value) -> Result<Value> {
        match self.kind {
            Kind::Gemma4 => RmsNorm::new(self.hidden_size, self.eps).forward(g, w, name, x),
            _ => LayerNorm::new(self.hidden_size, self.eps).forward(g, w, name, x),
        }
    }

    /// Merges each square of patches into one embedding for the language model.
    fn project(&self, g: &Builder, w: &Params, mut x: Value) -> Result<Value> {
        let _scope = g.scope("projector");
        let Self { hidden_size, output_size, .. } = *self;
        if self.kind != Kind::Gemma4 {
            x = self.norm(g, w, "v.post_ln", x)?;
        }
        let count = self.merge_size.pow(2);
        let squares = g.gather(x, g.input(inputs::SQUARES, DType::U32, dims![TOKENS, count])?)?;
        let joined_size = count * hidden_size;
        let joined = || g.reshape(squares, dims![TOKENS, joined_size]);
        let mean = || g.reshape(g.reduce(Reduce::Mean, squares, 1)?, dims![TOKENS, hidden_size]);
        let norm = RmsNorm::new(hidden_size, self.eps);
        match self.kind {
            Kind::Idefics3 => {
                Linear::new(joined_size, output_size).forward(g, w, "mm.model.fc", joined()?)
            }
            Kind::Qwen => {
                let linear = |size| Linear::new(joined_size, size).with_bias(true);
                let h = linear(joined_size).forward(g, w, "mm.0", joined()?)?;
                linear(output_size).forward(g, w, "mm.2", g.unary(Unary::Gelu, h)?)
            }
            Kind::Gemma3 => {
                let matrix = w.weight("mm.input_projection", &[hidden_size, output_size])?;
                let h = norm.forward(g, w, "mm.soft_emb_norm", mean()?)?;
                Ok(g.matmul(h, g.transpose(matrix, &[1, 0])?)?)
            }
            Kind::Gemma4 => {
                let mut h = g.mul(mean()?, g.scalar((hidden_size as f32).sqrt()))?;
                if w.tensor_shape("v.std_bias").is_some() {
                    h = g.binary(Binary::Sub, h, w.tensor("v.std_bias", &[hidden_size])?)?;
                    h = g.mul(h, w.tensor("v.std_scale", &[hidden_size])?)?;
                }
                let linear = Linear::new(hidden_size, output_size);
                linear.forward(g, w, "mm.input_projection", norm.unweighted(g, h)?)
            }
        }
    }
}
