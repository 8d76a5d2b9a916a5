//! A replay's report for people: tables for the terminal, and the sentences that the HTML page shares.

use clearway_trace::{Cause, printable};
use comfy_table::{CellAlignment, Table, presets};

use super::report::{Device, Holder, OutOfMemory, Parts, Replayed, Report, title};
use crate::output::size;

const WIDTH: usize = 100;
const SHOWN_HOLDERS: usize = 8;
const SHOWN_STREAMS: usize = 4;
const MAX_SITE_CHARS: usize = 60;

/// Reads one figure of a breakdown.
type Part = fn(&Parts) -> u64;

pub(super) const NO_DEVICES: &str =
    "The snapshot has no segments and no events: the process had not used a GPU's memory.";

pub(super) fn render(report: &Report) -> String {
    if report.devices.is_empty() {
        return NO_DEVICES.into();
    }
    let mut parts = Vec::new();
    for device in &report.devices {
        let mut lines = vec![heading(device), comparison(report, device)];
        lines.extend(findings(report, device).iter().map(|sentence| wrap("- ", sentence)));
        parts.push(lines.join("\n"));
        parts.extend(holders(device));
    }
    parts.extend(notes(report).iter().map(|note| wrap("", note)));
    parts.join("\n\n")
}

fn heading(device: &Device) -> String {
    let Device { device: ordinal, history, requests, peak_requested_bytes, .. } = device;
    let (requests, peak) = (count(*requests as u64), size(*peak_requested_bytes));
    match *history {
        "none" => format!("Device {ordinal}: no history, {requests} live blocks, {peak} requested"),
        _ => format!("Device {ordinal}: {history} history, {requests} requests, a peak of {peak} requested"),
    }
}

fn table(header: Vec<&str>, rows: Vec<Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::UTF8_BORDERS_ONLY);
    table.set_header(header).add_rows(rows);
    table.column_iter_mut().skip(1).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table.to_string()
}

fn comparison(report: &Report, device: &Device) -> String {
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
    if let Some(bytes) = report.capacity_bytes {
        let fits = |policy: &Replayed| if policy.refusal.is_none() { "yes" } else { "no" }.to_owned();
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
    let parts: [(&str, Part, bool); 6] = [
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
    let titles = device.policies.iter().map(|policy| title(policy.name));
    table(["", "Recorded"].into_iter().chain(titles).collect(), rows)
}

fn breakdowns(device: &Device) -> impl Iterator<Item = (&'static str, &Parts)> {
    let policies = device.policies.iter().map(|policy| (title(policy.name), &policy.breakdown));
    std::iter::once(("Recorded", &device.recorded_breakdown)).chain(policies)
}

/// What the figures of a device do not say by themselves.
pub(super) fn findings(report: &Report, device: &Device) -> Vec<String> {
    let mut sentences = Vec::new();
    let earlier = device.out_of_memory_count - device.out_of_memory.len();
    if earlier > 0 {
        sentences.push(format!(
            "{} earlier requests failed in the recording, and then these:",
            count(earlier as u64)
        ));
    }
    sentences.extend(device.out_of_memory.iter().map(verdict));
    sentences.extend(device.policies.iter().filter_map(|policy| refusal(report, device, policy)));
    sentences.extend(device.policies.iter().filter_map(fit));
    // Less than a hundredth of the reserve is not worth a sentence.
    for (name, parts) in
        breakdowns(device).filter(|(_, parts)| parts.stranded_bytes > parts.reserved_bytes / 100)
    {
        let each = parts.stranded.iter().take(SHOWN_STREAMS);
        let each: Vec<_> =
            each.map(|each| format!("{} on {}", size(each.bytes), stream(each.stream))).collect();
        let more = match parts.stranded.len().saturating_sub(SHOWN_STREAMS) {
            0 => String::new(),
            more => format!(", and the rest on {more} more"),
        };
        sentences.push(format!("Stranded ({name}): {}{more}.", each.join(", ")));
    }
    sentences
}

pub(super) fn notes(report: &Report) -> Vec<String> {
    let settings = Some(&report.alloc_conf).filter(|settings| !settings.is_empty());
    let settings = settings.map(|settings| format!("The models of PyTorch ran with {settings}."));
    settings.into_iter().chain(report.notes.iter().map(|&note| note.into())).collect()
}

fn verdict(failure: &OutOfMemory) -> String {
    let OutOfMemory { event, requested_bytes, device_free_bytes, breakdown: parts, .. } = failure;
    let unused_bytes = parts.reserved_bytes - parts.in_use_bytes;
    let facts = format!(
        "{} was requested{}, with {} in use, {} reserved but unused, and {} free on the device.",
        size(*requested_bytes),
        from(failure.site.as_deref()),
        size(parts.in_use_bytes),
        size(unused_bytes),
        size(*device_free_bytes),
    );
    let (cause, advice) = match failure.verdict {
        Cause::Exhaustion => {
            let short_bytes = requested_bytes.saturating_sub(unused_bytes.saturating_add(*device_free_bytes));
            let advice = "The program must hold less, or other processes must";
            ("real exhaustion", format!("That is {} short under any allocator. {advice}.", size(short_bytes)))
        }
        Cause::Fragmentation => (
            "fragmentation",
            format!(
                "That is enough, but its stream's longest cached piece was {}.",
                size(parts.largest_piece_bytes)
            ),
        ),
        _ => ("a limit", "The device had room: look for a memory fraction or a memory limit.".into()),
    };
    let granted = match &failure.granted {
        Some(granted) if failure.verdict == Cause::Fragmentation => {
            let names: Vec<_> =
                granted.iter().filter(|&(_, &yes)| yes).map(|(name, _)| title(name)).collect();
            match names[..] {
                [] => " No replay on that device grants the request.".into(),
                _ => format!(" On that device, these replays grant the request: {}.", names.join(", ")),
            }
        }
        _ => String::new(),
    };
    format!("Out of memory at event {}: {cause}. {facts} {advice}{granted}", count(*event as u64))
}

fn refusal(report: &Report, device: &Device, policy: &Replayed) -> Option<String> {
    let (refusal, parts) = (policy.refusal.as_ref()?, &policy.breakdown);
    let place = match refusal.event {
        Some(event) => format!("event {}", count(event as u64)),
        None => "a block of the starting state".into(),
    };
    let needed_bytes = parts.in_use_bytes + parts.waiting_bytes + refusal.requested_bytes;
    let cause = match report.capacity_bytes {
        Some(capacity_bytes) if needed_bytes > capacity_bytes => "No allocator could grant it".into(),
        Some(_) => format!("The longest piece cached on its stream is {}", size(parts.largest_piece_bytes)),
        None => "Check CLEARWAY_MEMORY_LIMIT and CLEARWAY_KEEP_FREE".into(),
    };
    Some(format!(
        "{} fails at request {} of {} ({place}): {}{}, with {} in use and {} reserved. {cause}.",
        title(policy.name),
        count(refusal.request as u64),
        count(device.requests as u64),
        size(refusal.requested_bytes),
        from(refusal.site.as_deref()),
        size(parts.in_use_bytes + parts.waiting_bytes),
        size(parts.reserved_bytes),
    ))
}

fn fit(policy: &Replayed) -> Option<String> {
    let fit = policy.fit.as_ref()?.as_ref()?;
    let below = if fit.lower_bound_bytes == fit.capacity_bytes {
        "and nothing smaller".into()
    } else {
        format!(
            "and nothing below {}; not every capacity between was tried",
            mebibytes(fit.lower_bound_bytes)
        )
    };
    let above = fit.larger_failure_bytes.map_or_else(String::new, |bytes| {
        format!(" More is not always enough: it fails at {}.", mebibytes(bytes))
    });
    Some(format!("{} fits {}, {below}.{above}", title(policy.name), mebibytes(fit.capacity_bytes)))
}

fn holders(device: &Device) -> Option<String> {
    let name = |holder: &Holder| match &holder.site {
        Some(site) => tail(&printable(site), MAX_SITE_CHARS),
        None => format!("(no stack) blocks of {}", size(holder.largest_bytes)),
    };
    let rows = device.largest_at_peak.iter().take(SHOWN_HOLDERS).map(|holder| {
        vec![name(holder), count(holder.count), size(holder.largest_bytes), size(holder.requested_bytes)]
    });
    let subject = if device.history == "none" { "Largest live" } else { "Largest at the peak requested" };
    let rows: Vec<_> = rows.collect();
    (!rows.is_empty()).then(|| table(vec![subject, "Blocks", "Largest", "Total"], rows))
}

fn from(site: Option<&str>) -> String {
    site.map_or_else(String::new, |site| format!(" at {}", printable(site)))
}

fn stream(handle: u64) -> String {
    if handle == 0 { "the default stream".into() } else { format!("stream {handle:#x}") }
}

/// Exact, so that it can be passed to `--capacity`.
fn mebibytes(bytes: u64) -> String {
    format!("{} MiB", bytes >> 20)
}

fn count(number: u64) -> String {
    let mut digits = number.to_string();
    for at in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(at, ',');
    }
    digits
}

/// The end of `text`, which in a source line says the most.
fn tail(text: &str, max_chars: usize) -> String {
    match text.chars().count().checked_sub(max_chars) {
        None | Some(0) => text.into(),
        Some(excess) => "…".chars().chain(text.chars().skip(excess + 1)).collect(),
    }
}

/// Wraps at spaces, and keeps a size with its unit. Later lines are indented as far as `lead`.
fn wrap(lead: &str, paragraph: &str) -> String {
    let (mut text, mut column) = (lead.to_owned(), lead.len());
    for (index, word) in paragraph.split(' ').enumerate() {
        let width = word.chars().count();
        let is_unit = width <= 4 && word.trim_end_matches([',', '.', ';']).ends_with('B');
        if index > 0 && column + 1 + width > WIDTH && !is_unit {
            text.push('\n');
            text.push_str(&" ".repeat(lead.len()));
            column = lead.len();
        } else if index > 0 {
            text.push(' ');
            column += 1;
        }
        text.push_str(word);
        column += width;
    }
    text
}
