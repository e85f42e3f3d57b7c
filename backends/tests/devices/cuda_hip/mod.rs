//! The ladder of HIP and CUDA, as docs/backends.md describes it.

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

/// Kernels stay in cargo's folder, so that only those that have changed are compiled again.
fn options(root: Option<&Path>) -> CudaHipOptions {
    let mut options = CudaHipOptions::default();
    options.root = root.map(Path::to_owned);
    options.cache = Some(Path::new(env!("CARGO_TARGET_TMPDIR")).join("kernels"));
    options
}

fn stand_in_options() -> Option<CudaHipOptions> {
    needed("hip", stand_in::installed()).map(|root| options(Some(root)))
}

/// The stand-in's card with that architecture or fault.
fn stand_in_card(word: &str) -> Option<Arc<CudaHipDevice>> {
    Some(Arc::new(
        CudaHipDevice::open(Vendor::Amd, stand_in::card(word), &stand_in_options()?).unwrap(),
    ))
}

/// The first card of each vendor that has one. No setting makes their absence a failure.
fn real_cards() -> impl Iterator<Item = Arc<CudaHipDevice>> {
    let open =
        |vendor| needed("a card", CudaHipDevice::open(vendor, 0, &CudaHipOptions::default()));
    [Vendor::Amd, Vendor::Nvidia].into_iter().filter_map(open).map(Arc::new)
}
