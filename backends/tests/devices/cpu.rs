//! Tests of the CPU backend, under every instruction set that the machine has.

use std::sync::Arc;

use strata_backends::cpu::{CpuDevice, CpuOptions, Isa};
use strata_core::compare::{TASK_ERROR, TASK_ERROR_8_BIT, relative_error};
use strata_core::conformance::random::{self, Rng};
use strata_core::conformance::{self, TinyDecoder};
use strata_core::decoder::{
    KvCacheShape, LOGITS, PAGES, POSITIONS, SEQUENCES, SLOTS, TOKENS, WANTED,
};
use strata_core::reference::Interpreter;
use strata_core::{
    Attention, Builder, DType, Device, Error, Graph, Mode, Paging, Program, Result, Session, Sizes,
    Spec, Tensor, dims,
};

use crate::sequences;

fn device(threads: usize, isa: Isa) -> Arc<dyn Device> {
    let device = CpuDevice::new(CpuOptions { threads: Some(threads), isa: Some(isa) }).unwrap();
    assert_eq!(device.isa(), isa);
    Arc::new(device)
}

fn best() -> Isa {
    Isa::available().pop().unwrap()
}

#[test]
fn every_instruction_set_conforms() {
    for isa in Isa::available() {
        let report = conformance::run(&device(3, isa), "", 0);
        assert!(report.passed(), "{isa}:\n{report}");
        println!("{isa}: {} cases passed", report.results.len());
    }
}

#[test]
fn random_graphs_agree_fused_and_unfused_in_both_modes() {
    for isa in Isa::available() {
        let device = device(2, isa);
        for seed in 0..100 {
            let result = conformance::random_graph(seed).run(&device, 0);
            assert!(result.is_ok(), "{isa}, seed {seed}: {result:?}");
        }
    }
}

#[test]
fn recurrent_state_holds_for_32000_steps_and_would_not_in_16_bits() -> Result<()> {
    let [full, half] = [DType::F32, DType::F16].map(|x| sequences::drift(&device(1, best()), 1, x));
    let full = full?;
    let half = half?;
    println!("drift: {full:.1e} in f32, {half:.1e} in f16");
    assert!(full < TASK_ERROR && half > TASK_ERROR, "{full:e} in f32, {half:e} in f16");
    Ok(())
}

#[test]
fn recurrent_rows_have_the_same_bits_in_any_steps() -> Result<()> {
    let cuts: [&[usize]; 4] = [&[1; 48], &[8; 6], &[2, 1, 5, 40], &[48]];
    Isa::available().into_iter().try_for_each(|isa| sequences::check_cuts(&device(2, isa), &cuts))
}

#[test]
fn the_best_of_65536_blocks_are_chosen() -> Result<()> {
    sequences::check_longest_choice(&device(3, best()))
}

#[test]
fn the_second_choice_is_scalar() {
    let case = conformance::ops().into_iter().find(|case| case.name == "project/q4_k/plain");
    let evidence = case.unwrap().run(&device(2, best()), 1).unwrap();
    assert_eq!(evidence.kernels, ["gemm q4_k scalar", "matvec q4_k scalar"]);
}

/// The logits after a prefill of 300 tokens, and after one more token.
fn prefill_and_decode(device: Arc<dyn Device>, weights: DType) -> Result<Vec<u8>> {
    let cache =
        KvCacheShape { dtype: DType::F16, page_size: 16, pages: 19, pages_per_sequence: 19 };
    let model = TinyDecoder {
        weights,
        vocabulary: 2000,
        intermediate_size: 704,
        heads: 6,
        kv_heads: 2,
        ..TinyDecoder::default()
    };
    let mut session = Session::new(model.graph(cache)?, device)?;
    let mut logits = Vec::new();
    for positions in [0..300, 300..301] {
        let sizes = Sizes::new().with(TOKENS, positions.len()).with(SEQUENCES, 1).with(WANTED, 1);
        let mut program = session.prepare(&sizes, &[LOGITS])?;
        for input in [TOKENS, POSITIONS, SLOTS] {
            program.write_u32(input, 0, &Vec::from_iter(positions.clone()))?;
        }
        program.write_u32(PAGES, 0, &Vec::from_iter(0..19))?;
        program.write_u32(WANTED, 0, &[positions.len() as u32 - 1])?;
        program.run(Mode::Graph)?;
        logits.extend(program.read(LOGITS)?.bytes());
    }
    Ok(logits)
}

#[test]
fn results_do_not_depend_on_the_thread_count() {
    for weights in [DType::Q4_0, DType::BF16] {
        let run = |threads| prefill_and_decode(device(threads, best()), weights).unwrap();
        let alone = run(1);
        for threads in [2, 7, 48] {
            assert!(run(threads) == alone, "{weights} on {threads} threads");
        }
    }
}

fn product(weight: Tensor, rows: usize) -> Result<Graph> {
    let g = Builder::new();
    let x = g.input("x", DType::F32, dims![rows, weight.spec().row_len()])?;
    g.output("y", g.matmul(x, g.constant("w", weight))?)?;
    Ok(g.finish())
}

fn run(graph: Graph, isa: Isa, x: &Tensor) -> Result<Vec<f32>> {
    let mut program = Session::new(graph, device(2, isa))?.prepare(&Sizes::new(), &["y"])?;
    program.write("x", x)?;
    program.run(Mode::Eager)?;
    Ok(program.read("y")?.to_f32())
}

/// More rows than share a panel, from weights at an odd address, as a mapped file may have them.
#[test]
fn unaligned_weights_and_several_blocks_of_rows() -> Result<()> {
    let mut rng = Rng::with_seed(3);
    for (&dtype, rows) in DType::WEIGHTS.iter().flat_map(|dtype| [(dtype, 5), (dtype, 517)]) {
        let stored = [&[0], random::tensor(&mut rng, dtype, &[40, 256], 0.1)?.bytes()].concat();
        let weight = Tensor::view(Spec::new(dtype, vec![40, 256])?, Arc::new(stored), 1)?;
        let graph = product(weight, rows)?;
        let x = random::tensor(&mut rng, DType::F32, &[rows, 256], 1.0)?;
        let expected =
            Interpreter::new(&graph).run(&Sizes::new(), &[("x", x.clone())])?["y"].to_f32();
        let bound = if dtype.is_quantized() { TASK_ERROR_8_BIT } else { TASK_ERROR };
        for isa in Isa::available() {
            let error = relative_error(&run(graph.clone(), isa, &x)?, &expected, 40);
            assert!(error < bound, "{dtype}, {rows} rows, {isa}: {error}");
        }
    }
    Ok(())
}

/// The activations are whole numbers that rounding leaves alone, so the tight bound holds.
#[test]
fn long_dot_products_are_right_and_have_the_same_bits_in_any_tile() -> Result<()> {
    const DEPTH: usize = 6656;
    let mut rng = Rng::with_seed(4);
    let whole = |i: usize| if i.is_multiple_of(32) { 127.0 } else { f32::from(rng.i8(-127..)) };
    let x = Tensor::from_f32(&[6, DEPTH], (0..6 * DEPTH).map(whole).collect())?;
    for &dtype in DType::WEIGHTS.iter().filter(|dtype| dtype.is_quantized()) {
        let weight = random::tensor(&mut rng, dtype, &[19, DEPTH], 0.1)?;
        let graph = product(weight.clone(), 6)?;
        let expected = Interpreter::new(&graph).run(&Sizes::new(), &[("x", x.clone())])?;
        for isa in Isa::available() {
            let all = run(graph.clone(), isa, &x)?;
            let error = relative_error(&all, &expected["y"].to_f32(), 19);
            assert!(error < TASK_ERROR, "{dtype}, {isa}: {error}");
            for rows in 1..4 {
                let some = run(product(weight.clone(), rows)?, isa, &x.narrow(0..rows)?)?;
                assert_eq!(some, all[..19 * rows], "{dtype}, {isa}, {rows} rows");
            }
        }
    }
    Ok(())
}

/// The guard on the logits can only see a fault that rounding to 8 bits has not hidden.
#[test]
fn a_non_finite_activation_spoils_its_row_and_no_other() -> Result<()> {
    let weight = random::tensor(&mut Rng::with_seed(4), DType::Q8_0, &[9, 64], 1.0)?;
    for (rows, bad) in [(2, f32::NAN), (2, f32::INFINITY), (10, f32::NAN)] {
        let mut x = vec![1.0; rows * 64];
        x[37] = bad;
        let x = Tensor::from_f32(&[rows, 64], x)?;
        for isa in Isa::available() {
            let y = run(product(weight.clone(), rows)?, isa, &x)?;
            assert!(y.iter().enumerate().all(|(i, y)| y.is_finite() == (i >= 9)), "{isa}: {y:?}");
        }
    }
    Ok(())
}

/// One row that attends to the first key of page `page`, and stores its own key at `slot`.
fn one_key(pages: usize, [slot, page]: [u32; 2]) -> Result<Program> {
    let g = Builder::new();
    let ids = |name, shape| g.input(name, DType::U32, shape);
    let x = g.input("x", DType::F32, dims![1, 1, 64])?;
    let zero = ids("zero", dims![1])?;
    let cache = g.state("cache", DType::F32, &[pages * 16, 1, 64])?;
    let cache = g.scatter(cache, x, ids("slot", dims![1])?)?;
    let paging = Paging {
        positions: zero,
        sequences: zero,
        pages: ids("page", dims![1, 1])?,
        page_size: 16,
    };
    let settings = Attention::new(1.0);
    g.output("y", g.paged_attention([x, cache, cache], paging, None, settings)?)?;
    let program = Session::new(g.finish(), device(2, best()))?.prepare(&Sizes::new(), &["y"])?;
    program.write_f32("x", 0, &[0.25; 64])?;
    program.write_u32("slot", 0, &[slot])?;
    program.write_u32("page", 0, &[page])?;
    Ok(program)
}

/// Only the page that is written takes RAM.
#[test]
#[cfg(target_os = "linux")]
fn a_cache_beyond_4_gib_does_not_wrap() -> Result<()> {
    const LAST: u32 = 1 << 20;
    for (page, expected) in [(LAST, 0.25), (0, 0.0)] {
        let mut program = one_key(LAST as usize + 1, [16 * LAST, page])?;
        program.run(Mode::Eager)?;
        assert_eq!(program.read("y")?.to_f32(), [expected; 64]);
    }
    Ok(())
}

#[test]
fn bad_input_is_an_error() -> Result<()> {
    let is_refused = |result: Result<()>| matches!(result, Err(Error::Input(_)));
    assert!(is_refused(one_key(2, [0, 2]).map(drop)), "a page past the cache");
    let mut program = one_key(2, [0, 1])?;
    assert!(is_refused(program.write("page", &Tensor::from_u32(&[1, 1], vec![2])?)));
    assert!(is_refused(program.write_u32("zero", 0, &[1])), "a sequence past the table");
    program.write_u32("page", 0, &[strata_core::PADDING])?;
    assert!(is_refused(program.run(Mode::Eager)), "a row that reaches an unused entry");

    let device = device(1, best());
    let mut launch = program.launches()[0].clone();
    let small = device.allocate(8)?;
    assert!(is_refused(device.write(&small, 4, &[0; 8])));
    assert!(is_refused(device.read(&small, usize::MAX - 3, 8).map(drop)));
    launch.buffers[0] = small;
    assert!(is_refused(device.launch(&launch)), "a buffer that is too small");
    assert!(matches!(device.allocate(usize::MAX / 4), Err(Error::OutOfMemory { .. })));
    assert!(is_refused(CpuDevice::new(CpuOptions { threads: Some(0), isa: None }).map(drop)));
    assert!(is_refused("sse9".parse::<Isa>().map(drop)));
    Ok(())
}
