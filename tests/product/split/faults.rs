//! A member of a group that is wrong, stalls or is lost.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use strata_core::{Buffer, Device, Gate, Group, Launch, Mode, Result};
use strata_engine::{Error, ErrorKind, Request};
use strata_graph::Split;

use super::group;
use crate::faulty::{Fault, Faulty};
use crate::support::*;

/// The error of a short answer from a tensor split in graph mode.
fn refusal(device: &Arc<dyn Device>) -> Error {
    let cache = tempfile::tempdir().unwrap();
    let mut engine = engine("gpt-oss", device, |config| {
        config.split = Some(Split::Tensor);
        config.mode = Some(Mode::Graph);
        config.peer_copies = Some(true);
        config.cache_folder = Some(cache.path().into());
    });
    let generation = engine.generate(Request::new(vec![1, 2, 3], 2), |_, _| {});
    generation.and_then(|tokens| tokens.collect::<Result<Vec<_>, _>>()).unwrap_err()
}

#[test]
fn a_faulty_member_is_refused_and_named() {
    let faults = [
        (Fault::LeavesAReductionOut, 0, ErrorKind::Wrong, "graph mode differs"),
        (Fault::BakesThePositionIn, 2, ErrorKind::Wrong, "graph mode differs"),
        (
            Fault::TakesTheNextExpert,
            2,
            ErrorKind::Wrong,
            "is wrong on Radeon of the tests (cpu) #2",
        ),
        (Fault::IsLostOnReplay, 2, ErrorKind::Failed, "Radeon of the tests (cpu) #2 failed"),
        (Fault::Hangs, 3, ErrorKind::Failed, "Radeon of the tests (cpu) #3 gave no answer"),
    ];
    for (fault, place, kind, words) in faults {
        let mut members = [cpu(), cpu(), cpu(), cpu()];
        members[place] = Arc::new(Faulty::new(fault));
        let error = refusal(&group(members));
        assert!(error.kind() == kind && error.to_string().contains(words), "{fault:?}: {error}");
    }
}

/// The CPU, which calls a hook before each of its launches of attention.
struct Hooked<F>(Arc<dyn Device>, F);

impl<F: Fn() + Send + Sync + 'static> strata_core::wrapper::Wrapper for Hooked<F> {
    fn inner(&self) -> &dyn Device {
        &*self.0
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        if launch.kernel.name.starts_with("attention") {
            self.1();
        }
        self.0.launch(launch)
    }
}

/// A device that stops within its first attention, until it hears from the sender.
fn held_up() -> (Arc<dyn Device>, Sender<()>) {
    let (sender, receiver): (_, Receiver<()>) = channel();
    let receiver = Mutex::new(Some(receiver));
    let wait = move || _ = receiver.lock().unwrap().take().map(|receiver| receiver.recv());
    (Arc::new(Hooked(cpu(), wait)), sender)
}

fn prefill(members: Vec<Arc<dyn Device>>, deadline: Duration) -> Result<usize, Error> {
    let mut layers = vec![0; members.len()];
    (layers[0], layers[1]) = (1, 1);
    let mut engine = engine("llama3", &Group::of(members, deadline)?, |config| {
        config.gate = Some(Gate::Open);
        config.mode = Some(Mode::Eager);
        config.prefill_chunk = Some(8);
        config.layers = Some(layers);
        config.deadline = Some(deadline);
    });
    let tokens = engine.generate(Request::new(vec![1; 48], 1), |_, _| {})?;
    Ok(tokens.collect::<Result<Vec<_>, _>>()?.len())
}

#[test]
fn a_member_that_is_stuck_in_its_driver_is_named_rather_than_those_it_holds_up() {
    let (stuck, _never) = held_up();
    let error = prefill(vec![stuck, cpu()], Duration::from_millis(500)).unwrap_err();
    assert!(error.to_string().contains("(cpu) #0 gave no answer within 0.5 s"), "{error}");
}

/// The second device ends its first chunk only when the first has begun a later one.
#[test]
fn prefill_keeps_a_chunk_in_flight_for_each_device() {
    for devices in [2, 3] {
        let (second, release) = held_up();
        let chunks = AtomicUsize::new(0);
        let count = move || {
            if chunks.fetch_add(1, Relaxed) + 1 == devices {
                release.send(()).unwrap();
            }
        };
        let mut members = vec![Arc::new(Hooked(cpu(), count)), second];
        members.resize_with(devices, cpu);
        assert_eq!(prefill(members, Duration::from_secs(20)).unwrap(), 1);
    }
}

/// A GPU whose driver offers peer copies, and loses what they carry.
struct Leaky(Arc<dyn Device>);

impl strata_core::wrapper::Wrapper for Leaky {
    fn inner(&self) -> &dyn Device {
        &*self.0
    }

    fn reaches(&self, _: &Buffer) -> bool {
        true
    }

    fn copy(&self, _: &Buffer, _: &Buffer, _: usize) -> Result<()> {
        Ok(())
    }
}

#[test]
fn a_peer_copy_that_is_wrong_is_refused_or_gives_way_to_the_host() {
    let device = group([cpu(), Arc::new(Leaky(cpu()))]);
    let error = refusal(&device).to_string();
    assert!(error.contains("kernel \"transfer\" is wrong on") && error.contains("#1"), "{error}");
    let cache = tempfile::tempdir().unwrap();
    let logits = |device| {
        let mut engine = engine("gpt-oss", device, |config| {
            config.cache_folder = Some(cache.path().into());
            config.peer_copies = Some(true);
        });
        bits(&generate(&mut engine, Request::new(vec![1, 2, 3], 3)).1)
    };
    assert!(logits(&device) == logits(&cpu()));
}

#[test]
fn parity_takes_concurrent_sequences_and_drills_the_gate() {
    let line = "parity gpt-oss/model.gguf --device 0,0,0,0 --split tensor --threads 1 --context 256 \
        --set runtime.prefill_chunk=32 --max-new 3 --lengths 5,200,70,1 --drill";
    let report = json_of(line, &[]);
    let verdicts = ["passed", "eager_equals_graph", "drill_refused"].map(|key| &report[key]);
    assert_eq!(verdicts, [true; 3], "{report}");
    let steps = report["steps"].as_array().unwrap().iter();
    let shared = steps.filter(|step| step["step"].as_str().unwrap().contains("among 4 sequences"));
    assert_eq!(shared.filter(|step| step["checked"].as_u64() > Some(0)).count(), 2);
}

#[test]
fn a_model_written_in_toml_is_split_like_any_other() {
    let line = "parity {} --set model.weights=examples/gpt2-tiny --set constants.layers=2 --set constants.width=32 \
        --set constants.heads=2 --set graph.max_tokens=128 --device 0,0 --split tensor --drill";
    let report = json_of(line, &[&example("gpt2")]);
    assert_eq!([&report["passed"], &report["drill_refused"]], [true; 2], "{report}");
    assert_eq!(report["against"], "reference");
}
