//! Tests of the CUDA and HIP backends, on real compilers, a stand-in driver and real GPUs.
//! docs/backends.md says what each needs.

mod compilers;
mod failures;
mod hardware;
mod semantics;
mod simulated;
mod stand_in;

use std::path::Path;
use std::sync::Arc;

use strata_backends::cuda_hip::{CudaHipDevice, CudaHipOptions, Vendor};

use crate::support::needed;

/// Returns options that cache kernels in cargo's folder, so that only those that have changed are
/// compiled again.
fn options(root: Option<&Path>) -> CudaHipOptions {
    let mut options = CudaHipOptions::default();
    options.root = root.map(Path::to_owned);
    options.cache = Some(Path::new(env!("CARGO_TARGET_TMPDIR")).join("kernels"));
    options
}

fn stand_in_options() -> Option<CudaHipOptions> {
    needed("hip", stand_in::installed()).map(|root| options(Some(root)))
}

/// Opens the stand-in's GPU with that architecture or fault.
fn stand_in_gpu(word: &str) -> Option<Arc<CudaHipDevice>> {
    Some(Arc::new(
        CudaHipDevice::open(Vendor::Amd, stand_in::gpu_index(word), &stand_in_options()?).unwrap(),
    ))
}

/// Opens the first GPU of each vendor that has one. No setting makes their absence a failure.
fn real_gpus() -> impl Iterator<Item = Arc<CudaHipDevice>> {
    let open = |vendor| needed("a GPU", CudaHipDevice::open(vendor, 0, &CudaHipOptions::default()));
    [Vendor::Amd, Vendor::Nvidia].into_iter().filter_map(open).map(Arc::new)
}
