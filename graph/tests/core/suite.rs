use std::sync::Arc;

use strata_core::reference::ReferenceDevice;
use strata_core::{Device, conformance};

#[test]
fn the_reference_device_passes() {
    let device: Arc<dyn Device> = Arc::new(ReferenceDevice::default());
    let report = conformance::run(&device, "", 0);
    assert!(report.passed(), "{report}");
}
