//! `clearway completions`: the script with which a shell completes the command.

use clap::CommandFactory;
use clap_complete::Shell;

use crate::{Cli, EXIT_FINE, Failure, output};

#[derive(clap::Args)]
#[command(after_help = "Example, for ~/.bashrc:\n  source <(clearway completions bash)")]
pub(crate) struct Args {
    /// The shell that is to read the script
    shell: Shell,
}

pub(crate) fn run(args: &Args) -> Result<u8, Failure> {
    // The generator panics if a write fails, so it does not get standard output.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "clearway", &mut script);
    output::print(String::from_utf8_lossy(&script).trim_end()).map(|()| EXIT_FINE)
}
