//! Recurrent state and the choice of blocks at lengths that the conformance suite cannot afford.

use std::sync::Arc;
use std::time::Duration;

use strata_core::compare::relative_error;
use strata_core::conformance::random::{Rng, encode, floats};
use strata_core::decoder::FROM_ZEROS;
use strata_core::reference::{Interpreter, evaluate};
use strata_core::{
    Builder, DType, DeltaRule, Device, Graph, Mode, Op, PADDING, PagedBlocks, Pairing, Place,
    Result, Runs, Session, Sizes, Spec, Tensor, Unary, dims,
};

/// Two heads of 16 on one key head.
const CHANNELS: usize = 64;
const RESULTS: usize = 32;
const LONG: usize = 32_000;

/// A convolution and a delta rule that forgets over thousands of rows.
fn layer() -> Result<Graph> {
    let g = Builder::new();
    let ids = |name| g.input(name, DType::U32, dims!["rows"]);
    let runs = Runs { from: ids("from")?, to: ids("to")? };
    let taps = Tensor::from_f32(&[CHANNELS, 4], floats(&mut Rng::with_seed(1), 4 * CHANNELS, 0.5))?;
    let x = g.input("x", DType::F32, dims!["rows", CHANNELS])?;
    let history = g.state("history", DType::F32, &[2, 3, CHANNELS])?;
    let qkv = g.unary(Unary::Silu, g.convolve(history, x, g.constant("taps", taps), runs, 1)?)?;
    let gate = |name| g.input(name, DType::F32, dims!["rows", 2]);
    let inputs = [qkv, gate("log_decay")?, gate("beta")?];
    let rule = DeltaRule { pairing: Pairing::Tiled, eps: 1e-6 };
    let matrix = g.state("matrix", DType::F32, &[2, 2, 16, 16])?;
    g.output("y", g.delta_rule(matrix, inputs, runs, rule)?)?;
    Ok(g.finish())
}

/// The inputs for some rows of one sequence, whose state is in slot 1.
fn inputs(rows: std::ops::Range<usize>) -> Result<Vec<(&'static str, Tensor)>> {
    let len = rows.len();
    let seeded = || rows.clone().map(|row| Rng::with_seed(row as u64));
    let x = seeded().flat_map(|mut rng| floats(&mut rng, CHANNELS, 1.0)).collect();
    let gate = |size: f32| {
        let values = seeded().flat_map(|mut rng| [size * rng.f32(), size * rng.f32()]);
        Tensor::from_f32(&[len, 2], values.collect())
    };
    let mut from = vec![PADDING; len];
    let mut to = vec![PADDING; len];
    (from[0], to[len - 1]) = (if rows.start == 0 { FROM_ZEROS } else { 1 }, 1);
    Ok(vec![
        ("x", Tensor::from_f32(&[len, CHANNELS], x)?),
        ("log_decay", gate(-4e-4)?),
        ("beta", gate(4e-3)?),
        ("from", Tensor::from_u32(&[len], from)?),
        ("to", Tensor::from_u32(&[len], to)?),
    ])
}

/// The results of steps of these sizes. Between steps, state is rounded to `kept`.
fn run(device: &Arc<dyn Device>, steps: &[usize], kept: DType) -> Result<Vec<f32>> {
    let mut session = Session::new(layer()?, device.clone())?;
    session.options.cache = None;
    let mut programs = std::collections::HashMap::new();
    let mut results = Vec::new();
    for &rows in steps {
        let program = match programs.get_mut(&rows) {
            Some(program) => program,
            None => {
                let program = session.prepare(&Sizes::new().with("rows", rows), &["y"])?;
                programs.entry(rows).or_insert(program)
            }
        };
        let done = results.len() / RESULTS;
        inputs(done..done + rows)?.iter().try_for_each(|(name, x)| program.write(name, x))?;
        program.run(Mode::Graph)?;
        results.extend(program.read("y")?.to_f32());
        let is_rounded = |place: &Place| kept != DType::F32 && matches!(place, Place::State(_));
        for place in program.plan().places().into_iter().filter(is_rounded) {
            let buffer = program.buffer(place).unwrap();
            let len = program.plan().bytes(place)?;
            let bytes = device.read(buffer, 0, len)?.wait(Duration::from_secs(60))?;
            let state = Tensor::new(DType::F32, &[len / 4], bytes)?.to_f32();
            let rounded = encode(kept, &[len / 4], state)?.to_f32();
            device.write(buffer, 0, Tensor::from_f32(&[len / 4], rounded)?.bytes())?;
        }
    }
    Ok(results)
}

/// The worst relative error in any 100 rows of 32,000, in steps of `rows`.
pub fn drift(device: &Arc<dyn Device>, rows: usize, kept: DType) -> Result<f64> {
    let graph = layer()?;
    let sizes = Sizes::new().with("rows", LONG);
    let expected = Interpreter::new(&graph).run(&sizes, &inputs(0..LONG)?)?["y"].to_f32();
    let found = run(device, &vec![rows; LONG / rows], kept)?;
    Ok(relative_error(&found, &expected, 100 * RESULTS))
}

/// Checks that every way of cutting the rows into steps gives the same bits.
pub fn check_cuts(device: &Arc<dyn Device>, cuts: &[&[usize]]) -> Result<()> {
    let bits =
        |steps| Ok(Vec::from_iter(run(device, steps, DType::F32)?.iter().map(|x| x.to_bits())));
    let all: Vec<_> = cuts.iter().copied().map(bits).collect::<Result<_>>()?;
    for (cut, bits) in cuts.iter().zip(&all) {
        assert!(*bits == all[0], "steps of {cut:?} differ from {:?}", cuts[0]);
    }
    Ok(())
}

/// Checks the choice of the best 512 of up to 65,536 blocks, of which hundreds tie at the cut.
pub fn check_longest_choice(device: &Arc<dyn Device>) -> Result<()> {
    const BLOCKS: usize = 1 << 16;
    let op = Op::TopBlocks { blocks: PagedBlocks { len: 4, page_size: 64 }, count: 512 };
    let mut rng = Rng::with_seed(2);
    let mut whole_numbers = |shape: &[usize]| {
        let values = (0..shape.iter().product()).map(|_: usize| f32::from(rng.i8(-2..=2)));
        Tensor::from_f32(shape, values.collect())
    };
    let q = whole_numbers(&[3, 2, 8])?;
    let keys = whole_numbers(&[BLOCKS, 1, 8])?;
    let positions = Tensor::from_u32(&[3], vec![4 * BLOCKS as u32 - 1, 2051, 100_000])?;
    let sequences = Tensor::from_u32(&[3], vec![0; 3])?;
    let pages = Tensor::from_u32(&[1, BLOCKS / 16], (0..BLOCKS as u32 / 16).rev().collect())?;
    let given = [&q, &keys, &positions, &sequences, &pages];
    let expected = evaluate(&op, &given, &Spec::new(DType::U32, vec![3, 512])?)?;

    let g = Builder::new();
    let mut inputs = given.map(|tensor| g.constant("given", tensor.clone()));
    let state = g.state("keys", DType::F32, keys.shape())?;
    inputs[1] = state;
    g.output("ids", g.apply(op, &inputs)?)?;
    let mut session = Session::new(g.finish(), device.clone())?;
    session.options.cache = None;
    let mut program = session.prepare(&Sizes::new(), &["ids"])?;
    device.write(program.buffer(Place::State(state)).unwrap(), 0, keys.bytes())?;
    program.run(Mode::Eager)?;
    assert_eq!(program.read("ids")?.to_u32()?, expected.to_u32()?);
    Ok(())
}
