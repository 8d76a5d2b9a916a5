//! The `clearway` executable.

use std::process::ExitCode;

fn main() -> ExitCode {
    clearway_cli::main(std::env::args_os().collect()).into()
}
