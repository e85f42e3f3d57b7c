//! The description of a device from which kernels are selected and sized.

/// The features and limits of a device. The default is WebGPU's default limits, with no optional
/// feature.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// The least and the most threads that a subgroup may have. Both are 1 without subgroups.
    pub subgroup: [usize; 2],
    /// The side of square cooperative matrices with f16 operands and f32 sums, which is 8 or 16.
    /// It is `None` on a device without matrix units.
    pub matrices: Option<usize>,
    /// Whether it has Hopper's matrix instructions and its 227 KiB of workgroup memory.
    pub warpgroups: bool,
    /// The most threads in a workgroup.
    pub max_threads: usize,
    /// The size of workgroup memory, which CUDA calls shared memory.
    pub workgroup_bytes: usize,
    /// The most storage buffers that one shader may bind.
    pub max_bindings: usize,
    /// The size of the largest buffer that a shader may bind.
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
    /// Returns the same device without any optional feature. Weights keep their layout.
    pub fn plain(&self) -> Self {
        Self {
            max_binding_bytes: self.max_binding_bytes,
            tuning: Tuning { ptx: false, ..self.tuning.clone() },
            ..Self::default()
        }
    }

    /// Returns the size of a workgroup for that many independent `threads`. A device starts only so
    /// many workgroups a second, so a large number gets larger ones than the `usual`.
    pub(crate) fn workgroup_size(&self, threads: usize, usual: usize) -> usize {
        if threads > 1 << 17 { self.max_threads.min(512) } else { usual }
    }

    /// Returns how many threads should share `work` items. They stay within a subgroup where there
    /// are subgroups, so that they can exchange results cheaply.
    pub(crate) fn team_size(&self, work: usize) -> usize {
        let widest = if self.subgroup[0] > 1 { self.subgroup[0].min(32) } else { 8 };
        work.next_power_of_two().min(widest)
    }
}

/// The sizes and switches of kernels that change only speed and rounding. Sizes of tiles are powers
/// of two.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// The multiprocessors among which the workgroups of one token's matvec should divide evenly.
    pub cores: Option<usize>,
    /// How many threads keep the device's memory busy.
    pub busy_threads: usize,
    /// The threads in a workgroup of matvec.
    pub matvec_threads: usize,
    /// How many groups of 32 weights a thread loads at once.
    pub matvec_unroll: usize,
    /// The most tokens for which experts use matvec instead of GEMM. Other products take half.
    pub matvec_rows: usize,
    /// The most rows that a thread of matvec sums at once.
    pub thread_rows: usize,
    /// The largest row count that is a constant of the shader, which saves decode a load in every
    /// launch. A larger one is a uniform, which saves a compile for every size.
    pub constant_rows: usize,
    /// The subgroups in a GEMM tile, along the rows and along the columns.
    pub gemm_teams: [usize; 2],
    /// The matrices of each subgroup, along the rows and along the columns.
    pub gemm_fragments: [usize; 2],
    /// How many tiles of Hopper's GEMM keep the device busy. Tiles shrink while there are fewer.
    pub gemm_tiles: usize,
    /// Whether GEMM stages the next step while it multiplies this one, where there is room.
    pub gemm_double_buffer: bool,
    /// The rows of the input and of the weights that a thread multiplies, without matrix units.
    pub gemm_thread_tile: [usize; 2],
    /// The rows that a thread of `sgemm` sums in its largest tile: 4 or 8.
    pub sgemm_rows: usize,
    /// How many workgroups of 128 threads with large tiles the device holds at once. With fewer
    /// tiles, GEMM splits its depth and flash attention its keys.
    pub split_tiles: usize,
    /// Whether kernels use the PTX instructions of `lib/ptx.wgsl`. Only CUDA has them. Any other
    /// backend emulates them slowly, which serves tests.
    pub ptx: bool,
    /// Whether each staged matrix is one block of memory, which Intel's GPUs read in one load.
    pub fragment_order: bool,
    /// The subgroups along the queries in a tile of flash attention.
    pub flash_teams: usize,
    /// The most elements of a head that one subgroup keeps in its registers.
    pub flash_depth: usize,
    /// The queries and the keys that a thread multiplies, without matrix units.
    pub flash_thread_tile: [usize; 2],
    /// The keys in one step of flash attention.
    pub flash_block: usize,
    /// Whether flash attention loads the next keys into registers during a step.
    pub flash_prefetch: bool,
    /// The workgroups that share the keys of one head while decoding.
    pub attention_splits: usize,
    /// The threads in a workgroup of attention for one row.
    pub attention_threads: usize,
    /// The most query heads that share one load of a key.
    pub attention_heads: usize,
    /// The lines of the delta rule's state that a thread keeps, where it goes row by row.
    pub delta_lines: usize,
    /// The columns of that state that a thread keeps, where it goes in chunks: 2 or 4.
    pub delta_columns: usize,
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
            gemm_teams: [2, 2],
            gemm_fragments: [4, 4],
            gemm_tiles: 96,
            gemm_double_buffer: true,
            gemm_thread_tile: [32, 2],
            sgemm_rows: 8,
            split_tiles: 256,
            ptx: false,
            fragment_order: false,
            flash_teams: 8,
            flash_depth: 128,
            flash_thread_tile: [8, 8],
            flash_block: 64,
            flash_prefetch: true,
            attention_splits: 32,
            attention_threads: 256,
            attention_heads: 2,
            delta_lines: 16,
            delta_columns: 2,
        }
    }
}

impl Tuning {
    /// Returns the tuning for a GPU that the CPU emulates. Compiling takes most of the time there,
    /// so kernels are small.
    pub fn small() -> Self {
        Self {
            busy_threads: 1 << 8,
            matvec_threads: 128,
            matvec_unroll: 1,
            matvec_rows: 8,
            thread_rows: 1,
            constant_rows: 0,
            gemm_fragments: [2, 2],
            gemm_thread_tile: [8, 2],
            split_tiles: 16,
            flash_teams: 4,
            flash_depth: 64,
            flash_thread_tile: [4, 2],
            flash_block: 16,
            attention_splits: 2,
            attention_threads: 32,
            ..Self::default()
        }
    }
}
