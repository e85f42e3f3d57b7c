use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use strata_core::conformance::TinyDecoder;
use strata_core::conformance::random::{self, Rng};
use strata_core::decoder::{KvCacheShape, LOGITS, SEQUENCES, TOKENS, WANTED};
use strata_core::reference::ReferenceDevice;
use strata_core::task::{Access, NodeInput, Task, Work};
use strata_core::{
    Binary, Builder, DType, DeltaRule, Device, Kernel, Pairing, Place, Plan, Result, Runs, Session,
    Sizes, Unary, dims,
};

fn plan(layers: usize, fuse: bool) -> Plan {
    let cache = KvCacheShape { dtype: DType::F16, page_size: 4, pages: 4, pages_per_sequence: 4 };
    let graph = TinyDecoder { layers, intermediate_size: 160, ..TinyDecoder::default() }
        .graph(cache)
        .unwrap();
    let mut session = Session::new(graph, Arc::new(ReferenceDevice::default())).unwrap();
    session.options.fuse = fuse;
    let sizes = Sizes::new().with(TOKENS, 5).with(SEQUENCES, 1).with(WANTED, 1);
    session.plan(&sizes, &[LOGITS]).unwrap()
}

#[test]
fn a_llama_layer_is_six_tasks() {
    let plan = plan(3, true);
    let in_layer =
        plan.stages.iter().filter(|x| plan.graph[x.nodes[0]].name.starts_with("block.1."));
    let described = in_layer.map(|stage| {
        let kind = match &stage.task.work {
            Work::Project(_) => "project",
            Work::Heads(_) => "heads",
            Work::Attention(_) => "attend",
            _ => "other",
        };
        let ops: Vec<_> = stage.task.definition.iter().map(|node| node.op.name()).collect();
        format!("{kind}: {}", ops.join(" "))
    });
    let expected = [
        "project: rms_norm matmul matmul matmul",
        "heads: rope rope scatter scatter",
        "attend: attention",
        "project: matmul add",
        "project: rms_norm matmul silu matmul mul",
        "project: matmul add",
    ];
    assert_eq!(Vec::from_iter(described), expected);
}

#[test]
fn experts_with_biases_and_clamps_are_five_tasks() -> Result<()> {
    let g = Builder::new();
    let weight = |shape: &[usize]| -> Result<_> {
        Ok(g.constant("w", random::tensor(&mut Rng::with_seed(1), DType::F32, shape, 1.0)?))
    };
    let x = g.input("x", DType::F32, dims![3, 8])?;
    let h = g.rms_norm(x, weight(&[8])?, 1e-6)?;
    let scores = g.add(g.matmul(h, weight(&[5, 8])?)?, weight(&[5])?)?;
    let ids = g.top_k(scores, 2)?;
    let shares = g.softmax(g.pick(scores, ids)?)?;
    let product = |x| g.expert_matmul(x, weight(&[5, 8, 8])?, ids, Some(weight(&[5, 8])?));
    let clamped = || g.binary(Binary::Minimum, product(h)?, g.scalar(7.0));
    let y = g.mul(g.unary(Unary::Silu, clamped()?)?, g.add(clamped()?, g.scalar(1.0))?)?;
    g.output("y", g.add(x, g.mix(product(y)?, shares)?)?)?;

    let session = Session::new(g.finish(), Arc::new(ReferenceDevice::default()))?;
    let plan = session.plan(&Sizes::new(), &["y"])?;
    let tasks = plan.stages.iter().map(|stage| {
        Vec::from_iter(stage.task.definition.iter().map(|node| node.op.name())).join(" ")
    });
    let expected = [
        "rms_norm matmul add",
        "top_k pick softmax",
        "rms_norm expert_matmul minimum silu expert_matmul minimum add mul",
        "expert_matmul",
        "mix add",
    ];
    assert_eq!(Vec::from_iter(tasks), expected);
    Ok(())
}

#[test]
fn a_gated_delta_mixer_is_five_tasks() -> Result<()> {
    let g = Builder::new();
    let weight = |shape: &[usize]| -> Result<_> {
        Ok(g.constant("w", random::tensor(&mut Rng::with_seed(1), DType::F32, shape, 1.0)?))
    };
    let x = g.input("x", DType::F32, dims![3, 8])?;
    let ids = |name| g.input(name, DType::U32, dims![3]);
    let runs = Runs { from: ids("from")?, to: ids("to")? };
    let project = |n| g.matmul(x, weight(&[n, 8])?);
    let qkv = project(16)?;
    let gate = g.reshape(project(8)?, dims![3, 2, 4])?;
    let beta = g.unary(Unary::Sigmoid, project(2)?)?;
    let decay =
        g.mul(g.unary(Unary::Softplus, g.add(project(2)?, weight(&[2])?)?)?, weight(&[2])?)?;
    let history = g.state("history", DType::F32, &[1, 3, 16])?;
    let qkv = g.unary(Unary::Silu, g.convolve(history, qkv, weight(&[16, 4])?, runs, 1)?)?;
    let matrix = g.state("matrix", DType::F32, &[1, 2, 4, 4])?;
    let rule = DeltaRule { pairing: Pairing::Grouped, eps: 1e-6 };
    let y =
        g.rms_norm(g.delta_rule(matrix, [qkv, decay, beta], runs, rule)?, weight(&[4])?, 1e-6)?;
    let y = g.reshape(g.mul(y, g.unary(Unary::Sigmoid, gate)?)?, dims![3, 8])?;
    g.output("y", g.matmul(y, weight(&[8, 8])?)?)?;

    let session = Session::new(g.finish(), Arc::new(ReferenceDevice::default()))?;
    let plan = session.plan(&Sizes::new(), &["y"])?;
    let tasks = plan.stages.iter().map(|stage| {
        Vec::from_iter(stage.task.definition.iter().map(|node| node.op.name())).join(" ")
    });
    let expected = [
        "matmul matmul matmul sigmoid matmul add softplus mul",
        "convolve silu",
        "delta_rule",
        "rms_norm sigmoid mul",
        "matmul",
    ];
    assert_eq!(Vec::from_iter(tasks), expected);
    Ok(())
}

#[test]
fn without_fusion_each_task_is_one_node() {
    assert!(plan(2, false).stages.iter().all(|stage| stage.nodes.len() == 1));
}

/// Follows which value each slot holds, using only the graph to say what a task should find there.
#[test]
fn no_slot_is_overwritten_while_its_value_is_needed() {
    for plan in [plan(3, true), plan(3, false)] {
        let graph = &plan.graph;
        let mut holds = HashMap::new();
        let mut reads = 0;
        for stage in &plan.stages {
            let nodes = || stage.nodes.iter().zip(&stage.task.definition);
            for (&node, definition) in nodes() {
                for (&input, source) in graph[node].inputs.iter().zip(&definition.inputs) {
                    if let NodeInput::Operand(operand) = *source
                        && let Place::Slot(slot) = stage.places[operand]
                    {
                        assert_eq!(holds[&slot], graph.owner(input), "{}", graph[node].name);
                        reads += 1;
                    }
                }
            }
            for (&node, operand) in nodes().filter_map(|(node, x)| Some((node, x.stored?))) {
                let place = stage.places[operand];
                assert_eq!(stage.places.iter().filter(|&&other| other == place).count(), 1);
                if let Place::Slot(slot) = place {
                    assert_eq!(stage.task.operands[operand].access, Access::Write);
                    assert!(plan.slots[slot] >= stage.task.spec(operand).bytes());
                    holds.insert(slot, node);
                }
            }
        }
        assert!(reads > 30);
    }
}

#[test]
fn scratch_does_not_grow_with_depth() {
    let scratch = |layers| plan(layers, true).slots.iter().sum::<usize>();
    // The widest moment holds less than this: the residual, the rotations, and q, k and v twice.
    let widest = 5 * 4 * (160 + 32 + 2 * (64 + 32 + 32));
    assert_eq!(scratch(24), scratch(12));
    assert!(scratch(24) <= 2 * widest, "{} bytes", scratch(24));
}

/// Notes each task that it is asked to compile.
#[derive(Default)]
struct Noting(ReferenceDevice, Mutex<Vec<String>>);

impl strata_core::wrapper::Wrapper for Noting {
    fn inner(&self) -> &dyn Device {
        &self.0
    }

    fn compile(&self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        self.1.lock().unwrap().push(format!("{task:?}"));
        self.0.compile(task, choice)
    }
}

#[test]
fn no_task_is_compiled_twice_before_those_of_all_plans_have_been_once() {
    let cache = KvCacheShape { dtype: DType::F16, page_size: 4, pages: 4, pages_per_sequence: 4 };
    let graph = TinyDecoder { layers: 4, ..TinyDecoder::default() }.graph(cache).unwrap();
    let device = Arc::new(Noting::default());
    let sizes = |tokens| Sizes::new().with(TOKENS, tokens).with(SEQUENCES, 1).with(WANTED, 1);
    let steps = [1, 8].map(|tokens| (sizes(tokens), vec![LOGITS]));
    Session::new(graph, device.clone()).unwrap().plan_all(&steps).unwrap();
    let tasks = device.1.lock().unwrap();
    let distinct = |tasks: &[String]| HashSet::<&String>::from_iter(tasks).len();
    let kinds = distinct(&tasks);
    assert!(kinds < tasks.len());
    assert_eq!(distinct(&tasks[..kinds]), kinds);
}
