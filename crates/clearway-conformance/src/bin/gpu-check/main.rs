//! Runs the conformance suite on the machine's CUDA or HIP library, and probes which memory calls wait.
//!
//! Each case and probe runs in a child process, so a hang or a failed context ends only that one.

mod blas;
mod busy;
mod child;
mod conv;
mod probe;
mod solver;

use std::process::ExitCode;
use std::time::Duration;

use clearway_conformance::{CASES, Case};
use clearway_driver::Backend;
use clearway_driver::cuda::Cuda;
use clearway_driver::hip::Hip;
use clearway_testkit::PATIENCE;

use self::blas::BLAS_CASES;
use self::child::Outcome;
use self::conv::CONV_CASES;
use self::probe::PROBES;
use self::solver::SOLVER_CASES;

/// A conformance case needs a second or two. One that waits behind a gate must not take the time of all the rest.
const CASE_DEADLINE: Duration = Duration::from_secs(20);

/// In place of a case's name, it has a child describe the devices.
const DEVICES: &str = "devices";

const USAGE: &str = "\
Usage: gpu-check [--cuda | --hip] [WORD...]

Runs Clearway's conformance suite on this machine's GPUs, and probes which memory calls wait on a busy
device. With words, it runs only the cases and probes whose names contain one of them. With no vendor
named, it takes CUDA if that has a device, and otherwise HIP.

Exit status: 0 all passed, 1 some failed, 2 bad usage or no GPU.";

fn main() -> ExitCode {
    let arguments: Vec<String> =
        std::env::args_os().skip(1).map(|word| word.to_string_lossy().into()).collect();
    let outcome = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["-h" | "--help"] => {
            println!("{USAGE}");
            Ok(ExitCode::SUCCESS)
        }
        [child::FLAG, DEVICES, vendor] => load(Some(vendor)).and_then(|backend| {
            describe_devices(&*backend).map(|()| ExitCode::SUCCESS).map_err(|error| error.to_string())
        }),
        [child::FLAG, name, vendor] => run_here(name, vendor),
        [vendor @ ("--cuda" | "--hip"), ref words @ ..] => run_all(Some(&vendor[2..]), words),
        ref words => run_all(None, words),
    };
    outcome.unwrap_or_else(|message| {
        eprintln!("gpu-check: {message}");
        ExitCode::from(2)
    })
}

/// The probes come first and the libraries' cases, which are the slowest, last, in case time runs out.
fn cases() -> impl Iterator<Item = &'static Case> {
    [PROBES, CASES, BLAS_CASES, SOLVER_CASES, CONV_CASES].into_iter().flatten()
}

/// The runtime's name for a loaded backend.
fn vendor_of(backend: &dyn Backend) -> clearway::Backend {
    if backend.name() == "hip" { clearway::Backend::Hip } else { clearway::Backend::Cuda }
}

/// The backend of that name, or with none the first that has a device.
fn load(vendor: Option<&str>) -> Result<Box<dyn Backend>, String> {
    let loaded: clearway_driver::Result<Box<dyn Backend>> = match vendor {
        Some("hip") => Hip::load().map(|hip| Box::new(hip) as _),
        Some(_) => Cuda::load().map(|cuda| Box::new(cuda) as _),
        None => {
            let both =
                |cuda| load(Some("hip")).map_err(|hip| format!("no GPU.\n  cuda: {cuda}\n  hip: {hip}"));
            return load(Some("cuda")).or_else(both);
        }
    };
    loaded.map_err(|error| error.to_string())
}

/// The child's side: one case or probe, which panics if it fails.
fn run_here(name: &str, vendor: &str) -> Result<ExitCode, String> {
    let case = cases().find(|case| case.name == name);
    let case = case.ok_or_else(|| format!("there is no case or probe named {name}"))?;
    let backend = load(Some(vendor))?;
    if let Some(need) = case.needs.iter().find(|need| !need.is_met_by(&*backend)) {
        println!("needs {need:?}");
        return Ok(ExitCode::from(child::SKIPPED));
    }
    (case.run)(&*backend);
    Ok(ExitCode::SUCCESS)
}

fn run_all(vendor: Option<&str>, words: &[&str]) -> Result<ExitCode, String> {
    if let Some(option) = words.iter().find(|word| word.starts_with('-')) {
        return Err(format!("there is no option {option} in that place\n\n{USAGE}"));
    }
    let wanted = |name: &&str| words.is_empty() || words.iter().any(|word| name.contains(word));
    let names: Vec<&str> = cases().map(|case| case.name).filter(wanted).collect();
    if names.is_empty() {
        return Err(format!("no case or probe has any of {words:?} in its name. Give no word to run all"));
    }
    let backend = load(vendor)?;
    // A context here would stay, and in exclusive-process mode would keep every child from the device.
    match child::run(DEVICES, backend.name(), PATIENCE).map_err(|error| error.to_string())? {
        (Outcome::Passed, description) => print!("{description}"),
        (_, cause) => return Err(format!("the devices could not be opened: {}", cause.trim())),
    }

    let (mut passed, mut failed, mut skipped) = (0, 0, 0);
    for name in names {
        let is_of_the_suite = CASES.iter().any(|case| case.name == name);
        let deadline = if is_of_the_suite { CASE_DEADLINE } else { 2 * PATIENCE };
        let (outcome, output) = child::run(name, backend.name(), deadline)
            .map_err(|error| format!("{name} could not be run: {error}"))?;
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
fn describe_devices(backend: &dyn Backend) -> clearway_driver::Result<()> {
    backend.library().inspect(|library| println!("{}, version {}", library.path, library.version));
    for ordinal in 0..backend.device_count().min(2) {
        let device = backend.open(ordinal)?;
        let info = device.info();
        let pages = info
            .page_granularity
            .map_or("no mapping".into(), |bytes| format!("pages of {} KiB", bytes >> 10));
        let events = if info.has_device_events { "device events" } else { "no device events" };
        println!("{device:?}  {}, {} MiB, {pages}, {events}", info.model, info.total_bytes >> 20);
    }
    println!();
    Ok(())
}
