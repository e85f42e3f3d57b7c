//! Graphs in model.toml that are not language models, and the refusal of files that are wrong.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use strata_core::{Device, Mode, PADDING, Tensor};
use strata_graph::graph::Function;
use strata_graph::{ErrorKind, Result, Settings};
use strata_models::Checkpoint;

use crate::support::*;
use crate::watched::Watched;

fn parse(text: &str) -> Result<Settings> {
    Ok(Settings::parse(&format!("version = 1\n{text}"), Path::new("m.toml"))?)
}

fn load(text: &str, device: Arc<dyn Device>) -> Result<Function> {
    Function::load_on(&parse(text)?, device)
}

fn floats(shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::from_f32(shape, values.to_vec()).unwrap()
}

fn ids(shape: &[usize], values: &[u32]) -> Tensor {
    Tensor::from_u32(shape, values.to_vec()).unwrap()
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, cause: &str) {
    let error = result.err().unwrap_or_else(|| panic!("accepted, in place of: {cause}"));
    assert!(error.kind() == ErrorKind::Input && error.to_string().contains(cause), "{error}");
}

#[test]
fn expressions_mean_what_the_reference_page_says() {
    for (expression, expected) in [
        ("1 + 2 * 3 - 8 / 4 / 2 - -1", &[7.0][..]),
        ("(7 % 4) * sqrt(16) + maximum(1, 2)", &[14.0]),
        ("2 - x / 2", &[1.5, 1.0, 0.5, 0.0]),
        ("-x * tensor([1, 10])", &[-1.0, -20.0, -3.0, -40.0]),
        ("transpose(x)", &[1.0, 3.0, 2.0, 4.0]),
        ("matmul(x, transpose(tensor([[1, 0, 2], [0, 1, 3]])))", &[1.0, 2.0, 8.0, 3.0, 4.0, 18.0]),
        ("sum(x, axis=-1) + max(x, 0)", &[6.0, 7.0, 10.0, 11.0]),
        ("concat(slice(x, 1, 1, 2), x, axis=1)", &[2.0, 1.0, 2.0, 4.0, 3.0, 4.0]),
        ("gather(reshape(x, [-1, 2, 1]), ids([1]))", &[3.0, 4.0]),
        ("gather(tensor([[5], [6], [7]]), iota(shape(x)[0]))", &[5.0, 6.0]),
        ("where(less(x, 3), pow(x, 2), -equal(x, 4))", &[1.0, 4.0, 0.0, -1.0]),
        ("round(x + 0.5) + floor(-x / 2)", &[1.0, 1.0, 2.0, 2.0]),
        ("to_float(argmax(x * tensor([-1, 1]), axis=0))", &[0.0, 1.0]),
        ("softmax(where(less(x, 3), -infinity, x), axis=0)", &[0.0, 0.0, 1.0, 1.0]),
        ("narrow(reshape(x, [rows * 2]), 0, start=1, len=rows, step=2)", &[2.0, 4.0]),
        ("narrow(concat(x, -x, 0), 0, (rows + 1) / 2, 2 * rows - 2)", &[3.0, 4.0, -1.0, -2.0]),
        ("sum(expand(x, [rows + 1, rows, 2]), 0)", &[3.0, 6.0, 9.0, 12.0]),
        ("batch_matmul(x, tensor([[1, 0, 2], [0, 1, 3]]))", &[1.0, 2.0, 8.0, 3.0, 4.0, 18.0]),
        (
            "conv(image(x), reshape(tensor([1, 10]), [1, 2, 1, 1]), padding=[0, 1, 0, 0])",
            &[10.0, 21.0, 30.0, 43.0],
        ),
        ("pool(image(x), 'mean', size=2, padding=[0, 1])", &[2.0, 2.5, 3.0]),
        // A block hides the op of its name.
        ("sin(x)", &[2.0, 3.0, 4.0, 5.0]),
        ("repeat(3, step, x, first=1)", &[19.0, 27.0, 35.0, 43.0]),
        ("repeat(2, both, [x, 0])[1]", &[3.0, 6.0, 9.0, 12.0]),
        ("apply([both, step][-1], i=5)", &[7.0, 9.0, 11.0, 13.0]),
    ] {
        let text = format!(
            r#"inputs.x = "f32[rows, 2]"
            outputs.y = "{expression}"
            [blocks]
            "step(x, i)" = "2 * x + i"
            "image(x)" = "reshape(x, [1, rows, 2, 1])"
            "sin(x)" = "x + 1"
            "both(pair, i)" = "[2 * pair[0], pair[0] + pair[1]]"
            "apply(block, i)" = "block(x, i)""#
        );
        let x = floats(&[2, 2], &[1.0, 2.0, 3.0, 4.0]);
        let found = load(&text, cpu()).unwrap().run(&[("x", x)]).unwrap()["y"].to_f32();
        assert_eq!(found, expected, "{expression}");
    }
}

const DECAY: &str = r#"
    inputs = { x = "f32[rows, 2]", slots = "u32[rows]" }
    [nodes]
    memory = "state([3, 2])"
    next = "gather(memory, slots) / 2 + x"
    stored = "scatter(memory, next, slots)"
    [outputs]
    all = "gather(stored, iota(3))""#;

on_backends!(recurrent_state_lasts_across_steps_sizes_and_modes: reference, cpu, wgpu);
fn recurrent_state_lasts_across_steps_sizes_and_modes(device: Arc<dyn Device>) {
    let mut decay = load(DECAY, device).unwrap();
    let mut step = |mode, x: &[f32], slots: &[u32]| {
        decay.set_mode(mode);
        let inputs = [("x", floats(&[slots.len(), 2], x)), ("slots", ids(&[slots.len()], slots))];
        decay.run(&inputs).unwrap()["all"].to_f32()
    };
    assert_eq!(step(Mode::Graph, &[8.0, 4.0], &[2]), [0.0, 0.0, 0.0, 0.0, 8.0, 4.0]);
    assert_eq!(step(Mode::Eager, &[1.0, 1.0, 6.0, 2.0], &[2, 0]), [6.0, 2.0, 0.0, 0.0, 5.0, 3.0]);
    assert_eq!(
        step(Mode::Graph, &[9.0, 9.0, 1.0, 0.0], &[PADDING, 0]),
        [4.0, 1.0, 0.0, 0.0, 5.0, 3.0]
    );
    assert_eq!(step(Mode::Graph, &[0.5, 0.5], &[2]), [4.0, 1.0, 0.0, 0.0, 3.0, 2.0]);
}

#[test]
fn a_graph_keeps_its_own_kv_cache() {
    let text = r#"
        inputs = { v = "f32[1, 1, 2]", at = "u32[1]", pages = "u32[1, 2]" }
        [nodes]
        keys = "scatter(state([4, 1, 2], type='f16'), 0 * v, at)"
        values = "scatter(state([4, 1, 2], type='f16'), v, at)"
        [outputs]
        y = "attention(v, keys, values, positions=at, sequences=ids([0]), pages=pages, page_size=2)""#;
    let mut function = load(text, cpu()).unwrap();
    let mut step = |at, v: f32, last_page| {
        let pages = ("pages", ids(&[1, 2], &[0, last_page]));
        function.run(&[("v", floats(&[1, 1, 2], &[v, -v])), ("at", ids(&[1], &[at])), pages])
    };
    // With equal keys, attention is the mean of the values so far.
    for (at, v, mean) in [(0, 2.0, 2.0), (1, 4.0, 3.0), (2, 9.0, 5.0), (3, 1.0, 4.0)] {
        let y = step(at, v, 1).unwrap()["y"].to_f32();
        assert!((y[0] - mean).abs() < 1e-5 && (y[1] + mean).abs() < 1e-5, "{y:?}");
    }
    assert_refused(step(3, 0.0, 2), "\"pages\" has id 2 at element 1");
    assert_refused(step(4, 0.0, 1), "\"at\" has id 4");
}

#[test]
fn a_graph_carries_recurrent_state_in_slots() {
    let text = r#"
        inputs = { x = "f32[rows, 1]", from = "u32[rows]", to = "u32[rows]" }
        [nodes]
        sums = "convolve(x, tensor([[100, 10, 1]]), state=state([2, 2, 1]), from=from, to=to)"
        key = "tensor([3, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0])"
        qkv = "key + x * tensor([0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0])"
        [outputs]
        digits = "sums"
        memory = """delta_rule(qkv, 0 * x + log(0.5), 0 * x + 0.5, pairing='tiled',
            state=state([2, 1, 4, 4]), from=from, to=to)""""#;
    let mut function = load(text, cpu()).unwrap();
    let mut step = |x: &[f32], from: &[u32], to: &[u32]| {
        let rows = x.len();
        let from = ids(&[rows], from);
        let to = ids(&[rows], to);
        function.run(&[("x", floats(&[rows, 1], x)), ("from", from), ("to", to)])
    };
    // With one key throughout, each row leaves a quarter of the memory and adds half of its value.
    for (x, from, to, digits, memory) in [
        ([8.0, 4.0], [2, PADDING], [0, 1], [8.0, 84.0], [4.0, 3.0]),
        ([2.0, 6.0], [1, 0], [1, PADDING], [842.0, 86.0], [1.75, 4.0]),
        ([0.0, 2.0], [1, 9], [PADDING; 2], [420.0, 2.0], [0.4375, 1.0]),
    ] {
        let results = step(&x, &from, &to).unwrap();
        assert_eq!(results["digits"].to_f32(), digits);
        for (found, memory) in results["memory"].to_f32().chunks(4).zip(memory) {
            assert!((found[0] - memory / 2.0_f32).abs() < 1e-5, "{found:?} for {memory}");
        }
    }
    assert_refused(step(&[0.0], &[0], &[2]), "\"to\" has id 2");
    assert_refused(step(&[0.0; 2], &[0, 1], &[1, 1]), "has slot 1 twice");
}

#[test]
fn wrong_inputs_are_refused_before_they_reach_a_kernel() {
    let mut decay = load(DECAY, cpu()).unwrap();
    let x = ("x", floats(&[2, 2], &[0.0; 4]));
    let slots = |values: &[u32]| ("slots", ids(&[values.len()], values));
    for (inputs, cause) in [
        (vec![x.clone()], "input \"slots\" (u32 [rows]) is not given"),
        (vec![x.clone(), x.clone()], "given twice"),
        (vec![("z", x.1.clone())], "no input \"z\"; it has: x, slots"),
        (vec![x.clone(), slots(&[0])], "is u32 [rows] with rows = 2, found u32 [1]"),
        (vec![x.clone(), ("slots", x.1.clone())], "found f32 [2, 2]"),
        (
            vec![x.clone(), slots(&[0, 3])],
            "id 3 at element 1, but \"memory\" has room for ids below 3",
        ),
        (vec![x.clone(), slots(&[1, 1])], "slot 1 twice"),
    ] {
        assert_refused(decay.run(&inputs), cause);
    }
}

#[test]
fn growing_inputs_do_not_pile_up_programs() {
    let (watched, device) = Watched::new(cpu()).share();
    let mut mlp = Function::load_on(&Settings::for_model(example("mlp")).unwrap(), device).unwrap();
    let mut preparations = |rows: usize| {
        let before = watched.preparations.load(Relaxed);
        let y = mlp.run(&[("x", floats(&[rows, 2], &[1.0, 0.0].repeat(rows)))]).unwrap();
        assert!(y["y"].to_f32()[2 * rows - 1] > 0.98);
        watched.preparations.load(Relaxed) - before
    };
    let compiles = [4, 2, 4, 2, 9, 4, 9].map(|rows| preparations(rows) > 0);
    assert_eq!(compiles, [true, true, false, false, true, true, false]);
}

#[test]
fn wrong_files_are_refused_with_their_line() {
    let deep = format!("a = '{}1{}'", "(".repeat(100_000), ")".repeat(100_000));
    let chain = String::from_iter((0..200).map(|i| format!("'b{i}(x)' = 'b{}(x)'\n", i + 1)));
    let chain = format!("a = 'b0(x)'\n[blocks]\n{chain}");
    let nested =
        "a = 'repeat(9999, f, x)'\n[blocks]\n'f(x, i)' = 'repeat(9999, g, x)'\n'g(x, i)' =";
    for (nodes, cause) in [
        ("a = 'b + x'\nb = 'relu(c)'\nc = 'a'", "m.toml:6: node \"a\": a cycle: a -> b -> c -> a"),
        ("a = 'a + x'", "a cycle: a -> a"),
        ("a = 'b'\nb = 'x'", "`b` is defined later, on line 7"),
        (
            "a = 'f(x)'\n[blocks]\n'f(x)' = 'g(x)'\n'g(x)' = 'f(x)'",
            "m.toml:9: node \"a\": block `f` includes itself: f -> g -> f",
        ),
        (
            "a = 'matmull(x, x)'",
            "m.toml:6: node \"a\": unknown op or block `matmull`; did you mean `matmul`?",
        ),
        ("hidden = 'x'\na = 'hiden'", "unknown name `hiden`; did you mean `hidden`?"),
        ("a = 'sum(x, axes=0)'", "did you mean `axis`?"),
        ("a = 'sum(x)'", "sum(x, axis) lacks `axis`"),
        ("a = 'sum(x, 2)'", "from -2 to below 2, found 2"),
        ("a = 'relu(x, x)'", "relu(x) was given 2 arguments"),
        ("a = 'reshape(x, [-1, 4 / 3])'", "expected a whole number"),
        (
            "a = 'reshape(x, [-1, 3])'",
            "reshape needs as many elements as [rows, 3], found [rows, 4]",
        ),
        ("a = 'iota(\"row\")'", "did you mean `rows`?"),
        ("a = 'tensor([[1, 2], [3]])'", "expected a list of 2"),
        ("a = 'gather(tensor([[1]]), ids([1]))'", "has id 1 at element 0"),
        ("a = 'x * (1 / 0)'", "not a finite number"),
        ("a = 'x +'", "m.toml:6: node \"a\": expected a name"),
        ("x = '1'", "already taken"),
        ("a.b = 'x'", "quote a name with dots"),
        ("a = 'cache(x)'", "only a language model"),
        ("a = 'x'\n[blocks.'f(x)']\ny = 'x'", "must end with `return"),
        ("a = 'x'\n[blokcs]", "did you mean `blocks`?"),
        (
            "a = 'x'\n[graph]\nkind = 'language_model'",
            "m.toml:8: unknown value `language_model`; did you mean",
        ),
        (
            "a = 'repeat(2, f, x)'\n[blocks.'f(x, i)']\nup = 'matmul(x, tensor([[1, 2, 3, 4]]))'\nreturn = 'up'",
            "m.toml:8: node \"a.1.up\": matmul needs [rows, 1] x [N, 1], found [rows, 1] and [1, 4]\n  called from m.toml:6",
        ),
        (
            "a = 'weight(\"model.norm.wieght\")'",
            "m.toml:6: node \"a\": unknown weight `model.norm.wieght`; did you mean `model.norm.weight`?",
        ),
        ("a = 'weight(\"model.norm.weight\", shape=[3])'", "is [64], not [3]"),
        (
            "a = 'repeat(1_000_000_000, f, x)'\n[blocks]\n'f(x, i)' = 'x'",
            "1000000000 is over the limit of 10000",
        ),
        (&format!("{nested} 'relu(x)'"), "limit of 100000 nodes"),
        (&format!("{nested} 'x'"), "limit of 2000000 expressions"),
        (&format!("{nested} '[x, x]'"), "lists nest past"),
        ("a = 'repeat(99, f, \"a\")'\n[blocks]\n'f(x, i)' = '\"{x}{x}\"'", "limit of 1024 bytes"),
        (&deep, "limit of 32 levels"),
        (&chain, "limit of 96 levels"),
    ] {
        let weights = serde_json::json!(fixture("qwen3"));
        let head = format!("model.weights = {weights}\ninputs.x = 'f32[rows, 4]'\noutputs.y = 'a'");
        assert_refused(load(&format!("{head}\n[nodes]\n{nodes}"), cpu()), cause);
    }
    for (text, cause) in
        [("[nodes]", "starts with `version = 1`"), ("version = 2\n[nodes]", "newer")]
    {
        assert_refused(Settings::parse(text, Path::new("m.toml")).map_err(Into::into), cause);
    }
}

#[test]
fn a_language_model_that_would_depend_on_its_chunks_is_refused() {
    for (logits, cause) in [
        ("x", "expected f32 [wanted, vocabulary], found f32 [tokens, 2]"),
        ("x - mean(x, axis=0)", "mean here works across the rows of a step"),
        ("gather(x, positions)", "gather here works across"),
        ("gather(table, iota('tokens'))", "iota here works across"),
        ("matmul(x, x)", "matmul here works across"),
        ("concat(x, x, 0)", "concat here works across"),
        ("softmax(x, axis=0)", "softmax here works across"),
        ("narrow(x, 0, 1, 'tokens')", "narrow here works across"),
        ("attention(heads, heads, heads, causal=true)", "attention(q, cache(k), cache(v))"),
        ("state([2, 2])", "cache(entries)"),
        ("convolve(x, table, to=positions)", "the engine gives convolve its `to`"),
        ("convolve(x, table, dilation=65)", "<= 64"),
        ("delta_rule(x, x, x, pairing='tiled', shape=[2, 4, 4])", "where Hk divides H"),
        ("top_blocks(heads, cache(heads), block=4, count=2)", "cache(entries, block=4)"),
        ("attention(heads, cache(heads, 4), cache(heads, 4))", "must be cache(entries)"),
        ("cache(heads, block=0)", "whole blocks of 0"),
        ("gather(concat(x, x, 1), wanted)", "\"table\" has 2 rows, too few for 4 logits"),
    ] {
        let text = format!(
            r#"graph = {{ kind = "language-model", max_tokens = 9 }}
            outputs.logits = "{logits}"
            [nodes]
            table = "tensor([[1, 2], [3, 4]])"
            x = "gather(table, tokens)"
            heads = "reshape(x, [-1, 1, 2])""#
        );
        let model = Checkpoint::open(&parse(&text).unwrap().model, |_| {});
        assert_refused(model.map_err(Into::into), cause);
    }
}

#[test]
fn constants_that_double_again_and_again_are_not_folded_without_end() {
    let text = "outputs.y = 'repeat(36, f, tensor([1, 2]))'\nblocks.'f(x, i)' = 'concat(x, x, 0)'";
    let function = load(text, cpu()).unwrap();
    let folded = function.graph().nodes().iter().filter(|node| node.op.is_leaf());
    assert!(folded.map(|node| node.ty.shape[0].fixed().unwrap()).sum::<usize>() < 1 << 23);
}

/// A file as `numpy.save` writes it.
fn npy(descr: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': {shape}, }}");
    [b"\x93NUMPY\x01\x00\x76\x00", format!("{header:117}\n").as_bytes(), data].concat()
}

#[test]
fn the_mlp_runs_on_numpy_files() {
    let folder = tempfile::tempdir().unwrap();
    let run = |bytes: &[u8]| {
        fs::write(folder.path().join("x.npy"), bytes).unwrap();
        let mut run = command("run {} --input x=x.npy --output y=y.npy", &[&example("mlp")]);
        run.current_dir(folder.path()).output().unwrap()
    };
    let rows = [0.0, 0.0, 0.0, 1.0, 1.0, 1.0];
    let singles = rows.map(f32::to_le_bytes).concat();
    for file in [
        npy("<f4", "False", "(3, 2)", &singles),
        npy(">f8", "False", "(3, 2)", &rows.map(|x| f64::from(x).to_be_bytes()).concat()),
        npy(
            "<f2",
            "True",
            "(3, 2)",
            &[0, 0, 0x3c00, 0, 0x3c00, 0x3c00].map(u16::to_le_bytes).concat(),
        ),
    ] {
        assert!(run(&file).status.success(), "{}", stderr(&run(&file)));
        // The logits are 2 and -2, one way round or the other.
        let sure = 1.0 / (1.0 + (-4.0_f32).exp());
        let y = read_rows(&folder.path().join("y.npy")).concat();
        let expected = [sure, 1.0 - sure, 1.0 - sure, sure, sure, 1.0 - sure];
        assert!(strata_core::compare::relative_error(&y, &expected, 2) < 1e-5, "{y:?}");
    }
    for (file, cause) in [
        (
            npy("<i4", "False", "(3, 2)", &singles),
            "x.npy: holds int32 ('<i4'), but the input is f32",
        ),
        (npy("<c8", "False", "(3, 1)", &singles), "holds complex64"),
        (npy("|O", "False", "(3, 2)", &singles), "x.npy: "),
        (npy("<f4", "False", "(2, 3)", &singles), "is f32 [rows, 2], found f32 [2, 3]"),
        (npy("<f4", "False", "(100000000000, 2)", &singles), "ends after 6 of"),
        (npy("<f4", "False", "(0, 2)", &[]), "is empty"),
        (
            npy("<f8", "False", "(1, 2)", &[1e300, 0.0].map(f64::to_le_bytes).concat()),
            "fits an f32",
        ),
        (b"0, 1\n".to_vec(), "not a .npy file"),
    ] {
        let output = run(&file);
        assert!(output.status.code() == Some(2) && stderr(&output).contains(cause), "{output:?}");
    }
}

#[test]
fn ids_come_in_any_integer_type() {
    let folder = tempfile::tempdir().unwrap();
    let text = "version = 1\ninputs.i = 'u32[n]'\noutputs.y = 'gather(tensor([[5], [6]]), i)'";
    fs::write(folder.path().join("m.toml"), text).unwrap();
    for (descr, data, code, expected) in [
        ("<i8", &1_i64.to_le_bytes()[..], 0, "y: f32 [1, 1] = 6.0"),
        ("|u1", &[0], 0, "= 5.0"),
        ("<i2", &[255, 255], 2, "holds -1"),
        ("<u4", &[2, 0, 0, 0], 2, "has id 2"),
        ("<f4", &[0; 4], 2, "holds float32"),
    ] {
        fs::write(folder.path().join("i.npy"), npy(descr, "False", "(1,)", data)).unwrap();
        let mut run = command("run m.toml --input i=i.npy", &[]);
        let output = run.current_dir(folder.path()).output().unwrap();
        let said = stderr(&output) + &String::from_utf8_lossy(&output.stdout);
        assert!(output.status.code() == Some(code) && said.contains(expected), "{output:?}");
    }
}

#[test]
fn parity_and_the_gate_find_a_faulty_device() {
    let (watched, device) = Watched::new(cpu()).share();
    let mut mlp = Function::load_on(&Settings::for_model(example("mlp")).unwrap(), device).unwrap();
    let inputs = [("x", floats(&[1, 2], &[0.0, 1.0]))];
    assert!(mlp.parity(&inputs).unwrap().passed());

    watched.skips_replays.store(true, Relaxed);
    let parity = mlp.parity(&inputs).unwrap();
    assert!(!parity.passed() && parity.wrong.is_none() && parity.unfaithful.is_some(), "{parity}");
    assert!(mlp.run(&inputs).unwrap()["y"].to_f32()[1] > 0.98 && mlp.mode() == Mode::Eager);

    watched.skips_launches.store(true, Relaxed);
    assert!(mlp.parity(&inputs).unwrap().wrong.unwrap().starts_with("node \"hidden\""));
}

#[test]
fn a_graph_is_checked_and_inspected() {
    let mlp = example("mlp");
    let parity = json_of("parity {}", &[&mlp]);
    assert!(parity["passed"] == true && parity["launches"] == 3, "{parity}");
    let found = json_of("inspect {} --size rows=5 --graph --plan --time", &[&mlp]);
    assert_eq!(found["step"], "rows = 5");
    assert_eq!(found["plan"][0]["ops"], "matmul add relu");
    assert!(found["kernels"][0]["us_each"].as_f64().unwrap() > 0.0);
    assert!(stdout_of("inspect {} --dot", &[&mlp]).contains("-> \"y\""));
}
