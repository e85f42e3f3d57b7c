//! The options of the CUDA and HIP backends.

use std::path::PathBuf;

use strata_shaders::Tuning;

use crate::native::kernel_cache;

/// The options for opening a [`CudaHipDevice`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CudaHipOptions {
    /// The one installation to take libraries from, in place of the usual search.
    pub root: Option<PathBuf>,
    /// Where compiled kernels are kept. By default, `kernels` in `STRATA_CACHE_DIR`.
    pub cache: Option<PathBuf>,
    /// The kernels' tile sizes and the like. By default they follow the GPU's architecture.
    pub tuning: Option<Tuning>,
}

impl Default for CudaHipOptions {
    fn default() -> Self {
        Self { root: None, cache: kernel_cache::default_folder(), tuning: None }
    }
}
