//! The conformance suite passes a right device, and fails each kind of wrong one.

use std::sync::Arc;
use std::time::Duration;

use strata_core::reference::ReferenceDevice;
use strata_core::task::{Access, Task};
use strata_core::{
    Buffer, DType, Device, DeviceInfo, Handle, Kernel, Launch, Recording, Result, Rounding,
    conformance,
};

fn reference() -> Arc<dyn Device> {
    Arc::new(ReferenceDevice::default())
}

#[test]
fn the_reference_device_passes() {
    let report = conformance::run(&reference(), "", 0);
    assert!(report.passed(), "{report}");
}

#[test]
fn a_filter_that_matches_nothing_does_not_pass() {
    assert!(!conformance::run(&reference(), "no such case", 0).passed());
}

#[test]
fn random_graphs_agree_fused_and_unfused_in_both_modes() {
    for seed in 0..300 {
        let result = conformance::random_graph(seed).run(&reference(), 0);
        assert!(result.is_ok(), "seed {seed}: {result:?}");
    }
}

#[test]
fn injected_faults_are_caught() {
    const GATE: &str = "where the reference has";
    let faults = [
        (Fault::WritesPastTheEnd, "concat", "past the end"),
        (Fault::AddsToItsOutput, "project/f32/plain", "is off by inf"),
        (Fault::NarrowsActivations, "project/f16/plain", "is off by"),
        (Fault::RoundsForFloatWeights, "project/f16/plain", "8 bits for float weights"),
        (Fault::DependsOnTheRowCount, "norm/rms", "other bits"),
        (Fault::SeesOneKeyTooFew, "attention/paged/window edges", "is off by"),
        (Fault::SeesOneKeyTooMany, "attention/paged/window edges", "is off by"),
        (Fault::WritesAnUnusedSlot, "capture/padding rows", "no row's"),
        (Fault::NarrowsState, "recurrent/convolution", GATE),
        (Fault::NarrowsState, "recurrent/delta rule in chunks", GATE),
        (Fault::IgnoresHeadPairing, "recurrent/delta rule in chunks", GATE),
        (Fault::PaddingStores, "recurrent/delta rule in chunks", GATE),
        (Fault::ChoosesTheNextBlocks, "blocks/top", GATE),
        (Fault::LeavesWorkOutOfRecordings, "capture/replay twice", "differs from eager"),
    ];
    for (fault, case, symptom) in faults {
        // The gate must be the one to refuse some of these, and it takes the reference on trust.
        let backend = if symptom == GATE { "faulty" } else { "reference" };
        let info = DeviceInfo { backend, ..reference().info().clone() };
        let device: Arc<dyn Device> = Arc::new(Faulty(ReferenceDevice::default(), fault, info));
        let report = conformance::run(&device, case, 0);
        assert!(!report.passed() && report.to_string().contains(symptom), "{fault:?}: {report}");
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    WritesPastTheEnd,
    AddsToItsOutput,
    NarrowsActivations,
    RoundsForFloatWeights,
    DependsOnTheRowCount,
    SeesOneKeyTooFew,
    SeesOneKeyTooMany,
    WritesAnUnusedSlot,
    LeavesWorkOutOfRecordings,
    NarrowsState,
    IgnoresHeadPairing,
    PaddingStores,
    ChoosesTheNextBlocks,
}

struct Faulty(ReferenceDevice, Fault, DeviceInfo);

impl Faulty {
    fn words(&self, buffer: &Buffer) -> Result<Vec<u32>> {
        let bytes = self.0.read(buffer, 0, buffer.bytes)?.wait(Duration::ZERO)?;
        Ok(bytemuck::pod_collect_to_vec(&bytes))
    }

    fn change(&self, buffer: &Buffer, change: impl FnMut(u32) -> u32) -> Result<()> {
        let words: Vec<_> = self.words(buffer)?.into_iter().map(change).collect();
        self.0.write(buffer, 0, bytemuck::cast_slice(&words))
    }
}

impl strata_core::wrapper::Wrapper for Faulty {
    fn inner(&self) -> &dyn Device {
        &self.0
    }

    fn info(&self) -> &DeviceInfo {
        &self.2
    }

    fn compile(&self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        let mut task = task.clone();
        if let strata_core::Op::Attention { settings, .. } = &mut task.definition[0].op {
            settings.window = settings.window.map(|window| match self.1 {
                Fault::SeesOneKeyTooFew => window - 1,
                Fault::SeesOneKeyTooMany => window + 1,
                _ => window,
            });
        }
        if let (strata_core::Op::DeltaRule(rule), Fault::IgnoresHeadPairing) =
            (&mut task.definition[0].op, self.1)
        {
            rule.pairing = strata_core::Pairing::Grouped;
        }
        let rounds = self.1 == Fault::RoundsForFloatWeights;
        let rounding = if rounds { Rounding::Int8Per32 } else { Rounding::None };
        Ok(self.0.compile(&task, choice)?.map(|kernel| Kernel { rounding, ..kernel }))
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        let task: &Task = launch.kernel.handle.get()?;
        let find = |access| task.operands.iter().position(|operand| operand.access == access);
        let output = &launch.buffers[find(Access::Write).unwrap_or(0)];
        let mut before = self.words(output)?.into_iter().map(f32::from_bits);
        if self.1 == Fault::NarrowsActivations {
            let narrow = |x| half::f16::from_f32(f32::from_bits(x)).to_f32().to_bits();
            self.change(&launch.buffers[0], narrow)?;
        }
        if let (Fault::PaddingStores, Some(recurrence)) = (self.1, task.work.recurrence()) {
            let to = &launch.buffers[recurrence.to];
            let last = task.spec(recurrence.to).bytes() - 4;
            let given = self.0.read(to, last, 4)?.wait(Duration::ZERO)?;
            self.0.write(to, last, if given == [0xff; 4] { &[0; 4] } else { &given })?;
            self.0.launch(launch)?;
            return self.0.write(to, last, &given);
        }
        self.0.launch(launch)?;
        match (self.1, find(Access::Update)) {
            (Fault::WritesPastTheEnd, _) => self.0.write(output, output.bytes, &[0; 4]),
            (Fault::AddsToItsOutput, _) => {
                self.change(output, |x| (f32::from_bits(x) + before.next().unwrap()).to_bits())
            }
            (Fault::DependsOnTheRowCount, _) => {
                self.change(output, |x| x ^ u32::from(task.spec(0).rows() > 4))
            }
            (Fault::NarrowsState, Some(state)) => {
                self.change(&launch.buffers[state], |x| x & 0xffff_0000)
            }
            (Fault::ChoosesTheNextBlocks, _) => self.change(output, |x| x.saturating_add(1)),
            (Fault::WritesAnUnusedSlot, Some(cache)) => {
                assert_eq!(task.spec(cache).dtype, DType::F16);
                self.0.write(&launch.buffers[cache], task.spec(cache).bytes() - 4, &[0; 4])
            }
            _ => Ok(()),
        }
    }

    fn record(&self, launches: &[Launch]) -> Result<Recording> {
        let skipped = usize::from(self.1 == Fault::LeavesWorkOutOfRecordings);
        Ok(Recording(Handle::new(launches[skipped..].to_vec())))
    }

    fn replay(&self, recording: &Recording) -> Result<()> {
        recording.0.get::<Vec<Launch>>()?.iter().try_for_each(|x| Device::launch(self, x))
    }
}
