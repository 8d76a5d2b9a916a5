//! A replay's report for the terminal.

use std::cmp::Reverse;

use clearway_trace::printable;
use comfy_table::{CellAlignment, Table, presets};

use super::findings::{self, breakdowns};
use super::notes;
use super::report::{Advice, Compared, Device, Holder, Judgement, Parts, Pinned, Replayed, Report, Verdict};
use super::verdict::headline;
use super::words::{count, counted, mebibytes, name, short, tail, wrap};
use crate::output::size;

const SHOWN_HOLDERS: usize = 8;
const SHOWN_SHARES: usize = 3;
const SHOWN_FILES: usize = 16;
const MAX_SITE_CHARS: usize = 60;

/// Reads one figure of a breakdown.
type Figure = fn(&Parts) -> u64;

pub(super) fn render(report: &Report) -> String {
    let mut parts = vec![judgement(&report.judgement)];
    if let Some(compared) = &report.comparison {
        parts[0] = format!("{}\n{}", printable(&compared.shown), parts[0]);
        parts.extend(files(compared));
    }
    // The report opens with one part's verdict, and the others have theirs beside their figures.
    let own = |own: &Judgement| (own.summary != report.judgement.summary).then(|| judgement(own));
    for device in &report.devices {
        let mut lines = vec![heading(device), policies(report, device)];
        lines.extend(findings::findings(report, device).iter().map(|sentence| wrap("- ", sentence)));
        parts.push(lines.join("\n"));
        let subject = if device.history == "none" { "Largest live" } else { "Largest at the peak requested" };
        let own = own(&device.judgement).filter(|_| device.judgement.verdict != Verdict::Fine);
        parts.extend(own.into_iter().chain(holders(subject, &device.largest_at_peak)));
    }
    if let Some(Pinned { judgement, largest_at_peak, .. }) = &report.pinned {
        parts.extend(
            own(judgement).into_iter().chain(holders("Largest in pinned host memory", largest_at_peak)),
        );
    }
    parts.extend(notes::all(report).iter().map(|note| wrap("", note)));
    parts.join("\n\n")
}

fn judgement(judgement: &Judgement) -> String {
    let opening = wrap("", &format!("{}. {}", headline(judgement.verdict), judgement.summary));
    [opening].into_iter().chain(advice(&judgement.advice)).collect::<Vec<_>>().join("\n")
}

pub(crate) fn advice(advice: &[Advice]) -> impl Iterator<Item = String> {
    let leads = ["First: "].into_iter().chain(std::iter::repeat("Then:  "));
    advice.iter().zip(leads).map(|(advice, lead)| wrap(lead, &advice.text))
}

fn heading(device: &Device) -> String {
    let Device { device: ordinal, history, requests, peak_requested_bytes, .. } = device;
    let (blocks, peak) = (counted(*requests, "live block"), size(*peak_requested_bytes));
    let requests = counted(*requests, "request");
    match *history {
        "none" => format!("Device {ordinal}: no history, {blocks}, {peak} requested"),
        _ => format!("Device {ordinal}: {history} history, {requests}, a peak of {peak} requested"),
    }
}

pub(crate) fn table(header: Vec<&str>, rows: Vec<Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::UTF8_BORDERS_ONLY);
    table.set_header(header).add_rows(rows);
    table.column_iter_mut().skip(1).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table.to_string()
}

fn policies(report: &Report, device: &Device) -> String {
    let row = |label: &str, recorded: String, cell: &dyn Fn(&Replayed) -> String| {
        [label.to_owned(), recorded].into_iter().chain(device.policies.iter().map(cell)).collect::<Vec<_>>()
    };
    let ratio = |bytes: u64| match device.peak_requested_bytes {
        0 => "-".into(),
        requested_bytes => format!("{:.2}x", bytes as f64 / requested_bytes as f64),
    };
    let if_fitted =
        |policy: &Replayed, cell: String| if policy.refusal.is_none() { cell } else { "-".into() };
    let recorded_bytes = device.recorded_peak_reserved_bytes;
    let mut rows = vec![
        row("Peak reserved", size(recorded_bytes), &|policy| {
            if_fitted(policy, size(policy.peak_reserved_bytes))
        }),
        row("Reserved / requested", ratio(recorded_bytes), &|policy| {
            if_fitted(policy, ratio(policy.peak_reserved_bytes))
        }),
    ];
    if report.capacity_bytes.is_none()
        && device.policies.iter().any(|policy| policy.notable_worst_case().is_some())
    {
        let worst = |policy: &Replayed| policy.notable_worst_case().map_or_else(String::new, size);
        rows.insert(1, row("  if the GPU is never idle", String::new(), &worst));
    }
    if let Some(bytes) = report.capacity_bytes {
        let fits = |policy: &Replayed| match policy.fits.flatten() {
            Some(true) => "yes".into(),
            Some(false) => "no".into(),
            None => "cannot tell".into(),
        };
        rows.push(row(&format!("Fits {}", size(bytes)), String::new(), &fits));
    }
    if device.policies.iter().any(|policy| policy.fit.is_some()) {
        rows.push(row("Smallest capacity found", String::new(), &|policy| match &policy.fit {
            Some(Some(fit)) => mebibytes(fit.capacity_bytes),
            _ => "none".into(),
        }));
    }

    let any_refusal = device.policies.iter().any(|policy| policy.refusal.is_some());
    rows.push(vec![if any_refusal { "At the peak, or the failure:" } else { "At the peak:" }.into()]);
    let parts: [(&str, Figure, bool); 6] = [
        ("  in use", |parts| parts.in_use_bytes, true),
        ("  waiting for a stream", |parts| parts.waiting_bytes, true),
        ("  rounding", |parts| parts.rounding_bytes, true),
        ("  fragmentation", |parts| parts.fragmentation_bytes, true),
        ("  stranded on other streams", |parts| parts.stranded_bytes, true),
        ("  cached in private pools", |parts| parts.private_pool_bytes, false),
    ];
    for (label, part, always) in parts {
        if always || breakdowns(device).any(|(_, parts)| part(parts) > 0) {
            rows.push(row(label, size(part(&device.recorded_breakdown)), &|policy| {
                size(part(&policy.breakdown))
            }));
        }
    }
    let titles = device.policies.iter().map(|policy| policy.name.title());
    table(["", "Recorded"].into_iter().chain(titles).collect(), rows)
}

pub(crate) fn holders(subject: &str, holders: &[Holder]) -> Option<String> {
    let mut rows = Vec::new();
    for holder in holders.iter().take(SHOWN_HOLDERS) {
        let name = place(&name(holder.site.as_deref(), holder.largest_bytes));
        rows.push(vec![name, count(holder.count), size(holder.largest_bytes), size(holder.requested_bytes)]);
        let mut detail = |text: String, bytes: Option<u64>| {
            rows.push(vec![text, String::new(), String::new(), bytes.map_or_else(String::new, size)]);
        };
        let labels = holder.labels.iter().filter(|each| Some(&each.label) != holder.site.as_ref());
        for each in labels.take(SHOWN_SHARES) {
            detail(format!("  labelled {}", place(&each.label)), Some(each.requested_bytes));
        }
        for each in holder.callers.iter().take(SHOWN_SHARES) {
            for (depth, frame) in (1..).zip(&each.frames) {
                let bytes = Some(each.requested_bytes).filter(|_| depth == 1 && holder.callers.len() > 1);
                detail(format!("{}from {}", "  ".repeat(depth), place(frame)), bytes);
            }
        }
    }
    (!rows.is_empty()).then(|| table(vec![subject, "Blocks", "Largest", "Total"], rows))
}

fn files(compared: &Compared) -> Vec<String> {
    let mut order: Vec<_> = compared.files.iter().collect();
    order.sort_by_key(|file| (file.path != compared.shown, Reverse(file.peak_requested_bytes)));
    let rows = order.iter().take(SHOWN_FILES).map(|file| {
        let (requested, reserved) =
            (size(file.peak_requested_bytes), size(file.recorded_peak_reserved_bytes));
        vec![place(&file.path), requested, reserved, headline(file.verdict).into()]
    });
    let more = (order.len() > SHOWN_FILES).then(|| vec![format!("and {} more", order.len() - SHOWN_FILES)]);
    let mut parts = vec![table(vec!["File", "Requested", "Reserved", "Verdict"], rows.chain(more).collect())];

    let largest = compared.files.iter().position(|file| file.path == compared.largest).unwrap_or(0);
    let rows = compared.differences.iter().take(SHOWN_HOLDERS).map(|line| {
        let others =
            || line.requested_bytes.iter().enumerate().filter(|&(at, _)| at != largest).map(|it| *it.1);
        let (least, most) = (size(others().min().unwrap_or(0)), size(others().max().unwrap_or(0)));
        let others = if least == most { least } else { format!("{least} to {most}") };
        vec![place(&line.site), size(line.requested_bytes[largest]), others]
    });
    let header = vec!["Differs at the peak requested", "In the largest", "Elsewhere"];
    parts.extend((!compared.differences.is_empty()).then(|| table(header, rows.collect())));
    vec![[wrap("", &compared.summary)].into_iter().chain(parts).collect::<Vec<_>>().join("\n")]
}

pub(crate) fn place(text: &str) -> String {
    tail(&printable(short(text)), MAX_SITE_CHARS)
}
