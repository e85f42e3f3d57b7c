//! The ops that a node can apply, and their settings.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Dim, Tensor, Window};

/// The position and the slot of a padding row, which only fills a step up to its planned size.
pub const PADDING: u32 = u32::MAX;

/// What a node computes. Inputs are listed in order; results are `F32` unless stated.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Op {
    /// Written by the caller before each run.
    Input,
    /// Starts as zeros and lasts between runs. See [`Op::changes_state`].
    State,
    Constant(Tensor),
    /// The ids 0, 1, 2 and so on.
    Iota(Dim),
    Unary(Unary),
    /// Two inputs, broadcast as in NumPy.
    Binary(Binary),
    /// Shrinks an axis to length 1.
    Reduce {
        kind: Reduce,
        axis: usize,
    },
    /// Over the last axis.
    Softmax,
    /// `x, weight`: normalizes over the last axis, then multiplies by `weight`.
    Norm {
        kind: Norm,
        eps: f32,
    },
    Reshape(Vec<Dim>),
    /// Axis `i` of the result is axis `axes[i]` of the input.
    Transpose {
        axes: Vec<usize>,
    },
    Slice {
        axis: usize,
        range: Range<usize>,
    },
    /// Joins two inputs.
    Concat {
        axis: usize,
    },
    /// `table, ids`: entries along the table's first axis. An id past the end gives zeros.
    Gather,
    /// `state, entries, slots`: the state with those entries replaced. A slot past the end, such
    /// as [`PADDING`], is skipped. Other slots must be distinct.
    Scatter,
    /// `x [.., K], w [N, K]` gives `[.., N]`.
    MatMul,
    /// `x [T, H, K], w [H * N, K]` gives `[T, H, N]`: each head's product with its own `N` rows.
    HeadMatMul,
    /// `scores [T, E]` gives the ids `[T, k]` of each row's highest, best first. Of equal scores
    /// the lower id wins, and a NaN beats any number, so the ids are always distinct and below `E`.
    /// With `groups`, the ids come from the best groups only.
    TopK {
        k: usize,
        groups: Option<ExpertGroups>,
    },
    /// `x [T, E], ids [T, k]` gives `[T, k]`: those elements of each row, or 0 for an id past `E`.
    Pick,
    /// `x, w [E, N, K], ids [T, k]`, then `bias [E, N]` if `bias` is set, gives `[T, k, N]`: the
    /// product with each chosen expert's matrix. `x` is `[T, K]`, or `[T, k, K]` with a row for
    /// each choice. `w` is a constant. An id past the end stands for the last expert.
    ExpertMatMul {
        bias: bool,
    },
    /// `y [T, k, N], weights [T, k]` gives `[T, N]`: the weighted sum over `k`, in order.
    Mix,
    /// `positions [T]` gives `[T, 2, F]`: cosines, then sines, of position times each frequency
    /// (in radians), all multiplied by `scale` and by any `growth`.
    Rotations {
        #[serde(with = "crate::ir::serde_arc")]
        frequencies: Arc<[f64]>,
        scale: f32,
        growth: Option<ScaleGrowth>,
    },
    /// `x [T, H, D], rotations [T, 2, F]`: rotates the first `2 * F` elements of each head.
    Rope(RopeStyle),
    /// `q [T, H, D], k [S, KV, D], v [S, KV, Dv]`, then the inputs that [`Keys`] names, then
    /// `span_ends [T]` if `spans` is set or `sinks [H]` if `sinks` is, gives `[T, H, Dv]`. Query
    /// head `h` uses KV head `h / (H / KV)`.
    Attention {
        settings: Attention,
        keys: Keys,
        /// Whether rows also see later keys of a paged KV cache, up to the position in `span_ends`,
        /// as the tokens of an image do. A row outside any such span has [`PADDING`] there.
        spans: bool,
        sinks: bool,
    },
    /// `state [S, (K - 1) * dilation, C], x [T, C], weight [C, K], from, to` gives `[T, C]`: for
    /// each channel, the weighted sum of `K` rows of a sequence that are `dilation` apart and end
    /// with the row itself. Weights and state have the oldest first. See [`crate::Runs`].
    Convolve {
        dilation: usize,
    },
    /// `state [S, H, Dk, Dv], qkv [T, 2 * Hk * Dk + H * Dv], log_decay [T, H], beta [T, H], from,
    /// to` gives `[T, H, Dv]`. Heads of `q` and `k` are scaled to unit length. Then a row takes
    /// each head's matrix `M` to `D = exp(log_decay) M` and on to `D + beta k (v - k D)`, and
    /// gives `q M / sqrt(Dk)`. See [`crate::Runs`].
    DeltaRule(DeltaRule),
    /// `state [S, H, P, N], xbc [T, H * P + 2 * G * N], dt [T, H], gate [T, H, P], ad [2, H], from,
    /// to` gives `[T, H, P]`: the scan of Mamba-2. Head `h` has its part of `x`, the `b` and `c` of
    /// group `h / (H / G)`, and `a` and `d` from `ad`. A row takes the head's matrix `M` to
    /// `exp(a dt) M + dt x b`, and gives `(M c + d x) gate`. See [`crate::Runs`].
    SelectiveScan,
    /// `ids [T]` gives ids `[T]`: the block of `len` ids that each is the last of, or [`PADDING`].
    BlockIds {
        len: usize,
    },
    /// `state [S, ..], slots [T]` gives `[T, ..]`: the mean of the entries from the start of each
    /// slot's block of `len` up to the slot. A slot past the end gives zeros.
    BlockMean {
        len: usize,
    },
    /// `q [T, H, D], keys [S / len, 1, D], positions, sequences, pages` gives the ids `[T, count]`
    /// of the best whole blocks up to each row's position, in rising order, then [`PADDING`].
    /// `keys` is state with an entry for each block of a [`Keys::Paged`] cache. A block's score
    /// is the sum of its positive products with the heads. Of equal scores the lower id wins.
    TopBlocks {
        blocks: PagedBlocks,
        count: usize,
    },
    /// `q, k, v, positions, sequences, pages` as for [`Keys::Paged`], then `chosen [T, count]`. A
    /// row with `n` whole blocks up to its position sees those that its first `n` ids name, and
    /// the keys after the last whole one. An id of `n` or more stands for `n - 1`.
    BlockAttention {
        blocks: PagedBlocks,
        scale: f32,
    },
    /// `logits [R, V], settings [R, 8], edits [R, W]` gives the logits after penalties, bias and a
    /// mask. See [`crate::sampling::Edits`].
    EditLogits,
    /// `logits [R, V], settings [R, 8]` gives an id for each row, below `vocabulary`. See
    /// [`crate::sampling`].
    Sample {
        vocabulary: usize,
    },
    /// `condition, a, b`, broadcast as in NumPy: `a` where the condition is not 0, and `b` elsewhere.
    Where,
    /// The ids as floats, which are exact up to 2^24.
    ToFloat,
    /// Gives ids: each float rounded down, or [`PADDING`] if it is negative or too large.
    ToIds,
    /// `len` entries of an axis, `step` apart from `start` on. Unlike [`Op::Slice`] it takes any
    /// sizes, and a plan is refused if they lead past the end.
    Narrow {
        axis: usize,
        start: Dim,
        len: Dim,
        step: usize,
    },
    /// Broadcasts to a shape. A plan is refused if a named size turns out to be neither 1 nor the
    /// length that it is broadcast to.
    Expand(Vec<Dim>),
    /// `a [.., M, K], b [.., K, N]` gives `[.., M, N]`. Either the leading axes are the same, or
    /// `b` has none.
    BatchMatMul,
    /// `x [B, H, W, C], w [KH, KW, C / groups, N]` gives `[B, OH, OW, N]`: a convolution with zeros
    /// as padding. Each group of outputs sees its own group of channels.
    Conv {
        window: Window,
        groups: usize,
    },
    /// `x [B, H, W, C]` gives `[B, OH, OW, C]`: the reduction of the pixels in each window. Padding
    /// does not count, and a window with nothing else gives 0.
    Pool {
        kind: Reduce,
        window: Window,
    },
    /// `q [B, T, H, D], k [B, S, H, D], v [B, S, H, Dv]` gives `[B, T, H, Dv]`: attention within
    /// each of a batch of sequences. If `bias` is set, a fourth input of four axes is broadcast to
    /// `[B, H, T, S]` and added to the scaled scores. A row with no score above minus infinity
    /// gives zeros.
    BatchAttention {
        scale: f32,
        bias: bool,
    },
    /// The input, brought from another device. Only a [`crate::Placement`] adds it.
    Transfer,
}

impl Op {
    /// Returns the op's name, as model.toml and error messages spell it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Input => "input",
            Self::State => "state",
            Self::Constant(_) => "constant",
            Self::Iota(_) => "iota",
            Self::Unary(op) => op.name(),
            Self::Binary(op) => op.name(),
            Self::Reduce { kind, .. } => kind.name(),
            Self::Softmax => "softmax",
            Self::Norm { kind, .. } => kind.name(),
            Self::Reshape(_) => "reshape",
            Self::Transpose { .. } => "transpose",
            Self::Slice { .. } => "slice",
            Self::Concat { .. } => "concat",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::MatMul => "matmul",
            Self::HeadMatMul => "head_matmul",
            Self::TopK { .. } => "top_k",
            Self::Pick => "pick",
            Self::ExpertMatMul { .. } => "expert_matmul",
            Self::Mix => "mix",
            Self::Rotations { .. } => "rotations",
            Self::Rope(_) => "rope",
            Self::Attention { .. } => "attention",
            Self::Convolve { .. } => "convolve",
            Self::DeltaRule(_) => "delta_rule",
            Self::SelectiveScan => "selective_scan",
            Self::BlockIds { .. } => "block_ids",
            Self::BlockMean { .. } => "block_mean",
            Self::TopBlocks { .. } => "top_blocks",
            Self::BlockAttention { .. } => "block_attention",
            Self::EditLogits => "edit_logits",
            Self::Sample { .. } => "sample",
            Self::Where => "where",
            Self::ToFloat => "to_float",
            Self::ToIds => "to_ids",
            Self::Narrow { .. } => "narrow",
            Self::Expand(_) => "expand",
            Self::BatchMatMul => "batch_matmul",
            Self::Conv { .. } => "conv",
            Self::Pool { .. } => "pool",
            Self::BatchAttention { .. } => "batch_attention",
            Self::Transfer => "transfer",
        }
    }

    /// Returns whether the op carries state from row to row. Its first input is then that state,
    /// and its last two are [`crate::Runs`]. Its result is not the state, which no later node can
    /// read.
    pub fn is_recurrent(&self) -> bool {
        matches!(self, Self::Convolve { .. } | Self::DeltaRule(_) | Self::SelectiveScan)
    }

    /// Returns whether the op changes its first input in place.
    pub fn changes_state(&self) -> bool {
        matches!(self, Self::Scatter) || self.is_recurrent()
    }

    /// Returns whether each element of the result depends only on the same element of the inputs.
    pub fn is_elementwise(&self) -> bool {
        matches!(self, Self::Unary(_) | Self::Binary(_) | Self::Where)
    }

    /// Returns whether the value is given rather than computed.
    pub fn is_leaf(&self) -> bool {
        matches!(self, Self::Input | Self::State | Self::Constant(_))
    }
}

/// Defines an enum with a list of all its variants and a name for each.
macro_rules! named_choices {
    ($(#[$doc:meta])* $type:ident { $($(#[$note:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum $type { $($(#[$note])* $variant,)* }

        impl $type {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }
    };
}

named_choices!(
    /// An elementwise function of one value.
    Unary {
        Neg = "neg",
        Abs = "abs",
        Exp = "exp",
        Log = "log",
        Sqrt = "sqrt",
        Rsqrt = "rsqrt",
        Tanh = "tanh",
        Sigmoid = "sigmoid",
        Softplus = "softplus",
        Relu = "relu",
        /// The square of `relu`.
        Relu2 = "relu2",
        Silu = "silu",
        /// The exact form, with the error function.
        Gelu = "gelu",
        GeluTanh = "gelu_tanh",
        /// The error function.
        Erf = "erf",
        Sin = "sin",
        Cos = "cos",
        Floor = "floor",
        /// To the nearest whole number, with ties to the even one.
        Round = "round",
        /// 1 for NaN, and otherwise 0.
        IsNan = "is_nan",
    }
);

named_choices!(
    /// An elementwise function of two values.
    Binary {
        Add = "add",
        Sub = "sub",
        Mul = "mul",
        Div = "div",
        Maximum = "maximum",
        Minimum = "minimum",
        /// A negative base needs a whole exponent.
        Pow = "pow",
        /// This and `Equal` give 1 for true, and 0 for false.
        Less = "less",
        Equal = "equal",
    }
);

named_choices!(
    /// How an [`Op::Reduce`] combines the elements along its axis.
    Reduce {
        Sum = "sum",
        Mean = "mean",
        Max = "max",
    }
);

named_choices!(
    /// The kind of an [`Op::Norm`].
    Norm {
        Rms = "rms_norm",
        /// Subtracts the mean first.
        Layer = "layer_norm",
    }
);

named_choices!(
    /// Which two elements of a head RoPE rotates as a pair.
    RopeStyle {
        /// `i` and `i + F`, as in transformers.
        Halves = "halves",
        /// `2 * i` and `2 * i + 1`, as in Llama's GGUF files.
        Interleaved = "interleaved",
    }
);

named_choices!(
    /// Which of `Hk` key heads serves value head `h` of `H`.
    Pairing {
        /// `h / (H / Hk)`, as in transformers.
        Grouped = "grouped",
        /// `h % Hk`, as in GGUF files.
        Tiled = "tiled",
    }
);

impl Pairing {
    /// Returns the key head that serves value head `head`.
    pub fn key_head(self, head: usize, heads: usize, key_heads: usize) -> usize {
        match self {
            Self::Grouped => head / (heads / key_heads),
            Self::Tiled => head % key_heads,
        }
    }
}

/// The factor `1 + rate * ln(1 + floor(position / period))` of an [`Op::Rotations`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScaleGrowth {
    pub rate: f32,
    pub period: u32,
}

/// Limits an [`Op::TopK`] to the best `kept` of `count` equal runs of scores (arXiv:2412.19437).
///
/// A group's score is the sum of its two highest, rounded to `F32`. Groups are ranked as scores are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExpertGroups {
    pub count: usize,
    pub kept: usize,
}

/// The settings of an [`Op::DeltaRule`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeltaRule {
    pub pairing: Pairing,
    /// Added to the sum of squares of a head of `q` or `k`.
    pub eps: f32,
}

/// Blocks of `len` consecutive positions, in a KV cache whose pages hold whole blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PagedBlocks {
    pub len: usize,
    pub page_size: usize,
}

/// The settings of an [`Op::Attention`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attention {
    /// The factor on each score, usually one over the square root of `head_dim`.
    pub scale: f32,
    /// How many keys a row sees, its own included.
    pub window: Option<usize>,
    /// Cuts a sequence into chunks of this many positions. A row sees no key of an earlier chunk.
    pub chunk: Option<usize>,
    /// Limits each scaled score `s` to `soft_cap * tanh(s / soft_cap)`.
    pub soft_cap: Option<f32>,
    /// Uses only this many elements from the start of each head of `v`. Latent attention passes
    /// its one cache as both `k` and `v`, and sets this to the length of the latent.
    pub value_dim: Option<usize>,
}

impl Attention {
    /// Returns plain attention with this scale.
    pub const fn new(scale: f32) -> Self {
        Self { scale, window: None, chunk: None, soft_cap: None, value_dim: None }
    }

    /// Returns a copy with this sliding window.
    pub const fn with_window(self, window: Option<usize>) -> Self {
        Self { window, ..self }
    }

    /// Returns the most keys that a row sees up to its own, if a window or chunks limit them.
    pub fn reach(&self) -> Option<usize> {
        self.window.into_iter().chain(self.chunk).min()
    }
}

/// Where attention finds its keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Keys {
    /// `k` and `v` have a row for each row of `q`, and all rows are one sequence.
    Rows { causal: bool },
    /// `k` and `v` are state, reached through `positions [T], sequences [T], pages [N, P]`. Key
    /// `j` of sequence `s` is in slot `pages[s][j / page_size] * page_size + j % page_size`. A
    /// row sees the keys up to its position; one at [`PADDING`] gives zeros. A row that is led
    /// outside the table or the cache is an error on the CPU, and reads other slots on a GPU.
    Paged { page_size: usize },
}
