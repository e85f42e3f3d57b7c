//! One stack of experts, in all the places where the cache keeps it.

use std::sync::{Arc, Mutex};

use strata_core::offload::{HostStack, SlotCopy};
use strata_core::{Buffer, Handle, PADDING, Result, Spec, Tensor};

use super::conveyor::Parcel;
use super::sizes::{self, TWINS, resized};
use super::{ExpertCache, Policy, State, Usage, lock, profile};

pub(super) struct Stack {
    /// Its place in the order of loading, which is that of use.
    pub index: usize,
    pub fingerprint: u64,
    pub host: HostStack,
    pub on_helper: Buffer,
    pub residents: Option<Shelf>,
    /// [`Policy::slots`], on the device.
    pub table: Buffer,
    /// Where guests lie for one launch. All the stacks of a kind share them.
    pub guests: [Shelf; TWINS],
    /// It always tells what `residents` holds, once the queued work has run.
    policy: Mutex<Arc<Policy>>,
}

/// A stack on the device whose slots are filled one by one.
#[derive(Clone)]
pub(super) struct Shelf {
    pub buffer: Buffer,
    pub spec: Spec,
}

impl Stack {
    pub fn of(buffer: &Buffer) -> Result<&Arc<Self>> {
        buffer.handle.get()
    }

    pub fn spec(&self) -> &Spec {
        self.host.tensor.spec()
    }

    pub fn wave(&self) -> usize {
        self.guests[0].spec.shape[0]
    }

    pub fn policy(&self) -> Arc<Policy> {
        lock(&self.policy).clone()
    }
}

impl ExpertCache {
    pub(super) fn load_stack(&self, state: &mut State, weight: &Tensor) -> Result<Buffer> {
        let (bus, options, spec) = (self.gpu_bus()?, &self.options, weight.spec());
        let (experts, slots, wave) = (spec.shape[0], options.slots(spec), options.wave(spec));
        let fingerprint = profile::fingerprint(weight)?;
        let usage = self.usage(fingerprint, experts, state.stacks.is_empty())?;
        let shelf = |len| {
            let spec = resized(spec, len);
            bus.allocate_stack(&spec).map(|buffer| Shelf { buffer, spec })
        };
        if !state.guests.contains_key(spec) {
            state.guests.insert(spec.clone(), [shelf(wave)?, shelf(wave)?]);
        }
        state.conveyor.make_room(bus, spec, options)?;
        state.guest_table.make_room(&*self.gpu, experts)?;

        let host = if options.pin { bus.pin(weight)? } else { weight.clone().into() };
        let stack = Arc::new(Stack {
            index: state.stacks.len(),
            fingerprint,
            on_helper: self.helper.device.load_weight(&host.tensor)?,
            host,
            residents: (slots > 0).then(|| shelf(slots)).transpose()?,
            table: self.gpu.allocate(4 * experts)?,
            guests: state.guests[spec].clone(),
            policy: Mutex::new(Arc::new(Policy::new(Usage::none(experts), 0, 0))),
        });
        let policy = Policy::new(usage, slots, sizes::part(spec, options.held_elsewhere));
        self.settle(state, &stack, &Arc::new(policy))?;
        state.stacks.push(Arc::downgrade(&stack));
        Ok(Buffer { handle: Handle::new(stack), bytes: spec.bytes() })
    }

    /// A stack that no run has needed, such as a draft head's, is rightly missing from a profile.
    fn usage(&self, fingerprint: u64, experts: usize, is_first: bool) -> Result<Usage> {
        let Some((path, profile)) = self.options.profile.as_ref().zip(self.profile.as_ref()) else {
            return Ok(Usage::none(experts));
        };
        match profile.0.get(&fingerprint) {
            Some(usage) if usage.counts.len() == experts => Ok(usage.clone()),
            Some(_) => Err(profile::refusal(path, format!("a line lacks its {experts} counts"))),
            None if is_first => Err(profile::refusal(path, "is for other weights")),
            None => Ok(Usage::none(experts)),
        }
    }

    /// Gives a stack another state, and sends it the experts that it then lacks.
    pub(super) fn settle(
        &self,
        state: &mut State,
        stack: &Arc<Stack>,
        policy: &Arc<Policy>,
    ) -> Result<()> {
        let (bus, earlier, slots) = (self.gpu_bus()?, stack.policy(), policy.slots());
        let is_new = |&id: &usize| slots[id] != PADDING && slots[id] != earlier.slots()[id];
        if let Some(shelf) = stack.residents.as_ref().filter(|_| earlier.slots() != slots) {
            let new = Vec::from_iter((0..slots.len()).filter(is_new));
            state.conveyor.order(Parcel::in_waves(&[stack], &new));
            for wave in new.chunks(stack.wave()) {
                let moves = wave.iter().enumerate();
                let moves = moves.map(|(index, &id)| SlotCopy { index, slot: slots[id] as usize });
                state.conveyor.unload(bus, &[(shelf, moves.collect())])?;
            }
        }
        self.adopt(stack, policy)
    }

    /// For a stack whose slots have been filled as `policy` has them.
    pub(super) fn adopt(&self, stack: &Stack, policy: &Arc<Policy>) -> Result<()> {
        let earlier = std::mem::replace(&mut *lock(&stack.policy), policy.clone());
        if earlier.slots() == policy.slots() {
            return Ok(());
        }
        self.gpu_bus()?.scatter(&[(0, bytemuck::cast_slice(policy.slots()))], &stack.table)
    }
}
