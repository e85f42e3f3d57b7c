//! A member of a group that is wrong, stalls or is lost.

use std::sync::Arc;

use strata_core::{Device, Mode};
use strata_engine::{ErrorKind, Request};
use strata_graph::Split;

use super::group;
use crate::faulty::{Fault, Faulty};
use crate::support::*;

#[test]
fn a_faulty_member_is_refused_and_named() {
    let faults = [
        (Fault::BakesThePositionIn, ErrorKind::Wrong, "graph mode differs"),
        (Fault::TakesTheNextExpert, ErrorKind::Wrong, "is wrong on Radeon of the tests (cpu) #2"),
        (Fault::IsLostOnReplay, ErrorKind::Failed, "Radeon of the tests (cpu) #2 failed"),
        (Fault::Hangs, ErrorKind::Failed, "Radeon of the tests (cpu) #2 gave no answer"),
    ];
    for (fault, kind, words) in faults {
        let faulty: Arc<dyn Device> = Arc::new(Faulty::new(fault));
        let mut engine = engine("gpt-oss", &group([cpu(), cpu(), faulty, cpu()]), |config| {
            (config.split, config.mode) = (Some(Split::Tensor), Some(Mode::Graph));
            config.cache = Some(tempfile::tempdir().unwrap().path().into());
        });
        let error = engine.generate(Request::new(vec![1, 2, 3], 2), |_, _| {}).err().unwrap();
        assert!(error.kind() == kind && error.to_string().contains(words), "{fault:?}: {error}");
    }
}
