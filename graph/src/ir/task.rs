//! The units of work that a [`crate::Device`] compiles.
//!
//! A [`Task`] is one node of the graph or several fused. Its [`Work`] describes it to a
//! backend, where a lone op is only the smallest case of a fused form. Its [`Definition`] holds
//! the nodes that it stands for, which is how the reference checks it.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    Attention, Binary, DType, DeltaRule, Error, ExpertGroups, Keys, Norm, Op, PagedBlocks, Pairing,
    Reduce, Result, RopeStyle, ScaleGrowth, Spec, Unary, Window, fingerprint,
};

/// An index into [`Task::operands`].
pub type OperandId = usize;

/// One node or several fused nodes at fixed sizes, for which a device compiles a kernel.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Task {
    pub work: Work,
    /// The buffers of a launch, in order. One that is written is no other operand's buffer.
    pub operands: Vec<Operand>,
    /// The nodes that the task computes, in order.
    pub definition: Vec<Definition>,
    /// A hash of `work` and `operands`, from when they were known to fit each other.
    checksum: u64,
}

impl Work {
    /// Returns the recurrent state that the work carries, if it has any.
    pub fn recurrence(&self) -> Option<Recurrence> {
        match self {
            Self::Convolve(Convolve { recurrence, .. })
            | Self::SelectiveScan(ScanWork { recurrence, .. })
            | Self::DeltaRule(DeltaRuleWork { recurrence, .. }) => Some(*recurrence),
            _ => None,
        }
    }
}

impl Task {
    pub(crate) fn new(work: Work, operands: Vec<Operand>, definition: Vec<Definition>) -> Self {
        Self { checksum: checksum(&work, &operands), work, operands, definition }
    }

    /// Refuses a task that was edited after it was lowered from a checked graph. Its work may no
    /// longer fit its operands, which a kernel without bounds checks relies on.
    pub fn check_unchanged(&self) -> Result<()> {
        let changed = || Error::Input("a task was changed after it was planned".into());
        (self.checksum == checksum(&self.work, &self.operands)).then_some(()).ok_or_else(changed)
    }

    /// Returns the same expert task for stacks of `len` slots, which it reaches through one more
    /// operand: see [`Project::slots`].
    pub fn with_slots(&self, len: usize) -> Result<Self> {
        self.check_unchanged()?;
        let refusal = || Error::Input("only a task of experts can have slots".into());
        let Work::Project(project) = &self.work else { return Err(refusal()) };
        let experts = self.expert_count(project).ok_or_else(refusal)?;
        let mut operands = self.operands.clone();
        for &stack in project.projections.iter().flat_map(|projection| &projection.weights) {
            let Spec { dtype, shape } = self.spec(stack);
            operands[stack].spec = Spec::new(*dtype, [&[len], &shape[1..]].concat())?;
        }
        let work = Work::Project(Project { slots: Some(operands.len()), ..project.clone() });
        operands
            .push(Operand { spec: Spec::new(DType::U32, vec![experts])?, access: Access::Read });
        Ok(Self::new(work, operands, self.definition.clone()))
    }

    pub fn spec(&self, operand: OperandId) -> &Spec {
        &self.operands[operand].spec
    }

    /// Returns whether the task copies between devices. A [`crate::Group`] runs such a task itself,
    /// so no backend sees one.
    pub fn is_transfer(&self) -> bool {
        matches!(self.definition[..], [Definition { op: Op::Transfer, .. }])
    }

    /// Returns how many experts the ids of `project` choose from, if it has any.
    pub fn expert_count(&self, project: &Project) -> Option<usize> {
        let listing = project.slots.unwrap_or(project.projections[0].weights[0]);
        project.experts.map(|_| self.spec(listing).shape[0])
    }
}

fn checksum(work: &Work, operands: &[Operand]) -> u64 {
    fingerprint(format!("{work:?} {operands:?}"))
}

/// The type of one of a task's buffers, and how the task uses it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Operand {
    pub spec: Spec,
    pub access: Access,
}

/// How a task uses a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Access {
    /// From [`crate::Device::load_weight`], in the device's own layout and of any weight type.
    Weight,
    /// Plain `F32` or `U32`, or `F16` if it is state.
    Read,
    /// Plain `F32` or `U32`. It holds anything at first, and every element must be written.
    Write,
    /// State, `F32` or `F16`, of which some entries are replaced.
    Update,
}

/// One node of a task.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Definition {
    pub op: Op,
    pub inputs: Vec<NodeInput>,
    pub spec: Spec,
    /// Where the result goes, if it leaves the task.
    pub stored: Option<OperandId>,
}

/// Where a [`Definition`] gets one of its inputs.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum NodeInput {
    Operand(OperandId),
    /// The result of an earlier [`Definition`].
    Result(usize),
    Literal(f32),
}

/// What a task computes, as a backend sees it. Each variant has the meaning of the [`Op`] of the
/// same name.
///
/// The enum is exhaustive on purpose: a backend that lacks a new variant does not compile.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Work {
    /// Elementwise ops, slices and transposes.
    Map {
        value: Expr,
        output: OperandId,
    },
    Project(Project),
    Route(Route),
    Pick {
        input: OperandId,
        ids: OperandId,
        output: OperandId,
    },
    /// A weighted sum of experts, which is product 0 of the epilogue `value`.
    Mix {
        input: OperandId,
        weights: OperandId,
        value: Expr,
        output: OperandId,
    },
    Heads(Heads),
    /// An [`Op::Attention`] or an [`Op::BlockAttention`].
    Attention(AttentionWork),
    Convolve(Convolve),
    DeltaRule(DeltaRuleWork),
    SelectiveScan(ScanWork),
    TopBlocks(TopBlocksWork),
    BlockIds {
        len: usize,
        ids: OperandId,
        output: OperandId,
    },
    BlockMean {
        len: usize,
        state: OperandId,
        slots: OperandId,
        output: OperandId,
    },
    Iota {
        output: OperandId,
    },
    Reduce {
        kind: Reduce,
        axis: usize,
        input: OperandId,
        output: OperandId,
    },
    Softmax {
        input: OperandId,
        output: OperandId,
    },
    /// A norm. The normalized element, times its weight, is product 0 of the epilogue `value`.
    Norm {
        kind: Norm,
        eps: f32,
        input: OperandId,
        weight: OperandId,
        value: Expr,
        output: OperandId,
    },
    Concat {
        axis: usize,
        inputs: [OperandId; 2],
        output: OperandId,
    },
    /// A lookup in `table`, which is a weight if it is a constant of two axes.
    Gather {
        table: OperandId,
        ids: OperandId,
        output: OperandId,
    },
    Rotations {
        #[serde(with = "crate::ir::serde_arc")]
        frequencies: Arc<[f64]>,
        scale: f32,
        growth: Option<ScaleGrowth>,
        positions: OperandId,
        output: OperandId,
    },
    EditLogits {
        logits: OperandId,
        settings: OperandId,
        edits: OperandId,
        output: OperandId,
    },
    Sample {
        vocabulary: usize,
        logits: OperandId,
        settings: OperandId,
        output: OperandId,
    },
    /// An [`Op::ToFloat`] or an [`Op::ToIds`], as the output's type says.
    Convert {
        input: OperandId,
        output: OperandId,
    },
    /// An [`Op::BatchMatMul`] or an [`Op::Conv`].
    Gemm(Gemm),
    Pool {
        kind: Reduce,
        window: Window,
        input: OperandId,
        output: OperandId,
    },
    BatchAttention(BatchAttentionWork),
}

/// An elementwise expression that gives one element of an output. After a product, it is the
/// kernel's epilogue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Expr {
    /// A constant, which is always finite.
    Literal(f32),
    Load(View),
    /// The element of the product with that one of [`Projection::weights`].
    Product(usize),
    /// The element of an `[E, N]` operand for the row's expert and this column.
    ExpertBias(OperandId),
    Unary(Unary, Box<Expr>),
    Binary(Binary, Box<Expr>, Box<Expr>),
    /// The second where the first is not 0, and the third elsewhere.
    Where(Box<Expr>, Box<Expr>, Box<Expr>),
}

impl Expr {
    /// Returns the views that the expression loads.
    pub fn views(&self) -> Vec<&View> {
        match self {
            Self::Literal(_) | Self::Product(_) | Self::ExpertBias(_) => Vec::new(),
            Self::Load(view) => vec![view],
            Self::Unary(_, x) => x.views(),
            Self::Binary(_, a, b) => [a.views(), b.views()].concat(),
            Self::Where(condition, a, b) => [condition.views(), a.views(), b.views()].concat(),
        }
    }
}

/// A strided view of an `F32` operand. The output's element at `index` reads the element at
/// `offset + index . strides`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct View {
    pub operand: OperandId,
    pub offset: usize,
    /// One for each axis of the output; 0 where the operand is broadcast.
    pub strides: Vec<usize>,
}

/// Matrix products that share their input, which is `[.., K]`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Project {
    pub input: OperandId,
    /// A norm that is applied to the input first.
    pub norm: Option<FusedRmsNorm>,
    /// The ids of an [`Op::ExpertMatMul`]. Then weights are `[E, N, K]`, each output has a row for
    /// each id, and no value has views.
    pub experts: Option<OperandId>,
    /// The number of heads of an [`Op::HeadMatMul`]. Then weights are `[H * N, K]`, and no value has
    /// views.
    pub heads: Option<usize>,
    /// A table `[E]` of each expert's place in the weights, which then need not hold them all.
    /// The rows of an expert whose place is [`crate::PADDING`] keep what they had. No two experts
    /// may have the same place.
    pub slots: Option<OperandId>,
    pub projections: Vec<Projection>,
}

/// One output of a [`Project`]: one or two matrix products, and their epilogue.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Projection {
    /// One or two, each `[N, K]` and of one type: [`Access::Weight`], or [`Access::Read`] where
    /// the graph computes the matrix.
    pub weights: Vec<OperandId>,
    /// The epilogue: bias, activation, gating, residual. If it has views, the output has exactly
    /// two axes.
    pub value: Expr,
    pub output: OperandId,
}

/// A product of plain `F32` matrices. In a convolution, a row of `a` is the taps of one window.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gemm {
    pub a: OperandId,
    pub b: OperandId,
    /// Present in a convolution.
    pub window: Option<Window>,
    /// The groups of a convolution, or else 1.
    pub groups: usize,
    /// The epilogue, in which the product is product 0.
    pub value: Expr,
    pub output: OperandId,
}

/// The sizes of a [`Gemm`]: `batches` products of `[rows, depth]` and `[depth, columns]`. With
/// groups, `depth` is that of one group, and `columns` are those of all.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct GemmShape {
    pub batches: usize,
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
}

impl GemmShape {
    pub fn new(task: &Task, work: &Gemm) -> Self {
        let b = task.spec(work.b);
        let depth = if work.window.is_some() { b.rows() } else { b.shape[b.shape.len() - 2] };
        let batches = b.rows() / depth;
        Self { batches, rows: task.spec(work.output).rows() / batches, depth, columns: b.row_len() }
    }
}

/// The settings and operands of an [`Op::BatchAttention`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BatchAttentionWork {
    pub scale: f32,
    pub q: OperandId,
    pub k: OperandId,
    pub v: OperandId,
    /// The bias, as a view with the axes `[B, H, T, S]`.
    pub bias: Option<View>,
    pub output: OperandId,
}

/// An RMS norm that a kernel applies to its input as it reads it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FusedRmsNorm {
    pub weight: OperandId,
    pub eps: f32,
}

/// An [`Op::TopK`], with the weights that a router makes of the chosen scores.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Route {
    pub scores: OperandId,
    /// If present, the scores are gathered by these ids first. An id past the end gives zeros.
    pub rows: Option<OperandId>,
    /// A term `[E]` that is added to the scores for the choice, and not for the weights.
    pub bias: Option<OperandId>,
    pub groups: Option<ExpertGroups>,
    pub ids: OperandId,
    pub weights: Option<(Weighting, OperandId)>,
}

/// How a [`Route`] turns the chosen scores into weights.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Weighting {
    Unchanged,
    Softmax,
    /// Divides them by their sum plus `eps`.
    Normalized {
        eps: f32,
    },
}

/// The work on queries, keys and values between their projections and attention. The transforms are
/// independent, and their outputs have the same last axis. Their inputs have the same number of rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Heads {
    pub transforms: Vec<HeadTransform>,
}

/// The work on one of queries, keys and values: it normalizes each head, applies RoPE, and stores
/// the result, in that order. A head is a run along the last axis, and a row is an entry along the
/// first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HeadTransform {
    pub input: OperandId,
    pub norm: Option<FusedRmsNorm>,
    pub rope: Option<FusedRope>,
    /// If present, each head of the result is that of `input` and then that of `tail`. The norm is
    /// then of `input` alone, and RoPE of `tail` alone.
    pub tail: Option<OperandId>,
    /// If present, `output` is state and each row is scattered to its slot there.
    pub slots: Option<OperandId>,
    pub output: OperandId,
}

/// The RoPE of a [`HeadTransform`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FusedRope {
    pub rotations: OperandId,
    pub style: RopeStyle,
}

/// The settings and operands of attention.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttentionWork {
    pub settings: Attention,
    pub keys: Keys,
    pub q: OperandId,
    pub k: OperandId,
    pub v: OperandId,
    /// The page table, which is present with [`Keys::Paged`].
    pub table: Option<PageTable>,
    /// The last position of each row's two-way span. If present, there is a table and no sinks.
    pub span_ends: Option<OperandId>,
    pub sinks: Option<OperandId>,
    /// The blocks that each row is limited to. If present, there is a table and no window.
    pub selected: Option<SelectedBlocks>,
    pub output: OperandId,
}

/// The blocks of `len` keys that each row of an [`Op::BlockAttention`] sees.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SelectedBlocks {
    pub ids: OperandId,
    pub len: usize,
}

/// The operands that lead from a row to its keys. See [`Keys::Paged`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PageTable {
    pub positions: OperandId,
    pub sequences: OperandId,
    pub pages: OperandId,
    /// The most sequences that the rows are likely to be of. It only guides the choice of a kernel.
    pub likely_sequences: usize,
}

/// The settings and operands of an [`Op::TopBlocks`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TopBlocksWork {
    pub blocks: PagedBlocks,
    pub q: OperandId,
    pub keys: OperandId,
    pub table: PageTable,
    pub output: OperandId,
}

/// The operands for recurrent state and for the [`crate::Runs`] that carry it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Recurrence {
    pub state: OperandId,
    pub from: OperandId,
    pub to: OperandId,
}

/// The settings and operands of an [`Op::Convolve`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Convolve {
    pub dilation: usize,
    pub recurrence: Recurrence,
    pub input: OperandId,
    pub weight: OperandId,
    /// The epilogue, in which the weighted sum is product 0. It has at most one view.
    pub value: Expr,
    pub output: OperandId,
}

/// The settings and operands of an [`Op::DeltaRule`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DeltaRuleWork {
    pub settings: DeltaRule,
    pub recurrence: Recurrence,
    pub qkv: OperandId,
    pub log_decay: OperandId,
    pub beta: OperandId,
    pub output: OperandId,
}

/// The sizes of an [`Op::DeltaRule`].
#[derive(Clone, Copy, Debug)]
pub struct DeltaShape {
    pub heads: usize,
    pub key_heads: usize,
    pub key_len: usize,
    pub value_len: usize,
}

impl DeltaShape {
    pub fn new(state: &Spec, qkv: &Spec) -> Self {
        let [heads, key_len, value_len] = [1, 2, 3].map(|axis| state.shape[axis]);
        let key_heads = (qkv.row_len() - heads * value_len) / (2 * key_len);
        Self { heads, key_heads, key_len, value_len }
    }

    /// Returns where the query, the key and the value of a head are in a row of `qkv`.
    pub fn parts(self, head: usize, pairing: Pairing) -> [Range<usize>; 3] {
        let Self { heads, key_heads, key_len, value_len } = self;
        let q = pairing.key_head(head, heads, key_heads) * key_len;
        let keys = key_heads * key_len;
        let v = 2 * keys + head * value_len;
        [q..q + key_len, keys + q..keys + q + key_len, v..v + value_len]
    }
}

/// The operands of an [`Op::SelectiveScan`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ScanWork {
    pub recurrence: Recurrence,
    pub xbc: OperandId,
    pub dt: OperandId,
    pub gate: OperandId,
    pub ad: OperandId,
    pub output: OperandId,
}

/// The sizes of an [`Op::SelectiveScan`].
#[derive(Clone, Copy, Debug, Serialize)]
pub struct ScanShape {
    pub heads: usize,
    pub groups: usize,
    pub head_dim: usize,
    pub state_size: usize,
}

impl ScanShape {
    pub fn new(state: &Spec, xbc: &Spec) -> Self {
        let [heads, head_dim, state_size] = [1, 2, 3].map(|axis| state.shape[axis]);
        let groups = (xbc.row_len() - heads * head_dim) / (2 * state_size);
        Self { heads, groups, head_dim, state_size }
    }

    /// Returns where the `x`, the `b` and the `c` of a head are in a row of `xbc`.
    pub fn parts(self, head: usize) -> [Range<usize>; 3] {
        let Self { heads, groups, head_dim, state_size } = self;
        let b = heads * head_dim + head / (heads / groups) * state_size;
        let c = b + groups * state_size;
        [head * head_dim..(head + 1) * head_dim, b..b + state_size, c..c + state_size]
    }
}
