use std::sync::Arc;

use strata_backends::cpu::{CpuDevice, CpuOptions, Isa};
use strata_core::{Device, conformance};

fn device(threads: usize, isa: Isa) -> Arc<dyn Device> {
    let device = CpuDevice::new(CpuOptions { threads: Some(threads), isa: Some(isa) }).unwrap();
    assert_eq!(device.isa(), isa);
    Arc::new(device)
}

#[test]
fn every_instruction_set_conforms() {
    for isa in Isa::available() {
        let report = conformance::run(&device(3, isa), "", 0);
        println!("{isa}:\n{report}");
        assert!(report.passed(), "{isa}: {:?}", Vec::from_iter(report.failures()));
    }
}
