//! `clearway run`: becomes a Python program, or any command, with Clearway set to install itself.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use crate::Failure;

/// Python code that hands over to the package, or says that it is not installed.
const LAUNCH: &str = "\
import importlib.util, sys
sys.path = [entry for entry in sys.path if entry]
if importlib.util.find_spec('clearway') is None:
    print(f'error: {sys.executable} has no clearway package. Install it, or set CLEARWAY_PYTHON.', file=sys.stderr)
    sys.exit(2)
from clearway._launch import main
main()";

#[derive(clap::Args)]
#[command(override_usage = "clearway run [OPTIONS] SCRIPT [ARG]...\n       \
                            clearway run [OPTIONS] -m MODULE [ARG]...\n       \
                            clearway run [OPTIONS] -- COMMAND [ARG]...")]
pub(crate) struct Args {
    /// Keep PyTorch's allocator, and only remove its known waits
    #[arg(long)]
    fixes_only: bool,

    /// At exit, print the peak memory, the flushes deferred and the waits avoided or made
    #[arg(long)]
    report: bool,

    /// Write a dump for `clearway check` when a thread has stood in a wait for this long
    ///
    /// The dumps go to CLEARWAY_DUMP_DIR, or else to ./clearway-dumps. The job goes on.
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    watch: Option<f64>,

    /// A script, `-m MODULE` or `-- COMMAND`, and its arguments
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true, value_name = "PROGRAM")]
    program: Vec<OsString>,
}

fn seconds(text: &str) -> Result<f64, &'static str> {
    let seconds = text.strip_suffix('s').unwrap_or(text).parse().ok();
    seconds
        .filter(|seconds| (0.001..=1e9).contains(seconds))
        .ok_or("give a number of seconds above 0, such as 120")
}

/// Doubles the `--` that starts a command, since the parser swallows one.
pub(crate) fn keep_separator(mut args: Vec<OsString>) -> Vec<OsString> {
    let mut next = 2;
    while args.get(1).is_some_and(|subcommand| subcommand == "run") {
        match args.get(next).and_then(|arg| arg.to_str()) {
            Some("--fixes-only" | "--report") => next += 1,
            Some("--watch") => next += 2,
            Some(option) if option.starts_with("--watch=") => next += 1,
            Some("--") => {
                args.insert(next, "--".into());
                break;
            }
            _ => break,
        }
    }
    args
}

pub(crate) fn run(Args { fixes_only, report, watch, mut program }: Args) -> Result<u8, Failure> {
    clearway::Builder::from_env().map(drop).map_err(|error| Failure(error.to_string()))?;
    let python =
        std::env::var_os("CLEARWAY_PYTHON").filter(|name| !name.is_empty()).unwrap_or("python3".into());
    match program[0].to_str() {
        Some(flag @ ("--" | "-m")) if program.len() == 1 => {
            return Err(Failure(format!("{flag} needs a name after it. See clearway run --help.")));
        }
        Some("--") => drop(program.remove(0)),
        Some("-m") => program.insert(0, python.clone()),
        _ if Path::new(&program[0]).exists() => program.insert(0, python.clone()),
        Some(option) if option.starts_with('-') => {
            return Err(Failure(format!(
                "clearway run has no option {option}. To pass one to Python, write: \
                 clearway run -- python OPTION SCRIPT"
            )));
        }
        _ => {
            let name = program[0].display();
            return Err(Failure(format!("there is no script {name}. To run a command, put -- before it.")));
        }
    }
    let mut command = Command::new(&python);
    // As variables, the options reach the program's children too.
    command.envs(fixes_only.then_some(("CLEARWAY_FIXES_ONLY", "1")));
    command.envs(report.then_some(("CLEARWAY_REPORT", "1")));
    command.envs(watch.map(|seconds| ("CLEARWAY_WATCH", seconds.to_string())));
    let error = replace_process(command.args(["-c", LAUNCH]).args(program));
    Err(Failure(format!("cannot start {}: {error}. Set CLEARWAY_PYTHON to a Python.", python.display())))
}

/// With no process in between, signals and the exit status need no passing on.
#[cfg(unix)]
fn replace_process(command: &mut Command) -> std::io::Error {
    std::os::unix::process::CommandExt::exec(command)
}

#[cfg(not(unix))]
fn replace_process(_: &mut Command) -> std::io::Error {
    std::io::Error::other("clearway run needs Linux")
}
