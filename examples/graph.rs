//! Builds a graph and runs it on the best device: `cargo run --release --example graph`

use strata_graph::graph::*;

fn main() -> Result<()> {
    let g = Builder::new();
    let x = g.input("x", DType::F32, dims!["rows", 2])?;
    let w = g.constant("w", Tensor::from_f32(&[3, 2], vec![1.0, 0.0, 0.0, 1.0, 1.0, -1.0])?);
    g.output("y", g.softmax(g.unary(Unary::Relu, g.matmul(x, w)?)?)?)?;

    let mut session = Session::new(g.finish(), open(Backend::Auto)?)?;
    let mut program = session.prepare(&Sizes::new().with("rows", 1), &["y"])?;
    program.write("x", &Tensor::from_f32(&[1, 2], vec![2.0, 1.0])?)?;
    program.run(Mode::Graph)?;
    println!("{:?}", program.read("y")?.to_f32());
    Ok(())
}
