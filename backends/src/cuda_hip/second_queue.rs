//! Runs a launch that its successors do not need, such as a shared expert, on a second queue.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use strata_core::task::Task;
use strata_core::{Kernels, Knob, Launch, Result, Spec};
use strata_shaders::{Binding, Shaders};

use super::launch::Module;
use crate::common;

const KNOB: &str = "second_queue";
/// How many launches one on the second queue may run beside. Routing and the routed experts are three.
/// With no limit, an early launch whose result is needed late would keep that queue from the others.
const SPAN: usize = 4;

/// The shared kernels, and the one knob that is not theirs.
pub(super) struct Tuned {
    pub shaders: Shaders,
    has_second_queue: AtomicBool,
}

impl Tuned {
    pub fn new(shaders: Shaders) -> Self {
        Self { shaders, has_second_queue: false.into() }
    }

    /// It goes in each kernel's name, by which the gate remembers a recording.
    pub fn suffix(&self) -> String {
        if self.has_second_queue.load(Relaxed) { format!(" {KNOB}=1") } else { String::new() }
    }

    /// `launches` in the order in which they can run.
    pub fn pieces<'a>(&self, mut launches: &'a [Launch]) -> Result<Vec<Piece<'a>>> {
        if !self.has_second_queue.load(Relaxed) {
            return Ok(vec![Piece { aside: &[], main: launches }]);
        }
        let (uses, mut pieces) =
            (launches.iter().map(uses).collect::<Result<Vec<_>>>()?, Vec::new());
        let free_after = |at: usize| {
            uses[at + 1..].iter().take(SPAN).take_while(|later| !conflict(&uses[at], later)).count()
        };
        while !launches.is_empty() {
            let start = uses.len() - launches.len();
            let (aside, main) = match free_after(start) {
                0 => (0, (start..uses.len()).take_while(|&at| free_after(at) == 0).count()),
                free => (1, free),
            };
            pieces.push(Piece { aside: &launches[..aside], main: &launches[aside..][..main] });
            launches = &launches[aside + main..];
        }
        Ok(pieces)
    }
}

/// Launches that may run side by side, once all earlier ones have ended.
pub(super) struct Piece<'a> {
    pub aside: &'a [Launch],
    pub main: &'a [Launch],
}

struct Use {
    buffer: usize,
    writes: bool,
}

fn uses(launch: &Launch) -> Result<Vec<Use>> {
    let dispatches = common::dispatches::<Arc<Module>>(launch)?;
    let bindings = dispatches.iter().flat_map(|(dispatch, _)| &dispatch.bindings);
    let used = |&Binding { buffer, writable, .. }| {
        Some(Use { buffer: launch.buffers.get(buffer)?.handle.identity(), writes: writable })
    };
    Ok(bindings.filter_map(used).collect())
}

fn conflict(first: &[Use], second: &[Use]) -> bool {
    first.iter().any(|a| second.iter().any(|b| a.buffer == b.buffer && (a.writes || b.writes)))
}

impl Kernels for Tuned {
    fn weight_bytes(&self, weight: &Spec) -> Result<usize> {
        self.shaders.weight_bytes(weight)
    }

    fn scratch(&self, task: &Task) -> Result<Vec<usize>> {
        self.shaders.scratch(task)
    }

    fn knobs(&self) -> Vec<Knob> {
        let value = self.has_second_queue.load(Relaxed).into();
        let own = Knob { name: KNOB, value, choices: vec![0, 1], is_for_prefill: false };
        [vec![own], self.shaders.knobs()].concat()
    }

    fn set_knob(&self, knob: &str, value: usize) -> Result<()> {
        Knob::check(&self.knobs(), knob, value)?;
        if knob != KNOB {
            return self.shaders.set_knob(knob, value);
        }
        self.has_second_queue.store(value == 1, Relaxed);
        Ok(())
    }
}
