//! Allocates the buffers of a session's plans.

use std::collections::HashMap;

use crate::verify::gate::GateChecker;
use crate::{
    Buffer, DType, DeviceKind, Error, Op, Place, Plan, Program, Result, Session, Tensor, Value,
    members,
};

impl Session {
    /// Gives each place of a plan a buffer.
    pub(super) fn bind(&mut self, plan: Plan, checker: GateChecker) -> Result<Program> {
        let mut buffers = HashMap::new();
        for device in 0..members(self.device()).len() {
            buffers.extend(self.assign_scratch(&plan, device)?);
        }
        for place in plan.places() {
            let buffer = match place {
                Place::Slot(_) => continue,
                Place::Port(_) => self.allocate(plan.device_of(place), plan.bytes(place)?)?,
                _ => self.persistent(&plan, place)?,
            };
            buffers.insert(place, buffer);
        }
        let recorder = Box::new(move |program: &Program| checker.record(program));
        let mut program =
            Program::new(self.device().clone(), plan, buffers, self.options.deadline, recorder);
        program.staged = self.stage_attention(&program)?;
        Ok(program)
    }

    /// Returns the buffer of a weight, a constant or state, loading it at the first use.
    fn persistent(&mut self, plan: &Plan, place: Place) -> Result<Buffer> {
        if let Some(buffer) = self.persistent.get(&place) {
            return Ok(buffer.clone());
        }
        let device = plan.device_of(place);
        let buffer = match place {
            Place::Weight(value) => self.load_weight(device, self.constant(value)?)?,
            Place::Constant(value) => {
                let tensor = self.constant(value)?.contiguous()?;
                let buffer = self.allocate(device, plan.bytes(place)?)?;
                match tensor.dtype() {
                    DType::U32 => self.device().write(&buffer, 0, tensor.bytes())?,
                    _ => self.device().write(&buffer, 0, bytemuck::cast_slice(&tensor.to_f32()))?,
                }
                buffer
            }
            _ => {
                let is_in_ram =
                    matches!(place, Place::State(x) if self.placed.states_in_ram.contains(&x));
                self.allocate_state(device, plan.bytes(place)?.next_multiple_of(4), is_in_ram)?
            }
        };
        self.persistent.insert(place, buffer.clone());
        Ok(buffer)
    }

    fn constant(&self, value: Value) -> Result<&Tensor> {
        match &self.placed[value].op {
            Op::Constant(tensor) => Ok(tensor),
            _ => Err(Error::Internal(format!("\"{}\" is not a constant", self.placed[value].name))),
        }
    }

    /// Gives each slot a distinct buffer, largest first so that small slots take no large buffer.
    fn assign_scratch(&mut self, plan: &Plan, device: usize) -> Result<HashMap<Place, Buffer>> {
        let mut order: Vec<_> = plan.slots.iter().copied().enumerate().collect();
        order.retain(|&(slot, _)| plan.device_of(Place::Slot(slot)) == device);
        order.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
        let mut unused = self.scratch.entry(device).or_default().clone();
        unused.sort_by_key(|buffer| buffer.bytes);
        let mut assigned = HashMap::new();
        for (slot, bytes) in order {
            let buffer = match unused.pop_if(|buffer| buffer.bytes >= bytes) {
                Some(buffer) => buffer,
                None => {
                    let buffer = self.allocate(device, bytes)?;
                    self.scratch.entry(device).or_default().push(buffer.clone());
                    buffer
                }
            };
            assigned.insert(Place::Slot(slot), buffer);
        }
        Ok(assigned)
    }

    /// Allocates a buffer on a device, unless that would leave too little RAM.
    pub(super) fn allocate(&self, device: usize, bytes: usize) -> Result<Buffer> {
        self.watch_ram(device, bytes)?;
        self.member(device).allocate(bytes)
    }

    /// Allocates the buffer of a state, which may be in RAM for a GPU to read over the bus.
    pub(super) fn allocate_state(
        &self,
        device: usize,
        bytes: usize,
        is_in_ram: bool,
    ) -> Result<Buffer> {
        if !is_in_ram {
            return self.allocate(device, bytes);
        }
        self.options.watchdog.iter().try_for_each(|watchdog| watchdog.check(bytes))?;
        self.member(device).allocate_in_ram(bytes)
    }

    fn load_weight(&self, device: usize, weight: &Tensor) -> Result<Buffer> {
        let member = &members(self.device())[device];
        // The CPU reads weights from their file, and an expert cache checks its stacks itself.
        let is_stack = member.expert_cache().is_some() && weight.shape().len() == 3;
        let is_copied = member.info().kind != DeviceKind::Cpu && !is_stack;
        self.watch_ram(device, if is_copied { weight.spec().bytes() } else { 0 })?;
        self.member(device).load_weight(&weight.contiguous()?)
    }

    /// Fails if too little RAM would be left once a device has taken `bytes` more.
    fn watch_ram(&self, device: usize, bytes: usize) -> Result<()> {
        let Some(watchdog) = &self.options.watchdog else { return Ok(()) };
        let ask = || members(self.device()).iter().map(|x| watchdog.takes_ram(&**x)).collect();
        watchdog.check(if self.takes_ram.get_or_init(ask)[device] { bytes } else { 0 })
    }
}
