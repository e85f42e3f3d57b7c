//! `export`: writes the graph of a built-in or an ONNX model as a model.toml.

use crate::args::ModelArgs;
use crate::failure::{Failure, Result};
use crate::io::console::print;
use crate::load;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
}

pub fn main(args: Args) -> Result {
    if args.model.json {
        return Err(Failure::input("export writes TOML, and has no --json"));
    }
    print(strata_models::export(&args.model.settings()?, load::download_bar())?)
}
