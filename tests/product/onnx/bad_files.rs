//! Files that are unusual, damaged or beyond what we support.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use fastrand::Rng;
use strata_graph::graph::{DType, Dim, Function, Gate, Sizes, Tensor};
use strata_graph::{ErrorKind, Settings};

use super::protobuf::{self, Field, INITIALIZER, Message, NODE, at, text};
use super::{MODELS, load, model, run};
use crate::support::cpu;

fn tree(name: &str) -> Message {
    protobuf::decode(&fs::read(model(name)).unwrap(), &[])
}

fn open(path: &Path) -> strata_graph::Result<Function> {
    Function::load_on(&Settings::for_model(path)?, cpu())
}

#[track_caller]
fn refusal(folder: &Path, bytes: &[u8]) -> String {
    let path = folder.join("model.onnx");
    fs::write(&path, bytes).unwrap();
    let error = open(&path).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Input, "{error}");
    error.to_string()
}

fn set(message: &mut Message, tag: u64, field: Field) {
    message.retain(|(other, _)| *other != tag);
    message.push((tag, field));
}

#[test]
fn every_unsupported_op_is_listed_at_once() {
    let folder = tempfile::tempdir().unwrap();
    let mut file = tree("resnet");
    let mut nodes = at(&mut file, NODE);
    set(nodes[1], 4, text("LSTM"));
    set(nodes[1], 3, text("the second"));
    set(nodes[4], 7, text("com.example"));
    set(nodes.last_mut().unwrap(), 4, text("Einsum"));
    nodes[0].push((5, Field::Message(vec![(1, text("novel")), (3, Field::Number(1))])));
    let error = refusal(folder.path(), &protobuf::encode(&file));
    for part in ["LSTM: the op is not", "the second", "com.example.Relu", "Einsum", "`novel`"] {
        assert!(error.contains(part), "{error}");
    }
}

#[test]
fn a_damaged_file_is_refused_with_its_cause() {
    let folder = tempfile::tempdir().unwrap();
    let whole = fs::read(model("resnet")).unwrap();
    let edited = |path: &[u64], tag, field| {
        let mut file = tree("resnet");
        set(at(&mut file, path)[0], tag, field);
        protobuf::encode(&file)
    };
    for (bytes, cause) in [
        (Vec::new(), "no ONNX graph"),
        (whole[..whole.len() / 2].to_vec(), "cut off"),
        (b"version https://git-lfs.github.com/spec/v1".to_vec(), "git lfs pull"),
        (edited(&[8], 2, Field::Number(6)), "opset 6"),
        (edited(NODE, 1, text("logits")), "cycle"),
        (edited(NODE, 1, text("absent")), "nothing gives the value \"absent\""),
        (edited(INITIALIZER, 1, Field::Number(1 << 38)), "calls for"),
        (edited(INITIALIZER, 2, Field::Number(8)), "strings"),
    ] {
        let error = refusal(folder.path(), &bytes);
        assert!(error.contains(cause), "{cause}: {error}");
    }
}

#[test]
fn a_computed_index_past_the_end_gives_nan() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    let mut file = tree("minilm");
    // The ids are doubled before they are looked up.
    for node in at(&mut file, NODE).into_iter().filter(|node| node.contains(&(4, text("Gather")))) {
        node.iter_mut().filter(|x| x.1 == text("input_ids")).for_each(|x| x.1 = text("doubled"));
    }
    let add = [(1, "input_ids"), (1, "input_ids"), (2, "doubled"), (4, "Add")];
    at(&mut file, &[7])[0].push((1, Field::Message(add.map(|(tag, x)| (tag, text(x))).into())));
    fs::write(&path, protobuf::encode(&file)).unwrap();

    let ids = |ids: [u32; 2]| Tensor::from_u32(&[2, 1], ids.into()).unwrap();
    let inputs = [("input_ids", ids([24, 25])), ("attention_mask", ids([1, 1]))];
    let hidden = load(&path, &cpu()).run(&inputs).unwrap()["last_hidden_state"].to_f32();
    let (inside, outside) = hidden.split_at(hidden.len() / 2);
    assert!(inside.iter().all(|x| x.is_finite()) && outside.iter().all(|x| x.is_nan()));
}

#[test]
fn an_integer_that_floats_would_round_gives_nan() {
    use Field::{Message, Number};
    let node = |op, [a, b]: [&str; 2], output| {
        (1, Message(vec![(1, text(a)), (1, text(b)), (2, text(output)), (4, text(op))]))
    };
    // A list of two int64.
    let shape = Message(vec![(1, Message(vec![(1, Number(2))]))]);
    let ty = Message(vec![(1, Message(vec![(1, Number(7)), (2, shape)]))]);
    let graph = vec![
        node("Mul", ["x", "x"], "square"),
        node("Sub", ["square", "x"], "y"),
        (11, Message(vec![(1, text("x")), (2, ty)])),
        (12, Message(vec![(1, text("y"))])),
    ];
    let file = vec![(7, Message(graph)), (8, Message(vec![(2, Number(17))]))];
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    fs::write(&path, protobuf::encode(&file)).unwrap();
    let mut function = open(&path).unwrap();
    let mut y = |x| {
        let inputs = [("x", Tensor::from_u32(&[2], vec![3, x]).unwrap())];
        function.run(&inputs).unwrap()["y"].to_f32()
    };
    assert_eq!(y(4095), [6.0, 16_764_930.0]);
    // The square is 16,785,409, which has no f32.
    assert!(y(4097).iter().all(|y| y.is_nan()));
}

#[test]
fn nodes_may_come_in_any_order() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("Model.ONNX");
    let mut file = tree("vit");
    at(&mut file, &[7])[0].reverse();
    fs::write(&path, protobuf::encode(&file)).unwrap();
    let [sorted, reversed] = [model("vit"), path].map(|x| run(&mut load(&x, &cpu()), "vit"));
    assert_eq!(sorted["logits"].bytes(), reversed["logits"].bytes());
}

#[test]
fn external_data_stays_inside_the_folder() {
    let outer = tempfile::tempdir().unwrap();
    let folder = outer.path().join("model");
    let data = model("bert-ner").with_extension("onnx.data");
    let outside = outer.path().join("outside.data");
    fs::create_dir_all(folder.join("weights")).unwrap();
    fs::copy(&data, &outside).unwrap();
    fs::copy(&data, folder.join("weights/inside.data")).unwrap();
    fs::write(folder.join("short.data"), [0; 64]).unwrap();
    let with_data_at = |location: &str| {
        let mut file = tree("bert-ner");
        let entries = at(&mut file, &[7, 5, 13]).into_iter();
        entries.filter(|x| x[0].1 == text("location")).for_each(|x| set(x, 2, text(location)));
        protobuf::encode(&file)
    };

    let mut cases = vec![("../outside.data", "outside the model"), ("short.data", "calls for")];
    cases.extend([(outside.to_str().unwrap(), "outside the model"), ("absent.data", "is missing")]);
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(&outside, folder.join("link.data")).unwrap();
        cases.push(("link.data", "outside the model"));
    }
    for (location, cause) in cases {
        let error = refusal(&folder, &with_data_at(location));
        assert!(error.contains(cause), "{location}: {error}");
    }
    fs::write(folder.join("model.onnx"), with_data_at("./weights/inside.data")).unwrap();
    let paths = [model("bert-ner"), folder.join("model.onnx")];
    let [beside, below] = paths.map(|x| run(&mut load(&x, &cpu()), "bert-ner"));
    assert_eq!(beside["logits"].bytes(), below["logits"].bytes());
}

/// Changes one field of a random message, so that the file stays valid protobuf.
fn mutate(file: &mut Message, rng: &mut Rng) {
    const NUMBERS: [i64; 14] =
        [0, 1, 2, 3, 4, 7, -1, -2, 64, 1 << 14, 1 << 31, 1 << 40, i64::MAX, i64::MIN];
    let mut messages = at(file, protobuf::any_path(rng));
    messages.retain(|message| !message.is_empty());
    if messages.is_empty() {
        return;
    }
    let other = messages[rng.usize(..messages.len())].clone();
    let message = messages.swap_remove(rng.usize(..messages.len()));
    let place = rng.usize(..message.len());
    let number = NUMBERS[rng.usize(..NUMBERS.len())];
    match (rng.u8(..8), &mut message[place]) {
        (0, _) => _ = message.remove(place),
        (1, _) => message.push(other[rng.usize(..other.len())].clone()),
        (_, (_, Field::Number(value))) => *value = number as u64,
        (_, (_, Field::Float(value))) => *value = (number as f32).recip().to_le_bytes(),
        // The data of a tensor.
        (_, (9, Field::Bytes(bytes))) if bytes.len() >= 8 => {
            let start = rng.usize(..bytes.len() / 8) * 8;
            bytes[start..start + 8].copy_from_slice(&number.to_le_bytes());
        }
        (_, own) => other.into_iter().filter(|x| x.0 == own.0).take(1).for_each(|x| own.1 = x.1),
    }
}

/// Runs a model on small inputs if it loads and is small itself, and returns whether it ran.
fn try_to_run(path: &Path) -> strata_graph::Result<bool> {
    let mut function = open(path)?;
    function.set_gate(Gate::Open);
    let graph = function.graph().clone();
    let dims = graph.inputs().flat_map(|(_, input)| &graph[input].ty.shape);
    let sizes = dims.fold(Sizes::new(), |sizes, dim| match dim {
        Dim::Named(name) => sizes.with(name, if &**name == "batch" { 2 } else { 12 }),
        _ => sizes,
    });
    let plan = function.plan(&sizes)?;
    if plan.places().into_iter().any(|place| plan.bytes(place).is_ok_and(|bytes| bytes > 1 << 18)) {
        return Ok(false);
    }
    let mut inputs = Vec::new();
    for (name, input) in graph.inputs() {
        let spec = graph[input].ty.resolve(&sizes)?;
        let one = if spec.dtype == DType::U32 { 1 } else { 1_f32.to_bits() };
        inputs.push((name, Tensor::new(spec.dtype, &spec.shape, vec![one; spec.elements()])?));
    }
    function.run(&inputs).map(|_| true)
}

#[test]
fn a_mutated_file_runs_or_is_refused_as_bad_input() {
    let setting = |name| std::env::var_os(name);
    let count = setting("STRATA_TEST_ONNX_MUTATIONS").map(|x| x.to_str().unwrap().parse().unwrap());
    let count: u64 = count.unwrap_or(600);
    let files: Vec<_> = match setting("STRATA_TEST_ONNX_MODELS") {
        None => MODELS.iter().map(|(name, _)| tree(name)).collect(),
        Some(folder) => {
            let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
            let paths = std::collections::BTreeSet::from_iter(paths).into_iter();
            paths.map(|path| protobuf::decode(&fs::read(path).unwrap(), &[])).collect()
        }
    };
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    let data = model("bert-ner").with_extension("onnx.data");
    fs::copy(data, path.with_extension("onnx.data")).unwrap();

    let mut ran = 0;
    let mut faults = Vec::new();
    for seed in 0..count {
        let rng = &mut Rng::with_seed(seed);
        let mut file = files[rng.usize(..files.len())].clone();
        (0..rng.u8(1..4)).for_each(|_| mutate(&mut file, rng));
        let mut bytes = protobuf::encode(&file);
        if seed % 10 == 0 {
            let place = rng.usize(..bytes.len());
            bytes[place] = rng.u8(..);
        }
        fs::write(&path, bytes).unwrap();
        match catch_unwind(AssertUnwindSafe(|| try_to_run(&path))) {
            Ok(Ok(has_run)) => ran += u64::from(has_run),
            Ok(Err(error)) if error.kind() == ErrorKind::Input => {}
            Ok(Err(error)) => faults.push(format!("seed {seed}: {error}")),
            Err(_) => faults.push(format!("seed {seed}: a panic")),
        }
    }
    println!("{ran} of {count} mutated files ran");
    assert!(faults.is_empty(), "{faults:#?}");
    assert!(ran > count / 20 && ran < count * 19 / 20, "{ran} of {count} ran");
}
