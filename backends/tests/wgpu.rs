//! These run in a process of their own. ROCm and software Vulkan each bring an LLVM, and the two
//! share some symbols, so the second to compile crashes.

#![cfg(feature = "wgpu")]

#[path = "devices/support.rs"]
mod support;

use std::sync::Arc;

use strata_backends::wgpu::{WgpuDevice, WgpuOptions};
use strata_core::{Device, conformance};

use crate::support::{conform, needed};

fn device(plain: bool) -> Option<Arc<dyn Device>> {
    let mut options = WgpuOptions::default();
    (options.checked, options.plain) = (true, plain);
    Some(Arc::new(needed("wgpu", WgpuDevice::open_with(0, &options))?))
}

#[test]
fn conforms() {
    if let Some(device) = device(false) {
        conform(&device, 0, |_| true);
    }
}

#[test]
fn conforms_with_no_feature_and_default_limits() {
    if let Some(device) = device(true) {
        assert_eq!((device.info().features.len(), device.info().max_buffer), (0, 128 << 20));
        // Software Vulkan is slow to compile, and `project/` has every format in these kernels.
        conform(&device, 0, |name| !(name.starts_with("experts/") && name.ends_with("/plain")));
    }
}

#[test]
fn random_graphs_agree_fused_and_unfused_in_both_modes() {
    let Some(device) = device(false) else { return };
    for seed in 0..4 {
        let result = conformance::random_graph(seed).run(&device, 0);
        assert!(result.is_ok(), "seed {seed}: {result:?}");
    }
}
