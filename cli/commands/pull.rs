//! `pull`: downloads a model from the Hub, or updates it.

use serde_json::json;

use crate::args::ModelArgs;
use crate::failure::Result;
use crate::io::console::print_line;
use crate::load;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
}

pub fn main(args: Args) -> Result {
    let mut show = load::download_bar();
    let mut state = "is up to date";
    let commit = strata_graph::pull(&args.model.settings()?, |download| {
        state = "has been downloaded";
        show(download);
    })?;
    let name = args.model.model.to_string_lossy();
    match args.model.json {
        true => print_line(json!({"name": name, "commit": commit})),
        false => print_line(format_args!("{name} {state}, at commit {commit}")),
    }
}
