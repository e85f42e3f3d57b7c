//! The choice of a backend for `--backend auto`.

mod comparison;

use std::sync::OnceLock;

use strata_core::{DeviceKind, Error, Result, conformance};

use crate::Backend;

const NATIVE: [Backend; 3] = [Backend::Cuda, Backend::Hip, Backend::LevelZero];
/// The conformance case that a native backend must pass. It uploads, compiles, launches and reads,
/// in few kernels.
const PROBE: &str = "project/three axes";

/// Returns the first native backend that works, unless wgpu is faster on its GPU. With none, it
/// returns wgpu on a real GPU, or else the CPU. The choice is made once in a process.
pub(crate) fn backend() -> Backend {
    static CHOSEN: OnceLock<Backend> = OnceLock::new();
    *CHOSEN.get_or_init(|| {
        // A GPU that the CPU emulates is far slower than the CPU backend.
        let portable = || match best(Backend::Wgpu) {
            None | Some(DeviceKind::Software) => Backend::Cpu,
            Some(_) => Backend::Wgpu,
        };
        NATIVE
            .into_iter()
            .find(|&native| is_worthwhile(native) && works(native))
            .map_or_else(portable, comparison::native_or_wgpu)
    })
}

/// Returns the kind of a backend's best device, if it has one.
fn best(backend: Backend) -> Option<DeviceKind> {
    Some(backend.devices().ok()?.first()?.kind)
}

/// Returns whether a native backend has a GPU worth using. An integrated GPU is not, if wgpu
/// finds a discrete one.
fn is_worthwhile(native: Backend) -> bool {
    best(native).is_some_and(|kind| {
        kind == DeviceKind::Discrete || best(Backend::Wgpu) != Some(DeviceKind::Discrete)
    })
}

fn works(native: Backend) -> bool {
    probe(native)
        .inspect_err(|why| tracing::warn!("passing over the {native} backend: {why}"))
        .is_ok()
}

/// Runs [`PROBE`] with the fallback kernels. The gate checks each faster kernel later and can fall
/// back on these, so they must work.
fn probe(native: Backend) -> Result<()> {
    let report = conformance::run(&native.open(0, None)?, PROBE, 1);
    let (_, result) = report
        .results
        .into_iter()
        .next()
        .ok_or(Error::Internal(format!("no case is called {PROBE}")))?;
    result.map(drop)
}
