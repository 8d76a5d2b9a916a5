//! Doctor's report, for people.

use super::report::{BackendReport, DeviceReport, Report, SelfTest};
use crate::output::size;

pub(super) fn render(report: &Report) -> String {
    let mut lines = vec![format!("Clearway {}", report.version), "\nBackends".to_owned()];
    lines.extend(report.backends.iter().map(|found| backend(found, report.backend == Some(found.name))));

    lines.push("\nSettings".to_owned());
    let name_width = report.settings.iter().map(|setting| setting.name.len()).max().unwrap_or(0);
    lines.extend(
        report
            .settings
            .iter()
            .map(|setting| format!("  {:name_width$}  {} ({})", setting.name, setting.value, setting.source)),
    );

    lines.extend(report.devices.iter().flat_map(device));
    lines.push(if report.problems.is_empty() { "\nNo problems found." } else { "\nProblems" }.to_owned());
    lines.extend(report.problems.iter().map(|problem| format!("  {problem}")));
    lines.join("\n")
}

fn backend(backend: &BackendReport, is_in_force: bool) -> String {
    let BackendReport { name, library, device_count, unavailable } = backend;
    if let Some(cause) = unavailable {
        // The driver's messages start with the backend's name, which this line has already.
        let cause = cause.strip_prefix(&format!("{name}: ")).unwrap_or(cause);
        return format!("  {name:4}  unavailable: {cause}");
    }
    let plural = if *device_count == 1 { "" } else { "s" };
    let origin = library
        .as_ref()
        .map_or("built in".to_owned(), |library| format!("{}, version {}", library.path, library.version));
    format!(
        "  {name:4}  {device_count} device{plural}, {origin}{}",
        if is_in_force { " (in force)" } else { "" }
    )
}

fn device(device: &DeviceReport) -> impl Iterator<Item = String> {
    let DeviceReport { name, model, memory, memory_mode, mapping_fault, blas_workspace, self_tests } = device;
    let [total, free, outside] = [memory.total_bytes, memory.free_bytes, memory.outside_bytes].map(size);
    let fallback = if mapping_fault.is_some() { ", since mapping failed its check" } else { "" };
    let facts = [
        format!("\n{name}, {model}"),
        format!("  Memory     {total}, of which {free} is free and {outside} is held outside Clearway"),
        format!("  Mode       {memory_mode}{fallback}"),
        format!(
            "  BLAS       {} of workspace per stream ({})",
            size(blas_workspace.bytes),
            blas_workspace.source
        ),
    ];
    let warnings = blas_workspace.warnings.iter().map(|warning| format!("  Warning    {warning}"));
    facts.into_iter().chain(warnings).chain(self_tests.iter().map(self_test))
}

fn self_test(test: &SelfTest) -> String {
    let mode = test.memory_mode;
    let Some(evidence) = &test.evidence else { return format!("  Self-test  FAILED in {mode} mode") };
    let moves = match evidence.pages_moved {
        0 => String::new(),
        count => format!(", {count} page{} moved", if count == 1 { "" } else { "s" }),
    };
    let [verified, released] = [evidence.verified_bytes, evidence.released_bytes].map(size);
    format!("  Self-test  passed in {mode} mode: {verified} verified{moves}, {released} released")
}
