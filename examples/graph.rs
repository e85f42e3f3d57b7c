//! Builds a graph, checks it and runs it on the best device: `cargo run --release --example graph`

use strata_graph::graph::{Backend, Builder, DType, Function, Tensor, Unary, dims, open};

fn main() -> strata_graph::Result<()> {
    let g = Builder::new();
    let x = g.input("x", DType::F32, dims!["rows", 2])?;
    let w = g.constant("w", Tensor::from_f32(&[3, 2], vec![1.0, 0.0, 0.0, 1.0, 1.0, -1.0])?);
    g.output("y", g.softmax(g.unary(Unary::Relu, g.matmul(x, w)?)?)?)?;

    let mut function = Function::new(g.finish(), open(Backend::Auto)?)?;
    let inputs = [("x", Tensor::from_f32(&[1, 2], vec![2.0, 1.0])?)];
    println!("{}", function.parity(&inputs)?);
    println!("{:?}", function.run(&inputs)?["y"].to_f32());
    Ok(())
}
