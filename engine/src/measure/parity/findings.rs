//! The results of the parity checks.

/// What the parity checks have found, and how much of the model they covered.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Findings {
    pub mismatch: Option<Mismatch>,
    /// Where logits that are not finite have their origin, when the reference agrees with them.
    pub non_finite: Option<Site>,
    /// Whether both modes gave the same bits, or `None` if a mismatch with the reference came
    /// first.
    pub eager_equals_graph: Option<bool>,
    /// The steps that were compared node by node, on the device's own inputs.
    pub steps: Vec<StepCoverage>,
    /// Each kernel of those steps, at each of its shapes.
    pub kernels: Vec<KernelCoverage>,
    /// The prompt, and the likeliest tokens after it.
    pub tokens: Vec<u32>,
}

/// The first disagreement that a check found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Mismatch {
    /// Whether it is graph mode against eager mode, rather than a kernel against the reference.
    pub is_between_modes: bool,
    pub step: String,
    /// Where it arises, or `None` if the modes differ in a step but not on a probe.
    pub site: Option<Site>,
    pub detail: String,
    /// Whether the check passes without fusion, or `None` if there was no time left to try.
    pub cured_without_fusion: Option<bool>,
}

/// A node of the graph, and the device and kernel that compute it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Site {
    pub node: String,
    /// The number of the node's layer. See [`strata_core::Node::layer_number`].
    pub layer: Option<usize>,
    /// The device's index among those of a split.
    pub device: usize,
    pub kernel: String,
    /// All the nodes that the same launch computes.
    pub fused: Vec<String>,
}

/// How many of one step's launches were checked.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepCoverage {
    pub step: String,
    /// The launches that were checked, which are fewer than `launches` if time ran out.
    pub checked: usize,
    pub launches: usize,
}

/// How one kernel fared at one set of shapes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelCoverage {
    pub kernel: String,
    pub operands: String,
    /// How many of its launches were compared, on real inputs or seeded ones.
    pub checked: usize,
    /// The worst error, as a share of its bound.
    pub share_of_bound: f64,
}
