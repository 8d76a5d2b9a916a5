//! Runs the conformance suite on the machine's CUDA or HIP library, and probes its driver.
//!
//! Each case and probe runs in a child process, so a hang or a failed context ends only that one.

mod blas;
mod child;
mod conv;
mod probes;
mod solver;

use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use clearway_conformance::{CASES, Case, Need};
use clearway_driver::Backend;
use clearway_driver::cuda::Cuda;
use clearway_driver::hip::Hip;
use clearway_testkit::PATIENCE;

use self::blas::BLAS_CASES;
use self::child::{Launcher, Outcome};
use self::conv::CONV_CASES;
use self::probes::neighbours::{NEIGHBOURS, Neighbours};
use self::probes::{PREFIX, PROBES};
use self::solver::SOLVER_CASES;

/// They may load a gigabyte from a cold disk, and compile kernels.
const LIBRARY_CASES: [&[Case]; 3] = [CONV_CASES, BLAS_CASES, SOLVER_CASES];

/// Any other case needs a second or two. One that waits behind a gate must not take the time of all the rest.
const CASE_DEADLINE: Duration = Duration::from_secs(20);

/// In place of a case's name, it has a child describe the devices.
const DEVICES: &str = "devices";

/// The description says this of a device in exclusive-process mode.
const EXCLUSIVE: &str = "only one process at a time can use the device";

const USAGE: &str = "\
Usage: gpu-check [--cuda | --hip] [--no-probes] [WORD...]

Probes what the driver's calls cost, wait for and do to a capture, and runs Clearway's conformance suite on
this machine's GPUs. With words, it runs only the cases and probes whose names contain one of them.
With no vendor named, it takes CUDA if that has a device, and otherwise HIP.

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
        ref arguments => run_all(arguments),
    };
    outcome.unwrap_or_else(|message| {
        eprintln!("gpu-check: {message}");
        ExitCode::from(2)
    })
}

/// The libraries' cases start early, so that the others run while they load.
fn cases() -> impl Iterator<Item = &'static Case> {
    PROBES.into_iter().chain(LIBRARY_CASES).chain([CASES]).flatten()
}

fn patience_for(case: &Case) -> Duration {
    match case.name {
        name if LIBRARY_CASES.into_iter().flatten().any(|slow| slow.name == name) => 2 * PATIENCE,
        name if name.starts_with(PREFIX) => 2 * CASE_DEADLINE,
        _ => CASE_DEADLINE,
    }
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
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
    let case = cases().chain(NEIGHBOURS).find(|case| case.name == name);
    let case = case.ok_or_else(|| format!("there is no case or probe named {name}"))?;
    let backend = load(Some(vendor))?;
    if let Some(need) = case.needs.iter().find(|need| !need.is_met_by(&*backend)) {
        child::skip(format_args!("needs {need:?}"));
    }
    (case.run)(&*backend);
    Ok(ExitCode::SUCCESS)
}

fn run_all(mut arguments: &[&str]) -> Result<ExitCode, String> {
    let (mut vendor, mut has_probes) = (None, true);
    while let [option @ ("--cuda" | "--hip" | "--no-probes"), rest @ ..] = arguments {
        match *option {
            "--no-probes" => has_probes = false,
            _ => vendor = Some(&option[2..]),
        }
        arguments = rest;
    }
    let words = arguments;
    if let Some(option) = words.iter().find(|word| word.starts_with('-')) {
        return Err(format!("there is no option {option} in that place\n\n{USAGE}"));
    }
    let is_named = |case: &&Case| words.is_empty() || words.iter().any(|word| case.name.contains(word));
    let (probes, cases): (Vec<&Case>, Vec<&Case>) =
        cases().filter(is_named).partition(|case| case.name.starts_with(PREFIX));
    let probes = if has_probes { probes } else { Vec::new() };
    if probes.is_empty() && cases.is_empty() {
        return Err(format!("no case or probe has any of {words:?} in its name. Give no word to run all"));
    }
    let backend = load(vendor)?;
    let launcher = Launcher::new(backend.name(), backend.device_count());
    // A context here would stay, and in exclusive-process mode would keep every child from the device.
    let jobs = match launcher.run(DEVICES, PATIENCE) {
        (Outcome::Passed, description) => {
            print!("{description}");
            if description.contains(EXCLUSIVE) { 1 } else { (cores() / 2).clamp(2, 6) }
        }
        (_, cause) => return Err(format!("the devices could not be opened: {}", cause.trim())),
    };

    // The quickest go first, so that a deadline for the whole run costs the fewest answers.
    let [(lone_probes, probes), (lone_cases, cases)] = [probes, cases]
        .map(|all| all.into_iter().partition::<Vec<_>, _>(|case| case.needs.contains(&Need::IdleDevice)));
    let outcomes = [(probes, jobs), (lone_probes, 1), (lone_cases, 1), (cases, jobs)]
        .map(|(batch, jobs)| run_batch(&launcher, &batch, jobs))
        .concat();
    let [passed, skipped] = [Outcome::Passed, Outcome::Skipped]
        .map(|kind| outcomes.iter().filter(|&&outcome| outcome == kind).count());
    let failed = outcomes.len() - passed - skipped;
    println!("\n{passed} passed, {failed} failed, {skipped} skipped");
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Runs `jobs` cases at a time, and prints each as it ends.
fn run_batch(launcher: &Launcher, batch: &[&Case], jobs: usize) -> Vec<Outcome> {
    let run = |case: &&Case| {
        let start = Instant::now();
        let (outcome, output) = launcher.run(case.name, patience_for(case));
        let label = match outcome {
            Outcome::Passed => "ok",
            Outcome::Skipped => "skipped",
            Outcome::Failed => "FAILED",
            Outcome::Hung => "HUNG",
        };
        let lines = output.lines().filter(|line| !line.is_empty()).map(|line| format!("\n{:10}{line}", ""));
        println!(
            "{label:8}{} ({:.1} s){}",
            case.name,
            start.elapsed().as_secs_f64(),
            String::from_iter(lines)
        );
        outcome
    };
    let next = AtomicUsize::new(0);
    let work =
        || Vec::from_iter(std::iter::from_fn(|| batch.get(next.fetch_add(1, Ordering::Relaxed))).map(run));
    std::thread::scope(|scope| {
        let workers = Vec::from_iter((0..jobs).map(|_| scope.spawn(work)));
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    })
}

/// Describes the devices that the cases use: the first two.
fn describe_devices(backend: &dyn Backend) -> clearway_driver::Result<()> {
    backend.library().inspect(|library| println!("{}, version {}", library.path, library.version));
    for (name, list) in
        std::env::vars_os().filter(|(name, _)| name.to_string_lossy().ends_with("_VISIBLE_DEVICES"))
    {
        println!("{}={}", name.display(), list.display());
    }
    for ordinal in 0..backend.device_count().min(2) {
        let device = backend.open(ordinal)?;
        let info = device.info();
        let pages = info
            .page_granularity
            .map_or("no mapping".into(), |bytes| format!("pages of {} KiB", bytes >> 10));
        let events = if info.has_device_events { "device events" } else { "no device events" };
        println!("{device:?}  {}, {} MiB, {pages}, {events}", info.model, info.total_bytes >> 20);
    }
    if !Neighbours::are_possible(backend) {
        println!("{EXCLUSIVE}");
    }
    println!();
    Ok(())
}
