//! Attention of many rows to keys and values that are in the host's RAM.
//!
//! A few rows read what they need straight over the bus, which for sparse attention is only the
//! blocks that they chose. Many rows would fetch each key again and again, so an eager run first
//! copies the layer to the device. The kernel is the same either way, and so are the bits.

use crate::task::{AttentionWork, Task, Work};
use crate::{Buffer, Launch, Op, Program, Result, Session, Sizes};

/// Up to this many rows of dense attention read RAM directly.
const MAX_DIRECT_ROWS: usize = 8;

/// A launch of attention that reads copies on the device.
pub(super) struct StagedAttention {
    /// The stage whose launch it replaces.
    stage: usize,
    launch: Launch,
    /// Each state in RAM, and the buffer that it is copied to.
    copies: Vec<[Buffer; 2]>,
}

impl Session {
    /// Returns the launches of a program that gain from copies, and allocates the buffers for those.
    pub(super) fn stage_attention(&mut self, program: &Program) -> Result<Vec<StagedAttention>> {
        let plan = program.plan();
        let mut staged = Vec::new();
        for (index, stage) in plan.stages.iter().enumerate() {
            let Work::Attention(work) = &stage.task.work else { continue };
            let mut operands = vec![work.k, work.v];
            operands.dedup();
            operands.retain(|&operand| plan.is_in_ram(stage.places[operand]));
            if operands.is_empty() || !rereads_keys(&stage.task, work) {
                continue;
            }
            let mut launch = program.launches()[index].clone();
            let copies = operands.into_iter().zip(self.staging_on(stage.device)?);
            let copies = copies.map(|(operand, staging)| {
                [std::mem::replace(&mut launch.buffers[operand], staging.clone()), staging]
            });
            let copies = copies.collect();
            staged.push(StagedAttention { stage: index, launch, copies });
        }
        Ok(staged)
    }

    /// Returns a device's two staging buffers. Each holds any state in RAM that attention reads.
    fn staging_on(&mut self, device: usize) -> Result<[Buffer; 2]> {
        if let Some(buffers) = self.kv_staging.get(&device) {
            return Ok(buffers.clone());
        }
        let graph = &self.placed;
        let attention = graph.nodes().iter().filter(|node| {
            node.device == device
                && matches!(node.op, Op::Attention { .. } | Op::BlockAttention { .. })
        });
        let states = attention.flat_map(|node| &node.inputs).map(|&input| graph.owner(input));
        let mut bytes = 0;
        for state in states.filter(|state| graph.states_in_ram.contains(state)) {
            bytes = graph[state].ty.resolve(&Sizes::new())?.bytes().next_multiple_of(4).max(bytes);
        }
        let buffers = [self.allocate(device, bytes)?, self.allocate(device, bytes)?];
        self.kv_staging.insert(device, buffers.clone());
        Ok(buffers)
    }
}

/// Returns whether a task's rows are likely to read more keys than the state holds.
fn rereads_keys(task: &Task, work: &AttentionWork) -> bool {
    let rows = task.spec(work.q).shape[0];
    let chosen = work.selected.map(|blocks| task.spec(blocks.ids).elements() * blocks.len);
    rows > MAX_DIRECT_ROWS && chosen.is_none_or(|keys| keys > task.spec(work.k).shape[0])
}

impl Program {
    /// Queues the launches one by one, with the copies that staged attention needs.
    pub(super) fn launch_with_staging(&self) -> Result<()> {
        let device = self.device();
        let mut next = 0;
        for StagedAttention { stage, launch, copies } in &self.staged {
            device.launch_all(&self.launches()[next..*stage])?;
            copies.iter().try_for_each(|[from, to]| device.copy(from, to, from.bytes))?;
            device.launch(launch)?;
            next = stage + 1;
        }
        device.launch_all(&self.launches()[next..])
    }
}
