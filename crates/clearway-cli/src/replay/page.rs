//! The data of `replay`'s page: the report, and the curves and maps that JSON leaves out.

use clearway_trace::{Layout, Snapshot, Timeline};
use serde_json::{Value, json};

use super::report::{Device, Report, title};
use super::text;
use crate::html::packed;

pub(super) fn data(snapshot: &Snapshot, report: &Report) -> Value {
    let devices = snapshot.devices().iter().zip(&report.devices);
    let notes = if report.devices.is_empty() { vec![text::NO_DEVICES.into()] } else { text::notes(report) };
    json!({
        "report": report,
        "notes": notes,
        "sites": snapshot.sites().iter().map(ToString::to_string).collect::<Vec<_>>(),
        "devices": devices.map(|(timeline, figures)| device(report, timeline, figures)).collect::<Vec<_>>(),
    })
}

fn device(report: &Report, timeline: &Timeline, device: &Device) -> Value {
    let event_count = timeline.events().len();
    let levels = || timeline.levels().enumerate();
    let mut allocators = vec![json!({
        "name": "recorded",
        "title": "Recorded",
        "reserved": packed::curve(levels().map(|(done, level)| (done, level.reserved_bytes)), event_count),
        "map": map(&device.recorded_layout),
    })];
    allocators.extend(device.policies.iter().map(|policy| {
        json!({
            "name": policy.name,
            "title": title(policy.name),
            "reserved": packed::curve(policy.reserved.iter().copied(), event_count),
            "map": map(&policy.layout),
        })
    }));
    json!({
        "findings": text::findings(report, device),
        "events_to_peak": timeline.events_to_peak(),
        "requested": packed::curve(levels().map(|(done, level)| (done, level.requested_bytes)), event_count),
        "times": times(timeline),
        "allocators": allocators,
    })
}

/// Microseconds since the first event, if the file has times. Threads' clocks disagree a little, and an axis
/// cannot run backwards.
fn times(timeline: &Timeline) -> Option<String> {
    let times = || timeline.events().iter().map(|event| event.time_us);
    let first_us =
        times().find(|&time_us| time_us > 0).filter(|&first_us| times().any(|later| later > first_us))?;
    let elapsed = times().scan(first_us, |latest_us, time_us| {
        *latest_us = time_us.max(*latest_us);
        Some(*latest_us - first_us)
    });
    Some(packed::curve((1..).zip(elapsed), timeline.events().len()))
}

/// The regions, and four numbers for each of their blocks: the gap before it, its request, its rounding, and
/// its site's index plus one above a bit that says whether it waits.
///
/// Handles and addresses are text, since a script's numbers have too few digits for them.
fn map(layout: &Layout) -> Value {
    let regions = layout.regions.iter().map(|region| {
        json!({
            "address": region.address.map(|address| format!("{address:#x}")),
            "size_bytes": region.size_bytes,
            "stream": if region.stream == 0 { "default".into() } else { format!("{:#x}", region.stream) },
            "is_stranded": region.stream != layout.stream,
            "is_private": region.is_private,
            "block_count": region.blocks.len(),
        })
    });
    let blocks = layout.regions.iter().flat_map(|region| {
        region.blocks.iter().scan(0, |end, block| {
            let gap_bytes = block.offset - std::mem::replace(end, block.offset + block.size_bytes);
            let site = block.site.map_or(0, |site| site.index() as u64 + 1);
            let rounding_bytes = block.size_bytes - block.requested_bytes;
            Some([gap_bytes, block.requested_bytes, rounding_bytes, 2 * site + u64::from(block.is_waiting)])
        })
    });
    json!({"regions": regions.collect::<Vec<_>>(), "blocks": packed::numbers(blocks.flatten())})
}
