/// What kernels may rely on. The default is WebGPU's default limits with no optional feature.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// The least and the most threads that a subgroup may have. Both are 1 without subgroups.
    pub subgroup: [usize; 2],
    /// The side of square cooperative matrices with f16 operands and f32 sums: 8 or 16.
    pub matrices: Option<usize>,
    /// Whether it has Hopper's matrix instructions and its 227 KiB of workgroup memory.
    pub warpgroups: bool,
    pub max_threads: usize,
    pub workgroup_bytes: usize,
    pub max_bindings: usize,
    pub max_binding_bytes: usize,
    pub tuning: Tuning,
}

impl Default for Target {
    fn default() -> Self {
        Self {
            subgroup: [1, 1],
            matrices: None,
            warpgroups: false,
            max_threads: 256,
            workgroup_bytes: 16 << 10,
            max_bindings: 8,
            max_binding_bytes: 128 << 20,
            tuning: Tuning::default(),
        }
    }
}

impl Target {
    /// The same device, leaning on none of its optional abilities. Weights keep their layout.
    pub fn plain(&self) -> Self {
        let (max_binding_bytes, tuning) = (self.max_binding_bytes, self.tuning.clone());
        Self { max_binding_bytes, tuning, ..Self::default() }
    }

    /// How many threads share `work` items, if they are to exchange results cheaply.
    pub(crate) fn team(&self, work: usize) -> usize {
        let widest = if self.subgroup[0] > 1 { self.subgroup[0].min(32) } else { 8 };
        work.next_power_of_two().min(widest)
    }
}

/// Choices that change speed and nothing else, beyond rounding. Sizes of tiles are powers of two.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// The multiprocessors among which the workgroups of one token's matvec should divide evenly.
    pub cores: Option<usize>,
    /// How many threads keep the device's memory busy.
    pub busy_threads: usize,
    pub matvec_threads: usize,
    /// How many groups of 32 weights a thread loads at once.
    pub matvec_unroll: usize,
    /// The most rows for which matvec is used instead of GEMM.
    pub matvec_rows: usize,
    /// The most rows that a thread sums at once, without matrix units.
    pub thread_rows: usize,
    /// Up to here a row count is a constant of the shader, which saves decode a load in every
    /// launch. Beyond, it is a uniform, which saves a compile for every size.
    pub constant_rows: usize,
    /// Subgroups in a GEMM tile, along the rows and along the columns.
    pub gemm_teams: [usize; 2],
    /// Matrices for each subgroup, along the rows and along the columns.
    pub gemm_fragments: [usize; 2],
    /// Tiles shrink while there are fewer than this many.
    pub gemm_tiles: usize,
    /// Whether GEMM stages the next step while it multiplies this one.
    pub gemm_double_buffer: bool,
    /// Subgroups in a tile of flash attention.
    pub flash_teams: usize,
    /// Keys in one step of flash attention.
    pub flash_block: usize,
    /// Whether the next keys wait in registers during a step.
    pub flash_prefetch: bool,
    /// Workgroups that share the keys of one head while decoding.
    pub attention_splits: usize,
    pub attention_threads: usize,
    /// The most query heads that share one load of a key.
    pub attention_heads: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            cores: None,
            busy_threads: 1 << 17,
            matvec_threads: 512,
            matvec_unroll: 2,
            matvec_rows: 32,
            thread_rows: 8,
            constant_rows: 8,
            gemm_teams: [4, 2],
            gemm_fragments: [4, 4],
            gemm_tiles: 96,
            gemm_double_buffer: true,
            flash_teams: 4,
            flash_block: 32,
            flash_prefetch: true,
            attention_splits: 32,
            attention_threads: 256,
            attention_heads: 2,
        }
    }
}

impl Tuning {
    /// For a GPU that the CPU emulates, where compiling is what takes time.
    pub fn small() -> Self {
        Self {
            busy_threads: 1 << 8,
            matvec_threads: 128,
            matvec_unroll: 1,
            matvec_rows: 8,
            thread_rows: 1,
            constant_rows: 0,
            gemm_teams: [2, 2],
            gemm_fragments: [2, 2],
            flash_block: 16,
            attention_splits: 2,
            attention_threads: 32,
            ..Self::default()
        }
    }
}
