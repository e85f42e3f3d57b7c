//! The buffers on the GPU through which streamed experts pass.

use std::collections::HashMap;
use std::sync::Arc;

use strata_core::offload::Bus;
use strata_core::{Buffer, Device, Error, PADDING, Result, Spec};

use super::options::ExpertCacheOptions;
use super::stack::{ExpertStack, STACKS_PER_TASK, SlotBuffer};
use super::upload::{Upload, UploadQueue};

/// All that it takes to stream batches of experts of some kinds of stack.
#[derive(Default)]
pub(super) struct Transfers {
    /// For each kind of stack, the buffers that hold its streamed experts during a launch.
    pub streamed: HashMap<Spec, [SlotBuffer; STACKS_PER_TASK]>,
    pub table: SlotTable,
    pub queue: UploadQueue,
}

impl Transfers {
    /// Allocates whatever is lacking for a stack like `stack`.
    pub fn make_room(
        &mut self,
        gpu: &dyn Device,
        bus: &dyn Bus,
        stack: &Spec,
        options: &ExpertCacheOptions,
    ) -> Result<()> {
        if !self.streamed.contains_key(stack) {
            let slot_buffer = || SlotBuffer::new(bus, stack, options.batch_len(stack));
            self.streamed.insert(stack.clone(), [slot_buffer()?, slot_buffer()?]);
        }
        self.queue.make_room(bus, stack, options)?;
        self.table.make_room(gpu, stack.shape[0])
    }

    /// Returns the most experts in a batch that is uploaded from each of `stacks`.
    pub fn batch_len(&self, stacks: &[&Arc<ExpertStack>]) -> usize {
        let lens = stacks.iter().map(|stack| self.streamed[stack.spec()][0].spec.shape[0]);
        lens.min().unwrap_or(1)
    }

    /// Returns the uploads of `experts`: one batch from each of `stacks`, then the next batch, and
    /// so on.
    pub fn uploads(&self, stacks: &[&Arc<ExpertStack>], experts: &[usize]) -> Vec<Upload> {
        let batches = experts.chunks(self.batch_len(stacks));
        batches.flat_map(|batch| stacks.iter().map(|stack| Upload::new(stack, batch))).collect()
    }
}

/// The table on the GPU that gives each expert of one launch its slot.
#[derive(Default)]
pub(super) struct SlotTable {
    buffer: Option<Buffer>,
    holds: Vec<u32>,
}

impl SlotTable {
    pub fn make_room(&mut self, gpu: &dyn Device, experts: usize) -> Result<()> {
        if self.buffer.as_ref().is_none_or(|buffer| buffer.bytes < 4 * experts) {
            *self = Self { buffer: Some(gpu.allocate(4 * experts)?), holds: Vec::new() };
        }
        Ok(())
    }

    /// Gives each expert of `placements` its slot and the others none, and returns the table's
    /// buffer.
    pub fn set(
        &mut self,
        bus: &dyn Bus,
        experts: usize,
        placements: impl IntoIterator<Item = (usize, usize)>,
    ) -> Result<Buffer> {
        let unloaded = || Error::Internal("the expert cache has no weights".into());
        let buffer = self.buffer.clone().ok_or_else(unloaded)?;
        let mut slots = vec![PADDING; experts];
        placements.into_iter().for_each(|(expert, slot)| slots[expert] = slot as u32);
        if slots != self.holds {
            bus.scatter(&[(0, bytemuck::cast_slice(&slots))], &buffer)?;
            self.holds = slots;
        }
        Ok(buffer)
    }
}
