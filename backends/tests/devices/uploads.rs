//! A check that uploads of experts and their placing happen in the order in which they were queued.

use std::time::Duration;

use strata_core::conformance::random::Rng;
use strata_core::offload::{HostStack, SlotCopy, StagingBuffer};
use strata_core::{DType, Device, Result, Spec, Tensor};

const DEADLINE: Duration = Duration::from_secs(120);
const EXPERTS: usize = 24;
const SLOTS: usize = 96;
const ROWS: usize = 32;
const ROW_LEN: usize = 1024;
/// The experts in one upload. They take long enough for a kernel that does not wait to overtake.
const BATCH: usize = 24;

/// Sends, places, flushes and frees at random. Every weight of an expert is that expert's number,
/// so a slot shows which upload it was filled from, whatever the device's layout.
pub fn check(device: &dyn Device) -> Result<()> {
    let bus = device.bus().unwrap();
    let number = |stack: usize, expert: usize| (1 + stack * EXPERTS + expert) as f32;
    let stack = |stack| {
        let weights = (0..EXPERTS).map(|expert| vec![number(stack, expert); ROWS * ROW_LEN]);
        Tensor::from_f32(&[EXPERTS, ROWS, ROW_LEN], Vec::from_iter(weights).concat())
    };
    let stacks = [bus.pin(&stack(0)?)?, bus.pin(&stack(1)?)?, HostStack::from(stack(2)?)];
    assert_eq!(stacks[0].pin.is_some(), bus.can_pin());
    assert!(stacks[1].tensor.bytes() == stack(1)?.bytes());

    let spec = Spec::new(DType::F32, vec![SLOTS, ROWS, ROW_LEN])?;
    let slots = bus.allocate_stack(&spec)?;
    let allocate = || bus.allocate_staging_buffer(BATCH * StagingBuffer::stride(&spec));
    let mut staging = [allocate()?, allocate()?, allocate()?, allocate()?];
    assert!(bus.send(&stacks[0], &[EXPERTS], &staging[0]).is_err());
    assert!(bus.send(&stacks[0], &[0; BATCH + 1], &staging[0]).is_err());

    let mut holds = [[0.0_f32; BATCH]; 4];
    let mut expected = Vec::new();
    let mut rng = Rng::with_seed(1);
    while expected.len() < SLOTS {
        let buffer = rng.usize(..staging.len());
        match rng.usize(..20) {
            0..10 => {
                let from = [0, 0, 0, 1, 1, 1, 2][rng.usize(..7)];
                let first = rng.usize(..EXPERTS);
                let step = rng.usize(1..3);
                let experts: [usize; BATCH] =
                    std::array::from_fn(|index| (first + index * step) % EXPERTS);
                let arrival = bus.send(&stacks[from], &experts, &staging[buffer])?;
                holds[buffer] = experts.map(|expert| number(from, expert));
                if rng.usize(..10) == 0 {
                    arrival.wait(DEADLINE)?;
                }
            }
            10..18 => {
                let copy = SlotCopy { index: rng.usize(..BATCH), slot: expected.len() };
                bus.place(&staging[buffer], &[copy], &slots, &spec)?;
                expected.push(holds[buffer][copy.index]);
            }
            18 => bus.flush()?,
            _ => (staging[buffer], holds[buffer]) = (allocate()?, [0.0; BATCH]),
        }
    }
    // What is queued must outlive its owners.
    bus.send(&stacks[0], &[0], &staging[0])?;
    drop((stacks, staging));

    let found = device.read(&slots, 0, slots.bytes)?.wait(DEADLINE)?;
    for (slot, (found, number)) in found.chunks(4 * ROWS * ROW_LEN).zip(expected).enumerate() {
        assert!(found == number.to_le_bytes().repeat(ROWS * ROW_LEN), "slot {slot} lacks {number}");
    }
    device.wait(DEADLINE)
}
