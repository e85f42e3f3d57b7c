//! No safe call reaches outside a GPU's buffer, whatever its sizes and ids.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use strata_core::offload::{SlotCopy, StagingBuffer};
use strata_core::task::{Access, Operand, Task};
use strata_core::{
    Attention, Buffer, Builder, DType, Device, Error, Launch, Mode, PADDING, Paging, Place,
    Program, Result, Session, Sizes, Spec, Tensor, dims,
};

const DEADLINE: Duration = Duration::from_secs(600);
const LEN: usize = 64;

pub fn check(device: &Arc<dyn Device>) -> Result<()> {
    let mut program = attention(device)?;
    check_ids(&**device, &mut program)?;
    check_launches(&**device, &program)?;
    check_weights(device)?;
    check_transfers(&**device)
}

fn is_refused<T>(result: Result<T>) -> bool {
    matches!(result, Err(Error::Input(_)))
}

/// One row that attends to a cache of two pages, of which the first holds ones and the second twos.
fn attention(device: &Arc<dyn Device>) -> Result<Program> {
    let g = Builder::new();
    let ids = |name, shape| g.input(name, DType::U32, shape);
    let q = g.input("q", DType::F32, dims![1, 1, LEN])?;
    let cache = g.state("cache", DType::F32, &[32, 1, LEN])?;
    let paging = Paging {
        positions: ids("position", dims![1])?,
        sequences: ids("sequence", dims![1])?,
        pages: ids("pages", dims![2, 1])?,
        page_size: 16,
    };
    let settings = Attention::new(1.0);
    g.output("y", g.paged_attention([q, cache, cache], paging, None, settings)?)?;
    let program = Session::new(g.finish(), device.clone())?.prepare(&Sizes::new(), &["y"])?;
    let values = [[1.0_f32; 16 * LEN], [2.0; 16 * LEN]];
    let places = &program.plan().stages[0].places;
    let state = places.iter().find(|place| matches!(place, Place::State(_))).unwrap();
    device.write(program.buffer(*state).unwrap(), 0, bytemuck::cast_slice(&values))?;
    Ok(program)
}

/// Ids that come from the device cannot be refused, so each stands for the last that there is.
fn check_ids(device: &dyn Device, program: &mut Program) -> Result<()> {
    let out_of_range = device.allocate(8)?;
    device.write(&out_of_range, 0, bytemuck::cast_slice(&[(1_u32 << 20) + 1; 2]))?;
    for (input, expected) in [("position", 1.0), ("sequence", 2.0), ("pages", 2.0)] {
        program.write_u32("position", 0, &[15])?;
        program.write_u32("sequence", 0, &[0])?;
        program.write_u32("pages", 0, &[0, 1])?;
        assert!(is_refused(program.write_u32(input, 0, &[16])), "{input}");
        program.write_from(input, &out_of_range)?;
        program.run(Mode::Eager)?;
        let y = program.read("y")?.to_f32();
        assert!(y.iter().all(|y| (y - expected).abs() < 1e-5), "{input}: {y:?}");
    }
    Ok(())
}

fn check_launches(device: &dyn Device, program: &Program) -> Result<()> {
    let launch = &program.launches()[0];
    let task = &program.plan().stages[0].task;
    let is_never_run =
        |launch: Launch| is_refused(device.launch(&launch)) && is_refused(device.record(&[launch]));
    let with = |place: usize, buffer: Buffer| {
        let mut launch = launch.clone();
        launch.buffers[place] = buffer;
        launch.kernel.scratch.fill(0);
        launch
    };
    let operands = task.operands.iter().map(|operand| operand.spec.bytes());
    let sizes = operands.chain(launch.kernel.scratch.iter().copied()).enumerate();
    for (place, bytes) in sizes.filter(|&(_, bytes)| bytes > 16) {
        let small = Buffer { bytes, ..device.allocate(bytes - 16)? };
        assert!(is_never_run(with(place, small)), "buffer {place} is too small");
    }
    let output = task.operands.iter().position(|x| x.access == Access::Write).unwrap();
    assert!(is_never_run(with(output, launch.buffers[0].clone())), "it writes what it reads");
    assert!(is_never_run(Launch { buffers: Vec::new(), ..launch.clone() }));

    let mut edited = task.clone();
    edited.operands[output].spec.shape[2] /= 2;
    assert!(is_refused(device.compile(&edited, 0)), "the output is too small for the work");
    Ok(())
}

fn check_weights(device: &Arc<dyn Device>) -> Result<()> {
    let weight = |rows: usize| Tensor::from_f32(&[rows, LEN], vec![1.0; rows * LEN]);
    let g = Builder::new();
    let table = g.constant("table", weight(16)?);
    g.output("y", g.gather(table, g.input("ids", DType::U32, dims![1])?)?)?;
    let program = Session::new(g.finish(), device.clone())?.prepare(&Sizes::new(), &["y"])?;
    let mut launch = program.launches()[0].clone();
    launch.buffers[0] = device.load_weight(&weight(8)?)?;
    assert!(is_refused(device.launch(&launch)), "a weight with fewer rows");

    let bus = device.bus().unwrap();
    let stack = |len| Spec::new(DType::F32, vec![len, 8, LEN]);
    let staging = bus.allocate_staging_buffer(StagingBuffer::stride(&stack(2)?))?;
    let slots = bus.allocate_stack(&stack(2)?)?;
    for (index, slot) in [(1, 0), (usize::MAX, 0), (0, 2)] {
        assert!(is_refused(bus.place(&staging, &[SlotCopy { index, slot }], &slots, &stack(2)?)));
    }
    let forged = Buffer { bytes: 2 * slots.bytes, ..slots };
    assert!(is_refused(bus.place(
        &staging,
        &[SlotCopy { index: 0, slot: 3 }],
        &forged,
        &stack(4)?
    )));
    Ok(())
}

fn check_transfers(device: &dyn Device) -> Result<()> {
    let small = Buffer { bytes: 64, ..device.allocate(32)? };
    let large = device.allocate(64)?;
    device.write(&large, 0, &[7; 64])?;
    device.copy(&large, &small, 32)?;
    assert!(is_refused(device.write(&small, 16, &[0; 32])));
    assert!(is_refused(device.bus().unwrap().scatter(&[(48, &[0_u8; 16][..]); 20], &small)));
    assert!(is_refused(device.copy(&large, &small, 64)));
    assert!(is_refused(device.copy(&small, &large, 64)));
    assert!(is_refused(device.read(&small, usize::MAX - 3, 8)));
    assert!(is_refused(device.read_parts(&[(&large, 0, 64), (&small, 16, 32)])));
    assert_eq!(device.read(&small, 0, 32)?.wait(DEADLINE)?, [7; 32], "queued work was lost");
    device.write(&large, 0, &Vec::from_iter(0..64))?;
    let parts = [(&large, 60, 4), (&small, 8, 4), (&large, 4, 4)];
    let joined = [60, 61, 62, 63, 7, 7, 7, 7, 4, 5, 6, 7];
    for repeats in [1, 9] {
        let read = device.read_parts(&parts.repeat(repeats))?;
        assert_eq!(read.wait(DEADLINE)?, joined.repeat(repeats));
    }
    if let Some(read) = device.bus().unwrap().read_quickly(&parts)? {
        assert_eq!(read.wait(DEADLINE)?, joined);
        assert!(is_refused(device.bus().unwrap().read_quickly(&[(&small, 16, 32)])));
    }
    Ok(())
}

/// Launches each kind of kernel that takes ids on ids far outside its tables, in buffers of the
/// exact size. It gives the names of the kernels.
#[allow(dead_code, reason = "software Vulkan has no guard pages")]
pub fn launch_with_ids_out_of_range(
    device: &dyn Device,
    tasks: &[Task],
) -> Result<BTreeSet<String>> {
    const OUT_OF_RANGE: [u32; 5] = [0x7fff_7fff, 1 << 20, PADDING - 1, 70_001, 1 << 31];
    let is_ids = |x: &Operand| x.spec.dtype == DType::U32 && x.access == Access::Read;
    // Every format finds its rows in the same way.
    let is_usual = |x: &Operand| x.access != Access::Weight || x.spec.dtype == DType::Q8_0;
    let tasks = tasks.iter().filter(|x| x.operands.iter().any(is_ids));
    let mut kinds = BTreeSet::new();
    let mut names = BTreeSet::new();
    for task in tasks.filter(|task| task.operands.iter().all(is_usual)) {
        let ops = Vec::from_iter(task.definition.iter().map(|node| node.op.name()));
        let rows = task.definition[0].spec.shape[0];
        let types = Vec::from_iter(task.operands.iter().map(|x| x.spec.dtype.name()));
        if !kinds.insert((ops, types, rows > 8, rows > 64)) {
            continue;
        }
        let kernel = device.compile(task, 0)?.unwrap();
        let buffer = |Operand { spec, access }: &Operand| match access {
            Access::Weight => {
                device.load_weight(&Tensor::new(spec.dtype, &spec.shape, vec![0_u8; spec.bytes()])?)
            }
            _ => device.allocate(spec.bytes()),
        };
        let scratch = kernel.scratch.iter().map(|&bytes| device.allocate(bytes));
        let buffers =
            task.operands.iter().map(buffer).chain(scratch).collect::<Result<Vec<_>>>()?;
        for (operand, buffer) in task.operands.iter().zip(&buffers).filter(|(x, _)| is_ids(x)) {
            let ids =
                Vec::from_iter(OUT_OF_RANGE.into_iter().cycle().take(operand.spec.elements()));
            device.write(buffer, 0, bytemuck::cast_slice(&ids))?;
        }
        names.insert(kernel.name.clone());
        device.launch(&Launch::new(kernel, buffers))?;
        device.wait(DEADLINE)?;
    }
    Ok(names)
}
