//! `list`: the models in the Hugging Face cache.

use serde_json::{Value, json};
use strata_engine::Bytes;

use crate::failure::Result;
use crate::io::console::{print_line, print_table};

#[derive(clap::Args)]
pub struct Args {
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn main(args: Args) -> Result {
    let models = strata_models::cached_models().into_iter();
    if args.json {
        let models = models.map(|x| json!({"name": x.name, "commit": x.commit, "bytes": x.bytes}));
        return print_line(json!({"models": models.collect::<Value>()}));
    }
    print_table(&["name", "size"], models.map(|x| vec![x.name, Bytes(x.bytes).to_string()]))
}
