//! Streams a model's answer: `cargo run --release --example generate -- MODEL "A question?"`

use std::io::Write;

use strata_graph::Model;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let mut model = Model::load(arguments.next().unwrap_or("examples/model.toml".into()))?;
    let question = arguments.next().unwrap_or("Why is the sky blue?".into());
    for token in model.generate(question.as_str())? {
        print!("{}", token?.text);
        std::io::stdout().flush()?;
    }
    println!();
    Ok(())
}
