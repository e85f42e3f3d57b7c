//! The CPU backend, posing as a GPU with one of the faults that make engines write garbage.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use strata_core::conformance::random::encode;
use strata_core::task::{AttentionWork, Task, Work};
use strata_core::*;

use crate::support::cpu;

/// The position at which [`Fault::GlitchesOnce`] strikes.
pub const GLITCH: u32 = 77;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Sound,
    // In the fastest kernel. The plain one is right.
    OverflowsF16,
    AnglesDrift,
    MultipliesStaleValuesByZero,
    EmptySoftmaxGivesNan,
    WindowIsOneTooLong,
    PaddingWritesTheCache,
    OffsetsWrap,
    SumsHalfTheSubgroup,
    SkipsTheEdgeOfAChunk,
    FusionLosesTheResidual,
    TakesTheNextExpert,
    StoresOnlyTheLastState,
    PaddingWritesTheState,
    // In every kernel.
    RunsNothing,
    ReadsZeros,
    GlitchesOnce,
    // In recordings.
    BakesThePositionIn,
    KeepsTheKernelForShortLengths,
    LeavesALaunchOut,
    LeavesAReductionOut,
    PointsAtFreedScratch,
    KeepsACounter,
    // In the driver.
    HasNoRoomToRecord,
    IsLostOnReplay,
    Hangs,
}

pub struct Faulty {
    inner: Arc<dyn Device>,
    fault: Fault,
    pub info: DeviceInfo,
    /// Stands for the source of its kernels.
    pub source: &'static str,
    /// Those outside recordings.
    pub launches: AtomicUsize,
    /// Once this is set, no kernel runs.
    pub is_lost: AtomicBool,
}

struct Compiled {
    task: Task,
    kernel: Kernel,
    is_fastest: bool,
}

struct Recorded {
    launches: Vec<Launch>,
    replays: AtomicUsize,
}

impl Faulty {
    pub fn new(fault: Fault) -> Self {
        let inner = cpu();
        let name = "Radeon of the tests".into();
        let info = DeviceInfo { name, kind: DeviceKind::Discrete, ..inner.info().clone() };
        Self { inner, fault, info, source: "", launches: 0.into(), is_lost: false.into() }
    }

    fn get<T: bytemuck::Pod>(&self, buffer: &Buffer, offset: usize, len: usize) -> Result<Vec<T>> {
        Ok(bytemuck::pod_collect_to_vec(
            &self.inner.read(buffer, offset, len)?.wait(Duration::MAX)?,
        ))
    }

    fn words(&self, launch: &Launch, operand: usize) -> Result<Vec<u32>> {
        self.get(&launch.buffers[operand], 0, task(launch).spec(operand).bytes())
    }

    /// The launch with a changed copy of one operand.
    fn with(
        &self,
        launch: &Launch,
        operand: usize,
        change: impl Fn(usize, u32) -> u32,
    ) -> Result<Launch> {
        let words = self.words(launch, operand)?.into_iter().enumerate();
        let words = Vec::from_iter(words.map(|(i, word)| change(i, word)));
        let mut changed = launch.clone();
        changed.buffers[operand] = self.inner.allocate(4 * words.len())?;
        self.inner.write(&changed.buffers[operand], 0, bytemuck::cast_slice(&words))?;
        Ok(changed)
    }

    fn run_rightly(&self, launch: &Launch) -> Result<()> {
        let kernel = launch.kernel.handle.get::<Compiled>()?.kernel.clone();
        self.inner.launch(&Launch { kernel, ..launch.clone() })
    }

    fn run(&self, launch: &Launch) -> Result<()> {
        let Compiled { task, is_fastest, .. } = launch.kernel.handle.get()?;
        let changed = match (self.fault, &task.work) {
            _ if self.is_lost.load(Relaxed) => return Err(self.loss()),
            (Fault::RunsNothing, _) => return Ok(()),
            (Fault::GlitchesOnce, Work::Attention(attend)) => {
                return self.spoil_rows(launch, attend, |position| Ok(position == GLITCH));
            }
            _ if !is_fastest => launch.clone(),
            (Fault::EmptySoftmaxGivesNan, Work::Attention(attend)) => {
                return self.spoil_rows(launch, attend, |position| Ok(position == PADDING));
            }
            (Fault::MultipliesStaleValuesByZero, Work::Attention(attend)) => {
                return self
                    .spoil_rows(launch, attend, |x| self.page_ends_in_nan(launch, attend, x));
            }
            (Fault::SkipsTheEdgeOfAChunk, Work::Project(x)) if task.spec(x.input).rows() > 8 => {
                let output = x.projections[0].output;
                let buffer = &launch.buffers[output];
                let spec = task.spec(output);
                let last_row = spec.bytes() - 4 * spec.row_len();
                let old = self.get::<u8>(buffer, last_row, 4 * spec.row_len())?;
                self.run_rightly(launch)?;
                return self.inner.write(buffer, last_row, &old);
            }
            (Fault::OverflowsF16, Work::Project(project)) => {
                self.with(launch, project.input, |_, x| {
                    let half = encode(DType::F16, &[1], vec![f32::from_bits(x)]).unwrap().to_f32();
                    if half[0].is_infinite() { half[0].to_bits() } else { x }
                })?
            }
            (Fault::SumsHalfTheSubgroup, Work::Project(project)) if project.norm.is_none() => {
                self.with(launch, project.input, |i, x| if i % 64 < 32 { x } else { 0 })?
            }
            (Fault::FusionLosesTheResidual, Work::Project(project)) => {
                match project.projections[0].value.views().first() {
                    Some(residual) => self.with(launch, residual.operand, |_, _| 0)?,
                    None => launch.clone(),
                }
            }
            (Fault::PaddingWritesTheCache, Work::Heads(heads)) => {
                match heads.transforms.iter().find_map(|lane| lane.slots) {
                    Some(slots) => {
                        self.with(launch, slots, |_, x| if x == PADDING { 0 } else { x })?
                    }
                    None => launch.clone(),
                }
            }
            (Fault::TakesTheNextExpert, Work::Project(project)) => match project.experts {
                Some(ids) => {
                    let count = task.spec(project.projections[0].weights[0]).shape[0] as u32;
                    self.with(launch, ids, |_, x| (x + 1) % count)?
                }
                None => launch.clone(),
            },
            (Fault::StoresOnlyTheLastState | Fault::PaddingWritesTheState, work) => {
                let Some(recurrence) = work.recurrence() else { return self.run_rightly(launch) };
                let slots = self.words(launch, recurrence.to)?;
                let last = slots.iter().rposition(|&slot| slot != PADDING).unwrap_or(0);
                self.with(launch, recurrence.to, |row, slot| match self.fault {
                    Fault::StoresOnlyTheLastState if row < last => PADDING,
                    Fault::PaddingWritesTheState if row > last => slots[last],
                    _ => slot,
                })?
            }
            (Fault::OffsetsWrap, Work::Gather { ids, .. }) => {
                self.with(launch, *ids, |_, x| x % 256)?
            }
            _ => launch.clone(),
        };
        self.run_rightly(&changed)
    }

    fn loss(&self) -> Error {
        Error::Device { device: self.info.to_string(), message: "the device was lost".into() }
    }

    fn spoil_rows(
        &self,
        launch: &Launch,
        attend: &AttentionWork,
        is_spoilt: impl Fn(u32) -> Result<bool>,
    ) -> Result<()> {
        self.run_rightly(launch)?;
        let row_bytes = 4 * task(launch).spec(attend.q).strides()[0];
        for (row, position) in
            self.words(launch, attend.table.unwrap().positions)?.iter().enumerate()
        {
            if is_spoilt(*position)? {
                let output = &launch.buffers[attend.output];
                self.inner.write(output, row * row_bytes, &f32::NAN.to_le_bytes())?;
            }
        }
        Ok(())
    }

    fn page_ends_in_nan(
        &self,
        launch: &Launch,
        attend: &AttentionWork,
        position: u32,
    ) -> Result<bool> {
        let (Keys::Paged { page_size }, false) = (attend.keys, position == PADDING) else {
            return Ok(false);
        };
        let page = self.words(launch, attend.table.unwrap().pages)?[position as usize / page_size];
        let values = task(launch).spec(attend.v);
        let end = (page as usize + 1) * page_size * values.bytes() / values.shape[0];
        let last = self.get::<u8>(&launch.buffers[attend.v], end - 4, 4)?;
        Ok(Tensor::new(DType::F16, &[2], last)?.to_f32()[1].is_nan())
    }
}

fn task(launch: &Launch) -> &Task {
    &launch.kernel.handle.get::<Compiled>().unwrap().task
}

struct Never(String);

impl Readback for Never {
    fn wait(self: Box<Self>, waited: Duration) -> Result<Vec<u8>> {
        Err(Error::Timeout { device: self.0, waited })
    }
}

impl wrapper::Wrapper for Faulty {
    fn inner(&self) -> &dyn Device {
        &*self.inner
    }

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn read(&self, from: &Buffer, offset: usize, len: usize) -> Result<Box<dyn Readback>> {
        match self.fault {
            Fault::Hangs => Ok(Box::new(Never(self.info.to_string()))),
            Fault::ReadsZeros => Ok(Box::new(vec![0; len])),
            _ => self.inner.read(from, offset, len),
        }
    }

    /// Both choices have one name, as they do on a GPU.
    fn compile(&self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        let mut built = task.clone();
        match (self.fault, choice, &mut built.work) {
            (_, 2.., _) => return Ok(None),
            (Fault::AnglesDrift, 0, Work::Rotations { frequencies, .. }) => {
                *frequencies = frequencies.iter().map(|x| x * (1.0 + 2e-7)).collect();
            }
            (Fault::WindowIsOneTooLong, 0, Work::Attention(attend)) => {
                attend.settings.window = attend.settings.window.map(|window| window + 1);
            }
            _ => {}
        }
        Ok(self.inner.compile(&built, 0)?.map(|kernel| {
            let compiled =
                Compiled { task: built, kernel: kernel.clone(), is_fastest: choice == 0 };
            let fingerprint = fingerprint((kernel.fingerprint, self.source));
            Kernel { handle: Handle::new(compiled), fingerprint, ..kernel }
        }))
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        self.launches.fetch_add(1, Relaxed);
        self.run(launch)
    }

    fn record(&self, launches: &[Launch]) -> Result<Recording> {
        if self.fault == Fault::HasNoRoomToRecord {
            let device = self.info.to_string();
            let doing = "allocating".into();
            return Err(Error::OutOfMemory { device, doing });
        }
        let mut kept = Vec::new();
        let mut layers_done = 0;
        for launch in launches {
            let work = &task(launch).work;
            kept.push(match (self.fault, work, layers_done) {
                (Fault::BakesThePositionIn, Work::Rotations { positions, .. }, _) => {
                    self.with(launch, *positions, |_, position| position)?
                }
                (Fault::LeavesALaunchOut, Work::Heads(_), 1) => continue,
                (Fault::LeavesAReductionOut, Work::Map { .. }, _) => continue,
                (Fault::PointsAtFreedScratch, Work::Project(project), 2) => {
                    self.with(launch, project.input, |_, _| 0)?
                }
                _ => launch.clone(),
            });
            layers_done += usize::from(matches!(work, Work::Attention(_)));
        }
        Ok(Recording(Handle::new(Recorded { launches: kept, replays: 0.into() })))
    }

    fn replay(&self, recording: &Recording) -> Result<()> {
        let Recorded { launches, replays } = recording.0.get()?;
        let is_repeat = replays.fetch_add(1, Relaxed) > 0;
        launches.iter().try_for_each(|launch| match (self.fault, &task(launch).work) {
            (Fault::IsLostOnReplay, _) => Err(self.loss()),
            (Fault::KeepsACounter, Work::Attention(_)) if is_repeat => Ok(()),
            (Fault::KeepsTheKernelForShortLengths, Work::Attention(attend)) => {
                let shorten = |_, position: u32| {
                    if position == PADDING { position } else { position.min(127) }
                };
                self.run(&self.with(launch, attend.table.unwrap().positions, shorten)?)
            }
            _ => self.run(launch),
        })
    }
}
