//! The `second_queue` knob, which runs a launch that its successors do not need, such as a shared
//! expert, on a second stream.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use strata_core::task::Task;
use strata_core::{Kernels, Knob, Launch, Result, Spec};
use strata_shaders::{Binding, Shaders};

use super::LoadedDispatch;
use crate::common;

const KNOB: &str = "second_queue";
/// The most launches that one on the second queue may run beside. Routing and the routed experts
/// are three. With no limit, an early launch whose result is needed late would keep that queue from
/// the others.
const MAX_OVERLAP: usize = 4;

/// The shared kernels and their knobs, with the `second_queue` knob added.
pub(super) struct TunableKernels {
    pub shaders: Shaders,
    has_second_queue: AtomicBool,
}

impl TunableKernels {
    pub fn new(shaders: Shaders) -> Self {
        Self { shaders, has_second_queue: false.into() }
    }

    /// Returns the text to add to each kernel's name. The gate remembers a recording by those
    /// names, so they must show the knob.
    pub fn suffix(&self) -> String {
        if self.has_second_queue.load(Relaxed) { format!(" {KNOB}=1") } else { String::new() }
    }

    /// Cuts `launches` into groups that run one after another.
    pub fn groups<'a>(&self, mut launches: &'a [Launch]) -> Result<Vec<LaunchGroup<'a>>> {
        if !self.has_second_queue.load(Relaxed) {
            return Ok(vec![LaunchGroup { side: &[], main: launches }]);
        }
        let uses = launches.iter().map(uses).collect::<Result<Vec<_>>>()?;
        let mut groups = Vec::new();
        let free_after = |at: usize| {
            uses[at + 1..]
                .iter()
                .take(MAX_OVERLAP)
                .take_while(|later| !conflict(&uses[at], later))
                .count()
        };
        while !launches.is_empty() {
            let start = uses.len() - launches.len();
            let (side, main) = match free_after(start) {
                0 => (0, (start..uses.len()).take_while(|&at| free_after(at) == 0).count()),
                free => (1, free),
            };
            groups.push(LaunchGroup { side: &launches[..side], main: &launches[side..][..main] });
            launches = &launches[side + main..];
        }
        Ok(groups)
    }
}

/// Launches that may run side by side, once all earlier ones have ended.
pub(super) struct LaunchGroup<'a> {
    /// At most one launch, for the second queue.
    pub side: &'a [Launch],
    pub main: &'a [Launch],
}

/// One buffer that a launch reads or writes.
struct BufferUse {
    buffer: usize,
    writes: bool,
}

fn uses(launch: &Launch) -> Result<Vec<BufferUse>> {
    let dispatches = common::dispatches::<LoadedDispatch>(launch)?;
    let bindings = dispatches.iter().flat_map(|(dispatch, _)| &dispatch.bindings);
    let used = |&Binding { buffer, writable, .. }| {
        Some(BufferUse { buffer: launch.buffers.get(buffer)?.handle.identity(), writes: writable })
    };
    Ok(bindings.filter_map(used).collect())
}

/// Returns whether one launch writes a buffer that the other uses.
fn conflict(first: &[BufferUse], second: &[BufferUse]) -> bool {
    first.iter().any(|a| second.iter().any(|b| a.buffer == b.buffer && (a.writes || b.writes)))
}

impl Kernels for TunableKernels {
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

    fn select_for(&self, card: &str) -> Result<()> {
        self.shaders.select_for(card)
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
