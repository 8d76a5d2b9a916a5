//! `clearway doctor`: what Clearway finds on this machine, and whether the devices' memory works.

mod report;
mod self_test;
mod text;

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use clearway::interop::BlasWorkspace;
use clearway::{Backend, Builder, MemoryMode, Runtime};

use self::report::{BackendReport, DeviceReport, Library, Memory, Report, SelfTest};
use crate::{EXIT_FINE, EXIT_PROBLEMS, Failure, output};

const BACKENDS: [(&str, Backend); 3] =
    [("cuda", Backend::Cuda), ("hip", Backend::Hip), ("host", Backend::Host)];

/// For loading a library, opening a device, or one whole self-test.
const DRIVER_DEADLINE: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result<u8, Failure> {
    let settings = Builder::from_env().map_err(|error| Failure(error.to_string()))?;
    let report = examine(&settings);
    output::print(&if args.json {
        serde_json::to_string_pretty(&report).expect("a report has no maps, and no field that can fail")
    } else {
        text::render(&report)
    })?;
    Ok(if report.problems.is_empty() { EXIT_FINE } else { EXIT_PROBLEMS })
}

fn examine(settings: &Builder) -> Report {
    let mut report = Report {
        schema: 1,
        version: env!("CARGO_PKG_VERSION"),
        backend: None,
        backends: BACKENDS.into_iter().map(|(name, backend)| look_for(name, backend, settings)).collect(),
        settings: settings.settings().into_iter().map(Into::into).collect(),
        devices: Vec::new(),
        problems: Vec::new(),
    };
    let runtime = match load(settings.clone()) {
        Ok(runtime) => runtime,
        Err(cause) => {
            report
                .problems
                .push(format!("The backend in force cannot start: {}. {OTHER_BACKEND}", bare(&cause)));
            return report;
        }
    };
    let backend = runtime.backend_name();
    report.backend = Some(backend);
    if runtime.device_count() == 0 {
        report.problems.push(format!("The {backend} backend has no device. {OTHER_BACKEND}"));
    }
    for ordinal in 0..runtime.device_count() {
        match examine_device(&runtime, ordinal, settings) {
            Ok(device) => {
                report.problems.extend(problem(&device));
                report.devices.push(device);
            }
            Err(cause) => {
                report.problems.push(format!("{backend}:{ordinal} cannot be opened: {}.", bare(&cause)))
            }
        }
    }
    report
}

const OTHER_BACKEND: &str = "To use whatever this machine has, set CLEARWAY_BACKEND=auto.";

fn load(settings: Builder) -> Result<Runtime, String> {
    within(DRIVER_DEADLINE, || settings.build().map_err(|error| error.to_string()))
}

/// Opens no device, since that takes memory on a GPU which the user may have chosen to leave alone.
fn look_for(name: &'static str, backend: Backend, settings: &Builder) -> BackendReport {
    match load(settings.clone().backend(backend)) {
        Ok(runtime) => BackendReport {
            name,
            library: runtime
                .library()
                .map(|library| Library { path: library.path.clone(), version: library.version.clone() }),
            device_count: runtime.device_count(),
            unavailable: None,
        },
        Err(cause) => BackendReport { name, library: None, device_count: 0, unavailable: Some(cause) },
    }
}

fn examine_device(runtime: &Runtime, ordinal: usize, settings: &Builder) -> Result<DeviceReport, String> {
    let runtime = runtime.clone();
    let (device, budget) = within(DRIVER_DEADLINE, move || {
        let device = runtime.device(ordinal).map_err(|error| error.to_string())?;
        let budget = device.budget().map_err(|error| error.to_string())?;
        Ok((device, budget))
    })?;
    let test = |memory_mode| {
        let settings = settings.clone().memory_mode(memory_mode);
        SelfTest::new(memory_mode, within(DRIVER_DEADLINE, move || self_test::run(settings, ordinal)))
    };
    let mut self_tests = vec![test(device.memory_mode())];
    if !self_tests[0].passed && device.memory_mode() == MemoryMode::Mapped {
        self_tests.push(test(MemoryMode::Segment));
    }
    Ok(DeviceReport {
        name: device.name().to_owned(),
        model: device.model().to_owned(),
        memory: Memory {
            total_bytes: budget.total_bytes,
            free_bytes: budget.driver_free_bytes,
            outside_bytes: budget.outside_bytes,
        },
        memory_mode: report::mode_word(device.memory_mode()),
        mapping_fault: device.mapping_fault().map(str::to_owned),
        blas_workspace: BlasWorkspace::from_env(&device).into(),
        self_tests,
    })
}

/// What is wrong with a device, if anything, and what to do about it.
fn problem(device: &DeviceReport) -> Option<String> {
    let name = &device.name;
    let failures: Vec<_> = device.self_tests.iter().map(|test| test.failure.as_deref().map(bare)).collect();
    match (&failures[..], &device.mapping_fault) {
        ([.., Some(failure)], _) => Some(format!(
            "{name} fails the self-test in segment mode, so no setting avoids it: {failure}. Check the driver \
             and the device with the vendor's tools, and that {} of its memory is free.",
            output::size(self_test::DEVICE_BYTES)
        )),
        ([Some(failure), None], _) => Some(format!(
            "{name} fails the self-test in mapped mode: {failure}. Segment mode passes: set \
             CLEARWAY_MEMORY_MODE=segment."
        )),
        (_, Some(fault)) => Some(format!(
            "{name} fell back from mapped mode: {}. Segment mode passes: set CLEARWAY_MEMORY_MODE=segment.",
            bare(fault)
        )),
        (_, None) => None,
    }
}

/// A message without its full stop, to go inside a sentence.
fn bare(message: &str) -> &str {
    message.trim_end_matches('.')
}

/// Runs `job` on a thread that is abandoned at the deadline, since a sick driver can hang in any call.
fn within<T: Send + 'static>(
    deadline: Duration,
    job: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> Result<T, String> {
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new()
        .spawn(move || drop(sender.send(job())))
        .map_err(|error| format!("no thread could be started ({error}): raise the limit on processes"))?;
    receiver.recv_timeout(deadline).map_err(|error| match error {
        RecvTimeoutError::Timeout => {
            format!("the driver has not answered after {deadline:?}: look for its errors in the kernel's log")
        }
        RecvTimeoutError::Disconnected => "Clearway panicked: report the message above as a bug".to_owned(),
    })?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn call_that_never_returns_is_abandoned_at_the_deadline() {
        let (_held, never) = mpsc::channel::<()>();
        let outcome = within(Duration::from_millis(1), move || Ok(never.recv()));
        assert!(outcome.unwrap_err().contains("has not answered after 1ms"));
    }
}
