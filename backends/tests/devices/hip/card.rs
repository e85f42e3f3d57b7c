//! The suites on a real card, where there is one.

use std::sync::Arc;

use rayon::prelude::*;
use strata_backends::hip::{HipDevice, HipOptions, Vendor};
use strata_core::Device;

use crate::support::{conform, suite_tasks};

#[test]
fn a_real_card_conforms() {
    for vendor in [Vendor::Amd, Vendor::Nvidia] {
        let device: Arc<dyn Device> = match HipDevice::open(vendor, 0, &HipOptions::default()) {
            Ok(device) => Arc::new(device),
            Err(why) => {
                eprintln!("skipped: {why}");
                continue;
            }
        };
        for choice in [0, 1] {
            // The cases would compile one kernel at a time.
            suite_tasks().par_iter().for_each(|task| drop(device.compile(task, choice)));
            conform(&device, choice, |_| true);
        }
    }
}
