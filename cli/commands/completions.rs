//! `completions`: prints a script with which a shell completes commands and flags.

use clap::CommandFactory;
use clap_complete::Shell;

use crate::failure::Result;
use crate::io::console::print;

#[derive(clap::Args)]
pub struct Args {
    /// The shell that will read the script
    shell: Shell,
}

pub fn main(args: Args) -> Result {
    // The generator panics if a write fails, so it does not get stdout.
    let mut script = Vec::new();
    let mut command = crate::Command::command();
    clap_complete::generate(args.shell, &mut command, env!("CARGO_BIN_NAME"), &mut script);
    // The generator for bash spells the name's hyphen in two ways, and then no subcommand matches.
    print(String::from_utf8_lossy(&script).replace("strata__subcmd__graph", "strata__graph"))
}
