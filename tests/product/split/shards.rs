//! What each device holds and sends, and graphs that are no family's.

use std::collections::HashSet;
use std::sync::Arc;

use strata_core::conformance::random::{Rng, floats};
use strata_core::reference::Interpreter;
use strata_core::*;
use strata_engine::{Bucket, Output, Request};
use strata_graph::Split;

use super::group;
use crate::support::*;

/// Weights of which nothing may be read.
struct Absent(usize);

impl Storage for Absent {
    fn bytes(&self) -> &[u8] {
        panic!("planning has read a weight")
    }

    fn size(&self) -> usize {
        self.0
    }
}

/// Layers of experts alone, at the sizes of a real model.
fn experts(
    dtype: DType,
    [layers, count, intermediate_size, hidden_size]: [usize; 4],
) -> Result<Graph> {
    let g = Builder::new();
    let weight = |name: &str, dtype: DType, shape: &[usize]| {
        let bytes = dtype.bytes(shape.iter().product());
        Ok::<_, Error>(g.constant(name, Tensor::new(dtype, shape, Absent(bytes))?))
    };
    let mut x = g.input("x", DType::F32, dims!["tokens", hidden_size])?;
    for layer in 0..layers {
        let _scope = g.scope(format!("block.{layer}"));
        let scores = g.matmul(x, weight("router", DType::F32, &[count, hidden_size])?)?;
        let ids = g.top_k(scores, 4)?;
        let up = g.expert_matmul(
            x,
            weight("up", dtype, &[count, intermediate_size, hidden_size])?,
            ids,
            None,
        )?;
        let hidden = g.unary(Unary::Silu, up)?;
        let down = g.expert_matmul(
            hidden,
            weight("down", dtype, &[count, hidden_size, intermediate_size])?,
            ids,
            None,
        )?;
        x = g.add(x, g.mix(down, g.pick(scores, ids)?)?)?;
    }
    g.output("y", x)?;
    Ok(g.finish())
}

fn outline(graph: Graph, placement: &Placement, devices: usize) -> Result<Plan> {
    let graph = Arc::new(placement.apply(graph, devices)?);
    let sizes = Sizes::new().with("tokens", 1);
    Plan::outline(&graph, &sizes, &["y"], true, |_, _| Ok(Vec::new()))
}

fn held(plan: &Plan, device: usize, counts: impl Fn(&Place) -> bool) -> usize {
    let own = plan.places().into_iter().filter(|x| counts(x) && plan.device_of(*x) == device);
    own.map(|place| plan.bytes(place).unwrap()).sum()
}

#[test]
fn shards_are_even_where_blocks_do_not_divide() -> Result<()> {
    // gpt-oss-120b has 90 blocks across an expert, and Qwen3-30B-A3B only 3.
    for (dtype, sizes) in
        [(DType::MXFP4, [36, 128, 2880, 2880]), (DType::Q4_K, [48, 128, 768, 2048])]
    {
        let all = 2 * dtype.bytes(sizes.iter().product());
        for devices in [2, 4, 8] {
            let plan =
                outline(experts(dtype, sizes)?, &Placement::Tensor { shares: vec![] }, devices)?;
            let is_stack =
                |x: &Place| matches!(x, Place::Weight(x) if plan.graph[*x].name != "router");
            let shards = Vec::from_iter((0..devices).map(|device| held(&plan, device, is_stack)));
            assert_eq!(shards.iter().sum::<usize>(), all, "no weight is held twice");
            assert!(shards.iter().all(|bytes| bytes * devices * 100 <= all * 102), "{shards:?}");
            assert_eq!(plan.traffic().hops, 2 * sizes[0]);
        }
    }
    Ok(())
}

#[test]
fn layers_follow_the_shares_and_send_one_row() -> Result<()> {
    let graph = experts(DType::MXFP4, [12, 8, 64, 96])?;
    let plan = outline(graph.clone(), &Placement::Layers { shares: vec![1.0, 3.0, 2.0] }, 3)?;
    let weights = [0, 1, 2].map(|device| held(&plan, device, |x| matches!(x, Place::Weight(_))));
    assert_eq!(weights, [2, 6, 4].map(|layers| layers * graph.layers()[0].weights));
    let Traffic { transfers, bytes, hops, .. } = plan.traffic();
    assert_eq!((transfers, bytes, hops), (2, 2 * 4 * 96, 2));
    Ok(())
}

#[test]
fn kv_heads_are_divided_and_then_repeated() {
    let state = |devices: usize| {
        let device = group((0..devices).map(|_| cpu()));
        let engine = engine("llama3", &device, |config| config.split = Some(Split::Tensor));
        let plan = engine.plan(Bucket::holding(1, 1, Output::Token)).unwrap();
        Vec::from_iter((0..devices).map(|x| held(&plan, x, |x| matches!(x, Place::State(_)))))
    };
    let half = state(1)[0] / 2;
    assert_eq!((state(2), state(4)), (vec![half; 2], vec![half; 4]));
}

#[test]
fn a_layer_may_leave_its_cache_and_attention_to_another_device() {
    let request = || Request::new(expected("gpt-oss").0[..40].to_vec(), 4);
    let mut alone = engine("gpt-oss", &cpu(), |_| {});
    let homes = vec![Home { device: 0, attention: 1 }; alone.graph().layers().len()];
    let mut split = engine("gpt-oss", &group([cpu(), cpu()]), |config| config.homes = Some(homes));
    let plan = split.plan(Bucket::holding(1, 1, Output::Token)).unwrap();
    assert_eq!(held(&plan, 0, |x| matches!(x, Place::State(_))), 0);
    assert_eq!(held(&plan, 1, |x| matches!(x, Place::Weight(_))), 0);
    assert!(bits(&generate(&mut split, request()).1) == bits(&generate(&mut alone, request()).1));
}

/// Queries, keys and values cut from one product, heads that straddle the shards, a product that
/// is wanted both whole and in parts, and ops that no cut passes through.
fn awkward() -> Result<Graph> {
    let g = Builder::new();
    let mut rng = Rng::with_seed(1);
    let mut weight = |rows: usize, len: usize| {
        let tensor = Tensor::from_f32(&[rows, len], floats(&mut rng, rows * len, 0.2))?;
        Ok::<_, Error>(g.constant(&format!("{rows} x {len}"), tensor))
    };
    let x = g.input("x", DType::F32, dims!["tokens", 20])?;
    let qkv = g.matmul(x, weight(64, 20)?)?;
    let heads = |start: usize, heads: usize| {
        g.reshape(g.slice(qkv, 1, start..start + 4 * heads)?, dims!["tokens", heads, 4])
    };
    let settings = Attention::new(0.5);
    let seen = g.attention([heads(0, 12)?, heads(48, 2)?, heads(56, 2)?], true, settings)?;
    let x = g.add(x, g.matmul(g.reshape(seen, dims!["tokens", 48])?, weight(20, 48)?)?)?;
    let up = g.matmul(x, weight(36, 20)?)?;
    let gated = g.mul(g.unary(Unary::Tanh, up)?, g.softmax(up)?)?;
    let transposed = g.transpose(g.reshape(gated, dims!["tokens", 6, 6])?, &[0, 2, 1])?;
    g.output("y", g.matmul(g.reshape(transposed, dims!["tokens", 36])?, weight(21, 36)?)?)?;
    g.output("z", g.matmul(gated, weight(22, 36)?)?)?;
    Ok(g.finish())
}

#[test]
fn any_graph_is_right_however_it_is_split() -> Result<()> {
    let graph = awkward()?;
    let sizes = Sizes::new().with("tokens", 5);
    let x = Tensor::from_f32(&[5, 20], floats(&mut Rng::with_seed(2), 100, 1.0))?;
    let expected = Interpreter::new(&graph).run(&sizes, &[("x", x.clone())])?;
    for shares in
        [vec![1.0; 2], vec![1.0; 3], vec![1.0; 7], vec![3.0, 1.0, 1.0, 1.0], vec![0.0, 1.0]]
    {
        let device = group(shares.iter().map(|_| cpu()));
        for placement in
            [Placement::Tensor { shares: shares.clone() }, Placement::Layers { shares }]
        {
            let mut session = Session::split(graph.clone(), device.clone(), &placement)?;
            session.options.gate = Gate::Refuse;
            let mut program = session.prepare(&sizes, &["y", "z"])?;
            let used: HashSet<_> = program.plan().stages.iter().map(|stage| stage.device).collect();
            assert!(used.iter().any(|&device| device > 0), "{placement:?}");
            program.write("x", &x)?;
            program.run(Mode::Graph)?;
            for name in ["y", "z"] {
                let (found, expected) = (program.read(name)?.to_f32(), expected[name].to_f32());
                let error = compare::relative_error(&found, &expected, expected.len());
                assert!(error < 1e-5, "{name} is off by {error:e} with {placement:?}");
            }
        }
    }
    Ok(())
}
