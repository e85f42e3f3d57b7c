//! Layers are what the builder declared, whatever the nodes are called.

use strata_core::{Builder, DType, Graph, Op, Placement, Result, Tensor, Unary, Value, dims};

/// The size of each weight that [`linear`] adds.
const WEIGHT_BYTES: usize = 4 * 8 * 8;

/// Adds a product whose weight has to be folded, and an activation.
fn linear(g: &Builder, x: Value) -> Result<Value> {
    let weight = g.constant("w", Tensor::from_f32(&[8, 8], vec![0.5; 64])?);
    g.unary(Unary::Relu, g.matmul(x, g.transpose(weight, &[1, 0])?)?)
}

fn graph(build: impl FnOnce(&Builder, Value) -> Result<Value>) -> Result<Graph> {
    let g = Builder::new();
    let x = g.input("x", DType::F32, dims!["rows", 8])?;
    g.output("y", build(&g, x)?)?;
    Ok(g.finish())
}

fn names(graph: &Graph) -> Vec<String> {
    graph.layers().into_iter().map(|layer| layer.name).collect()
}

/// Two layers with no number in their names, each with numbered scopes inside, and then a head.
fn encoder_and_decoder() -> Result<Graph> {
    graph(|g, mut x| {
        for name in ["encoder", "decoder"] {
            let _layer = g.layer(name);
            for index in 0..2 {
                let _scope = g.scope(format!("mlp.{index}"));
                x = linear(g, x)?;
            }
        }
        linear(g, x)
    })
}

#[test]
fn a_layer_needs_no_number_and_holds_its_inner_scopes() -> Result<()> {
    assert_eq!(names(&encoder_and_decoder()?), ["encoder", "decoder", ""]);
    Ok(())
}

#[test]
fn a_node_has_the_number_of_its_layer_and_not_of_an_inner_scope() -> Result<()> {
    let graph = graph(|g, mut x| {
        for name in ["encoder", "stage.2.block.7"] {
            let _layer = g.layer(name);
            let _scope = g.scope("mlp.1");
            x = linear(g, x)?;
        }
        linear(g, x)
    })?;
    let products = graph.nodes().iter().filter(|node| matches!(node.op, Op::MatMul));
    assert_eq!(Vec::from_iter(products.map(|node| node.layer_number())), [None, Some(7), None]);
    Ok(())
}

#[test]
fn layers_survive_folding_and_splitting() -> Result<()> {
    let folded = Placement::default().apply(encoder_and_decoder()?, 1)?;
    let weights = Vec::from_iter(folded.layers().iter().map(|layer| layer.weights / WEIGHT_BYTES));
    assert_eq!(weights, [2, 2, 1]);

    let split = Placement::default().apply(encoder_and_decoder()?, 2)?;
    let products = split.nodes().iter().filter(|node| matches!(node.op, Op::MatMul));
    let homes = Vec::from_iter(products.map(|node| (node.layer.as_deref(), node.device)));
    let encoder = (Some("encoder"), 0);
    let decoder = (Some("decoder"), 1);
    assert_eq!(homes, [encoder, encoder, decoder, decoder, (None, 1)]);
    Ok(())
}

#[test]
fn a_numbered_scope_outside_any_layer_opens_one() -> Result<()> {
    let graph = graph(|g, mut x| {
        let _model = g.scope("model");
        for name in ["h.0.attn", "h.0.mlp", "h.1.attn", "h.1.mlp", "head"] {
            let _scope = g.scope(name);
            x = linear(g, x)?;
        }
        Ok(x)
    })?;
    assert_eq!(names(&graph), ["model.h.0", "model.h.1", ""]);
    Ok(())
}

#[test]
fn without_declared_layers_each_product_starts_one() -> Result<()> {
    let graph = graph(|g, x| linear(g, linear(g, linear(g, x)?)?))?;
    let weights = Vec::from_iter(graph.layers().iter().map(|layer| layer.weights));
    assert_eq!(weights, [WEIGHT_BYTES; 3]);
    Ok(())
}

#[test]
fn node_names_give_layers_only_on_request() -> Result<()> {
    let build = |is_requested| {
        graph(|g, x| {
            let relu = |x, name| g.apply_named(name, Op::Unary(Unary::Relu), &[x]);
            let y = ["h.0.up", "h.0", "h.1.expert.0", "out"].into_iter().try_fold(x, relu)?;
            if is_requested {
                g.declare_numbered_layers();
            }
            Ok(y)
        })
    };
    assert_eq!(build(false)?.layers().len(), 1);
    assert_eq!(names(&build(true)?), ["h.0", "h.1", ""]);
    Ok(())
}
