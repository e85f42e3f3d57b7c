//! `rm`: removes models from the Hugging Face cache.

use std::path::PathBuf;

use strata_engine::Bytes;

use crate::failure::Result;
use crate::io::console::print_line;

#[derive(clap::Args)]
pub struct Args {
    /// owner/name for a whole repository, or with @REVISION, :QUANT or /FILE for that part of it
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<PathBuf>,
}

pub fn main(args: Args) -> Result {
    args.models.iter().try_for_each(|model| {
        let freed = Bytes(strata_models::remove_cached(model)?);
        print_line(format_args!("removed {}, which freed {freed}", model.display()))
    })
}
