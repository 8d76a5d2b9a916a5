//! Runs the conformance suite on the machine's CUDA driver, and probes which memory calls wait.
//!
//! Each case and probe runs in a child process, so a hang or a failed context ends only that one.

mod busy;
mod child;
mod probe;

use std::process::ExitCode;

use clearway_conformance::CASES;
use clearway_driver::Backend;
use clearway_driver::cuda::Cuda;

use self::child::Outcome;
use self::probe::PROBES;

const USAGE: &str = "\
Usage: gpu-check [WORD...]

Runs Clearway's conformance suite on libcuda.so.1, and probes which memory calls wait on a busy
device. With words, it runs only the cases and probes whose names contain one of them.

Exit status: 0 all passed, 1 some failed, 2 bad usage or no CUDA device.";

fn main() -> ExitCode {
    let arguments: Vec<String> =
        std::env::args_os().skip(1).map(|word| word.to_string_lossy().into()).collect();
    let outcome = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["-h" | "--help"] => {
            println!("{USAGE}");
            Ok(ExitCode::SUCCESS)
        }
        [child::FLAG, name] => run_here(name),
        ref words => match words.iter().find(|word| word.starts_with('-')) {
            Some(option) => Err(format!("there is no option {option}\n\n{USAGE}")),
            None => run_all(words),
        },
    };
    outcome.unwrap_or_else(|message| {
        eprintln!("gpu-check: {message}");
        ExitCode::from(2)
    })
}

/// The child's side: one case or probe, which panics if it fails.
fn run_here(name: &str) -> Result<ExitCode, String> {
    let case = CASES.iter().chain(PROBES).find(|case| case.name == name);
    let case = case.ok_or_else(|| format!("there is no case or probe named {name}"))?;
    let cuda = Cuda::load().map_err(|error| error.to_string())?;
    if let Some(need) = case.needs.iter().find(|need| !need.is_met_by(&cuda)) {
        println!("needs {need:?}");
        return Ok(ExitCode::from(child::SKIPPED));
    }
    (case.run)(&cuda);
    Ok(ExitCode::SUCCESS)
}

fn run_all(words: &[&str]) -> Result<ExitCode, String> {
    let wanted = |name: &&str| words.is_empty() || words.iter().any(|word| name.contains(word));
    let names: Vec<&str> = CASES.iter().chain(PROBES).map(|case| case.name).filter(wanted).collect();
    if names.is_empty() {
        return Err(format!("no case or probe has any of {words:?} in its name. Give no word to run all"));
    }
    describe_devices().map_err(|error| error.to_string())?;

    let (mut passed, mut failed, mut skipped) = (0, 0, 0);
    for name in names {
        let (outcome, output) =
            child::run(name).map_err(|error| format!("{name} could not be run: {error}"))?;
        let (label, count) = match outcome {
            Outcome::Passed => ("ok", &mut passed),
            Outcome::Skipped => ("skipped", &mut skipped),
            Outcome::Failed => ("FAILED", &mut failed),
            Outcome::Hung => ("HUNG", &mut failed),
        };
        *count += 1;
        println!("{label:8}{name}");
        output.lines().filter(|line| !line.is_empty()).for_each(|line| println!("{:10}{line}", ""));
    }
    println!("\n{passed} passed, {failed} failed, {skipped} skipped");
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Describes the devices that the cases use: the first two.
fn describe_devices() -> clearway_driver::Result<()> {
    let cuda = Cuda::load()?;
    for ordinal in 0..cuda.device_count().min(2) {
        let device = cuda.open(ordinal)?;
        let info = device.info();
        let pages = info
            .page_granularity
            .map_or("no mapping".into(), |bytes| format!("pages of {} KiB", bytes >> 10));
        let events = if info.has_device_events { "device events" } else { "no device events" };
        println!("cuda:{ordinal}  {}, {} MiB, {pages}, {events}", info.model, info.total_bytes >> 20);
    }
    println!();
    Ok(())
}
